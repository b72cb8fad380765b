import dataclasses
import json
import shlex
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from jaxdraft import files
from jaxdraft.config.commands import ExportSettings
from jaxdraft.drafters.config import DRAFT_IDS
from jaxdraft.drafters.eagle3.model import Drafter
from jaxdraft.errors import UserError
from jaxdraft.export.load import load_drafter
from jaxdraft.export.save import export_drafter
from jaxdraft.jobs import export as job
from jaxdraft.models.architecture import read_rope
from jaxdraft.report.card import Measured
from jaxdraft.train.drafters import OpenedDrafter
from tests.support import parity
from tests.support.heads import KIMI, LATENT, LINEAR, LLAMA3, TARGET, YARN, head, random_weights, read_files
from tests.support.paths import PARITY
from tests.support.peers import peer

IDS = "eagle_aux_hidden_state_layer_ids"
HEADS = {
    "plain": {},
    "qwen3-window": {"qk_norm": True, "windows": (8,), "rope": LINEAR},
    "two-layers": {"windows": (None, 8), "norm_before_residual": True, "rope": LLAMA3},
    "four-boundaries": {"boundaries": (0, 1, 4, 8), "fc_norm": True, "norm_output": True, "rope": YARN},
    "whole-vocabulary": {"draft_vocab_size": 160, "norm_before_fc": True},
    "biases": {"qkv_bias": True, "output_bias": True, "mlp_bias": True},
    "narrow": {"hidden_size": 24},
    "mla": {"latent": LATENT, "rope": YARN, "fc_norm": True},
    "mla-no-query-rank": {"latent": dataclasses.replace(LATENT, q_lora_rank=None)},
}


def export(
    folder, config=None, format="hf", dtype="float32", target=TARGET, changed=(), acceptance=None, **more
):
    """The job, for a drafter that is already open."""
    config = config or head()
    drafter = OpenedDrafter(config, random_weights(config) | dict(changed), target)
    settings = ExportSettings(checkpoint="open", save_path=folder, format=format, export_dtype=dtype, **more)
    with mock.patch.multiple(job, open_drafter=lambda *_: drafter, own_weights=lambda *_: []):
        job.export(settings, acceptance)
    return read_files(folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "format"),
    [(name, "hf") for name in HEADS] + [(name, "speculators") for name in HEADS if "mla" not in name],
)
def test_import_gives_back_what_was_exported(name, format, tmp_path, capsys):
    config = head(**HEADS[name])
    export(tmp_path, config, format)
    capsys.readouterr()

    loaded, weights = load_drafter(tmp_path)

    assert loaded == config
    np.testing.assert_equal(weights, random_weights(config))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("case", ["speculators-default", "fc-norm-ttt7-decay", "qwen3", "two-layers"])
def test_tensors_equal_those_that_speculators_wrote(case, tmp_path):
    export_drafter(*load_drafter(PARITY / case), TARGET, tmp_path, "speculators", "float32")
    (config, tensors), (their_config, theirs) = read_files(tmp_path), read_files(PARITY / case)

    np.testing.assert_equal(tensors, theirs)
    assert all(tensors[name].dtype == theirs[name].dtype for name in theirs)
    for key in (IDS, "norm_before_fc", "fc_norm", "norm_before_residual", "norm_output", "draft_vocab_size"):
        assert config[key] == their_config[key]


def test_the_hf_format_is_a_flat_llama_with_every_flag(tmp_path):
    config, tensors = export(tmp_path)

    assert (config["architectures"], config["model_type"]) == (["LlamaForCausalLMEagle3"], "llama")
    for flag in ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output", "tie_word_embeddings"):
        assert config[flag] is False
    assert config["max_position_embeddings"] == TARGET.max_positions
    assert tensors["midlayer.self_attn.q_proj.weight"].shape == (64, 80)


def test_d2t_holds_offsets(tmp_path):
    _, tensors = export(tmp_path, head(draft_vocab_size=3), changed={DRAFT_IDS: np.array([0, 5, 9])})

    assert (tensors["d2t"].tolist(), tensors["d2t"].dtype) == ([0, 4, 7], np.int64)
    assert np.flatnonzero(tensors["t2d"]).tolist() == [0, 5, 9]


