"""Runs on several inputs, and next week's logs."""

import json
import shutil

import numpy as np
import pytest

from jaxdraft.cli.main import main
from jaxdraft.jobs import extract
from jaxdraft.runs.checkpoint import find_checkpoint
from jaxdraft.runs.folder import RUN
from jaxdraft.runs.logs import read_metrics
from jaxdraft.storage.prepared import open_prepared
from tests.support import parity, training
from tests.support.training import assert_same_run, steps

FLAGS = [*training.FLAGS, "--train-data-ratio", 0.8, "--hidden-states-dtype", "float32"]


def write_log(path, seed, count=10):
    """Samples of 20 tokens, of which 10 are supervised."""
    ids = np.random.default_rng(seed).integers(3, 160, (count, 20)).tolist()
    path.write_text(
        "".join(json.dumps({"input_ids": i, "loss_mask": [0] * 10 + [1] * 10}) + "\n" for i in ids)
    )
    return path


def run(folder, *flags):
    return ["run", *FLAGS, "--save-path", folder, *training.briefly("--data-path", *flags)]


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    folder = tmp_path_factory.mktemp("week")
    for seed, name in enumerate("abc"):
        write_log(folder / f"{name}.jsonl", seed)
    assert main([str(word) for word in run(folder / "out", folder / "a.jsonl")]) == 0
    return folder


@pytest.fixture
def project(week, tmp_path, monkeypatch):
    """A finished run on a.jsonl in out/. Returns the samples that the target reads from now on."""
    monkeypatch.chdir(shutil.copytree(week, tmp_path / "project"))
    extracted, fill = [], extract._Extraction._fill

    def counted(extraction):
        extracted.extend(extraction.missing)
        fill(extraction)

    monkeypatch.setattr(extract._Extraction, "_fill", counted)
    return extracted


def supervised(folder):
    return sum(steps(folder, "supervised_tokens"))


def test_one_more_path_extracts_only_what_is_new_and_goes_on(jaxdraft, week, project, tmp_path):
    out, both = tmp_path / "project" / "out", run("out", "b.jsonl", "a.jsonl", "--data-weights", 2, 1)
    assert "--ttt-steps was 3, and is now 2" in jaxdraft(*both, "--ttt-steps", 2, code=2).err
    printed = jaxdraft(*both).err
    assert len(project) == 10 and open_prepared(out / "prepared-2").place(0).startswith("b.jsonl")
    assert (
        "b.jsonl: 66.7% of the supervised tokens (160 an epoch), from 8 samples at weight 2; 2 held"
        in printed
    )
    assert supervised(out / "training") == 240
    assert_same_run(out / "training-1", week / "out" / "training")
    before, now = (RUN.read(out / name) for name in ("training-1", "training"))
    assert now["recipe"] == before["recipe"] and now["the start"]["--continue-from"]
    old, new = ((out / name / "model.safetensors").read_bytes() for name in ("drafter-1", "drafter"))
    assert new != old == (week / "out" / "drafter" / "model.safetensors").read_bytes()

    assert "trained already" in jaxdraft(*both).err and not (out / "training-2").exists()
    assert "the data set was 20 samples" in jaxdraft(*run("out", "a.jsonl"), code=2).err
    reweighted = run("out", "b.jsonl", "a.jsonl")
    assert "--data-weights was [2.0, 1.0], and is now [1.0, 1.0]" in jaxdraft(*reweighted, code=2).err
    assert len(project) == 10


def test_a_false_start_on_new_data_leaves_the_old_run_to_go_back_to(jaxdraft, week, project, tmp_path):
    out = tmp_path / "project" / "out"
    assert "--num-layers is 2" in jaxdraft(*run("out", "a.jsonl", "b.jsonl"), "--num-layers", 2, code=2).err
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxdraft.pipeline.run.train_on", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        jaxdraft(*run("out", "a.jsonl", "b.jsonl"), code=130)
    assert not (out / "drafter").exists() and not (out / "report.html").exists()
    assert "trained already" in jaxdraft(*run("out", "a.jsonl")).err
    assert not list(out.glob("*-1*"))
    (out / "training" / "budget.json").unlink()
    assert "cannot go on with b.jsonl yet" in jaxdraft(*run("out", "a.jsonl", "b.jsonl"), code=2).err


