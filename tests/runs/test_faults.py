import errno
import itertools
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

from jaxdraft.data.batches import Collator
from jaxdraft.errors import UserError
from jaxdraft.runs.checkpoint import read_trained
from jaxdraft.train.validation import Validator
from tests.support.training import assert_same_run, command, steps


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_saves_and_stops(jaxdraft, store, reference, tmp_path, number):
    arguments = [str(part) for part in command(store, tmp_path, "--epochs", 2)]
    # pytest-xdist may run tests off the main thread, where no handler can be set; so a process of its own.
    script = f"""
import signal, sys
from jaxdraft.cli.main import main
from jaxdraft.train.metrics import Monitor
dispatched = Monitor.dispatched
def signalling(self, step, outcome):
    if step.number == 3:
        signal.raise_signal({int(number)})
    return dispatched(self, step, outcome)
Monitor.dispatched = signalling
sys.exit(main({arguments}))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert ended.returncode == 130 and "Stopped after step 3" in ended.stderr
    assert read_trained(tmp_path).step == 3
    jaxdraft(*arguments)
    assert_same_run(tmp_path, reference)


def flipped(content):
    """One wrong bit, as a failing disk or a bad copy leaves it."""
    damaged = np.frombuffer(content, np.uint8).copy()
    damaged[len(damaged) // 2] ^= 1
    return damaged.tobytes()


@pytest.mark.parametrize("damage", [lambda content: content[:100], flipped], ids=["cut", "flipped"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(jaxdraft, store, reference, tmp_path, damage):
    arguments = command(store, tmp_path, "--epochs", 2, "--checkpoint-steps", 3)
    jaxdraft(*arguments)
    files = [path for path in (tmp_path / "checkpoints" / "8" / "weights").rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(damage(largest.read_bytes()))
    with pytest.raises(UserError, match="checkpoints/8 is damaged"):
        read_trained(tmp_path)
    printed = jaxdraft(*arguments).err
    assert "checkpoints/8 cannot be read" in printed and "Resuming after step 6" in printed
    assert_same_run(tmp_path, reference)


def test_a_full_disk_stops_the_run_with_its_last_checkpoint_whole(
    jaxdraft, store, reference, tmp_path, monkeypatch
):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = shutil.copytree(reference, tmp_path / "run")
    monkeypatch.setattr("jaxdraft.runs.checkpoint.orbax.save_checkpointables_async", full)
    assert "No space left on device" in jaxdraft(*command(store, run, "--epochs", 3), code=2).err
    assert read_trained(run).step == 8


@pytest.mark.slow
def test_a_write_that_fails_in_the_background_gives_one_message_with_its_cause(
    jaxdraft, store, reference, tmp_path, monkeypatch, caplog, small_files
):
    save, stack = orbax.save_checkpointables_async, ExitStack()

    def cramped(*arguments, **keywords):
        stack.enter_context(small_files())
        return save(*arguments, **keywords)

    run = shutil.copytree(reference, tmp_path / "run")
    monkeypatch.setattr(orbax, "save_checkpointables_async", cramped)
    with stack:
        printed = jaxdraft(*command(store, run, "--epochs", 3), code=2).err
    assert "File too large. Earlier checkpoints are whole" in printed
    assert "Traceback" not in printed + caplog.text
    assert read_trained(run).step == 8


def poison(monkeypatch, rows):
    """States that are finite, as the readers demand, but whose squares are not."""
    pack = Collator.pack

    def poisoned(self, number, length):
        batch = pack(self, number, length)
        for (states,) in batch.aux_states if number in rows else ():
            states[...] = 3e38
        return batch

    monkeypatch.setattr(Collator, "pack", poisoned)


def test_a_bad_gradient_changes_nothing_and_names_its_samples(jaxdraft, store, tmp_path, monkeypatch):
    poison(monkeypatch, {5})
    printed = jaxdraft(*command(store, tmp_path, "--max-steps", 3, "--checkpoint-steps", 1)).err
    assert (
        "step 2 changed nothing, as its gradient is not finite" in printed and f"samples: {store}" in printed
    )
    assert [line.get("skipped") for line in steps(tmp_path)] == [None, True, None]
    first, second, third = (read_trained(tmp_path, step).weights["fc.kernel"] for step in "123")
    assert np.array_equal(first, second) and np.isfinite(third).all() and not np.array_equal(second, third)


def test_several_bad_gradients_in_a_row_stop_the_run(jaxdraft, store, tmp_path, monkeypatch):
    poison(monkeypatch, range(4, 100))
    assert "5 steps in a row" in jaxdraft(*command(store, tmp_path, "--epochs", 3), code=2).err
    assert steps(tmp_path, "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics_offline(jaxdraft, store, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    jaxdraft(*command(store, tmp_path, "--max-steps", 2, "--logger", "wandb"))
    (log,) = (tmp_path / "wandb").glob("offline-run-*/*.wandb")
    assert b"supervised_tokens" in log.read_bytes()


def test_a_failing_validation_stops_the_run_with_its_cause_and_the_run_resumes(
    jaxdraft, store, tmp_path, monkeypatch
):
    validate, calls = Validator.__call__, itertools.count(1)

    def failing(validator, *arguments):
        if next(calls) == 3:  # The first is of step 0.
            raise UserError("a shard is gone")
        return validate(validator, *arguments)

    monkeypatch.setattr(Validator, "__call__", failing)
    arguments = command(store, tmp_path, "--train-data-ratio", 0.8, "--max-steps", 3, "--checkpoint-steps", 1)
    assert "a shard is gone" in jaxdraft(*arguments, code=2).err
    assert "Resuming after step 2" in jaxdraft(*arguments).err and steps(tmp_path, "step") == [1, 2, 3]
