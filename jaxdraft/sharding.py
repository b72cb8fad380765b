"""The devices of a run, and how arrays are laid out over them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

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
