"""From settings to the plan of a run, which `plan` prints and `train` carries out. Nothing here is slow.

The manifest of a run: what it is made from, which a later start must match.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Generic

import numpy as np
from jax.sharding import Mesh

from jaxdraft import console, files, hub
from jaxdraft.backends.base import source_info
from jaxdraft.backends.online import LiveFeatures
from jaxdraft.config.drafter import DEFAULT_DRAFT_VOCAB_SIZE
from jaxdraft.config.parse import FIXED_SETTINGS
from jaxdraft.config.training import OptimizerSettings, RecipeSettings, StepSettings, TrainSettings
from jaxdraft.data.dataset import FeatureInfo, FeatureSet, SampleIndex, Skips
from jaxdraft.data.packing import RowPlan, Segments
from jaxdraft.data.schedule import (
    DataSchedule,
    Grouping,
    Position,
    Repeats,
    Split,
    cut_for_rows,
    plan_schedule,
)
from jaxdraft.data.views import RotationFeatures
from jaxdraft.devices.kernels import present_kernel, suited_to_length
from jaxdraft.drafters.config import DRAFT_IDS, DrafterConfig
from jaxdraft.drafters.families import config_in_manifest, family_named, family_of, new_drafter
from jaxdraft.drafters.objective import Objective
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.target import head_shape
from jaxdraft.models.teacher import TargetHead
from jaxdraft.ops.attention import Kernel
from jaxdraft.report.summary import Summary, shares_of
from jaxdraft.runs import manifest
from jaxdraft.runs import manifest as identity
from jaxdraft.runs.folder import RUN, training_folder
from jaxdraft.runs.manifest import Manifest
from jaxdraft.runs.split import choose_split
from jaxdraft.sharding import compute_dtype
from jaxdraft.storage import vocabulary
from jaxdraft.storage.inputs import OpenInputs, inputs_of, open_inputs
from jaxdraft.train import memory, metrics
from jaxdraft.train.bst import Recipe, apply_rule, is_warm_start
from jaxdraft.train.drafters import OpenedDrafter, open_drafter
from jaxdraft.train.step import Step


@dataclass(frozen=True)
class Schedule:
    """A run's way through its data."""

    split: Split
    pieces: Segments
    repeats: Repeats
    grouping: Grouping
    data_schedule: DataSchedule  # from step 1
    summary: Summary

    def from_position(self, settings: RecipeSettings, start: Position) -> DataSchedule:
        """It is planned again only if the batch has changed, so that the run is off this timetable."""
        whole, done = self.data_schedule, start.step
        if done <= whole.last_step and np.append(0, whole.step_ends)[done] == start.row:
            ends, sizes = whole.step_ends[done:], whole.learning_rates[done:]
            return dataclasses.replace(whole, start=start, step_ends=ends, learning_rates=sizes)
        return plan_schedule(self.pieces, settings, self.grouping, settings.seed, start, self.repeats)


@dataclass(frozen=True)
class RunPlan(Generic[Recipe]):
    settings: Recipe  # with the BST rule's batch and learning rate, and the run's own shortcuts
    target: TargetConfig
    config: DrafterConfig
    pretrained: OpenedDrafter | None
    draft_ids: np.ndarray | None  # None leaves them to a count
    info: FeatureInfo
    data: OpenInputs | None
    schedule: Schedule | None  # None without data

    @property
    def features(self) -> FeatureSet | None:
        """None for prepared data, and without data."""
        return self.data.features if self.data else None

    @property
    def index(self) -> SampleIndex | None:
        return self.data.samples.index if self.data else None

    def step(self, mesh: Mesh, kernel: Kernel, supervised_share: float = 1) -> Step:
        rows = self.schedule.data_schedule.first_epoch if self.schedule else None
        return build_step(self.settings, self.config, self.target, mesh, kernel, rows, supervised_share)


