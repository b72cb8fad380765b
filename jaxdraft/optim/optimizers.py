"""AdamW, Muon and Scion, as Optax transformations over a flat dictionary of weights."""

import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxdraft.config.fields import Custom
from jaxdraft.config.training import DEFAULT_LR, Norm, OptimizerSettings
from jaxdraft.optim.orthogonalize import Matrices, Orthogonalize, orthogonalize

# A hidden layer's matrix, an output layer's, a table with a row for each token, or a gain or bias.
Role = Literal["matrix", "output", "embedding", "vector"]

_TINY = 1e-20
_ON_ONE_DEVICE = functools.partial(orthogonalize, dtype=jnp.float32)


class ScionState(NamedTuple):
    momentum: optax.Updates
    centre: optax.Params | None


def build_optimizer(
    settings: OptimizerSettings,
    roles: dict[str, Role],
    learning_rate: ArrayLike,
    orthogonalize: Orthogonalize,
    warm_start: bool = False,
) -> optax.GradientTransformation:
    """`learning_rate` may be traced, so the schedule stays on the host and compiles nothing."""

    if isinstance(settings.optimizer, Custom):
        return settings.optimizer.value

    def own_matrices(updates: Matrices) -> Matrices:
        # Under `optax.partition`, the weights of other roles are empty nodes.
        return updates | orthogonalize({name: u for name, u in updates.items() if isinstance(u, jax.Array)})

    def for_role(role: Role) -> optax.GradientTransformation:
        if settings.optimizer == "scion":
            return scion(
                learning_rate,
                *_ball(settings, role),
                momentum=settings.scion_momentum,
                constrained=settings.scion_constrained,
                centred=warm_start or role != "matrix",
                orthogonalize=own_matrices,
            )
        if settings.optimizer == "muon" and role == "matrix":
            peak = settings.peak_lr or DEFAULT_LR
            muon_rate = (peak if settings.muon_lr is None else settings.muon_lr) / peak * learning_rate
            return muon(muon_rate, settings.muon_momentum, settings.muon_weight_decay, own_matrices)
        decay = 0 if role in ("vector", "embedding") else settings.weight_decay
        adam_rate = learning_rate if settings.peak_lr == settings.lr else 0.0
        return optax.adamw(adam_rate, settings.adam_beta1, settings.adam_beta2, weight_decay=decay)

    clip = optax.clip_by_global_norm(settings.max_grad_norm) if settings.max_grad_norm else optax.identity()
    return optax.chain(clip, optax.partition({role: for_role(role) for role in roles.values()}, roles))


def muon(
    learning_rate: ArrayLike, momentum: float, weight_decay: float, orthogonalize: Orthogonalize
) -> optax.GradientTransformation:
    """Updates are scaled to the RMS of AdamW's, so one learning rate suits both."""

    def scale(updates: Matrices, _: object) -> Matrices:
        return jax.tree.map(
            lambda update: 0.2 * math.sqrt(max(update.shape)) * update, orthogonalize(updates)
        )

    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(scale),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def scion(
    learning_rate: ArrayLike | optax.Schedule,
    norm: Norm,
    radius: float,
    *,
    momentum: float = 0.1,
    constrained: bool = True,
    centred: bool = False,
    orthogonalize: Orthogonalize = _ON_ONE_DEVICE,
) -> optax.GradientTransformation:
    """A conditional-gradient method over a norm ball for each weight (Pethick et al., 2025).

        m <- (1 - a) m + a g
        W <- W - b (W - W0) - b r lmo(m)

    a is `momentum`, so 0.1 is the usual 0.9. W0 is the ball's centre. The paper's 0 would shrink a gain or a
    pretrained weight to nothing, so `centred` takes the starting value. Unconstrained, the middle term goes.
    """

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

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)
    )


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


def _ball(settings: OptimizerSettings, role: Role) -> tuple[Norm, float]:
    """Each row of a table moves as a vector does."""
    if role == "embedding":
        return "colnorm", settings.scion_vector_radius
    return getattr(settings, f"scion_{role}_norm"), getattr(settings, f"scion_{role}_radius")
