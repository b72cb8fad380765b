"""Joining a run's processes, and finding out early whether their devices can talk."""

import os
import sys
import threading
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdraft.config.train import HostSettings
from jaxdraft.errors import UserError
from jaxdraft.sharding import AXIS, device_mesh, place
from jaxdraft.train.memory import claim_most_of_each_card

_REMEDY = (
    "On hosts whose cards are joined by PCIe alone, peer-to-peer copies can hang: set NCCL_P2P_DISABLE=1 and "
    "start again. NCCL_DEBUG=INFO shows more, and --collective-timeout sets the limit."
)


def start_devices(settings: HostSettings) -> Mesh:
    """Call this before anything else touches a device."""
    claim_most_of_each_card()
    if not jax.distributed.is_initialized():
        _join(settings)
    mesh = device_mesh()
    if mesh.size > 1:
        check_collective(lambda: _exchange(mesh), settings.collective_timeout)
    return mesh


def _join(settings: HostSettings) -> None:
    address, count, number = settings.coordinator_address, settings.num_processes, settings.process_id
    if count is None and "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("Leave torchrun out: one process drives all of a host's cards.")
    if (address, count, number) == (None, None, None) or count == 1:
        if count is None and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            jax.distributed.initialize(cluster_detection_method="slurm")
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


def _exchange(mesh: Mesh) -> bool:
    numbers = place(np.arange(mesh.size), np.int32, NamedSharding(mesh, PartitionSpec(AXIS)))
    total = jax.jit(lambda parts: parts.sum(), out_shardings=NamedSharding(mesh, PartitionSpec()))(numbers)
    return int(total) == sum(range(mesh.size))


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
        raise UserError(f"The devices' first exchange failed: {error}\n{_REMEDY}") from error
    finally:
        timer.cancel()
    if not right:
        raise UserError(f"The devices' first exchange gave a wrong sum. {_REMEDY}")
