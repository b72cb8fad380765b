import json
import os
import shlex
import subprocess
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxdraft.backends.client import ServerError
from jaxdraft.backends.command import server_command
from jaxdraft.backends.connector import owner
from jaxdraft.data.dataset import Sample
from jaxdraft.errors import BadSample
from jaxdraft.models.target import read_target_config
from tests.support.paths import PARITY
from tests.support.standin import StandIn, backend_of, made_up_states

CONFIG = read_target_config(str(PARITY / "target"))
SAMPLE = Sample(np.array([5, 6, 7, 8]), np.array([False, False, True, True]))


@pytest.fixture
def standin(tmp_path):
    with StandIn(tmp_path / "shared") as standin:
        yield standin


def start(standin, boundaries=(2, 4, 5), **limits):
    backend = backend_of([standin], CONFIG.name, boundaries, **limits)
    backend.probe()
    return backend


def fetch(source):
    return dict(source.hidden_states([(0, SAMPLE)]))[0]


def name_instead(standin, path):
    standin.rewrite = lambda answer: answer | {"kv_transfer_params": {"hidden_states_path": path}}


@pytest.mark.parametrize(("boundaries", "taps"), [((2, 4, 5), [2, 4, 5, 8]), ((1, 4, 8), [1, 4, 8])])
def test_the_printed_command_gives_the_states_that_are_read(standin, boundaries, taps):
    words = shlex.split(server_command(CONFIG, boundaries).replace("\\\n", ""))
    speculation = json.loads(words[words.index("--speculative-config") + 1])
    assert speculation["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"] == taps
    standin.states = lambda token_ids: made_up_states(token_ids, len(taps))
    example, states = fetch(start(standin, boundaries)), standin.states(SAMPLE.token_ids)
    np.testing.assert_array_equal(example.aux_states, states[:, :3])
    np.testing.assert_array_equal(example.last_state, states[:, -1])
    assert not list(standin.folder.iterdir())


@pytest.mark.parametrize("shape", [(3, 40), (5, 40), (4, 32)])
def test_states_of_another_shape_fail_at_the_start(standin, shape):
    standin.states = lambda token_ids: made_up_states(token_ids, *shape)
    with pytest.raises(ServerError, match=r"(?s)need \[4, 40\].*vllm serve.*\[2,4,5,8\]"):
        start(standin)


def test_a_plain_server_fails_at_the_start():
    with StandIn() as standin, pytest.raises(ServerError, match=r"(?s)does not extract.*vllm serve"):
        start(standin)


def test_a_folder_that_is_not_shared_fails_at_the_start(standin, tmp_path):
    name_instead(standin, f"{tmp_path}/on-another-host/cmpl-1.safetensors")
    with pytest.raises(ServerError, match=r"on-another-host, but this host has no.*both see"):
        start(standin)


@pytest.mark.parametrize("fault", ["late", "wrong ids", "wrong file", "short", "never writes", "hang up"])
def test_a_passing_fault_changes_nothing_and_leaves_nothing(standin, fault):
    standin.faults = lambda prompt, tries: None if tries else fault
    source = start(standin)
    np.testing.assert_array_equal(fetch(source).aux_states, made_up_states(SAMPLE.token_ids)[:, :3])
    source.close()
    assert not list(standin.folder.iterdir())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong ids", "other token ids"),
        ("wrong file", "other token ids"),
        ("short", "2 rows of states for 4 tokens, as prefix caching makes vLLM 0.23"),
    ],
)
def test_a_lasting_fault_of_one_sample_names_it(standin, fault, reason):
    standin.faults = lambda prompt, tries: fault if len(prompt) == 4 else None
    result = fetch(start(standin))
    assert isinstance(result, BadSample) and reason in str(result)


@pytest.mark.parametrize(("fault", "cause"), [("slow", "did not answer"), ("late", "did not finish writing")])
def test_a_time_out_is_named_and_its_files_are_swept(standin, fault, cause):
    source = start(standin, retries=1, timeout=0.3)
    (others := standin.folder / "cmpl-another-run.safetensors").touch()
    standin.delay, standin.faults = 1.0, lambda prompt, tries: fault
    with pytest.raises(ServerError, match=f"{cause}.*--request-timeout"):
        fetch(source)
    standin.wait_until_idle()
    source.close()
    assert list(standin.folder.iterdir()) == [others]


def test_the_files_of_a_request_that_timed_out_go_while_the_source_is_in_use(standin):
    source = start(standin, timeout=0.3)
    standin.delay, standin.faults = 0.8, lambda prompt, tries: None if tries else "slow"
    fetch(source)
    standin.wait_until_idle()
    assert len(list(standin.folder.iterdir())) == 2
    fetch(source)
    assert not list(standin.folder.iterdir())


