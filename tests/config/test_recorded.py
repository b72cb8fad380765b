import shutil
from pathlib import Path

import pytest

from jaxdraft.api import ALL_SETTINGS
from jaxdraft.config.parse import recipe_changes, recorded_settings, resolve
from jaxdraft.config.training import OptimizerSettings, TrainSettings
from tests.support.paths import DATA


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(DATA / "formats" / "run-2-muon", tmp_path / "run")


def resolved(config=None, **given):
    return resolve(TrainSettings, config, given, ALL_SETTINGS)


def test_a_run_keeps_the_bundled_settings_that_it_began_with_unless_a_flag_is_given(run, tmp_path):
    found = resolved("smollm2-135m", save_path=run, total_seq_len=8)
    assert [found[name] for name in ("lr", "epochs", "draft_vocab_size", "total_seq_len")] == [
        0.05,
        None,
        16,
        8,
    ]
    (mine := tmp_path / "mine.yaml").write_text("lr: 1")
    assert resolved(mine, save_path=run)["lr"] == 1
    assert "lr" not in resolved(save_path=run)


def test_a_run_does_not_pass_for_that_of_another_bundled_config(run):
    found = resolved("smollm2-135m-dflash", save_path=run)
    assert (found["speculator_type"], found["data_path"]) == ("dflash", (Path("demo-prompts"),))
    assert found["target"].endswith("SmolLM2-135M-Instruct")


def test_a_run_keeps_the_size_of_its_validation_set(tmp_path):
    (tmp_path / "config.yaml").write_text("max_validation_tokens: 70")
    assert resolved(save_path=tmp_path)["max_validation_tokens"] == 70
    assert resolved(save_path=tmp_path, max_validation_tokens=9)["max_validation_tokens"] == 9


def test_a_damaged_record_is_left_for_the_run_to_repair(run):
    for name in ("manifest.json", "config.yaml"):
        (run / name).write_text("[")
    assert resolved(save_path=run) == {"save_path": run}


def test_a_constant_rate_keeps_any_warmup_that_is_given():
    assert OptimizerSettings(scheduler_type="none", scheduler_warmup_ratio=0.01).warmup_ratio == 0.01
    assert (OptimizerSettings(scheduler_type="none").warmup_ratio, OptimizerSettings().warmup_ratio) == (
        0,
        0.01,
    )


def test_the_warmup_that_earlier_releases_recorded_is_the_default(run):
    before = recorded_settings(run)
    assert before["scheduler_warmup_ratio"] == 0.01
    for ratio, changes in [(None, 0), (0.01, 0), (0.2, 1)]:
        assert len(recipe_changes(before, before | {"scheduler_warmup_ratio": ratio})) == changes
    assert resolved(continue_from=run)["scheduler_warmup_ratio"] is None
