import dataclasses
import json
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from jaxdraft import api
from jaxdraft.drafters.config import DRAFT_IDS, FC
from jaxdraft.drafters.families import family_of
from jaxdraft.export.load import load_drafter
from jaxdraft.export.save import export_drafter
from jaxdraft.export.timings import recommendation_for
from jaxdraft.models.target import read_target_config
from tests.support import clock, heads, parity, tiny
from tests.support.paths import PARITY
from tests.support.served import Served
from tests.support.standin import shorten_pauses

STEP_MS = {"1": 10.8, "2": 13.2, "4": 16.7, "8": 22.8, "16": 25.1, "32": 33.4, "64": 42.7, "128": 57.6}
KIMI = [
    "--step-ms",
    json.dumps(STEP_MS),
    "--acceptance-rates",
    "0.65",
    "0.39",
    "0.24",
    "--draft-cost",
    "0.04",
]
RATES = (0.7, 0.4, 0.1, 0.05, 0.02)
LAW = json.dumps({requests: clock.plain_ms(requests) for requests in (1, 2, 16)})


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDRAFT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speedup")
    target = read_target_config(tiny.write_target(folder / "target", hidden_size=40))
    for name, case in (("eagle3", "eagle3"), ("dflash", "blocks/dflash")):
        config = load_drafter(PARITY / case, parity.TARGET)[0]
        config = dataclasses.replace(config, vocab_size=264, draft_vocab_size=96)
        weights = heads.random_arrays(family_of(config).weight_shapes(config))
        weights[DRAFT_IDS] = np.arange(96, dtype=np.int32)
        export_drafter(config, weights, target, folder / name, "speculators")
    (folder / "prompts.txt").write_text("".join(f"Say {number}.\n" for number in range(6)))
    return folder


@pytest.fixture
def served(tmp_path, project, monkeypatch):
    shorten_pauses(monkeypatch)
    clock.follow_the_law(monkeypatch)
    monkeypatch.chdir(project)
    return Served(tmp_path)


@pytest.fixture
def on_server(jaxdraft, served):
    def run(*flags, command="speedup", rates=RATES, own=(), **options):
        server = ["--server-command", served.command("--rates", *rates, *own)]
        server += ["--vllm-endpoint", served.endpoint, "--concurrencies", 1, 2, "--max-retries", 0]
        return jaxdraft(command, *server, "--prompts", "prompts.txt", "--target", "target", *flags, **options)

    return run


def draft_lengths(served):
    """Of each server that was started."""
    return [(each["speculative_config"] or {}).get("num_speculative_tokens") for each in served.arguments()]


def test_kimi_with_no_server_and_no_jax():
    program = "import sys; from jaxdraft.cli.main import main; sys.exit(main() or 'jax' in sys.modules)"
    found = json.loads(subprocess.check_output([sys.executable, "-c", program, "speedup", *KIMI, "--json"]))
    expected = {"1": 1.32, "2": 1.18, "4": 1.35, "8": 1.39, "16": 1.20, "32": 1.18}
    assert {row: found["speedup"][row]["3"] for row in expected} == pytest.approx(expected, abs=0.02)
    assert found["extrapolated"]["64"] == {"1": False, "2": True, "3": True}
    assert found["break_even"]["8"]["3"] == pytest.approx(33.4 * 1.12 / 22.8)
    assert found["suggested_num_draft_tokens"] == max(tokens for *_, tokens in found["schedule"])
    assert found == api.measure_speedup(step_ms=STEP_MS, acceptance_rates=[0.65, 0.39, 0.24], draft_cost=0.04)
    assert ElementTree.parse(found["plot"]).getroot().tag.endswith("svg")


def test_the_text_can_be_pasted_and_says_that_nothing_was_timed(jaxdraft, tmp_path):
    text = jaxdraft("speedup", *KIMI, "--out", tmp_path).out
    keys = json.loads("{" + text.splitlines()[-2] + "}")
    assert keys["num_speculative_tokens_per_batch_size"][0][0] == 1
    assert f"Suggested draft tokens: {keys['num_speculative_tokens']}." in text
    assert "no drafter was timed" in text and "* is extrapolated" in text
    assert (tmp_path / "speedup.svg").is_file()


