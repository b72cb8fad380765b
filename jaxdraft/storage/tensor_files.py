"""Safetensors files, read a few rows at a time and written from pieces, with no copy in between.

In a *checked* file the header starts with its own CRC-32. The last tensor holds a checksum for each block of
the others' bytes, so a reader of a few rows checks just the blocks that they touch.
"""

import hashlib
import itertools
import json
import math
import mmap
import os
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import UInt64

from jaxdraft import console, files
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.errors import DamagedFile, UserError

MAX_HEADER_BYTES = 1 << 20
_SMALLEST_MAP = 1 << 19  # Below this a plain read is quicker, and holds no file open.
_NEAR_BYTES = 1 << 17  # Reading over a gap of this size costs about as much as starting a read.
_MAP_OPTIONS: dict[str, Any] = {
    "flags": mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0),
    "prot": mmap.PROT_READ,
    **({"trackfd": False} if sys.version_info >= (3, 13) else {}),
}
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_BLOCK = 1 << 14
_BYTES_AT_ONCE = 1 << 25
_CHECKSUMS = "checksums"
_OPENING = b'{"__metadata__":{"crc32":"'
_CHECKED_FROM = len(_OPENING) + 8
_CHANGED = "it has changed since it was written"
# An odd weight lets no change of one word go unseen, and distinct weights see words that changed places.
_WEIGHTS = np.arange(1, _BLOCK // 4, 2, dtype=np.uint64)


@dataclass(frozen=True)
class StoredArray:
    """An array that lies in a file. A slice of its rows is read-only, and mapped only while it lives."""

    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        data = self._bytes(self.offset + start * row_bytes, (stop - start) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])

    def slices(self, ranges: Sequence[tuple[int, int]]) -> Iterator[np.ndarray]:
        """One for each start and stop. Those that closely follow each other are read at once."""
        near = _NEAR_BYTES // max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1)
        groups: list[list[tuple[int, int]]] = []
        for start, stop in ranges:
            if not groups or not 0 <= start - groups[-1][-1][1] <= near:
                groups.append([])
            groups[-1].append((start, stop))
        for group in groups:
            rows = self[(first := group[0][0]) : group[-1][1]]
            yield from (rows[start - first : stop - first] for start, stop in group)

    def _bytes(self, offset: int, count: int) -> memoryview:
        return read_bytes(self.path, offset, count)


