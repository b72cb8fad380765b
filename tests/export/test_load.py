import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from jaxdraft.config.training import TrainSettings
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, LM_HEAD
from jaxdraft.drafters.eagle3.hf import read_boundaries
from jaxdraft.drafters.eagle3.model import Drafter
from jaxdraft.errors import UserError
from jaxdraft.export.load import load_drafter
from jaxdraft.models.hf_config import ConfigJson
from jaxdraft.train.start import open_pretrained
from tests.support.heads import KIMI, TARGET, head, read_files, write_files
from tests.support.paths import DATA, PARITY

IDS = "eagle_aux_hidden_state_layer_ids"
SPECULATORS, TENSORS = read_files(PARITY / "eagle3")
TARGET_TENSORS = read_files(PARITY / "target")[1]
# As SpecForge saves a drafter: an older, flat config without flags, and no embedding.
FLAT = {
    key: value
    for key, value in SPECULATORS["transformer_layer_config"].items()
    if key not in ("rope_parameters", "layer_types", "sliding_window", "use_sliding_window")
} | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "draft_vocab_size": 96,
    "rope_theta": 50000.0,
    "rope_scaling": None,
    "eagle_config": {IDS: [1, 3, 4], "use_aux_hidden_state": True},
}
FLAT_TENSORS = {
    name.replace("layers.0.", "midlayer."): t for name, t in TENSORS.items() if "embed" not in name
}
GAINS = np.linspace(0.5, 1.5, 40, dtype=np.float32)


@pytest.fixture
def load(tmp_path):
    """Loads SpecForge's layout with some changes. A tensor of None is left out."""

    def run(settings=(), tensors=(), boundaries=(2, 4, 5)):
        kept = {name: t for name, t in (FLAT_TENSORS | dict(tensors)).items() if t is not None}
        return load_drafter(write_files(tmp_path, FLAT | dict(settings), kept), TARGET.name, boundaries)

    return run


@pytest.mark.parametrize("case", sorted(path.parent.name for path in PARITY.glob("*/expected.json")))
def test_speculators_drafters_load_without_a_word(case, capsys):
    config, weights = load_drafter(PARITY / case, TARGET.name)

    assert config.boundaries == (2, 4, 5)
    assert {name: weight.shape for name, weight in weights.items()} == Drafter.weight_shapes(config)
    np.testing.assert_equal(weights[DRAFT_IDS], np.flatnonzero(read_files(PARITY / case)[1]["t2d"]))
    assert capsys.readouterr().err == ""


def test_specforges_layout_gives_the_same_drafter(load, capsys):
    np.testing.assert_equal(load(), load_drafter(PARITY / "eagle3"))
    assert not capsys.readouterr().err


def test_the_eagle_authors_layout_is_read_from_its_pickle(capsys):
    config, weights = load_drafter(DATA / "eagle-authors", TARGET.name)

    assert (config.boundaries, config.layer.head_dim, config.layer.rope.rope_theta) == ((2, 4, 5), 10, 10000)
    assert "records no layer ids" in capsys.readouterr().err
    assert weights[DRAFT_IDS].tolist() == [0, 5, 9]
    np.testing.assert_equal(weights[LM_HEAD], np.arange(120, dtype=np.float16).reshape(3, 40).T)
    np.testing.assert_equal(weights[EMBEDDING], TARGET_TENSORS["model.embed_tokens.weight"])


