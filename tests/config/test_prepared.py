import json

import pytest

from jaxdraft.config.arguments import parse_command
from jaxdraft.config.parse import with_prepared

OLD = {"max_samples": 1152, "max_new_tokens": 512, "temperature": 0.0}


def begin(folder, record, shard=True):
    folder.mkdir(exist_ok=True)
    (folder / "manifest.json").write_text(json.dumps(record))
    if shard:
        (folder / "shard-00000.safetensors").touch()


def test_run_needs_a_target_or_a_config(jaxdraft, tmp_path):
    printed = jaxdraft("run", "--data-path", "demo-prompts", "--save-path", tmp_path / "run", code=2)
    assert "--target" in printed.err and not (tmp_path / "run").exists()
    assert parse_command(["run", "--config", "smollm2-135m"])[1].data_path == ("demo-prompts",)


@pytest.mark.parametrize(("flag", "inside"), [("save_path", ""), ("continue_from", "prepared")])
def test_data_begun_under_earlier_defaults_keeps_them(tmp_path, flag, inside):
    begin(tmp_path / inside, OLD)
    kept = with_prepared({}, {flag: tmp_path}, False)
    assert (kept["max_new_tokens"], kept["temperature"], kept["top_k"]) == (512, 0, 0)
    assert "max_samples" not in kept
    assert with_prepared({"temperature": 0.5}, {flag: tmp_path}, False)["temperature"] == 0.5
    assert "temperature" not in with_prepared({}, {flag: tmp_path, "generation_config": "auto"}, False)


def test_neither_a_flag_of_an_earlier_command_nor_a_false_start_is_kept(tmp_path):
    begin(tmp_path, OLD, shard=False)
    assert with_prepared({}, {"save_path": tmp_path}, False) == {}
    begin(tmp_path, {"max_new_tokens": 16, "temperature": 0.5})
    assert not with_prepared({}, {"save_path": tmp_path}, False).keys() & {"max_new_tokens", "temperature"}


def test_a_bundled_count_gives_way_to_the_record_and_never_cuts_the_users_data(tmp_path):
    config = {"max_samples": 400, "save_path": tmp_path}
    assert "max_samples" not in with_prepared(config, {"data_path": "mine.jsonl"}, True)
    assert with_prepared(config, {"data_path": "mine.jsonl"}, False) == config
    begin(tmp_path / "prepared", OLD)
    assert with_prepared(config, {}, True)["max_samples"] == 1152
    assert with_prepared(config, {}, False)["max_samples"] == 400
