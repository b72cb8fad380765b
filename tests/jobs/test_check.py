"""What `run` and `plan` refuse before the target does any work."""

import json
import shutil

import jax
import pytest

from jaxdraft.config.training import TrainSettings
from jaxdraft.errors import UserError
from jaxdraft.pipeline import check
from jaxdraft.train import memory
from tests.support import parity, tiny
from tests.support.paths import PARITY
from tests.support.served import Served

LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
}


@pytest.fixture
def job(tmp_path, monkeypatch):
    """The flags of a run whose server would write every reply."""
    monkeypatch.chdir(tmp_path)
    tiny.write_target(tmp_path / "target")
    tiny.write_target(tmp_path / "latent", model_type="deepseek_v3", **LATENT)
    (tmp_path / "prompts.txt").write_text("".join(f"{number} is how many?\n" for number in range(600)))
    (tmp_path / "replies.jsonl").write_text(json.dumps({"token_ids": [3, 4], "loss_mask": [1, 1]}))
    served = Served(tmp_path)
    flags = ["--target", "target", "--server-command", served.command(), "--vllm-endpoint", served.endpoint]
    yield [*flags, "--total-seq-len", 82, "--regenerate", "--save-path", "out"]
    assert not served.starts() and not list(tmp_path.glob("out/*/manifest.json"))


@pytest.mark.parametrize("command", [["run", "--data-path", "prompts.txt"], ["plan", "--samples", 100]])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompts", "mistyped.jsonl"], "There is no file or folder mistyped.jsonl"),
        (["--prompts", "replies.jsonl"], "it starts with a reply"),
        (["--target", "latent", "--prompts", "prompts.txt"], "--prompts needs the built-in target"),
        (["--target", "latent", "--draft-arch", "mla", "--format", "speculators"], "has no MLA"),
        (["--from-pretrained", "./mistyped", "--target-layer-ids", 2, 4, 5], "mistyped"),
        (["--from-pretrained", PARITY / "eagle3", "--target-layer-ids", 2, 4, 5], "40"),
        (["--loss-fn", "mistyped"], "--loss-fn must be"),
        (["--bst-base", "mistyped"], "mistyped"),
        (["--d2t-path", "mistyped.npy"], "mistyped.npy"),
        (["--server-command", "./mistyped serve"], "not a program"),
    ],
)
def test_a_mistake_for_a_later_stage_is_refused_at_once(jaxdraft, job, command, flags, cause):
    assert cause in jaxdraft(*command, *job, *flags, code=2).err


def test_a_folder_that_the_export_would_refuse_is_refused_at_once(jaxdraft, job, tmp_path):
    jaxdraft("run", "--data-path", "prompts.txt", *job, "--loss-fn", "mistyped", code=2)
    (tmp_path / "out" / "drafter").mkdir()
    (tmp_path / "out" / "drafter" / "notes.txt").touch()
    assert "drafter holds files" in jaxdraft("run", "--data-path", "prompts.txt", *job, code=2).err


@pytest.mark.parametrize(
    ("free", "flags", "cause"),
    [
        (1_000, [], "needs at least"),
        (2_000_000, [], "MB for features"),
        (2_000_000, ["--max-store-gib", 1], "MB for features"),
        (2_000_000, ["--max-store-gib", 0.001], "the step was reached"),
        (2_000_000, ["--max-samples", 100], "the step was reached"),
        (8_000_000, [], "the step was reached"),
    ],
)
def test_the_disk_must_hold_the_features_of_the_prompts(jaxdraft, job, monkeypatch, free, flags, cause):
    """600 prompts have about 20,000 tokens of 192 bytes."""

    def reached(*_):
        raise UserError("the step was reached")

    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr("jaxdraft.pipeline.check.call_in_worker", reached)
    assert cause in jaxdraft("run", "--data-path", "prompts.txt", *job, *flags, code=2).err


@pytest.mark.slow
def test_the_trial_has_a_process_of_its_own_and_reads_the_targets_weights(jaxdraft, job, tmp_path):
    tensors = tiny.random_tensors()
    tensors["lm_head.weight"][:] = float("nan")
    tiny.write_model(tmp_path / "target", tiny.CONFIG, tensors)
    refused = jaxdraft("run", "--data-path", "prompts.txt", *job, "--ttt-steps", 1, code=2).err
    assert "trial of the training step failed" in refused and "not finite" in refused


def test_the_trial_passes_a_sound_step_and_names_a_fault_of_the_devices(tmp_path, monkeypatch):
    shape = {"from_pretrained": PARITY / "eagle3", "train_lm_head": True, "total_seq_len": 82, "ttt_keep": 1}
    settings = TrainSettings(
        target=parity.TARGET, data_path="none", save_path=tmp_path / "run", chunk_size=32, **shape
    )
    check.try_step(settings)
    assert not settings.save_path.exists()
    with monkeypatch.context() as patch, pytest.raises(UserError, match="The step needs"):
        patch.setattr("jaxdraft.train.trainer.free_device_bytes", lambda: 1000)
        check.try_step(settings)

    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

    monkeypatch.setattr(memory, "compile_to_fit", exhausted)
    with pytest.raises(UserError, match="out of memory"):
        check.try_step(settings)
