"""From settings to the plan of a run, which `plan` prints and `train` carries out. Nothing here is slow."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic

import numpy as np
from jax.sharding import Mesh

from jaxdraft import console
from jaxdraft.config.head import DEFAULT_DRAFT_VOCAB_SIZE
from jaxdraft.config.optimizer import OptimizerSettings
from jaxdraft.config.step import StepSettings
from jaxdraft.config.train import RecipeSettings
from jaxdraft.data import vocabulary
from jaxdraft.data.example import FeatureInfo, FeatureSet, SampleIndex
from jaxdraft.data.inputs import OpenInputs, inputs_of, open_inputs
from jaxdraft.data.packing import Pieces, RowPlan
from jaxdraft.data.portions import TurnFeatures
from jaxdraft.data.skips import Skips
from jaxdraft.data.timetable import (
    Grouping,
    Position,
    Repeats,
    Split,
    Timetable,
    cut_for_rows,
    plan_timetable,
)
from jaxdraft.devices.kernels import present_kernel, suited_to_length
from jaxdraft.drafters.config import DRAFT_IDS, DrafterConfig
from jaxdraft.drafters.families import config_in_manifest, family_named, family_of, new_drafter
from jaxdraft.drafters.objective import Objective
from jaxdraft.errors import UserError
from jaxdraft.features.source import source_info
from jaxdraft.jobs.bst import Recipe, apply_rule, is_warm_start
from jaxdraft.jobs.drafters import OpenedDrafter, open_drafter
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.target import head_shape
from jaxdraft.ops.attention import Kernel
from jaxdraft.report.shares import shares_of
from jaxdraft.report.summary import Summary
from jaxdraft.runs import identity
from jaxdraft.runs.folder import RUN, training_folder
from jaxdraft.runs.split import choose_split
from jaxdraft.sharding import compute_dtype
from jaxdraft.train import memory, shortcuts
from jaxdraft.train.step import Step


@dataclass(frozen=True)
class Schedule:
    """A run's way through its data."""

    split: Split
    pieces: Pieces
    repeats: Repeats
    grouping: Grouping
    timetable: Timetable  # from step 1
    summary: Summary

    def from_position(self, settings: RecipeSettings, start: Position) -> Timetable:
        """It is planned again only if the batch has changed, so that the run is off this timetable."""
        whole, done = self.timetable, start.step
        if done <= whole.last_step and np.append(0, whole.step_ends)[done] == start.row:
            ends, sizes = whole.step_ends[done:], whole.step_sizes[done:]
            return dataclasses.replace(whole, start=start, step_ends=ends, step_sizes=sizes)
        return plan_timetable(self.pieces, settings, self.grouping, settings.seed, start, self.repeats)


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
        rows = self.schedule.timetable.first_epoch if self.schedule else None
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
    settings = shortcuts.settle(family_of(config).settle(settings, config), manifest)
    for warning in family_of(config).serving(config, target, "", settings.num_draft_tokens or 1).warnings():
        console.warn(warning)
    if settings.peak_lr == 0:
        console.warn("--lr is 0, so no weight will change")
    if data:
        index, split = data.samples.index, choose_split(settings, data, manifest)
        if isinstance(data.features, TurnFeatures):  # Its budget may hold only some of the held-out samples.
            split = split._replace(validation=split.validation[data.features.at_hand(split.validation)])
        idle_pieces = manifest is not None and manifest.get(identity.IDLE_PIECES, True)
        pieces = cut_for_rows(index, split.training, settings, config.reach, idle_pieces)
        repeats = _repeats(data, pieces)
        settings = apply_rule(settings, repeats.supervised_tokens(pieces))
        grouping = Grouping(**manifest["grouping"]) if manifest else Grouping.choose(settings, devices)
        timetable = plan_timetable(pieces, settings, grouping, settings.seed, Position(), repeats)
        summary = Summary.of(index, split, timetable, devices, shares_of(data, split, timetable))
        schedule = Schedule(split, pieces, repeats, grouping, timetable, summary)
    return RunPlan(settings, target, config, pretrained, draft_ids, info, data, schedule)


def new_info(target: TargetConfig, boundaries: tuple[int, ...] | None) -> FeatureInfo:
    """Of features that are yet to be made."""
    return source_info(target, target.boundaries(boundaries))


def _repeats(data: OpenInputs, pieces: Pieces) -> Repeats:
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
