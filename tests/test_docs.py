import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from jaxdraft.cli.main import parse_command
from jaxdraft.runs.logs import read_metrics
from scripts import settings_page
from tests.support import tiny
from tests.support.chats import dialogue, write_lines
from tests.support.gpus import needs_plan_extra
from tests.support.paths import ROOT
from tests.support.served import Served
from tests.support.standin import StandIn, shorten_pauses

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST_PAGE = ROOT / "docs" / "getting-started.md"
PROGRAMS = {
    "jaxdraft ": "",
    "python scripts/train.py ": "train ",
    "scripts/quickstart": "run --config smollm2-135m",
}
TINY_JOB = {"total_seq_len": 128, "rows_per_step": 4, "ttt_steps": 1, "max_new_tokens": 8}


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shell_lines(page):
    return "".join(examples(page, "sh")).replace("\\\n", " ").splitlines()


def commands(page):
    for line in shell_lines(page):
        for program, command in PROGRAMS.items():
            if line.startswith(program):
                yield shlex.split(command + line.removeprefix(program), comments=True)


@pytest.fixture
def first_job(tmp_path, monkeypatch):
    """The first page's commands by name, in a folder with its files and a tiny target."""
    monkeypatch.chdir(tmp_path)
    job = yaml.safe_load(*examples(FIRST_PAGE, "yaml"))
    tiny.write_target(tmp_path / job["target"])
    Path("job.yaml").write_text(yaml.safe_dump(job | TINY_JOB))
    chats = [json.loads(*examples(FIRST_PAGE, "json")), *(dialogue(f"Say {n}.", str(n)) for n in range(11))]
    write_lines(Path("chats.jsonl"), chats)
    write_lines(Path("held-out.jsonl"), [dialogue("Say more."), dialogue("Say less.")])
    return {command[0]: command for command in commands(FIRST_PAGE)}


def with_value(command, flag, value):
    position = command.index(flag) + 1
    return [*command[:position], value, *command[position + 1 :]]


def test_the_first_page_has_only_the_commands_that_are_run_here():
    assert [command[0] for command in commands(FIRST_PAGE)] == ["gpu-check", "inspect", "plan", "run", "eval"]


@pytest.mark.slow
def test_the_first_page_checks_the_host(jaxdraft, first_job):
    assert "machine: ok" in jaxdraft(*first_job["gpu-check"], "--size", "tiny", "--parts", "machine").out


@pytest.mark.slow
@needs_plan_extra
def test_the_first_page_plans_its_job(jaxdraft, first_job):
    printed = jaxdraft(*first_job["plan"]).out
    assert "GiB of disk" in printed and "does not fit" not in printed


@pytest.mark.slow
def test_the_first_page_leads_to_a_measured_drafter(jaxdraft, first_job, tmp_path, monkeypatch):
    assert "⟦Seven." in jaxdraft(*first_job["inspect"]).out

    served = Served(tmp_path)
    server = served.command("--target", tmp_path / "Qwen" / "Qwen3-8B")
    jaxdraft(*with_value(first_job["run"], "--server-command", server), "--vllm-endpoint", served.endpoint)
    assert served.starts() == 2 and not served.alive()
    for name in ("prepared", "features", "training", "drafter/model.safetensors", "report.html"):
        assert Path("out", name).exists(), name

    (serve,) = (shlex.split(line) for line in shell_lines(FIRST_PAGE) if line.startswith("/opt/vllm"))
    (on_the_card,) = re.findall(r"--speculative-config '(.*)'", Path("out/drafter/README.md").read_text())
    suggested = read_metrics(Path("out/training"))[-1]["validation_suggested_num_draft_tokens"]
    assert json.loads(on_the_card)["num_speculative_tokens"] == suggested
    assert json.loads(serve[-1]) == json.loads(on_the_card) | {
        "model": "out/drafter",
        "num_speculative_tokens": 3,
    }

    shorten_pauses(monkeypatch)
    with StandIn() as drafting:
        drafting.models, drafting.accepted = None, [4, 2, 0]
        printed = jaxdraft(*with_value(first_job["eval"], "--vllm-endpoint", drafting.endpoint)).out
    assert "2.2" in printed and "Output tokens/s" in printed


@pytest.mark.parametrize(
    "arguments", [pytest.param(command, id=page.name) for page in PAGES for command in commands(page)]
)
def test_commands_parse(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shop/training").mkdir(parents=True)
    for config in ("my.yaml", "shop/training/config.yaml"):
        Path(config).write_text("target: T\ndata_path: chats.jsonl\n")
    Path("job.yaml").write_text(*examples(FIRST_PAGE, "yaml"))
    if "--help-all" in arguments:
        with pytest.raises(SystemExit, match="0"):
            parse_command(arguments)
    else:
        assert parse_command(arguments)[0] == arguments[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_settings_page_is_what_the_declarations_give():
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.page(), (
        "run scripts/settings_page.py"
    )
