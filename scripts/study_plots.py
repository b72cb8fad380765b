"""The study's plots. Each shows the validation loss above the acceptance length."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from study_runs import Result

_METRICS = {"loss": "Validation loss", "acceptance_length": "Acceptance length"}
_NAMES = {"adamw": "AdamW", "muon": "Muon", "scion": "Scion"}
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "study",  # The same results give the same file.
}


def draw(results: dict[str, Result], parts: dict[str, dict[str, Result]], folder: Path) -> None:
    with _figure(folder / "optimizers.svg", 2) as rows:
        scion = parts["optimizers"]["scion"]["settings"]
        for metric, (by_lr, by_radius) in rows.items():
            for name, best in parts["optimizers"].items():
                _curve(by_lr, _varying(results, best["settings"], "lr"), metric, _NAMES[name])
            # The radius was tuned first, at the step size that the search began with.
            first = next(r["settings"] for r in results.values() if r["settings"]["optimizer"] == "scion")
            radii = _varying(results, scion | {"lr": first["lr"]}, "scion_matrix_radius")
            _curve(by_radius, radii, metric, "Scion", color="C2")
        by_lr.set_xlabel("Peak step size")
        by_radius.set_xlabel("Scion's radius for matrices")
        by_lr.legend(frameon=False)

    with _figure(folder / "batch.svg", 1) as rows:
        for metric, (axes,) in rows.items():
            _curve(axes, {r["tokens_per_step"]: r for r in parts["batches"].values()}, metric, "One seed")
            others = [result for name, result in parts["seeds"].items() if name != "base"]
            points = zip(*((r["tokens_per_step"], r[metric]) for r in others), strict=True)
            axes.plot(*points, "x", color="C1", label="Other seeds")
        axes.set_xlabel("Supervised tokens a step")
        axes.legend(frameon=False)

    with _figure(folder / "transfer.svg", 2) as rows:
        for metric, columns in rows.items():
            for axes, part, pilot in zip(columns, ("transfer", "narrow"), ("full", "narrow"), strict=True):
                values = [result[metric] for result in parts[part].values()]
                axes.plot(list(parts[part]), values, "o")
                for place, value in enumerate(values):
                    axes.annotate(f"{value:.3f}", (place, value), (6, -3), textcoords="offset points")
                axes.margins(0.25)
                axes.set_xlabel(f"From the {pilot} pilot")
                axes.label_outer()


@contextmanager
def _figure(path: Path, columns: int) -> Iterator[dict[str, Any]]:
    """Yields each metric's row of axes."""
    with mpl.rc_context(_STYLE):
        figure = Figure((2.5 + 2.5 * columns, 4.4), layout="constrained")
        grid = figure.subplots(len(_METRICS), columns, sharex="col", sharey="row", squeeze=False)
        for row, label in zip(grid, _METRICS.values(), strict=True):
            row[0].set_ylabel(label)
        yield dict(zip(_METRICS, grid, strict=True))
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _varying(results: dict[str, Result], settings: dict[str, Any], key: str) -> dict[float, Result]:
    """The pilot runs that differ from `settings` in this key alone, by its value."""
    pilots = (result for result in results.values() if result["data"] == "pilot")
    return {r["settings"][key]: r for r in pilots if r["settings"] | {key: 0} == settings | {key: 0}}


def _curve(axes: Any, points: dict[float, Result], metric: str, label: str, **style: Any) -> None:
    places = sorted(points)
    axes.semilogx(places, [points[place][metric] for place in places], "o-", label=label, **style)
    axes.xaxis.set_major_locator(mpl.ticker.LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
