"""Range attention as three Pallas programs for Triton, after FlashAttention-2: scores never leave the chip.

A program serves one key head. Its lanes are the (query, head) pairs that read that key head, so the heads of
a group share each load of keys. Scores are taken to base 2, because exp2 is what a GPU computes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from jaxdraft.ops.attention import MASKED, Attended, KeyValues, Ranges
from jaxdraft.ops.products import precision

_NARROWEST = 16  # Of a matrix in a Triton product.
_LOG2_E = math.log2(math.e)

Ref = Any
State = TypeVar("State")
Columns = list[Array]  # A block's columns, split by `Tile.piece_widths`.


@dataclass(frozen=True)
class Tile:
    """A program holds one block, of lanes or of keys, and visits blocks of the other."""

    held: int
    visited: int
    warps: int = 4
    stages: int = 2  # How deep the loop prefetches.

    def piece_widths(self, size: int) -> list[int]:
        """Triton's sizes are powers of two, so a head is held in pieces: 192 is 128 and 64.

        Triton deals the columns of a product that is wider than tall to its warps, and then every score
        must cross shared memory. So pieces are no wider than a block that can keep its warps busy is tall.
        """
        widest = max(self.held, 64)
        whole, rest = divmod(_padded(size), widest)
        return [widest] * whole + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


class Tiles(NamedTuple):
    forward: Tile
    queries_gradient: Tile
    context_gradient: Tile


# Best first. A warp has 16 of the held rows: with more, its float32 sums spill out of its registers.
_CANDIDATES = (
    Tile(128, 64, warps=8, stages=3),
    Tile(128, 64, warps=8, stages=2),
    Tile(128, 32, warps=8, stages=3),
    Tile(128, 32, warps=8, stages=2),
    Tile(64, 32, warps=4, stages=3),
    Tile(64, 32, warps=4, stages=2),
    Tile(32, 32, warps=4, stages=2),
    Tile(32, 16, warps=4, stages=2),
    Tile(16, 16, warps=4, stages=2),
)
# The GPUs with more than this (Hopper and its heirs) multiply straight from shared memory,
# which keeps one more visited block there.
_LARGE_SHARED_MEMORY = 200_000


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


@dataclass(frozen=True)
class Fused:
    """A `Kernel`. With `interpret` it runs, slowly, on any device."""

    tiles: Tiles
    # A chunk reads few of a long row's key blocks, and even a program with nothing to do takes time to start.
    most_context_programs: int = 8192
    interpret: bool = False

    def forward(self, queries: Array, context: KeyValues, ranges: Ranges) -> Attended:
        tile = self.tiles.forward
        lanes = _Lanes.of(queries, context, tile.held)
        inputs = lanes.inputs(queries, context, ranges)
        results = (
            jax.ShapeDtypeStruct((lanes.padded, lanes.kv_heads, context.values.shape[-1]), queries.dtype),
            jax.ShapeDtypeStruct((lanes.kv_heads, lanes.padded), jnp.float32),
        )
        call = self._call(forward, tile, (lanes.padded // tile.held, lanes.kv_heads), results)
        output, log_sum_exp = call(inputs, _walk(*_overlap(inputs, tile.held, tile.visited)))
        return Attended(lanes.unfold(output), lanes.unfold(log_sum_exp.T))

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
        multiple = max(self.tiles.queries_gradient.held, self.tiles.context_gradient.visited)
        lanes = _Lanes.of(queries, context, multiple)
        inputs = lanes.inputs(queries, context, ranges)
        occupied = inputs.first <= inputs.last
        log2_sum = jnp.where(occupied, lanes.fold(log_sum_exp).T * _LOG2_E, -MASKED)
        upstream = Upstream(lanes.fold(d_output), log2_sum, lanes.fold(delta).T)
        d_queries = self._queries_gradient(inputs, upstream)
        return lanes.unfold(d_queries), self._context_gradient(inputs, upstream, d_context)

    def _queries_gradient(self, inputs: Inputs, upstream: Upstream) -> Array:
        tile, (lanes, kv_heads, _) = self.tiles.queries_gradient, inputs.queries.shape
        grid = lanes // tile.held, kv_heads
        call = self._call(queries_gradient, tile, grid, _like(inputs.queries))
        return call(inputs, upstream, _walk(*_overlap(inputs, tile.held, tile.visited)))

    def _context_gradient(self, inputs: Inputs, upstream: Upstream, d_context: KeyValues) -> KeyValues:
        tile, kv_heads = self.tiles.context_gradient, inputs.keys.shape[1]
        touched, covered = _overlap(inputs, tile.visited, tile.held)
        read = jnp.stack(_hull(touched.any(0)))
        operands = inputs, upstream, _walk(touched.T, covered.T), read
        grid = min(touched.shape[1], pl.cdiv(self.most_context_programs, kv_heads)), kv_heads
        before = len(jax.tree.leaves(operands))
        results = tuple(map(_like, d_context))
        call = self._call(context_gradient, tile, grid, results, {before: 0, before + 1: 1})
        return KeyValues(*call(*operands, d_context))

    def _call(
        self,
        program: Callable[..., None],
        tile: Tile,
        grid: tuple[int, int],
        results: Any,
        aliases: dict[int, int] | None = None,
    ) -> Callable[..., Any]:
        return pl.pallas_call(
            functools.partial(program, tile),
            out_shape=results,
            grid=grid,
            input_output_aliases=aliases or {},
            compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
            interpret=self.interpret,
            name=f"attention_{program.__name__}",
        )


def choose_tiles(key_size: int, value_size: int, item_bytes: int, shared_memory: int) -> Tiles:
    """The largest that fit. Heads too wide for any get the smallest, and the compiler has the last word."""
    key_bytes, value_bytes = (_padded(size) * item_bytes for size in (key_size, value_size))
    both = key_bytes + value_bytes

    def best(held_bytes: int, most_visited: int) -> Tile:
        def fits(tile: Tile) -> bool:
            buffers = tile.stages - (shared_memory < _LARGE_SHARED_MEMORY)
            # Only tall tiles of bfloat16 pass their scores from one product to the next in registers.
            scores = 0 if tile.held >= 64 and item_bytes == 2 else tile.held * tile.visited * item_bytes
            needed = tile.held * held_bytes + buffers * tile.visited * both + scores + 2048
            return tile.visited <= most_visited and needed <= shared_memory

        return next(filter(fits, _CANDIDATES), _CANDIDATES[-1])

    # The context's gradient keeps two sums, which leaves fewer registers for scores.
    return Tiles(best(key_bytes, 64), best(both, 64), best(both, 32))


def _padded(size: int) -> int:
    return -(-size // _NARROWEST) * _NARROWEST


@dataclass(frozen=True)
class _Lanes:
    """Between [queries, heads, ...] and [lanes, kv_heads, ...]. With no groups or padding, nothing moves."""

    count: int
    group: int
    kv_heads: int
    padded: int

    @classmethod
    def of(cls, queries: Array, context: KeyValues, multiple: int) -> "_Lanes":
        (count, heads), kv_heads = queries.shape[:2], context.keys.shape[1]
        group = heads // kv_heads
        return cls(count, group, kv_heads, pl.cdiv(count * group, multiple) * multiple)

    def inputs(self, queries: Array, context: KeyValues, ranges: Ranges) -> Inputs:
        first = jnp.maximum(ranges.first, 0).astype(jnp.int32).repeat(self.group)
        last = jnp.minimum(ranges.last, len(context.keys) - 1).astype(jnp.int32).repeat(self.group)
        return Inputs(self.fold(queries), *context, self._pad(first), self._pad(last, -1))

    def fold(self, array: Float[Array, "queries heads ..."]) -> Float[Array, "lanes kv_heads ..."]:
        rest = array.shape[2:]
        grouped = array.reshape(self.count, self.kv_heads, self.group, *rest).swapaxes(1, 2)
        return self._pad(grouped.reshape(-1, self.kv_heads, *rest))

    def unfold(self, array: Float[Array, "lanes kv_heads ..."]) -> Float[Array, "queries heads ..."]:
        rest = array.shape[2:]
        grouped = array[: self.count * self.group].reshape(self.count, self.group, self.kv_heads, *rest)
        return grouped.swapaxes(1, 2).reshape(self.count, -1, *rest)

    def _pad(self, array: Array, fill: int = 0) -> Array:
        widths = [(0, self.padded - len(array))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, constant_values=fill)


def _overlap(
    inputs: Inputs, lanes: int, keys: int
) -> tuple[Bool[Array, "lane_blocks key_blocks"], Bool[Array, "lane_blocks key_blocks"]]:
    """Whether some lane reads from a key block, and whether every lane that reads at all reads all of it."""
    first, last = (end.reshape(-1, lanes, 1) for end in (inputs.first, inputs.last))
    starts = jnp.arange(0, len(inputs.keys), keys)
    ends = starts + keys - 1
    touched = ((first <= last) & (first <= ends) & (starts <= last)).any(1)
    return touched, touched & ((first > last) | ((first <= starts) & (ends <= last))).all(1)


def _walk(touched: Bool[Array, "held visited"], covered: Bool[Array, "held visited"]) -> Walk:
    """Only the first run of covered blocks is inner. Masking any others costs time, and is still right."""
    start, stop = _hull(touched)
    inner_start = jnp.where(covered.any(-1), _hull(covered)[0], stop)
    index = jnp.arange(covered.shape[-1], dtype=jnp.int32)
    after = ~covered & (index >= inner_start[:, None])
    return Walk(start, inner_start, jnp.where(after, index, len(index)).min(-1), stop)


def _hull(marked: Bool[Array, "*outer blocks"]) -> tuple[Int[Array, "*outer"], Int[Array, "*outer"]]:
    """From the first marked block to just after the last; 0 to 0 if none is."""
    index = jnp.arange(marked.shape[-1], dtype=jnp.int32)
    stop = jnp.where(marked, index + 1, 0).max(-1)
    return jnp.where(marked, index, stop[..., None]).min(-1), stop


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def forward(tile: Tile, inputs: Inputs, walk: Walk, output: Ref, log_sum_exp: Ref) -> None:
    block, head = pl.program_id(0), pl.program_id(1)
    lanes = _Block(block, tile.held, head, tile)
    queries = lanes.load(inputs.queries)
    first, last = inputs.first[lanes.slice], inputs.last[lanes.slice]

    def visit(index: Array, state: tuple[Array, Array, Columns], edge: bool) -> tuple[Array, Array, Columns]:
        peak, total, summed = state
        keys = _Block(index, tile.visited, head, tile)
        scores = _inner_products(queries, keys.load(inputs.keys))
        if edge:
            scores = jnp.where(_within(keys.positions[None], first[:, None], last[:, None]), scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(1) * _LOG2_E)
        weights = jnp.exp2(scores * _LOG2_E - new_peak[:, None])
        kept = jnp.exp2(peak - new_peak)
        summed = _add_products([piece * kept[:, None] for piece in summed], weights, keys.load(inputs.values))
        return new_peak, total * kept + weights.sum(1), summed

    # The peak starts above MASKED, so masked scores weigh nothing before a visible one turns up.
    peak = jnp.full(tile.held, MASKED / 2, jnp.float32)
    peak, total, summed = _follow(walk, block, visit, (peak, jnp.zeros_like(peak), lanes.zeros(output)))
    occupied = first <= last  # Lanes with no keys went unmasked through the inner blocks.
    scale = jnp.where(occupied, 1 / total, 0.0)
    lanes.store(output, [piece * scale[:, None] for piece in summed])
    log_sum_exp[head, lanes.slice] = jnp.where(occupied, peak / _LOG2_E + jnp.log(total), MASKED)


def queries_gradient(tile: Tile, inputs: Inputs, upstream: Upstream, walk: Walk, d_queries: Ref) -> None:
    block, head = pl.program_id(0), pl.program_id(1)
    lanes = _Block(block, tile.held, head, tile)
    queries, d_output = lanes.load(inputs.queries), lanes.load(upstream.d_output)
    first, last = inputs.first[lanes.slice], inputs.last[lanes.slice]
    log2_sum, delta = upstream.log2_sum[head, lanes.slice], upstream.delta[head, lanes.slice]

    def visit(index: Array, summed: Columns, edge: bool) -> Columns:
        here = _Block(index, tile.visited, head, tile)
        keys = here.load(inputs.keys)
        weights = jnp.exp2(_inner_products(queries, keys) * _LOG2_E - log2_sum[:, None])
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

    def visit_block(number: Array, _: None) -> None:
        block = lowest + number * stride
        work = functools.partial(_add_to_context, tile, inputs, upstream, walk, d_keys, d_values, block, head)
        pl.when(walk.start[block] < walk.stop[block])(work)

    lax.fori_loop(0, lax.div(read[1] - lowest + stride - 1, stride), visit_block, None)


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
    def visit(index: Array, summed: tuple[Columns, Columns], edge: bool) -> tuple[Columns, Columns]:
        lanes = _Block(index, tile.visited, head, tile)
        queries, d_output = lanes.load(inputs.queries), lanes.load(upstream.d_output)
        log2_sum, delta = upstream.log2_sum[head, lanes.slice], upstream.delta[head, lanes.slice]
        weights = jnp.exp2(_inner_products(keys, queries) * _LOG2_E - log2_sum[None])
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

    def zeros(self, array: Ref) -> Columns:
        return [
            jnp.zeros((self.length, width), jnp.float32) for width in self.tile.piece_widths(array.shape[-1])
        ]

    def load(self, array: Ref) -> Columns:
        return [
            triton.load(view, mask=mask, other=None if mask is None else 0.0)
            for view, mask in self._views(array)
        ]

    def store(self, array: Ref, pieces: Columns) -> None:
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


def _add_products(summed: Columns, left: Array, right: Columns) -> Columns:
    left = left.astype(right[0].dtype)
    return [total + _dot(left, piece, axis=0) for total, piece in zip(summed, right, strict=True)]


def _dot(left: Array, right: Array, axis: int) -> Array:
    return lax.dot_general(left, right, (((1,), (axis,)), ((), ())), precision(left.dtype), jnp.float32)
