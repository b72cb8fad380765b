"""`jaxdraft speedup`: the table, the plot and the schedule. With no server to time, it loads no JAX."""

import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxdraft import console, files
from jaxdraft.config.speedup import SpeedupSettings
from jaxdraft.console import Result
from jaxdraft.decode.speedup import SCHEDULE_KEY, Speedups, recommend
from jaxdraft.report.charts import Chart, Line, Point, color

PLOT = "speedup.svg"
_TOLERANCE = 0.15  # of a prediction against its timing


def speedup(settings: SpeedupSettings) -> Result:
    settings.check_inputs()
    if not settings.needs_server:
        speedups = Speedups.supposing(settings, settings.given_step_ms())
        return _result(speedups, settings.out or files.cache_folder() / "speedups")
    from jaxdraft.jobs.sweep import sweep

    return _result(*sweep(settings))


def _result(speedups: Speedups, folder: Path, command: str | None = None) -> Result:
    """`command` serves the drafter as recommended."""
    advice, checks = recommend(speedups.rates, speedups), _checks(speedups)
    files.write_text(folder / PLOT, _chart(speedups).svg())
    figures: dict[str, Any] = {
        "speedup": _table(speedups, speedups.at),
        "schedule": speedups.schedule,
        "suggested_num_draft_tokens": advice.draft_tokens,
        "slows_down": not speedups.helps,
        "break_even": _table(speedups, speedups.break_even),
        "extrapolated": _table(speedups, speedups.is_extrapolated),
        "timed_draft_tokens": list(speedups.timed),
        "checks": checks,
        "step_ms": speedups.step_ms,
        "acceptance_rates": speedups.rates,
        "draft_cost": statistics.median(speedups.draft_costs.values()),
        "draft_cost_by_requests": speedups.draft_costs,
        "serving_command": command,
        "plot": str(folder / PLOT),
    }
    lines = [
        *_speedup_lines(speedups),
        "",
        "The acceptance length at which a drafter breaks even:",
        *_grid(speedups, lambda row, length: f"{speedups.break_even(row, length):.2f} "),
        "",
        *_inputs(speedups, figures["draft_cost"]),
        *_check_lines(checks),
        "",
        advice.text(),
        *_serving_lines(speedups, command),
        f"Plot: {folder / PLOT}",
    ]
    return Result(json.loads(json.dumps(figures)), console.Lines(*lines))


def _table(speedups: Speedups, cell: Callable[[int, int], Any]) -> dict[int, dict[int, Any]]:
    return {row: {length: cell(row, length) for length in speedups.lengths} for row in speedups.requests}


def _checks(speedups: Speedups) -> list[dict[str, Any]]:
    """The first length that was timed is the one that the cost is fitted on."""
    checks = []
    for length in list(speedups.timed)[1:]:
        for row, timed in speedups.timed[length].items():
            predicted = speedups.predicted(row, length)
            check = {"requests": row, "draft_tokens": length, "predicted": predicted, "timed": timed}
            checks.append(check | {"error": predicted / timed - 1})
    return checks


def _chart(speedups: Speedups) -> Chart:
    lines = []
    for number, length in enumerate(speedups.lengths):
        points = {row: Point(row, speedups.at(row, length)) for row in speedups.requests}
        within = [point for row, point in points.items() if not speedups.is_extrapolated(row, length)]
        label = f"k={length}, {'timed' if length in speedups.timed else 'predicted'}"
        lines += [
            Line("", [*points.values()], color(number), dashed=True),
            Line(label, within, color(number)),
        ]
    x_label = "requests in flight; dashed is beyond the timings"
    return Chart("Speed-up with k draft tokens", x_label, lines, level=("no drafter", 1.0), log_x=True)


def _grid(speedups: Speedups, cell: Callable[[int, int], str]) -> list[str]:
    header = "  requests" + "".join(f"{f'k={length} ':>9}" for length in speedups.lengths)
    cells = _table(speedups, cell).items()
    return [
        header,
        *(f"{row:>10}" + "".join(f"{text:>9}" for text in texts.values()) for row, texts in cells),
    ]


def _speedup_lines(speedups: Speedups) -> list[str]:
    def cell(row: int, length: int) -> str:
        best, beyond = ">" * (length == speedups.best(row)), speedups.is_extrapolated(row, length)
        return f"{best}{speedups.at(row, length):.2f}{'*' if beyond else ' '}"

    header, *rows = _grid(speedups, cell)
    slower = ("" if speedups.best(row) else " no drafter is best" for row in speedups.requests)
    timed = ", ".join(f"k={length}" for length in sorted(speedups.timed))
    lines = [
        "Speed-up of decoding with k draft tokens, by requests in flight. Prefill is not sped up.",
        header,
        *(row + remark for row, remark in zip(rows, slower, strict=True)),
        f"  > is the choice for each load. Timed: {timed}. Any other column is predicted."
        if timed
        else "  > is the choice for each load. All are predicted: no drafter was timed.",
    ]
    if any("*" in row for row in rows):
        span = f"{min(speedups.step_ms)} to {max(speedups.step_ms)}"
        lines.append(f"  * is extrapolated: it lies beyond the plain server's timings, of {span} requests.")
    return lines


def _inputs(speedups: Speedups, cost: float) -> list[str]:
    source = "Measured" if speedups.timed else "Supposed"
    step_ms = {row: round(ms, 2) for row, ms in speedups.step_ms.items()}
    rates = " ".join(f"{rate:.3g}" for rate in speedups.rates)
    return [
        f"Steps without a drafter: --step-ms '{json.dumps(step_ms)}'",
        f"{source}: acceptance rates of {rates}, a length of {1 + sum(speedups.rates):.2f}, and a cost of "
        f"{cost:.3f} for drafting a token.",
    ]


def _check_lines(checks: list[dict[str, Any]]) -> list[str]:
    lines = [
        "  k={draft_tokens}, {requests} in flight: predicted {predicted:.2f}, timed {timed:.2f} "
        "({error:+.0%})".format(**check)
        for check in checks
    ]
    if any(abs(check["error"]) > _TOLERANCE for check in checks):
        lines.append(
            f"  Some are off by over {_TOLERANCE:.0%}, so trust only the timed columns. "
            "--check-draft-tokens times more."
        )
    return ["Predictions against timings that they were not fitted on:", *lines] if checks else []


def _serving_lines(speedups: Speedups, command: str | None) -> list[str]:
    if not speedups.helps:
        return []
    if command:
        return ["Serve it like this:", f"  {command}"]
    keys = {
        "num_speculative_tokens": speedups.draft_tokens,
        SCHEDULE_KEY: speedups.schedule,
    }
    return ["For vLLM's --speculative-config:", f"  {json.dumps(keys)[1:-1]}"]
