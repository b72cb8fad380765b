"""Drafting with an EAGLE-3 drafter, as vLLM does it."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdraft.decode.cache import Cache, attend_cached
from jaxdraft.decode.generation import Confirmed
from jaxdraft.decode.prefill import Packed
from jaxdraft.devices.kernels import present_kernel
from jaxdraft.drafters.eagle3.model import Drafter, Eagle3Config, StepOutput
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import head_shape
from jaxdraft.ops.attention import Kernel, KeyValues, Ranges


@dataclass(frozen=True)
class Eagle3Proposer:
    config: Eagle3Config
    weights: Weights

    def prefill(self, packed: Packed, states: np.ndarray) -> list[KeyValues]:
        config = self.config
        ranges = [packed.ranges(window) for window in config.windows]
        kernel = present_kernel("xla", head_shape(config.layer), states.dtype)
        return _contexts(config, kernel, self.weights, states, packed.token_ids, packed.positions, ranges)

    def draft(self, caches: list[Cache], confirmed: Confirmed) -> tuple[Array, list[Cache]]:
        return _draft(self.config, self.weights, caches, *confirmed)


@functools.partial(jax.jit, static_argnames=("config", "kernel"))
def _contexts(
    config: Eagle3Config,
    kernel: Kernel,
    weights: Weights,
    states: Array,
    token_ids: Array,
    positions: Array,
    ranges: list[Ranges],
) -> list[KeyValues]:
    """Each layer's step-0 keys and values. XLA drops what the last layer does after making them."""
    drafter, contexts = Drafter.build(config, weights), []

    def attend(layer: int, queries: Array, own: KeyValues) -> Array:
        contexts.append(own)
        return kernel.forward(queries, own, ranges[layer]).output

    drafter.step(drafter.embed(token_ids), drafter.fuse(states), positions, attend)
    return contexts


@functools.partial(jax.jit, static_argnames="config", donate_argnames="caches")
def _draft(
    config: Eagle3Config,
    weights: Weights,
    caches: list[Cache],
    states: Float[Array, "slots width boundaries hidden"],
    token_ids: Int[Array, "slots width"],
    starts: Int[Array, "slots"],
    counts: Int[Array, "slots"],
) -> tuple[Int[Array, "slots draft_tokens"], list[Cache]]:
    """Step 0 runs on each slot's `counts` confirmed tokens, and its keys replace the last draft's.

    Step k continues from the last of them, t, and leaves its own key at t+k until the next call.
    """
    drafter, (slots, width) = Drafter.build(config, weights), token_ids.shape

    def step(caches: list[Cache], token_ids: Array, hidden: Array, positions: Array) -> StepOutput:
        def attend(layer: int, queries: Array, own: KeyValues) -> Array:
            window = config.windows[layer]
            output, caches[layer] = attend_cached(caches[layer], queries, own, positions, window)
            return output

        return drafter.step(drafter.embed(token_ids), hidden, positions, attend)

    def best(output: StepOutput) -> Int[Array, "slots 1"]:
        return drafter.draft_ids[...][drafter.logits(output.normed).argmax(-1)]

    def later_step(carried: tuple[list[Cache], Array, Array], k: Array) -> tuple[Any, Array]:
        caches, token_ids, hidden = carried
        output = step(caches, token_ids, hidden, (starts + counts - 1 + k)[:, None])
        token_ids = best(output)
        return (caches, token_ids, output.hidden), token_ids[:, 0]

    output = step(caches, token_ids, drafter.fuse(states), starts[:, None] + jnp.arange(width))
    output = StepOutput(*(part[jnp.arange(slots), counts - 1, None] for part in output))
    first = best(output)
    (caches, _, _), later = jax.lax.scan(later_step, (caches, first, output.hidden), jnp.arange(1, width - 1))
    return jnp.concatenate([first, later.T], axis=1), caches
