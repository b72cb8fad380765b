"""Turns finished steps into metrics, and stops a run whose gradients or losses stay bad."""

import math
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxdraft import console
from jaxdraft.config.declare import Custom
from jaxdraft.data.rows import Row
from jaxdraft.data.timetable import PlannedStep, Position, Timetable
from jaxdraft.devices import gpus, nvml
from jaxdraft.errors import UserError
from jaxdraft.runs.divergence import LossWatch
from jaxdraft.runs.metrics import Log, Record
from jaxdraft.train.memory import GIB
from jaxdraft.train.pruning import Pruning
from jaxdraft.train.step import Outcome
from jaxdraft.train.stepper import Stepper
from jaxdraft.train.validation import Validation

_BAD_STEPS_IN_A_ROW = 5
_STEPS_TO_RECOVER = 20  # from a loss that has exploded
_SAMPLES_NAMED = 20


class Monitor:
    def __init__(
        self,
        stepper: Stepper,
        timetable: Timetable,
        log: Log,
        log_freq: int = 1,
        pruning: Pruning | None = None,
    ) -> None:
        self._stepper, self._timetable, self.log, self._log_freq = stepper, timetable, log, log_freq
        gpu = gpus.recognise(jax.local_devices()[0])
        self._peak_flops = gpu.peak_flops * stepper.step.mesh.size if gpu else None
        self.pruning, self._bad_steps = pruning or Pruning(stepper.step.objective.keep), 0
        self.losses = LossWatch(stepper.step.objective.config.draft_vocab_size)
        self.trained = timetable.start  # after the last finished step that changed the weights
        self._last_round: Any = None
        self._waited = 0.0  # seconds of this step for which the devices had no row, unread or on its way
        self._unfinished: tuple[PlannedStep, Outcome, float] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with console.progress("training", self._timetable.last_step, self._timetable.start.step) as advance:
            self._advance, self._clock = advance, time.perf_counter()
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lets the devices finish, and leaves the time in this block out of the next step's."""
        self.finish()
        yield
        self._clock = time.perf_counter()

    def timed(self, fed: Iterator[Row[Array]]) -> Iterator[Row[Array]]:
        return iter(lambda: self._next_round(fed), None)

    def queued(self, this_round: Array) -> None:
        """The devices have work now, so waiting for what came before costs nothing."""
        self.finish()
        jax.block_until_ready(self._last_round)
        self._last_round = this_round

    def dispatched(self, step: PlannedStep, outcome: Outcome) -> None:
        self._unfinished, self._waited = (step, outcome, self._waited), 0.0

    def validated(self, step: int, validation: Validation) -> Record:
        console.log(f"step {step:,}: validation {validation.headline()}")
        self.log({"step": step} | {f"validation_{key}": value for key, value in validation.plain().items()})
        return validation.plain()

    def _next_round(self, fed: Iterator[Row[Array]]) -> Row[Array]:
        started, rows = time.perf_counter(), next(fed)
        if self._last_round is None or self._last_round.is_ready():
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
        if skipped or step.number % self._log_freq == 0 or step.number == self._timetable.last_step:
            self.log(record | ({"skipped": True} if skipped else {}))
        self._bad_steps = self._bad_steps + 1 if skipped else 0
        if skipped:
            self._report_skipped(step, bool(record["supervised_tokens"]))
        if (explosion := self.losses.explosion) and step.number - explosion.since >= _STEPS_TO_RECOVER:
            raise explosion
        self._advance(status=f"loss {record['loss']:.3f}  {record['tokens_per_second']:,.0f} tokens/s")

    def _record(self, step: PlannedStep, outcome: Outcome, seconds: float, waited: float) -> Record:
        rows, taken = self._timetable.rows.select(step.rows), self._stepper.step
        tokens, figures = int(rows.tokens.sum()), taken.objective.figures(outcome.totals)
        flops = taken.objective.useful_flops(taken.train_lm_head, tokens, outcome.totals) / seconds
        record = {
            "step": step.number,
            "epoch": int(np.searchsorted(self._timetable.epoch_ends, step.rows[0], side="right")) + 1,
            **figures,
            "loss": figures["loss"] if figures["supervised_tokens"] else math.nan,
            **self.pruning.figures(step.number, outcome.totals),
            "gradient_norm": float(outcome.gradient_norm),
            "lr": None if isinstance(taken.optimizer.optimizer, Custom) else step.step_size,
            "rows": len(step.rows),
            "tokens": tokens,
            "fill": rows.fill,
            "step_seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "useful_flops_per_second": flops,
            "share_of_peak_flops": flops / self._peak_flops if self._peak_flops else None,
            "data_wait_share": min(waited / seconds, 1.0),
            "peak_memory_gib": _peak_bytes() / GIB,
            "power_watts": nvml.power_watts(),
        }
        return {key: value for key, value in record.items() if value is not None}

    def _report_skipped(self, step: PlannedStep, had_targets: bool) -> None:
        reader = self._stepper.reader
        samples = np.unique(np.concatenate([reader.plan.row(row).sample for row in step.rows])).tolist()
        named = "; ".join(reader.features.place(sample) for sample in samples[:_SAMPLES_NAMED])
        more = f"; and {len(samples) - _SAMPLES_NAMED} more" if len(samples) > _SAMPLES_NAMED else ""
        cause = "its gradient is not finite" if had_targets else "none of its samples could be read"
        console.warn(f"step {step.number} changed nothing, as {cause}. Its samples: {named}{more}")
        if self._bad_steps >= min(_BAD_STEPS_IN_A_ROW, self._timetable.last_step):
            raise UserError(
                f"{self._bad_steps} steps in a row had no usable gradient, so the run stops. Check the "
                "samples named above, or lower --lr and go back to a checkpoint with --resume-from-step."
            )


def _peak_bytes() -> int:
    """Of the fullest device; on a CPU, of the process."""
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    unit = 1 if sys.platform == "darwin" else 1024
    return max(peaks) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
