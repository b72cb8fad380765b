"""From one record, be it a chat, an API's log or token ids, to a conversation or a ready sample."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxdraft.data.dataset import Sample
from jaxdraft.errors import BadSample
from jaxdraft.text.fields import (
    ENDINGS,
    MAIN_FIELDS,
    MASKS,
    MESSAGES,
    PREFERRED,
    PROMPTS,
    REPLIES,
    RESHAPE,
    SYSTEM,
    TOKENS,
    Fields,
    as_text,
    check_plain,
    field_name,
    unpacked,
    worth_naming,
)
from jaxdraft.text.messages import (
    UNWRITTEN,
    Turn,
    check_turns,
    is_message,
    is_messages,
    joined,
    read_messages,
    take_finished,
    take_reasoning,
)

LOG_THE_IDS = "log the ids of both with vLLM's return_token_ids, or give the turns as `messages`"
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")

# The fields in which a log or a batch file wraps an API's request and response.
_REQUESTS = ("request", "request_body", "body", "params", "model_input")
_RESPONSES = ("response", "response_body", "resp", "result", "model_output", "output", "completion")
_OWN = ("choices", "usage", "prompt_token_ids")
_NEVER_REQUESTS = MAIN_FIELDS - {*_REQUESTS, "input"} | {*_RESPONSES, "rejected"}
_STREAMED = "its response is a stream of chunks; log the whole response"
# Anthropic counts what was cached apart from the rest.
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()
    category: str | None = None
    template_options: dict[str, Any] = field(default_factory=dict)  # the record's own
    bare_prompt: str = field(default="", compare=False)  # which a Completions request has rendered
    # What a log says of the server's tokens: its reply after its prompt, and that prompt's length.
    served: Sample | None = field(default=None, compare=False)
    served_length: int = field(default=0, compare=False)


@dataclass
class _Log:
    """What a record tells of an exchange with a server. For a chat, that is nothing."""

    is_request: bool = False  # whether the record calls its turns that
    messages: list[Any] | None = None  # of an API's response; a failed request has an empty list
    prompt_length: int = 0
    prompt_ids: Any = None
    reply_ids: Any = None


def parse_record(record: Any, unread: set[str] | None = None) -> Conversation | Sample:
    """Raises `BadSample` rather than leave any turn out. Adds to `unread` the fields that a user may miss."""
    check_plain(record)
    if isinstance(record, str | list):
        record = {"prompt" if isinstance(record, str) else "messages": record}
    fields = Fields(record)
    log = _read_log(fields)
    fields.refuse_media()
    prompt, served = fields.get("prompt"), _served(log)
    parsed: Conversation | Sample
    if _is_ids(prompt) and not fields.first(*MESSAGES, *TOKENS):
        if not served:
            raise BadSample(f"its prompt is token ids, and its reply has none; {LOG_THE_IDS}")
        parsed = served
    elif turns := _turns(fields, log):
        is_bare = isinstance(prompt, str) and "prompt" not in fields
        parsed = Conversation(
            _completed(turns, fields),
            _tools(fields),
            None if (category := fields.take("category")) is None else str(category),
            _template_options(fields, log),
            bare_prompt=str(prompt) if is_bare else "",
            served=served,
            served_length=log.prompt_length,
        )
    else:
        parsed = served or _tokenized(fields, log)
    if unread is not None:
        read = parsed.turns if isinstance(parsed, Conversation) else ()
        texts = (text for turn in read for text in (turn.content, turn.reasoning))
        unread.update(worth_naming(fields.left(), texts))
    return parsed


def _read_log(fields: Fields) -> _Log:
    """Puts the request's fields among the record's own, and takes out the response."""
    log = _Log(_unwrap_request(fields))
    # A response's fields may lie among the request's.
    own = {name: unpacked(fields[name]) for name in _OWN if name in fields}
    _note_tokens(own, log)
    for name in ("choices", *_RESPONSES):
        if name in fields:
            log.messages = _response_messages(
                own if name == "choices" else unpacked(fields[name]), fields, log
            )
            if log.messages is not None:
                del fields[name]
                break
    return log


def _unwrap_request(fields: Fields) -> bool:
    is_request = False
    while name := next((name for name in _wrappers(fields) if _is_request(name, fields)), None):
        fields.absorb(unpacked(fields.pop(name)))
        is_request |= name in _REQUESTS
    if isinstance(extra := unpacked(fields.get("extra_body")), dict):
        del fields["extra_body"]
        fields.absorb(extra)
    if "model" in fields and "input" in fields:
        fields.take("user")  # To the Responses API, it is who asked.
    return is_request


def _wrappers(fields: Fields) -> list[str]:
    """The fields that may hold the request. Beside a request, `user` is who asked."""
    main = MAIN_FIELDS.intersection(fields) - {"user"}
    return [] if len(main) > 1 else [name for name in main or fields if name not in _NEVER_REQUESTS]


def _is_request(name: str, fields: Fields) -> bool:
    inner = unpacked(fields[name])
    # Any other field, such as a prompt, may well be JSON text with an `input` of its own.
    marks = {"messages", "input", "prompt", "body"} if name in _REQUESTS else {"messages"}
    return isinstance(inner, dict) and not marks.isdisjoint(map(field_name, inner))


def _response_messages(response: Any, fields: Fields, log: _Log) -> list[Any] | None:
    """None if this is no API's response. The shapes are strict, since a reply's own text may be JSON."""
    match response:
        case {"choices": [{"message": dict(message)} as choice, *others]}:
            messages = [{"role": "assistant"} | message]
            _note_choice(choice, others, fields, log)
        case {"choices": [{"text": str(text), "finish_reason": _} as choice, *others]}:
            messages = [{"role": "assistant", "content": text}]
            _note_choice(choice, others, fields, log)
        case {"type": "message", "role": "assistant"}:
            messages = [response]
        case {"message": {"role": "assistant"} as message, "done": True}:  # Ollama's
            messages, fields["finish_reason"] = [message], response.get("done_reason")
        case {"object": "response", "output": [_, *_] as items}:
            messages, fields["finish_reason"] = items, response.get("status")
        case {"type": "succeeded", "message": inner} | {"status_code": 200, "body": inner}:
            return _response_messages(unpacked(inner), fields, log)
        case {"error": {"message": _}} | {"type": "errored" | "canceled" | "expired"} | {"object": "error"}:
            messages, fields["error"] = [], response
        case {"status_code": int(), "body": _}:
            messages, fields["error"] = [], response
        case {"body": dict(inner)}:
            return _response_messages(inner, fields, log)
        case {"choices": [{"delta": dict()}, *_]} | [{"choices": [{"delta": dict()}, *_]}, *_]:
            raise BadSample(_STREAMED)
        case str() if response.startswith(('data: {"id"', "event: message_start", "event: response.")):
            raise BadSample(_STREAMED)
        case _:
            return None
    _note_tokens(response, log)
    return messages


def _note_choice(choice: dict[str, Any], others: list[Any], fields: Fields, log: _Log) -> None:
    fields.update({name: choice[name] for name in ENDINGS if choice.get(name)})
    if choice.get("finish_reason", "") is None:
        fields["finish_reason"] = "unknown"  # A stream that broke off has none.
    fields.part({"choices after the first": others})
    log.reply_ids = choice.get("token_ids")
    _note_tokens(choice, log)


def _note_tokens(response: dict[str, Any], log: _Log) -> None:
    log.prompt_ids = response.get("prompt_token_ids") or log.prompt_ids
    if isinstance(log.prompt_ids, list):
        log.prompt_length = len(log.prompt_ids)
    elif isinstance(usage := response.get("usage"), dict):
        counts = map(usage.get, ("prompt_tokens",) if "prompt_tokens" in usage else _INPUT_COUNTS)
        log.prompt_length = sum(count for count in counts if type(count) is int)


def _completed(turns: list[Turn], fields: Fields) -> tuple[Turn, ...]:
    check_turns(sum(1 + len(turn.calls) for turn in turns))
    if turns[0].role != "system" and (name := fields.first(*SYSTEM)):
        turns = _side(name, fields.pop(name), "system", fields) + turns
    elif turns[0].role == "system" and fields.get("instructions", turns[0].content) != turns[0].content:
        turns[0] = joined([*_side("instructions", fields.pop("instructions"), "system", fields), turns[0]])
    if turns[-1].role in ("user", "tool"):
        turns.append(UNWRITTEN)
    elif not take_finished(fields):
        turns[-1] = replace(turns[-1], finished=False)
    if not any(turn.role == "assistant" for turn in turns):
        raise BadSample("it has no assistant turn, and does not end with a user's")
    if not any(turn.content.strip() for turn in turns):
        raise BadSample("all its turns are empty")
    return tuple(turns)


def _turns(fields: Fields, log: _Log) -> list[Turn]:
    listed, prompt = fields.first(*MESSAGES), fields.first(*PROMPTS)
    # A field that is no list may be something else, such as a `turns` column that counts them.
    if listed and (isinstance(unpacked(fields[listed]), list) or not prompt):
        turns = _listed_turns(listed, fields)
        # Beside messages, `answer` is the key that a grader checks, not a reply.
        return _with_reply(turns, fields, log, tuple(name for name in REPLIES if name != "answer"))
    if is_messages(fields.get("chosen")):
        whole = read_messages(unpacked(fields["chosen"]), Fields({}))
        if not prompt or whole[0].role != "assistant":
            return _listed_turns("chosen", fields)
    if prompt:
        return _with_reply(_history(fields) + _prompt(prompt, fields), fields, log, REPLIES)
    return _from_transcript(fields)


def _listed_turns(name: str, fields: Fields) -> list[Turn]:
    items = unpacked(fields.pop(name))
    if not isinstance(items, list):
        raise BadSample(f"`{name}` must be a list of turns")
    if all(isinstance(item, str) for item in items):
        if name == "turns" or len(items) == 1:
            return [turn for item in items for turn in (Turn("user", item), UNWRITTEN)]
        raise BadSample(f"`{name}` lists texts without roles")
    return read_messages(items, fields)


def _history(fields: Fields) -> list[Turn]:
    history = unpacked(fields.pop("history", []))
    if is_messages(history):
        return read_messages(history, fields)
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        pairs = (
            (Turn("user", as_text(prompt)), Turn("assistant", as_text(reply))) for prompt, reply in history
        )
        return [turn for pair in pairs for turn in pair]
    raise BadSample("`history` must be a list of [prompt, reply] pairs")


def _prompt(name: str, fields: Fields) -> list[Turn]:
    """Alpaca's records, and others with a field for each side."""
    prompt = fields.pop(name)
    if is_messages(prompt):
        prompt = unpacked(prompt)
    elif isinstance(prompt, str):
        more = [as_text(fields.pop(other)) for other in ("input", "context") if other in fields]
        prompt = "\n\n".join([prompt, *more])
    return _side(name, prompt, "user", fields)


