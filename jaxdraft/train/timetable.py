"""The whole run, planned before step 1: which samples validate, the rows of every epoch, and the steps."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxdraft.config.step import StepSettings
from jaxdraft.config.train import RecipeSettings
from jaxdraft.data.example import SampleIndex
from jaxdraft.data.packing import Pieces, RowPlan, cut_pieces, pack, shuffle_rows, supervised_samples
from jaxdraft.data.rows import NO_ROW
from jaxdraft.errors import UserError
from jaxdraft.optim.schedule import schedule

# Keeps the random streams of the split and of the epochs apart.
_SPLIT, _EPOCH = 0, 1


class Position(NamedTuple):
    """How far a run is. `row` alone is its place in the data, on any number of devices."""

    step: int = 0
    row: int = 0


class Grouping(NamedTuple):
    """What a run fixes at its start, so that its rows and batch stay the same on other devices."""

    devices: int  # the default batch, in rows
    rows: int  # how many rows with similar anchor counts follow each other

    @classmethod
    def choose(cls, settings: RecipeSettings, devices: int) -> "Grouping":
        rows_per_step = settings.rows_per_step or devices
        if settings.tokens_per_step:
            rows_per_step = max(settings.tokens_per_step // settings.total_seq_len, 1)
        return cls(devices, min(rows_per_step, max(devices, 8)))


class Split(NamedTuple):
    training: Int[np.ndarray, "training"]
    validation: Int[np.ndarray, "validation"]


@dataclass(frozen=True)
class Timetable:
    rows: RowPlan  # of every epoch, from the first
    epoch_ends: Int[np.ndarray, "epochs"]
    steps_per_epoch: int
    start: Position
    step_ends: Int[np.ndarray, "remaining"]
    step_sizes: Float[np.ndarray, "remaining"]

    @property
    def last_step(self) -> int:
        return self.start.step + len(self.step_ends)

    @property
    def first_epoch(self) -> RowPlan:
        return self.rows.select(np.arange(self.epoch_ends[0]))

    def step_rows(self) -> list[Int[np.ndarray, "rows"]]:
        """Each remaining step's rows, those with the most anchors first, so that a round's are alike."""
        anchors = self.rows.anchors
        spans = itertools.pairwise([self.start.row, *self.step_ends.tolist()])
        return [first + np.argsort(-anchors[first:end], kind="stable") for first, end in spans]


def rounds(rows: Int[np.ndarray, "rows"], devices: int) -> Int[np.ndarray, "rounds devices"]:
    """A round is one row for each device."""
    return np.append(rows, np.full(-len(rows) % devices, NO_ROW)).reshape(-1, devices).astype(np.int32)


def usable_samples(index: SampleIndex) -> Int[np.ndarray, "usable"]:
    samples = supervised_samples(index)
    if not len(samples):
        raise UserError(
            f"None of the {len(index.lengths):,} samples has a supervised token, so there is nothing to "
            "learn. `jaxdraft inspect` shows the masks."
        )
    return samples


def split_samples(index: SampleIndex, train_ratio: float, seed: int) -> Split:
    samples = np.random.default_rng([seed, _SPLIT]).permutation(usable_samples(index))
    held_out = math.floor(len(samples) * (1 - train_ratio) + 1e-6)
    return Split(np.sort(samples[held_out:]), np.sort(samples[:held_out]))


def cut_for_rows(
    index: SampleIndex, samples: np.ndarray, settings: StepSettings, windows: tuple[int | None, ...]
) -> Pieces:
    """An overlap of K - 1 keeps every target; a window's worth more keeps their context too."""
    length, least = settings.total_seq_len, settings.ttt_steps - 1
    if length <= least:
        raise UserError(f"--total-seq-len must be at least --ttt-steps, which is {settings.ttt_steps}.")
    reach = sum(window or 0 for window in windows)
    return cut_pieces(index, samples, length, settings.ttt_steps, max(least, min(least + reach, length // 2)))


def pack_once(pieces: Pieces, settings: StepSettings) -> RowPlan:
    """Rows for an evaluation, the same each time."""
    everything = np.arange(len(pieces))
    return pack(pieces, everything, settings.total_seq_len, settings.batch_size, np.random.default_rng(0))


def plan_timetable(
    pieces: Pieces, settings: RecipeSettings, grouping: Grouping, start: Position
) -> Timetable:
    rows_per_step = settings.rows_per_step or grouping.devices
    epochs: list[RowPlan] = []
    step_ends: list[int] = []
    planned = 0
    for epoch in (
        range(settings.epochs or 1) if settings.epochs or not settings.max_steps else itertools.count()
    ):
        if settings.max_steps and epochs and start.step + len(step_ends) >= settings.max_steps:
            break
        rng = np.random.default_rng([settings.seed, _EPOCH, epoch])
        rows = pack(pieces, np.arange(len(pieces)), settings.total_seq_len, settings.batch_size, rng)
        epochs.append(shuffle_rows(rows, grouping.rows, rng))
        first = max(start.row - planned, 0)
        ends = _step_ends(epochs[-1].targets[:, 0], first, settings.tokens_per_step, rows_per_step)
        step_ends += [planned + end for end in ends]
        planned += len(rows)
    if settings.max_steps:
        del step_ends[max(settings.max_steps - start.step, 0) :]
    step_sizes = settings.lr * schedule(settings, start.step + len(step_ends))[start.step :]
    epoch_ends = np.cumsum([len(rows) for rows in epochs])
    per_epoch = len(_step_ends(epochs[0].targets[:, 0], 0, settings.tokens_per_step, rows_per_step))
    return Timetable(RowPlan.join(epochs), epoch_ends, per_epoch, start, np.array(step_ends, int), step_sizes)


def _step_ends(
    supervised: np.ndarray, first: int, tokens_per_step: int | None, rows_per_step: int
) -> list[int]:
    """Steps end with the epoch. A step never lacks a supervised token: it takes more rows if it must."""
    totals = np.concatenate([[0], np.cumsum(supervised)])
    ends = []
    while first < len(supervised):
        end = int(totals.searchsorted(totals[first] + (tokens_per_step or 1)))
        if not tokens_per_step:
            end = max(end, first + rows_per_step)
        first = len(supervised) if end >= len(supervised) or totals[end] == totals[-1] else end
        ends.append(first)
    return ends
