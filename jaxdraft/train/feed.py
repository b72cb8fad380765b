"""Rows from the reader onto the devices. Each process reads only the rows of its own devices."""

from collections.abc import Generator
from contextlib import closing

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from jaxdraft.data.rows import Row, RowReader
from jaxdraft.sharding import AXIS


def feed(
    reader: RowReader, rounds: Int[np.ndarray, "rounds devices"], mesh: Mesh, prefetch_gib: float
) -> Generator[Row[Array], None, None]:
    """Yields each round's rows, end to end, split by device. Reading runs ahead; a copy to the devices
    starts only when asked for, so the caller decides how many rows they hold."""
    sharding = NamedSharding(mesh, PartitionSpec(AXIS))
    devices = list(mesh.devices.flat)
    local = [place for place, device in enumerate(devices) if device.process_index == jax.process_index()]
    lengths = reader.plan.lengths[rounds[:, 0]].repeat(len(local))

    def join(*parts: Array) -> Array:
        shape = (mesh.size * len(parts[0]), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    with closing(iter(reader.stream(rounds[:, local].ravel(), lengths, prefetch_gib * 2**30))) as rows:
        for _ in rounds:
            yield jax.tree.map(join, *(jax.device_put(next(rows), devices[place]) for place in local))
