"""From a conversation to samples: each reply supervised once, in the context that the target saw."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxdraft.config.commands import PrepareSettings
from jaxdraft.data.dataset import Example, Sample, Skips
from jaxdraft.errors import BadSample
from jaxdraft.text.chat import Chat, load_tokenizer
from jaxdraft.text.corpus import open_corpus
from jaxdraft.text.messages import UNWRITTEN, Turn
from jaxdraft.text.records import LOG_THE_IDS, Conversation

# Each reply's prompt is rendered from all turns before it, so a chat's cost grows with its square.
_MAX_RENDERED = 2**29  # a chat's characters, times its supervised replies
_TURN_COST = 1000  # A turn or a tool takes a template as long as so many characters.
MAX_REPEATED = 2**23  # tokens in a chat's samples before its last
_FEWER_REPLIES = 'split it, or give some of its replies "weight": 0'
_COMPARED = 40  # characters of a logged reply that must be in the text of its ids


@dataclass(frozen=True)
class Prompt:
    token_ids: Int[np.ndarray, "tokens"]
    category: str | None
    place: str


class Transcript:
    """Goes through a conversation turn by turn, and stops wherever the target must write.

    A sample grows for as long as each prompt continues its text. Where the template has rewritten an
    earlier turn, a new sample starts, in which the earlier replies are only context.
    """

    def __init__(
        self, chat: Chat, conversation: Conversation, regenerate: bool = False, drop_missing: bool = False
    ) -> None:
        self.samples: list[Sample] = []
        self.counts: Counter[str] = Counter()
        self._plain_chat, self._conversation = chat, conversation
        self._turns, self._tools = tuple(map(chat.with_joined_parts, conversation.turns)), conversation.tools
        self._regenerate, self._drop_missing = regenerate, drop_missing
        self._history: list[Turn] = []
        self._text = ""
        self._ids: list[int] = []
        self._mask: list[bool] = []
        self._states: np.ndarray | None = None

    @cached_property
    def _chat(self) -> Chat:
        """Opened late, so that options which the template refuses fail in `advance`, as all faults do."""
        return self._plain_chat.with_options(self._conversation.template_options)

    def advance(self) -> list[int] | None:
        """Gives the next prompt that the target must answer, or None once `samples` is whole."""
        if not self._history:
            _check_size(self._conversation)
        for turn in self._turns[len(self._history) :]:
            if turn is UNWRITTEN and self._drop_missing:
                self.counts["missing_replies_dropped"] += 1
                break
            is_last = len(self._history) + 1 == len(self._turns)
            is_void = _is_empty(turn) and not self._regenerate
            if turn.role != "assistant":
                pass
            elif not (self._history and turn.supervised) or (is_void and not is_last):
                self.counts["replies_kept_as_context"] += 1
            elif is_last and (served := _served_ids(self._chat, self._conversation, self._regenerate)):
                self._add_served(served, turn)
                if self._regenerate:
                    return list(self._ids)
            elif is_void:
                raise BadSample(f"turn {len(self._history) + 1}: the reply is empty")
            else:
                prompt = self._chat.prompt(self._history, self._tools)
                seam = self._add_prompt(prompt)
                if is_last:
                    self._check_last_prompt()
                if self._regenerate or turn is UNWRITTEN:
                    self._states = None  # They are large, and the reply brings them again.
                    return list(self._ids)
                self._add_recorded(turn, prompt, seam)
                if not (turn.finished or self._chat.has_answer(prompt, turn)):
                    self._end_in_reasoning()
                    break
            self._history.append(turn)
        self.close()
        if not self.samples:
            raise BadSample("it has no reply to train on")
        return None

    def answer(self, token_ids: Sequence[int], finished: bool, states: np.ndarray | None = None) -> None:
        """Takes the target's reply to the last prompt. `states` cover that prompt and the reply."""
        ids = [int(token) for token in token_ids]
        self.counts.update(replies_written=1, replies_cut_short=int(not finished))
        decode = self._chat.tokenizer.decode
        written = self._chat.turn_of(self._text, decode(ids[:-1] if finished else ids), finished)
        self._extend(decode(ids), ids, supervised=True)
        self._states = states
        recorded, *later = self._turns[len(self._history) :]
        if later and later[0].role == "tool" and not _is_empty(recorded):
            # The tool results that follow answer the recorded call, not whatever the target wrote instead.
            self._history.append(recorded)
        elif written:
            self._history.append(written)
        else:
            self._end_in_reasoning()

    def growing(self) -> Sample:
        """The sample as it stands while a reply is awaited."""
        return Sample(np.array(self._ids, np.int32), np.array(self._mask))

    def close(self) -> None:
        """Ends the growing sample. It is an `Example` if the target gave the states of all its tokens."""
        if any(self._mask):
            length = len(self._mask) - self._mask[::-1].index(True)
            ids, mask = np.array(self._ids[:length], np.int32), np.array(self._mask[:length])
            states = self._states
            if states is not None and len(states) == len(ids):
                self.samples.append(Example(ids, mask, states[:, :-1], states[:, -1]))
            else:
                self.samples.append(Sample(ids, mask))
        self._text, self._ids, self._mask, self._states = "", [], [], None

    def _add_served(self, served: Sample, turn: Turn) -> None:
        prompt = served.token_ids[~served.loss_mask].tolist()
        self.close()
        self._extend(self._chat.tokenizer.decode(prompt), prompt, supervised=False)
        if not self._regenerate:
            self._extend("", served.token_ids[served.loss_mask].tolist(), supervised=True)
            self.counts["replies_cut_short"] += not turn.finished

    def _check_last_prompt(self) -> None:
        if self._chat.is_rendered(self._conversation.bare_prompt):
            raise BadSample(f"its prompt has been through the chat template already; {LOG_THE_IDS}")
        is_only, logged = not (self.samples or any(self._mask)), self._conversation.served_length
        if is_only and logged not in (0, len(self._ids)):
            self.counts["prompts_of_another_length"] += 1
            self._chat.say(
                f"a prompt has {len(self._ids):,} tokens here, and {logged:,} by its log's `usage`. Unless "
                "another model served it, give the server's --chat-template and --chat-template-kwargs, "
                "or log the ids with vLLM's return_token_ids",
                topic="usage",
            )

    def _add_prompt(self, prompt: str) -> str:
        """Returns as much of the prompt's end as decides how the reply is tokenized."""
        if self._text and prompt.startswith(self._text):
            # No token reaches across an end token, so the earlier turns need not be tokenized again.
            before, added = self._chat.end_token or self._text, prompt[len(self._text) :]
            if (ids := self._chat.encode_after(before, added)) is not None:
                self._extend(added, ids, supervised=False)
                return before + added
        self.close()
        if sum(len(sample.token_ids) for sample in self.samples) > MAX_REPEATED:
            raise BadSample(
                f"the chat template rewrites earlier turns, and their copies pass the limit of "
                f"{MAX_REPEATED:,} tokens; {_FEWER_REPLIES}"
            )
        self._extend(prompt, self._chat.encode_prompt(prompt), supervised=False)
        return prompt

    def _add_recorded(self, turn: Turn, prompt: str, seam: str) -> None:
        chat = self._chat
        text = (chat.reply if turn.finished else chat.cut_reply)(self._history, self._tools, prompt, turn)
        if not turn.finished:
            self.counts["replies_cut_short"] += 1
        # The target cannot change its prompt's last token, whatever would merge with it.
        ids = chat.encode_after(seam, text) or chat.encode_after(chat.end_token, text)
        self._extend(text, ids or chat.encode(text), supervised=True)

    def _end_in_reasoning(self) -> None:
        """A later turn would respond to an answer that was never given."""
        if len(self._turns) > len(self._history) + 1:
            self.counts["conversations_ended_in_reasoning"] += 1
        self._turns = tuple(self._history)

    def _extend(self, text: str, ids: list[int], supervised: bool) -> None:
        self._text += text
        self._ids += ids
        self._mask += [supervised] * len(ids)


