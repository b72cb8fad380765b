"""HTTP to one server, with the time-out of a completion that is still making progress."""

import asyncio
import concurrent.futures
import functools
import ipaddress
import os
import re
import resource
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import httpx

from jaxdraft.errors import UserError

KEY_VARIABLE = "VLLM_API_KEY"
# One of these moves with each step of vLLM's engine.
_COUNTERS = re.compile(r"^vllm:(?:generation_tokens|prompt_tokens|kv_cache_usage).*", re.MULTILINE)
_READINGS_A_TIMEOUT = 4
# A server without those shows nothing until a reply ends. It gets one time-out for so many tokens.
_TOKENS_A_TIMEOUT = 1024


class Connection:
    """HTTP to one server, which threads can share. A completion waits for as long as the server works.

    Requests run on an event loop, since only there can one be cancelled, which makes the server drop it too.
    """

    def __init__(self, root: httpx.URL, timeout: float) -> None:
        self._timeout, self._loop = timeout, _event_loop()
        self._client = httpx.AsyncClient(
            base_url=root,
            headers=_authorization(),
            # vLLM drops a connection that has idled for five seconds.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=2.0),
            trust_env=not is_loopback(root.host),
        )
        self._pending: dict[str, concurrent.futures.Future[httpx.Response]] = {}
        self._progressed = self._read = 0.0
        self._counters: list[str] = []
        self._reading = threading.Lock()
        weakref.finalize(self, _close, self._client).atexit = False

    def request(self, method: str, path: str, timeout: float, body: Any = None) -> httpx.Response:
        request = self._client.request(method, path, json=body, timeout=timeout)
        return asyncio.run_coroutine_threadsafe(request, self._loop).result()

    def complete(self, body: dict[str, Any], request_id: str) -> httpx.Response:
        """Times out once the server has neither completed any request nor moved its counters for a time."""
        request = self._client.post(
            "v1/completions",
            json=body,
            headers={"X-Request-Id": request_id},
            timeout=httpx.Timeout(None, connect=self._timeout),
        )
        self._pending[request_id] = answer = asyncio.run_coroutine_threadsafe(request, self._loop)
        sent = time.monotonic()
        try:
            while (response := self._wait_briefly(answer)) is None:
                timeouts = 1 if self._counters else max(body["max_tokens"] / _TOKENS_A_TIMEOUT, 1)
                if time.monotonic() - max(sent, self._progressed) > timeouts * self._timeout:
                    raise httpx.ReadTimeout("no progress")
        finally:
            self._pending.pop(request_id).cancel()
        if response.is_success:
            self._progressed = time.monotonic()
        return response

    def cancel(self, request_ids: Iterable[str]) -> None:
        for answer in filter(None, map(self._pending.get, request_ids)):
            answer.cancel()

    def _wait_briefly(self, answer: concurrent.futures.Future[httpx.Response]) -> httpx.Response | None:
        pause = self._timeout / _READINGS_A_TIMEOUT
        with suppress(TimeoutError):
            return answer.result(pause)
        with self._reading:
            if time.monotonic() - max(self._progressed, self._read) >= pause:
                self._read_counters(pause)
        return answer.result() if answer.done() else None

    def _read_counters(self, timeout: float) -> None:
        with suppress(httpx.RequestError):
            counters = _COUNTERS.findall(self.request("GET", "metrics", timeout).text)
            if counters and counters != self._counters:
                self._counters, self._progressed = counters, time.monotonic()
        self._read = time.monotonic()


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified  # vLLM logs its address as 0.0.0.0.


def _authorization() -> dict[str, str]:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that a key cannot have.")
    return {"Authorization": f"Bearer {key}"} if key else {}


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    # Each request holds a socket, and then a file or two. The usual soft limit is 1,024 in all.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _close(client: httpx.AsyncClient) -> None:
    asyncio.run_coroutine_threadsafe(client.aclose(), _event_loop())
