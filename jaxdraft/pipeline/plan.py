"""`jaxdraft plan`: rows, steps, disk, memory, speed and hours, from shapes and a length index alone."""

import math
import os
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdraft import console, files
from jaxdraft.backends import measure
from jaxdraft.backends.command import tapped_boundaries
from jaxdraft.backends.engines import parse_command
from jaxdraft.config.commands import PlanSettings
from jaxdraft.config.fields import flag
from jaxdraft.console import Result
from jaxdraft.data.codecs import CODECS
from jaxdraft.data.dataset import Skips
from jaxdraft.data.views import AssumedSamples
from jaxdraft.devices import gpus, hosts
from jaxdraft.devices.kernels import plan_kernel
from jaxdraft.drafters.engines import Host
from jaxdraft.models.architecture import bundled_target
from jaxdraft.models.target import head_shape, target_of
from jaxdraft.pipeline.check import check
from jaxdraft.pipeline.sizes import Footprint, Sizes
from jaxdraft.pipeline.stages import readable
from jaxdraft.sharding import compute_dtype, device_mesh
from jaxdraft.storage.inputs import Input, OpenInputs, inputs_of, open_inputs
from jaxdraft.storage.store import as_stored, store_bytes, write_seconds
from jaxdraft.train import memory, metrics
from jaxdraft.train.memory import GIB
from jaxdraft.train.scoring import coverage_text
from jaxdraft.train.spec import (
    RunPlan,
    RunSpec,
    new_info,
    plan_run,
    specify_run,
)
from jaxdraft.train.speed import Pace, Workload
from jaxdraft.train.start import asked_boundaries, open_pretrained

# Each further token wakes further experts. These are Kimi-K2.6's published steps on eight RTX PRO 6000, in
# milliseconds by their tokens. The last one continues the line of the two before it.
_EXPERTS_STEPS = {1: 10.8, 4: 16.7, 8: 22.8, 16: 25.1, 32: 33.4, 64: 42.7, 128: 57.6, 65_536: 15_285}
# Guesses. A server reads its weights and then compiles; a trainer opens its programs and its checkpoint.
_WEIGHT_BYTES_A_SECOND, _SECONDS_TO_START = 1e9, 120
_VALIDATION_COST = 1 / 3  # of training on as many tokens: it has no backward pass
_PROBED = "probed"
_ROUTES_UNKNOWN = "With both of the target's rates, this says whether two passes or --one-pass is faster."


def plan(settings: PlanSettings) -> Result:
    run = planned_run(settings)
    check(settings, run)
    if isinstance(run, RunPlan):
        sizes = sizes_of(run)
        data, rates = _data(run, sizes), TargetRates.of(run)
        step = _step(run)
        needs = (step.figures[key] for key in ("tokens_per_second", "checkpoint_bytes", "fits"))
        return _joined(data, _coverage(run), step, Forecast(run, sizes, rates, *needs).result())
    return _step(run)


def planned_run(settings: PlanSettings) -> RunSpec[PlanSettings]:
    """It is a whole `RunPlan` if the settings name any data."""
    target = bundled_target(settings.target) or target_of(settings)
    if not (settings.samples or settings.data_path):
        return _as_stored(specify_run(settings, target))
    skips, pretrained = Skips(settings.max_bad_share), open_pretrained(settings)
    boundaries = asked_boundaries(settings, pretrained)
    if count := settings.samples:
        if settings.data_path or settings.save_path:  # They may come from the job's config file.
            console.note("With --samples this is the plan of a new run, and no data or run is read.")
        settings = replace(settings, data_path=None, save_path=None, data_weights=(), val_data_path=())
        samples = AssumedSamples.of(count, settings.mean_tokens, settings.supervised_share)
        info = new_info(target, boundaries)
        data = OpenInputs((Input(Path(), "--samples", 1.0),), (samples,), samples, None, info)
    else:
        inputs = inputs_of(settings, settings.data_path or ())
        data = open_inputs(inputs, boundaries, partial(new_info, target), skips)
        if not settings.online:
            data = readable(data, target, Skips(settings.max_bad_share), filter(None, [settings.save_path]))
    run = plan_run(settings, target, settings.devices, skips, data, pretrained)
    return run if data.features is not None else _as_stored(run)


