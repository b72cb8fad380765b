"""Reads each step's result while the next one runs: logs its metrics, widens the pruned unroll when live
drafts no longer fit, and stops a run whose gradients or losses stay bad."""

import math
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxdraft import console
from jaxdraft.config.fields import Custom
from jaxdraft.data.batches import Row, RowReader
from jaxdraft.data.schedule import DataSchedule, PlannedStep, Position
from jaxdraft.devices import gpus, hosts
from jaxdraft.drafters.objective import Objective, Totals
from jaxdraft.errors import UserError
from jaxdraft.runs.checkpoint import Diverged
from jaxdraft.runs.logs import Log, Record
from jaxdraft.train.memory import GIB
from jaxdraft.train.step import Outcome, Step
from jaxdraft.train.validation import Validation

# A step's totals are read while the next one runs. So that it does not matter whether a checkpoint came
# between, what they show always applies from the step after that.
_DELAY = 2
# Chunks differ, so a few drafts can be lost at any width. The shares of live drafts that steps lose beyond
# the tolerance add up, and at the limit the unroll widens.
_TOLERANCE, _LIMIT = 0.01, 0.05
_KEY = "pruning"
# A loss has exploded at this many times both the first one and that of a blind guess.
_EXPLOSION = 5
_STEPS_TO_RECOVER = 20  # from a loss that has exploded
_BAD_STEPS_IN_A_ROW = 5
_SAMPLES_NAMED = 20


@dataclass
class Pruning:
    """It follows from the steps' totals alone, which every process has."""

    first: float  # `--ttt-keep`
    widenings: list[tuple[int, float]] = field(default_factory=list)  # each with its first step
    excess: float = 0.0

    @classmethod
    def resumed(cls, first: float, notes: dict[str, Any]) -> "Pruning":
        return cls(first, **notes.get(_KEY, {}))

    def notes(self) -> dict[str, Any]:
        """For the checkpoint of the last step that was seen."""
        return {_KEY: {"widenings": self.widenings, "excess": self.excess}}

    def keep_at(self, step: int) -> float:
        return max([self.first, *(keep for since, keep in self.widenings if since <= step)])

    def see(self, step: int, totals: Totals) -> None:
        keep = self.keep_at(step)
        if keep < self.keep_at(step + _DELAY):
            return
        self.excess = max(self.excess + _dropped_share(totals) - _TOLERANCE, 0)
        if self.excess > _LIMIT and keep < 1:
            self.widenings, self.excess = [*self.widenings, (step + _DELAY, _wider(keep, totals))], 0

    def figures(self, step: int, totals: Totals) -> dict[str, Any]:
        """For the metrics."""
        if self.first == 1:
            return {}
        return {
            "ttt_keep": self.keep_at(step),
            "trained_per_step": totals.trained.tolist(),
            "live_dropped_share": _dropped_share(totals),
        }


def _dropped_share(totals: Totals) -> float:
    return int(totals.live_dropped.sum()) / max(int(totals.live.sum()), 1)


def _wider(keep: float, totals: Totals) -> float:
    """Draft step k has room for `keep ** k`. Each width is a compilation, so they come in tenths."""
    overflow = totals.live[1:] / np.maximum(totals.live - totals.live_dropped, 1)[1:]
    needed = keep * (overflow ** (1 / np.arange(1, len(overflow) + 1))).max()
    return min(math.ceil(10 * needed) / 10, 1.0)


class _LossWatch:
    """Follows the first draft step's loss, which pruning does not change."""

    def __init__(self, draft_vocab_size: int) -> None:
        self._blind = math.log(draft_vocab_size)
        self._first: float | None = None
        self.explosion: Diverged | None = None  # while it lasts

    def see(self, loss: float, after_step: int) -> None:
        if self._first is None:
            self._first = loss
        if abs(loss) <= _EXPLOSION * max(abs(self._first), self._blind, 1):
            self.explosion = None
        else:
            since = self.explosion.since if self.explosion else after_step
            self.explosion = Diverged(f"the loss has risen from {self._first:.3g} to {loss:.3g}", since)


