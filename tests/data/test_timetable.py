import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdraft.config.training import RecipeSettings
from jaxdraft.data.dataset import SampleIndex
from jaxdraft.data.schedule import Grouping, Position, Repeats, cut_for_rows, plan_schedule, split_samples
from jaxdraft.errors import UserError

LENGTHS = np.random.default_rng(0).integers(5, 200, 120)
# Long samples have pieces that are all prompt.
INDEX = SampleIndex(LENGTHS, np.stack([np.arange(120), np.maximum(LENGTHS - 30, 1), LENGTHS], axis=1))
STAGES = ("500:tokens_per_step=200,lr=0.5", "1500:total_seq_len=150", "4000:rows_per_step=3")


def plan(start=None, **options):
    settings = RecipeSettings(**{"target": "t", "total_seq_len": 64, "epochs": 2, "lr": 1.0} | options)
    pieces = cut_for_rows(INDEX, np.arange(120), settings, 0)
    return plan_schedule(pieces, settings, Grouping.choose(settings, 2), settings.seed, start or Position())


def pieces_by_step(data_schedule):
    return [sorted(data_schedule.rows.select(rows).order.tolist()) for rows in data_schedule.step_rows()]


@given(
    st.sampled_from([{}, {"rows_per_step": 1}, {"tokens_per_step": 90}, {"stages": STAGES}]), st.floats(0, 1)
)
def test_each_piece_is_in_one_step_an_epoch_and_a_resumed_plan_is_the_rest_of_the_whole(options, share):
    whole = plan(**options)
    steps, count = pieces_by_step(whole), len(whole.rows.segments)
    placed = [piece for step in steps for piece in step]
    assert sorted(placed[:count]) == sorted(placed[count:]) == list(range(count))
    assert all(whole.rows.segments.targets[step, 0].sum() > 0 for step in steps)

    done = 1 + int(share * (whole.last_step - 1))
    rest = plan(Position(done, int(whole.step_ends[done - 1])), **options)
    assert pieces_by_step(rest) == steps[done:]
    assert (
        rest.learning_rates.tolist() == whole.learning_rates[done:].tolist() and rest.budget == whole.budget
    )


def test_stages_begin_with_the_first_step_past_their_token_count():
    data_schedule, before = plan(stages=STAGES, scheduler_type="none"), 0
    for rows, learning_rate, end in zip(
        data_schedule.step_rows(), data_schedule.learning_rates, data_schedule.step_ends, strict=True
    ):
        tokens = data_schedule.rows.targets[rows, 0].sum()
        assert learning_rate == (1 if before < 500 else 0.5)
        assert set(data_schedule.rows.lengths[rows]) == {64 if before < 1500 else 150}
        if 500 <= before < 4000 and end not in data_schedule.epoch_ends:
            assert 200 <= tokens < 350
        before += tokens
    assert len(data_schedule.step_rows()[-2]) == 3 and before == data_schedule.budget.tokens


def test_a_staged_schedule_decays_by_tokens():
    data_schedule = plan(stages=("1000:tokens_per_step=400",), scheduler_warmup_steps=0)
    tokens = np.array([data_schedule.rows.targets[rows, 0].sum() for rows in data_schedule.step_rows()])
    np.testing.assert_allclose(data_schedule.learning_rates, 1 - (tokens.cumsum() - tokens) / tokens.sum())


def test_scions_step_size_defaults_to_a_fixed_travel():
    data_schedule = plan(optimizer="scion", lr=None, epochs=None, max_steps=900)
    assert data_schedule.last_step == 900 and np.median(data_schedule.learning_rates) == pytest.approx(
        0.9 / 900
    )


@pytest.mark.parametrize(
    "stage", ["5", "5:batch=2", "x:lr=1", "5:lr=a", "5:lr=1,lr=2", "0:lr=1", "5:total_seq_len=8"]
)
def test_a_bad_stage_is_refused(stage):
    with pytest.raises(UserError, match=f"--stages {stage}: "):
        plan(stages=(stage,))


def test_the_validation_split_is_seeded_and_apart():
    first, again, other = (split_samples(INDEX, 0.9, seed) for seed in (1, 1, 2))
    assert len(first.validation) == 12 and sorted(np.concatenate(first)) == list(range(120))
    assert first.validation.tolist() == again.validation.tolist() != other.validation.tolist()


def released_draws():
    lengths = 5 + np.arange(300) * 37 % 190
    index = SampleIndex.from_masks(np.arange(length) > length // 2 for length in lengths)
    settings = RecipeSettings(target="t", total_seq_len=128, epochs=2, stages=["4000:total_seq_len=200"])
    split, repeats = split_samples(index, 0.9, 7), Repeats(np.arange(300) // 150, np.array([0.5, 1.25]))
    pieces = cut_for_rows(index, split.training, settings, 0)
    data_schedule = plan_schedule(pieces, settings, Grouping(2, 4), 7, Position(), repeats)
    drawn = split.validation, data_schedule.rows.order, data_schedule.rows.bounds, data_schedule.step_ends
    return [zlib.crc32(each.astype("<i8").tobytes()) for each in drawn]


def test_the_split_and_the_rows_are_those_of_stored_runs_whatever_numpys_generator_gives(monkeypatch):
    """The checksums are those of the release that wrote format version 2, under NumPy 2.6."""
    monkeypatch.delattr(np.random, "default_rng")
    monkeypatch.delattr(np.random, "Generator")
    assert released_draws() == [3778485286, 3374559918, 4248365347, 1690435667]
