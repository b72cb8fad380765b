import json
import re
from dataclasses import asdict

import pytest

import jaxdraft as api
from jaxdraft.decode.acceptance import compare
from jaxdraft.runs.folder import RUN
from tests.support.block_heads import dspark
from tests.support.paths import DATA
from tests.support.scored_runs import drafts_of, scored_run


@pytest.fixture
def runs(tmp_path):
    return [
        scored_run(tmp_path / "quarter", {1: 0.0, 2: 0.05, 3: 0.02}, 1000),
        scored_run(tmp_path / "half", {1: 0.05, 2: 0.1}, 2000),
        scored_run(tmp_path / "whole", {1: 0.05, 2: 0.1}, 4000),
        scored_run(tmp_path / "block", {2: 0.15}, 4000, config=dspark(), draft_tokens=7),
    ]


def test_more_data_and_another_family_are_judged_in_pairs(runs, jaxdraft):
    found = json.loads(jaxdraft("report", "--json", *runs).out)

    quarter, half, _, block = found["runs"]
    assert (quarter["step"], quarter["distinct_tokens"], quarter["trained_tokens"]) == (2, 1000, 2000)
    paired = json.loads(json.dumps(asdict(compare(drafts_of(0.1), drafts_of(0.05)))))
    assert paired.items() <= half.items() and quarter["difference"] is None
    assert half["difference_interval"][0] > 0 and half["interval"][0] < quarter["acceptance_length"]
    assert block["acceptance_length"] == pytest.approx(1 + drafts_of(0.15, 7).accepted.mean())
    assert block["difference"] == pytest.approx(compare(drafts_of(0.15), drafts_of(0.05)).difference)
    assert [point["trained_tokens"] for point in half["curve"]] == [2000, 4000]
    keys = "question", "run", "baseline", "verdict"
    assert [tuple(finding[key] for key in keys) for finding in found["findings"]] == [
        ("data", str(runs[1]), str(runs[0]), "better"),
        ("data", str(runs[2]), str(runs[1]), "no different"),
        ("drafter", str(runs[3]), str(runs[2]), "better"),
    ]


def test_the_table_and_the_page_say_the_same(runs, jaxdraft, tmp_path):
    (runs[1] / "budget.json").unlink()
    printed = jaxdraft("report", runs[0], "--save-path", *runs[1:]).out
    page = (runs[0] / "comparison.html").read_text()

    difference = compare(drafts_of(0.1), drafts_of(0.05)).text()
    for text in (printed, page):
        assert (
            f"2.0 times the data and 2.0 times the training, half is better than quarter: {difference}"
            in text
        )
        assert "half (unfinished)" in text and "only the first 3 tokens" in text
        assert "More held-out samples would narrow it" in text
    assert page.count("<svg") == 2 and str(tmp_path) not in page
    assert api.write_report(save_path=runs, out=tmp_path / "pages").read_text() == page


def test_other_held_out_samples_or_another_target_are_never_paired(runs, tmp_path):
    target = RUN.read(runs[0])["target"] | {"name": "owner/other"}
    apart = [
        scored_run(tmp_path / "overlapping", {1: 0.2}, first_key=1),
        scored_run(tmp_path / "other", {1: 0.2}, target=target, target_fingerprint=""),
        scored_run(tmp_path / "starting", {0: 0.2}, start="owner/drafter"),
        DATA / "formats" / "run-1-adamw",
    ]
    found = api.compare_runs(save_path=[runs[0], *apart])

    assert not found["findings"] and all(run["difference"] is None for run in found["runs"])
    page = (runs[0] / "comparison.html").read_text()
    assert page.count("are not compared with") == 3 and "Not compared" in page and "run-1-adamw" in page


def test_a_run_that_stops_early_has_seen_only_some_of_its_data(tmp_path):
    run = scored_run(tmp_path / "run", {1: 0.1}, 1000)
    recorded = {key: value for key, value in RUN.read(run).items() if key != "checksum"}
    RUN.write(run, recorded | {"facts": recorded["facts"] | {"tokens": 9000}})
    assert api.compare_runs(save_path=run)["runs"][0]["distinct_tokens"] == 1000


def test_names_are_told_apart_and_stay_text(tmp_path, jaxdraft):
    runs = [scored_run(tmp_path / name / "run", {1: 0.1}) for name in ("<b>\x1b", "b")]
    printed = jaxdraft("report", *runs, runs[0]).out
    page = (runs[0] / "comparison.html").read_text()
    assert "<b>\\x1b/run" in printed and "&lt;b&gt;\\x1b/run" in page and "2 runs" in page


def test_a_folder_that_is_no_run_is_named_before_anything_is_written(runs, tmp_path, jaxdraft):
    assert f"{tmp_path / 'gone'} is not a" in jaxdraft("report", runs[0], tmp_path / "gone", code=2).err
    assert "has no flag --jsno" in jaxdraft("report", runs[0], "--jsno", code=2).err
    assert not (runs[0] / "comparison.html").exists()


@pytest.mark.parametrize(("skill", "word"), [(0.2, "better"), (0.0, "worse"), (0.1, "no different")])
def test_a_fine_tunes_page_has_its_start_and_the_verdict(tmp_path, skill, word):
    (tmp_path / "old" / "training").mkdir(parents=True)
    run = scored_run(tmp_path / "run", {0: 0.1, 1: skill, 2: skill}, start=str(tmp_path / "old" / "drafter"))
    page = api.write_report(save_path=run).read_text()

    assert f"against the start: {word}" in page and "Fine-tuned from ./old/drafter." in page
    assert ("keeps the weights of its start" in page) is (word == "worse")
    assert ">start</text>" in page and len(re.findall(r'<path d="M[\d. ]+V', page)) == 2
