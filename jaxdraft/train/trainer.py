"""`jaxdraft train`, from top to bottom: set-up, restore and loop."""

import functools
import importlib.metadata
import math
import platform
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import yaml
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from jaxdraft import console, files, timing
from jaxdraft.backends import backend_for
from jaxdraft.backends.checks import check_features
from jaxdraft.backends.online import LiveFeatures
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.batches import Row, RowReader, row_layout
from jaxdraft.data.dataset import FeatureDataset, Skips
from jaxdraft.data.schedule import DataSchedule, PlannedStep, Position, microbatches
from jaxdraft.devices.hosts import free_device_bytes, start_devices
from jaxdraft.devices.profiler import Profiler
from jaxdraft.drafters.config import DRAFT_IDS, HostWeights
from jaxdraft.drafters.objective import Frozen, freeze
from jaxdraft.errors import UserError
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import TargetHead, read_target_config, read_target_head
from jaxdraft.report.page import write_report
from jaxdraft.runs.checkpoint import (
    Checkpoint,
    Checkpointer,
    Snapshot,
    State,
    Unusable,
    find_checkpoint,
    repair_manifest,
)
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
from jaxdraft.runs.logs import Log, Record, open_log, read_metrics
from jaxdraft.runs.manifest import PROBE, Manifest, compare_recipes, last_step_to_keep
from jaxdraft.runs.results import FACTS, forget_scores
from jaxdraft.runs.split import record_seen, validation_sets
from jaxdraft.sharding import AXIS, barrier
from jaxdraft.storage.inputs import OpenInputs, no_states
from jaxdraft.train import memory, metrics
from jaxdraft.train.estimates import Estimator
from jaxdraft.train.loader import feed
from jaxdraft.train.metrics import Monitor, Pruning
from jaxdraft.train.scoring import conclusion, score_of, score_original, validation_settings
from jaxdraft.train.signals import Interruption, interruptible
from jaxdraft.train.spec import RunPlan, RunSpec, drafter_kernel, plan_run, run_manifest, vocabulary_entry
from jaxdraft.train.step import Programs, Step, Sums
from jaxdraft.train.validation import Validator

