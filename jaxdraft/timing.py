"""Where a job's time goes. Each second counts for the innermost stage that is open, and for no other.

Every start of a job, and every process of it, adds lines to one record, so a kill loses only the last few
seconds. The record is for people: no fault of it stops a job.
"""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, TypeVar, get_args

from jaxdraft import console
from jaxdraft.errors import UserError

Stage = Literal[
    "preparing",
    "generating",
    "starting the server",
    "extracting",
    "loading",
    "compiling",
    "training",
    "validating",
    "saving",
    "exporting",
    "evaluating",
]
STAGES: tuple[Stage, ...] = get_args(Stage)
TIMES = "times.jsonl"
_SECONDS_BETWEEN_LINES = 30.0

Item = TypeVar("Item")


class _Clock:
    def __init__(self) -> None:
        self.path: Path | None = None
        self._unwritten: dict[Stage, float] = {}
        self._stage: Stage | None = None
        self._since = time.monotonic()
        self._guard = threading.RLock()

    def switch(self, stage: Stage | None) -> Stage | None:
        """Returns the stage that it was."""
        with self._guard:
            before, now = self._stage, time.monotonic()
            if before:
                self._unwritten[before] = self._unwritten.get(before, 0) + now - self._since
            self._stage, self._since = stage, now
            return before

    def write(self) -> None:
        with self._guard, suppress(OSError):
            self.switch(self._stage)
            if (path := self.path) and self._unwritten:
                line = json.dumps({stage: round(seconds, 3) for stage, seconds in self._unwritten.items()})
                with path.open("a") as file:
                    file.write(f"\n{line}")  # The line before it may have been cut short.
                self._unwritten.clear()


_clock: ContextVar[_Clock | None] = ContextVar("clock", default=None)


@contextmanager
def job() -> Iterator[None]:
    """Counts the stages in this block. A job within another is part of that one."""
    if _clock.get():
        yield
        return
    clock, ended = _Clock(), threading.Event()

    def write_now_and_then() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LINES):
            clock.write()

    token = _clock.set(clock)
    threading.Thread(target=write_now_and_then, daemon=True).start()
    try:
        yield
    except UserError:
        clock.path = None  # A command that is refused changes nothing on disk.
        raise
    finally:
        ended.set()
        _clock.reset(token)
        clock.write()


def keep_in(folder: Path) -> None:
    """Gives the job a folder for its record, if it has none. Call it once the folder is the job's own."""
    if (clock := _clock.get()) and not clock.path:
        clock.path = folder / TIMES
        clock.write()


@contextmanager
def stage(name: Stage, announce: bool = False) -> Iterator[None]:
    """With `announce`, a line says when the block has ended well. Around a child process, open no stage."""
    clock, began = _clock.get(), time.monotonic()
    outer = clock.switch(name) if clock else None
    try:
        yield
    finally:
        if clock:
            clock.switch(outer)
    if announce:
        console.log(f"{name.capitalize()} took {console.format_seconds(time.monotonic() - began)}.")


def timed(name: Stage, items: Iterable[Item]) -> Iterator[Item]:
    """Counts the waits for the items, and not what is done with them."""
    iterator = iter(items)
    while True:
        with stage(name):
            try:
                item = next(iterator)
            except StopIteration:
                return
        yield item


def seconds_by_stage(folders: Iterable[Path]) -> dict[Stage, float]:
    """The sums of these folders' records, up to this moment, in the order of a job's stages."""
    if clock := _clock.get():
        clock.write()
    total: Counter[str] = Counter()
    for folder in folders:
        for record in _read(folder / TIMES):
            total.update(record)
    return {name: total[name] for name in STAGES if total[name]}


def _read(path: Path) -> list[dict[str, float]]:
    try:
        lines = path.read_bytes().split(b"\n") if path.exists() else []
    except OSError as error:
        console.warn(f"{path} cannot be read, so its times are left out: {error.strerror}")
        return []
    records = [_parsed(line) for line in lines if line.strip()]
    if damaged := records.count(None):
        console.warn(f"{path} has {damaged:,} damaged line(s), whose times are left out")
    return [record for record in records if record]


def _parsed(line: bytes) -> dict[str, float] | None:
    with suppress(ValueError, RecursionError, AttributeError, TypeError):
        record = json.loads(line)
        if all(name in STAGES and 0 <= seconds < 1e9 for name, seconds in record.items()):
            return record
    return None
