"""--target-python with no PyTorch: the protocol, the batches, the measured head and the failures."""

import json
import shlex
import shutil
import subprocess
import sys
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from jaxdraft.backends import backend_for
from jaxdraft.backends.transformers import backend as transformers
from jaxdraft.backends.transformers.worker import Worker
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.config.target import HeadConfig
from jaxdraft.models.target import read_target_head
from jaxdraft.runs.folder import RUN, TRAINING
from jaxdraft.runs.logs import read_metrics
from jaxdraft.storage.store import Store
from tests.support import parity, tiny, training, worker_standin
from tests.support.chats import dialogue, write_lines
from tests.support.prepared import random_samples, write_prepared
from tests.support.worker_standin import behave, logged

SAMPLES = random_samples(60, lengths=(6, 80))
PROMPTS = [(number, sample.token_ids.tolist()) for number, sample in enumerate(SAMPLES[:12])]
CONFIG = json.loads((parity.TARGET / "config.json").read_text())
TENSORS = load_file(parity.TARGET / "model.safetensors")
# No table has these names, and this family's table says that its gain is stored as it is.
ODD = {"embedding": "core.words.weight", "head": "core.unembed.weight", "norm": "core.last.weight"}
MEASURED = HeadConfig(0.5, 2.0, *ODD.values(), 1)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return worker_standin.write_python(tmp_path_factory.mktemp("a python"))


@pytest.fixture
def target(tmp_path):
    """No worker outlives a test."""
    yield (name := tiny.write_model(tmp_path / "target", CONFIG | {"model_type": "qwen3_moe"}, TENSORS))
    assert not [start for start in logged(name, "load") if is_alive(start["pid"])]


@pytest.fixture
def odd_target(target):
    tensors = {ODD[part]: TENSORS[worker_standin.USUAL[part]] for part in ODD}
    decoys = {"vision.norm.weight": np.ones(40, np.float32), "vision.table": np.ones((160, 40), np.float32)}
    tiny.write_model(Path(target), CONFIG | {"model_type": "qwen3_moe", "hc_mult": 4}, tensors | decoys)
    behave(target, **ODD, offset=1, scale=0.5, cap=2)
    return target


@pytest.fixture
def extract(tmp_path, target, python):
    data = write_prepared(tmp_path / "prepared", target, SAMPLES)
    paths = ["--data-path", data, "--save-path", tmp_path / "store", "--hidden-states-dtype", "float32"]
    return ["extract", "--target", target, *paths, "--target-python", python]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition):
    while not condition():
        time.sleep(0.02)


def opened(target, python, boundaries=(), **changes):
    settings = PrepareSettings(target=target, target_python=python, data_path="x", save_path="y", **changes)
    return backend_for(settings, boundaries, bool(boundaries))


def replies(target, python, prompts=PROMPTS, ends=(), boundaries=(), **changes):
    with opened(target, python, boundaries, **{"max_new_tokens": 12, "temperature": 1} | changes) as backend:
        written = backend.generate(backend.settings, SimpleNamespace(end_token_ids=ends), iter(prompts), None)
        return {reply.key: reply for reply in written}


def tokens(replies):
    return {key: reply.token_ids.tolist() for key, reply in replies.items()}


def assert_whole(folder, target):
    store, model = Store(folder), SimpleNamespace(weights=TENSORS, embedding="model.embed_tokens.weight")
    spans = [(number, 0, len(sample.token_ids)) for number, sample in enumerate(SAMPLES)]
    for sample, example in zip(SAMPLES, store.read(spans), strict=True):
        wanted = np.stack([worker_standin.Target.state(model, sample.token_ids, b) for b in (2, 4, 5, 8)], 1)
        np.testing.assert_allclose(example.aux_states, wanted[:, :3], rtol=1e-6)
        np.testing.assert_allclose(
            example.last_state[sample.loss_mask], wanted[sample.loss_mask, 3], rtol=1e-6
        )