def sizes_of(run: RunPlan[PlanSettings]) -> Sizes:
    return Sizes(run.data, run.target, run.settings.hidden_states_dtype)


def _as_stored(run: RunSpec[PlanSettings]) -> RunSpec[PlanSettings]:
    """Features that are yet to be made will reach the step as their store holds them."""
    settings = run.settings
    return run if settings.online else replace(run, info=as_stored(run.info, settings.hidden_states_dtype))


def _joined(*parts: Result) -> Result:
    figures = {key: value for part in parts for key, value in part.figures.items()}
    return Result(figures, "\n".join(part.text for part in parts if part.text))


def _data(run: RunPlan[PlanSettings], sizes: Sizes) -> Result:
    run.summary.warn(run.settings)
    stored = np.array([part.features is not None for part in run.data.parts])[run.data.owners]
    disk = sizes.whole.bytes + sizes.unshared(np.flatnonzero(stored))
    text = f"{run.summary.text()}\nAs {sizes.storage}, a store takes {console.format_bytes(disk)}."
    return Result(asdict(run.summary) | {"disk_bytes": disk}, text)


def _coverage(run: RunPlan[PlanSettings]) -> Result:
    """Made-up samples have no tokens, and a starting drafter without safetensors no vocabulary to read."""
    if not run.data.samples.has_tokens or (run.pretrained and not run.pretrained.weights):
        return Result({"vocabulary_coverage": None}, "")
    coverage = run.coverage(run.vocabulary())
    return Result({"vocabulary_coverage": coverage.share}, coverage_text(run, coverage))


def _step(run: RunSpec[PlanSettings]) -> Result:
    settings = run.settings
    budget = hosts.USABLE_SHARE * (gpus.GPUS[settings.gpu].memory or 0)
    compiled = _compile(run, budget)
    if settings.save_hlo:
        for name, program in compiled.programs._asdict().items():
            files.write_text(settings.save_hlo / f"{name}.hlo", program.as_text())
    return _joined(_memory(run, compiled, budget), _speed(run, compiled))


def _compile(run: RunSpec[PlanSettings], budget: float) -> memory.Compiled:
    settings, length = run.settings, run.settings.all_stages[-1].total_seq_len
    gpu, mesh = gpus.GPUS[settings.gpu], device_mesh(gpus.absent_devices(settings.gpu, settings.devices))
    shape, dtype = head_shape(run.config.layer), compute_dtype(settings.dtype, "gpu")
    kernel = plan_kernel(settings.attention, shape, dtype, gpu.shared_memory)
    step = run.step(mesh, kernel, settings.supervised_share)
    console.note(f"Compiling the step for {settings.devices} x {gpu.name}; at full size that takes a minute.")
    with gpus.compiling_for(mesh):
        return run.compile(step, length, budget)


def _memory(run: RunSpec[PlanSettings], compiled: memory.Compiled, budget: float) -> Result:
    settings, info, step = run.settings, run.info, compiled.step
    fits, chunk_size = compiled.peak_bytes <= budget, step.objective.chunk_size
    figures: dict[str, Any] = {
        "trained_parameters": step.trained_parameters,
        "checkpoint_bytes": memory.checkpoint_bytes(step, info),
        "chunk_size": chunk_size,
        "peak_gib_per_device": compiled.peak_bytes / GIB,
        "usable_gib_per_device": budget / GIB,
        "fits": fits,
        "advice": None if fits else memory.advice(compiled, info, budget),
    }
    return Result(
        figures,
        f"{step.trained_parameters:,} trained parameters; a checkpoint takes "
        f"{console.format_bytes(figures['checkpoint_bytes'])}.\n"
        f"Compiled for {settings.devices} x {settings.gpu}, with rows of {compiled.row_length:,} tokens and "
        f"chunks of {chunk_size:,} anchors: {compiled.peak_bytes / GIB:.1f} GiB a GPU, of "
        f"{budget / GIB:.1f} usable. " + ("It fits." if fits else f"It does not fit. {figures['advice']}"),
    )


