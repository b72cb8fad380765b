"""The whole product on a tiny random target, whose replies a drafter can learn by heart."""

import json

import numpy as np
import pytest

from jaxdraft import timing
from jaxdraft.cli.main import main
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.export.load import load_drafter
from jaxdraft.models.target import load_target
from jaxdraft.storage.store import Store
from tests.support import tiny
from tests.support.parity import dense_logits
from tests.support.plain import speculate
from tests.support.training import steps


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    target, prompts = tiny.write_target(folder / "target"), folder / "prompts.txt"
    prompts.write_text(
        "".join(f"Say {word}.\n" for word in ["one", "two", "three", "four", "five", "six", "seven", "eight"])
    )
    shared = ["--target", target, "--max-new-tokens", 40, "--total-seq-len", 160, "--chunk-size", 64]
    recipe = [
        *("--draft-vocab-size", 96, "--sliding-window", 12, "--target-layer-ids", 1, 2, 3, "--train-lm-head"),
        *("--max-steps", 40, "--lr", 0.03, "--train-data-ratio", 1, "--hidden-states-dtype", "float32"),
    ]
    arguments = [
        "run",
        *shared,
        *recipe,
        "--data-path",
        prompts,
        "--prompts",
        prompts,
        "--save-path",
        folder / "out",
    ]
    arguments = [str(argument) for argument in arguments]
    with pytest.MonkeyPatch.context() as patch:
        # Every reply is generated, so no sample may pass through the target again.
        patch.setattr(
            "jaxdraft.jobs.extract._Extraction._fill", lambda *_: pytest.fail("extracted a second time")
        )
        assert main([*arguments, "--stop-after", "extract"]) == 0
    assert not (folder / "out" / "training").exists()
    assert main(arguments) == 0
    return {"out": folder / "out", "target": target, "shared": shared, "arguments": arguments}


def test_an_overfitted_drafter_decodes_as_its_features_predict(jaxdraft, run):
    out = run["out"]
    decoded = json.loads((out / "evaluation.json").read_text())
    flags = [*run["shared"], "--drafter", out / "drafter", "--data-path", out / "features", "--json"]
    predicted = json.loads(jaxdraft("eval", *flags).out)
    assert decoded["acceptance_length"] > 1.5
    assert predicted["exact"] and predicted["teacher_agreement"] == 1
    assert predicted["num_drafts"] == decoded["num_drafts"]
    # A last draft may run past the stored reply, which only its third token can.
    assert predicted["accepted_per_position"][:2] == decoded["accepted_per_position"][:2]
    assert 0 <= decoded["accepted_per_position"][2] - predicted["accepted_per_position"][2] <= 8
    assert f"{decoded['acceptance_length']:.2f}" in (out / "report.html").read_text()
    assert f"{decoded['acceptance_length']:.2f}" in (out / "drafter" / "README.md").read_text()


def test_the_report_has_the_stages_of_both_starts(run):
    stages = timing.seconds_by_stage([run["out"]])
    assert set(timing.STAGES) - stages.keys() == {"starting the server", "validating"}
    page = (run["out"] / "report.html").read_text()
    assert all(f"<th>{stage}</th>" in page for stage in stages) and "The likely limit" in page


def test_the_training_unroll_drafts_what_step_by_step_decoding_drafts(run):
    config, weights = load_drafter(run["out"] / "drafter")
    drafter = EAGLE3.module(
        config, {n: w if n == "draft_ids" else w.astype(np.float32) for n, w in weights.items()}
    )
    store = Store(run["out"] / "features")
    (example,) = store.read([(0, 0, store.index.lengths[0])])
    prompt = example.token_ids[: example.loss_mask.argmax()]
    target = load_target(run["target"], np.float32)
    (reply,) = speculate(target, drafter, [(0, prompt)], num_draft_tokens=3, max_new_tokens=40, slots=8)
    assert reply.token_ids.tolist() == example.token_ids[len(prompt) :].tolist()

    unrolled = weights["draft_ids"][
        np.stack([np.argmax(z, -1) for z in dense_logits(drafter, example, 3)], 1)
    ]
    for context, accepted, proposed in zip(
        reply.context_lengths, reply.accepted, reply.proposed, strict=True
    ):
        # The unroll is fed the true tokens, so the two agree up to the first wrong guess.
        comparable = min(accepted + 1, len(example.token_ids) - context + 1)
        assert proposed[:comparable].tolist() == unrolled[context - 2, :comparable].tolist()


def test_a_rerun_repeats_nothing(jaxdraft, run):
    before = (run["out"] / "training" / "metrics.jsonl").read_text()
    printed = jaxdraft(*run["arguments"])
    assert "complete already" in printed.err and "trained already" in printed.err
    assert (run["out"] / "training" / "metrics.jsonl").read_text() == before


@pytest.mark.slow
def test_online_and_stored_training_give_the_same_losses(jaxdraft, run, tmp_path):
    prepared, target = run["out"] / "prepared", ["--target", run["target"], "--target-layer-ids", 1, 2, 3]
    jaxdraft("extract", *target, "--data-path", prepared, "--save-path", tmp_path / "store")
    recipe = [*target, "--total-seq-len", 160, "--ttt-steps", 2, "--max-steps", 3, "--optimizer", "adamw"]
    jaxdraft("train", *recipe, "--data-path", tmp_path / "store", "--save-path", tmp_path / "stored")
    jaxdraft("train", *recipe, "--data-path", prepared, "--online", "--save-path", tmp_path / "online")
    assert steps(tmp_path / "online", "loss") == steps(tmp_path / "stored", "loss")
    refused = jaxdraft("train", *recipe, "--data-path", prepared, "--save-path", tmp_path / "x", code=2)
    assert "--online" in refused.err


@pytest.mark.slow
def test_a_whole_run_in_bfloat16_learns_exports_and_decodes(jaxdraft, run, tmp_path):
    flags = ["--dtype", "bfloat16", "--hidden-states-dtype", "int8", "--save-path", tmp_path]
    assert "in bfloat16" in jaxdraft(*run["arguments"], *flags).err
    losses = steps(tmp_path / "training", "loss")
    assert losses[-1] < losses[0] / 3
    assert json.loads((tmp_path / "evaluation.json").read_text())["acceptance_length"] > 1.5
    assert load_drafter(tmp_path / "drafter")[0] == load_drafter(run["out"] / "drafter")[0]
