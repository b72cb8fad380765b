"""`jaxdraft report`: one self-contained HTML page on a run, finished or not.

A damaged part of the run's files is named and left out, and the rest is still shown.
"""

import functools
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import jinja2
import numpy as np
import yaml
from pydantic import Field, TypeAdapter

from jaxdraft import console, files, timing
from jaxdraft.config.commands import ReportSettings
from jaxdraft.credentials import redact
from jaxdraft.devices.profiler import TIME_SHARES
from jaxdraft.drafters.engines import OWN_WEIGHTS, STAMP, ExportFormat, Serving, quoted
from jaxdraft.drafters.families import config_in_manifest, family_of
from jaxdraft.drafters.hf import is_speculators
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.export.save import public_name
from jaxdraft.hub import CONFIG, FINGERPRINT
from jaxdraft.models.architecture import TargetConfig, as_it_is_now
from jaxdraft.report.card import FOLDERS, shared_serving, tokens_to_serve, trained_weights
from jaxdraft.runs.folder import (
    DRAFTER,
    EVALUATION,
    PIPELINE,
    PROFILE,
    REPORT,
    RUN,
    SETTINGS,
    TRAINING,
    VERSIONS,
    training_folder,
)
from jaxdraft.runs.logs import METRICS, Record, read_metrics

_WAITING = "waiting for data"
_ADVICE = {
    "preparing": "This is work for the CPU: reading and tokenizing. Prepared data can serve later runs.",
    "generating": "Try a higher --concurrency, more servers or a lower --max-new-tokens.",
    "starting the server": "It starts once a rotation, so a larger --max-store-gib would shorten it.",
    "extracting": "Try a higher --concurrency, or more servers. In rotation, each epoch extracts again.",
    "loading": "Each start reads a checkpoint and the target's head. A longer run or rotation hides that.",
    "compiling": "Compiled programs are kept for the next start, and a longer run hides the rest.",
    "training": "The devices are busy. More GPUs, a lower --ttt-keep or --matmul-dtype fp8 may shorten it.",
    _WAITING: "Use a faster disk or --hidden-states-dtype int4; with --online, more servers.",
    "validating": "Validate less often with --checkpoint-steps, or on less with --train-data-ratio.",
    "saving": "Save less often with --checkpoint-steps, or to a faster disk.",
    "exporting": "It does not grow with the data.",
    "evaluating": "Fewer --prompts or a lower --max-new-tokens would shorten it.",
}
_OF_A_STEP = ("tokens", "step_seconds", "tokens_per_second", "fill", "data_wait_share", "peak_memory_gib")
_VALIDATION = "validation_"
_MOST_POINTS = 300
_FOLDERS_ABOVE = re.compile(r"""(?<![^\s='"(])~?/(?:[^\s/'"]+/)+""")
_CHARTS = {
    "Loss": ("loss", "validation_loss"),
    "Validation acceptance length": ("validation_acceptance_length",),
    "Tokens a second": ("tokens_per_second",),
    "Row fill": ("fill",),
    "Share of time waiting for data": ("data_wait_share",),
    "Learning rate": ("lr",),
}

_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_Count = Annotated[int, Field(strict=True, gt=0)]
_adapter = functools.cache(TypeAdapter)  # A run has a line of metrics for each step.


# What the page needs of each kind of record. A record may hold more.
@dataclass
class _Estimate:
    acceptance_length: _Number
    num_drafts: _Count
    interval: tuple[_Number, _Number] | None


@dataclass
class _Acceptance(_Estimate):
    accepted_per_position: Annotated[list[_Number], Field(min_length=1)]
    by_context_length: dict[str, _Estimate]
    by_category: dict[str, _Estimate]


@dataclass
class _Validation(_Acceptance):
    exact: bool
    teacher_agreement: _Number


@dataclass
class _Line:
    step: Annotated[int, Field(strict=True, ge=0)]
    loss: _Number | None = None  # A loss that was not finite is stored as null.
    validation_loss: _Number | None = None
    lr: _Number | None = None


@dataclass(frozen=True)
class Times:
    seconds: dict[str, float]

    @classmethod
    def of(cls, run: Path, steps: list[Record]) -> "Times | None":
        """The logged steps tell which share of the training was waiting."""
        folders, run = [run], run.resolve()
        with suppress(UserError):
            if run.name == TRAINING and PIPELINE.holds(run.parent):
                folders.append(run.parent)
        seconds: dict[str, float] = {}
        for stage, spent in timing.seconds_by_stage(folders).items():
            seconds[stage] = spent
            if stage == "training" and (logged := sum(step["step_seconds"] for step in steps)):
                share = sum(step["step_seconds"] * step["data_wait_share"] for step in steps) / logged
                seconds |= {stage: spent * (1 - share), _WAITING: spent * share}
        return cls(seconds) if seconds else None

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def limit(self) -> str:
        return max(self.seconds, key=lambda stage: self.seconds[stage])

    @property
    def advice(self) -> str:
        return _ADVICE[self.limit]


@dataclass(frozen=True)
class _Chart:
    """Points run from 0 to 1 on both axes."""

    title: str
    lines: dict[str, list[tuple[float, float]]]
    ticks: list[float]
    last_step: int


def report(settings: ReportSettings) -> Path:
    return write_report(training_folder(settings.save_path), settings.save_path)


