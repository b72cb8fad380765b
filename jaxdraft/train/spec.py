"""From settings to the plan of a run, which `plan` prints and `train` carries out, and to its manifest."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from jax.sharding import Mesh

from jaxdraft import console, files, hub
from jaxdraft.backends.base import source_info
from jaxdraft.config.commands import PlanSettings
from jaxdraft.config.drafter import DEFAULT_DRAFT_VOCAB_SIZE
from jaxdraft.config.parse import FIXED_SETTINGS
from jaxdraft.config.training import (
    OptimizerSettings,
    RecipeSettings,
    StepSettings,
    TrainSettings,
)
from jaxdraft.data.dataset import Example, FeatureDataset, FeatureInfo, Skips
from jaxdraft.data.packing import Segments
from jaxdraft.data.schedule import (
    DataSchedule,
    Grouping,
    Position,
    Repeats,
    Split,
    cut_for_rows,
    plan_schedule,
)
from jaxdraft.devices.kernels import present_kernel, suited_to_length
from jaxdraft.drafters.config import DRAFT_IDS, DrafterConfig, HostWeights
from jaxdraft.drafters.families import family_named, family_of, new_drafter, require_llama_cpp
from jaxdraft.drafters.objective import Objective
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.target import TargetHead, head_shape
from jaxdraft.ops.attention import Kernel
from jaxdraft.report.summary import Coverage, Summary, shares_of
from jaxdraft.runs import manifest
from jaxdraft.runs.folder import RUN
from jaxdraft.runs.manifest import Manifest
from jaxdraft.runs.results import Facts, Score, read_scores
from jaxdraft.runs.split import choose_split
from jaxdraft.sharding import compute_dtype
from jaxdraft.storage import vocabulary
from jaxdraft.storage.inputs import OpenInputs, inputs_of, open_inputs
from jaxdraft.train import memory
from jaxdraft.train.bst import apply_rule, is_warm_start
from jaxdraft.train.defaults import began_with, with_defaults
from jaxdraft.train.drafters import OpenedDrafter
from jaxdraft.train.start import (
    adapted,
    asked_boundaries,
    given_draft_ids,
    open_pretrained,
    with_output_layer,
)
from jaxdraft.train.step import Step
from jaxdraft.train.stopping import shortened

_MIX = "the mix"

Recipe = TypeVar("Recipe", bound=TrainSettings | PlanSettings)


@dataclass(frozen=True)
class RunSpec(Generic[Recipe]):
    """What a run trains, as far as that is known without its data."""

    settings: Recipe  # with no default left open
    target: TargetConfig
    config: DrafterConfig
    pretrained: OpenedDrafter | None
    draft_ids: np.ndarray | None  # None leaves them to a count
    info: FeatureInfo

    def step(self, mesh: Mesh, kernel: Kernel, supervised_share: float = 1) -> Step:
        settings, config, platform = self.settings, self.config, mesh.devices.flat[0].platform
        assert settings.ttt_keep and settings.matmul_dtype and settings.reduce_dtype, "they are resolved"
        unrolled, supervised = self._row_counts(supervised_share)
        objective = dataclasses.replace(
            family_of(config).objective(config, settings, kernel, self.target.layer.rms_norm_eps),
            teacher=self.target.head,
            noise_std=settings.noise_std,
            keep=settings.ttt_keep,
            matmul_dtype=settings.matmul_dtype,
        ).sampling(float(supervised.mean()))
        dtype = compute_dtype(settings.dtype, platform)
        return Step(
            in_chunks(objective, settings, objective.anchors_in(unrolled, supervised), platform),
            settings.as_settings(OptimizerSettings),
            bool(settings.train_lm_head),
            mesh,
            dtype,
            settings.seed,
            is_warm_start(settings),
            dtype if settings.reduce_dtype == "auto" else compute_dtype(settings.reduce_dtype),
        )

    def compile(self, step: Step, row_length: int, free: float) -> memory.Compiled:
        """In smaller chunks if it takes that to fit in `free` bytes a device. It may still not fit."""
        return memory.compile_to_fit(step, row_length, self.info, free, self.settings.chunk_size is None)

    def first_weights(self, head: TargetHead, examples: Iterable[Example] = ()) -> HostWeights:
        """`examples` are the first that are trained on."""
        config, settings, family = self.config, self.settings, family_of(self.config)
        if self.pretrained:
            start, learning = self.pretrained.weights, bool(settings.train_lm_head)
            return family.weights_from(config, start, head, self.vocabulary(), settings.seed, learning)
        weights = family.new_weights(config, head, self.vocabulary(), settings.seed, settings.init)
        if settings.init == "guided":
            weights |= family.fitted_weights(config, weights, examples, settings.seed)
        return weights

    def vocabulary(self) -> np.ndarray:
        if self.draft_ids is not None:
            return self.draft_ids
        kept = self.pretrained.weights[DRAFT_IDS] if self.pretrained else None
        whole, size = self.config.vocab_size, self.config.draft_vocab_size
        return np.arange(whole) if size == whole else self._commonest(kept)

    def _row_counts(self, supervised_share: float) -> tuple[np.ndarray, np.ndarray]:
        """Each row's unrolled and supervised tokens. Without data, a row is taken to be full."""
        full = np.array([self.settings.total_seq_len])
        return full, full * supervised_share

    def _commonest(self, kept: np.ndarray | None) -> np.ndarray:
        """Without data, any tokens will do."""
        return vocabulary.most_frequent(np.zeros(self.config.vocab_size), self.config.draft_vocab_size, kept)