def test_the_whole_vocabulary_has_no_map(tmp_path):
    assert not {"d2t", "t2d"} & export(tmp_path, head(**HEADS["whole-vocabulary"]))[1].keys()


@pytest.mark.parametrize(
    ("target", "boundaries", "for_sglang"),
    [
        (TARGET, (1, 3, 6, 7), [0, 2, 5, 6]),
        (dataclasses.replace(TARGET, model_type="gpt_oss"), (2, 4, 8), [1, 3, 7]),
        (KIMI, (2, 30, 58), [2, 30, 58]),
        (KIMI, (3, 20, 40, 61), [3, 20, 40, 61]),
    ],
)
def test_each_engine_gets_layer_ids_in_its_own_convention(target, boundaries, for_sglang, tmp_path):
    config, _ = export(tmp_path, head(boundaries=boundaries), target=target)
    other, _ = export(tmp_path, head(boundaries=boundaries), "speculators", target=target)

    assert config[IDS] == other[IDS] == list(boundaries)
    assert config["eagle_config"][IDS] == for_sglang
    for layer in (config, other["transformer_layer_config"]):
        assert layer["num_aux_hidden_states"] == len(boundaries)


@pytest.mark.parametrize("rope", [TARGET.layer.rope, LINEAR, LLAMA3, YARN])
def test_either_spelling_of_rope_is_whole(rope, tmp_path):
    config, _ = export(tmp_path, head(rope=rope))

    for keys in ({"rope_parameters"}, {"rope_theta", "rope_scaling"}):
        assert read_rope({key: config[key] for key in keys & config.keys()}, "config") == rope


def test_later_layers_have_their_norm_under_both_engines_names(tmp_path):
    _, tensors = export(tmp_path, head(**HEADS["two-layers"]))

    np.testing.assert_equal(
        tensors["layers.1.hidden_norm.weight"], tensors["layers.1.input_layernorm.weight"]
    )


def test_a_missing_output_bias_is_written_as_zeros(tmp_path):
    config, tensors = export(tmp_path, head(qkv_bias=True))

    assert config["attention_bias"] and tensors["midlayer.self_attn.q_proj.bias"].all()
    assert tensors["midlayer.self_attn.o_proj.bias"].tolist() == [0] * 40


def test_an_mla_head_has_only_the_hf_format(tmp_path):
    config, _ = export(tmp_path, head(**HEADS["mla"]))

    assert (config["architectures"], config["model_type"]) == (["Eagle3DeepseekV2ForCausalLM"], "deepseek_v2")
    with pytest.raises(UserError, match="--format hf"):
        export(tmp_path, head(**HEADS["mla"]), "speculators")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_weights_are_rounded_to_the_type_asked_for(dtype, tmp_path):
    config, tensors = export(tmp_path, dtype=dtype.__name__)

    assert config["dtype"] == tensors["fc.weight"].dtype.name == dtype.__name__
    np.testing.assert_equal(tensors["fc.weight"], random_weights(head())["fc.kernel"].T.astype(dtype))


@pytest.mark.parametrize(("value", "message"), [(7e4, "7e\\+04, which overflows float16"), (np.nan, "NaN")])
def test_weights_that_cannot_be_written_leave_the_earlier_export(value, message, tmp_path):
    export(tmp_path)
    before = contents(tmp_path)

    with pytest.raises(UserError, match=f"norm.weight.*{message}"):
        export(tmp_path, dtype="float16", changed={"norm.scale": np.full(40, value, np.float32)})

    assert contents(tmp_path) == before


