"""A beginning that samples share is stored once, and each of them reads back whole."""

import dataclasses
import shutil
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxdraft.config.commands import PlanSettings
from jaxdraft.data.batches import Collator, RowReader
from jaxdraft.data.dataset import Example, Sample, Skips, digest
from jaxdraft.data.packing import cut_segments, pack
from jaxdraft.errors import UserError
from jaxdraft.pipeline import plan
from jaxdraft.storage import store as features
from jaxdraft.storage import tensor_files
from jaxdraft.storage.index import read_index
from jaxdraft.storage.prefixes import PrefixIndex
from jaxdraft.storage.shards import Shard
from jaxdraft.storage.store import size_in_store, store_bytes
from jaxdraft.storage.writer import StoreWriter
from jaxdraft.train.loader import unpack
from tests.support import parity
from tests.support.features_kit import (
    assert_holds,
    assert_same,
    causal_example,
    flip,
    make_info,
    opened,
    read_all,
    stored,
)
from tests.support.paths import DATA
from tests.support.prepared import write_prepared
from tests.support.training import command, steps

# The made-up states are exact in bfloat16.
TOLERANCES = {"float32": 0, "bfloat16": 0, "int8": 0.1, "int4": 0.7}


def family(seed, count=14, hidden=8):
    """Each sample goes on from some point of an earlier one. Half of them keep its mask so far."""
    random = np.random.default_rng(seed)
    samples = [(random.integers(100, size=40), random.random(40) < 0.7)]
    while len(samples) < count:
        ids, mask = samples[random.integers(len(samples))]
        kept, more = len(ids) - int(len(ids) * random.random() ** 2), random.choice([0, 3, 12, 25])
        ids = np.append(ids[:kept], random.integers(100, size=more))
        other = random.random(len(ids)) < random.choice([0, 0.7, 1])
        samples.append((ids, np.append(mask[:kept], other[kept:]) if random.random() < 0.5 else other))
    return [causal_example(*sample, hidden) for sample in samples]


def rows_on_disk(folder):
    shards = [Shard(path) for path in folder.glob("shard-*")]
    samples = [sample for shard in shards for sample in shard.samples(range(len(shard.shared_rows)))]
    every = np.sum([(len(sample.token_ids), sample.loss_mask.sum()) for sample in samples], axis=0)
    return (every - sum(shard.shared_rows.sum(axis=0) for shard in shards)).tolist()


def fewest_rows(examples):
    """The plain reference: each distinct beginning of whole blocks once, and every sample's remainder."""
    blocks, rests = (set(), set()), [0, 0]
    for ids, mask in {(tuple(e.token_ids), tuple(e.loss_mask)) for e in examples}:
        ends = np.flatnonzero(mask[:-1]) + 1
        blocks[0].update(ids[:end] for end in range(8, len(ids), 8))
        blocks[1].update((ids[:end], mask[:end]) for end in ends[7::8])
        rests = [rests[0] + (len(ids) - 1) % 8 + 1, rests[1] + len(ends) % 8 + mask[-1]]
    return [8 * len(each) + rest for each, rest in zip(blocks, rests, strict=True)]


def most_parts(folder):
    index = read_index(folder, features.STORE.read(folder))
    return max(len(list(index.holders(n, kind))) for n in range(len(index.places)) for kind in (0, 1))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("jaxdraft.storage.writer.SHARD_BYTES", 2000)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("storage", TOLERANCES)
@pytest.mark.parametrize("first_supervised", [0, 90])
def test_a_hundred_samples_that_share_90_percent_take_under_30(tmp_path, storage, first_supervised):
    ids, mask = np.arange(100), np.arange(100) >= first_supervised
    states = np.random.default_rng(0).standard_normal((100, 4, 128), np.float32)
    examples = [Example(ids + n * (ids >= 90), mask, states[:, :3], states[:, 3]) for n in range(100)]
    stored(tmp_path, examples, storage)
    assert size_of(tmp_path) < 0.3 * store_bytes(make_info(128), 100 * 100, 100 * mask.sum(), storage)
    stated = size_in_store(make_info(128), parity.InMemory(examples), storage)
    assert stated[:3] == (100, 10_000, 99 * 88)
    assert stated.bytes == pytest.approx(size_of(tmp_path), rel=0.01)


