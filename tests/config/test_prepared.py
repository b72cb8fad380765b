import json

import pytest

from jaxdraft.api import ALL_SETTINGS
from jaxdraft.cli.main import parse_command
from jaxdraft.config.commands import RunSettings
from jaxdraft.config.parse import resolve

OLD = {"max_samples": 1152, "max_new_tokens": 512, "temperature": 0.0}


def begin(folder, record, shard=True):
    folder.mkdir(exist_ok=True)
    (folder / "manifest.json").write_text(json.dumps(record))
    if shard:
        (folder / "shard-00000.safetensors").touch()


def resolved(config=None, **given):
    return resolve(RunSettings, config, given, ALL_SETTINGS)


def test_run_needs_a_target_or_a_config(jaxdraft, tmp_path):
    printed = jaxdraft("run", "--data-path", "demo-prompts", "--save-path", tmp_path / "run", code=2)
    assert "--target" in printed.err and not (tmp_path / "run").exists()
    assert parse_command(["run", "--config", "smollm2-135m"])[1].data_path == ("demo-prompts",)


@pytest.mark.parametrize(("flag", "inside"), [("save_path", ""), ("continue_from", "prepared")])
def test_data_begun_under_earlier_defaults_keeps_them(tmp_path, flag, inside):
    begin(tmp_path / inside, OLD)
    kept = resolved(**{flag: tmp_path})
    assert (kept["max_new_tokens"], kept["temperature"], kept["top_k"]) == (512, 0, 0)
    assert "max_samples" not in kept
    (tmp_path / "mine.yaml").write_text("temperature: 0.5")
    assert resolved(tmp_path / "mine.yaml", **{flag: tmp_path})["temperature"] == 0.5
    assert "temperature" not in resolved(generation_config="auto", **{flag: tmp_path})


def test_the_length_of_replies_is_kept_but_not_an_earlier_sampling_or_a_false_start(tmp_path, capsys):
    begin(tmp_path, OLD, shard=False)
    assert resolved(save_path=tmp_path) == {"save_path": tmp_path}
    begin(tmp_path, {"max_new_tokens": 16, "temperature": 0.5})
    assert resolved(save_path=tmp_path, max_new_tokens=9)["max_new_tokens"] == 9
    assert not capsys.readouterr().err
    kept = resolved(save_path=tmp_path)
    assert kept["max_new_tokens"] == 16 and "temperature" not in kept
    assert "begun with --max-new-tokens 16" in capsys.readouterr().err


def test_a_bundled_count_gives_way_to_the_record_and_never_cuts_the_users_data(tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("max_samples: 400")
    assert "max_samples" not in resolved("smollm2-135m", save_path=tmp_path, data_path="mine.jsonl")
    assert resolved(mine, save_path=tmp_path, data_path="mine.jsonl")["max_samples"] == 400
    begin(tmp_path / "prepared", OLD)
    assert resolved("smollm2-135m", save_path=tmp_path)["max_samples"] == 1152
    assert resolved(mine, save_path=tmp_path)["max_samples"] == 400
