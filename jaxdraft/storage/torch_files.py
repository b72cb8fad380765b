"""Reads what `torch.save` wrote, gzipped or not, without PyTorch and without running the file's code.

It interprets the pickle's opcodes itself. `pickle.Unpickler`, even with `find_class` closed, lets a file set
attributes on what is allowed, allocate gigabytes with one opcode, and overflow the stack with a deep key.
"""

import functools
import gzip
import io
import math
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxdraft.console import format_bytes
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.errors import DamagedFile
from jaxdraft.storage.tensor_files import read_bytes

_MAX_NESTING = 32

_STRINGS = {"BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"}
_LITERALS = _STRINGS | {"BININT", "BININT1", "BININT2", "BINFLOAT"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_KEYS = (str, bytes, int, float, type(None))

_MAX_PICKLE_BYTES = 4_000_000  # Tensors lie outside the pickle: this is about 30,000 of them.
_MAX_EXPANSION = 32  # Real states and weights shrink by less than half.
_ALWAYS_UNPACKED = 64_000_000
_MAX_DIMENSIONS = 16
_GZIP_HEAD_BYTES = 1 << 20
# A zip member's signature, and the sizes of its name and extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")

_STORAGE_TYPES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64",
    "Half": "float16", "Float": "float32", "Double": "float64", "BFloat16": BFLOAT16,
}  # fmt: skip
_DTYPES: dict[str, np.dtype] = {
    **{f"torch.{name}Storage": np.dtype(dtype) for name, dtype in _STORAGE_TYPES.items()},  # type: ignore[call-overload]
    **{f"torch.{name}": np.dtype(name) for name in ("uint16", "uint32", "uint64")},
    **{f"torch.{name}": np.dtype(getattr(ml_dtypes, name)) for name in ("float8_e4m3fn", "float8_e5m2")},
    "torch.storage.UntypedStorage": np.dtype("uint8"),
}


def load(path: Path) -> Any:
    """The saved dicts, lists, tuples, numbers and strings, with each tensor as a read-only NumPy array.

    Large arrays are mapped from the file. Raises `DamagedFile`, a `UserError`, for anything else.
    """
    tree = describe(path)
    with _reading(path):
        return _map_leaves(Tensor.read, tree)


def describe(path: Path) -> Any:
    """Like `load`, but each tensor is a `Tensor`, of which nothing has been read."""
    with _reading(path):
        return _map_leaves(_only_tensors, _unpickle(_Archive(path)))


@dataclass(frozen=True)
class Tensor:
    """A view of a storage in a file. Offset and strides count elements."""

    storage: "_Storage"
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        offset = self.offset + start * self.strides[0]
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:])).read()

    def unbatched(self) -> "Tensor":
        return replace(self, shape=self.shape[1:], strides=self.strides[1:])

    def read(self) -> np.ndarray:
        size, archive = self.dtype.itemsize, self.storage.archive
        with _reading(archive.path):
            if 0 in self.shape:
                return np.empty(self.shape, self.dtype)
            data = archive.read(self.storage.member, self.offset * size, self._extent * size)
            # Unlike as_strided, this constructor checks that the view stays inside its buffer.
            return np.ndarray(self.shape, self.dtype, data, strides=[step * size for step in self.strides])

    @property
    def _extent(self) -> int:
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class _Storage:
    archive: "_Archive"
    member: str
    dtype: np.dtype
    size: int  # in bytes


@dataclass(frozen=True)
class _Global:
    """A name that the pickle mentions. Nothing is imported for it."""

    name: str


