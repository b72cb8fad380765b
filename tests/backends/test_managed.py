import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from jaxdraft.backends import process as managed
from jaxdraft.backends.client import Server, ServerError
from jaxdraft.backends.engine import command_words
from jaxdraft.backends.engines import parse_command
from jaxdraft.backends.process import running_server, stop_leftover
from jaxdraft.errors import UserError
from jaxdraft.models.target import read_target_config
from tests.support.paths import DATA
from tests.support.served import Served
from tests.support.standin import StandIn, backend_of, connect

TARGET = read_target_config(str(DATA / "parity" / "target"))
BOUNDARIES = (2, 4, 5)
CALLER = """
import pathlib, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A test runner may ignore it.
from jaxdraft.backends.client import Server
from jaxdraft.backends.engines import parse_command
from jaxdraft.backends.process import running_server
from jax._src import xla_bridge
command, server = parse_command(sys.argv[1]).extracting([8]), Server(sys.argv[2], "", 600, 0, 1)
with running_server(command, server, pathlib.Path(sys.argv[3]), 600):
    assert not xla_bridge.backends_are_initialized()
    server.complete([5], "id", max_tokens=1)
    time.sleep(600)
"""


@pytest.fixture
def served(tmp_path):
    served = Served(tmp_path)
    yield served
    left = served.alive()
    for process in left:
        process.kill()
    assert not left


def running(served, *options, timeout=120):
    command = parse_command(served.command(*options)).extracting([*BOUNDARIES, 8])
    return running_server(command, connect(served), served.folder / "out", timeout)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def caller(served):
    """A process whose server has a file under way."""
    command = [served.command("--stall-after", 0), served.endpoint, served.folder / "out"]
    with subprocess.Popen([sys.executable, "-c", CALLER, *command]) as process:
        try:
            until(lambda: (served.folder / "stalled").exists() or process.poll() is not None)
            assert len(served.alive()) == 2 and served.files()
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def test_a_server_extracts_in_the_block_and_is_gone_after_it_even_if_it_resists(served, monkeypatch):
    monkeypatch.setattr(managed, "_SECONDS_TO_END", 0.1)
    with running(served, "--fault", "ignore-sigterm"):
        assert backend_of([served], TARGET.name, BOUNDARIES).probe()
        assert len(served.alive()) == 2
        with pytest.raises(UserError, match="Another jaxdraft process runs a server"):
            stop_leftover(served.folder / "out")
    assert not served.alive()


def test_a_crash_shows_its_cause_and_the_end_of_its_own_log(served):
    with (
        pytest.raises(ServerError, match="status 1 before it was ready") as raised,
        running(served, "--fault", "crash"),
    ):
        pass
    lines = str(raised.value).split("\n")
    assert (lines[2], lines[-1], len(lines)) == ("  MemoryError: the cards are full [...]", "  frame 99", 33)
    with (
        pytest.raises(ServerError, match=r"(?s)status 127.*no-such-program") as raised,
        running_server(parse_command("A=1 no-such-program"), connect(served), served.folder / "out", 120),
    ):
        pass
    assert "frame" not in str(raised.value)


def test_a_server_that_never_comes_up_is_stopped(served, monkeypatch):
    is_ready = Server.is_ready
    monkeypatch.setattr(Server, "is_ready", lambda self: until(served.starts) or is_ready(self))
    with (
        pytest.raises(ServerError, match=r"(?s)not ready at .* after 0.2 s.*\n  Loading the weights$"),
        running(served, "--fault", "hang", timeout=0.2),
    ):
        pass


def test_a_death_in_the_block_shows_the_log(served, monkeypatch):
    monkeypatch.setattr(managed, "_SECONDS_TO_NOTICE", 60)
    with (
        pytest.raises(ServerError, match=r"(?s)status 3 while it was in use.*engine died"),
        running(served, "--die-after", 0),
    ):
        backend_of([served], TARGET.name, BOUNDARIES).probe()


def test_nothing_starts_where_something_answers(served):
    with (
        StandIn(port=served.port),
        pytest.raises(ServerError, match=r"answers at .* already"),
        running(served),
    ):
        pass
    assert not served.starts()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_the_server_and_its_files_end_with_the_caller(served, caller, ending):
    caller.send_signal(ending)
    until(lambda: not served.alive() and not served.files())


def test_the_log_has_no_secret_that_the_server_echoes(served, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    with running(served, "--api-key", "made-up-key"):
        pass
    log = (served.folder / "out" / managed.LOG).read_text()
    assert "non-default args" in log and "made-up" not in log


def test_a_rerun_ends_what_a_killed_supervisor_left_and_nothing_else(served, caller, tmp_path):
    (supervisor,) = caller.children()
    caller.suspend()
    supervisor.kill()
    caller.kill()
    until(lambda: caller.status() == psutil.STATUS_ZOMBIE and caller.num_threads() == 1)
    stop_leftover(shutil.copytree(served.folder / "out", tmp_path / "copy"))
    stop_leftover(tmp_path / "absent")
    assert len(served.alive()) == 2
    caller.wait()
    stop_leftover(served.folder / "out")
    assert not served.alive() and not served.files()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("A=1 B='x y' vllm serve \\\n  T \\\r\n  --x", ["A=1", "B=x y", "vllm", "serve", "T", "--x"]),
        (
            """vllm '{"a": "$(b); #c"}' "d|e" f\\&g h#i\n""",
            ["vllm", '{"a": "$(b); #c"}', "d|e", "f&g", "h#i"],
        ),
        ("HF_HOME=~/hub ~/bin/vllm a~/b", ["HF_HOME=/home/me/hub", "/home/me/bin/vllm", "a~/b"]),
    ],
)
def test_a_command_is_split_as_a_shell_would(command, words, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert command_words(command) == words


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("vllm serve T > log", "holds >"),
        ("cd x && vllm serve T", "holds &"),
        ('vllm serve "$MODEL"', r"holds \$"),
        ("vllm serve T # eight cards", "holds #"),
        ("vllm serve 'T", "no closing quotation"),
        (" A=1 ", "names no program"),
    ],
)
def test_what_needs_a_shell_is_refused(command, cause):
    with pytest.raises(UserError, match=cause):
        command_words(command)