class Monitor:
    """Logs each step, and watches its gradient and its loss."""

    def __init__(
        self, step: Step, reader: RowReader, schedule: DataSchedule, log: Log, log_freq: int, pruning: Pruning
    ) -> None:
        self._step, self.reader, self.schedule = step, reader, schedule
        self.log, self._log_freq = log, log_freq
        gpu = gpus.recognise(jax.local_devices()[0])
        self._peak_flops = gpu.peak_flops * step.mesh.size if gpu else None
        self.pruning, self._bad_steps = pruning, 0
        self.losses = _LossWatch(step.objective.config.draft_vocab_size)
        self.trained = schedule.start  # after the last finished step that changed the weights
        self._last_queued: Any = None
        self._waited = 0.0  # seconds of this step for which the devices had no row, unread or on its way
        self._unfinished: tuple[PlannedStep, Outcome, float] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with console.progress("training", self.schedule.last_step, self.schedule.start.step) as advance:
            self._advance, self._clock = advance, time.perf_counter()
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lets the devices finish, and leaves the time in this block out of the next step's."""
        self.finish()
        yield
        self._clock = time.perf_counter()

    def timed(self, fed: Iterator[Row[Array]]) -> Iterator[Row[Array]]:
        return iter(lambda: self._next_rows(fed), None)

    def queued(self, microbatch: Array) -> None:
        """The devices have work now, so waiting for what came before costs nothing."""
        self.finish()
        jax.block_until_ready(self._last_queued)
        self._last_queued = microbatch

    def dispatched(self, step: PlannedStep, outcome: Outcome) -> None:
        self._unfinished, self._waited = (step, outcome, self._waited), 0.0

    def validated(self, step: int, validation: Validation) -> Record:
        self.losses.see(validation.loss_per_step[0], step)
        if explosion := self.losses.explosion:
            raise explosion
        console.log(f"step {step:,}: validation {validation.headline()}")
        self.log({"step": step} | {f"validation_{key}": value for key, value in validation.plain().items()})
        return validation.plain()

    def _next_rows(self, fed: Iterator[Row[Array]]) -> Row[Array]:
        started, rows = time.perf_counter(), next(fed)
        if self._last_queued is None or self._last_queued.is_ready():
            self._waited += time.perf_counter() - started
        return rows

    def finish(self) -> None:
        if self._unfinished is None:
            return
        (step, outcome, waited), self._unfinished = self._unfinished, None
        outcome = jax.device_get(outcome)
        started, self._clock = self._clock, time.perf_counter()
        record = self._record(step, outcome, self._clock - started, waited)
        skipped = not math.isfinite(outcome.gradient_norm)
        if not skipped:
            self.trained = Position(step.number, step.end)
            self.losses.see(record["loss_per_step"][0], step.number - 1)
            self.pruning.see(step.number, outcome.totals)
        if skipped or step.number % self._log_freq == 0 or step.number == self.schedule.last_step:
            self.log(record | ({"skipped": True} if skipped else {}))
        self._bad_steps = self._bad_steps + 1 if skipped else 0
        if skipped:
            self._report_skipped(step, bool(record["supervised_tokens"]))
        if (explosion := self.losses.explosion) and step.number - explosion.since >= _STEPS_TO_RECOVER:
            raise explosion
        status = f"loss {record['loss']:.3f}  {record['tokens_per_second']:,.0f} tokens/s"
        self._advance(status=status, of=self.schedule.last_step)  # Stopping early moves it.

    def _record(self, step: PlannedStep, outcome: Outcome, seconds: float, waited: float) -> Record:
        rows, objective = self.schedule.rows.select(step.rows), self._step.objective
        tokens, figures = int(rows.tokens.sum()), objective.figures(outcome.totals)
        flops = objective.useful_flops(self._step.train_lm_head, tokens, outcome.totals) / seconds
        record = {
            "step": step.number,
            "epoch": int(np.searchsorted(self.schedule.epoch_ends, step.rows[0], side="right")) + 1,
            **figures,
            "loss": figures["loss"] if figures["supervised_tokens"] else math.nan,
            **self.pruning.figures(step.number, outcome.totals),
            "gradient_norm": float(outcome.gradient_norm),
            "lr": None if isinstance(self._step.optimizer.optimizer, Custom) else step.learning_rate,
            "rows": len(step.rows),
            "tokens": tokens,
            "fill": rows.fill,
            "step_seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "useful_flops_per_second": flops,
            "share_of_peak_flops": flops / self._peak_flops if self._peak_flops else None,
            "data_wait_share": min(waited / seconds, 1.0),
            "peak_memory_gib": _peak_bytes() / GIB,
            "power_watts": hosts.power_watts(),
        }
        return {key: value for key, value in record.items() if value is not None}

    def _report_skipped(self, step: PlannedStep, had_targets: bool) -> None:
        samples = sorted({int(sample) for row in step.rows for sample in self.reader.plan.row(row).sample})
        named = "; ".join(self.reader.features.place(sample) for sample in samples[:_SAMPLES_NAMED])
        more = f"; and {len(samples) - _SAMPLES_NAMED} more" if len(samples) > _SAMPLES_NAMED else ""
        cause = "its gradient is not finite" if had_targets else "none of its samples could be read"
        console.warn(f"step {step.number} changed nothing, as {cause}. Its samples: {named}{more}")
        if self._bad_steps >= min(_BAD_STEPS_IN_A_ROW, self.schedule.last_step):
            raise UserError(
                f"{self._bad_steps} steps in a row had no usable gradient, so the run stops. Check the "
                "samples named above, or lower --lr and go back to a checkpoint with --resume-from-step."
            )


def _peak_bytes() -> int:
    """Of the fullest device; on a CPU, of the process."""
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    unit = 1 if sys.platform == "darwin" else 1024
    return max(peaks) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def describe(objective: Objective) -> str:
    """The end of a sentence about the step."""
    pruned = (
        f", pruned with --ttt-keep {objective.keep:g}" if objective.keep < 1 and objective.steps > 1 else ""
    )
    return pruned + ("" if objective.matmul_dtype == "auto" else f", with {objective.matmul_dtype} products")