@dataclass(frozen=True)
class RunPlan(RunSpec[Recipe]):
    """A run and its way through its data. Its settings have the BST rule's batch and learning rate."""

    data: OpenInputs
    split: Split  # whatever --data-share is
    segments: Segments  # of the samples that it leaves
    grouping: Grouping
    data_schedule: DataSchedule  # from step 1
    summary: Summary

    @property
    def steps_between_saves(self) -> int:
        whole = self.data_schedule
        return self.settings.steps_between_saves(whole.steps_per_epoch, whole.last_step)

    def is_due(self, schedule: DataSchedule, step: int) -> bool:
        """To be saved and validated."""
        return step == schedule.last_step or step % self.steps_between_saves == 0

    def scores_until(self, step: int) -> list[Score]:
        """Of the run that this one resumes."""
        scores = read_scores(self.settings.save_path) if self.settings.save_path else {}
        return [score for score in scores.values() if score.step <= step]

    def stopping_early(self, schedule: DataSchedule, scores: Sequence[Score]) -> DataSchedule:
        return shortened(schedule, scores) if self.settings.early_stop else schedule

    def schedule_from(self, start: Position) -> DataSchedule:
        return self.stopping_early(self._planned_from(start), self.scores_until(start.step))

    def _planned_from(self, start: Position) -> DataSchedule:
        """It is planned again only if the batch has changed, so that the run is off this schedule."""
        whole, done = self.data_schedule, start.step
        if done <= whole.last_step and np.append(0, whole.step_ends)[done] == start.row:
            ends, rates = whole.step_ends[done:], whole.learning_rates[done:]
            return dataclasses.replace(whole, start=start, step_ends=ends, learning_rates=rates)
        repeats = Repeats(self.data.owners, self.data.weights)
        return plan_schedule(self.segments, self.settings, self.grouping, self.settings.seed, start, repeats)

    def coverage(self, draft_ids: np.ndarray) -> Coverage:
        return Coverage.of(self.data.samples, self.split, draft_ids, self.config.vocab_size)

    def facts(self, schedule: DataSchedule, coverage: Coverage) -> Facts:
        settings, samples = self.settings, np.unique(self.segments.sample)
        start = settings.from_pretrained or settings.continue_from
        return Facts(
            start=hub.full_name(start) if start else None,
            data_share=settings.data_share or 1.0,
            samples=len(samples),
            tokens=int(self.data.samples.index.lengths[samples].sum()),
            supervised_tokens=int(self.segments.targets[:, 0].sum()),
            trained_tokens=schedule.tokens_before(schedule.end),
            coverage=coverage.share,
        )

    def _row_counts(self, supervised_share: float) -> tuple[np.ndarray, np.ndarray]:
        rows = self.data_schedule.first_epoch
        return rows.anchors, rows.targets[:, 0]

    def _commonest(self, kept: np.ndarray | None) -> np.ndarray:
        data, whole, size = self.data, self.config.vocab_size, self.config.draft_vocab_size
        weights = data.weights[data.owners]
        return vocabulary.count_draft_ids(data.samples, self.split.training, whole, size, weights, kept)


