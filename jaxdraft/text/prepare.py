"""What becomes of records without the target. Any process can work this out, a batch at a time.

Fills a prepared folder from a corpus, with the target writing the replies that are wanted.
"""

import itertools
import json
import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Protocol

from jaxdraft import console
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.data.dataset import Example, Sample, Skips
from jaxdraft.errors import BadSample, UserError
from jaxdraft.storage.prepared import Outcome
from jaxdraft.text.chat import Chat, load_tokenizer, open_chat
from jaxdraft.text.corpus import Corpus, join_corpora, open_corpora, parsed
from jaxdraft.text.fields import MAX_NESTING
from jaxdraft.text.folder import opened_folder
from jaxdraft.text.records import UNWRITTEN, Conversation
from jaxdraft.text.transcript import Transcript
from jaxdraft.text.workers import Workers, spare_cores

Numbered = Iterable[tuple[int, tuple[str, Any]]]
Done = tuple[int, str, Outcome | Conversation]
Batch = list[tuple[int, str, bytes]]
"""Each record's number, its place, and itself, pickled."""

_RECORDS, _BYTES = 256, 2**17  # that end a batch


def batches(records: Numbered) -> Iterator[Batch]:
    batch: Batch = []
    size = 0
    for number, (place, record) in records:
        try:
            content = pickle.dumps(record)
        except RecursionError:
            content = pickle.dumps(BadSample(f"it is nested more than {MAX_NESTING} deep"))
        batch.append((number, place, content))
        size += len(content)
        if len(batch) == _RECORDS or size >= _BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@dataclass
class Survey:
    records: int
    has_text: bool = False
    tokenized: str | None = None  # the place of the first such record
    skipped: list[tuple[str, str]] = field(default_factory=list)
    unread: Counter[str] = field(default_factory=Counter)


def survey(batch: Batch) -> Survey:
    found = Survey(len(batch))
    for _, place, content in batch:
        entry, unread = parsed(pickle.loads(content))
        found.unread.update(unread)
        if isinstance(entry, Conversation):
            found.has_text = True
        elif isinstance(entry, Sample):
            found.tokenized = found.tokenized or place
        else:
            found.skipped.append((place, str(entry)))
    return found


class Tokenizing:
    """Gives each record's outcome, or its conversation if that needs the target."""

    def __init__(self, settings: PrepareSettings, chat: Callable[[], Chat]) -> None:
        self._settings, self._chat = settings, chat
        self._regenerate, self._drop_missing = settings.regenerate, settings.missing_replies == "drop"

    def __getstate__(self) -> dict[str, Any]:
        """A worker opens a chat of its own, once. The settings of `run` may hold what pickle cannot send."""
        settings = self._settings
        source = (str(settings.target), settings.trust_remote_code, settings.read_chat_template())
        chat = partial(_own_chat, *source, json.dumps(settings.template_options()))
        return vars(self) | {"_settings": None, "_chat": chat}

    def __call__(self, batch: Batch) -> tuple[list[Done], dict[str, str]]:
        """With the chat's warnings by topic, since a worker prints none."""
        entries = [(number, place, parsed(pickle.loads(content))[0]) for number, place, content in batch]
        done = [(number, place, self._outcome(place, entry)) for number, place, entry in entries]
        has_text = any(isinstance(entry, Conversation) for _, _, entry in entries)
        return done, dict(self._chat().said) if has_text else {}

    def _outcome(self, place: str, entry: Conversation | Sample | BadSample) -> Outcome | Conversation:
        if isinstance(entry, Sample):
            return Outcome(place, [entry])
        if isinstance(entry, BadSample):
            return Outcome(place, skipped=str(entry))
        if self._regenerate or (not self._drop_missing and any(turn is UNWRITTEN for turn in entry.turns)):
            return entry
        transcript = Transcript(self._chat(), entry, drop_missing=self._drop_missing)
        try:
            transcript.advance()
        except BadSample as reason:
            return Outcome(place, skipped=str(reason))
        return Outcome(place, transcript.samples, transcript.counts)


@cache
def _own_chat(target: str, trust_remote_code: bool, template: str | None, options: str) -> Chat:
    return Chat(load_tokenizer(target, trust_remote_code), template, json.loads(options))


class Reply(Protocol):
    """No tokens means that the target refused the prompt."""

    @property
    def key(self) -> int: ...
    @property
    def token_ids(self) -> Any: ...
    @property
    def finished(self) -> bool: ...
    @property
    def states(self) -> Any: ...


Prompts = Iterator[tuple[int, list[int]]]
"""It stops when no prompt is ready. After any reply it may have more: that conversation's next turn."""

WriteReplies = Callable[[Chat, Prompts, Callable[[int, BadSample], None]], Iterable[Reply]]
"""Answers each (key, token ids), in any order. It may tell the third argument why it refuses one."""


