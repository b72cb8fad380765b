import email.utils
import shutil
import threading
import time

import pytest

from jaxdraft.backends import client as module
from jaxdraft.backends.client import Server, ServerError
from jaxdraft.config.target import ServerSettings
from jaxdraft.errors import BadSample, UserError
from jaxdraft.hub import same_model
from tests.support import tiny
from tests.support.standin import StandIn, connect


@pytest.fixture
def standin():
    with StandIn() as standin:
        yield standin


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that the test's own thread asks for, which take no time."""
    asked, sleep, own = [], time.sleep, threading.current_thread()
    monkeypatch.setattr(module, "_FIRST_PAUSE", 1.0)
    monkeypatch.setattr(
        time, "sleep", lambda s: asked.append(s) if threading.current_thread() is own else sleep(s)
    )
    return asked


def ask(server, prompt=(5, 6), control=None):
    def attempt(token_ids):
        return server.complete(list(token_ids), "id", max_tokens=1)

    return server.retry(lambda: attempt(prompt), control and (lambda: attempt(control)))


@pytest.mark.parametrize("form", ["http://{}", "http://{}/", "http://{}/v1", " {}/v1/ ", "{}/v1/completions"])
def test_an_endpoint_in_any_usual_form(standin, form):
    server = Server(form.format(f"127.0.0.1:{standin.port}"), "served-model", 5, 0, 1)
    assert ask(server)["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("endpoint", ["ftp://127.0.0.1", "http://", "127.0.0.1:port", "127.0.0.1:99999"])
def test_a_malformed_endpoint(endpoint):
    with pytest.raises(UserError, match="--vllm-endpoint must be an address"):
        Server(endpoint, "model", 5, 0, 1)


def test_a_wrong_path_is_not_retried_and_a_password_is_not_shown(standin):
    with pytest.raises(ServerError, match=r"404.*Check --vllm-endpoint") as raised:
        ask(Server(f"http://me:secret@127.0.0.1:{standin.port}/other", "model", 5, 3, 1))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("endpoint", ["http://me:sec ret@127.0.0.1", "http://127.0.0.1?pass=secret"])
def test_a_malformed_endpoint_is_not_quoted(endpoint):
    with pytest.raises(UserError) as raised:
        Server.from_settings(ServerSettings(vllm_endpoint=endpoint), "model")
    assert "sec" not in str(raised.value)


def test_a_password_that_the_server_echoes_is_not_shown(standin):
    standin.rewrite = lambda answer: {"note": "wrong: open-sesame"}
    with pytest.raises(ServerError, match="wrong: ") as raised:
        ask(Server(f"http://me:open-sesame@127.0.0.1:{standin.port}#open-sesame", "model", 5, 0, 1))
    assert "sesame" not in str(raised.value)


@pytest.mark.parametrize(
    ("models", "chosen"),
    [
        ([{"id": "lora", "root": "/adapter"}, {"id": "kimi", "root": "moonshotai/Kimi-K2.5"}], "kimi"),
        ([{"id": "/models/Kimi-K2.5/"}], "/models/Kimi-K2.5/"),
        ([{"id": "default", "root": "/in-a-container"}], "default"),
        ([{"id": "moonshotai/Kimi-K2.5", "root": "someone/Kimi-in-four-bits"}], "moonshotai/Kimi-K2.5"),
        (None, "moonshotai/Kimi-K2.5"),
    ],
)
def test_the_served_name_is_discovered(standin, capsys, models, chosen):
    standin.models = models
    ask(connect(standin, "moonshotai/Kimi-K2.5"))
    assert standin.requests[0]["model"] == chosen
    assert not capsys.readouterr().err


def test_a_server_is_known_by_what_it_loaded_and_not_by_its_name(standin, tmp_path):
    target, other = (tiny.write_target(tmp_path / name / "final", seed=n) for n, name in enumerate("ab"))
    for card in ({"id": target, "root": other}, {"id": other}, {"id": "default", "root": "Qwen/Qwen3-8B"}):
        standin.models = [card]
        with pytest.raises(ServerError, match="which is not"):
            ask(connect(standin, target))
    assert not standin.requests
    standin.models = [{"id": "team/alias", "root": str(shutil.copytree(target, tmp_path / "copy"))}]
    assert ask(connect(standin, target))


def test_several_models_and_none_the_target(standin):
    standin.models = [{"id": "one"}, {"id": "two"}]
    with pytest.raises(ServerError, match="serves one, two, and none is three"):
        ask(connect(standin, "three"))


def test_same_model(tmp_path):
    for name in ("a/model", "b/model"):
        (tmp_path / name).mkdir(parents=True)
    assert same_model(f"{tmp_path}/a/model", f"{tmp_path}/b/../a/model/")
    assert not same_model(f"{tmp_path}/a/model", f"{tmp_path}/b/model")
    assert same_model("Qwen/Qwen3-8B", "/cache/models--Qwen--Qwen3-8B/snapshots/0123abc")
    assert not same_model("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base")


def test_the_key_comes_from_the_environment(standin, monkeypatch):
    standin.key = "sesame"
    with pytest.raises(ServerError, match=r"401.*Set VLLM_API_KEY"):
        ask(connect(standin))
    monkeypatch.setenv("VLLM_API_KEY", "sesame\n")
    assert ask(connect(standin))["choices"]


def test_loopback_ignores_a_proxy(standin, monkeypatch):
    with StandIn() as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.endpoint)
        ask(connect(standin))
    assert len(standin.requests) == 1


