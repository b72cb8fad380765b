"""One start of a run: its state restored or made, its step compiled, its records opened, and its loop."""

import functools
import importlib.metadata
import math
import platform
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import yaml
from jax.sharding import Mesh

from jaxdraft import console, files, timing
from jaxdraft.config.train import TrainSettings
from jaxdraft.data import vocabulary
from jaxdraft.data.example import FeatureSet
from jaxdraft.data.inputs import OpenInputs
from jaxdraft.data.portions import TurnFeatures
from jaxdraft.data.rows import RowReader
from jaxdraft.data.skips import Skips
from jaxdraft.data.timetable import Timetable
from jaxdraft.devices.pools import free_device_bytes
from jaxdraft.devices.profiler import Profiler
from jaxdraft.drafters.config import DRAFT_IDS, HostWeights
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.objective import freeze
from jaxdraft.errors import UserError
from jaxdraft.jobs.manifest import run_manifest, vocabulary_entry
from jaxdraft.jobs.resolve import RunPlan, Schedule, drafter_kernel
from jaxdraft.models.parts import Weights
from jaxdraft.models.teacher import TargetEnds
from jaxdraft.report.page import write_report
from jaxdraft.runs import identity
from jaxdraft.runs.budget import read_budget, record_budget
from jaxdraft.runs.checkpoint import Checkpoint, State, Unusable
from jaxdraft.runs.folder import BUDGET, PROFILE, RUN, SETTINGS, VERSIONS, training_folder
from jaxdraft.runs.history import History, Restored, checkpoints_of, find_checkpoint
from jaxdraft.runs.identity import Manifest
from jaxdraft.runs.metrics import Log, open_log, read_metrics
from jaxdraft.runs.split import HELD_OUT_SET, record_seen, validation_sets
from jaxdraft.sharding import barrier
from jaxdraft.train import memory, shortcuts
from jaxdraft.train.estimates import Estimator
from jaxdraft.train.keeper import Keeper
from jaxdraft.train.loop import Loop
from jaxdraft.train.monitor import Monitor
from jaxdraft.train.pruning import Pruning
from jaxdraft.train.step import Step
from jaxdraft.train.stepper import Stepper, recompiled
from jaxdraft.train.validation import Validator, validation_rows
from jaxdraft.train.validation_sets import ValidationSets

_PACKAGES = ("jaxdraft", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


@dataclass(frozen=True)
class Session:
    plan: RunPlan[TrainSettings]
    schedule: Schedule
    mesh: Mesh
    ends: TargetEnds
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
        timetable = self._resume(restored.checkpoint) if restored else schedule.timetable
        unscored = restored if restored and self._lacks_validation(restored.checkpoint, timetable) else None
        left = steps = len(timetable.step_ends)
        if isinstance(self.features, TurnFeatures):
            steps = self.features.steps_at_hand(timetable)
        if steps or unscored:
            weights = restored.frozen if restored else self._first_weights()
            manifest |= vocabulary_entry(weights[DRAFT_IDS])
            pruning = Pruning.resumed(step.objective.keep, restored.checkpoint.notes if restored else {})
            step = step.keeping(pruning.keep_at(timetable.start.step + 1))
            stepper, validator = self._compile(step, timetable, weights, free)
            state = restored.state if restored else _first_state(settings, step, weights, abstract)
            del weights  # The devices have them now, and a large drafter's take gigabytes of the host.
            barrier("folder checked")
            log = _open_records(settings, manifest, timetable, bool(unscored), stack) if leader else _no_log
            if leader:
                record_seen(folder, settings, self._data, schedule.split)
            monitor = Monitor(stepper, timetable, log, settings.log_freq, pruning)
            saving = settings.steps_between_saves(timetable.steps_per_epoch), timetable.start.step
            keeper = Keeper(
                history, stepper.frozen.weights, {"manifest": manifest}, monitor, validator, *saving
            )
            if unscored:
                keeper.catch_up(unscored.checkpoint, state)
            if steps:
                _loop(settings, stepper, timetable, keeper).run(state, steps)
            self.skips.report(len(self.features.index.lengths))
        elif not left:
            console.note(f"{folder} is trained already. A larger --epochs or --max-steps goes on.")
            if leader:
                _tidy(settings, history, restored)
        if leader and steps == left:
            record_seen(folder, settings, self._data, schedule.split)
            if not _has_budget(folder):
                record_budget(folder, timetable.budget, settings.continue_from, step.warm_start)

    @property
    def _data(self) -> OpenInputs:
        assert self.plan.data is not None
        return self.plan.data

    def _resume(self, checkpoint: Checkpoint) -> Timetable:
        settings, schedule, start = self.plan.settings, self.schedule, checkpoint.position
        timetable = schedule.from_position(settings, start)
        if timetable.epoch_ends[-1] < start.row or (settings.max_steps or math.inf) < start.step:
            raise UserError(
                f"{settings.save_path} has been trained for {start.step:,} steps, which is beyond this "
                "command's --epochs or --max-steps. Restore them, choose another --save-path, or go back "
                "with --resume-from-step."
            )
        identity.compare_recipes(settings.save_path, checkpoint, settings, not len(timetable.step_ends))
        console.note(f"Resuming after step {start.step:,} of {timetable.last_step:,}.")
        return timetable

    def _lacks_validation(self, checkpoint: Checkpoint, timetable: Timetable) -> bool:
        """It was saved, and the run was stopped before it had its score."""
        between = self.plan.settings.steps_between_saves(timetable.steps_per_epoch)
        due = checkpoint.step == timetable.last_step or checkpoint.step % between == 0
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
        self, step: Step, timetable: Timetable, weights: HostWeights, free: float
    ) -> tuple[Stepper, Validator | ValidationSets | None]:
        settings, config, mesh, info = self.plan.settings, self.plan.config, self.mesh, self.plan.info
        console.note(
            f"{step.trained_parameters:,} trained parameters on {mesh.size} x "
            f"{mesh.devices.flat[0].device_kind}, in {step.dtype.name}{shortcuts.describe(step.objective)}."
        )
        lengths = np.unique(timetable.rows.lengths[timetable.step_ends - 1]).tolist()
        compiled = [
            memory.compile_or_refuse(step, n, info, free, settings.chunk_size is None) for n in lengths
        ]
        step = compiled[-1].step if compiled else step
        frozen = freeze(weights, set(step.roles), self.ends, info.last_state_normed, step.dtype, mesh)
        reader = RowReader(self.features, timetable.rows, config.vocab_size, self.skips)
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


def _loop(settings: TrainSettings, stepper: Stepper, timetable: Timetable, keeper: Keeper) -> Loop:
    # Read when the trace ends, since pruning may have widened by then.
    programs = (program for each in stepper.programs.values() for program in each)
    profiler = Profiler(settings.save_path / PROFILE, settings.profiled, settings.profiler_port, programs)
    estimator = None
    if settings.estimate_steps:
        earlier = (line for line in read_metrics(settings.save_path) if line["step"] <= timetable.start.step)
        estimator = Estimator(
            stepper, settings.estimate_steps, [line for line in earlier if "estimate_l" in line]
        )
    return Loop(stepper, timetable, keeper.monitor, profiler, keeper, estimator)


def _open_records(
    settings: TrainSettings, manifest: Manifest, timetable: Timetable, revalidating: bool, stack: ExitStack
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
    return stack.enter_context(open_log(folder, timetable.start.step, *loggers, revalidating))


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
