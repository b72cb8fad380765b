"""The program that runs a server, and ends all its processes once its own standard input closes.

That input is a pipe from jaxdraft, so it closes however jaxdraft dies. It also keeps secrets out of the
server's log, and deletes the files of states that are left. This file runs by its path, and does not import
the package.
"""

import contextlib
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

MARK = "JAXDRAFT_SERVER"  # An environment variable, which every process of a server inherits.
_SECONDS_TO_DIE = 120.0  # A killed process can take long to give back its GPUs' memory.
_SECONDS_TO_LOG = 5.0


def end_processes(mark: str, grace: float) -> list[int]:
    """Asks a server's processes to end, and kills them after `grace` seconds. Returns those that remain."""
    began, asked = time.monotonic(), set[psutil.Process]()
    while (found := _processes(mark, asked)) and time.monotonic() - began < grace + _SECONDS_TO_DIE:
        for process in found:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() - began > grace:
                    process.kill()
                elif process not in asked:
                    process.terminate()
        asked |= found
        time.sleep(min(0.02 + (time.monotonic() - began) / 10, 0.5))
    return sorted(process.pid for process in found)


def _processes(mark: str, known: set[psutil.Process]) -> set[psutil.Process]:
    """The living ones that have the mark or are `known`, and all that share a session with those.

    A server starts in a new session, and no process can join a session but by descent. Nor is a number
    trusted, which another process may have by now: psutil compares the time of a process's start too.
    """
    sessions, own = {}, set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            # A process shows as a zombie while its other threads still hold its memory.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                sessions[process] = os.getsid(pid)
                if process in known or process.environ().get(MARK) == mark:
                    own.add(sessions[process])
    return {process for process, session in sessions.items() if session in own and process.pid != os.getpid()}


def remove(path: Path) -> None:
    """A file or a folder, if it can be."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def remove_all(pattern: Path) -> None:
    for path in pattern.parent.glob(pattern.name):
        remove(path)


def _write_log(lines: Iterable[str], command: list[str]) -> None:
    """vLLM echoes its arguments."""
    credentials = runpy.run_path(str(Path(__file__).parents[1] / "credentials.py"))
    secrets = credentials["secrets_in"](shlex.join(command))
    for line in lines:
        with contextlib.suppress(OSError):  # A full disk must not block the server.
            os.write(1, credentials["redact"](line, secrets).encode())


def _supervise(grace: float, files: Path, command: list[str]) -> int:
    """Returns the server's exit status, as a shell gives it."""
    ending: list[object] = []
    signal.signal(signal.SIGTERM, lambda number, _: ending.append(number))
    threading.Thread(target=lambda: ending.append(os.read(0, 1)), daemon=True).start()
    server = subprocess.Popen(
        ["env", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    )
    (logging := threading.Thread(target=_write_log, args=(server.stdout, command), daemon=True)).start()
    while not ending and server.poll() is None:
        time.sleep(0.05)
    end_processes(os.environ[MARK], grace)
    remove_all(files)
    logging.join(_SECONDS_TO_LOG)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_supervise(float(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
