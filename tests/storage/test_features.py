import dataclasses
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from jaxdraft.data.codecs import BFLOAT16, CODECS
from jaxdraft.data.dataset import Example, SampleIndex
from jaxdraft.errors import BadSample, UserError
from jaxdraft.storage.inputs import kind_of
from jaxdraft.storage.store import STORE, require_space, store_bytes, write_seconds
from jaxdraft.storage.writer import StoreWriter
from tests.support.features_kit import (
    assert_holds,
    assert_same,
    make_examples,
    make_info,
    opened,
    read_all,
    stored,
)
from tests.support.paths import DATA, ROOT

TOLERANCES = {"float32": 0, "bfloat16": 0.016, "int8": 0.1, "int4": 0.7}
EXAMPLES = make_examples([9, 1, 30, 17])


@pytest.fixture
def shard_a_sample(monkeypatch):
    monkeypatch.setattr("jaxdraft.storage.writer.SHARD_BYTES", 1)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.fixture(scope="module", params=TOLERANCES)
def features(request, tmp_path_factory):
    return stored(tmp_path_factory.mktemp("store"), EXAMPLES, request.param), TOLERANCES[request.param]


@given(st.data())
def test_any_stretch_reads_back(features, data):
    features, tolerance = features
    number = data.draw(st.integers(0, 3))
    start = data.draw(st.integers(0, len(EXAMPLES[number].token_ids) - 1))
    stop = data.draw(st.integers(start + 1, len(EXAMPLES[number].token_ids)))
    (found,) = features.read([(number, start, stop)])
    assert_same(found, EXAMPLES[number], slice(start, stop), tolerance)
    assert found.aux_states.dtype == found.last_state.dtype == features.info.dtype


@pytest.mark.parametrize("storage", TOLERANCES)
@pytest.mark.parametrize("supervised", [0, 1])
def test_masks_may_be_all_clear_or_all_set(tmp_path, storage, supervised):
    examples = make_examples([5, 6], supervised=supervised)
    assert_holds(stored(tmp_path, examples, storage), examples, TOLERANCES[storage])


def stored_examples():
    states = np.sin(np.arange(5 * 4 * 96.0)).reshape(5, 4, 96)
    states[0, :, 7] = 26_112
    first = Example(np.array([5, 6, 7]), np.array([True, False, True]), states[:3, :3], states[:3, 3])
    return [first, Example(np.array([8, 9]), np.array([False, True]), states[3:, :3], states[3:, 2])]


FORMATS = [(n, storage) for n in (1, 2, 3) for storage in TOLERANCES if n > 2 or storage != "int4"]


@pytest.mark.parametrize(("version", "storage"), FORMATS)
def test_a_store_of_each_format_version_opens(storage, version):
    features = opened(DATA / "formats" / f"store-{version}-{storage}")
    codec = CODECS["bfloat16" if storage == "int8" and version < 3 else storage]
    assert features.info == dataclasses.replace(make_info(96), dtype=codec.dtype, coding=codec)
    assert_holds(features, stored_examples(), atol=TOLERANCES[storage] / 4 + 1e-6)


@pytest.mark.parametrize(("version", "storage"), FORMATS)
def test_a_store_of_each_format_version_grows_and_is_repaired_in_its_version(tmp_path, storage, version):
    folder = shutil.copytree(DATA / "formats" / f"store-{version}-{storage}", tmp_path / "store")
    examples = [*stored_examples(), *make_examples([40], hidden=96)]
    assert_holds(stored(folder, examples, storage), examples, TOLERANCES[storage] + 1e-6)
    (folder / "shard-000000.safetensors").unlink()
    if version > 1:
        (folder / "manifest.json").unlink()
    assert_holds(stored(folder, examples, storage), examples, TOLERANCES[storage] + 1e-6)
    assert STORE.read(folder)["version"] == version


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_today_the_stored_example_is_coded_as_it_was(tmp_path, storage):
    """Or a store would change when it is repaired."""
    then = read_all(opened(DATA / "formats" / f"store-3-{storage}"))
    assert_holds(stored(tmp_path, stored_examples(), storage), then)


