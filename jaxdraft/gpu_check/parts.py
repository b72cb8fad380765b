"""The parts of the check. Each runs in a process of its own, with the arguments NAME SIZE WORK RESULTS.

Figures are written as they come, so a failure keeps the earlier ones.
"""

import dataclasses
import functools
import importlib.metadata
import itertools
import json
import math
import os
import platform
import re
import statistics
import string
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from jaxdraft import files
from jaxdraft.config.commands import PrepareSettings, RunSettings
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.batches import RowReader
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, FeatureInfo, Skips
from jaxdraft.devices import gpus, hlo, hosts
from jaxdraft.devices.gpus import compile_for
from jaxdraft.devices.hosts import (
    claim_most_of_each_gpu,
    exchange_rate,
    free_device_bytes,
    require_free_gpus,
    start_devices,
)
from jaxdraft.devices.kernels import TOLERANCE, HeadShape, make_trial, plan_kernel, pull_back, relative_errors
from jaxdraft.devices.profiler import TIME_SHARES
from jaxdraft.gpu_check.check import SIZES, Figures, Size
from jaxdraft.jobs.prepare import prepare
from jaxdraft.models.architecture import LayerConfig, TargetConfig
from jaxdraft.models.layers import DecoderLayer, weights_of
from jaxdraft.ops.products import Scaled, dot
from jaxdraft.pipeline.run import run as run_pipeline
from jaxdraft.runs.checkpoint import State
from jaxdraft.runs.folder import PROFILE
from jaxdraft.runs.logs import Log, Record, read_metrics
from jaxdraft.sharding import compute_dtype, device_mesh
from jaxdraft.storage.store import STORE, Storage, Store
from jaxdraft.storage.writer import StoreWriter
from jaxdraft.train import memory
from jaxdraft.train.loop import Trainer
from jaxdraft.train.metrics import Monitor, Pruning
from jaxdraft.train.spec import drafter_kernel, plan_run

_MATRIX_RATE = "matrix-rate.json"
_PACKAGES = re.compile(r"jax.*|flax|optax|orbax.*|grain|transformers|torch|nvidia-(cublas|nccl).*")
_WARM_UP_STEPS = 2
_BOUNDARIES = (2, 30, 58)
_DISTINCT_SAMPLES = 8
# How far an option that only rounds may move the loss, and the gradient's norm.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.02, 0.1

_SPECIAL = ["<unknown>", "<end>"]
_TOKENS = [*_SPECIAL, *string.printable]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' + message.content + '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"
)
_LAYERS = 8


def main(name: str, size: str, work: Path, results: Path) -> None:
    if name == "async_dispatch":
        os.environ["PJRT_GPU_ENABLE_ASYNC_DISPATCH"] = "1"
    claim_most_of_each_gpu()
    if size != "tiny" and jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU. Install the cuda12 extra, or try --size tiny on the CPU.")
    require_free_gpus()
    with results.open("a") as file:
        for figures in _PARTS[name](SIZES[size], work):
            print(json.dumps(figures), file=file, flush=True)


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
        rate = 2 * size.matrix**3 / _seconds(compile_for(device.platform, lowered), operand, operand)
        if operand is matrix:
            files.write_json(work / _MATRIX_RATE, {"flops": rate})
        yield {name: rate / 1e12}
    large, on_host = jnp.tile(matrix, (8, 1)), np.array(matrix)
    yield {"memory_gbps": 2 * large.nbytes / _seconds(jax.jit(jnp.negative), large) / 1e9}
    yield {"host_copy_gbps": on_host.nbytes / _seconds(jax.device_put, on_host) / 1e9}
    if jax.device_count() > 1:
        if (exchanged := exchange_rate(device_mesh())) is None:
            raise ArithmeticError("the devices' exchange gave a wrong sum")
        yield {"exchange_gbps": exchanged / 1e9}


def kernels(size: Size, work: Path) -> Figures:
    """The long row has more blocks of keys than the fused kernel has programs, so a program takes several."""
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
            milliseconds = 1000 * _seconds(pull_back, kernel, *trial, repeats=3)
            yield {f"{case}, {choice}": {"keys": tokens, "error": error, "ms": milliseconds}}
            wrong += [f"{choice} on {case}"] * (error > TOLERANCE)
    if wrong:
        raise ArithmeticError(f"more than {TOLERANCE:.0%} off dense attention: {', '.join(wrong)}")


def step(size: Size, work: Path) -> Figures:
    bench, started = _Bench(size, work), time.perf_counter()
    compiled = bench.compile()
    yield {"compile_seconds": time.perf_counter() - started, "chunk_size": compiled.step.objective.chunk_size}
    yield {"planned_gib": compiled.peak_bytes / memory.GIB}
    yield {"resident": bench.resident(compiled)}
    yield {"fed": (fed := bench.fed(compiled))}
    for storage in ("int8", "int4"):
        yield {f"fed from {storage}": (coded := bench.fed(compiled, storage))}
        _require_close(f"{storage} rows", coded, fed)


