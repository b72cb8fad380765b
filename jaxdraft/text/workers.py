"""Spreads batches of records over the cores.

`multiprocessing` would fork a process that may hold JAX, or run the user's script again in each worker.
"""

import importlib
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_MOST = 15  # The caller reads and writes for all, and cannot feed more.
_AHEAD = 4  # batches under way for each process
_ALONE = 8  # The caller ends so many batches before a worker has loaded.


def spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 1, _MOST)


@dataclass
class _Job:
    call: Callable[[], Any]
    future: Future[Any]


class Workers:
    """Processes that help the caller. They start only for a long input, and end when the caller does."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._threads = ThreadPoolExecutor(max(count, 1), initializer=self._start)  # one for each process
        self._own = threading.local()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:  # A thread may have started one since.
            process.kill()
            process.wait()
        for pipe in self._pipes:
            pipe.close()

    def preload(self, module: str) -> None:
        """Has the workers import a module, while the caller does so too."""
        for _ in range(len(self._processes)):
            self._threads.submit(self._send, partial(_load, module))

    def map(self, function: Callable[[Batch], Result], batches: Iterable[Batch]) -> Iterator[Result]:
        """The results in order. `function` and the batches must be things that pickle can send."""
        jobs: deque[_Job] = deque()
        for number, batch in enumerate(batches):
            if not (self._processes or (self._count and number >= _ALONE)):
                yield function(batch)
                continue
            call = partial(function, batch)
            jobs.append(_Job(call, self._threads.submit(self._send, call)))
            if len(jobs) >= _AHEAD * (self._count + 1):
                yield _first_result(jobs)
        while jobs:
            yield _first_result(jobs)

    def _start(self) -> None:
        self._own.pipe, theirs = Pipe()
        self._pipes.append(self._own.pipe)
        start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
        # A worker that fails leaves its batches to the caller, which then shows any fault of theirs.
        with theirs, suppress(OSError):
            self._processes.append(
                subprocess.Popen(
                    [sys.executable, "-c", start],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"},
                    start_new_session=True,  # Ctrl-C is for the caller.
                )
            )
        with suppress(OSError, EOFError):  # It takes no batch until it has loaded.
            self._send(partial(_load, "jaxdraft.text.prepare"))

    def _send(self, call: Callable[[], Any]) -> Any:
        self._own.pipe.send(call)
        return self._own.pipe.recv()


def _first_result(jobs: deque[_Job]) -> Any:
    """Until it is there, the caller does the jobs that no worker has begun."""
    for job in jobs:
        if jobs[0].future.done():
            break
        if job.future.cancel():
            job.future = Future()
            job.future.set_result(job.call())
    first = jobs.popleft()
    return first.call() if first.future.exception() else first.future.result()


def serve() -> None:
    """A worker's side. If the caller is killed, the pipe breaks, and that ends it."""
    pipe = Connection(sys.stdin.fileno())
    while True:
        pipe.send(pipe.recv()())


def _load(module: str) -> None:
    importlib.import_module(module)
