"""Short training runs on the parity target. Most share their shapes, and so their compiled programs."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import numpy as np

from jaxdraft.runs.checkpoint import Checkpointer, read_trained
from jaxdraft.runs.logs import read_metrics
from tests.support import parity
from tests.support.paths import PARITY

FLAGS = [
    *("--target", parity.TARGET, "--from-pretrained", PARITY / "eagle3", "--train-lm-head"),
    *("--total-seq-len", 82, "--chunk-size", 32, "--train-data-ratio", 1, "--lr", 0.01, "--rows-per-step", 4),
    *("--ttt-keep", 1),
]


def uneven_samples(seed=0):
    """Some samples are nearly all prompt, some all reply, and one is longer than a row."""
    rng = np.random.default_rng(seed)
    return [
        parity.random_examples([length], seed=[seed, number], supervised=rng.choice([0.05, 0.5, 1]))[0]
        for number, length in enumerate([*rng.integers(5, 70, 24), 120])
    ]


def uneven_store(folder, seed=0):
    return parity.write_store(folder, uneven_samples(seed))


def briefly(*flags):
    """One epoch, unless they say how long to train."""
    return flags if {"--epochs", "--max-steps"} & set(map(str, flags)) else ("--epochs", 1, *flags)


def command(data, folder, *flags):
    return ["train", *FLAGS, "--data-path", data, "--save-path", folder, *briefly(*flags)]


def start(arguments, devices=4, **options):
    """The command in a process of its own."""
    flags = os.environ["XLA_FLAGS"].replace("device_count=4", f"device_count={devices}")
    line = [sys.executable, "-c", "import sys; from jaxdraft.cli.main import main; sys.exit(main())"]
    environment = os.environ | {"XLA_FLAGS": flags, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        [*line, *map(str, arguments)], env=environment, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, code=0):
    try:
        _, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == code, errors
    return errors


def on_two_hosts(arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    arguments = [*arguments, "--coordinator-address", address, "--num-processes", 2]
    processes = [start([*arguments, "--process-id", number], devices=2) for number in range(2)]
    try:
        for process in processes:
            finish(process)
    finally:
        for process in processes:
            process.kill()


@contextmanager
def dying_after_a_save(monkeypatch):
    save = Checkpointer.save

    def save_and_die(self, *arguments):
        save(self, *arguments)
        self.wait()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "save", save_and_die)
        yield


def steps(folder, key=None):
    lines = [line for line in read_metrics(folder) if "loss" in line]
    return lines if key is None else [line[key] for line in lines]


def assert_same_run(folder, wanted, tolerance=0):
    assert steps(folder, "step") == steps(wanted, "step")
    assert steps(folder, "supervised_tokens") == steps(wanted, "supervised_tokens")
    np.testing.assert_allclose(steps(folder, "loss"), steps(wanted, "loss"), rtol=tolerance)
    found = read_trained(folder).weights
    for name, weight in read_trained(wanted).weights.items():
        assert np.linalg.norm(found[name] - weight) <= tolerance * np.linalg.norm(weight), name
