import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from jaxdraft.backends import backend_for
from jaxdraft.backends.builtin import compute_examples
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.jobs.prepare import prepare
from jaxdraft.models.target import load_target
from jaxdraft.storage.prepared import open_prepared
from tests.support.chats import TEMPLATES, dialogue, replies, write_lines
from tests.support.paths import PARITY
from tests.support.standin import StandIn
from tests.support.tiny import CHATML, write_target, write_tokenizer


@pytest.fixture
def target(tmp_path):
    return write_target(tmp_path / "target")


def test_regenerated_samples_are_handed_over_with_the_states_that_extraction_gives(tmp_path, target):
    path = write_lines(tmp_path / "in.jsonl", [dialogue("Q1", "old", "Q2", "old"), "Q"])
    settings = PrepareSettings(
        target=target, data_path=path, save_path=tmp_path / "out", regenerate=True, max_new_tokens=4
    )
    handed = []
    with backend_for(settings, (2, 4, 5), reply_states=True) as backend:
        store = SimpleNamespace(open=backend.probe, add=handed.append)
        assert prepare(settings, backend, store)["replies_written"] == 3
    prepared = open_prepared(tmp_path / "out")
    extracted = compute_examples(load_target(target, np.float32), map(prepared.sample, range(2)), (2, 4, 5))
    for example, expected in zip(sorted(handed, key=lambda e: -len(e.token_ids)), extracted, strict=True):
        for name, value in vars(expected).items():
            np.testing.assert_allclose(getattr(example, name), value, atol=1e-4)


