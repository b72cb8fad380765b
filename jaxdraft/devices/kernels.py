"""Which attention kernel a run uses. On a GPU, the fused one must first agree with the XLA one."""

import dataclasses
import functools
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxdraft import console
from jaxdraft.devices import gpus
from jaxdraft.errors import UserError
from jaxdraft.ops.attention import Attended, Kernel, KeyValues, Ranges, attend, attend_densely
from jaxdraft.ops.blockwise import Blockwise

if TYPE_CHECKING:
    from jaxdraft.ops.fused import Fused

Choice = Literal["auto", "xla", "pallas"]
_Trial = tuple[Array, KeyValues, Ranges, Attended]

# On a GPU the host waits for the GPU after each block of keys, so a block has at least this many scores.
_FEWEST_SCORES = 2**25
_INTERPRETED_SHARED_MEMORY = 101_376
# The two kernels' bfloat16 rounding differs by a fifth of this. A float32 product on a GPU is finer still.
TOLERANCE = 0.02
_TIMED_RUNS = 5


@dataclass(frozen=True)
class HeadShape:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int


def present_kernel(choice: Choice, shape: HeadShape, dtype: DTypeLike) -> Kernel:
    """For the devices at hand."""
    return choose_kernel(choice, shape, dtype, gpus.shared_memory(jax.local_devices()[0]))


def suited_to_length(kernel: Kernel, sample_length: float) -> Kernel:
    """Short samples leave most of a CPU's usual blocks masked."""
    return Blockwise(64, 128) if kernel == Blockwise() and sample_length <= 512 else kernel


def choose_kernel(choice: Choice, shape: HeadShape, dtype: DTypeLike, shared_memory: int | None) -> Kernel:
    """`shared_memory` is the GPU's, in bytes a block, or None off a GPU. On a GPU this runs both kernels."""
    kernel = plan_kernel(choice, shape, dtype, shared_memory)
    if isinstance(kernel, Blockwise):
        return kernel
    if shared_memory is None:
        console.warn("there is no GPU, so --attention pallas is interpreted, which is very slow")
        return kernel
    plain = _blockwise_on_gpu(shape)
    # With few programs, each visits several blocks in the short trial, as they do in a long row.
    few_programs = dataclasses.replace(cast("Fused", kernel), most_context_programs=3 * shape.kv_heads)
    won = autotune(kernel, plain, shape, dtype, few_programs, forced=choice == "pallas") is kernel
    # Every host must compile the same step, whatever its own timings were.
    if multihost_utils.process_allgather(np.array(won)).all():
        return kernel
    if won:
        console.note("attention: using xla after all, as another host does")
    return plain


def plan_kernel(choice: Choice, shape: HeadShape, dtype: DTypeLike, shared_memory: int | None) -> Kernel:
    """The kernel that `choose_kernel` is expected to take. Runs nothing."""
    plain = Blockwise() if shared_memory is None else _blockwise_on_gpu(shape)
    if choice == "xla" or (choice == "auto" and shared_memory is None):
        return plain
    try:
        from jaxdraft.ops.fused import (
            Fused,  # JAX has deprecated Triton, and may drop it.
            choose_tiles,  # JAX has deprecated Triton, and may drop it.
        )
    except ImportError as error:
        _reject(f"needs Pallas's Triton backend, which this JAX lacks ({error})", forced=choice == "pallas")
        return plain
    room = shared_memory or _INTERPRETED_SHARED_MEMORY
    tiles = choose_tiles(shape.key_size, shape.value_size, jnp.dtype(dtype).itemsize, room)
    return Fused(tiles, interpret=shared_memory is None)


