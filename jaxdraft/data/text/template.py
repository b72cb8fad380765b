"""A chat template as a function from turns to text, and the made-up turns on which it is tried."""

import contextlib
import inspect
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from jaxdraft.data.text.conversation import Call, Turn
from jaxdraft.errors import BadSample

Tools = Sequence[dict[str, Any]]

MARK, OTHER_MARK, ARGUMENT = "JaxdraftMarkOne", "JaxdraftMarkTwo", "JaxdraftArgument"
QUESTION, ANSWER = Turn("user", "Hello"), Turn("assistant", MARK)
CALL = Call("jaxdraft_probe", {"key": ARGUMENT}, "call00000")
CALLING = Turn("assistant", calls=(CALL,))
RESULT = Turn("tool", OTHER_MARK, call_id=CALL.id)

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


@cache
def reserved_names() -> frozenset[str]:
    """What transformers would take as an order to itself, not as a variable for the template."""
    from transformers import PreTrainedTokenizerBase

    arguments = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return frozenset({*arguments, "messages", "conversations"} - {"documents", "kwargs"})


def json_text(value: Any) -> str:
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
        function = {"name": call.name, "arguments": json_text(call.arguments) if as_text else call.arguments}
        calls.append({"type": "function", "function": function} | ({"id": call.id} if call.id else {}))
    optional = {"tool_calls": calls, "tool_call_id": turn.call_id}
    # A generation prompt never has a name, so a reply with one would not follow it.
    optional["name"] = None if turn.role == "assistant" else turn.name
    optional |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    return {"role": turn.role, "content": turn.content} | {
        key: value for key, value in optional.items() if value
    }
