"""A reply's reasoning: the frame that a template puts around it, finding it in text, and writing it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from jaxdraft.errors import BadSample
from jaxdraft.text.messages import Turn
from jaxdraft.text.template import ANSWER, CALL, MARK, OTHER_MARK, QUESTION, TAG, Template

_SWITCHES = ("enable_thinking", "thinking", "enable_reasoning")


@dataclass(frozen=True)
class Frame:
    """A reply is `opener`, the reasoning, `closer`, `lead`, and the answer. A prompt may hold its start."""

    opener: str
    closer: str
    lead: str = ""
    # What belongs to the frame where it stands next to a tag. If the template does not show its spacing,
    # nothing does: a recorded reply's own is then the best guess.
    spacing: str = ""

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener.strip())

    def is_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((self.closer.strip(), (self.closer + self.lead).strip()))

    def starts(self, text: str) -> bool:
        return text.lstrip().startswith(self.opener.strip())

    def split(self, text: str) -> tuple[str, str] | None:
        """The reasoning and the answer, if the text has the end of the frame."""
        closer, lead = re.escape(self.closer.strip()), re.escape(self.lead.strip())
        closer = rf"(?!(?<=`){closer}`){closer}"  # Between backticks, it is only quoted.
        if not (end := re.search(rf"{closer}\s*{lead}" if lead else closer, text)):
            return None
        return self.without_opener(text[: end.start()]), text[end.end() :]

    def without_opener(self, text: str) -> str:
        return text.lstrip().removeprefix(self.opener.strip()) if self.starts(text) else text


THINK = Frame("<think>", "</think>")
"""How data sets spell reasoning inside a reply's text, whatever the target's own frame."""


class ReasoningFormat:
    """What a template does with reasoning, under one set of options."""

    def __init__(self, template: Template, say: Callable[[str], None]) -> None:
        learnt = _shown_frame(template) or _hidden_frame(template.tokenizer, template.replacement)
        self._frame, self._has_frame, self._say = learnt or THINK, learnt is not None, say
        self._switched_off = _is_switched_off(template, learnt)
        self._spellings = (self._frame, THINK) if learnt or self._switched_off else ()

        lead = template.probe(ANSWER).partition(MARK)[0].partition(template.opening)[2]
        self._lead_without_reasoning = lead if TAG.search(lead) else ""
        spaced = f"\n\n\n{MARK}"
        history = template.probe(replace(ANSWER, content=OTHER_MARK + self._frame.closer + spaced), QUESTION)
        self._history_keeps_newlines = spaced in history and OTHER_MARK not in history

    def as_history(self, turn: Turn) -> Turn:
        """An earlier turn. The newlines that followed its reasoning stay only if the template keeps them."""
        parted = self._parted(turn)
        if parted.content == turn.content or self._history_keeps_newlines:
            return parted
        return replace(parted, content=parted.content.lstrip("\n"))

    def as_reply(self, prompt: str, turn: Turn) -> Turn:
        """The turn with only such reasoning as the target could write after `prompt`."""
        turn = self._parted(turn)
        if self._is_unclosed(turn.content):
            raise BadSample("its reasoning is never closed")
        is_off = self._is_closed(prompt) or (self._switched_off and not self._is_open(prompt))
        if not turn.reasoning or (self._spellings and not is_off):
            return turn
        why = "the prompt turns thinking off" if is_off else "the chat template shows no reasoning"
        if not (turn.content.strip() or turn.calls):
            raise BadSample(f"it has only reasoning, and {why}")
        if turn.reasoning.strip():
            self._say(f"{why}, so the reasoning of replies is left out")
        return replace(turn, reasoning="", content=turn.content.lstrip("\n"))

    def as_cut_reply(self, prompt: str, turn: Turn) -> Turn:
        """A reply that was cut off may have stopped before the end of its frame."""
        parted = self._parted(turn)
        is_bare = parted == turn and not (turn.reasoning or turn.calls)
        if is_bare and self.has_no_answer(prompt, turn.content, finished=False):
            return self._parted(replace(turn, content="", reasoning=turn.content))
        return parted

    def leaves_open(self, prompt: str, written: str) -> bool:
        return self._is_open(prompt) and self._frame.closer.strip() not in written

    def written_after(self, prompt: str, turn: Turn) -> str:
        """What the target writes between `prompt` and this turn's text or calls."""
        frame = self._frame
        lead = frame.lead if turn.content.strip() else ""
        if self._is_open(prompt):
            opener = "" if prompt[-1].isspace() else frame.opener.removeprefix(frame.opener.rstrip())
        elif turn.reasoning:
            opener = frame.opener
        else:
            return lead if prompt.rstrip().endswith(frame.closer.strip()) else ""
        reasoning = turn.reasoning.lstrip("\n") if (prompt + opener).endswith("\n") else turn.reasoning
        return opener + reasoning + frame.closer + lead

    def has_no_answer(self, prompt: str, text: str, finished: bool) -> bool:
        """Whether what the target wrote after `prompt` stops before any answer."""
        if not self._has_frame:
            return False
        answer = self._parted(Turn("assistant", text)).content
        if answer != text:
            return not (finished or answer.strip())
        opener = self._frame.opener.strip()
        first_tag = TAG.match(opener)
        if self._is_unclosed(text) or (first_tag and text.lstrip().startswith(first_tag[0])):
            return True
        return not finished and (self._is_open(prompt) or opener.startswith(text.strip()))

    def ends_alike(self, prompt: str, other: str) -> bool:
        return all(test(prompt) == test(other) for test in (self._is_open, self._is_closed))

    def _parted(self, turn: Turn) -> Turn:
        """The turn with its reasoning in a field of its own, and no frame in either field."""
        if turn.role != "assistant":
            return turn
        reasoning, spacing = self._unframed(turn.reasoning), self._frame.spacing
        text = turn.content.removeprefix(self._lead_without_reasoning)
        for frame in self._spellings:
            # Beside a field of reasoning, a closer alone is only quoted.
            if (not reasoning or frame.starts(text)) and (parts := frame.split(text)):
                inline = parts[0].strip(spacing)
                if inline.strip() not in reasoning:
                    reasoning = f"{reasoning}\n\n{inline}" if reasoning else inline
                return replace(turn, reasoning=reasoning or inline, content=parts[1].lstrip(spacing))
        return replace(turn, reasoning=reasoning, content=text)

    def _unframed(self, reasoning: str) -> str:
        for frame in self._spellings:
            if frame.starts(reasoning):
                parts = frame.split(reasoning) or (frame.without_opener(reasoning), "")
                return (parts[0] + parts[1].rstrip()).strip(self._frame.spacing)
        return reasoning

    def _is_unclosed(self, text: str) -> bool:
        return any(frame.starts(text) and not frame.split(text) for frame in self._spellings)

    def _is_open(self, prompt: str) -> bool:
        return self._has_frame and self._frame.is_open(prompt)

    def _is_closed(self, prompt: str) -> bool:
        return self._has_frame and self._frame.is_closed(prompt)


