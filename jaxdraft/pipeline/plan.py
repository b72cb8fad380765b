"""`jaxdraft plan`: rows, steps, disk, memory, speed and hours, from shapes and a length index alone."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxdraft import console, files
from jaxdraft.config.commands import PlanSettings
from jaxdraft.console import Result
from jaxdraft.data.dataset import FeatureInfo, Skips
from jaxdraft.data.views import AssumedSamples
from jaxdraft.devices import gpus, hosts
from jaxdraft.devices.kernels import plan_kernel
from jaxdraft.models.describe import bundled_target
from jaxdraft.models.target import head_shape, read_target_config
from jaxdraft.pipeline.check import check
from jaxdraft.pipeline.forecast import TargetRates, forecast
from jaxdraft.pipeline.sizes import Sizes, is_unmade
from jaxdraft.pipeline.stages import readable
from jaxdraft.sharding import compute_dtype, device_mesh
from jaxdraft.storage.inputs import Input, OpenInputs, inputs_of, open_inputs
from jaxdraft.storage.store import as_stored, store_bytes
from jaxdraft.train import memory, metrics
from jaxdraft.train.spec import RunPlan, new_info, open_pretrained, resolve
from jaxdraft.train.speed import Pace, Workload


def plan(settings: PlanSettings) -> Result:
    run = planned_run(settings)
    check(settings, run)
    sizes = sizes_of(run) if run.data else None
    parts, rates = list(_data(run, sizes) if sizes else ()), TargetRates.of(run)
    compiled = _compile(run)
    if settings.save_hlo:
        for name, program in compiled.programs._asdict().items():
            files.write_text(settings.save_hlo / f"{name}.hlo", program.as_text())
    fit, speed = _memory(settings, compiled, run.info), _speed(run, compiled)
    parts += [fit, speed]
    if sizes:
        step = speed.figures["tokens_per_second"], fit.figures["checkpoint_bytes"], fit.figures["fits"]
        parts.append(forecast(run, sizes, rates, *step))
    return Result(
        {k: v for part in parts for k, v in part.figures.items()}, "\n".join(part.text for part in parts)
    )


def planned_run(settings: PlanSettings) -> RunPlan[PlanSettings]:
    target = bundled_target(settings.target) or read_target_config(settings.target)
    skips, data, pretrained = Skips(settings.max_bad_share), None, open_pretrained(settings)
    boundaries = pretrained.config.boundaries if pretrained else settings.target_layer_ids
    if count := settings.samples:
        if settings.data_path or settings.save_path:  # They may come from the job's config file.
            console.note("With --samples this is the plan of a new run, and no data or run is read.")
        settings = replace(settings, data_path=None, save_path=None, data_weights=(), val_data_path=())
        samples = AssumedSamples.of(count, settings.mean_tokens, settings.supervised_share)
        info = new_info(target, boundaries)
        data = OpenInputs((Input(Path(), "--samples", 1.0),), (samples,), samples, None, info)
    elif settings.data_path:
        inputs = inputs_of(settings, settings.data_path)
        data = open_inputs(inputs, boundaries, partial(new_info, target), skips)
        if not settings.online:
            data = readable(data, target, Skips(settings.max_bad_share), filter(None, [settings.save_path]))
    paths = settings.data_path, settings.save_path
    return _as_stored(resolve(settings, target, *paths, settings.devices, skips, data))


def sizes_of(run: RunPlan[PlanSettings]) -> Sizes:
    assert run.data
    return Sizes(run.data, run.target, run.settings.hidden_states_dtype)


def _as_stored(run: RunPlan[PlanSettings]) -> RunPlan[PlanSettings]:
    """Features that are yet to be made will reach the step as their store holds them."""
    if run.features or run.settings.online:
        return run
    return replace(run, info=as_stored(run.info, run.settings.hidden_states_dtype))


def _data(run: RunPlan[PlanSettings], sizes: Sizes) -> Iterator[Result]:
    assert run.schedule
    summary, stored = run.schedule.summary, [not is_unmade(part) for part in sizes.data.parts]
    summary.warn(run.settings)
    disk = sizes.whole.bytes + sizes.unshared(np.flatnonzero(np.array(stored)[sizes.data.owners]))
    yield Result(asdict(summary), summary.text())
    yield Result({"disk_bytes": disk}, f"As {sizes.storage}, a store takes {console.format_bytes(disk)}.")


def _compile(run: RunPlan[PlanSettings]) -> memory.Compiled:
    settings, length = run.settings, run.settings.all_stages[-1].total_seq_len
    gpu, mesh = gpus.GPUS[settings.gpu], device_mesh(gpus.absent_devices(settings.gpu, settings.devices))
    shape, dtype = head_shape(run.config.layer), compute_dtype(settings.dtype, "gpu")
    step = run.step(
        mesh, plan_kernel(settings.attention, shape, dtype, gpu.shared_memory), settings.supervised_share
    )
    console.note(f"Compiling the step for {settings.devices} x {gpu.name}; at full size that takes a minute.")
    with gpus.compiling_for(mesh):
        return memory.compile_to_fit(
            step, length, run.info, _usable_bytes(settings), settings.chunk_size is None
        )


def _usable_bytes(settings: PlanSettings) -> float:
    return hosts.USABLE_SHARE * (gpus.GPUS[settings.gpu].memory or 0)


def _speed(run: RunPlan[PlanSettings], compiled: memory.Compiled) -> Result:
    settings, info, data_schedule = run.settings, run.info, run.schedule and run.schedule.data_schedule
    share, stage, tokens = settings.supervised_share, settings.all_stages[-1], 1_000_000
    if run.schedule:
        share = run.schedule.summary.supervised_tokens / run.schedule.summary.tokens
    if data_schedule and compiled.row_length in data_schedule.rows.lengths[data_schedule.step_ends - 1]:
        work = Workload.typical(compiled, data_schedule)
    else:
        by_tokens = math.ceil((stage.tokens_per_step or 0) / (share * compiled.row_length))
        rows = by_tokens or stage.rows_per_step or settings.devices
        work = Workload.assumed(compiled, rows, share, settings.mean_tokens)
    storage = info.codec.name
    per_token = store_bytes(info, tokens, round(tokens * share), storage) / tokens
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
        f"The limit: {pace.limit}.\nIn a step, a card spends {spent}.\n"
        f"A token takes {console.format_bytes(per_token)} on disk, so reading "
        f"{console.format_bytes(figures['read_bytes_per_second'])}/s keeps the cards busy.",
    )


def _memory(settings: PlanSettings, compiled: memory.Compiled, info: FeatureInfo) -> Result:
    step, budget = compiled.step, _usable_bytes(settings)
    fits, chunk_size = compiled.peak_bytes <= budget, compiled.step.objective.chunk_size
    figures: dict[str, Any] = {
        "trained_parameters": step.trained_parameters,
        "checkpoint_bytes": memory.checkpoint_bytes(step, info),
        "chunk_size": chunk_size,
        "peak_gib_per_device": compiled.peak_bytes / memory.GIB,
        "usable_gib_per_device": budget / memory.GIB,
        "fits": fits,
        "advice": None if fits else memory.advice(compiled, info, budget),
    }
    return Result(
        figures,
        f"{step.trained_parameters:,} trained parameters; a checkpoint takes "
        f"{console.format_bytes(figures['checkpoint_bytes'])}.\n"
        f"Compiled for {settings.devices} x {settings.gpu}, with rows of {compiled.row_length:,} tokens and "
        f"chunks of {chunk_size:,} anchors: {compiled.peak_bytes / memory.GIB:.1f} GiB a card, of "
        f"{budget / memory.GIB:.1f} usable. "
        + ("It fits." if fits else f"It does not fit. {figures['advice']}"),
    )
