"""Runs on data that is over four times --max-store-gib."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from jaxdraft.cli.main import main
from jaxdraft.runs.checkpoint import checkpoints_of
from jaxdraft.runs.logs import read_metrics
from jaxdraft.storage.writer import StoreWriter
from tests.support import parity, training
from tests.support.prepared import random_samples, write_prepared
from tests.support.served import Served
from tests.support.standin import StandIn, made_up_states
from tests.support.training import assert_same_run, steps

BUDGET = 200_000  # bytes
LIMIT = ["--max-store-gib", BUDGET / 2**30]
SAMPLES = random_samples(64)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    write_prepared(folder, parity.TARGET, SAMPLES)
    return folder


def command(prepared, folder, *flags):
    split = ["--train-data-ratio", 0.9, "--max-validation-tokens", 50, "--hidden-states-dtype", "float32"]
    paths = ["--data-path", prepared, "--save-path", folder]
    return ["run", *training.FLAGS, *split, "--rows-per-step", 1, *paths, *training.briefly(*flags)]


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def whole(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert main([str(part) for part in command(prepared, folder)]) == 0
    assert bytes_in(folder / "features") > 4 * BUDGET
    return folder


def validations(run):
    return [line["validation_loss"] for line in read_metrics(run) if "validation_loss" in line]


def test_rotation_keeps_the_limit_and_trains_as_a_store(jaxdraft, prepared, whole, tmp_path, monkeypatch):
    finish, sizes, maps = StoreWriter.finish, [], []

    def watched(writer, samples):
        finish(writer, samples)
        sizes.append(bytes_in(tmp_path / "turns"))
        maps.append(Path("/proc/self/maps").read_bytes().count(b"\n") if sys.platform == "linux" else 0)
        if len(sizes) == 2:
            (next((tmp_path / "turns").glob("turn-*")) / "notes.txt").write_text("mine")

    monkeypatch.setattr(StoreWriter, "finish", watched)
    printed = jaxdraft(*command(prepared, tmp_path, *LIMIT))
    assert printed.err.count("The next rotation has the steps") >= 5 and "Drafter:" in printed.out
    assert maps[-1] - maps[2] < 500, "a rotation that compiles anew adds over 600 memory maps"
    assert 0.8 * BUDGET < max(sizes) < 1.1 * BUDGET
    assert_same_run(tmp_path / "training", whole / "training", 1e-4)
    np.testing.assert_allclose(validations(tmp_path / "training"), validations(whole / "training"), rtol=1e-4)
    assert [path.name for path in (tmp_path / "turns").glob("turn-*/*")] == ["notes.txt"]
    assert "trained already" in jaxdraft(*command(prepared, tmp_path, *LIMIT)).err and len(sizes) >= 6


_KILLED_AT = """
import os, signal, sys
from jaxdraft.cli.main import main
left = [int(sys.argv[1])]
def count(event, arguments):
    if event in ("os.rename", "os.remove") and sys.argv[2] in str(arguments[0]):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
