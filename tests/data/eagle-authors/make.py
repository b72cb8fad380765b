"""Writes a tiny drafter for the parity target, in the EAGLE authors' layout. It needs PyTorch."""

import json
from pathlib import Path

import torch

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 40,
    "intermediate_size": 8,
    "max_position_embeddings": 2048,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-05,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
    "vocab_size": 160,
    "draft_vocab_size": 3,
}
SHAPES = {
    "midlayer.self_attn.q_proj": (40, 80),
    "midlayer.self_attn.k_proj": (10, 80),
    "midlayer.self_attn.v_proj": (10, 80),
    "midlayer.self_attn.o_proj": (40, 40),
    "midlayer.mlp.gate_proj": (8, 40),
    "midlayer.mlp.up_proj": (8, 40),
    "midlayer.mlp.down_proj": (40, 8),
    "midlayer.hidden_norm": (40,),
    "midlayer.input_layernorm": (40,),
    "midlayer.post_attention_layernorm": (40,),
    "norm": (40,),
    "fc": (40, 120),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(shape).half() / 8 for name, shape in SHAPES.items()}
    tensors["lm_head.weight"] = torch.arange(120).reshape(3, 40).half()
    tensors["d2t"] = torch.tensor([0, 4, 7])
    tensors["t2d"] = torch.isin(torch.arange(160), torch.tensor([0, 5, 9]))
    torch.save(tensors, Path(__file__).with_name("pytorch_model.bin"))
    Path(__file__).with_name("config.json").write_text(json.dumps(CONFIG, indent=1) + "\n")