def test_samples_of_like_lengths_share_a_batch(jaxdraft, extract, target, tmp_path):
    jaxdraft(*extract, "--target-gpus", 2, 3)
    assert_whole(tmp_path / "store", target)
    batches = logged(target, "states")
    assert len(batches) < len(SAMPLES) / 3 and all(sum(b) >= 15 / 16 * len(b) * max(b) for b in batches)
    assert "torch" not in sys.modules
    jaxdraft(*extract)
    assert [start["gpus"] for start in logged(target, "load")] == ["2,3"]


def test_several_threads_get_their_own_answers(target, python):
    def states(number):
        ((found, example),) = backend.hidden_states([(number, SAMPLES[number])])
        return found, len(example.last_state)

    with opened(target, python, (2,)) as backend, ThreadPoolExecutor(8) as threads:
        backend.probe()
        assert list(threads.map(states, range(60))) == [(n, len(s.token_ids)) for n, s in enumerate(SAMPLES)]


def test_batches_shrink_until_they_fit(jaxdraft, extract, target, tmp_path):
    behave(target, most_tokens=100)
    assert "ran out of memory, so a batch now has at most" in jaxdraft(*extract).err
    assert_whole(tmp_path / "store", target)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"most_tokens": 50}, ["ran out of memory in", "Tried to allocate 2.00 GiB", "more GPUs"]),
        ({"fault": "killed", "after": 5}, ["was killed (SIGKILL)"]),
        ({"fault": "exits", "after": 5}, ["ended with status 7", "Segmentation fault in a kernel"]),
        ({"fault": "raises", "after": 5}, ["KeyError: 'no such expert'"]),
    ],
)
def test_a_failure_has_its_cause_and_loses_no_sample(jaxdraft, extract, target, tmp_path, fault, said):
    behave(target, **fault)
    printed = jaxdraft(*extract, code=2).err
    assert all(part in printed for part in [*said, "What was extracted is kept"]) and "\x1b" not in printed
    before = logged(target, "states")
    done = sum(map(len, before[1 : fault.get("after")]))  # The first is the probe prompt.
    behave(target)
    jaxdraft(*extract)
    assert done > 5 and sum(map(len, logged(target, "states")[len(before) + 1 :])) == len(SAMPLES) - done
    assert_whole(tmp_path / "store", target)


def test_remote_code_needs_the_flag(jaxdraft, extract, target, tmp_path):
    behave(target, fault="remote code")
    assert "read the code and give --trust-remote-code" in jaxdraft(*extract, code=2).err
    assert not (tmp_path / "store").exists()
    jaxdraft(*extract, "--trust-remote-code")


def test_a_python_without_pytorch_sees_none_of_our_paths(jaxdraft, extract, tmp_path, monkeypatch):
    venv.create(tmp_path / "bare", symlinks=True)
    for name in ("torch", "transformers", "pickle", "runpy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for given in ("bare", "bare/bin/python"):
        printed = jaxdraft(*extract, "--target-python", given, code=2).err
        assert "cannot import torch or transformers" in printed
        assert f"{tmp_path}/bare/bin/python -m pip install torch" in printed


def test_what_is_no_python_is_refused(jaxdraft, extract):
    assert "not a program here" in jaxdraft(*extract, "--target-python", "/no/python", code=2).err
    assert "ended with status 1" in jaxdraft(*extract, "--target-python", shutil.which("false"), code=2).err
    assert "Give one" in jaxdraft(*extract, "--vllm-endpoint", "http://127.0.0.1:1", code=2).err


def test_a_busy_worker_ends_when_jaxdraft_is_killed(target, python):
    behave(target, fault="hangs")
    script = f"""from {Worker.__module__} import Worker
worker = Worker({str(python)!r})
worker.submit("load", name={target!r})
worker.submit("states", rows=[[1]], boundaries=[8]).result()"""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        wait_for(lambda: logged(target, "states") or process.poll() is not None)
        process.kill()
    wait_for(lambda: not is_alive(logged(target, "load")[0]["pid"]))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"centres": True}, "LayerNorm"),
        ({"bias": 0.1}, "not a product with a stored matrix"),
        ({"offset": 0.5}, "gain is not among its stored weights"),
        ({"power": 3}, "gives logits that differ"),
        ({"scale": float("nan")}, "not finite"),
        ({"fault": "not causal"}, "must be causal"),
    ],
)
def test_logits_that_the_teacher_lacks_are_refused_at_once(
    jaxdraft, extract, target, tmp_path, changes, reason
):
    behave(target, **changes)
    assert reason in jaxdraft(*extract, code=2).err
    assert not logged(target, "states") and not (tmp_path / "store").exists()


