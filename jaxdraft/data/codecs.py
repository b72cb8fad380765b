"""The types that hidden states are stored in.

A new one is a subclass of `Codec` and a line in `CODECS`. The settings' `Storage` repeats the names, so that
the command line need not load NumPy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import ml_dtypes
import numpy as np
from jaxtyping import Float, UInt8, UInt16, UInt32

from jaxdraft.config.commands import Storage

A = TypeVar("A")
Layout = list[tuple[tuple[int, ...], np.dtype]]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_BLOCK_VALUES = 1 << 19  # Larger blocks leave the processor's cache; smaller ones contend for the GIL.
_MANTISSA = 23  # bits of a float32
_LARGEST = 0x7F7F0000  # the bits of the largest bfloat16, as a float32
_KNEE_EXPONENTS = 16, 246  # Between these no level is subnormal, which devices flush, and no sum overflows.
_KNEE_CHANNELS = 128  # are enough to find a state's small values


@dataclass(frozen=True, kw_only=True)
class Codec:
    """Turns states into arrays with the same leading axes, and back. This one only casts them to `dtype`.

    A state is coded from its own values alone, so it decodes the same in whichever shard or store it lies.
    """

    name: Storage
    write_rate: float  # bytes of bfloat16 states that one core stores in a second, by scripts/bench_data.py
    dtype: np.dtype = BFLOAT16  # of the decoded states
    error: float = 0.0  # the most that coding usually moves a bfloat16 state, as a share of its length

    fields: ClassVar[tuple[str, ...]] = ("",)  # what each array adds to the name of the states in a shard

    def layout(self, shape: tuple[int, ...]) -> Layout:
        """The shape and type of each array, for states of this shape."""
        return [(shape, self.dtype)]

    def encode(self, states: Float[np.ndarray, "tokens *states hidden"]) -> tuple[np.ndarray, ...]:
        return (states.astype(self.dtype, copy=False),)

    def decode(self, arrays: Sequence[np.ndarray], hidden_size: int) -> np.ndarray:
        return arrays[0]

    def decode_on_device(self, arrays: Sequence[A], hidden_size: int, jnp: Any) -> A:
        """`decode`, to the bit. It is handed `jax.numpy`, which this package does not import."""
        return arrays[0]


@dataclass(frozen=True, kw_only=True)
class Quantized(Codec):
    """Four or eight bits a value.

    A few channels of a residual stream are always large, and a few tokens are huge in a few channels. So a
    state's largest values are kept aside in bfloat16. Each other value is a sign and a level of the state's
    own grid. Levels are even up to the grid's *knee*, a few times the state's small values, and beyond it
    they grow like a float's, so that large values cannot drown the small ones. Level `n` is the float32 whose
    bits are those of the knee plus `n` steps, less the knee.
    """

    bits: int

    fields: ClassVar[tuple[str, ...]] = ".codes", ".grid", ".outlier_channels", ".outlier_values"

    def outliers(self, hidden_size: int) -> int:
        """As many as fit in 55% of bfloat16's bytes, or 28%. Four bits need some at any width."""
        if self.bits == 8:
            return min(max(0, (hidden_size - 36) // 48), 96)
        return max(hidden_size // 75, min(hidden_size // 12, 16))

    def layout(self, shape: tuple[int, ...]) -> Layout:
        *leading, hidden_size = shape
        outliers = (*leading, self.outliers(hidden_size))
        return [
            ((*leading, math.ceil(hidden_size * self.bits / 8)), np.dtype(np.uint8)),
            ((*leading, 2), np.dtype(np.uint8)),  # the knee's exponent, and the step
            (outliers, np.dtype(np.uint16)),
            (outliers, BFLOAT16),
        ]

    def encode(self, states: Float[np.ndarray, "tokens *states hidden"]) -> tuple[np.ndarray, ...]:
        arrays = tuple(np.empty(*each) for each in self.layout(states.shape))
        for block in blocks(states.shape):
            bits = np.ascontiguousarray(states[block], BFLOAT16).view(np.uint16).reshape(-1, states.shape[-1])
            for array, values in zip(arrays, self._encode(bits), strict=True):
                array[block] = values.reshape(array[block].shape)
        return arrays

    def decode(self, arrays: Sequence[np.ndarray], hidden_size: int) -> np.ndarray:
        codes, grid, channels, outliers = arrays
        states = np.empty((*codes.shape[:-1], hidden_size), BFLOAT16)
        for block in blocks(states.shape):
            states[block] = self._values(codes[block], grid[block], hidden_size, np)
        np.put_along_axis(states, channels, outliers, -1)
        return states

    def decode_on_device(self, arrays: Sequence[A], hidden_size: int, jnp: Any) -> A:
        codes, grid, channels, outliers = arrays
        states = self._values(codes, grid, hidden_size, jnp)
        return jnp.put_along_axis(states, jnp.astype(channels, np.int32), outliers, -1, inplace=False)

    def _encode(self, bits: UInt16[np.ndarray, "states hidden"]) -> tuple[np.ndarray, ...]:
        """It works on bit patterns, for which NumPy has fast loops, and which order as magnitudes do."""
        hidden_size = bits.shape[-1]
        rest = hidden_size - self.outliers(hidden_size)
        sizes = (bits & 0x7FFF).astype(np.uint32)
        sizes <<= 16
        # With its channel in the low half, no key has an equal, and none needs the slow `argpartition`.
        keys = sizes | np.arange(hidden_size, dtype=np.uint32)
        keys.partition(rest - 1)
        channels = np.sort(keys[:, rest:]).astype(np.uint16)
        outliers = channels + np.arange(0, bits.size, hidden_size)[:, None]
        grid = self._grid(sizes, keys[:, rest - 1 : rest] & 0xFFFF0000)
        knee, step = self._knee_and_step(grid)

        np.add(sizes.view(np.float32), knee.view(np.float32), out=sizes.view(np.float32))
        sizes -= knee - step // 2
        sizes //= step
        codes = sizes.astype(np.uint8)
        codes.put(outliers, 0)
        codes += (bits >= 0x8000).view(np.uint8) * np.uint8(self._sign)
        return self._packed(codes), grid, channels, bits.take(outliers).view(BFLOAT16)

    def _grid(
        self, sizes: UInt32[np.ndarray, "states hidden"], largest: UInt32[np.ndarray, "states 1"]
    ) -> UInt8[np.ndarray, "states 2"]:
        some = np.sort(sizes[:, :: max(1, sizes.shape[-1] // _KNEE_CHANNELS)])
        dead = (some == 0).sum(axis=-1)
        lower_quartile = some[np.arange(len(some)), (3 * dead + some.shape[-1] - 1) // 4, None]
        small, large = ((each >> _MANTISSA).astype(np.int32) for each in (lower_quartile, largest))
        # Spread over more octaves than this, the levels would be too coarse for every value.
        exponent = np.clip(small + 3, large - (2 * self.bits - 3), large + 1).clip(*_KNEE_EXPONENTS)
        knee = exponent.astype(np.uint32) << _MANTISSA
        span = (largest.view(np.float32) + knee.view(np.float32)).view(np.uint32) - knee
        # The largest value is less than half a step above the top level.
        step = 2 * span // ((2 * self._sign - 1) * self._step_unit) + 1
        return np.concatenate([exponent, step], axis=-1).astype(np.uint8)

    def _knee_and_step(self, grid: Any) -> tuple[Any, Any]:
        grid = grid.astype(np.uint32)
        return grid[..., :1] << _MANTISSA, grid[..., 1:] * self._step_unit

    def _packed(self, codes: np.ndarray) -> np.ndarray:
        """Of four bits, the first half of the channels take the bytes' low halves."""
        if self.bits == 8:
            return codes
        half = (codes.shape[-1] + 1) // 2
        codes[..., : codes.shape[-1] - half] += codes[..., half:] * np.uint8(16)
        return codes[..., :half]

    def _values(self, codes: Any, grid: Any, hidden_size: int, xp: Any) -> Any:
        """All but the outliers. Only the last rounding is inexact, so NumPy and JAX agree to the bit."""
        if self.bits == 4:
            codes = xp.concatenate([codes & 15, codes >> 4], axis=-1)[..., :hidden_size]
        codes, (knee, step) = codes.astype(np.uint32), self._knee_and_step(grid)
        levels = xp.minimum(knee + (codes & (self._sign - 1)) * step, _LARGEST)
        sizes = levels.view(np.float32) - knee.view(np.float32)
        signs = (codes & self._sign) << (32 - self.bits)
        return (sizes.view(np.uint32) | signs).view(np.float32).astype(BFLOAT16)

    @property
    def _sign(self) -> int:
        """A code's highest bit."""
        return 1 << (self.bits - 1)

    @property
    def _step_unit(self) -> int:
        """With a step of 256 of these, the levels would span 16 octaves."""
        return (16 << _MANTISSA) // (256 * self._sign)


# From the largest to the smallest.
_ALL: list[Codec] = [
    Codec(name="float32", dtype=np.dtype(np.float32), write_rate=0.28e9),
    Codec(name="bfloat16", write_rate=0.54e9),
    Quantized(name="int8", bits=8, error=0.01, write_rate=0.38e9),
    Quantized(name="int4", bits=4, error=0.12, write_rate=0.42e9),
]
CODECS: dict[Any, Codec] = {codec.name: codec for codec in _ALL}


def state_bytes(codec: Codec, hidden_size: int) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in codec.layout((hidden_size,)))


def blocks(shape: tuple[int, ...]) -> list[slice]:
    """Slices of the tokens, for states of this shape, that each fit the processor's cache."""
    size = max(1, _BLOCK_VALUES // math.prod(shape[1:]))
    return [slice(start, start + size) for start in range(0, shape[0], size)]
