"""Datasets that are made of others, and one of samples that do not exist yet."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Int

from jaxdraft.data.dataset import (
    CodedExample,
    Counts,
    Dataset,
    Example,
    FeatureDataset,
    FeatureInfo,
    Keys,
    Sample,
    SampleIndex,
    Spans,
)
from jaxdraft.errors import BadSample

T = TypeVar("T")

_ABSENT, _SKIPPED = -1, -2


class Concat(Dataset):
    """Several datasets, numbered end to end."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        self.parts = tuple(parts)
        self.firsts: Int[np.ndarray, "parts+1"] = np.cumsum([0, *map(len, parts)])

    @staticmethod
    def of(parts: Sequence[Dataset]) -> Dataset:
        """A single part stays itself, and so keeps its fingerprint."""
        return Concat(parts) if len(parts) > 1 else parts[0]

    @cached_property
    def index(self) -> SampleIndex:  # type: ignore[override]
        spans = [part.index.spans + np.array([self.firsts[n], 0, 0]) for n, part in enumerate(self.parts)]
        return SampleIndex(np.concatenate([part.index.lengths for part in self.parts]), np.concatenate(spans))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(" ".join(part.fingerprint for part in self.parts).encode()).hexdigest()

    def token_counts(self) -> Counts:
        total = np.zeros(0, np.int64)
        for part in filter(len, self.parts):
            if not len(counts := part.token_counts()):
                return counts
            shorter, total = sorted([total, counts], key=len)
            total[: len(shorter)] += shorter
        return total

    def sample(self, number: int) -> Sample:
        part, own = self.locate(number)
        return self.parts[part].sample(own)

    def samples(self, numbers: Iterable[int]) -> Iterator[tuple[int, Sample]]:
        wanted = np.sort(np.fromiter(numbers, np.int64))
        groups = np.split(wanted, wanted.searchsorted(self.firsts[1:-1]))
        for part, first, group in zip(self.parts, self.firsts.tolist(), groups, strict=False):
            if own := (group - first).tolist():
                yield from ((first + number, sample) for number, sample in part.samples(own))

    def place(self, number: int) -> str:
        part, own = self.locate(number)
        return self.parts[part].place(own)

    def locate(self, number: int) -> tuple[int, int]:
        """The part, and the sample's number in it."""
        if not 0 <= number < self.firsts[-1]:
            raise IndexError(f"There is no sample {number}")
        part = int(self.firsts.searchsorted(number, side="right")) - 1
        return part, int(number - self.firsts[part])


@dataclass(eq=False)
class Select(Dataset):
    """Some samples of a dataset."""

    whole: Dataset
    numbers: Int[np.ndarray, "chosen"]  # ascending

    @classmethod
    def without(cls, whole: Dataset, numbers: Collection[int]) -> Dataset:
        return cls(whole, np.delete(np.arange(len(whole)), list(numbers))) if numbers else whole

    @cached_property
    def index(self) -> SampleIndex:  # type: ignore[override]
        return self.whole.index.select(self.numbers)

    @cached_property
    def fingerprint(self) -> str:
        content = self.whole.fingerprint.encode() + self.numbers.astype("<i8").tobytes()
        return hashlib.sha256(content).hexdigest()

    def sample(self, number: int) -> Sample:
        return self.whole.sample(int(self.numbers[number]))

    def place(self, number: int) -> str:
        return self.whole.place(int(self.numbers[number]))


class FeatureView(FeatureDataset):
    """The samples of `tokens`, with the states that a subclass's `read` gives them."""

    def __init__(self, tokens: Dataset, info: FeatureInfo) -> None:
        self.tokens, self.info = tokens, info

    @cached_property
    def index(self) -> SampleIndex:  # type: ignore[override]
        return self.tokens.index

    @cached_property
    def fingerprint(self) -> str:
        return self.tokens.fingerprint

    def token_counts(self) -> Counts:
        return self.tokens.token_counts()

    def known_keys(self) -> Keys | None:
        return self.tokens.known_keys()

    def sample(self, number: int) -> Sample:
        return self.tokens.sample(number)

    def samples(self, numbers: Iterable[int]) -> Iterator[tuple[int, Sample]]:
        return self.tokens.samples(numbers)

    def place(self, number: int) -> str:
        return self.tokens.place(number)


