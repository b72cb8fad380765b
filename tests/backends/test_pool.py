import itertools
import time
from contextlib import ExitStack

import numpy as np
import pytest

from jaxdraft.backends import client
from jaxdraft.backends.client import Server, ServerError
from jaxdraft.backends.measure import count_drafts
from jaxdraft.cli.main import parse_command
from jaxdraft.config.commands import EvalSettings
from jaxdraft.config.parse import read_keywords
from jaxdraft.config.target import ServerSettings
from jaxdraft.data.dataset import Sample
from jaxdraft.errors import BadSample, UserError
from jaxdraft.models.target import read_target_config
from tests.support.paths import PARITY
from tests.support.standin import StandIn, backend_of, made_up_states, replies_from

CONFIG = read_target_config(str(PARITY / "target"))
SAMPLES = [Sample(np.array([5, 6, number]), np.ones(3, bool)) for number in range(24)]
A, B = "http://127.0.0.1:1", "http://127.0.0.1:2"


class Tokenizer:
    eos_token_id = 2

    def encode(self, text, add_special_tokens):
        return [5]


@pytest.fixture
def two(tmp_path):
    with ExitStack() as stack:
        standins = [stack.enter_context(StandIn(tmp_path / name)) for name in "ab"]
        for standin in standins:
            standin.models = [{"id": CONFIG.name}]
        yield standins


def states_of(standins):
    backend = backend_of(standins, CONFIG.name, (2, 4, 5), concurrency=2)
    backend.probe()
    return backend


def assert_extracts_all(states):
    found = sorted(states.hidden_states(enumerate(SAMPLES)), key=lambda pair: pair[0])
    assert [number for number, _ in found] == list(range(len(SAMPLES)))
    for (_, example), sample in zip(found, SAMPLES, strict=True):
        np.testing.assert_array_equal(example.aux_states, made_up_states(sample.token_ids)[:, :3])


def replies_of(standins):
    prompts = [(number, sample.token_ids) for number, sample in enumerate(SAMPLES)]
    replies = replies_from(
        backend_of(standins, CONFIG.name, concurrency=2, max_new_tokens=8), prompts, Tokenizer()
    )
    return sorted((reply.key, reply.token_ids.tolist()) for reply in replies)


def dies_at(standin, request):
    standin.faults = lambda prompt, tries: "die" if len(standin.requests) == request else None


def test_one_or_several_in_flags_yaml_and_python(tmp_path):
    def addresses(values):
        return [each.address for each in Server.from_settings(ServerSettings(**values), "").with_peers]

    for text, expected in [(A, [A]), (f"[{A}, {B}]", [A, B]), (f"{A}, {B}", [A, B])]:
        (tmp_path / "c.yaml").write_text(f"vllm_endpoint: {text}")
        assert addresses(read_keywords(ServerSettings, tmp_path / "c.yaml", {}, [])) == expected
    for words, expected in [([A], [A]), ([A, B, f"{A}/v1"], [A, B]), ([f"{A},{B}"], [A, B])]:
        settings = parse_command(["eval", "--target", "any", "--vllm-endpoint", *words])[1]
        assert addresses({"vllm_endpoint": settings.vllm_endpoint}) == expected
    assert addresses({"vllm_endpoint": "http://me:a,b@127.0.0.1:1"}) == [A]
    with pytest.raises(UserError, match="must be an address"):
        addresses({"vllm_endpoint": " "})


def test_each_server_works_up_to_its_own_concurrency(two):
    for standin in two:
        standin.faults = lambda prompt, tries: "slow"
    assert_extracts_all(states_of(two))
    assert sum(len(each.requests) for each in two) >= len(SAMPLES) + 2
    assert [each.most_at_once for each in two] == [2, 2]


@pytest.mark.parametrize(("lost", "at"), [(0, 0), (0, 2), (1, 2)])
def test_the_work_of_a_lost_server_goes_to_the_other(two, capsys, lost, at):
    dies_at(two[lost], at)
    assert_extracts_all(states_of(two))
    assert capsys.readouterr().err.count(f"going on without {two[lost].endpoint}, with 1 server(s)") == 1


@pytest.mark.parametrize("at", [0, 2])
def test_so_do_its_prompts(two, at):
    dies_at(two[0], at)
    for standin in two:
        standin.reply = lambda prompt: [prompt[-1] + 10, 2]
    assert replies_of(two) == [(number, [number + 10, 2]) for number in range(len(SAMPLES))]
    assert len(two[0].requests) > at


@pytest.mark.parametrize("at", [0, 2])
def test_losing_the_last_is_an_error(two, at):
    for standin in two:
        dies_at(standin, at)
    with pytest.raises(ServerError, match="Gave up after 4 tries"):
        assert_extracts_all(states_of(two))


def test_a_lost_server_comes_back_only_with_the_same_states(two, monkeypatch):
    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            assert_extracts_all(states)

    monkeypatch.setattr(client, "_SECONDS_BETWEEN_RETURNS", 0)
    states = states_of(two)
    two[1].die()
    assert_extracts_all(states)
    with StandIn(two[1].folder, lambda ids: -made_up_states(ids), two[1].port) as other:
        until(lambda: len(other.requests) >= 2)
    assert all(len(request["prompt"]) > 3 for request in other.requests)
    with StandIn(two[1].folder, port=two[1].port) as same:
        until(lambda: any(len(request["prompt"]) == 3 for request in same.requests))


def test_servers_that_differ_are_refused_before_any_work(two):
    two[1].states = lambda token_ids: -made_up_states(token_ids)
    with pytest.raises(ServerError, match="do not give the same states: they differ by 200%"):
        states_of(two)
    for standin, root in zip(two, ("/models/one", "/models/other"), strict=True):
        standin.models = [{"id": "default", "root": root}]
    with pytest.raises(ServerError, match=r"serves /models/one, and the one at .* /models/other"):
        replies_of(two)
    assert not any(r["prompt"][:2] == [5, 6] for r in itertools.chain(*(each.requests for each in two)))


def test_the_shortest_context_holds_for_all(two):
    for standin, context in zip(two, (4096, 6), strict=True):
        standin.models[0]["max_model_len"] = context
    assert {len(tokens) for _, tokens in replies_of(two)} == {2}
    long = Sample(np.arange(6), np.ones(6, bool))
    assert all(isinstance(each, BadSample) for _, each in states_of(two).hidden_states(enumerate([long] * 4)))


def test_eval_says_why_it_needs_one():
    with pytest.raises(UserError, match="on one --vllm-endpoint"):
        settings = EvalSettings(target=CONFIG.name, vllm_endpoint=[A, B])
        count_drafts(Server.from_settings(settings, CONFIG.name), settings, [[5, 6]])
