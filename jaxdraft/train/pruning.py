"""Widens the pruned unroll when a drafter has more live drafts than `--ttt-keep` leaves room for."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxdraft.drafters.objective import Totals

# A step's totals are read while the next one runs. So that it does not matter whether a checkpoint came
# between, what they show always applies from the step after that.
_DELAY = 2
# Chunks differ, so a few drafts can be lost at any width. The shares of live drafts that steps lose beyond
# the tolerance add up, and at the limit the unroll widens.
_TOLERANCE, _LIMIT = 0.01, 0.05
_KEY = "pruning"


@dataclass
class Pruning:
    """It follows from the steps' totals alone, which every process has."""

    first: float  # `--ttt-keep`
    widenings: list[tuple[int, float]] = field(default_factory=list)  # each with its first step
    excess: float = 0.0

    @classmethod
    def resumed(cls, first: float, notes: dict[str, Any]) -> "Pruning":
        return cls(first, **notes.get(_KEY, {}))

    def notes(self) -> dict[str, Any]:
        """For the checkpoint of the last step that was seen."""
        return {_KEY: {"widenings": self.widenings, "excess": self.excess}}

    def keep_at(self, step: int) -> float:
        return max([self.first, *(keep for since, keep in self.widenings if since <= step)])

    def see(self, step: int, totals: Totals) -> None:
        keep = self.keep_at(step)
        if keep < self.keep_at(step + _DELAY):
            return
        self.excess = max(self.excess + _dropped_share(totals) - _TOLERANCE, 0)
        if self.excess > _LIMIT and keep < 1:
            self.widenings, self.excess = [*self.widenings, (step + _DELAY, _wider(keep, totals))], 0

    def figures(self, step: int, totals: Totals) -> dict[str, Any]:
        """For the metrics."""
        if self.first == 1:
            return {}
        return {
            "ttt_keep": self.keep_at(step),
            "trained_per_step": totals.trained.tolist(),
            "live_dropped_share": _dropped_share(totals),
        }


def _dropped_share(totals: Totals) -> float:
    return int(totals.live_dropped.sum()) / max(int(totals.live.sum()), 1)


def _wider(keep: float, totals: Totals) -> float:
    """Draft step k has room for `keep ** k`. Each width is a compilation, so they come in tenths."""
    overflow = totals.live[1:] / np.maximum(totals.live - totals.live_dropped, 1)[1:]
    needed = keep * (overflow ** (1 / np.arange(1, len(overflow) + 1))).max()
    return min(math.ceil(10 * needed) / 10, 1.0)
