"""Reading planned rows, ahead of the trainer, through Grain."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import grain
import numpy as np
from jaxtyping import Int

from jaxdraft.data.example import FeatureInfo, FeatureSet, require_known_ids
from jaxdraft.data.packing import RowPlan
from jaxdraft.data.skips import Skips
from jaxdraft.errors import BadSample

A = TypeVar("A")

# Stands for a row of padding, which a device gets when a step has no row left for it.
NO_ROW = -1
_THREADS = 4


class Row(NamedTuple, Generic[A]):
    """Shifted samples, end to end, then padding. Position t of a sample holds its token t + 1, that token's
    mask and last state, and the auxiliary states of token t."""

    token_ids: A
    loss_mask: A
    positions: A  # within the sample
    segment_ids: A  # from 1; 0 is padding
    aux_states: A
    last_state: A


def row_layout(length: int, info: FeatureInfo) -> Row[tuple[tuple[int, ...], Any]]:
    """The shape and type of each array."""
    return Row(
        token_ids=((length,), np.int32),
        loss_mask=((length,), np.bool_),
        positions=((length,), np.int32),
        segment_ids=((length,), np.int32),
        aux_states=((length, info.num_boundaries, info.hidden_size), info.dtype),
        last_state=((length, info.hidden_size), info.dtype),
    )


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
        row = Row(*(np.zeros(shape, dtype) for shape, dtype in row_layout(length, self.features.info)))
        if number == NO_ROW:
            return row
        pieces = self.plan.row(number)
        stretches = np.stack([pieces.sample, pieces.start, pieces.stop + 1], axis=1).tolist()
        used = 0
        for piece, example in enumerate(self.features.read([tuple(stretch) for stretch in stretches])):
            sample, start, stop = stretches[piece]
            if isinstance(example, BadSample):
                self.skips.add(self.features.place(sample), example)
                continue
            require_known_ids(example.token_ids, self.vocab_size, partial(self.features.place, sample))
            place = slice(used, used + stop - 1 - start)
            row.token_ids[place] = example.token_ids[1:]
            row.loss_mask[place] = example.loss_mask[1:]
            row.loss_mask[used : used + pieces.own[piece] - start] = False
            row.positions[place] = np.arange(start, stop - 1)
            row.segment_ids[place] = piece + 1
            row.aux_states[place] = example.aux_states[:-1]
            row.last_state[place] = example.last_state[1:]
            used = place.stop
        self.skips.check(len(self.features.index.lengths))
        return row

    def stream(
        self, numbers: Int[np.ndarray, "rows"], lengths: Sequence[int] | np.ndarray, prefetch_bytes: float
    ) -> grain.IterDataset:
        """The numbered rows in order. Grain would keep 500 ahead, whatever their size."""
        ahead = int(np.clip(prefetch_bytes // row_bytes(int(max(lengths)), self.features.info), 1, 16))
        rows = grain.MapDataset.range(len(numbers)).map(lambda i: self.read(int(numbers[i]), int(lengths[i])))
        return rows.to_iter_dataset(grain.ReadOptions(min(_THREADS, ahead), prefetch_buffer_size=ahead))
