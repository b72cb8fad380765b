import dataclasses
import gc
import gzip
import json
import os
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from safetensors.numpy import load_file, save_file

from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, SampleIndex, Skips
from jaxdraft.errors import BadSample, UserError
from jaxdraft.storage import dumps, torch_files
from jaxdraft.storage.inputs import kind_of, open_features
from tests.support.features_kit import (
    assert_holds,
    assert_same,
    flip,
    make_examples,
    opened,
    read_all,
    torch_save,
)
from tests.support.paths import DATA, PARITY

PEERS = ["speculators-0.3", "speculators-0.9", "specforge-0.2"]
_STORED = load_file(PARITY / "samples.safetensors")
SAMPLES = [
    Example(_STORED[f"{i}.token_ids"], _STORED[f"{i}.loss_mask"] == 1, states[:, :3], states[:, 3])
    for i in range(5)
    for states in [_STORED[f"{i}.hidden_states"]]
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDRAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def dump(tmp_path):
    return tmp_path / "dump"


def copy(peer, folder):
    return shutil.copytree(PARITY / "dumps" / peer, folder)


def fields_of(example, dtype=np.float32):
    states = [part.astype(dtype) for part in (*example.aux_states.swapaxes(0, 1), example.last_state)]
    return {"input_ids": example.token_ids, "loss_mask": example.loss_mask, "hidden_states": states}


def write_dump(folder, examples, name="data_{}.pt", dtype=np.float32):
    for number, example in enumerate(examples):
        torch_save(folder / name.format(number), fields_of(example, dtype))


@pytest.mark.parametrize("peer", PEERS)
def test_each_peers_dump_holds_the_parity_samples(peer):
    features = opened(PARITY / "dumps" / peer)
    assert features.info.boundaries == ((2, 4, 5) if peer == "speculators-0.3" else None)
    assert features.info.last_state_normed == (peer == "specforge-0.2")
    index = SampleIndex.from_masks(sample.loss_mask for sample in SAMPLES)
    np.testing.assert_array_equal(features.index.spans, index.spans)

    gain = load_file(PARITY / "target/model.safetensors")["model.norm.weight"]
    epsilon = json.loads((PARITY / "target/config.json").read_text())["rms_norm_eps"]
    for number, sample in enumerate(SAMPLES):
        if features.info.last_state_normed:
            last = sample.last_state
            normed = gain * last / np.sqrt((last**2).mean(-1, keepdims=True) + epsilon)
            sample = dataclasses.replace(sample, last_state=normed)
        for rows in (slice(0, len(sample.token_ids)), slice(3, 8)):
            (found,) = features.read([(number, rows.start, rows.stop)])
            assert_same(found, sample, rows, atol=1e-5)


def test_the_older_form_of_speculators_in_bfloat16(dump):
    dump.mkdir()
    features = opened(shutil.copy(DATA / "torch/older-form.pt", dump))
    assert (features.info.dtype, features.info.last_state_normed) == (BFLOAT16, False)
    states = np.arange(40, 72).reshape(4, 4, 2)
    assert_holds(features, [Example(np.array([3, 1, 4, 1]), np.arange(4) > 1, states[:, :3], states[:, 3])])


def test_states_of_mixed_types_are_read_as_float32(dump):
    examples = make_examples([4, 5])
    write_dump(dump / "a", examples[:1], dtype=BFLOAT16)
    write_dump(dump / "b", examples[1:], dtype=np.float16)
    assert {example.aux_states.dtype for example in read_all(opened(dump))} == {np.dtype(np.float32)}
    assert_holds(opened(dump), examples, atol=0.016)


def test_samples_are_told_by_content_and_ordered_by_number(dump, tmp_path):
    examples = make_examples(range(3, 16))
    write_dump(dump / "a", examples[:12], name="my sample {}.CKPT")
    write_dump(tmp_path / "other disk", examples[12:])
    (dump / "b").symlink_to(tmp_path / "other disk")
    (dump / "loop").symlink_to(dump)
    (dump / "b/data_0.pt.gz").write_bytes(gzip.compress((dump / "b/data_0.pt").read_bytes()))
    (dump / "b/._data_0.pt").write_bytes(b"\0\5\26\7")
    shutil.copy(DATA / "torch/token_freq.pt", dump)
    shutil.copy(DATA / "torch/vocab_mapping.pt", dump / "vocab_32000.pt")
    assert_holds(opened(dump), examples)


def test_what_is_not_a_dump_is_refused(dump):
    assert kind_of(dump) == "text"
    with pytest.raises(UserError, match="does not exist"):
        opened(dump)
    shutil.rmtree(copy("speculators-0.9", dump) / "hidden_states")
    shutil.copy(DATA / "torch/token_freq.pt", dump)
    assert kind_of(dump) == "text" and kind_of(dump / "state.json") == "text"
    with pytest.raises(UserError, match="holds no features"):
        opened(dump)


def test_given_layer_ids_name_the_states_of_a_dump_that_records_none():
    path = PARITY / "dumps/speculators-0.9"
    assert opened(path, (2, 4, 5)).info.boundaries == (2, 4, 5)
    assert_holds(opened(path, (2, 4, 5)), SAMPLES)
    with pytest.raises(UserError, match=r"3 auxiliary states.*names 4"):
        opened(path, (2, 4, 5, 8))
    with pytest.raises(UserError, match=r"holds the boundaries \[2, 4, 5\]"):
        opened(PARITY / "dumps/speculators-0.3", (1, 3, 4))


def test_every_subfolder_must_record_the_same_layers(dump):
    copy("speculators-0.3", dump / "a")
    config = copy("speculators-0.3", dump / "b") / "data_config.json"
    assert opened(dump).info.boundaries == (2, 4, 5)
    for ids, message in [([0, 3, 4, 7], "different layers"), ([1, 3, 7], "names 3 layers"), ("1", "no list")]:
        config.write_text(json.dumps({"hidden_states": {"layer_ids": ids}}))
        with pytest.raises(UserError, match=f"b/data_config.json.*{message}"):
            opened(dump)
    config.unlink()
    assert opened(dump).info.boundaries is None


def test_subfolders_that_name_different_targets_are_refused(dump):
    def name(folder, target):
        config = {"hidden_states": {"layer_ids": [1, 3, 4, 7]}, "model": {"target_model_path": target}}
        (dump / folder / "data_config.json").write_text(json.dumps(config))

    for folder, target in {"a": "", "b": "/absent/model", "c": "/moved/model"}.items():
        copy("speculators-0.3", dump / folder)
        name(folder, target)
    assert opened(dump).info.target.endswith("/model")
    name("c", "/absent/other")
    with pytest.raises(UserError, match=r"names the target /absent/.*, and .* names /absent/"):
        opened(dump)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_states": [zeros(8, 8)] * 4}, "10 token ids but 8 rows"),
        ({"hidden_states": [zeros(10, 8)] * 3}, "2 auxiliary states of 8.*most samples have 3"),
        ({"hidden_states": [zeros(10, 8), zeros(10, 7)]}, "one width"),
        ({"hidden_states": [zeros(10, 8)]}, "no auxiliary"),
        ({"hidden_states": [np.zeros((10, 8), np.int64)] * 4}, "int64"),
        ({"hidden_states": None}, "no list of hidden_states"),
        ({"hidden_states": None, "aux_hidden_state": zeros(10, 24), "hidden_state": zeros(10, 8)}, "after"),
        (
            {"hidden_states": None, "aux_hidden_state": zeros(10, 20), "hidden_state": zeros(10, 8)},
            "multiple",
        ),
        ({"hidden_states": None, "aux_hidden_state": None}, "no tensor named aux_hidden_state"),
        ({"loss_mask": zeros(9)}, r"loss mask of shape \[9\]"),
        ({"loss_mask": np.full(10, -100)}, "other than 0 and 1"),
        ({"input_ids": zeros(10)}, "integers"),
        ({"input_ids": np.zeros((2, 10), np.int64)}, r"shape \[2, 10\]"),
        ({"input_ids": np.zeros(0, np.int64)}, "no tokens"),
    ],
)
def test_a_malformed_sample_is_skipped_and_named_with_or_without_the_cache(dump, change, reason):
    examples = make_examples([10, 6, 7])
    write_dump(dump, examples)
    torch_save(dump / "data_0.pt", fields_of(examples[0]) | change)
    for _ in range(2):
        skips = Skips(0.5)
        features = open_features(dump, None, skips)
        assert list(skips.reasons) == [str(dump / "data_0.pt")]
        assert_holds(features, examples[1:])
        index = SampleIndex.from_masks(example.loss_mask for example in examples[1:])
        np.testing.assert_array_equal(features.index.spans, index.spans)
        with pytest.raises(UserError, match=f"1 of 3 samples.*data_0.pt: .*{reason}"):
            opened(dump)


