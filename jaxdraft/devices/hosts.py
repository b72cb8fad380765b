"""Joining a run's processes, and finding out early whether their devices can talk."""

import os
import sys
import threading
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdraft import console
from jaxdraft.config.train import HostSettings
from jaxdraft.devices import slurm
from jaxdraft.devices.pools import claim_most_of_each_card, require_free_cards
from jaxdraft.devices.programs import keep_compiled_programs
from jaxdraft.errors import UserError
from jaxdraft.sharding import AXIS, device_mesh

# Bytes a device. Some faults of NCCL show only from 512 KiB up, and the rate only in a long exchange.
_PROBE_BYTES = {"gpu": 256_000_000, "cpu": 1_000_000}
_REMEDY = (
    "On hosts whose cards are joined by PCIe alone, peer-to-peer copies can hang: set NCCL_P2P_DISABLE=1 and "
    "start again. NCCL 2.26 fails on the RTX PRO 6000, and 2.31 works. NCCL_DEBUG=INFO shows more, and "
    "--collective-timeout sets the limit."
)


def start_devices(settings: HostSettings) -> Mesh:
    """Call this before anything else touches a device."""
    claim_most_of_each_card()
    keep_compiled_programs()
    if not jax.distributed.is_initialized():
        _join(settings)
    require_free_cards()
    mesh = device_mesh()
    if mesh.size > 1:
        check_collective(lambda: exchange_rate(mesh) is not None, settings.collective_timeout)
    return mesh


def _join(settings: HostSettings) -> None:
    address, count, number = settings.coordinator_address, settings.num_processes, settings.process_id
    if count is None and "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("Leave torchrun out: one process drives all of a host's cards.")
    if (address, count, number) == (None, None, None) or count == 1:
        if count is None and slurm.in_several_tasks():
            cards = slurm.local_device_ids()
            jax.distributed.initialize(cluster_detection_method="slurm", local_device_ids=cards)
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
