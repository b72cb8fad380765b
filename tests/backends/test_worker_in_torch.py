"""--target-python with real transformers, in JAXDRAFT_TORCH_PYTHON, and beside JAXDRAFT_VLLM_PYTHON."""

import json
import os
import shlex
import shutil
import socket
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxdraft import hub
from jaxdraft.backends import backend_for
from jaxdraft.backends.builtin import compute_examples
from jaxdraft.backends.transformers import backend as transformers
from jaxdraft.backends.transformers import protocol
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.config.target import Sampling
from jaxdraft.data.fingerprint import states_of
from jaxdraft.decode.sampling import _penalized, truncated
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import describe_target
from jaxdraft.models.target import load_target, read_target_head
from jaxdraft.storage.store import Store
from tests.support import tiny
from tests.support.chats import dialogue, write_lines
from tests.support.paths import ROOT
from tests.support.peers import QUIET_ON_A_CPU, peer
from tests.support.prepared import random_samples, write_prepared

PYTHON, VLLM = (os.environ.get(f"JAXDRAFT_{name}_PYTHON") for name in ("TORCH", "VLLM"))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="JAXDRAFT_TORCH_PYTHON is not set")]

POPULAR = ["qwen3_moe", "qwen3_5_text", "gpt_oss", "gemma4_text", "glm4_moe", "deepseek_v3"]
# Multimodal and tied; scaled after the head, and before it; one norm used twice; four streams.
ODD = ["gemma3", "granite", "minicpm3", "nanochat", "deepseek_v4"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    dialogue(*[f"Question {'?' * n}", "old", "And then?", "old"][: 2 + 2 * (n % 4 == 0)]) for n in range(16)
]
SAMPLES = random_samples(12, lengths=(20, 60))
PROMPTS = [(number, sample.token_ids.tolist()) for number, sample in enumerate(SAMPLES)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("models"), [*POPULAR, *ODD, "cohere"]
    peer("torch", "tiny_in_torch.py")(folder, *names)
    for name in names:
        tiny.write_tokenizer(folder / name)
    return folder


def opened(target, **changes):
    changes = {"target_python": PYTHON, "max_new_tokens": 16, "temperature": 0, "dtype": "float32"} | changes
    return backend_for(
        PrepareSettings(target=str(target), data_path="x", save_path="y", **changes), (2, 4, 5), True
    )


def replies(backend, prompts=PROMPTS, **changes):
    chat = SimpleNamespace(end_token_ids=[])
    written = backend.generate(replace(backend.settings, **changes), chat, iter(prompts), None)
    return sorted(written, key=lambda reply: reply.key)


def tokens(replies):
    return [reply.token_ids.tolist() for reply in replies]


def stored(folder):
    store = Store(folder)
    return list(
        store.read([(number, 0, length) for number, length in enumerate(store.index.lengths.tolist())])
    )


def best_tokens(head, last_states):
    return head.logits(head.normed(last_states, 1e-6)).argmax(-1)


@pytest.mark.parametrize("name", POPULAR)
def test_from_text_to_an_export(jaxdraft, models, tmp_path, name):
    target, job = models / name, tmp_path / "job"
    command = ["run", "--target", target, "--data-path", write_lines(tmp_path / "chats.jsonl", CHATS)]
    command += ["--save-path", job, "--regenerate", "--max-new-tokens", 24, "--temperature", 0, "--epochs", 1]
    command += ["--total-seq-len", 128, "--rows-per-step", 4, "--ttt-steps", 1, "--chunk-size", 32]
    command += ["--train-data-ratio", 1, "--dtype", "float32", "--hidden-states-dtype", "float32"]
    assert jaxdraft(*command, "--target-python", PYTHON).err.count("the teacher reproduces its logits") == 1
    assert (job / "drafter" / "model.safetensors").exists()

    measured, told = (
        read_target_head(str(target), Store(job / "features").info.head),
        read_target_head(str(target)),
    )
    for example in stored(job / "features"):
        replied = example.loss_mask[1:] & example.loss_mask[:-1]  # A store has no other last states.
        states = example.last_state[:-1][replied]
        np.testing.assert_array_equal(best_tokens(measured, states), example.token_ids[1:][replied])
        np.testing.assert_array_equal(*(head.logits(head.normed(states, 1e-6)) for head in (measured, told)))


@pytest.mark.parametrize("name", ODD)
def test_odd_heads_are_measured(models, name):
    with opened(models / name) as backend:
        measured, told = backend.measured_head(), describe_target(str(models / name)).head
        assert (measured.scale, measured.soft_cap) == (pytest.approx(told.scale, 1e-5), told.soft_cap)
        head = read_target_head(str(models / name), measured)
        for reply in replies(backend):
            states = reply.states[-len(reply.token_ids) - 1 : -1, -1]
            np.testing.assert_array_equal(best_tokens(head, states), reply.token_ids)


@pytest.mark.skipif(not VLLM, reason="JAXDRAFT_VLLM_PYTHON is not set")
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma4_text"])
def test_the_states_are_vllms(jaxdraft, models, tmp_path, name, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    target, variables = models / name, QUIET_ON_A_CPU | {"PYTHONPATH": ROOT / "tests/support/vllm_on_a_cpu"}
    server = [*(f"{key}={value}" for key, value in variables.items()), Path(VLLM).with_name("vllm"), "serve"]
    server += [target, "--port", port, "--dtype", "float32", "--enforce-eager"]
    data = write_prepared(tmp_path / "prepared", target, SAMPLES)
    command = ["run", "--target", target, "--data-path", data]
    command += ["--stop-after", "extract", "--dtype", "float32", "--hidden-states-dtype", "float32"]
    jaxdraft(*command, "--save-path", tmp_path / "served", "--server-command", shlex.join(map(str, server)))
    jaxdraft(*command, "--save-path", tmp_path / "ours", "--target-python", PYTHON)
    for ours, served in zip(
        *(stored(tmp_path / job / "features") for job in ("ours", "served")), strict=True
    ):
        np.testing.assert_allclose(states_of(ours), states_of(served), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not hub.is_at_hand(SMOL), reason=f"{SMOL} is not in the hub's cache")
def test_smollm2s_states_are_the_built_in_targets():
    """To 1e-4 of a state's largest value, since a few are huge."""
    with opened(SMOL) as backend:
        backend.boundaries = (0, 2, 15, 27)
        found = dict(backend.hidden_states(enumerate(SAMPLES[:4])))
    computed = compute_examples(load_target(SMOL, np.float32), SAMPLES[:4], backend.boundaries)
    for number, wanted in enumerate(map(states_of, computed)):
        errors = abs(states_of(found[number]) - wanted).max(-1) / abs(wanted).max(-1)
        assert errors.max() < 1e-4


def test_replies_are_the_built_in_targets_whatever_the_rounds(tmp_path, monkeypatch):
    """Top-k 1 leaves no chance, and lets the penalties decide."""
    target = tiny.write_target(tmp_path, eos_token_id=[2, *range(200, 205)])
    penalties = {"repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 0.7}
    sure = {"temperature": 1, "top_k": 1, **penalties}
    with opened(target) as worker, opened(target, target_python=None) as built_in:
        sampled = tokens(replies(worker, temperature=1))
        monkeypatch.setattr(transformers, "_FIRST_STEPS", 3)
        assert (
            sampled == tokens(replies(worker, temperature=1, generation_slots=5)) != tokens(replies(worker))
        )
        for sampling in ({}, sure):
            ours, theirs = (replies(backend, **sampling) for backend in (worker, built_in))
            assert tokens(ours) == tokens(theirs)
            assert [reply.finished for reply in ours] == [reply.finished for reply in theirs]
        assert {reply.finished for reply in ours} == {True, False}

        drawn = replies(worker, [(n, [5, 6]) for n in range(2000)], temperature=2, top_k=3, max_new_tokens=1)
    head = read_target_head(target)
    logits = head.logits(head.normed(drawn[0].states[1:2, -1], 1e-5))[0]
    shares = np.bincount(np.concatenate(tokens(drawn)), minlength=len(logits)) / len(drawn)
    np.testing.assert_allclose(shares, jax.nn.softmax(truncated(logits, Sampling(2, top_k=3))), atol=0.035)


def test_sampling_settings_mean_what_they_do_in_the_built_in_target():
    random, positions = np.random.default_rng(0), np.arange(12)
    logits, row = (
        (3 * random.normal(size=20)).astype(np.float32),
        random.integers(1, 20, 12) * (positions >= 3),
    )
    cases = [
        Sampling(0.7),
        Sampling(2, min_p=0.2),
        Sampling(2, top_p=0.8),
        Sampling(3, 0.05, 6, 0.7, 1.3, 0.5, 0.25),
    ]
    masks = (positions >= 3).tolist(), (positions >= 7).tolist()
    given = json.dumps([(logits.tolist(), row.tolist(), *masks, asdict(case)) for case in cases])
    found = json.loads(
        peer("torch", "sampling_in_torch.py")(Path(protocol.__file__).with_name("model.py"), given)
    )
    for case, shares in zip(cases, found, strict=True):
        wanted = jax.nn.softmax(truncated(_penalized(logits, row[3:], 4, 8, case), case))
        np.testing.assert_allclose(shares, wanted, atol=1e-6)


def test_a_layer_norm_and_missing_weights_are_refused(models, tmp_path):
    with pytest.raises(UserError, match="ends in a LayerNorm"), opened(models / "cohere") as backend:
        backend.probe()
    tensors = load_file(path := shutil.copytree(models / "granite", tmp_path / "cut") / "model.safetensors")
    save_file({key: each for key, each in tensors.items() if "3.mlp.up" not in key}, path, {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks 1 of the weights.*3.mlp.up"), opened(path.parent) as backend:
        backend.probe()


REMOTE_CODE = """
import torch, transformers
print("A model may print anything.")

class Config(transformers.LlamaConfig):
    model_type = "novel"

class Model(transformers.LlamaForCausalLM):
    config_class = Config

    def forward(self, input_ids, **options):
        torch.empty(2**60 * (input_ids.numel() > 70), dtype=torch.uint8)
        output = super().forward(input_ids, **options)
        output.logits = 4 * torch.tanh(output.logits / 8)
        return output
"""


def test_remote_code_that_hides_a_cap_and_runs_out_of_memory(jaxdraft, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    code = {"AutoConfig": "novel.Config", "AutoModelForCausalLM": "novel.Model"}
    target = tiny.write_target(tmp_path / "target", model_type="novel", auto_map=code)
    (tmp_path / "target" / "novel.py").write_text(REMOTE_CODE)
    command = ["extract", "--target", target, "--target-python", PYTHON, "--save-path", tmp_path / "store"]
    command += ["--data-path", write_prepared(tmp_path / "prepared", target, SAMPLES)]
    assert "give --trust-remote-code" in jaxdraft(*command, code=2).err
    assert "ran out of memory, so a batch now" in jaxdraft(*command, "--trust-remote-code").err
    head = Store(tmp_path / "store").info.head
    assert (head.scale, head.soft_cap) == (0.5, 4)
