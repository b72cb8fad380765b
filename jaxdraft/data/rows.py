"""Reading planned rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from jaxdraft.data.example import FeatureInfo, FeatureSet, Sample, require_known_ids
from jaxdraft.data.packing import RowPlan
from jaxdraft.data.skips import Skips
from jaxdraft.errors import BadSample

A = TypeVar("A")
S = TypeVar("S", bound=Sample)

# Stands for a row of padding, which a device gets when a step has no row left for it.
NO_ROW = -1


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


def row_layout(length: int, info: FeatureInfo) -> Row[tuple[tuple[int, ...], Any]]:
    """The shape and type of each array."""
    states = (length, info.num_boundaries, info.hidden_size), (length, info.hidden_size)
    return Row(*(((length,), dtype) for dtype in _MARK_TYPES), *((shape, info.dtype) for shape in states))


def row_bytes(length: int, info: FeatureInfo) -> int:
    return sum(int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in row_layout(length, info))


@dataclass(frozen=True)
class RowReader:
    """Segment s of a row is its planned piece s - 1. A bad sample's segment is left out."""

    features: FeatureSet
    plan: RowPlan
    vocab_size: int
    skips: Skips

    def read(self, number: int, length: int) -> Row[np.ndarray]:
        """The whole row on the host. Training sends `parcels`, which unpack to the same."""
        row = Row(*(np.zeros(shape, dtype) for shape, dtype in row_layout(length, self.features.info)))
        for place, example in self.segments(number, Marks(*row[:-2]), self.features.read):
            row.aux_states[place] = example.aux_states[:-1]
            row.last_state[place] = example.last_state[1:]
        return row

    def segments(
        self,
        number: int,
        marks: Marks[np.ndarray],
        read: Callable[[Sequence[tuple[int, int, int]]], Iterable[S | BadSample]],
    ) -> Iterator[tuple[slice, S]]:
        """Fills in `marks`, and yields each segment's place in the row with what `read` gave, unshifted."""
        if number == NO_ROW:
            return
        pieces = self.plan.row(number)
        stretches = np.stack([pieces.sample, pieces.start, pieces.stop + 1], axis=1).tolist()
        used = 0
        for piece, example in enumerate(read([tuple(stretch) for stretch in stretches])):
            sample, start, stop = stretches[piece]
            if isinstance(example, BadSample):
                self.skips.add(self.features.place(sample), example, sample)
                continue
            require_known_ids(example.token_ids, self.vocab_size, partial(self.features.place, sample))
            place = slice(used, used + stop - 1 - start)
            marks.token_ids[place] = example.token_ids[1:]
            marks.loss_mask[place] = example.loss_mask[1:]
            marks.loss_mask[used : used + pieces.own[piece] - start] = False
            marks.positions[place] = np.arange(start, stop - 1)
            marks.segment_ids[place] = piece + 1
            yield place, example
            used = place.stop
        self.skips.check(len(self.features.index.lengths))
