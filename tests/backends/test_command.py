import dataclasses
import json
import shlex
import sys

import pytest

from jaxdraft.backends import backend_for
from jaxdraft.backends.command import SKIP_DRAFT, server_command, with_replies_command
from jaxdraft.backends.engines import parse_command
from jaxdraft.config.commands import RunSettings
from jaxdraft.errors import UserError
from jaxdraft.models.target import read_target_config
from tests.support import tiny
from tests.support.paths import PARITY

TARGET = read_target_config(str(PARITY / "target"))
BOUNDARIES, TAPS = (2, 4, 5), [2, 4, 5, 8]
PYTHON = shlex.quote(sys.executable)
DRAFTER = """--speculative-config '{"method": "eagle3", "model": "drafter"}'"""


def command(text):
    return parse_command(text)


def settings(text, **others):
    return RunSettings(target=TARGET.name, data_path="chats", save_path="out", server_command=text, **others)


def check_server(job, target, boundaries):
    backend_for(job, boundaries).check(job, target)


def check(text, **others):
    check_server(settings(text, **others), TARGET, BOUNDARIES)


def test_the_flags_are_those_of_the_printed_command_and_are_not_added_twice():
    printed = command(server_command(TARGET, BOUNDARIES))
    added = command("vllm serve T -dcp 1").extracting(TAPS)
    assert added.options["--speculative-config"] == printed.options["--speculative-config"]
    assert added.states_folder.parent == printed.states_folder
    assert added.options["--max-model-len"] == "auto"
    assert sorted(added.extracting(TAPS).words) == sorted(added.words)
    assert printed.extracting(TAPS).states_folder == printed.states_folder
    own_folder = shlex.quote(printed.options["--kv-transfer-config"].replace("/dev/shm", "/scratch"))
    own = command(f"vllm --max_model_len=99 --kv_transfer_config={own_folder}").extracting(TAPS)
    assert (str(own.states_folder), own.options["--max-model-len"]) == ("/scratch/hidden-states", "99")


def test_printed_commands_listen_on_loopback():
    assert command(server_command(TARGET, BOUNDARIES)).options["--host"] == "127.0.0.1"
    assert "--host 127.0.0.1" in with_replies_command("", TARGET.name)


@pytest.mark.parametrize(
    "drafter",
    [
        DRAFTER,
        "--speculative_config.method=ngram",
        "-sc.method ngram",
        "--spec-model drafter --spec-tokens 3",
    ],
)
def test_a_drafter_is_dropped_for_extraction_and_refused_in_one_pass(drafter):
    text = f"{PYTHON} serve T {drafter} --port 1"
    assert command(text).extracting(TAPS) == command(f"{PYTHON} serve T --port 1").extracting(TAPS)
    check(text)
    with pytest.raises(UserError, match="has a drafter"):
        check(text, one_pass=True)


def test_only_one_pass_drops_the_forced_draft():
    for skip_draft in (False, True):
        speculation = command("vllm").extracting(TAPS, skip_draft).options["--speculative-config"]
        assert json.loads(speculation).get(SKIP_DRAFT, False) == skip_draft


@pytest.mark.parametrize(
    "conflict",
    [
        shlex.join(command("vllm").extracting([1, 4, 5, 8]).words[1:3]),
        """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'""",
        "--kv-transfer-config",
        "--kv-transfer-config.kv_role kv_both",
        "-dcp 8",
    ],
)
def test_a_conflicting_flag_is_refused(conflict):
    with pytest.raises(UserError, match="--server-command has --"):
        check(f"{PYTHON} serve T {conflict}")


def test_a_program_is_looked_for_on_the_commands_own_path(tmp_path):
    (tmp_path / "my-vllm").touch(0o755)
    check(f"PATH={tmp_path} my-vllm serve T")
    with pytest.raises(UserError, match="names my-vllm, which is not a program"):
        check("A=1 my-vllm serve T")


def test_another_model_than_the_target_is_refused_before_it_is_loaded(tmp_path):
    (tmp_path / "vllm").touch(0o755)
    check(f"{tmp_path}/vllm serve {TARGET.name} --served-model-name alias")
    for other in ("Qwen/Qwen3-8B", tiny.write_target(tmp_path / "other")):
        with pytest.raises(UserError, match=f"serves {other}, which is not"):
            check(f"{tmp_path}/vllm serve {other}")


def test_a_boundary_that_vllm_cannot_tap_is_refused_before_the_replies():
    with pytest.raises(UserError, match="crash on boundary 0"):
        check_server(settings(PYTHON), dataclasses.replace(TARGET, model_type="kimi_k25"), (0, 4, 5))


def test_expandable_segments_are_refused_whether_given_or_inherited(monkeypatch):
    variable, value = "PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True"
    with pytest.raises(UserError, match=variable):
        check(f"{variable}={value} {PYTHON}")
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=variable):
        check(PYTHON)
    check(f"{variable}= {PYTHON}")
    check(f"{PYTHON} --enable-sleep-mode")


def test_min_p_is_refused_only_where_the_server_of_replies_speculates():
    sampling = {"temperature": 1.0, "min_p": 0.1, "regenerate": True}
    check(PYTHON, **sampling)
    check(None, one_pass=True, **sampling)
    for text, others in [
        (PYTHON, {"one_pass": True}),
        (None, {"one_pass": True, "vllm_endpoint": "127.0.0.1:1"}),
        (f"{PYTHON} {DRAFTER}", {}),
    ]:
        with pytest.raises(UserError, match=r"min-p of 0\.1"):
            check(text, **sampling, **others)


@pytest.mark.parametrize(
    ("flags", "endpoint"),
    [
        ("", "http://127.0.0.1:8000"),
        ("--host 0.0.0.0 --port=1", "http://127.0.0.1:1"),
        ("--host 127.0.0.2", "http://127.0.0.2:8000"),
        ("--host ::", "http://[::1]:8000"),
        ("--config vllm.yaml", "http://127.0.0.1:2"),
    ],
)
def test_the_endpoint_follows_from_the_command(flags, endpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vllm.yaml").write_text("port: 2")
    given = settings(f"vllm serve T {flags}")
    assert backend_for(given).server.address == endpoint
