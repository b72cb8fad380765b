"""Requests to OpenAI-compatible servers: many at once, each with a time-out and bounded retries."""

import copy
import email.utils
import functools
import os
import queue
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import httpx

from jaxdraft import console, hub
from jaxdraft.backends.connection import KEY_VARIABLE, Connection
from jaxdraft.config.target import ServerSettings
from jaxdraft.credentials import redact, secrets_in
from jaxdraft.errors import BadSample, UserError

Item = TypeVar("Item")
Result = TypeVar("Result")
Worker = TypeVar("Worker")

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
_SECONDS_BETWEEN_EQUAL_WARNINGS = 30.0
_SECONDS_TO_PROBE = 5.0
_UNREACHED = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_SECONDS_BETWEEN_RETURNS = 60.0


class ServerError(UserError):
    """The server cannot serve any sample."""


class _Unavailable(ServerError):
    """The server failed every try, and may yet come back."""


class Failure(Exception):
    """One attempt failed, and another may not. The message follows "The server"."""

    def __init__(self, cause: str, *, pause: float = 0.0, sample_suspected: bool = False) -> None:
        super().__init__(cause)
        self.pause = pause
        self.sample_suspected = sample_suspected


class _NotFound(ServerError):
    pass


class Server:
    """Several threads can share it. Nothing is sent until it is used."""

    def __init__(
        self, endpoint: str, target: str, request_timeout: float, max_retries: int, concurrency: int
    ) -> None:
        root = root_url(endpoint)
        self.address = str(root.copy_with(userinfo=b"")).rstrip("/")
        self.target = target
        self.request_timeout = request_timeout
        self.max_retries = max_retries
        self.concurrency = concurrency
        self.peers: tuple[Server, ...] = ()  # Others of the same model, with which a `Pool` shares the work.
        self.shared_context: int | None = None  # the shortest of theirs, if they differ
        self._shown: dict[tuple[str, int], float] = {}
        self._showing = threading.Lock()
        self._secrets = secrets_in(endpoint)
        self._slots = threading.Semaphore(concurrency)
        self.connection = Connection(root, request_timeout)

    @classmethod
    def from_settings(cls, settings: ServerSettings, target: str) -> "Server":
        """The server that `--vllm-endpoint` names. Those after the first are its peers."""
        assert settings.vllm_endpoint
        limits = (settings.request_timeout, settings.max_retries, settings.concurrency)
        first, *peers = (cls(each, target, *limits) for each in distinct_endpoints(settings.vllm_endpoint))
        first.peers = tuple(peers)
        return first

    def taking(self, concurrency: int) -> "Server":
        """The same server, with another number of requests at once."""
        other = copy.copy(self)
        other.concurrency, other._slots = concurrency, threading.Semaphore(concurrency)
        return other

    @property
    def with_peers(self) -> tuple["Server", ...]:
        return (self, *self.peers)

    @functools.cached_property
    def model(self) -> dict[str, Any]:
        """The target's entry in the server's list of models."""
        try:
            models = self.retry(lambda: self._json(self._get("v1/models"))).get("data")
        except (_NotFound, BadSample):
            models = None
        models = [m for m in models if isinstance(m, dict) and "id" in m] if isinstance(models, list) else []
        model = self._choose(models) if models else {"id": self.target}
        loaded = str(model.get("root") or model["id"])
        require_target(self.target, loaded, str(model["id"]), f"The server at {self.address}")
        return model

    def _choose(self, models: list[dict[str, Any]]) -> dict[str, Any]:
        for alike in (str.__eq__, hub.same_model):
            for field in ("id", "root"):
                if found := [model for model in models if alike(str(model.get(field)), self.target)]:
                    return found[0]
        if len(models) > 1:
            names = ", ".join(str(model["id"]) for model in models)
            raise ServerError(f"The server at {self.address} serves {names}, and none is {self.target}.")
        return models[0]

    @property
    def context(self) -> int | None:
        """The most tokens in a request."""
        listed = self.model.get("max_model_len")
        return self.shared_context or (listed if isinstance(listed, int) else None)

    def detokenize(self, token_ids: list[int]) -> str | None:
        """None if the server does not offer that."""
        body = {"model": self.model["id"], "tokens": token_ids}
        with suppress(Failure, ServerError, BadSample):
            response = self._send(
                lambda: self.connection.request("POST", "detokenize", _SECONDS_TO_PROBE, body)
            )
            match self._json(response):
                case {"prompt": str(text)} | {"text": str(text)}:  # vLLM's field, and SGLang's
                    return text
        return None

    def forget_model(self) -> None:
        vars(self).pop("model", None)

    def is_listening(self) -> bool:
        """Whether anything at all takes a connection at this address."""
        try:
            self.connection.request("GET", "v1/models", _SECONDS_TO_PROBE)
        except httpx.RequestError as error:
            return not isinstance(error, _UNREACHED)
        return True

    def is_ready(self) -> bool:
        """Asks once."""
        try:
            self._get("v1/models", _SECONDS_TO_PROBE)
        except Failure:
            return False
        except (_NotFound, BadSample):
            pass  # A server need not list its models.
        return True

    def read_text(self, path: str) -> str:
        try:
            return self.retry(lambda: self._get(path).text)
        except BadSample as refusal:
            raise ServerError(f"{self.address}/{path} cannot be read: {refusal}.") from None

    def complete(self, prompt: list[int], request_id: str, **fields: Any) -> dict[str, Any]:
        """One attempt at a completion. The answer has a first choice."""
        body = {"model": self.model["id"], "prompt": prompt, **fields}
        with self._slots:
            answer = self._json(self._send(lambda: self.connection.complete(body, request_id)))
        match answer.get("choices"):
            case [dict(), *_]:
                return answer
        raise Failure(f"answered without a completion: {self._excerpt(answer)}")

    def retry(self, attempt: Callable[[], Result], trivial: Callable[[], object] | None = None) -> Result:
        """Calls `attempt` until it raises no `Failure`, or the retries are spent.

        `trivial` is the same request for a trivial sample. If that works, the fault is the sample's.
        """
        failures: list[Failure] = []
        for retries in range(self.max_retries + 1):
            if failures:
                backoff = _FIRST_PAUSE * 2 ** min(retries - 1, 16) * random.uniform(1, 1.5)
                pause = min(max(backoff, failures[-1].pause), _LONGEST_PAUSE)
                self._show_retry(str(failures[-1]), retries, pause)
                time.sleep(pause)
            try:
                return attempt()
            except Failure as failure:
                failures.append(failure)
        if trivial and all(past.sample_suspected for past in failures):
            try:
                trivial()
            except Failure as failure:
                failures.append(failure)
            else:
                raise BadSample(f"the server serves others, but on this one it {failures[-1]}")
        # The last failure is often a mere consequence of the first.
        causes = "; then it ".join(list(dict.fromkeys(map(str, failures)))[:4])
        tries = f"{self.max_retries + 1} tries" if self.max_retries else "1 try"
        raise _Unavailable(f"The server at {self.address} {causes}. Gave up after {tries}.")

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        share: Callable[[Item], float] = lambda item: 0.0,
        servers: Callable[[], int] = lambda: 1,
    ) -> Iterator[tuple[Item, Result | BadSample]]:
        """Runs `function` on several items at once, and yields each with its result as it ends.

        `share` is the part of the memory budget that an item's result takes. After an error no item
        starts, and the results of those under way are yielded before it is raised. `items` is asked again
        after each result, since that may have given it more.
        """
        ended: queue.SimpleQueue[tuple[Item, Any]] = queue.SimpleQueue()
        shares: list[float] = []
        errors: list[Exception] = []

        def work(item: Item) -> None:
            try:
                ended.put((item, function(item)))
            except Exception as error:
                ended.put((item, error))

        def collect() -> Iterator[tuple[Item, Result | BadSample]]:
            item, result = ended.get()
            shares.remove(share(item))
            if isinstance(result, Exception) and not isinstance(result, BadSample):
                errors.append(result)
            else:
                yield item, result

        def is_full(item: Item) -> bool:
            return len(shares) >= self.concurrency * servers() or sum(shares) + share(item) > 1

        items = iter(items)
        while not errors:
            for item in items:
                while shares and is_full(item):
                    yield from collect()
                if errors:
                    break
                shares.append(share(item))
                # A pool's threads would hold up Ctrl-C until every request had timed out.
                threading.Thread(target=work, args=(item,), daemon=True).start()
            if not shares:
                break
            yield from collect()
        while shares:
            yield from collect()
        if errors:
            raise errors[0]

    def _show_retry(self, cause: str, retries: int, pause: float) -> None:
        """Requests that fail together share a line."""
        with self._showing:
            now = time.monotonic()
            self._shown = {k: t for k, t in self._shown.items() if now - t < _SECONDS_BETWEEN_EQUAL_WARNINGS}
            if (cause, retries) not in self._shown:
                self._shown[cause, retries] = now
                console.warn(
                    f"the server at {self.address} {cause}; "
                    f"retry {retries} of {self.max_retries} in {pause:.0f} s"
                )

    def _get(self, path: str, timeout: float | None = None) -> httpx.Response:
        return self._send(lambda: self.connection.request("GET", path, timeout or self.request_timeout))

    def _send(self, request: Callable[[], httpx.Response]) -> httpx.Response:
        try:
            response = request()
        except _UNREACHED as error:
            raise Failure(f"could not be reached ({_first_cause(error) or 'timed out'})") from None
        except httpx.TimeoutException:
            raise Failure(
                f"did not answer, and showed no progress for {self.request_timeout:g} s "
                "(if it is only slow, raise --request-timeout)"
            ) from None
        except httpx.RequestError:
            raise Failure("broke off the connection") from None
        if response.is_success:
            return response
        status = response.status_code
        cause = f"answered {status} ({self._complaint(response)})"
        if status in (400, 413, 422):
            raise BadSample(f"the server {cause}")
        if status in (408, 409, 425, 429) or status >= 500:
            raise Failure(cause, pause=_retry_after(response), sample_suspected=status == 500)
        advice = f"Set {KEY_VARIABLE} to its key" if status in (401, 403) else "Check --vllm-endpoint"
        kind = _NotFound if status == 404 else ServerError
        raise kind(f"The server at {self.address} {cause} to {response.url.path}. {advice}.")

    def _json(self, response: httpx.Response) -> dict[str, Any]:
        try:
            value = response.json()
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise Failure(f"answered with something other than a JSON object: {self._excerpt(response.text)}")
        return value

    def _complaint(self, response: httpx.Response) -> str:
        try:
            body = self._json(response)
        except Failure:
            return self._excerpt(response.text) or response.reason_phrase
        match body:
            case {"error": {"message": text}} | {"message": text} | {"error": text} | {"detail": text}:
                return self._excerpt(text)
        return self._excerpt(body)

    def _excerpt(self, value: object) -> str:
        """One printable line of what the server said."""
        text = redact(str(value)[:10_000], self._secrets)[:300]
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())


