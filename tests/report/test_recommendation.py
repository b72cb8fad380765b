"""The card and the report follow a server's timings, also those that come after the export."""

import html
import json
import re

import pytest

from jaxdraft.decode.speedup import Speedups
from jaxdraft.export.timings import keep_speedups
from jaxdraft.jobs.report import refresh
from jaxdraft.train.drafters import open_drafter
from tests.support.heads import TARGET
from tests.support.scored_runs import scored_run

# Two tokens pay with one request in flight, and none with 64.
TIMED = Speedups({1: 10, 3: 10, 4: 20, 64: 100, 256: 400}, (0.6, 0.3, 0.1), {1: 0, 64: 0}, timed={})


@pytest.fixture
def export(jaxdraft, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDRAFT_CACHE", str(tmp_path / "cache"))
    run = scored_run(tmp_path / "run", {2: 0.1}, start="owner/published")
    places = "--checkpoint", run, "--save-path", run / "drafter", "--target", TARGET.name
    return lambda code=0: jaxdraft("export", *places, "--license", "mit", code=code)


def time(folder):
    drafter = open_drafter(folder)
    keep_speedups(drafter.config, drafter.target.name, drafter.weights, TIMED)
    refresh(folder, drafter)


def test_timings_reach_the_card_and_the_report(export, jaxdraft, tmp_path):
    export()
    jaxdraft("report", run := tmp_path / "run")
    pages = run / "drafter" / "README.md", run / "report.html"
    for text in (page.read_text() for page in pages):
        assert "No server was timed" in text and "times as fast" not in text and "Speed-up" not in text
        assert "Fine-tuned from owner/published" in text and "1,000 distinct tokens" in text
    before = pages[0].read_text().partition("## Serving")[0]

    time(run / "drafter")

    for text in (html.unescape(page.read_text()) for page in pages):
        speculative = json.loads(re.search(r"--speculative-config '(.*)'", text)[1])
        assert speculative["num_speculative_tokens"] == 2 and "1.90, predicted" in text
        assert speculative["num_speculative_tokens_per_batch_size"] == [[1, 8, 2], [9, 64, 0]]
    refreshed = pages[0].read_text()
    export()
    assert refreshed.startswith(before) and refreshed.startswith(pages[0].read_text())


@pytest.mark.parametrize("refreshed", [False, True])
def test_an_edited_card_is_kept(export, tmp_path, refreshed):
    export()
    card = tmp_path / "run" / "drafter" / "README.md"
    if refreshed:
        time(card.parent)
    card.write_text(edited := card.read_text().replace("vLLM:", "Our server:"))

    time(card.parent)
    assert "was changed after" in export(code=2).err and card.read_text() == edited