def test_an_int8_shard_of_version_2_does_not_pass_in_a_later_store(tmp_path):
    folder = shutil.copytree(DATA / "formats" / "store-3-int8", tmp_path / "store")
    shutil.copy(DATA / "formats" / "store-2-int8" / "shard-000000.safetensors", folder)
    (folder / "index.safetensors").unlink()
    with StoreWriter(folder, make_info(96), "int8") as writer:
        assert writer.contents.damaged == [0]


def test_finish_numbers_the_samples_that_arrived_in_any_order(tmp_path, shard_a_sample):
    with StoreWriter(tmp_path, make_info(), "float32") as writer:
        for number in (3, 0, 2, 0):
            writer.add(EXAMPLES[number])
        assert not writer.has(dataclasses.replace(EXAMPLES[0], loss_mask=~EXAMPLES[0].loss_mask))
        writer.finish([*EXAMPLES, EXAMPLES[0]])
    expected = [EXAMPLES[number] for number in (0, 2, 3, 0)]
    assert_holds(opened(tmp_path), expected)
    index = SampleIndex.from_masks(example.loss_mask for example in expected)
    np.testing.assert_array_equal(opened(tmp_path).index.spans, index.spans)
    assert len(list(tmp_path.glob("shard-*"))) == 3


def test_the_writer_does_not_keep_the_callers_arrays(tmp_path):
    (example,) = make_examples([6])
    with StoreWriter(tmp_path, make_info(), "float32") as writer:
        writer.add(example)
        example.aux_states[:] = example.last_state[:] = 0
        writer.finish([example])
    assert_holds(opened(tmp_path), make_examples([6]))


def test_shards_are_ordinary_safetensors_with_last_states_only_where_supervised(tmp_path):
    stored(tmp_path, EXAMPLES)
    tensors = load_file(tmp_path / "shard-000000.safetensors")
    np.testing.assert_array_equal(tensors["aux_states"], np.concatenate([e.aux_states for e in EXAMPLES]))
    supervised = np.concatenate([e.last_state[e.loss_mask] for e in EXAMPLES])
    np.testing.assert_array_equal(tensors["last_state"], supervised)


def test_a_last_state_that_is_also_auxiliary_is_stored_once(tmp_path):
    shared = [
        dataclasses.replace(e, last_state=e.aux_states[:, 1].copy()) for e in make_examples([9, 9], 8, 1)
    ]
    shared[1].last_state[-1, -1] += 1
    assert_holds(stored(tmp_path, shared), shared)
    assert len(load_file(tmp_path / "shard-000000.safetensors")["last_state"]) == 9


@pytest.mark.parametrize("storage", TOLERANCES)
def test_the_stated_size_is_the_size_on_disk(tmp_path, storage):
    examples = make_examples([300, 400], hidden=576)
    stored(tmp_path, examples, storage)
    stated = store_bytes(make_info(576), 700, sum(e.loss_mask.sum() for e in examples), storage, samples=2)
    assert stated == pytest.approx(size_of(tmp_path), rel=0.01)


def test_int8_takes_55_percent_even_of_short_and_wholly_supervised_samples(tmp_path):
    stored(tmp_path, make_examples([20] * 30, hidden=576, supervised=1), "int8")
    assert size_of(tmp_path) <= 0.55 * 600 * 4 * 576 * 2
    for hidden in range(40, 16385):
        assert store_bytes(make_info(hidden), 10**6, 10**6, "int8") <= 0.55 * 10**6 * 4 * hidden * 2


def test_int4_takes_28_percent_at_kimis_width(tmp_path):
    stored(tmp_path, make_examples([20] * 3, hidden=7168, supervised=1), "int4")
    assert size_of(tmp_path) <= 0.28 * 60 * 4 * 7168 * 2


def test_more_cores_shorten_the_writers_time_only_so_far():
    one, two, many, more = (write_seconds(make_info(7168), 10**6, 10**6, "int4", n) for n in (1, 2, 64, 128))
    assert one == pytest.approx(10**6 * 4 * 7168 * 2 / CODECS["int4"].write_rate, rel=1e-3)
    assert one == 2 * two and two > many == more


