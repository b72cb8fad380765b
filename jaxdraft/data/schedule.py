"""The whole run, planned before step 1: which samples validate, the rows of every epoch, and the steps."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxdraft.config.training import RowSettings, ScheduleSettings, Stage
from jaxdraft.data.batches import NO_ROW
from jaxdraft.data.dataset import FeatureDataset, SampleIndex
from jaxdraft.data.packing import (
    RowPlan,
    Segments,
    cut_segments,
    pack,
    seeded,
    shuffle_rows,
    supervised_samples,
)
from jaxdraft.errors import UserError
from jaxdraft.optim.schedule import Budget, default_peak, schedule

# Keeps the random streams of the split and of the epochs apart.
_SPLIT, _EPOCH, _DRAW, _SHARE = 0, 1, 2, 3


class Position(NamedTuple):
    """How far a run is. `row` alone is its position in the data, on any number of devices."""

    step: int = 0
    row: int = 0


class PlannedStep(NamedTuple):
    number: int
    rows: Int[np.ndarray, "rows"]
    learning_rate: float
    end: int  # the row after its last


class Grouping(NamedTuple):
    """What a run fixes at its start, so that its rows and batch stay the same on other devices."""

    devices: int  # the default batch, in rows
    rows: int  # how many rows with similar anchor counts follow each other

    @classmethod
    def choose(cls, settings: ScheduleSettings, devices: int) -> "Grouping":
        rows_per_step = settings.rows_per_step or devices
        if settings.tokens_per_step:
            rows_per_step = max(settings.tokens_per_step // settings.total_seq_len, 1)
        return cls(devices, min(rows_per_step, max(devices, 8)))


class Split(NamedTuple):
    training: Int[np.ndarray, "training"]
    validation: Int[np.ndarray, "validation"]

    @classmethod
    def holding_out(cls, index: SampleIndex, samples: Int[np.ndarray, "validation"]) -> "Split":
        usable = usable_samples(index)
        held_out = np.isin(usable, samples)
        return cls(usable[~held_out], usable[held_out])

    def with_share(self, share: float, owners: Int[np.ndarray, "samples"], seed: int) -> "Split":
        """Of each input's training samples, the first in an order that does not depend on the share."""
        order = seeded(seed, _SHARE).permutation(self.training)
        inputs = (order[owners[order] == owner] for owner in np.unique(owners[order]))
        parts = [own[: max(round(share * len(own)), 1)] for own in inputs]
        return self._replace(training=np.sort(np.concatenate(parts)))


class Repeats(NamedTuple):
    """How often an epoch has the samples of each input."""

    owners: Int[np.ndarray, "samples"]
    weights: Float[np.ndarray, "inputs"]

    def draw(self, segments: Segments, rng: np.random.RandomState) -> Int[np.ndarray, "chosen"]:
        """An epoch's segments. A weight's fraction takes whole samples, and at least one of an input."""
        times, samples = self.weights.astype(int)[self.owners], np.unique(segments.sample)
        for number, weight in enumerate(self.weights.tolist()):
            if weight % 1:
                own = samples[self.owners[samples] == number]
                times[rng.permutation(own)[: max(round(weight % 1 * len(own)), int(weight < 1))]] += 1
        return np.repeat(np.arange(len(segments)), times[segments.sample])

    def supervised_tokens(self, segments: Segments) -> int:
        """Of a mean epoch."""
        return round(self.weights[self.owners[segments.sample]] @ segments.targets[:, 0])


