import dataclasses
import pkgutil
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jaxdraft.api import COMMANDS
from jaxdraft.cli.main import main, parse_command
from jaxdraft.config.fields import flag
from jaxdraft.errors import UserError
from jaxdraft.files import CONFIGS

TRAIN = ["train", "--target", "t", "--data-path", "d", "--save-path", "s"]


def train_with(tmp_path, text, *flags, encoding="utf-8"):
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    return parse_command([*TRAIN, "--config", str(tmp_path / "c.yaml"), *flags])[1]


def test_a_flag_beats_the_config_which_beats_the_default(tmp_path):
    settings = train_with(
        tmp_path, "lr: 1e-4\nttt-steps: 5\nnorm_output: true\n", "--ttt-steps=7", "--no-norm-output"
    )
    assert (settings.lr, settings.ttt_steps, settings.norm_output, settings.seed) == (1e-4, 7, False, 42)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_be_saved_as_windows_saves_it(tmp_path, encoding):
    assert train_with(tmp_path, "epochs: 4\r\n\r\nmax_seq_len: 99\r\n", encoding=encoding).total_seq_len == 99


def test_a_repeated_flag_is_refused_or_overrides_with_a_warning(capsys):
    with pytest.raises(UserError, match="--data-path is given twice, as d and as e"):
        parse_command(["extract", *TRAIN[1:], "--data-path=e"])
    with pytest.raises(UserError, match="--config is given twice, as a and as b"):
        parse_command([*TRAIN, "--config", "a", "--config", "b"])
    assert parse_command([*TRAIN, "--data-path", "d"])[1].data_path == (Path("d"),)
    assert not capsys.readouterr().err
    flags = "--lr 1 --lr 2 --target-layer-ids 1 2 --target-layer-ids 3 --verifier-name-or-path u"
    settings = parse_command([*TRAIN, *flags.split()])[1]
    assert (settings.lr, settings.target_layer_ids, settings.target) == (2, (3,), "u")
    said = capsys.readouterr().err
    assert "--target is given twice, as t and as u" in said and "as 1 2 and as 3" in said


def test_aliases_and_lists():
    flags = (
        "train --verifier-name-or-path t --data-path ~/d --save-path s --max-seq-len 2e3 --target-layer-ids"
    )
    for ids in (["2", "4", "5"], ["2,4,5"]):
        settings = parse_command([*flags.split(), *ids])[1]
        assert (settings.target, settings.total_seq_len, settings.target_layer_ids) == ("t", 2000, (2, 4, 5))
        assert settings.data_path == (Path.home() / "d",)


def test_a_config_may_hold_keys_of_other_commands_without_their_taking_effect(tmp_path):
    assert train_with(tmp_path, "max_new_tokens: 7\ndtype: bfloat16\n").dtype == "bfloat16"
    export = ["export", "--checkpoint", "c", "--save-path", "s", "--config", str(tmp_path / "c.yaml")]
    (tmp_path / "c.yaml").write_text("dtype: float32\n")
    assert parse_command(export)[1].export_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "epochs: 1\nttt_step: 3\n",
            r"c.yaml, line 2: there is no setting ttt_step. Did you mean ttt_steps\?",
        ),
        ("max_seq_len: 8\ntotal_seq_len: 9\n", "line 2: total_seq_len is set twice"),
        ("epochs: 1.5", "line 1: epochs must be a whole number, not 1.5"),
        ("epochs: yes", "epochs must be a whole number"),
        ("lr: .nan", "lr must be a number"),
        ("weight_decay:", "weight_decay must be a number, not None"),
        ("online: 'no'", "online must be true or false"),
        ("optimizer: sgd", "optimizer must be one of adamw, muon, scion"),
        ("- a", "must hold `key: value` lines"),
        ("a: [", "is not valid YAML"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        train_with(tmp_path, text)


def test_numbers_are_read_as_they_look(tmp_path):
    settings = train_with(tmp_path, "seed: 010\nprofile_steps: 10:12\nrun_name: 2026-01-01\n")
    assert (settings.seed, settings.profiled, settings.run_name) == (10, range(10, 13), "2026-01-01")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*TRAIN, "--ttt-steps", "0"], "--ttt-steps must be at least 1, not 0"),
        ([*TRAIN, "--epoch", "2"], "no flag --epoch. Did you mean --epochs?"),
        ([*TRAIN, "--profile-steps", "5"], "--profile-steps must be A:B"),
        ([*TRAIN, "--config", "nowhere.yaml"], "There is no config file nowhere.yaml"),
        (["train", "--target", "t"], "needs --data-path and --save-path"),
        (["trian"], "invalid choice"),
    ],
)
def test_a_mistake_is_exit_code_2_and_one_line(jaxdraft, arguments, message):
    printed = jaxdraft(*arguments, code=2)
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


@pytest.mark.parametrize("config", sorted(path.stem for path in CONFIGS.glob("*.yaml")))
def test_bundled_configs_parse(config):
    assert "/" in parse_command(["run", "--config", config, "--data-path", "d", "--save-path", "s"])[1].target


def test_the_demonstration_never_cuts_the_users_data_short():
    demonstration = ["run", "--config", "smollm2-135m"]
    assert parse_command(demonstration)[1].max_samples
    assert parse_command([*demonstration, "--data-path", "mine.jsonl"])[1].max_samples is None
    assert parse_command(["run", *TRAIN[1:]])[1].total_seq_len == 8192


def test_a_demonstration_that_has_begun_keeps_its_recipe_unless_flags_change_it(tmp_path):
    def recipe(*flags):
        settings = parse_command(["run", "--config", "smollm2-135m", "--save-path", str(tmp_path), *flags])[1]
        return settings.rows_per_step, settings.lr, settings.muon_momentum

    assert recipe() == (1, 2.7e-3, 0.95)
    (tmp_path / "training").mkdir()
    (tmp_path / "training" / "config.yaml").write_text("rows_per_step: null\nlr: 0.003\nmuon_momentum: 0.9\n")
    assert recipe() == (None, 3e-3, 0.9)
    assert recipe("--lr", "1e-3") == (None, 1e-3, 0.9)


def help_text(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(arguments)
    return capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_short_and_its_example_parses(name, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)
    short, whole = help_text(capsys, name, "--help"), help_text(capsys, name, "--help-all")
    assert len(short.splitlines()) <= 65 and max(map(len, short.splitlines())) <= 80
    example = short.partition("Example:\n")[2].partition("\n\n")[0]
    assert parse_command(shlex.split(example.replace("\\\n", " "))[1:])[0] == name
    for field in dataclasses.fields(COMMANDS[name].settings):
        assert f"\n  {flag(field.name)}" in (short if field.default is dataclasses.MISSING else whole)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_names_a_job(name):
    assert callable(pkgutil.resolve_name(COMMANDS[name].job))


def test_help_loads_no_heavy_library():
    script = f"""
import sys
from jaxdraft.cli.main import main
for command in [[], *([name] for name in {list(COMMANDS)})]:
    try:
        main([*command, "--help"])
    except SystemExit as exit:
        assert exit.code == 0
assert not {{"jax", "numpy", "transformers"}} & sys.modules.keys()
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert "--tokens-per-step" in printed.stdout