@pytest.mark.parametrize("storage", TOLERANCES)
@pytest.mark.parametrize("seed", range(3))
def test_any_order_and_any_restarts_store_each_block_once(tmp_path, small_shards, storage, seed):
    examples, random = family(seed), np.random.default_rng(seed)
    for some in np.array_split(random.permutation(len(examples)), 3):
        with StoreWriter(tmp_path, make_info(), storage) as writer:
            for number in some:
                writer.add(examples[number])
    store = stored(tmp_path, examples, storage)
    assert rows_on_disk(tmp_path) == fewest_rows(examples) and most_parts(tmp_path) > 1
    assert_holds(store, examples, TOLERANCES[storage])
    for number in random.integers(len(examples), size=40):
        start, stop = np.sort(random.choice(len(examples[number].token_ids) + 1, 2, replace=False))
        (found,) = store.read([(number, start, stop)])
        assert_same(found, examples[number], slice(start, stop), TOLERANCES[storage])


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_a_sample_decodes_the_same_in_whichever_store_it_lies(tmp_path, small_shards, storage):
    examples = family(1, hidden=97)
    whole = read_all(stored(tmp_path / "whole", examples, storage))
    for name, numbers in {"some": [13, 4, 9, 8], "alone": [7]}.items():
        store = stored(tmp_path / name, [examples[n] for n in numbers], storage)
        assert_holds(store, [whole[n] for n in numbers])


@pytest.mark.parametrize("order", [1, -1])
def test_the_states_of_a_last_token_are_neither_lent_nor_borrowed(tmp_path, order):
    short, long = (causal_example(np.arange(length), np.ones(length)) for length in (16, 30))
    short.aux_states[-1] = short.last_state[-1] = 0
    for examples in ([short], [short, long][::order])[order < 0 :]:
        assert_holds(stored(tmp_path, examples), examples)
    assert rows_on_disk(tmp_path) == [38, 38]


def test_a_rewritten_history_takes_room_in_proportion_to_its_length(tmp_path):
    """Each reply is written with reasoning, which the next sample's history leaves out."""
    random, history, examples = np.random.default_rng(0), np.zeros(0, int), []
    for _ in range(20):
        question, reasoning, answer = random.integers(100, size=(3, 8))
        ids = np.concatenate([history, question, reasoning, answer])
        examples.append(causal_example(ids, np.arange(len(ids)) >= len(ids) - 16))
        history = np.concatenate([history, question, answer])
    assert_holds(stored(tmp_path, examples), examples)
    assert sum(len(e.token_ids) for e in examples) == 3520 and rows_on_disk(tmp_path) == [632, 320]