@dataclass(frozen=True)
class DataSchedule:
    rows: RowPlan  # of every epoch, from the first
    epoch_ends: Int[np.ndarray, "epochs"]
    steps_per_epoch: int
    start: Position
    step_ends: Int[np.ndarray, "remaining"]
    learning_rates: Float[np.ndarray, "remaining"]
    budget: Budget  # all supervised tokens, and the mean batch and peak learning rate of the last stage
    stalled_at: int | None = None  # the step after which it was shortened

    @property
    def last_step(self) -> int:
        return self.start.step + len(self.step_ends)

    @property
    def end(self) -> Position:
        return Position(self.last_step, int(self.step_ends[-1])) if len(self.step_ends) else self.start

    def tokens_before(self, position: Position) -> int:
        return int(self.rows.tokens[: position.row].sum())

    @property
    def first_epoch(self) -> RowPlan:
        return self.rows.select(np.arange(self.epoch_ends[0]))

    def decayed(self, after: int, end: int) -> "DataSchedule":
        """It ends with the step `end`, and its learning rates fall to 0 from the step `after` on."""
        count = end - self.start.step
        shares = np.minimum(np.arange(count, 0, -1) / (end - after), 1)
        ends, rates = self.step_ends[:count], self.learning_rates[:count] * shares
        tokens = int(self.rows.targets[: ends[-1] if count else self.start.row, 0].sum())
        budget = replace(self.budget, tokens=tokens)
        return replace(self, step_ends=ends, learning_rates=rates, budget=budget, stalled_at=after)

    def steps(self) -> list[PlannedStep]:
        numbers, rates = itertools.count(self.start.step + 1), self.learning_rates.tolist()
        return list(map(PlannedStep, numbers, self.step_rows(), rates, self.step_ends.tolist()))

    def steps_at_hand(self, features: FeatureDataset) -> int:
        """How many of the next steps need no more extraction."""
        lacking = self.rows.sums(~features.at_hand(self.rows.segments.sample))
        rows = np.flatnonzero(np.append(lacking[self.start.row :], 1))[0] + self.start.row
        return int(self.step_ends.searchsorted(rows, side="right"))

    def step_rows(self) -> list[Int[np.ndarray, "rows"]]:
        """Each remaining step's rows, by falling anchor count, so that a microbatch's rows are alike."""
        anchors = self.rows.anchors
        spans = itertools.pairwise([self.start.row, *self.step_ends.tolist()])
        return [first + np.argsort(-anchors[first:end], kind="stable") for first, end in spans]


def plan_schedule(
    segments: Segments,
    settings: ScheduleSettings,
    grouping: Grouping,
    seed: int,
    start: Position,
    repeats: Repeats | None = None,
) -> DataSchedule:
    """Replays the run from its first row, so that a resumed run has the rows of an unbroken one."""
    epochs: list[RowPlan] = []
    steps: list[_Step] = []
    ahead, stages = 0, settings.all_stages
    limit = settings.max_steps - start.step if settings.max_steps else math.inf
    most_epochs = settings.epochs or (math.inf if settings.max_steps else 1)
    while len(epochs) < most_epochs and (not epochs or ahead < limit or steps[-1].end < start.row):
        rng = seeded(seed, _EPOCH, len(epochs))
        before = steps[-1] if steps else _Step(0, 0, stages[0])
        chosen = np.arange(len(segments))
        if repeats:
            chosen = repeats.draw(segments, seeded(seed, _DRAW, len(epochs)))
        rows, more = _plan_epoch(segments, chosen, settings, stages, grouping, rng, before, start.row)
        epochs.append(rows)
        steps += more
        ahead += sum(step.end > start.row for step in more)
    epoch_ends = np.cumsum([len(rows) for rows in epochs])
    per_epoch = sum(step.end <= len(epochs[0]) for step in steps)
    past = len(steps) - ahead
    steps = steps[: past + int(max(min(limit, ahead), 0))]
    total, tokens = start.step + len(steps) - past, np.diff([0, *(step.trained for step in steps)])
    peaks = np.array(
        [default_peak(settings, total) if step.stage.lr is None else step.stage.lr for step in steps]
    )
    # A staged run resumes with the batches that it had, so its replayed steps are its real ones.
    shares = schedule(settings, total, tokens if settings.stages and len(tokens) == total else None)
    last_batch = round(tokens[[step.stage is steps[-1].stage for step in steps]].mean())
    return DataSchedule(
        RowPlan.join(epochs),
        epoch_ends,
        per_epoch,
        start,
        step_ends=np.array([step.end for step in steps[past:]], int),
        learning_rates=peaks[past:] * shares[start.step :],
        budget=Budget(steps[-1].trained, last_batch, float(peaks[-1])),
    )


