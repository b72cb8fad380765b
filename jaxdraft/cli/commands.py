"""Runs a command's job, and prints its result. A job loads only when it runs, which keeps `--help` quick."""

import json

from jaxdraft import console
from jaxdraft.config.bst import BstSettings
from jaxdraft.config.common import ResultSettings
from jaxdraft.config.declare import Settings
from jaxdraft.config.evaluate import EvalSettings
from jaxdraft.config.export import ExportSettings
from jaxdraft.config.extract import ExtractSettings
from jaxdraft.config.gpu_check import GpuCheckSettings
from jaxdraft.config.plan import PlanSettings
from jaxdraft.config.prepare import InspectSettings, PrepareSettings
from jaxdraft.config.run import ReportSettings, RunSettings
from jaxdraft.config.train import TrainSettings
from jaxdraft.jobs.result import Result
from jaxdraft.runs.folder import DRAFTER, REPORT


def carry_out(settings: Settings) -> int:
    """Returns the exit code."""
    # `run` has the settings of `prepare` among its own, so it comes first.
    match settings:
        case RunSettings():
            from jaxdraft.jobs.run import run

            made = run(settings, console.result)
            if settings.stop_after:
                console.result(f"{made} is ready. Run the command again without --stop-after to go on.")
            elif made.name == DRAFTER:
                console.result(console.Lines(f"Drafter: {made}", f"Report: {settings.save_path / REPORT}"))
        case PrepareSettings():
            from jaxdraft.jobs.prepare import prepare

            counts = prepare(settings)
            console.result(
                f"{settings.save_path}: {counts['samples']:,} samples from {counts['conversations']:,} "
                f"conversations, {counts['tokens']:,} tokens, {counts['supervised_tokens']:,} supervised"
            )
        case ExtractSettings():
            from jaxdraft.jobs.extract import extract

            samples, tokens = extract(settings)
            console.result(f"{settings.save_path}: features of {samples:,} samples, {tokens:,} tokens")
        case InspectSettings():
            from jaxdraft.cli.inspect import show

            show(settings)
        case PlanSettings():
            from jaxdraft.jobs.plan import plan

            _keep_off_the_cards()
            _print(plan(settings), settings)
        case TrainSettings():
            from jaxdraft.jobs.train import train

            console.result(train(settings))
        case BstSettings():
            from jaxdraft.jobs.bst import bst

            _print(bst(settings), settings)
        case ExportSettings():
            from jaxdraft.jobs.export import export

            _keep_off_the_cards()
            console.result(export(settings))
        case EvalSettings():
            from jaxdraft.jobs.evaluate import evaluate

            _print(evaluate(settings), settings)
        case ReportSettings():
            from jaxdraft.jobs.report import report

            console.result(report(settings))
        case GpuCheckSettings():
            from jaxdraft.jobs.gpu_check.check import gpu_check

            parts, text = gpu_check(settings)
            console.result(console.Lines(*text.split("\n")))
            return 0 if all(part["ok"] for part in parts.values()) else 1
    return 0


def _print(result: Result, settings: ResultSettings) -> None:
    console.result(json.dumps(result.figures) if settings.json else console.Lines(*result.text.split("\n")))


def _keep_off_the_cards() -> None:
    """They may be absent, or busy with the run in question."""
    import jax

    jax.config.update("jax_platforms", "cpu")
