"""The files in which a vLLM server hands over hidden states.

The server takes an exclusive `flock` on an empty `<path>.lock`, answers with the path, writes the file
and lets go of the lock. The reader takes a shared lock, reads, and deletes both.

The path comes from another machine, so a file is touched only if all that the protocol implies holds.
"""

import atexit
import contextlib
import fcntl
import os
import re
import socket
import stat
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors

from jaxdraft.backends.client import Failure, Server, ServerError
from jaxdraft.backends.supervisor import remove

Choice = dict[str, Any]  # an entry of an answer's `choices`, over the answer's own fields

_SUFFIX = ".safetensors"
_TENSORS = ("token_ids", "hidden_states")
_SECONDS_TO_APPEAR = 10.0  # A network file system shows another host's files late.
_HOST = f"jaxdraft-{zlib.crc32(socket.gethostname().encode()):08x}"


def owner() -> str:
    """Part of the name of every file that a server writes for this process."""
    return f"{_HOST}-{os.getpid()}-"


def remove_orphans(folder: Path) -> None:
    """Deletes what was written for processes of this host that have been killed since."""
    for path in folder.glob(f"*{_HOST}-*"):
        if (named := re.search(rf"{_HOST}-(\d{{1,9}})-", path.name)) and not psutil.pid_exists(int(named[1])):
            remove(path)