@dataclass(frozen=True)
class Transcriber:
    """Starts a job's transcripts. Each process opens the chat once, and only if it meets text."""

    target: str
    trust_remote_code: bool
    template: str | None
    template_options: str  # as JSON
    regenerate: bool
    drop_missing: bool

    @classmethod
    def of(cls, settings: PrepareSettings) -> "Transcriber":
        template, options = settings.read_chat_template(), json.dumps(settings.template_options())
        drop = settings.missing_replies == "drop"
        return cls(
            str(settings.target), settings.trust_remote_code, template, options, settings.regenerate, drop
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _transcriber_of_worker, astuple(self)

    @cached_property
    def chat(self) -> Chat:
        tokenizer = load_tokenizer(self.target, self.trust_remote_code)
        return Chat(tokenizer, self.template, json.loads(self.template_options))

    def needs_target(self, conversation: Conversation) -> bool:
        lacks_reply = any(turn is UNWRITTEN for turn in conversation.turns)
        return self.regenerate or (lacks_reply and not self.drop_missing)

    def start(self, conversation: Conversation) -> Transcript:
        return Transcript(self.chat, conversation, self.regenerate, self.drop_missing)


def read_prompts(
    path: str | Path, chat: Chat, skips: Skips, subset: str | None = None, split: str | None = None
) -> Iterator[Prompt]:
    """What precedes the first reply of each conversation. A drafter is evaluated on these."""
    for place, entry in open_corpus(path, subset, split).usable(skips):
        with skips.catching(place):
            if isinstance(entry, Conversation):
                ids = Transcript(chat, entry, regenerate=True).advance()
                yield Prompt(np.array(ids, np.int32), entry.category, place)
            elif entry.loss_mask[0]:
                raise BadSample("it starts with a reply")
            else:
                yield Prompt(entry.token_ids[: entry.loss_mask.argmax()], None, place)


@cache
def _transcriber_of_worker(*fields: Any) -> Transcriber:
    return Transcriber(*fields)


def _served_ids(chat: Chat, conversation: Conversation, regenerate: bool) -> Sample | None:
    """The log's ids of the last reply and its prompt, unless they are another tokenizer's."""
    if not (served := conversation.served):
        return None
    reply = conversation.turns[-1]
    words = "".join((reply.calls[0].name if reply.calls else reply.content or reply.reasoning).split())
    is_known = served.token_ids.max() < len(chat.tokenizer)
    text = chat.tokenizer.decode(served.token_ids[served.loss_mask].tolist()) if is_known else ""
    if is_known and words[:_COMPARED] in "".join(text.split()):
        return served
    if regenerate:
        return None
    remedy = "if another model wrote it, give --regenerate"
    if not is_known or len(words) >= _COMPARED:
        raise BadSample(f"with the target's tokenizer, its token ids do not give its reply; {remedy}")
    # A short text may stand in for one that was removed from the log.
    chat.say(f"a log's token ids are taken, though they do not give its short reply; {remedy}")
    return served


def _check_size(conversation: Conversation) -> None:
    turns, tools = conversation.turns, conversation.tools
    replies = sum(turn.role == "assistant" and turn.supervised for turn in turns)
    size = sum(_TURN_COST + len(turn.content) + len(turn.reasoning) + len(str(turn.calls)) for turn in turns)
    size += _TURN_COST * len(tools) + len(str(tools))
    if replies > 1 and replies * size > _MAX_RENDERED:
        raise BadSample(f"it is too long to render again for each of {replies:,} replies; {_FEWER_REPLIES}")


def _is_empty(turn: Turn) -> bool:
    recorded_reply = turn.role == "assistant" and turn is not UNWRITTEN
    return recorded_reply and not (turn.content.strip() or turn.reasoning or turn.calls)
