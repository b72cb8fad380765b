"""Whether two sets of hidden states are the same, told from their projections on a few fixed directions."""

import base64
import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example

States = Float[np.ndarray, "tokens states width"]

PROBE_DIRECTIONS = 32
# Of a state's length. The manual has the figures behind this limit.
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
