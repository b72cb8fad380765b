"""`jaxdraft eval`: acceptance by real decoding, from a server's counters, or predicted from features."""

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxdraft import console
from jaxdraft.backends import backend_for
from jaxdraft.backends.checks import check_features
from jaxdraft.backends.client import Server
from jaxdraft.backends.engines import parse_command
from jaxdraft.backends.measure import evaluate_server, indented
from jaxdraft.backends.process import check_command, managed_server
from jaxdraft.config.commands import EvalSettings
from jaxdraft.console import Result
from jaxdraft.data.dataset import FeatureDataset, Skips
from jaxdraft.data.schedule import usable_samples
from jaxdraft.decode.acceptance import (
    Categories,
    Drafts,
    compare,
    compare_by_category,
    listed,
    on_common_prompts,
    summarize,
    sums_by_prompt,
)
from jaxdraft.decode.generation import speculate
from jaxdraft.decode.speedup import Recommendation, assumed_speedup, recommend
from jaxdraft.devices.gpus import keep_compiled_programs
from jaxdraft.drafters.families import family_of
from jaxdraft.errors import UserError
from jaxdraft.export.timings import recommendation_for
from jaxdraft.jobs.replay import store_replies
from jaxdraft.jobs.served import ServedDrafter
from jaxdraft.models.hf_config import with_generation_config
from jaxdraft.models.target import Target, TargetHead, read_target_head
from jaxdraft.runs.split import HELD_OUT_SET, Seen, seen_by
from jaxdraft.sharding import device_mesh
from jaxdraft.storage.inputs import open_features, sample_keys
from jaxdraft.text.chat import Chat, open_chat
from jaxdraft.text.transcript import Prompt, read_prompts
from jaxdraft.train.drafters import OpenedDrafter, open_drafter
from jaxdraft.train.scoring import validate_drafter
from jaxdraft.train.validation import Validation

_Drafters = list[tuple[EvalSettings, OpenedDrafter]]


@dataclass(frozen=True)
class _Measurement:
    drafts: Drafts
    num_draft_tokens: int
    draft_cost: float
    drafter: OpenedDrafter
    validation: Validation | None = None  # of a prediction from features

    def result(self, categories: Categories) -> Result:
        if self.validation and not len(self.drafts):
            return Result(self.validation.plain(), self.validation.text())
        acceptance = summarize(self.drafts, self.num_draft_tokens, categories)
        shown = dataclasses.replace(self.validation, acceptance=acceptance) if self.validation else acceptance
        advice = _recommendation(self.drafter, acceptance.rates, self.draft_cost)
        return Result(shown.plain() | advice.plain(), console.Lines(shown.text(), advice.text()))

    @property
    def speedup(self) -> float:
        return assumed_speedup(summarize(self.drafts, self.num_draft_tokens).rates, self.draft_cost)


def evaluate(settings: EvalSettings) -> Result:
    # With no --drafter, only a server can have one.
    served = bool(settings.prompts and (settings.vllm_endpoint or settings.server_command))
    served = served and (not settings.drafter or backend_for(settings).has_own_drafter())
    settings.check_inputs(served)
    settings = with_generation_config(settings, settings.target)
    keep_compiled_programs()
    skips = Skips(settings.max_bad_share)
    if settings.data_path:
        return _from_features(settings, Path(settings.data_path).expanduser(), skips)
    assert settings.prompts
    chat = open_chat(settings.target, settings)
    read = read_prompts(settings.prompts, chat, skips, settings.subset, settings.split)
    prompts = list(itertools.islice(read, settings.max_samples))
    if served:
        return _on_a_server(settings, [prompt.token_ids.tolist() for prompt in prompts])
    return _on_prompts(settings, chat, prompts, skips)


