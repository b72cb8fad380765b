"""A reply's reasoning: finding it in recorded text, and writing it as the target would."""

from collections.abc import Callable
from dataclasses import replace

from jaxdraft.data.text.conversation import Turn
from jaxdraft.data.text.frame import THINK, is_switched_off, learn_frame
from jaxdraft.data.text.template import ANSWER, MARK, OTHER_MARK, QUESTION, TAG, Template
from jaxdraft.errors import BadSample


class ReasoningManner:
    """What a template does with reasoning, under one set of options."""

    def __init__(self, template: Template, say: Callable[[str], None]) -> None:
        learnt = learn_frame(template)
        self._frame, self._has_frame, self._say = learnt or THINK, learnt is not None, say
        self._switched_off = is_switched_off(template, learnt)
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