class ConcatFeatures(FeatureView):
    """Its parts may differ in codec. `info` has the type that holds them all."""

    tokens: Concat

    def __init__(self, parts: Sequence[FeatureDataset], info: FeatureInfo) -> None:
        super().__init__(Concat(parts), info)
        self.parts = tuple(parts)

    def read(self, spans: Spans) -> Iterator[Example | BadSample]:
        for example in self._in_order(spans, [part.read for part in self.parts]):
            if isinstance(example, Example):
                states = example.aux_states, example.last_state
                typed = (each.astype(self.info.dtype, copy=False) for each in states)
                example = Example(example.token_ids, example.loss_mask, *typed)
            yield example

    def read_coded(self, spans: Spans) -> Iterator[CodedExample | BadSample]:
        if self.info.coding is None:
            return super().read_coded(spans)
        return self._in_order(spans, [part.read_coded for part in self.parts])

    def parts_to_check(self) -> Sequence[FeatureDataset]:
        """A few samples of the whole would miss a small part."""
        return self.parts

    @property
    def coding_error(self) -> float:
        return max(part.coding_error for part in self.parts)

    def _in_order(self, spans: Spans, readers: Sequence[Callable[[Spans], Iterable[T]]]) -> Iterator[T]:
        """Each part is asked once, for all of its spans."""
        order, asked = [], defaultdict(list)
        for number, start, stop in spans:
            part, own = self.tokens.locate(number)
            order.append(part)
            asked[part].append((own, start, stop))
        answers = {part: iter(readers[part](own)) for part, own in asked.items()}
        return (next(answers[part]) for part in order)


class RotationFeatures(FeatureView):
    """All of a run's samples, so that one schedule serves every rotation, with the states of only some.

    Each store comes with the numbers of its samples. A `skipped` one keeps its number, and reads as bad.
    """

    is_partial = True

    def __init__(
        self,
        tokens: Dataset,
        info: FeatureInfo,
        stored: Sequence[tuple[FeatureDataset, Int[np.ndarray, "held"]]],
        skipped: Mapping[int, str],
    ) -> None:
        self._reasons, self.stores = skipped, [store for store, _ in stored]
        super().__init__(tokens, info.reading([store.info for store in self.stores]))
        self._stored = ConcatFeatures(self.stores, self.info)
        self._numbers = np.full(len(tokens), _ABSENT)
        self._numbers[list(skipped)] = _SKIPPED
        for (store, numbers), first in zip(stored, self._stored.tokens.firsts, strict=False):
            self._numbers[numbers] = first + np.arange(len(store))

    def read(self, spans: Spans) -> Iterator[Example | BadSample]:
        return self._read(self._stored.read, spans)

    def read_coded(self, spans: Spans) -> Iterator[CodedExample | BadSample]:
        return self._read(self._stored.read_coded, spans)

    def at_hand(self, numbers: Int[np.ndarray, "asked"]) -> Bool[np.ndarray, "asked"]:
        return self._numbers[numbers] != _ABSENT

    def parts_to_check(self) -> Sequence[FeatureDataset]:
        return self.stores[-1:]

    def _read(self, read: Callable[[Spans], Iterator[T]], spans: Spans) -> Iterator[T | BadSample]:
        own = [(int(self._numbers[number]), start, stop) for number, start, stop in spans]
        assert all(number != _ABSENT for number, _, _ in own), "only `steps_at_hand` are trained"
        found = read([span for span in own if span[0] != _SKIPPED])
        for (number, _, _), (stored, _, _) in zip(spans, own, strict=True):
            yield BadSample(self._reasons[number]) if stored == _SKIPPED else next(found)


@dataclass(eq=False)
class AssumedSamples(Dataset):
    """For planning a run whose data does not exist yet."""

    index: SampleIndex
    has_tokens = False

    @classmethod
    def of(cls, count: int, mean_tokens: int, supervised_share: float) -> "AssumedSamples":
        """Lengths spread evenly from 0.5 to 1.5 times the mean. Each sample's end is supervised."""
        spread = min(mean_tokens // 2, mean_tokens - 2)
        lengths = mean_tokens + np.rint(spread * (2 * np.arange(count) + 1 - count) / count).astype(np.int64)
        starts = np.clip(np.rint(lengths * (1 - supervised_share)).astype(np.int64), 1, lengths - 1)
        return cls(SampleIndex(lengths, np.stack([np.arange(count), starts, lengths], axis=1)))

    def sample(self, number: int) -> Sample:
        _, start, stop = self.index.spans[number]
        return Sample(np.zeros(stop, np.int32), np.arange(stop) >= start)

    def known_keys(self) -> Keys:
        """No two are alike."""
        return np.arange(1, len(self) + 1, dtype=np.uint64)
