import pytest

from jaxdraft.backends.client import Server
from jaxdraft.backends.counters import Counts
from jaxdraft.backends.measure import count_drafts
from jaxdraft.config.commands import EvalSettings
from jaxdraft.errors import UserError
from tests.support.standin import StandIn

PROMPTS = [[number] for number in range(10, 16)]


@pytest.fixture
def standin():
    with StandIn() as standin:
        standin.accepted = [4, 2, 0]
        yield standin


def measure(standin, prompts=PROMPTS, max_new_tokens=8, timeout=5.0):
    server = {"vllm_endpoint": standin.endpoint, "request_timeout": timeout, "concurrency": 4}
    settings = EvalSettings(target="served-model", max_bad_share=0.5, max_new_tokens=max_new_tokens, **server)
    return count_drafts(Server.from_settings(settings, settings.target), settings, prompts)


@pytest.mark.parametrize("lag", [0, 5])
def test_only_these_prompts_count_however_late(standin, capsys, lag):
    standin.lag = lag
    assert measure(standin) == Counts(30, (24, 12, 0))
    assert "warning" not in capsys.readouterr().err


def test_a_refused_prompt_is_listed_and_not_waited_for(standin, capsys):
    assert measure(standin, [*PROMPTS, [1] * 5000]).drafts == 30
    assert "skipped prompt 7" in capsys.readouterr().err


def test_no_drafter(standin):
    standin.accepted = None
    with pytest.raises(UserError, match=r"runs without a drafter.*--speculative-config"):
        measure(standin)
    assert not standin.requests


def test_an_extracting_server_has_counters_but_no_drafter(standin, tmp_path):
    standin.folder = tmp_path
    with pytest.raises(UserError, match="extracts hidden states"):
        measure(standin)


def test_nothing_drafted(standin):
    with pytest.raises(UserError, match="drafted nothing"):
        measure(standin, max_new_tokens=1)


def test_counters_that_never_catch_up(standin):
    standin.lag = 10**9
    with pytest.raises(UserError, match="miss some of the requests"):
        measure(standin, timeout=0.5)


def test_another_client_is_an_error_and_a_retry_is_not(standin):
    standin.faults = lambda prompt, tries: "wrong ids" if prompt == [12] and not tries else None
    assert measure(standin).rates == pytest.approx([0.8, 0.4, 0])
    standin.faults = lambda prompt, tries: standin.counted.update(requests=2 * (prompt == [12]))
    with pytest.raises(UserError, match="include 2 request"):
        measure(standin)


def test_a_restart_is_noticed(standin):
    standin.faults = lambda prompt, tries: standin.counted.subtract(drafting=50 * (prompt == [12]))
    with pytest.raises(UserError, match="restarted"):
        measure(standin)
