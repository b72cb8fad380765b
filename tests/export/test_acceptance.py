"""Trained drafters in real vLLM, against `jaxdraft eval`. docs/contributing.md says how to run this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxdraft.data.dataset import Skips
from jaxdraft.text.chat import Chat, load_tokenizer
from jaxdraft.text.transcript import read_prompts
from tests.support.paths import ROOT
from tests.support.peers import QUIET_ON_A_CPU

VLLM, QUICKSTART, DFLASH, PROMPTS = (
    os.environ.get(f"JAXDRAFT_{name}") for name in ("VLLM_PYTHON", "QUICKSTART", "DFLASH", "PROMPTS")
)
pytestmark = pytest.mark.skipif(
    not (VLLM and PROMPTS), reason="needs JAXDRAFT_VLLM_PYTHON and JAXDRAFT_PROMPTS"
)
needs_quickstart = pytest.mark.skipif(not QUICKSTART, reason="needs JAXDRAFT_QUICKSTART")

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIEFLY = "--draft-vocab-size 2048 --total-seq-len 1024 --max-steps 30 --lr 4e-3 --train-data-ratio 1"
HEADS = {
    "norm_before_fc, window 16": "--no-norm-output --norm-before-fc --sliding-window 16",
    "norm_before_residual, two layers": "--no-norm-output --no-fc-norm --norm-before-residual --num-layers 2",
    "fc_norm, four boundaries": "--no-norm-output --fc-norm --online --target-layer-ids 3 10 20 28",
    "norm_output": "--norm-output --no-fc-norm",
}


def run(*command, **environment):
    """Without the test suite's XLA flags and Triton's interpreter, which would make real models slow."""
    slow = ("XLA_FLAGS", "JAXDRAFT_TRITON")
    environment = {name: value for name, value in os.environ.items() if name not in slow} | environment
    done = subprocess.run([str(part) for part in command], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def jaxdraft(*arguments):
    return run(Path(sys.executable).with_name("jaxdraft"), *arguments)


def compare(label, checkpoint, format, new_tokens, folder):
    drafter = folder / "drafter"
    jaxdraft("export", "--checkpoint", checkpoint, "--save-path", drafter, "--format", format)
    flags = ["--target", TARGET, "--drafter", drafter, "--prompts", PROMPTS, "--max-new-tokens", new_tokens]
    ours = json.loads(jaxdraft("eval", *flags, "--generation-slots", 80, "--json"))

    prompts = read_prompts(PROMPTS, Chat(load_tokenizer(TARGET, False)), Skips(0))
    (folder / "prompts.json").write_text(json.dumps([prompt.token_ids.tolist() for prompt in prompts]))
    script = ROOT / "tests" / "support" / "acceptance_in_vllm.py"
    lengths = new_tokens, len(ours["accepted_per_position"])
    printed = run(VLLM, script, TARGET, drafter, folder / "prompts.json", *lengths, **QUIET_ON_A_CPU)
    theirs = json.loads(next(line for line in printed.splitlines() if line.startswith('{"num_drafts"')))
    (folder / "vllm.json").write_text(json.dumps(theirs))
    served = 1 + sum(theirs["accepted_per_position"]) / theirs["num_drafts"]

    print(
        f"\n| {label} | `{format}` | {new_tokens} | {ours['acceptance_length']:.4f} | {served:.4f} | "
        f"{ours['num_drafts']:,} | {theirs['num_drafts']:,} |"
    )
    assert served == pytest.approx(ours["acceptance_length"], rel=0.01)
    # A brief training accepts few tokens, so 1% of the whole length would hide a misread head.
    assert served - 1 == pytest.approx(ours["acceptance_length"] - 1, rel=0.03) and served > 1.05
    return served


@needs_quickstart
@pytest.mark.parametrize("format", ["hf", "speculators"])
def test_the_quickstarts_drafter(format, tmp_path):
    compare("quickstart", QUICKSTART, format, 96, tmp_path)


@pytest.mark.skipif(not DFLASH, reason="needs JAXDRAFT_DFLASH, a run or an export")
def test_a_trained_dflash_drafter(tmp_path):
    assert compare("DFlash", DFLASH, "hf", 96, tmp_path) >= 1.2


@needs_quickstart
@pytest.mark.parametrize("head", HEADS)
def test_briefly_trained_heads(head, tmp_path):
    data = Path(QUICKSTART) / ("prepared" if "--online" in HEADS[head] else "features")
    paths = ["--target", TARGET, "--data-path", data, "--save-path", tmp_path / "run"]
    jaxdraft("train", *paths, *BRIEFLY.split(), *HEADS[head].split())
    compare(head, tmp_path / "run", "hf", 48, tmp_path)
