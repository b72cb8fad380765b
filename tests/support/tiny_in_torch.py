"""Run by PyTorch's Python: FOLDER NAME... Writes tiny random models of one size, each as FOLDER/NAME."""

import sys

import torch
import transformers

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 264,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": [2, *range(200, 210)],  # So many that a random target ends some of its replies.
}
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LINEAR = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
GEMMA = {"global_head_dim": 32, "sliding_window": 16, "hidden_size_per_layer_input": 0}
MODELS = {
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "qwen3_5_text": LINEAR,
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
        "rope_parameters": ROPE,
    },
    "gemma4_text": GEMMA | {"final_logit_softcapping": 3.0, "tie_word_embeddings": False},
    "glm4_moe": ROUTED,
    "deepseek_v3": ROUTED | LATENT | {"num_key_value_heads": 4, "head_dim": 8},
    "granite": {"logits_scaling": 6.0},
    "minicpm3": LATENT | {"dim_model_base": 16, "num_key_value_heads": 4, "head_dim": 8},
    "nanochat": {"final_logit_softcapping": 2.0},
    "deepseek_v4": EXPERTS
    | {
        "n_routed_experts": 4,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "o_groups": 2,
        "num_key_value_heads": 1,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "sliding_window": 16,
    },
    "cohere": {},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 8, "num_attention_heads": 2}


def build(name):
    if name == "gemma3":  # multimodal and tied, and saved under other names than it is loaded with
        config = transformers.Gemma3Config(
            text_config=SIZES,
            vision_config=VISION | {"image_size": 28, "patch_size": 14},
            mm_tokens_per_image=4,
        )
        return transformers.AutoModelForImageTextToText.from_config(config)
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config)


def main(folder, *names):
    for name in names:
        torch.manual_seed(0)
        model = build(name)
        for key, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.data.normal_(std=0.3 if "lm_head" in key else 0.1)
            else:
                weight.data += 0.2 * torch.randn_like(weight)
            # Gemma 4 does not scale its attention's scores, and such sharp ones would magnify rounding.
            if name == "gemma4_text" and "k_norm" in key:
                weight.data *= len(weight) ** -0.5
        # None of this may reach a reply, whose sampling the command gives.
        model.generation_config.update(no_repeat_ngram_size=1, suppress_tokens=list(range(3, 100)))
        model.save_pretrained(f"{folder}/{name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