def _speed(run: RunSpec[PlanSettings], compiled: memory.Compiled) -> Result:
    settings, info, data_schedule = run.settings, run.info, None
    share, stage, tokens = settings.supervised_share, settings.all_stages[-1], 1_000_000
    if isinstance(run, RunPlan):
        share, data_schedule = run.summary.supervised_tokens / run.summary.tokens, run.data_schedule
    if data_schedule and compiled.row_length in data_schedule.rows.lengths[data_schedule.step_ends - 1]:
        work = Workload.typical(compiled, data_schedule)
    else:
        by_tokens = math.ceil((stage.tokens_per_step or 0) / (share * compiled.row_length))
        rows = by_tokens or stage.rows_per_step or settings.devices
        work = Workload.assumed(compiled, rows, share, settings.mean_tokens)
    per_token = store_bytes(info, tokens, round(tokens * share), info.codec.name) / tokens
    rates = gpus.GPUS[settings.gpu].rates
    assert rates is not None
    pace = Pace.of(compiled, work, rates, per_token, (settings.disk_gbps or math.inf) * 1e9)
    figures: dict[str, Any] = {
        "bytes_per_token": per_token,
        "read_bytes_per_second": per_token * pace.tokens / pace.fed_seconds,
        "tokens_per_second": pace.tokens / pace.step_seconds,
        "step_seconds": pace.step_seconds,
        "card_seconds": pace.card_seconds,
        "limit": pace.limit,
        "ttt_keep": settings.ttt_keep,
    }
    by_size = sorted(pace.card_seconds.items(), key=lambda item: -item[1])
    spent = ", ".join(f"{1000 * seconds:,.0f} ms on {kind}" for kind, seconds in by_size)
    return Result(
        figures,
        f"An estimate from the compiled step{metrics.describe(compiled.step.objective)}: "
        f"{figures['tokens_per_second']:,.0f} tokens/s with {share:.0%} supervised. "
        f"The limit: {pace.limit}.\nIn a step, a GPU spends {spent}.\n"
        f"A token takes {console.format_bytes(per_token)} on disk, so reading "
        f"{console.format_bytes(figures['read_bytes_per_second'])}/s keeps the GPUs busy.",
    )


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
        settings, target, index = run.settings, run.target, run.data.samples.index
        if run.data.features is not None:
            return cls(None, None)
        tokens = round(index.lengths.mean())
        reply = max(round(index.supervised_tokens / len(index.lengths)), 1)
        generation, extraction = (_given(settings, name) for name in ("generation_rate", "extraction_rate"))
        writing = settings.regenerate and not settings.data_path
        if settings.probe and not extraction.tokens_per_second:
            console.note("Probing the server's extraction.")
            rate = measure.extraction_rate(settings, target, run.config.boundaries, tokens)
            extraction = Rate(rate, _PROBED)
        if settings.probe and writing and not generation.tokens_per_second:
            console.note("Probing the server's replies.")
            generation = Rate(measure.generation_rate(settings, target, tokens - reply, reply), _PROBED)
        return cls(generation if writing else None, extraction)


def _given(settings: PlanSettings, name: str) -> Rate:
    rate = getattr(settings, name)
    return Rate(rate, "as given" if rate else f"give {flag(name)} or --probe")


