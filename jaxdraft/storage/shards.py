"""One shard of a feature store: samples, end to end, less the states of the prefixes that they share."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxdraft.data.codecs import BFLOAT16, CODECS, Codec, blocks
from jaxdraft.data.dataset import AUX, LAST, CodedExample, Example, FeatureInfo, Part, Sample, digest
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.storage.prefixes import Place
from jaxdraft.storage.tensor_files import open_checked, open_tensors, write_checked, write_tensors

Chunk = Future[tuple[np.ndarray, ...]]  # some rows of states, as they are being encoded

# `int8` as stores of versions 1 and 2 have it: `code * step * channel scale`, and a few values kept aside.
# Its scales are a shard's own, so it is no `Codec`. A shard codes and decodes it, and gives bfloat16 states.
SCALED_FIELDS = ".codes", ".steps", ".outlier_channels", ".outlier_values"
SCALES = ".scales"
_LARGEST_CODE = 127
_CALIBRATION_TOKENS = 256
_ENOUGH_TOKENS = 32  # to believe that a channel is quiet

OWN_ROWS = -1  # in `last_source`: the last state is not one of the auxiliary states
_TABLES = {"digests", "token_starts", "last_starts", "last_source", "token_ids", "loss_mask"}
_SHARED_ROWS = "borrowed"  # a table that a shard has only if one of its samples shares a prefix
_KINDS = "aux_states", "last_state"
_SCALED_INT8 = (*SCALED_FIELDS, SCALES)
_KNOWN_FIELDS = _SCALED_INT8, *(codec.fields for codec in CODECS.values())


@dataclass(frozen=True)
class Entry(Sample):
    """An example as a shard keeps it."""

    last_source: int
    shared_rows: Sequence[int]  # the rows of each kind that it lacks at its start
    states: Sequence[list[Chunk]]  # the other rows of each kind, as they are being encoded


class Shard:
    """Knows where a shard's samples lie, by their slot in it. Holds no file open."""

    def __init__(self, path: Path, version: int = 2) -> None:
        self._path, self._file = path, open_checked(path) if version > 1 else None
        self._tensors = self._file.tensors if self._file else open_tensors(path)
        self.checksum, self.origin = (
            (self._file.checksum, origin_in(self._file.notes)) if self._file else (0, {})
        )
        names = self._tensors.keys() - {_SHARED_ROWS}
        self._fields = next((fields for fields in _KNOWN_FIELDS if names == _tensor_names(fields)), ())
        if not self._fields:
            if self._file:  # It is as it was written, so it must be neither misread nor made anew.
                raise UserError(f"{path} has tensors that this jaxdraft does not know. Upgrade jaxdraft.")
            raise DamagedFile(path, "it does not have the tensors of a shard")
        # A view would keep alive the whole block that was read to check it.
        self._token_starts = self._tensors["token_starts"][:].copy()
        self._last_source = self._tensors["last_source"][:].copy()
        self.shared_rows, aux_starts = np.zeros((len(self._last_source), 2), np.int64), self._token_starts
        if _SHARED_ROWS in self._tensors:
            self.shared_rows = self._tensors[_SHARED_ROWS][:].copy()
            aux_starts = aux_starts - np.append(0, self.shared_rows[:, 0].cumsum())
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

    def parts(self, kind: int, spans: Sequence[tuple[int, int, int]]) -> Iterator[Part]:
        """For each slot, start and stop. Rows are counted from the sample's first one in this shard."""
        name, ranges = _KINDS[kind], []
        names = [name + field for field in self._fields if field != SCALES]
        rows = min(self._tensors[each].shape[0] for each in names)
        for slot, start, stop in spans:
            first, end = self._starts[kind][slot : slot + 2].tolist()
            if not 0 <= first <= first + stop <= end <= rows:
                raise DamagedFile(self._path, "its tables point outside its states")
            ranges.append((first + start, first + stop))
        found = zip(*(self._tensors[each].slices(ranges) for each in names), strict=True)
        if self._fields == _SCALED_INT8:
            scales = self._tensors[name + SCALES][:]
            return (Part(kind, (decode_scaled(arrays, scales),)) for arrays in found)
        return (Part(kind, arrays) for arrays in found)


@dataclass(frozen=True)
class StoredSample:
    """Reads spans of a sample, whose prefix may lie with other samples."""

    info: FeatureInfo
    shard_of: Callable[[int], Shard]
    place: Place
    # For a kind of rows: the shard, slot and first own row of the sample, of its parent, and so on.
    holders: Callable[[int], Iterable[tuple[int, int, int]]]

    def read_coded(self, start: int, stop: int) -> CodedExample:
        sample, aux, last = self._span(start, stop)
        parts = (
            _with_last(aux, sample.loss_mask, last) if isinstance(last, int) else itertools.chain(aux, last)
        )
        return CodedExample(sample.token_ids, sample.loss_mask, parts)

    def read(self, start: int, stop: int) -> Example:
        sample, aux, last = self._span(start, stop)
        mask, aux_states = sample.loss_mask, self._joined(aux, len(sample.loss_mask))
        rows = aux_states[:, last] if isinstance(last, int) else self._joined(last, int(mask.sum()))
        last_state = rows
        if len(rows) < len(mask):
            last_state = np.zeros((len(mask), rows.shape[1]), rows.dtype)
            last_state.view(np.uint8)[mask] = rows.view(np.uint8)  # as bytes, NumPy copies whole rows
        return Example(sample.token_ids, mask, aux_states, last_state)

    def _span(self, start: int, stop: int) -> tuple[Sample, Iterator[Part], Iterator[Part] | int]:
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
            yield from self.shard_of(number).parts(kind, [span for _, span in group])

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