sys.exit(main(sys.argv[3:]))
"""


@pytest.mark.slow
def test_seeded_kills_give_the_unbroken_runs_weights(jaxdraft, prepared, whole, tmp_path):
    """Each start dies just before some file is renamed or deleted, in a store or in the training folder."""
    arguments = [str(part) for part in command(prepared, tmp_path, *LIMIT)]
    moments = np.random.default_rng(0).integers(3, 14, size=4).tolist()
    for moment, folder in zip(moments, ["turns", "turns", "training", "turns/turn-"], strict=True):
        line = [sys.executable, "-c", _KILLED_AT, str(moment), str(tmp_path / folder), *arguments]
        ended = subprocess.run(line, capture_output=True, text=True, timeout=600)
        assert ended.returncode == -signal.SIGKILL, ended.stderr
        assert bytes_in(tmp_path / "turns") < 1.1 * BUDGET
    assert "Resuming after step" in jaxdraft(*arguments).err
    assert_same_run(tmp_path / "training", whole / "training", 1e-4)
    assert not list((tmp_path / "turns").glob("turn-*"))


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


_WITHOUT_A_BACKEND = """
import sys
from jax._src import xla_bridge
from jaxdraft.cli.main import main
status = main(sys.argv[1:])
sys.exit(status or 9 * xla_bridge.backends_are_initialized())
"""


@pytest.mark.slow
def test_a_run_starts_and_stops_its_server_and_leaves_none_when_killed(jaxdraft, prepared, tmp_path):
    served, out = Served(tmp_path), tmp_path / "out"
    server = [
        "--server-command",
        served.command(),
        "--vllm-endpoint",
        served.endpoint,
        "--stop-after",
        "train",
    ]
    jaxdraft(*command(prepared, tmp_path / "whole", *server))
    assert served.starts() == 1 and not served.alive()

    line = [sys.executable, "-c", _WITHOUT_A_BACKEND, *map(str, command(prepared, out, *server, *LIMIT))]
    for moment in (lambda: served.starts() == 2, lambda: checkpoints_of(out / "training")):
        process = subprocess.Popen(line, stderr=subprocess.PIPE, text=True)
        wait_until(moment, process)
        assert bool(served.alive()) == (not checkpoints_of(out / "training"))
        os.kill(process.pid, signal.SIGKILL)
        process.communicate()
    printed = training.finish(subprocess.Popen(line, stderr=subprocess.PIPE, text=True))
    assert served.starts() >= 7 and not served.alive() and "Resuming after step" in printed
    assert_same_run(out / "training", tmp_path / "whole" / "training")
    assert bytes_in(out / "turns") < BUDGET / 3


def test_without_a_command_a_run_stops_at_each_rotation_and_says_what_to_do(jaxdraft, prepared, tmp_path):
    with StandIn() as standin:
        standin.models, standin.folder = None, tmp_path / "states"
        standin.states = lambda token_ids: made_up_states(token_ids, 4, 40)
        arguments = command(prepared, tmp_path / "out", *LIMIT, "--vllm-endpoint", standin.endpoint)
        assert "Stop the server" in jaxdraft(*arguments).out and not (tmp_path / "out" / "training").exists()
        asked = len(standin.requests)
        printed = jaxdraft(*arguments).out
        assert (
            "Start the server like this" in printed and "vllm serve" in printed and "Drafter" not in printed
        )
        assert len(standin.requests) == asked and steps(tmp_path / "out" / "training")

        standin.states = lambda token_ids: made_up_states(token_ids, 4, 40)[:, ::-1].copy()
        assert "states" in jaxdraft(*arguments, code=2).err
        assert not list((tmp_path / "out" / "turns").glob("turn-*/shard-*"))


def test_a_budget_smaller_than_a_row_is_refused_before_any_work(jaxdraft, prepared, tmp_path):
    printed = jaxdraft(*command(prepared, tmp_path, "--max-store-gib", 40_000 / 2**30), code=2).err
    assert "--max-store-gib allows 40 kB, and the rows of step 1 need" in printed
    assert not list(tmp_path.rglob("shard-*"))
    jaxdraft(*command(prepared, tmp_path, "--max-store-gib", 1, "--stop-after", "extract"))
    assert list((tmp_path / "features").glob("shard-*"))


def test_a_server_that_never_comes_up_is_stopped_and_its_log_shown(jaxdraft, prepared, tmp_path):
    served = Served(tmp_path)
    server = ["--server-command", served.command("--fault", "hang"), "--vllm-endpoint", served.endpoint]
    printed = jaxdraft(*command(prepared, tmp_path / "out", *server, "--server-timeout", 2), code=2).err
    assert "was not ready" in printed and "server.log" in printed and not served.alive()


def test_no_password_is_recorded_in_a_store(jaxdraft, prepared, tmp_path):
    with StandIn(tmp_path / "states") as standin:
        endpoint = standin.endpoint.replace("//", "//user:made-up-secret@")
        paths = ["--data-path", prepared, "--save-path", tmp_path / "store"]
        standin.models = None
        jaxdraft("extract", "--target", parity.TARGET, *paths, "--vllm-endpoint", endpoint)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "store").iterdir())
    assert standin.endpoint.encode() in stored and b"made-up-secret" not in stored
