import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdraft.data.dataset import Sample
from jaxdraft.errors import UserError
from jaxdraft.storage.vocabulary import (
    count_draft_ids,
    draft_ids_from_maps,
    maps_of,
    read_draft_ids,
    stored_draft_ids,
)
from tests.support.features_kit import make_examples, opened, stored, torch_save
from tests.support.parity import InMemory
from tests.support.paths import DATA


def counted(rows, draft_vocab_size, vocab_size=160, numbers=None):
    samples = [Sample(np.array(ids), np.array(mask, bool)) for ids, mask in rows]
    source = InMemory(samples)
    return count_draft_ids(source, numbers or range(len(rows)), vocab_size, draft_vocab_size).tolist()


def test_only_supervised_tokens_of_the_given_samples_count_and_ties_go_to_the_lower_id():
    rows = [([7, 7, 7, 90, 90, 50, 40], [0, 0, 0, 1, 1, 1, 1]), ([8, 8, 8], [1, 1, 1])]
    assert counted(rows, 2, numbers=[0]) == [40, 90]
    assert counted(rows, 2) == [8, 90]


def test_twenty_distinct_tokens_fill_a_draft_vocabulary_of_64():
    assert counted([(range(100, 120), [1] * 20)], 64) == [*range(44), *range(100, 120)]


@pytest.mark.parametrize("size", [160, 32_000])
def test_a_draft_vocabulary_at_least_the_targets_is_the_whole_vocabulary(size):
    assert counted([([3], [1])], size) == list(range(160))


@pytest.mark.parametrize("stray", [160, -1])
@pytest.mark.parametrize("size", [64, 160])
def test_an_id_out_of_range_names_its_sample_even_where_it_is_not_supervised(stray, size):
    with pytest.raises(UserError, match=f"sample 1 has the token id {stray}"):
        counted([([3], [1]), ([stray, 4], [0, 1])], size)


def as_features(kind, folder, examples):
    if kind == "store":
        return stored(folder, examples)
    for number, example in enumerate(examples):
        states = [*example.aux_states.swapaxes(0, 1), example.last_state]
        fields = {"input_ids": example.token_ids, "loss_mask": example.loss_mask, "hidden_states": states}
        torch_save(folder / f"data_{number}.pt", fields)
    return opened(folder, (2, 4, 5))


@pytest.mark.parametrize("kind", ["store", "dump"])
@pytest.mark.parametrize("numbers", [range(2, 12), range(3), [5, 5, 5, *range(8)]])
def test_a_count_reads_the_fewer_samples_and_is_kept(tmp_path, monkeypatch, kind, numbers):
    monkeypatch.setenv("JAXDRAFT_CACHE", str(tmp_path / "cache"))
    for seed in range(2):  # The second has other ids, in the same place and under the same masks.
        examples = [replace(e, token_ids=(e.token_ids + seed) % 100) for e in make_examples([30] * 12)]
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        features, read = (
            as_features(kind, tmp_path / "data", examples),
            [],
        )
        samples = features.samples
        object.__setattr__(features, "samples", lambda n, read=read, real=samples: read.extend(n) or real(n))
        for size in (20, 7):
            expected = counted([(e.token_ids, e.loss_mask) for e in examples], size, numbers=numbers)
            assert count_draft_ids(features, numbers, 160, size).tolist() == expected
        assert len(read) == (2 if numbers[0] == 2 else len(numbers))


@pytest.mark.parametrize("kind", ["store", "dump"])
@pytest.mark.parametrize("stray", [160, -1, 2**30])
def test_a_kept_total_hides_no_stray_id(tmp_path, kind, stray):
    examples = make_examples([30] * 4)
    examples[2].token_ids[np.argmin(examples[2].loss_mask)] = stray
    with pytest.raises(UserError, match=rf"2(\.pt)? has the token id {stray}"):
        count_draft_ids(as_features(kind, tmp_path, examples), range(4), 160, 20)


def test_d2t_holds_offsets():
    d2t, t2d = maps_of(np.array([0, 5, 9], np.int32), 12)
    assert (d2t.tolist(), d2t.dtype, np.flatnonzero(t2d).tolist()) == ([0, 4, 7], np.int64, [0, 5, 9])


