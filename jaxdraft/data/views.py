"""Several sets of samples as one, numbered end to end.

Some of a run's samples as a set of their own, and the run's samples with the states of only some.

Samples that do not exist yet, for planning.
"""

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from jaxtyping import Bool, Int

from jaxdraft.data.dataset import (
    CodedExample,
    Example,
    FeatureInfo,
    FeatureSet,
    Sample,
    SampleIndex,
    SampleSet,
    readable_samples,
)
from jaxdraft.data.fingerprint import Counted, Counts
from jaxdraft.data.schedule import DataSchedule
from jaxdraft.errors import BadSample

Stretches = Sequence[tuple[int, int, int]]


class Joined:
    """A `SampleSet` that is `Counted`, as its parts must be."""

    def __init__(self, parts: Sequence[SampleSet]) -> None:
        self.parts = tuple(parts)
        self.firsts: Int[np.ndarray, "parts+1"] = np.cumsum([0, *(len(p.index.lengths) for p in parts)])

    @cached_property
    def index(self) -> SampleIndex:
        spans = [part.index.spans + np.array([self.firsts[n], 0, 0]) for n, part in enumerate(self.parts)]
        return SampleIndex(np.concatenate([part.index.lengths for part in self.parts]), np.concatenate(spans))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(" ".join(part.fingerprint for part in self._counted).encode()).hexdigest()

    def token_counts(self) -> Counts:
        tables = [part.token_counts() for part in self._counted]
        size = max(map(len, tables))
        if not all(map(len, tables)):
            return np.zeros(0, np.int64)
        return np.sum([np.pad(table, (0, size - len(table))) for table in tables], axis=0)

    def sample(self, number: int) -> Sample:
        part, own = self._find(number)
        return self.parts[part].sample(own)

    def samples(self, numbers: Iterable[int]) -> Iterator[tuple[int, Sample]]:
        wanted = np.fromiter(numbers, np.int64)
        for part, first, end in zip(self._counted, self.firsts.tolist(), self.firsts[1:], strict=False):
            if own := (wanted[(first <= wanted) & (wanted < end)] - first).tolist():
                yield from ((first + number, sample) for number, sample in part.samples(own))

    def place(self, number: int) -> str:
        part, own = self._find(number)
        return self.parts[part].place(own)

    @property
    def _counted(self) -> Sequence[Counted]:
        return cast(Sequence[Counted], self.parts)

    def _find(self, number: int) -> tuple[int, int]:
        """The part, and the sample's number in it."""
        part = int(self.firsts.searchsorted(number, side="right")) - 1
        return part, int(number - self.firsts[part])


class Mix(Joined):
    """A `FeatureSet`, whose parts may differ in how they store states. `info` has the type that holds all."""

    def __init__(self, parts: Sequence[FeatureSet], info: FeatureInfo) -> None:
        super().__init__(parts)
        self.info = info

    def read(self, stretches: Stretches) -> Iterator[Example | BadSample]:
        for example in self._in_order(stretches, lambda part: part.read):
            if isinstance(example, Example):
                states = example.aux_states, example.last_state
                typed = (each.astype(self.info.dtype, copy=False) for each in states)
                example = Example(example.token_ids, example.loss_mask, *typed)
            yield example

    def read_coded(self, stretches: Stretches) -> Iterator[CodedExample]:
        return self._in_order(stretches, lambda part: part.read_coded)

    def _in_order(self, stretches: Stretches, reader: Callable[[Any], Any]) -> Iterator[Any]:
        """Each part is asked once, for all of its stretches."""
        order, asked = [], dict[int, list[tuple[int, int, int]]]()
        for number, start, stop in stretches:
            part, own = self._find(number)
            order.append(part)
            asked.setdefault(part, []).append((own, start, stop))
        answers = {part: iter(reader(self.parts[part])(own)) for part, own in asked.items()}
        return (next(answers[part]) for part in order)


_ABSENT, _SKIPPED = -1, -2


