"""How much faster a server decodes with a drafter, and the number of draft tokens that jaxdraft recommends.

Verifying is not free: on a mixture of experts, each further token wakes further experts. So a step that
verifies k draft tokens for each of C requests is taken to cost what a plain step of C (k + 1) requests does:

    speed-up(C, k) = L(k) T(C) / (T(C (k + 1)) (1 + d k))

L is the acceptance length, T the time of a step without a drafter, and d what drafting one token adds.
"""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from jaxdraft.config.commands import DRAFT_TOKEN_COST
from jaxdraft.config.speedup import SpeedupSettings

SCHEDULE_KEY = "num_speculative_tokens_per_batch_size"  # in vLLM's speculative config
_USUAL_DRAFT_TOKENS = 3
# The model is no better than this, so a smaller predicted gain is not worth a server's start to confirm it.
_DOUBT = 1.03

ByRequests = Mapping[int, float]
Schedule = list[tuple[int, int, int]]  # vLLM's: the fewest and the most requests, and their draft tokens


@dataclass(frozen=True)
class Speedups:
    """Of decoding alone, on one server. The table has a row for each number of requests in `draft_costs`."""

    step_ms: ByRequests  # T
    rates: tuple[float, ...]  # the shares of drafts whose first 1, 2... tokens are all accepted
    draft_costs: ByRequests  # d
    block: int | None = None  # the one length that a block drafter is served at
    timed: Mapping[int, ByRequests] = field(default_factory=dict)  # speed-ups, by draft tokens
    follows_schedule: bool = True  # whether the engine can

    @classmethod
    def supposing(cls, settings: SpeedupSettings, step_ms: ByRequests, rows: Sequence[int] = ()) -> Self:
        """For a drafter with the given acceptance and cost."""
        costs = dict.fromkeys(rows or settings.concurrencies or step_ms, settings.draft_cost or 0.0)
        return cls(step_ms, settings.acceptance_rates[: settings.num_draft_tokens], costs)

    @property
    def requests(self) -> list[int]:
        return sorted(self.draft_costs)

    @property
    def lengths(self) -> Sequence[int]:
        return [self.block] if self.block else range(1, len(self.rates) + 1)

    def break_even(self, requests: int, draft_tokens: int) -> float:
        """The acceptance length at which the drafter gains nothing."""
        cost, fitted = self.draft_costs[requests], len(self.rates)
        if cost >= 0:
            return _verifying(self.step_ms, requests, draft_tokens) * (1 + cost * draft_tokens)
        # Drafting takes no time away. Verifying was cheaper than T says, and is so at every length.
        expected = _verifying(self.step_ms, requests, fitted)
        if (found := expected * (1 + cost * fitted)) <= 1:
            return 1.0
        return 1 + (_verifying(self.step_ms, requests, draft_tokens) - 1) * (found - 1) / (expected - 1)

    def predicted(self, requests: int, draft_tokens: int) -> float:
        return acceptance_length(self.rates[:draft_tokens]) / self.break_even(requests, draft_tokens)

    def at(self, requests: int, draft_tokens: int) -> float:
        timed = self.timed.get(draft_tokens)
        return timed[requests] if timed else self.predicted(requests, draft_tokens)

    def is_extrapolated(self, requests: int, draft_tokens: int) -> bool:
        """A timed length rests only on the plain step of its own row."""
        most = requests if draft_tokens in self.timed else requests * (draft_tokens + 1)
        return requests < min(self.step_ms) or most > max(self.step_ms)

    def best(self, requests: int) -> int:
        """The fastest number of draft tokens, or 0 if plain decoding is faster."""
        best = max(self.lengths, key=lambda length: self._trusted(requests, length))
        return best if self._trusted(requests, best) > 1 else 0

    @property
    def schedule(self) -> Schedule:
        """A row holds up to the geometric middle between it and the next. vLLM carries the last one on."""
        rows, schedule = self.requests, Schedule()
        ends = [*(math.isqrt(row * following) for row, following in itertools.pairwise(rows)), rows[-1]]
        for draft_tokens, group in itertools.groupby(zip(rows, ends, strict=True), lambda r: self.best(r[0])):
            schedule.append((schedule[-1][1] + 1 if schedule else 1, max(group)[1], draft_tokens))
        return schedule

    @property
    def helps(self) -> bool:
        return any(map(self.best, self.requests))

    @property
    def draft_tokens(self) -> int:
        """The most in the schedule, which vLLM must be started with; or else the best on the whole."""
        if self.helps and self.follows_schedule:
            return max(map(self.best, self.requests))
        return max(self.lengths, key=lambda k: math.prod(self._trusted(row, k) for row in self.requests))

    def _trusted(self, requests: int, draft_tokens: int) -> float:
        doubted = self.timed and draft_tokens not in self.timed
        return self.at(requests, draft_tokens) / (_DOUBT if doubted else 1)


