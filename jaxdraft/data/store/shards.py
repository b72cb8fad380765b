"""One shard of the feature store: samples, end to end, less the states that they borrow."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxdraft.data.codecs import CODECS, Codec
from jaxdraft.data.example import LAST, Example, Part, Sample
from jaxdraft.data.store import scaled_int8
from jaxdraft.data.store.backlog import Chunk
from jaxdraft.data.store.checked_files import open_checked, write_checked
from jaxdraft.data.store.tensor_files import open_tensors, write_tensors
from jaxdraft.errors import DamagedFile, UserError

OWN_ROWS = -1  # in `last_source`: the last state is not one of the auxiliary states
_TABLES = {"digests", "token_starts", "last_starts", "last_source", "token_ids", "loss_mask"}
_BORROWED = "borrowed"  # a table that only shards with a borrower have
_KINDS = "aux_states", "last_state"
_SCALED_INT8 = (*scaled_int8.FIELDS, scaled_int8.SCALES)
_KNOWN_FIELDS = _SCALED_INT8, *(codec.fields for codec in CODECS.values())


def digest(sample: Sample) -> bytes:
    content = np.asarray(sample.token_ids, "<i4").tobytes() + np.asarray(sample.loss_mask, bool).tobytes()
    return hashlib.blake2b(content, digest_size=16).digest()


def own_last_states(example: Example, dtype: np.dtype) -> tuple[int, Float[np.ndarray, "supervised hidden"]]:
    """The example's `last_source`, and the last states that a shard keeps: none, if it has a source."""
    positions = np.flatnonzero(example.loss_mask)
    rows = np.asarray(example.last_state).take(positions, axis=0).astype(dtype, copy=False)
    for source in range(example.aux_states.shape[1]):
        # One row rules out nearly every candidate, and costs nothing.
        candidates = (example.aux_states[positions[:n], source].astype(dtype) for n in (1, None))
        if all(np.array_equal(each, rows[: len(each)]) for each in candidates):
            return source, rows[:0]
    return OWN_ROWS, rows


@dataclass(frozen=True)
class Entry(Sample):
    """An example as a shard keeps it."""

    last_source: int
    borrowed: Sequence[int]  # the rows of each kind that it lacks at its start
    states: Sequence[list[Chunk]]  # the other rows of each kind, as they are being encoded


def write_shard(path: Path, entries: Sequence[Entry], codec: Codec, origin: dict[str, Any]) -> int:
    """`origin` is the store's settings and version. Returns the seal, which is 0 in version 1."""
    last_rows = [sum(len(chunk.result()[0]) for chunk in entry.states[LAST]) for entry in entries]
    tensors: dict[str, list[np.ndarray]] = {
        "digests": [np.frombuffer(digest(entry), np.uint8)[None] for entry in entries],
        "token_starts": [np.cumsum([0] + [len(entry.token_ids) for entry in entries])],
        "last_starts": [np.cumsum([0, *last_rows])],
        "last_source": [np.array([entry.last_source for entry in entries], np.int16)],
        "token_ids": [entry.token_ids for entry in entries],
        "loss_mask": [entry.loss_mask for entry in entries],
    }
    if (borrowed := np.array([entry.borrowed for entry in entries], np.int64)).any():
        tensors[_BORROWED] = [borrowed]
    for kind, name in enumerate(_KINDS):
        chunks = [chunk.result() for entry in entries for chunk in entry.states[kind]]
        fields = dict(zip(codec.fields, map(list, zip(*chunks, strict=True)), strict=True))
        if scaled_int8.is_used_by(origin):
            fields = scaled_int8.encode(*fields.values())
        tensors |= {name + field: pieces for field, pieces in fields.items()}
    if origin["version"] > 1:
        return write_checked(path, tensors, origin)
    write_tensors(path, tensors)
    return 0


def origin_in(notes: dict[str, Any]) -> dict[str, Any]:
    """Shards name their version from version 3 on."""
    return {"version": 2} | notes


def _tensor_names(fields: Sequence[str]) -> set[str]:
    return _TABLES | {name + field for name in _KINDS for field in fields}


class Shard:
    """Knows where a shard's samples lie, by their slot in it. Holds no file open."""

    def __init__(self, path: Path, version: int = 2) -> None:
        self._path, self._file = path, open_checked(path) if version > 1 else None
        self._tensors = self._file.tensors if self._file else open_tensors(path)
        self.seal, self.origin = (self._file.seal, origin_in(self._file.notes)) if self._file else (0, {})
        names = self._tensors.keys() - {_BORROWED}
        self._fields = next((fields for fields in _KNOWN_FIELDS if names == _tensor_names(fields)), ())
        if not self._fields:
            if self._file:  # It is as it was written, so it must be neither misread nor made anew.
                raise UserError(f"{path} has tensors that this jaxdraft does not know. Upgrade jaxdraft.")
            raise DamagedFile(path, "it does not have the tensors of a shard")
        # A view would keep alive the whole block that was read to check it.
        self._token_starts = self._tensors["token_starts"][:].copy()
        self._last_source = self._tensors["last_source"][:].copy()
        self.borrowed, aux_starts = np.zeros((len(self._last_source), 2), np.int64), self._token_starts
        if _BORROWED in self._tensors:
            self.borrowed = self._tensors[_BORROWED][:].copy()
            aux_starts = aux_starts - np.append(0, self.borrowed[:, 0].cumsum())
        self._starts = aux_starts, self._tensors["last_starts"][:].copy()

    def read_all(self) -> None:
        """Raises `DamagedFile` if any byte has changed."""
        if self._file:
            self._file.read_all()

    def digests(self) -> list[bytes]:
        return [row.tobytes() for row in self._tensors["digests"][:]]

    def _tokens_of(self, slot: int) -> slice:
        if not 0 <= slot < len(self._last_source):
            raise DamagedFile(self._path, "it lacks a sample that the index places in it")
        return slice(*self._token_starts[slot : slot + 2].tolist())

    def sample(self, slot: int) -> Sample:
        rows = self._tokens_of(slot)
        return Sample(self._tensors["token_ids"][rows], self._tensors["loss_mask"][rows])

    def samples(self, slots: Sequence[int]) -> list[Sample]:
        """Reads the shard's tokens once, for all of these."""
        token_ids, mask = self._tensors["token_ids"][:], self._tensors["loss_mask"][:]
        return [Sample(token_ids[rows], mask[rows]) for rows in map(self._tokens_of, slots)]

    def last_source(self, slot: int) -> int | None:
        """The auxiliary state that is also the sample's last state, if one is."""
        return None if (source := int(self._last_source[slot])) == OWN_ROWS else source

    def parts(self, kind: int, stretches: Sequence[tuple[int, int, int]]) -> Iterator[Part]:
        """For each slot, start and stop. Rows are counted from the sample's first one in this shard."""
        name, ranges = _KINDS[kind], []
        names = [name + field for field in self._fields if field != scaled_int8.SCALES]
        rows = min(self._tensors[each].shape[0] for each in names)
        for slot, start, stop in stretches:
            first, end = self._starts[kind][slot : slot + 2].tolist()
            if not 0 <= first <= first + stop <= end <= rows:
                raise DamagedFile(self._path, "its tables point outside its states")
            ranges.append((first + start, first + stop))
        found = zip(*(self._tensors[each].slices(ranges) for each in names), strict=True)
        if self._fields == _SCALED_INT8:
            scales = self._tensors[name + scaled_int8.SCALES][:]
            return (Part(kind, (scaled_int8.decode(arrays, scales),)) for arrays in found)
        return (Part(kind, arrays) for arrays in found)
