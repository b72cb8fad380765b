"""The types that hidden states are stored in.

A new one is a class like `Plain`, a line in `CODECS`, and its name in the settings' `Storage`.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from jaxtyping import Float

from jaxdraft.config.extract import Storage
from jaxdraft.data.quantize import BFLOAT16, A, Layout, Quantized


class Codec(Hashable, Protocol):
    """Turns states into arrays with the same leading axes, and back. Each state is coded by itself."""

    # What each array adds to the name of the states in a shard.
    fields: ClassVar[tuple[str, ...]]

    @property
    def name(self) -> Storage: ...

    @property
    def dtype(self) -> np.dtype:
        """Of the decoded states."""

    @property
    def error(self) -> float:
        """The most that coding usually moves a bfloat16 state, as a share of its length."""

    @property
    def write_rate(self) -> float:
        """Bytes of bfloat16 states that one core stores in a second, by scripts/bench_data.py."""

    def layout(self, shape: tuple[int, ...]) -> Layout:
        """The shape and type of each array, for states of this shape."""

    def encode(self, states: Float[np.ndarray, "tokens *states hidden"]) -> tuple[np.ndarray, ...]: ...

    def decode(self, arrays: Sequence[np.ndarray], hidden_size: int) -> np.ndarray: ...

    def decode_on_device(self, arrays: Sequence[A], hidden_size: int, jnp: Any) -> A:
        """`decode`, to the bit. It is handed `jax.numpy`, which this package does not import."""


@dataclass(frozen=True)
class Plain:
    name: Storage
    dtype: np.dtype
    write_rate: float

    error: ClassVar[float] = 0.0
    fields: ClassVar[tuple[str, ...]] = ("",)

    def layout(self, shape: tuple[int, ...]) -> Layout:
        return [(shape, self.dtype)]

    def encode(self, states: np.ndarray) -> tuple[np.ndarray, ...]:
        return (states.astype(self.dtype, copy=False),)

    def decode(self, arrays: Sequence[np.ndarray], hidden_size: int) -> np.ndarray:
        return arrays[0]

    def decode_on_device(self, arrays: Sequence[A], hidden_size: int, jnp: Any) -> A:
        return arrays[0]


# From the largest to the smallest.
_ALL: list[Codec] = [
    Plain("float32", np.dtype(np.float32), write_rate=0.28e9),
    Plain("bfloat16", BFLOAT16, write_rate=0.54e9),
    Quantized("int8", bits=8, error=0.01, write_rate=0.38e9),
    Quantized("int4", bits=4, error=0.12, write_rate=0.42e9),
]
CODECS: dict[Any, Codec] = {codec.name: codec for codec in _ALL}


def state_bytes(codec: Codec, hidden_size: int) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in codec.layout((hidden_size,)))