def test_a_store_larger_than_the_disk_is_refused_with_its_size(tmp_path):
    folder = tmp_path / "not" / "yet"
    require_space(folder, 1)
    with pytest.raises(UserError, match=r"need 11,469,800\.0 TB.*free"):
        require_space(folder, store_bytes(make_info(7168), 2 * 10**14, 2 * 10**14, "bfloat16"))
    assert not list(tmp_path.iterdir())


KILLED_WRITER = """
import os, pathlib, signal, sys
from jaxdraft.storage import writer as store
from tests.support.features_kit import make_examples, make_info

store.SHARD_BYTES = 1
first, second, third = make_examples([9, 1, 30])
with store.StoreWriter(pathlib.Path(sys.argv[1]), make_info(), "float32", "jaxdraft extract -x") as writer:
    writer.add(first)
    writer.add(second)
    writer._flush()
    type(store.STORE).write = lambda *arguments: None
    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)  # just before the shard gets its name
    writer.add(third)
"""


def test_a_killed_extraction_is_refused_by_readers_and_resumes(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    assert kind_of(tmp_path) == "features" and list(tmp_path.glob(".shard*"))
    with pytest.raises(UserError, match=r"unfinished.*jaxdraft extract -x"):
        opened(tmp_path)
    with StoreWriter(tmp_path, make_info(), "float32") as writer:
        assert [writer.has(example) for example in EXAMPLES] == [True, True, False, False]
    assert_holds(stored(tmp_path, EXAMPLES), EXAMPLES)
    assert not list(tmp_path.glob(".*"))


def test_an_interrupted_writer_keeps_what_it_was_given(tmp_path):
    with pytest.raises(KeyboardInterrupt), StoreWriter(tmp_path, make_info(), "int8") as writer:
        writer.add(EXAMPLES[0])
        raise KeyboardInterrupt
    with StoreWriter(tmp_path, make_info(), "int8") as writer:
        assert writer.has(EXAMPLES[0])


def test_a_complete_store_stays_complete_until_it_grows(tmp_path):
    stored(tmp_path, EXAMPLES[:2])
    with StoreWriter(tmp_path, make_info(), "float32") as writer:
        assert_holds(opened(tmp_path), EXAMPLES[:2])
        writer.add(EXAMPLES[2])
    with pytest.raises(UserError, match="unfinished"):
        opened(tmp_path)


def test_a_full_disk_is_named_and_leaves_no_half_shard(tmp_path, monkeypatch, shard_a_sample):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        pytest.raises(UserError, match="No space left"),
        StoreWriter(tmp_path, make_info(), "int8") as writer,
    ):
        monkeypatch.setattr(os, "fsync", full)
        writer.add(EXAMPLES[0])
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


def test_a_second_writer_and_other_settings_are_refused(tmp_path):
    with StoreWriter(tmp_path, make_info(), "int8"), pytest.raises(UserError, match="Another jaxdraft"):
        StoreWriter(tmp_path, make_info(), "int8").__enter__()
    with pytest.raises(UserError, match="storage was int8, and is now float32"):
        stored(tmp_path, EXAMPLES)
    assert_holds(stored(tmp_path, EXAMPLES, "int8"), EXAMPLES, TOLERANCES["int8"])


@pytest.mark.parametrize(
    "name", ["shard-000002.safetensors", "shard-000003.safetensors", "index.safetensors"]
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, path.stat().st_size - 1)])
def test_a_missing_or_truncated_file_is_named_and_made_anew(tmp_path, shard_a_sample, name, damage):
    stored(tmp_path, EXAMPLES)
    damage(tmp_path / name)
    with pytest.raises(UserError, match=f"{name} cannot be read.*jaxdraft extract"):
        opened(tmp_path)
    assert_holds(stored(tmp_path, EXAMPLES), EXAMPLES)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"last_state", b"lost_state", "tensors of a shard"),
        (b"[0,24]", b"[1,25]", "overlap"),
        (b"F32", b"F16", "malformed"),
    ],
)
def test_a_corrupt_header_of_version_1_is_named(tmp_path, old, new, message):
    shutil.copytree(DATA / "formats" / "store-1-float32", tmp_path, dirs_exist_ok=True)
    shard = tmp_path / "shard-000000.safetensors"
    shard.write_bytes(shard.read_bytes().replace(old, new, 1))
    with pytest.raises(UserError, match=f"shard-000000.*{message}"):
        opened(tmp_path)


