"""Drafting with an EAGLE-3 drafter, as vLLM does it."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxdraft.decode.cache import Cache, attend_cached
from jaxdraft.decode.generation import Confirmed
from jaxdraft.decode.prefill import Packed
from jaxdraft.devices.kernels import present_kernel
from jaxdraft.drafters.eagle3.model import Drafter, Eagle3Config, StepOutput
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import head_shape
from jaxdraft.ops.attention import KeyValues, Ranges


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Eagle3Proposer:
    config: Eagle3Config = field(metadata={"static": True})
    weights: Weights

    def prefill(self, packed: Packed, states: np.ndarray) -> list[KeyValues]:
        ranges = [packed.ranges(window) for window in self.config.windows]
        return self._contexts(states, packed.token_ids, packed.positions, ranges)

    @functools.partial(jax.jit, donate_argnames="caches")
    def draft(self, caches: list[Cache], confirmed: Confirmed) -> tuple[Array, list[Cache]]:
        """Step 0 runs on each slot's `counts` confirmed tokens, and its keys replace the last draft's.

        Step k continues from the last of them, t, and leaves its own key at t+k until the next call.
        """
        drafter = Drafter.build(self.config, self.weights)
        states, token_ids, starts, counts = map(jnp.asarray, confirmed)
        slots, width = token_ids.shape

        def step(caches: list[Cache], token_ids: Array, hidden: Array, positions: Array) -> StepOutput:
            def attend(layer: int, queries: Array, own: KeyValues) -> Array:
                window = self.config.windows[layer]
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
        (caches, _, _), later = jax.lax.scan(
            later_step, (caches, first, output.hidden), jnp.arange(1, width - 1)
        )
        return jnp.concatenate([first, later.T], axis=1), caches

    @jax.jit
    def _contexts(
        self, states: Array, token_ids: Array, positions: Array, ranges: list[Ranges]
    ) -> list[KeyValues]:
        """Each layer's step-0 keys and values. XLA drops what the last layer does after making them."""
        drafter, contexts = Drafter.build(self.config, self.weights), []
        kernel = present_kernel("xla", head_shape(self.config.layer), states.dtype)

        def attend(layer: int, queries: Array, own: KeyValues) -> Array:
            contexts.append(own)
            return kernel.forward(queries, own, ranges[layer]).output

        drafter.step(drafter.embed(token_ids), drafter.fuse(states), positions, attend)
        return contexts
