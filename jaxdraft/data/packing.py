"""Planning which samples share a row, from a length index alone.

Positions here are those of the shifted sample: a sample of n tokens has n - 1, and position t is
supervised if token t + 1 is.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxdraft.data.dataset import SampleIndex

# Planning takes this many at a time, which keeps it in the cache and costs at most a row's space each.
_WINDOW = 16384


def seeded(*seed: int) -> np.random.RandomState:
    """For draws that a resume repeats. NumPy freezes these two classes' streams, but not `Generator`'s.

    Its permutations and uniform numbers are those of NumPy 2.6's `default_rng`, which stored runs used.
    """
    return np.random.RandomState(np.random.PCG64(seed))


@dataclass(frozen=True)
class Segments:
    """Spans of samples, each short enough for a row.

    A segment covers [start, stop), and trains on the targets in [own, stop). What lies before `own` is an
    overlap with the segment before, there for context.
    """

    sample: Int[np.ndarray, "segments"]
    start: Int[np.ndarray, "segments"]
    own: Int[np.ndarray, "segments"]
    stop: Int[np.ndarray, "segments"]
    targets: Int[np.ndarray, "segments steps"]  # how many count at each step of the unroll
    anchors: Int[np.ndarray, "segments"]  # an upper bound

    def __len__(self) -> int:
        return len(self.sample)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Segments":
        return Segments(*(column[chosen] for column in vars(self).values()))


@dataclass(frozen=True)
class RowPlan:
    """Rows in the order of training. Row r holds the segments numbered `order[bounds[r] : bounds[r + 1]]`."""

    segments: Segments
    order: Int[np.ndarray, "placed"]
    bounds: Int[np.ndarray, "rows+1"]
    lengths: Int[np.ndarray, "rows"]

    def __len__(self) -> int:
        return len(self.lengths)

    def row(self, number: int) -> Segments:
        return self.segments[self.order[self.bounds[number] : self.bounds[number + 1]]]

    def sums(self, per_segment: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_segment[self.order], self.bounds[:-1], dtype=np.int64)

    @property
    def tokens(self) -> Int[np.ndarray, "rows"]:
        return self.sums(self.segments.stop - self.segments.own)

    @property
    def targets(self) -> Int[np.ndarray, "rows steps"]:
        return self.sums(self.segments.targets)

    @property
    def anchors(self) -> Int[np.ndarray, "rows"]:
        return self.sums(self.segments.anchors)

    @property
    def fill(self) -> float:
        return float(self.tokens.sum() / self.lengths.sum())

    def select(self, rows: Int[np.ndarray, "chosen"]) -> "RowPlan":
        sizes = np.diff(self.bounds)[rows]
        bounds = np.concatenate([[0], np.cumsum(sizes)])
        positions = np.arange(bounds[-1]) + np.repeat(self.bounds[rows] - bounds[:-1], sizes)
        return RowPlan(self.segments, self.order[positions], bounds, self.lengths[rows])

    @staticmethod
    def join(plans: Sequence["RowPlan"]) -> "RowPlan":
        if len(plans) == 1:
            return plans[0]
        sizes = np.concatenate([[0], *(np.diff(plan.bounds) for plan in plans)])
        order, lengths = (np.concatenate([getattr(p, name) for p in plans]) for name in ("order", "lengths"))
        return RowPlan(plans[0].segments, order, np.cumsum(sizes), lengths)


def supervised_samples(index: SampleIndex) -> Int[np.ndarray, "chosen"]:
    """The samples that have a target. A first token has none, since nothing comes before it."""
    return np.flatnonzero(np.bincount(index.spans[index.spans[:, 2] > 1, 0]))


def cut_segments(
    index: SampleIndex, samples: Int[np.ndarray, "chosen"], row_length: int, steps: int, overlap: int
) -> Segments:
    """Cuts long samples from the end, where replies are, so they get most context. `samples` ascend."""
    parts, span_samples = [], np.ascontiguousarray(index.spans[:, 0])
    for window in _windows(samples):
        first, end = window[0], window[-1] + 1
        spans = index.spans[slice(*span_samples.searchsorted([first, end]))] - [first, 0, 0]
        part = _cut(SampleIndex(index.lengths[first:end], spans), window - first, row_length, steps, overlap)
        parts.append(vars(part) | {"sample": part.sample + first})
    return Segments(**{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def _windows(numbers: np.ndarray) -> list[np.ndarray]:
    return np.array_split(numbers, -(-len(numbers) // _WINDOW))


def _cut(index: SampleIndex, samples: np.ndarray, row_length: int, steps: int, overlap: int) -> Segments:
    lengths, stride = index.lengths[samples] - 1, row_length - overlap
    counts = 1 + np.maximum(0, -(-(lengths - row_length) // stride))
    sample = np.repeat(samples, counts)
    segments_after = np.repeat(np.cumsum(counts), counts) - 1 - np.arange(len(sample))
    stop = np.repeat(lengths, counts) - segments_after * stride
    start = np.maximum(stop - row_length, 0)
    own = np.where(start > 0, start + overlap, 0)

    # With all samples laid end to end, a count of supervised positions is a difference of two running totals.
    offsets = np.cumsum(index.lengths) - index.lengths
    span_starts, span_stops = (
        np.insert(index.spans[:, i] + offsets[index.spans[:, 0]], 0, 0) for i in (1, 2)
    )
    totals = np.cumsum(span_stops - span_starts)

    def before(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        token = offsets[sample] + 1 + np.minimum(position, stop)
        span = np.searchsorted(span_starts, token) - 1
        return totals[span] - np.maximum(span_stops[span] - token, 0), span

    (at_own, first_span), (at_stop, last_span) = before(own), before(stop)
    at_first = [at_own, *(before(np.maximum(own, start + k))[0] for k in range(1, steps))]
    targets = np.stack([(at_stop - count).astype(np.int32) for count in at_first], axis=1)
    spans = last_span - first_span + (own > 0)
    anchors = np.minimum(targets[:, 0] + (steps - 1) * spans, stop - start)
    return Segments(sample, start, own, stop, targets, anchors.astype(np.int32))


def pack(
    segments: Segments,
    chosen: Int[np.ndarray, "chosen"],
    row_length: int,
    max_segments: int | None,
    rng: np.random.RandomState,
) -> RowPlan:
    """Best fit, longest first. Lengths are blurred for the sort, so that each epoch has other rows."""
    all_sizes = (segments.stop - segments.start).astype(np.int32)
    orders, counts = [], [np.zeros(1, np.int64)]
    for window in _windows(rng.permutation(chosen)):
        sizes = all_sizes[window]
        longest_first = np.argsort(-sizes * rng.uniform(0.9, 1.1, len(window)), kind="stable")
        rows = _best_fit(sizes[longest_first].tolist(), row_length, max_segments)
        orders.append(window[longest_first[np.argsort(rows, kind="stable")]])
        counts.append(np.bincount(rows))
    bounds = np.cumsum(np.concatenate(counts))
    return RowPlan(segments, np.concatenate(orders), bounds, np.full(len(bounds) - 1, row_length))


def _best_fit(sizes: list[int], row_length: int, max_segments: int | None) -> Int[np.ndarray, "segments"]:
    """Gives each segment the row with the smallest gap that holds it."""
    gaps: list[int] = []  # distinct, ascending
    rows_with_gap: dict[int, list[int]] = defaultdict(list)
    held: list[int] = []
    rows = []
    for size in sizes:
        found = bisect.bisect_left(gaps, size)
        if found == len(gaps):
            gap, row = row_length, len(held)
            held.append(0)
        else:
            gap = gaps[found]
            row = rows_with_gap[gap].pop()
            if not rows_with_gap[gap]:
                del gaps[found]
        rows.append(row)
        held[row] += 1
        if (gap := gap - size) and held[row] != max_segments:
            if not rows_with_gap[gap]:
                bisect.insort(gaps, gap)
            rows_with_gap[gap].append(row)
    return np.array(rows)


def shuffle_rows(plan: RowPlan, group: int, rng: np.random.RandomState) -> RowPlan:
    """Shuffles groups of rows with similar anchor counts, because a step's devices wait for the slowest."""
    anchors = plan.anchors
    rows = rng.permutation(len(plan))
    whole, rest = np.split(rows, [len(rows) - len(rows) % group])
    groups = whole[np.argsort(anchors[whole], kind="stable")].reshape(-1, group)
    return plan.select(np.concatenate([rng.permutation(groups).ravel(), rest]))
