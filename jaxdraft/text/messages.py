"""From messages, in any of the common spellings, to turns."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, SupportsIndex

from jaxdraft.errors import BadSample
from jaxdraft.text.fields import CONTENT, ENDINGS, REASONING, RESHAPE, Fields, as_text, field_name, unpacked

MAX_TURNS = 2**13  # with the tool calls

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# What a field for reasoning holds where it only says whether the model reasons, or how hard.
_MODES = {"on", "off", "true", "false", "yes", "no", "enabled", "disabled", "auto", "none", "0", "1"}
_MODES |= {"minimal", "low", "medium", "high", "xhigh", "max"}
_MODES |= {"think", "no_think", "thinking", "non_thinking"}
# Only after these did the target write an end token.
_NORMAL_ENDINGS = {"stop", "eos", "eos_token", "end_turn", "complete", "completed"}
_NORMAL_ENDINGS |= {"tool_calls", "tool_call", "tool_use", "function_call"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    role: str  # system, user, assistant or tool
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str | None = None
    call_id: str | None = None  # of the call that a tool turn answers
    supervised: bool = True
    finished: bool = True  # False for a reply that was cut off
    parts: tuple[str, ...] = field(default=(), compare=False)  # of the content, if it came in several

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return "UNWRITTEN" if self is UNWRITTEN else super().__reduce_ex__(protocol)  # It stays one object.


UNWRITTEN = Turn("assistant")
"""Stands where a reply is missing. An empty reply is equal to it, but another object."""


def read_messages(messages: list[Any], record: Fields) -> list[Turn]:
    check_turns(len(messages))
    groups: list[list[Turn]] = []  # Each makes one turn.
    unanswered = False  # whether the last item was reasoning, which belongs to the next
    for number, message in enumerate(messages, 1):
        try:
            fields = record.part(message)
            item, is_developer = _as_message(fields), fields.get("role") == "developer"
            first, *others = _read_message(fields)
        except BadSample as reason:
            raise BadSample(f"turn {number}: {reason}") from None
        continues = is_developer or (first.role == "assistant" and (unanswered or item == "function_call"))
        if continues and groups and groups[-1][0].role == first.role:
            groups[-1].append(first)
        else:
            groups.append([first])
        groups += [[turn] for turn in others]
        unanswered = item == "reasoning"
    return list(map(joined, groups))


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return any(field_name(key) in ("role", "from", "speaker") for key in value) or _is_item(value)


def is_messages(value: Any) -> bool:
    return isinstance(items := unpacked(value), list) and bool(items) and is_message(items[0])


def joined(turns: Sequence[Turn]) -> Turn:
    """The items of one reply, or instructions, which vLLM joins in the same way."""
    if len(turns) == 1:
        return turns[0]
    return replace(
        turns[0],
        content=("\n\n" if turns[0].role == "system" else "").join(turn.content for turn in turns),
        reasoning="".join(turn.reasoning for turn in turns),
        calls=tuple(call for turn in turns for call in turn.calls),
        supervised=all(turn.supervised for turn in turns),
        finished=turns[-1].finished,
        parts=(),
    )


def take_reasoning(fields: Fields) -> str:
    for name in REASONING:
        value = fields.get(name)
        is_mode = isinstance(value, str) and len(value) < 20 and field_name(value) in _MODES
        if isinstance(value, str) and not is_mode and not isinstance(unpacked(value), dict):
            return fields.pop(name)
    return ""


def take_finished(fields: Fields) -> bool:
    """Beside a `finish_reason` of "stop", an engine names the stop string, or the id of the end token."""
    reasons = [fields.pop(name) for name in ENDINGS if name in fields]
    named = (reason.get("type") if isinstance(reason, dict) else reason for reason in reasons)
    return all(reason.lower() in _NORMAL_ENDINGS for reason in named if isinstance(reason, str))


def check_turns(count: int) -> None:
    if count > MAX_TURNS:
        raise BadSample(f"it has more than {MAX_TURNS:,} turns and tool calls, which is the limit; split it")


def _is_item(message: dict[str, Any]) -> bool:
    """OpenAI's Responses API lists reasoning, calls and their results beside the messages."""
    kinds = ("reasoning", "function_call", "function_call_output")
    return message.get("type") in kinds and not message.get("role")


