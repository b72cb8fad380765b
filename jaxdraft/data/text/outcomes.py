"""What becomes of records without the target. Any process can work this out, a batch at a time."""

import json
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from jaxdraft.config.prepare import PrepareSettings
from jaxdraft.data.example import Sample
from jaxdraft.data.store.prepared_shards import Outcome
from jaxdraft.data.text.chat import Chat, load_tokenizer
from jaxdraft.data.text.conversation import UNWRITTEN, Conversation
from jaxdraft.data.text.corpus import parsed
from jaxdraft.data.text.fields import MAX_NESTING
from jaxdraft.data.text.transcript import Transcript
from jaxdraft.errors import BadSample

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
