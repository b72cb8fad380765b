"""Progress and warnings. They go to standard error, which leaves standard output to results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LOG_LINES = 30

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Advance(Protocol):
    def __call__(self, amount: int = 1, status: str = "") -> None: ...


def note(message: str) -> None:
    _console.print(message)


def warn(message: str) -> None:
    _console.print(f"warning: {message}", style="yellow")


@contextmanager
def progress(description: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Shows a bar on a terminal, and a line now and then in a log file."""
    bar = Progress(
        TextColumn(description, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
        console=_console,
        disable=not _console.is_terminal,
        redirect_stdout=False,
    )
    task = bar.add_task(description, total=total, completed=done, status="")
    last_line = time.monotonic()

    def advance(amount: int = 1, status: str = "") -> None:
        nonlocal done, last_line
        done += amount
        bar.update(task, completed=done, status=status)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            note(f"{description}: {done:,}{f' of {total:,}' if total else ''}  {status}".rstrip())

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}" if count < 999.5 else f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
