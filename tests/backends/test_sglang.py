"""Against a stand-in that is written from SGLang's source."""

import json
import shlex

import pytest

from jaxdraft.backends.command import VllmCommand
from jaxdraft.backends.engine import Counts
from jaxdraft.backends.engines import parse_command
from jaxdraft.backends.measure import count_drafts
from jaxdraft.config.commands import EvalSettings
from jaxdraft.drafters.families import serving_of
from jaxdraft.errors import UserError
from jaxdraft.storage.prepared import open_prepared
from tests.support import heads, tiny
from tests.support.served import Served
from tests.support.standin import StandIn, backend_of, connect

ROUTES = ("--server-command 'vllm serve", "--target-python PATH", "built-in target", "SpecForge")


@pytest.fixture
def standin():
    with StandIn() as standin:
        standin.is_sglang, standin.rates = True, [0.6, 0.4, 0]
        standin.reply = lambda prompt: [7] * 10 * (prompt != [9]) + [2]
        yield standin


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "prompts.txt").write_text("Say 1.\nSay 2.\n")
    return ["--target", tiny.write_target(tmp_path / "target"), "--data-path", tmp_path / "prompts.txt"]


def count(standin):
    return count_drafts(connect(standin), EvalSettings(target="served-model"), [[5], [6], [9]])


@pytest.mark.parametrize(
    "text",
    [
        "python -m sglang.launch_server --model-path T",
        "A=1 python3 -m sglang.launch_server --model=T",
        "/opt/bin/sglang serve T --tp 8",
        "sglang serve --model T",
        "./serve.sh --model-path T",
    ],
)
def test_its_commands_are_known(text):
    command = parse_command(text)
    assert (command.model, command.endpoint) == ("T", "http://127.0.0.1:30000")


def test_other_commands_are_vllms():
    assert isinstance(parse_command("python -m vllm.entrypoints.openai.api_server --model T"), VllmCommand)


def test_a_drafter_replaces_the_commands_own_and_keeps_its_tuning():
    own = "--speculative-adaptive --speculative-draft-model old --speculative-attention-mode decode --tp 2"
    own += " --speculative-draft-model-revision v1 --speculative-token-map old.pt"
    serving = serving_of(heads.head(), heads.TARGET, "my drafter", 2, ())
    added = (
        "--speculative-algorithm EAGLE3 --speculative-draft-model-path 'my drafter' "
        "--speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 3"
    )
    for algorithm, kept in (("eagle3", "--speculative-attention-mode decode "), ("NGRAM", "")):
        command = parse_command(f"sglang serve T --speculative-algorithm {algorithm} {own}")
        assert shlex.join(command.drafting(serving).words) == f"sglang serve T {kept}--tp 2 {added}"
        assert shlex.join(command.plain().words) == "sglang serve T --tp 2"


def test_vllm_too_drops_the_revision_of_the_drafter_that_is_replaced():
    own = {"model": "old", "revision": "v1", "draft_tensor_parallel_size": 1}
    command = parse_command(f"vllm serve T --speculative-config '{json.dumps(own)}'")
    found = json.loads(command.drafting(serving_of(heads.head(), heads.TARGET, "new", 2, ())).words[-1])
    assert (found["model"], found["draft_tensor_parallel_size"]) == ("new", 1) and "revision" not in found


def test_acceptance_is_summed_from_the_answers(standin):
    assert count(standin) == Counts(10, (6, 4, 0))


def test_no_drafter(standin):
    standin.rates = None
    with pytest.raises(UserError, match=r"runs without a drafter.*SGLang"):
        count(standin)


def test_counts_that_make_no_sense(standin):
    standin.rewrite = lambda answer: answer | {"sglext": {"spec_tokens_details": {"spec_verify_ct": "many"}}}
    with pytest.raises(UserError, match="no valid spec_verify_ct"):
        count(standin)


def test_a_running_server_is_asked_for_no_states(standin, inputs):
    backend = backend_of([standin], inputs[1], (2, 4, 5))
    for ask in (backend.require_runnable, backend.probe):
        with pytest.raises(UserError) as refusal:
            ask()
        assert all(route in str(refusal.value) for route in ROUTES) and not standin.requests


def test_its_command_writes_replies_but_is_not_started_for_a_job_that_needs_states(
    jaxdraft, inputs, tmp_path
):
    served = Served(tmp_path)
    server = [
        "--server-command",
        served.command("--model-path", inputs[1]),
        "--vllm-endpoint",
        served.endpoint,
    ]
    refusal = jaxdraft("run", *inputs, *server, "--save-path", tmp_path / "job", code=2).err
    assert all(route in refusal for route in ROUTES) and not served.starts()
    jaxdraft("prepare", *inputs, *server, "--save-path", tmp_path / "prepared")
    assert served.starts() == 1 and not served.alive()
    assert open_prepared(tmp_path / "prepared").sample(1).token_ids[-3:].tolist() == [7, 8, 2]
