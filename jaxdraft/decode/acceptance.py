"""Acceptance, counted as vLLM counts it, from real decoding or from a replay over stored features."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special
from jaxtyping import Bool, Int

from jaxdraft import console
from jaxdraft.data.dataset import supervised_spans
from jaxdraft.errors import UserError

_SHORTEST_CONTEXT_BAND = 128

# Each prompt's category, or None, by the prompt's number.
Categories = Sequence[str | None] | Mapping[int, str | None] | None


@dataclass(frozen=True)
class Drafts:
    """One entry for each draft, which is one verifying pass of the target over one prompt."""

    prompt: Int[np.ndarray, "drafts"]  # the number of the prompt or sample
    context_length: Int[np.ndarray, "drafts"]  # the tokens that precede the draft
    accepted: Int[np.ndarray, "drafts"]

    @classmethod
    def of(cls, prompt: int, context_lengths: Any, accepted: Any) -> "Drafts":
        return cls(
            np.full(len(accepted), prompt, int), np.array(context_lengths, int), np.array(accepted, int)
        )

    @classmethod
    def join(cls, parts: Iterable["Drafts"]) -> "Drafts":
        columns = [(part.prompt, part.context_length, part.accepted) for part in (cls.of(0, [], []), *parts)]
        return cls(*map(np.concatenate, zip(*columns, strict=True)))

    def __len__(self) -> int:
        return len(self.accepted)

    def where(self, chosen: Bool[np.ndarray, "drafts"]) -> "Drafts":
        return Drafts(self.prompt[chosen], self.context_length[chosen], self.accepted[chosen])


@dataclass(frozen=True)
class Estimate:
    acceptance_length: float
    interval: tuple[float, float] | None  # 95%; None where one prompt is all there is
    num_drafts: int
    num_prompts: int

    def text(self) -> str:
        interval = " (95%: {:.3f} to {:.3f})".format(*self.interval) if self.interval else ""
        return f"{self.acceptance_length:.3f}{interval}, {self.num_drafts:,} drafts"


@dataclass(frozen=True)
class Acceptance(Estimate):
    accepted_per_position: tuple[int, ...]  # drafts whose first k+1 tokens were all accepted
    by_context_length: dict[str, Estimate]
    by_category: dict[str, Estimate]

    @property
    def rates(self) -> list[float]:
        return [count / self.num_drafts for count in self.accepted_per_position]

    def plain(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def text(self) -> str:
        shares = ", ".join(f"{rate:.1%}" for rate in self.rates)
        lines = [f"Acceptance length: {super().text()}", f"Accepted by draft position: {shares}"]
        for title, groups in (("context length", self.by_context_length), ("category", self.by_category)):
            if groups:
                lines += listed(f"By {title}", {name: group.text() for name, group in groups.items()})
        return console.Lines(*lines)


@dataclass(frozen=True)
class Difference:
    """Between two drafters. Prompts differ more than drafters do, so the interval pairs them by prompt."""

    difference: float  # the drafter's acceptance length less the baseline's
    difference_interval: tuple[float, float] | None  # 95%; None where one prompt is all there is

    def text(self) -> str:
        interval = self.difference_interval
        return f"{self.difference:+z.3f}" + (
            " (95%: {:+z.3f} to {:+z.3f})".format(*interval) if interval else ""
        )

    def verdict(self) -> str:
        if self.difference_interval is None:
            return "One prompt cannot tell which drafter is accepted more."
        low, high = self.difference_interval
        if low <= 0 <= high:
            return "These prompts do not tell the two drafters apart."
        return f"The drafter is accepted {'more' if low > 0 else 'less'} than the baseline."


def walk(
    hits: Bool[np.ndarray, "positions steps"],
    loss_mask: Bool[np.ndarray, "positions"],
    prompt: int = 0,
) -> Drafts:
    """Replays the engine over one shifted sample.

    Position t holds the token x[t+1], and `loss_mask[t]` says whether the target wrote it. `hits[t, k]` says
    that step k from position t gave the teacher's best token for the target at t+k.

    A reply's first token comes from the prompt's pass, so its position is the first to draft. Its last token
    ends the request, so that one never drafts. Features stop there too: steps beyond it count as misses.
    """
    runs = np.cumprod(hits, axis=1).sum(axis=1).tolist()
    context_lengths, accepted = [], []
    for position, stop in supervised_spans(loss_mask).tolist():
        while position < stop - 1:
            context_lengths.append(position + 2)
            accepted.append(min(runs[position], stop - position))
            position += accepted[-1] + 1
    return Drafts.of(prompt, context_lengths, accepted)


def summarize(drafts: Drafts, num_draft_tokens: int, categories: Categories = None) -> Acceptance:
    if not len(drafts):
        raise UserError(
            "No reply is longer than one token, so nothing was drafted. Use longer replies or other prompts."
        )
    counts = tuple(int((drafts.accepted > position).sum()) for position in range(num_draft_tokens))
    kinds = _by_category(drafts, categories)
    return Acceptance(
        **vars(_estimate(drafts, num_draft_tokens)),
        accepted_per_position=counts,
        by_context_length={name: _estimate(part, num_draft_tokens) for name, part in _bands(drafts)},
        by_category={name: _estimate(part, num_draft_tokens) for name, part in kinds.items()},
    )


def listed(title: str, figures: Mapping[str, str]) -> list[str]:
    rows = [(console.printable(name), text) for name, text in figures.items()]
    width = max(len(name) for name, _ in rows)
    return [f"{title}:", *(f"  {name:{width}}  {text}" for name, text in rows)]


def on_common_prompts(drafts: Drafts, baseline: Drafts) -> tuple[Drafts, Drafts]:
    return (
        drafts.where(np.isin(drafts.prompt, baseline.prompt)),
        baseline.where(np.isin(baseline.prompt, drafts.prompt)),
    )


def sums_by_prompt(drafts: Drafts) -> Int[np.ndarray, "3 prompts"]:
    """The prompts' numbers in order, each one's drafts, and its accepted tokens."""
    prompts, members, counts = np.unique(drafts.prompt, return_inverse=True, return_counts=True)
    return np.stack([prompts, counts, np.bincount(members, drafts.accepted).astype(int)])


def compare(drafts: Drafts, baseline: Drafts) -> Difference:
    """Both have the same prompts. The error is the jackknife's, which leaves a prompt out of both at once."""
    difference = float(drafts.accepted.mean() - baseline.accepted.mean())
    (prompts, *ours), (same, *theirs) = sums_by_prompt(drafts), sums_by_prompt(baseline)
    assert np.array_equal(prompts, same), "`on_common_prompts` sees to it"
    if len(prompts) == 1:
        return Difference(difference, None)
    without_each = _mean_without_each(*ours) - _mean_without_each(*theirs)
    # Prompts may agree by chance. The error is at least that of one token.
    error = max(np.sqrt((len(prompts) - 1) * without_each.var()), 1 / min(len(drafts), len(baseline)))
    margin = float(scipy.special.stdtrit(len(prompts) - 1, 0.975) * error)
    return Difference(difference, (difference - margin, difference + margin))


