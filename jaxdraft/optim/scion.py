"""Scion: a conditional-gradient method over a norm ball for each weight (Pethick et al., 2025).

    m <- (1 - a) m + a g
    W <- W - b (W - W0) - b r lmo(m)

W0 is the ball's centre. It is 0 in the paper, which would shrink a gain or a pretrained weight to nothing, so
here it may be the starting value. The unconstrained form drops the middle term.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxdraft.config.optimizer import Norm
from jaxdraft.optim.orthogonalize import Matrices, Orthogonalize, orthogonalize

_TINY = 1e-20
_ON_ONE_DEVICE = functools.partial(orthogonalize, dtype=jnp.float32)


class ScionState(NamedTuple):
    momentum: optax.Updates
    centre: optax.Params | None


def lmo(norm: Norm, directions: Matrices, orthogonalize: Orthogonalize = _ON_ONE_DEVICE) -> Matrices:
    """The point of each unit ball that lies furthest along its direction. Matrices are [in, out], so a column
    of the paper is a row here."""

    def over_rms(array: Array, axis: int | None) -> Array:
        return array / jnp.maximum(jnp.sqrt((array**2).mean(axis, keepdims=True)), _TINY)

    def point(direction: Array) -> Array:
        inputs = len(direction) if direction.ndim > 1 else 1
        match norm:
            case "spectral":
                return math.sqrt(direction.shape[1] / inputs) * direction
            case "sign":
                return jnp.sign(direction) / inputs
            case "colnorm":
                return over_rms(direction, axis=-1)
            case "rownorm":
                return over_rms(direction, axis=0) / inputs
            case "biasrms":
                return over_rms(direction, axis=None)

    return jax.tree.map(point, orthogonalize(directions) if norm == "spectral" else directions)


def scion(
    step_size: ArrayLike | optax.Schedule,
    norm: Norm,
    radius: float,
    *,
    momentum: float = 0.1,
    constrained: bool = True,
    centred: bool = False,
    orthogonalize: Orthogonalize = _ON_ONE_DEVICE,
) -> optax.GradientTransformation:
    """`momentum` is the new gradient's weight, so 0.1 is the usual 0.9. `centred` keeps the ball about the
    starting weights."""

    def init(weights: optax.Params) -> ScionState:
        centre = jax.tree.map(jnp.copy, weights) if constrained and centred else None
        return ScionState(optax.tree.zeros_like(weights), centre)

    def update(
        gradients: optax.Updates, state: ScionState, weights: optax.Params | None = None
    ) -> tuple[optax.Updates, ScionState]:
        averaged = optax.incremental_update(gradients, state.momentum, momentum)
        descent = optax.tree.scale(radius, lmo(norm, averaged, orthogonalize))
        if constrained:
            offsets = weights if state.centre is None else optax.tree.sub(weights, state.centre)
            descent = optax.tree.add(descent, offsets)
        return descent, ScionState(averaged, state.centre)

    return optax.chain(optax.GradientTransformation(init, update), optax.scale_by_learning_rate(step_size))