def write_report(run: Path, folder: Path | None = None) -> Path:
    """`folder` is where the page goes, beside the export and its evaluation if there are any."""
    folder = folder or run
    manifest, records = RUN.read(run), _sound_metrics(run)
    steps = [record for record in records if "tokens" in record]
    validation = next(filter(None, map(_validation_in, reversed(records))), None)
    evaluation, drafter = _read_json(folder / EVALUATION, _Acceptance), (folder / DRAFTER).absolute()
    exported = _read_json(drafter / CONFIG)
    format: ExportFormat = "speculators" if is_speculators(exported) else "hf"
    serving = _serving(manifest, run, drafter, exported, evaluation or validation)
    page = _template().render(
        name=folder.resolve().name,
        family=family_of(config_in_manifest(manifest)).title,
        target=serving.host.target.name.removeprefix("./"),
        steps=steps,
        validation=validation,
        validation_sets=_sets_in(validation),
        evaluation=evaluation,
        charts=[chart for title, keys in _CHARTS.items() if (chart := _chart(title, keys, records))],
        times=Times.of(run, steps),
        duration=console.format_seconds,
        time_shares=_read_json(run / PROFILE / TIME_SHARES, dict[str, _Number]),
        commands=[
            *([] if drafter.exists() else [_export_command(run, drafter)]),
            *serving.commands(format).values(),
        ],
        remarks=[FOLDERS, *serving.remarks(format), *serving.warnings(format)],
        settings=_read_settings(run / SETTINGS),
        versions=_read_json(run / VERSIONS),
    )
    files.write_text(folder / REPORT, page)
    return folder / REPORT


def _sound_metrics(run: Path) -> list[Record]:
    records = []
    for record in read_metrics(run):
        if _is_sound(record):
            records.append(record)
        else:
            console.warn(f"{run / METRICS} has a damaged line for step {record['step']}, which is left out")
    return records


def _is_sound(record: Record) -> bool:
    if not _is_a(_Line, record):
        return False
    if not record.keys().isdisjoint(_OF_A_STEP):
        return "loss" in record and _is_a(list[_Number], [record.get(key) for key in _OF_A_STEP])
    if validation := _validation_in(record):
        return _is_a(_Validation, validation)
    return f"{_VALIDATION}accepted_per_position" not in record


def _validation_in(record: Record) -> Record | None:
    """Its acceptance figures, under the names that `eval` gives them."""
    if f"{_VALIDATION}acceptance_length" not in record:
        return None
    return {key.removeprefix(_VALIDATION): value for key, value in record.items()}


def _sets_in(validation: Record | None) -> dict[str, Record]:
    """The validation sets that have acceptance figures, by name."""
    sets = validation.get("sets") if validation else None
    named = sets.items() if isinstance(sets, dict) else ()
    return {name: figures for name, figures in named if _is_a(_Acceptance, figures)}


def _read_settings(path: Path) -> Record:
    try:
        return dict(yaml.safe_load(path.read_bytes())) if path.exists() else {}
    except (yaml.YAMLError, TypeError, ValueError):
        console.warn(f"{path} does not hold settings as YAML. The report leaves them out.")
        return {}


def _read_json(path: Path, kind: Any = dict) -> Record:
    """Empty if the file is absent or damaged."""
    try:
        if not path.exists():
            return {}
        if _is_a(kind, figures := files.read_json(path)):
            return figures
        raise DamagedFile(path, "it lacks some of its figures")
    except DamagedFile as error:
        console.warn(f"{error} The report leaves it out.")
        return {}


def _is_a(kind: Any, value: Any) -> bool:
    return _adapter(kind).validator.isinstance_python(value)


def _template() -> jinja2.Template:
    def shown(value: Any) -> Any:
        if isinstance(value, list):
            return ", ".join(str(shown(item)) for item in value)
        return console.printable(_without_paths(redact(value))) if type(value) is str else value

    environment = jinja2.Environment(autoescape=True, finalize=shown, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string((resources.files(__package__) / "report.html.jinja").read_text("utf-8"))


def _without_paths(text: str) -> str:
    """People share the page, so of a path it has only the last name."""
    return public_name(text) if text.startswith("/") and " -" not in text else _FOLDERS_ABOVE.sub("./", text)


def _chart(title: str, keys: tuple[str, ...], records: list[Record]) -> _Chart | None:
    series = {}
    for key in keys:
        if points := [(record["step"], record[key]) for record in records if record.get(key) is not None]:
            parts = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
            series[key.replace("_", " ")] = np.array([part.mean(0) for part in parts])
    if not series:
        return None
    last_step = max(record["step"] for record in records) or 1
    ticks = _ticks(max(points[:, 1].max() for points in series.values()), 1 if "acceptance" in title else 0)
    origin, extent = np.array([0, ticks[0]]), np.array([last_step, ticks[-1] - ticks[0]])
    lines = {name: ((points - origin) / extent).round(4).tolist() for name, points in series.items()}
    return _Chart(title, lines, ticks, last_step)


def _ticks(highest: float, lowest: float) -> list[float]:
    """Up to six round values that span the range."""
    span = highest - lowest or 1.0
    power = 10 ** np.floor(np.log10(span / 5))
    gap = next(size * power for size in (1, 2, 5, 10) if 5 * size * power >= span)
    return (lowest + gap * np.arange(np.ceil(span / gap - 1e-9) + 1)).tolist()


def _serving(manifest: Record, run: Path, drafter: Path, exported: Record, figures: Record | None) -> Serving:
    config = config_in_manifest(manifest)
    target = as_it_is_now(TargetConfig.from_stored(manifest["target"]), run, manifest.get(FINGERPRINT, ""))
    measured = len(figures["accepted_per_position"]) if figures else None
    own = [*trained_weights(manifest), *exported.get(STAMP, {}).get(OWN_WEIGHTS, ())]
    return shared_serving(config, target, drafter, tokens_to_serve(measured), own)


def _export_command(run: Path, drafter: Path) -> str:
    checkpoint, folder = (quoted(public_name(str(path.resolve()))) for path in (run, drafter))
    return f"jaxdraft export --checkpoint {checkpoint} --save-path {folder}"