def test_nan_shows_when_a_sample_is_read(dump):
    examples = make_examples([5] * 100)
    examples[41].aux_states[2, 1, 3] = np.nan
    write_dump(dump, examples, dtype=BFLOAT16)
    features = opened(dump)
    bad = {features.place(n): str(e) for n, e in enumerate(read_all(features)) if isinstance(e, BadSample)}
    assert bad == {str(dump / "data_41.pt"): "its hidden states hold NaN or infinity"}


def test_a_dump_of_only_damaged_files_is_an_error_at_any_share(dump):
    for path in copy("speculators-0.3", dump).glob("*.pt"):
        os.truncate(path, 3000)
    with pytest.raises(UserError, match=r"5 of 5 samples.*cut short"):
        open_features(dump, None, Skips(1))


def test_missing_short_and_misplaced_states_of_speculators_0_9(dump):
    states = copy("speculators-0.9", dump) / "hidden_states"
    (states / "hs_0.safetensors").rename(states / "hs_1.safetensors")
    os.truncate(states / "hs_2.safetensors", 13_000)
    save_file({"other": zeros(1)}, states / "hs_3.safetensors")
    skips = Skips(0.9)
    assert_holds(open_features(dump, None, skips), SAMPLES[4:])
    assert list(skips.reasons.values()) == [
        "it is missing",
        "its token ids differ from those in row 1 of the Arrow table",
        "it is cut short",
        "it has no 3-dimensional tensor named hidden_states",
    ]


