import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cachetools import LRUCache

from jaxdraft.backends.online import LiveFeatures
from jaxdraft.data.dataset import Example, Sample
from jaxdraft.errors import BadSample, UserError
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.storage.store import Store
from tests.support.paths import PARITY
from tests.support.prepared import random_samples, write_prepared
from tests.support.standin import StandIn, backend_of, made_up_states

TARGET = PARITY / "target"
BOUNDARIES = (2, 4, 5)
SAMPLES = random_samples(12, lengths=(20, 60))
ROWS = [[(7, 0, 20), (2, 5, 18), (7, 3, 9)], [(11, 0, 20)], [(number, 1, 19) for number in range(12)], []]


@pytest.fixture
def standin(tmp_path):
    with StandIn(tmp_path / "shared") as standin:
        yield standin


def live_features(data, standin, **options):
    folders = data if isinstance(data, list) else [data]
    return LiveFeatures(
        list(map(open_prepared, folders)), backend_of([standin], TARGET, BOUNDARIES), **options
    )


@pytest.mark.parametrize("served", [False, True])
def test_live_features_are_a_stores_to_the_bit(jaxdraft, standin, tmp_path, served):
    data = write_prepared(tmp_path / "prepared", TARGET, SAMPLES)
    flags = ["--vllm-endpoint", standin.endpoint] if served else []
    jaxdraft("extract", "--target", TARGET, "--data-path", data, "--save-path", tmp_path / "store", *flags)
    store = Store(tmp_path / "store")
    standin.most_at_once, standin.delay, standin.faults = 0, 0.01, lambda prompt, tries: "slow"
    live = LiveFeatures(
        [open_prepared(data)], backend_of([standin] * served, TARGET, BOUNDARIES, concurrency=3)
    )
    assert live.info == dataclasses.replace(store.info, coding=None)
    np.testing.assert_array_equal(live.index.spans, store.index.spans)
    with ThreadPoolExecutor(3) as threads:
        for row, examples in zip(ROWS, threads.map(live.read, ROWS), strict=True):
            for made, stored in zip(examples, store.read(row), strict=True):
                assert made.token_ids.tolist() == stored.token_ids.tolist()
                assert made.loss_mask.tolist() == stored.loss_mask.tolist()
                assert made.aux_states.tobytes() == stored.aux_states.tobytes()
                assert (
                    made.last_state[made.loss_mask].tobytes() == stored.last_state[made.loss_mask].tobytes()
                )
    assert standin.most_at_once <= 3


def test_a_bad_sample_spoils_only_its_own_stretch(standin, tmp_path):
    samples = [*SAMPLES[:3], Sample(np.array([5, 999]), np.ones(2, bool))]
    faults = {tuple(SAMPLES[1].token_ids): "nan", tuple(SAMPLES[2].token_ids): "400"}
    standin.faults = lambda prompt, tries: faults.get(tuple(prompt))
    live = live_features(write_prepared(tmp_path / "data", TARGET, samples), standin)
    good, *bad = live.read([(number, 0, 2) for number in range(4)])
    assert isinstance(good, Example)
    for fault, reason in zip(bad, ["NaN", "fault 400", "token id 999"], strict=True):
        assert isinstance(fault, BadSample) and reason in str(fault)
    standin.die()
    with pytest.raises(UserError, match="could not be reached"):
        live.read([(0, 0, 2)])


def test_a_run_goes_on_only_with_the_states_that_it_began_with(standin, tmp_path):
    data = write_prepared(tmp_path / "data", TARGET, SAMPLES)
    probe = live_features(data, standin).live_probe
    live_features(data, standin, probe=probe)
    standin.states = lambda token_ids: -made_up_states(token_ids)
    with pytest.raises(UserError, match="that the run was begun with: they differ by 200% at boundary 2"):
        live_features(data, standin, probe=probe)


def test_a_long_sample_is_asked_for_once_while_it_fits_in_memory(standin, tmp_path):
    samples = random_samples(3, lengths=(100, 101))
    data = write_prepared(tmp_path / "data", TARGET, samples)
    live = live_features(data, standin, row_length=10)
    live._recent = LRUCache(2 * 100 * 4 * 40 * 2, live._recent.getsizeof)  # two samples
    standin.faults = lambda prompt, tries: "slow"
    rows = [[(n, start, start + 5) for n in (start % 2, 1 - start % 2)] for start in range(0, 95, 5)]
    with ThreadPoolExecutor(4) as threads:
        for row, examples in zip(rows, threads.map(live.read, rows), strict=True):
            for (number, start, stop), example in zip(row, examples, strict=True):
                expected = made_up_states(samples[number].token_ids)[start:stop, :3]
                np.testing.assert_array_equal(example.aux_states, expected)
    for number in (0, 2, 0, 1):
        live.read([(number, 0, 5)])
    assert [standin.tries[tuple(sample.token_ids)] for sample in samples] == [1, 2, 1]


def test_data_of_another_target_is_refused(standin, tmp_path):
    with pytest.raises(UserError, match="was prepared for other/model"):
        live_features(write_prepared(tmp_path / "data", "other/model", SAMPLES), standin)


def test_several_folders_are_numbered_end_to_end(standin, tmp_path):
    parts = [
        write_prepared(tmp_path / "a", TARGET, SAMPLES[:2]),
        write_prepared(tmp_path / "b", TARGET, SAMPLES[2:]),
    ]
    whole = write_prepared(tmp_path / "whole", TARGET, SAMPLES)
    mixed, single = (live_features(data, standin) for data in (parts, whole))
    stretches = [(2, 1, 5), (1, 0, 4)]
    for found, wanted in zip(mixed.read(stretches), single.read(stretches), strict=True):
        assert np.array_equal(found.aux_states, wanted.aux_states)
    assert np.array_equal(mixed.token_counts(), single.token_counts())
