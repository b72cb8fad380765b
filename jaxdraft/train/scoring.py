"""Scoring a run's steps and its start on the held-out samples, and saying how a fine-tune ended."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from jaxdraft import console
from jaxdraft.config.target import GREEDY, Sampling
from jaxdraft.config.training import DEFAULT_TTT_STEPS, StepSettings, TrainSettings
from jaxdraft.data.dataset import FeatureDataset, Skips
from jaxdraft.drafters.config import DRAFT_IDS
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.objective import freeze
from jaxdraft.models.target import TargetHead
from jaxdraft.report.summary import Coverage
from jaxdraft.runs.results import Facts, Score, against_start, read_scores
from jaxdraft.runs.split import keys_of, validation_sets
from jaxdraft.sharding import compute_dtype
from jaxdraft.train.drafters import OpenedDrafter
from jaxdraft.train.spec import Recipe, RunPlan, drafter_kernel, in_chunks
from jaxdraft.train.validation import Validation, Validator


def validate_drafter(
    settings: StepSettings,
    drafter: OpenedDrafter,
    features: FeatureDataset,
    sets: Mapping[str, np.ndarray],
    head: TargetHead,
    skips: Skips,
    mesh: Mesh,
    sampling: Sampling = GREEDY,
) -> Validation:
    """Of one that is not in training. Its family has resolved the `settings`."""
    lengths, config = features.index.lengths, drafter.config
    anchors = np.array([min(sum(lengths[each].sum() for each in sets.values()), settings.total_seq_len)])
    kernel = drafter_kernel(settings, config, lengths.mean())
    objective = family_of(config).objective(config, settings, kernel, drafter.target.layer.rms_norm_eps)
    objective = replace(objective, teacher=head.config)
    objective = in_chunks(objective, settings, anchors, mesh.devices.flat[0].platform)
    dtype = compute_dtype(settings.dtype)
    frozen = freeze(dict(drafter.weights), set(), head, features.info.last_state_normed, dtype, mesh)
    return Validator(settings, objective, mesh, features, sets, skips, head.head, frozen, sampling)({})


def validation_settings(settings: TrainSettings) -> StepSettings:
    """A run's scores must compare, so all are for as many draft tokens as its first."""
    first = next(iter(read_scores(settings.save_path).values()), None)
    if first is None or first.num_draft_tokens == settings.num_draft_tokens:
        return settings
    console.note(f"Validation keeps the {first.num_draft_tokens} draft tokens that the run began with.")
    return settings.as_settings(StepSettings, num_draft_tokens=first.num_draft_tokens)


def score_of(plan: RunPlan[TrainSettings], validation: Validation, step: int, tokens: int) -> Score | None:
    """None if nothing was drafted."""
    if not validation.acceptance:
        return None
    drafted = len(validation.acceptance.accepted_per_position)
    return Score.of(step, tokens, validation.loss, validation.drafts, drafted, keys_of(plan.data))


def score_original(
    plan: RunPlan[TrainSettings], features: FeatureDataset, head: TargetHead, skips: Skips, mesh: Mesh
) -> Score | None:
    """Of the starting drafter as it came, if flags have changed it. Step 0 may then be a weaker rival."""
    start, sets, drafted = (
        plan.pretrained,
        validation_sets(plan.data, plan.split),
        plan.settings.num_draft_tokens,
    )
    if not (start and sets) or start.config == plan.config:
        return None
    assert drafted, "`resolve_defaults` sets it"
    own = {"num_draft_tokens": start.config.draft_tokens or drafted, "ttt_steps": DEFAULT_TTT_STEPS}
    settings = family_of(start.config).resolve_defaults(
        plan.settings.as_settings(StepSettings, **own), start.config
    )
    validation = validate_drafter(settings, start, features, sets, head, skips, mesh)
    if not (score := score_of(plan, validation, 0, 0)):
        return None
    # Its loss is left unsaid: over another vocabulary, or other draft steps, it does not compare.
    score = score.drafting(drafted)
    console.log(f"the start, before the flags changed it: acceptance length {score.acceptance_length:.3f}")
    return score


def coverage_text(plan: RunPlan[Recipe], coverage: Coverage) -> str:
    """With the starting drafter's, if the run extends its vocabulary."""
    own = plan.pretrained.weights[DRAFT_IDS] if plan.pretrained else None
    if own is None or len(own) == coverage.size:
        return coverage.text()
    return f"{coverage.text()} The start's {len(own):,} tokens cover {plan.coverage(own).share:.1%}."


def conclusion(run: Path) -> str:
    """Empty unless the run is a fine-tune."""
    if verdict := against_start(run):
        return verdict.text() + (" A lower --lr may help." if verdict.word == "worse" else "")
    if (facts := Facts.of(run)) and facts.start:
        return (
            "This fine-tune was not measured against its start. That takes held-out samples from step 0 on: "
            "see --train-data-ratio and --val-data-path. `jaxdraft eval --baseline` compares the two."
        )
    return ""