def test_a_continued_run_borrows_the_features_that_exist(jaxdraft, project, tmp_path):
    flags = ["--target", parity.TARGET, "--continue-from", "out", "--hidden-states-dtype", "float32"]
    command = ["run", *flags, "--save-path", "more", "--data-path", "b.jsonl", "a.jsonl", "--chunk-size", 32]
    jaxdraft(*command, "--keep-batch", "--epochs", 1, "--stop-after", "train")
    more, out = tmp_path / "project" / "more", tmp_path / "project" / "out"
    assert len(project) == 10 and (more / "features-2").resolve() == (out / "features").resolve()
    assert RUN.read(more / "training")["recipe"] == RUN.read(out / "training")["recipe"]
    assert supervised(more / "training") == 160
    shutil.rmtree(out / "features")
    assert "features-2 is a link to" in jaxdraft(*command, code=2).err


def test_files_prepared_data_and_stores_mix_and_bad_inputs_are_refused_first(jaxdraft, project, tmp_path):
    here = tmp_path / "project"
    (here / "empty.jsonl").write_text("\n")
    shutil.copy("b.jsonl", "copy.jsonl")
    for paths, message in [
        (["b.jsonl", "empty.jsonl"], "empty.jsonl holds no conversations"),
        (["b.jsonl", "--val-data-path", "absent.jsonl"], "no file or folder absent.jsonl"),
        (["b.jsonl", "copy.jsonl"], "copy.jsonl is a copy of b.jsonl"),
        (["b.jsonl", "out/features", "--online"], "out/features holds features"),
    ]:
        assert message in jaxdraft(*run("new", *paths), code=2).err
    assert not any(path.is_dir() for path in (here / "new").iterdir())

    jaxdraft("prepare", "--target", parity.TARGET, "--data-path", "c.jsonl", "b.jsonl", "--save-path", "two")
    places = [open_prepared("two").place(number) for number in (9, 10)]
    assert places == ["c.jsonl, line 10", "b.jsonl, line 1"]
    write_log(here / "d.jsonl", 9)
    for paths in (["two", "out/features", "d.jsonl"], ["d.jsonl", "two", "out/features"]):
        jaxdraft(*run("new", *paths), "--stop-after", "extract")
        assert len(project) == 30
    write_log(here / "d.jsonl", 10)
    assert "input_digest was" in jaxdraft(*run("new", "two", "d.jsonl"), code=2).err


def test_validation_sets_are_reported_apart_and_a_weighted_run_resumes_exactly(
    jaxdraft, store, tmp_path, monkeypatch
):
    extra, first, second = (
        parity.write_store(tmp_path / name, parity.random_examples([30] * 6, seed=seed, supervised=1))
        for seed, name in enumerate(["extra", "first", "<second>"])
    )

    def command(folder, *sets):
        flags = ["--data-path", extra, "--data-weights", 0.5, 1.5, "--epochs", 2, "--checkpoint-steps", 2]
        return training.command(store, tmp_path / folder, *flags, "--val-data-path", *sets)

    printed = jaxdraft(*command("whole", first, second)).err
    assert f"validation on {first}: loss" in printed and f"on {second}: loss" in printed
    lines = {line["step"]: line for line in read_metrics(tmp_path / "whole") if "validation_loss" in line}
    scores = {step: line["validation_sets"][str(first)] for step, line in lines.items()}
    best = max(scores, key=lambda step: (scores[step]["acceptance_length"], -scores[step]["loss"]))
    assert find_checkpoint(tmp_path / "whole", "best").step == best
    assert "&lt;second&gt;, at step" in (tmp_path / "whole" / "report.html").read_text()

    with training.dying_after_a_save(monkeypatch):
        jaxdraft(*command("broken", second), code=130)
    jaxdraft(*command("broken", second))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    alone, together = read_metrics(tmp_path / "broken")[-1], lines[max(lines)]
    assert alone["validation_loss"] == together["validation_sets"][str(second)]["loss"]
    assert alone["validation_loss"] != together["validation_loss"]
