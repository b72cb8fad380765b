"""The three Triton programs of the fused kernel, after FlashAttention-2. `fused.py` lays out their inputs.

A program serves one key head. Its lanes are the (query, head) pairs that read that key head, so the heads of
a group share each load of keys. Scores are taken to base 2, because exp2 is what a card computes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from jaxdraft.ops.attention import MASKED
from jaxdraft.ops.fused_tiles import Tile
from jaxdraft.ops.products import precision

LOG2_E = math.log2(math.e)

Ref = Any
State = TypeVar("State")
Segments = list[Array]  # A block's columns, split by `Tile.piece_widths`.


class Walk(NamedTuple):
    """For each block that a program holds, the blocks that it visits. The inner ones need no mask."""

    start: Array
    inner_start: Array
    inner_stop: Array
    stop: Array


class Inputs(NamedTuple):
    queries: Ref  # [lanes, kv_heads, key_size]
    keys: Ref  # [tokens, kv_heads, key_size]
    values: Ref  # [tokens, kv_heads, value_size]
    first: Ref  # [lanes]
    last: Ref  # [lanes]


class Upstream(NamedTuple):
    d_output: Ref  # [lanes, kv_heads, value_size]
    log2_sum: Ref  # [kv_heads, lanes]; huge where the range is empty, which makes every weight 0
    delta: Ref  # [kv_heads, lanes]


def forward(tile: Tile, inputs: Inputs, walk: Walk, output: Ref, log_sum_exp: Ref) -> None:
    block, head = pl.program_id(0), pl.program_id(1)
    lanes = _Block(block, tile.held, head, tile)
    queries = lanes.load(inputs.queries)
    first, last = inputs.first[lanes.slice], inputs.last[lanes.slice]

    def visit(
        index: Array, state: tuple[Array, Array, Segments], edge: bool
    ) -> tuple[Array, Array, Segments]:
        peak, total, summed = state
        keys = _Block(index, tile.visited, head, tile)
        scores = _inner_products(queries, keys.load(inputs.keys))
        if edge:
            scores = jnp.where(_within(keys.positions[None], first[:, None], last[:, None]), scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(1) * LOG2_E)
        weights = jnp.exp2(scores * LOG2_E - new_peak[:, None])
        kept = jnp.exp2(peak - new_peak)
        summed = _add_products([piece * kept[:, None] for piece in summed], weights, keys.load(inputs.values))
        return new_peak, total * kept + weights.sum(1), summed

    # The peak starts above MASKED, so masked scores weigh nothing before a visible one turns up.
    peak = jnp.full(tile.held, MASKED / 2, jnp.float32)
    peak, total, summed = _follow(walk, block, visit, (peak, jnp.zeros_like(peak), lanes.zeros(output)))
    occupied = first <= last  # Lanes with no keys went unmasked through the inner blocks.
    scale = jnp.where(occupied, 1 / total, 0.0)
    lanes.store(output, [piece * scale[:, None] for piece in summed])
    log_sum_exp[head, lanes.slice] = jnp.where(occupied, peak / LOG2_E + jnp.log(total), MASKED)


def queries_gradient(tile: Tile, inputs: Inputs, upstream: Upstream, walk: Walk, d_queries: Ref) -> None:
    block, head = pl.program_id(0), pl.program_id(1)
    lanes = _Block(block, tile.held, head, tile)
    queries, d_output = lanes.load(inputs.queries), lanes.load(upstream.d_output)
    first, last = inputs.first[lanes.slice], inputs.last[lanes.slice]
    log2_sum, delta = upstream.log2_sum[head, lanes.slice], upstream.delta[head, lanes.slice]

    def visit(index: Array, summed: Segments, edge: bool) -> Segments:
        here = _Block(index, tile.visited, head, tile)
        keys = here.load(inputs.keys)
        weights = jnp.exp2(_inner_products(queries, keys) * LOG2_E - log2_sum[:, None])
        if edge:
            weights = jnp.where(_within(here.positions[None], first[:, None], last[:, None]), weights, 0.0)
        d_scores = weights * (_inner_products(d_output, here.load(inputs.values)) - delta[:, None])
        return _add_products(summed, d_scores, keys)

    lanes.store(d_queries, _follow(walk, block, visit, lanes.zeros(d_queries)))


def context_gradient(
    tile: Tile, inputs: Inputs, upstream: Upstream, walk: Walk, read: Ref, _: Any, d_keys: Ref, d_values: Ref
) -> None:
    """Adds in place. A head's programs take turns at the key blocks from `read[0]` up to `read[1]`."""
    head, stride = pl.program_id(1), pl.num_programs(0)
    lowest = read[0] + pl.program_id(0)

    def take_turn(turn: Array, _: None) -> None:
        block = lowest + turn * stride
        work = functools.partial(_add_to_context, tile, inputs, upstream, walk, d_keys, d_values, block, head)
        pl.when(walk.start[block] < walk.stop[block])(work)

    lax.fori_loop(0, lax.div(read[1] - lowest + stride - 1, stride), take_turn, None)