def test_a_store_keeps_the_measured_head_even_if_its_manifest_is_lost(
    jaxdraft, odd_target, extract, tmp_path
):
    assert "wrong distribution" in jaxdraft(*extract[:-2], code=2).err
    jaxdraft(*extract)
    (tmp_path / "store" / "manifest.json").write_text("{")
    jaxdraft(*extract)
    assert Store(tmp_path / "store").info.head == MEASURED and len(logged(odd_target, "load")) == 1
    for copy in (odd_target, str(parity.TARGET)):  # The second has the usual names.
        head = read_target_head(copy, MEASURED)
        np.testing.assert_array_equal(head.final_norm, TENSORS["model.norm.weight"] + 1)
        np.testing.assert_array_equal(head.head, TENSORS["lm_head.weight"])


@pytest.mark.slow
def test_later_commands_teach_by_the_measured_head(jaxdraft, odd_target, extract, python, tmp_path):
    """As they would for a target whose config says it all, and as training with no store does."""
    told = CONFIG | {"model_type": "gemma2", "final_logit_softcapping": 2, "logit_scale": 0.5}
    plain = tiny.write_model(tmp_path / "plain", told, TENSORS)
    jaxdraft(*extract, "--hidden-states-dtype", "bfloat16")
    store = Store(tmp_path / "store")
    examples = list(store.read([(n, 0, len(s.token_ids)) for n, s in enumerate(SAMPLES)]))

    def losses(name, data, target, *flags):
        said = jaxdraft(
            *training.command(data, tmp_path / name, "--target", target, "--max-steps", 2, *flags)
        ).err
        assert "does not know the model type" not in said
        return [line["loss"] for line in read_metrics(tmp_path / name) if "loss" in line]

    measured = losses("a", tmp_path / "store", odd_target)
    unmeasured = parity.write_store(tmp_path / "unmeasured", examples, "bfloat16")
    assert measured == losses("b", unmeasured, plain) != losses("c", unmeasured, parity.TARGET)
    assert measured == losses("d", tmp_path / "prepared", odd_target, "--online", "--target-python", python)
    assert RUN.read(tmp_path / "d")["target"]["head"] == vars(MEASURED)

    jaxdraft("export", "--checkpoint", tmp_path / "a", "--save-path", tmp_path / "drafter")
    evaluate = [
        "eval",
        "--drafter",
        tmp_path / "drafter",
        "--total-seq-len",
        82,
        "--chunk-size",
        32,
        "--json",
    ]
    found = jaxdraft(*evaluate, "--target", odd_target, "--data-path", tmp_path / "store").out
    assert found == jaxdraft(*evaluate, "--target", plain, "--data-path", unmeasured).out


@pytest.mark.slow
def test_rotation_frees_the_worker_for_each_turn(jaxdraft, odd_target, extract, python, tmp_path):
    flags = ["--target", odd_target, "--target-python", python, "--max-store-gib", 600_000 / 2**30]
    jaxdraft("run", *training.command(tmp_path / "prepared", tmp_path / "job", *flags, "--epochs", 1)[1:])
    assert len(logged(odd_target, "load")) == 2 and (tmp_path / "job" / "drafter" / "config.json").exists()
    assert RUN.read(tmp_path / "job" / TRAINING)["target"]["head"] == vars(MEASURED)


