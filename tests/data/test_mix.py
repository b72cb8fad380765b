"""Several inputs as one set of samples."""

import dataclasses

import numpy as np
import pytest

from jaxdraft.backends.base import probe_record
from jaxdraft.config.training import ScheduleSettings, TrainSettings
from jaxdraft.data.batches import RowReader
from jaxdraft.data.dataset import Example, SampleIndex, Skips
from jaxdraft.data.packing import cut_segments, pack
from jaxdraft.data.schedule import Grouping, Position, Repeats, cut_for_rows, microbatches, plan_schedule
from jaxdraft.errors import UserError
from jaxdraft.models.target import read_target_config
from jaxdraft.sharding import device_mesh
from jaxdraft.storage.inputs import Input, open_inputs, sample_keys
from jaxdraft.storage.prepared import PREPARED
from jaxdraft.storage.store import Store
from jaxdraft.storage.vocabulary import count_draft_ids
from jaxdraft.storage.writer import StoreWriter
from jaxdraft.train.loader import feed
from jaxdraft.train.spec import plan_run
from tests.support import parity
from tests.support.paths import PARITY
from tests.support.prepared import random_samples, write_prepared
from tests.support.tiny import write_target

FIRST, SECOND = parity.random_examples([9, 30, 12], seed=1), parity.random_examples([20, 7], seed=2)


def write(folder, examples, storage="float32", probe=None, **changes):
    with StoreWriter(folder, dataclasses.replace(parity.INFO, **changes), storage) as writer:
        writer.manifest["control"] = probe and probe_record(probe)
        for example in examples:
            writer.add(example)
        writer.finish(examples)
    return folder


def opened(*paths, boundaries=None):
    inputs = [Input(path, path.name, 1) for path in paths]
    return open_inputs(inputs, boundaries, lambda _: parity.INFO, Skips(0))


@pytest.mark.parametrize("storages", [("float32", "float32"), ("bfloat16", "float32"), ("int8", "bfloat16")])
def test_a_mix_reads_what_its_parts_hold(tmp_path, storages):
    a, b = write(tmp_path / "a", FIRST, storages[0]), write(tmp_path / "b", SECOND, storages[1])
    mix, whole = opened(a, b).features, parity.InMemory(FIRST + SECOND).index
    assert np.array_equal(mix.index.lengths, whole.lengths) and np.array_equal(mix.index.spans, whole.spans)
    assert mix.place(3) == f"{b}, sample 0" and bool(mix.info.coding) == (storages[0] == storages[1])
    wanted = [*Store(b).read([(1, 2, 7)]), *Store(a).read([(2, 0, 12)]), *Store(b).read([(0, 5, 9)])]
    for found, expected in zip(mix.read([(4, 2, 7), (2, 0, 12), (3, 5, 9)]), wanted, strict=True):
        assert found.aux_states.dtype == found.last_state.dtype == Store(b).info.dtype
        assert all(np.array_equal(part, vars(expected)[name]) for name, part in vars(found).items())


@pytest.mark.parametrize(
    "storages", [("int4", "int4"), ("bfloat16", "bfloat16"), ("float32", "int8"), ("int8", "int4")]
)
def test_the_devices_get_a_mix_of_stores_with_shared_beginnings(tmp_path, storages):
    whole, *ends = parity.random_examples([60, 9, 14], seed=3, supervised=1)
    sharing = [
        Example(*(np.concatenate([part[:40], vars(end)[name]]) for name, part in vars(whole).items()))
        for end in ends
    ]
    a, b = write(tmp_path / "a", FIRST, storages[0]), write(tmp_path / "b", [whole, *sharing], storages[1])
    mix, alike = opened(a, b).features, len(set(storages)) == 1
    assert mix.info.coding == (Store(a).info.coding if alike else None)
    pieces = cut_segments(mix.index, np.arange(6), 70, 3, 2)
    reader = RowReader(mix, pack(pieces, np.arange(6), 70, None, np.random.default_rng(0)), 160, Skips(0))
    numbers = microbatches(np.arange(len(reader.plan)), 4)
    for in_round, rows in zip(numbers, feed(reader, numbers, device_mesh(), 1), strict=True):
        wanted = np.concatenate([reader.read(number, 70).aux_states for number in in_round])
        assert np.array_equal(rows.aux_states, wanted)


def test_a_dump_mixes_with_a_store(tmp_path):
    mix = opened(write(tmp_path / "a", FIRST), PARITY / "dumps" / "speculators-0.3").features
    assert np.array_equal(mix.sample(4).token_ids, parity.examples()[1].token_ids)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"target": "other/model"}, "the other for other/model"),
        ({"boundaries": (2, 4, 6)}, r"\[2, 4, 5\] and \[2, 4, 6\]"),
        ({"last_state_normed": True}, "from before the target's final norm"),
    ],
)
def test_what_cannot_be_mixed_is_named(tmp_path, changes, reason):
    with pytest.raises(UserError, match=f"a and b cannot be mixed: .*{reason}"):
        opened(write(tmp_path / "a", FIRST), write(tmp_path / "b", SECOND, **changes))


def test_stores_whose_probe_prompts_have_other_states_are_refused(tmp_path):
    probe = FIRST[1]
    rounded = dataclasses.replace(probe, aux_states=probe.aux_states * 1.02)
    other = dataclasses.replace(probe, aux_states=probe.aux_states[:, [0, 1, 1]])
    a, b, c = (
        write(tmp_path / name, FIRST, probe=each)
        for name, each in {"a": probe, "b": rounded, "c": other}.items()
    )
    opened(a, b)
    opened(a, c, boundaries=(2, 4))
    with pytest.raises(UserError, match=r"a and c cannot be mixed: .* by \d+% at boundary 5\."):
        opened(a, c)


