"""Some of a run's samples as a set of their own, and the run's samples with the states of only some."""

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from jaxtyping import Bool, Int

from jaxdraft.data.counts import Counted, Counts
from jaxdraft.data.example import (
    Example,
    FeatureInfo,
    FeatureSet,
    Sample,
    SampleIndex,
    SampleSet,
    readable_samples,
)
from jaxdraft.data.mix import Mix, Stretches
from jaxdraft.data.timetable import Timetable
from jaxdraft.errors import BadSample

_ABSENT, _SKIPPED = -1, -2


@dataclass(frozen=True)
class Portion:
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


class TurnFeatures:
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

    def steps_at_hand(self, timetable: Timetable) -> int:
        """How many of the next steps have all of their states here."""
        lacking = timetable.rows.sums(~self.at_hand(timetable.rows.pieces.sample))
        rows = np.flatnonzero(np.append(lacking[timetable.start.row :], 1))[0] + timetable.start.row
        return int(timetable.step_ends.searchsorted(rows, side="right"))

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
