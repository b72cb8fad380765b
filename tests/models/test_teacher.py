import ml_dtypes
import numpy as np
import pytest

from jaxdraft.config.target import HeadConfig
from jaxdraft.errors import UserError
from jaxdraft.models.target import read_target_config, read_target_head
from jaxdraft.ops.rope import Rope
from tests.support.tiny import CONFIG, random_tensors, recorded, write_model

TENSORS = random_tensors()
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
HEADLESS = {name: tensor for name, tensor in TENSORS.items() if name != HEAD}


@pytest.mark.parametrize("family", ["gemma", "gemma3_text", "granite", "phi3"])
def test_the_ends_give_transformers_logits(tmp_path, family, capsys):
    config, tensors = recorded(f"ends-{family}")
    ends, state = read_target_head(write_model(tmp_path, config, tensors)), tensors["last_state"]
    np.testing.assert_allclose(
        ends.logits(ends.normed(state, config["rms_norm_eps"])), tensors["logits"], atol=1e-6
    )
    assert not capsys.readouterr().err


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_target_needs_only_the_shards_of_its_ends(tmp_path, prefix):
    text = CONFIG | {"model_type": "kimi_k2", "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    config = {"model_type": "kimi_k25", "text_config": text, "quantization_config": {"format": "int4"}}
    tensors = {"vision_tower.norm.weight": TENSORS[NORM] + 1}
    for name, tensor in TENSORS.items():
        tensors["language_model." + name if name == HEAD else name.replace("model.", prefix)] = tensor
    name = write_model(tmp_path, config, tensors, shards=3)
    (tmp_path / "model-1.safetensors").unlink()
    ends = read_target_head(name)
    for read, key in ((ends.embedding, EMBEDDING), (ends.head, HEAD), (ends.final_norm, NORM)):
        np.testing.assert_array_equal(read, TENSORS[key])
    target = read_target_config(name)
    assert (target.num_layers, target.layer.hidden_size, target.layer.rope) == (8, 32, Rope(10000.0))


def test_a_tied_head_is_the_embedding_whether_or_not_the_config_says_so(tmp_path):
    silent = {key: value for key, value in CONFIG.items() if key != "tie_word_embeddings"}
    for config in (silent, silent | {"tie_word_embeddings": True}):
        ends = read_target_head(write_model(tmp_path, config, HEADLESS))
        np.testing.assert_array_equal(ends.head, TENSORS[EMBEDDING])
    np.testing.assert_array_equal(
        read_target_head(write_model(tmp_path, silent, TENSORS)).head, TENSORS[HEAD]
    )


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({}, {}, "lm_head.weight, and has none"),
        ({}, {HEAD: TENSORS[HEAD].astype(np.int8)}, "quantized"),
        ({}, {HEAD: TENSORS[HEAD].astype(ml_dtypes.float8_e4m3fn)}, "quantized"),
        ({}, {HEAD: TENSORS[HEAD], "lm_head.weight_scale": np.ones(1)}, "quantized"),
        ({}, {"lm_head.qweight": np.ones((4, 264), np.int32)}, "quantized"),
        ({}, TENSORS | {"lm_head.bias": np.ones(264)}, "without bias"),
        ({}, TENSORS | {"model.norm.bias": np.ones(32)}, "without bias"),
        ({}, TENSORS | {"llm.norm.weight": np.ones(32)}, "several"),
        ({"vocab_size": 300}, TENSORS, r"implies \[300, 32\]"),
        ({"final_logit_softcapping": "30"}, TENSORS, "final_logit_softcapping as a positive number"),
        ({"logit_scale": -1}, TENSORS, "logit_scale as a positive number"),
        ({"model_type": "novel", "logits_scaling": 0.5}, TENSORS, "logits_scaling"),
        ({"norm_head": True}, TENSORS, "norm_head"),
        ({"model_type": "olmo"}, TENSORS, "LayerNorm"),
    ],
)
def test_ends_that_would_be_misread_are_refused(tmp_path, changes, tensors, message):
    with pytest.raises(UserError, match=message):
        read_target_head(write_model(tmp_path, CONFIG | changes, HEADLESS | tensors))


@pytest.mark.parametrize(
    ("changes", "scale", "cap"),
    [
        ({"model_type": "gemma2"}, 1, 30),
        ({"model_type": "gemma2", "final_logit_softcapping": None}, 1, None),
        (
            {
                "model_type": "gemma4",
                "text_config": {"model_type": "gemma4_text", "final_logit_softcapping": 30},
            },
            1,
            30,
        ),
        ({"model_type": "granitemoe", "logits_scaling": 8}, 1 / 8, None),
        ({"model_type": "hyperclovax", "logits_scaling": 0.5}, 0.5, None),
        ({"model_type": "falcon_h1", "lm_head_multiplier": 0.25}, 0.25, None),
        ({"model_type": "minicpm", "dim_model_base": 8}, 0.25, None),
    ],
)
def test_a_scale_and_a_cap_are_read_from_the_config(tmp_path, changes, scale, cap, capsys):
    name = write_model(tmp_path, CONFIG | changes, TENSORS)
    assert read_target_head(name).config == read_target_config(name).head == HeadConfig(scale, cap)
    assert not capsys.readouterr().err


def test_an_unknown_family_is_read_with_a_warning(tmp_path, capsys):
    ends = read_target_head(write_model(tmp_path, CONFIG | {"model_type": "novel"}, TENSORS))
    np.testing.assert_array_equal(ends.final_norm, TENSORS[NORM])
    assert "does not know the model type 'novel'" in capsys.readouterr().err