@dataclass(frozen=True)
class Select:
    """A `SampleSet` that is `Counted`."""

    whole: SampleSet
    numbers: Int[np.ndarray, "chosen"]  # ascending

    @classmethod
    def without(cls, whole: SampleSet, numbers: Collection[int]) -> SampleSet:
        return cls(whole, np.delete(np.arange(len(whole.index.lengths)), list(numbers))) if numbers else whole

    @cached_property
    def index(self) -> SampleIndex:
        index = self.whole.index
        spans = index.spans[np.isin(index.spans[:, 0], self.numbers)]
        spans[:, 0] = self.numbers.searchsorted(spans[:, 0])
        return SampleIndex(index.lengths[self.numbers], spans)

    @cached_property
    def fingerprint(self) -> str:
        whole = cast(Counted, self.whole).fingerprint
        return hashlib.sha256(whole.encode() + self.numbers.astype("<i8").tobytes()).hexdigest()

    def token_counts(self) -> Counts:
        return np.zeros(0, np.int64)

    def sample(self, number: int) -> Sample:
        return self.whole.sample(int(self.numbers[number]))

    def samples(self, numbers: Iterable[int]) -> Iterable[tuple[int, Sample]]:
        return readable_samples(self, numbers)

    def place(self, number: int) -> str:
        return self.whole.place(int(self.numbers[number]))


class RotationFeatures:
    """A `FeatureSet` that numbers all of a run's samples, so that one timetable serves every rotation.

    Each store comes with the numbers of its samples. A `skipped` one keeps its number, and reads as bad.
    """

    def __init__(
        self,
        whole: SampleSet,
        info: FeatureInfo,
        stored: Sequence[tuple[FeatureSet, Int[np.ndarray, "held"]]],
        skipped: Mapping[int, str],
    ) -> None:
        self._whole, self._reasons, self.stores = whole, skipped, [store for store, _ in stored]
        self.info = info.reading([store.info for store in self.stores])
        self._mix = Mix(self.stores, self.info)
        self._numbers = np.full(len(whole.index.lengths), _ABSENT)
        self._numbers[list(skipped)] = _SKIPPED
        for (_, numbers), (first, end) in zip(stored, itertools.pairwise(self._mix.firsts), strict=True):
            self._numbers[numbers] = np.arange(first, end)

    def at_hand(self, numbers: Int[np.ndarray, "asked"]) -> Bool[np.ndarray, "asked"]:
        """Whether each needs no more extraction."""
        return self._numbers[numbers] != _ABSENT

    def steps_at_hand(self, data_schedule: DataSchedule) -> int:
        """How many of the next steps have all of their states here."""
        lacking = data_schedule.rows.sums(~self.at_hand(data_schedule.rows.pieces.sample))
        rows = np.flatnonzero(np.append(lacking[data_schedule.start.row :], 1))[0] + data_schedule.start.row
        return int(data_schedule.step_ends.searchsorted(rows, side="right"))

    @property
    def index(self) -> SampleIndex:
        return self._whole.index

    @property
    def fingerprint(self) -> str:
        return cast(Counted, self._whole).fingerprint

    def token_counts(self) -> Counts:
        return cast(Counted, self._whole).token_counts()

    def sample(self, number: int) -> Sample:
        return self._whole.sample(number)

    def samples(self, numbers: Iterable[int]) -> Iterable[tuple[int, Sample]]:
        return cast(Counted, self._whole).samples(numbers)

    def place(self, number: int) -> str:
        return self._whole.place(number)

    def read(self, stretches: Stretches) -> Iterator[Example | BadSample]:
        return self._read(self._mix.read, stretches)

    def read_coded(self, stretches: Stretches) -> Iterator[Any]:
        return self._read(self._mix.read_coded, stretches)

    def _read(self, read: Callable[[Stretches], Iterator[Any]], stretches: Stretches) -> Iterator[Any]:
        own = [(int(self._numbers[number]), start, stop) for number, start, stop in stretches]
        assert all(number != _ABSENT for number, _, _ in own), "only `steps_at_hand` are trained"
        found = read([stretch for stretch in own if stretch[0] != _SKIPPED])
        for (number, _, _), (stored, _, _) in zip(stretches, own, strict=True):
            yield BadSample(self._reasons[number]) if stored == _SKIPPED else next(found)


@dataclass(frozen=True)
class AssumedSamples:
    index: SampleIndex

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

    def place(self, number: int) -> str:
        return f"assumed sample {number + 1}"
