"""A run knows what it was made from."""

import base64
import dataclasses
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxdraft import files
from jaxdraft.data.dataset import Skips
from jaxdraft.runs import manifest
from jaxdraft.runs.checkpoint import read_trained
from jaxdraft.runs.folder import RUN
from jaxdraft.runs.logs import read_metrics
from jaxdraft.storage.inputs import open_features
from tests.support import parity, training
from tests.support.paths import DATA, PARITY
from tests.support.training import assert_same_run, command, steps


@pytest.fixture
def run(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


def without(arguments, *flags):
    for flag in flags:
        at = arguments.index(flag)
        arguments = arguments[:at] + arguments[at + 2 :]
    return arguments


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--lr", 0.02], "--lr was 0.01, and is now 0.02"),
        (["--loss-fn", "ce"], "--loss-fn was kl_div, and is now ce"),
        (["--epochs", 1], "has been trained for 8 steps"),
    ],
)
def test_a_finished_run_does_not_pass_for_another(jaxdraft, store, reference, run, flags, difference):
    assert difference in jaxdraft(*command(store, run, "--epochs", 2, *flags), code=2).err
    assert_same_run(run, reference)


def test_another_start_is_refused(jaxdraft, tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    run = shutil.copytree("formats/run-2-muon", tmp_path / "run")
    flags = ["--config", run / "config.yaml", "--save-path", run, "--init", "uniform"]
    assert "--init was guided, and is now uniform" in jaxdraft("train", *flags, code=2).err


def test_another_pretrained_drafter_of_the_same_shape_is_refused(jaxdraft, store, run, tmp_path):
    other = shutil.copytree(PARITY / "eagle3", tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    save_file(weights | {"lm_head.weight": -weights["lm_head.weight"]}, other / "model.safetensors")
    printed = jaxdraft(*command(store, run, "--epochs", 3, "--from-pretrained", other), code=2).err
    assert "--from-pretrained was the weights #" in printed


def stored_again(store, folder, change, storage="float32"):
    features = open_features(store, None, Skips(0))
    examples = features.read([(number, 0, n) for number, n in enumerate(features.index.lengths.tolist())])
    return parity.write_store(folder, [change(example) for example in examples], storage)


def test_the_same_tokens_with_other_states_are_refused(jaxdraft, store, run, tmp_path):
    def other_layer(example):
        return dataclasses.replace(example, aux_states=example.aux_states[:, [0, 1, 1]])

    other = stored_again(store, tmp_path / "other", other_layer)
    assert "are not those that" in jaxdraft(*command(other, run, "--epochs", 2), code=2).err


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_the_same_states_in_another_place_and_type_are_accepted(jaxdraft, store, run, tmp_path, storage):
    smaller = stored_again(store, tmp_path / "smaller", lambda example: example, storage)
    assert "trained already" in jaxdraft(*command(smaller, run, "--epochs", 2)).err


def fine_tuned(folder):
    """It has the same embedding and head."""
    weights = load_file(shutil.copytree(parity.TARGET, folder) / "model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    save_file(weights | {name: weights[name] * 1.01}, folder / "model.safetensors")
    return folder


def test_another_models_features_are_refused_and_no_folder_is_left(jaxdraft, store, tmp_path):
    other = ["--target", fine_tuned(tmp_path / "target")]
    assert "is another model" in jaxdraft(*command(store, tmp_path / "new" / "run", *other), code=2).err
    assert not (tmp_path / "new").exists()
    evaluation = ["eval", "--drafter", PARITY / "eagle3", "--data-path", store, *other]
    assert "is another model" in jaxdraft(*evaluation, code=2).err


def test_a_run_on_a_dump_keeps_its_target(jaxdraft, tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    run = shutil.copytree("formats/run-2-muon", tmp_path / "run")
    flags = ["--config", run / "config.yaml", "--save-path", run, "--target", fine_tuned(tmp_path / "target")]
    assert "was started for parity/target" in jaxdraft("train", *flags, code=2).err


def test_a_new_folder_is_locked_before_anything_is_planned(jaxdraft, store, tmp_path, monkeypatch):
    def second_command(*_):
        with files.locked(tmp_path / "run"):
            raise AssertionError("a second command got in")

    monkeypatch.setattr("jaxdraft.train.trainer.plan_run", second_command)
    assert "Another jaxdraft process" in jaxdraft(*command(store, tmp_path / "run"), code=2).err


def test_eval_takes_the_held_out_samples_of_a_run_and_of_its_export(jaxdraft, store, reference, tmp_path):
    def evaluated(drafter, data=store):
        flags = ["--target", parity.TARGET, "--total-seq-len", 82, "--chunk-size", 32, "--json"]
        printed = jaxdraft("eval", "--drafter", drafter, "--data-path", data, *flags)
        return json.loads(printed.out), printed.err

    run = tmp_path / "run"
    jaxdraft(*command(store, run, "--train-data-ratio", 0.8, "--max-steps", 1))
    jaxdraft("export", "--checkpoint", run, "--save-path", tmp_path / "drafter", "--export-dtype", "float32")
    for drafter in (run, tmp_path / "drafter"):
        figures, said = evaluated(drafter)
        assert figures["loss"] == pytest.approx(read_trained(run).validation["loss"], rel=1e-5)
        assert figures["evaluated_on"] == "held out" and "only its 5 held-out samples" in said
    assert evaluated(run, training.uneven_store(tmp_path / "new", 1))[0]["num_samples"] == 25
    assert evaluated(reference)[0]["evaluated_on"] == "training"


@pytest.mark.slow
def test_a_continued_run_keeps_its_rows_and_validates_on_nothing_that_was_trained(jaxdraft, store, tmp_path):
    base, more = tmp_path / "base", tmp_path / "more"
    jaxdraft(*command(store, base, "--train-data-ratio", 0.8, "--seed", 3))
    flags = ["--from-pretrained", "--total-seq-len", "--train-data-ratio"]
    jaxdraft(*without(command(store, more, "--continue-from", base), *flags))
    first, second = RUN.read(base), RUN.read(more)
    assert second["settings"] == first["settings"] and second[manifest.HELD_OUT] == first[manifest.HELD_OUT]
    assert sum(steps(more, "supervised_tokens")) == sum(steps(base, "supervised_tokens"))


@pytest.mark.slow
def test_muon_trains_the_matrices_at_its_own_rate_when_the_other_is_zero(jaxdraft, store, tmp_path):
    jaxdraft(*command(store, tmp_path, "--max-steps", 2, "--lr", 0, "--muon-lr", 0.02))
    before, after = load_file(PARITY / "eagle3" / "model.safetensors"), read_trained(tmp_path).weights
    assert np.abs(after["fc.kernel"] - before["fc.weight"].T).max() > 1e-3
    assert np.array_equal(after["norm.scale"], before["norm.weight"])


def test_held_out_tokens_are_capped_and_the_rest_is_trained_on(jaxdraft, store, tmp_path):
    jaxdraft(*command(store, tmp_path, "--train-data-ratio", 0.5, "--max-validation-tokens", 100))
    index = open_features(store, None, Skips(0)).index
    held_out = np.frombuffer(base64.b64decode(RUN.read(tmp_path)[manifest.HELD_OUT]), "<u4")
    assert 0 < index.lengths[held_out].sum() <= 100
    spans = index.spans[~np.isin(index.spans[:, 0], held_out)]
    assert sum(steps(tmp_path, "supervised_tokens")) == (spans[:, 2] - np.maximum(spans[:, 1], 1)).sum()
    assert any("validation_loss" in line for line in read_metrics(tmp_path))


@pytest.mark.slow
def test_pieces_without_a_target_are_left_out(jaxdraft, tmp_path):
    (example,) = parity.random_examples([800])
    example = dataclasses.replace(example, loss_mask=np.arange(800) >= 780)
    store = parity.write_store(tmp_path / "store", [example])
    jaxdraft(*training.command(store, tmp_path / "run"))
    assert steps(tmp_path / "run", "rows") == [1] and steps(tmp_path / "run", "supervised_tokens") == [20]