def test_stores_of_a_folder_that_was_trained_again_are_refused(tmp_path):
    a = write(tmp_path / "a", FIRST, target=write_target(tmp_path / "final"))
    b = write(tmp_path / "b", SECOND, target=write_target(tmp_path / "final", seed=1))
    with pytest.raises(UserError, match="other weights of that name"):
        opened(a, b)
    opened(b, write(tmp_path / "c", FIRST, target=write_target(tmp_path / "copy", seed=1)))


@pytest.mark.parametrize("boundaries", [None, (2, 4)])
def test_a_stores_keys_are_those_of_its_tokens(tmp_path, boundaries):
    store = opened(write(tmp_path / "a", FIRST), boundaries=boundaries).features
    prepared = opened(write_prepared(tmp_path / "b", parity.TARGET, FIRST)).samples
    assert sample_keys(store).tolist() == sample_keys(prepared).tolist()


def test_boundaries_that_both_hold_can_be_mixed(tmp_path):
    a, b = write(tmp_path / "a", FIRST), write(tmp_path / "b", SECOND, boundaries=(1, 2, 4))
    (example,) = opened(a, b, boundaries=(2, 4)).features.read([(3, 0, 20)])
    assert np.array_equal(example.aux_states, SECOND[0].aux_states[:, 1:])


def test_two_tokenizers_and_an_input_without_targets_are_refused(tmp_path):
    a, b = (write_prepared(tmp_path / name, parity.TARGET, random_samples(3)) for name in "ab")
    prompts = [dataclasses.replace(each, loss_mask=each.loss_mask & False) for each in random_samples(3)]
    with pytest.raises(UserError, match="c has no supervised token"):
        opened(a, write_prepared(tmp_path / "c", parity.TARGET, prompts))
    for folder in (a, b):
        PREPARED.write(folder, PREPARED.read(folder) | {"tokenizer_vocabulary_digest": folder.name})
    with pytest.raises(UserError, match=r"a and b cannot be mixed.*different tokenizers"):
        opened(a, b)


def test_the_vocabulary_is_counted_with_the_weights(tmp_path):
    mix = opened(write(tmp_path / "a", FIRST), write(tmp_path / "b", SECOND)).features
    weights, examples, numbers = np.array([0.5, 0.5, 0.5, 3, 3]), FIRST + SECOND, [0, 1, 3, 4]
    counts = sum(
        weights[n] * np.bincount(examples[n].token_ids[examples[n].loss_mask], minlength=160) for n in numbers
    )
    wanted = sorted(np.argsort(-counts, kind="stable")[:12])
    assert count_draft_ids(mix, numbers, 160, 12, weights).tolist() == wanted
    assert count_draft_ids(mix, numbers, 160, 12).tolist() != wanted


def epochs_with(weights, start=None):
    """Of 4 inputs of 20 samples, some longer than a row: how often each epoch has each sample's targets."""
    lengths = np.random.default_rng(0).integers(5, 90, 80)
    index = SampleIndex.from_masks(np.ones(length, bool) for length in lengths)
    settings = ScheduleSettings(total_seq_len=40, epochs=3)
    pieces = cut_for_rows(index, np.arange(80), settings, 0)
    repeats = Repeats(np.arange(80) // 20, np.array(weights, float)) if weights else None
    data_schedule = plan_schedule(pieces, settings, Grouping(2, 2), 0, start or Position(), repeats)
    times = []
    for rows in np.split(np.arange(len(data_schedule.rows)), data_schedule.epoch_ends[:-1]):
        placed = pieces[data_schedule.rows.select(rows).order]
        times.append(np.bincount(placed.sample, placed.targets[:, 0], 80) / (lengths - 1))
    return data_schedule, np.reshape(times, (3, 4, 20))


def test_a_weight_is_how_often_an_epoch_has_a_sample():
    data_schedule, times = epochs_with([2, 0.25, 1.5, 0])
    assert (times[:, 0] == 2).all() and (times[:, 3] == 0).all()
    assert (np.sort(times[:, 1]) == [0] * 15 + [1] * 5).all()
    assert (np.sort(times[:, 2]) == [1] * 10 + [2] * 10).all()
    assert len({tuple(epoch) for epoch in times[:, 1]}) == 3
    resumed, _ = epochs_with([2, 0.25, 1.5, 0], Position(70, int(data_schedule.step_ends[69])))
    assert np.array_equal(resumed.rows.order, data_schedule.rows.order)


def test_a_tiny_weight_still_takes_a_sample_and_weights_of_1_change_nothing():
    assert epochs_with([1e-6, 1, 1, 1])[1][:, 0].sum(axis=1).tolist() == [1, 1, 1]
    assert np.array_equal(epochs_with([1, 1, 1, 1])[0].rows.order, epochs_with(None)[0].rows.order)


def test_the_summary_gives_each_input_its_share(tmp_path, capsys):
    sizes = {"a": 10, "b": 40}
    paths = [
        parity.write_store(tmp_path / name, parity.random_examples([31] * count, seed=count, supervised=1))
        for name, count in sizes.items()
    ]
    rows = {"total_seq_len": 40, "train_data_ratio": 1, "data_weights": [3, 1.25]}
    settings = TrainSettings(target=parity.TARGET, save_path="unused", data_path=paths, **rows)
    plan = plan_run(settings, read_target_config(settings.target), 1, Skips(0))
    summary = plan.summary
    assert [(each.supervised_tokens, each.share) for each in summary.inputs] == [(900, 0.375), (1500, 0.625)]
    assert (summary.samples, summary.dropped_tokens, summary.unsupervised_samples) == (50, 0, 0)
    summary.warn(settings)
    said = capsys.readouterr().err
    assert "samples of about 30 tokens" in said and "count passes, not shares" in said