def test_sharded_weights_with_a_prefix_load(tmp_path):
    shard_of = {f"model.{name}": f"part-{i % 2}.safetensors" for i, name in enumerate(TENSORS)}
    for shard in set(shard_of.values()):
        held = [name for name in shard_of if shard_of[name] == shard]
        save_file({name: TENSORS[name.removeprefix("model.")] for name in held}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    shutil.copy(PARITY / "eagle3" / "config.json", tmp_path)

    np.testing.assert_equal(load_drafter(tmp_path, TARGET.name), load_drafter(PARITY / "eagle3"))


def test_a_missing_lm_head_is_the_targets_rows_of_the_draft_vocabulary(load):
    _, weights = load(tensors={"lm_head.weight": None, "d2t": None})

    np.testing.assert_equal(weights[LM_HEAD].T, TARGET_TENSORS["lm_head.weight"][TENSORS["t2d"]])


def test_the_architecture_decides_the_kind_of_head(load):
    assert load({"model_type": "qwen3_moe", "kv_lora_rank": 8})[0] == head()


def test_older_spellings_of_the_norm_flags(load):
    legacy = {f"aux_norm_{part}.weight": GAINS * i for i, part in enumerate(("low", "mid", "high"))}
    nested = FLAT["eagle_config"] | {"norm_before_fc": True}

    config, weights = load(
        {"use_aux_norm": True, "eagle_config": nested}, legacy | {"input_norm.weight": np.tile(GAINS, 3)}
    )

    assert config == head(fc_norm=True, norm_before_fc=True)
    np.testing.assert_equal(weights["fc_norm.2.scale"], GAINS * 2)


@pytest.mark.parametrize(
    ("target", "top", "nested", "readings"),
    [
        (TARGET, [1, 3, 6], None, [(1, 3, 6)]),
        (TARGET, [1, 3, 6], [0, 2, 5], [(1, 3, 6)]),
        (TARGET, [1, 3, 6], [1, 3, 6], [(1, 3, 6), (2, 4, 7)]),
        (TARGET, None, [1, 3, 6], [(2, 4, 7), (1, 3, 6)]),
        (TARGET, None, [1, 3, 8], [(1, 3, 8)]),
        (TARGET, None, None, [(2, 4, 5)]),
        (dataclasses.replace(TARGET, model_type="gpt_oss"), None, [1, 3, 8], [(1, 3, 8)]),
        (KIMI, None, [1, 29, 57], [(2, 30, 58), (1, 29, 57)]),
        (KIMI, None, [2, 30, 58], [(2, 30, 58), (3, 31, 59)]),
        (KIMI, [2, 30, 58], [1, 29, 57], [(2, 30, 58)]),
    ],
)
def test_layer_ids_become_boundaries_or_an_error_names_both_readings(target, top, nested, readings):
    config = ConfigJson({IDS: top, "eagle_config": {IDS: nested}}, "config")
    assert [read_boundaries(config, target, reading) for reading in readings] == readings
    if len(readings) == 1:
        assert read_boundaries(config, target, None) == readings[0]
        return
    with pytest.raises(UserError, match=".*".join(re.escape(str(list(reading))) for reading in readings)):
        read_boundaries(config, target, None)


def test_a_config_files_layer_ids_settle_a_doubt_only_about_its_own_drafter(jaxdraft, tmp_path):
    def export(settings, *flags, code=0):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump({"target_layer_ids": [1, 3, 4]} | settings))
        places = "--target", TARGET.name, "--save-path", tmp_path / "out"
        return jaxdraft("export", "--config", tmp_path / "job.yaml", *places, *flags, code=code).err

    doubtful = write_files(tmp_path / "doubtful", FLAT, FLAT_TENSORS)
    assert "[2, 4, 5], as SGLang reads them, or [1, 3, 4]" in export({}, "--checkpoint", doubtful, code=2)
    for certain in (PARITY / "eagle3", DATA / "eagle-authors"):
        assert "is for boundaries [2, 4, 5], not [1, 3, 4]" in export({}, "--checkpoint", certain, code=2)
    export({"target_layer_ids": [2, 4, 5]}, "--checkpoint", PARITY / "eagle3")
    export({"checkpoint": str(doubtful)})
    assert read_files(tmp_path / "out")[0][IDS] == [1, 3, 4]
    export({}, "--checkpoint", doubtful, "--target-layer-ids", 2, 4, 5)
    assert read_files(tmp_path / "out")[0][IDS] == [2, 4, 5]


def test_chosen_boundaries_settle_a_doubt_but_cannot_contradict_the_drafter(load, capsys):
    assert load(boundaries=(1, 3, 4))[0].boundaries == (1, 3, 4)
    assert load({"eagle_config": None}, boundaries=(1, 2, 3))[0].boundaries == (1, 2, 3)
    assert capsys.readouterr().err == ""
    with pytest.raises(UserError, match=r"is for boundaries \[2, 4, 5\], not \[1, 2, 3\]"):
        load(boundaries=(1, 2, 3))