def _as_message(fields: Fields) -> str | None:
    """Respells such an item as a message, and returns its type."""
    if not _is_item(fields):
        return None
    kind = fields.pop("type")
    if kind == "reasoning":
        fields.update(role="assistant", reasoning=_plain_text(fields.take("content"), fields))
    elif kind == "function_call":
        call = {"id": fields.take("call_id"), "name": fields.take("name"), "args": fields.take("arguments")}
        fields.update(role="assistant", tool_calls=[call])
    else:
        fields.update(role="tool", content=fields.take("output"), tool_call_id=fields.take("call_id"))
    return kind


def _plain_text(parts: Any, message: Fields) -> str:
    return "".join(as_text(_part(part, message)[1]) for part in _listed(parts))


def _read_message(fields: Fields) -> list[Turn]:
    """A message with tool results becomes a turn for each, and one for any text."""
    if (written := fields.take("role", "from", "speaker")) is None and "type" in fields:
        raise BadSample(f"it is an item of the unknown type {fields['type']!r:.40}; {RESHAPE}")
    if (role := _ROLES.get(field_name(str(written)))) is None:
        raise BadSample(f"its role is {written!r:.40}, not system, user, assistant or tool; {RESHAPE}")
    fields.refuse_media()
    content, calls = fields.take(*CONTENT), _calls(fields.take("tool_calls", "function_call"))
    if role == "call":
        role, content, calls = "assistant", None, calls + _calls(content)
    if role == "user" and content is None:
        raise BadSample("it has no content")
    if role == "tool" and not isinstance(content, str | None) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    texts, thoughts, results = [], [take_reasoning(fields)], []
    for part in _listed(content):
        kind, value = _part(part, fields)
        if kind in _TEXT_PARTS:
            texts.append(as_text(value))
        elif kind in ("reasoning", "thinking"):
            thoughts.append(_plain_text(value, fields))
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls += _calls(value)
        elif kind == "tool_result":
            result = {"role": "tool", "content": value, "tool_call_id": part.get("tool_use_id")}
            results += _read_message(fields.part(result))
        elif kind != "redacted_thinking":
            raise BadSample(f"it has a part of type {kind!r:.40}, and only text can be trained on")
    turn = Turn(
        role,
        ("" if role == "assistant" else "\n").join(filter(None, texts)),
        "".join(thoughts),
        tuple(calls),
        name=as_text(fields.take("name")) or None,
        call_id=as_text(fields.take("tool_call_id")) or None,
        supervised=_take_weight(fields),
        finished=take_finished(fields) or role != "assistant",
        parts=tuple(filter(None, texts)) if len(texts) > 1 else (),
    )
    if role != "assistant" and (turn.reasoning or calls):
        raise BadSample(f"a {role} turn has reasoning or tool calls")
    if role == "assistant" and not (turn.content.strip() or turn.reasoning or calls):
        turn = replace(turn, content="", parts=())
    return results + ([turn] if texts or not results else [])


def _take_weight(fields: Fields) -> bool:
    """A turn is supervised or not, so a weight between 0 and 1 stays unread."""
    return fields.pop("weight") in (1, "1") if fields.get("weight") in (0, 1, "0", "1") else True


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _is_parts(content: Any) -> bool:
    kinds = ("text", "input_text", "image", "image_url", "input_image")
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in kinds for part in content
    )


def _part(part: Any, message: Fields) -> tuple[str, Any]:
    """Its kind and its value."""
    if not isinstance(part, dict):
        return "text", part
    fields = message.part(part, "a part")
    if not fields.first("type", "text"):
        raise BadSample(
            f"text is expected in place of an object with {', '.join(list(fields)[:8]) or 'nothing'}"
        )
    kind = "reasoning" if fields.get("thought") is True else field_name(str(fields.take("type") or "text"))
    value = fields.take("text", "value", "content", "thinking", "reasoning", "refusal")
    if value is None and "name" in fields:  # a call
        value = dict(fields)
        fields.clear()
    return kind, value


def _calls(value: Any) -> list[Call]:
    calls = []
    for item in _listed(unpacked(value)):
        outer = Fields(unpacked(item), "a tool call")
        inner = Fields(outer["function"], "a tool call") if "function" in outer else outer
        if not isinstance(inner.get("name"), str):
            raise BadSample("a tool call has no name")
        arguments = unpacked(inner.take("arguments", "parameters", "input", "args") or {})
        calls.append(Call(inner["name"], arguments, as_text(outer.get("id")) or None))
    return calls