def _on_prompts(settings: EvalSettings, chat: Chat, prompts: list[Prompt], skips: Skips) -> Result:
    """By real decoding if the target is in this process, and else by replaying the backend's replies."""
    drafters = _drafters(settings)
    boundaries = tuple(sorted({each for _, drafter in drafters for each in drafter.config.boundaries}))
    with (
        backend_for(settings, boundaries) as backend,
        tempfile.TemporaryDirectory(prefix="jaxdraft-") as store,
    ):
        if target := backend.jax_target():
            target = target.stopping_at(chat.end_token_ids)
            measured = [_decode(own, drafter, target, prompts) for own, drafter in drafters]
        else:
            prompts = store_replies(backend, settings, chat, prompts, Path(store))
            backend.close()  # The replay needs its GPUs.
            views = _views(drafters, Path(store), skips)
            measured = _predict_each(settings, drafters, views, usable_samples(views[0].index), skips)
    categories = [prompt.category for prompt in prompts]
    return _result_of(settings, measured, categories, lambda number: prompts[number].place)


def _on_a_server(settings: EvalSettings, prompts: list[list[int]]) -> Result:
    """A running server has its own drafter, and --drafter only says which. A managed one is given it."""
    settings, drafter = _open(settings) if settings.drafter else (settings, None)

    def measure(server: Server) -> Result:
        if not drafter:
            console.note(
                "Give --drafter too, or the suggested draft tokens ignore its block and its timings."
            )
        advise = functools.partial(_recommendation, drafter, draft_cost=settings.draft_cost)
        return evaluate_server(server, settings, prompts, advise)

    if not settings.server_command:
        return measure(Server.from_settings(settings, settings.target))
    command = parse_command(settings.server_command)
    check_command(command, settings.target)
    if drafter:
        assert settings.drafter and settings.num_draft_tokens, "`resolve_defaults` sets it"
        if (block := drafter.config.draft_tokens) not in (None, settings.num_draft_tokens):
            raise UserError(f"A server drafts the whole block of {block}. Leave --num-draft-tokens out.")
        command = ServedDrafter(settings.drafter, drafter).command(command, settings.num_draft_tokens)
    elif not command.has_drafter:
        raise UserError("--server-command has no drafter. Give one as --drafter.")
    elif command.drafter:
        with suppress(UserError):  # The engine may serve a kind that jaxdraft does not read.
            drafter = open_drafter(command.drafter, settings.target)
    with managed_server(command, settings, settings.target) as server:
        return measure(server)


def _drafters(settings: EvalSettings) -> _Drafters:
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
    return family_of(drafter.config).resolve_defaults(settings, drafter.config), drafter


def _recommendation(drafter: OpenedDrafter | None, rates: list[float], draft_cost: float) -> Recommendation:
    if not drafter:
        return recommend(rates, assumed_cost=draft_cost)
    return recommendation_for(drafter.config, drafter.target.name, lambda: drafter.weights, rates, draft_cost)


def _decode(
    settings: EvalSettings, drafter: OpenedDrafter, target: Target, prompts: list[Prompt]
) -> _Measurement:
    assert settings.num_draft_tokens, "`resolve_defaults` sets it"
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
    return _Measurement(Drafts.join(drafts), settings.num_draft_tokens, settings.draft_cost, drafter)


def _from_features(settings: EvalSettings, path: Path, skips: Skips) -> Result:
    drafters = _drafters(settings)
    views = _views(drafters, path, skips)
    samples, kind = _samples_to_judge(views[0], [drafter for _, drafter in drafters], path)
    samples = samples[: settings.max_samples]
    measured = _predict_each(settings, drafters, views, samples, skips)
    figures, text = _result_of(settings, measured, None, views[0].place)
    return Result(figures | {"evaluated_on": kind, "num_samples": len(samples)}, text)


def _views(drafters: _Drafters, path: Path, skips: Skips) -> list[FeatureDataset]:
    """The features at each drafter's boundaries."""
    wanted = [drafter.config.boundaries for _, drafter in drafters]
    if wanted[0] != wanted[-1] and open_features(path, None, skips).info.boundaries is None:
        raise UserError(
            f"{path} does not record its boundaries, and the drafters read {list(wanted[0])} and "
            f"{list(wanted[-1])}. Extract features with all of those in --target-layer-ids."
        )
    return [open_features(path, boundaries, skips) for boundaries in wanted]


def _predict_each(
    settings: EvalSettings,
    drafters: _Drafters,
    views: list[FeatureDataset],
    samples: np.ndarray,
    skips: Skips,
) -> list[_Measurement]:
    features, target = views[0], drafters[0][1].target
    head = read_target_head(settings.target, features.info.head or target.head)
    check_features(features, target, head)
    measured = [
        _predict(*each, view, samples, head, skips) for each, view in zip(drafters, views, strict=True)
    ]
    skips.report(len(features))
    return measured