def resolve(
    settings: Recipe,
    target: TargetConfig,
    paths: Sequence[Path] | None,
    run: Path | None,
    devices: int,
    skips: Skips,
    opened: OpenInputs | None = None,
) -> RunPlan[Recipe]:
    """If the folder `run` holds one, the plan is for resuming it.

    Data that is `opened` already stands for what the `paths` hold, if there are any.
    """
    manifest = RUN.read(run) if run and RUN.holds(run) else None
    family = family_named(settings.speculator_type)
    pretrained = open_pretrained(settings)
    chosen = pretrained.config.boundaries if pretrained else settings.target_layer_ids
    data, schedule = opened, None
    if paths and not data:
        data = open_inputs(inputs_of(settings, paths), chosen, partial(new_info, target), skips)
    info = data.info if data else new_info(target, chosen)
    boundaries = target.boundaries(info.boundaries)
    if not pretrained and family.whole_vocabulary and not (settings.d2t_path or settings.t2d_path):
        settings = dataclasses.replace(
            settings, draft_vocab_size=settings.draft_vocab_size or target.vocab_size
        )
    draft_ids = _given_draft_ids(
        settings, target, pretrained, paths[0] if paths and len(paths) == 1 else None
    )
    size = (settings.draft_vocab_size or DEFAULT_DRAFT_VOCAB_SIZE) if draft_ids is None else len(draft_ids)
    config = pretrained.config if pretrained else new_drafter(settings, target, boundaries, size, manifest)
    settings = metrics.resolve_defaults(family_of(config).resolve_defaults(settings, config), manifest)
    for warning in family_of(config).serving(config, target, "", settings.num_draft_tokens or 1).warnings():
        console.warn(warning)
    if settings.peak_lr == 0:
        console.warn("--lr is 0, so no weight will change")
    if data:
        index, split = data.samples.index, choose_split(settings, data, manifest)
        if isinstance(
            data.features, RotationFeatures
        ):  # Its budget may hold only some of the held-out samples.
            split = split._replace(validation=split.validation[data.features.at_hand(split.validation)])
        idle_pieces = manifest is not None and manifest.get(identity.IDLE_PIECES, True)
        pieces = cut_for_rows(index, split.training, settings, config.reach, idle_pieces)
        repeats = _repeats(data, pieces)
        settings = apply_rule(settings, repeats.supervised_tokens(pieces))
        grouping = Grouping(**manifest["grouping"]) if manifest else Grouping.choose(settings, devices)
        data_schedule = plan_schedule(pieces, settings, grouping, settings.seed, Position(), repeats)
        summary = Summary.of(index, split, data_schedule, devices, shares_of(data, split, data_schedule))
        schedule = Schedule(split, pieces, repeats, grouping, data_schedule, summary)
    return RunPlan(settings, target, config, pretrained, draft_ids, info, data, schedule)


def new_info(target: TargetConfig, boundaries: tuple[int, ...] | None) -> FeatureInfo:
    """Of features that are yet to be made."""
    return source_info(target, target.boundaries(boundaries))


def _repeats(data: OpenInputs, pieces: Segments) -> Repeats:
    repeats = Repeats(data.owners, data.weights)
    if not repeats.weights[repeats.owners[pieces.sample]].any():
        raise UserError(
            "With these --data-weights nothing is trained on. Restore those that the run began with."
        )
    return repeats


def in_chunks(objective: Objective, settings: StepSettings, anchors: np.ndarray, platform: str) -> Objective:
    """With chunks that suit rows of so many `anchors`."""
    size = settings.chunk_size or memory.choose_chunk_size(anchors, platform, objective.width)
    return dataclasses.replace(objective, chunk_size=min(size, settings.total_seq_len))


def build_step(
    settings: RecipeSettings,
    config: DrafterConfig,
    target: TargetConfig,
    mesh: Mesh,
    kernel: Kernel,
    rows: RowPlan | None = None,
    supervised_share: float = 1,
) -> Step:
    """From settled settings. Without `rows`, a row is taken to be full, with that share supervised."""
    assert settings.ttt_keep and settings.matmul_dtype and settings.reduce_dtype, "shortcuts.settle sets them"
    platform, full = mesh.devices.flat[0].platform, np.array([settings.total_seq_len])
    unrolled, supervised = (rows.anchors, rows.targets[:, 0]) if rows else (full, full * supervised_share)
    objective = dataclasses.replace(
        family_of(config).objective(config, settings, kernel, target.layer.rms_norm_eps),
        noise_std=settings.noise_std,
        keep=settings.ttt_keep,
        matmul_dtype=settings.matmul_dtype,
    ).sampling(float(supervised.mean()))
    objective = in_chunks(objective, settings, objective.anchors_in(unrolled, supervised), platform)
    dtype, optimizer = compute_dtype(settings.dtype, platform), settings.as_settings(OptimizerSettings)
    reduce_dtype = dtype if settings.reduce_dtype == "auto" else compute_dtype(settings.reduce_dtype)
    return Step(
        objective,
        optimizer,
        settings.train_lm_head,
        mesh,
        dtype,
        settings.seed,
        is_warm_start(settings),
        reduce_dtype,
    )


def drafter_kernel(settings: StepSettings, config: DrafterConfig, sample_length: float) -> Kernel:
    kernel = present_kernel(settings.attention, head_shape(config.layer), compute_dtype(settings.dtype))
    return suited_to_length(kernel, sample_length)


def open_pretrained(settings: RecipeSettings) -> OpenedDrafter | None:
    source = settings.from_pretrained or settings.continue_from
    if source is None:
        return None
    drafter = open_drafter(source, settings.target, boundaries=_pretrained_layer_ids(settings))
    if settings.speculator_type not in (None, drafter.config.family):
        raise UserError(
            f"--speculator-type is {settings.speculator_type}, but {source} is {drafter.config.family}. "
            "A pretrained drafter keeps its family: leave the setting out."
        )
    family_of(drafter.config).check_pretrained(settings, drafter.config, str(source))
    return drafter


def _pretrained_layer_ids(settings: RecipeSettings) -> tuple[int, ...] | None:
    """A run that has begun has settled what a foreign drafter's layer ids mean."""
    chosen, folder = settings.target_layer_ids, getattr(settings, "save_path", None)
    if not folder or not RUN.holds(run := training_folder(folder)):
        return chosen
    own = config_in_manifest(RUN.read(run)).boundaries
    return own if chosen in (None, own) else chosen