def specify_run(settings: Recipe, target: TargetConfig) -> RunSpec[Recipe]:
    """Reads no data. If --save-path holds a run, this is what resumes it."""
    pretrained = open_pretrained(settings)
    return _specify(
        settings, target, pretrained, new_info(target, asked_boundaries(settings, pretrained)), ()
    )


def plan_run(
    settings: Recipe,
    target: TargetConfig,
    devices: int,
    skips: Skips,
    opened: OpenInputs | None = None,
    pretrained: OpenedDrafter | None = None,
) -> RunPlan[Recipe]:
    """If --save-path holds a run, the plan is for resuming it. The last two spare opening what
    --data-path and --from-pretrained name."""
    recorded, paths = _recorded(settings), settings.data_path or ()
    pretrained = pretrained or open_pretrained(settings)
    boundaries = asked_boundaries(settings, pretrained)
    data = opened or open_inputs(inputs_of(settings, paths), boundaries, partial(new_info, target), skips)
    spec = _specify(settings, target, pretrained, data.info, paths)

    settings, index = spec.settings, data.samples.index
    split = choose_split(settings, data, recorded)
    if data.features is not None:  # A rotation's budget may hold only some of the held-out samples.
        split = split._replace(validation=split.validation[data.features.at_hand(split.validation)])
    idle_segments = recorded is not None and recorded.get(manifest.IDLE_SEGMENTS, True)
    used = split.with_share(settings.data_share or 1, data.owners, settings.seed)
    segments = cut_for_rows(index, used.training, settings, spec.config.reach, idle_segments)
    repeats = Repeats(data.owners, data.weights)
    if not repeats.weights[repeats.owners[segments.sample]].any():
        raise UserError(
            "With these --data-weights nothing is trained on. Restore those that the run began with."
        )
    settings = apply_rule(settings, repeats.supervised_tokens(segments))
    grouping = Grouping(**recorded["grouping"]) if recorded else Grouping.choose(settings, devices)
    schedule = plan_schedule(segments, settings, grouping, settings.seed, Position(), repeats)
    summary = Summary.of(index, used, schedule, devices, shares_of(data, used, schedule))
    fields = vars(dataclasses.replace(spec, settings=settings))
    return RunPlan(
        **fields,
        data=data,
        split=split,
        segments=segments,
        grouping=grouping,
        data_schedule=schedule,
        summary=summary,
    )


def _specify(
    settings: Recipe,
    target: TargetConfig,
    pretrained: OpenedDrafter | None,
    info: FeatureInfo,
    paths: Sequence[Path],
) -> RunSpec[Recipe]:
    recorded, boundaries = _recorded(settings), target.boundaries(info.boundaries)
    if pretrained:
        config, draft_ids = adapted(settings, pretrained, target)
    else:
        draft_ids, size = _new_vocabulary(settings, target, paths[0] if len(paths) == 1 else None)
        config = new_drafter(settings, target, boundaries, size, recorded)
    extends = pretrained is not None and config.draft_vocab_size > pretrained.config.draft_vocab_size
    settings = with_output_layer(settings, recorded, extends)
    settings = family_of(config).resolve_defaults(settings, config)
    settings = with_defaults(settings, config.layer.hidden_size, recorded)
    require_llama_cpp(settings, config, target)
    for warning in family_of(config).serving(config, target, "", settings.num_draft_tokens or 1).warnings():
        console.warn(warning)
    if settings.peak_lr == 0:
        console.warn("--lr is 0, so no weight will change")
    return RunSpec(settings, target, config, pretrained, draft_ids, info)


def _recorded(settings: TrainSettings | PlanSettings) -> Manifest | None:
    folder = settings.save_path
    return RUN.read(folder) if folder and RUN.holds(folder) else None


def new_info(target: TargetConfig, boundaries: tuple[int, ...] | None) -> FeatureInfo:
    """Of features that are yet to be made."""
    return source_info(target, target.boundaries(boundaries))


def in_chunks(objective: Objective, settings: StepSettings, anchors: np.ndarray, platform: str) -> Objective:
    """With chunks that suit rows of so many `anchors`."""
    size = settings.chunk_size or memory.choose_chunk_size(anchors, platform, objective.width)
    return dataclasses.replace(objective, chunk_size=min(size, settings.total_seq_len))


