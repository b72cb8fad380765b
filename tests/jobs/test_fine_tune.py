"""Fine-tunes on replies that go round a cycle of tokens, a quarter of which the start cannot draft."""

import numpy as np
import pytest

from jaxdraft.cli.main import main
from jaxdraft.data.dataset import Example
from jaxdraft.export.load import load_drafter
from jaxdraft.models.target import read_target_head
from jaxdraft.runs.checkpoint import checkpoints_of, read_trained
from jaxdraft.runs.logs import read_metrics
from jaxdraft.runs.results import Facts, against_start, read_scores, read_start
from tests.support import parity
from tests.support.paths import PARITY
from tests.support.training import dying_after_a_save

ROWS = ["--total-seq-len", 82, "--chunk-size", 32, "--rows-per-step", 4, "--ttt-keep", 1]


def command(name, data, start, folder, *flags):
    places = ["--target", parity.TARGET, "--data-path", data, "--save-path", folder]
    start = ["--from-pretrained", start] if start else []
    return [str(word) for word in (name, *places, *start, *ROWS, "--train-data-ratio", 0.75, *flags)]


def validations(run):
    return {line["step"]: line for line in read_metrics(run) if "validation_loss" in line}


def assert_same_drafter(export, other):
    np.testing.assert_equal(*(load_drafter(each, parity.TARGET) for each in (export, other)))


@pytest.fixture(scope="module")
def cycle(tmp_path_factory):
    head, rng = read_target_head(str(parity.TARGET)), np.random.default_rng(0)
    states = head.head.astype(np.float32) / head.final_norm  # Each makes its own token the teacher's best.
    best = np.flatnonzero((head.head @ head.head.T).argmax(1) == np.arange(160))
    known = np.isin(best, load_drafter(PARITY / "eagle3")[1]["draft_ids"])
    tokens, samples = np.concatenate([best[known][:9], best[~known][:3]]), []
    for length in rng.permutation(np.arange(20, 68)):
        ids = tokens[(rng.integers(12) + np.arange(length + 1)) % 12]
        aux = rng.normal(size=(length, 3, 40)).astype(np.float32)
        samples.append(Example(ids[:-1], np.arange(length) > 1, aux, states[ids[1:]]))
    return parity.write_store(tmp_path_factory.mktemp("cycle"), samples)


@pytest.fixture(scope="module")
def good(cycle, tmp_path_factory):
    job = tmp_path_factory.mktemp("good") / "job"
    flags = ["--train-lm-head", "--lr", 0.02, "--max-steps", 40, "--checkpoint-steps", 20]
    assert main(command("run", cycle, PARITY / "eagle3", job, *flags)) == 0
    return job


def test_a_fine_tune_is_measured_against_its_start(jaxdraft, cycle, good):
    run = good / "training"
    logged, verdict, facts = validations(run), against_start(run), Facts.of(run)
    assert list(logged) == list(read_scores(run)) == [0, 20, 40]
    assert verdict.start.acceptance_length == pytest.approx(logged[0]["validation_acceptance_length"])
    assert verdict.word == "better" and verdict.score.acceptance_length > 2
    assert [each.step for each in checkpoints_of(run)] == [20, 40]
    assert (facts.start, facts.samples) == (str(PARITY / "eagle3"), 36)
    assert facts.coverage == pytest.approx(0.75, abs=0.01)
    assert facts.trained_tokens == sum(line.get("tokens", 0) for line in read_metrics(run))

    flags = ["--train-lm-head", "--lr", 0.02, "--max-steps", 40]
    assert verdict.text() in jaxdraft(*command("train", cycle, PARITY / "eagle3", run, *flags)).err


def test_a_ruinous_rate_is_told_so_and_exports_its_start(jaxdraft, cycle, good, tmp_path):
    job, flags = tmp_path / "job", ["--train-lm-head", "--lr", 0.2, "--max-steps", 2, "--keep-checkpoints", 1]
    printed = jaxdraft(*command("run", cycle, good / "drafter", job, *flags, "--checkpoint-steps", 1))
    assert "is worse than the start" in printed.out and "The export is the start" in printed.out
    assert_same_drafter(job / "drafter", good / "drafter")

    jaxdraft("export", "--checkpoint", job, "--save-path", tmp_path / "by default")
    assert_same_drafter(tmp_path / "by default", good / "drafter")
    assert read_trained(job, "last").step == 2


