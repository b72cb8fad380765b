"""How much slower a vLLM server writes replies while it gives their states. All of it is an estimate.

The plan of a whole job: its hours by stage, its bytes, its turns, and a verdict.
"""

import math
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxdraft import console
from jaxdraft.backends import measure
from jaxdraft.backends.command import Command, tapped_boundaries
from jaxdraft.config.commands import PlanSettings
from jaxdraft.config.fields import flag
from jaxdraft.console import Result
from jaxdraft.data.codecs import CODECS
from jaxdraft.devices import gpus
from jaxdraft.drafters.engines import Host
from jaxdraft.pipeline.sizes import Footprint, Sizes, trained_tokens
from jaxdraft.storage.store import write_seconds
from jaxdraft.train.memory import GIB
from jaxdraft.train.spec import RunPlan

# Each further token wakes further experts. These are Kimi-K2.6's published steps on eight RTX PRO 6000, in
# milliseconds by their tokens. The last one continues the line of the two before it.
_EXPERTS_STEPS = {1: 10.8, 4: 16.7, 8: 22.8, 16: 25.1, 32: 33.4, 64: 42.7, 128: 57.6, 65_536: 15_285}


@dataclass(frozen=True)
class Decoding:
    run: RunPlan[PlanSettings]

    def requests(self, extracting: bool) -> int:
        """That are served at once. The states lie in the cache too, whole on every card."""
        assert self.run.index
        run, cards = self.run, self._cards
        host = Host(run.target, states=len(tapped_boundaries(run.target, run.config.boundaries)) * extracting)
        request_bytes = host.token_bytes(cards, self._fp8) * self.run.index.lengths.mean()
        fitting = int(host.cache_bytes(cards, self._memory) / request_bytes)
        return min(max(fitting, 1), run.settings.concurrency)

    def share_of_rate(self, forced_draft: bool) -> float:
        """Of the plain server's. Before vLLM 0.36 each step also verifies a useless draft token."""
        plain, extracting = self.requests(False), self.requests(True)
        return extracting / plain * self._step_time(plain, 1) / self._step_time(extracting, 1 + forced_draft)

    def _step_time(self, requests: int, tokens_each: int) -> float:
        """In any unit. A dense target reads its weights and the cache once, and multiplies for each token."""
        target, index, rates = self.run.target, self.run.index, gpus.GPUS[self.run.settings.gpu].rates
        assert index and rates
        if target.expert_width:
            return float(np.interp(requests * tokens_each, [*_EXPERTS_STEPS], [*_EXPERTS_STEPS.values()]))
        context = index.lengths.mean() - index.supervised_tokens / len(index.lengths) / 2
        cache = requests * context * Host(target).token_bytes(self._cards, self._fp8)
        weights = target.weight_bytes / self._cards  # and as many operations a token, at two bytes a weight
        return (weights + cache) / rates.memory + requests * tokens_each * weights / rates.bfloat16

    @property
    def _memory(self) -> int:
        return gpus.GPUS[self.run.settings.gpu].memory or 0

    @property
    def _cards(self) -> int:
        """Those that train, unless the target needs more."""
        cards = self.run.settings.devices
        while Host(self.run.target).cache_bytes(cards, self._memory) <= 0:
            cards *= 2
        return cards

    @property
    def _fp8(self) -> bool:
        command = Command.parse(self.run.settings.server_command or "vllm")
        return command.options.get("--kv-cache-dtype", "").startswith("fp8")


# Guesses. A server reads its weights and then compiles; a trainer opens its programs and its checkpoint.
_WEIGHT_BYTES_A_SECOND, _SECONDS_TO_START = 1e9, 120
_VALIDATION_COST = 1 / 3  # of training on as many tokens: it has no backward pass
_PROBED = "probed"
_ROUTES_UNKNOWN = "With both of the target's rates, this says whether two passes or --one-pass is faster."


class _Stage(NamedTuple):
    seconds: float | None
    source: str


class Rate(NamedTuple):
    tokens_per_second: float | None
    source: str

    def stage(self, tokens: int) -> _Stage:
        if self.tokens_per_second is None:
            return _Stage(None, f"{tokens:,} tokens; {self.source}")
        rate = self.tokens_per_second
        return _Stage(tokens / rate, f"{tokens:,} tokens at {rate:,.0f}/s, {self.source}")


