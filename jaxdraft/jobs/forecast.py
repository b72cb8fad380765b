"""The plan of a whole job: its hours by stage, its bytes, its turns, and a verdict."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxdraft import console
from jaxdraft.config.declare import flag
from jaxdraft.config.plan import PlanSettings
from jaxdraft.data.codecs import CODECS
from jaxdraft.features.server import probe
from jaxdraft.features.server.client import Server
from jaxdraft.jobs.footprint import Footprint, trained_tokens
from jaxdraft.jobs.resolve import RunPlan
from jaxdraft.jobs.result import Result
from jaxdraft.jobs.sizes import Sizes
from jaxdraft.train.memory import GIB

# Guesses. A server reads its weights and then compiles; a trainer opens its programs and its checkpoint.
_WEIGHT_BYTES_A_SECOND, _SECONDS_TO_START = 1e9, 120
_VALIDATION_COST = 1 / 3  # of training on as many tokens: it has no backward pass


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

    @classmethod
    def of(cls, run: RunPlan[PlanSettings]) -> "TargetRates":
        settings, target = run.settings, run.target
        if run.index is None or run.features:
            return cls(None, None)
        server = Server.from_settings(settings, target.name) if settings.probe else None
        tokens = round(run.index.lengths.mean())
        reply = max(round(run.index.supervised_tokens / len(run.index.lengths)), 1)
        generation, extraction = (_given(settings, name) for name in ("generation_rate", "extraction_rate"))
        writing = settings.regenerate and not settings.data_path
        if server and not extraction.tokens_per_second:
            console.note("Probing the server's extraction.")
            extraction = Rate(probe.extraction_rate(server, target, run.config.boundaries, tokens), "probed")
        if server and writing and not generation.tokens_per_second:
            console.note("Probing the server's replies.")
            generation = Rate(probe.generation_rate(server, target, tokens - reply, reply), "probed")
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
    stages = _stages(run, rates, footprint, tokens_per_second)
    hours = {name: None if stage.seconds is None else stage.seconds / 3600 for name, stage in stages.items()}
    known = {name: value for name, value in hours.items() if value is not None}
    total = sum(known.values())
    if run.settings.online:  # The target works while the cards train.
        total -= min(known.get("extracting", 0), known["training"])
    complete, feasible = len(known) == len(hours), fits and footprint.turns is not None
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
    return Result(figures, "\n".join(["The whole job:", *table, f"On disk: {needs}.", f"Verdict: {verdict}"]))


def _stages(
    run: RunPlan[PlanSettings], rates: TargetRates, footprint: Footprint, tokens_per_second: float
) -> dict[str, _Stage]:
    assert run.schedule and run.index
    settings, timetable, stages = run.settings, run.schedule.timetable, {}
    if rates.generation:
        stages["generating"] = rates.generation.stage(run.index.supervised_tokens)
    if rates.extraction:
        stages["extracting"] = rates.extraction.stage(footprint.extracted_tokens)
    stages["training"] = Rate(tokens_per_second, "estimated from the compiled step").stage(
        trained_tokens(run)
    )
    between = settings.steps_between_saves(timetable.steps_per_epoch)
    if held_out := int(run.index.lengths[run.schedule.split.validation].sum()):
        rate = Rate(tokens_per_second / _VALIDATION_COST, "a guess")
        stages["validating"] = rate.stage(math.ceil(timetable.last_step / between) * held_out)
    start, turns, source = 0.0, footprint.turns or 1, "a guess"
    if rates.extraction and settings.server_start_minutes is None:
        start = run.target.weight_bytes / _WEIGHT_BYTES_A_SECOND + _SECONDS_TO_START
    elif rates.extraction and settings.server_start_minutes is not None:
        start, source = 60 * settings.server_start_minutes, "the target's as given, the trainer's a guess"
    each = start + _SECONDS_TO_START
    stages["starting"] = _Stage(turns * each, f"{turns:,} x {each / 60:.0f} min, {source}")
    return stages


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
