"""What a chat template makes of a conversation: each prompt, and what the target writes after it.

Nothing here is written for one model. The template is tried on made-up turns, and shows by itself how it
ends a turn, frames reasoning and takes tool calls.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jaxdraft import console, files, hub
from jaxdraft.config.commands import ConversationSettings
from jaxdraft.errors import BadSample, UserError
from jaxdraft.text.messages import Turn
from jaxdraft.text.reasoning import ReasoningFormat
from jaxdraft.text.template import (
    ANSWER,
    MARK,
    QUESTION,
    TAG,
    CallFormat,
    Endings,
    Template,
    Tools,
    reserved_names,
)

# A tokenizer needs some 200 bytes a character, so a long text goes in pieces, which part after a word.
_PIECE = 2**18
_AFTER_A_WORD = re.compile(r"(?<=\w)\s")
_LEAD = 64  # characters before a piece, so that it is not taken for the start of a text
_FEW_TURNS = 8  # Looking for each of more in a prompt would take longer than rendering it again.


def load_tokenizer(target: str, trust_remote_code: bool) -> Any:
    """Code that comes with the model runs only if `trust_remote_code` is set."""
    if not (hub.fetch(target, "tokenizer_config.json") or hub.fetch(target, "tokenizer.json")):
        raise UserError(f"{target} has no tokenizer: neither tokenizer_config.json nor tokenizer.json.")
    own_code = UserError(f"{target} has its own tokenizer code. If you trust it, add --trust-remote-code.")
    # transformers would silently build some other model's tokenizer from the same files.
    if not trust_remote_code and _has_tokenizer_code(target):
        raise own_code
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(hub.full_name(target), trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers, and remote code, raise every kind.
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise own_code from None
        raise UserError(
            f"The tokenizer of {target} cannot be loaded: {' '.join(str(error).split())}"
        ) from None
    tokenizer.clean_up_tokenization_spaces = False
    return tokenizer


def open_chat(target: str, settings: ConversationSettings) -> "Chat":
    tokenizer = load_tokenizer(target, settings.trust_remote_code)
    return Chat(tokenizer, settings.read_chat_template(), settings.template_options())


class Chat:
    """A tokenizer with its chat template. It needs no offsets, so slow tokenizers work."""

    def __init__(
        self,
        tokenizer: Any,
        template: str | None = None,
        options: dict[str, Any] | None = None,
        said: dict[str, str] | None = None,
    ) -> None:
        if not (template or tokenizer.chat_template):
            raise UserError(f"{tokenizer.name_or_path} has no chat template. Give one with --chat-template.")
        self._template = Template(tokenizer, template, options or {})
        self.tokenizer, self.source = tokenizer, self._template.source
        self.said = {} if said is None else said  # the warnings so far, by topic
        self._tokenize = lru_cache(maxsize=16)(self._call_tokenizer)
        self._variant = lru_cache(maxsize=256)(self._open_variant)
        for name in sorted(self._template.options.keys() & reserved_names()):
            self.say(f"`{name}` in chat_template_kwargs is ignored, as it is no variable of a template")
        try:
            opening = self._template.render([QUESTION], open_reply=True)
            closed = self._template.render([QUESTION, ANSWER])
        except BadSample as reason:
            raise UserError(
                f"{tokenizer.name_or_path}: {reason}. Give another with --chat-template."
            ) from reason
        if MARK not in closed or QUESTION.content not in opening:
            raise UserError(
                f"The chat template of {tokenizer.name_or_path} leaves out the text of the turns."
            )
        self._reply_start = opening.rpartition(QUESTION.content)[2].strip()
        self._endings = Endings(self._template)
        self.end_token = self._endings.token
        self._calls = CallFormat(self._template, self.say)
        self._reasoning = ReasoningFormat(self._template, self.say)

    def with_options(self, options: dict[str, Any]) -> "Chat":
        """The chat under a record's own variables, which override these. A null leaves one as it is."""
        given = {name: value for name, value in options.items() if value is not None}
        return self._variant(json.dumps(given, default=str)) if given else self

    def _open_variant(self, options: str) -> "Chat":
        template = self._template.having(given := json.loads(options))
        for name, value in given.items():
            if isinstance(value, str) and name not in self.source and name != "reasoning_effort":
                self.say(f"the chat template has no variable `{name}`, so its text is left out")
        try:
            return Chat(self.tokenizer, template.replacement, template.options, self.said)
        except UserError as error:
            reason = error.__cause__ or "the chat template leaves out the text of the turns"
            raise BadSample(f"with its chat_template_kwargs, {reason}") from None

    @property
    def end_token_ids(self) -> list[int]:
        """The tokens after which the target writes no more."""
        ends = [*self.encode(self.end_token), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(ends) if token is not None]

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        start = 0
        while start < len(text):
            space = _AFTER_A_WORD.search(text, start + _PIECE, start + 2 * _PIECE)
            stop = space.start() if space else start + 2 * _PIECE
            lead, piece = text[max(0, start - _LEAD) : start], text[start:stop]
            ids += _beyond(self._tokenize(lead), self._tokenize(lead + piece)) or self._tokenize(piece)
            start = stop
        return ids

    def encode_prompt(self, prompt: str) -> list[int]:
        """Its first turn goes by itself, so that a system turn that prompts share is tokenized once."""
        head, end, rest = prompt.partition(self.end_token) if self.end_token else (prompt, "", "")
        later = self.encode_after(end, rest)
        return self.encode(prompt) if later is None else self.encode(head + end) + later

    def encode_after(self, before: str, text: str) -> list[int] | None:
        """The tokens of `text` where it follows `before`, or None if one token would span both."""
        # No token reaches across an end token, so what precedes the last need not be tokenized again.
        before = before[max(0, before.rfind(self.end_token)) :] if self.end_token else before
        return _beyond(self.encode(before), self.encode(before + text))

    def _call_tokenizer(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(text, **options)["input_ids"] if text else []

    def is_rendered(self, text: str) -> bool:
        """Whether this is no user's text, but a prompt that the template has made."""
        opens_a_reply = TAG.search(self._reply_start) and text.rstrip().endswith(self._reply_start)
        return bool(opens_a_reply or (self.end_token and self.end_token in text))

    def with_joined_parts(self, turn: Turn) -> Turn:
        """The parts of what a client sent, joined as a server joins them. The target's own need nothing."""
        if not turn.parts or (turn.role == "assistant" and turn.supervised):
            return turn
        return replace(turn, content=self._template.between_parts.join(turn.parts))

    def prompt(self, history: Sequence[Turn], tools: Tools) -> str:
        """The text that the target is given before it writes the next turn."""
        if tools and not self._calls.shows_tools:
            self.say("the chat template leaves out the descriptions of tools, as it does in a server")
        turns = self._calls.fitted([self._reasoning.as_history(turn) for turn in history])
        text = self._template.render(turns, tools, open_reply=True)
        follows_results = turns[-1].role == "tool" and self._calls.opens_after_results
        if follows_results and text == self._template.render(turns, tools):
            raise BadSample(
                f"the chat template opens no reply after turn {len(turns)}; each call may need one result"
            )
        self._require_shown(history, turns, tools, text)
        return text

    def _require_shown(self, history: Sequence[Turn], turns: list[Turn], tools: Tools, text: str) -> None:
        """Of the turns since the last reply. Those before it were checked with its own prompt."""
        first = next((n + 1 for n in reversed(range(len(turns))) if turns[n].role == "assistant"), 0)
        numbers = range(first, len(turns))
        if len(numbers) <= _FEW_TURNS and all(turns[n].content.strip() in text for n in numbers):
            return
        marked = [*turns[:first], *(replace(turns[n], content=f"{MARK}{n}x") for n in numbers)]
        shown = set(re.findall(rf"{MARK}(\d+)x", self._template.render(marked, tools, open_reply=True)))
        for n in reversed(numbers):
            if str(n) not in shown and turns[n].content.strip() not in text:
                raise BadSample(f"the chat template leaves out turn {n + 1}, a {history[n].role} turn")

    def reply(self, history: Sequence[Turn], tools: Tools, prompt: str, turn: Turn) -> str:
        """The text that the target writes after `prompt` to give this turn, with the token that ends it."""
        try:
            turn = self._reasoning.as_reply(prompt, turn)
        except BadSample as reason:
            raise BadSample(f"turn {len(history) + 1}: {reason}") from None
        if turn.calls and not tools:
            self.say("a reply calls a tool, and its record has no `tools`; add them if the target had some")
        *turns, turn = self._calls.fitted([*map(self._reasoning.as_history, history), turn])
        written = self._written(turns, tools, prompt, turn)
        if turn.calls and turn.content.strip() not in written:
            self.say("the chat template leaves out the text of a turn that also calls a tool")
        return self._endings.ended(written, bool(turn.calls))

    def cut_reply(self, history: Sequence[Turn], tools: Tools, prompt: str, turn: Turn) -> str:
        """The text of a recorded reply that was cut off, up to its last word."""
        turn = self._reasoning.as_cut_reply(prompt, turn)
        if turn.calls:
            *whole, last = turn.calls
            if isinstance(last.arguments, str):
                # A template would quote or refuse half a JSON object, so the reply ends before it.
                turn = replace(turn, calls=(*whole, replace(last, arguments={MARK: ""})))
        elif turn.content.strip():
            turn = replace(turn, content=turn.content + MARK)
        else:
            turn = replace(turn, reasoning=turn.reasoning + MARK)
        written, marked, _ = self.reply(history, tools, prompt, turn).partition(MARK)
        return written if marked else self._endings.unended(written)

    def has_answer(self, prompt: str, turn: Turn) -> bool:
        """Whether a recorded reply that was cut off got beyond its reasoning."""
        turn = self._reasoning.as_cut_reply(prompt, turn)
        return bool(turn.content.strip() or turn.calls)

    def turn_of(self, prompt: str, text: str, finished: bool) -> Turn | None:
        """What the target wrote after `prompt`, as a turn, or None if it never came to an answer."""
        if self._reasoning.has_no_answer(prompt, text, finished):
            return None
        return Turn("assistant", self._endings.unwrapped(text))

    def _written(self, history: Sequence[Turn], tools: Tools, prompt: str, turn: Turn) -> str:
        written, opening = self._continuation(history, tools, prompt, turn), self._template.opening
        if written is None and self._reasoning.ends_alike(prompt, opening):
            # With this turn, the template may rewrite earlier ones. Alone after a question, it has none.
            written = self._continuation([QUESTION], (), opening, turn)
        if written is not None:
            return written
        # The template shows even the last turn as history, which is not how the target wrote it.
        return self._reasoning.written_after(prompt, turn) + self._template.body(turn)

    def _continuation(self, history: Sequence[Turn], tools: Tools, prompt: str, turn: Turn) -> str | None:
        """What the template itself adds to the prompt for this turn, unless it loses the reasoning."""
        whole = self._template.render([*history, turn], tools)
        if not whole.startswith(prompt) or self._reasoning.leaves_open(prompt, whole[len(prompt) :]):
            return None
        if turn.reasoning and whole == self._template.render([*history, replace(turn, reasoning="")], tools):
            return None
        return whole[len(prompt) :]

    def say(self, warning: str, topic: str = "") -> None:
        """Says each thing once."""
        if (topic or warning) not in self.said:
            self.said[topic or warning] = warning
            console.warn(warning)


def _has_tokenizer_code(target: str) -> bool:
    config = hub.fetch(target, "tokenizer_config.json")
    classes = config and files.read_json(config).get("auto_map")
    # In older files, the map lists the tokenizer's classes directly.
    return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


def _beyond(head: list[int], whole: list[int]) -> list[int] | None:
    return whole[len(head) :] if whole[: len(head)] == head else None