@pytest.mark.slow
def test_a_fine_tune_that_diverges_keeps_only_its_start(jaxdraft, cycle, good, tmp_path):
    arguments = command("run", cycle, good / "drafter", tmp_path, "--train-lm-head", "--max-steps", 3)
    assert "worse than the start" in jaxdraft(*arguments, "--lr", 1e4, code=2).err
    assert [each.step for each in checkpoints_of(tmp_path / "training")] == [0]
    assert not (tmp_path / "drafter").exists()
    assert "is no different from the start" in jaxdraft(*arguments, "--lr", 1e-7).out


@pytest.mark.slow
def test_an_extended_vocabulary_loses_nothing_at_step_0_and_then_gains(jaxdraft, cycle, good, tmp_path):
    flags = ["--draft-vocab-size", 99, "--lr", 0.02, "--max-steps", 40]
    printed = jaxdraft(*command("train", cycle, good / "drafter", tmp_path, *flags)).err
    assert "covers 100.0% of the reply tokens" in printed and "is better than the start" in printed
    assert f"tokens cover {Facts.of(good / 'training').coverage:.1%}." in printed
    np.testing.assert_equal(read_scores(tmp_path)[0].counts, read_start(tmp_path).counts)
    assert read_start(tmp_path).acceptance_length > 2 and read_scores(tmp_path)[40].acceptance_length > 3.5


@pytest.mark.slow
def test_flags_that_spoil_the_start_do_not_flatter_the_fine_tune(jaxdraft, cycle, good, tmp_path):
    flags = ["--train-lm-head", "--norm-before-residual", "--rope-theta", 2, "--lr", 1e-5, "--max-steps", 1]
    printed = jaxdraft(*command("run", cycle, good / "drafter", tmp_path, *flags)).out
    assert read_scores(tmp_path / "training")[0].is_worse_than(read_start(tmp_path / "training"))
    assert "is worse than the start" in printed
    assert_same_drafter(tmp_path / "drafter", good / "drafter")


@pytest.mark.slow
def test_the_start_is_scored_once_however_the_run_is_stopped(jaxdraft, cycle, good, tmp_path, monkeypatch):
    flags = ["--train-lm-head", "--lr", 0.02, "--max-steps", 40, "--checkpoint-steps", 20]
    arguments = command("train", cycle, PARITY / "eagle3", tmp_path, *flags)
    for _ in range(2):  # before the validations of the steps 0 and 20
        with dying_after_a_save(monkeypatch):
            jaxdraft(*arguments, code=130)
    jaxdraft(*arguments, "--num-draft-tokens", 2)
    assert [line["step"] for line in read_metrics(tmp_path) if "validation_loss" in line] == [0, 20, 40]
    assert against_start(tmp_path).text() == against_start(good / "training").text()


@pytest.mark.slow
def test_a_continued_run_is_measured_against_the_run_before(jaxdraft, cycle, good, tmp_path):
    arguments = command(
        "train", cycle, None, tmp_path, "--continue-from", good, "--keep-batch", "--max-steps", 1
    )
    assert "Give it as --from-pretrained" in jaxdraft(*arguments, "--draft-vocab-size", 99, code=2).err
    assert "the start: an acceptance length" in jaxdraft(*arguments).err
    assert read_start(tmp_path).against(read_scores(good / "training")[40]).difference == 0


@pytest.mark.slow
def test_with_nothing_held_out_there_is_no_verdict(jaxdraft, cycle, tmp_path):
    flags = ["--train-lm-head", "--train-data-ratio", 1, "--max-steps", 1]
    assert "was not measured" in jaxdraft(*command("run", cycle, PARITY / "eagle3", tmp_path, *flags)).out
    assert (tmp_path / "drafter").exists()