def async_dispatch(size: Size, work: Path) -> Figures:
    """After `step`, this also shows what the cache of programs saves."""
    bench, started = _Bench(size, work), time.perf_counter()
    compiled = bench.compile()
    yield {"compile_seconds": time.perf_counter() - started, "fed": bench.fed(compiled)}


def profile(size: Size, work: Path) -> Figures:
    bench = _Bench(size, work, profile_steps=f"{_WARM_UP_STEPS + 1}:{_WARM_UP_STEPS + 1}")
    bench.fed(bench.compile())
    if not (shares := files.read_json(work / PROFILE / TIME_SHARES)):
        raise ValueError("the trace holds none of the step's operations")
    yield {"time_shares": {name: share for name, share in shares.items() if share >= 0.005}}


def options(size: Size, work: Path) -> Figures:
    bench = _Bench(size, work)
    changes: dict[str, dict[str, Any]] = {
        "all off": {},
        "ttt-keep 0.7": {"ttt_keep": 0.7},
        "fp8": {"matmul_dtype": "fp8"},
        "ttt-keep 0.7 and fp8": {"ttt_keep": 0.7, "matmul_dtype": "fp8"},
        "short chunks": {"chunk_size": size.row // 16},
        "bfloat16 reduce-scatter": {"reduce_dtype": "bfloat16"},
    }
    # Compiling is mostly the host's work, so it overlaps. Nothing is timed until all of it is done.
    with ThreadPoolExecutor(len(changes)) as threads:
        compiling = {name: threads.submit(bench.compile, **change) for name, change in changes.items()}
    found = {}
    for name, compiled in compiling.items():
        found[name] = figures = bench.resident(compiled.result())
        figures["speed_up"] = figures["tokens_per_second"] / found["all off"]["tokens_per_second"]
        if "matmul_dtype" in changes[name]:
            figures["fp8_share"] = hlo.fp8_share(compiled.result().programs.accumulate.as_text())
        yield {name: figures}
    for name in (name for name, change in changes.items() if "ttt_keep" not in change):
        _require_close(name, found[name], found["all off"])


def blocks(size: Size, work: Path) -> Figures:
    """DSpark with the whole vocabulary. It has two layers, so that one GPU holds all of its state."""
    shape = {"num_layers": 2, "num_key_value_heads": max(size.heads // 8, 1), "sliding_window": size.sample}
    recipe = {"train_lm_head": False, "draft_vocab_size": size.vocab, "max_anchors": size.row // 16}
    bench = _Bench(size, work, speculator_type="dspark", **shape, **recipe)
    with ThreadPoolExecutor(2) as threads:
        plain, fp8 = threads.map(lambda dtype: bench.compile(matmul_dtype=dtype), ("auto", "fp8"))
    yield {"chunk_size": plain.step.objective.chunk_size, "planned_gib": plain.peak_bytes / memory.GIB}
    yield {"resident": (exact := bench.resident(plain))}
    yield {"fp8": (rounded := bench.resident(fp8))}
    _require_close("fp8", rounded, exact)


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


_PARTS = {
    part.__name__: part for part in (machine, kernels, step, profile, run, options, blocks, async_dispatch)
}


class _Bench:
    """Times the training step. Weights and states are random, and every token is supervised.

    The learning rate is 0, so all runs see the same weights, and their losses and gradients can be compared.
    """

    def __init__(self, size: Size, work: Path, **changes: Any) -> None:
        self.size, self.work = size, work
        settings = TrainSettings(
            target="random",
            data_path=(work,),
            train_data_ratio=1,
            save_path=work,
            total_seq_len=size.row,
            ttt_steps=size.ttt_steps,
            draft_vocab_size=size.draft_vocab,
            train_lm_head=True,
            optimizer="adamw",
            lr=0,
            dtype="bfloat16",
            ttt_keep=1,
            matmul_dtype="auto",
            reduce_dtype="float32",
        )
        self.mesh = start_devices(settings)
        settings = dataclasses.replace(settings, data_path=(self._store("bfloat16"),), **changes)
        shape = {"hidden_size": size.hidden, "intermediate_size": size.intermediate, "vocab_size": size.vocab}
        shape |= {"num_attention_heads": size.heads, "head_dim": size.head_size}
        shape |= {"num_hidden_layers": 61, "max_position_embeddings": size.row}
        self.plan = plan_run(settings, TargetConfig.from_dict(shape, "random"), self.mesh.size, Skips(0))
        self.kernel = drafter_kernel(self.plan.settings, self.plan.config, size.sample)
        self.free = free_device_bytes()

    def compile(self, **changes: Any) -> memory.Compiled:
        plan = dataclasses.replace(self.plan, settings=dataclasses.replace(self.plan.settings, **changes))
        return plan.compile(plan.step(self.mesh, self.kernel), self.size.row, self.free)

    def fed(self, compiled: memory.Compiled, storage: Storage = "bfloat16") -> dict[str, float]:
        """Through the loop that `train` runs, from a store in the page cache."""
        lines: list[Record] = []
        trainer, state = self._start(compiled, storage, lines.append)
        trainer.run(state)
        keys = "tokens_per_second", "data_wait_share", "peak_memory_gib", "useful_flops_per_second"
        figures = {key: statistics.median(line[key] for line in lines[_WARM_UP_STEPS:]) for key in keys}
        figures |= self._rates(figures.pop("useful_flops_per_second"))
        return figures | {key: lines[0][key] for key in ("loss", "gradient_norm")}

    def resident(self, compiled: memory.Compiled) -> dict[str, float]:
        """The first step again and again, with its rows on the GPUs."""
        trainer, state = self._start(compiled, "bfloat16", lambda _: None)
        numbers, times = self.plan.data_schedule.step_rows()[0], []
        with trainer.feed([numbers]) as fed:
            rows = itertools.repeat(next(fed))
        for _ in range(_WARM_UP_STEPS + self.size.timed_steps):
            started = time.perf_counter()
            sums = trainer.sums(state.weights, numbers, rows, lambda _: None)
            state, outcome = jax.block_until_ready(compiled.programs.apply(state, sums, np.float32(0)))
            del sums
            times.append(time.perf_counter() - started)
        seconds, tokens = statistics.median(times[_WARM_UP_STEPS:]), self.size.row * self.mesh.size
        totals, norm = jax.device_get(outcome)
        if not math.isfinite(norm):
            raise ArithmeticError("the gradient is not finite")
        flops = compiled.step.objective.useful_flops(compiled.step.train_lm_head, tokens, totals)
        figures = {"tokens_per_second": tokens / seconds, **self._rates(flops / seconds)}
        loss = compiled.step.objective.figures(totals)["loss"]
        return figures | {"loss": loss, "gradient_norm": float(norm)}

    def _rates(self, flops: float) -> dict[str, float]:
        figures, measured = {"useful_tflops": flops / self.mesh.size / 1e12}, self.work / _MATRIX_RATE
        if measured.exists():
            figures["share_of_matrix_rate"] = flops / self.mesh.size / files.read_json(measured)["flops"]
        return figures

    def _start(self, compiled: memory.Compiled, storage: Storage, log: Log) -> tuple[Trainer, State]:
        """The weights are drawn on the GPUs, since the host would take a minute."""
        step, schedule = compiled.step, self.plan.data_schedule
        state = step.abstract_state()
        weights, frozen = jax.tree.map(_random_like, (state.weights, step.abstract_frozen(self.plan.info)))
        zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, device=leaf.sharding), state.optimizer)
        reader = RowReader(Store(self._store(storage)), schedule.rows, self.size.vocab, Skips(0))
        monitor = Monitor(step, reader, schedule, log, 1, Pruning(step.objective.keep))
        return Trainer(self.plan, [compiled], frozen, monitor, self.free), State(weights, zeros)

    def _store(self, storage: Storage) -> Path:
        """It lists a few samples many times. Their token ids follow Zipf's law, as words do."""
        folder = self.work / f"store-{storage}"
        if folder.exists() and STORE.read(folder).get("complete"):
            return folder
        size, random = self.size, np.random.default_rng(0)
        tokens = size.sample + 1  # The shift costs one.
        states = random.standard_normal((tokens, 4, size.hidden), np.float32).astype(BFLOAT16)
        ids = (size.vocab ** random.random((_DISTINCT_SAMPLES, tokens))).astype(int) - 1
        examples = [Example(each, np.ones(tokens, bool), states[:, :3], states[:, 3]) for each in ids]
        count = (_WARM_UP_STEPS + size.timed_steps) * self.mesh.size * size.row // size.sample
        info = FeatureInfo(None, _BOUNDARIES, len(_BOUNDARIES), size.hidden, False, BFLOAT16)
        with StoreWriter(folder, info, storage) as writer:
            for example in examples:
                writer.add(example)
            writer.finish(examples[number % len(examples)] for number in range(count))
        return folder


def _random_like(leaf: jax.ShapeDtypeStruct) -> jax.Array:
    return _drawer(leaf.shape, leaf.dtype, leaf.sharding)()


@functools.cache
def _drawer(shape: tuple[int, ...], dtype: np.dtype, sharding: Any) -> Any:
    def draw() -> jax.Array:
        if len(shape) == 1:
            return jnp.arange(shape[0], dtype=dtype) if dtype.kind == "i" else jnp.ones(shape, dtype)
        return jax.random.normal(jax.random.key(sum(shape)), shape, dtype) * shape[0] ** -0.5

    return jax.jit(draw, out_shardings=sharding)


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


def _seconds(function: Callable[..., Any], *arguments: Any, repeats: int = 20) -> float:
    """The mean of calls that follow each other with no pause, after one to warm up."""
    jax.block_until_ready(function(*arguments))
    started = time.perf_counter()
    for _ in range(repeats):
        result = function(*arguments)
    jax.block_until_ready(result)
    return (time.perf_counter() - started) / repeats


def _require_close(name: str, found: dict[str, float], wanted: dict[str, float]) -> None:
    for key, tolerance in ("loss", _LOSS_TOLERANCE), ("gradient_norm", _GRADIENT_TOLERANCE):
        if not math.isclose(found[key], wanted[key], rel_tol=tolerance):
            raise ArithmeticError(f"with {name} the {key} is {found[key]:.4g}, and without {wanted[key]:.4g}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
