"""Keeps what has been trained: saves it when due and on an error, validates it, and never saves a state that
has diverged.

The training loop. `feed` keeps the rows ahead of the devices, and the monitor reads a step's result while
the next one runs.

One start of a run: its state restored or made, its step compiled, its records opened, and its loop.
"""

import functools
import importlib.metadata
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml
from jax.sharding import Mesh
from jaxtyping import Array

from jaxdraft import console, files, timing
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.batches import Row, RowReader
from jaxdraft.data.dataset import FeatureSet, Skips
from jaxdraft.data.schedule import DataSchedule, PlannedStep, Position
from jaxdraft.data.views import RotationFeatures
from jaxdraft.devices.hosts import free_device_bytes
from jaxdraft.devices.profiler import Profiler
from jaxdraft.drafters.config import DRAFT_IDS, HostWeights
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.objective import freeze
from jaxdraft.errors import UserError
from jaxdraft.models.layers import Weights
from jaxdraft.models.teacher import TargetHead
from jaxdraft.report.page import write_report
from jaxdraft.runs import manifest as identity
from jaxdraft.runs.checkpoint import Checkpoint, Diverged, State, Unusable, runaway_weight
from jaxdraft.runs.folder import (
    BUDGET,
    PROFILE,
    RUN,
    SETTINGS,
    VERSIONS,
    read_budget,
    record_budget,
    training_folder,
)
from jaxdraft.runs.history import History, Restored, checkpoints_of, find_checkpoint
from jaxdraft.runs.logs import Log, open_log, read_metrics
from jaxdraft.runs.manifest import Manifest
from jaxdraft.runs.split import HELD_OUT_SET, record_seen, validation_sets
from jaxdraft.sharding import barrier
from jaxdraft.storage import vocabulary
from jaxdraft.storage.inputs import OpenInputs
from jaxdraft.train import memory, metrics
from jaxdraft.train.estimates import Estimator
from jaxdraft.train.loader import Stepper, recompiled
from jaxdraft.train.metrics import Monitor, Pruning
from jaxdraft.train.signals import Interruption, interruptible
from jaxdraft.train.spec import RunPlan, Schedule, drafter_kernel, run_manifest, vocabulary_entry
from jaxdraft.train.step import Step
from jaxdraft.train.validation import ValidationSets, Validator, validation_rows


@dataclass
class Keeper:
    history: History
    frozen: Weights
    notes: dict[str, Any]  # for every checkpoint
    monitor: Monitor
    validator: Validator | ValidationSets | None
    steps_between_saves: int
    saved_step: int

    def keep(
        self, state: State, position: Position, validate: bool, final: bool, interruption: Interruption
    ) -> None:
        """A loss that has only just exploded may yet recover, so it ends only a `final` step."""
        if (explosion := self.monitor.losses.explosion) and not final:
            console.warn(f"step {position.step:,} is not saved, because {explosion}")
            return
        checkpoint = self._save(state, position)
        if validate:
            self._validate(checkpoint, state, interruption)
        else:
            self.history.conclude(checkpoint, None)

    def catch_up(self, checkpoint: Checkpoint, state: State) -> None:
        """Validates a checkpoint that an earlier start saved."""
        with interruptible() as interruption, self.guarding(lambda: None):
            self._validate(checkpoint, state, interruption)

    @timing.stage("validating")
    def _validate(self, checkpoint: Checkpoint, state: State, interruption: Interruption) -> None:
        figures = None
        if self.validator:
            validation = self.validator(state.weights, lambda: interruption.check(checkpoint.step))
            self.monitor.losses.see(validation.loss_per_step[0], checkpoint.step)
            if explosion := self.monitor.losses.explosion:
                raise explosion
            figures = self.monitor.validated(checkpoint.step, validation)
        self.history.conclude(checkpoint, figures)

    @contextmanager
    def guarding(self, state_to_save: Callable[[], State | None]) -> Iterator[None]:
        """However the block ends, no checkpoint is being written afterwards."""
        try:
            try:
                yield
            except Exception as error:
                if not isinstance(error, Diverged) and (state := state_to_save()):
                    self._rescue(state)
                raise
        except Diverged as diverged:
            raise self._disown(diverged) from None
        except BaseException:
            try:
                self.history.wait()
            except UserError as failure:
                console.warn(str(failure))
            raise
        with timing.stage("saving"):
            self.history.wait()

    @timing.stage("saving")
    def _save(self, state: State, position: Position) -> Checkpoint:
        if explosion := self.monitor.losses.explosion:
            raise explosion
        if sign := runaway_weight(state.weights):
            raise Diverged(sign, position.step)
        self.saved_step = position.step
        return self.history.save(state, self.frozen, position, self.notes | self.monitor.pruning.notes())

    def _rescue(self, state: State) -> None:
        """The steps after the last that changed the weights are left for the resumed run to try again."""
        with suppress(Exception):
            self.monitor.finish()
        if (position := self.monitor.trained).step <= self.saved_step:
            return
        try:
            self.history.conclude(self._save(state, position), None)
            self.history.wait()
        except Diverged:
            raise
        except Exception as failure:
            console.warn(f"step {position.step:,} could not be saved: {failure}")
        else:
            console.note(f"Saved step {position.step:,}. The same command resumes from there.")

    def _disown(self, diverged: Diverged) -> UserError:
        with suppress(UserError):
            self.history.wait()
        checkpoints = checkpoints_of(self.history.run)
        self.history.set_aside((each for each in checkpoints if each.step >= diverged.since), "diverged")
        sound = [each.step for each in checkpoints if each.step < diverged.since]
        resumes = f"resumes after step {sound[-1]:,}" if sound else "starts again"
        return UserError(
            f"Training has diverged: {diverged}. That state is not kept. With a lower --lr, the same command "
            f"{resumes}."
        )


