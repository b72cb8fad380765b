"""The backend of `--server-command`: a server that jaxdraft starts and stops itself."""

import dataclasses
import fcntl
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from jaxdraft import console, timing
from jaxdraft.backends import supervisor
from jaxdraft.backends.base import BackendSettings
from jaxdraft.backends.client import Server, ServerError, require_target, root_url
from jaxdraft.backends.command import SHARED_FOLDER, SKIP_DRAFT, tapped_boundaries
from jaxdraft.backends.connection import is_loopback
from jaxdraft.backends.connector import owner, remove_orphans
from jaxdraft.backends.engine import Command, split_assignments
from jaxdraft.backends.engines import parse_command
from jaxdraft.backends.vllm import VllmBackend, require_no_min_p
from jaxdraft.config.commands import ManagedServerSettings, PlanSettings, PrepareSettings, RunSettings
from jaxdraft.drafters.engines import untapped_in_vllm
from jaxdraft.errors import UserError
from jaxdraft.files import cache_folder
from jaxdraft.models.architecture import TargetConfig

LOG = "server.log"
_MARK_FILE = "server.lock"
_SECONDS_TO_END = 30.0  # before it is killed
_SECONDS_TO_NOTICE = 0.5  # A request can fail a moment before the server's end shows.
_SHOWN_LINES = 30


class _FailedToStart(ServerError):
    """The server ended before it was ready."""


class ManagedBackend(VllmBackend):
    holds_gpus = False
    needs_free_gpus = True
    settings: PrepareSettings
    _is_running = False

    @staticmethod
    def is_chosen(settings: BackendSettings) -> bool:
        return isinstance(settings, ManagedServerSettings) and settings.server_command is not None

    @cached_property
    def server(self) -> Server:
        return _server_of(self._command, self.settings, self.settings.target)

    def check(self, job: RunSettings | PlanSettings, target: TargetConfig) -> None:
        super().check(job, target)
        command, taps = self._command, tapped_boundaries(target, self.boundaries)
        check_command(command, target.name)
        command.extracting(taps)
        for problem in untapped_in_vllm(target, tuple(taps)):
            raise UserError(
                f"vLLM would {problem} If yours has the fix, start it yourself: see --vllm-endpoint."
            )
        if job.one_pass and command.has_drafter:
            raise UserError(
                "--server-command has a drafter, and vLLM cannot run one while it gives hidden states. Leave "
                "out the drafter or --one-pass."
            )
        if command.speculates and job.regenerate:
            require_no_min_p(job, "the speculative config of --server-command")
        _check_allocator(command)

    def require_runnable(self) -> None:
        """`check` has seen to it."""

    def has_own_drafter(self) -> bool:
        return True

    @property
    def _command(self) -> Command:
        return parse_command(self.settings.server_command or "")

    def _running_server(self) -> Server:
        if not self._is_running:
            self._start()
            self._is_running = True
        return self.server

    def _start(self) -> None:
        check_command(command := self._command, self.settings.target)
        if not self.boundaries:
            self._run(command)
            return
        taps = tapped_boundaries(self.config, self.boundaries)
        if self.reply_states:
            # A script or a container shows its version only by failing, which it does before it loads.
            try:
                self._run(command.extracting(taps, skip_draft=True))
                return
            except _FailedToStart:
                console.note(
                    f"The server did not start with {SKIP_DRAFT}, which needs vLLM 0.36. It is started "
                    "without, and then computes two tokens for each that it writes."
                )
        self._run(command.extracting(taps))

    def _run(self, command: Command) -> None:
        settings = self.settings
        folder = settings.save_path if isinstance(settings, RunSettings) else None
        self.enter_context(managed_server(command, settings, settings.target, folder))


def check_command(command: Command, target: str) -> None:
    """Refuses a command that would serve another model, or none."""
    if loaded := command.model:
        served_as = command.options.get("--served-model-name", loaded)
        require_target(target, loaded, served_as, "--server-command")
    variables, (program, *_) = split_assignments(command.words)
    if not shutil.which(program, path=(os.environ | variables).get("PATH")):
        raise UserError(
            f"--server-command names {program}, which is not a program here. If the engine has its own "
            "environment, give the whole path, such as /opt/vllm/bin/vllm."
        )


@contextmanager
def managed_server(
    command: Command, settings: ManagedServerSettings, target: str, folder: Path | None = None
) -> Iterator[Server]:
    """As `running_server`. A job with no `folder` for the log has the cache's."""
    server = _server_of(command, settings, target)
    address = root_url(server.address)
    folder = folder or cache_folder() / "servers" / str(address.port)
    # An endpoint on another address asks for a server that other hosts can reach.
    if is_loopback(address.host):
        command = command.with_default("--host", "::1" if address.host == "::1" else "127.0.0.1")
    with running_server(command, server, folder, settings.server_timeout):
        yield server


