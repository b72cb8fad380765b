"""`report.html`: one self-contained page on a run, finished or not."""

import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from jaxdraft import console, files
from jaxdraft.credentials import redact
from jaxdraft.devices.profiler import TIME_SHARES
from jaxdraft.drafters.commands import quoted
from jaxdraft.drafters.families import config_in_manifest, family_of
from jaxdraft.drafters.read_json import is_speculators
from jaxdraft.drafters.serving import OWN_ENDS, STAMP, ExportFormat, Serving
from jaxdraft.hub import CONFIG, FINGERPRINT
from jaxdraft.interop.target_names import public_name
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.describe import as_it_is_now
from jaxdraft.report.card import FOLDERS, shared_serving, tokens_to_serve, trained_ends
from jaxdraft.report.figures import (
    is_acceptance,
    is_shares,
    read_optional,
    read_settings,
    sets_in,
    sound_metrics,
    validation_in,
)
from jaxdraft.report.times import Times
from jaxdraft.runs.folder import DRAFTER, EVALUATION, PROFILE, REPORT, RUN, SETTINGS, VERSIONS
from jaxdraft.runs.metrics import Record

_MOST_POINTS = 300
_FOLDERS_ABOVE = re.compile(r"""(?<![^\s='"(])~?/(?:[^\s/'"]+/)+""")
_CHARTS = {
    "Loss": ("loss", "validation_loss"),
    "Validation acceptance length": ("validation_acceptance_length",),
    "Tokens a second": ("tokens_per_second",),
    "Row fill": ("fill",),
    "Share of time waiting for data": ("data_wait_share",),
    "Step size": ("lr",),
}


@dataclass(frozen=True)
class _Chart:
    """Points run from 0 to 1 on both axes."""

    title: str
    lines: dict[str, list[tuple[float, float]]]
    ticks: list[float]
    last_step: int


def write_report(run: Path, folder: Path | None = None) -> Path:
    """`folder` is where the page goes, beside the export and its evaluation if there are any."""
    folder = folder or run
    manifest, records = RUN.read(run), sound_metrics(run)
    steps = [record for record in records if "tokens" in record]
    validation = next(filter(None, map(validation_in, reversed(records))), None)
    evaluation, drafter = read_optional(folder / EVALUATION, is_acceptance), (folder / DRAFTER).absolute()
    exported = read_optional(drafter / CONFIG)
    format: ExportFormat = "speculators" if is_speculators(exported) else "hf"
    serving = _serving(manifest, run, drafter, exported, evaluation or validation)
    page = _template().render(
        name=folder.resolve().name,
        family=family_of(config_in_manifest(manifest)).title,
        target=serving.host.target.name.removeprefix("./"),
        steps=steps,
        validation=validation,
        validation_sets=sets_in(validation),
        evaluation=evaluation,
        charts=[chart for title, keys in _CHARTS.items() if (chart := _chart(title, keys, records))],
        times=Times.of(run, steps),
        duration=console.format_seconds,
        time_shares=read_optional(run / PROFILE / TIME_SHARES, is_shares),
        commands=[
            *([] if drafter.exists() else [_export_command(run, drafter)]),
            *serving.commands(format).values(),
        ],
        remarks=[FOLDERS, *serving.remarks(format), *serving.warnings(format)],
        settings=read_settings(run / SETTINGS),
        versions=read_optional(run / VERSIONS),
    )
    files.write_text(folder / REPORT, page)
    return folder / REPORT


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
    last_step = max(record["step"] for record in records)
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
    own = [*trained_ends(manifest), *exported.get(STAMP, {}).get(OWN_ENDS, ())]
    return shared_serving(config, target, drafter, tokens_to_serve(measured), own)


def _export_command(run: Path, drafter: Path) -> str:
    checkpoint, folder = (quoted(public_name(str(path.resolve()))) for path in (run, drafter))
    return f"jaxdraft export --checkpoint {checkpoint} --save-path {folder}"
