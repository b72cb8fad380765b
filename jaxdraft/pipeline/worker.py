"""Calls a function in a subprocess. JAX gives a GPU's memory back only when its process ends."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from jaxdraft import console
from jaxdraft.errors import Interrupted, UserError

Returned = TypeVar("Returned")


def call_in_worker(function: Callable[..., Returned], *arguments: Any) -> Returned:
    """The process gets this one's signals, and ends at once if this one is killed."""
    try:
        # Twice, so that the worker has read all of it, and can notice a kill, before its slow imports.
        call = pickle.dumps(pickle.dumps((function, arguments)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"With --server-command, training has its own process, so loss_fn and optimizer must be things "
            f"that pickle can send: {error}"
        ) from None
    answers, answering = os.pipe()
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import answer; answer({answering})"
    with (
        os.fdopen(answers, "rb") as answer,
        subprocess.Popen(
            [sys.executable, "-c", start], stdin=subprocess.PIPE, pass_fds=[answering], start_new_session=True
        ) as process,
        _passing_signals(process),
    ):
        os.close(answering)
        assert process.stdin
        process.stdin.write(call)
        process.stdin.flush()
        content, status = answer.read(), process.wait()
    if status in (-signal.SIGINT, -signal.SIGTERM):
        raise Interrupted("Stopped. The same command resumes from the last checkpoint.")
    if status:
        cause = f"was ended by {signal.Signals(-status).name}" if status < 0 else "failed, as it says above"
        raise UserError(f"The training process {cause}. The same command resumes from the last checkpoint.")
    returned, kind, lines = pickle.loads(content)
    if kind:
        raise kind(console.Lines(*lines))
    return returned


def answer(descriptor: int) -> None:
    """The worker's side."""
    os.set_inheritable(descriptor, False)
    call = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_caller, daemon=True).start()
    function, arguments = pickle.loads(call)
    outcome: tuple[Any, ...]
    try:
        outcome = function(*arguments), None, []
    except (UserError, OSError, KeyboardInterrupt) as error:
        kind = Interrupted if isinstance(error, KeyboardInterrupt) else UserError
        outcome = None, kind, console.message_of(error).splitlines()
    with os.fdopen(descriptor, "wb") as file:
        pickle.dump(outcome, file)


def _end_with_the_caller() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


@contextmanager
def _passing_signals(process: subprocess.Popen) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, lambda number, _: process.send_signal(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
