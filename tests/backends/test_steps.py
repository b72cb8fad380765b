import numpy as np
import pytest

from jaxdraft.backends.steps import StepTimer, _Wave
from jaxdraft.config.target import GREEDY
from jaxdraft.errors import UserError
from tests.support import clock
from tests.support.standin import StandIn, connect

PROMPTS = [list(range(10, 10 + length)) for length in (9, 3, 6)]


@pytest.fixture
def standin():
    with StandIn() as standin:
        yield standin


def timer(standin, requests, prompts=PROMPTS):
    return StepTimer(connect(standin, concurrency=requests), prompts, 512, GREEDY, 0)


@pytest.mark.parametrize(("prefill_seconds", "longest"), [(0, 64), (0.2, 256)])
def test_prefill_is_no_part_of_a_step(standin, monkeypatch, prefill_seconds, longest):
    clock.follow_the_law(monkeypatch, prefill_seconds=prefill_seconds)
    assert timer(standin, 4).plain_ms() == pytest.approx(clock.plain_ms(4), rel=1e-4)
    assert max(request["max_tokens"] for request in standin.requests) == longest


def test_steps_with_a_drafter_are_the_drafts_that_the_server_counted(standin, monkeypatch):
    clock.follow_the_law(monkeypatch)
    standin.rates = [0.7, 0.4]
    assert timer(standin, 3).drafting_ms(clock.plain_ms) == pytest.approx(clock.step_ms(3, 2), rel=1e-4)


def test_the_faster_steps_after_some_replies_have_ended_are_not_taken_for_full_ones():
    steps = np.array([20, 25, 25, 60])
    times = np.cumsum([clock.plain_ms((steps > step).sum()) for step in range(60)])
    wave = _Wave(times[steps - 1], steps.sum())
    assert wave.seconds(clock.plain_ms) / wave.steps == pytest.approx(clock.plain_ms(4))


def test_requests_that_wait_for_a_place_are_not_in_flight(standin, monkeypatch):
    clock.follow_the_law(monkeypatch, places=4)
    assert timer(standin, 4).plain_ms() and timer(standin, 5).plain_ms() is None


def test_requests_differ_and_fit_the_context(standin, monkeypatch):
    clock.follow_the_law(monkeypatch)
    standin.models[0]["max_model_len"] = standin.context = 200
    timer(standin, 10, [*PROMPTS, list(range(300))]).plain_ms()
    assert (
        len({tuple(request["prompt"]) for request in standin.requests if request["max_tokens"] == 64}) == 10
    )


def test_one_request_has_a_prompt_of_typical_length(standin, monkeypatch):
    clock.follow_the_law(monkeypatch)
    timer(standin, 1).plain_ms()
    assert standin.requests[-1]["prompt"] == PROMPTS[2]


def test_a_wave_with_a_retry_is_sent_again(standin, monkeypatch):
    clock.follow_the_law(monkeypatch)
    standin.faults = lambda prompt, tries: "503" if prompt == PROMPTS[1] and tries == 2 else None
    timer(standin, 3).plain_ms()
    assert [request["max_tokens"] for request in standin.requests].count(64) == (3 + 1) + 3 + 3


def test_one_disturbed_wave_does_not_count(standin, monkeypatch):
    step_ms = iter([20, 20, 90, 20, 20, 20, 20])  # The warm-up, and three pairs.
    clock.follow_the_law(monkeypatch, law=lambda *_: next(step_ms))
    assert timer(standin, 1).plain_ms() == pytest.approx(20)


def test_a_timing_that_cannot_be_is_an_error(standin, monkeypatch):
    clock.follow_the_law(monkeypatch, law=lambda *_: -0.001)
    with pytest.raises(UserError, match="a step cannot be timed"):
        timer(standin, 2).plain_ms()
