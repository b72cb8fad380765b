from pathlib import Path

import pytest

from jaxdraft.api import from_keywords
from jaxdraft.cli.main import parse_command
from jaxdraft.config.training import TrainSettings
from jaxdraft.errors import UserError

TRAIN = ["train", "--target", "t", "--save-path", "s"]
PATHS = (Path("a, b"), Path("c d"))


def parsed(*arguments):
    return parse_command([str(argument) for argument in arguments])[1]


def test_every_way_to_list_inputs_gives_the_same_settings(tmp_path):
    listed = parsed(*TRAIN, "--data-path", *PATHS, "--data-weights", 1, 1, "--val-data-path", "v", "w")
    assert (listed.data_path, listed.data_weights, listed.val_data_path) == (PATHS, (1, 1), ("v", "w"))
    pairs = [word for path in PATHS for word in ("--data-path", path, "--data-weights", 1)]
    assert parsed(*TRAIN, *pairs, "--val-data-path", "v", "--val-data-path=w") == listed
    config = tmp_path / "c.yaml"
    config.write_text("data_path:\n- a, b\n- c d\ndata_weights: [1, 1]\nval_data_path: [v, w]\n")
    assert parsed(*TRAIN, "--config", config) == listed
    assert from_keywords(TrainSettings, None, listed.plain() | {"data_path": list(PATHS)}) == listed


def test_one_input_is_recorded_as_one():
    assert parsed(*TRAIN, "--data-path", "a").plain()["data_path"] == "a"


def test_a_config_with_several_inputs_serves_the_other_commands(tmp_path):
    (config := tmp_path / "c.yaml").write_text("target: t\nsave_path: s\ndata_path: [a, b]\n")
    parsed("export", "--checkpoint", "c", "--config", config)
    assert parsed("extract", "--config", config, "--data-path", "p").data_path == "p"
    with pytest.raises(UserError, match="lists 2 values of data_path, and this command takes one"):
        parsed("extract", "--config", config)
    config.write_text("target: t\nsave_path: s\ndata_path: [a]\n")
    assert parsed("extract", "--config", config).data_path == "a"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_weights": [1]}, "one number for each --data-path.*it has 1, for 2"),
        ({"data_weights": [0, 0]}, "all 0"),
        ({"data_weights": [1, -1]}, "at least 0"),
        ({"data_weights": [1, "nan"]}, "must be a number"),
        ({"data_weights": ["70%", "30%"]}, "must be a number"),
        ({"data_path": []}, "one value or more"),
        ({"data_path": ["a", "x/../a"]}, "x/../a is named twice"),
        ({"val_data_path": "b"}, "b is named twice"),
        ({"keep_batch": True}, "needs --continue-from"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        TrainSettings(**{"target": "t", "save_path": "s", "data_path": ["a", "b"]} | changes)
