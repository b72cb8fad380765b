import json

import numpy as np
import pytest

from jaxdraft import console
from jaxdraft.decode.acceptance import Drafts, summarize, walk
from jaxdraft.errors import UserError


def test_drafts_start_where_the_engine_would_and_count_whole_runs():
    mask = np.array([0, 0, 1, 1, 1, 1, 1, 1, 0, 1, 0, 1, 1], bool)
    hits = np.ones((13, 3), bool)
    hits[2], hits[4] = [1, 0, 1], [0, 1, 1]
    drafts = walk(hits, mask, prompt=7)
    # The one-token reply at 9 drafts nothing, and the steps from 11 cannot see past position 12.
    assert drafts.context_length.tolist() == [4, 6, 7, 13]
    assert drafts.accepted.tolist() == [1, 0, 3, 2]
    assert drafts.prompt.tolist() == [7] * 4
    assert len(walk(hits, np.zeros(13, bool))) == 0


def test_the_summary_counts_as_vllm_does():
    parts = [Drafts.of(0, [10, 127], [3, 0]), Drafts.of(2, [128, 600], [1, 2]), Drafts.of(3, [20], [0])]
    summary = summarize(Drafts.join(parts), 3, ["code", "unused", "math", None])
    plain = json.loads(json.dumps(summary.plain(), allow_nan=False))
    assert (plain["acceptance_length"], plain["num_drafts"], plain["num_prompts"]) == (2.2, 5, 3)
    assert plain["accepted_per_position"] == [3, 2, 1]
    lengths = {name: part["acceptance_length"] for name, part in plain["by_context_length"].items()}
    assert lengths == {"0-127": 2, "128-255": 2, "512-1023": 3}
    assert list(plain["by_category"]) == ["code", "math"]
    assert plain["by_category"]["math"]["interval"] is None
    assert "60.0%, 40.0%, 20.0%" in summary.text() and "math  2.500, 2 drafts" in summary.text()


@pytest.mark.parametrize("accepted", [[0, 1, 3], [2, 2], [0, 0], [3, 3]])
def test_two_prompts_that_agree_do_not_give_an_interval_of_no_width(accepted):
    def interval(prompts):
        parts = [Drafts.of(prompt, [5] * len(accepted), accepted) for prompt in range(prompts)]
        return summarize(Drafts.join(parts), 3).interval

    (low, high), (low_of_many, high_of_many) = interval(2), interval(200)
    assert 1 <= low <= low_of_many <= 1 + np.mean(accepted) <= high_of_many <= high <= 4
    assert high - low > 1 and 0 < high_of_many - low_of_many < 0.25


def test_a_category_neither_steers_the_terminal_nor_forges_a_line(capsys):
    forged = "a\x1b[2J\nAcceptance length: 9.000\r\x9b\u202e"
    summary = summarize(Drafts.of(0, [5], [1]), 1, [forged])
    console.result(summary.text())
    lines = capsys.readouterr().out.splitlines()
    assert r"  a\x1b[2J\nAcceptance length: 9.000\r\x9b\u202e  2.000, 1 drafts" in lines
    assert [line for line in lines if line.startswith("Acceptance")] == ["Acceptance length: 2.000, 1 drafts"]
    assert list(summary.plain()["by_category"]) == [forged]


@pytest.mark.parametrize("prompts", [5, 40])
def test_the_interval_covers_the_truth_although_a_prompts_drafts_are_alike(prompts):
    random, covered = np.random.default_rng(0), []
    for _ in range(500):
        numbers = np.arange(prompts).repeat(random.integers(30, 60, prompts))
        accepted = random.binomial(3, random.beta(3, 3, prompts)[numbers])
        low, high = summarize(Drafts(numbers, numbers, accepted), 3).interval
        covered.append(low < 2.5 < high)
    assert 0.92 < np.mean(covered) < 0.98


def test_no_drafts_is_an_error_not_a_figure():
    with pytest.raises(UserError, match="nothing was drafted"):
        summarize(Drafts.join([]), 3)