def test_a_slow_down_is_said_and_nothing_is_offered_to_paste(jaxdraft):
    text = jaxdraft("speedup", *KIMI[:3], 0.1, *KIMI[-2:]).out
    assert "slows the server down" in text and "num_speculative_tokens" not in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(
            (["--step-ms", text], "two timings or more")
            for text in ("10.8", '{"1": 9}', "[[1, 2], [2, 3]]", "{1")
        ),
        *((["--step-ms", f'{{"{key}": 9, "4": 10}}'], "no number of requests") for key in ("0", "1.5", "x")),
        *((["--step-ms", f'{{"1": {ms}, "4": 10}}'], "milliseconds") for ms in (0, -1, "NaN", "true", '"x"')),
        (["--step-ms", '{"1": 9, "1": 8, "2": 9}'], "two timings for 1"),
        (["--step-ms", '{"1": 90, "2": 50}'], "falls from 90"),
        (["--acceptance-rates", 0.6, 0.7], "rise from 0.6 to 0.7"),
        (["--acceptance-rates", 65, 39], "at most 1"),
        (["--drafter", "any"], "are measured"),
        (["--check-draft-tokens", 1], "needs a --drafter"),
    ],
)
def test_bad_figures(jaxdraft, flags, message):
    assert message in jaxdraft("speedup", *KIMI, *flags, code=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (KIMI[:-2], "or else --draft-cost"),
        (KIMI[2:], "Without --step-ms"),
        (["--drafter", "any"], "--prompts"),
    ],
)
def test_missing_inputs(jaxdraft, flags, message):
    assert message in jaxdraft("speedup", *flags, code=2).err


def test_a_server_is_timed_plain_then_with_the_longest_draft_then_with_the_best(
    jaxdraft, on_server, served, tmp_path
):
    jaxdraft("export", "--checkpoint", "eagle3", "--save-path", drafter := tmp_path / "drafter")
    assert '"num_speculative_tokens": 3' in (drafter / "README.md").read_text()
    own = ["--api-key", "secret-key-1", "--speculative-config", '{"draft_tensor_parallel_size": 1}']
    found = json.loads(on_server("--drafter", drafter, "--json", own=own).out)
    assert '"num_speculative_tokens": 2' in (drafter / "README.md").read_text()
    assert draft_lengths(served) == [None, 5, 2] and not served.alive()
    assert list(found["step_ms"]) == ["1", "2", "4", "8", "12"]
    assert found["draft_cost"] == pytest.approx(clock.DRAFT_COST, rel=1e-3)
    for requests, length in np.ndindex(2, 5):
        gain = (1 + sum(RATES[: length + 1])) * clock.plain_ms(requests + 1)
        expected = gain / clock.step_ms(requests + 1, length + 1)
        assert found["speedup"][str(requests + 1)][str(length + 1)] == pytest.approx(expected, rel=0.01)
    assert [(check["draft_tokens"], abs(check["error"]) < 0.01) for check in found["checks"]] == [
        (2, True)
    ] * 2
    wanted = {"method": "eagle3", "model": str(drafter), "num_speculative_tokens": 2}
    assert json.loads(shlex.split(found["serving_command"])[-1]) == wanted | {"draft_tensor_parallel_size": 1}
    written = "".join(path.read_text("latin-1") for path in Path(found["plot"]).parent.iterdir())
    assert "secret-key-1" not in written + json.dumps(found)

    # With no timings, this cost would make it 1.
    evaluating = ["--drafter", "eagle3", "--no-throughput", "--draft-cost", 1, "--json"]
    evaluated = json.loads(on_server(*evaluating, command="eval").out)
    assert (evaluated["suggested_num_draft_tokens"], evaluated["assumed_draft_token_cost"]) == (2, None)
    assert evaluated["acceptance_length"] == pytest.approx(2.2, abs=0.01) and draft_lengths(served)[3:] == [3]

    config, weights = load_drafter("eagle3")
    assert recommendation_for(config, "target", lambda: weights, []).speedups
    assert not recommendation_for(config, "target", lambda: weights | {FC: 2 * weights[FC]}, []).speedups
    assert not recommendation_for(config, "owner/another", lambda: weights, []).speedups


