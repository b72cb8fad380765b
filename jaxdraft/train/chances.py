"""Whether a target that samples would accept each guess, from the teacher's probabilities.

A greedy guess is accepted if the target draws it. A reply that was sampled in the same way holds those very
draws, and the next guess is judged after the token that was drawn, so replaying it is exact. For any other
reply the draw is made anew. The next guess is then judged after the stored token, which may be another one.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdraft.config.sampling import Sampling
from jaxdraft.data.packing import seeded
from jaxdraft.data.rows import Row
from jaxdraft.decode.sampling import truncated
from jaxdraft.drafters.objective import Frozen, Objective
from jaxdraft.ops.products import product
from jaxdraft.ops.slices import at, take

# Truncating holds several arrays of this many places by the whole vocabulary.
_CHUNK = 256
# Replies pass for the teacher's draws within so many standard errors, and this share for rounded states.
_ERRORS, _ROUNDING = 3.5, 0.01


class Chances(NamedTuple):
    """For each place of a row, or of one shifted sample."""

    token_ids: Int[Any, "tokens"]
    drafted: Int[Any, "tokens steps"]  # -1 where nothing counts
    of_drafted: Float[Any, "tokens steps"]  # the teacher's probability of guess k, k places on

    def replayed(self) -> Bool[np.ndarray, "tokens steps"]:
        """A sample's hits, if its own tokens are the target's draws."""
        return (self.drafted >= 0) & (self.drafted == self._ahead(np.append(self.token_ids[1:], -1), -1))

    def drawn(self, seed: int, sample: int) -> Bool[np.ndarray, "tokens steps"]:
        """A sample's hits with new draws. Every drafter meets the same luck at a place."""
        luck = seeded(seed, sample).random(len(self.token_ids))
        return self._ahead(luck, 1) < self.of_drafted

    def _ahead(self, values: np.ndarray, beyond: int) -> np.ndarray:
        steps = self.drafted.shape[1]
        padded = np.pad(values, (0, steps - 1), constant_values=beyond)
        return np.lib.stride_tricks.sliding_window_view(padded, steps)


@dataclass(frozen=True)
class Likelihood:
    """The teacher's mean probability of the reply tokens, and what that would be for its own draws."""

    found: float
    expected: float
    error: float

    @classmethod
    def of(cls, sums: Float[np.ndarray, "3"], tokens: int) -> Self:
        found, expected, variance = (sums / max(tokens, 1)).tolist()
        return cls(found, expected, math.sqrt(max(variance, 0) / max(tokens, 1)))

    @property
    def fits(self) -> bool:
        return abs(self.found - self.expected) <= _ERRORS * self.error + _ROUNDING * self.expected


def teacher_chances(
    objective: Objective,
    frozen: Frozen,
    whole_head: Float[Array, "vocab target"],
    row: Row[Array],
    drafted: Int[Array, "tokens steps"],
    compared: Bool[Array, "tokens"],
    sampling: Sampling,
) -> tuple[Chances, Float[Array, "3"]]:
    """Also gives the sums for `Likelihood`, over the places whose next token is `compared`."""
    tokens, steps = drafted.shape
    size = min(_CHUNK, tokens)
    supervised = jnp.flatnonzero(row.loss_mask, size=-(-tokens // size) * size, fill_value=tokens)
    # At each place: the guesses that are judged there, and the token that follows.
    asked = jnp.stack([*(jnp.roll(drafted[:, k], k) for k in range(steps)), jnp.roll(row.token_ids, -1)], 1)

    def judge(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        places = take(supervised, number * size, size)
        logits = product(objective.teacher_input(frozen, row, places), whole_head.T, jnp.float32)
        shares = jax.nn.softmax(truncated(logits, sampling))
        chances = jnp.take_along_axis(shares, jnp.maximum(at(asked, places), 0), axis=1)
        expected = (shares**2).sum(-1)
        moments = jnp.stack([chances[:, -1], expected, (shares**3).sum(-1) - expected**2])
        sums = jnp.where(at(compared, places), moments, 0).sum(-1)
        return carry[0].at[places].set(chances[:, :-1], mode="drop"), carry[1] + sums

    start = jnp.zeros((tokens, steps)), jnp.zeros(3)
    judged, sums = jax.lax.fori_loop(0, -(-row.loss_mask.sum() // size), judge, start)
    of_drafted = jnp.stack([jnp.roll(judged[:, k], -k) for k in range(steps)], axis=1)
    return Chances(row.token_ids, drafted, jnp.where(drafted >= 0, of_drafted, 0)), sums