def _samples_to_judge(
    features: FeatureDataset, drafters: list[OpenedDrafter], path: Path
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
    features: FeatureDataset,
    samples: np.ndarray,
    head: TargetHead,
    skips: Skips,
) -> _Measurement:
    assert settings.num_draft_tokens, "`resolve_defaults` sets it"
    sampling, sets = settings.sampling.without_penalties(), {HELD_OUT_SET: samples}
    validation = validate_drafter(settings, drafter, features, sets, head, skips, device_mesh(), sampling)
    return _Measurement(
        validation.drafts, settings.num_draft_tokens, settings.draft_cost, drafter, validation
    )


def _result_of(
    settings: EvalSettings, measured: list[_Measurement], categories: Categories, place: Callable[[int], str]
) -> Result:
    """`measured` has the drafter, and then any baseline. `place` names a prompt by its number."""
    if len(measured) == 1:
        result = measured[0].result(categories)
    else:
        measured = _paired(*measured)
        result = _compared(measured[0], measured[1], categories)
    if not settings.per_prompt:
        return result
    records = _records([each.drafts for each in measured], categories, place)
    rows = {record["place"]: _record_text(record) for record in records}
    lines = listed("By prompt", rows) if rows else []
    return Result(result.figures | {"per_prompt": records}, console.Lines(result.text, *lines))


def _paired(drafter: _Measurement, baseline: _Measurement) -> list[_Measurement]:
    ours, theirs = on_common_prompts(drafter.drafts, baseline.drafts)
    if not len(ours):
        raise UserError("No reply was drafted for by both drafters. Use longer replies or other prompts.")
    if lone := len(set(drafter.drafts.prompt.tolist()) ^ set(baseline.drafts.prompt.tolist())):
        console.warn(f"only one of the drafters drafted for {lone} of the prompts, which are left out")
    return [dataclasses.replace(drafter, drafts=ours), dataclasses.replace(baseline, drafts=theirs)]


def _compared(drafter: _Measurement, baseline: _Measurement, categories: Categories) -> Result:
    ours, theirs = drafter.result(categories), baseline.result(categories)
    difference = compare(drafter.drafts, baseline.drafts)
    by_category = compare_by_category(drafter.drafts, baseline.drafts, categories)
    speedup = drafter.speedup / baseline.speedup
    for name, part in by_category.items():
        ours.figures["by_category"][name] |= asdict(part)
    figures = ours.figures | asdict(difference) | {"estimated_speedup": speedup, "baseline": theirs.figures}
    lines = [
        *("Drafter:", *indented(ours.text), "Baseline:", *indented(theirs.text)),
        f"Difference in acceptance length: {difference.text()}. {difference.verdict()}",
    ]
    if by_category:
        lines += listed("Difference by category", {name: part.text() for name, part in by_category.items()})
    lines.append(
        f"Speed at an assumed cost, not timed: {speedup:.2f} times the baseline's, with "
        f"{drafter.num_draft_tokens} draft tokens at {drafter.draft_cost:g} of a pass each, against "
        f"{baseline.num_draft_tokens} at {baseline.draft_cost:g}"
    )
    return Result(figures, console.Lines(*lines))


def _records(
    drafts: list[Drafts], categories: Categories, place: Callable[[int], str]
) -> list[dict[str, Any]]:
    records = []
    for sums in zip(*(sums_by_prompt(each).T.tolist() for each in drafts), strict=True):
        ours, *theirs = (
            {"acceptance_length": 1 + accepted / count, "num_drafts": count, "accepted": accepted}
            for _, count, accepted in sums
        )
        number = sums[0][0]
        record = {"place": place(number), "category": categories[number] if categories else None} | ours
        if theirs:
            difference = ours["acceptance_length"] - theirs[0]["acceptance_length"]
            record |= {"baseline": theirs[0], "difference": difference}
        records.append(record)
    return records


def _record_text(record: dict[str, Any]) -> str:
    difference = f", {record['difference']:+.3f} on the baseline" if "difference" in record else ""
    return f"{record['acceptance_length']:.3f}, {record['num_drafts']:,} drafts{difference}"
