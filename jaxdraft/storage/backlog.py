"""The store's writer's work in the background: threads that encode states, and one that writes shards."""

import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from jaxdraft import console
from jaxdraft.data.codecs import Codec

# Beyond this, the threads mostly wait for the GIL.
MOST_THREADS = 8
_CHUNK_BYTES = 16 << 20
# The host is called the limit when the caller has waited this long, and for this share of the time.
_LONG_WAIT, _LARGE_SHARE = 2.0, 0.2
_SECONDS_BETWEEN_NOTES = 600

Chunk = Future[tuple[np.ndarray, ...]]


class Backlog:
    """Between calls of `make_room` it holds at most `most_bytes` of states to encode, and two shards."""

    def __init__(self, codec: Codec, most_bytes: int) -> None:
        self._codec, self._most_bytes = codec, most_bytes
        self._encoders = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS), "encode")
        self._disk = ThreadPoolExecutor(1, "write")  # Lenders reach the disk before their borrowers.
        self._chunks: deque[tuple[Chunk, int]] = deque()
        self._shards: deque[tuple[Future[int], Callable[[int], None]]] = deque()
        self._since: float | None = None
        self._waited, self._noted = {"encoding them": 0.0, "the disk": 0.0}, False

    def encode(self, states: np.ndarray) -> list[Chunk]:
        """The states are copied, so the caller may reuse them. Without rows, one chunk gives the shapes."""
        rows, chunks = max(1, _CHUNK_BYTES * len(states) // max(1, states.nbytes)), []
        for start in range(0, max(1, len(states)), rows):
            own = states[start : start + rows].copy()
            chunks.append(self._encoders.submit(self._codec.encode, own))
            self._chunks.append((chunks[-1], own.nbytes))
        return chunks

    def write(self, shard: Callable[[], int], then: Callable[[int], None]) -> None:
        """`then` gets the result, in the caller's thread."""
        self._shards.append((self._disk.submit(shard), then))

    def make_room(self) -> None:
        """Raises what a thread has raised, now and at every later call."""
        started = time.monotonic()
        held = sum(size for _, size in self._chunks)
        while self._chunks and (held > self._most_bytes or self._chunks[0][0].done()):
            self._chunks[0][0].result()
            held -= self._chunks.popleft()[1]
        encoded = time.monotonic()
        self.wait(shards_left=2)
        self._waited["encoding them"] += encoded - started
        self._waited["the disk"] += time.monotonic() - encoded
        self._note_a_limit(started)

    def wait(self, shards_left: int = 0) -> None:
        """A shard stays listed until it is written, so that a wait can be interrupted and begun again."""
        while self._shards and (len(self._shards) > shards_left or self._shards[0][0].done()):
            written, then = self._shards[0]
            then(written.result())
            self._shards.popleft()

    def close(self) -> None:
        self._disk.shutdown()
        self._encoders.shutdown()

    def _note_a_limit(self, started: float) -> None:
        if self._since is None:
            self._since = started
        waited, seconds = sum(self._waited.values()), time.monotonic() - self._since
        if not self._noted and waited > max(_LONG_WAIT, _LARGE_SHARE * seconds):
            self._noted, cause = True, max(self._waited, key=self._waited.__getitem__)
            mend = "a faster disk or a smaller --hidden-states-dtype" if cause == "the disk" else "free cores"
            console.note(
                f"The host is the limit: the store's writer held up the target's states for "
                f"{waited / seconds:.0%} of the time, mostly waiting for {cause}. It needs {mend}."
            )
        if seconds > _SECONDS_BETWEEN_NOTES:
            self._since, self._waited, self._noted = None, dict.fromkeys(self._waited, 0.0), False
