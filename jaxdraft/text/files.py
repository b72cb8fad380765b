"""Streams the records of one file. Its content tells its format and encoding; its name only breaks ties."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import chardet

from jaxdraft import console
from jaxdraft.errors import BadSample, UserError
from jaxdraft.text.fields import FIELDS, MAIN_FIELDS, MAX_NESTING, TOO_DEEP, field_name, worth_naming

Records = Iterator[tuple[str, Any]]
"""Each record's place in its file, and its value or a `BadSample`."""

Warn = Callable[[str], None]

# With these limits, a wrong input is refused before it takes all memory.
MAX_RECORD = 2**24  # characters
_MAX_EXPANSION = 500  # unpacked bytes for each packed one, beyond the first _FREE_BYTES
_FREE_BYTES = 2**21

_JSON_START = re.compile(r'\s*(\[\s*)*(\{\s*(["\'}]|$)|\[\s*("|\]\s*$|$))')
_SPACE = re.compile(r"[\s\ufeff]*")
_REMARKS = ("```", "//", "#")  # They start lines that people put around JSON.
_DECODER = json.JSONDecoder(strict=False)
_HEAD = 2**16  # what is read at once, and looked at to tell the format
_TITLE_LINES = 10
_ROWS_TRIED = 20
_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_UNICODE = ["utf-8", "utf-8-sig", *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be"))]
_ENCODINGS = [
    *_UNICODE,
    *(f"cp{n}" for n in (874, 932, 949, *range(1250, 1258))),
    "gb18030",
    "big5",
    "koi8-r",
]
# chardet gives this much to the wrong code page for a Western text with an accent or two.
_WEAK_CONFIDENCE = 0.078


def read_records(path: Path, name: str, warn: Warn = console.warn) -> Records:
    """`name` is the file as the user knows it."""
    with io.BufferedReader(io.FileIO(path), _HEAD) as file:
        start = file.peek(8)[:8]
        if start.startswith((b"PAR1\x15", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from _columnar(path, name, start)
        elif start.startswith(b"\x1f\x8b"):
            yield from _textual(io.BufferedReader(_Unpacked(file, name), _HEAD), name, warn)
        else:
            yield from _textual(file, name, warn)


class _Unpacked(io.RawIOBase):
    def __init__(self, packed: IO[bytes], name: str) -> None:
        # Small reads keep `packed.tell()` close to what has really been unpacked.
        source: Any = SimpleNamespace(read=lambda size: packed.read(min(size, 2**13)))
        self._packed, self._name, self._gzip = packed, name, gzip.GzipFile(fileobj=source, mode="rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._gzip.readinto(buffer)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{self._name} is cut short or damaged: {error}. Copy it again.") from None
        _check_expansion(self._name, self._gzip.tell(), self._packed.tell())
        return count


def _columnar(path: Path, name: str, start: bytes) -> Records:
    import pyarrow as pa
    import pyarrow.parquet

    number = 0
    try:
        with pa.OSFile(str(path)) as file:
            if start.startswith(b"PAR1"):
                table = pa.parquet.ParquetFile(file, buffer_size=_HEAD, pre_buffer=False)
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
                    yield f"row {number}", _without_nulls(record.to_pylist()[0])
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{name} is cut short or damaged: {error}. Copy it again.") from None


def _without_nulls(value: Any) -> Any:
    """A column's objects share one set of members, and those that an object lacks are filled in as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _textual(file: "io.BufferedReader[Any]", name: str, warn: Warn) -> Records:
    start = file.peek(_HEAD)[:_HEAD]
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if (encoding := _encoding(start, suffix)) is None:
        raise UserError(f"{name} is an archive or a binary file. Unpack it, or save it as JSON Lines or CSV.")
    head = start.decode(encoding, "replace")
    if not encoding.lower().startswith("utf") and (shown := re.search(r".{0,10}[^\x00-\x7f].{0,20}", head)):
        warn(
            f"{name} is not UTF-8; reading it as {encoding}, which gives {shown[0].strip()!r}. "
            "If that is wrong, save it as UTF-8"
        )
    if head.startswith("version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    lines = [line for line in re.split(r"\r\n?|\n", head) if line.strip()]
    text = io.TextIOWrapper(file, encoding, "surrogateescape")
    try:
        if read_json := _json_reader(lines, suffix):
            yield from read_json(text, name, warn)
        elif header := _find_header(lines, suffix):
            yield from _table(text, name, warn, *header)
        elif lines and suffix in (*_JSON, *_TABLES, ".parquet"):
            raise UserError(
                f"{name} is not JSON, Parquet, or a table with a column such as prompt or messages: it "
                f"starts with {lines[0][:60]!r}. If it holds a prompt a line, give it the ending .txt."
            )
        else:
            stripped = (
                (number, line.strip().lstrip("\ufeff")) for number, line in _bounded_lines(text, name)
            )
            yield from ((f"line {number}", line) for number, line in stripped if line)
    except UnicodeError as error:
        raise UserError(f"{name} is cut short, or is not {encoding} throughout: {error}.") from None


def _encoding(start: bytes, suffix: str) -> str | None:
    found = chardet.detect(start, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    if not found["encoding"] or found["encoding"].lower().startswith("utf"):
        return found["encoding"]
    # chardet rules out UTF-8 at one stray byte, which should spoil only its own record.
    beyond_ascii = re.findall(r"[^\x00-\x7f]", start.decode("utf-8", "replace"))
    if suffix in _JSON or 2 * beyond_ascii.count("\ufffd") <= len(beyond_ascii):
        return "utf-8-sig"
    return found["encoding"] if found["confidence"] > _WEAK_CONFIDENCE else "Windows-1252"


def _json_reader(first_lines: list[str], suffix: str) -> Callable[[IO[str], str, Warn], Records] | None:
    """The reader for a file that starts with these lines, or None if it is not JSON."""
    body = [line for line in first_lines if not line.lstrip().startswith(_REMARKS)]
    if body and _are_json_lines(body, suffix):
        return _json_lines
    return _json_values if _JSON_START.match("\n".join(body)) else None


def _are_json_lines(lines: list[str], suffix: str) -> bool:
    """Any line may be bad, the first included. But the items of an array can each have a line, too."""
    first, values = lines[0].strip(), [_parsed(line) for line in lines[:20]]
    if isinstance(values[0], BadSample) and (first.startswith("[") or first.endswith(("[", "{", ","))):
        return False
    if suffix in (".jsonl", ".ndjson") and not (len(values) == 1 and first.startswith("[")):
        return first.startswith("{") or any(isinstance(value, dict | list | str) for value in values)
    return len(values) > 1 and sum(isinstance(value, dict) for value in values) >= len(values) / 2


def _parsed(line: str) -> Any:
    try:
        return _DECODER.decode(line.strip().lstrip("\ufeff").removesuffix(","))
    except RecursionError:
        return BadSample(TOO_DEEP)
    except json.JSONDecodeError as error:
        return BadSample(f"it is not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})")
    except ValueError:
        return BadSample("it holds a number that is too long")


def _json_lines(text: IO[str], name: str, warn: Warn) -> Records:
    for number, line in _bounded_lines(text, name):
        if line.strip() and not line.lstrip().startswith(_REMARKS):
            yield f"line {number}", _parsed(line)


def _json_values(text: IO[str], name: str, warn: Warn) -> Records:
    """Arrays of records, or records one after another, however they are laid out."""
    window, number, in_array = _Window(text, name), 0, False
    while character := window.next_character():
        if character == "," or character == "[]"[in_array]:
            in_array ^= character != ","
            window.position += 1
            continue
        if character in "`/#":
            window.skip_line()
            continue
        line, value = window.line(), window.decode()
        values = [value]
        if not in_array and (key := _wrapped(value)):
            values = value.pop(key)
            for beside in worth_naming(value.items()):
                warn(f"{name}: `{beside}` is not read: it is outside the {len(values):,} records of `{key}`")
        for record in values:
            number += 1
            yield f"line {line}, item {number}", record
    if in_array:
        raise UserError(f"{name} is cut short: its array is not closed after item {number}. Copy it again.")


def _wrapped(value: Any) -> str | None:
    """The key of the records in a wrapper such as {"data": [...]}."""
    if not isinstance(value, dict) or MAIN_FIELDS & set(map(field_name, value)):
        return None
    keys = [key for key, item in value.items() if isinstance(item, list) and item]
    return keys[0] if len(keys) == 1 and isinstance(value[keys[0]][0], dict) else None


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

    def skip_line(self) -> None:
        while (end := self._text.find("\n", self.position)) < 0:
            self.position = len(self._text)
            if not self._extend():
                return
        self.position = end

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
            raise UserError(f"{self._name}, line {self.line()} is not valid JSON: {fault}. Fix it there.")

    def _extend(self) -> bool:
        held = len(self._text) - self.position
        if more := self._file.read(max(_HEAD, min(held, MAX_RECORD + 1 - held))):
            self.line()
            self._text, self.position, self._counted = self._text[self.position :] + more, 0, 0
        return bool(more)


def _find_header(lines: list[str], suffix: str) -> tuple[int, str] | None:
    """How many lines with text come before a table's header, and its separator."""
    for skipped, line in enumerate(lines[:_TITLE_LINES]):
        named = {each: [field_name(cell) for cell in next(_rows([line], each))] for each in ",;\t|"}
        separator = max(named, key=lambda each: (len(FIELDS.intersection(named[each])), len(named[each])))
        names = named[separator]
        # A sentence may hold a word like "question" between commas; a header has no long cell.
        plausible = all(name.count("_") < 5 and not name.endswith((".", "?", "!")) for name in names)
        known = FIELDS.intersection(names) if plausible else set()
        if known & MAIN_FIELDS and (suffix in _TABLES or _heads_a_table(names, lines, skipped, separator)):
            return skipped, separator
        if len(known) > 1:
            break  # A header that lacks the prompts is no title.
    return None


def _heads_a_table(names: list[str], lines: list[str], skipped: int, separator: str) -> bool:
    """For a file that may as well hold a prompt a line, which is then read whole."""
    if not skipped and FIELDS.issuperset(names):
        return True
    has_phrase = any(re.search(r":_\D", name) for name in names)  # as in "Translate: cat, question"
    if has_phrase or (skipped and len(FIELDS.intersection(names)) < 2):
        return False
    widths = [len(row) for row in itertools.islice(_rows(lines[skipped + 1 :], separator), _ROWS_TRIED)]
    return 2 * widths.count(len(names)) > len(widths)


def _rows(lines: list[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _table(text: IO[str], name: str, warn: Warn, skipped: int, separator: str) -> Records:
    lines = _bounded_lines(text, name)
    offset, first = next(itertools.islice((pair for pair in lines if pair[1].strip()), skipped, None))
    written = next(_rows([first], separator))
    header = [field_name(cell) for cell in written]
    if twice := [column for column in FIELDS if header.count(column) > 1]:
        raise UserError(f"{name}, line {offset}: two columns are called {twice[0]}. Rename one.")
    if skipped:
        warn(f"{name}: taking line {offset} for the header, and what is above it for a title")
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
        if cells in (written, ["```"]) or not "".join(cells).strip():
            continue
        if len(header) == 1:
            cells = [separator.join(cells)]
        if len(cells) < len(header) - (not header[-1]) or "".join(cells[len(header) :]).strip():
            yield place, BadSample(f"it has {len(cells)} cells, and the header has {len(header)}")
        else:
            yield place, {column: cell for column, cell in zip(header, cells, strict=False) if cell.strip()}


def _check_expansion(name: str, unpacked: int, packed: int) -> None:
    if unpacked > max(_FREE_BYTES, _MAX_EXPANSION * packed):
        raise UserError(
            f"{name} unpacks to more than {_MAX_EXPANSION} times its size, which is the limit. "
            "If it really holds conversations, save it uncompressed."
        )


def _too_long(name: str, place: str) -> UserError:
    return UserError(
        f"{name}, {place}: a record is longer than {MAX_RECORD:,} characters, which is the limit. "
        "Write one conversation a line, as JSON Lines."
    )


def _bounded_lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 2), ""), 1):
        if len(line) > MAX_RECORD + 1:
            raise _too_long(name, f"line {number}")
        yield number, line
