"""Records what transformers computes, for the tests of the target. Needs PyTorch.

From the project's root: python -m tests.data.transformers.make
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

from tests.tiny import write_target

SMALL = {"num_hidden_layers": 2, "vocab_size": 24, "max_position_embeddings": 64, "eos_token_id": None}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Changes to tests.tiny.CONFIG.
TARGETS = {
    "llama3-tied": {"tie_word_embeddings": True, "rope_scaling": LLAMA3 | SCALED},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "mistral-window": {"model_type": "mistral", "sliding_window": 5},
    "qwen2-late-window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 1,
    },
    "qwen3-yarn": {"model_type": "qwen3", "rope_scaling": {"rope_type": "yarn"} | SCALED},
}
# Families of which only the ends are read.
ENDS = {"gemma": {}, "gemma3_text": {}, "granite": {"logits_scaling": 8.0}, "phi3": {"pad_token_id": 0}}


def run(model, token_ids):
    seen = {}
    model.model.norm.register_forward_pre_hook(lambda _, inputs: seen.update(last=inputs[0]))
    output = model(torch.tensor([token_ids]), output_hidden_states=True)
    return torch.stack([*output.hidden_states[:-1], seen["last"]], dim=2)[0], output.logits[0]


def record_target(changes):
    with tempfile.TemporaryDirectory() as folder:
        name = write_target(Path(folder), tokenizer=False, **changes)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    token_ids = np.random.RandomState(0).randint(24, size=12).tolist()
    while len(token_ids) < 24:
        token_ids.append(int(run(model, token_ids)[1][-1].argmax()))
    states, logits = run(model, token_ids)
    return {"token_ids": torch.tensor(token_ids), "states": states, "logits": logits}


def record_ends(family, changes):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(family, **SMALL | sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.norm.weight.normal_()
    states, logits = run(model, [3, 4, 5])
    names = ["model.embed_tokens.weight", "model.norm.weight"]
    names += [] if config.tie_word_embeddings else ["lm_head.weight"]
    tensors = {name: model.state_dict()[name] for name in names}
    return config.to_dict(), tensors | {"last_state": states[:, -1], "logits": logits}


def save(name, config, tensors):
    arrays = {key: tensor.contiguous().numpy() for key, tensor in tensors.items()}
    metadata = {"config": json.dumps(config), "transformers": transformers.__version__}
    save_file(arrays, Path(__file__).with_name(f"{name}.safetensors"), metadata)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for case, changes in TARGETS.items():
        save(f"target-{case}", SMALL | changes, record_target(SMALL | changes))
    for family, changes in ENDS.items():
        save(f"ends-{family}", *record_ends(family, changes))