@dataclass(frozen=True)
class _Blocks:
    path: Path
    start: int
    stop: int  # The checksums start here.
    checksum: int

    def read(self, offset: int, count: int) -> memoryview:
        first, lead = divmod(offset - self.start, _BLOCK)
        blocks = -(-(lead + count) // _BLOCK)
        data = read_bytes(self.path, offset - lead, min(blocks * _BLOCK, self.stop - offset + lead))
        written = read_bytes(self.path, self.stop + 8 * first, 8 * blocks)
        if (_sums(data) + _salts(self.checksum, first, blocks)).tobytes() != bytes(written):
            raise DamagedFile(self.path, _CHANGED)
        return data[lead : lead + count]


@dataclass(frozen=True)
class _CheckedArray(StoredArray):
    blocks: _Blocks

    def _bytes(self, offset: int, count: int) -> memoryview:
        return self.blocks.read(offset, count)


@dataclass(frozen=True)
class CheckedFile:
    tensors: dict[str, StoredArray]
    notes: dict[str, Any]
    _blocks: _Blocks

    @property
    def checksum(self) -> int:
        """Tells this file from one with other content."""
        return self._blocks.checksum

    def read_all(self) -> None:
        blocks = self._blocks
        for offset in range(blocks.start, blocks.stop, _BYTES_AT_ONCE):
            blocks.read(offset, min(_BYTES_AT_ONCE, blocks.stop - offset))


def open_tensors(path: Path, header: bytes | None = None) -> dict[str, StoredArray]:
    """Reads a safetensors header, and checks that the file holds all that it promises."""
    header = _read_header(path) if header is None else header
    data_start = 8 + len(header)
    tensors, extents = {}, [(0, 0)]
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            dtype, shape, (start, stop) = DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
            if any(type(size) is not int or size < 0 for size in (*shape, start, stop)):
                raise ValueError(name)
            if stop - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(name)
            tensors[name] = StoredArray(path, data_start + start, dtype, tuple(shape))
            extents.append((start, stop))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFile(path, "its safetensors header is malformed") from error
    extents.sort()
    if any(before[1] != after[0] for before, after in itertools.pairwise(extents)):
        raise DamagedFile(path, "its tensors overlap or leave gaps")
    read_bytes(path, data_start + extents[-1][1], 0)
    return tensors


def open_checked(path: Path) -> CheckedFile:
    text = _read_header(path)
    checksum = zlib.crc32(text[_CHECKED_FROM:])
    if text[:_CHECKED_FROM] != b"%s%08x" % (_OPENING, checksum):
        raise DamagedFile(path, _CHANGED)
    tensors = open_tensors(path, text)
    blocks = _Blocks(path, 8 + len(text), tensors.pop(_CHECKSUMS).offset, checksum)
    checked = {name: _CheckedArray(path, t.offset, t.dtype, t.shape, blocks) for name, t in tensors.items()}
    return CheckedFile({**checked}, json.loads(json.loads(text)["__metadata__"]["notes"]), blocks)


def write_tensors(path: Path, tensors: Mapping[str, Sequence[np.ndarray]]) -> None:
    """Writes a safetensors file atomically. Each tensor is given as pieces that join along the first axis."""
    header, _ = _lay_out(tensors)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with files.atomic(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        _write_pieces(file, [tensors[name] for name in header])


def write_checked(path: Path, tensors: Mapping[str, Sequence[np.ndarray]], notes: dict[str, Any]) -> int:
    """As `write_tensors`. Returns the file's checksum."""
    entries, size = _lay_out(tensors)
    blocks = -(-size // _BLOCK)
    table = {"dtype": "U8", "shape": [blocks, 8], "data_offsets": [size, size + 8 * blocks]}

    def header(content: int) -> bytes:
        metadata = {"crc32": "0" * 8, "content": f"{content:08x}", "notes": json.dumps(notes)}
        text = json.dumps({"__metadata__": metadata, **entries, _CHECKSUMS: table}, separators=(",", ":"))
        return (text + " " * (-len(text) % 8)).encode()[_CHECKED_FROM:]

    start = 8 + _CHECKED_FROM + len(header(0))
    with files.atomic(path) as partial, partial.open("wb") as file:
        file.write(bytes(start))
        _write_pieces(file, [tensors[name] for name in entries])
        file.flush()
        sums = _sums(read_bytes(partial, start, size))
        checksum = zlib.crc32(text := header(zlib.crc32(sums.data)))
        file.write((sums + _salts(checksum, 0, blocks)).data)
        file.seek(0)
        file.write((start - 8).to_bytes(8, "little") + b"%s%08x%s" % (_OPENING, checksum, text))
    return checksum


class DiskCache:
    """Tables that are slow to make: a file for each `kind` and `name`, valid for one `fingerprint`."""

    def __init__(self, kind: str, name: str, fingerprint: str, description: str) -> None:
        stem = hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
        self._path = files.cache_folder() / kind / f"{stem}.safetensors"
        self._notes, self._description = {"fingerprint": fingerprint}, description

    def read(self) -> dict[str, np.ndarray] | None:
        try:
            file = open_checked(self._path)
            if file.notes == self._notes:
                return {name: np.array(tensor[:]) for name, tensor in file.tensors.items()}
        except DamagedFile:
            pass  # It is made again, as a missing one is.
        return None

    def write(self, tables: dict[str, np.ndarray]) -> None:
        try:
            with files.locked(self._path.parent):
                write_checked(self._path, {name: [table] for name, table in tables.items()}, self._notes)
        except UserError:
            pass  # Another process holds the lock: most likely one of the same run, with the same tables.
        except OSError as error:
            console.warn(
                f"{self._description} cannot be kept in {self._path.parent} ({error.strerror}), so each run "
                "will build it again. Set JAXDRAFT_CACHE to a folder that can be written."
            )


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06d}.safetensors"


def shard_numbers(folder: Path) -> list[int]:
    names = (path.stem.removeprefix("shard-") for path in folder.glob("shard-*.safetensors"))
    return sorted(int(name) for name in names if name.isdecimal() and name == f"{int(name):06d}")


def read_bytes(path: Path, offset: int, count: int) -> memoryview:
    try:
        with path.open("rb", buffering=0) as file:
            # Touching a map past the end of its file would kill the process.
            if os.fstat(file.fileno()).st_size < offset + count:
                raise DamagedFile(path, "it is cut short")
            if count < _SMALLEST_MAP:
                return memoryview(os.pread(file.fileno(), count, offset))
            lead = offset % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(file.fileno(), lead + count, offset=offset - lead, **_MAP_OPTIONS)
            return memoryview(mapped)[lead:]
    except FileNotFoundError as error:
        raise DamagedFile(path, "it is missing") from error
    except OSError as error:
        raise DamagedFile(path, str(error.strerror)) from error


def _read_header(path: Path) -> bytes:
    size = int.from_bytes(read_bytes(path, 0, 8), "little")
    if size > MAX_HEADER_BYTES:
        raise DamagedFile(path, "it is not a safetensors file of features")
    return bytes(read_bytes(path, 8, size))


def _lay_out(tensors: Mapping[str, Sequence[np.ndarray]]) -> tuple[dict[str, Any], int]:
    """The header's entries in the order of the file, and the bytes of all tensors."""
    names = sorted(tensors, key=lambda name: -tensors[name][0].itemsize)  # keeps every tensor aligned
    header, end = {}, 0
    for name in names:
        pieces = tensors[name]
        start, end = end, end + sum(piece.nbytes for piece in pieces)
        shape = [sum(map(len, pieces)), *pieces[0].shape[1:]]
        header[name] = {"dtype": _DTYPE_NAMES[pieces[0].dtype], "shape": shape, "data_offsets": [start, end]}
    return header, end


def _write_pieces(file: BinaryIO, tensors: Sequence[Sequence[np.ndarray]]) -> None:
    for piece in itertools.chain.from_iterable(tensors):
        file.write(piece.ravel().view(np.uint8).data)


def _sums(data: memoryview) -> UInt64[np.ndarray, "blocks"]:
    """One call that frees the GIL and keeps up with memory. zlib's CRC has a third of the speed."""
    whole = len(data) - len(data) % _BLOCK
    parts = [data[:whole]] if whole or not data else []
    if whole < len(data):
        parts.append(memoryview(bytes(data[whole:]).ljust(_BLOCK, b"\0")))
    words = (np.frombuffer(part, "<u8").reshape(-1, len(_WEIGHTS)) for part in parts)
    return np.concatenate([np.einsum("bw,w->b", each, _WEIGHTS) for each in words])


def _salts(checksum: int, first: int, count: int) -> UInt64[np.ndarray, "blocks"]:
    """They tie a block's checksum to its file and position, and keep that of zeros from being zero."""
    return np.arange(first + 1, first + count + 1, dtype=np.uint64) + np.uint64(checksum << 32)
