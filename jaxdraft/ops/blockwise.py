"""Range attention in plain XLA: a block of queries visits only the key blocks that its ranges touch."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdraft.ops.attention import MASKED, Attended, KeyValues, Ranges
from jaxdraft.ops.products import precision
from jaxdraft.ops.slices import add_at, take


@dataclass(frozen=True)
class Blockwise:
    """The heads that share a key head are folded into a block's queries, so one product serves them."""

    query_block: int = 128
    key_block: int = 256

    def forward(self, queries: Array, context: KeyValues, ranges: Ranges) -> Attended:
        def attend_block(inputs: tuple[Array, Ranges]) -> Attended:
            block, block_ranges = inputs

            def visit(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                peak, total, output = state
                _, (keys, values), visible = self._key_block(index, context, block_ranges)
                scores = jnp.where(visible, _dot("hqd,hkd->hqk", block, keys), MASKED)
                new_peak = jnp.maximum(peak, scores.max(-1))
                weights = jnp.exp(scores - new_peak[..., None])
                kept = jnp.exp(peak - new_peak)
                gained = _dot("hqk,hkd->hqd", weights.astype(values.dtype), values)
                return new_peak, total * kept + weights.sum(-1), output * kept[..., None] + gained

            # The peak starts above MASKED, so masked scores weigh nothing before a visible one turns up.
            peak = jnp.full(block.shape[:2], MASKED / 2, jnp.float32)
            output = jnp.zeros((*peak.shape, context.values.shape[-1]), jnp.float32)
            visited = self._visited(block_ranges, len(context.keys))
            peak, total, output = lax.fori_loop(*visited, visit, (peak, jnp.zeros_like(peak), output))
            seen = total > 0
            output /= jnp.where(seen, total, 1)[..., None]
            return Attended(output.astype(queries.dtype), jnp.where(seen, peak + jnp.log(total), MASKED))

        layout = _Layout.of(queries, context, self.query_block)
        blocks = lax.map(attend_block, (layout.split(queries), layout.split_ranges(ranges)))
        return jax.tree.map(layout.join, blocks)

    def backward(
        self,
        queries: Array,
        context: KeyValues,
        ranges: Ranges,
        log_sum_exp: Array,
        d_output: Array,
        delta: Array,
        d_context: KeyValues,
    ) -> tuple[Array, KeyValues]:
        def pull_back_block(d_context: KeyValues, inputs: Any) -> tuple[KeyValues, Array]:
            (block, log_sum_exp, d_output, delta), block_ranges = inputs

            def visit(index: Array, state: tuple[KeyValues, Array]) -> tuple[KeyValues, Array]:
                d_context, d_block = state
                start, (keys, values), visible = self._key_block(index, context, block_ranges)
                scores = _dot("hkd,hqd->hkq", keys, block)
                weights = jnp.exp(jnp.where(visible.T, scores - log_sum_exp[:, None], MASKED))
                d_weights = _dot("hkd,hqd->hkq", values, d_output)
                d_scores = (weights * (d_weights - delta[:, None])).astype(keys.dtype)
                d_keys = _dot("hkq,hqd->hkd", d_scores, block)
                d_values = _dot("hkq,hqd->hkd", weights.astype(values.dtype), d_output)
                d_context = add_at(d_context, _swap_heads(KeyValues(d_keys, d_values)), start)
                return d_context, d_block + _dot("hkq,hkd->hqd", d_scores, keys)

            visited = self._visited(block_ranges, len(context.keys))
            d_context, d_block = lax.fori_loop(*visited, visit, (d_context, jnp.zeros(block.shape)))
            return d_context, d_block.astype(queries.dtype)

        layout = _Layout.of(queries, context, self.query_block)
        blocks = jax.tree.map(layout.split, (queries, log_sum_exp, d_output, delta))
        d_context, d_blocks = lax.scan(pull_back_block, d_context, (blocks, layout.split_ranges(ranges)))
        return layout.join(d_blocks), d_context

    def _visited(self, ranges: Ranges, num_keys: int) -> tuple[Array, Array]:
        size = min(self.key_block, num_keys)
        occupied = ranges.first <= ranges.last
        first = jnp.min(ranges.first, where=occupied, initial=num_keys)
        last = jnp.max(ranges.last, where=occupied, initial=-1)
        return jnp.maximum(first, 0) // size, jnp.minimum(last, num_keys - 1) // size + 1

    def _key_block(
        self, index: Array, context: KeyValues, ranges: Ranges
    ) -> tuple[Array, KeyValues, Bool[Array, "queries keys"]]:
        """A last, short block slides back to end with the keys, and hides those that it repeats."""
        size = min(self.key_block, len(context.keys))
        start = jnp.minimum(index * size, len(context.keys) - size)
        positions = start + jnp.arange(size)
        first = jnp.maximum(ranges.first, index * size)
        visible = (first[:, None] <= positions) & (positions <= ranges.last[:, None])
        return start, _swap_heads(take(context, start, size)), visible


@dataclass(frozen=True)
class _Layout:
    """Between [queries, heads, ...] and [blocks, kv_heads, queries of a block * group, ...]."""

    count: int
    blocks: int
    size: int
    kv_heads: int
    group: int

    @classmethod
    def of(cls, queries: Array, context: KeyValues, largest: int) -> "_Layout":
        (count, heads), kv_heads = queries.shape[:2], context.keys.shape[1]
        blocks = -(-count // largest)
        return cls(count, blocks, -(-count // blocks), kv_heads, heads // kv_heads)

    def _padded(self, array: Array, fill: int = 0) -> Array:
        widths = [(0, self.blocks * self.size - self.count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, constant_values=fill)

    def split(self, array: Array) -> Array:
        rest = array.shape[2:]
        blocks = self._padded(array).reshape(self.blocks, self.size, self.kv_heads, self.group, *rest)
        return blocks.swapaxes(1, 2).reshape(self.blocks, self.kv_heads, -1, *rest)

    def split_ranges(self, ranges: Ranges) -> Ranges:
        ends = self._padded(ranges.first), self._padded(ranges.last, -1)
        return Ranges(*(end.repeat(self.group).reshape(self.blocks, -1) for end in ends))

    def join(self, blocks: Array) -> Array:
        rest = blocks.shape[3:]
        array = blocks.reshape(self.blocks, self.kv_heads, self.size, self.group, *rest).swapaxes(1, 2)
        return array.reshape(-1, self.kv_heads * self.group, *rest)[: self.count]


def _swap_heads(block: KeyValues) -> KeyValues:
    """Between [keys, heads, size] and [heads, keys, size]. That moves whole vectors. If XLA could see through
    it, the products would ask for a layout that takes moving single numbers."""
    swapped = jax.tree.map(lambda part: part.swapaxes(0, 1), lax.optimization_barrier(block))
    return lax.optimization_barrier(swapped)


def _dot(subscripts: str, left: Array, right: Array) -> Float[Array, "..."]:
    return jnp.einsum(
        subscripts, left, right, precision=precision(left.dtype), preferred_element_type=jnp.float32
    )