@dataclass(frozen=True)
class Recommendation:
    """What `eval`, `speedup`, the card, the report and every serving command say."""

    draft_tokens: int
    reason: str
    speedups: Speedups | None = None
    assumed_cost: float | None = None

    @property
    def schedule(self) -> Schedule | None:
        """None if the engine is to draft the same number of tokens under any load."""
        schedule = self.speedups.schedule if self.speedups and self.speedups.follows_schedule else []
        return schedule if len(schedule) > 1 else None

    def plain(self) -> dict[str, Any]:
        return {
            "suggested_num_draft_tokens": self.draft_tokens,
            "assumed_draft_token_cost": self.assumed_cost,
        }

    def text(self) -> str:
        return f"Suggested draft tokens: {self.draft_tokens}. {self.reason}"


def recommend(
    rates: Sequence[float],
    speedups: Speedups | None = None,
    block: int | None = None,
    assumed_cost: float = DRAFT_TOKEN_COST,
) -> Recommendation:
    """From a server's `speedups` if there are any, and else from the `rates`, which may be empty."""
    if speedups:
        return Recommendation(speedups.draft_tokens, _verdict(speedups), speedups)
    untimed = "No server was timed with this drafter: `jaxdraft speedup` does that."
    if block:
        return Recommendation(block, f"That is the whole block. {untimed}")
    if not rates:
        return Recommendation(_USUAL_DRAFT_TOKENS, f"That is the usual number. {untimed}")
    best = max(range(1, len(rates) + 1), key=lambda length: assumed_speedup(rates[:length], assumed_cost))
    reason = (
        f"That is the best of up to {len(rates)}, if each is assumed to cost {100 * assumed_cost:g}% of a "
        f"pass of the target. {untimed}"
    )
    return Recommendation(best, reason, assumed_cost=assumed_cost)


def acceptance_length(rates: Sequence[float]) -> float:
    return 1 + sum(rates)


def assumed_speedup(rates: Sequence[float], cost: float) -> float:
    """With no timings, one `cost` stands for drafting a token and for verifying it. It only ranks drafts."""
    return acceptance_length(rates) / (1 + cost * len(rates))


def fit_draft_costs(step_ms: ByRequests, drafting_ms: ByRequests, draft_tokens: int) -> dict[int, float]:
    """d, from the times of steps with so many draft tokens. It is negative where verifying a token costs
    less than serving one more request, as with long contexts."""
    costs = {}
    for requests, ms in drafting_ms.items():
        verifying_ms = interpolate(step_ms, requests) * _verifying(step_ms, requests, draft_tokens)
        costs[requests] = (ms / verifying_ms - 1) / draft_tokens
    return costs


def interpolate(step_ms: ByRequests, requests: int) -> float:
    """In logarithms. Beyond two or more timings the nearest slope goes on, unless it falls."""
    timed = sorted(step_ms)
    index = min(max(bisect.bisect_left(timed, requests), 1), len(timed) - 1)
    low, high = timed[index - 1], timed[index]
    slope = math.log(step_ms[high] / step_ms[low]) / math.log(high / low)
    nearest = high if requests > high else low
    return step_ms[nearest] * (requests / nearest) ** (slope if low <= requests <= high else max(slope, 0))


def _verifying(step_ms: ByRequests, requests: int, draft_tokens: int) -> float:
    """In plain steps, of which it takes at least one, however noisy the timings are."""
    return max(interpolate(step_ms, requests * (draft_tokens + 1)) / interpolate(step_ms, requests), 1.0)


def _verdict(speedups: Speedups) -> str:
    length = speedups.draft_tokens
    rows = [row for row in speedups.requests if not speedups.is_extrapolated(row, length)]
    source = "timed" if length in speedups.timed else "predicted" if rows else "extrapolated"
    ends = sorted({extreme(rows or speedups.requests) for extreme in (min, max)})
    speeds = ", and ".join(f"{speedups.at(row, length):.2f} at {row}" for row in ends)
    sentences = [f"The {source} speed-up of decoding with that many is {speeds} in flight."]
    if not speedups.helps:
        sentences.append("This drafter slows the server down: serve without it.")
    elif slowed := [str(row) for row in speedups.requests if not speedups.best(row)]:
        sentences.append(f"Any draft slows the server down with {', '.join(slowed)} in flight.")
    if speedups.follows_schedule and len(speedups.schedule) > 1:
        sentences.append("vLLM's schedule drafts fewer wherever that is faster.")
    return " ".join(sentences)
