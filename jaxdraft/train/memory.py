"""The memory of a step, from compiling it, and a chunk size that is quick and fits."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxdraft import console
from jaxdraft.data.batches import row_bytes
from jaxdraft.data.dataset import FeatureInfo
from jaxdraft.devices.gpus import compile_for
from jaxdraft.errors import UserError
from jaxdraft.train.step import Programs, Step

GIB = 2**30
_SMALLEST_CHUNK = 256


@dataclass(frozen=True)
class Compiled:
    step: Step
    programs: Programs
    row_length: int
    peak_bytes: int  # on each device: state, inputs and temporaries, and the row being copied in
    state_bytes: int  # the part that is split over the devices


def choose_chunk_size(anchors: Int[np.ndarray, "rows"], platform: str, width: int = 1) -> int:
    """The size at which these rows cost least. A row's last chunk is part padding, and every chunk reads
    the weights and their gradients, which takes about as long as `overhead` positions; an anchor has
    `width` of those."""
    unit, largest, overhead = (8, 768, 24) if platform == "cpu" else (128, 8192, 256)
    unit = max(unit // width // 16 * 16, min(unit, 16))
    sizes = np.arange(unit, max(largest // width, unit) + 1, unit)
    counts = anchors[:: -(-len(anchors) // 10_000), None]
    return int(sizes[(-(-counts // sizes) * (sizes * width + overhead)).sum(0).argmin()])


def compile_step(step: Step, row_length: int, info: FeatureInfo) -> Compiled:
    # The programs take the learning rate as an argument, and know the features only by their layout.
    optimizer = (
        dataclasses.replace(step.optimizer, lr=None) if step.optimizer.muon_lr is None else step.optimizer
    )
    layout = FeatureInfo(
        None, None, info.num_boundaries, info.hidden_size, info.last_state_normed, info.dtype
    )
    programs = _programs(dataclasses.replace(step, optimizer=optimizer), row_length, layout)
    begin, accumulate, apply = (program.memory_analysis() for program in programs)
    state, frozen = _bytes(step.abstract_state()), _bytes(step.abstract_frozen(info))
    row = row_bytes(row_length, info)

    # To each program's own memory, add what stays on the device while it runs.
    peak = max(
        _own(begin) + state - begin.argument_size_in_bytes + frozen + 2 * row,
        _own(accumulate) + state + row,
        _own(apply) + frozen + 2 * row,
    )
    return Compiled(step, programs, row_length, peak, state)


def require_room_to_validate(program: Any, compiled: Compiled, info: FeatureInfo, free: float) -> None:
    """Beside its own memory are the state, its next row, and the one that waits for training to go on."""
    peak = _own(program.memory_analysis()) + compiled.state_bytes + 2 * row_bytes(compiled.row_length, info)
    if peak > free:
        raise UserError(
            f"Validation needs {peak / GIB:.3g} GiB a device, and {free / GIB:.1f} GiB is free. Try a "
            "shorter --total-seq-len or a smaller --chunk-size, or do without it: --train-data-ratio 1."
        )


def compile_to_fit(step: Step, row_length: int, info: FeatureInfo, budget: float, shrink: bool) -> Compiled:
    """Pruning can widen to the exact step, so that one must fit too, in the same chunks."""
    if not step.prunes or budget == math.inf:
        return _halve_to_fit(step, row_length, info, budget, shrink)
    exact = _halve_to_fit(step.keeping(1), row_length, info, budget, shrink)
    pruned = compile_step(exact.step.keeping(step.objective.keep), row_length, info)
    peak = max(pruned.peak_bytes, exact.peak_bytes)
    # A step that prunes little gathers what the exact one slices, and may need more.
    return dataclasses.replace(pruned, peak_bytes=peak) if peak <= budget else exact


def require_room(compiled: Compiled, info: FeatureInfo, free: float) -> Compiled:
    needed = f"{compiled.peak_bytes / GIB:.3g} GiB a device"
    if compiled.peak_bytes > free:
        raise UserError(
            f"The step needs {needed}, and {free / GIB:.1f} GiB is free. If a server still holds the GPUs, "
            f"stop it. {advice(compiled, info, free)}"
        )
    console.note(
        f"With rows of {compiled.row_length:,} tokens the step needs {needed}, in chunks of "
        f"{compiled.step.objective.chunk_size:,} anchors."
    )
    return compiled


def advice(compiled: Compiled, info: FeatureInfo, budget: float) -> str:
    """Which flags would make a step fit that does not."""
    return "Try " + ", or ".join(_remedies(compiled, info, compiled.peak_bytes - budget)) + "."


def checkpoint_bytes(step: Step, info: FeatureInfo) -> int:
    leaves = jax.tree.leaves((step.abstract_state(), step.abstract_frozen(info).weights))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


@functools.lru_cache(32)
def _programs(step: Step, row_length: int, info: FeatureInfo) -> Programs:
    """Tracing takes seconds even where JAX has the compiled program, so a process does it once."""
    platform = step.mesh.devices.flat[0].platform
    return Programs(*(compile_for(platform, lowered) for lowered in step.lower(row_length, info)))


def _own(analysis: Any) -> int:
    held = analysis.argument_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return held + analysis.temp_size_in_bytes


def _halve_to_fit(step: Step, row_length: int, info: FeatureInfo, budget: float, shrink: bool) -> Compiled:
    """Halves the chunk until the step fits, for as long as that can still help."""
    compiled = compile_step(step, row_length, info)
    while (
        shrink
        and compiled.peak_bytes > budget
        and (size := step.objective.chunk_size // 2) * step.objective.width >= _SMALLEST_CHUNK
    ):
        step = dataclasses.replace(step, objective=dataclasses.replace(step.objective, chunk_size=size))
        larger, compiled = compiled, compile_step(step, row_length, info)
        # All further halvings together save no more than this one did.
        if 2 * compiled.peak_bytes - larger.peak_bytes > budget:
            break
    return compiled


def _remedies(compiled: Compiled, info: FeatureInfo, excess: float) -> Iterator[str]:
    step = compiled.step
    layer, layers = step.objective.config.layer, step.objective.config.num_layers
    # Two rows of inputs, and the context with its float32 gradient. This errs low, so the advice errs safe.
    context = layer.hidden_size + layers * (math.prod(layer.key_shape) + math.prod(layer.value_shape))
    per_token = 2 * row_bytes(1, info) + context * (step.dtype.itemsize + 4)
    if (length := int(compiled.row_length - excess / per_token) // 1024 * 1024) >= 1024:
        yield f"--total-seq-len {length} (with --rows-per-step or --tokens-per-step to keep the batch)"
    if excess < compiled.state_bytes:
        yield f"{math.ceil(step.mesh.size * compiled.state_bytes / (compiled.state_bytes - excess))} devices"
    if step.objective.chunk_size * step.objective.width >= 2 * _SMALLEST_CHUNK:
        yield "a smaller --chunk-size"
    yield ("--no-train-lm-head, or " if step.train_lm_head else "") + "a smaller --draft-vocab-size"


def _bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
