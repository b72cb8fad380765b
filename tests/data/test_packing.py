from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdraft.data.batches import RowReader
from jaxdraft.data.dataset import Example, SampleIndex, Skips
from jaxdraft.data.packing import cut_segments, pack, shuffle_rows, supervised_samples
from jaxdraft.errors import BadSample, UserError
from tests.support.parity import InMemory, random_examples

masks = st.lists(st.lists(st.booleans(), min_size=1, max_size=60), min_size=1, max_size=12).filter(
    lambda masks: any(any(mask[1:]) for mask in masks)
)


def numbered(masks):
    """Each token's id, and each of its states, is 100 times its sample plus its place."""
    examples = []
    for sample, mask in enumerate(masks):
        ids = 100 * sample + np.arange(len(mask))
        states = np.broadcast_to(ids[:, None, None], (len(ids), 3, 40)).astype(np.float32)
        examples.append(Example(ids, np.array(mask), states, states[:, 0]))
    return InMemory(examples)


def plan_rows(index, length, steps=3, overlap=2, max_pieces=None, seed=0):
    pieces = cut_segments(index, supervised_samples(index), length, steps, overlap)
    rng = np.random.default_rng(seed)
    return shuffle_rows(pack(pieces, np.arange(len(pieces)), length, max_pieces, rng), 4, rng)


@given(masks, st.integers(8, 40), st.integers(1, 4), st.integers(0, 4), st.sampled_from([None, 1, 2]))
def test_each_supervised_token_is_trained_on_once_at_each_step(masks, length, steps, spare, max_pieces):
    features = numbered(masks)
    plan = plan_rows(features.index, length, steps, steps - 1 + spare, max_pieces)
    reader, trained = RowReader(features, plan, 10_000, Skips(0)), Counter()
    for number in range(len(plan)):
        row = reader.read(number, length)
        used = row.segment_ids > 0
        assert np.array_equal(row.aux_states[used, 0, 0], row.token_ids[used] - 1)
        assert np.array_equal(row.last_state[used, 0], row.token_ids[used])
        assert np.array_equal(row.positions[used], row.token_ids[used] % 100 - 1)
        assert row.segment_ids.max() <= (max_pieces or length)
        anchors = set()
        for k in range(steps):
            counted = np.flatnonzero(
                row.loss_mask[k:] & (row.segment_ids[k:] == row.segment_ids[: length - k])
            )
            assert len(counted) == plan.targets[number, k]
            trained.update((k, token) for token in row.token_ids[counted + k].tolist())
            anchors.update(counted.tolist())
        assert len(anchors) <= plan.anchors[number] <= length
    assert trained == Counter(
        (k, 100 * sample + place)
        for sample, mask in enumerate(masks)
        for place in np.flatnonzero(mask).tolist()
        for k in range(min(steps, place))
    )
    assert plan.tokens.sum() == sum(len(mask) - 1 for mask in masks if any(mask[1:]))


def lognormal(samples, mean, sigma):
    lengths = np.random.default_rng(0).lognormal(np.log(mean) - sigma**2 / 2, sigma, samples).astype(int) + 4
    return SampleIndex(lengths, np.stack([np.arange(samples), lengths // 2, lengths], axis=1))


@pytest.mark.parametrize(
    ("samples", "sigma", "length"), [(2000, 1, 8192), (2000, 0.5, 8192), (40000, 1, 32768)]
)
def test_rows_are_98_percent_full_on_lognormal_lengths(samples, sigma, length):
    assert plan_rows(lognormal(samples, 2000, sigma), length).fill >= 0.98


def test_pieces_do_not_depend_on_how_many_samples_are_cut_at_once(monkeypatch):
    index, samples = lognormal(300, 2000, 1), np.arange(5, 300, 2)
    whole = cut_segments(index, samples, 1000, 3, 2)
    monkeypatch.setattr("jaxdraft.data.packing._WINDOW", 7)
    np.testing.assert_equal(vars(cut_segments(index, samples, 1000, 3, 2)), vars(whole))


def test_one_sample_a_row_fills_a_quarter_of_it():
    assert plan_rows(lognormal(2000, 2000, 1), 8192, max_pieces=1).fill == pytest.approx(0.24, abs=0.02)


def test_the_seed_decides_which_samples_share_a_row():
    def rows(seed):
        plan = plan_rows(lognormal(500, 2000, 1), 8192, seed=seed)
        return [frozenset(plan.row(number).sample.tolist()) for number in range(len(plan))]

    assert rows(1) == rows(1)
    assert len(set(rows(1)) & set(rows(2))) < len(rows(1)) / 4


def test_the_rows_of_a_group_have_similar_anchor_counts():
    index = lognormal(4000, 2000, 1)
    index.spans[:, 1] = index.lengths * np.random.default_rng(1).random(4000)
    anchors = plan_rows(index, 8192).anchors
    groups = anchors[: len(anchors) // 4 * 4].reshape(-1, 4)
    assert groups.mean() / groups.max(axis=1).mean() > 0.98


class WithBad(InMemory):
    def read(self, stretches):
        examples = zip(stretches, super().read(stretches), strict=True)
        return [BadSample("it is NaN") if number == 1 else example for (number, *_), example in examples]


def test_bad_samples_are_left_out_of_their_row_and_listed(capsys):
    features = WithBad(random_examples([10, 11, 12, 13]))
    plan, skips = plan_rows(features.index, 64), Skips(0.25)
    row = RowReader(features, plan, 160, skips).read(0, 64)
    assert (row.segment_ids > 0).tolist() == [True] * 32 + [False] * 32
    assert skips.reasons == {1: "it is NaN"} and "skipped sample 1: it is NaN" in capsys.readouterr().err
    with pytest.raises(UserError, match="1 of 4 samples are unusable"):
        RowReader(features, plan, 160, Skips(0.2)).read(0, 64)


def test_a_token_id_outside_the_vocabulary_is_an_error():
    features = InMemory(random_examples([10, 11, 12]))
    features.examples[2].token_ids[3] = 160
    with pytest.raises(UserError, match="sample 2 has the token id 160"):
        RowReader(features, plan_rows(features.index, 64), 160, Skips(1)).read(0, 64)
