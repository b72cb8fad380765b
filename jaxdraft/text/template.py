"""A chat template as a function from turns to text, and what trying it on made-up turns shows."""

import contextlib
import inspect
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from jaxdraft.errors import BadSample
from jaxdraft.text.messages import Call, Turn

Tools = Sequence[dict[str, Any]]

MARK, OTHER_MARK, ARGUMENT = "JaxdraftMarkOne", "JaxdraftMarkTwo", "JaxdraftArgument"
QUESTION, ANSWER = Turn("user", "Hello"), Turn("assistant", MARK)
CALL = Call("jaxdraft_probe", {"key": ARGUMENT}, "call00000")
CALLING = Turn("assistant", calls=(CALL,))
RESULT = Turn("tool", OTHER_MARK, call_id=CALL.id)
_TOOL = {
    "type": "function",
    "function": {"name": OTHER_MARK, "description": "", "parameters": {"type": "object", "properties": {}}},
}

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^◁▷\s]+▷")


@dataclass(frozen=True, eq=False)
class Template:
    tokenizer: Any
    replacement: str | None = None  # for the tokenizer's own template
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def source(self) -> str:
        return str(self.replacement or self.tokenizer.chat_template)

    def having(self, options: dict[str, Any]) -> "Template":
        return replace(self, options=self.options | options)

    def render(self, turns: Sequence[Turn], tools: Tools = (), open_reply: bool = False) -> str:
        messages = [_message(turn, self.arguments_as if turn.calls else None) for turn in turns]
        try:
            return self._apply(messages, tools, open_reply)
        except BadSample as reason:
            if all(isinstance(call.arguments, dict) for turn in turns for call in turn.calls):
                raise
            raise BadSample(f"a tool call's arguments are not a JSON object, and {reason}") from None

    def probe(self, *turns: Turn, tools: Tools = (), open_reply: bool = False) -> str:
        """The text of a question and these turns, or none if the template refuses them."""
        try:
            return self.render([QUESTION, *turns], tools, open_reply)
        except BadSample:
            return ""

    @cached_property
    def opening(self) -> str:
        """The prompt that asks for a reply to the question."""
        return self.probe(open_reply=True)

    @cached_property
    def arguments_as(self) -> type | None:
        """The type in which the template takes a call's arguments, if it shows calls at all."""
        for kind in (dict, str):
            with contextlib.suppress(BadSample):
                if ARGUMENT in self._apply([_message(QUESTION), _message(CALLING, kind)]):
                    return kind
        return None

    @cached_property
    def between_parts(self) -> str:
        """vLLM joins a turn's text parts with a newline, unless the template goes through them itself."""
        parts = [{"type": "text", "text": text} for text in (MARK, OTHER_MARK)]
        with contextlib.suppress(BadSample):
            if found := re.search(
                rf"{MARK}(\s*){OTHER_MARK}", self._apply([{"role": "user", "content": parts}])
            ):
                return found[1]
        return "\n"

    def body(self, turn: Turn) -> str:
        """A reply's text and calls up to its end, without what the template puts before them."""
        turn = replace(turn, reasoning="")
        text_leads = not turn.calls or self._text_leads_calls
        before, _, after = self.render(
            [QUESTION, replace(turn, content=MARK) if text_leads else ANSWER]
        ).partition(MARK)
        if text_leads and turn.content.strip():
            # A template may trim the text's end, or cut the text at a tag that it merely quotes.
            _, kept, shown = self.render([QUESTION, replace(turn, content=MARK + turn.content)]).partition(
                MARK
            )
            return shown if kept else turn.content + after
        whole = self.render([QUESTION, turn])
        return whole[_shared_length(before, whole) :]

    @cached_property
    def _text_leads_calls(self) -> bool:
        return ARGUMENT in self.probe(replace(CALLING, content=MARK)).partition(MARK)[2]

    def _apply(self, messages: list[dict[str, Any]], tools: Tools = (), open_reply: bool = False) -> str:
        variables = {name: value for name, value in self.options.items() if name not in reserved_names()}
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=self.replacement,
                add_generation_prompt=open_reply,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadSample(f"the chat template fails: {str(error).rstrip('.')}") from None


class Endings:
    """Most templates close each turn. In the others, the target ends its turn by starting the next."""

    def __init__(self, template: Template) -> None:
        tokenizer = template.tokenizer
        closing = template.probe(ANSWER).partition(MARK)[2]
        following = template.probe(ANSWER, replace(QUESTION, content=OTHER_MARK)).partition(MARK)[2]
        between = following.partition(OTHER_MARK)[0]
        eos = tokenizer.eos_token
        own = eos if eos and eos in closing and eos in between else _first_special(tokenizer, closing)
        self.token: str = own or _first_special(tokenizer, between)
        self._wrapping, _, self._trailer = closing.partition(own) if own else (closing, "", "")
        self._after_text = "" if own else self.token
        self._after_calls = "" if closing.strip() else _start_of_results(template)

    def ended(self, reply: str, has_calls: bool) -> str:
        """The template's text for a reply, up to and with the token after which the target stops."""
        if self.token.strip() and reply.rstrip().endswith(self.token) and not self._after_text:
            return reply.rstrip()
        return reply.removesuffix(self._trailer) + (self._after_calls if has_calls else self._after_text)

    def unended(self, reply: str) -> str:
        """The inverse of `ended`. A call may end in a tag of its own."""
        if self.token and reply.endswith(self.token):
            return reply.removesuffix(self.token)
        return re.sub(rf"(?:{TAG.pattern})\s*$", "", reply)

    def unwrapped(self, text: str) -> str:
        """What the target wrote before its end token, without what the template would add again."""
        return text.removesuffix(self._wrapping.strip())


