"""SIGTERM and Ctrl-C, turned into a request to save and stop after the step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from jax.experimental import multihost_utils


class Interruption:
    def __init__(self) -> None:
        self.signalled = False

    def requested(self, step: int) -> bool:
        """Call it every step. Several processes all get the same answer."""
        if jax.process_count() > 1:
            return multihost_utils.reached_preemption_sync_point(step)
        return self.signalled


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
