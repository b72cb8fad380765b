"""Starting a run's devices: joining its processes, a first exchange, and each GPU's free memory."""

import ctypes
import functools
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdraft import console
from jaxdraft.config.training import HostSettings
from jaxdraft.devices.gpus import keep_compiled_programs, set_caching
from jaxdraft.errors import UserError
from jaxdraft.sharding import AXIS, device_mesh

# The share of a GPU that JAX gets. NCCL and the CUDA context need some of the rest.
USABLE_SHARE = 0.92
# Bytes a device. Some faults of NCCL show only from 512 KiB up, and the rate only in a long exchange.
_PROBE_BYTES = {"gpu": 256_000_000, "cpu": 1_000_000}
_REMEDY = (
    "On hosts whose GPUs are joined by PCIe alone, peer-to-peer copies can hang: set NCCL_P2P_DISABLE=1 and "
    "start again. NCCL 2.26 fails on the RTX PRO 6000, and 2.31 works. NCCL_DEBUG=INFO shows more, and "
    "--collective-timeout sets the limit."
)


def start_devices(settings: HostSettings) -> Mesh:
    """Call this before anything else touches a device."""
    claim_most_of_each_gpu()
    keep_compiled_programs()
    if not jax.distributed.is_initialized():
        _join(settings)
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        set_caching(False)  # There, the collectives of a program from the cache can deadlock.
    require_free_gpus()
    mesh = device_mesh()
    if mesh.size > 1:
        check_collective(lambda: exchange_rate(mesh) is not None, settings.collective_timeout)
    return mesh


def claim_most_of_each_gpu() -> None:
    """Call this before JAX touches a GPU, or it keeps to 75%. The user's own setting wins."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_SHARE))


def require_free_gpus() -> None:
    """Call this before the first array is made. On a GPU that is mostly taken, JAX would claim all that is
    left, and whatever failed next would be blamed."""
    for device, free in zip(jax.local_devices(), _unclaimed_bytes(), strict=False):
        pool = device.memory_stats() or {}
        if (left := free + pool.get("pool_bytes", 0)) < pool.get("bytes_limit", 0) / 2:
            have, want = map(console.format_bytes, (left, pool["bytes_limit"]))
            raise UserError(
                f"Another program holds GPU {device.local_hardware_id}: {have} is free, and JAX would take "
                f"{want}. If a server still runs, stop it, or name other GPUs in CUDA_VISIBLE_DEVICES. To "
                "share the GPU, set XLA_PYTHON_CLIENT_MEM_FRACTION to the share that is free."
            )


def free_device_bytes() -> float:
    """What JAX can really have on the run's tightest device, so that every host fits the same step to it.
    Infinite on a CPU."""
    return float(multihost_utils.process_allgather(np.float32(_free_on_this_host())).min())


def power_watts() -> float | None:
    """The mean over this process's GPUs."""
    milliwatts = _read_nvml("nvmlDeviceGetPowerUsage")
    return sum(milliwatts) / len(milliwatts) / 1000 if milliwatts else None


def exchange_rate(mesh: Mesh) -> float | None:
    """Makes the step's two exchanges. Returns the bytes a second that a device sent, or None if the sums
    are wrong."""
    platform, devices = mesh.devices.flat[0].platform, mesh.size
    count = _PROBE_BYTES.get(platform, _PROBE_BYTES["gpu"]) // 4 // devices * devices

    def exchange() -> jax.Array:
        pattern = jnp.arange(count, dtype=jnp.float32) % 251
        share = jax.lax.psum_scatter(pattern + jax.lax.axis_index(AXIS), AXIS, tiled=True)
        wrong = jax.lax.all_gather(share, AXIS, tiled=True) != devices * pattern + sum(range(devices))
        return jax.lax.psum(wrong.sum(), AXIS)

    on_each = jax.shard_map(exchange, mesh=mesh, in_specs=(), out_specs=PartitionSpec(), check_vma=False)
    count_wrong = jax.jit(on_each, out_shardings=NamedSharding(mesh, PartitionSpec()))
    if count_wrong():  # The first call compiles, and sets up the connections.
        return None
    started = time.perf_counter()
    if count_wrong():
        return None
    rate = 2 * 4 * count * (devices - 1) / devices / (time.perf_counter() - started)
    console.note(f"The {devices} devices exchange {console.format_bytes(rate)}/s each.")
    return rate


def check_collective(exchange: Callable[[], bool], seconds: float) -> None:
    """A hung collective cannot be interrupted, and blocks a normal exit too, so a timer ends the process."""

    def give_up() -> None:
        message = f"error: The devices' first exchange did not end within {seconds:g} s. {_REMEDY}"
        print(message, file=sys.stderr, flush=True)
        os._exit(2)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        right = exchange()
    except jax.errors.JaxRuntimeError as error:
        failure = f"The devices' first exchange failed: {error}".splitlines()
        raise UserError(console.Lines(*failure, _REMEDY)) from error
    finally:
        timer.cancel()
    if not right:
        raise UserError(f"The devices' first exchange gave a wrong sum. {_REMEDY}")