@dataclass(frozen=True)
class TargetRates:
    """Each is None if the job has no such stage."""

    generation: Rate | None
    extraction: Rate | None

    @property
    def are_known(self) -> bool:
        return all(rate.tokens_per_second for rate in (self.generation, self.extraction) if rate)

    @classmethod
    def of(cls, run: RunPlan[PlanSettings]) -> "TargetRates":
        settings, target = run.settings, run.target
        if run.index is None or run.features:
            return cls(None, None)
        tokens = round(run.index.lengths.mean())
        reply = max(round(run.index.supervised_tokens / len(run.index.lengths)), 1)
        generation, extraction = (_given(settings, name) for name in ("generation_rate", "extraction_rate"))
        writing = settings.regenerate and not settings.data_path
        if settings.probe and not extraction.tokens_per_second:
            console.note("Probing the server's extraction.")
            extraction = Rate(
                measure.extraction_rate(settings, target, run.config.boundaries, tokens), _PROBED
            )
        if settings.probe and writing and not generation.tokens_per_second:
            console.note("Probing the server's replies.")
            generation = Rate(measure.generation_rate(settings, target, tokens - reply, reply), _PROBED)
        return cls(generation if writing else None, extraction)


def _given(settings: PlanSettings, name: str) -> Rate:
    rate = getattr(settings, name)
    return Rate(rate, "as given" if rate else f"give {flag(name)} or --probe")


def forecast(
    run: RunPlan[PlanSettings],
    sizes: Sizes,
    rates: TargetRates,
    tokens_per_second: float,
    checkpoint_bytes: int,
    fits: bool,
) -> Result:
    """`tokens_per_second` is the step's, and `fits` says whether the cards hold it."""
    footprint = Footprint.of(run, sizes, checkpoint_bytes)
    job = _Job(run, rates, footprint, tokens_per_second)
    stages = job.stages(run.settings.one_pass)
    hours, total = _hours(stages, run.settings.online)
    known = {name: value for name, value in hours.items() if value is not None}
    complete, feasible = rates.are_known, fits and footprint.turns is not None
    verdict = _room(run, sizes, footprint, checkpoint_bytes)
    if not fits:
        verdict = f"The step does not fit the cards. As for the disk: {verdict}"
    elif feasible and complete:
        verdict += f" About {total:,.1f} hours, with {max(known, key=lambda name: known[name])} the longest."
    elif feasible:
        verdict += f" More than {total:,.1f} hours: the target's rates are not known."
    job_bytes = {
        "features": footprint.store,
        "prepared": footprint.prepared,
        "checkpoints": footprint.checkpoints,
    }
    figures = {
        "hours": hours,
        "hours_from": {name: stage.source for name, stage in stages.items()},
        "total_hours": total if complete else None,
        "job_bytes": job_bytes,
        "turns": footprint.turns,
        "max_store_gib": footprint.limit_gib if footprint.turns else None,
        "feasible": feasible,
        "verdict": verdict,
    }
    table = [
        f"  {name:<11}{'?' if value is None else f'{value:,.1f}':>8} h  {stages[name].source}"
        for name, value in hours.items()
    ]
    needs = ", ".join(f"{name} {console.format_bytes(size)}" for name, size in job_bytes.items() if size)
    routes = Result({"routes": None, "faster_route": None}, "")
    if rates.generation and not run.settings.online:
        routes = _routes(job) if complete else Result(routes.figures, _ROUTES_UNKNOWN)
    lines = ["The whole job:", *table, f"On disk: {needs}.", routes.text, f"Verdict: {verdict}"]
    return Result(figures | routes.figures, "\n".join(filter(None, lines)))