def _add_to_context(
    tile: Tile,
    inputs: Inputs,
    upstream: Upstream,
    walk: Walk,
    d_keys: Ref,
    d_values: Ref,
    block: Array,
    head: Array,
) -> None:
    here = _Block(block, tile.held, head, tile)
    keys, values = here.load(inputs.keys), here.load(inputs.values)

    # Scores are [keys, lanes] here, so that no product needs a computed matrix transposed.
    def visit(index: Array, summed: tuple[Segments, Segments], edge: bool) -> tuple[Segments, Segments]:
        lanes = _Block(index, tile.visited, head, tile)
        queries, d_output = lanes.load(inputs.queries), lanes.load(upstream.d_output)
        log2_sum, delta = upstream.log2_sum[head, lanes.slice], upstream.delta[head, lanes.slice]
        weights = jnp.exp2(_inner_products(keys, queries) * LOG2_E - log2_sum[None])
        if edge:
            first, last = inputs.first[lanes.slice], inputs.last[lanes.slice]
            weights = jnp.where(_within(here.positions[:, None], first[None], last[None]), weights, 0.0)
        for_values = _add_products(summed[1], weights, d_output)
        d_scores = weights * (_inner_products(values, d_output) - delta[None])
        return _add_products(summed[0], d_scores, queries), for_values

    summed = _follow(walk, block, visit, (here.zeros(d_keys), here.zeros(d_values)))
    for total, share in zip((d_keys, d_values), summed, strict=True):
        here.store(total, [old + new for old, new in zip(here.load(total), share, strict=True)])


def _follow(walk: Walk, block: Array, visit: Callable[..., State], state: State) -> State:
    """Two loops, the inner blocks and then the edges on both sides: a branch would stop Triton's prefetch."""
    start, inner_start, inner_stop, stop = (bound[block] for bound in walk)
    inner = inner_stop - inner_start

    def visit_edge(index: Array, state: State) -> State:
        return visit(jnp.where(index < inner_start, index, index + inner), state, edge=True)

    state = lax.fori_loop(inner_start, inner_stop, functools.partial(visit, edge=False), state)
    return lax.fori_loop(start, stop - inner, visit_edge, state)


@dataclass(frozen=True)
class _Block:
    """One head of a block of an array shaped [count, heads, size]. What lies past its ends reads as 0."""

    index: Array
    length: int
    head: Array
    tile: Tile

    @property
    def slice(self) -> Any:
        return pl.ds(self.index * self.length, self.length)

    @property
    def positions(self) -> Array:
        return self.index * self.length + jnp.arange(self.length)

    def zeros(self, array: Ref) -> Segments:
        return [
            jnp.zeros((self.length, width), jnp.float32) for width in self.tile.piece_widths(array.shape[-1])
        ]

    def load(self, array: Ref) -> Segments:
        return [
            triton.load(view, mask=mask, other=None if mask is None else 0.0)
            for view, mask in self._views(array)
        ]

    def store(self, array: Ref, pieces: Segments) -> None:
        for (view, mask), piece in zip(self._views(array), pieces, strict=True):
            triton.store(view, piece.astype(array.dtype), mask=mask)

    def _views(self, array: Ref) -> list[tuple[Ref, Array | None]]:
        count, _, size = array.shape
        views, offset = [], 0
        for width in self.tile.piece_widths(size):
            mask = None
            if count % self.length or offset + width > size:
                mask = (self.positions < count)[:, None] & (jnp.arange(width) < size - offset)[None]
            columns = pl.ds(jnp.int32(offset), width)  # Pallas lets only a dynamic slice pass the end.
            views.append((array.at[self.slice, self.head, columns], mask))
            offset += width
        return views


def _within(positions: Array, first: Array, last: Array) -> Array:
    return (first <= positions) & (positions <= last)


def _inner_products(left: Sequence[Array], right: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, (_dot(*pair, axis=1) for pair in zip(left, right, strict=True)))


def _add_products(summed: Segments, left: Array, right: Segments) -> Segments:
    left = left.astype(right[0].dtype)
    return [total + _dot(left, piece, axis=0) for total, piece in zip(summed, right, strict=True)]


def _dot(left: Array, right: Array, axis: int) -> Array:
    return lax.dot_general(left, right, (((1,), (axis,)), ((), ())), precision(left.dtype), jnp.float32)
