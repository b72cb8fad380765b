"""The training loop: steps, and between them checkpoints and validation."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxdraft import console, timing
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.batches import Row
from jaxdraft.data.schedule import PlannedStep, Position, microbatches
from jaxdraft.devices.profiler import Profiler
from jaxdraft.drafters.objective import Frozen
from jaxdraft.models.layers import Weights
from jaxdraft.runs.checkpoint import Checkpoint, Checkpointer, Snapshot, State
from jaxdraft.runs.folder import PROFILE, RUN
from jaxdraft.runs.logs import Record, read_metrics
from jaxdraft.runs.manifest import Manifest
from jaxdraft.runs.results import FACTS, Score
from jaxdraft.train import memory
from jaxdraft.train.estimates import Estimator
from jaxdraft.train.loader import feed
from jaxdraft.train.metrics import Monitor
from jaxdraft.train.scoring import score_of
from jaxdraft.train.signals import Interruption, interruptible
from jaxdraft.train.spec import RunPlan
from jaxdraft.train.step import Programs, Step, Sums
from jaxdraft.train.validation import Validator


@dataclass
class Trainer:
    """The loop. `feed` keeps the rows ahead of the devices, and the monitor reads results one step late."""

    plan: RunPlan[TrainSettings]
    compiled: list[memory.Compiled]  # for each row length
    frozen: Frozen
    monitor: Monitor
    free: float  # bytes a device
    # Without these the steps are only timed.
    checkpointer: Checkpointer | None = None
    validator: Validator | None = None
    manifest: Manifest = field(default_factory=dict)
    scores: list[Score] = field(default_factory=list)  # so far

    @timing.stage("training", announce=True)
    def run(self, state: State, count: int | None = None) -> None:
        """Takes the next `count` steps, or all that are left, and saves the last."""
        plan, settings, monitor, checkpointer = self.plan, self.plan.settings, self.monitor, self.checkpointer
        schedule, estimator = monitor.schedule, self._estimator()
        steps = schedule.steps()[:count]
        profiler = Profiler(
            settings.save_path / PROFILE, settings.profiled, settings.profiler_port, self._all_programs()
        )

        def latest() -> Snapshot | None:
            """The steps after the last that changed the weights are left for the resumed run to try again."""
            if not interruption.in_unison:
                return None
            with suppress(Exception):
                monitor.finish()
            return self._snapshot(state, monitor.trained)

        with (
            interruptible() as interruption,
            self.feed(step.rows for step in steps) as fed,
            closing(profiler),
            monitor.watching(),
            checkpointer.rescuing(latest) if checkpointer else nullcontext(),
        ):
            for index, step in enumerate(steps):
                self._widen(step.number)
                before = estimator and estimator.snapshot(step.number, state.weights)
                with profiler.step(step.number):
                    with interruption.failing_together():
                        sums = self.sums(state.weights, step.rows, monitor.timed(fed), monitor.queued)
                        if checkpointer:
                            checkpointer.check()
                    apply = self._programs(step.rows).apply
                    state, outcome = apply(state, sums, np.float32(step.learning_rate))
                    del sums  # The next step, and validation, need that memory.
                monitor.dispatched(step, outcome)

                stopping = interruption.requested()
                due, final = plan.is_due(schedule, step.number), stopping or step is steps[-1]
                if due or final or before or profiler.switches_after(step.number):
                    with monitor.paused():
                        profiler.switch_after(step.number)
                        if estimator and before:
                            monitor.log(estimator(before, state.weights, steps, index))
                        if due or final:
                            self._save(state, step, due, final, interruption)
                if monitor.schedule is not schedule:  # This step's score has shortened the run.
                    schedule = monitor.schedule
                    steps[:] = schedule.steps()[:count]
                if stopping and step.number != schedule.last_step:
                    interruption.check(step.number)

    def feed(self, steps: Iterable[Int[np.ndarray, "rows"]]) -> closing[Generator[Row[Array], None, None]]:
        mesh = self._step.mesh
        numbers = np.concatenate([microbatches(rows, mesh.size) for rows in steps])
        return closing(feed(self.monitor.reader, numbers, mesh, self.plan.settings.prefetch_gib))

    def sums(
        self,
        weights: Weights,
        rows: Int[np.ndarray, "rows"],
        fed: Iterator[Row[Array]],
        queued: Callable[[Array], object],
    ) -> Sums:
        by_step = self._step.objective.step_weights(self.monitor.schedule.rows.select(rows).targets.sum(0))
        numbers = microbatches(rows, self._step.mesh.size)
        return self._programs(rows).sums(weights, self.frozen, numbers, fed, by_step, queued)

    def score_first(self, state: State, checkpoint: Checkpoint | None) -> None:
        """The step that training goes on from. A fine-tune's step 0 is saved too: it may stay the best."""
        assert self.checkpointer
        position = self.monitor.schedule.start
        with interruptible() as interruption, self.checkpointer.rescuing():
            checkpoint = checkpoint or self.checkpointer.save(self._snapshot(state, position))
            self.checkpointer.conclude(checkpoint, self._validate(state, position, interruption))

    @timing.stage("validating")
    def _validate(self, state: State, position: Position, interruption: Interruption) -> Record | None:
        if not self.validator:
            return None
        validation = self.validator(state.weights, lambda: interruption.check(position.step))
        figures = self.monitor.validated(position.step, validation)
        score = score_of(self.plan, validation, position.step, self.monitor.schedule.tokens_before(position))
        if score:
            self._keep(score)
        return figures

    def _keep(self, score: Score) -> None:
        folder, leads = self.plan.settings.save_path, jax.process_index() == 0
        self.scores.append(score)
        if leads:
            score.write(folder)
        before = self.monitor.schedule
        self.monitor.schedule = schedule = self.plan.stopping_early(before, self.scores)
        if schedule is before:
            return
        console.log(
            f"step {score.step:,}: validation no longer gains, so the learning rate falls to 0 and the run "
            f"stops early, at step {schedule.last_step:,} of {before.last_step:,}. --no-early-stop trains on."
        )
        facts = self.manifest[FACTS] | {"trained_tokens": schedule.tokens_before(schedule.end)}
        self.manifest = self.manifest | {FACTS: facts}
        if leads:
            RUN.write(folder, self.manifest)

    def _save(
        self, state: State, step: PlannedStep, due: bool, final: bool, interruption: Interruption
    ) -> None:
        """A loss that has only just exploded may yet recover, so it ends only a `final` step."""
        snapshot = self._snapshot(state, Position(step.number, step.end))
        if snapshot.diverged and not final:
            console.warn(f"step {step.number:,} is not saved, because {snapshot.diverged}")
        elif self.checkpointer:
            checkpoint = self.checkpointer.save(snapshot)
            figures = self._validate(state, snapshot.position, interruption) if due else None
            self.checkpointer.conclude(checkpoint, figures)

    def _snapshot(self, state: State, position: Position) -> Snapshot:
        notes = {"manifest": self.manifest} | self.monitor.pruning.notes()
        return Snapshot(state, self.frozen.weights, position, notes, self.monitor.losses.explosion)

    def _widen(self, number: int) -> None:
        """Each row length keeps its chunks, which were sized for the exact step."""
        keep = self.monitor.pruning.keep_at(number)
        if all(keep <= each.step.objective.keep for each in self.compiled):
            return
        with self.monitor.paused(), timing.stage("compiling"):
            console.log(f"step {number:,}: live drafts did not fit, so --ttt-keep widens to {keep:g}")
            self.compiled = [
                memory.compile_to_fit(
                    each.step.keeping(keep), each.row_length, self.plan.info, self.free, False
                )
                for each in self.compiled
            ]

    def _estimator(self) -> Estimator | None:
        settings, schedule = self.plan.settings, self.monitor.schedule
        if not settings.estimate_steps:
            return None

        def sums(weights: Weights, rows: np.ndarray) -> Sums:
            with self.feed([rows]) as fed:
                return self.sums(weights, rows, fed, jax.block_until_ready)

        lines = read_metrics(settings.save_path)
        earlier = [line for line in lines if "estimate_l" in line and line["step"] <= schedule.start.step]
        return Estimator(self._step, schedule.rows, sums, settings.estimate_steps, earlier)

    @property
    def _step(self) -> Step:
        return self.compiled[-1].step

    def _programs(self, rows: Int[np.ndarray, "rows"]) -> Programs:
        length = self.monitor.schedule.rows.lengths[rows[0]]
        return next(each.programs for each in self.compiled if each.row_length == length)

    def _all_programs(self) -> Iterator[Any]:
        """Read when a trace ends, since pruning may have widened by then."""
        for each in self.compiled:
            yield from each.programs
