"""The worker as jaxdraft sees it: a process that answers requests in order, and batches to keep it busy."""

import os
import shutil
import signal
import socket
import subprocess
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock, Thread
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401  (it gives NumPy the name bfloat16)
import numpy as np

from jaxdraft import console
from jaxdraft.backends import supervisor
from jaxdraft.backends.client import ServerError
from jaxdraft.backends.transformers import protocol
from jaxdraft.drafters.engines import quoted
from jaxdraft.errors import UserError

PACKAGES = "torch transformers accelerate"
_OWN_VARIABLES = ("PYTHONPATH", "PYTHONHOME")  # They would hide the worker's packages.
_SHOWN_LINES = 12
_SECONDS_TO_END = 5.0


class WorkerError(ServerError):
    pass


class OutOfMemory(WorkerError):
    pass


class Worker:
    """Any thread may send requests. `close` returns when the process has given back its GPUs."""

    def __init__(self, python: str, gpus: Sequence[int] | None = None) -> None:
        self.python = python = find_python(python)
        environment = {name: value for name, value in os.environ.items() if name not in _OWN_VARIABLES}
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))} if gpus else {}
        self._mark = environment[supervisor.MARK] = uuid.uuid4().hex
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-u", protocol.__file__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._output = deque[str](maxlen=4 * _SHOWN_LINES)
        self._listener = Thread(target=self._output.extend, args=[self._process.stdout], daemon=True)
        self._listener.start()
        self._receiver, self._sending = ThreadPoolExecutor(1), Lock()

    def require_packages(self) -> None:
        if missing := self.submit("missing_packages").result():
            fault = f"--target-python {self.python} cannot import {' or '.join(missing)}."
            advice = "Name a Python that has PyTorch and transformers, or install them:"
            raise UserError(console.Lines(fault, advice, f"{quoted(self.python)} -m pip install {PACKAGES}"))

    def submit(self, request: str, **arguments: Any) -> Future:
        with self._sending:
            with suppress(OSError):  # The answer says why.
                protocol.send(self._channel, (request, arguments))
            return self._receiver.submit(self._answer)

    def close(self) -> None:
        self._kill()
        self._receiver.shutdown()
        self._listener.join()
        self._process.__exit__(None, None, None)
        self._channel.close()

    def _answer(self) -> Any:
        try:
            status, answer = protocol.receive(self._channel)
        except (EOFError, OSError):
            raise self._death() from None
        if status == protocol.OUT_OF_MEMORY:
            raise _error(
                OutOfMemory,
                f"The target ran out of memory in {self.python}.",
                answer.splitlines(),
                "Give it shorter samples, or more GPUs, over which it is spread if that Python has "
                "accelerate. With --online it needs GPUs of its own: see --target-gpus.",
            )
        if status == protocol.FAILED:
            raise _error(WorkerError, f"The target failed in {self.python}.", answer.splitlines())
        return answer

    def _death(self) -> WorkerError:
        self._listener.join(_SECONDS_TO_END)  # Its output ends when it has, with a status of its own.
        status = self._kill()
        if status == -signal.SIGKILL:
            how = "was killed (SIGKILL), as happens when the host runs out of memory"
        else:
            how = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
        output = "".join(self._output.copy()).splitlines()
        return _error(WorkerError, f"The target's worker in {self.python} {how}.", output)

    def _kill(self) -> int:
        """With all that it has started, since the Python may be a script around another."""
        if left := supervisor.end_processes(self._mark, grace=0):
            raise WorkerError(f"The target's processes {left} cannot be ended, and may still hold the GPUs.")
        return self._process.wait()


def _error(kind: type[WorkerError], message: str, said: list[str], *advice: str) -> WorkerError:
    shown = [f"  {line[:400]}" for line in said if line.strip()][-_SHOWN_LINES:]
    return kind(console.Lines(f"{message} It said:" if shown else message, *shown, *advice))


def find_python(given: str) -> str:
    """Links stay as they are, since a virtual environment's Python is known by its own path."""
    path = Path(given).expanduser()
    program = path / "bin" / "python" if path.is_dir() else path if given.startswith("~") else given
    if not (found := shutil.which(program)):
        raise UserError(
            f"--target-python names {given}, which is not a program here. Give the whole path of a Python "
            "that has PyTorch and transformers, such as /opt/torch/bin/python."
        )
    return str(Path(found).absolute())


def as_array(sent: tuple[str, tuple[int, ...], bytearray]) -> np.ndarray:
    dtype, shape, content = sent
    return np.frombuffer(content, dtype).reshape(shape)


@dataclass(eq=False)
class Row:
    key: Any
    tokens: list[int]
    steps: int = 0  # the tokens that it may grow by


Rows = TypeVar("Rows", bound=Row)


@dataclass
class Batcher:
    """Sends rows of like lengths together. When a batch does not fit the memory, all become smaller."""

    most_tokens: int  # with the padding
    most_padding: float  # as a share of a batch

    def answers(
        self, rows: Iterable[Rows], submit: Callable[[list[Rows]], Future]
    ) -> Iterator[tuple[list[Rows], Any]]:
        """The worker computes one batch while the caller uses the one before."""
        waiting, sent = list(rows), deque[tuple[list[Rows], Future]]()
        while waiting or sent:
            waiting.sort(key=lambda row: len(row.tokens))
            while waiting and len(sent) < 2:
                batch = waiting[: (count := self._count(waiting))]
                del waiting[:count]
                sent.append((batch, submit(batch)))
            batch, answer = sent.popleft()
            if isinstance(answer.exception(), OutOfMemory) and len(batch) > 1:
                self._shrink(batch)
                waiting += batch
            else:
                yield batch, answer.result()

    def _count(self, rows: Sequence[Row]) -> int:
        tokens = steps = 0
        for count, row in enumerate(rows):
            tokens, steps = tokens + len(row.tokens), max(steps, row.steps)
            padded = (count + 1) * len(row.tokens)
            is_large = padded + (count + 1) * steps > self.most_tokens
            if count and (is_large or padded - tokens > self.most_padding * padded):
                return count
        return len(rows)

    def _shrink(self, batch: Sequence[Row]) -> None:
        half = len(batch) * (len(batch[-1].tokens) + max(row.steps for row in batch)) // 2
        if half < self.most_tokens:
            self.most_tokens = half
            console.note(f"The target ran out of memory, so a batch now has at most {half:,} tokens.")