@pytest.mark.slow
def test_timings_outlive_a_server_and_serve_only_the_same_job(on_server, served, tmp_path):
    flags = ["--drafter", "eagle3", "--num-draft-tokens", 2, "--out", tmp_path / "out"]
    (served.folder / "doomed").touch()
    assert "the stand-in's engine died" in on_server(*flags, code=2).err
    (served.folder / "doomed").unlink()
    resumed = on_server(*flags)
    assert "2 in flight" in resumed.err and "1 in flight" not in resumed.err
    assert on_server(*flags).out == resumed.out and draft_lengths(served) == [None, 2, 2]
    on_server(*flags, "--step-ms", LAW, "--max-samples", 5)
    on_server(*flags, "--step-ms", LAW, own=["--max-model-len", 999])
    assert "k=1, 2 in flight: predicted" in on_server(*flags, "--check-draft-tokens", 1).out
    assert draft_lengths(served)[3:] == [2, 2, 1]


def test_a_block_is_timed_whole_and_given_timings_spare_the_plain_server(on_server, served):
    assert "served whole" in on_server("--drafter", "dflash", "--num-draft-tokens", 2, code=2).err
    found = json.loads(on_server("--drafter", "dflash", "--step-ms", LAW, "--json", rates=[0.1] * 4).out)
    assert draft_lengths(served) == [4] and list(found["speedup"]["1"]) == ["4"]
    assert found["slows_down"] and found["schedule"] == [[1, 2, 0]] and not found["serving_command"]


def test_before_training_only_the_plain_server_is_timed_as_far_as_it_goes(on_server, served, monkeypatch):
    clock.follow_the_law(monkeypatch, places=4)
    printed = on_server(*KIMI[2:], "--json")
    assert "does not run 8" in printed.err and draft_lengths(served) == [None]
    assert json.loads(printed.out)["extrapolated"]["2"] == {"1": False, "2": True, "3": True}
    assert "the host was busy" not in printed.err


def test_timed_steps_that_fall_are_blamed_on_a_busy_host(on_server, monkeypatch):
    clock.follow_the_law(monkeypatch, lambda requests, tokens: 50 if requests == 2 else 20)
    warning = " ".join(on_server(*KIMI[2:]).err.split())
    assert "falls from 50 at 2 to 20 at 4 in flight, so the host was busy" in warning


def test_steps_that_cannot_be_this_servers_promise_no_more_than_the_acceptance_length(on_server):
    printed = on_server("--drafter", "dflash", "--step-ms", '{"1": 90, "8": 99}', "--json", rates=[0.1] * 4)
    assert json.loads(printed.out)["speedup"]["1"]["4"] == pytest.approx(1.4, abs=0.01)
    assert "another server's" in printed.err


def test_eval_knows_the_block_of_the_commands_own_drafter(on_server):
    own = ["--speculative-config", '{"method": "dflash", "model": "dflash", "num_speculative_tokens": 4}']
    assert "Suggested draft tokens: 4." in on_server("--no-throughput", command="eval", own=own).out


def test_eval_starts_no_server_that_has_no_drafter(on_server, served):
    assert "has no drafter" in on_server(command="eval", code=2).err and not served.starts()


@pytest.mark.slow
def test_sglang_is_timed_and_gets_one_length_for_every_load(on_server, served):
    law = json.dumps({1: 10, 2: 10.5, 4: 11, 8: 40})
    flags = ["--drafter", "eagle3", "--num-draft-tokens", 3, "--step-ms", law, "--json"]
    found = json.loads(on_server(*flags, own=["--model-path", "target"]).out)
    assert found["acceptance_rates"] == pytest.approx(RATES[:3], abs=0.01)
    best = max("123", key=lambda length: found["speedup"]["1"][length] * found["speedup"]["2"][length])
    assert f"--speculative-num-steps {best} " in found["serving_command"]
    assert served.arguments()[0]["speculative_num_steps"] == "3"
