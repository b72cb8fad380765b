"""Streams the records of one file. Its content tells its format and encoding; its name only breaks ties."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxdraft import console
from jaxdraft.data.conversation import FIELDS, MAIN_FIELDS, MAX_NESTING, field_name
from jaxdraft.errors import BadSample, UserError

MAX_RECORD = 2**24  # characters
MAX_EXPANSION = 500  # unpacked bytes for each packed one, beyond the first _FREE_BYTES
_FREE_BYTES = 2**25
_HEAD = 2**16
_TITLE_LINES = 10

Records = Iterator[tuple[str, Any]]
"""Each record's place in its file, and its value or a `BadSample`."""

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ARCHIVES = (b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_JSON_START = re.compile(r'\s*(\[\s*)*(\{\s*(["\'}]|$)|\[\s*("|\]\s*$|$))')
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)


def read_records(path: Path, name: str) -> Records:
    """`name` is the file as the user knows it."""
    with path.open("rb", buffering=_HEAD) as file:
        start = file.peek(8)[:8]
        if start.startswith((b"PAR1\x15", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from _columnar(path, name, start)
        elif start.startswith(b"\x1f\x8b"):
            yield from _textual(io.BufferedReader(_Unpacked(file, name), _HEAD), name)
        else:
            yield from _textual(file, name)


class _Unpacked(io.RawIOBase):
    def __init__(self, packed: IO[bytes], name: str) -> None:
        self._packed, self._name, self._gzip = packed, name, gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._gzip.readinto(buffer)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{self._name} is cut short or damaged: {error}. Copy it again.") from None
        _check_expansion(self._name, self._gzip.tell(), self._packed.tell())
        return count


def _check_expansion(name: str, unpacked: int, packed: int) -> None:
    if unpacked > max(_FREE_BYTES, MAX_EXPANSION * packed):
        raise UserError(
            f"{name} unpacks to more than {MAX_EXPANSION} times its size, which is the limit. "
            "If it really holds conversations, save it uncompressed."
        )


def _too_long(name: str, place: str) -> UserError:
    return UserError(
        f"{name}, {place}: a record is longer than {MAX_RECORD:,} characters, which is the limit. "
        "Write one conversation a line, as JSON Lines."
    )


def _columnar(path: Path, name: str, start: bytes) -> Records:
    import pyarrow as pa
    import pyarrow.parquet

    number = 0
    try:
        with pa.OSFile(str(path)) as file:
            if start.startswith(b"PAR1"):
                table = pa.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                _check_expansion(name, sum(group.total_byte_size for group in groups), file.size())
                batches = table.iter_batches(32, use_threads=False)
            elif start.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            for batch in batches:
                for offset in range(len(batch)):
                    number += 1
                    if (record := batch.slice(offset, 1)).nbytes > MAX_RECORD:
                        raise _too_long(name, f"row {number}")
                    yield f"row {number}", record.to_pylist()[0]
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{name} is cut short or damaged: {error}. Copy it again.") from None


def _textual(file: Any, name: str) -> Records:
    start = file.peek(_HEAD)[:_HEAD]
    encoding = next((code for mark, code in _MARKS.items() if start.startswith(mark)), None)
    encoding = encoding or (json.detect_encoding(start) if b"\0" in start[:4] else "utf-8")
    head = start.decode(encoding, "replace")
    if start.startswith((*_ARCHIVES, b"PAR1\x15")) or head.count("\0") * 10 > len(head):
        raise UserError(f"{name} is an archive or a binary file. Unpack it, or save it as JSON Lines or CSV.")
    if head.startswith("version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    lines = [line for line in re.split(r"\r\n?|\n", head) if line.strip()]
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    is_json = bool(lines) and bool(_JSON_START.match(head) or _are_json_lines(lines, suffix))
    if encoding == "utf-8" and not is_json and _is_legacy(start):
        console.warn(f"{name} is not UTF-8; reading it as Windows-1252")
        encoding = "cp1252"
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    text = io.TextIOWrapper(file, encoding, errors)
    try:
        if is_json:
            yield from (_json_lines if _are_json_lines(lines, suffix) else _json_values)(text, name)
        elif header := _find_header(lines):
            yield from _table(text, name, *header)
        elif lines and suffix in (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"):
            raise UserError(
                f"{name} is not JSON, Parquet, or a table with a column such as prompt or messages: it "
                f"starts with {lines[0][:60]!r}. If it holds a prompt a line, give it the ending .txt."
            )
        else:
            stripped = ((number, line.strip().lstrip("\ufeff")) for number, line in _lines(text, name))
            yield from ((f"line {number}", line) for number, line in stripped if line)
    except UnicodeError as error:
        raise UserError(f"{name} is cut short, or is not {encoding} throughout: {error}.") from None


def _is_legacy(start: bytes) -> bool:
    """Whether there are bytes beyond ASCII, and none of them makes a UTF-8 character."""
    decoded = codecs.getincrementaldecoder("utf-8")("replace").decode(start)
    return "\ufffd" in decoded and start.decode("utf-8", "ignore").isascii()


def _are_json_lines(lines: list[str], suffix: str) -> bool:
    """Any line may be bad, the first included. But the items of an array can each have a line, too."""
    if lines[0].strip() in ("[", "{"):
        return False
    values = [_parsed(line) for line in lines[:20]]
    if lines[0].lstrip().startswith("[") and isinstance(values[0], BadSample):
        return False
    kinds = (dict, list, str) if suffix in (".jsonl", ".ndjson") else (dict,)
    whole = sum(isinstance(value, kinds) for value in values)
    return len(values) > 1 and whole >= (1 if str in kinds else len(values) / 2)


def _lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 2), ""), 1):
        if len(line) > MAX_RECORD + 1:
            raise _too_long(name, f"line {number}")
        yield number, line


def _parsed(line: str) -> Any:
    try:
        return _DECODER.decode(line.strip().lstrip("\ufeff").removesuffix(","))
    except RecursionError:
        return BadSample(f"it is nested more than {MAX_NESTING} deep")
    except json.JSONDecodeError as error:
        return BadSample(f"it is not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})")
    except ValueError:
        return BadSample("it holds a number that is too long")


def _json_lines(text: IO[str], name: str) -> Records:
    return ((f"line {number}", _parsed(line)) for number, line in _lines(text, name) if not line.isspace())


def _json_values(text: IO[str], name: str) -> Records:
    """Arrays of records, or records one after another, however they are laid out."""
    window, number, in_array = _Window(text, name), 0, False
    while character := window.next_character():
        if character == "," or character == "[]"[in_array]:
            in_array ^= character != ","
            window.position += 1
            continue
        line, value = window.line(), window.decode()
        if not in_array and isinstance(value, dict) and not MAIN_FIELDS & set(map(field_name, value)):
            # A wrapper such as {"data": [...]}.
            lists = [item for item in value.values() if isinstance(item, list) and item]
            values = lists[0] if len(lists) == 1 and isinstance(lists[0][0], dict) else [value]
        else:
            values = [value]
        for record in values:
            number += 1
            yield f"line {line}, item {number}" if in_array or record is not value else f"line {line}", record
    if in_array:
        raise UserError(f"{name} is cut short: its array is not closed after item {number}. Copy it again.")


class _Window:
    """The part of a JSON file that is being decoded."""

    def __init__(self, file: IO[str], name: str) -> None:
        self.position = 0
        self._file, self._name, self._text = file, name, ""
        self._line, self._counted = 1, 0

    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self.position)
        self._counted = self.position
        return self._line

    def next_character(self) -> str:
        while True:
            self.position = next(_SPACE.finditer(self._text, self.position)).end()
            if self.position < len(self._text) or not self._extend():
                return self._text[self.position : self.position + 1]

    def decode(self) -> Any:
        while True:
            try:
                value, self.position = _DECODER.raw_decode(self._text, self.position)
                return value
            except RecursionError:
                raise UserError(
                    f"{self._name}, line {self.line()}: nested more than {MAX_NESTING} deep, the limit."
                ) from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if unfinished and len(self._text) - self.position > MAX_RECORD:
                    raise _too_long(self._name, f"line {self.line()}") from None
                if unfinished and self._extend():
                    continue
                self.position = error.pos
                fault = error.msg.removesuffix(" at")
            except ValueError:
                fault = "a number is too long"
            raise UserError(f"{self._name}, line {self.line()} is not valid JSON: {fault}. Mend it there.")

    def _extend(self) -> bool:
        held = len(self._text) - self.position
        if more := self._file.read(max(_HEAD, min(held, MAX_RECORD + 1 - held))):
            self.line()
            self._text, self.position, self._counted = self._text[self.position :] + more, 0, 0
        return bool(more)


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """How many lines with text come before a table's header, and its separator."""
    for skipped, line in enumerate(lines[:_TITLE_LINES]):
        named = {
            separator: [
                field_name(cell)
                for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
            for separator in ",;\t|"
        }
        separator = max(named, key=lambda each: (len(FIELDS.intersection(named[each])), len(named[each])))
        names = named[separator]
        # A sentence may hold a word like "question" between commas; a header has no long cell.
        plausible = all(name.count("_") < 5 and not name.endswith((".", "?", "!")) for name in names)
        if plausible and MAIN_FIELDS.intersection(names):
            return skipped, separator
    return None


def _table(text: IO[str], name: str, skipped: int, separator: str) -> Records:
    lines = _lines(text, name)
    offset, first = next(itertools.islice((pair for pair in lines if pair[1].strip()), skipped, None))
    written = next(csv.reader([first], delimiter=separator, skipinitialspace=True))
    header = [field_name(cell) for cell in written]
    if twice := [column for column in FIELDS if header.count(column) > 1]:
        raise UserError(f"{name}, line {offset}: two columns are called {twice[0]}. Rename one.")
    csv.field_size_limit(MAX_RECORD)
    padded = f"{separator} " in first
    reader = csv.reader(
        (line for _, line in lines), delimiter=separator, skipinitialspace=padded, strict=True
    )
    while True:
        place = f"line {offset + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_long(name, place) from None
            raise UserError(
                f"{name}, {place}: the quotes do not match ({error}). Double each quote inside a quoted cell."
            ) from None
        if cells is None:
            return
        if cells == written or not "".join(cells).strip():
            continue
        if len(header) == 1:
            cells = [separator.join(cells)]
        if len(cells) < len(header) - (not header[-1]) or "".join(cells[len(header) :]).strip():
            yield place, BadSample(f"it has {len(cells)} cells, and the header has {len(header)}")
        else:
            yield place, {column: cell for column, cell in zip(header, cells, strict=False) if cell.strip()}
