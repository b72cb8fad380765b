import shutil

import numpy as np
import pytest

from jaxdraft import files
from tests.support import training
from tests.support.paths import DATA
from tests.support.training import assert_same_run, command, steps


def stopped_early(jaxdraft, store, folder, reference, step, *flags):
    horizon = ["--scheduler-total-steps", len(steps(reference))]
    jaxdraft(*command(store, folder, "--epochs", 2, "--max-steps", step, *horizon, *flags))


def test_a_resumed_run_equals_an_unbroken_one(jaxdraft, store, reference, tmp_path):
    stopped_early(jaxdraft, store, tmp_path, reference, 2)
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "loss": 1.0}\n{"step": 4, "lo')
    assert "Resuming after step 2" in jaxdraft(*command(store, tmp_path, "--epochs", 2)).err
    assert_same_run(tmp_path, reference)
    assert "trained already" in jaxdraft(*command(store, tmp_path, "--epochs", 2)).err
    assert_same_run(tmp_path, reference)


@pytest.mark.slow
def test_300_steps_equal_257_and_then_43(jaxdraft, store, tmp_path):
    flags = ["--scheduler-total-steps", 300, "--scheduler-type", "cosine", "--max-steps"]
    jaxdraft(*command(store, tmp_path / "whole", *flags, 300))
    jaxdraft(*command(store, tmp_path / "parts", *flags, 257))
    assert "Resuming after step 257 of 300" in jaxdraft(*command(store, tmp_path / "parts", *flags, 300)).err
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
def test_a_run_resumes_on_another_number_of_devices_with_the_batch_it_began_with(
    jaxdraft, store, reference, tmp_path
):
    stopped_early(jaxdraft, store, tmp_path, reference, 2)
    arguments = command(store, tmp_path, "--epochs", 2)
    at = arguments.index("--rows-per-step")
    training.finish(training.start(arguments[:at] + arguments[at + 2 :], devices=1))
    assert_same_run(tmp_path, reference, 1e-5)


def test_a_new_batch_size_goes_on_from_the_same_row(jaxdraft, store, reference, tmp_path):
    stopped_early(jaxdraft, store, tmp_path, reference, 1)
    jaxdraft(*command(store, tmp_path, "--epochs", 2, "--rows-per-step", 5))
    assert steps(tmp_path, "rows")[:2] == [4, 5]
    assert sum(steps(tmp_path, "supervised_tokens")) == sum(steps(reference, "supervised_tokens"))


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--total-seq-len", 90], "total_seq_len was 82, and is now 90"),
        (["--optimizer", "adamw"], "optimizer was muon, and is now adamw"),
        (["--from-pretrained", training.PARITY / "qwen3"], "qk_norm was False, and is now True"),
    ],
)
def test_changed_settings_are_refused_by_name(jaxdraft, store, reference, tmp_path, flags, difference):
    run = shutil.copytree(reference, tmp_path / "run")
    assert difference in jaxdraft(*command(store, run, "--epochs", 3, *flags), code=2).err
    assert_same_run(run, reference)


def test_other_data_is_refused(jaxdraft, reference, tmp_path):
    run, other = (
        shutil.copytree(reference, tmp_path / "run"),
        training.uneven_store(tmp_path / "other", seed=1),
    )
    assert "the data set was 25 samples" in jaxdraft(*command(other, run), code=2).err


def test_another_draft_vocabulary_is_refused(jaxdraft, tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    run = shutil.copytree("formats/run-1-muon", tmp_path / "run")
    np.save(tmp_path / "d2t.npy", np.full(16, 100))
    flags = ["--config", run / "config.yaml", "--save-path", run, "--d2t-path", tmp_path / "d2t.npy"]
    assert "the draft vocabulary was #" in jaxdraft("train", *flags, code=2).err
    for name in ("train", "plan"):
        assert "has 16 draft tokens" in jaxdraft(name, *flags, "--draft-vocab-size", 17, code=2).err


def test_a_folder_that_is_in_use_or_not_ours_is_refused(jaxdraft, store, reference, tmp_path):
    with files.locked(reference):
        assert "Another jaxdraft process" in jaxdraft(*command(store, reference), code=2).err
    (tmp_path / "notes.txt").write_text("mine")
    assert "did not write" in jaxdraft(*command(store, tmp_path), code=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
