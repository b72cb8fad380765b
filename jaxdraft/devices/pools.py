"""How much of each card's memory JAX takes, and how much of that is free."""

import math
import os
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdraft import console
from jaxdraft.devices import nvml
from jaxdraft.errors import UserError

# The share of a card that JAX gets. NCCL and the CUDA context need some of the rest.
USABLE_SHARE = 0.92


def claim_most_of_each_card() -> None:
    """Call this before JAX touches a card, or it keeps to 75%. The user's own setting wins."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_SHARE))


def require_free_cards() -> None:
    """Call this before the first array is made. On a card that is mostly taken, JAX would claim all that is
    left, and whatever failed next would be blamed."""
    for device, free in zip(jax.local_devices(), nvml.free_bytes(), strict=False):
        pool = device.memory_stats() or {}
        if (left := free + pool.get("pool_bytes", 0)) < pool.get("bytes_limit", 0) / 2:
            have, want = map(console.format_bytes, (left, pool["bytes_limit"]))
            raise UserError(
                f"Another program holds card {device.local_hardware_id}: {have} is free, and JAX would take "
                f"{want}. If a server still runs, stop it, or name other cards in CUDA_VISIBLE_DEVICES. To "
                "share the card, set XLA_PYTHON_CLIENT_MEM_FRACTION to the share that is free."
            )


def free_device_bytes() -> float:
    """What JAX can really have on the run's tightest device, so that every host fits the same step to it.
    Infinite on a CPU."""
    return float(multihost_utils.process_allgather(np.float32(_free_on_this_host())).min())


def _free_on_this_host() -> float:
    pools = [device.memory_stats() or {} for device in jax.local_devices()]
    if not all("bytes_limit" in pool for pool in pools):
        return math.inf
    # JAX's limit is a share of the whole card, even while a server holds most of it.
    unclaimed: Sequence[float] = nvml.free_bytes() or [math.inf] * len(pools)
    return min(
        min(pool["bytes_limit"], pool.get("pool_bytes", 0) + free) - pool["bytes_in_use"]
        for pool, free in zip(pools, unclaimed, strict=True)
    )
