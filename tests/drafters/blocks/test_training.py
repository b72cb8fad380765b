"""Block drafters through the commands."""

import json
import shutil

import numpy as np
import pytest

from jaxdraft import load_drafter
from jaxdraft.cli.main import main
from jaxdraft.report.page import write_report
from jaxdraft.runs.checkpoint import read_trained
from jaxdraft.runs.folder import RUN
from tests.support import blocks, parity, tiny, training
from tests.support.paths import PARITY
from tests.support.training import assert_same_run, steps

DSPARK = [
    *("--speculator-type", "dspark", "--num-layers", 2, "--block-size", 4, "--markov-rank", 8),
    *("--sliding-window", 12, "--full-attention-indices", 1, "--chunk-size", 8),
]


def command(store, folder, *flags):
    rows = ["--total-seq-len", 82, "--rows-per-step", 4, "--max-anchors", 6, "--train-data-ratio", 1]
    paths = ["--target", parity.TARGET, "--data-path", store, "--save-path", folder]
    return ["train", *DSPARK, *rows, *paths, "--epochs", 2, "--lr", 0.01, *flags]


@pytest.fixture(scope="module")
def unbroken(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dspark")
    assert main([str(part) for part in command(store, folder)]) == 0
    return folder


@pytest.mark.slow
def test_an_epoch_has_its_budget_of_anchors_and_sees_every_token(unbroken, reference):
    assert sum(steps(unbroken, "supervised_tokens")) == sum(steps(reference, "supervised_tokens"))
    assert sum(steps(unbroken, "anchors")) == pytest.approx(6 * sum(steps(unbroken, "rows")), rel=0.05)
    assert all(line["confidence_loss"] > 0 and len(line["loss_per_step"]) == 4 for line in steps(unbroken))


def test_the_report_names_the_family_and_serves_the_whole_block(unbroken, tmp_path):
    page = write_report(unbroken, tmp_path).read_text()
    assert "DSpark drafter for" in page and "--speculative-num-draft-tokens 5" in page


def test_a_trained_output_layer_leaves_sglang_out_of_the_card_and_the_report(jaxdraft, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    manifest = RUN.read(run)
    RUN.write(run, manifest | {"settings": manifest["settings"] | {"train_lm_head": True}})
    jaxdraft("export", "--checkpoint", run, "--save-path", tmp_path / "out")
    for page in (write_report(run), tmp_path / "out" / "README.md"):
        assert "vllm serve" in page.read_text() and "sglang.launch_server" not in page.read_text()


@pytest.mark.slow
def test_a_run_resumes_exactly_and_one_device_equals_four(jaxdraft, store, unbroken, tmp_path):
    half = ["--max-steps", 3, "--scheduler-total-steps", len(steps(unbroken))]
    for name in ("four", "one"):
        jaxdraft(*command(store, tmp_path / name, *half))
    assert "Resuming after step 3" in jaxdraft(*command(store, tmp_path / "four")).err
    assert_same_run(tmp_path / "four", unbroken)
    training.finish(training.start(command(store, tmp_path / "one"), devices=1))
    assert_same_run(tmp_path / "one", unbroken, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "scion"])
def test_every_optimizer_fine_tunes_every_weight(jaxdraft, store, tmp_path, optimizer):
    start, paths = PARITY / "blocks" / "dspark", ["--data-path", store, "--save-path", tmp_path]
    flags = ["--total-seq-len", 82, "--chunk-size", 8, "--max-steps", 2, "--train-data-ratio", 1]
    jaxdraft(
        "train",
        "--target",
        parity.TARGET,
        "--from-pretrained",
        start,
        *paths,
        *flags,
        "--optimizer",
        optimizer,
    )
    before, after = blocks.load("dspark")[1], read_trained(tmp_path).weights
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    assert unchanged == {"embed_tokens.embedding", "lm_head.kernel", "draft_ids"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["dflash-dpace", "dspark-draft-vocab", "dflash2", "dflash2-speculators-default"]
)
def test_eval_takes_every_anchor_and_gives_speculators_loss(jaxdraft, case):
    flags = [
        part
        for n, value in blocks.loss_settings(case).items()
        for part in (f"--{n.replace('_', '-')}", value)
    ]
    paths = ["--drafter", PARITY / "blocks" / case, "--data-path", PARITY / "dumps" / "speculators-0.9"]
    printed = jaxdraft(
        "eval", "--target", parity.TARGET, *paths, *flags, "--total-seq-len", 82, "--max-anchors", 1, "--json"
    )
    found, expected = json.loads(printed.out), parity.expected(f"blocks/{case}")
    for name in ("loss", "confidence_loss", "selector_loss"):
        assert found.get(name, 0) == pytest.approx(expected.get(name, 0), rel=1e-5)
    assert found["supervised_per_step"] == expected["supervised_per_slot"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--speculator-type", "xpress"], "--speculator-type xpress is not supported"),
        (["--speculator-type", "dflash"], "DFlash has no Markov"),
        (["--per-position-loss-weight", "dpace"], "takes its weights from --loss-fn ce"),
        (["--mask-token-id", 160], "the target's ids end at 159"),
        (["--sliding-window", 3], "shorter than its block"),
        (["--num-layers", 1], "names layer 1, and the last is 0"),
        (["--num-draft-tokens", 5], "block drafts 4"),
        (["--markov-head-type", "rnn"], "only vanilla"),
        (["--block-size", 1, "--no-sample-from-anchor"], "drafts no token"),
        (["--from-pretrained", PARITY / "eagle3"], "--speculator-type is dspark, but"),
    ],
)
def test_settings_that_make_no_block_drafter_are_refused(jaxdraft, store, tmp_path, flags, cause):
    assert cause in jaxdraft(*command(store, tmp_path / "run", *flags), code=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        DSPARK,
        *(
            ["--speculator-type", name, "--num-layers", 1, "--block-size", 4]
            for name in ("dflash", "dflash2")
        ),
    ],
    ids=["dspark", "dflash", "dflash2"],
)
def test_an_overfitted_drafter_decodes_as_its_features_predict(jaxdraft, tmp_path, family):
    target, prompts, out = tiny.write_target(tmp_path / "target"), tmp_path / "prompts.txt", tmp_path / "out"
    prompts.write_text("Say one.\nSay two.\nSay three.\nSay four.\n")
    shared = ["--target", target, "--max-new-tokens", 32, "--total-seq-len", 128, "--chunk-size", 16]
    recipe = ["--max-steps", 30, "--lr", 0.02, "--train-data-ratio", 1, "--target-layer-ids", 1, 2, 3]
    exact = ["--hidden-states-dtype", "float32", "--export-dtype", "float32"]
    jaxdraft(
        "run",
        *shared,
        *family,
        *recipe,
        *exact,
        "--data-path",
        prompts,
        "--prompts",
        prompts,
        "--save-path",
        out,
    )
    decoded, measuring = (
        json.loads((out / "evaluation.json").read_text()),
        ["eval", *shared, "--drafter", out / "drafter", "--json"],
    )
    predicted = json.loads(jaxdraft(*measuring, "--data-path", out / "features").out)
    assert decoded["acceptance_length"] > 1.5 and predicted["exact"]
    assert predicted["num_drafts"] == decoded["num_drafts"]
    # A reply's last draft may run past its stored tokens, which the first guess cannot.
    assert predicted["accepted_per_position"][0] == decoded["accepted_per_position"][0]
    sampled = json.loads(jaxdraft(*measuring, "--prompts", prompts, "--temperature", 1).out)
    assert sampled["num_drafts"] > decoded["num_drafts"]
    assert load_drafter(out / "drafter").config.family == family[1]
