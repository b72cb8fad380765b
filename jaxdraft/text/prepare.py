"""Fills a prepared folder from a corpus.

The corpus gives records, each record becomes a conversation, its transcript gives samples, and the folder
stores those in shards. Workers do this for batches of records. A conversation that lacks a reply comes back
to this process, where its transcript waits for the target.
"""

import itertools
import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from jaxdraft import console
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.data.dataset import Example, Sample, Skips
from jaxdraft.errors import BadSample, UserError
from jaxdraft.storage.prepared import Outcome
from jaxdraft.text.chat import Chat
from jaxdraft.text.corpus import Corpus, join_corpora, open_corpora, parsed
from jaxdraft.text.fields import TOO_DEEP
from jaxdraft.text.folder import opened_folder
from jaxdraft.text.records import Conversation
from jaxdraft.text.transcript import Transcriber, Transcript
from jaxdraft.text.workers import Workers, spare_cores

_RECORDS, _BYTES = 256, 2**17  # that end a batch

_Numbered = Iterable[tuple[int, tuple[str, Any]]]
_Batch = list[tuple[int, str, bytes]]  # each record's number, its place, and itself, pickled
_Done = tuple[int, str, Outcome | Conversation]  # a conversation, if it needs the target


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


def corpus_of(settings: PrepareSettings) -> Corpus:
    return join_corpora(open_corpora(settings.data_path, settings.subset, settings.split))


def prepare_data(
    settings: PrepareSettings,
    write_replies: WriteReplies,
    on_example: Callable[[Example], None] | None = None,
) -> dict[str, int]:
    """Starts, continues, repairs or merely confirms the folder. Returns its counts."""
    corpus = corpus_of(settings)
    transcriber = Transcriber.of(settings)
    # Where the target writes all replies, it sets the pace, and workers would only take its memory.
    workers = Workers(0 if settings.regenerate else spare_cores())
    with opened_folder(settings, corpus, transcriber) as folder, workers:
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

            entries = _tokenized(records, transcriber, workers)
            _Conversations(entries, transcriber, keep, on_example).run(write_replies)
        return folder.finish(total, skips)


def _records(corpus: Corpus, settings: PrepareSettings) -> _Numbered:
    return enumerate(itertools.islice(corpus.records(), settings.max_samples))


def _batches(records: _Numbered) -> Iterator[_Batch]:
    batch: _Batch = []
    size = 0
    for number, (place, record) in records:
        try:
            content = pickle.dumps(record)
        except RecursionError:
            content = pickle.dumps(BadSample(TOO_DEEP))
        batch.append((number, place, content))
        size += len(content)
        if len(batch) == _RECORDS or size >= _BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _survey(corpus: Corpus, settings: PrepareSettings, skips: Skips, workers: Workers) -> tuple[int, bool]:
    """Reads the input once, so that its faults show before the target has spent any time on it."""
    total, has_text, unread = 0, False, Counter[str]()
    with console.progress("Reading", None) as advance:
        for found in workers.map(_survey_batch, _batches(_records(corpus, settings))):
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


@dataclass
class _Survey:
    records: int
    has_text: bool = False
    tokenized: str | None = None  # the place of the first such record
    skipped: list[tuple[str, str]] = field(default_factory=list)
    unread: Counter[str] = field(default_factory=Counter)


def _survey_batch(batch: _Batch) -> _Survey:
    found = _Survey(len(batch))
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


def _tokenized(records: _Numbered, transcriber: Transcriber, workers: Workers) -> Iterator[_Done]:
    for done, warnings in workers.map(partial(_tokenize_batch, transcriber), _batches(records)):
        for topic, warning in warnings.items():
            transcriber.chat.say(warning, topic)
        yield from done


def _tokenize_batch(transcriber: Transcriber, batch: _Batch) -> tuple[list[_Done], dict[str, str]]:
    """With the chat's warnings by topic, since a worker prints none."""
    entries = [(number, place, parsed(pickle.loads(content))[0]) for number, place, content in batch]
    done = [(number, place, _without_target(place, entry, transcriber)) for number, place, entry in entries]
    has_text = any(isinstance(entry, Conversation) for _, _, entry in entries)
    return done, dict(transcriber.chat.said) if has_text else {}


def _without_target(
    place: str, entry: Conversation | Sample | BadSample, transcriber: Transcriber
) -> Outcome | Conversation:
    if isinstance(entry, Sample):
        return Outcome(place, [entry])
    if isinstance(entry, BadSample):
        return Outcome(place, skipped=str(entry))
    if transcriber.needs_target(entry):
        return entry
    transcript = transcriber.start(entry)
    try:
        transcript.advance()
    except BadSample as reason:
        return Outcome(place, skipped=str(reason))
    return Outcome(place, transcript.samples, transcript.counts)


def _repeated_tokens(samples: list[Sample]) -> int:
    """The context of a conversation's earlier samples, which its last sample holds again."""
    return sum(int((~sample.loss_mask).sum()) for sample in samples[:-1])


@dataclass
class _Conversations:
    """Keeps the target busy: it gets a later turn as soon as the one before has ended."""

    entries: Iterator[_Done]
    transcriber: Transcriber
    on_outcome: Callable[[int, Outcome], None]
    on_example: Callable[[Example], None] | None

    def __post_init__(self) -> None:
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
            for reply in write_replies(self.transcriber.chat, self, self._refusals.__setitem__):
                if len(reply.token_ids):
                    self._open[reply.key][1].answer(reply.token_ids, reply.finished, reply.states)
                    self._advance(reply.key)
                else:
                    self._give_up(reply.key)

    def _has_prompt(self) -> bool:
        while not self._prompts and (numbered := next(self.entries, None)):
            number, place, entry = numbered
            if isinstance(entry, Outcome):
                self.on_outcome(number, entry)
            else:
                self._open[number] = place, self.transcriber.start(entry)
                self._advance(number)
        return bool(self._prompts)

    def _advance(self, number: int) -> None:
        transcript = self._open[number][1]
        try:
            prompt = transcript.advance()
        except BadSample as reason:
            self._skip(number, reason)
            return
        transcript.samples = [self._without_states(sample) for sample in transcript.samples]
        if prompt is None:
            self._finish(number)
        else:
            self._prompts.append((number, prompt))

    def _without_states(self, sample: Sample) -> Sample:
        if self.on_example and isinstance(sample, Example):
            self.on_example(sample)
        return Sample(sample.token_ids, sample.loss_mask)

    def _give_up(self, number: int) -> None:
        """Keeps the replies before the refused one."""
        transcript = self._open[number][1]
        reason = self._refusals.pop(number, "its prompt leaves no room in the target's context")
        transcript.close()
        if transcript.samples:
            transcript.counts["conversations_cut_short"] += 1
            self._finish(number)
        else:
            self._skip(number, reason)

    def _finish(self, number: int) -> None:
        place, transcript = self._open.pop(number)
        self.on_outcome(number, Outcome(place, transcript.samples, transcript.counts))

    def _skip(self, number: int, reason: object) -> None:
        self.on_outcome(number, Outcome(self._open.pop(number)[0], skipped=str(reason)))