def _join(settings: HostSettings) -> None:
    address, count, number = settings.coordinator_address, settings.num_processes, settings.process_id
    if count is None and "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("Leave torchrun out: one process drives all of a host's GPUs.")
    if (address, count, number) == (None, None, None) or count == 1:
        if count is None and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            jax.distributed.initialize(cluster_detection_method="slurm", local_device_ids=local_device_ids())
        return
    if address is None or count is None or number is None or number >= count:
        raise UserError(
            "Several processes need --coordinator-address, --num-processes and a --process-id below it."
        )
    # By default JAX listens on every interface, even when told of a loopback address.
    bind = address if address.startswith(("127.", "localhost:")) else None
    jax.distributed.initialize(
        address, count, number, coordinator_bind_address=bind, cluster_detection_method="deactivate"
    )


def local_device_ids() -> list[int] | None:
    """The visible GPUs that this Slurm task drives. None leaves it to JAX: the user chose, or there are none.

    JAX takes the one numbered SLURM_LOCALID. A task that was given its own GPU has no such number, and a lone
    task would leave its other GPUs idle.
    """
    visible, tasks = _visible_gpus(), _tasks_on_this_host()
    if not visible or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    if _has_gpus_of_its_own() or (visible == 1 and int(os.environ.get("SLURM_GPUS_ON_NODE", tasks)) >= tasks):
        return list(range(visible))
    if visible % tasks:
        raise UserError(
            f"This host has {tasks} Slurm tasks and shows them {visible} GPUs, which do not divide among "
            "them. Use --ntasks-per-node=1, or name each task's GPUs in JAX_LOCAL_DEVICE_IDS."
        )
    first = int(os.environ["SLURM_LOCALID"]) * visible // tasks
    return list(range(first, first + visible // tasks))


def _visible_gpus() -> int:
    if (shown := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len(shown.replace(",", " ").split())
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _tasks_on_this_host() -> int:
    """Slurm writes "2(x3),1" for three hosts with two tasks and one with one."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    by_host = [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))]
    return by_host[min(int(os.environ.get("SLURM_NODEID", 0)), len(by_host) - 1)]


def _has_gpus_of_its_own() -> bool:
    """--gpus-per-task hides the other tasks' GPUs, unless the binding is turned off."""
    asked = "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    bindings = os.environ.get("SLURM_GPU_BIND", "") + os.environ.get("SLURM_TRES_BIND", "")
    return asked and "none" not in bindings


def _free_on_this_host() -> float:
    pools = [device.memory_stats() or {} for device in jax.local_devices()]
    if not all("bytes_limit" in pool for pool in pools):
        return math.inf
    # JAX's limit is a share of the whole GPU, even while a server holds most of it.
    unclaimed: Sequence[float] = _unclaimed_bytes() or [math.inf] * len(pools)
    return min(
        min(pool["bytes_limit"], pool.get("pool_bytes", 0) + free) - pool["bytes_in_use"]
        for pool, free in zip(pools, unclaimed, strict=True)
    )


def _unclaimed_bytes() -> list[int]:
    """For each of this process's GPUs, what nobody has claimed; or nothing, if that is unknown."""
    return [memory.free for memory in _read_nvml("nvmlDeviceGetMemoryInfo")]


@functools.cache
def _nvml() -> tuple[Any, list[Any]]:
    """NVML, which knows power draw and other programs' memory, and its handles for this process's GPUs."""
    if jax.default_backend() != "gpu":
        return None, []
    try:
        import pynvml

        pynvml.nvmlInit()
        addresses = [_bus_address(device.local_hardware_id) for device in jax.local_devices()]
        return pynvml, [pynvml.nvmlDeviceGetHandleByPciBusId(address) for address in addresses]
    except Exception:  # A missing package, library or permission only costs these readings.
        return None, []


def _bus_address(number: int) -> bytes:
    """CUDA numbers the GPUs that it is shown, fastest first, and NVML all of them, by their bus address."""
    cuda, gpu, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(32)
    if cuda.cuDeviceGet(ctypes.byref(gpu), number) or cuda.cuDeviceGetPCIBusId(address, len(address), gpu):
        raise OSError(f"CUDA has no GPU {number}")
    return address.value


def _read_nvml(function: str) -> list[Any]:
    nvml, handles = _nvml()
    if not handles:
        return []
    try:
        return [getattr(nvml, function)(handle) for handle in handles]
    except nvml.NVMLError:
        return []