def _with_reply(turns: list[Turn], fields: Fields, log: _Log, names: tuple[str, ...]) -> list[Turn]:
    """A reply may come with a copy of what led to it."""
    answered = not turns or turns[-1].role == "assistant"
    if log.messages is not None:
        reply = read_messages(log.messages, fields)
        if answered and reply and turns[-len(reply) :] != reply:
            raise BadSample(
                f"its request ends with the start of a reply, which the model did not write; {RESHAPE}"
            )
        return _as_context(turns[: len(turns) - len(reply)] if answered else turns) + reply
    if answered:
        return turns
    if not (name := fields.first(*names)):
        return _as_context(turns) if log.is_request or "model" in fields else turns
    value = fields.pop(name)
    is_traced = _is_reply(unpacked(value))
    # Any other reply may well be the JSON text of some messages.
    if is_traced or (name in PREFERRED and (is_messages(value) or is_message(unpacked(value)))):
        value = unpacked(value)
    reply = _side(name, value, "assistant", fields)
    if not reply[-1].reasoning and "</think>" not in reply[-1].content:
        reply[-1] = replace(reply[-1], reasoning=take_reasoning(fields))
    sizes = range(min(len(turns), len(reply)), -1, -1)
    overlap = next(n for n in sizes if turns[len(turns) - n :] == reply[:n])
    is_logged = name in ("response", "output") and (is_traced or fields.first("model", "usage"))
    return (_as_context(turns) if log.is_request or is_logged else turns) + reply[overlap:]