def test_a_server_that_was_restarted_in_a_silence_is_refused_each_time(standin, monkeypatch):
    monkeypatch.setattr("jaxdraft.backends.vllm._SECONDS_TO_RESTART", 60)
    source = start(standin)
    fetch(source)
    assert len(standin.requests) == 2
    standin.states = lambda token_ids: made_up_states(token_ids)[:, ::-1].copy()
    for silence in (0, 60):
        monkeypatch.setattr("jaxdraft.backends.vllm._SECONDS_TO_RESTART", silence)
        with pytest.raises(ServerError, match=r"(?s)no longer gives.*boundary 2.*\nvllm serve"):
            fetch(source)


def test_a_file_that_is_not_named_after_the_request_is_taken_by_its_lock(standin):
    """A gateway may replace the request's id."""
    source, path = start(standin), standin.folder / "cmpl-1.safetensors"
    save_file({"token_ids": SAMPLE.token_ids, "hidden_states": np.ones((4, 4, 40), np.float16)}, path)
    (lock := standin.folder / "cmpl-1.safetensors.lock").touch()
    name_instead(standin, str(path))
    assert (fetch(source).last_state == 1).all()
    assert not path.exists() and not lock.exists()


@pytest.mark.parametrize(
    "case", ["suffix", "no lock", "full lock", "weights", "link", "elsewhere", "dots", "relative", "number"]
)
def test_no_other_file_is_taken_or_deleted(standin, tmp_path, monkeypatch, case):
    source = start(standin, retries=0)
    monkeypatch.chdir(standin.folder)
    own = tmp_path if case in ("elsewhere", "dots", "link") else standin.folder
    path = own / ("mine.txt" if case == "suffix" else "mine.safetensors")
    tensors = {"token_ids": SAMPLE.token_ids, "hidden_states": made_up_states(SAMPLE.token_ids)}
    save_file({"weight": np.ones(3)} if case == "weights" else tensors, path)
    if case == "link":
        (standin.folder / path.name).symlink_to(path)
        path = standin.folder / path.name
    if case != "no lock":
        path.with_name(f"{path.name}.lock").write_text("mine" if case == "full lock" else "")
    before = set(tmp_path.rglob("mine*"))
    named = {"dots": f"{standin.folder}/../{path.name}", "relative": path.name, "number": 3}
    name_instead(standin, named.get(case, str(path)))
    with pytest.raises(ServerError, match="named"):
        fetch(source)
    source.close()
    assert set(tmp_path.rglob("mine*")) == before


def test_no_more_states_are_in_flight_than_the_servers_folder_holds(standin, monkeypatch, capsys):
    a_sample = made_up_states(SAMPLE.token_ids).nbytes
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=3 * a_sample))
    standin.faults = lambda prompt, tries: "slow"
    assert len(list(start(standin, concurrency=8).hidden_states(enumerate([SAMPLE] * 8)))) == 8
    assert standin.most_at_once <= 2
    assert "This host limits the server" in capsys.readouterr().err


def test_closing_cancels_what_is_under_way_and_waits_for_its_files(standin, monkeypatch):
    """As vLLM does, the stand-in writes the file of an aborted request, and holds its lock until then."""
    monkeypatch.setattr("jaxdraft.backends.connector._SECONDS_TO_APPEAR", 60)
    source, answering = start(standin), threading.Event()

    def hold(answer):
        if len(answer["choices"][0]["prompt_token_ids"]) == 2:
            answering.set()
            time.sleep(0.5)
        else:
            answering.wait(60)
        return answer

    standin.rewrite, short = hold, Sample(SAMPLE.token_ids[:2], SAMPLE.loss_mask[:2])
    next(source.hidden_states(enumerate([short, SAMPLE])))
    source.close()
    standin.wait_until_idle()
    assert not list(standin.folder.iterdir())


def test_the_files_of_a_killed_command_go_at_the_next_start_and_a_living_ones_stay(standin):
    with subprocess.Popen(["true"]) as ended:
        pass
    standin.folder.mkdir()
    names = [owner().replace(f"-{os.getpid()}-", f"-{pid}-") for pid in (ended.pid, os.getppid())]
    for name in [*names, f"jaxdraft-elsewhere-{ended.pid}-"]:
        (standin.folder / f"cmpl-{name}0-0.safetensors").touch()
    start(standin).close()
    left = [path.name for path in standin.folder.iterdir()]
    assert len(left) == 2 and not any(names[0] in name for name in left)