class Pool(Generic[Worker]):
    """A worker for `server` and for each of its peers. `admit` makes one, or says why the server is unfit.

    Each request goes to the least busy server, and to another if that one is lost.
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
            except _Unavailable as error:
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


def require_target(target: str, loaded: str, served_as: str, server: str) -> None:
    """Weights decide, where both are on this host. An alias, or a path on another host, says nothing."""
    message, same = f"{server} serves {loaded}, which is not {target}.", hub.same_weights(loaded, target)
    if same is False:
        raise ServerError(f"{message} Serve the target, or give that model as --target.")
    names_a_model = hub.is_hub_name(loaded) or hub.is_at_hand(loaded)
    if not same and names_a_model and not any(hub.same_model(name, target) for name in (loaded, served_as)):
        raise ServerError(f"{message} If it is a copy, start it with --served-model-name {target}.")


def distinct_endpoints(given: Sequence[str]) -> list[str]:
    """One text may list several, with spaces or commas. A comma before an `@` is part of a password."""
    listed = [part for text in given for part in re.split(r"\s|,(?![^/]*@)", text) if part]
    return list({root_url(endpoint): endpoint for endpoint in listed or given}.values())


def root_url(endpoint: str) -> httpx.URL:
    try:
        url = httpx.URL(endpoint.strip() if "://" in endpoint else f"http://{endpoint.strip()}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.query or (url.port or 0) > 65535:
        # It is not quoted, since nothing tells which part of a malformed address is a password.
        raise UserError("--vllm-endpoint must be an address like http://127.0.0.1:8000, with no query.")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return url.copy_with(path=path + "/", fragment=None)


def _first_cause(error: BaseException) -> str:
    """The event loop's libraries wrap a refused connection in errors that do not name it."""
    if cause := error.__cause__ or error.__context__:
        return _first_cause(cause)
    return os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else str(error)


def _retry_after(response: httpx.Response) -> float:
    value = response.headers.get("Retry-After", "0")
    try:
        return float(value)
    except ValueError:
        date = email.utils.parsedate_tz(value)
        return email.utils.mktime_tz(date) - time.time() if date else 0.0