def prepare_data(
    settings: PrepareSettings,
    write_replies: WriteReplies,
    on_example: Callable[[Example], None] | None = None,
) -> dict[str, int]:
    """Starts, continues, mends or merely confirms the folder. Returns its counts."""
    corpus = join_corpora(open_corpora(settings.data_path, settings.subset, settings.split))
    chat = cache(lambda: open_chat(settings.target, settings))
    # Where the target writes all replies, it sets the pace, and workers would only take its memory.
    workers = Workers(0 if settings.regenerate else spare_cores())
    with opened_folder(settings, corpus, chat) as folder, workers:
        if counts := folder.confirm():
            return counts
        skips = Skips(settings.max_bad_share)
        total, has_text = _survey(corpus, settings, skips, workers)
        if has_text:
            workers.preload("transformers.models.auto.tokenization_auto")
        missing = folder.begin(total, has_text)
        size = folder.conversations_a_shard
        records = (each for each in _records(corpus, settings) if each[0] // size in missing)
        with console.progress("Preparing", total, total - sum(missing.values())) as advance:
            waiting: dict[int, dict[int, Outcome]] = {}

            def keep(number: int, outcome: Outcome) -> None:
                if outcome.skipped:
                    skips.add(outcome.place, outcome.skipped)
                    skips.check(total)
                outcome.counts["repeated_tokens"] = _repeated_tokens(outcome.samples)
                # A shard has fixed conversations, so the order in which replies end leaves no trace.
                ended = waiting.setdefault(shard := number // size, {})
                ended[number] = outcome
                if len(ended) == missing[shard]:
                    folder.write(shard, [each for _, each in sorted(waiting.pop(shard).items())])
                advance()

            entries = _tokenized(records, settings, chat, workers)
            _Conversations(entries, chat, settings, keep, on_example).run(write_replies)
        return folder.finish(total, skips)


def _records(corpus: Corpus, settings: PrepareSettings) -> Numbered:
    return enumerate(itertools.islice(corpus.records(), settings.max_samples))


def _survey(corpus: Corpus, settings: PrepareSettings, skips: Skips, workers: Workers) -> tuple[int, bool]:
    """Reads the input once, so that its faults show before the target has spent any time on it."""
    total, has_text, unread = 0, False, Counter[str]()
    with console.progress("Reading", None) as advance:
        for found in workers.map(survey, batches(_records(corpus, settings))):
            if found.tokenized and settings.regenerate:
                raise UserError(
                    f"{found.tokenized} is already tokenized, so --regenerate cannot tell its turns apart."
                )
            total += found.records
            has_text |= found.has_text
            unread += found.unread
            for place, reason in found.skipped:
                skips.add(place, reason)
            advance(found.records)
    corpus.name_unread(unread, total)
    if not total:
        raise UserError(f"{corpus.name} holds no conversations.")
    skips.check(total)
    return total, has_text


def _tokenized(
    records: Numbered, settings: PrepareSettings, chat: Callable[[], Chat], workers: Workers
) -> Iterator[Done]:
    for done, warnings in workers.map(Tokenizing(settings, chat), batches(records)):
        for topic, warning in warnings.items():
            chat().say(warning, topic)
        yield from done


def _repeated_tokens(samples: list[Sample]) -> int:
    """The context of a conversation's earlier samples, which its last sample holds again."""
    return sum(int((~sample.loss_mask).sum()) for sample in samples[:-1])


def _hand_over(sample: Sample, on_example: Callable[[Example], None] | None) -> Sample:
    if on_example and isinstance(sample, Example):
        on_example(sample)
    return Sample(sample.token_ids, sample.loss_mask)


class _Conversations:
    """Keeps the target busy: it gets a later turn as soon as the one before has ended."""

    def __init__(
        self,
        entries: Iterator[Done],
        chat: Callable[[], Chat],
        settings: PrepareSettings,
        on_outcome: Callable[[int, Outcome], None],
        on_example: Callable[[Example], None] | None,
    ) -> None:
        self._on_example = on_example
        self._entries, self._chat, self._on_outcome = entries, chat, on_outcome
        self._regenerate, self._drop_missing = settings.regenerate, settings.missing_replies == "drop"
        self._open: dict[int, tuple[str, Transcript]] = {}
        self._prompts: deque[tuple[int, list[int]]] = deque()
        self._refusals: dict[int, BadSample] = {}

    def __iter__(self) -> Prompts:
        return self

    def __next__(self) -> tuple[int, list[int]]:
        if not self._has_prompt():
            raise StopIteration
        return self._prompts.popleft()

    def run(self, write_replies: WriteReplies) -> None:
        # Later turns can turn up after the target has seen the end of its prompts.
        while self._has_prompt():
            for reply in write_replies(self._chat(), self, self._refusals.__setitem__):
                if len(reply.token_ids):
                    self._open[reply.key][1].answer(reply.token_ids, reply.finished, reply.states)
                    self._advance(reply.key)
                else:
                    self._give_up(reply.key)

    def _has_prompt(self) -> bool:
        while not self._prompts and (numbered := next(self._entries, None)):
            number, place, entry = numbered
            if isinstance(entry, Outcome):
                self._on_outcome(number, entry)
            else:
                self._open[number] = (
                    place,
                    Transcript(self._chat(), entry, self._regenerate, self._drop_missing),
                )
                self._advance(number)
        return bool(self._prompts)

    def _advance(self, number: int) -> None:
        transcript = self._open[number][1]
        try:
            prompt = transcript.advance()
        except BadSample as reason:
            self._on_outcome(number, Outcome(self._open.pop(number)[0], skipped=str(reason)))
            return
        transcript.samples = [_hand_over(sample, self._on_example) for sample in transcript.samples]
        if prompt is None:
            self._on_outcome(
                number, Outcome(self._open.pop(number)[0], transcript.samples, transcript.counts)
            )
        else:
            self._prompts.append((number, prompt))

    def _give_up(self, number: int) -> None:
        """Keeps the replies before the refused one."""
        place, transcript = self._open.pop(number)
        reason = self._refusals.pop(number, "its prompt leaves no room in the target's context")
        transcript.close()
        if transcript.samples:
            transcript.counts["conversations_cut_short"] += 1
            self._on_outcome(number, Outcome(place, transcript.samples, transcript.counts))
        else:
            self._on_outcome(number, Outcome(place, skipped=str(reason)))
