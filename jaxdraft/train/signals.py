"""SIGTERM, Ctrl-C and one host's error, turned into a stop on which every process can save."""

import itertools
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdraft.errors import Interrupted, UserError


class Interruption:
    """Every process makes the same calls, and gets the same answers."""

    def __init__(self) -> None:
        self.signalled = self._agreed = False
        self.in_unison = jax.process_count() == 1  # whether an error that is under way has reached them all
        self._calls = itertools.count(1)

    def requested(self) -> bool:
        if jax.process_count() == 1:
            return self.signalled
        self._agreed = self._agreed or multihost_utils.reached_preemption_sync_point(next(self._calls))
        return self._agreed

    def check(self, saved_step: int) -> None:
        if self.requested():
            raise Interrupted(f"Stopped after step {saved_step:,}. The same command resumes from there.")

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """For a block without collectives, such as one in which each host reads its own rows."""
        if jax.process_count() == 1:
            yield
            return
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if (failed := multihost_utils.process_allgather(np.bool_(failure is not None))).any():
            self.in_unison = True
            raise failure or UserError(f"Process {failed.argmax()} has failed. Its output gives the cause.")


@contextmanager
def interruptible() -> Iterator[Interruption]:
    """A second Ctrl-C stops at once."""
    interruption = Interruption()
    if threading.current_thread() is not threading.main_thread():
        yield interruption
        return

    def handle(number: int, _: object) -> None:
        if interruption.signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        interruption.signalled = True
        if jax.process_count() > 1:
            signal.raise_signal(signal.SIGTERM)

    # With several processes JAX listens for SIGTERM itself, and has them agree on a step to stop at.
    numbers = [signal.SIGINT] if jax.process_count() > 1 else [signal.SIGINT, signal.SIGTERM]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield interruption
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
