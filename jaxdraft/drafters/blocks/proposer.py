"""Drafting with a block drafter, as vLLM does it."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdraft.decode.cache import Cache, attend_cached, write
from jaxdraft.decode.generation import Confirmed
from jaxdraft.decode.prefill import Packed
from jaxdraft.drafters.blocks.model import BlockConfig, BlockDrafter
from jaxdraft.models.layers import Weights
from jaxdraft.ops.attention import KeyValues


@dataclass(frozen=True)
class BlockProposer:
    config: BlockConfig
    weights: Weights

    def prefill(self, packed: Packed, states: np.ndarray) -> tuple[KeyValues, ...]:
        return _contexts(self.config, self.weights, states, packed.positions)

    def draft(self, caches: list[Cache], confirmed: Confirmed) -> tuple[Array, list[Cache]]:
        """A slot's newest token is its anchor, and the target's last pass gave the states before it."""
        states, token_ids, starts, counts = confirmed
        anchor_tokens = token_ids[np.arange(len(counts)), counts - 1]
        return _draft(self.config, self.weights, caches, states, starts, starts + counts, anchor_tokens)


@functools.partial(jax.jit, static_argnames="config")
def _contexts(
    config: BlockConfig, weights: Weights, states: Array, positions: Array
) -> tuple[KeyValues, ...]:
    drafter = BlockDrafter.build(config, weights)
    return drafter.context(drafter.fuse(states), positions)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="caches")
def _draft(
    config: BlockConfig,
    weights: Weights,
    caches: list[Cache],
    states: Float[Array, "slots width boundaries hidden"],
    starts: Int[Array, "slots"],
    anchors: Int[Array, "slots"],
    anchor_tokens: Int[Array, "slots"],
) -> tuple[Int[Array, "slots draft_tokens"], list[Cache]]:
    """The confirmed tokens' keys replace the last block's. Those of the padding after them lie from the
    anchor on, where the new block's keys replace them or nothing reads them."""
    drafter, (slots, width) = BlockDrafter.build(config, weights), states.shape[:2]
    confirmed = starts[:, None] + jnp.arange(width)
    contexts = drafter.context(drafter.fuse(states), confirmed)
    positions = anchors[:, None] + jnp.arange(config.first_slot + width - 1)

    def attend(layer: int, queries: Array, own: KeyValues) -> Array:
        cache = write(caches[layer], contexts[layer], jnp.arange(slots)[:, None], confirmed)
        window, causal = config.windows[layer], config.causal[layer]
        output, caches[layer] = attend_cached(cache, queries, own, positions, window, causal)
        return output

    def choose(previous: Array, logits: Array) -> tuple[Array, Array]:
        token_ids = drafter.draft_ids[...][drafter.with_markov_bias(logits, previous).argmax(-1)]
        return token_ids, token_ids

    logits = drafter.logits(drafter.block(anchor_tokens, positions, attend))
    return jax.lax.scan(choose, anchor_tokens, logits.swapaxes(0, 1))[1].T, caches
