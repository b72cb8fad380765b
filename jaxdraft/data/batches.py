"""Reading planned rows, and collating each for a device: only the states that the step reads, still coded.

A device's shapes are fixed, so states go in blocks, and the blocks that a row does not fill are not sent.
Blocks also stay far below the 1 GiB from which JAX copies without pinned memory.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from jaxdraft.data.dataset import (
    Example,
    FeatureDataset,
    FeatureInfo,
    Part,
    Sample,
    Skips,
    Spans,
    require_known_ids,
)
from jaxdraft.data.packing import RowPlan
from jaxdraft.errors import BadSample

A = TypeVar("A")
S = TypeVar("S", bound=Sample)

# Stands for a row of padding, which a device gets when a step has no row left for it.
NO_ROW = -1

_MOST_BLOCKS = 16
_SMALLEST_BLOCK = 1 << 20  # Values. A smaller copy costs more to start than to make.


class Row(NamedTuple, Generic[A]):
    """Shifted samples, end to end, then padding. Position t of a sample holds its token t + 1, that token's
    mask and last state, and the auxiliary states of token t."""

    token_ids: A
    loss_mask: A
    positions: A  # within the sample
    segment_ids: A  # from 1; 0 is padding
    aux_states: A
    last_state: A


class Marks(NamedTuple, Generic[A]):
    """A `Row` without its states."""

    token_ids: A
    loss_mask: A
    positions: A
    segment_ids: A

    @staticmethod
    def empty(length: int) -> "Marks[np.ndarray]":
        return Marks(*(np.zeros(length, dtype) for dtype in _MARK_TYPES))


_MARK_TYPES = Marks[Any](np.int32, np.bool_, np.int32, np.int32)


class HostBatch(NamedTuple, Generic[A]):
    """A block is a tuple of arrays, as the features' codec lays them out."""

    marks: Marks[A]
    aux_states: list[tuple[A, ...]]  # of every token
    last_states: list[tuple[A, ...]]  # of the supervised tokens alone, end to end


def row_layout(length: int, info: FeatureInfo) -> Row[tuple[tuple[int, ...], Any]]:
    """The shape and type of each array."""
    states = (length, info.num_boundaries, info.hidden_size), (length, info.hidden_size)
    return Row(*(((length,), dtype) for dtype in _MARK_TYPES), *((shape, info.dtype) for shape in states))


def row_bytes(length: int, info: FeatureInfo) -> int:
    return sum(int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in row_layout(length, info))


@dataclass(frozen=True)
class RowReader:
    """A row's segment ids count its planned segments from 1. A bad sample's segment is left out."""

    features: FeatureDataset
    plan: RowPlan
    vocab_size: int
    skips: Skips

    def read(self, number: int, length: int) -> Row[np.ndarray]:
        """The whole row on the host. Training sends a `HostBatch`, which unpacks to the same."""
        row = Row(*(np.zeros(shape, dtype) for shape, dtype in row_layout(length, self.features.info)))
        for positions, example in self.segments(number, Marks(*row[:-2]), self.features.read):
            row.aux_states[positions] = example.aux_states[:-1]
            row.last_state[positions] = example.last_state[1:]
        return row

    def examples(self, rows: int) -> Iterator[Example]:
        """The segments of the first so many rows. Each row is read when it is reached."""
        for number, length in enumerate(self.plan.lengths[:rows].tolist()):
            for _, example in self.segments(number, Marks.empty(length), self.features.read):
                yield example

    def segments(
        self,
        number: int,
        marks: Marks[np.ndarray],
        read: Callable[[Spans], Iterable[S | BadSample]],
    ) -> Iterator[tuple[slice, S]]:
        """Fills in `marks`, and yields each segment's positions with what `read` gave, unshifted."""
        if number == NO_ROW:
            return
        segments = self.plan.row(number)
        spans = np.stack([segments.sample, segments.start, segments.stop + 1], axis=1).tolist()
        used = 0
        for segment, example in enumerate(read([tuple(span) for span in spans])):
            sample, start, stop = spans[segment]
            if isinstance(example, BadSample):
                self.skips.add(self.features.place(sample), example, sample)
                continue
            require_known_ids(example.token_ids, self.vocab_size, partial(self.features.place, sample))
            positions = slice(used, used + stop - 1 - start)
            marks.token_ids[positions] = example.token_ids[1:]
            marks.loss_mask[positions] = example.loss_mask[1:]
            marks.loss_mask[used : used + segments.own[segment] - start] = False
            marks.positions[positions] = np.arange(start, stop - 1)
            marks.segment_ids[positions] = segment + 1
            yield positions, example
            used = positions.stop
        self.skips.check(len(self.features))


@dataclass(frozen=True)
class Collator:
    reader: RowReader
    # Those of the latest row length only, so that a stage's memory is freed in the next.
    _buffers: Callable[[int], "_Buffers"] = field(
        default_factory=lambda: lru_cache(1)(lambda length: _Buffers()), init=False, compare=False
    )

    def pack(self, number: int, length: int) -> HostBatch[np.ndarray]:
        marks = Marks.empty(length)
        aux, last = kinds = list(map(_Filling, self._arrays(length, self._buffers(length).empty)))
        for positions, example in self.reader.segments(number, marks, self.reader.features.read_coded):
            mask = marks.loss_mask[positions]
            count = int(mask.sum())
            aux.expect(0, len(mask))
            # The row's mask is the example's from some token on: it lacks the first, and any overlap.
            last.expect(int(example.loss_mask.sum()) - count, count)
            for part in example.parts:
                kinds[part.kind].add(part)
        return HostBatch(marks, *(_filled(kind.arrays, kind.rows) for kind in kinds))

    def blank(self, length: int) -> HostBatch[np.ndarray]:
        """Zeros in every block that a row of this length can have."""
        return HostBatch(Marks.empty(length), *(_blocks(arrays) for arrays in self._arrays(length, np.zeros)))

    def _arrays(self, length: int, make: Callable[..., np.ndarray]) -> list[tuple[np.ndarray, ...]]:
        """Pages that are never written cost no memory."""
        info = self.reader.features.info
        shapes = (info.num_boundaries, info.hidden_size), (info.hidden_size,)
        counts = (_whole_blocks(length, info.codec.layout(shape)[0][0]) for shape in shapes)
        layouts = (info.codec.layout((count, *shape)) for count, shape in zip(counts, shapes, strict=True))
        return [tuple(make(*array) for array in layout) for layout in layouts]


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
        positions = slice(self.rows, self.rows + len(taken[0]))
        for array, values in zip(self.arrays, taken, strict=True):
            array[positions] = values
        self.rows = positions.stop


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