def _is_switched_off(template: Template, frame: Frame | None) -> bool:
    """Whether the prompt tells the target not to reason, by a closed frame or in its words."""
    if frame and (frame.is_open(template.opening) or frame.is_closed(template.opening)):
        return frame.is_closed(template.opening)
    return any(
        template.having({name: False}).opening == template.opening != template.having({name: True}).opening
        for name in _SWITCHES
    )


def _shown_frame(template: Template) -> Frame | None:
    """From a reply that shows its reasoning. Some templates show it only in one that calls a tool."""
    for answer in (ANSWER, replace(ANSWER, calls=(CALL,))):
        before, _, after = template.probe(replace(answer, reasoning=OTHER_MARK)).partition(OTHER_MARK)
        if not (after and (opening := template.opening.rstrip()) and before.startswith(opening)):
            continue
        opener = before.removeprefix(template.opening if before.startswith(template.opening) else opening)
        if not opener.strip():
            opener = _last_word(opening) + before.removeprefix(opening)
        ending = after.removesuffix(template.body(answer)).partition(MARK)[0]
        if closer := re.match(rf"\s*(?:{TAG.pattern}|\S[^\n]*)\s*", ending):
            spacing = "\n " if " " in (opener[-1], closer[0][0], closer[0][-1]) else "\n"
            return Frame(opener, closer[0], ending[closer.end() :], spacing)
    return None


@lru_cache(maxsize=8)
def _hidden_frame(tokenizer: Any, replacement: str | None) -> Frame | None:
    """From the template under other options, or else from the tags in its source."""
    template = Template(tokenizer, replacement)
    variants = [template, *(template.having({name: True}) for name in _names(template.source))]
    shown = next(filter(None, map(_shown_frame, variants)), None)
    if shown:
        return shown
    variants += [template.having({name: False}) for name in _SWITCHES]
    return next(_tagged_frames(template, {variant.opening.rstrip() for variant in variants}), None)


def _tagged_frames(template: Template, openings: set[str]) -> Iterator[Frame]:
    """A closer shows itself by cutting earlier replies, and a pair of tags by ending a prompt."""
    reply = template.probe(ANSWER)
    endings = sorted(opening.rpartition(QUESTION.content)[2] for opening in openings if opening)
    for closer in sorted(dict.fromkeys(TAG.findall(template.source)), key=lambda tag: "/" not in tag):
        opener = closer.replace("/", "", 1)
        history = template.probe(replace(ANSWER, content=OTHER_MARK + closer + MARK), QUESTION)
        if MARK in history and OTHER_MARK not in history:
            if opener == closer:
                opener = next((word for word in map(_last_word, endings) if word not in reply), THINK.opener)
        elif (
            opener == closer
            or closer in reply.partition(MARK)[2]
            or not any(opener in end for end in endings)
        ):
            continue
        yield Frame(opener, closer)
    if THINK.closer in template.source or any(map(THINK.is_open, openings)):
        yield THINK


def _names(source: str) -> list[str]:
    """Among them are the template's variables."""
    statements = " ".join(re.findall(r"\{[%{].*?[%}]\}", source, re.DOTALL))
    return list(dict.fromkeys(re.findall(r"(?<![.\w])[A-Za-z_]\w+", statements)))


def _last_word(text: str) -> str:
    found = re.search(rf"(?:{TAG.pattern})$", text) or re.search(r"\S*$", text)
    return found[0] if found else ""
