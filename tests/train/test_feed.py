import dataclasses
import threading
import time
from contextlib import closing

import jax
import numpy as np
import pytest

from jaxdraft.data import batches
from jaxdraft.data.batches import NO_ROW, Collator, RowReader, row_bytes
from jaxdraft.data.dataset import Example, Skips
from jaxdraft.data.packing import cut_segments, pack
from jaxdraft.data.schedule import microbatches
from jaxdraft.sharding import device_mesh
from jaxdraft.storage.inputs import open_features
from jaxdraft.storage.store import Store
from jaxdraft.storage.writer import StoreWriter
from jaxdraft.train import loader as feeding
from jaxdraft.train import memory
from jaxdraft.train.loader import feed, read_ahead
from tests.support import parity, training

PATIENCE = 120  # seconds after which an event that must come is taken to be missing


def reader_of(features, length):
    pieces = cut_segments(features.index, np.arange(len(features.index.lengths)), length, 3, 5)
    plan = pack(pieces, np.arange(len(pieces)), length, None, np.random.default_rng(0))
    return RowReader(features, plan, 160, Skips(0))


def wide_store(folder, storage):
    """Wide enough for outliers, and odd, with a shard for each sample. One sample's last state
    is an auxiliary one, and one is longer than a row."""
    rng, samples = np.random.default_rng(0), []
    for number, length in enumerate([9, 30, 100, 17, 22, 41, 6]):
        states = rng.standard_t(2, (length, 4, 161)) * rng.lognormal(size=161)
        mask = np.append(rng.random(length - 1) < 0.4, True)
        samples.append(
            Example(rng.integers(160, size=length), mask, states[:, :3], states[:, 3 - (number == 1)])
        )
    for sample in samples:
        with StoreWriter(folder, dataclasses.replace(parity.INFO, hidden_size=161), storage) as writer:
            writer.add(sample)
            writer.finish(samples)
    return folder


@pytest.mark.parametrize(("storage", "boundaries"), [("bfloat16", None), ("int8", None), ("int4", (2, 5))])
def test_the_devices_get_the_rows_that_the_host_would_decode(tmp_path, monkeypatch, storage, boundaries):
    monkeypatch.setattr(batches, "_SMALLEST_BLOCK", 1000)
    reader = reader_of(open_features(wide_store(tmp_path, storage), boundaries, Skips(0)), 50)
    numbers = microbatches(np.arange(len(reader.plan)), 4)
    assert NO_ROW in numbers and len(numbers) > 1
    for in_round, rows in zip(numbers, feed(reader, numbers, device_mesh(), 1), strict=True):
        wanted = jax.tree.map(lambda *parts: np.concatenate(parts), *(reader.read(n, 50) for n in in_round))
        wanted.last_state[~wanted.loss_mask] = 0
        for name, found in rows._asdict().items():
            assert found.dtype == getattr(wanted, name).dtype
            assert np.array_equal(found, getattr(wanted, name)), name


def test_codes_travel_and_unread_last_states_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_SMALLEST_BLOCK", 1)
    (sample,) = parity.random_examples([161])
    sample.loss_mask[:] = np.arange(161) > 140
    collator = Collator(reader_of(parity.InMemory([sample]), 160))
    assert sum(len(states) for (states,) in collator.pack(0, 160).last_states) == 20
    assert collator.pack(NO_ROW, 160)[1:] == ([], [])
    monkeypatch.undo()
    store = Store(parity.write_store(tmp_path, [sample], "int4"))
    monkeypatch.setattr("jaxdraft.data.codecs.Quantized.decode", None)
    batch = Collator(reader_of(store, 160)).pack(0, 160)
    assert {block[0][0].nbytes for block in batch.aux_states + batch.last_states} == {3 * 20, 20}


@dataclasses.dataclass
class Watched(parity.InMemory):
    """A row is one sample. `before_read` may hold a reader up."""

    before_read: object = lambda: None
    reads: list = dataclasses.field(default_factory=list)

    def read(self, stretches):
        self.before_read()
        self.reads.append(stretches)
        return super().read(stretches)


def test_rows_keep_their_order_and_are_read_no_further_ahead_than_their_bytes_allow():
    features = Watched(parity.random_examples([17] * 40))
    reader, numbers, rows = reader_of(features, 16), np.array([*range(39, -1, -1), NO_ROW]), []
    for batch in read_ahead(
        Collator(reader), numbers[:, None], np.full(41, 16), 2.5 * row_bytes(16, parity.INFO)
    ):
        rows.append(batch.marks)
        assert len(features.reads) <= len(rows) + 2
    assert [row.token_ids.tolist() for row in rows] == [
        reader.read(n, 16).token_ids.tolist() for n in numbers
    ]


def test_with_no_budget_each_of_eight_devices_still_has_a_reader_a_round_ahead():
    together, rounds_read = threading.Barrier(8, timeout=PATIENCE), threading.Semaphore(0)
    features = Watched(
        parity.random_examples([17] * 32), before_read=lambda: together.wait() or rounds_read.release()
    )
    ahead = read_ahead(Collator(reader_of(features, 16)), np.arange(32).reshape(4, 8), np.full(4, 16), 0)
    with closing(ahead):
        for _ in range(8):
            next(ahead)
        assert rounds_read.acquire(timeout=PATIENCE) and rounds_read.acquire(timeout=PATIENCE)
        assert len(list(ahead)) == 24


def test_the_next_round_is_on_its_way_before_a_round_is_launched(jaxdraft, store, tmp_path, monkeypatch):
    events, put, read, compile_step = [], feeding._DeviceLoader._put, Store.read_coded, memory.compile_step

    def watching(*arguments):
        compiled = compile_step(*arguments)

        def accumulate(*inputs):
            events.append("launch")
            return compiled.programs.accumulate(*inputs)

        return dataclasses.replace(compiled, programs=compiled.programs._replace(accumulate=accumulate))

    monkeypatch.setattr(memory, "compile_step", watching)
    monkeypatch.setattr(Store, "read_coded", lambda *arguments: time.sleep(0.02) or read(*arguments))
    monkeypatch.setattr(feeding._DeviceLoader, "_put", lambda *a: (put(*a), events.append("copy"))[0])
    jaxdraft(*training.command(store, tmp_path, "--rows-per-step", 8, "--max-steps", 2))
    copies = ["copy"] * 4
    assert events == [*copies, *copies, "launch", *copies, "launch", *copies, "launch", "launch"]


@pytest.mark.parametrize("slow", ["read", "copy"])
def test_the_wait_for_data_counts_reading_and_copying(jaxdraft, store, tmp_path, monkeypatch, slow):
    """The clock jumps in the slow part. On a card, a copy ends some time after it was asked for."""
    clock, wait, send = [0.0], jax.block_until_ready, feeding._DeviceLoader.send

    def passing(function, is_slow):
        def call(*arguments):
            clock[0] += 1000 * is_slow(*arguments)
            return function(*arguments)

        return call

    real = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real() + clock[0])
    if slow == "read":
        monkeypatch.setattr(feeding._DeviceLoader, "send", passing(send, lambda *_: True))
    else:
        monkeypatch.setattr(
            jax, "block_until_ready", passing(wait, lambda x: isinstance(x, batches.HostBatch))
        )
    jaxdraft(*training.command(store, tmp_path, "--max-steps", 3, "--checkpoint-steps", 1))
    assert all(share > 0.9 for share in training.steps(tmp_path, "data_wait_share")[:2])
