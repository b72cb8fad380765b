"""The optimizers, as Optax transformations over a flat dictionary of weights."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import optax
from jax.typing import ArrayLike

from jaxdraft.config.optimizer import OptimizerSettings
from jaxdraft.optim.orthogonalize import Matrices

# A hidden layer's matrix, the output layer's, or a gain or bias.
Role = Literal["matrix", "output", "vector"]
Orthogonalize = Callable[[Matrices], Matrices]


def muon(
    step_size: ArrayLike, momentum: float, weight_decay: float, orthogonalize: Orthogonalize
) -> optax.GradientTransformation:
    """Updates are scaled to the RMS of AdamW's, so one step size suits both."""

    def scale(updates: Matrices, _: object) -> Matrices:
        # Under `optax.partition`, the weights of other roles are empty nodes.
        own = {name: update for name, update in updates.items() if isinstance(update, jax.Array)}
        return updates | {name: 0.2 * math.sqrt(max(u.shape)) * u for name, u in orthogonalize(own).items()}

    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(scale),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(step_size),
    )


def build_optimizer(
    settings: OptimizerSettings, roles: dict[str, Role], step_size: ArrayLike, orthogonalize: Orthogonalize
) -> optax.GradientTransformation:
    """`step_size` may be traced, so the schedule stays on the host and a change of it compiles nothing."""

    def adamw(weight_decay: float) -> optax.GradientTransformation:
        return optax.adamw(step_size, settings.adam_beta1, settings.adam_beta2, weight_decay=weight_decay)

    by_role = {
        "matrix": adamw(settings.weight_decay),
        "output": adamw(settings.weight_decay),
        "vector": adamw(0),
    }
    if settings.optimizer == "muon":
        ratio = 1.0 if settings.muon_lr is None or not settings.lr else settings.muon_lr / settings.lr
        by_role["matrix"] = muon(
            ratio * step_size, settings.muon_momentum, settings.muon_weight_decay, orthogonalize
        )
    clip = optax.clip_by_global_norm(settings.max_grad_norm) if settings.max_grad_norm else optax.identity()
    return optax.chain(clip, optax.partition({role: by_role[role] for role in roles.values()}, roles))
