"""Servers that share the work. Each request goes to the least busy, and to another if that one is lost."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from jaxdraft import console
from jaxdraft.errors import BadSample
from jaxdraft.features.server.client import Item, Result, Server, ServerError, Unavailable

Worker = TypeVar("Worker")

_SECONDS_BETWEEN_RETURNS = 60.0


class Pool(Generic[Worker]):
    """A worker for `server` and for each of its peers. `admit` makes one, or says why the server is unfit.

    At the start an unfit server is an error, and an unavailable one is left out. Later, any that fails is
    left out, unless it is the last. One that was left out is tried again now and then.
    """

    def __init__(self, server: Server, admit: Callable[[Server], Worker]) -> None:
        self._server, self._admit = server, admit
        self._workers: dict[Server, Worker] = {}
        self._lost: dict[Server, float] = {}  # when it was last tried
        self._busy: Counter[Server] = Counter()
        self._guard = threading.Lock()
        errors = {}
        for member in server.with_peers:
            try:
                self._workers[member] = admit(member)
            except Unavailable as error:
                errors[member] = error
        if not self._workers:
            raise errors[server]
        for member, cause in errors.items():
            self._leave_out(member, cause)
        # Otherwise chance would decide whether a long sample is cut or skipped.
        if len(contexts := {member.context for member in self._workers if member.context}) > 1:
            console.note(f"The servers' contexts differ, so all get at most {min(contexts):,} tokens.")
            for member in server.with_peers:
                member.shared_context = min(contexts)

    def map(
        self,
        function: Callable[[Worker, Item], Result],
        items: Iterable[Item],
        share: Callable[[Item], float] = lambda item: 0.0,
    ) -> Iterator[tuple[Item, Result | BadSample]]:
        """As `Server.map`, with each server's number of requests at once."""
        return self._server.map(
            lambda item: self._call(function, item), items, share, servers=lambda: len(self._workers)
        )

    def _call(self, function: Callable[[Worker, Item], Result], item: Item) -> Result:
        while True:
            with self._guard:
                self._recall_the_lost()
                member = min(self._workers, key=self._busy.__getitem__)
                worker = self._workers[member] = self._workers.pop(member)  # Equally busy ones take turns.
                self._busy[member] += 1
            try:
                return function(worker, item)
            except ServerError as error:
                with self._guard:
                    if self._workers.get(member) is worker:
                        if len(self._workers) == 1:
                            raise
                        del self._workers[member]
                        self._leave_out(member, error)
            finally:
                with self._guard:
                    self._busy[member] -= 1

    def _leave_out(self, member: Server, error: ServerError) -> None:
        self._lost[member] = time.monotonic()
        going_on = f"going on without {member.address}, with {len(self._workers)} server(s)."
        console.warn(console.Lines(going_on, console.message_of(error)))

    def _recall_the_lost(self) -> None:
        for member, tried in list(self._lost.items()):
            if time.monotonic() - tried > _SECONDS_BETWEEN_RETURNS:
                del self._lost[member]
                threading.Thread(target=self._recall, args=(member,), daemon=True).start()

    def _recall(self, member: Server) -> None:
        with suppress(ServerError):
            if member.is_ready():
                member.forget_model()
                worker = self._admit(member)
                with self._guard:
                    self._workers[member] = worker
                console.note(f"The server at {member.address} is back.")
                return
        with self._guard:
            self._lost[member] = time.monotonic()
