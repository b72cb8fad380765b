"""`jaxdraft train`, from top to bottom: it sets a run up or restores it, and hands it to the loop."""

import functools
import importlib.metadata
import math
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import yaml
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxdraft import console, files, timing
from jaxdraft.backends import backend_for
from jaxdraft.backends.checks import check_features
from jaxdraft.backends.online import LiveFeatures
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.batches import Row, RowReader, row_layout
from jaxdraft.data.dataset import FeatureDataset, Skips
from jaxdraft.data.schedule import DataSchedule, microbatches
from jaxdraft.devices.hosts import free_device_bytes, start_devices
from jaxdraft.drafters.config import DRAFT_IDS, HostWeights
from jaxdraft.drafters.objective import freeze
from jaxdraft.errors import UserError
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import TargetHead, made_up_head, read_target_head, target_of
from jaxdraft.report.page import write_report
from jaxdraft.runs.checkpoint import (
    Checkpoint,
    Checkpointer,
    State,
    Unusable,
    find_checkpoint,
    repair_manifest,
)
from jaxdraft.runs.folder import (
    BUDGET,
    RUN,
    SETTINGS,
    VERSIONS,
    read_budget,
    record_budget,
    training_folder,
)
from jaxdraft.runs.logs import Log, open_log
from jaxdraft.runs.manifest import PROBE, Manifest, compare_recipes, last_step_to_keep
from jaxdraft.runs.results import FACTS, forget_scores
from jaxdraft.runs.split import record_seen, validation_sets
from jaxdraft.sharding import AXIS, barrier
from jaxdraft.storage.inputs import OpenInputs, no_states
from jaxdraft.train import memory, metrics
from jaxdraft.train.loop import Trainer
from jaxdraft.train.metrics import Monitor, Pruning
from jaxdraft.train.scoring import conclusion, coverage_text, score_original, validation_settings
from jaxdraft.train.spec import RunPlan, RunSpec, drafter_kernel, plan_run, run_manifest, vocabulary_entry
from jaxdraft.train.step import Step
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
    target = target_of(settings)
    with ExitStack() as stack:
        if jax.process_index() == 0:
            stack.enter_context(files.locked(settings.save_path))
            repair_manifest(settings.save_path)
        barrier("manifest repaired")
        plan = plan_run(settings, target, mesh.size, skips, data)
        features = _features(plan, stack)
        plan = replace(plan, target=target.with_head(features.info.head))
        head = read_target_head(settings.target, plan.target.head)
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
            going_on = "--no-early-stop" if schedule.stalled_at else "A larger --epochs or --max-steps"
            console.note(f"{folder} is trained already. {going_on} goes on.")
            if leads:
                _tidy(settings, checkpointer, restored.checkpoint)
                _record_end(plan, schedule, step)
        return

    # Compile, and put the weights on the devices.
    reader = RowReader(features, schedule.rows, plan.config.vocab_size, skips)
    if restored:
        weights = restored.frozen
    else:
        at_hand = min(schedule.step_ends[count - 1], schedule.epoch_ends[0])
        weights = plan.first_weights(head, reader.examples(at_hand))
    coverage = plan.coverage(weights[DRAFT_IDS])
    console.note(coverage_text(plan, coverage))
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
    scores = plan.scores_until(schedule.start.step - unscored) if restored else []
    barrier("folder checked")
    records = _records(plan, manifest, schedule, unscored or not restored)
    with records if leads else nullcontext(lambda _: None) as log:
        if original and leads:
            original.write(folder, original=True)
        monitor = Monitor(step, reader, schedule, log, settings.log_freq, pruning)
        trainer = Trainer(plan, compiled, frozen, monitor, free, checkpointer, validator, manifest, scores)
        if unscored or (validator and plan.pretrained and not restored):
            trainer.score_first(state, restored and restored.checkpoint)
        if count:
            trainer.run(state, count)
        skips.report(len(features))
        if leads and count >= len(monitor.schedule.step_ends):
            _record_end(plan, monitor.schedule, step)


def trial_step(spec: RunSpec[TrainSettings], mesh: Mesh) -> float:
    """The gradient norm of one step on made-up rows, which tries the devices, the kernel and the memory."""
    config, length = spec.config, spec.settings.all_stages[-1].total_seq_len
    step = spec.step(mesh, drafter_kernel(spec.settings, config, length))
    free = free_device_bytes()
    programs = memory.require_room(spec.compile(step, length, free), spec.info, free).programs
    head = (
        made_up_head(spec.target) if spec.settings.target_python else read_target_head(spec.settings.target)
    )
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


def _lacks_validation(plan: RunPlan[TrainSettings], checkpoint: Checkpoint, schedule: DataSchedule) -> bool:
    """It was saved, and the run was stopped before it had its score."""
    due = plan.is_due(schedule, checkpoint.step)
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
