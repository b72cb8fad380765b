"""Passing whole sequences through the target, packed into one row."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdraft.models.architecture import LayerConfig
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import Target, build_layer
from jaxdraft.ops.attention import Kernel, KeyValues, Ranges

Item = TypeVar("Item")

_CPU_ROW_TOKENS, _GPU_ROW_TOKENS = 2048, 8192
_KEY_BLOCK = 128  # A multiple of the blocks of keys that attention visits on a CPU.
_SHORTEST_ROW = 64


@dataclass(frozen=True)
class Packed:
    """Sequences laid end to end, in *cells*, and the *tokens* that must be computed to fill those.

    Where sequences share a prefix, such as a system prompt, several cells can share one token.
    """

    starts: Int[np.ndarray, "edges"]  # of each sequence, then the end of the last
    token_at: Int[np.ndarray, "cells"]
    cell_of: Int[np.ndarray, "tokens"]  # the first cell that holds it; -1 for padding
    token_ids: Int[np.ndarray, "tokens"]
    positions: Int[np.ndarray, "tokens"]

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int] | np.ndarray], share: bool = False) -> "Packed":
        lengths = [len(sequence) for sequence in sequences]
        token_ids = np.concatenate(sequences).astype(np.int32)
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        token_at = _number_prefixes(sequences) if share else np.arange(len(token_ids), dtype=np.int32)
        cell_of = np.unique(token_at, return_index=True)[1].astype(np.int32)
        tokens = rounded_size(len(cell_of))
        # Spare cells cost little, and one size for them keeps sharing from multiplying the shapes.
        cells = rounded_size(len(token_at), _row_tokens()) if share else tokens
        return cls(
            np.cumsum([0, *lengths]),
            padded(token_at, cells),
            padded(cell_of, tokens, -1),
            padded(token_ids[cell_of], tokens),
            padded(positions[cell_of], tokens),
        )

    def aligned(self) -> "Packed":
        """The same unshared tokens, in a whole row and with each sequence's keys in blocks of their own.
        A CPU then rounds a sequence alike, whatever it is packed with."""
        lengths = np.diff(self.starts)
        starts = np.cumsum([0, *(-(-lengths // _KEY_BLOCK) * _KEY_BLOCK)])
        cells = starts[:-1].repeat(lengths) + self.positions[: lengths.sum()]
        token_at = np.zeros(max(1 << int(starts[-1] - 1).bit_length(), _KEY_BLOCK), np.int32)
        token_at[cells] = np.arange(len(cells))
        size = max(len(self.token_ids), _row_tokens())
        cell_of = padded(cells.astype(np.int32), size, -1)
        return Packed(starts, token_at, cell_of, padded(self.token_ids, size), padded(self.positions, size))

    def ranges(self, window: int | None) -> Ranges:
        reach = self.positions if window is None else np.minimum(self.positions, window - 1)
        return Ranges(jnp.asarray(np.maximum(self.cell_of - reach, 0)), jnp.asarray(self.cell_of))

    def destinations(self, slots: Sequence[int], spare: int) -> tuple[np.ndarray, np.ndarray]:
        """The slot and position of each cell, given each sequence's slot. Padding goes to `spare`."""
        slot_at = np.array(slots, np.int32).repeat(np.diff(self.starts))
        return padded(slot_at, len(self.token_at), spare), self.positions[self.token_at]

    def tokens_of(self, sequence: int) -> Int[np.ndarray, "length"]:
        return self.token_at[self.starts[sequence] : self.starts[sequence + 1]]


def prefill(
    target: Target,
    packed: Packed,
    boundaries: Sequence[int],
    keep: Callable[[int, KeyValues], None] | None = None,
) -> Float[Array, "tokens boundaries hidden"]:
    """The states at these boundaries. `keep` is given each layer's number, and its keys at every cell."""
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


def _row_tokens() -> int:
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
        if row and tokens + length(item) > _row_tokens():
            yield row
            row, tokens = [], 0
        row.append(item)
        tokens += length(item)
    if row:
        yield row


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


def _number_prefixes(sequences: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """Gives two cells the same number if their sequences agree up to and including them."""
    known: dict[tuple[int, int], int] = {}
    numbers = []
    for sequence in sequences:
        number = -1
        for token in sequence:
            number = known.setdefault((number, token), len(known))
            numbers.append(number)
    return np.array(numbers, np.int32)