@dataclass(frozen=True)
class _Job:
    run: RunPlan[PlanSettings]
    rates: TargetRates
    footprint: Footprint
    tokens_per_second: float  # of the step

    def stages(self, one_pass: bool, forced_draft: bool = True) -> dict[str, _Stage]:
        assert self.run.schedule and self.run.index
        run, rates, footprint = self.run, self.rates, self.footprint
        settings, data_schedule, stages = run.settings, self.run.schedule.data_schedule, {}
        if rates.generation:
            stages["generating"] = self._generating(rates.generation, one_pass, forced_draft)
        # Features that do not fit are thrown away, so a rotation gains nothing from one pass.
        if rates.extraction and not (rates.generation and one_pass and footprint.limit_gib is None):
            stages["extracting"] = self._stored(rates.extraction.stage(footprint.extracted_tokens))
        step = Rate(self.tokens_per_second, "estimated from the compiled step")
        stages["training"] = step.stage(trained_tokens(run))
        between = settings.steps_between_saves(data_schedule.steps_per_epoch)
        if held_out := int(self.run.index.lengths[self.run.schedule.split.validation].sum()):
            rate = Rate(self.tokens_per_second / _VALIDATION_COST, "a guess")
            stages["validating"] = rate.stage(math.ceil(data_schedule.last_step / between) * held_out)
        turns = footprint.turns or 1
        servers = ("generating" in stages) + turns * ("extracting" in stages)
        return stages | {"starting": self._starting(1 if settings.online and servers else servers, turns)}

    def _generating(self, rate: Rate, one_pass: bool, forced_draft: bool) -> _Stage:
        assert self.run.index and self.rates.extraction
        replies, decoding = self.run.index.supervised_tokens, Decoding(self.run)
        prompts = int(self.run.index.lengths.sum()) - replies
        # A probe's requests have had their prompts prefilled, in the time that it measured.
        prefill = None if rate.source == _PROBED else self.rates.extraction.stage(prompts).seconds
        if one_pass and rate.tokens_per_second:
            slowed = rate.tokens_per_second * decoding.share_of_rate(forced_draft)
            rate = Rate(slowed, f"estimated for {decoding.requests(True):,} requests that give states")
        stage = rate.stage(replies)
        if stage.seconds and prefill:
            source = f"{stage.source}; {prefill / 3600:,.1f} h of it for {prompts:,} tokens of prompts"
            stage = _Stage(stage.seconds + prefill, source)
        return self._stored(stage) if one_pass and self.footprint.limit_gib is None else stage

    def _stored(self, stage: _Stage) -> _Stage:
        """The writer works while the target does, so the slower of the two counts."""
        assert self.run.index
        index, settings, cores = self.run.index, self.run.settings, os.cpu_count() or 1
        tokens = self.footprint.extracted_tokens
        supervised = round(tokens * index.supervised_tokens / index.lengths.sum())
        seconds = write_seconds(self.run.info, tokens, supervised, settings.hidden_states_dtype, cores)
        if stage.seconds is None or stage.seconds >= seconds or settings.online:
            return stage
        return Rate(tokens / seconds, f"the store's writer on this host's {cores} cores").stage(tokens)

    def _starting(self, servers: int, trainers: int) -> _Stage:
        minutes, source = self.run.settings.server_start_minutes, "as given"
        if minutes is None:
            minutes = (self.run.target.weight_bytes / _WEIGHT_BYTES_A_SECOND + _SECONDS_TO_START) / 60
            source = "a guess"
        parts = [f"the target {servers:,} x {minutes:.0f} min, {source}"] if servers else []
        parts.append(f"the trainer {trainers:,} x {_SECONDS_TO_START / 60:.0f} min, a guess")
        return _Stage(60 * servers * minutes + trainers * _SECONDS_TO_START, "; ".join(parts))


def _hours(stages: dict[str, _Stage], online: bool) -> tuple[dict[str, float | None], float]:
    """Of each stage, and of all that are known."""
    hours = {name: None if stage.seconds is None else stage.seconds / 3600 for name, stage in stages.items()}
    # Online, the target works while the cards train.
    overlap = min(hours.get("extracting") or 0, hours["training"] or 0) if online else 0
    return hours, sum(filter(None, hours.values())) - overlap


def _routes(job: _Job) -> Result:
    """One pass is named only if it wins with a forced draft too."""
    names = {"two_passes": (False,), "one_pass": (True,), "one_pass_without_draft": (True, False)}
    hours = {name: _hours(job.stages(*route), False)[1] for name, route in names.items()}
    two, one, without_draft = hours.values()
    verdict = "One pass is faster: give --one-pass." if one < two else "Two passes are faster."
    if without_draft < two <= one:
        verdict = "Two passes are faster, unless vLLM is 0.36 or later: then give --one-pass."
    if job.footprint.limit_gib is not None:
        verdict += " One pass can gain only if all features fit."
    return Result(
        {"routes": hours, "faster_route": "one_pass" if one < two else "two_passes"},
        f"Two passes take {two:,.1f} h. One pass takes {one:,.1f} h, or {without_draft:,.1f} h with vLLM "
        f"0.36, which can drop the forced draft.\n{verdict}",
    )


def _room(run: RunPlan[PlanSettings], sizes: Sizes, footprint: Footprint, checkpoint_bytes: int) -> str:
    settings, limit = run.settings, footprint.limit_gib
    if footprint.turns is None:
        if limit and limit == settings.max_store_gib:
            return f"--max-store-gib {limit:g} does not hold one step's features. Raise it."
        least = math.ceil(100 * footprint.least / GIB) / 100
        if limit is None and footprint.store:
            return f"It needs {least:,.2f} GiB, and turns cannot be mixed with an input of features."
        return f"The disk is too small, even for turns: the job needs at least {least:,.2f} GiB."
    if limit is None:
        if settings.disk_gib:
            return "It fits the disk whole, and needs no turns."
        needed = footprint.store + footprint.prepared + footprint.checkpoints
        return f"Without turns it needs {needed / GIB:,.1f} GiB of disk; --disk-gib plans for less."
    text = f"Run it with --max-store-gib {limit:g}, in {footprint.turns:,} turns."
    if settings.max_store_gib and limit < settings.max_store_gib:
        text = f"The disk is too small for --max-store-gib {settings.max_store_gib:g}. {text}"
    if settings.hidden_states_dtype != (smallest := [*CODECS][-1]):
        coded = Footprint.of(run, replace(sizes, storage=smallest), checkpoint_bytes)
        need = f"{coded.turns}" if coded.limit_gib else "none"
        text += f" With --hidden-states-dtype {smallest} it would need {need}."
    return text
