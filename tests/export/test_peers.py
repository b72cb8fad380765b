"""Exports in the real programs. Each test runs only if a variable names that program's Python."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from flax import nnx

from jaxdraft.config.drafter import HeadSettings
from jaxdraft.data.dataset import Example
from jaxdraft.drafters.config import DRAFT_IDS
from jaxdraft.drafters.eagle3.model import Drafter
from jaxdraft.drafters.families import new_drafter
from jaxdraft.export.load import load_drafter
from jaxdraft.export.save import export_drafter
from jaxdraft.models.architecture import LatentConfig, LayerConfig
from jaxdraft.models.layers import DecoderLayer, weights_of
from jaxdraft.models.target import read_target_config
from tests.support import parity
from tests.support.heads import (
    LINEAR,
    LLAMA3,
    TARGET,
    YARN,
    head,
    random_arrays,
    random_weights,
    write_files,
)
from tests.support.paths import PARITY
from tests.support.peers import peer

# The only sizes that vLLM has an MLA kernel for.
KIMI_LATENT = LatentConfig(32, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
SERVED = {
    "hf-norms-yarn": (
        "hf",
        {"boundaries": (0, 1, 3, 5), "norm_before_fc": True, "norm_output": True}
        | {"rope": dataclasses.replace(YARN, mscale=0.7)},
    ),
    "hf-two-layers-biases-window": (
        "hf",
        {"windows": (8, 8), "draft_vocab_size": 160, "qkv_bias": True, "norm_before_residual": True}
        | {"rope": dataclasses.replace(YARN, attention_factor=1.3)},
    ),
    "hf-qwen3-linear": ("hf", {"qk_norm": True, "fc_norm": True, "rope": LINEAR}),
    "speculators-plain-llama3": ("speculators", {"boundaries": (1, 2, 3, 4), "rope": LLAMA3}),
    "speculators-qwen3-norms-window": (
        "speculators",
        {
            "qk_norm": True,
            "windows": (8,),
            "fc_norm": True,
            "norm_before_residual": True,
            "norm_output": True,
        },
    ),
    "hf-mla": ("hf", {"latent": KIMI_LATENT, "rope": YARN, "fc_norm": True, "rms_norm_eps": 0.1}),
}


def write_target(folder, latent, **changes):
    """The parity target's heads are too small for vLLM's kernels."""
    config = json.loads((PARITY / "target" / "config.json").read_text()) | {"hidden_size": 64, "head_dim": 32}
    config |= changes
    if latent:
        del config["head_dim"]
        # With plain RoPE, an MLA target's states in vLLM's CPU build differ from transformers'.
        config["rope_parameters"] = {key: value for key, value in vars(YARN).items() if value is not None}
        config |= dataclasses.asdict(latent) | {"num_key_value_heads": 4, "first_k_dense_replace": 8}
        config |= {
            "architectures": ["DeepseekV3ForCausalLM"],
            "model_type": "deepseek_v3",
            "rms_norm_eps": 1e-6,
        }
    layer = jax.eval_shape(lambda: DecoderLayer(LayerConfig.from_dict(config, "target"), nnx.Rngs(0)))
    shapes = {f"model.layers.{i}.{name}": w.shape for i in range(8) for name, w in weights_of(layer).items()}
    shapes |= {
        "model.embed_tokens.embedding": (160, 64),
        "model.norm.scale": (64,),
        "lm_head.kernel": (64, 160),
    }
    tensors = {
        name.rpartition(".")[0] + ".weight": weight.T if name.endswith("kernel") else weight
        for name, weight in random_arrays(shapes).items()
    }
    return read_target_config(str(write_files(folder, config, tensors)))


@pytest.mark.parametrize("case", SERVED)
def test_vllm_drafts_with_our_logits(case, tmp_path):
    vllm, (format, changes) = peer("vllm"), SERVED[case]
    target = write_target(tmp_path / "target", changes.get("latent"))
    assert_vllm_drafts_alike(vllm, head(target, **changes), target, format, tmp_path)


def test_vllm_reads_the_default_drafter_of_a_target_with_a_window(tmp_path):
    vllm, mistral = peer("vllm"), {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    target = write_target(tmp_path / "target", None, **mistral, sliding_window=8)
    config = new_drafter(HeadSettings(), target, target.boundaries(), 96, None)
    assert_vllm_drafts_alike(vllm, config, target, "hf", tmp_path)


def assert_vllm_drafts_alike(vllm, config, target, format, tmp_path):
    weights = random_weights(config)
    export_drafter(config, weights, target, tmp_path / "drafter", format, "float32")

    vllm(target.name, tmp_path / "drafter", tmp_path / "served.npz")

    served = np.load(tmp_path / "served.npz")
    token_ids = np.concatenate([served["prompt"], served["reply"][:1], served["logits"].argmax(-1)])
    states = np.pad(served["states"][:, config.boundaries], [(0, 4), (0, 0), (0, 0)])
    steps = parity.dense_logits(Drafter.build(config, weights), Example(token_ids, None, states, None), 3)
    ours = [logits[len(served["prompt"]) - 1] for logits in steps]
    np.testing.assert_allclose(served["logits"][:, weights[DRAFT_IDS]], ours, atol=2e-4)


def test_speculators_gives_the_expected_loss_on_our_exports(tmp_path):
    speculators = peer("speculators")
    cases = ["eagle3", "speculators-default", "fc-norm-ttt7-decay", "llama3-rope", "yarn", "qwen3"]
    cases += ["sliding-window", "two-layers"]
    for case in cases:  # By way of the other format, so that nothing of the fixture's own config is left.
        export_drafter(*load_drafter(PARITY / case), TARGET, tmp_path / case, "hf", "float32")
        export_drafter(*load_drafter(tmp_path / case), TARGET, tmp_path / case, "speculators", "float32")

    printed = speculators(PARITY / "samples.safetensors", *(tmp_path / case for case in cases))

    expected = [parity.expected(case)["loss_per_step"][:3] for case in cases]
    np.testing.assert_allclose(json.loads(printed.splitlines()[-1]), expected, rtol=1e-5)
