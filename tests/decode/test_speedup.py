import dataclasses

import pytest

from jaxdraft.decode.speedup import Speedups, fit_draft_costs, interpolate, recommend

# Kimi-K2.6 on eight RTX PRO 6000, as published by local-inference-lab/rtx6kpro.
STEP_MS = {1: 10.8, 2: 13.2, 4: 16.7, 8: 22.8, 16: 25.1, 32: 33.4, 64: 42.7, 128: 57.6}
KIMI = Speedups(STEP_MS, (0.65, 0.39, 0.24), dict.fromkeys(STEP_MS, 0.04))


def test_kimi():
    expected = {1: 1.32, 2: 1.18, 4: 1.35, 8: 1.39, 16: 1.20, 32: 1.18}
    assert {row: KIMI.at(row, 3) for row in expected} == pytest.approx(expected, abs=0.02)
    assert [row for row in STEP_MS if KIMI.is_extrapolated(row, 3)] == [64, 128]
    assert KIMI.break_even(1, 3) == pytest.approx(16.7 * 1.12 / 10.8)


@pytest.mark.parametrize(("requests", "ms"), [(1, 5), (2, 10), (4, 20), (8, 40), (16, 30), (64, 30)])
def test_timings_are_joined_in_logarithms_and_never_fall_beyond_the_last(requests, ms):
    assert interpolate({2: 10, 8: 40, 16: 30}, requests) == pytest.approx(ms)


def test_a_timed_length_is_extrapolated_only_where_its_plain_step_is():
    speedups = Speedups({2: 10, 4: 12}, (0.5,), {}, timed={1: {}})
    assert [speedups.is_extrapolated(row, 1) for row in (1, 4, 8)] == [True, False, True]


def test_the_fitted_cost_gives_the_timing_back():
    costs = fit_draft_costs(STEP_MS, {1: 20.0, 8: 30.0}, 3)
    fitted = Speedups(STEP_MS, KIMI.rates, costs)
    assert [fitted.predicted(row, 3) for row in costs] == pytest.approx([2.28 * 10.8 / 20, 2.28 * 22.8 / 30])
    assert costs[8] < 0 < costs[1]


def test_a_cheap_verification_never_makes_a_step_shorter_than_a_plain_one():
    step_ms = {1: 10, 2: 11, 4: 40}
    speedups = Speedups(step_ms, KIMI.rates, fit_draft_costs(step_ms, {1: 16}, 3))
    assert [speedups.break_even(1, length) for length in (1, 3)] == pytest.approx([1.02, 1.6])


def test_the_schedule_covers_every_load_and_stops_drafting_where_that_slows():
    step_ms = {1: 10, 4: 10, 16: 16, 32: 24, 64: 48, 256: 192}
    speedups = Speedups(step_ms, (0.8, 0.3, 0.1), dict.fromkeys([1, 16, 32, 64], 0.02))
    assert speedups.schedule == [(1, 4, 3), (5, 22, 1), (23, 64, 0)]
    advice = recommend([0.1], speedups)
    assert advice.draft_tokens == 3 and advice.schedule == speedups.schedule
    assert "predicted speed-up" in advice.text() and "slows the server down with 32, 64" in advice.text()


def test_an_engine_with_no_schedule_gets_the_length_that_is_best_on_the_whole():
    advice = recommend([], dataclasses.replace(KIMI, follows_schedule=False))
    assert (KIMI.draft_tokens, advice.draft_tokens, advice.schedule) == (3, 2, None)


def test_a_drafter_that_never_pays():
    advice = recommend([], dataclasses.replace(KIMI, rates=(0.1, 0.01)))
    assert (advice.draft_tokens, advice.schedule) == (1, None) and "serve without it" in advice.text()


@pytest.mark.parametrize(("timed", "best"), [(1.32, 3), (1.2, 2)])
def test_a_timed_length_gives_way_only_to_a_clear_gain(timed, best):
    speedups = Speedups(STEP_MS, KIMI.rates, {1: 0.04}, timed={3: {1: timed}})
    assert speedups.predicted(1, 2) > timed and speedups.draft_tokens == best


@pytest.mark.parametrize(
    ("rates", "best"), [([0.33, 0, 0, 0], 1), ([1, 1, 0.1, 0], 2), ([1] * 4, 4), ([], 3)]
)
def test_with_no_timings_tokens_are_suggested_while_they_pay(rates, best):
    advice = recommend(rates)
    assert advice.draft_tokens == best and "speed-up" not in advice.text()


def test_a_block_is_served_whole():
    assert recommend([0.5, 0, 0], block=3).draft_tokens == 3
    assert dataclasses.replace(KIMI, block=3).schedule == [(1, 128, 3)]
