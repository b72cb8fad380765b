"""A clock for `speedup`'s timings that follows a known law, however busy the test's host is.

A stand-in says how many steps a reply took, and with how many draft tokens. Its end is read from those.
"""

import threading
from types import SimpleNamespace

from jaxdraft.backends import steps
from jaxdraft.backends.openai import Completer

DRAFT_COST = 0.05
_CALL = Completer.__call__


def plain_ms(requests):
    return 10 * requests**0.4


def step_ms(requests, draft_tokens):
    return plain_ms(requests * (draft_tokens + 1)) * (1 + DRAFT_COST * draft_tokens)


def follow_the_law(monkeypatch, law=step_ms, places=10**6, prefill_seconds=0.01):
    """The server runs `places` requests at once, and the others wait. Each first pays for all prefills."""
    thread = threading.local()

    def timed_call(self, number, prompt, *others):
        choice, requests = _CALL(self, number, prompt, *others), self._server.concurrency
        decoding = choice["steps"] * law(min(requests, places), choice["draft_tokens"]) / 1000
        thread.now = prefill_seconds * requests + (1 + number // places) * decoding
        return choice

    monkeypatch.setattr(Completer, "__call__", timed_call)
    monkeypatch.setattr(steps, "time", SimpleNamespace(perf_counter=lambda: getattr(thread, "now", 0.0)))
