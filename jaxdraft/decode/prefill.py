"""One layer's cache of keys and values, in pages that a slot takes as its sequence grows.

Attention goes over the pages and not over the slots: each page meets its own slot's queries, and a slot's
results are then merged. So no page is gathered, and a long sequence costs the others nothing.

Passing whole sequences through the target, packed into one row.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdraft.models.architecture import LayerConfig
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import Target, build_layer
from jaxdraft.ops.attention import MASKED, Kernel, KeyValues, Ranges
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


Item = TypeVar("Item")

_CPU_ROW_TOKENS, _GPU_ROW_TOKENS = 2048, 8192
_KEY_BLOCK = 128  # A multiple of the blocks of keys that attention visits on a CPU.
_SHORTEST_ROW = 64


def row_tokens() -> int:
    return _CPU_ROW_TOKENS if jax.default_backend() == "cpu" else _GPU_ROW_TOKENS


def rounded_size(size: int, smallest: int = _SHORTEST_ROW) -> int:
    """The next of 64, 96, 128, 192, 256 and so on: few shapes to compile, and little padding."""
    step = 2 ** max((size - 1).bit_length() - 2, 0)
    return max(-(-size // step) * step, smallest)


def padded(array: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    return np.concatenate([array, np.full((size - len(array), *array.shape[1:]), fill, array.dtype)])


def in_rows(items: Iterable[Item], length: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Groups items in their order. One that is longer than a row gets a longer row to itself."""
    row: list[Item] = []
    tokens = 0
    for item in items:
        if row and tokens + length(item) > row_tokens():
            yield row
            row, tokens = [], 0
        row.append(item)
        tokens += length(item)
    if row:
        yield row


@dataclass(frozen=True)
class Packed:
    """Sequences laid end to end, in *places*, and the *tokens* that must be computed to fill those.

    Where sequences begin alike, as after a common system prompt, several places can share one token.
    """

    starts: Int[np.ndarray, "sequences+1"]
    token_at: Int[np.ndarray, "places"]
    place_of: Int[np.ndarray, "tokens"]  # the first place that holds it; -1 for padding
    token_ids: Int[np.ndarray, "tokens"]
    positions: Int[np.ndarray, "tokens"]

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int] | np.ndarray], share: bool = False) -> "Packed":
        lengths = [len(sequence) for sequence in sequences]
        token_ids = np.concatenate(sequences).astype(np.int32)
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        token_at = _number_prefixes(sequences) if share else np.arange(len(token_ids), dtype=np.int32)
        place_of = np.unique(token_at, return_index=True)[1].astype(np.int32)
        tokens = rounded_size(len(place_of))
        # Spare places cost little, and one size for them keeps sharing from multiplying the shapes.
        places = rounded_size(len(token_at), row_tokens()) if share else tokens
        return cls(
            np.cumsum([0, *lengths]),
            padded(token_at, places),
            padded(place_of, tokens, -1),
            padded(token_ids[place_of], tokens),
            padded(positions[place_of], tokens),
        )

    def aligned(self) -> "Packed":
        """The same unshared tokens, in a whole row and with each sequence's keys in blocks of their own.
        A CPU then rounds a sequence alike, whatever it is packed with."""
        lengths = np.diff(self.starts)
        starts = np.cumsum([0, *(-(-lengths // _KEY_BLOCK) * _KEY_BLOCK)])
        places = starts[:-1].repeat(lengths) + self.positions[: lengths.sum()]
        token_at = np.zeros(max(1 << int(starts[-1] - 1).bit_length(), _KEY_BLOCK), np.int32)
        token_at[places] = np.arange(len(places))
        size = max(len(self.token_ids), row_tokens())
        place_of = padded(places.astype(np.int32), size, -1)
        return Packed(starts, token_at, place_of, padded(self.token_ids, size), padded(self.positions, size))

    def ranges(self, window: int | None) -> Ranges:
        reach = self.positions if window is None else np.minimum(self.positions, window - 1)
        return Ranges(jnp.asarray(np.maximum(self.place_of - reach, 0)), jnp.asarray(self.place_of))

    def destinations(self, slots: Sequence[int], spare: int) -> tuple[np.ndarray, np.ndarray]:
        """The slot and position of each place, given each sequence's slot. Padding goes to `spare`."""
        slot_at = np.array(slots, np.int32).repeat(np.diff(self.starts))
        return padded(slot_at, len(self.token_at), spare), self.positions[self.token_at]

    def tokens_of(self, sequence: int) -> Int[np.ndarray, "length"]:
        return self.token_at[self.starts[sequence] : self.starts[sequence + 1]]


def _number_prefixes(sequences: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """Gives two places the same number if their sequences agree up to and including them."""
    known: dict[tuple[int, int], int] = {}
    numbers = []
    for sequence in sequences:
        number = -1
        for token in sequence:
            number = known.setdefault((number, token), len(known))
            numbers.append(number)
    return np.array(numbers, np.int32)


def prefill(
    target: Target,
    packed: Packed,
    boundaries: Sequence[int],
    keep: Callable[[int, KeyValues], None] | None = None,
) -> Float[Array, "tokens boundaries hidden"]:
    """The states at these boundaries. `keep` is given each layer's number, and its keys at every place."""
    config = target.config
    ranges = {window: packed.ranges(window) for window in set(config.windows)}
    positions, token_at = jnp.asarray(packed.positions), jnp.asarray(packed.token_at)
    hidden = embed(target.embedding, packed.token_ids)
    states = {0: hidden}
    for number, (weights, window) in enumerate(zip(target.layers, config.windows, strict=True)):
        hidden, context = _layer(
            config.layer, target.attention, weights, hidden, positions, token_at, ranges[window]
        )
        if number + 1 in boundaries:
            states[number + 1] = hidden
        if keep:
            keep(number, context)
    return jnp.stack([states[boundary] for boundary in boundaries], axis=1)


@jax.jit
def embed(embedding: Float[Array, "vocab hidden"], token_ids: Int[Array, "*tokens"]) -> Array:
    return embedding[token_ids]


@functools.partial(jax.jit, static_argnames=("config", "kernel"))
def _layer(
    config: LayerConfig,
    kernel: Kernel,
    weights: Weights,
    hidden: Array,
    positions: Array,
    token_at: Array,
    ranges: Ranges,
) -> tuple[Array, KeyValues]:
    contexts = []

    def attend(queries: Array, own: KeyValues) -> Array:
        contexts.append(KeyValues(own.keys[token_at], own.values[token_at]))
        return kernel.forward(queries, contexts[0], ranges).output

    return build_layer(config, weights)(hidden, positions, attend), contexts[0]