@contextmanager
def running_server(command: Command, server: Server, folder: Path, timeout: float) -> Iterator[None]:
    """Runs `command`. In the block it answers as `server`, and after it no process and no file is left.

    Each start adds to the log in `folder`. `timeout` is the time that it may take to come up.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _claimed(folder) as mark_file:
        _end(_mark(mark_file))
        if address := _answering(server):
            raise ServerError(
                f"Something answers at {address} already, so --server-command was not run. Stop it, or give "
                "the command and --vllm-endpoint another port."
            )
        files = _make_room(command)
        mark = _new_mark(mark_file)
        log = _Log(folder / LOG)
        console.note(f"Starting the server. Its log is {log.path}.")
        process = _spawn(command, files, mark, log.path)
        try:
            with timing.stage("starting the server", announce=True):
                _wait_until_ready(process, server, log, timeout)
            with _explaining_failures(process, log):
                yield
        finally:
            _stop(process, mark, files)
    if address := _answering(server):
        raise ServerError(
            f"Something still answers at {address}, though the processes of --server-command have ended. "
            "Stop it: it may be in a container, or on another host."
        )


def stop_leftover(folder: Path) -> None:
    """Ends what is left of the last server that was started for this folder, and no other process."""
    if (folder / _MARK_FILE).exists():
        with _claimed(folder) as mark_file:
            _end(_mark(mark_file))
        remove_orphans(SHARED_FOLDER)


def _server_of(command: Command, settings: ManagedServerSettings, target: str) -> Server:
    endpoints = settings.vllm_endpoint or (command.endpoint,)
    return Server.from_settings(dataclasses.replace(settings, vllm_endpoint=endpoints), target)


def _check_allocator(command: Command) -> None:
    environment = os.environ | split_assignments(command.words)[0]
    exempt = command.options.keys() & {"--enable-cumem-allocator", "--enable-sleep-mode"}
    if "expandable_segments:True" in environment.get("PYTORCH_CUDA_ALLOC_CONF", "") and not exempt:
        raise UserError(
            "vLLM gives no hidden states with expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF. Unset "
            "that variable, or begin --server-command with PYTORCH_CUDA_ALLOC_CONF= and a space."
        )


def _make_room(command: Command) -> Path:
    """Returns the pattern of what the server writes for this process: files, or a folder of its own."""
    states = command.states_folder or SHARED_FOLDER
    if states.name.startswith(owner()):
        with suppress(OSError):  # The server says why, if it cannot either.
            states.mkdir(parents=True)
        states = states.parent
    remove_orphans(states)
    return states / f"*{owner()}*"


class _Log:
    """The part of a log that one start writes."""

    def __init__(self, path: Path) -> None:
        self.path, self._start = path, path.stat().st_size if path.exists() else 0

    def error(self, message: str, kind: type[ServerError] = ServerError) -> ServerError:
        text = ""
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(max(self._start, file.seek(0, os.SEEK_END) - 2**18))
            text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", file.read().decode(errors="replace"))
        lines = [line[:300] for line in text.splitlines() if line.strip()]
        if not lines:
            return kind(console.Lines(message, f"It wrote nothing to its log, {self.path}."))
        # vLLM ends on a long traceback of its front end. The cause is a worker's exception, well above that.
        above = (line for line in lines[:-_SHOWN_LINES] if "WARNING" not in line)
        causes = [line for line in above if re.search(r"\w(Error|Exception): ", line)]
        shown = [*(f"{line} [...]" for line in causes[:1]), *lines[-_SHOWN_LINES:]]
        return kind(console.Lines(message, f"From its log, {self.path}:", *(f"  {s}" for s in shown)))


def _answering(server: Server) -> str:
    return ", ".join(each.address for each in server.with_peers if each.is_listening())


@contextmanager
def _claimed(folder: Path) -> Iterator[BinaryIO]:
    with (folder / _MARK_FILE).open("a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another jaxdraft process runs a server for {folder}. Stop it first.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield file


def _mark(file: BinaryIO) -> str:
    """The file's own number is part of it, so that a copy of the folder has no claim on the server."""
    file.seek(0)
    return f"{file.read(16).hex()}-{os.fstat(file.fileno()).st_ino}"


def _new_mark(file: BinaryIO) -> str:
    file.truncate(0)
    file.write(uuid.uuid4().bytes)
    return _mark(file)


def _spawn(command: Command, files: Path, mark: str, log: Path) -> subprocess.Popen:
    # Without SPT_NOENV, the titles that vLLM gives its processes overwrite the mark.
    environment = {"PYTHONUNBUFFERED": "1", **os.environ, "SPT_NOENV": "1", supervisor.MARK: mark}
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, str(_SECONDS_TO_END), files, *command.words],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )


def _wait_until_ready(process: subprocess.Popen, server: Server, log: _Log, timeout: float) -> None:
    began = time.monotonic()
    while address := next((each.address for each in server.with_peers if not each.is_ready()), None):
        waited = time.monotonic() - began
        if _has_ended(process, min(0.05 + waited / 20, 2.0)):
            message = f"The server ended with status {process.returncode} before it was ready."
            raise log.error(message, _FailedToStart)
        if waited > timeout:
            raise log.error(
                f"The server was not ready at {address} after {timeout:g} s, and is stopped. Check that "
                "--vllm-endpoint has the port of --server-command, or raise --server-timeout. A server in a "
                "container with a network of its own needs --host 0.0.0.0."
            )


@contextmanager
def _explaining_failures(process: subprocess.Popen, log: _Log) -> Iterator[None]:
    def death() -> ServerError:
        return log.error(
            f"The server ended with status {process.returncode} while it was in use. Finished work is kept: "
            "run the command again to go on."
        )

    try:
        yield
    except UserError as error:
        if _has_ended(process, _SECONDS_TO_NOTICE):
            raise death() from error
        if isinstance(error, ServerError):
            raise log.error(console.message_of(error)) from error
        raise
    if process.poll() is not None:
        raise death()


def _has_ended(process: subprocess.Popen, seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _stop(process: subprocess.Popen, mark: str, files: Path) -> None:
    """The supervisor does it, and finishes even if this process dies. But it may have been killed itself."""
    assert process.stdin
    process.stdin.close()
    process.terminate()
    _has_ended(process, _SECONDS_TO_END + 1)
    _end(mark)
    supervisor.remove_all(files)
    process.wait()


def _end(mark: str) -> None:
    if left := supervisor.end_processes(mark, _SECONDS_TO_END):
        raise ServerError(
            f"The server's processes {', '.join(map(str, left))} cannot be ended, and may still hold the "
            "GPUs. End them, and run the command again."
        )