def autotune(
    fused: Kernel,
    plain: Kernel,
    shape: HeadShape,
    dtype: DTypeLike,
    checked: Kernel | None = None,
    *,
    forced: bool,
    queries: int = 1024,
) -> Kernel:
    """Returns the faster kernel that is right. A forced one need not be faster, but must still be right.

    `checked` is the form of `fused` whose results are compared, if that is not the one to be timed.
    """
    trial = make_trial(shape, dtype, queries, 4 * queries)
    expected = pull_back(plain, *trial)
    try:
        errors = relative_errors(pull_back(checked or fused, *trial), expected)
        fused_seconds = _seconds(fused, trial)
    except Exception as error:  # Pallas, Triton, XLA and the driver each have their own kinds.
        reason = str(error).strip().partition("\n")[0]
        _reject(f"does not compile or run here ({type(error).__name__}: {reason})", forced)
        return plain
    for name, difference in errors.items():
        if difference > TOLERANCE:
            _reject(f"is wrong here: its {name} is {difference:.1%} off the XLA kernel's", forced)
            return plain
    plain_seconds = _seconds(plain, trial)
    chosen = fused if forced or fused_seconds <= plain_seconds else plain
    console.note(
        f"attention: using {'pallas' if chosen is fused else 'xla'}. The kernels agree to "
        f"{max(errors.values()):.2%}; a trial pass took {fused_seconds * 1000:.2f} ms with pallas "
        f"and {plain_seconds * 1000:.2f} ms with xla"
    )
    return chosen


def make_trial(shape: HeadShape, dtype: DTypeLike, count: int, tokens: int) -> _Trial:
    """Like a chunk of training: the replies of a long sample and a short one, then unused slots."""
    boundary = tokens - count + 5
    replies = np.arange(boundary - count // 2, boundary), np.arange(tokens - count * 7 // 16, tokens)
    last = np.concatenate(replies)
    last = np.pad(last, (0, count - len(last)), constant_values=-1)
    ranges = Ranges(jnp.asarray(np.where(last < boundary, 0, boundary)), jnp.asarray(last))
    random = np.random.default_rng(0)

    def draw(*sizes: int, scale: float = 1.0, dtype: DTypeLike = dtype) -> Array:
        # A long row repeats a span whose length is no multiple of a block's.
        values = random.standard_normal((min(sizes[0], 1021), *sizes[1:]), np.float32) * scale
        return jnp.asarray(values.astype(dtype))[np.arange(sizes[0]) % len(values)]

    queries = draw(count, shape.heads, shape.key_size, scale=shape.key_size**-0.5)
    context = KeyValues(*(draw(tokens, shape.kv_heads, size) for size in (shape.key_size, shape.value_size)))
    upstream = Attended(draw(count, shape.heads, shape.value_size), draw(count, shape.heads, dtype="float32"))
    return queries, context, ranges, upstream


@functools.partial(jax.jit, static_argnums=0)
def pull_back(
    kernel: Kernel | None, queries: Array, context: KeyValues, ranges: Ranges, upstream: Attended
) -> dict[str, Array]:
    """A kernel of None is dense attention."""
    function = functools.partial(attend, kernel) if kernel else attend_densely
    attended, backward = jax.vjp(functools.partial(function, ranges=ranges), queries, context)
    d_queries, d_context = backward(upstream)
    return {
        "output": attended.output,
        # MASKED would swamp every difference.
        "log-sum-exp": jnp.maximum(attended.log_sum_exp, -1),
        "gradient of the queries": d_queries,
        "gradient of the keys": d_context.keys,
        "gradient of the values": d_context.values,
    }


def relative_errors(found: dict[str, Array], expected: dict[str, Array]) -> dict[str, float]:
    """Of the worst query or key, so that a fault at one block's edge is not averaged away."""

    @jax.jit
    def worst(found: Array, expected: Array) -> Array:
        found, expected = (array.astype(jnp.float32).reshape(len(array), -1) for array in (found, expected))
        sizes = jnp.linalg.norm(expected, axis=1)
        errors = jnp.linalg.norm(found - expected, axis=1) / (sizes + sizes.mean())
        return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()

    return {name: float(worst(found[name], expected[name])) for name in expected}


def _blockwise_on_gpu(shape: HeadShape) -> Blockwise:
    keys = 1024 if shape.heads >= 32 else 2048
    return Blockwise(max(1 << (_FEWEST_SCORES // (shape.heads * keys) - 1).bit_length(), 512), keys)


def _reject(fault: str, forced: bool) -> None:
    if forced:
        raise UserError(f"--attention pallas: the fused kernel {fault}. Use --attention xla.")
    console.warn(
        f"the fused attention kernel {fault}; using the XLA kernel. It gives the same results, but a step "
        "takes an estimated 1.4 times as long on samples of 2,000 tokens, and 2.5 times on those of 32,768"
    )


def _seconds(kernel: Kernel, trial: _Trial) -> float:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(pull_back(kernel, *trial))
        return time.perf_counter() - start

    return min(once() for _ in range(_TIMED_RUNS))