@pytest.mark.parametrize("moves", range(6))
def test_an_interrupted_export_is_whole_or_has_no_config_and_can_be_repeated(moves, tmp_path, monkeypatch):
    export(tmp_path)
    before, replace, left = contents(tmp_path), Path.replace, iter(range(moves))

    def interrupted(path, destination):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return replace(path, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        export(tmp_path, format="speculators")

    assert contents(tmp_path) == before or not (tmp_path / "config.json").exists()
    export(tmp_path, format="speculators")
    assert sorted(contents(tmp_path)) == ["README.md", "config.json", "model.safetensors"]


@pytest.mark.parametrize("name", ["config.json", "README.md", "model.safetensors"])
@pytest.mark.parametrize("over_an_export", [False, True])
def test_other_peoples_files_are_never_replaced(name, over_an_export, tmp_path):
    if over_an_export:
        export(tmp_path)
    (tmp_path / name).write_bytes((PARITY / "eagle3" / "model.safetensors").read_bytes())
    before = contents(tmp_path)

    with pytest.raises(UserError, match="another --save-path"):
        export(tmp_path)

    assert contents(tmp_path) == before


def test_files_added_to_an_export_stay(tmp_path):
    export(tmp_path)
    (tmp_path / "LICENSE").write_text("mine")

    assert export(tmp_path, dtype="float16")[0]["dtype"] == "float16"
    assert (tmp_path / "LICENSE").read_text() == "mine"


def test_two_exports_cannot_write_one_folder(tmp_path):
    with files.locked(tmp_path), pytest.raises(UserError, match="Another jaxdraft process"):
        export(tmp_path)


def test_the_card_has_commands_that_a_shell_reads_and_says_how_acceptance_was_measured(tmp_path):
    folder = tmp_path / "it's here"
    figures = {"acceptance_length": 2.5, "accepted_per_position": [3] * 5, "num_drafts": 10, "interval": None}
    estimate = Measured.from_validation(figures | {"exact": False})
    export(folder, head(windows=(8,)), acceptance=estimate)
    card = (folder / "README.md").read_text()

    vllm, sglang = (shlex.split(part.split("```")[0].replace("\\\n", "")) for part in card.split("```sh")[1:])
    assert json.loads(vllm[-1]) == {"method": "eagle3", "model": "./it's here", "num_speculative_tokens": 5}
    flags = dict(zip(sglang[3::2], sglang[4::2], strict=True))
    assert flags["--speculative-draft-model-path"] == "./it's here"
    assert [flags[f"--speculative-{key}"] for key in ("num-steps", "num-draft-tokens")] == ["5", "6"]
    assert flags["--speculative-draft-window-size"] == "7"
    assert "**2.50** with 5 draft tokens. An estimate" in card


def test_an_engine_that_would_misread_the_head_gets_a_warning_and_no_command(tmp_path, capsys):
    export(tmp_path, head(norm_before_residual=True))
    card, warning = (tmp_path / "README.md").read_text(), "SGLang would silently ignore norm_before_residual"

    assert warning in capsys.readouterr().err and warning in card
    assert "vllm serve" in card and "sglang.launch_server" not in card and "Not measured" in card


def test_the_torch_module_comes_and_goes_with_its_flag_and_replaces_no_file_of_the_users(tmp_path):
    export(tmp_path, torch_module=True)
    module = tmp_path / "modeling_drafter.py"
    assert "'boundaries': [2, 4, 5]" in module.read_text() and compile(module.read_text(), module, "exec")
    export(tmp_path)
    assert not module.exists()
    module.write_text("mine")
    export(tmp_path)
    with pytest.raises(UserError, match=r"modeling_drafter\.py was changed"):
        export(tmp_path, torch_module=True)
    assert module.read_text() == "mine"


@pytest.mark.parametrize("format", ["hf", "speculators"])
def test_the_torch_module_gives_our_logits(tmp_path, format):
    torch, (sample,) = peer("torch"), parity.random_examples([30])
    heads = {name: head(**changes) for name, changes in HEADS.items() if format == "hf" or "mla" not in name}
    samples = {}
    for name, config in heads.items():
        export(tmp_path / name, config, format, torch_module=True)
        shape = 30, len(config.boundaries), sample.aux_states.shape[-1]
        states = np.random.default_rng(0).standard_normal(shape, np.float32)
        samples[name] = dataclasses.replace(sample, aux_states=states)
        np.savez(tmp_path / name / "inputs.npz", token_ids=sample.token_ids[1:], aux_states=states[:-1])

    torch(*(tmp_path / name for name in heads))

    for name, config in heads.items():
        weights, found = random_weights(config), np.load(tmp_path / name / "outputs.npz")
        assert found["draft_ids"].tolist() == weights[DRAFT_IDS].tolist()
        for step, wanted in enumerate(parity.dense_logits(Drafter.build(config, weights), samples[name], 3)):
            np.testing.assert_allclose(found["logits"][step, : 29 - step], wanted[: 29 - step], atol=1e-4)