def write_shard(path: Path, entries: Sequence[Entry], codec: Codec, origin: dict[str, Any]) -> int:
    """`origin` is the store's settings and version. Returns the checksum, which is 0 in version 1."""
    last_rows = [sum(len(chunk.result()[0]) for chunk in entry.states[LAST]) for entry in entries]
    tensors: dict[str, list[np.ndarray]] = {
        "digests": [np.frombuffer(digest(entry), np.uint8)[None] for entry in entries],
        "token_starts": [np.cumsum([0] + [len(entry.token_ids) for entry in entries])],
        "last_starts": [np.cumsum([0, *last_rows])],
        "last_source": [np.array([entry.last_source for entry in entries], np.int16)],
        "token_ids": [entry.token_ids for entry in entries],
        "loss_mask": [entry.loss_mask for entry in entries],
    }
    if (shared_rows := np.array([entry.shared_rows for entry in entries], np.int64)).any():
        tensors[_SHARED_ROWS] = [shared_rows]
    for kind, name in enumerate(_KINDS):
        chunks = [chunk.result() for entry in entries for chunk in entry.states[kind]]
        fields = dict(zip(codec.fields, map(list, zip(*chunks, strict=True)), strict=True))
        if has_scaled_int8(origin):
            fields = encode_scaled(*fields.values())
        tensors |= {name + field: pieces for field, pieces in fields.items()}
    if origin["version"] > 1:
        return write_checked(path, tensors, origin)
    write_tensors(path, tensors)
    return 0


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


def origin_in(notes: dict[str, Any]) -> dict[str, Any]:
    """Shards name their version from version 3 on."""
    return {"version": 2} | notes


def _tensor_names(fields: Sequence[str]) -> set[str]:
    return _TABLES | {name + field for name in _KINDS for field in fields}


def _with_last(aux: Iterator[Part], mask: np.ndarray, source: int) -> Iterator[Part]:
    for part in aux:
        own, mask = np.split(mask, [len(part.arrays[0])])
        yield from (part, part.select(own, source)._replace(kind=LAST))


def has_scaled_int8(manifest: dict[str, Any]) -> bool:
    return manifest["storage"] == "int8" and manifest["version"] < 3


def encode_scaled(
    pieces: Sequence[Float[np.ndarray, "tokens *states hidden"]],
) -> dict[str, list[np.ndarray]]:
    """A shard's tensors in the scaled `int8`, for its states of one kind."""
    stride = 1 + sum(map(len, pieces)) // _CALIBRATION_TOKENS
    scales = _channel_scales(np.concatenate([piece[::stride] for piece in pieces]))
    coded = [
        _quantize(piece[block], scales) for piece in pieces for block in blocks(piece.shape) or [slice(0)]
    ]
    return {SCALES: [scales], **dict(zip(SCALED_FIELDS, map(list, zip(*coded, strict=True)), strict=True))}


def decode_scaled(
    arrays: Sequence[np.ndarray], scales: np.ndarray
) -> Float[np.ndarray, "tokens *states hidden"]:
    codes, steps, outlier_channels, outlier_values = arrays
    states = np.empty(codes.shape, BFLOAT16)
    for block in blocks(states.shape):
        states[block] = codes[block] * steps[block].astype(np.float32) * scales
    np.put_along_axis(states, outlier_channels, outlier_values, -1)
    return states


def _channel_scales(states: np.ndarray) -> Float[np.ndarray, "*states hidden"]:
    """Each channel's usual size, relative to the others. Quantiles ignore the outlier tokens."""
    if len(states) == 0:
        return np.ones(states.shape[1:], np.float32)
    sizes = np.quantile(np.abs(states.astype(np.float32)), 0.75, axis=0, method="lower")
    # Dead channels count as large, so that they do not make the reference zero.
    small = np.quantile(np.where(sizes > 0, sizes, np.inf), 0.25, axis=-1, keepdims=True, method="lower")
    # A channel that was quiet in these tokens may not be in others, where it would inflate the step.
    floor = 2.0**-3 if len(states) >= _ENOUGH_TOKENS else 1.0
    return np.clip(sizes / small, floor, 2.0**20)


def _quantize(states: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, ...]:
    rest = states.shape[-1] - min(max(0, (states.shape[-1] - 36) // 48), 32)
    levelled = states.astype(np.float32) / scales
    outliers = np.argpartition(np.abs(levelled), rest - 1, axis=-1)[..., rest:]
    np.put_along_axis(levelled, outliers, 0, -1)
    # Rounding a step to bfloat16 shrinks it by 1/256 at most, so the largest code still rounds to 127.
    largest = np.abs(levelled).max(axis=-1, keepdims=True)
    steps = np.maximum(largest / _LARGEST_CODE, np.finfo(np.float32).tiny).astype(BFLOAT16)
    codes = np.rint(levelled / steps.astype(np.float32)).astype(np.int8)
    return codes, steps, outliers.astype(np.uint16), np.take_along_axis(states, outliers, -1)
