"""Small drafters in the layouts of the published ones for Kimi, Qwen3 and gpt-oss."""

import dataclasses

import numpy as np
import pytest

from jaxdraft.drafters.config import EMBEDDING
from jaxdraft.drafters.eagle3.hf import LAYER_IDS, read_boundaries
from jaxdraft.drafters.families import family_of
from jaxdraft.errors import UserError
from jaxdraft.export.load import load_drafter
from jaxdraft.models.hf_config import ConfigJson
from jaxdraft.ops.rope import Rope
from tests.support import block_heads, heads
from tests.support.block_heads import dflash, dspark
from tests.support.heads import KIMI, LATENT, TARGET, YARN, head, write_files

SIZES = {"hidden_size": 40, "intermediate_size": 72, "vocab_size": 160, "rms_norm_eps": 1e-5}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
UNSLIDING = {"sliding_window": None, "use_sliding_window": False, "max_window_layers": 36}
EAGLE = SIZES | HEADS | {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": 50000}
BLOCK = EAGLE | UNSLIDING | {"model_type": "qwen3", "num_hidden_layers": 2, "block_size": 4}
BLOCK = BLOCK | {"layer_types": ["full_attention"] * 2, "num_target_layers": 8}
INPUTS = {"mask_token_id": 157, "target_layer_ids": [1, 3, 4]}
MARKOV = {"markov_rank": 12, "markov_head_type": "vanilla"}
CONFIDENCE = {"enable_confidence_head": True, "confidence_head_with_markov": True}

STRETCH = {"factor": 16.0, "original_max_position_embeddings": 16, "beta_fast": 32.0, "beta_slow": 1.0}
KIMI_ROPE = {"rope_scaling": STRETCH | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}}
OSS_ROPE = {"rope_parameters": STRETCH | {"rope_type": "yarn", "rope_theta": 50000, "truncate": False}}
OSS_YARN = Rope(50000, "yarn", **STRETCH, truncate=False)
BIASES = {"qkv_bias": True, "output_bias": True}
MODELOPT = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}
MLA = SIZES | KIMI_ROPE | dataclasses.asdict(LATENT) | {"model_type": "kimi_k2", "num_hidden_layers": 1}
MLA |= {"num_attention_heads": 4, "num_key_value_heads": 4, "rope_theta": 50000, "draft_vocab_size": 160}
TORCHSPEC = {"_torchspec_version": "0.1.0", "draft_vocab_size": 160}

# By trainer and target: the architecture, the rest of config.json, and the drafter that they describe.
PUBLISHED = {
    "torchspec-kimi": (
        "LlamaForCausalLMEagle3",
        EAGLE | UNSLIDING | KIMI_ROPE | TORCHSPEC,
        head(rope=YARN, draft_vocab_size=160),
    ),
    "torchspec-kimi-mla-3.1": (
        "Eagle3DeepseekV2ForCausalLM",
        MLA | TORCHSPEC | {"fc_norm": True, "norm_output": True, "eagle_config": {LAYER_IDS: [2, 4, 5]}},
        head(rope=YARN, latent=LATENT, draft_vocab_size=160, fc_norm=True, norm_output=True),
    ),
    "modelopt-kimi-mla": (
        "Eagle3DeepseekV2ForCausalLM",
        MLA | {"n_routed_experts": 384, "eagle_config": MODELOPT | {LAYER_IDS: [1, 3, 4]}},
        head(rope=YARN, latent=LATENT, draft_vocab_size=160),
    ),
    "modelopt-gpt-oss-last-layers": (
        "LlamaForCausalLMEagle3",
        EAGLE | {"eagle_config": MODELOPT | {LAYER_IDS: [4, 6, 8], "norm_before_fc": True}},
        head(boundaries=(4, 6, 8), norm_before_fc=True, draft_vocab_size=160),
    ),
    "angelslim-qwen3": ("Eagle3LlamaForCausalLM", EAGLE | UNSLIDING | {"draft_vocab_size": 96}, head()),
    "speculators-gpt-oss": (
        "Eagle3Speculator",
        {"speculators_model_type": "eagle3", "transformer_layer_config": EAGLE | OSS_ROPE, LAYER_IDS: None}
        | {"draft_vocab_size": 96, "target_hidden_size": None}
        | {"norm_before_residual": True, "norm_before_fc": True},
        head(rope=OSS_YARN, norm_before_residual=True, norm_before_fc=True),
    ),
    "deepspec-qwen3-eagle3": (
        "Qwen3Eagle3Model",
        EAGLE | {"model_type": "qwen3", "target_layer_ids": [0, 1, 3, 4, 6], "ttt_length": 7},
        head(qk_norm=True, boundaries=(1, 2, 4, 5, 7), draft_vocab_size=160),
    ),
    "deepspec-qwen3-dspark": ("Qwen3DSparkModel", BLOCK | INPUTS | MARKOV | CONFIDENCE, dspark()),
    "deepspec-qwen3-dflash": (
        "Qwen3DSparkModel",
        BLOCK | INPUTS | {"markov_rank": 0, "enable_confidence_head": False},
        dspark(markov_rank=0, confidence_head=False, confidence_with_markov=False),
    ),
    "z-lab-kimi": ("DFlashDraftModel", BLOCK | KIMI_ROPE | {"dflash_config": INPUTS}, dflash(rope=YARN)),
    "z-lab-gpt-oss": (
        "DFlashDraftModel",
        BLOCK | OSS_ROPE | {"attention_bias": True, "dflash_config": INPUTS},
        dflash(rope=OSS_YARN, **BIASES),
    ),
    "specforge-dspark": (
        "DSparkDraftModel",
        BLOCK | {"dflash_config": INPUTS | MARKOV | CONFIDENCE | {"confidence_head_alpha": 1.0}},
        dspark(),
    ),
    "modelopt-dspark": (
        "Qwen3DSparkModel",
        BLOCK | {"dflash_config": INPUTS | MARKOV | {"shift_label": True, "use_confidence_head": False}},
        dspark(confidence_head=False, confidence_with_markov=False),
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_layout_is_read_as_it_was_trained(name, tmp_path, capsys):
    architecture, stored, config = PUBLISHED[name]
    weights = (heads if config.family == "eagle3" else block_heads).random_weights(config)
    tensors = family_of(config).adapter.to_hf(config, weights, "hf")[1]
    del tensors["embed_tokens.weight"], weights[EMBEDDING]
    write_files(tmp_path, stored | {"architectures": [architecture]}, tensors)

    loaded, found = load_drafter(tmp_path, TARGET.name)

    assert loaded == config
    np.testing.assert_equal({name: found[name] for name in weights}, weights)
    assert "SpecForge" not in capsys.readouterr().err


@pytest.mark.parametrize("trainer", [TORCHSPEC, {"eagle_config": MODELOPT}])
def test_a_known_trainers_default_layer_ids_are_the_default_boundaries(trainer, capsys):
    def read(ids):
        nested = trainer.get("eagle_config", {}) | {LAYER_IDS: ids}
        return read_boundaries(ConfigJson(trainer | {"eagle_config": nested}, "config"), KIMI, None)

    assert read([2, 30, 58]) == (2, 30, 58) and not capsys.readouterr().err
    assert read([1, 29, 57]) == (2, 30, 58) and "vLLM takes them for [1, 29, 57]" in capsys.readouterr().err
    with pytest.raises(UserError, match="Engines and trainers differ"):
        read([10, 30, 50])