@dataclass(frozen=True)
class Forecast:
    """The whole job: its hours by stage, its bytes, its rotations, and a verdict."""

    run: RunPlan[PlanSettings]
    sizes: Sizes
    rates: TargetRates
    tokens_per_second: float  # of the step
    checkpoint_bytes: int
    fits: bool  # whether the GPUs hold the step

    def result(self) -> Result:
        run, footprint = self.run, self._footprint
        stages = self._stages(run.settings.one_pass)
        hours, total = self._hours(stages)
        complete, feasible = self.rates.are_known, self.fits and footprint.rotations is not None
        verdict = self._disk_verdict()
        if not self.fits:
            verdict = f"The step does not fit the GPUs. As for the disk: {verdict}"
        elif feasible and complete:
            longest = max(hours, key=lambda name: hours[name] or 0)
            verdict += f" About {total:,.1f} hours, with {longest} the longest."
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
            "turns": footprint.rotations,
            "max_store_gib": footprint.limit_gib if footprint.rotations else None,
            "feasible": feasible,
            "verdict": verdict,
        }
        table = [
            f"  {name:<11}{'?' if value is None else f'{value:,.1f}':>8} h  {stages[name].source}"
            for name, value in hours.items()
        ]
        needs = ", ".join(f"{name} {console.format_bytes(size)}" for name, size in job_bytes.items() if size)
        stated = Result(figures, "\n".join(["The whole job:", *table, f"On disk: {needs}."]))
        return _joined(stated, self._routes(), Result({}, f"Verdict: {verdict}"))

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint.of(self.run, self.sizes, self.checkpoint_bytes)

    def _disk_verdict(self) -> str:
        settings, footprint, limit = self.run.settings, self._footprint, self._footprint.limit_gib
        if footprint.rotations is None:
            if limit and limit == settings.max_store_gib:
                return f"--max-store-gib {limit:g} does not hold one step's features. Raise it."
            least = math.ceil(100 * footprint.least / GIB) / 100
            if limit is None and footprint.store:
                return f"It needs {least:,.2f} GiB, and rotation cannot be mixed with an input of features."
            return f"The disk is too small, even in rotation: the job needs at least {least:,.2f} GiB."
        if limit is None:
            if settings.disk_gib:
                return "It fits the disk whole, and needs no rotation."
            needed = footprint.store + footprint.prepared + footprint.checkpoints
            return f"Without rotation it needs {needed / GIB:,.1f} GiB of disk; --disk-gib plans for less."
        text = f"Run it with --max-store-gib {limit:g}, in {footprint.rotations:,} rotations."
        if settings.max_store_gib and limit < settings.max_store_gib:
            text = f"The disk is too small for --max-store-gib {settings.max_store_gib:g}. {text}"
        if settings.hidden_states_dtype != (smallest := [*CODECS][-1]):
            coded = Footprint.of(self.run, replace(self.sizes, storage=smallest), self.checkpoint_bytes)
            need = f"{coded.rotations}" if coded.limit_gib else "none"
            text += f" With --hidden-states-dtype {smallest} it would need {need}."
        return text

    def _routes(self) -> Result:
        """One pass is named only if it wins with a forced draft too."""
        unknown = {"routes": None, "faster_route": None}
        if not self.rates.generation or self.run.settings.online:
            return Result(unknown, "")
        if not self.rates.are_known:
            return Result(unknown, _ROUTES_UNKNOWN)
        names = {"two_passes": (False,), "one_pass": (True,), "one_pass_without_draft": (True, False)}
        hours = {name: self._hours(self._stages(*route))[1] for name, route in names.items()}
        two, one, without_draft = hours.values()
        verdict = "One pass is faster: give --one-pass." if one < two else "Two passes are faster."
        if without_draft < two <= one:
            verdict = "Two passes are faster, unless vLLM is 0.36 or later: then give --one-pass."
        if self._footprint.limit_gib is not None:
            verdict += " One pass can gain only if all features fit."
        return Result(
            {"routes": hours, "faster_route": "one_pass" if one < two else "two_passes"},
            f"Two passes take {two:,.1f} h. One pass takes {one:,.1f} h, or {without_draft:,.1f} h with vLLM "
            f"0.36, which can drop the forced draft.\n{verdict}",
        )

    def _hours(self, stages: dict[str, _Stage]) -> tuple[dict[str, float | None], float]:
        """Of each stage, and of all that are known."""
        hours = {name: stage.seconds and stage.seconds / 3600 for name, stage in stages.items()}
        # Online, the target works while the GPUs train.
        overlap = min(hours.get("extracting") or 0, hours["training"] or 0) if self.run.settings.online else 0
        return hours, sum(filter(None, hours.values())) - overlap

    def _stages(self, one_pass: bool, forced_draft: bool = True) -> dict[str, _Stage]:
        run, rates, footprint = self.run, self.rates, self._footprint
        settings, data_schedule, stages = run.settings, self.run.data_schedule, {}
        if rates.generation:
            stages["generating"] = self._generating(rates.generation, one_pass, forced_draft)
        # Features that do not fit are thrown away, so a rotation gains nothing from one pass.
        if rates.extraction and not (rates.generation and one_pass and footprint.limit_gib is None):
            stages["extracting"] = self._stored(rates.extraction.stage(footprint.extracted_tokens))
        step = Rate(self.tokens_per_second, "estimated from the compiled step")
        stages["training"] = step.stage(data_schedule.tokens_before(data_schedule.end))
        validations = math.ceil(data_schedule.last_step / run.steps_between_saves) + bool(run.pretrained)
        if held_out := int(run.data.samples.index.lengths[run.split.validation].sum()):
            rate = Rate(self.tokens_per_second / _VALIDATION_COST, "a guess")
            stages["validating"] = rate.stage(validations * held_out)
        rotations = footprint.rotations or 1
        servers = ("generating" in stages) + rotations * ("extracting" in stages)
        return stages | {"starting": self._starting(1 if settings.online and servers else servers, rotations)}

    def _generating(self, rate: Rate, one_pass: bool, forced_draft: bool) -> _Stage:
        assert self.rates.extraction
        index, decoding = self.run.data.samples.index, Decoding(self.run)
        prompts = int(index.lengths.sum()) - index.supervised_tokens
        # A probe's requests have had their prompts prefilled, in the time that it measured.
        prefill = None if rate.source == _PROBED else self.rates.extraction.stage(prompts).seconds
        if one_pass and rate.tokens_per_second:
            slowed = rate.tokens_per_second * decoding.share_of_rate(forced_draft)
            rate = Rate(slowed, f"estimated for {decoding.requests(True):,} requests that give states")
        stage = rate.stage(index.supervised_tokens)
        if stage.seconds and prefill:
            source = f"{stage.source}; {prefill / 3600:,.1f} h of it for {prompts:,} tokens of prompts"
            stage = _Stage(stage.seconds + prefill, source)
        return self._stored(stage) if one_pass and self._footprint.limit_gib is None else stage

    def _stored(self, stage: _Stage) -> _Stage:
        """The writer works while the target does, so the slower of the two counts."""
        index, settings, cores = self.run.data.samples.index, self.run.settings, os.cpu_count() or 1
        tokens = self._footprint.extracted_tokens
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


