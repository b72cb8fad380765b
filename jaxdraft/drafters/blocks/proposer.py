"""Drafting with a block drafter, as vLLM does it."""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdraft.decode.cache import Cache, attend_cached, write
from jaxdraft.decode.generation import Confirmed
from jaxdraft.decode.prefill import Packed
from jaxdraft.drafters.blocks.model import BlockConfig, BlockDrafter
from jaxdraft.models.layers import Weights
from jaxdraft.ops.attention import KeyValues


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockProposer:
    config: BlockConfig = field(metadata={"static": True})
    weights: Weights

    def prefill(self, packed: Packed, states: np.ndarray) -> tuple[KeyValues, ...]:
        return self._contexts(states, packed.positions)

    @functools.partial(jax.jit, donate_argnames="caches")
    def draft(self, caches: list[Cache], confirmed: Confirmed) -> tuple[Array, list[Cache]]:
        """A slot's newest token is its anchor, and the target's last pass gave the states before it.

        The confirmed tokens' keys replace the last block's. Those of the padding after them lie from the
        anchor on, where the new block's keys replace them or nothing reads them.
        """
        config, drafter = self.config, BlockDrafter.build(self.config, self.weights)
        states, token_ids, starts, counts = map(jnp.asarray, confirmed)
        slots, width = token_ids.shape
        anchor_tokens = token_ids[jnp.arange(slots), counts - 1]
        written = starts[:, None] + jnp.arange(width)
        contexts = self._contexts(states, written)
        positions = (starts + counts)[:, None] + jnp.arange(config.first_slot + width - 1)

        def attend(layer: int, queries: Array, own: KeyValues) -> Array:
            cache = write(caches[layer], contexts[layer], jnp.arange(slots)[:, None], written)
            window, causal = config.windows[layer], config.causal[layer]
            output, caches[layer] = attend_cached(cache, queries, own, positions, window, causal)
            return output

        def choose(previous: Array, slot: tuple[Array, Array]) -> tuple[Array, Array]:
            token_ids = drafter.draft_ids[...][drafter.given_previous(*slot, previous).argmax(-1)]
            return token_ids, token_ids

        outputs = drafter.block(anchor_tokens, positions, attend).swapaxes(0, 1)
        return jax.lax.scan(choose, anchor_tokens, (drafter.logits(outputs), outputs))[1].T, caches

    @jax.jit
    def _contexts(self, states: Array, positions: Array) -> tuple[KeyValues, ...]:
        drafter = BlockDrafter.build(self.config, self.weights)
        return drafter.context(drafter.fuse(states), positions)
