import contextlib
import json
import re
import subprocess
import sys

import grain
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdraft
from jaxdraft.api import from_keywords
from jaxdraft.config.commands import RunSettings
from jaxdraft.models.layers import weights_of
from tests.support import parity, tiny, training
from tests.support.paths import PARITY, ROOT


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """The names that the manual's examples leave, run in their order on a tiny target."""
    folder, names = tmp_path_factory.mktemp("manual"), {}
    tiny.write_target(folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    with contextlib.chdir(folder):
        for page in ("python.md", "drafters.md"):
            for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
                exec(example, names)
        yield names


@pytest.mark.slow
def test_the_manuals_pipeline_runs(manual):
    figures = manual["figures"]
    # A reply's first token needs no draft, each later pass gains its accepted tokens and one more, and only
    # a last draft can reach past the 32nd token.
    assert figures["num_prompts"] == 2
    assert 2 * 31 <= round(figures["num_drafts"] * figures["acceptance_length"]) <= 2 * (31 + 3)
    assert (manual["drafter"] / "model.safetensors").is_file()
    assert "row fill" in (manual["run"] / "report.html").read_text()
    again = {"target": manual["target"], "data_path": manual["features"], "save_path": "all"}
    assert jaxdraft.run_pipeline(**again, stop_after="extract") == manual["features"]


def test_the_manuals_building_blocks_agree_with_each_other(manual):
    module, logits = manual["module"], manual["logits"]
    assert isinstance(module, nnx.Module) and isinstance(manual["rows"], grain.MapDataset)
    assert np.array_equal(manual["weights"]["fc.kernel"], module.fc.kernel[...])
    by_hand = manual["unroll"](module, manual["token_ids"], manual["aux_states"], 3)
    np.testing.assert_allclose(by_hand, logits, atol=1e-4)
    exported = jaxdraft.load_drafter(manual["drafter"])
    assert np.array_equal(exported.fc.kernel[...], module.fc.kernel[...].astype("bfloat16"))
    losses = training.steps(manual["custom"], "loss")
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("case", ["sliding-window", "two-layers"])
def test_a_loaded_drafter_unrolls_as_the_reference_does(case):
    module, sample = jaxdraft.load_drafter(PARITY / case, parity.TARGET), parity.examples()[0]
    logits = nnx.jit(lambda module: module(sample.token_ids[1:], sample.aux_states[:-1]))(module)
    for step, wanted in enumerate(jax.jit(lambda: parity.dense_logits(module, sample, 3))()):
        np.testing.assert_allclose(logits[step, : 36 - step], wanted[: 36 - step], atol=1e-4)


def test_rows_hold_every_sample_once_and_shifted():
    rows = jaxdraft.open_rows(PARITY / "dumps" / "speculators-0.9", total_seq_len=82)
    found = [
        row["token_ids"][row["segment_ids"] == segment].tolist()
        for row in rows
        for segment in range(1, row["segment_ids"].max() + 1)
    ]
    assert sorted(found) == sorted(sample.token_ids[1:].tolist() for sample in parity.examples())
    assert rows.batch(2)[0]["aux_states"].shape == (2, 82, 3, 40)


def train_on_parity(folder, **settings):
    shared = {"target": parity.TARGET, "from_pretrained": PARITY / "eagle3", "train_lm_head": True}
    shared |= {"total_seq_len": 82, "chunk_size": 32, "train_data_ratio": 1, "ttt_keep": 1}
    shared |= {} if "max_steps" in settings else {"epochs": 1}
    return jaxdraft.train_drafter(
        data_path=PARITY / "dumps" / "speculators-0.9", save_path=folder, **shared | settings
    )


def test_a_users_loss_and_optimizer_are_the_ones_that_train(tmp_path):
    def twice_the_kl(logits, teacher_logits):
        return 2 * optax.losses.kl_divergence(jax.nn.log_softmax(logits), jax.nn.softmax(teacher_logits))

    run = train_on_parity(tmp_path, loss_fn=twice_the_kl, optimizer=optax.sgd(0.25))
    (line,) = training.steps(run)
    assert line["loss"] == pytest.approx(2 * parity.expected("eagle3")["loss"], rel=1e-5) and "lr" not in line
    before, after = (
        weights_of(jaxdraft.load_drafter(path, parity.TARGET)) for path in (PARITY / "eagle3", run)
    )
    for name, gradient in parity.expected_gradients("eagle3").items():
        np.testing.assert_allclose(before[name] - after[name], gradient / 2, atol=1e-5, err_msg=name)
    with pytest.raises(jaxdraft.UserError, match="optimizer was custom"):
        train_on_parity(tmp_path)
    with pytest.raises(jaxdraft.UserError, match="one loss a position"):
        train_on_parity(tmp_path / "mean", loss_fn=lambda logits, _: logits.mean())


@pytest.mark.slow
def test_a_users_optimizer_resumes_with_its_counts_and_its_random_key(tmp_path):
    chain = optax.chain(optax.add_noise(1e-3, 0.5, 0), optax.adam(optax.linear_schedule(1e-2, 0, 4)))
    train_on_parity(tmp_path / "whole", optimizer=chain, max_steps=3)
    for steps in (1, 3):
        train_on_parity(tmp_path / "parts", optimizer=chain, max_steps=steps)
    training.assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_json_settings_take_dictionaries():
    given = {
        "loss_fn": {"ce": 0.1, "tv": 0.9},
        "rope_scaling": {"factor": 2.0},
        "chat_template_kwargs": {"a": [1]},
    }
    settings = from_keywords(RunSettings, "smollm2-135m", given)
    assert {name: json.loads(getattr(settings, name)) for name in given} == given


def test_keywords_beat_the_config(tmp_path):
    config = tmp_path / "rule.yaml"
    config.write_text(
        "base_tokens: 1000\nbase_tokens_per_step: 100\nbase_lr: 0.2\ntokens: 1\ntarget: unused\n"
    )
    assert jaxdraft.scale_batch(config, tokens=8000) == {"tokens_per_step": 400, "lr": 0.1, "steps": 20}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epoch": 2}, "no setting epoch for this job. Did you mean epochs?"),
        ({"total_seq_len": 8, "max_seq_len": 9}, "total_seq_len is set twice"),
        ({"epochs": 1.5}, "--epochs must be a whole number"),
        ({"ttt_steps": 0}, "--ttt-steps must be at least 1"),
    ],
)
def test_a_bad_keyword_is_named(keywords, message):
    with pytest.raises(jaxdraft.UserError, match=message):
        jaxdraft.train_drafter(target="T", data_path="in", save_path="out", **keywords)


def test_the_manual_lists_every_public_name():
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in jaxdraft.__all__ if f"{name}`" not in page] == []


def test_importing_and_asking_for_help_load_nothing_heavy():
    script = """
import contextlib, sys, jaxdraft.cli.main
with contextlib.suppress(SystemExit):
    jaxdraft.cli.main.main(["train", "--help"])
sys.exit(str({"jax", "numpy", "transformers", "huggingface_hub"} & set(sys.modules)))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert "--tokens-per-step" in ended.stdout and ended.stderr == "set()\n"