def compare_by_category(drafts: Drafts, baseline: Drafts, categories: Categories) -> dict[str, Difference]:
    theirs = _by_category(baseline, categories)
    return {name: compare(part, theirs[name]) for name, part in _by_category(drafts, categories).items()}


def _bands(drafts: Drafts) -> Iterable[tuple[str, Drafts]]:
    low, high = 0, _SHORTEST_CONTEXT_BAND
    while low <= drafts.context_length.max():
        if part := drafts.where((low <= drafts.context_length) & (drafts.context_length < high)):
            yield f"{low}-{high - 1}", part
        low, high = high, 2 * high


def _by_category(drafts: Drafts, categories: Categories) -> dict[str, Drafts]:
    members: dict[str, list[int]] = {}
    for prompt in np.unique(drafts.prompt).tolist():
        if categories and (category := categories[prompt]):
            members.setdefault(category, []).append(prompt)
    return {name: drafts.where(np.isin(drafts.prompt, members[name])) for name in sorted(members)}


def _estimate(drafts: Drafts, num_draft_tokens: int) -> Estimate:
    """The drafts of one prompt are alike, so the error is that of a ratio of sums over prompts."""
    mean = float(drafts.accepted.mean())
    residuals = np.bincount(np.unique(drafts.prompt, return_inverse=True)[1], drafts.accepted - mean)
    prompts, interval = len(residuals), None
    if prompts > 1:
        between_prompts = (residuals**2).sum() * prompts / (prompts - 1)
        # Prompts may agree by chance. The error is at least that of independent drafts, and of one token.
        error = np.sqrt(max(between_prompts, ((drafts.accepted - mean) ** 2).sum(), 1)) / len(drafts)
        margin = float(scipy.special.stdtrit(prompts - 1, 0.975) * error)
        interval = (1 + max(mean - margin, 0.0), 1 + min(mean + margin, float(num_draft_tokens)))
    return Estimate(1 + mean, interval, len(drafts), prompts)


def _mean_without_each(counts: np.ndarray, accepted: np.ndarray) -> np.ndarray:
    return (accepted.sum() - accepted) / (counts.sum() - counts)
