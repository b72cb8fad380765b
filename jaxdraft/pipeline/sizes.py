"""What a job's features take, how a budget cuts its steps into rotations, and what it needs of its disk."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxdraft import console
from jaxdraft.config.commands import PlanSettings, Storage
from jaxdraft.data.dataset import Dataset
from jaxdraft.data.schedule import DataSchedule
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.storage.inputs import OpenInputs
from jaxdraft.storage.store import Size, running_sizes, store_bytes
from jaxdraft.train.memory import GIB
from jaxdraft.train.spec import RunPlan

Numbers = Int[np.ndarray, "samples"]

_MARGIN = 1.1  # A rotation's store may pass its limit by a tenth.
_PREPARED_TOKEN_BYTES = 5
# Beside the latest checkpoints: the best, the one being written, and the export, which is smaller than one.
_FURTHER_CHECKPOINTS = 3


class OverBudget(UserError):
    """A step's features do not fit beside the held-out ones."""


class Rotation(NamedTuple):
    steps: int
    samples: Numbers
    size: Size


@dataclass(frozen=True)
class Sizes:
    """Of stores of the `data`'s features, in which a shared prefix is counted once."""

    data: OpenInputs
    target: TargetConfig
    storage: Storage

    @cached_property
    def whole(self) -> Size:
        """Of the inputs that have no features yet, with a store each."""
        sizes = [self._last(part, range(len(part))) for part in self.data.parts if part.features is None]
        return Size(*map(sum, zip(Size(0, 0, 0, 0), *sizes, strict=True)))

    def of(self, numbers: Numbers) -> Size:
        return self._last(self.data.samples, numbers.tolist())

    def unshared(self, numbers: Numbers) -> int:
        """The bytes if no two share a prefix, for which no sample is read."""
        return self._bytes(len(numbers), *self._tokens[numbers].sum(axis=0))

    def largest_step(self, data_schedule: DataSchedule) -> int:
        return max(map(self.unshared, samples_by_step(data_schedule)))

    def held_out(self, plan: RunPlan, budget: float) -> Numbers:
        """As many as fit half the budget. The rest are not trained on, so the drafter stays the same."""
        validation = plan.split.validation
        if plan.settings.max_validation_tokens is not None or self.data.named_for_validation.any():
            return validation  # What the user has asked to validate on stays whole.
        room = min(budget / 2, budget - self.largest_step(plan.data_schedule))
        # The golden ratio spreads any number of them evenly, and so over all inputs.
        spread = validation[np.argsort(np.arange(len(validation)) * 0.618034 % 1)]
        sizes = self._running(self.data.samples, spread.tolist())
        fitting = sum(1 for _ in itertools.takewhile(lambda size: size.bytes <= room, sizes)) - 1
        return np.sort(spread[: max(fitting, 1)])

    def rotations(self, data_schedule: DataSchedule, held_out: Numbers, budget: float) -> Iterator[Rotation]:
        """Each takes as many of the next steps as fit beside the held-out samples."""
        steps, kept = samples_by_step(data_schedule), self.of(held_out).bytes
        for number, samples in enumerate(steps, data_schedule.start.step + 1):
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

    def _last(self, samples: Dataset, numbers: Iterable[int]) -> Size:
        return deque(self._running(samples, numbers), 1)[0]

    def _running(self, samples: Dataset, numbers: Iterable[int]) -> Iterator[Size]:
        """Of no sample, and then after each."""
        if samples.has_tokens:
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


@dataclass(frozen=True)
class Footprint:
    """What a planned job needs of its disk."""

    store: int  # bytes of all the features that are to be stored
    prepared: int
    checkpoints: int
    limit_gib: float | None  # what --max-store-gib should be; None for a whole store
    rotations: int | None  # None if the job cannot be done
    extracted_tokens: int
    least: int  # bytes of the disk on which the job can just be done

    @classmethod
    def of(cls, run: RunPlan[PlanSettings], sizes: Sizes, checkpoint_bytes: int) -> "Footprint":
        settings, lengths, data_schedule = run.settings, run.data.samples.index.lengths, run.data_schedule
        store, tokens = sizes.whole.bytes, sizes.whole.tokens
        if settings.online:
            store, tokens = (
                0,
                data_schedule.tokens_before(data_schedule.end) + int(lengths[run.split.validation].sum()),
            )
        prepared = _PREPARED_TOKEN_BYTES * int(lengths.sum()) if settings.samples else 0
        checkpoints = (settings.keep_checkpoints + _FURTHER_CHECKPOINTS) * checkpoint_bytes
        others, disk = prepared + checkpoints, (settings.disk_gib or math.inf) * GIB
        asked = settings.max_store_gib or math.inf
        whole = store <= asked * GIB and others + store <= disk
        # `run` does not rotate beside an input that is features already.
        if whole or not store or any(part.features is not None for part in run.data.parts):
            return cls(store, prepared, checkpoints, None, 1 if whole else None, tokens, others + store)
        limit_gib = min(asked, _rounded_down((disk - others) / _MARGIN / GIB))
        smallest = sizes.largest_step(data_schedule) + sizes.of(sizes.held_out(run, 0)).bytes
        least = math.ceil(others + min(store, _MARGIN * smallest * 1.01))  # A limit has three digits.
        held_out = sizes.held_out(run, limit_gib * GIB)
        try:
            rotations = list(sizes.rotations(data_schedule, held_out, limit_gib * GIB))
        except OverBudget:
            return cls(store, prepared, checkpoints, limit_gib, None, tokens, least)
        tokens = sum(rotation.size.tokens for rotation in rotations) + sizes.of(held_out).tokens
        return cls(store, prepared, checkpoints, limit_gib, len(rotations), tokens, least)


def samples_by_step(data_schedule: DataSchedule) -> list[Numbers]:
    """Of the steps that are left."""
    rows = data_schedule.rows
    used = rows.segments.sample[rows.order]
    bounds = rows.bounds[[data_schedule.start.row, *data_schedule.step_ends]]
    return [np.unique(used[first:end]) for first, end in itertools.pairwise(bounds)]


def _rounded_down(value: float) -> float:
    """To three digits."""
    if not 0 < value < math.inf:
        return max(value, 0)
    digits = 2 - math.floor(math.log10(value))
    return round(math.floor(value * 10**digits) / 10**digits, digits)