class _Refused(ValueError):
    """The file asks for something that is not built, or passes a limit."""


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _Refused as error:
        raise DamagedFile(path, str(error)) from error
    except (EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise DamagedFile(path, "it is cut short or corrupt") from error
    except OSError as error:
        raise DamagedFile(path, error.strerror or "it is corrupt") from error
    except (ValueError, LookupError, TypeError, OverflowError, RuntimeError) as error:
        raise DamagedFile(path, "it is not a well-formed PyTorch file") from error


class _Archive:
    """The zip file around the pickle. Members are named without the one folder that they lie in."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._limit = max(_ALWAYS_UNPACKED, _MAX_EXPANSION * path.stat().st_size)
        with path.open("rb") as file:
            magic = file.read(2)
        if magic.startswith(b"\x80"):
            raise _Refused("it is a bare pickle, or from PyTorch before 1.6; save it again with torch.save")
        if magic not in (b"PK", b"\x1f\x8b"):
            raise _Refused("it is not a PyTorch file" if magic else "it is empty")
        self._gzipped = magic != b"PK"
        self._unpacked: dict[str, bytes] = {}
        if self._gzipped:
            with gzip.open(path) as stream:
                self._unpacked = _leading_members(stream.read(_GZIP_HEAD_BYTES))
        # Looking for a member that is absent would unpack all of a gzipped file.
        names = self._unpacked if "data/0" in self._unpacked else self._members
        if "byteorder" in names and self.read("byteorder", 0, 3) == b"big":
            raise _Refused("it was saved on a big-endian machine")
        if "data.pkl" not in self._unpacked:
            if self._members["data.pkl"].file_size > _MAX_PICKLE_BYTES:
                raise _Refused(f"its pickle is larger than {format_bytes(_MAX_PICKLE_BYTES)}")
            self._unpack("data.pkl")
        self.pickle = self._unpacked["data.pkl"]

    def check_unpacked(self, size: int) -> None:
        if size > self._limit:
            raise _Refused(f"it unpacks to more than {format_bytes(self._limit)}, the limit for its size")

    def storage(self, identity: Any) -> _Storage:
        _, kind, key, _, count = _expect(identity, tuple)
        dtype = _dtype(kind)
        return _Storage(self, f"data/{_expect(key, str)}", dtype, _expect(count, int) * dtype.itemsize)

    def read(self, name: str, start: int, count: int) -> memoryview:
        if name not in self._unpacked and self._members[name].compress_type != zipfile.ZIP_STORED:
            self._unpack(name)
        if name in self._unpacked:
            return memoryview(self._unpacked[name])[start : start + count]
        member = self._members[name]
        signature, *sizes = _LOCAL_HEADER.unpack(self._bytes(member.header_offset, _LOCAL_HEADER.size))
        if signature != b"PK\3\4" or start + count > min(member.file_size, member.compress_size):
            raise zipfile.BadZipFile(name)
        return self._bytes(member.header_offset + _LOCAL_HEADER.size + sum(sizes) + start, count)

    def _bytes(self, offset: int, count: int) -> memoryview:
        if self._gzipped:
            return self._gunzipped.getbuffer()[offset : offset + count].toreadonly()
        return read_bytes(self.path, offset, count)

    def _unpack(self, name: str) -> None:
        member = self._members[name]
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _Refused("its zip members are compressed in a way that PyTorch does not read")
        with self._zip() as archive, archive.open(member) as stream:
            self._unpacked[name] = stream.read(member.file_size)

    def _zip(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self._gunzipped if self._gzipped else self.path)

    @functools.cached_property
    def _members(self) -> dict[str, zipfile.ZipInfo]:
        with self._zip() as archive:
            self.check_unpacked(sum(member.file_size for member in archive.infolist()))
            return {member.filename.partition("/")[2]: member for member in archive.infolist()}

    @functools.cached_property
    def _gunzipped(self) -> io.BytesIO:
        whole = io.BytesIO()
        with gzip.open(self.path) as stream:
            while piece := stream.read(1 << 20):
                whole.write(piece)
                self.check_unpacked(whole.tell())
        return whole


def _leading_members(head: bytes) -> dict[str, bytes]:
    """The members that lie whole in the first bytes of an archive, which is where dumps have their tokens.

    A zip file's directory is at its end. But PyTorch follows each member with its checksum and size.
    """
    members, position = {}, 0
    while head.startswith(b"PK\3\4", position) and len(head) > position + _LOCAL_HEADER.size:
        _, name_size, extra_size = _LOCAL_HEADER.unpack_from(head, position)
        name_start = position + _LOCAL_HEADER.size
        name = head[name_start : name_start + name_size].decode(errors="replace")
        start = name_start + name_size + extra_size
        end = head.find(b"PK\7\x08", start)
        content = head[start:end]
        if end < 0 or not head.startswith(struct.pack("<II", zlib.crc32(content), len(content)), end + 4):
            break
        members[name.partition("/")[2]] = content
        position = end + 16
    return members


def _unpickle(archive: "_Archive") -> Any:
    """Builds plain containers and `Tensor`s. Raises ValueError, LookupError or TypeError if malformed."""
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks that MARK set aside
    memo: dict[Any, Any] = {}
    argument: Any
    for opcode, argument, _ in pickletools.genops(archive.pickle):
        match name := opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case _ if name in _LITERALS or (name == "LONG1" and argument.bit_length() <= 64):
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE" | "APPENDS" | "SETITEMS":
                items, stack = stack, outer.pop()
                _gather(name, items, stack)
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                _gather("TUPLE", _pop(stack, int(name[-1])), stack)
            case "APPEND" | "SETITEM":
                _gather(f"{name}S", _pop(stack, 1 if name == "APPEND" else 2), stack)
            case "GLOBAL":
                stack.append(_Global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(_Global(".".join(_pop(stack, 2))))
            case "REDUCE" | "NEWOBJ":
                function, arguments = _pop(stack, 2)
                stack.append(_call(_expect(function, _Global).name, _expect(arguments, tuple)))
            case "BINPERSID":
                stack.append(archive.storage(stack.pop()))
            case "BUILD":
                stack.pop()  # the `_metadata` attribute of a state dict
                _expect(stack[-1], dict)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise _Refused(f"its pickle uses {name}, which tensors and plain containers do not need")
    (result,) = stack
    return result


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _gather(name: str, items: list[Any], stack: list[Any]) -> None:
    if name == "TUPLE":
        stack.append(tuple(items))
    elif name == "APPENDS":
        _expect(stack[-1], list).extend(items)
    else:
        keys = [_expect(key, _KEYS) for key in items[::2]]
        _expect(stack[-1], dict).update(zip(keys, items[1::2], strict=True))


def _expect(value: Any, kind: type | tuple[type, ...]) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"misplaced {type(value).__name__}")
    return value


def _call(function: str, arguments: tuple) -> Any:
    """Stands in for every function that a pickle calls."""
    match function, arguments:
        case "collections.OrderedDict", ():
            return {}
        case "torch.Size", (tuple() as sizes,):
            return sizes
        case "torch._utils._rebuild_parameter", (Tensor() as tensor, *_):
            return tensor
        case "torch._utils._rebuild_tensor_v2", (_Storage() as storage, offset, shape, strides, _, _, *flags):
            return _tensor(storage, storage.dtype, offset, shape, strides, flags)
        case "torch._utils._rebuild_tensor_v3", (storage, offset, shape, strides, _, _, dtype, *flags):
            return _tensor(_expect(storage, _Storage), _dtype(dtype), offset, shape, strides, flags)
    raise _Refused(_unbuilt(function))


def _tensor(storage: _Storage, dtype: np.dtype, offset: Any, shape: Any, strides: Any, flags: list) -> Tensor:
    if not len(_expect(shape, tuple)) == len(_expect(strides, tuple)) <= _MAX_DIMENSIONS:
        raise ValueError("bad shape")
    if any(type(number) is not int or number < 0 for number in (offset, *shape, *strides)):
        raise ValueError("bad shape")
    if any(flags):
        raise _Refused("a tensor is a negated or conjugate view")
    tensor = Tensor(storage, dtype, offset, shape, strides)
    if 0 not in shape and (offset + tensor._extent) * dtype.itemsize > storage.size:
        raise _Refused("a tensor reaches past the end of its storage")
    storage.archive.check_unpacked(math.prod(max(1, size) for size in shape) * dtype.itemsize)
    return tensor


def _dtype(name: Any) -> np.dtype:
    if _expect(name, _Global).name not in _DTYPES:
        raise _Refused(_unbuilt(name.name))
    return _DTYPES[name.name]


def _only_tensors(leaf: Any) -> Tensor:
    if not isinstance(leaf, Tensor):
        raise _Refused(_unbuilt(leaf.name if isinstance(leaf, _Global) else "a bare storage"))
    return leaf


def _unbuilt(name: str) -> str:
    return f"it asks for {name[:80]!a}, and only tensors and plain containers are read"


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuilds nested containers around `function(leaf)`. What is shared is visited once."""
    return _visit(function, tree, 0, {})


def _visit(function: Callable[[Any], Any], node: Any, depth: int, done: dict[int, Any]) -> Any:
    # As a recursive closure this would be a cycle, and keep every unpacked file until a garbage collection.
    if isinstance(node, _KEYS):
        return node
    if depth > _MAX_NESTING:
        raise _Refused(f"its containers nest more than {_MAX_NESTING} deep")
    if id(node) not in done:
        if isinstance(node, dict):
            done[id(node)] = {key: _visit(function, item, depth + 1, done) for key, item in node.items()}
        elif isinstance(node, (list, tuple)):
            done[id(node)] = type(node)(_visit(function, item, depth + 1, done) for item in node)
        else:
            done[id(node)] = function(node)
    return done[id(node)]