def _as_context(turns: list[Turn]) -> list[Turn]:
    """A request's earlier replies are the client's copies. Each is logged in a record of its own."""
    return [
        replace(turn, supervised=False) if turn.role == "assistant" and turn is not UNWRITTEN else turn
        for turn in turns
    ]


def _is_reply(value: Any) -> bool:
    """Whether this is an assistant's message, or several."""
    items = value if isinstance(value, list) and value else [value]
    return all(
        isinstance(item, dict)
        and item.get("role") == "assistant"
        and not item.keys().isdisjoint(("content", "parts", "tool_calls"))
        for item in items
    )


def _side(name: str, value: Any, role: str, fields: Fields) -> list[Turn]:
    """A field's text, parts, message or messages."""
    if is_message(value):
        value = [value]
    elif isinstance(value, dict) and "content" in value and "type" not in value:
        value = [value | {"role": role}]
    elif isinstance(value, str) or not is_messages(value):
        value = [{"role": role, "content": value}]
    try:
        return read_messages(value, fields)
    except BadSample as reason:
        raise BadSample(f"`{name}`, {reason}") from None


def _from_transcript(fields: Fields) -> list[Turn]:
    """Anthropic's preference pairs, in which `Human:` and `Assistant:` start the turns of one text."""
    before, *pieces = _SPEAKER.split(chosen if isinstance(chosen := fields.get("chosen"), str) else "")
    if before or pieces[:1] != ["Human"]:
        return []
    del fields["chosen"]
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return read_messages([{"role": role, "content": text} for role, text in pairs], fields)


