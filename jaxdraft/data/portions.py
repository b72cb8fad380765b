"""Some of a run's samples as a set of their own, and the run's samples with the states of only some."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from jaxtyping import Int

from jaxdraft.data.counts import Counted, Counts
from jaxdraft.data.example import Example, FeatureInfo, FeatureSet, Sample, SampleIndex, SampleSet
from jaxdraft.data.mix import Mix, Stretches
from jaxdraft.data.timetable import Timetable
from jaxdraft.errors import BadSample

_ABSENT, _SKIPPED = -1, -2


@dataclass(frozen=True)
class Portion:
    """A `SampleSet`."""

    whole: SampleSet
    numbers: Int[np.ndarray, "chosen"]  # ascending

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

    def sample(self, number: int) -> Sample:
        return self.whole.sample(int(self.numbers[number]))

    def place(self, number: int) -> str:
        return self.whole.place(int(self.numbers[number]))


@dataclass(frozen=True)
class StoredPortion:
    portion: Portion
    store: FeatureSet  # of the portion's samples, in their order, less the skipped ones
    skipped: dict[str, str]  # the reasons, by place


class TurnFeatures:
    """A `FeatureSet` that numbers all of a run's samples, so that one timetable serves every turn."""

    def __init__(self, whole: SampleSet, info: FeatureInfo, stored: Sequence[StoredPortion]) -> None:
        self._whole, self.stores = whole, [each.store for each in stored]
        self.info = info.reading([store.info for store in self.stores])
        self._mix = Mix(self.stores, self.info)
        self._reasons = {place: reason for each in stored for place, reason in each.skipped.items()}
        self._numbers = np.full(len(whole.index.lengths), _ABSENT)
        for each, first in zip(stored, self._mix.firsts, strict=False):
            numbers = each.portion.numbers
            self._numbers[numbers] = _SKIPPED
            if each.skipped:
                numbers = numbers[[whole.place(number) not in each.skipped for number in numbers.tolist()]]
            self._numbers[numbers] = first + np.arange(len(numbers))

    def steps_at_hand(self, timetable: Timetable) -> int:
        """How many of the next steps have all of their states here."""
        lacking = timetable.rows.sums(self._numbers[timetable.rows.pieces.sample] == _ABSENT)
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
            yield BadSample(self._reasons[self.place(number)]) if stored == _SKIPPED else next(found)