@given(st.sets(st.integers(0, 29), min_size=1).map(sorted))
def test_either_map_gives_the_ids_back(ids):
    d2t, t2d = maps_of(np.array(ids), 30)
    for maps in [(d2t, t2d), (d2t, None), (None, t2d)]:
        assert draft_ids_from_maps(*maps, 30, "maps").tolist() == ids


@pytest.mark.parametrize(
    ("d2t", "t2d", "message"),
    [
        ([0, 1, 2], [1, 1, 1, 0, 0], "different tokens"),  # ids where offsets belong
        ([0, 4], None, "from 0 to 5"),
        ([2, 0], None, "ascends"),
        ([0.0, 1.0], None, "integers"),
        (None, [1, 0, 1], "target's 5 ids"),
        (None, [0, -1, 1, -1, 2], "mask"),
        (None, [0] * 5, "mask"),
    ],
)
def test_maps_that_do_not_fit_are_refused(d2t, t2d, message):
    with pytest.raises(UserError, match=f"the maps: .*{message}"):
        draft_ids_from_maps(d2t, t2d, 5, "the maps")


def save_maps(folder, ids, suffix=""):
    for name, values in zip(("d2t", "t2d"), maps_of(np.array(ids), 12), strict=True):
        np.save(folder / f"{name}{suffix}.npy", values)


def test_map_files_are_told_by_content(tmp_path):
    save_maps(tmp_path, [0, 5, 9])
    torch_save(tmp_path / "torch.npy", np.array([0, 4, 7]))
    both = DATA / "torch/vocab_mapping.pt"
    for d2t in ((tmp_path / "d2t.npy").rename(tmp_path / "d2t.pt"), tmp_path / "torch.npy", both):
        for t2d in (tmp_path / "t2d.npy", both, None):
            assert read_draft_ids(d2t, t2d, 12).tolist() == [0, 5, 9]


def test_unreadable_map_files_are_named(tmp_path):
    save_maps(tmp_path, [0, 5, 9])
    (tmp_path / "short.npy").write_bytes((tmp_path / "d2t.npy").read_bytes()[:-1])
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "text.npy").write_text("0, 4, 7")
    for name in ("short.npy", "objects.npy", "text.npy", "absent.npy", "t2d.npy"):
        with pytest.raises(UserError, match=name):
            read_draft_ids(tmp_path / name, None, 12)


def test_a_dumps_maps_are_found_by_size_and_come_before_its_counts(tmp_path):
    assert stored_draft_ids(tmp_path, 12, 3) is stored_draft_ids(tmp_path, 12, None) is None
    shutil.copy(DATA / "torch/token_freq.pt", tmp_path)
    save_maps(tmp_path, [1, 2, 4], "-3")
    assert stored_draft_ids(tmp_path, 12, 3).tolist() == [1, 2, 4]
    assert stored_draft_ids(tmp_path, 12, None).tolist() == [1, 2, 4]
    assert stored_draft_ids(tmp_path, 12, 2).tolist() == [3, 9]
    assert stored_draft_ids(tmp_path, 12, 6).tolist() == [0, 1, 3, 5, 7, 9]
    with pytest.raises(UserError, match=r"token_freq\.pt must map token ids below 8"):
        stored_draft_ids(tmp_path, 8, 2)
    save_maps(tmp_path, [1, 2])
    assert stored_draft_ids(tmp_path, 12, 2).tolist() == [1, 2]
    with pytest.raises(UserError, match=r"sizes \[2, 3\]"):
        stored_draft_ids(tmp_path, 12, None)


def test_specforges_map_is_found_in_its_subfolder(tmp_path):
    (tmp_path / "vocab_mapping").mkdir()
    shutil.copy(DATA / "torch/vocab_mapping.pt", tmp_path / "vocab_mapping")
    assert stored_draft_ids(tmp_path, 12, 3).tolist() == [0, 5, 9]
    assert stored_draft_ids(tmp_path, 12, 4) is None
