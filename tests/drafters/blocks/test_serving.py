import dataclasses
import re

import pytest

from jaxdraft.drafters.blocks.family import DFLASH
from jaxdraft.errors import UserError
from tests.support import parity
from tests.support.block_heads import dflash, dflash2, dspark
from tests.support.heads import KIMI, TARGET, YARN

MIXED = {"windows": (8, None), "causal": (True, False)}


def named(architecture):
    return dataclasses.replace(TARGET, architectures=(architecture,))


@pytest.mark.parametrize(
    ("config", "target"),
    [
        (dflash(**MIXED), TARGET),
        (dspark(sample_from_anchor=False, rope=YARN, boundaries=(4,)), TARGET),
        (dspark(boundaries=(1, 30, 61)), KIMI),
        (dflash(), named("Qwen3ForCausalLM")),
        (dflash2(boundaries=(1, 30, 61)), KIMI),
        (dspark(), named("KimiLinearForCausalLM")),
    ],
)
def test_both_engines_serve_these(config, target):
    served = DFLASH.serving(config, target, "drafter", 3)
    assert served.warnings() == [] and list(served.commands()) == ["vLLM", "SGLang"]


@pytest.mark.parametrize(
    ("config", "target", "warning", "left"),
    [
        (dspark(draft_vocab_size=96), TARGET, "SGLang would not serve a draft vocabulary", ["vLLM"]),
        (dspark(markov_rank=0), TARGET, "SGLang would refuse DSpark without a Markov head", ["vLLM"]),
        (dflash2(selector_top_k=5), TARGET, "SGLang would crash on a --selector-top-k", ["vLLM"]),
        (
            dspark(),
            dataclasses.replace(TARGET, model_type="gemma4_text"),
            "SGLang would silently scale the emb",
            ["vLLM"],
        ),
        (dflash(boundaries=(0, 4)), TARGET, "SGLang would refuse boundary 0", ["vLLM"]),
        (dflash(boundaries=(2, 8)), TARGET, "SGLang would not tap boundary 8", ["vLLM"]),
        (dflash(hidden_size=24), TARGET, "SGLang would refuse a drafter whose hidden size", ["vLLM"]),
        (
            dflash(rope=dataclasses.replace(YARN, attention_factor=1.3)),
            TARGET,
            "SGLang would silently scale YaRN's",
            ["vLLM"],
        ),
        (dspark(), named("Qwen2ForCausalLM"), "SGLang would not start", ["vLLM"]),
        (dflash(), named("KimiLinearForCausalLM"), "SGLang would not start", ["vLLM"]),
        (dspark(), named("Glm4MoeLiteForCausalLM"), "vLLM would not start", ["SGLang"]),
        (
            dspark(**MIXED),
            dataclasses.replace(TARGET, windows=(16,) * 8),
            "vLLM would silently apply the target's sliding window",
            ["SGLang"],
        ),
    ],
)
def test_an_engine_that_would_misread_a_head_gets_a_warning_and_no_command(config, target, warning, left):
    served = DFLASH.serving(config, target, "drafter", 3)
    (given,) = served.warnings()
    assert re.match(warning, given) and list(served.commands()) == left


def test_only_a_later_vllm_serves_dflash_from_the_anchor():
    served = DFLASH.serving(dflash(sample_from_anchor=True), TARGET, "drafter", 3)
    sglang, old_vllm = served.warnings()
    assert re.match("SGLang would take .* the wrong slot", sglang) and "vLLM 0.32 would refuse" in old_vllm
    (command,) = served.commands().values()
    assert command.startswith("# This needs vLLM 0.36.") and '"num_speculative_tokens": 4' in command


def test_sglang_is_told_how_many_tokens_a_dspark_without_the_anchor_drafts():
    command = DFLASH.serving(dspark(sample_from_anchor=False), TARGET, "drafter", 3).commands()["SGLang"]
    assert "--speculative-num-draft-tokens 4" in command and "--speculative-dspark-block-size 3" in command


def test_in_speculators_format_sglang_loads_only_dspark():
    assert list(DFLASH.serving(dspark(), TARGET, "drafter", 3).commands("speculators")) == ["vLLM", "SGLang"]
    assert list(DFLASH.serving(dflash(), TARGET, "drafter", 3).commands("speculators")) == ["vLLM"]
    assert list(
        DFLASH.serving(dspark(draft_vocab_size=96), TARGET, "drafter", 3).commands("speculators")
    ) == ["vLLM"]


def test_speculators_format_cannot_tell_vllm_that_only_some_of_dflashs_layers_are_causal():
    served = DFLASH.serving(dflash(**MIXED), TARGET, "drafter", 3)
    (warning,) = served.warnings("speculators")
    assert "layers without a window causal too" in warning and not served.commands("speculators")
    assert DFLASH.serving(dspark(**MIXED), TARGET, "drafter", 3).warnings("speculators") == []


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--sample-from-anchor"], "from the wrong slot"),
        (["--draft-vocab-size", 96], "not serve a draft vocabulary"),
        (["--train-lm-head"], "replace the output layer"),
    ],
)
def test_the_warning_comes_before_training(flags, warning, jaxdraft, tmp_path, monkeypatch):
    def stop(*arguments):
        raise UserError("No step was taken.")

    monkeypatch.setattr("jaxdraft.train.spec.plan_schedule", stop)
    store = parity.write_store(tmp_path / "store", parity.examples())
    paths = ["--target", TARGET.name, "--data-path", store, "--save-path", tmp_path / "run"]
    printed = jaxdraft("train", *paths, "--speculator-type", "dflash", *flags, code=2).err
    assert warning in printed and "No step was taken." in printed
