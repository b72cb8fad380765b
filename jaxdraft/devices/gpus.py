"""The GPUs that jaxdraft knows, and compiling for them, whether or not they are there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib import resources
from typing import Any

import jax
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from jaxdraft import files
from jaxdraft.devices.cuda_plugin import load_deferred_plugin
from jaxdraft.errors import UserError

_OPTIONS: dict[str, dict[str, Any]] = {
    # Only cuBLAS adds a product to a sum in place, and multiplies FP8 on every GPU that has it.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
    # Without this, the optimizer's state is copied before it is updated in place.
    "cpu": {"xla_cpu_copy_insertion_use_region_analysis": True},
}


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
    set_caching(False)
    try:
        yield
    finally:
        set_caching(before)


def set_caching(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()  # JAX reads the setting once.


@dataclass(frozen=True)
class Rates:
    """What a GPU sustains, in FLOPs or bytes a second. docs/results.md says where each comes from."""

    bfloat16: float
    fp8: float
    float32: float
    attention: float
    memory: float
    link: float  # what a GPU sends in a collective
    host_copy: float  # to each GPU

    def products(self, hlo_type: str) -> float:
        return self.fp8 if hlo_type.startswith("f8") else self.bfloat16 if "16" in hlo_type else self.float32


@dataclass(frozen=True)
class _Chip:
    """What XLA's description of a GPU needs beside `Gpu`'s fields, under XLA's names."""

    core_count: int
    fpus_per_core: int
    threads_per_core_limit: int
    clock_rate_ghz: float
    memory_bandwidth: int
    l2_cache_size: int


@dataclass(frozen=True)
class Gpu:
    name: str
    device_kind: str  # A pattern for the name that the driver gives it.
    peak_flops: float  # Dense bfloat16 products summed in float32, by the maker's figures.
    shared_memory: int  # Bytes that one block may ask for.
    compute_capability: str
    memory: int | None = None  # Bytes, as CUDA reports them. Known for the GPUs that can be compiled for.
    rates: Rates | None = None  # Known for the same.


_RTX_PRO_6000_RATES = Rates(400e12, 608e12, 80e12, 250e12, 1.4e12, 35e9, 10e9)
_H100_RATES = Rates(700e12, 1200e12, 50e12, 400e12, 2.8e12, 300e9, 10e9)
_H200_RATES = replace(_H100_RATES, memory=4.0e12)
_B200_RATES = Rates(1400e12, 2500e12, 55e12, 500e12, 6.4e12, 600e9, 10e9)
_A100_RATES = Rates(240e12, 240e12, 17e12, 150e12, 1.7e12, 200e9, 10e9)  # It has no FP8.
_L40S_RATES = Rates(220e12, 400e12, 60e12, 130e12, 0.67e12, 15e9, 10e9)
_RTX_5090_RATES = Rates(190e12, 380e12, 70e12, 130e12, 1.4e12, 20e9, 10e9)


# By their data sheets, for the GPUs that have no description in gpu_specs/.
_CHIPS = {
    "h200": _Chip(132, 128, 2048, 1.98, 4800 * 10**9, 50 * 2**20),
    "b200": _Chip(148, 128, 2048, 1.965, 7672 * 10**9, 126 * 2**20),
    "a100": _Chip(108, 64, 2048, 1.41, 2039 * 10**9, 40 * 2**20),
    "l40s": _Chip(142, 128, 1536, 2.52, 864 * 10**9, 96 * 2**20),
    "rtx-5090": _Chip(170, 128, 1536, 2.41, 1792 * 10**9, 96 * 2**20),
}
# Pallas tells an absent GPU's capability from its name. Its list lacks these, but has GPUs like them.
_ALIKE = {"l40s": ", as NVIDIA L40", "rtx-5090": ", as NVIDIA RTX PRO 5000"}


