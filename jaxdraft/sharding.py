"""The devices of a run, and how arrays are laid out over them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

AXIS = "devices"


def device_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    return Mesh(np.array(devices or jax.devices()), (AXIS,))


def shard_axis(shape: tuple[int, ...], num_devices: int) -> int | None:
    """The axis along which a weight, its gradient and its optimizer state are split. Vectors stay whole."""
    if len(shape) < 2:
        return None
    return next((axis for axis, size in enumerate(shape) if size % num_devices == 0), None)


def weight_spec(shape: tuple[int, ...], num_devices: int) -> PartitionSpec:
    axis = shard_axis(shape, num_devices)
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)


def weight_sharding(shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, weight_spec(shape, mesh.size))


def compute_dtype(name: str, platform: str | None = None) -> np.dtype:
    """Resolves `--dtype`. On a CPU, XLA's float32 is faster than its bfloat16."""
    if name == "auto":
        name = "float32" if (platform or jax.default_backend()) == "cpu" else "bfloat16"
    return jnp.dtype(name)


def place(array: ArrayLike, dtype: DTypeLike, sharding: NamedSharding) -> jax.Array:
    """Puts an array that every process has onto the devices. No device holds more than its shard."""
    host = np.asarray(array)
    # A copy, because a CPU device would share the host's memory, and a donated buffer is overwritten.
    return jax.make_array_from_callback(
        host.shape, sharding, lambda part: np.array(host[part], dtype, order="C")
    )


def replicate(array: ArrayLike, dtype: DTypeLike, mesh: Mesh) -> jax.Array:
    return place(array, dtype, NamedSharding(mesh, PartitionSpec()))


def barrier(name: str) -> None:
    """Waits for every process of the run."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)