def test_rows_are_numbered_across_arrow_files_and_batches(dump):
    whole = copy("speculators-0.9", dump) / "data-00000-of-00001.arrow"
    table = pa.ipc.open_stream(whole.read_bytes()).read_all()
    for name, rows in [("b.arrow", table[:3]), ("a.arrow", table[3:])]:
        with pa.ipc.new_stream(dump / name, table.schema) as writer:
            writer.write_table(rows, max_chunksize=2)
    (dump / "state.json").write_text(json.dumps({"_data_files": [{"filename": f"{n}.arrow"} for n in "ba"]}))
    assert_holds(opened(dump), SAMPLES)
    os.truncate(dump / "a.arrow", 1000)
    with pytest.raises(UserError, match=r"a\.arrow is not a whole Arrow stream"):
        opened(dump)


def test_an_arrow_file_cut_between_batches_does_not_lose_rows_silently(dump):
    whole = copy("speculators-0.9", dump) / "data-00000-of-00001.arrow"
    os.truncate(whole, whole.stat().st_size - 8)
    with pytest.raises(UserError, match="not a whole Arrow stream"):
        opened(dump)


def test_a_file_that_changes_during_a_run_is_a_bad_sample(dump):
    write_dump(dump, make_examples([5, 6]))
    features = opened(dump)
    write_dump(dump, make_examples([4]))
    (dump / "data_1.pt").unlink()
    assert [type(result) for result in read_all(features)] == [BadSample, BadSample]


def test_indexing_reads_no_hidden_states(monkeypatch):
    read, dtypes = torch_files.Tensor.read, set()
    monkeypatch.setattr(torch_files.Tensor, "read", lambda tensor: dtypes.add(tensor.dtype) or read(tensor))
    opened(PARITY / "dumps/specforge-0.2")
    assert dtypes == {np.dtype(np.int64)}


def test_the_index_is_cached_outside_the_dump_until_a_file_changes(dump, cache, monkeypatch):
    scan, scans = dumps._scan, []
    monkeypatch.setattr(dumps, "_scan", lambda *arguments: scans.append(1) or scan(*arguments))

    def state():
        return opened(dump).index.lengths.tolist(), len(scans)

    write_dump(dump, make_examples([5, 6]))
    assert state() == state() == ([5, 6], 1)
    assert sorted(path.name for path in dump.iterdir()) == ["data_0.pt", "data_1.pt"]
    write_dump(dump, make_examples([7]))
    assert state() == ([7, 6], 2)
    (dump / "data_0.pt").unlink()
    assert state() == ([6], 3)
    os.truncate(next(cache.glob("dumps/*")), 100)
    assert state() == state() == ([6], 4)


def test_a_flipped_bit_in_the_cached_index_changes_nothing(dump, cache):
    write_dump(dump, examples := make_examples([5, 6, 9]))
    spans = opened(dump).index.spans
    sound = (path := next(cache.glob("dumps/*"))).read_bytes()
    for bit in np.random.default_rng(0).integers(8 * len(sound), size=40):
        flip(path, bit)
        assert_holds(features := opened(dump), examples)
        assert np.array_equal(features.index.spans, spans) and path.read_bytes() == sound


def test_a_cache_that_cannot_be_written_is_a_warning(cache, capsys):
    cache.write_text("a file")
    assert_holds(opened(PARITY / "dumps/speculators-0.9"), SAMPLES)
    assert "JAXDRAFT_CACHE" in capsys.readouterr().err


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)])
def test_memory_is_flat_at_ten_times_the_input(dump, pack, request):
    gc.disable()  # Memory must be freed at once, and not when a collection happens to run.
    request.addfinalizer(gc.enable)

    def peak(count):
        write_dump(dump / str(count), make_examples([64], hidden=512) * count)
        for path in (dump / str(count)).iterdir():
            path.write_bytes(pack(path.read_bytes()))
        tracemalloc.start()
        results = opened(dump / str(count)).read([(number, 0, 64) for number in range(count)])
        assert sum(isinstance(result, Example) for result in results) == count
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(40) < 1.25 * peak(4)
