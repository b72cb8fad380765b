"""A made-up secret in every setting and variable that can hold one reaches no file and no output."""

import os
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.served import Served

SECRET = "made-up-secret"
VARIABLES = ("VLLM_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY")


@pytest.mark.slow
def test_a_whole_run_with_every_logger_keeps_them(tmp_path):
    served, home = Served(tmp_path), tmp_path / "home"
    (tmp_path / "prompts.txt").write_text("".join(f"{number} is how many?\n" for number in range(12)))
    target = tiny.write_target(tmp_path / "target")
    command = f"HF_TOKEN={SECRET}-1 " + served.command("--target", target, "--api-key", f"{SECRET}-2")
    endpoint = served.endpoint.replace("://", f"://me:{SECRET}-3@")
    flags = [
        *("--target", target, "--data-path", "prompts.txt", "--prompts", "prompts.txt", "--save-path", "out"),
        *("--server-command", command, "--vllm-endpoint", endpoint, "--logger", "wandb", "tensorboard"),
        *("--total-seq-len", "82", "--ttt-steps", "1", "--max-new-tokens", "8", "--train-data-ratio", "1"),
    ]
    environment = os.environ | {name: f"{SECRET}-of-{name}".ljust(40, "0") for name in VARIABLES}
    environment |= {"HTTPS_PROXY": f"http://me:{SECRET}-4@127.0.0.1:9", "WANDB_MODE": "offline"}
    environment |= {
        "HOME": str(home),
        "JAXDRAFT_CACHE": str(home / "cache"),
        "WANDB_ERROR_REPORTING": "false",
    }
    home.mkdir()
    line = [sys.executable, "-m", "jaxdraft.cli.main", "run", *flags]
    ended = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, ended.stderr
    written = [path for folder in (tmp_path / "out", home) for path in folder.rglob("*") if path.is_file()]
    assert {".wandb", ".html", ".yaml", ".log", ".md"} <= {path.suffix for path in written}
    assert "--api-key" in (tmp_path / "out" / "server.log").read_text()
    assert [path for path in written if SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in ended.stdout + ended.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--vllm-endpoint", f"ftp://me:{SECRET}@127.0.0.1"],
        ["--vllm-endpoint", f"http://127.0.0.1:9/v1?api_key={SECRET}"],
        ["--vllm-endpoint", f"http://me:{SECRET}@127.0.0.1:9", "--vllm-endpoint", "ftp://127.0.0.1"],
        ["--vllm-endpoint", f"me:{SECRET}@127.0.0.1:9", "--max-retries", 0],
        ["--server-command", f"HF_TOKEN={SECRET} absent", "--server-command", f"absent --api-key {SECRET}"],
        ["--server-command", f"vllm serve --api-key '{SECRET}"],
        ["--prompts", f"https://me:{SECRET}@127.0.0.1:9/prompts.txt"],
        [f"--api-key={SECRET}"],
        ["--config", "broken.yaml"],
        ["--config", "mistyped.yaml"],
    ],
)
def test_an_error_does_not_quote_one(jaxdraft, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("How many?\n")
    (tmp_path / "broken.yaml").write_text(
        f"server_command: HF_TOKEN=a-very-long-{SECRET}-of-many-letters: [\n"
    )
    (tmp_path / "mistyped.yaml").write_text(f"vllm_endpoint: {{url: 'http://me:{SECRET}@127.0.0.1:9'}}\n")
    target = tiny.write_target(tmp_path / "target")
    job = ["--target", target, "--data-path", "prompts.txt", "--save-path", "out"]
    printed = jaxdraft("run", *job, *flags, code=2)
    assert SECRET not in printed.out + printed.err
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.glob("out/**/*.json*"))