class HiddenStatesConnector:
    def __init__(self, server: Server) -> None:
        self._server, self._timeout = server, server.request_timeout
        self._mark = f"{owner()}{uuid.uuid4().hex[:8]}-"
        self.requests = 0  # that it has sent, retries included
        self.extracts = False  # whether the server wrote hidden states that were not wanted
        self._under_way: set[str] = set()
        self._any_failed = self._closed = False
        self.folder: Path | None = None  # that of the server's first file
        self._guard = threading.Lock()

    def complete(
        self, prompt: list[int], fields: dict[str, Any], keep: bool
    ) -> tuple[Choice, list[np.ndarray]]:
        """One attempt. With `keep`, it also returns the token ids and states in the server's file, if any."""
        tensors = []
        with self._request() as request_id:
            answer = self._server.complete(prompt, request_id, **fields)
            match answer.get("kv_transfer_params"):
                case {"hidden_states_path": path} if keep:
                    tensors = self._take(path, _TENSORS)
                case {"hidden_states_path": path}:
                    self.extracts = True
                    with contextlib.suppress(
                        Failure
                    ):  # The reply is still good, and the sweep takes the file.
                        self._take(path, ())
        if (choice := answer["choices"][0]).get("prompt_token_ids") not in (prompt, None):
            raise Failure("read other token ids than were sent", sample_suspected=True)
        return answer | choice, tensors

    def close(self) -> None:
        """Cancels the requests under way. vLLM still writes their files, so it waits to delete those."""
        atexit.unregister(self.close)
        with self._guard:
            self._closed = True
        self._server.connection.cancel(list(self._under_way))
        _wait(lambda: not self._under_way and self._sweep(), min(self._timeout, _SECONDS_TO_APPEAR))
        for path in self._own_files():
            remove(path)

    @contextlib.contextmanager
    def _request(self) -> Iterator[str]:
        """Yields an id. vLLM names a file after its request's id, which tells this run's files.

        A request that timed out may get its file at any later time, so each later request ends with a sweep.
        """
        with self._guard:
            if self._closed:
                raise CancelledError
            self._under_way.add(request_id := f"{self._mark}{self.requests}")
            self.requests += 1
        try:
            yield request_id
        except BaseException:
            self._any_failed = True
            raise
        finally:
            self._under_way.discard(request_id)
            if self._any_failed:
                self._sweep()

    def _own_files(self) -> list[Path]:
        return list(self.folder.glob(f"*{self._mark}*{_SUFFIX}*")) if self.folder else []

    def _sweep(self) -> bool:
        """Deletes the finished files of requests that were given up. Returns whether no others are left."""
        spared = False
        for path in {Path(str(each).removesuffix(".lock")) for each in self._own_files()}:
            named = re.search(rf"{self._mark}\d+", path.name)
            if (named and named[0] in self._under_way) or _is_locked(_lock_of(path)):
                spared = True
            else:
                remove(path)
                remove(_lock_of(path))
        return not spared

    def _adopt(self, folder: Path) -> None:
        with self._guard:
            if self.folder is None:
                self.folder = folder
                atexit.register(self.close)
                remove_orphans(folder)

    def _take(self, named: object, names: tuple[str, ...]) -> list[np.ndarray]:
        """Returns these tensors of the file that the server named, and deletes it."""
        path = self._checked(named)
        lock = _lock_of(path)
        patience = min(self._timeout, _SECONDS_TO_APPEAR)
        try:
            # A server can be told to use no locks. Then only the name shows that a file is ours.
            if not _wait(lambda: _appeared(lock) or (self._mark in path.name and _appeared(path)), patience):
                self._report_missing(lock)
            self._adopt(path.parent)
            if _appeared(lock):
                self._wait_for_writer(lock)
            # Where locks do not reach across hosts, the file may still be growing.
            if (file := _wait(lambda: _open_whole(path), patience)) is None:
                raise Failure("left its file of hidden states missing or cut short (is its disk full?)")
            with file:
                if set(file.keys()) != set(_TENSORS):
                    raise ServerError(f"The server named {path}, which is not a file of hidden states.")
                try:
                    tensors = [file.get_tensor(name) for name in names]
                except (TypeError, AttributeError, safetensors.SafetensorError) as error:
                    raise ServerError(f"The server's hidden states cannot be read: {error}.") from None
            path.unlink()
            lock.unlink(missing_ok=True)
        except OSError as error:
            raise ServerError(
                f"The server's files in {path.parent} cannot be read and deleted: {error}. "
                "Run the server and jaxdraft as the same user."
            ) from None
        return tensors

    def _checked(self, named: object) -> Path:
        if not (isinstance(named, str) and named.isprintable() and named.endswith(_SUFFIX)):
            raise ServerError(f"The server named {named!r}, which is not a {_SUFFIX} file.")
        path = Path(named)
        if not path.is_absolute() or ".." in path.parts:
            raise ServerError(
                f"The server named {path}. Give it an absolute shared_storage_path without `..`."
            )
        if self.folder not in (None, path.parent):
            raise ServerError(f"The server named {path}, which is outside its folder {self.folder}.")
        return path

    def _report_missing(self, lock: Path) -> None:
        if self.folder:
            raise Failure(f"named a file that did not appear in {self.folder}")
        raise ServerError(
            f"The server writes hidden states to {lock.parent}, but this host has no {lock}. "
            "Its shared_storage_path must be a folder that both see under the same path: "
            "a network file system, or a mount into the server's container."
        )

    def _wait_for_writer(self, lock: Path) -> None:
        with lock.open("rb") as file:
            if file.read(1):
                raise ServerError(f"The server named {lock}, which is not empty as a lock file is.")
            if not _wait(lambda: _try_lock(file.fileno()), self._timeout):
                raise Failure(
                    f"did not finish writing hidden states within {self._timeout:g} s "
                    "(raise --request-timeout, or give it a faster folder)"
                )


def _wait(poll: Callable[[], Any], seconds: float) -> Any:
    """The first true value of `poll`, or None once the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while not (value := poll()):
        if time.monotonic() > deadline:
            return None
        time.sleep(pause := min(2 * pause, 0.05))
    return value


def _appeared(path: Path) -> bool:
    try:
        os.scandir(path.parent).close()  # Opening the folder makes NFS forget that the file was absent.
        mode = path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    if not stat.S_ISREG(mode):
        raise ServerError(f"The server named {path}, which is not a plain file.")
    return True


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def _is_locked(lock: Path) -> bool:
    with contextlib.suppress(OSError), lock.open("rb") as file:
        return not _try_lock(file.fileno())
    return False


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # This file system has no locks. A file that is not yet whole does not open.
    return True


def _open_whole(path: Path) -> Any:
    if not _appeared(path):
        return None
    path.open("rb").close()  # safetensors reports a file that it may not read as missing.
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError:
        return None
