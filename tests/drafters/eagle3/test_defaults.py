"""Any target gives a default drafter that the engines load, or is refused before any work."""

import json

import numpy as np
import pytest
from transformers import LlamaConfig

from jaxdraft.config.drafter import HeadSettings
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.export.load import load_drafter
from jaxdraft.export.save import export_drafter
from jaxdraft.models.target import read_target_config
from tests.support import heads, prepared, tiny
from tests.support.paths import ROOT

REAL = ROOT.parent / "shared" / "models" / "configs"
REFUSED = {"DeepSeek-V4-Flash": "hc_mult", "Kimi-K3": "attn_res_block_size"}
WITHOUT_TAPS = {"DeciLMForCausalLM": ["vLLM", "SGLang"], "NemotronHForCausalLM": ["SGLang"]}


def write_config(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def default_drafter(folder):
    """With the engines' warnings. Both read its config through transformers."""
    target = read_target_config(str(folder))
    config = EAGLE3.new_config(HeadSettings(), target, target.boundaries(), 32000)
    read = LlamaConfig.from_dict(EAGLE3.adapter.config_json(config, target, "hf", "bfloat16", 3))
    assert (
        read.hidden_size % read.num_attention_heads
        == read.num_attention_heads % read.num_key_value_heads
        == 0
    )
    return config, EAGLE3.serving(config, target, "drafter", 3).warnings()


def assert_refused_before_any_work(jaxdraft, folder, target, reason):
    (folder / "chats.jsonl").write_text('{"prompt": "a", "response": "b"}\n')
    prepared.write_prepared(folder / "prepared", target, prepared.random_samples(2))
    data = {"plan": "prepared", "prepare": "chats.jsonl", "extract": "prepared", "run": "chats.jsonl"}
    for command, name in data.items():
        flags = "--target", target, "--data-path", folder / name, "--save-path", folder / "out"
        printed = jaxdraft(command, *flags, code=2).err
        assert reason in printed and "wrong distribution" in printed and not (folder / "out").exists()


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({}, (4, 2, 48)),
        ({"hidden_size": 40, "num_attention_heads": 3, "num_key_value_heads": 3}, (2, 2, 48)),
        ({"hidden_size": 80, "num_attention_heads": 24, "num_key_value_heads": 4}, (16, 4, 48)),
        ({"num_local_experts": 8}, (4, 2, 128)),
        ({"num_local_experts": 8, "intermediate_size": 112}, (4, 2, 112)),
        ({"num_experts": 8, "moe_intermediate_size": 8}, (4, 2, 48)),
        ({"num_experts": 8, "moe_intermediate_size": 8, "intermediate_size": 24}, (4, 2, 128)),
        ({"intermediate_size": None}, (4, 2, 128)),
        (
            {"num_hidden_layers": None, "layers_block_type": ["mamba", "moe", "attention", "moe"] * 2},
            (4, 2, 48),
        ),
        ({"hc_mult": 1, "final_logit_softcapping": None}, (4, 2, 48)),
    ],
)
def test_the_default_heads_and_width(tmp_path, changes, sizes):
    config, warnings = default_drafter(write_config(tmp_path / "target", tiny.CONFIG | changes))
    assert (config.layer.num_heads, config.layer.num_kv_heads, config.layer.intermediate_size) == sizes
    assert config.boundaries == (2, 4, 5) and not warnings


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (tiny.CONFIG | {"logits_scaling": 4.0}, "logits_scaling"),
        (tiny.CONFIG | {"hc_mult": 4}, "hc_mult"),
        ({"model_type": "vision", "text_config": tiny.CONFIG | {"attn_res_block_size": 2}}, "attn_res"),
        (tiny.CONFIG | {"model_type": "cohere2"}, "LayerNorm"),
    ],
)
def test_a_target_with_other_logits_is_refused_from_its_config(jaxdraft, tmp_path, config, reason):
    assert_refused_before_any_work(jaxdraft, tmp_path, write_config(tmp_path / "target", config), reason)


@pytest.mark.parametrize("folder", sorted(REAL.glob("*/")), ids=lambda folder: folder.name)
def test_real_targets(jaxdraft, tmp_path, folder):
    if reason := REFUSED.get(folder.name.partition("--")[2]):
        assert_refused_before_any_work(jaxdraft, tmp_path, folder, reason)
        return
    config, warnings = default_drafter(folder)
    engines = WITHOUT_TAPS.get(read_target_config(str(folder)).architectures[0], [])
    assert [warning.partition(":")[0] for warning in warnings] == [f"{e} would not start" for e in engines]
    assert config.layer.intermediate_size >= 2 * config.layer.hidden_size


def test_a_drafter_with_the_whole_vocabulary_may_have_maps_that_were_never_filled(tmp_path):
    config = heads.head(draft_vocab_size=160)
    export_drafter(config, heads.random_weights(config), heads.TARGET, tmp_path)
    stored, tensors = heads.read_files(tmp_path)
    heads.write_files(tmp_path, stored, tensors | {"d2t": np.zeros(160, int), "t2d": np.zeros(160, bool)})
    assert load_drafter(tmp_path)[1]["draft_ids"].tolist() == list(range(160))
