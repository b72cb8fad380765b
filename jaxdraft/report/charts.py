"""Line charts, as SVG that stands alone or in a page."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from jaxdraft.report.templates import render

_COLORS = ("#3b78d8", "#e07b1a", "#2e9e5b", "#d1434f", "#8d63c9", "#1aa5b5", "#b08d1a", "#d462b0")
GREY = "#7c828c"
_MOST_TICKS, _BARS_ACROSS = 6, 70


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float, float] | None = None  # of y


@dataclass(frozen=True)
class Line:
    label: str  # for the legend, which leaves out an empty one
    points: Sequence[Point]
    color: str = _COLORS[0]
    dashed: bool = False  # with hollow points


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    lines: Sequence[Line]  # with at least one point between them
    level: tuple[str, float] | None = None  # a label, and the height of a dashed line across the chart
    lowest: float | None = None  # of the y axis, which otherwise fits the points
    log_x: bool = False

    def svg(self) -> str:
        points = [point for line in self.lines for point in line.points]
        xs = [point.x for point in points]
        ys = [y for point in points for y in (point.y, *(point.interval or ()))]
        ys += [y for y in (self.lowest, self.level and self.level[1]) if y is not None]
        x_axis = _Axis.logarithmic(xs) if self.log_x else _Axis.linear([0, 1, *xs])
        axes = {"x_axis": x_axis, "y_axis": _Axis.linear(ys)}
        return render("chart.svg", chart=self, shifts=self._shifts(x_axis), grey=GREY, **axes)

    def _shifts(self, x_axis: "_Axis") -> dict[tuple[int, float], float]:
        """By line and x, the bars' widths by which a point moves aside, so that no bar hides another."""
        crowds: dict[int, list[tuple[int, float]]] = {}
        for number, line in enumerate(self.lines):
            for point in (point for point in line.points if point.interval):
                crowds.setdefault(round(_BARS_ACROSS * x_axis.share(point.x)), []).append((number, point.x))
        return {key: n - (len(crowd) - 1) / 2 for crowd in crowds.values() for n, key in enumerate(crowd)}


def color(number: int) -> str:
    return _COLORS[number % len(_COLORS)]


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]  # round values, which span all others
    log: bool = False

    @classmethod
    def linear(cls, values: list[float]) -> Self:
        low, high = min(values), max(values)
        high = high if high > low else low + 1
        gaps = _round_values((high - low) / _MOST_TICKS, 10 * (high - low))
        spans = ((gap, math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)) for gap in gaps)
        gap, first, last = next(span for span in spans if span[2] - span[1] < _MOST_TICKS)
        return cls([gap * number for number in range(first, max(last, first + 1) + 1)])

    @classmethod
    def logarithmic(cls, values: list[float]) -> Self:
        if 1 < len(set(values)) <= _MOST_TICKS + 2 and all(math.log2(value) in range(10) for value in values):
            return cls(sorted(set(values)), log=True)  # Numbers of requests.
        ticks = _round_values(min(values), max(values) + (min(values) == max(values)))
        if len(ticks) > _MOST_TICKS + 2:
            powers = range(math.floor(math.log10(ticks[0])), math.ceil(math.log10(ticks[-1])) + 1)
            ticks = [10**power for power in powers]
        return cls(ticks, log=True)

    def share(self, value: float) -> float:
        """From 0 at the first tick to 1 at the last."""
        low, at, high = map(math.log if self.log else float, (self.ticks[0], value, self.ticks[-1]))
        return (at - low) / (high - low)

    @staticmethod
    def label(tick: float) -> str:
        for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
            if tick >= size:
                return f"{tick / size:g}{suffix}"
        return f"{tick:g}"


def _round_values(low: float, high: float) -> list[float]:
    """Of 1, 2, 5, 10, 20..., from the last that is at most `low` to the first that is at least `high`."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    pairs = itertools.pairwise(digit * 10.0**power for power in powers for digit in (1, 2, 5))
    return sorted({value for pair in pairs if pair[1] > low and pair[0] < high for value in pair})
