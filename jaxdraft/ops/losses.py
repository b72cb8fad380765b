"""Losses between the teacher's distribution p and the drafter's q, one value a position, in float32.

A sampled draft token is accepted with probability sum(min(p, q)), the overlap. `tv`, `nla` and
`lk_hybrid` aim at it directly.
"""

import json
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdraft.config.fields import Custom
from jaxdraft.errors import UserError
from jaxdraft.ops.attention import MASKED

Logits = Float[Array, "positions vocab"]
Losses = Float[Array, "positions"]
LossMix = tuple[tuple[str, float], ...]
# A user's own: from the drafter's logits and the teacher's.
LossFunction = Callable[[Logits, Logits], Losses]


@jax.custom_jvp
def log_sum_exp(logits: Logits) -> Float[Array, "positions"]:
    """A GPU is short of bandwidth and reads the logits once. A CPU is short of exponentials."""
    return jax.lax.platform_dependent(logits, cpu=lambda z: jax.nn.logsumexp(z, -1), default=in_one_pass)


log_sum_exp.defjvps(lambda change, result, logits: (change * jnp.exp(logits - result[:, None])).sum(-1))


def in_one_pass(logits: Logits) -> Float[Array, "positions"]:
    def merge(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        peak = jnp.maximum(left[0], right[0])
        return peak, left[1] * jnp.exp(left[0] - peak) + right[1] * jnp.exp(right[0] - peak)

    nothing = jnp.float32(MASKED), jnp.float32(0)
    peak, total = jax.lax.reduce((logits, jnp.ones_like(logits)), nothing, merge, (1,))
    return peak + jnp.log(total)


class Teaching(NamedTuple):
    """The teacher's side of a loss. It is computed once for all steps; XLA drops what goes unread."""

    logits: Logits
    p: Float[Array, "positions vocab"]
    log_p: Float[Array, "positions vocab"]
    best: Int[Array, "positions"]

    @classmethod
    def from_logits(cls, logits: Logits) -> "Teaching":
        log_p = logits - log_sum_exp(logits)[:, None]
        return cls(logits, jnp.exp(log_p), log_p, logits.argmax(-1))


def _kl_div(logits: Logits, teaching: Teaching) -> Losses:
    """In this form XLA sums the loss in the pass that writes its gradient, q - p."""
    return log_sum_exp(logits) + (teaching.p * (teaching.log_p - logits)).sum(-1)


def _reverse_kl(logits: Logits, teaching: Teaching) -> Losses:
    log_q = jax.nn.log_softmax(logits)
    return (jnp.exp(log_q) * (log_q - teaching.log_p)).sum(-1)


def _jensen_shannon(logits: Logits, teaching: Teaching) -> Losses:
    log_q = jax.nn.log_softmax(logits)
    log_mean = jnp.logaddexp(teaching.log_p, log_q) - math.log(2)
    return (teaching.p * (teaching.log_p - log_mean) + jnp.exp(log_q) * (log_q - log_mean)).sum(-1) / 2


def _cross_entropy(logits: Logits, teaching: Teaching) -> Losses:
    return log_sum_exp(logits) - jnp.take_along_axis(logits, teaching.best[:, None], -1)[:, 0]


def overlap(logits: Logits, teaching: Teaching) -> Losses:
    return jnp.minimum(teaching.p, jax.nn.softmax(logits)).sum(-1)


def _total_variation(logits: Logits, teaching: Teaching) -> Losses:
    return 1 - overlap(logits, teaching)


def _negative_log_acceptance(logits: Logits, teaching: Teaching) -> Losses:
    return -jnp.log(jnp.maximum(overlap(logits, teaching), 1e-5))


def _lk_hybrid(logits: Logits, teaching: Teaching) -> Losses:
    """KL where the overlap is small and its gradient faint, turning into total variation as it grows."""
    accepted = overlap(logits, teaching)
    share = jnp.exp(-3 * jax.lax.stop_gradient(accepted))
    return share * _kl_div(logits, teaching) + (1 - share) * (1 - accepted)


LOSSES: dict[str, Callable[[Logits, Teaching], Losses]] = {
    "kl_div": _kl_div,
    "rkl": _reverse_kl,
    "jsd": _jensen_shannon,
    "ce": _cross_entropy,
    "tv": _total_variation,
    "nla": _negative_log_acceptance,
    "lk_hybrid": _lk_hybrid,
}


def mixed_loss(mix: LossMix | LossFunction, logits: Logits, teaching: Teaching) -> Losses:
    if callable(mix):
        losses = mix(logits, teaching.logits)
        if (shape := jnp.shape(losses)) != logits.shape[:1]:
            raise UserError(
                f"loss_fn must give one loss a position, of shape {logits.shape[:1]}, not {shape}."
            )
        return losses.astype(jnp.float32)
    return jnp.stack([weight * LOSSES[name](logits, teaching) for name, weight in mix]).sum(0)


def parse_loss(text: str | Custom) -> LossMix | LossFunction:
    """Reads a loss's name, or a JSON object of weights by name."""
    if isinstance(text, Custom):
        return text.value
    try:
        weights = json.loads(text) if text.lstrip().startswith("{") else {text: 1}
        mix = tuple((name, float(weight)) for name, weight in weights.items())
    except (ValueError, TypeError):
        mix = ()
    if not any(weight for _, weight in mix) or not all(n in LOSSES and 0 <= w < math.inf for n, w in mix):
        raise UserError(
            f"--loss-fn must be one of {', '.join(LOSSES)}, or positive weights such as "
            f"""'{{"ce": 0.1, "tv": 0.9}}', not {text!r}."""
        )
    return mix
