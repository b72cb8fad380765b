import json

import pytest

from jaxdraft.config.target import GREEDY, GenerationSettings, Sampling
from jaxdraft.errors import UserError
from jaxdraft.models.hf_config import with_generation_config

STORED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": None}


@pytest.fixture
def read(tmp_path):
    def read(stored, generation_config=None, encoding="utf-8", **flags):
        if stored is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(stored), encoding)
        settings = GenerationSettings(generation_config=generation_config, **flags)
        resolved = with_generation_config(settings, str(tmp_path))
        assert with_generation_config(resolved, str(tmp_path)) == resolved
        return resolved.sampling

    return read


@pytest.mark.parametrize(
    ("stored", "flags", "expected"),
    [
        (STORED, {}, Sampling(0.6, top_k=20, top_p=0.95)),
        (STORED, {"encoding": "utf-8-sig"}, Sampling(0.6, top_k=20, top_p=0.95)),
        (STORED, {"top_k": -1, "top_p": 1, "min_p": 0.1}, Sampling(0.6, min_p=0.1)),
        (STORED, {"temperature": 0}, GREEDY),
        (STORED, {"temperature": 1.5}, Sampling(1.5, top_k=20, top_p=0.95)),
        ({"temperature": 0.7, "do_sample": False}, {}, Sampling(0.7)),
        ({"temperature": 0.7, "repetition_penalty": 1.05}, {}, Sampling(0.7, repetition_penalty=1.05)),
        ({"temperature": 0.7, "presence_penalty": 1.5}, {"presence_penalty": 0}, Sampling(0.7)),
        ({"temperature": 0.7, "repetition_penalty": 1.05}, {"temperature": 0}, GREEDY),
        ({"top_k": 20}, {}, GREEDY),
        (None, {"top_k": -1}, GREEDY),
        ({"eos_token_id": 2}, {"generation_config": "auto"}, Sampling(1.0)),
    ],
)
def test_a_flag_beats_the_file(read, capsys, stored, flags, expected):
    assert read(stored, **flags) == expected
    assert "warning" not in capsys.readouterr().err


def test_another_file_or_its_folder(read, tmp_path):
    (tmp_path / "other").mkdir()
    (path := tmp_path / "other" / "generation_config.json").write_text('{"temperature": 0.3}')
    assert read(STORED, path) == read(STORED, path.parent) == Sampling(0.3)


def test_a_target_out_of_reach_gives_no_sampling():
    assert with_generation_config(GenerationSettings(), "not a/hub name").sampling == GREEDY


@pytest.mark.parametrize(
    ("stored", "flags", "message"),
    [
        (None, {"generation_config": "auto"}, "has no generation_config.json"),
        (STORED, {"generation_config": "absent.json"}, "there is no absent.json"),
        ({"top_p": 95}, {}, r"generation_config\.json: top_p must be at most 1"),
        ({"top_p": 0}, {}, r"generation_config\.json: top_p must be above 0"),
        ({"top_k": "many"}, {}, "top_k must be a whole number"),
        (STORED, {"top_p": 0}, "--top-p must be above 0"),
        ({"top_p": 0.9}, {"top_k": 5}, "^--top-k would do nothing.*--temperature"),
        (STORED, {"repetition_penalty": 0}, "--repetition-penalty must be above 0"),
    ],
)
def test_bad_values_are_named(read, stored, flags, message):
    with pytest.raises(UserError, match=message):
        read(stored, **flags)
