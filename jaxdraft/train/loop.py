"""The training loop. `feed` keeps the rows ahead of the devices, and the monitor reads a step's result while
the next one runs."""

from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array

from jaxdraft import console, timing
from jaxdraft.data.rows import Row
from jaxdraft.data.timetable import PlannedStep, Position, Timetable
from jaxdraft.devices.profiler import Profiler
from jaxdraft.runs.checkpoint import State
from jaxdraft.train.estimates import Estimator
from jaxdraft.train.interrupt import Interruption, interruptible
from jaxdraft.train.keeper import Keeper
from jaxdraft.train.monitor import Monitor
from jaxdraft.train.stepper import Stepper


@dataclass(frozen=True)
class Loop:
    stepper: Stepper
    timetable: Timetable
    monitor: Monitor
    profiler: Profiler
    keeper: Keeper | None = None
    estimator: Estimator | None = None

    @timing.stage("training", announce=True)
    def run(self, state: State, count: int | None = None) -> None:
        """Takes the next `count` steps, or all that are left, and saves the last."""
        steps, monitor, keeper, estimator = (
            self.timetable.steps()[:count],
            self.monitor,
            self.keeper,
            self.estimator,
        )
        with (
            interruptible() as interruption,
            self.stepper.feed(step.rows for step in steps) as fed,
            closing(self.profiler),
            monitor.watching(),
            keeper.guarding(lambda: state if interruption.in_unison else None) if keeper else nullcontext(),
        ):
            for index, step in enumerate(steps):
                self._widen(step.number)
                before = estimator and estimator.snapshot(step.number, state.weights)
                state = self._take(step, state, monitor.timed(fed), interruption)
                last, stopping = step is steps[-1], interruption.requested()
                due = step.number == self.timetable.last_step
                due |= bool(keeper and step.number % keeper.steps_between_saves == 0)
                if due or last or stopping or before or self.profiler.switches_after(step.number):
                    with monitor.paused():
                        self.profiler.switch_after(step.number)
                        if estimator and before:
                            monitor.log(estimator(before, state.weights, steps, index))
                        if keeper and (due or last or stopping):
                            position = Position(step.number, step.end)
                            keeper.keep(state, position, due, last or stopping, interruption)
                if stopping and step.number != self.timetable.last_step:
                    interruption.check(step.number)

    def _widen(self, number: int) -> None:
        keep = self.monitor.pruning.keep_at(number)
        if self.stepper.is_narrower_than(keep):
            with self.monitor.paused():
                console.log(f"step {number:,}: live drafts did not fit, so --ttt-keep widens to {keep:g}")
                self.stepper.widen(keep)

    def _take(
        self, step: PlannedStep, state: State, fed: Iterator[Row[Array]], interruption: Interruption
    ) -> State:
        with self.profiler.step(step.number):
            with interruption.failing_together():
                sums = self.stepper.sums(state.weights, step.rows, fed, self.monitor.queued)
                if self.keeper:
                    self.keeper.history.check()
            apply = self.stepper.programs_for(step.rows).apply
            state, outcome = apply(state, sums, np.float32(step.step_size))
        self.monitor.dispatched(step, outcome)
        return state