def _given_draft_ids(
    settings: RecipeSettings, target: TargetConfig, pretrained: OpenedDrafter | None, data: Path | None
) -> np.ndarray | None:
    """A pretrained drafter's own map, or the given one, or a dump's. None leaves it to a count."""
    size = settings.draft_vocab_size and min(settings.draft_vocab_size, target.vocab_size)
    given = None
    if path := settings.d2t_path or settings.t2d_path:
        given = vocabulary.read_draft_ids(settings.d2t_path, settings.t2d_path, target.vocab_size)
        if size not in (None, len(given)):
            raise UserError(f"{path} has {len(given):,} draft tokens, and --draft-vocab-size is {size:,}.")
    if pretrained:
        if given is not None and not np.array_equal(given, pretrained.weights[DRAFT_IDS]):
            raise UserError(f"{path} is not the vocabulary of the pretrained drafter. Leave it out.")
        return pretrained.weights[DRAFT_IDS]
    if given is None and data:
        return vocabulary.stored_draft_ids(data, target.vocab_size, size)
    return given


_MIX = "the mix"


def run_manifest(plan: RunPlan[TrainSettings], ends: TargetHead, features: FeatureSet) -> Manifest:
    """Raises if the folder holds another run. What format version 1 did not record is taken as it is."""
    assert plan.schedule is not None and plan.data is not None
    settings, split, data = plan.settings, plan.schedule.split, plan.data
    folder, resuming = settings.save_path, RUN.holds(settings.save_path)
    require_same_run(plan, ends)
    sketch = manifest.sketch_states(features, split)
    begun = {
        "target": asdict(plan.target),
        hub.FINGERPRINT: hub.fingerprint(plan.target.name),
        manifest.INPUTS: manifest.describe_inputs(data),
        _MIX: _mix(data),
        "grouping": plan.schedule.grouping._asdict(),
        manifest.IDLE_PIECES: resuming,
        **manifest.record_split(split, features.index),
        **manifest.record_states(sketch, features),
        **metrics.record(settings),
    }
    if isinstance(features, LiveFeatures):
        begun[manifest.CONTROL] = features.control
    if resuming:
        recorded, names = RUN.read(folder), ", ".join(each.name for each in data.inputs)
        manifest.require_same_states(folder, recorded, sketch, features, names)
        begun |= recorded
    else:
        files.require_empty(folder)
    return (
        begun | _fixed_entries(plan, ends) | {"recipe": manifest.recipe_of(settings), "version": RUN.version}
    )


def require_same_run(plan: RunPlan[TrainSettings], ends: TargetHead) -> None:
    """All that can be compared with the run in the folder, if it holds one, without reading any states."""
    assert plan.data is not None
    if not RUN.holds(folder := plan.settings.save_path):
        return
    recorded, fixed = RUN.read(folder), _fixed_entries(plan, ends)
    RUN.claim(folder, {key: value for key, value in fixed.items() if key in recorded})
    files.require_same(folder, recorded.get(_MIX, {"--data-weights": [1.0]}), _mix(plan.data))
    before, now = recorded["target"]["name"], plan.target.name
    if hub.same_weights(before, now, recorded.get(hub.FINGERPRINT, "")) is False:
        raise UserError(
            f"{folder} was started for {hub.other_model(before, now)}. Name the same model as --target, or "
            "choose another --save-path."
        )


def _mix(data: OpenInputs) -> Manifest:
    sizes = [len(part.index.lengths) for part in data.parts]
    weights = [each.weight for each in data.inputs if each.weight is not None]
    return {
        "--data-weights": weights,
        "--val-data-path": f"sets of {sizes[len(weights) :]} samples" if sizes[len(weights) :] else None,
    }


def vocabulary_entry(draft_ids: np.ndarray) -> Manifest:
    return {"the draft vocabulary": manifest.digest(np.asarray(draft_ids, np.int64))}


def _fixed_entries(plan: RunPlan[TrainSettings], ends: TargetHead) -> Manifest:
    assert plan.schedule is not None and plan.data is not None
    settings = plan.settings
    stages, plain = settings.all_stages if settings.stages else (), settings.plain()
    start = manifest.describe_weights(plan.pretrained.weights) if plan.pretrained else None
    return {
        "family": plan.config.family,
        "drafter": asdict(plan.config),
        "settings": {name: plain[name] for name in FIXED_SETTINGS},
        "the stages": [[s.start, s.tokens_per_step, s.rows_per_step, s.total_seq_len] for s in stages],
        "a warm start": is_warm_start(settings),
        "the start": {
            "--init": None if start else settings.init,
            "--from-pretrained": start if settings.from_pretrained else None,
            "--continue-from": start if settings.continue_from else None,
        },
        manifest.DATA: manifest.describe_data(plan.data.samples, plan.schedule.split),
        "the target's output layer": manifest.digest(np.asarray(ends.head[:64], np.float32)),
    } | ({} if plan.draft_ids is None else vocabulary_entry(plan.draft_ids))