@pytest.mark.parametrize(
    ("storage", "boundaries", "last_is_auxiliary"),
    [("bfloat16", None, False), ("float32", (2, 5), True), ("int8", None, True), ("int4", (2, 5), False)],
)
def test_a_device_gets_the_rows_that_the_host_would_join(
    tmp_path, small_shards, storage, boundaries, last_is_auxiliary
):
    examples = family(0, hidden=96)
    if last_is_auxiliary:
        examples = [dataclasses.replace(e, last_state=e.aux_states[:, 1]) for e in examples]
    assert_holds(stored(tmp_path, examples, storage), examples, TOLERANCES[storage])
    store = opened(tmp_path, boundaries)
    numbers = np.unique(store.index.spans[:, 0])
    pieces = cut_segments(store.index, numbers, 45, steps=3, overlap=2)
    rows = pack(pieces, np.arange(len(pieces)), 45, None, np.random.default_rng(0))
    collator = Collator(reader := RowReader(store, rows, 100, Skips(0)))
    assert most_parts(tmp_path) > 2 and pieces.start.any()
    on_device = jax.jit(lambda batch: unpack(batch, store.info.codec, 96))
    for number in range(len(rows)):
        wanted = reader.read(number, 45)
        wanted.last_state[~wanted.loss_mask] = 0
        for found, expected in zip(on_device(collator.pack(number, 45)), wanted, strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("seed", range(6))
def test_lost_samples_come_back_in_any_order_and_none_that_borrow_is_stored_again(
    tmp_path, small_shards, seed
):
    examples, random = family(seed), np.random.default_rng(seed)
    stored(tmp_path, examples)
    first, *others = sorted(tmp_path.glob("shard-*"))
    first.unlink()
    random.choice(others).unlink()
    with StoreWriter(tmp_path, make_info(), "float32") as writer:
        stranded = writer.contents.prefixes.stranded()
        assert stranded and not any(key in writer.contents.places for key in stranded)
        for number in random.permutation(len(examples)):
            if digest(examples[number]) not in stranded:
                writer.add(examples[number])
        writer.finish(examples)
    assert_holds(opened(tmp_path), examples)


@pytest.mark.slow
def test_samples_that_borrow_most_of_their_states_give_the_reference_loss(jaxdraft, tmp_path):
    with StoreWriter(tmp_path / "store", parity.INFO, "float32") as writer:
        for example in parity.examples():
            for stop in (9, -1, None):
                writer.add(Example(*(array[:stop] for array in vars(example).values())))
        writer.finish(parity.examples())
    assert most_parts(tmp_path / "store") == 3
    jaxdraft(*command(tmp_path / "store", tmp_path / "run"))
    assert steps(tmp_path / "run", "loss") == pytest.approx([parity.expected("eagle3")["loss"]], rel=1e-5)


def test_a_lender_that_the_index_does_not_number_is_still_read_and_checked(tmp_path, small_shards):
    parent, borrower = (causal_example([*range(32), end], np.ones(33)) for end in (40, 41))
    stored(tmp_path, [parent])
    assert_holds(stored(tmp_path, [borrower]), [borrower])
    flip(path := tmp_path / "shard-000000.safetensors", 8 * 3000)
    with pytest.raises(UserError, match=f"{path} cannot be read"):
        read_all(opened(tmp_path))
    path.unlink()
    with pytest.raises(UserError, match=f"{path} cannot be read: it is missing"):
        opened(tmp_path)


def test_a_sample_of_many_parts_holds_few_files_open_and_names_a_damaged_one(
    tmp_path, small_shards, monkeypatch
):
    monkeypatch.setattr(tensor_files, "_SMALLEST_MAP", 40_000)
    monkeypatch.delitem(tensor_files._MAP_OPTIONS, "trackfd", raising=False)  # as before Python 3.13
    monkeypatch.setattr("jaxdraft.storage.writer.SHARD_BYTES", 1)
    examples = [causal_example(np.arange(8 * n + 1), np.arange(8 * n + 1) == 1, 512) for n in range(1, 21)]
    store, before = stored(tmp_path, examples), len(list(Path("/dev/fd").iterdir()))
    (example,) = store.read_coded([(19, 0, 160)])
    counts = [len(list(Path("/dev/fd").iterdir())) for _ in example.parts]
    assert len(counts) == 21 and max(counts) <= before + 2
    flip(path := tmp_path / "shard-000007.safetensors", 8 * 25_000)
    (example,) = store.read_coded([(19, 0, 160)])
    with pytest.raises(UserError, match=f"{path} cannot be read.*jaxdraft extract"):
        list(example.parts)


def test_equal_hashes_lend_nothing_unless_the_tokens_are_equal(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdraft.storage.prefixes._hashes", lambda sample, own_last: ([1, 2], [1, 2]))
    examples = [causal_example(np.arange(16) + n, np.ones(16)) for n in range(3)]
    assert_holds(stored(tmp_path, examples), examples)


def test_memory_does_not_grow_with_the_length_of_samples():
    def sample(place):
        ids = np.arange(8000)
        return Sample(ids + place[1] * (ids >= 4000), ids >= 2000)

    prefixes = PrefixIndex(sample)
    tracemalloc.start()
    for slot in range(100):
        prefixes.add(bytes([slot]), (0, slot), sample((0, slot)), True)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert prefixes.shared_rows((0, 99)) == [4000, 2000] and held < 100 * 1500


def stored_examples():
    """Those of `store-2-shared`, where each has a shard and branches off from the one before."""
    examples = []
    for branches, first_supervised in [((), 0), ((17,), 0), ((17, 26), 20)]:
        t = np.arange(30)
        ids = t + 30 * np.searchsorted(branches, t, side="right")
        states = np.sin(ids[:, None, None] + np.arange(32.0).reshape(4, 8))
        examples.append(Example(ids, t >= first_supervised, states[:, :3], states[:, 3]))
    return examples


def test_the_stored_example_with_shared_beginnings_opens_and_is_surveyed(tmp_path):
    folder = shutil.copytree(DATA / "formats" / "store-2-shared", tmp_path / "store")
    assert_holds(opened(folder), stored_examples(), atol=0.01)
    assert most_parts(folder) == 3 and rows_on_disk(folder) == [30 + 14 + 6, 30 + 14 + 10]
    index = (folder / "index.safetensors").read_bytes()
    (folder / "index.safetensors").unlink()
    stored(folder, stored_examples(), "int8")
    assert (folder / "index.safetensors").read_bytes() == index


@pytest.mark.parametrize(("version", "parts"), [(1, 1), (2, 2)])
def test_a_store_that_grows_shares_unless_it_is_of_version_1(tmp_path, version, parts):
    folder = shutil.copytree(DATA / "formats" / f"store-{version}-float32", tmp_path / "store")
    examples = [causal_example([*range(16), end], np.ones(17), 96) for end in (40, 41)]
    assert_holds(stored(folder, examples), examples)
    assert most_parts(folder) == parts and features.STORE.read(folder)["version"] == version


def test_a_plan_for_prepared_data_counts_a_shared_beginning_once(tmp_path):
    samples = [Sample(np.array([*range(32), end], np.int32), np.arange(33) == 32) for end in range(40, 50)]
    data = write_prepared(tmp_path, parity.TARGET, samples)
    run = plan.planned_run(PlanSettings(target=str(parity.TARGET), data_path=(data,), train_data_ratio=1))
    disk = plan._data(run, plan.sizes_of(run)).figures["disk_bytes"]
    assert disk == store_bytes(run.info, 330, 10, "bfloat16", 9 * 32, 10)