def test_retries_are_bounded_and_back_off(standin, pauses):
    standin.faults = lambda prompt, tries: ["500", "html", "hang up", "503"][tries]
    with pytest.raises(ServerError, match=r"fault 500.*Bad gateway.*broke off.*503.*after 4 tries"):
        ask(connect(standin))
    assert len(standin.requests) == 4
    assert [least <= pause <= 1.5 * least for pause, least in zip(pauses, (1, 2, 4), strict=True)] == [
        True
    ] * 3


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [("7", 7, 7), ("9999", 60, 60), ("soon", 1, 1.5), ("nan", 1, 1.5), ("date", 20, 40)],
)
def test_retry_after(standin, pauses, header, least, most):
    standin.retry_after = header.replace("date", email.utils.formatdate(time.time() + 40, usegmt=True))
    standin.faults = lambda prompt, tries: None if tries else "429"
    ask(connect(standin))
    assert least <= pauses[0] <= most


def test_a_refusal_is_the_samples_fault_at_once(standin):
    with pytest.raises(BadSample, match="maximum context length"):
        ask(connect(standin), [1] * 5000)
    assert len(standin.requests) == 1


@pytest.mark.parametrize(
    ("status", "others_work", "blamed"),
    [("500", True, BadSample), ("500", False, ServerError), ("429", True, ServerError)],
)
def test_a_sample_is_blamed_only_if_the_server_serves_others(standin, status, others_work, blamed):
    standin.faults = lambda prompt, tries: None if others_work and prompt == [9] else status
    with pytest.raises(blamed, match=f"fault {status}"):
        ask(connect(standin), control=[9])


@pytest.mark.parametrize(("share", "at_once"), [(0.0, 4), (0.5, 2), (3.0, 1)])
def test_map_runs_as_many_at_once_as_fit_and_reads_no_further(standin, share, at_once):
    together, taken, given = threading.Barrier(at_once, timeout=30), [], []

    def double(number):
        together.wait()
        return 2 * number

    for pair in connect(standin).map(double, (taken.append(n) or n for n in range(12)), lambda _: share):
        assert len(taken) - len(given) <= at_once + 1
        given.append(pair)
    assert sorted(given) == [(number, 2 * number) for number in range(12)]


def test_map_hands_over_what_was_under_way_before_it_fails(standin):
    started, given = [], []

    def work(number):
        started.append(number)
        if number == 2:
            raise ServerError("dead")
        time.sleep(0.02)

    with pytest.raises(ServerError, match="dead"):
        for number, _ in connect(standin).map(work, range(1000)):
            given.append(number)
    assert sorted([*given, 2]) == sorted(started) and len(started) < 1000
