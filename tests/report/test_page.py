import html
import json
import random
import re
import shutil

import pytest

from jaxdraft import files, timing
from jaxdraft.decode.acceptance import Drafts, summarize
from jaxdraft.errors import UserError
from jaxdraft.report import page
from jaxdraft.report.page import Times
from jaxdraft.runs.folder import PIPELINE
from tests.support.paths import DATA

MARKUP = "<img src=x onerror=alert(1)>\x1b[2J"


def acceptance(draft_tokens):
    """Only the first draft token is ever accepted, so one is what `eval` suggests."""
    drafts = Drafts.join([Drafts.of(0, [9, 200], [1, 0]), Drafts.of(1, [9], [1])])
    return summarize(drafts, draft_tokens, [MARKUP, "code"]).plain()


@pytest.fixture
def run(tmp_path):
    """With every file that the page reads."""
    run = shutil.copytree(DATA / "formats" / "run-1-adamw", tmp_path / "run")
    figures = {"loss": 2.5, "teacher_agreement": 1.0, "exact": True, "num_draft_tokens": 4} | acceptance(4)
    with (run / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 2} | {f"validation_{k}": v for k, v in figures.items()}), file=file)
    files.write_json(run / "evaluation.json", acceptance(5) | {"prompts": MARKUP})
    files.write_json(run / "profile" / page.TIME_SHARES, {"anchors: mlp": 0.75, "other": 0.25})
    return run


def report(run):
    return page.write_report(run).read_text()


def served_draft_tokens(text):
    return re.findall(r'(?:"num_speculative_tokens":|--speculative-num-steps) (\d+)', html.unescape(text))


def test_the_commands_ask_for_the_draft_tokens_that_eval_suggests(run, capsys):
    assert served_draft_tokens(report(run)) == ["1", "1"]
    always = summarize(Drafts.of(0, [9, 20], [5, 4]), 5).plain() | {"prompts": "prompts.jsonl"}
    for cost, suggested in [(None, "5"), (0.1, "5"), (2, "1")]:
        files.write_json(run / "evaluation.json", always | {"assumed_draft_token_cost": cost})
        assert served_draft_tokens(report(run)) == [suggested] * 2
    assert not capsys.readouterr().err


def test_the_time_of_the_whole_job_and_its_limit(run, tmp_path):
    assert "The whole job" not in report(run)
    PIPELINE.write(tmp_path, {})
    run = run.rename(tmp_path / "training")
    (tmp_path / timing.TIMES).write_text('{"extracting": 3000}\n{"extracting": 2400, "generating": 1200}')
    (run / timing.TIMES).write_text('{"training": 500, "saving": 100}')
    text = re.sub(r"(<[^>]*>|\s)+", " ", report(run))
    assert "The whole job: 2 h 0 min" in text and "The likely limit is extracting ." in text
    assert "generating 16.7% 20 min 0 s extracting 75.0% 1 h 30 min training" in text


@pytest.mark.parametrize("stage", timing.STAGES)
def test_any_stage_can_be_the_limit_and_so_can_the_waits_in_training(tmp_path, stage):
    (tmp_path / timing.TIMES).write_text(json.dumps({"training": 100} | {stage: 200}))
    steps = [{"step_seconds": 3, "data_wait_share": 1.0}, {"step_seconds": 1, "data_wait_share": 0.0}]
    times = Times.of(tmp_path, steps)
    assert times.seconds["waiting for data"] == 3 * times.seconds["training"] and times.advice
    assert times.limit == ("waiting for data" if stage == "training" else stage)


def test_a_category_and_a_files_name_are_text(run):
    text = report(run)
    assert "<img" not in text and "\x1b" not in text
    assert text.count(r"&lt;img src=x onerror=alert(1)&gt;\x1b[2J") == 3


@pytest.mark.parametrize(
    ("name", "old", "new", "lost"),
    [
        ("config.yaml", "seed:", "seed: [", "total_seq_len"),
        ("config.yaml", "seed:", "\x00:", "total_seq_len"),
        ("metrics.jsonl", '"fill": 0.97', '"film": 0.97', "<b>2</b>steps"),
        ("metrics.jsonl", '"tokens": 80', '"tokens": "80"', "<b>2</b>steps"),
        ("metrics.jsonl", '"tokens": 80', '"tokens": true', "<b>2</b>steps"),
        ("metrics.jsonl", '"tokens": 80', '"tokens": NaN', "<b>2</b>steps"),
        ("metrics.jsonl", '"validation_num_drafts": 3', '"validation_num_drafts": 0', ", predicted"),
        ("evaluation.json", "by_category", "by_categorx", "Real decoding"),
        ("profile/" + page.TIME_SHARES, "0.25", "null", "anchors: mlp"),
    ],
)
def test_a_damaged_part_is_named_and_left_out(run, capsys, name, old, new, lost):
    assert lost in report(run)
    (run / name).write_text((run / name).read_text().replace(old, new))
    text = report(run)
    assert lost not in text and "row fill" in text and "vllm serve" in text
    assert str(run / name) in capsys.readouterr().err


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "evaluation.json", "versions.json"])
def test_no_flipped_bit_ends_in_a_traceback(run, name):
    whole = (run / name).read_bytes()
    for bit in random.Random(0).sample(range(8 * len(whole)), 60 if name == "metrics.jsonl" else 15):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        (run / name).write_bytes(damaged)
        try:
            assert "vllm serve" in report(run)
        except UserError as error:
            assert name in str(error)


@pytest.mark.parametrize(("format", "engines"), [("hf", 2), ("speculators", 1)])
def test_the_commands_are_those_of_the_export(run, jaxdraft, format, engines):
    places = "--checkpoint", run, "--save-path", run / "drafter", "--target", DATA / "parity" / "target"
    jaxdraft("export", *places, "--format", format)
    assert len(served_draft_tokens(report(run))) == engines


def test_the_page_has_no_local_path_and_no_password(run):
    settings = {
        "data_path": ["/home/me/private data/chats.jsonl", "/home/me/more"],
        "server_command": "/home/me/venv/bin/vllm serve /home/me/models/final --template=~/private/t.jinja",
        "vllm_endpoint": ["http://me:made-up-word@127.0.0.1:8000/v1"],
    }
    (run / "config.yaml").write_text(json.dumps(settings))
    text = report(run)
    assert not [word for word in (str(run.parent), "/home", "private", "made-up-word") if word in text]
    assert "./chats.jsonl, ./more" in text and "http://127.0.0.1:8000/v1" in text