_PACKAGES = ("jaxdraft", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
# A step's memory does not depend on how many tokens of its rows are used, and its time does.
_TRIAL_TOKENS = 256


def train(settings: TrainSettings) -> Path:
    train_on(settings)
    if jax.process_index() == 0 and (said := conclusion(settings.save_path)):
        console.note(said)
    return settings.save_path


@timing.job()
@timing.stage("loading")
def train_on(settings: TrainSettings, greedy: bool = False, data: OpenInputs | None = None) -> None:
    """`greedy` says that the target wrote every reply greedily, which allows a stricter check.

    `run` opens the `data` itself. If that has the states of only some samples, training ends where they do.
    """
    mesh, skips = start_devices(settings), Skips(settings.max_bad_share)
    target = read_target_config(settings.target)
    with ExitStack() as stack:
        if jax.process_index() == 0:
            stack.enter_context(files.locked(settings.save_path))
            repair_manifest(settings.save_path)
        barrier("manifest repaired")
        plan = plan_run(settings, target, mesh.size, skips, data)
        features, head = _features(plan, stack), read_target_head(settings.target)
        parts = features.parts_to_check()
        for part, each in zip(parts, plan.data.inputs, strict=False):
            check_features(part, target, head, greedy, each.name if len(parts) > 1 else "the data")
        _run(plan, mesh, head, features, skips)


def _run(
    plan: RunPlan[TrainSettings], mesh: Mesh, head: TargetHead, features: FeatureDataset, skips: Skips
) -> None:
    """A new folder is claimed only once all is ready for step 1, so a refusal fixes no setting."""
    settings, folder, leads = plan.settings, plan.settings.save_path, jax.process_index() == 0
    manifest = run_manifest(plan, head, features)
    console.note(plan.summary.text())
    plan.summary.warn(settings)
    step = plan.step(mesh, drafter_kernel(settings, plan.config, features.index.lengths.mean()))
    free = free_device_bytes()

    # Restore the newest checkpoint, and see what is left to do.
    checkpointer = Checkpointer(folder, settings.keep_checkpoints)
    abstract = step.abstract_state(), step.abstract_frozen(plan.info).weights
    restored = checkpointer.restore(*abstract, last_step_to_keep(settings))
    schedule = _resume(plan, restored.checkpoint) if restored else plan.data_schedule
    unscored = restored is not None and _lacks_validation(plan, restored.checkpoint, schedule)
    count = schedule.steps_at_hand(features)
    if not (count or unscored):
        if restored and not len(schedule.step_ends):
            console.note(f"{folder} is trained already. A larger --epochs or --max-steps goes on.")
            if leads:
                _tidy(settings, checkpointer, restored.checkpoint)
                _record_end(plan, schedule, step)
        return

    # Compile, and put the weights on the devices.
    weights = restored.frozen if restored else plan.first_weights(head)
    coverage = plan.coverage(weights[DRAFT_IDS])
    console.note(coverage.text())
    manifest |= vocabulary_entry(weights[DRAFT_IDS]) | {FACTS: asdict(plan.facts(schedule, coverage))}
    pruning = Pruning.resumed(step.objective.keep, restored.checkpoint.notes if restored else {})
    step = step.keeping(pruning.keep_at(schedule.start.step + 1))
    with timing.stage("compiling", announce=True):
        console.note(
            f"{step.trained_parameters:,} trained parameters on {mesh.size} x "
            f"{mesh.devices.flat[0].device_kind}, in {step.dtype.name}{metrics.describe(step.objective)}."
        )
        lengths = np.unique(schedule.rows.lengths[schedule.step_ends - 1]).tolist()
        compiled = [memory.require_room(plan.compile(step, n, free), plan.info, free) for n in lengths]
        step = compiled[-1].step if compiled else step
        original = None if restored else score_original(plan, features, head, skips, mesh)
        frozen = freeze(weights, set(step.roles), head, plan.info.last_state_normed, step.dtype, mesh)
        validator = None
        if sets := validation_sets(plan.data, plan.split):
            judging = validation_settings(settings) if restored else settings
            validator = Validator(judging, step.objective, mesh, features, sets, skips, head.head, frozen)
            if compiled:
                memory.require_room_to_validate(validator.program, compiled[-1], plan.info, free)
    state = restored.state if restored else _first_state(settings, step, weights, abstract)
    del weights  # The devices have them now, and a large drafter's take gigabytes of the host.

    # Claim the folder, and train.
    barrier("folder checked")
    records = _records(plan, manifest, schedule, unscored or not restored)
    with records if leads else nullcontext(lambda _: None) as log:
        if original and leads:
            original.write(folder, original=True)
        reader = RowReader(features, schedule.rows, plan.config.vocab_size, skips)
        monitor = Monitor(step, reader, schedule, log, settings.log_freq, pruning)
        trainer = Trainer(plan, compiled, frozen, monitor, free, checkpointer, validator, manifest)
        if unscored or (validator and plan.pretrained and not restored):
            trainer.score_first(state, restored and restored.checkpoint)
        if count:
            trainer.run(state, count)
        skips.report(len(features))
        if leads and count == len(schedule.step_ends):
            _record_end(plan, schedule, step)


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
    manifest: Manifest | None = None

    @timing.stage("training", announce=True)
    def run(self, state: State, count: int | None = None) -> None:
        """Takes the next `count` steps, or all that are left, and saves the last."""
        settings, monitor, checkpointer = self.plan.settings, self.monitor, self.checkpointer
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
                due, final = _is_due(settings, schedule, step.number), stopping or step is steps[-1]
                if due or final or before or profiler.switches_after(step.number):
                    with monitor.paused():
                        profiler.switch_after(step.number)
                        if estimator and before:
                            monitor.log(estimator(before, state.weights, steps, index))
                        if due or final:
                            self._save(state, step, due, final, interruption)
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
        if score and jax.process_index() == 0:
            score.write(self.plan.settings.save_path)
        return figures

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


def trial_step(spec: RunSpec[TrainSettings], mesh: Mesh) -> float:
    """The gradient norm of one step on made-up rows, which tries the devices, the kernel and the memory."""
    config, length = spec.config, spec.settings.all_stages[-1].total_seq_len
    step = spec.step(mesh, drafter_kernel(spec.settings, config, length))
    free = free_device_bytes()
    programs = memory.require_room(spec.compile(step, length, free), spec.info, free).programs
    head = read_target_head(spec.settings.target)
    weights = spec.first_weights(head)
    frozen = freeze(weights, set(step.roles), head, spec.info.last_state_normed, step.dtype, mesh)
    state, layout = step.start(weights), row_layout(length * mesh.size, spec.info)

    @functools.partial(jax.jit, out_shardings=NamedSharding(mesh, PartitionSpec(AXIS)))
    def rows() -> Row[Array]:
        """For each device, one supervised sample and then padding."""
        positions = jnp.arange(length * mesh.size) % length
        used, key = positions < _TRIAL_TOKENS, jax.random.key(0)
        states = (jax.random.normal(key, *part) for part in (layout.aux_states, layout.last_state))
        return Row(positions % config.vocab_size, used, positions * used, used.astype(jnp.int32), *states)

    numbers, by_step = (
        microbatches(np.arange(mesh.size), mesh.size),
        np.ones(step.objective.steps, np.float32),
    )
    sums = programs.sums(state.weights, frozen, numbers, iter([rows()]), by_step)
    return float(programs.apply(state, sums, np.float32(0))[1].gradient_norm)


def _features(plan: RunPlan[TrainSettings], stack: ExitStack) -> FeatureDataset:
    settings, folder, data = plan.settings, plan.settings.save_path, plan.data
    for each, part in zip(data.inputs, data.parts, strict=True):
        if part.features is None and not (settings.online or data.features):
            raise no_states(each.path)
        if settings.online and part.features is not None:
            raise UserError(f"{each.name} holds features, and --online makes them. Leave one of the two out.")
    if data.features is not None:
        return data.features
    backend = stack.enter_context(backend_for(settings, plan.config.boundaries))
    probe = RUN.read(folder).get(PROBE) if RUN.holds(folder) else None
    return LiveFeatures(list(data.prepared.values()), backend, settings.total_seq_len, probe)


def _resume(plan: RunPlan[TrainSettings], checkpoint: Checkpoint) -> DataSchedule:
    settings, start = plan.settings, checkpoint.position
    schedule = plan.schedule_from(start)
    if schedule.epoch_ends[-1] < start.row or (settings.max_steps or math.inf) < start.step:
        raise UserError(
            f"{settings.save_path} has been trained for {start.step:,} steps, which is beyond this "
            "command's --epochs or --max-steps. Restore them, choose another --save-path, or go back "
            "with --resume-from-step."
        )
    compare_recipes(settings.save_path, checkpoint, settings, not len(schedule.step_ends))
    console.note(f"Resuming after step {start.step:,} of {schedule.last_step:,}.")
    return schedule


def _is_due(settings: TrainSettings, schedule: DataSchedule, step: int) -> bool:
    """To be saved and validated."""
    return step == schedule.last_step or step % settings.steps_between_saves(schedule.steps_per_epoch) == 0


def _lacks_validation(plan: RunPlan[TrainSettings], checkpoint: Checkpoint, schedule: DataSchedule) -> bool:
    """It was saved, and the run was stopped before it had its score."""
    due = _is_due(plan.settings, schedule, checkpoint.step)
    try:
        return checkpoint.validation() is None and due and len(plan.split.validation) > 0
    except Unusable as error:
        console.warn(f"{error} It is validated again.")
        return True


def _first_state(
    settings: TrainSettings, step: Step, weights: HostWeights, abstract: tuple[State, Weights]
) -> State:
    if not settings.continue_from:
        return step.start(weights)
    try:
        return find_checkpoint(training_folder(settings.continue_from), "auto").read_state(*abstract)[0]
    except Unusable as error:
        raise UserError(f"{error} Run its command again to repair it.") from error


@contextmanager
def _records(
    plan: RunPlan[TrainSettings], manifest: Manifest, schedule: DataSchedule, revalidating: bool
) -> Iterator[Log]:
    """Writes what describes the run, opens its metrics, and writes its report however the block ends."""
    settings, folder = plan.settings, plan.settings.save_path
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    (folder / BUDGET).unlink(missing_ok=True)
    RUN.write(folder, manifest)
    forget_scores(folder, schedule.start.step - revalidating)
    timing.keep_in(folder)
    files.write_json(folder / VERSIONS, versions | {"python": platform.python_version()})
    files.write_text(folder / SETTINGS, yaml.safe_dump(settings.plain()))
    try:
        with open_log(folder, schedule.start.step, settings.logger, settings.run_name, revalidating) as log:
            record_seen(folder, settings, plan.data, plan.split)
            yield log
    finally:
        _try_report(folder)


def _record_end(plan: RunPlan[TrainSettings], schedule: DataSchedule, step: Step) -> None:
    """Sound records stay as they are."""
    folder = plan.settings.save_path
    record_seen(folder, plan.settings, plan.data, plan.split)
    try:
        read_budget(folder)
    except UserError:
        record_budget(folder, schedule.budget, plan.settings.continue_from, step.warm_start)


def _tidy(settings: TrainSettings, checkpointer: Checkpointer, last: Checkpoint) -> None:
    """Of a finished run, which may have been killed after its last checkpoint, or damaged since."""
    checkpointer.conclude(last, None)
    checkpointer.wait()
    if "manifest" in last.notes:
        RUN.write(settings.save_path, last.notes["manifest"])
        files.write_text(settings.save_path / SETTINGS, yaml.safe_dump(settings.plain()))
    _try_report(settings.save_path)


def _try_report(folder: Path) -> None:
    """On a full disk, this must not hide the error that stopped the run."""
    with suppress(OSError):
        write_report(folder)
