"""How large an input may be, so that a wrong one is refused before it takes all memory or time."""

from collections.abc import Iterator
from typing import IO

from jaxdraft.errors import BadSample, UserError

MAX_RECORD = 2**24  # characters
MAX_EXPANSION = 500  # unpacked bytes for each packed one, beyond the first _FREE_BYTES
_FREE_BYTES = 2**21
MAX_TURNS = 2**13  # with the tool calls
# Each reply's prompt is rendered from all turns before it, so a chat's cost grows with its square.
MAX_RENDERED = 2**29  # a chat's characters, times its supervised replies
TURN_COST = 1000  # A turn or a tool takes a template as long as so many characters.
MAX_REPEATED = 2**23  # tokens in a chat's samples before its last
FEWER_REPLIES = 'split it, or give some of its replies "weight": 0'


def check_turns(count: int) -> None:
    if count > MAX_TURNS:
        raise BadSample(f"it has more than {MAX_TURNS:,} turns and tool calls, which is the limit; split it")


def check_expansion(name: str, unpacked: int, packed: int) -> None:
    if unpacked > max(_FREE_BYTES, MAX_EXPANSION * packed):
        raise UserError(
            f"{name} unpacks to more than {MAX_EXPANSION} times its size, which is the limit. "
            "If it really holds conversations, save it uncompressed."
        )


def too_long(name: str, place: str) -> UserError:
    return UserError(
        f"{name}, {place}: a record is longer than {MAX_RECORD:,} characters, which is the limit. "
        "Write one conversation a line, as JSON Lines."
    )


def bounded_lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 2), ""), 1):
        if len(line) > MAX_RECORD + 1:
            raise too_long(name, f"line {number}")
        yield number, line
