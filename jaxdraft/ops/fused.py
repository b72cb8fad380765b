"""Range attention as Pallas kernels for the Triton backend: scores never leave the chip."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from jaxdraft.ops import fused_programs as programs
from jaxdraft.ops.attention import MASKED, Attended, KeyValues, Ranges
from jaxdraft.ops.fused_programs import Inputs, Upstream, Walk
from jaxdraft.ops.fused_tiles import Tile, Tiles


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
        call = self._call(programs.forward, tile, (lanes.padded // tile.held, lanes.kv_heads), results)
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
        log2_sum = jnp.where(occupied, lanes.fold(log_sum_exp).T * programs.LOG2_E, -MASKED)
        upstream = Upstream(lanes.fold(d_output), log2_sum, lanes.fold(delta).T)
        d_queries = self._queries_gradient(inputs, upstream)
        return lanes.unfold(d_queries), self._context_gradient(inputs, upstream, d_context)

    def _queries_gradient(self, inputs: Inputs, upstream: Upstream) -> Array:
        tile, (lanes, kv_heads, _) = self.tiles.queries_gradient, inputs.queries.shape
        grid = lanes // tile.held, kv_heads
        call = self._call(programs.queries_gradient, tile, grid, _like(inputs.queries))
        return call(inputs, upstream, _walk(*_overlap(inputs, tile.held, tile.visited)))

    def _context_gradient(self, inputs: Inputs, upstream: Upstream, d_context: KeyValues) -> KeyValues:
        tile, kv_heads = self.tiles.context_gradient, inputs.keys.shape[1]
        touched, covered = _overlap(inputs, tile.visited, tile.held)
        read = jnp.stack(_hull(touched.any(0)))
        operands = inputs, upstream, _walk(touched.T, covered.T), read
        grid = min(touched.shape[1], pl.cdiv(self.most_context_programs, kv_heads)), kv_heads
        before = len(jax.tree.leaves(operands))
        results = tuple(map(_like, d_context))
        call = self._call(programs.context_gradient, tile, grid, results, {before: 0, before + 1: 1})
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