@dataclass(frozen=True)
class Decoding:
    """An estimate of how much slower a vLLM server writes replies while it gives their states."""

    run: RunPlan[PlanSettings]

    def requests(self, extracting: bool) -> int:
        """That are served at once. The states lie in the cache too, whole on every GPU."""
        run, devices = self.run, self._devices
        host = Host(run.target, states=len(tapped_boundaries(run.target, run.config.boundaries)) * extracting)
        request_bytes = host.token_bytes(devices, self._fp8) * run.data.samples.index.lengths.mean()
        fitting = int(host.cache_bytes(devices, self._memory) / request_bytes)
        return min(max(fitting, 1), run.settings.concurrency)

    def share_of_rate(self, forced_draft: bool) -> float:
        """Of the plain server's. Before vLLM 0.36 each step also verifies a useless draft token."""
        plain, extracting = self.requests(False), self.requests(True)
        return extracting / plain * self._step_time(plain, 1) / self._step_time(extracting, 1 + forced_draft)

    def _step_time(self, requests: int, tokens_each: int) -> float:
        """In any unit. A dense target reads its weights and the cache once, and multiplies for each token."""
        target, index = self.run.target, self.run.data.samples.index
        rates = gpus.GPUS[self.run.settings.gpu].rates
        assert rates
        if target.expert_width:
            return float(np.interp(requests * tokens_each, [*_EXPERTS_STEPS], [*_EXPERTS_STEPS.values()]))
        context = index.lengths.mean() - index.supervised_tokens / len(index.lengths) / 2
        cache = requests * context * Host(target).token_bytes(self._devices, self._fp8)
        weights = target.weight_bytes / self._devices  # and as many operations a token, at two bytes a weight
        return (weights + cache) / rates.memory + requests * tokens_each * weights / rates.bfloat16

    @property
    def _memory(self) -> int:
        return gpus.GPUS[self.run.settings.gpu].memory or 0

    @property
    def _devices(self) -> int:
        """Those that train, unless the target needs more."""
        devices = self.run.settings.devices
        while Host(self.run.target).cache_bytes(devices, self._memory) <= 0:
            devices *= 2
        return devices

    @property
    def _fp8(self) -> bool:
        command = parse_command(self.run.settings.server_command or "vllm")
        return command.options.get("--kv-cache-dtype", "").startswith("fp8")