@dataclass(frozen=True)
class Loop:
    stepper: Stepper
    data_schedule: DataSchedule
    monitor: Monitor
    profiler: Profiler
    keeper: Keeper | None = None
    estimator: Estimator | None = None

    @timing.stage("training", announce=True)
    def run(self, state: State, count: int | None = None) -> None:
        """Takes the next `count` steps, or all that are left, and saves the last."""
        steps, monitor, keeper, estimator = (
            self.data_schedule.steps()[:count],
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
                due = step.number == self.data_schedule.last_step
                due |= bool(keeper and step.number % keeper.steps_between_saves == 0)
                if due or last or stopping or before or self.profiler.switches_after(step.number):
                    with monitor.paused():
                        self.profiler.switch_after(step.number)
                        if estimator and before:
                            monitor.log(estimator(before, state.weights, steps, index))
                        if keeper and (due or last or stopping):
                            position = Position(step.number, step.end)
                            keeper.keep(state, position, due, last or stopping, interruption)
                if stopping and step.number != self.data_schedule.last_step:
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
            state, outcome = apply(state, sums, np.float32(step.learning_rate))
        self.monitor.dispatched(step, outcome)
        return state


_PACKAGES = ("jaxdraft", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


@dataclass(frozen=True)
class Session:
    plan: RunPlan[TrainSettings]
    schedule: Schedule
    mesh: Mesh
    ends: TargetHead
    features: FeatureSet
    skips: Skips

    def train(self, stack: ExitStack) -> None:
        """The caller has locked the folder. A new one is claimed only once all is ready for step 1, so a
        refusal fixes no setting."""
        plan, schedule, settings = self.plan, self.schedule, self.plan.settings
        folder, leader = settings.save_path, jax.process_index() == 0
        manifest = run_manifest(plan, self.ends, self.features)
        console.note(schedule.summary.text())
        schedule.summary.warn(settings)

        step = plan.step(self.mesh, drafter_kernel(settings, plan.config, self.features.index.lengths.mean()))
        free, history = free_device_bytes(), History(folder, settings.keep_checkpoints)
        abstract = step.abstract_state(), step.abstract_frozen(plan.info).weights
        restored = history.restore(*abstract, last_step_to_keep(settings))
        data_schedule = self._resume(restored.checkpoint) if restored else schedule.data_schedule
        unscored = (
            restored if restored and self._lacks_validation(restored.checkpoint, data_schedule) else None
        )
        left = steps = len(data_schedule.step_ends)
        if isinstance(self.features, RotationFeatures):
            steps = self.features.steps_at_hand(data_schedule)
        if steps or unscored:
            weights = restored.frozen if restored else self._first_weights()
            manifest |= vocabulary_entry(weights[DRAFT_IDS])
            pruning = Pruning.resumed(step.objective.keep, restored.checkpoint.notes if restored else {})
            step = step.keeping(pruning.keep_at(data_schedule.start.step + 1))
            stepper, validator = self._compile(step, data_schedule, weights, free)
            state = restored.state if restored else _first_state(settings, step, weights, abstract)
            del weights  # The devices have them now, and a large drafter's take gigabytes of the host.
            barrier("folder checked")
            log = (
                _open_records(settings, manifest, data_schedule, bool(unscored), stack) if leader else _no_log
            )
            if leader:
                record_seen(folder, settings, self._data, schedule.split)
            monitor = Monitor(stepper, data_schedule, log, settings.log_freq, pruning)
            saving = settings.steps_between_saves(data_schedule.steps_per_epoch), data_schedule.start.step
            keeper = Keeper(
                history, stepper.frozen.weights, {"manifest": manifest}, monitor, validator, *saving
            )
            if unscored:
                keeper.catch_up(unscored.checkpoint, state)
            if steps:
                _loop(settings, stepper, data_schedule, keeper).run(state, steps)
            self.skips.report(len(self.features.index.lengths))
        elif not left:
            console.note(f"{folder} is trained already. A larger --epochs or --max-steps goes on.")
            if leader:
                _tidy(settings, history, restored)
        if leader and steps == left:
            record_seen(folder, settings, self._data, schedule.split)
            if not _has_budget(folder):
                record_budget(folder, data_schedule.budget, settings.continue_from, step.warm_start)

    @property
    def _data(self) -> OpenInputs:
        assert self.plan.data is not None
        return self.plan.data

    def _resume(self, checkpoint: Checkpoint) -> DataSchedule:
        settings, schedule, start = self.plan.settings, self.schedule, checkpoint.position
        data_schedule = schedule.from_position(settings, start)
        if data_schedule.epoch_ends[-1] < start.row or (settings.max_steps or math.inf) < start.step:
            raise UserError(
                f"{settings.save_path} has been trained for {start.step:,} steps, which is beyond this "
                "command's --epochs or --max-steps. Restore them, choose another --save-path, or go back "
                "with --resume-from-step."
            )
        identity.compare_recipes(settings.save_path, checkpoint, settings, not len(data_schedule.step_ends))
        console.note(f"Resuming after step {start.step:,} of {data_schedule.last_step:,}.")
        return data_schedule

    def _lacks_validation(self, checkpoint: Checkpoint, data_schedule: DataSchedule) -> bool:
        """It was saved, and the run was stopped before it had its score."""
        between = self.plan.settings.steps_between_saves(data_schedule.steps_per_epoch)
        due = checkpoint.step == data_schedule.last_step or checkpoint.step % between == 0
        try:
            return checkpoint.validation() is None and due and len(self.schedule.split.validation) > 0
        except Unusable as error:
            console.warn(f"{error} It is validated again.")
            return True

    def _first_weights(self) -> HostWeights:
        plan, config, draft_ids = self.plan, self.plan.config, self.plan.draft_ids
        if plan.pretrained:
            return dict(plan.pretrained.weights)
        if config.draft_vocab_size == config.vocab_size:
            draft_ids = np.arange(config.vocab_size)
        if draft_ids is None:
            sizes = config.vocab_size, config.draft_vocab_size
            weights = self._data.weights[self._data.owners]
            draft_ids = vocabulary.count_draft_ids(
                self.features, self.schedule.split.training, *sizes, weights
            )
        return family_of(config).new_weights(
            config, self.ends, draft_ids, plan.settings.seed, plan.settings.init
        )

    @timing.stage("compiling", announce=True)
    def _compile(
        self, step: Step, data_schedule: DataSchedule, weights: HostWeights, free: float
    ) -> tuple[Stepper, Validator | ValidationSets | None]:
        settings, config, mesh, info = self.plan.settings, self.plan.config, self.mesh, self.plan.info
        console.note(
            f"{step.trained_parameters:,} trained parameters on {mesh.size} x "
            f"{mesh.devices.flat[0].device_kind}, in {step.dtype.name}{metrics.describe(step.objective)}."
        )
        lengths = np.unique(data_schedule.rows.lengths[data_schedule.step_ends - 1]).tolist()
        compiled = [
            memory.compile_or_refuse(step, n, info, free, settings.chunk_size is None) for n in lengths
        ]
        step = compiled[-1].step if compiled else step
        frozen = freeze(weights, set(step.roles), self.ends, info.last_state_normed, step.dtype, mesh)
        reader = RowReader(self.features, data_schedule.rows, config.vocab_size, self.skips)
        validator: Validator | ValidationSets | None = None
        if sets := validation_sets(self._data, self.schedule.split):
            rows = {n: validation_rows(settings, config, self.features, sets[n], self.skips) for n in sets}
            first = Validator.of(
                settings, step.objective, mesh, next(iter(rows.values())), self.ends.head, frozen
            )
            if compiled:
                memory.require_room_to_validate(first.program, compiled[-1], info, free)
            validator = first if list(sets) == [HELD_OUT_SET] else ValidationSets.of(first, rows)
        programs = {each.row_length: each.programs for each in compiled}
        recompile = functools.partial(recompiled, compiled, info, free)
        stepper = Stepper(step, programs, frozen, reader, settings.prefetch_gib, recompile)
        return stepper, validator


def last_step_to_keep(settings: TrainSettings) -> float:
    """A job's script may keep --resume-from-step, so the same command goes back only once."""
    folder, wanted = settings.save_path, settings.resume_from_step
    if wanted is None:
        return math.inf
    for checkpoint in reversed(checkpoints_of(folder)):
        with suppress(Unusable):
            if identity.trained_with(folder, checkpoint) == identity.recipe_of(settings):
                return math.inf
            break
    return 0 if wanted == "0" else find_checkpoint(folder, wanted, "--resume-from-step").step


def _first_state(
    settings: TrainSettings, step: Step, weights: HostWeights, abstract: tuple[State, Weights]
) -> State:
    if not settings.continue_from:
        return step.start(weights)
    try:
        return find_checkpoint(training_folder(settings.continue_from), "last").read_state(*abstract)[0]
    except Unusable as error:
        raise UserError(f"{error} Run its command again to mend it.") from error


def _loop(settings: TrainSettings, stepper: Stepper, data_schedule: DataSchedule, keeper: Keeper) -> Loop:
    # Read when the trace ends, since pruning may have widened by then.
    programs = (program for each in stepper.programs.values() for program in each)
    profiler = Profiler(settings.save_path / PROFILE, settings.profiled, settings.profiler_port, programs)
    estimator = None
    if settings.estimate_steps:
        earlier = (
            line for line in read_metrics(settings.save_path) if line["step"] <= data_schedule.start.step
        )
        estimator = Estimator(
            stepper, settings.estimate_steps, [line for line in earlier if "estimate_l" in line]
        )
    return Loop(stepper, data_schedule, keeper.monitor, profiler, keeper, estimator)


def _open_records(
    settings: TrainSettings,
    manifest: Manifest,
    data_schedule: DataSchedule,
    revalidating: bool,
    stack: ExitStack,
) -> Log:
    folder = settings.save_path
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    (folder / BUDGET).unlink(missing_ok=True)
    RUN.write(folder, manifest)
    timing.keep_in(folder)
    files.write_json(folder / VERSIONS, versions | {"python": platform.python_version()})
    files.write_text(folder / SETTINGS, yaml.safe_dump(settings.plain()))
    stack.callback(_try_report, folder)
    loggers = settings.logger, settings.run_name
    return stack.enter_context(open_log(folder, data_schedule.start.step, *loggers, revalidating))


def _no_log(_: object) -> None:
    pass


def _tidy(settings: TrainSettings, history: History, restored: Restored | None) -> None:
    """Of a finished run, which may have been killed after its last checkpoint, or damaged since."""
    assert restored is not None
    history.conclude(restored.checkpoint, None)
    history.wait()
    if "manifest" in restored.checkpoint.notes:
        RUN.write(settings.save_path, restored.checkpoint.notes["manifest"])
        files.write_text(settings.save_path / SETTINGS, yaml.safe_dump(settings.plain()))
    _try_report(settings.save_path)


def _has_budget(folder: Path) -> bool:
    with suppress(UserError):
        return bool(read_budget(folder))
    return False


def _try_report(folder: Path) -> None:
    """On a full disk, this must not hide the error that stopped the run."""
    with suppress(OSError):
        write_report(folder)