def test_a_sampled_reply_depends_on_the_seed_and_not_on_batches_or_rounds(target, python, monkeypatch):
    together = tokens(replies(target, python))
    assert (
        together != tokens(replies(target, python, seed=1)) and max(map(len, logged(target, "replies"))) > 4
    )
    monkeypatch.setattr(transformers, "_FIRST_STEPS", 2)
    behave(target, most_tokens=200)
    assert together == tokens(replies(target, python, PROMPTS[::-1], generation_slots=5))


def test_a_reply_ends_as_the_built_in_targets_does(target, python):
    context, free = CONFIG["max_position_embeddings"], tokens(replies(target, python))
    end = free[0][5]
    prompts = [*PROMPTS, (20, []), (21, [5] * context), (22, [5] * (context - 2))]
    found = replies(target, python, prompts, [end], (2, 4, 5))
    for key, prompt in PROMPTS:
        stops = [n for n, token in enumerate(free[key], 1) if token in (end, CONFIG["eos_token_id"])]
        assert found[key].token_ids.tolist() == free[key][: min(stops, default=12)]
        assert found[key].finished == bool(stops)
        assert found[key].states.shape == (len(prompt) + len(found[key].token_ids), 4, 40)
    assert [len(found[key].token_ids) for key in (20, 21, 22)] == [0, 0, 2]


def test_a_target_that_reads_its_padding_gets_none(target, python):
    behave(target, reads_padding=True)
    replies(target, python, [*PROMPTS, (12, PROMPTS[0][1])])
    assert all(len({*lengths}) == 1 for lengths in logged(target, "replies"))


@pytest.mark.parametrize("command", ["prepare", "extract", "run"])
def test_a_newcomer_gets_both_routes_as_commands(jaxdraft, python, tmp_path, monkeypatch, command):
    target = tiny.write_target(tmp_path / "my target", model_type="qwen3_moe")
    chats = write_lines(tmp_path / "chats.jsonl", [dialogue(f"Question {n}", "old") for n in range(4)])
    data = write_prepared(tmp_path / "prepared", target, SAMPLES) if command == "extract" else chats
    typed = [command, "--target", target, "--data-path", str(data), "--save-path", str(tmp_path / "out")]
    typed += [] if command == "extract" else ["--regenerate", "--max-new-tokens", "4"]
    typed += ["--stop-after", "extract"] * (command == "run")
    printed = jaxdraft(*typed, code=2).err
    in_torch, served = (
        shlex.split(line)[1:] for line in printed.splitlines() if line.startswith("jaxdraft ")
    )
    assert in_torch[:-2] == served[:-2] == typed and "pip install torch transformers" in printed
    if command == "run":
        assert served[-2] == "--server-command" and shlex.split(served[-1])[:3] == ["vllm", "serve", target]
    else:
        assert served[-2] == "--vllm-endpoint" and f"\nvllm serve '{target}'" in printed
        assert ("extract_hidden_states" in printed) == (command == "extract")

    monkeypatch.setenv("HOME", str(tmp_path))
    (installed := Path(in_torch[-1]).expanduser()).parent.mkdir(parents=True)
    installed.symlink_to(python)
    jaxdraft(*in_torch)
    assert len(logged(target, "load")) == 1


def test_no_server_is_offered_that_gives_no_states(jaxdraft, extract, target):
    tiny.write_model(
        Path(target), CONFIG | {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"]}, TENSORS
    )
    printed = jaxdraft(*extract[:-2], code=2).err
    assert (
        "--target-python" in printed
        and "hands out no hidden states" in printed
        and "vllm serve" not in printed
    )
