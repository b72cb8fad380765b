"""Rows from the reader onto the devices. Each process reads only the rows of its own devices.

While the devices work on one microbatch, the next is being copied to them, and a further one is being read.
"""

import functools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from jaxdraft.config.training import RowsSettings
from jaxdraft.data.batches import Collator, HostBatch, Row, RowReader, row_bytes
from jaxdraft.data.codecs import Codec
from jaxdraft.data.dataset import Skips
from jaxdraft.data.packing import pack, seeded, shuffle_rows
from jaxdraft.data.schedule import cut_for_rows, usable_samples
from jaxdraft.sharding import AXIS
from jaxdraft.storage.inputs import open_features

_MOST_ROWS_AHEAD = 16
_FEWEST_READERS = 4


def feed(
    reader: RowReader, microbatches: Int[np.ndarray, "microbatches devices"], mesh: Mesh, prefetch_gib: float
) -> Generator[Row[Array], None, None]:
    """Yields a microbatch's rows, end to end and split by device, once they are on the devices and the next
    one's copies have started. On a GPU those could not start later: the step holds the thread that launches
    it, and a copy waits for the work that was queued before it."""
    local = [number for number, device in enumerate(mesh.devices.flat) if device in mesh.local_devices]
    lengths, collator = reader.plan.lengths[microbatches[:, 0]], Collator(reader)
    batches = read_ahead(collator, microbatches[:, local], lengths, prefetch_gib * 2**30)
    unpacker = _unpacker(mesh, reader.features.info.codec, reader.features.info.hidden_size)
    with closing(batches), ThreadPoolExecutor(len(local), "copy") as copiers:
        loader = _DeviceLoader(collator, mesh, copiers)
        sent: HostBatch[Array] | None = loader.send(batches)
        for index in range(len(microbatches)):
            with jax.profiler.TraceAnnotation("wait for data"):
                rows = unpacker(jax.block_until_ready(sent))
                sent = None  # Its memory is free for the next.
                if index + 1 < len(microbatches):
                    sent = loader.send(batches)
            yield rows
            del rows


def read_ahead(
    collator: Collator,
    microbatches: Int[np.ndarray, "microbatches local"],
    lengths: Int[np.ndarray, "microbatches"],
    budget: float,
) -> grain.DatasetIterator:
    """The rows in order. Whatever the byte budget, a microbatch is ahead and each device has a reader."""
    numbers, devices = microbatches.ravel().tolist(), microbatches.shape[1]
    fitting = budget // row_bytes(int(lengths.max()), collator.reader.features.info)
    ahead = int(max(min(fitting, _MOST_ROWS_AHEAD), devices))
    batches = grain.MapDataset.range(len(numbers)).map(
        lambda index: collator.pack(numbers[index], int(lengths[index // devices]))
    )
    options = grain.ReadOptions(max(min(_FEWEST_READERS, ahead), devices), prefetch_buffer_size=ahead)
    return iter(batches.to_iter_dataset(options))


class _DeviceLoader:
    def __init__(self, collator: Collator, mesh: Mesh, copiers: ThreadPoolExecutor) -> None:
        self._collator, self._mesh, self._copiers = collator, mesh, copiers
        self._blank = functools.lru_cache(mesh.size)(self._make_blank)

    def send(self, batches: Iterator[HostBatch[np.ndarray]]) -> HostBatch[Array]:
        """Starts a copy to each device as its row arrives, and does not wait for them to end."""
        started = [self._copiers.submit(self._put, next(batches), d) for d in self._mesh.local_devices]
        return jax.tree.map(self._join, *(copy.result() for copy in started))

    def _put(self, batch: HostBatch[np.ndarray], device: jax.Device) -> HostBatch[Array]:
        marks, *sent = jax.device_put(batch, device)
        blank = self._blank(len(marks.token_ids), device)
        return HostBatch(marks, *(some + rest[len(some) :] for some, rest in zip(sent, blank, strict=True)))

    def _make_blank(self, length: int, device: jax.Device) -> list[list[Any]]:
        """One block of zeros of each kind stays on the device, and stands in for all that are not sent."""
        _, *kinds = self._collator.blank(length)
        return [jax.tree.map(lambda a: jnp.zeros_like(a, device=device), b[:1]) * len(b) for b in kinds]

    def _join(self, *parts: Array) -> Array:
        shape = (self._mesh.size * len(parts[0]), *parts[0].shape[1:])
        sharding = NamedSharding(self._mesh, PartitionSpec(AXIS))
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)


@functools.cache
def _unpacker(mesh: Mesh, codec: Codec, hidden_size: int) -> Any:
    spec, unpack_one = PartitionSpec(AXIS), functools.partial(unpack, codec=codec, hidden_size=hidden_size)
    unpack_each = jax.shard_map(unpack_one, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(unpack_each, out_shardings=NamedSharding(mesh, spec))


def unpack(batch: HostBatch[Array], codec: Codec, hidden_size: int) -> Row[Array]:
    marks, *kinds = batch
    aux, last = ([jnp.concatenate(parts) for parts in zip(*blocks, strict=True)] for blocks in kinds)
    among_supervised = jnp.where(marks.loss_mask, jnp.cumsum(marks.loss_mask) - 1, len(last[0]))
    aux = [part[: len(marks.token_ids)] for part in aux]
    last = [part.at[among_supervised].get(mode="fill", fill_value=0) for part in last]
    return Row(*marks, *(codec.decode_on_device(arrays, hidden_size, jnp) for arrays in (aux, last)))


def open_rows(settings: RowsSettings) -> grain.MapDataset:
    """Packed rows on the host, for a training loop of the user's own."""
    skips, length = Skips(settings.max_bad_share), settings.total_seq_len
    features = open_features(settings.data_path, settings.target_layer_ids, skips)
    segments = cut_for_rows(features.index, usable_samples(features.index), settings, 0)
    random = seeded(settings.seed)
    packed = pack(segments, np.arange(len(segments)), length, settings.batch_size, random)
    plan = shuffle_rows(packed, 1, random)
    reader = RowReader(features, plan, np.iinfo(np.int32).max, skips)  # No target limits the token ids here.
    return grain.MapDataset.range(len(plan)).map(lambda number: reader.read(number, length)._asdict())
