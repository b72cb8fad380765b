"""`run --server-command` against vLLM's CPU build. Set JAXDRAFT_VLLM_PYTHON to the Python that has it."""

import os
import shlex
import socket
from pathlib import Path

import numpy as np
import pytest

from jaxdraft.backends.builtin import compute_examples
from jaxdraft.backends.command import SHARED_FOLDER
from jaxdraft.backends.connector import owner
from jaxdraft.cli.main import main
from jaxdraft.models.target import load_target, read_target_head
from jaxdraft.storage.writer import StoreWriter
from tests.support import tiny
from tests.support.chats import dialogue, write_lines
from tests.support.paths import ROOT
from tests.support.peers import QUIET_ON_A_CPU

PYTHON = os.environ.get("JAXDRAFT_VLLM_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="JAXDRAFT_VLLM_PYTHON is not set")]

ENDS = [2, *range(200, 210)]  # So many that a random target ends about half of its replies.
CHATS = [dialogue(*[f"Question {n}", "old", "And then?", "old"][: 2 + 2 * (n % 4 == 0)]) for n in range(32)]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.write_target(
        tmp_path_factory.mktemp("target"), hidden_size=64, head_dim=32, eos_token_id=ENDS
    )


def run(target, folder, dtype, *flags):
    """Returns the examples that went to any store, by their tokens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = QUIET_ON_A_CPU | {"PYTHONPATH": ROOT / "tests" / "support" / "vllm_on_a_cpu"}
    server = [*(f"{name}={value}" for name, value in variables.items()), Path(PYTHON).with_name("vllm")]
    server += ["serve", target, "--port", port, "--dtype", dtype, "--enforce-eager"]
    server += ["--served-model-name", "an-alias"]
    command = ["run", "--target", target, "--data-path", write_lines(folder / "chats.jsonl", CHATS)]
    command += ["--save-path", folder / "out", "--regenerate", "--max-new-tokens", 24, "--temperature", 0]
    command += ["--epochs", 1, "--total-seq-len", 128, "--rows-per-step", 4, "--ttt-steps", 1]
    command += ["--hidden-states-dtype", dtype, "--server-command", shlex.join(map(str, server)), *flags]
    add, stored = StoreWriter.add, {}

    def record(writer, example):
        stored[tuple(example.token_ids.tolist())] = example
        add(writer, example)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoreWriter, "add", record)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Each start would compile all of vLLM.
        assert main(list(map(str, command))) == 0
    assert not list(SHARED_FOLDER.glob(f"*{owner()}*"))
    return stored


def starts(folder):
    return (folder / "out" / "server.log").read_text().count("Application startup complete")


def states(example):
    return np.concatenate([example.aux_states, example.last_state[:, None]], axis=1).astype(np.float32)


def assert_same(found, expected, padded):
    """In one pass, the row of an end token that ends a sample is padding."""
    assert found.keys() == expected.keys()
    for tokens, example in found.items():
        rows = slice(-1 if padded and tokens[-1] in ENDS else None)
        np.testing.assert_array_equal(example.loss_mask, expected[tokens].loss_mask)
        np.testing.assert_allclose(
            states(example)[rows], states(expected[tokens])[rows], atol=1e-4, rtol=1e-4
        )


def best_share(target, examples):
    """Of the replies' tokens, those that the teacher would choose from the state before."""
    ends, hits = read_target_head(target), []
    for example in examples.values():
        logits = (example.last_state[:-1].astype(np.float32) * ends.final_norm) @ ends.head.T
        hits.extend((logits.argmax(-1) == example.token_ids[1:])[example.loss_mask[1:]])
    return np.mean(hits)


@pytest.fixture(scope="module")
def two_passes(target, tmp_path_factory):
    return run(target, tmp_path_factory.mktemp("two"), "float32", "--stop-after", "extract")


def test_two_passes_give_the_built_in_targets_states(target, two_passes):
    computed = compute_examples(load_target(target, np.float32), two_passes.values(), (2, 4, 5))
    assert_same(two_passes, dict(zip(two_passes, computed, strict=True)), padded=False)
    assert {tokens[-1] in ENDS for tokens in two_passes} == {True, False}
    assert best_share(target, two_passes) == 1


def test_one_pass_gives_the_same_from_one_start(target, two_passes, tmp_path):
    found = run(target, tmp_path, "float32", "--one-pass", "--stop-after", "extract")
    assert_same(found, two_passes, padded=True)
    assert best_share(target, found) == 1 and starts(tmp_path) == 1


def test_rotation_gives_the_same(target, two_passes, tmp_path):
    budget = 0.55 * sum(e.aux_states.nbytes + e.last_state[e.loss_mask].nbytes for e in two_passes.values())
    found = run(target, tmp_path, "float32", "--max-store-gib", budget / 2**30)
    assert_same(found, two_passes, padded=False)
    assert best_share(target, found) == 1 and starts(tmp_path) >= 3
    assert (tmp_path / "out" / "drafter" / "model.safetensors").exists()


def test_a_bfloat16_server(target, tmp_path):
    """Its logits are rounded too, so a near tie can go to another token."""
    found = run(target, tmp_path, "bfloat16", "--one-pass", "--stop-after", "extract")
    assert best_share(target, found) > 0.95
