"""One wrong bit in any file of a run gives the right result, or a message that names the file."""

import shutil

import numpy as np
import pytest

from jaxdraft import files
from jaxdraft.errors import UserError
from jaxdraft.runs.checkpoint import checkpoints_of, read_trained
from jaxdraft.runs.folder import read_budget
from tests.support.training import assert_same_run, command, steps


@pytest.fixture
def run(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def everything_in(run):
    trained = read_trained(run)
    weights = {name: weight.tobytes() for name, weight in trained.weights.items()}
    return trained.config, trained.target, weights, checkpoints_of(run)[-1].position, read_budget(run)


@pytest.mark.slow
def test_a_flipped_bit_is_harmless_or_named(run):
    wanted, rng, named = everything_in(run), np.random.default_rng(0), set()
    for path in sorted(path for path in run.rglob("*") if path.is_file() and path.stat().st_size):
        for bit in rng.integers(8 * path.stat().st_size, size=4).tolist():
            flip(path, bit)
            try:
                assert everything_in(run) == wanted, (path, bit)
            except UserError as error:
                assert str(path) in str(error), bit
                named.add(path.name)
            flip(path, bit)
    assert named >= {"manifest.json", "budget.json", "_CHECKPOINT_METADATA"}


def test_a_wrong_row_in_a_checkpoint_is_found(jaxdraft, store, reference, tmp_path):
    arguments = command(store, tmp_path, "--epochs", 2, "--checkpoint-steps", 3)
    jaxdraft(*arguments, "--max-steps", 6, "--scheduler-total-steps", 8)
    notes = tmp_path / "checkpoints" / "6" / "_CHECKPOINT_METADATA"
    flip(notes, 8 * (notes.read_bytes().index(b'"row": ') + 7))
    printed = jaxdraft(*arguments).err
    assert str(notes) in printed and "Resuming after step 3" in printed
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize("name", [files.MANIFEST, "budget.json", "config.yaml"])
def test_the_same_command_mends_a_record(jaxdraft, store, reference, run, name):
    wanted = everything_in(run)
    flip(run / name, 8 * 7)
    assert "trained already" in jaxdraft(*command(store, run, "--epochs", 2)).err
    assert everything_in(run) == wanted
    assert (run / name).read_bytes()[:20] == (reference / name).read_bytes()[:20]


def test_a_damaged_line_of_the_metrics_is_named_and_does_not_stop_a_resume(jaxdraft, store, run):
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([*lines[:4], b"\xff" + lines[4][1:], *lines[5:]]))
    assert "metrics.jsonl, line 5 is damaged" in jaxdraft(*command(store, run, "--max-steps", 9)).err
    assert steps(run, "step") == [1, 2, 3, 4, 6, 7, 8, 9]
