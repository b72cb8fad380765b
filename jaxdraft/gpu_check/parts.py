"""The parts that look at the cards themselves: their rates, and the attention kernels.

The whole of `jaxdraft run` on text, with a small target whose weights are seeded.

Runs one part: NAME SIZE WORK RESULTS. Figures are written as they come, so a failure keeps the earlier.
"""

import dataclasses
import importlib
import importlib.metadata
import json
import os
import platform
import re
import string
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from jaxdraft import files
from jaxdraft.config.commands import PrepareSettings, RunSettings
from jaxdraft.devices import gpus, hosts
from jaxdraft.devices.hosts import claim_most_of_each_gpu, exchange_rate, require_free_gpus
from jaxdraft.devices.kernels import TOLERANCE, HeadShape, make_trial, plan_kernel, pull_back, relative_errors
from jaxdraft.devices.programs import compile_for
from jaxdraft.gpu_check.check import SIZES, Figures, Size
from jaxdraft.jobs.prepare import prepare
from jaxdraft.models.architecture import LayerConfig
from jaxdraft.models.layers import DecoderLayer, weights_of
from jaxdraft.ops.products import Scaled, dot
from jaxdraft.pipeline.run import run as run_pipeline
from jaxdraft.runs.logs import read_metrics
from jaxdraft.sharding import compute_dtype, device_mesh

MATRIX_RATE = "matrix-rate.json"
_PACKAGES = re.compile(r"jax.*|flax|optax|orbax.*|grain|transformers|torch|nvidia-(cublas|nccl).*")


def machine(size: Size, work: Path) -> Figures:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    device, dtype = jax.devices()[0], compute_dtype("auto")
    yield {"device": device.device_kind, "devices": jax.device_count(), "power_watts": hosts.power_watts()}
    yield {"versions": {"python": platform.python_version()} | versions}

    # Random values draw more power than zeros, so they run slower.
    matrix = jax.random.normal(jax.random.key(0), (size.matrix, size.matrix), dtype)
    for name, operand in ("matrix_tflops", matrix), ("fp8_tflops", Scaled.of(matrix, jnp.float8_e4m3fn)):
        lowered = jax.jit(lambda left, right: dot(left, 1, right, 1, dtype)).lower(operand, operand)
        rate = 2 * size.matrix**3 / seconds(compile_for(device.platform, lowered), operand, operand)
        if operand is matrix:
            files.write_json(work / MATRIX_RATE, {"flops": rate})
        yield {name: rate / 1e12}
    large, on_host = jnp.tile(matrix, (8, 1)), np.array(matrix)
    yield {"memory_gbps": 2 * large.nbytes / seconds(jax.jit(jnp.negative), large) / 1e9}
    yield {"host_copy_gbps": on_host.nbytes / seconds(jax.device_put, on_host) / 1e9}
    if jax.device_count() > 1:
        if (exchanged := exchange_rate(device_mesh())) is None:
            raise ArithmeticError("the devices' exchange gave a wrong sum")
        yield {"exchange_gbps": exchanged / 1e9}


def kernels(size: Size, work: Path) -> Figures:
    """The long row has more blocks of keys than the fused kernel has programs, so they take turns."""
    shared_memory, heads, width = gpus.shared_memory(jax.devices()[0]), size.heads, size.head_size
    cases = {
        "long row": (HeadShape(heads, heads, width, width), size.long_row),
        "grouped heads": (HeadShape(heads, max(heads // 8, 1), width, width), 4 * size.queries),
        "mla": (HeadShape(heads, heads, width * 3 // 2, width), 4 * size.queries),
    }
    wrong = []
    for case, (shape, tokens) in cases.items():
        trial = make_trial(shape, jnp.bfloat16, size.queries, tokens)
        dense = pull_back(None, *trial)
        for choice in ("xla", "pallas"):
            kernel: Any = plan_kernel(choice, shape, jnp.bfloat16, shared_memory)
            if choice == "pallas" and shared_memory is None:
                kernel = dataclasses.replace(kernel, most_context_programs=2 * shape.kv_heads)
            error = max(relative_errors(pull_back(kernel, *trial), dense).values())
            milliseconds = 1000 * seconds(pull_back, kernel, *trial, repeats=3)
            yield {f"{case}, {choice}": {"keys": tokens, "error": error, "ms": milliseconds}}
            wrong += [f"{choice} on {case}"] * (error > TOLERANCE)
    if wrong:
        raise ArithmeticError(f"more than {TOLERANCE:.0%} off dense attention: {', '.join(wrong)}")


def seconds(function: Callable[..., Any], *arguments: Any, repeats: int = 20) -> float:
    """The mean of calls that follow each other with no pause, after one to warm up."""
    jax.block_until_ready(function(*arguments))
    started = time.perf_counter()
    for _ in range(repeats):
        result = function(*arguments)
    jax.block_until_ready(result)
    return (time.perf_counter() - started) / repeats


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


_OWN = {"machine": machine, "kernels": kernels, "run": run}


def main(name: str, size: str, work: Path, results: Path) -> None:
    if name == "async_dispatch":
        os.environ["PJRT_GPU_ENABLE_ASYNC_DISPATCH"] = "1"
    claim_most_of_each_gpu()
    if size != "tiny" and jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU. Install the cuda12 extra, or try --size tiny on the CPU.")
    require_free_gpus()
    part = _OWN.get(name) or getattr(importlib.import_module(f"{__package__}.steps"), name)
    with results.open("a") as file:
        for figures in part(SIZES[size], work):
            print(json.dumps(figures), file=file, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
