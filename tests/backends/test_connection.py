"""What is waited for, and what is not."""

import itertools
import threading
import time

import pytest

from jaxdraft.backends.client import Server, ServerError
from jaxdraft.config.target import ServerSettings
from tests.support.standin import StandIn, connect


@pytest.fixture
def standin():
    with StandIn() as standin:
        yield standin


def ask(server, number=0, max_tokens=1):
    return server.retry(lambda: server.complete([number], f"id-{number}", max_tokens=max_tokens))


def warmed(standin, **limits):
    standin.models = None
    server = connect(standin, retries=0, **limits)
    vars(server)["model"] = {"id": "served-model"}
    return server


def test_128_requests_are_in_flight_by_default(standin):
    together = threading.Barrier(128, timeout=60)
    standin.reply = lambda prompt: [together.wait()]
    server = Server.from_settings(ServerSettings(vllm_endpoint=standin.endpoint, max_retries=0), "model")
    assert len(list(server.map(lambda number: ask(server, number), range(128)))) == 128


def test_a_request_that_queues_does_not_time_out_while_others_are_answered(standin):
    one_at_a_time = threading.Lock()

    def reply(prompt):
        with one_at_a_time:
            time.sleep(0.1)
        return [2]

    standin.reply, server = reply, warmed(standin, timeout=1, concurrency=25)
    assert len(list(server.map(lambda number: ask(server, number), range(25)))) == 25


def test_a_long_reply_does_not_time_out_while_the_servers_counters_move(standin):
    readings, written = itertools.count(), threading.Event()

    def generated():
        if (count := next(readings)) > 8:
            written.set()
        return count

    standin.generated = generated
    standin.reply = lambda prompt: [2] if written.wait(60) else []
    assert ask(warmed(standin, timeout=1))["choices"][0]["finish_reason"] == "stop"


def test_without_counters_a_long_reply_gets_a_longer_time(standin):
    standin.faults, standin.delay = lambda prompt, tries: "slow", 1.5
    assert ask(warmed(standin, timeout=1), max_tokens=4000)


@pytest.mark.parametrize(("generated", "max_tokens"), [(lambda: 7, 4000), (None, 1)])
def test_a_hung_server_is_noticed_though_it_gives_its_metrics(standin, generated, max_tokens):
    released = threading.Event()
    standin.generated, standin.reply = generated, lambda prompt: [released.wait(60)]
    with pytest.raises(ServerError, match=r"no progress for 0\.2 s"):
        ask(warmed(standin, timeout=0.2), max_tokens=max_tokens)
    released.set()
