"""Compiling: XLA's options for the step, and a cache that spares later starts their autotuning."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.stages import Compiled, Lowered

from jaxdraft import files

# Only cuBLAS adds a product to a sum in place, and multiplies FP8 on every GPU that has it.
_OPTIONS: dict[str, dict[str, Any]] = {"gpu": {"xla_gpu_enable_triton_gemm": False}}


def compile_for(platform: str, lowered: Lowered) -> Compiled:
    return lowered.compile(_OPTIONS.get(platform))


def keep_compiled_programs() -> None:
    """JAX's own setting wins: JAX_COMPILATION_CACHE_DIR, or JAX_ENABLE_COMPILATION_CACHE=false."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder() / "programs"))


@contextmanager
def uncached() -> Iterator[None]:
    """A program for an absent GPU can be stored, but not read back."""
    before = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    _set_caching(False)
    try:
        yield
    finally:
        _set_caching(before)


def _set_caching(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()  # JAX reads the setting once.
