"""How often each token id is supervised in a whole data set, which the draft vocabulary is made from.

Whether two sets of hidden states are the same, told from their projections on a few fixed directions.
"""

import base64
import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Counts as Counts
from jaxdraft.data.dataset import Dataset, Example, Sample

_LARGEST_VOCABULARY = 1 << 22


Counted = Dataset


class Tally:
    def __init__(self) -> None:
        self._counts = np.zeros(0, np.int64)
        self._possible = True

    def add(self, sample: Sample) -> None:
        size = int(sample.token_ids.max(initial=0)) + 1
        if size > _LARGEST_VOCABULARY or sample.token_ids.min(initial=0) < 0:
            self._possible = False  # A count by samples will name this one.
            return
        if size > len(self._counts):
            self._counts = np.pad(self._counts, (0, size - len(self._counts)))
        np.add.at(self._counts, sample.token_ids[np.asarray(sample.loss_mask, bool)], 1)

    def table(self) -> Int[np.ndarray, "seen 2"]:
        """Each supervised id with its count, and the largest id."""
        if not (self._possible and len(self._counts)):
            return np.zeros((0, 2), np.int64)
        ids = np.union1d(np.flatnonzero(self._counts), [len(self._counts) - 1])
        return np.stack([ids, self._counts[ids]], axis=1)


def counts_of(table: Int[np.ndarray, "seen 2"]) -> Counts:
    counts = np.zeros(table[:, 0].max(initial=-1) + 1, np.int64)
    counts[table[:, 0]] = table[:, 1]
    return counts


States = Float[np.ndarray, "tokens states width"]

PROBE_DIRECTIONS = 32
# Of a state's length. docs/server.md has the figures behind this limit.
MOST_DIFFERENCE = 0.1


def states_of(example: Example) -> States:
    return np.concatenate([example.aux_states, example.last_state[:, None]], axis=1).astype(np.float32)


def project(states: States, name: bytes, count: int) -> States:
    """On the `count` directions that `name` stands for. Stored sketches depend on both."""
    bits = np.frombuffer(hashlib.shake_128(name).digest(states.shape[-1] * count), np.uint8) & 1
    with np.errstate(invalid="ignore", over="ignore"):
        return states @ (bits.astype(np.float32).reshape(-1, count) * 2 - 1)


def probe_as_text(sketch: States) -> str:
    return base64.b64encode(sketch.astype(BFLOAT16).tobytes()).decode()


def probe_from_text(text: str, num_boundaries: int) -> States:
    return np.frombuffer(base64.b64decode(text), BFLOAT16).reshape(-1, num_boundaries + 1, PROBE_DIRECTIONS)


def difference(
    before: States, now: States, boundaries: Sequence[int], most: float = MOST_DIFFERENCE
) -> str | None:
    """How they differ, if by more than `most`. A state that is NaN `before` is not known.

    The median token speaks for a boundary, since rounding can send a few tokens to other experts.
    """
    if before.shape != now.shape:
        return "their number differs"
    found = []
    for column, name in enumerate([*(f"at boundary {number}" for number in boundaries), "in the last state"]):
        known = np.isfinite(before[:, column].astype(np.float64)).all(axis=1)
        old, new = (states[known, column].astype(np.float64) for states in (before, now))
        errors = np.linalg.norm(new - old, axis=1) / (np.linalg.norm(old, axis=1) + 1e-30)
        if known.any() and (error := np.median(np.where(np.isnan(errors), np.inf, errors))) > most:
            found.append(f"{error:.0%} {name}")
    return f"they differ by {', '.join(found)}" if found else None
