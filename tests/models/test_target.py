import json

import numpy as np
import pytest

from jaxdraft.decode.generation import generate
from jaxdraft.errors import UserError
from jaxdraft.models.target import head_logits, load_target, read_target_config
from tests.support.tiny import CONFIG, random_tensors, recorded, write_model, write_target


@pytest.mark.parametrize(
    "case", ["llama3-tied", "llama-biases", "mistral-window", "qwen2-late-window", "qwen3-yarn"]
)
def test_prefill_and_cached_decoding_equal_transformers(tmp_path, case):
    """Twelve tokens are the prompt, and the rest transformers' greedy reply. head_dim != hidden/heads."""
    changes, expected = recorded(f"target-{case}")
    target = load_target(write_target(tmp_path, tokenizer=False, **changes), "float32")
    prompt, reply = np.split(expected["token_ids"], [12])
    (written,) = generate(target, [(0, prompt)], max_new_tokens=12, slots=1, boundaries=(0, 1, 2))
    np.testing.assert_array_equal(written.token_ids, reply)
    np.testing.assert_allclose(written.states, expected["states"], atol=2e-5)
    logits = head_logits(target.config.layer, target.head, written.states[:, -1])
    np.testing.assert_allclose(logits, expected["logits"], atol=5e-5)


@pytest.mark.parametrize(("given", "ends"), [(None, (2,)), (0, (2, 0)), ([7, 2], (2, 7))])
def test_end_tokens_come_from_both_configs(tmp_path, given, ends):
    name = write_target(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": given}))
    assert read_target_config(name).eos_token_ids == ends


def test_five_layers_make_the_default_boundaries_collide(tmp_path):
    config = read_target_config(write_target(tmp_path, num_hidden_layers=5))
    with pytest.raises(UserError, match=r"collide.*--target-layer-ids"):
        config.boundaries()
    assert config.boundaries((1, 2, 3)) == (1, 2, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "deepseek_v3"}, "deepseek_v3.*runs only"),
        ({"quantization_config": {"bits": 4}}, "quantized.*cannot run"),
        ({"final_logit_softcapping": 30}, "soft-caps its logits"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"attention_bias": False}, "k_proj.bias, which its config.json does not call for"),
        ({"num_hidden_layers": 7}, "model.layers.7.*does not call for"),
        ({"num_hidden_layers": 9}, "no tensor named model.layers.8"),
        ({"head_dim": 8}, "implies"),
        ({"rope_theta": float("nan")}, "rope_theta as a positive number"),
        ({"rope_theta": "n/a"}, "n/a"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps as a positive number"),
    ],
)
def test_a_target_that_would_run_wrongly_is_refused(tmp_path, changes, message):
    config = CONFIG | {"attention_bias": True}
    with pytest.raises(UserError, match=message):
        load_target(write_model(tmp_path, config | changes, random_tensors(config)), "float32")
