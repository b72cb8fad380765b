"""Attention over ranges of keys.

Each query sees the keys from `first` to `last`, inclusive. Segments, causality and sliding windows all
become such ranges. A query whose range is empty gets an output of 0 and a log-sum-exp of `MASKED`.
Queries arrive already scaled, and query head h reads key head h // (heads / kv_heads).
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdraft.ops.products import precision

# Finite, so that the difference of two masked scores is not NaN.
MASKED = -1e30


class KeyValues(NamedTuple):
    keys: Float[Array, "*tokens kv_heads key_size"]
    values: Float[Array, "*tokens kv_heads value_size"]


class Ranges(NamedTuple):
    first: Int[Array, "queries"]
    last: Int[Array, "queries"]


class Attended(NamedTuple):
    output: Float[Array, "queries heads value_size"]
    log_sum_exp: Float[Array, "queries heads"]  # float32


class Kernel(Protocol):
    """A hashable way to compute attention, for any number of queries and keys."""

    def forward(self, queries: Array, context: KeyValues, ranges: Ranges) -> Attended: ...

    def backward(
        self,
        queries: Array,
        context: KeyValues,
        ranges: Ranges,
        log_sum_exp: Float[Array, "queries heads"],
        d_output: Float[Array, "queries heads value_size"],
        delta: Float[Array, "queries heads"],
        d_context: KeyValues,
    ) -> tuple[Array, KeyValues]:
        """Returns the queries' gradient, and the float32 `d_context` with this call's share added in place.

        With p = exp(scores - log_sum_exp), the scores' gradient is p * (d_output . values - delta).
        """


def attend(kernel: Kernel, queries: Array, context: KeyValues, ranges: Ranges) -> Attended:
    """Both results are differentiable in the queries, keys and values."""
    accumulator = jax.tree.map(lambda part: part.astype(jnp.float32), context)
    return attend_accumulating(kernel, queries, jax.lax.stop_gradient(context), ranges, accumulator)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend_accumulating(
    kernel: Kernel, queries: Array, context: KeyValues, ranges: Ranges, accumulator: KeyValues
) -> tuple[Attended, KeyValues]:
    """Like `attend`, but the context's gradient is added to the one that flows through `accumulator`.

    Autodiff would make a zeroed, row-long gradient for each call and sum them. With one accumulator threaded
    through many calls, each adds to the few blocks that it read. Only its shape matters on the way forward.
    """
    return kernel.forward(queries, context, ranges), accumulator


def _forward(
    kernel: Kernel, queries: Array, context: KeyValues, ranges: Ranges, accumulator: KeyValues
) -> tuple[tuple[Attended, KeyValues], Any]:
    attended = kernel.forward(queries, context, ranges)
    return (attended, accumulator), (queries, context, ranges, attended)


def _backward(kernel: Kernel, saved: Any, gradients: tuple[Attended, KeyValues]) -> tuple[Any, ...]:
    queries, context, ranges, (output, log_sum_exp) = saved
    (d_output, d_log_sum_exp), d_context = gradients
    delta = jnp.sum(output.astype(jnp.float32) * d_output, axis=-1) - d_log_sum_exp
    d_queries, d_context = kernel.backward(queries, context, ranges, log_sum_exp, d_output, delta, d_context)
    return d_queries, None, None, d_context


attend_accumulating.defvjp(_forward, _backward)


def merge_own_keys(
    attended: Attended, queries: Float[Array, "queries heads key_size"], own: Sequence[KeyValues]
) -> Float[Array, "queries heads value_size"]:
    """Extends each query's softmax over further keys that it alone sees, one from each item of `own`."""
    if not own:
        return attended.output
    count, heads = attended.log_sum_exp.shape
    grouped = (count, own[0].keys.shape[1], -1)
    wide = queries.reshape(*grouped, queries.shape[-1]).astype(jnp.float32)
    scores = [attended.log_sum_exp.reshape(grouped), *((wide * k[:, :, None]).sum(-1) for k, _ in own)]
    values = [attended.output.reshape(*grouped, attended.output.shape[-1]), *(v[:, :, None] for _, v in own)]
    shares = jax.nn.softmax(jnp.stack(scores), axis=0)
    merged = functools.reduce(jnp.add, (shares[i, ..., None] * value for i, value in enumerate(values)))
    return merged.reshape(count, heads, -1).astype(attended.output.dtype)


def merge_block_keys(
    attended: Attended, queries: Float[Array, "blocks slots heads key_size"], own: KeyValues, causal: bool
) -> Float[Array, "blocks slots heads value_size"]:
    """Extends each query's softmax over the keys of its block's slots. `attended` has the slots in a line."""
    (blocks, slots, heads, _), kv_heads = queries.shape, own.keys.shape[2]
    grouped = (blocks, slots, kv_heads, heads // kv_heads, -1)
    multiply = functools.partial(
        jnp.einsum, precision=precision(queries.dtype), preferred_element_type=jnp.float32
    )
    scores = multiply("bqhgd,bkhd->bqhgk", queries.reshape(grouped), own.keys)
    if causal:
        scores = jnp.where(jnp.tri(slots, dtype=bool)[:, None, None], scores, MASKED)
    shares = jax.nn.softmax(jnp.concatenate([attended.log_sum_exp.reshape(grouped), scores], axis=-1))
    inside = multiply("bqhgk,bkhd->bqhgd", shares[..., 1:].astype(own.values.dtype), own.values)
    merged = shares[..., :1] * attended.output.reshape(grouped) + inside
    return merged.reshape(blocks, slots, heads, -1).astype(attended.output.dtype)


def attend_densely(queries: Array, context: KeyValues, ranges: Ranges) -> Attended:
    """The plain reference that kernels are checked against. It holds every score at once, in float32."""
    group = queries.shape[1] // context.keys.shape[1]
    keys, values = (jnp.repeat(part, group, axis=1).astype(jnp.float32) for part in context)
    index = jnp.arange(len(keys))
    visible = ((ranges.first[:, None] <= index) & (index <= ranges.last[:, None]))[:, None]
    scores = jnp.where(visible, jnp.einsum("qhd,khd->qhk", queries, keys, precision="highest"), MASKED)
    weights = jax.nn.softmax(scores, axis=-1) * visible
    output = jnp.einsum("qhk,khd->qhd", weights, values, precision="highest")
    return Attended(output.astype(queries.dtype), jax.nn.logsumexp(scores, axis=-1))