@pytest.mark.parametrize(
    ("settings", "tensors", "warning"),
    [
        ({"norm_output": True}, {}, "SpecForge 0.2 does not train that way"),
        ({"norm_output": False}, {"norm.weight": np.ones(40, np.float32)}, "final norm is untrained"),
        ({"sliding_window": 8}, {}, "Taking full attention"),
        ({}, {"embed_tokens.weight": TENSORS["embed_tokens.weight"] * 1.1}, "embedding in .* is not that of"),
        ({"jaxdraft": {"target": "owner/other"}}, {}, "was trained for owner/other"),
    ],
)
def test_doubts_are_voiced(settings, tensors, warning, load, capsys):
    load()
    assert not re.search(warning, capsys.readouterr().err)
    load(settings, tensors)
    assert re.search(warning, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({}, {"d2t": None, "t2d": None}, "96 tokens, but its weights hold no d2t or t2d"),
        ({}, {"d2t": np.flatnonzero(TENSORS["t2d"]), "t2d": None}, "d2t must hold offsets"),
        ({}, {"midlayer.hidden_norm.weight": None}, "lacks layers.0.hidden_norm.weight"),
        ({}, {"input_norm.weight": GAINS}, "holds the unknown input_norm.weight"),
        ({}, {"layers.0.hidden_norm.weight": GAINS}, "twice"),
        ({}, {"norm.weight": GAINS * np.nan}, "NaN or infinity in norm.weight"),
        ({}, {"norm.weight": GAINS.astype(np.int8)}, "quantized"),
        ({"fc_norm": True}, {}, "lacks fc_norm.0.weight"),
        ({"fc_norm": "false"}, {}, "fc_norm as true or false"),
        ({"eagle_config": {"norm_output": True}}, {}, "no engine reads it"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "sets use_aux_hidden_state to False"),
        (
            {"eagle_config": None, IDS: [1, 3, 4, 6]},
            {},
            r"fc of input size \[120\], which does not fit the 4",
        ),
        ({"eagle_config": {IDS: [1, 15, 28]}}, {}, "does not fit this target"),
        ({"eagle_config": {IDS: "1,3,4"}}, {}, "list of whole numbers"),
        ({"eagle_config": None, "target_layer_ids": [1, 3, 4]}, {}, "gives target_layer_ids"),
        ({"eagle_config": [1]}, {}, "eagle_config as an object"),
        ({"intermediate_size": 64}, {}, "config.json implies"),
        ({"vocab_size": 200}, {}, "hidden size 40 and 200 tokens"),
        ({"target_hidden_size": 64}, {}, "hidden size 64 and 160 tokens"),
        ({"hidden_act": "gelu"}, {}, "sets hidden_act to 'gelu'"),
        ({"rope_parameters": {"rope_theta": 0}}, {}, "rope_theta as a positive number"),
        ({"rms_norm_eps": "1e-5"}, {}, "rms_norm_eps"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "dynamic RoPE"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "attn_factor": 0.8}}, {}, "sets attn_factor"),
        ({"layer_types": ["sliding_attention"]}, {}, "must give sliding_window"),
        ({"architectures": ["MedusaModel"]}, {}, "names MedusaModel"),
        ({"jaxdraft": {"version": 2}}, {}, "Upgrade jaxdraft"),
    ],
)
def test_what_would_be_misread_is_refused(settings, tensors, message, load):
    with pytest.raises(UserError, match=message):
        load(settings, tensors, None if "eagle_config" in settings else (2, 4, 5))


def test_speculators_configs_that_leave_the_head_open_are_refused(tmp_path):
    without_flag = {key: value for key, value in SPECULATORS.items() if key != "norm_before_residual"}
    with pytest.raises(UserError, match="vLLM then takes as true and speculators as false"):
        load_drafter(write_files(tmp_path, without_flag, TENSORS), TARGET.name)
    with pytest.raises(UserError, match="type eagle\\. "):
        load_drafter(
            write_files(tmp_path, SPECULATORS | {"speculators_model_type": "eagle"}, {}), TARGET.name
        )


def test_a_later_layers_norm_is_the_one_that_was_trained(tmp_path):
    config, tensors = read_files(PARITY / "two-layers")
    tensors["layers.1.hidden_norm.weight"] = GAINS
    with pytest.raises(UserError, match="which vLLM applies"):
        load_drafter(write_files(tmp_path, config, tensors), TARGET.name)

    tensors["layers.1.input_layernorm.weight"] = np.ones(40, np.float32)
    _, weights = load_drafter(write_files(tmp_path, config, tensors), TARGET.name)
    np.testing.assert_equal(weights["layers.1.input_layernorm.scale"], GAINS)


def test_a_drafter_that_records_no_target_needs_one():
    with pytest.raises(UserError, match="Give it as --target"):
        load_drafter(DATA / "eagle-authors")


def test_a_whole_model_is_refused_before_its_weights_are_read(tmp_path):
    shutil.copy(PARITY / "target" / "config.json", tmp_path)
    with pytest.raises(UserError, match="is a whole model"):
        load_drafter(tmp_path, TARGET.name)


def test_a_run_that_has_begun_has_settled_the_layer_ids(tmp_path):
    doubtful = write_files(tmp_path / "doubtful", FLAT, FLAT_TENSORS)
    places = {"target": TARGET.name, "data_path": "features", "from_pretrained": doubtful}
    begun = TrainSettings(**places, save_path=DATA / "formats" / "run-2-adamw")
    assert open_pretrained(begun).config.boundaries == (2, 4, 5)
    with pytest.raises(UserError, match="Engines and trainers differ"):
        open_pretrained(TrainSettings(**places, save_path=tmp_path / "new"))