def drafter_kernel(settings: StepSettings, config: DrafterConfig, sample_length: float) -> Kernel:
    kernel = present_kernel(settings.attention, head_shape(config.layer), compute_dtype(settings.dtype))
    return suited_to_length(kernel, sample_length)


def _new_vocabulary(
    settings: RecipeSettings, target: TargetConfig, data: Path | None
) -> tuple[np.ndarray | None, int]:
    """The given draft ids, or a dump's, or None to leave them to a count; and how many there are."""
    whole = target.vocab_size
    size = settings.draft_vocab_size or (
        whole if family_named(settings.speculator_type).whole_vocabulary else None
    )
    ids = given_draft_ids(settings, target)
    if ids is None and data:
        ids = vocabulary.stored_draft_ids(data, whole, size)
    return ids, (size or DEFAULT_DRAFT_VOCAB_SIZE) if ids is None else len(ids)


def run_manifest(plan: RunPlan[TrainSettings], head: TargetHead, features: FeatureDataset) -> Manifest:
    """Raises if the folder holds another run. What format version 1 did not record is taken as it is."""
    settings, split, data = plan.settings, plan.split, plan.data
    folder, resuming = settings.save_path, RUN.holds(settings.save_path)
    require_same_run(plan, head)
    sketch = manifest.sketch_states(features, split)
    begun = {
        "target": asdict(plan.target),
        hub.FINGERPRINT: hub.fingerprint(plan.target.name),
        manifest.INPUTS: manifest.describe_inputs(data),
        _MIX: _mix(plan),
        "grouping": plan.grouping._asdict(),
        manifest.IDLE_SEGMENTS: resuming,
        **manifest.record_split(split, features.index),
        **manifest.record_states(sketch, features),
        **began_with(settings),
    }
    if features.live_probe:
        begun[manifest.PROBE] = features.live_probe
    if resuming:
        recorded, names = RUN.read(folder), ", ".join(each.name for each in data.inputs)
        manifest.require_same_states(folder, recorded, sketch, features, names)
        begun |= recorded
    else:
        files.require_empty(folder)
    return (
        begun | _fixed_entries(plan, head) | {"recipe": manifest.recipe_of(settings), "version": RUN.version}
    )


def require_same_run(plan: RunPlan[TrainSettings], head: TargetHead) -> None:
    """All that can be compared with the run in the folder, if it holds one, without reading any states."""
    if not RUN.holds(folder := plan.settings.save_path):
        return
    recorded, fixed = RUN.read(folder), _fixed_entries(plan, head)
    RUN.claim(folder, {key: value for key, value in fixed.items() if key in recorded})
    files.require_same(folder, recorded.get(_MIX, {"--data-weights": [1.0]}), _mix(plan))
    before, now = recorded["target"]["name"], plan.target.name
    if hub.same_weights(before, now, recorded.get(hub.FINGERPRINT, "")) is False:
        raise UserError(
            f"{folder} was started for {hub.other_model(before, now)}. Name the same model as --target, or "
            "choose another --save-path."
        )


def _mix(plan: RunPlan[TrainSettings]) -> Manifest:
    data, share = plan.data, plan.settings.data_share
    sizes = [len(part) for part in data.parts]
    weights = [each.weight for each in data.inputs if each.weight is not None]
    return {
        "--data-weights": weights,
        "--data-share": None if share == 1 else share,
        "--val-data-path": f"sets of {sizes[len(weights) :]} samples" if sizes[len(weights) :] else None,
    }


def vocabulary_entry(draft_ids: np.ndarray) -> Manifest:
    return {"the draft vocabulary": manifest.digest(np.asarray(draft_ids, np.int64))}


def _fixed_entries(plan: RunPlan[TrainSettings], head: TargetHead) -> Manifest:
    settings = plan.settings
    stages, plain = settings.all_stages if settings.stages else (), settings.plain()
    start = manifest.describe_weights(plan.pretrained.weights) if plan.pretrained else None
    scaled_rows = np.asarray(head.head[:64], np.float32) / (1 / head.config.scale)  # as runs have recorded it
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
        manifest.DATA: manifest.describe_data(plan.data.samples, plan.split),
        "the target's output layer": manifest.digest(scaled_rows),
    } | ({} if plan.draft_ids is None else vocabulary_entry(plan.draft_ids))
