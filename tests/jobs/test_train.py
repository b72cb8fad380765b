import dataclasses
import itertools
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxdraft.export.load import load_drafter
from jaxdraft.runs.checkpoint import read_trained
from jaxdraft.runs.logs import read_metrics
from jaxdraft.storage.store import Store
from jaxdraft.train import memory
from tests.support import parity, training
from tests.support.paths import PARITY
from tests.support.training import assert_same_run, command, steps


def test_a_step_reports_the_loss_and_gradient_of_the_whole_batch(jaxdraft, tmp_path):
    """The five samples make two rows with uneven masks, so two of the four devices have no row."""
    store = parity.write_store(tmp_path / "store", parity.examples())
    jaxdraft(*command(store, tmp_path / "run"))
    (line,) = steps(tmp_path / "run")
    expected, gradients = parity.expected("eagle3"), parity.expected_gradients("eagle3")
    assert line["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert line["loss_per_step"] == pytest.approx(expected["loss_per_step"], rel=1e-5)
    assert line["gradient_norm"] == pytest.approx(
        sum((g**2).sum() for g in gradients.values()) ** 0.5, rel=1e-5
    )
    assert (line["step"], line["tokens"], line["supervised_tokens"]) == (1, 144, 53)


@pytest.mark.parametrize("dump", sorted(path.name for path in (PARITY / "dumps").iterdir()))
@pytest.mark.slow
def test_each_peers_dump_trains(jaxdraft, tmp_path, dump):
    jaxdraft(*command(PARITY / "dumps" / dump, tmp_path, "--epochs", 2))
    first, second = steps(tmp_path, "loss")
    assert second < first == pytest.approx(parity.expected("eagle3")["loss"], rel=1e-5)


def test_layer_ids_that_nothing_records_are_required(jaxdraft, tmp_path):
    paths = ["--data-path", PARITY / "dumps" / "speculators-0.9", "--save-path", tmp_path]
    assert "Give --target-layer-ids" in jaxdraft("train", "--target", parity.TARGET, *paths, code=2).err


def test_every_token_is_counted_once_an_epoch_and_the_loss_falls(reference, store):
    index = Store(store).index
    lines = steps(reference)
    first, second = ([line for line in lines if line["epoch"] == epoch] for epoch in (1, 2))
    for epoch in (first, second):
        # The long sample's first piece has 39 tokens and no target, so it is left out.
        assert sum(line["tokens"] for line in epoch) == (index.lengths - 1).sum() - 39
        supervised = index.spans[:, 2] - np.maximum(index.spans[:, 1], 1)
        assert sum(line["supervised_tokens"] for line in epoch) == supervised.sum()
    assert max(line["loss"] for line in second) < first[0]["loss"]
    assert all(line["step_seconds"] > 0 and line["useful_flops_per_second"] > 0 for line in lines)


@pytest.mark.slow
def test_one_device_that_accumulates_equals_four(reference, store, tmp_path):
    training.finish(training.start(command(store, tmp_path, "--epochs", 2), devices=1))
    assert_same_run(tmp_path, reference, 1e-5)


@pytest.mark.slow
def test_two_processes_equal_one(reference, store, tmp_path):
    training.on_two_hosts(command(store, tmp_path, "--epochs", 2, "--profile-steps", "2:2"))
    assert_same_run(tmp_path, reference, 1e-5)
    assert len(list(tmp_path.rglob("perfetto_trace.json.gz"))) == 2


def test_a_bfloat16_reduce_scatter_only_rounds_the_gradient(jaxdraft, reference, store, tmp_path):
    jaxdraft(*command(store, tmp_path, "--max-steps", 1, "--reduce-dtype", "bfloat16"))
    found, wanted = steps(tmp_path)[0], steps(reference)[0]
    assert found["loss"] == wanted["loss"]
    assert 0 < abs(found["gradient_norm"] / wanted["gradient_norm"] - 1) < 2e-3


@pytest.mark.slow
def test_a_second_start_finds_its_programs_compiled(store, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("JAXDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    flags = ["--max-steps", 1, "--ttt-steps", 1, "--optimizer", "adamw"]
    logs = [training.finish(training.start(command(store, tmp_path / run, *flags), 1)) for run in "ab"]
    assert ["cache hit for 'jit_accumulate'" in log for log in logs] == [False, True]
    assert list((tmp_path / "cache" / "programs").glob("jit_accumulate*"))


def test_a_step_takes_rows_until_it_has_its_tokens_and_nothing_compiles_twice(
    jaxdraft, store, tmp_path, caplog
):
    memory._programs.cache_clear()
    with jax.log_compiles():
        jaxdraft(*command(store, tmp_path, "--tokens-per-step", 200, "--max-steps", 5))
    lines = steps(tmp_path)
    assert len(lines) == 5 and len({line["rows"] for line in lines}) > 1
    for line, following in itertools.pairwise(lines):
        assert 200 <= line["supervised_tokens"] < 200 + 82 or following["epoch"] > line["epoch"]
    assert caplog.text.count("Finished XLA compilation of jit(accumulate)") == 1


def test_one_sample_a_row_is_named_as_the_cause_of_low_fill(jaxdraft, store, tmp_path):
    printed = jaxdraft(*command(store, tmp_path / "capped", "--batch-size", 1, "--max-steps", 1)).err
    assert "25 samples to train on" in printed and "25 rows an epoch" in printed
    assert "warning: fill is only" in printed and "--batch-size 1 caps" in printed
    short = parity.write_store(tmp_path / "short", parity.random_examples([21] * 16))
    printed = jaxdraft(*command(short, tmp_path / "full")).err
    assert "fill 97.6%" in printed and "fill is only" not in printed


def test_validation_logs_and_profile(jaxdraft, store, tmp_path):
    flags = ["--train-data-ratio", 0.8, "--max-steps", 7, "--checkpoint-steps", 1, "--keep-checkpoints", 2]
    run = tmp_path / "<b>run"
    printed = jaxdraft(*command(store, run, *flags, "--profile-steps", "2:3", "--logger", "tensorboard"))

    validations = [line for line in read_metrics(run) if "validation_loss" in line]
    assert [line["step"] for line in validations] == [0, *steps(run, "step")] == list(range(8))
    best = max(validations, key=lambda line: (line["validation_acceptance_length"], -line["validation_loss"]))
    assert {int(path.name) for path in (run / "checkpoints").iterdir()} == {6, 7, best["step"]}
    assert read_trained(run, "best").step == best["step"]
    assert "estimated acceptance length" in printed.err

    shares = json.loads((run / "profile" / "summary.json").read_text())
    assert {"anchors: attention", "anchors: mlp", "context: fc", "orthogonalize"} <= shares.keys()
    assert sum(shares.values()) == pytest.approx(1) and "anchors: mlp" in printed.err
    (trace,) = run.rglob("*.xplane.pb")
    events = [
        e
        for plane in jax.profiler.ProfileData.from_file(str(trace)).planes
        for line in plane.lines
        for e in line.events
    ]
    assert sorted(int(dict(event.stats)["step_num"]) for event in events if event.name == "train") == [2, 3]
    assert list(run.rglob("perfetto_trace.json.gz"))
    assert b"validation_loss" in next((run / "tensorboard").iterdir()).read_bytes()

    page = (run / "report.html").read_text()
    assert "&lt;b&gt;run" in page and "<b>run" not in page
    largest = max(shares, key=shares.get)  # The page leaves out small shares, which vary with the load.
    assert all(part in page for part in ("draft token 3", largest, "vllm serve", "total_seq_len"))
    assert "src=" not in page and "href=" not in page


def test_a_warm_start_keeps_the_drafters_vocabulary(reference):
    """The store's tokens are uniformly random, so counting them would give another."""
    _, weights = load_drafter(PARITY / "eagle3")
    trained = read_trained(reference).weights
    for name in ("draft_ids", "embed_tokens.embedding"):
        assert np.array_equal(trained[name], weights[name])
    assert not np.array_equal(trained["lm_head.kernel"], weights["lm_head.kernel"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-layers", 2], "--num-layers is 2, but"),
        (["--fc-norm"], "--fc-norm is True, but"),
        (["--loss-fn", "kl"], "--loss-fn must be one of kl_div"),
        (["--total-seq-len", 2], "--total-seq-len must be at least --ttt-steps"),
        (["--process-id", 1], "Several processes need --coordinator-address"),
    ],
)
def test_a_refusal_leaves_no_folder(jaxdraft, store, tmp_path, flags, message):
    assert message in jaxdraft(*command(store, tmp_path / "run", *flags), code=2).err
    assert not (tmp_path / "run").exists()


def test_samples_with_nan_are_skipped_and_listed_up_to_a_share(jaxdraft, tmp_path):
    dump = shutil.copytree(PARITY / "dumps" / "speculators-0.9", tmp_path / "dump")
    path = dump / "hidden_states" / "hs_1.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"hidden_states": np.nan * tensors["hidden_states"]}, path)
    printed = jaxdraft(*command(dump, tmp_path / "run", "--max-bad-share", 0.2)).err
    assert "hs_1.safetensors: its hidden states hold NaN" in printed and "skipped 1 of 5 samples" in printed
    (line,) = steps(tmp_path / "run")
    assert line["supervised_tokens"] == 53 - parity.examples()[1].loss_mask[1:].sum() and line["loss"] > 0
    assert "1 of 5 samples are unusable" in jaxdraft(*command(dump, tmp_path / "strict"), code=2).err


def test_the_profiler_port_is_open_for_as_long_as_the_run(jaxdraft, store, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("jax.profiler.start_server", lambda port: calls.append(port) or object())
    monkeypatch.setattr("jax.profiler.stop_server", lambda: calls.append(len(steps(tmp_path))))
    jaxdraft(*command(store, tmp_path, "--max-steps", 2, "--profiler-port", 9999))
    assert calls == [9999, 2]


def test_data_without_a_supervised_token_is_an_error(jaxdraft, tmp_path):
    samples = parity.random_examples([9, 12])
    for sample in samples:
        sample.loss_mask[1:] = False
    store = parity.write_store(tmp_path / "store", samples)
    assert "has a supervised token" in jaxdraft(*command(store, tmp_path / "run"), code=2).err


def test_a_step_that_does_not_fit_is_refused_before_it_runs(jaxdraft, store, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdraft.train.trainer.free_device_bytes", lambda: 100_000)
    printed = jaxdraft(*command(store, tmp_path / "run"), code=2).err
    assert "If a server still holds the GPUs" in printed and "--draft-vocab-size" in printed
    assert not (tmp_path / "run").exists()


def test_validation_that_does_not_fit_is_refused_before_step_1(jaxdraft, store, tmp_path, monkeypatch):
    fit = memory.compile_step
    monkeypatch.setattr(memory, "compile_step", lambda *a: dataclasses.replace(fit(*a), peak_bytes=0))
    monkeypatch.setattr("jaxdraft.train.trainer.free_device_bytes", lambda: 100_000)
    printed = jaxdraft(*command(store, tmp_path / "run", "--train-data-ratio", 0.8), code=2).err
    assert "Validation needs" in printed and not (tmp_path / "run").exists()