class CallFormat:
    """What a template does with calls, as it shows on made-up ones."""

    def __init__(self, template: Template, say: Callable[[str], None]) -> None:
        probe, self._say = template.probe, say
        self.shows_tools = OTHER_MARK in probe(tools=[_TOOL])
        self.opens_after_results = probe(CALLING, RESULT, open_reply=True) != probe(CALLING, RESULT)
        self._shows_calls = template.arguments_as is not None
        self._shows_several = probe(replace(CALLING, calls=(CALL, CALL))).count(ARGUMENT) > 1
        self._shows_results = OTHER_MARK in probe(replace(ANSWER, calls=(CALL,)), RESULT)
        self._shows_lone_results = OTHER_MARK in probe(ANSWER, RESULT)
        self._takes_text_and_reasoning = bool(probe(replace(ANSWER, calls=(CALL,), reasoning=OTHER_MARK)))
        self._takes_any_id = bool(probe(replace(CALLING, calls=(replace(CALL, id="call_of_any_length"),))))
        self._names_by_id = CALL.name not in probe(CALLING)

    def fitted(self, turns: Sequence[Turn]) -> list[Turn]:
        """The turns in a form of which the template loses no call and no result."""
        fitted, calls_became_text = [], False
        for turn in turns:
            if turn.role == "assistant":
                calls_became_text = bool(turn.calls) and not self._shows(turn.calls)
                turn = self._as_text(turn) if calls_became_text else self._with_one_preamble(turn)
            elif turn.role == "tool" and not self._shows_results:
                self._say("the chat template has no tool turns, so tool results become user turns")
                turn = Turn("user", turn.content)
            elif turn.role == "tool" and calls_became_text and not self._shows_lone_results:
                self._say("the results of tool calls that became text become user turns")
                turn = Turn("user", turn.content)
            fitted.append(turn)
        return list(self._with_ids(fitted))

    def _shows(self, calls: Sequence[Call]) -> bool:
        return self._shows_calls and (len(calls) == 1 or self._shows_several)

    def _as_text(self, turn: Turn) -> Turn:
        kind = "parallel tool calls" if self._shows_calls else "tool calls"
        self._say(f"{kind} that the chat template cannot show become JSON text in the reply")
        calls = [_json_text({"name": call.name, "arguments": call.arguments}) for call in turn.calls]
        return replace(turn, content="\n".join(filter(None, [turn.content, *calls])), calls=())

    def _with_one_preamble(self, turn: Turn) -> Turn:
        if turn.calls and turn.content and turn.reasoning and not self._takes_text_and_reasoning:
            self._say("the chat template takes text or reasoning before a call, so both become reasoning")
            return replace(turn, content="", reasoning=f"{turn.reasoning}\n\n{turn.content}")
        return turn

    def _with_ids(self, turns: Sequence[Turn]) -> Iterator[Turn]:
        """Gives each call an id that the target could have written, and each result that of its call."""
        numbers = itertools.count()
        unanswered: list[tuple[str | None, str]] = []
        for turn in turns:
            if turn.calls:
                unanswered = [(call.id, self._id(call, next(numbers))) for call in turn.calls]
                calls = (replace(call, id=new) for call, (_, new) in zip(turn.calls, unanswered, strict=True))
                turn = replace(turn, calls=tuple(calls))
            elif turn.role == "tool" and unanswered:
                position = next((n for n, (old, _) in enumerate(unanswered) if old == turn.call_id), 0)
                turn = replace(turn, call_id=unanswered.pop(position)[1])
            yield turn

    def _id(self, call: Call, number: int) -> str:
        if self._names_by_id:
            fitting, made = rf"(functions\.)?{re.escape(call.name)}:\d+", f"functions.{call.name}:{number}"
        else:
            fitting, made = ".+" if self._takes_any_id else "[A-Za-z0-9]{9}", f"call{number:05d}"
        return call.id if call.id and re.fullmatch(fitting, call.id) else made


@cache
def reserved_names() -> frozenset[str]:
    """What transformers would take as an order to itself, not as a variable for the template."""
    from transformers import PreTrainedTokenizerBase

    arguments = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return frozenset({*arguments, "messages", "conversations"} - {"documents", "kwargs"})


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _shared_length(one: str, other: str) -> int:
    """Of the start that two texts share, short of any tag in which they part."""
    length = min(len(one), len(other))
    length = next((n for n in range(length) if one[n] != other[n]), length)
    return next((tag.start() for tag in TAG.finditer(other) if tag.start() < length < tag.end()), length)


def _message(turn: Turn, arguments_as: type | None = None) -> dict[str, Any]:
    """The turn as OpenAI's API spells it."""
    calls = []
    for call in turn.calls:
        as_text = arguments_as is str and not isinstance(call.arguments, str)
        function = {"name": call.name, "arguments": _json_text(call.arguments) if as_text else call.arguments}
        calls.append({"type": "function", "function": function} | ({"id": call.id} if call.id else {}))
    optional = {"tool_calls": calls, "tool_call_id": turn.call_id}
    # A generation prompt never has a name, so a reply with one would not follow it.
    optional["name"] = None if turn.role == "assistant" else turn.name
    optional |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    return {"role": turn.role, "content": turn.content} | {
        key: value for key, value in optional.items() if value
    }


def _start_of_results(template: Template) -> str:
    call, answered = template.probe(CALLING), template.probe(CALLING, RESULT)
    between = (
        answered.removeprefix(call).partition(OTHER_MARK)[0] if call and answered.startswith(call) else ""
    )
    tag = TAG.match(between)
    return _first_special(template.tokenizer, between) or (tag[0] if tag else "")


def _first_special(tokenizer: Any, text: str) -> str:
    added = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
    found = [token for token in added if token.strip() and token in text]
    return min(found, key=lambda token: (text.index(token), -len(token)), default="")
