"""One layer's cache of keys and values, in pages that a slot takes as its sequence grows.

Attention goes over the pages and not over the slots: each page meets its own slot's queries, and a slot's
results are then merged. So no page is gathered, and a long sequence costs the others nothing.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdraft.models.architecture import LayerConfig
from jaxdraft.ops.attention import MASKED, KeyValues
from jaxdraft.ops.products import precision

PAGE_TOKENS = 64
FREE = 2**30  # The slot of a page that nobody has. Scatters drop it.


class Cache(NamedTuple):
    keys: Float[Array, "pages kv_heads page_tokens key_size"]
    values: Float[Array, "pages kv_heads page_tokens value_size"]
    table: Int[Array | np.ndarray, "pages 2"]  # each page's slot, and its number within that slot


def empty_cache(config: LayerConfig, table: np.ndarray, dtype: jax.typing.DTypeLike) -> Cache:
    shapes = (config.key_shape, config.value_shape)
    keys, values = (jnp.zeros((len(table), heads, PAGE_TOKENS, size), dtype) for heads, size in shapes)
    return Cache(keys, values, table)


@jax.jit
def resized(cache: Cache, kept: Int[Array, "pages"]) -> Cache:
    return jax.tree.map(lambda array: array[kept], cache)


@functools.partial(jax.jit, donate_argnames="cache")
def write(
    cache: Cache, new: KeyValues, slots: Int[Array, "*#tokens"], positions: Int[Array, "*tokens"]
) -> Cache:
    """Tokens that have no page are dropped."""
    owners, numbers = cache.table.T
    holds = (owners == slots[..., None]) & (numbers == positions[..., None] // PAGE_TOKENS)
    pages = jnp.where(holds, jnp.arange(len(owners)), len(owners)).min(-1)

    def scatter(array: Array, update: Array) -> Array:
        # XLA scatters along a leading axis in place; along inner ones it transposes the whole cache.
        _, heads, _, size = array.shape
        places = (pages[..., None] * heads + jnp.arange(heads)) * PAGE_TOKENS + positions[
            ..., None
        ] % PAGE_TOKENS
        written = array.reshape(-1, size).at[places].set(update.astype(array.dtype), mode="drop")
        return written.reshape(array.shape)

    return Cache(scatter(cache.keys, new.keys), scatter(cache.values, new.values), cache.table)


def attend_cached(
    cache: Cache,
    queries: Float[Array, "slots width heads key_size"],
    own: KeyValues,
    positions: Int[Array, "slots width"],
    window: int | None,
    causal: bool = True,
) -> tuple[Float[Array, "slots width heads value_size"], Cache]:
    """Writes the tokens' own keys, and attends up to each one's own, or if not `causal` up to the last.

    What lies beyond that is masked, so neither rejected drafts nor a page's earlier owner need clearing.
    """
    slots, width, heads, _ = queries.shape
    kv_heads = cache.keys.shape[1]
    cache = write(cache, own, jnp.arange(slots)[:, None], positions)
    owners, numbers = cache.table.T

    grouped = queries.reshape(slots, width, kv_heads, heads // kv_heads, -1).swapaxes(1, 2)
    grouped = grouped.reshape(slots, kv_heads, -1, queries.shape[-1])
    of_queries = positions.repeat(heads // kv_heads, axis=1)[owners, None, None, :]
    of_keys = (numbers[:, None] * PAGE_TOKENS + jnp.arange(PAGE_TOKENS))[:, None, :, None]
    visible = of_keys <= (of_queries if causal else of_queries[..., -1:])
    if window:
        visible &= of_queries - of_keys < window

    multiply = functools.partial(
        jnp.einsum, precision=precision(queries.dtype), preferred_element_type=jnp.float32
    )
    scores = jnp.where(visible, multiply("phkd,phqd->phkq", cache.keys, grouped[owners]), MASKED)
    scores = scores.swapaxes(2, 3)
    largest = jax.ops.segment_max(scores.max(-1, keepdims=True), owners, slots)
    weights = jnp.exp(scores - largest[owners])
    weighted = multiply("phqk,phkd->phqd", weights.astype(cache.values.dtype), cache.values)
    # The largest weight is 1, so only an idle slot has a smaller total.
    totals = jax.ops.segment_sum(weights.sum(-1, keepdims=True), owners, slots).clip(1)
    output = (jax.ops.segment_sum(weighted, owners, slots) / totals).astype(cache.values.dtype)
    output = output.reshape(slots, kv_heads, width, -1).swapaxes(1, 2)
    return output.reshape(slots, width, heads, -1), cache
