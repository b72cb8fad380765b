"""Results go to standard output, and progress and warnings to standard error.

Messages quote users' text, which must neither steer the terminal nor start a line of its own. So every
control character is shown as an escape, and a message that is meant to span lines is made of `Lines`.
They quote settings too, so standard error gets no credentials.
"""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from jaxdraft.credentials import redact

_SECONDS_BETWEEN_LOG_LINES = 30
# Controls but the tab, Unicode's line breaks and changes of direction, and surrogates, which UTF-8 lacks.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
# The words after `jaxdraft`, for a message that gives the command again with another flag.
arguments: ContextVar[Sequence[str]] = ContextVar("arguments", default=("...",))


class Result(NamedTuple):
    """What a job that measures or computes gives back."""

    figures: dict[str, Any]  # what `--json` prints
    text: str  # the same, for people


class Advance(Protocol):
    def __call__(self, amount: int = 1, status: str = "", of: int | None = None) -> None: ...


class Lines(str):
    """A message of several lines, for the functions here and for a `UserError`."""

    def __new__(cls, *lines: str) -> Self:
        return super().__new__(cls, "\n".join(map(printable, lines)))

    def __getnewargs__(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self.split("\n"))


def printable(text: str) -> str:
    return text if isinstance(text, Lines) else _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], text)


def result(text: str | Path) -> None:
    print(printable(str(text) if isinstance(text, Path) else text))


def note(message: str) -> None:
    _console.print(redact(printable(message)))


def log(message: str) -> None:
    """A note that a log file gets with its time."""
    note(message if _console.is_terminal else f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}")


def warn(message: str) -> None:
    _console.print(f"warning: {redact(printable(message))}", style="yellow")


def message_of(error: BaseException) -> str:
    """Unlike `str`, it keeps `Lines` what they are."""
    match error.args:
        case [Lines() as lines]:
            return Lines(*redact(lines).split("\n"))
    return redact(printable(str(error)))


@contextmanager
def progress(description: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Shows a bar on a terminal. If it lasts, a log file gets a line now and then, and one at the end."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
        console=_console,
        disable=not _console.is_terminal,
        redirect_stdout=False,
    )
    task = bar.add_task(printable(description), total=total, completed=done, status="")
    began = last_line = time.monotonic()
    at_first, last_status = done, ""

    def line() -> None:
        nonlocal last_line
        last_line = time.monotonic()
        log(
            f"{description}: {_pace(done, total, done - at_first, last_line - began)}  {last_status}".rstrip()
        )

    def advance(amount: int = 1, status: str = "", of: int | None = None) -> None:
        nonlocal done, last_status, total
        done, last_status, total = done + amount, status, of or total
        bar.update(task, total=total, completed=done, status=printable(status))
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            line()

    if bar.disable:
        yield advance
        if last_line > began:
            line()
    else:
        with bar:
            yield advance


def _pace(done: int, total: int | None, new: int, seconds: float) -> str:
    """The rate is that of the `new` work, which this start has done in `seconds`."""
    parts = [f"{done:,} of {total:,} ({100 * done // total}%)" if total else f"{done:,}"]
    if new:
        parts.append(f"{new / seconds:,.1f}/s" if new >= seconds else f"{seconds / new:,.1f} s each")
    if new and total and done < total:
        parts.append(f"{format_seconds((total - done) * seconds / new)} left")
    return ", ".join(parts)


def format_seconds(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{:,} h {} min".format(*divmod(round(seconds / 60), 60))


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}" if count < 999.5 else f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
