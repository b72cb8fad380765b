"""Reading a stretch of a stored sample, whose beginning may lie with other samples."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxdraft.data.example import AUX, LAST, CodedExample, Example, FeatureInfo, Part, Sample
from jaxdraft.data.store.beginnings import Place
from jaxdraft.data.store.shards import Shard


@dataclass(frozen=True)
class StoredSample:
    info: FeatureInfo
    shard_of: Callable[[int], Shard]
    place: Place
    # For a kind of rows: the shard, slot and first own row of the sample, of its lender, and so on.
    holders: Callable[[int], Iterable[tuple[int, int, int]]]

    def read_coded(self, start: int, stop: int) -> CodedExample:
        sample, aux, last = self._stretch(start, stop)
        parts = (
            _with_last(aux, sample.loss_mask, last) if isinstance(last, int) else itertools.chain(aux, last)
        )
        return CodedExample(sample.token_ids, sample.loss_mask, parts)

    def read(self, start: int, stop: int) -> Example:
        sample, aux, last = self._stretch(start, stop)
        mask, aux_states = sample.loss_mask, self._joined(aux, len(sample.loss_mask))
        rows = aux_states[:, last] if isinstance(last, int) else self._joined(last, int(mask.sum()))
        last_state = rows
        if len(rows) < len(mask):
            last_state = np.zeros((len(mask), rows.shape[1]), rows.dtype)
            last_state.view(np.uint8)[mask] = rows.view(np.uint8)  # as bytes, NumPy copies whole rows
        return Example(sample.token_ids, mask, aux_states, last_state)

    def _stretch(self, start: int, stop: int) -> tuple[Sample, Iterator[Part], Iterator[Part] | int]:
        """Its tokens and auxiliary states, and its last states or which auxiliary one they are."""
        shard, slot = self.shard_of(self.place[0]), self.place[1]
        whole = shard.sample(slot)
        sample = Sample(whole.token_ids[start:stop], whole.loss_mask[start:stop])
        aux = self._parts(AUX, start, start + len(sample.token_ids))
        if (source := shard.last_source(slot)) is not None:
            return sample, aux, source
        first = int(np.count_nonzero(whole.loss_mask[:start]))
        return sample, aux, self._parts(LAST, first, first + int(np.count_nonzero(sample.loss_mask)))

    def _parts(self, kind: int, start: int, stop: int) -> Iterator[Part]:
        """Without rows there is one empty part, which gives the shapes."""
        wanted = []
        for number, slot, first in self.holders(kind):
            if first < stop or start == stop:
                wanted.append((number, (slot, max(start - first, 0), max(stop - first, 0))))
                if (stop := min(first, stop)) <= start:
                    break
        for number, group in itertools.groupby(reversed(wanted), lambda each: each[0]):
            yield from self.shard_of(number).parts(kind, [stretch for _, stretch in group])

    def _joined(self, parts: Iterator[Part], count: int) -> np.ndarray:
        """The states of these `count` rows. Those that lie in one part are not copied."""
        pieces = (self.info.codec.decode(part.arrays, self.info.hidden_size) for part in parts)
        if len(first := next(pieces)) == count:
            return first
        joined, filled = np.empty((count, *first.shape[1:]), first.dtype), 0
        for piece in itertools.chain([first], pieces):
            joined[filled : filled + len(piece)] = piece
            filled += len(piece)
        return joined


def _with_last(aux: Iterator[Part], mask: np.ndarray, source: int) -> Iterator[Part]:
    for part in aux:
        own, mask = np.split(mask, [len(part.arrays[0])])
        yield from (part, part.select(own, source)._replace(kind=LAST))
