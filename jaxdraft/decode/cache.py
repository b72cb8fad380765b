"""The paged cache of keys and values. A slot takes pages as its sequence grows.

Attention goes over the pages and not over the slots: each page meets its own slot's queries, and a slot's
results are then merged. So no page is gathered, and a long sequence costs the others nothing.
"""

import functools
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdraft.decode.prefill import padded, rounded_size
from jaxdraft.models.architecture import LayerConfig
from jaxdraft.ops.attention import MASKED, KeyValues
from jaxdraft.ops.products import precision

PAGE_TOKENS = 64
FREE = 2**30  # The slot of a page that nobody has. Scatters drop it.
_FEWEST_PAGES = 32


class Cache(NamedTuple):
    keys: Float[Array, "pages kv_heads page_tokens key_size"]
    values: Float[Array, "pages kv_heads page_tokens value_size"]
    table: Int[Array | np.ndarray, "pages 2"]  # each page's slot, and its number within that slot


class PagedCaches:
    """The caches of all layers, which share one table of pages. Their size follows the pages in use."""

    def __init__(self, configs: Sequence[LayerConfig], dtype: np.dtype) -> None:
        self.layers: list[Cache] = []
        self._configs, self._dtype = configs, dtype
        self._table = np.zeros((0, 2), np.int32)
        token_size = sum(math.prod(layer.key_shape) + math.prod(layer.value_shape) for layer in configs)
        self.most_pages = _memory_budget() // (PAGE_TOKENS * token_size * dtype.itemsize)

    def move(self, slot: int, new_slot: int) -> None:
        """Gives a slot's pages to another, or to `FREE`."""
        self._table[self._table[:, 0] == slot, 0] = new_slot

    def allocate(self, pages_by_slot: dict[int, int]) -> None:
        """Adds pages until each slot has so many. Attention reads every page, so few are kept spare."""
        wanted = sum(pages_by_slot.values())
        # Shrinking waits for a margin, or a steady load would resize at every step.
        if not wanted <= len(self._table) <= rounded_size(wanted * 9 // 8, _FEWEST_PAGES):
            self._resize(min(rounded_size(wanted, _FEWEST_PAGES), max(self.most_pages, wanted)))
        owners = self._table[:, 0]
        held = np.bincount(owners[owners != FREE], minlength=max(pages_by_slot) + 1).tolist()
        free = iter(np.flatnonzero(owners == FREE))
        for slot, pages in pages_by_slot.items():
            for number in range(held[slot], pages):
                self._table[next(free)] = slot, number
        table = self._table.copy()  # A device may read it after it has changed.
        self.layers = [cache._replace(table=table) for cache in self.layers]

    def _resize(self, pages: int) -> None:
        used = np.flatnonzero(self._table[:, 0] != FREE).astype(np.int32)
        self._table = padded(self._table[used], pages, FREE)
        if not self.layers:
            self.layers = [self._empty(config, pages) for config in self._configs]
            return
        for number, cache in enumerate(self.layers):  # One at a time, so that only one exists twice.
            self.layers[number] = jax.block_until_ready(_keep_pages(cache, padded(used, pages)))

    def _empty(self, config: LayerConfig, pages: int) -> Cache:
        shapes = (config.key_shape, config.value_shape)
        keys, values = (jnp.zeros((pages, heads, PAGE_TOKENS, size), self._dtype) for heads, size in shapes)
        return Cache(keys, values, self._table)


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
        head_pages = pages[..., None] * heads + jnp.arange(heads)
        rows = head_pages * PAGE_TOKENS + positions[..., None] % PAGE_TOKENS
        written = array.reshape(-1, size).at[rows].set(update.astype(array.dtype), mode="drop")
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


@jax.jit
def _keep_pages(cache: Cache, kept: Int[Array, "pages"]) -> Cache:
    return jax.tree.map(lambda array: array[kept], cache)


def _memory_budget() -> int:
    """Bytes: half of what an accelerator has free, or a quarter of the host's memory."""
    if stats := jax.local_devices()[0].memory_stats():
        return (stats["bytes_limit"] - stats["bytes_in_use"]) // 2
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4
