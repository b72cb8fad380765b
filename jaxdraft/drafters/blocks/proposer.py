"""Drafting with a block drafter, as vLLM does it."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdraft.decode.prefill import Cache, Packed, attend_cached, padded, write
from jaxdraft.decode.slots import Request, Slots
from jaxdraft.drafters.blocks.model import (
    BlockConfig,
    BlockDrafter,
)
from jaxdraft.models.layers import Weights
from jaxdraft.ops.attention import KeyValues


@dataclass(frozen=True)
class BlockProposer:
    config: BlockConfig
    weights: Weights

    def start(self, batch: Slots, row: list[tuple[int, Request]]) -> None:
        """Fills the drafter's caches from the target's states of the prompts."""
        slots, requests = zip(*row, strict=True)
        packed = Packed.of([request.tokens[:-1] for request in requests])
        states = padded(np.concatenate([request.states[0] for request in requests]), len(packed.token_ids))
        contexts = _contexts(self.config, self.weights, states, packed.positions)
        destinations = packed.destinations(slots, len(batch.requests))
        for number, context in enumerate(contexts, start=-self.config.num_layers):
            batch.caches[number] = write(batch.caches[number], context, *destinations)
        for request in requests:
            request.states = [request.states[0][-1:]]

    def propose(self, batch: Slots) -> Int[np.ndarray, "slots draft_tokens"]:
        """A slot's newest token is its anchor, and the target's last pass gave the states before it."""
        config, count = self.config, len(batch.requests)
        shape = (count, 1 + batch.num_draft_tokens, len(config.boundaries), config.target_hidden_size)
        states = np.zeros(shape, batch.target.dtype)
        starts, anchors, anchor_tokens = np.zeros((3, count), np.int32)
        for slot, request in batch.running:
            confirmed = request.states.pop()
            states[slot, : len(confirmed)], starts[slot] = confirmed, request.fed - len(confirmed)
            anchors[slot], anchor_tokens[slot] = request.fed, request.tokens[-1]
        own = slice(-config.num_layers, None)
        proposed, batch.caches[own] = _draft(
            config, self.weights, batch.caches[own], states, starts, anchors, anchor_tokens
        )
        return np.asarray(proposed)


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

    def guess(previous: Array, logits: Array) -> tuple[Array, Array]:
        token_ids = drafter.draft_ids[...][drafter.with_markov_bias(logits, previous).argmax(-1)]
        return token_ids, token_ids

    logits = drafter.logits(drafter.block(anchor_tokens, positions, attend))
    return jax.lax.scan(guess, anchor_tokens, logits.swapaxes(0, 1))[1].T, caches
