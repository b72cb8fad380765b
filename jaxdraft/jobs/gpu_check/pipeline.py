"""The whole of `jaxdraft run` on text, with a small target whose weights are seeded."""

import string
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from jaxdraft import files
from jaxdraft.config.prepare import PrepareSettings
from jaxdraft.config.run import RunSettings
from jaxdraft.jobs.gpu_check.sizes import Figures, Size
from jaxdraft.jobs.prepare import prepare
from jaxdraft.jobs.run import run as run_pipeline
from jaxdraft.models.architecture import LayerConfig
from jaxdraft.models.layers import DecoderLayer
from jaxdraft.models.parts import weights_of
from jaxdraft.runs.metrics import read_metrics

_SPECIAL = ["<unknown>", "<end>"]
_TOKENS = [*_SPECIAL, *string.printable]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' + message.content + '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"
)
_LAYERS = 8


def run(size: Size, work: Path) -> Figures:
    """Generates, extracts, trains, validates, exports and decodes. A random target's replies are easy to
    learn, so a drafter that is seldom accepted shows a fault."""
    target, out = work / "target", work / "run"
    _write_target(target, size.target_hidden)
    for name, verb in ("train", "Count to"), ("test", "Count from"):
        prompts = "".join(f"{verb} {37 * number}.\n" for number in range(size.prompts))
        files.write_text(work / f"{name}.txt", prompts)
    shared: dict[str, Any] = {"target": target, "max_new_tokens": 32, "dtype": "bfloat16"}
    # Apart, so that the target extracts too; `run` alone would keep the states that it generated.
    prepare(PrepareSettings(data_path=(str(work / "train.txt"),), save_path=work / "prepared", **shared))
    recipe: dict[str, Any] = {
        "total_seq_len": 16 * size.prompts,
        "max_steps": 40,
        "lr": 0.01,
        "train_data_ratio": 0.8,
    }
    inputs: dict[str, Any] = {"data_path": work / "prepared", "prompts": work / "test.txt"}
    run_pipeline(RunSettings(save_path=out, ttt_steps=size.ttt_steps, **inputs, **shared, **recipe))
    losses = [line["loss"] for line in read_metrics(out / "training") if "loss" in line]
    accepted = files.read_json(out / "evaluation.json")["acceptance_length"]
    yield {"first_loss": losses[0], "last_loss": losses[-1], "acceptance_length": accepted}
    if not (losses[-1] < losses[0] and accepted > 1.1):
        raise ArithmeticError("the drafter did not learn")


def _write_target(folder: Path, hidden: int) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "vocab_size": 128,
        "eos_token_id": _TOKENS.index("<end>"),
    }
    embedding, head = np.random.default_rng(0).standard_normal((2, 128, hidden), np.float32)
    head[: len(_SPECIAL)] = 0  # Replies run to their full length.
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head * 3 / hidden**0.5}
    tensors["model.norm.weight"] = np.ones(hidden, np.float32)
    for number in range(_LAYERS):
        layer = DecoderLayer(LayerConfig.from_dict(config, "the target"), nnx.Rngs(number))
        for name, weight in weights_of(layer).items():
            tensors[f"model.layers.{number}.{name.rpartition('.')[0]}.weight"] = np.array(weight).T.copy()
    files.write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors")

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    vocabulary = {token: number for number, token in enumerate(_TOKENS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[token], "content": token, **flags} for token in _SPECIAL],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unknown>"},
    }
    files.write_json(folder / "tokenizer.json", tokenizer)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<end>",
        "chat_template": _TEMPLATE,
    }
    files.write_json(folder / "tokenizer_config.json", settings)
