"""The parts that look at the cards themselves: their rates, and the attention kernels."""

import dataclasses
import importlib.metadata
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdraft import files
from jaxdraft.devices import gpus, nvml
from jaxdraft.devices.hosts import exchange_rate
from jaxdraft.devices.kernels import TOLERANCE, HeadShape, make_trial, plan_kernel, pull_back, relative_errors
from jaxdraft.devices.programs import compile_for
from jaxdraft.jobs.gpu_check.sizes import Figures, Size
from jaxdraft.ops.products import Scaled, dot
from jaxdraft.sharding import compute_dtype, device_mesh

MATRIX_RATE = "matrix-rate.json"
_PACKAGES = re.compile(r"jax.*|flax|optax|orbax.*|grain|transformers|torch|nvidia-(cublas|nccl).*")


def machine(size: Size, work: Path) -> Figures:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    device, dtype = jax.devices()[0], compute_dtype("auto")
    yield {"device": device.device_kind, "devices": jax.device_count(), "power_watts": nvml.power_watts()}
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