def test_a_shard_that_shrinks_during_a_run_is_an_error_and_not_a_crash(tmp_path):
    features = stored(tmp_path, make_examples([200], hidden=576))
    features.sample(0)
    os.truncate(tmp_path / "shard-000000.safetensors", 5000)
    with pytest.raises(UserError, match=r"shard-000000.*cut short"):
        read_all(features)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "Upgrade"),
        ({"storage": "int4"}, "damaged"),
        ({"storage": "int3"}, "damaged"),
        ({"boundaries": [2, 4]}, "damaged"),
        ({"hidden_size": 9}, "damaged"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(tmp_path, change, message):
    manifest = shutil.copytree(DATA / "formats" / "store-1-int8", tmp_path / "store") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(UserError, match=message):
        opened(manifest.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"aux_states": np.zeros((8, 3, 8))}, "10 token ids but 8 rows"),
        ({"last_state": np.full((10, 8), np.nan, BFLOAT16)}, "NaN"),
        ({"aux_states": np.zeros((10, 4, 8))}, "shapes"),
    ],
)
def test_bad_examples_are_not_stored_and_an_empty_store_is_an_error(tmp_path, change, message):
    example = dataclasses.replace(make_examples([10])[0], **change)
    with StoreWriter(tmp_path, make_info(), "bfloat16") as writer:
        with pytest.raises(BadSample, match=message):
            writer.add(example)
        with pytest.raises(UserError, match="No sample"):
            writer.finish([example])


def test_a_subset_of_the_boundaries_is_selected_and_any_other_set_refused(tmp_path):
    stored(tmp_path, EXAMPLES)
    features = opened(tmp_path, (5, 2))
    assert (features.info.boundaries, features.info.num_boundaries) == ((5, 2), 2)
    assert_holds(features, [dataclasses.replace(e, aux_states=e.aux_states[:, [2, 0]]) for e in EXAMPLES])
    with pytest.raises(UserError, match=r"holds the boundaries \[2, 4, 5\], and \[2, 3\]"):
        opened(tmp_path, (2, 3))
    with pytest.raises(UserError, match="once"):
        opened(tmp_path, (2, 2))


def test_threads_read_large_samples_without_copies_or_open_files(tmp_path, shard_a_sample):
    examples = make_examples([200] * 6, hidden=576)
    features = stored(tmp_path, examples)
    open_files = len(list(Path("/dev/fd").iterdir()))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(assert_holds, [features] * 3, [examples] * 3))
    assert len(list(Path("/dev/fd").iterdir())) <= open_files

    tracemalloc.start()
    (example,) = features.read([(0, 0, 200)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < example.aux_states.nbytes


def test_memory_is_bounded_whatever_the_input(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdraft.storage.writer.SHARD_BYTES", 500_000)
    monkeypatch.setattr("jaxdraft.storage.writer.WAITING_BYTES", 500_000)

    def peak(count):
        def examples():
            return (make_examples([64], hidden=256, seed=seed)[0] for seed in range(count))

        tracemalloc.start()
        with StoreWriter(tmp_path / str(count), make_info(256), "float32") as writer:
            for example in examples():
                writer.add(example)
            writer.finish(examples())
        assert sum(1 for _ in opened(tmp_path / str(count)).read([(n, 0, 64) for n in range(count)])) == count
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    peak(1)  # The first store imports modules.
    assert peak(120) < 5 * 500_000 + 5 * 64 * 4 * 256 * 4
