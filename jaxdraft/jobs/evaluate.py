"""`jaxdraft eval`: real decoding, a server's counters, or a prediction from stored features."""

import itertools
from pathlib import Path

import jax
import numpy as np

from jaxdraft import console
from jaxdraft.config.evaluate import EvalSettings
from jaxdraft.data.example import FeatureSet
from jaxdraft.data.keys import sample_keys
from jaxdraft.data.skips import Skips
from jaxdraft.data.sources import open_features
from jaxdraft.data.text.chat import open_chat
from jaxdraft.data.text.prompts import Prompt, read_prompts
from jaxdraft.data.timetable import usable_samples
from jaxdraft.decode.acceptance import Drafts
from jaxdraft.decode.speculative import speculate
from jaxdraft.devices.programs import keep_compiled_programs
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.objective import freeze
from jaxdraft.errors import UserError
from jaxdraft.features.checks import check_features
from jaxdraft.jobs.drafters import OpenedDrafter, open_drafter
from jaxdraft.jobs.evaluate_results import Measurement, result_of
from jaxdraft.jobs.evaluate_server import evaluate_server
from jaxdraft.jobs.resolve import drafter_kernel, in_chunks
from jaxdraft.jobs.result import Result
from jaxdraft.models.generation_config import with_generation_config
from jaxdraft.models.target import Target, load_target
from jaxdraft.models.teacher import TargetEnds, read_target_ends
from jaxdraft.runs.split import Seen, seen_by
from jaxdraft.sharding import compute_dtype, device_mesh
from jaxdraft.train.validation import Validator, validation_rows


def evaluate(settings: EvalSettings) -> Result:
    settings.check_inputs()
    settings = with_generation_config(settings, settings.target)
    keep_compiled_programs()
    skips = Skips(settings.max_bad_share)
    if settings.data_path:
        return _from_features(settings, Path(settings.data_path).expanduser(), skips)
    assert settings.prompts
    chat = open_chat(settings.target, settings)
    read = read_prompts(settings.prompts, chat, skips, settings.subset, settings.split)
    prompts = list(itertools.islice(read, settings.max_samples))
    if settings.vllm_endpoint:
        return evaluate_server(settings, [prompt.token_ids.tolist() for prompt in prompts])
    drafters = _drafters(settings)
    target = load_target(settings.target, compute_dtype(settings.dtype), settings.attention)
    target = target.stopping_at(chat.end_token_ids)
    measured = [_decode(own, drafter, target, prompts) for own, drafter in drafters]
    categories = [prompt.category for prompt in prompts]
    return result_of(settings, measured, categories, lambda number: prompts[number].place)


def _drafters(settings: EvalSettings) -> list[tuple[EvalSettings, OpenedDrafter]]:
    """The drafter and any baseline, each with its family's settings. Both open before either is measured."""
    drafters = [_open(settings)]
    if settings.baseline:
        try:
            drafters.append(_open(settings.of_baseline()))
        except UserError as error:
            flags = "--baseline-step, --baseline-num-draft-tokens and --baseline-layer-ids"
            hint = f"That is about --baseline, whose own flags are {flags}."
            raise UserError(console.Lines(console.message_of(error), hint)) from error
    return drafters


def _open(settings: EvalSettings) -> tuple[EvalSettings, OpenedDrafter]:
    assert settings.drafter
    drafter = open_drafter(settings.drafter, settings.target, settings.step, settings.target_layer_ids)
    return family_of(drafter.config).settle(settings, drafter.config), drafter


def _decode(
    settings: EvalSettings, drafter: OpenedDrafter, target: Target, prompts: list[Prompt]
) -> Measurement:
    assert settings.num_draft_tokens, "`settle` sets it"
    replies = speculate(
        target,
        family_of(drafter.config).proposer(drafter.config, drafter.weights, target),
        ((number, prompt.token_ids) for number, prompt in enumerate(prompts)),
        num_draft_tokens=settings.num_draft_tokens,
        max_new_tokens=settings.max_new_tokens,
        slots=min(settings.generation_slots, len(prompts)),
        sampling=settings.sampling,
        seed=settings.seed,
    )
    drafts = []
    with console.progress("decoding", len(prompts)) as advance:
        for reply in replies:
            if not len(reply.token_ids):
                console.warn(
                    f"prompt {reply.key + 1} is empty or fills the target's context, and has no reply"
                )
            drafts.append(reply.drafts(reply.key))
            advance()
    return Measurement(Drafts.join(drafts), settings.num_draft_tokens, settings.draft_cost)


def _from_features(settings: EvalSettings, path: Path, skips: Skips) -> Result:
    drafters = _drafters(settings)
    wanted = [drafter.config.boundaries for _, drafter in drafters]
    if wanted[0] != wanted[-1] and open_features(path, None, skips).info.boundaries is None:
        raise UserError(
            f"{path} does not record its boundaries, and the drafters read {list(wanted[0])} and "
            f"{list(wanted[-1])}. Extract features with all of those in --target-layer-ids."
        )
    views = [open_features(path, boundaries, skips) for boundaries in wanted]
    features, ends = views[0], read_target_ends(settings.target)
    check_features(features, drafters[0][1].target, ends)
    samples, kind = _samples_to_judge(features, [drafter for _, drafter in drafters], path)
    samples = samples[: settings.max_samples]
    measured = [
        _predict(*each, view, samples, ends, skips) for each, view in zip(drafters, views, strict=True)
    ]
    skips.report(len(features.index.lengths))
    figures, text = result_of(settings, measured, None, features.place)
    return Result(figures | {"evaluated_on": kind, "num_samples": len(samples)}, text)


def _samples_to_judge(
    features: FeatureSet, drafters: list[OpenedDrafter], path: Path
) -> tuple[np.ndarray, str]:
    """Those that no drafter was trained on, as far as each knows, and a word for which they are."""
    samples = usable = usable_samples(features.index)
    for drafter in drafters:
        exported = Seen.from_text(drafter.samples) if drafter.samples else None
        if seen := seen_by(drafter.run, [features]) if drafter.run else exported:
            samples = samples[seen.untrained(sample_keys(features))[samples]]
    if len(samples) == len(usable):
        return usable, "all"
    if len(samples):
        console.note(f"{path} was trained on, so only its {len(samples):,} held-out samples are evaluated.")
        return samples, "held out"
    console.warn(f"no sample of {path} was held out, so these are figures on training samples")
    return usable, "training"


def _predict(
    settings: EvalSettings,
    drafter: OpenedDrafter,
    features: FeatureSet,
    samples: np.ndarray,
    ends: TargetEnds,
    skips: Skips,
) -> Measurement:
    assert settings.num_draft_tokens, "`settle` sets it"
    mesh, dtype = device_mesh(), compute_dtype(settings.dtype)
    anchors = np.array([min(features.index.lengths[samples].sum(), settings.total_seq_len)])
    kernel = drafter_kernel(settings, drafter.config, features.index.lengths.mean())
    family, eps = family_of(drafter.config), drafter.target.layer.rms_norm_eps
    objective = family.objective(drafter.config, settings, kernel, eps)
    objective = in_chunks(objective, settings, anchors, jax.default_backend())
    frozen = freeze(dict(drafter.weights), set(), ends, features.info.last_state_normed, dtype, mesh)
    rows = validation_rows(settings, drafter.config, features, samples, skips)
    sampling = settings.sampling.without_penalties()
    validation = Validator.of(settings, objective, mesh, rows, ends.head, frozen, sampling)({})
    return Measurement(validation.drafts, settings.num_draft_tokens, settings.draft_cost, validation)