def _tools(fields: Fields) -> tuple[dict[str, Any], ...]:
    listed = unpacked(fields.take("tools", "functions") or [])
    tools = [unpacked(tool) for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadSample("`tools` must be a list of JSON objects")
    # A server's own tool, such as {"type": "web_search"}, declares no function.
    declared = (tool for tool in tools if "type" not in tool or "function" in tool or "name" in tool)
    return tuple(tool if "function" in tool else _declaration(tool) for tool in declared)


def _declaration(function: dict[str, Any]) -> dict[str, Any]:
    """Templates take a tool as OpenAI's chat API spells it."""
    kept = {
        "parameters" if key in ("input_schema", "inputSchema") else key: value
        for key, value in function.items()
        if key != "cache_control" and (key, value) not in (("type", "function"), ("type", "custom"))
    }
    return {"type": "function", "function": kept}


def _template_options(fields: Fields, log: _Log) -> dict[str, Any]:
    options = unpacked(fields.take("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise BadSample("`chat_template_kwargs` must be a JSON object")
    options = {name: value for name, value in options.items() if value is not None}
    effort = fields.take("reasoning_effort")
    asked = unpacked(fields.get("reasoning")) if log.is_request or "model" in fields else None
    if isinstance(asked, dict):  # The Responses API's
        effort = fields.part(asked).take("effort") or effort
        del fields["reasoning"]
    # As in vLLM.
    return (
        {"enable_thinking": effort != "none"} | options | {"reasoning_effort": effort} if effort else options
    )


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(type(item) is int or _is_ids(item) for item in prompt)


def _served(log: _Log) -> Sample | None:
    if not (log.prompt_ids and log.reply_ids):
        return None
    prompt, reply = _integers(log.prompt_ids, "prompt_token_ids"), _integers(log.reply_ids, "token_ids")
    return _sample(np.concatenate([prompt, reply]), np.repeat([0, 1], [len(prompt), len(reply)]))


def _tokenized(fields: Fields, log: _Log) -> Sample:
    if not fields.first(*TOKENS):
        raise _no_conversation(fields, log)
    ids = _integers(fields.take(*TOKENS), "input_ids")
    if (mask := fields.take(*MASKS)) is not None:
        flags = _integers(mask, "loss_mask")
    elif "labels" in fields:
        labels = _integers(fields.pop("labels"), "labels")
        flags = labels != -100
        if len(labels) == len(ids) and (labels != ids)[flags].any():
            raise BadSample("its labels differ from its input_ids; they must not be shifted")
    else:
        raise BadSample("it has token ids but neither loss_mask nor labels")
    attended = _integers(fields.pop("attention_mask", [1] * len(ids)), "attention_mask") != 0
    if not len(ids) == len(flags) == len(attended):
        raise BadSample(f"it has {len(ids)} token ids, and a mask of another length")
    return _sample(ids[attended], flags[attended])


def _sample(ids: np.ndarray, flags: np.ndarray) -> Sample:
    if ids.min(initial=0) < 0 or ids.max(initial=0) >= 2**31 or not np.isin(flags, (0, 1)).all():
        raise BadSample("its token ids must lie in 0 to 2**31 - 1, and its mask must hold only 0 and 1")
    if not flags.any():
        raise BadSample("it has no supervised token")
    return Sample(ids.astype(np.int32), flags.astype(bool))


def _integers(value: Any, name: str) -> np.ndarray:
    items = unpacked(value)
    if isinstance(items, list) and items and set(map(type, items)) <= {int, bool, float}:
        numbers = np.array(items)
        if numbers.dtype != object and (abs(numbers) < 2**53).all() and (numbers % 1 == 0).all():
            return numbers.astype(np.int64)
    raise BadSample(f"`{name}` must be a list of whole numbers")


def _no_conversation(fields: Fields, log: _Log) -> BadSample:
    found = ", ".join(list(fields)[:8]) or "nothing"
    if "text" in fields:
        return BadSample(
            "it has only `text`, which does not say who wrote what; call it `prompt` if it is one"
        )
    if log.messages is not None:
        return BadSample(
            "it is a response without its request; put a batch's input and output files in one folder, "
            "and give that folder"
        )
    return BadSample(
        f"it has no messages, conversations, prompt, instruction or input_ids; it has {found}; {RESHAPE}"
    )