def test_without_replies_to_write_jax_is_not_loaded(tmp_path, target):
    path = write_lines(tmp_path / "in.jsonl", [{"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}])
    program = "import sys; from jaxdraft.cli.main import main; "
    program += "sys.exit(main(sys.argv[1:]) or 'jax' in sys.modules)"
    command = ["prepare", "--target", target, "--data-path", path, "--save-path", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", program, *command], check=True)


def test_the_templates_end_of_turn_stops_the_target_though_its_config_names_another(tmp_path, jaxdraft):
    target = write_target(tmp_path / "target", eos_token_id=0)
    command = ["prepare", "--target", target, "--data-path", write_lines(tmp_path / "in.jsonl", ["Q"])]
    printed = jaxdraft(*command, "--max-new-tokens", 4, "--save-path", tmp_path / "free")
    assert "cut short" in printed.err and "1 samples" in printed.out
    [(_, written)] = replies(open_prepared(tmp_path / "free").sample(0))

    # The same prompt, from a template that ends replies with the second token that the target wrote.
    tokenizer = json.loads((tmp_path / "target" / "tokenizer.json").read_text())
    end = next(token for token, number in tokenizer["model"]["vocab"].items() if number == written[1])
    write_tokenizer(
        tmp_path / "target",
        CHATML.replace("+ '<|im_end|>", "+ (end if loop.index == 2 else '<|im_end|>') + '"),
    )
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": written[1], "content": end})
    (tmp_path / "target" / "tokenizer.json").write_text(json.dumps(tokenizer))
    options = ["--chat-template-kwargs", json.dumps({"end": end}), "--max-new-tokens", 4]
    assert "cut short" not in jaxdraft(*command, *options, "--save-path", tmp_path / "stopped").err
    assert replies(open_prepared(tmp_path / "stopped").sample(0))[0][1] == written[:2]


def test_a_server_writes_the_replies(tmp_path, target, jaxdraft):
    path = write_lines(tmp_path / "in.jsonl", [{"turns": ["Q1", "Q2"]}])
    with StandIn() as server:
        server.models = [{"id": target}]
        jaxdraft(
            "prepare",
            "--target",
            target,
            "--data-path",
            path,
            "--save-path",
            tmp_path / "out",
            "--vllm-endpoint",
            server.endpoint,
        )
    assert [ids for _, ids in replies(open_prepared(tmp_path / "out").sample(0))] == [[7, 8, 2]] * 2


def test_the_sampling_is_used_and_recorded(tmp_path, target, jaxdraft):
    config = tmp_path / "target" / "generation_config.json"
    config.write_text(json.dumps({"temperature": 50, "top_k": 1}))
    command = ["prepare", "--target", target, "--data-path", write_lines(tmp_path / "in.jsonl", ["Q"])]

    def reply(name, *flags):
        jaxdraft(*command, "--max-new-tokens", 4, "--save-path", tmp_path / name, *flags)
        return replies(open_prepared(tmp_path / name).sample(0))

    greedy = reply("greedy", "--temperature", 0)
    assert reply("own") == greedy != reply("hot", "--top-k", 0)
    assert reply("own", "--temperature", 50, "--top-k", 1) == greedy
    config.write_text(json.dumps({"temperature": 50, "top_k": 2}))
    again = ["--max-new-tokens", 4, "--save-path", tmp_path / "own", "--generation-config", "auto"]
    assert "top_k was 1, and is now 2" in jaxdraft(*command, *again, code=2).err


def test_a_target_that_is_not_built_in_is_needed_only_for_missing_replies(tmp_path, jaxdraft):
    target = write_target(tmp_path / "target", model_type="kimi_k25")
    path = write_lines(tmp_path / "in.jsonl", [dialogue("Q", "A", "Q")])
    command = ["prepare", "--target", target, "--data-path", path, "--save-path", tmp_path / "out"]
    assert "--missing-replies drop" in jaxdraft(*command, code=2).err
    assert "dropped for want of a reply: 1" in jaxdraft(*command, "--missing-replies", "drop").err


def test_inspect_shows_conversations_as_prepare_stores_them(tmp_path, target, jaxdraft):
    (template := tmp_path / "qwen3.jinja").write_text(TEMPLATES["qwen3"])
    path = write_lines(tmp_path / "in.jsonl", [dialogue("Q1", "[red]A1\x1b", "Q2", "A2")])
    source = ["--target", target, "--chat-template", template, "--data-path", path]
    jaxdraft("prepare", *source, "--save-path", tmp_path / "out")
    shown = jaxdraft("inspect", *source).out
    assert (
        "assistant\n⟦<think>\n\n</think>\n\n[red]A1\\x1b<|im_end|>⟧" in shown and "line 1, sample 2" in shown
    )
    assert jaxdraft("inspect", "--data-path", tmp_path / "out").out == shown
    lines = jaxdraft("inspect", *source, "--json").out
    assert jaxdraft("inspect", "--data-path", tmp_path / "out", "--json").out == lines
    (tmp_path / "ids.jsonl").write_text(lines)
    assert jaxdraft("inspect", "--data-path", tmp_path / "ids.jsonl", "--json").out == lines


def test_inspect_shows_bare_prompts_and_needs_a_target_for_text(target, jaxdraft):
    assert "Give --target" in jaxdraft("inspect", "--data-path", "demo-prompts", code=2).err
    shown = jaxdraft("inspect", "--data-path", "demo-prompts", "--target", target, "--max-samples", 2).out
    assert shown.count("has the target go on") == shown.count(" 0 ⟦supervised⟧") == 2


@pytest.mark.parametrize("dump", ["speculators-0.3", "speculators-0.9", "specforge-0.2"])
def test_inspect_shows_a_dump_without_a_target(dump, jaxdraft):
    from safetensors.numpy import load_file

    expected = load_file(PARITY / "samples.safetensors")
    lines = jaxdraft("inspect", "--data-path", PARITY / "dumps" / dump, "--json").out.splitlines()
    assert [json.loads(line) for line in lines] == [
        {name: expected[f"{number}.{name}"].tolist() for name in ("token_ids", "loss_mask")}
        for number in range(5)
    ]
    assert f"{expected['0.token_ids'][0]} " in jaxdraft("inspect", "--data-path", PARITY / "dumps" / dump).out


def test_a_template_that_multiplies_the_tokens_is_warned_of(tmp_path, target, jaxdraft):
    (template := tmp_path / "qwen3.jinja").write_text(TEMPLATES["qwen3"])

    def warning(name, record, *options):
        paths = ["--data-path", write_lines(tmp_path / "in.jsonl", [record]), "--save-path", tmp_path / name]
        printed = jaxdraft("prepare", "--target", target, *paths, *options).err
        return "".join(line for line in printed.splitlines() if "rewrites earlier turns" in line)

    long = dialogue(*["Q", "A"] * 12)
    said = warning("long", long, "--chat-template", template)
    prepared = open_prepared(tmp_path / "long")
    once = prepared.index.lengths[-1] + sum(prepared.sample(n).loss_mask.sum() for n in range(11))
    assert f"{prepared.index.lengths.sum():,} tokens of about {once:,}," in said
    assert warning("long", long, "--chat-template", template) == said
    assert not warning("short", dialogue("Q", "A", "Q", "A"), "--chat-template", template)
    assert not warning("kept", long)


def test_a_target_whose_logits_cannot_be_taught_is_refused_before_any_work(tmp_path, jaxdraft):
    target = write_target(tmp_path / "target", hc_mult=4)
    paths = ["--data-path", tmp_path / "absent.jsonl", "--save-path", tmp_path / "out"]
    assert "hc_mult" in jaxdraft("prepare", "--target", target, *paths, code=2).err
    assert not (tmp_path / "out").exists()
