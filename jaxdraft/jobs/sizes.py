"""What a job's features take, and how a budget cuts its steps into rotations, for `plan` and for `run`."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxdraft import console
from jaxdraft.config.extract import Storage
from jaxdraft.data.assumed import AssumedSamples
from jaxdraft.data.example import SampleSet
from jaxdraft.data.inputs import OpenInputs
from jaxdraft.data.portions import Portion
from jaxdraft.data.store.features import store_bytes
from jaxdraft.data.store.prepared import Prepared
from jaxdraft.data.store.sizes import Size, running_sizes
from jaxdraft.data.timetable import Timetable
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig

Numbers = Int[np.ndarray, "samples"]


class OverBudget(UserError):
    """A step's features do not fit beside the held-out ones."""


class Rotation(NamedTuple):
    steps: int
    samples: Numbers
    size: Size


@dataclass(frozen=True)
class Sizes:
    data: OpenInputs
    target: TargetConfig
    storage: Storage

    @cached_property
    def whole(self) -> Size:
        """Of the inputs that have no features yet, with a store each."""
        sizes = [
            self._last(part, range(len(part.index.lengths))) for part in filter(is_unmade, self.data.parts)
        ]
        return Size(*map(sum, zip(Size(0, 0, 0, 0), *sizes, strict=True)))

    def of(self, numbers: Numbers) -> Size:
        return self._last(self.data.samples, numbers.tolist())

    def unshared(self, numbers: Numbers) -> int:
        """The bytes if no two begin alike, for which no sample is read."""
        return self._bytes(len(numbers), *self._tokens[numbers].sum(axis=0))

    def largest_step(self, timetable: Timetable) -> int:
        return max(map(self.unshared, samples_by_step(timetable)))

    def held_out(self, validation: Numbers, timetable: Timetable, budget: float) -> Numbers:
        """As many as fit half the budget. The rest are not trained on, so the drafter stays the same."""
        room = min(budget / 2, budget - self.largest_step(timetable))
        # The golden ratio spreads any number of them evenly, and so over all inputs.
        spread = validation[np.argsort(np.arange(len(validation)) * 0.618034 % 1)]
        sizes = self._running(self.data.samples, spread.tolist())
        return np.sort(spread[: max(sum(size.bytes <= room for size in sizes) - 1, 1)])

    def rotations(self, timetable: Timetable, held_out: Numbers, budget: float) -> Iterator[Rotation]:
        """Each takes as many of the next steps as fit beside the held-out samples."""
        steps, kept = samples_by_step(timetable), self.of(held_out).bytes
        for number, samples in enumerate(steps, timetable.start.step + 1):
            if kept + self.unshared(samples) > budget and kept + (size := self.of(samples).bytes) > budget:
                raise OverBudget(
                    f"--max-store-gib allows {console.format_bytes(budget)}, and the rows of step {number:,} "
                    f"need {console.format_bytes(size)}, beside {console.format_bytes(kept)} for the "
                    "validation samples. Allow more, or lower the batch, --total-seq-len or "
                    "--max-validation-tokens."
                )
        while steps:
            yield (rotation := self._fitting(steps, budget - kept))
            steps = steps[rotation.steps :]

    def _fitting(self, steps: list[Numbers], room: float) -> Rotation:
        first_steps: dict[int, int] = {}  # of each sample, as far as they have been sized

        def new_samples() -> Iterator[int]:
            for step, samples in enumerate(steps):
                for number in samples.tolist():
                    if number not in first_steps:
                        first_steps[number] = step
                        yield number

        sizes, count = [], len(steps)
        for size in self._running(self.data.samples, new_samples()):
            if size.bytes > room and (step := next(reversed(first_steps.values()), 0)):
                count = step
                break
            sizes.append(size)
        taken = [number for number, step in first_steps.items() if step < count]
        return Rotation(count, np.sort(taken), sizes[len(taken)])

    def _last(self, samples: SampleSet, numbers: Iterable[int]) -> Size:
        return deque(self._running(samples, numbers), 1)[0]

    def _running(self, samples: SampleSet, numbers: Iterable[int]) -> Iterator[Size]:
        """Of no sample, and then after each."""
        if not isinstance(samples, AssumedSamples):
            return running_sizes(self.data.info, samples, self.storage, self._own_last, numbers)
        sums = itertools.accumulate((self._tokens[n] for n in numbers), initial=np.zeros(2, int))
        return (Size(n, int(each[0]), 0, self._bytes(n, *each)) for n, each in enumerate(sums))

    def _bytes(self, samples: int, tokens: int, supervised: int) -> int:
        return store_bytes(self.data.info, tokens, supervised * self._own_last, self.storage, 0, samples)

    @property
    def _own_last(self) -> bool:
        return self.target.num_layers not in (self.data.info.boundaries or ())

    @cached_property
    def _tokens(self) -> Int[np.ndarray, "samples 2"]:
        """Each sample's tokens, and its supervised ones."""
        lengths, (owners, starts, stops) = self.data.samples.index.lengths, self.data.samples.index.spans.T
        return np.stack([lengths, np.bincount(owners, stops - starts, len(lengths)).astype(int)], axis=1)


def is_unmade(part: SampleSet) -> bool:
    return isinstance(part, Prepared | Portion | AssumedSamples)


def samples_by_step(timetable: Timetable) -> list[Numbers]:
    """Of the steps that are left."""
    rows = timetable.rows
    used, bounds = rows.pieces.sample[rows.order], rows.bounds[[timetable.start.row, *timetable.step_ends]]
    return [np.unique(used[first:end]) for first, end in itertools.pairwise(bounds)]


def may_cut_validation(max_validation_tokens: int | None, data: OpenInputs) -> bool:
    """What the user has asked to validate on stays whole."""
    return max_validation_tokens is None and not data.named_for_validation.any()