# The first match wins, so a variant comes before its family.
_GPUS = (
    Gpu("rtx-pro-6000-max-q", "RTX PRO 6000 .*Max-Q", 439e12, 101_376, "12.0"),
    # Sold as 96 GB. nvidia-smi shows 97,887 MiB, of which the driver keeps some: CUDA sees 94.97 GiB.
    Gpu("rtx-pro-6000", "RTX PRO 6000", 504e12, 101_376, "12.0", 97_250 * 2**20, _RTX_PRO_6000_RATES),
    Gpu("h100-pcie", "H100 PCIe", 756e12, 232_448, "9.0"),
    Gpu("h100-nvl", "H[12]00 NVL", 835e12, 232_448, "9.0"),
    Gpu("h100", "H100", 989e12, 232_448, "9.0", 84_942_979_072, _H100_RATES),
    Gpu("h200", "G?H200", 989e12, 232_448, "9.0", 143_155 * 2**20, _H200_RATES),
    Gpu("b200", "B200", 2250e12, 232_448, "10.0", 182_630 * 2**20, _B200_RATES),
    Gpu("a100", "A100", 312e12, 166_912, "8.0", 81_152 * 2**20, _A100_RATES),  # With 80 GB.
    Gpu("l40s", "L40S", 362e12, 101_376, "8.9", 45_455 * 2**20, _L40S_RATES),
    Gpu("rtx-5090", "RTX 5090", 210e12, 101_376, "12.0", 32_112 * 2**20, _RTX_5090_RATES),
    Gpu("rtx-4090", "RTX 4090", 165e12, 101_376, "8.9"),
)
# The GPUs that can be compiled for.
GPUS = {gpu.name: gpu for gpu in _GPUS if gpu.memory}

# No GPU with bfloat16 products has less.
_LEAST_SHARED_MEMORY = 101_376


def recognise(device: jax.Device) -> Gpu | None:
    """The GPU of a device, present or absent. None for a CPU, or a GPU that is not listed."""
    return next((gpu for gpu in _GPUS if re.search(rf"\b{gpu.device_kind}\b", device.device_kind)), None)


def shared_memory(device: jax.Device) -> int | None:
    """Bytes of shared memory that a block may use. None unless the device is a GPU."""
    if device.platform != "gpu":
        return None
    gpu = recognise(device)
    listed = gpu.shared_memory if gpu else _LEAST_SHARED_MEMORY
    return getattr(device, "shared_memory_per_block_optin", listed)


def absent_devices(gpu: str, count: int) -> list[jax.Device]:
    """Devices to compile for, under `compiling_for`. Nothing can run on them."""
    if gpu not in GPUS:
        raise UserError(f"--gpu: cannot compile for {gpu!r}. Choose from {', '.join(GPUS)}.")
    jax.devices()  # JAX looks for its plugins now.
    try:
        load_deferred_plugin()
        topology = topologies.get_topology_desc(
            gpu, "cuda", target_config=description(GPUS[gpu]), topology=f"1x1x{count}"
        )
    except (ImportError, RuntimeError) as error:
        if isinstance(error, jax.errors.JaxRuntimeError):  # The plugin is there, and has its own complaint.
            raise
        raise UserError(
            f"compiling for --gpu {gpu} needs JAX's CUDA plugin. Install the `plan` extra "
            "(pip install 'jaxdraft[plan]': 1.1 GB, Linux only); it needs no GPU and no driver. "
            "If it is installed, set JAX_PLATFORMS=cpu."
        ) from error
    return topology.devices


@contextmanager
def compiling_for(mesh: Mesh) -> Iterator[None]:
    """Trace and lower inside this: a Pallas kernel learns its GPU from the abstract mesh."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), uncached():
        yield


def description(gpu: Gpu) -> str:
    """XLA's own description of the GPU, or else that of the RTX PRO 6000 with this GPU's figures."""
    chip = _CHIPS.get(gpu.name)
    name = "rtx-pro-6000" if chip else gpu.name
    text = (resources.files("jaxdraft.devices") / "gpu_specs" / f"{name}.txtpb").read_text()
    if chip is None:
        return text
    major, minor = map(int, gpu.compute_capability.split("."))
    fields = asdict(chip) | {
        "device_memory_size": gpu.memory,
        "shared_memory_per_block_optin": gpu.shared_memory,
        "shared_memory_per_core": gpu.shared_memory + 1024,  # CUDA keeps that much for each block.
        "major": major,
        "minor": minor,
        "feature_extension": "ACCELERATED_FEATURES" if major >= 9 else "NONE",
        "device_description_str": f'"NVIDIA {gpu.name.upper().replace("-", " ")}{_ALIKE.get(gpu.name, "")}"',
    }
    return re.sub(
        r"(?m)^( *)(\w+): (.+)$", lambda line: f"{line[1]}{line[2]}: {fields.get(line[2], line[3])}", text
    )
