"""Trained steps are never lost, and a diverged state is never kept."""

import shutil

import pytest

from jaxdraft import files
from jaxdraft.errors import UserError
from jaxdraft.runs.checkpoint import Checkpointer, checkpoints_of, read_trained
from jaxdraft.runs.logs import read_metrics
from jaxdraft.train.loop import Trainer
from jaxdraft.train.signals import Interruption
from tests.support.training import assert_same_run, command, steps


@pytest.mark.parametrize("name", ["run[1]/out", "a b#c?d*%20/é{x}"])
def test_any_path_holds_a_run(jaxdraft, store, reference, tmp_path, name):
    run = tmp_path / name
    jaxdraft(*command(store, run, "--epochs", 2, "--max-steps", 3, "--scheduler-total-steps", 8))
    assert "Resuming after step 3" in jaxdraft(*command(store, run, "--epochs", 2)).err
    assert_same_run(run, reference)
    assert_same_run(run.rename(tmp_path / "plain"), reference)


def fail_in_step(patch, number, error):
    sums, begun = Trainer.sums, []

    def failing(self, *arguments):
        begun.append(None)
        if len(begun) == number:
            raise error
        return sums(self, *arguments)

    patch.setattr(Trainer, "sums", failing)


@pytest.mark.parametrize("error", [UserError("the server is gone"), RuntimeError("the server is gone")])
def test_an_error_between_checkpoints_saves_first(jaxdraft, store, reference, tmp_path, monkeypatch, error):
    arguments = command(store, tmp_path, "--epochs", 2)
    with monkeypatch.context() as patch:
        fail_in_step(patch, 6, error)
        if isinstance(error, UserError):
            printed = jaxdraft(*arguments, code=2).err
            assert "Saved step 5" in printed and "the server is gone" in printed
        else:
            with pytest.raises(RuntimeError, match="the server is gone"):
                jaxdraft(*arguments)
    assert "Resuming after step 5" in jaxdraft(*arguments).err
    assert_same_run(tmp_path, reference)


def test_the_lock_is_held_until_a_save_has_ended(jaxdraft, store, tmp_path, monkeypatch):
    wait, held = Checkpointer.wait, []

    def watched(self):
        wait(self)
        with pytest.raises(UserError, match="Another jaxdraft process"), files.locked(tmp_path):
            pass
        held.append([checkpoint.step for checkpoint in checkpoints_of(tmp_path)])

    monkeypatch.setattr(Checkpointer, "wait", watched)
    fail_in_step(monkeypatch, 3, KeyboardInterrupt())
    jaxdraft(*command(store, tmp_path, "--checkpoint-steps", 2), code=130)
    assert held[-1] == [2]


def test_a_stop_does_not_wait_for_validation_which_the_next_start_makes_up(
    jaxdraft, store, tmp_path, monkeypatch
):
    arguments = command(store, tmp_path, "--train-data-ratio", 0.8, "--max-steps", 2)
    with monkeypatch.context() as patch:
        patch.setattr(Interruption, "requested", lambda _: len(steps(tmp_path)) == 2)
        assert "Stopped after step 2" in jaxdraft(*arguments, code=130).err
    assert (read_trained(tmp_path).step, read_trained(tmp_path).validation) == (2, None)
    jaxdraft(*arguments)
    losses = {
        line["step"]: line["validation_loss"] for line in read_metrics(tmp_path) if "validation_loss" in line
    }
    best = read_trained(tmp_path, "best")
    assert list(losses) == [0, 2] and best.validation["loss"] == losses[best.step]


@pytest.mark.parametrize("lr", [1000, 30])
@pytest.mark.slow
def test_a_diverged_state_is_not_kept_and_a_lower_rate_goes_on(jaxdraft, store, reference, tmp_path, lr):
    arguments = command(store, tmp_path, "--epochs", 2, "--checkpoint-steps", 2)
    assert "Training has diverged" in jaxdraft(*arguments, "--lr", lr, code=2).err
    exporting = ["export", "--checkpoint", tmp_path, "--save-path", tmp_path.with_suffix(".drafter")]
    assert "has no checkpoint" in jaxdraft(*exporting, code=2).err
    jaxdraft(*arguments)
    assert_same_run(tmp_path, reference)


def test_a_run_that_diverges_late_resumes_from_its_last_sound_step(jaxdraft, store, reference, tmp_path):
    run = shutil.copytree(reference, tmp_path / "run")
    printed = jaxdraft(*command(store, run, "--epochs", 4, "--lr", 1000, "--checkpoint-steps", 2), code=2).err
    assert "resumes after step 8" in printed and read_trained(run).step == 8


def test_a_run_goes_back_to_an_earlier_checkpoint_once(jaxdraft, store, reference, tmp_path):
    arguments = command(store, tmp_path, "--epochs", 2, "--checkpoint-steps", 3)
    jaxdraft(*arguments, "--max-steps", 3, "--scheduler-total-steps", 8)
    jaxdraft(*arguments, "--lr", 0.1)
    assert "one of 3, 6, 8" in jaxdraft(*arguments, "--resume-from-step", 4, code=2).err
    assert "Resuming after step 3" in jaxdraft(*arguments, "--resume-from-step", 3).err
    assert_same_run(tmp_path, reference)
    assert (tmp_path / "checkpoints" / "8.abandoned").is_dir()
    assert "trained already" in jaxdraft(*arguments, "--resume-from-step", 3).err
