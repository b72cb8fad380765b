"""One self-contained HTML page on a run, finished or not."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxdraft import console, files, timing
from jaxdraft.devices.profiler import TIME_SHARES
from jaxdraft.drafters.engines import OWN_WEIGHTS, STAMP, quoted
from jaxdraft.drafters.families import config_in_manifest
from jaxdraft.drafters.hf import format_of
from jaxdraft.errors import UserError
from jaxdraft.export.names import public_name
from jaxdraft.hub import CONFIG, FINGERPRINT
from jaxdraft.models.architecture import TargetConfig, as_it_is_now
from jaxdraft.report import card, records
from jaxdraft.report.charts import Chart, Line, Point, color
from jaxdraft.report.comparison import paired_point
from jaxdraft.report.templates import render
from jaxdraft.runs import results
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
)
from jaxdraft.runs.logs import Record
from jaxdraft.runs.results import Score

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
_MOST_POINTS = 300
_ACCEPTANCE = "Validation acceptance length"
# By title, the metrics that a chart draws and their labels.
_CHARTS = {
    "Loss": {"loss": "training", "validation_loss": "validation"},
    "Tokens a second": {"tokens_per_second": ""},
    "Row fill": {"fill": ""},
    "Share of time waiting for data": {"data_wait_share": ""},
    "Learning rate": {"lr": ""},
}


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


def write_report(
    run: Path,
    folder: Path | None = None,
    page: Path | None = None,
    weights: Callable[[int | None], Mapping[str, Any]] = lambda step: {},
) -> Path:
    """`folder` holds the export and its evaluation, if there are any, and by default gets the page.
    `weights` gives those of a step, by which a server's timings are found."""
    folder = folder or run
    manifest, metrics = RUN.read(run), records.sound_metrics(run)
    steps, validations = [record for record in metrics if "tokens" in record], records.validations_in(metrics)
    scores = list(results.read_scores(run).values())
    exported_by = results.last_unless_worse if folder == run else results.best  # `export`, or else `run`
    validation = records.validation_of(exported_by(scores), validations)
    step = validation["step"] if validation else None
    evaluation, drafter = records.read_evaluation(folder / EVALUATION), (folder / DRAFTER).absolute()
    exported, config = records.read_json(drafter / CONFIG), config_in_manifest(manifest)
    target = as_it_is_now(TargetConfig.from_stored(manifest["target"]), run, manifest.get(FINGERPRINT, ""))
    figures, format = evaluation or validation, format_of(exported)
    measured = card.Measured.of(figures) if figures else None
    advice = card.advice_for(config, target, lambda: weights(step), measured)
    own = [*card.trained_weights(manifest), *exported.get(STAMP, {}).get(OWN_WEIGHTS, ())]
    serving = card.shared_serving(config, target, drafter, advice, own)
    text = render(
        "run.html",
        name=folder.resolve().name,
        family=config.title,
        target=serving.host.target.name.removeprefix("./"),
        history=list(card.history_of(run, step)),
        verdict=results.against_start(run, step or None),
        steps=steps,
        validation=validation,
        validation_sets=records.sets_in(validation),
        evaluation=evaluation,
        charts=[*_acceptance_charts(results.read_start(run), scores, validations), *_metric_charts(metrics)],
        times=Times.of(run, steps),
        duration=console.format_seconds,
        time_shares=records.read_shares(run / PROFILE / TIME_SHARES),
        advice=advice.text(),
        speeds=card.speed_table(advice),
        commands=[
            *([] if drafter.exists() else [_export_command(run, drafter)]),
            *serving.commands(format).values(),
        ],
        remarks=[card.FOLDERS, *serving.remarks(format), *serving.warnings(format)],
        settings=records.read_settings(run / SETTINGS),
        versions=records.read_json(run / VERSIONS),
    )
    files.write_text(page := page or folder / REPORT, text)
    return page


def _acceptance_charts(
    start: Score | None, scores: list[Score], validations: list[Record]
) -> Iterator[Chart]:
    """A fine-tune's has its start, and the intervals of the differences from it."""
    if start and scores:
        paired = [
            paired_point(each.step, each, each.against(start) if each.step else None) for each in scores
        ]
        yield Chart(_ACCEPTANCE, "step", [Line("", paired, color(1))], ("start", start.acceptance_length))
    elif points := [Point(found["step"], found["acceptance_length"]) for found in validations]:
        yield Chart(_ACCEPTANCE, "step", [Line("", points, color(1))], lowest=1)


def _metric_charts(metrics: list[Record]) -> Iterator[Chart]:
    for title, labels in _CHARTS.items():
        lines = [Line(labels[key], _smoothed(metrics, key), color(n)) for n, key in enumerate(labels)]
        if drawn := [line for line in lines if line.points]:
            yield Chart(title, "step", drawn, lowest=0)


def _smoothed(metrics: list[Record], key: str) -> list[Point]:
    points = [(record["step"], record[key]) for record in metrics if record.get(key) is not None]
    parts = np.array_split(np.array(points, float), _MOST_POINTS)
    return [Point(*part.mean(0).tolist()) for part in parts if len(part)]


def _export_command(run: Path, drafter: Path) -> str:
    checkpoint, folder = (quoted(public_name(str(path.resolve()))) for path in (run, drafter))
    return f"jaxdraft export --checkpoint {checkpoint} --save-path {folder}"
