"""A row as it travels to a device: only the states that the step reads, and still coded.

A device's shapes are fixed, so states go in blocks, and the blocks that a row does not fill are not sent.
Blocks also stay far below the 1 GiB from which JAX copies without pinned memory.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from jaxdraft.data.example import AUX, LAST, CodedExample, CodedSet, Example, Part
from jaxdraft.data.rows import Marks, RowReader

A = TypeVar("A")

_MOST_BLOCKS = 16
_SMALLEST_BLOCK = 1 << 20  # Values. A smaller copy costs more to start than to make.


class Parcel(NamedTuple, Generic[A]):
    """A block is a tuple of arrays, as the features' codec lays them out."""

    marks: Marks[A]
    aux_states: list[tuple[A, ...]]  # of every token
    last_states: list[tuple[A, ...]]  # of the supervised tokens alone, end to end


class _Buffers:
    """Memory that returns here when the last array in it is gone, on the host or on its way to a device.

    Filling fresh pages takes over twice as long as filling used ones, which pays for the store's checksums.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        free = self._free.setdefault(size, [])
        try:
            memory = free.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        # Behind a memoryview, this array and not `memory` is the base that every view keeps alive.
        lent = np.frombuffer(memory.data, dtype)
        weakref.finalize(lent, free.append, memory).atexit = False
        return lent.reshape(shape)


@dataclass
class _Filling:
    """One kind of a row's states, as its parts are copied in."""

    arrays: tuple[np.ndarray, ...]
    rows: int = 0
    _skip: int = 0
    _stop: int = 0

    def expect(self, skip: int, count: int) -> None:
        """Of the parts that come next, leaves out the first `skip` rows and takes `count`."""
        self._skip, self._stop = skip, self.rows + count

    def add(self, part: Part) -> None:
        taken = [array[self._skip :][: self._stop - self.rows] for array in part.arrays]
        self._skip = max(self._skip - len(part.arrays[0]), 0)
        place = slice(self.rows, self.rows + len(taken[0]))
        for array, values in zip(self.arrays, taken, strict=True):
            array[place] = values
        self.rows = place.stop


@dataclass(frozen=True)
class Packer:
    reader: RowReader
    # Those of the latest row length only, so that a stage's memory is freed in the next.
    _buffers: Callable[[int], _Buffers] = field(
        default_factory=lambda: lru_cache(1)(lambda length: _Buffers()), init=False, compare=False
    )

    def pack(self, number: int, length: int) -> Parcel[np.ndarray]:
        features = self.reader.features
        read: Any = cast(CodedSet, features).read_coded if features.info.coding else features.read
        marks = Marks.empty(length)
        aux, last = kinds = list(map(_Filling, self._arrays(length, self._buffers(length).empty)))
        for place, example in self.reader.segments(number, marks, read):
            mask = marks.loss_mask[place]
            count = int(mask.sum())
            aux.expect(0, len(mask))
            # The row's mask is the example's from some token on: the first has no place, an overlap no mask.
            last.expect(int(example.loss_mask.sum()) - count, count)
            for part in _parts(example):
                kinds[part.kind].add(part)
        return Parcel(marks, *(_filled(kind.arrays, kind.rows) for kind in kinds))

    def blank(self, length: int) -> Parcel[np.ndarray]:
        """Zeros in every block that a row of this length can have."""
        return Parcel(Marks.empty(length), *(_blocks(arrays) for arrays in self._arrays(length, np.zeros)))

    def _arrays(self, length: int, make: Callable[..., np.ndarray]) -> list[tuple[np.ndarray, ...]]:
        """Pages that are never written cost no memory."""
        info = self.reader.features.info
        shapes = (info.num_boundaries, info.hidden_size), (info.hidden_size,)
        counts = (_whole_blocks(length, info.codec.layout(shape)[0][0]) for shape in shapes)
        layouts = (info.codec.layout((count, *shape)) for count, shape in zip(counts, shapes, strict=True))
        return [tuple(make(*array) for array in layout) for layout in layouts]


def _parts(example: Example | CodedExample) -> Iterable[Part]:
    if isinstance(example, CodedExample):
        return example.parts
    supervised = example.last_state.compress(example.loss_mask, axis=0)
    return Part(AUX, (example.aux_states,)), Part(LAST, (supervised,))


def _block_count(count: int, shape: tuple[int, ...]) -> int:
    return max(min(count * math.prod(shape) // _SMALLEST_BLOCK, _MOST_BLOCKS, count), 1)


def _whole_blocks(count: int, shape: tuple[int, ...]) -> int:
    """The next count that splits into equal blocks."""
    while count % _block_count(count, shape):
        count += 1
    return count


def _filled(arrays: tuple[np.ndarray, ...], used: int) -> list[tuple[np.ndarray, ...]]:
    """The blocks that are in use, with zeros in the rest of the last."""
    blocks = _blocks(arrays, used)
    for array in arrays:
        array[used : sum(len(block[0]) for block in blocks)].view(np.uint8).fill(0)
    return blocks


def _blocks(arrays: tuple[np.ndarray, ...], used: float = math.inf) -> list[tuple[np.ndarray, ...]]:
    count, *shape = arrays[0].shape
    size = count // _block_count(count, tuple(shape))
    starts = range(0, int(min(used, count)), size)
    return [tuple(array[start : start + size] for array in arrays) for start in starts]
