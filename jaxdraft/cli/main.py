"""Runs a command's job, and prints its result. A job loads only when it runs, which keeps `--help` quick.

The `jaxdraft` command: flags to a job, and errors to exit codes.
"""

import io
import json
import os
import sys
from collections.abc import Sequence

import jaxdraft.jobs  # noqa: F401  (it sets the process up before JAX loads)
from jaxdraft import console
from jaxdraft.config.arguments import parse_command
from jaxdraft.config.commands import (
    EvalSettings,
    ExportSettings,
    ExtractSettings,
    GpuCheckSettings,
    InspectSettings,
    PlanSettings,
    PrepareSettings,
    ReportSettings,
    RunSettings,
)
from jaxdraft.config.fields import Settings
from jaxdraft.config.target import ResultSettings
from jaxdraft.config.training import BstSettings, TrainSettings
from jaxdraft.console import Result
from jaxdraft.errors import UserError
from jaxdraft.runs.folder import DRAFTER, REPORT


def carry_out(settings: Settings) -> int:
    """Returns the exit code."""
    # `run` has the settings of `prepare` among its own, so it comes first.
    match settings:
        case RunSettings():
            from jaxdraft.pipeline.run import run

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
            from jaxdraft.jobs.inspect import show

            show(settings)
        case PlanSettings():
            from jaxdraft.pipeline.plan import plan

            _keep_off_the_gpus()
            _print(plan(settings), settings)
        case TrainSettings():
            from jaxdraft.jobs.train import train

            console.result(train(settings))
        case BstSettings():
            from jaxdraft.train.bst import bst

            _print(bst(settings), settings)
        case ExportSettings():
            from jaxdraft.jobs.export import export

            _keep_off_the_gpus()
            console.result(export(settings))
        case EvalSettings():
            from jaxdraft.jobs.evaluate import evaluate

            _print(evaluate(settings), settings)
        case ReportSettings():
            from jaxdraft.report.page import report

            console.result(report(settings))
        case GpuCheckSettings():
            from jaxdraft.gpu_check.check import gpu_check

            parts, text = gpu_check(settings)
            console.result(console.Lines(*text.split("\n")))
            return 0 if all(part["ok"] for part in parts.values()) else 1
    return 0


def _print(result: Result, settings: ResultSettings) -> None:
    console.result(json.dumps(result.figures) if settings.json else console.Lines(*result.text.split("\n")))


def _keep_off_the_gpus() -> None:
    """They may be absent, or busy with the run in question."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return carry_out(parse_command(sys.argv[1:] if arguments is None else arguments)[1])
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print(f"error: {console.message_of(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(console.message_of(interrupt) or "Interrupted.", file=sys.stderr)
        return 130
    return 0
