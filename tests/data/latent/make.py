"""Writes this folder's fixtures from transformers' DeepSeek-V3 attention. It needs PyTorch."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

TOKENS = 40
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 5,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 64.0, "original_max_position_embeddings": 64}
CASES = {
    "plain": {},
    "no-query-rank": {"q_lora_rank": None},
    "yarn": {"rope_parameters": YARN},
    "yarn-as-kimi": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "yarn-two-scales": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    "large-epsilon": {"rms_norm_eps": 0.5},
}


def tensors_of(settings):
    config = DeepseekV3Config(**json.loads(json.dumps(settings)), attn_implementation="eager")
    attention = deepseek.DeepseekV3Attention(config, 0)
    for name, weight in attention.named_parameters():
        torch.nn.init.uniform_(weight, *((0.5, 1.5) if "norm" in name else (-0.5, 0.5)))
    # transformers fixes the inner norms' epsilon at 1e-6. vLLM and SGLang take the config's.
    for norm in filter(None, (attention.q_a_layernorm, attention.kv_a_layernorm)):
        norm.variance_epsilon = config.rms_norm_eps
    inputs = torch.randn(1, TOKENS, config.hidden_size, requires_grad=True)
    rotation = deepseek.DeepseekV3RotaryEmbedding(config)(inputs, torch.arange(TOKENS)[None])
    outputs, _ = attention(inputs, rotation, torch.full((1, 1, TOKENS, TOKENS), -torch.inf).triu(1))
    outputs.square().sum().backward()
    return attention.state_dict() | {"inputs": inputs[0], "outputs": outputs[0], "gradient": inputs.grad[0]}


if __name__ == "__main__":
    torch.manual_seed(0)
    configs = {case: SIZES | changes for case, changes in CASES.items()}
    tensors = {f"{case}.{k}": t.detach() for case in configs for k, t in tensors_of(configs[case]).items()}
    save_file(tensors, Path(__file__).with_name("attention.safetensors"))
    Path(__file__).with_name("configs.json").write_text(json.dumps(configs, indent=1) + "\n")