def microbatches(rows: Int[np.ndarray, "rows"], devices: int) -> Int[np.ndarray, "microbatches devices"]:
    """A microbatch is one row for each device."""
    return np.append(rows, np.full(-len(rows) % devices, NO_ROW)).reshape(-1, devices).astype(np.int32)


def usable_samples(index: SampleIndex) -> Int[np.ndarray, "usable"]:
    samples = supervised_samples(index)
    if not len(samples):
        raise UserError(
            f"None of the {len(index.lengths):,} samples has a supervised token, so there is nothing to "
            "learn. `jaxdraft inspect` shows the masks."
        )
    return samples


def split_samples(
    index: SampleIndex,
    train_ratio: float,
    seed: int,
    most_tokens: float = math.inf,
    most_samples: float = math.inf,
    among: Int[np.ndarray, "candidates"] | None = None,
) -> Split:
    """A sample longer than `most_tokens` is held out only if it is the first. The ratio is of `among`."""
    among = usable_samples(index) if among is None else among
    samples = seeded(seed, _SPLIT).permutation(among)
    count = int(min(len(samples) * (1 - train_ratio) + 1e-6, most_samples))
    held_out = samples[:count]
    fitting = np.searchsorted(index.lengths[held_out].cumsum(), most_tokens, side="right")
    return Split.holding_out(index, held_out[: max(fitting, 1)])


def cut_for_rows(
    index: SampleIndex,
    samples: np.ndarray,
    settings: RowSettings,
    reach: int,
    idle_segments: bool = False,
) -> Segments:
    """An overlap of K - 1 keeps every target; the `reach` of a drafter's windows keeps their context too.

    Idle segments have no target. Runs of format version 1 have them in their rows.
    """
    length, least = settings.total_seq_len, settings.ttt_steps - 1
    if length <= least:
        raise UserError(f"--total-seq-len must be at least --ttt-steps, which is {settings.ttt_steps}.")
    overlap = max(least, min(least + reach, length // 2))
    segments = cut_segments(index, samples, length, settings.ttt_steps, overlap)
    return segments if idle_segments else segments[segments.targets[:, 0] > 0]


class _Step(NamedTuple):
    end: int  # the row after its last, counted over all epochs
    trained: int  # supervised tokens, up to and with this step
    stage: Stage


def _plan_epoch(
    segments: Segments,
    drawn: Int[np.ndarray, "drawn"],
    settings: ScheduleSettings,
    stages: tuple[Stage, ...],
    grouping: Grouping,
    rng: np.random.RandomState,
    before: _Step,
    resumed_row: int,
) -> tuple[RowPlan, list[_Step]]:
    def packed(chosen: np.ndarray, length: int) -> RowPlan:
        return shuffle_rows(pack(segments, chosen, length, settings.batch_size, rng), grouping.rows, rng)

    rows, steps, first, trained = packed(drawn, before.stage.total_seq_len), [], 0, 0
    totals = _running_total(rows)
    while first < len(rows):
        stage = next(stage for stage in reversed(stages) if stage.start <= before.trained + trained)
        if stage.total_seq_len != rows.lengths[first]:
            rest = packed(rows.order[rows.bounds[first] :], stage.total_seq_len)
            rows = RowPlan.join([rows.select(np.arange(first)), rest])
            totals = _running_total(rows)
        # A step never lacks a supervised token, and leaves no rows to its epoch that all do.
        end = int(totals.searchsorted(trained + (stage.tokens_per_step or 1)))
        if not stage.tokens_per_step:
            end = max(end, first + (stage.rows_per_step or grouping.devices))
        if end >= len(rows) or totals[end] == totals[-1]:
            end = len(rows)
        first = resumed_row - before.end if first < resumed_row - before.end < end else end
        trained = int(totals[first])
        steps.append(_Step(before.end + first, before.trained + trained, stage))
    return rows, steps


def _running_total(rows: RowPlan) -> Int[np.ndarray, "rows+1"]:
    """The supervised tokens before each row, and after the last."""
    return np.insert(rows.sums(np.ascontiguousarray(rows.segments.targets[:, 0])).cumsum(), 0, 0)
