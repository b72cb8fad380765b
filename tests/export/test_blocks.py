"""Export and import of block drafters, and the traps that each engine sets for them."""

import contextlib
import dataclasses
import json
import re
from unittest import mock

import jax
import numpy as np
import pytest

from jaxdraft.config.commands import ExportSettings
from jaxdraft.drafters.blocks.model import BlockDrafter
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, LM_HEAD
from jaxdraft.errors import UserError
from jaxdraft.export.load import load_drafter
from jaxdraft.jobs import export as job
from jaxdraft.models.target import read_target_head
from jaxdraft.report.card import Measured
from jaxdraft.train.drafters import OpenedDrafter
from tests.support import parity
from tests.support.block_heads import DFLASH2, dflash, dflash2, dspark, random_weights
from tests.support.heads import KIMI, TARGET, YARN, read_files, write_files
from tests.support.paths import PARITY
from tests.support.peers import peer

CAUSAL = {"windows": (8, 8), "causal": (True, True)}
MIXED = {"windows": (8, None), "causal": (True, False)}
HEADS = {
    "dflash": dflash(),
    "dflash-causal": dflash(**CAUSAL, rope=YARN, boundaries=(0, 1, 4, 8)),
    "dflash-mixed-biases": dflash(**MIXED, qkv_bias=True, output_bias=True, draft_vocab_size=96),
    "dflash-from-anchor": dflash(sample_from_anchor=True, mask_token_id=0),
    "dspark": dspark(),
    "dspark-window-both-ways": dspark(windows=(8, 8), sample_from_anchor=False, draft_vocab_size=96),
    "dspark-mixed-own-confidence": dspark(**MIXED, confidence_with_markov=False),
    "dspark-bare": dspark(markov_rank=0, confidence_head=False, confidence_with_markov=False),
    "dflash2": dflash2(),
    "dflash2-causal-three-taps": dflash2(**CAUSAL, conv_kernel_size=3),
}
FORMATS = ["hf", "speculators"]

# As DFlash's authors write it.
FLAT = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    **{"hidden_size": 40, "intermediate_size": 72, "num_hidden_layers": 2, "vocab_size": 160},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"rms_norm_eps": 1e-5, "rope_theta": 50000, "rope_scaling": None, "sliding_window": None},
    "layer_types": ["full_attention"] * 2,
    "block_size": 4,
    "num_target_layers": 8,
    "dflash_config": {"mask_token_id": 157, "target_layer_ids": [1, 3, 4]},
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
ROPE_BY_TYPE = {
    "full_attention": {"rope_theta": 7e5, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 5e4},
}
NAMED_DFLASH2 = {"architectures": ["DFlash2DraftModel"]}
DSPARK_HEADS = {"markov_rank": 12, "markov_head_type": "vanilla", "enable_confidence_head": True}


def export(folder, config, format="hf", target=TARGET, acceptance=None, **more):
    """The job, for a drafter that is already open."""
    drafter = OpenedDrafter(config, random_weights(config), target)
    settings = ExportSettings(
        checkpoint="open", save_path=folder, format=format, export_dtype="float32", **more
    )
    with mock.patch.multiple(job, open_drafter=lambda *_: drafter, own_weights=lambda *_: []):
        job.export(settings, acceptance)
    return read_files(folder)


def nested(**changes):
    return {"dflash_config": FLAT["dflash_config"] | changes}


def published(folder, stored, like=HEADS["dflash"]):
    """Such drafters leave out the target's embedding and output layer."""
    _, tensors = export(folder / "ours", like)
    own = {name: tensor for name, tensor in tensors.items() if not name.startswith(("embed", "lm_head"))}
    return write_files(folder / "theirs", stored, own)


def by_speculators(folder, case, **changes):
    stored, tensors = read_files(PARITY / "blocks" / case)
    return write_files(
        folder, {key: value for key, value in (stored | changes).items() if value != ...}, tensors
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", HEADS)
def test_import_gives_back_what_was_exported(name, format, tmp_path, capsys):
    export(tmp_path, HEADS[name], format)
    capsys.readouterr()

    loaded, weights = load_drafter(tmp_path)

    assert loaded == HEADS[name]
    np.testing.assert_equal(weights, random_weights(loaded))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "case", ["dflash-speculators-default", "dspark-draft-vocab", "dspark-window", "dflash2"]
)
def test_a_converted_drafter_has_what_speculators_wrote(case, tmp_path, jaxdraft):
    source = PARITY / "blocks" / case
    flags = ["--target", TARGET.name, "--format", "speculators", "--export-dtype", "float32"]
    jaxdraft("export", "--checkpoint", source, "--save-path", tmp_path, *flags)
    (config, tensors), (their_config, theirs) = read_files(tmp_path), read_files(source)

    assert tensors.keys() - theirs.keys() <= {"embed_tokens.weight", "lm_head.weight"}
    np.testing.assert_equal({name: tensors[name] for name in theirs}, theirs)
    for key in ("architectures", "aux_hidden_state_layer_ids", "block_size", "sample_from_anchor"):
        assert config[key] == their_config[key]


def test_layer_ids_differ_by_one_between_the_formats(tmp_path):
    flat, _ = export(tmp_path, dflash())
    assert flat["dflash_config"] == {"block_size": 4, "mask_token_id": 157, "target_layer_ids": [1, 3, 4]}
    assert flat["dflash_config"].items() <= flat.items() and flat["num_target_layers"] == 8
    assert export(tmp_path, dflash(), "speculators")[0]["aux_hidden_state_layer_ids"] == [2, 4, 5]
    # Unlike EAGLE-3's, they are less by one on Kimi too.
    assert export(tmp_path, dspark(boundaries=(2, 30, 58)), target=KIMI)[0]["target_layer_ids"] == [1, 29, 57]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["dflash", "dspark", "dspark-window-both-ways"])
def test_the_slot_layout_is_always_written_and_only_at_the_top(name, format, tmp_path):
    stored, _ = export(tmp_path, HEADS[name], format)
    assert stored["sample_from_anchor"] is HEADS[name].sample_from_anchor
    assert json.dumps(stored).count("sample_from_anchor") == 1


def test_dflash_from_the_anchor_is_written_where_an_earlier_vllm_refuses_it(tmp_path):
    assert export(tmp_path, HEADS["dflash-from-anchor"])[0]["dflash_config"]["sample_from_anchor"] is True


@pytest.mark.parametrize(
    ("changes", "is_causal"),
    [
        ({}, False),
        (CAUSAL, True),
        (MIXED, None),
        ({"windows": (8, 8)}, False),
        ({"causal": (True, True)}, True),
    ],
)
def test_the_flat_format_says_how_a_block_attends(changes, is_causal, tmp_path):
    stored, _ = export(tmp_path, dflash(**changes))
    assert stored.get("is_causal") is is_causal and len(stored["layer_types"]) == 2
    assert load_drafter(tmp_path)[0] == dflash(**changes)


def test_speculators_format_keeps_vllm_from_making_a_block_causal(tmp_path):
    assert export(tmp_path, dflash(), "speculators")[0]["sliding_window_non_causal"] is True
    stored, _ = export(tmp_path, dspark(windows=(8, 8)), "speculators")
    assert stored["transformer_layer_config"]["is_causal"] is False
    with pytest.raises(UserError, match="no causal layer without a window"):
        export(tmp_path, dflash(causal=(True, True)), "speculators")


@pytest.mark.parametrize(
    ("title", "method", "tokens"),
    [("DFlash", "dflash", 3), ("DSpark", "dspark", 4), ("DFlash2", "dflash", 3)],
)
@pytest.mark.parametrize("acceptance", [None, Measured(1.5, [0.4, 0.1], "By hand.")])
def test_an_export_serves_the_block_that_was_trained(title, method, tokens, acceptance, tmp_path):
    name = title.lower()
    config = dataclasses.replace(HEADS[name], block_size=8)
    export(tmp_path, config, acceptance=acceptance)
    card = (tmp_path / "README.md").read_text()

    assert f"# {title} drafter for" in card and f"tags: [{name}," in card
    speculative = json.loads(re.search(r"--speculative-config '(.*)'", card)[1])
    assert speculative == {
        "method": method,
        "model": f"./{tmp_path.name}",
        "num_speculative_tokens": tokens + 4,
    }
    assert f"--speculative-algorithm {method.upper()} " in card
    assert f"--speculative-num-draft-tokens {tokens + 5}\n" in card
    stored, _ = export(tmp_path, config, "speculators", acceptance=acceptance)
    assert stored["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == tokens + 4


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({}, dflash()),
        ({"block_size": None} | nested(block_size=4), dflash()),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}, dflash()),
        (SLIDING, dflash(**MIXED)),
        (SLIDING | {"is_causal": False}, dflash(windows=(8, None))),
        (nested(causal=True), dflash(causal=(True, True))),
        (nested(causal_head=True, loss_decay_gamma=7, novelty=None), dflash(causal=(True, True))),
        ({"num_target_layers": 3}, dflash()),
        (
            {"rope_theta": None, "rope_parameters": ROPE_BY_TYPE | {"full_attention": {"rope_theta": 5e4}}},
            dflash(),
        ),
        (
            {"rope_parameters": ROPE_BY_TYPE, "layer_types": ["sliding_attention"] * 2, "sliding_window": 8},
            dflash(**CAUSAL),
        ),
        (nested(use_swa=True, swa_window_size=8), dflash(windows=(8, 8))),
        (nested(shift_label=True), dflash(sample_from_anchor=True)),
        (NAMED_DFLASH2 | nested(**DFLASH2, input_embedding_scale=1.0, output_multiplier=1), dflash2()),
        (NAMED_DFLASH2 | nested(**DFLASH2, projector_type="dflash2", causal=False), dflash2()),
        (NAMED_DFLASH2 | nested(**DFLASH2, projector_type="dflash"), dflash2()),
        (NAMED_DFLASH2 | nested(**DFLASH2) | {"model_type": "qwen3_dflash2"}, dflash2()),
        ({"model_type": "llama", "head_dim": None}, dflash(head_dim=10)),
        (
            {
                "architectures": ["Qwen3DSparkModel"],
                "dflash_config": None,
                **FLAT["dflash_config"],
                **DSPARK_HEADS,
            },
            dspark(),
        ),
        ({"architectures": ["DSparkDraftModel"]} | nested(projector_type="dspark", **DSPARK_HEADS), dspark()),
        (
            {"architectures": ["Qwen3DSparkModel"], "dspark_bonus_anchor": True, **DSPARK_HEADS},
            dspark(sample_from_anchor=False),
        ),
    ],
)
def test_published_flat_drafters_are_read(changes, wanted, tmp_path, capsys):
    folder = published(tmp_path, FLAT | changes, wanted)
    capsys.readouterr()

    config, weights = load_drafter(folder, TARGET.name)

    ends = read_target_head(TARGET.name)
    assert config == wanted and capsys.readouterr().err == ""
    np.testing.assert_equal(
        weights, random_weights(wanted) | {EMBEDDING: ends.embedding, LM_HEAD: ends.head.T}
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (NAMED_DFLASH2, "conv_kernel_size as a positive whole number"),
        (NAMED_DFLASH2 | nested(**DFLASH2), "lacks .*predecessor_codebook"),
        (NAMED_DFLASH2 | nested(**DFLASH2, input_embedding_scale=8.0), "input_embedding_scale to 8.0"),
        (NAMED_DFLASH2 | nested(**DFLASH2, output_multiplier=0.2), "output_multiplier to 0.2"),
        (NAMED_DFLASH2 | nested(**DFLASH2, final_logit_softcapping=30), "final_logit_softcapping to 30"),
        (nested(**DFLASH2), "has DFlash2's conv_kernel_size. .* name it DFlash2DraftModel"),
        ({"architectures": ["K3DSparkModel"]}, "block drafter with MLA"),
        (nested(attention_mode="mla"), "block drafter with MLA"),
        (nested(projector_type="domino"), "projector_type 'domino'"),
        ({"architectures": ["Gemma4DSparkModel"]}, "names Gemma4DSparkModel"),
        ({"architectures": ["DSparkDraftModel"], "model_type": "deepseek_v4"}, "of the type deepseek_v4"),
        ({"architectures": ["Qwen3DSparkModel"], "markov_head_type": "rnn"}, "markov_head_type to 'rnn'"),
        ({"is_neox_style": False}, "is_neox_style to False"),
        (nested(attention_value_scale=0.6), "attention_value_scale to 0.6"),
        (nested(block_size=8), "block_size as 4, and as 8 under dflash_config"),
        ({"is_causal": True} | nested(causal=False), "is_causal and causal contradict"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}, "target_layer_ids and eagle_aux.* contradict"),
        (nested(target_layer_ids=None), "does not give target_layer_ids"),
        (nested(target_layer_ids=[1, 3, 8]), "does not fit this target"),
        (nested(target_layer_ids=[1, 3]), "does not fit the 2 boundaries"),
        (nested(mask_token_id=None), "mask_token_id as a whole number"),
        (nested(mask_token_id=160), "has the mask token 160"),
        ({"is_causal": "false"}, "is_causal as true or false"),
        ({"dflash_config": [1]}, "dflash_config as an object"),
        ({"block_size": 1}, "drafts no token"),
        (nested(gate=True, scale=0), "has gate, scale under dflash_config"),
        ({"dspark_config": {"window_size": 8}}, "has window_size under dspark_config"),
        ({"num_target_layers": 36}, "num_target_layers as 36, and .* has 8 layers"),
        (SLIDING | {"rope_parameters": ROPE_BY_TYPE}, "RoPE's settings by layer type"),
        ({"rope_parameters": ROPE_BY_TYPE}, "partial_rotary_factor to 0.5"),
        ({"architectures": ["Qwen3DFlashDraftModel"]}, "write its usual name .* DFlashDraftModel"),
        ({"architectures": ["Qwen3DSparkModel"], **DSPARK_HEADS}, "lacks .*markov_w1.weight"),
    ],
)
def test_a_flat_drafter_that_would_be_misread_is_refused(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_drafter(published(tmp_path, FLAT | changes), TARGET.name)


@pytest.mark.parametrize("value", ["x", -1, 1.5, [[]], {"a": 1}, True])
@pytest.mark.parametrize("format", FORMATS)
def test_no_value_of_a_wrong_type_gives_a_traceback(format, value, tmp_path):
    config = dspark(**MIXED)
    stored, tensors = export(tmp_path / "ours", config, format)
    del stored["jaxdraft"]
    folder, loaded = write_files(tmp_path / "theirs", stored, tensors), []
    for key in [*stored, "use_swa", "swa_window_size", "attention_mode", "projector_type", "dspark_config"]:
        (folder / "config.json").write_text(json.dumps(stored | {key: value}))
        with contextlib.suppress(UserError):
            loaded.append(load_drafter(folder, TARGET.name)[0])
    assert {(head.block_size, head.boundaries, head.mask_token_id) for head in loaded} == {
        (4, (2, 4, 5), 157)
    }


def test_boundaries_may_be_given_but_not_contradicted(tmp_path):
    assert (
        load_drafter(published(tmp_path, FLAT | nested(target_layer_ids=None)), TARGET.name, (2, 4, 5))[0]
        == dflash()
    )
    with pytest.raises(UserError, match=r"is for boundaries \[2, 4, 5\], not \[1, 3, 4\]"):
        load_drafter(published(tmp_path, FLAT), TARGET.name, (1, 3, 4))


def test_a_mask_embedding_of_its_own_is_refused(tmp_path):
    (published(tmp_path, FLAT) / "mask_embedding.pt").touch()
    with pytest.raises(UserError, match=r"has a mask_embedding\.pt"):
        load_drafter(tmp_path / "theirs", TARGET.name)


def test_an_output_layer_of_its_own_gets_a_warning(tmp_path, capsys):
    _, tensors = read_files(published(tmp_path, FLAT))
    for scale, warned in ((1, False), (1.1, True)):
        write_files(
            tmp_path / "theirs",
            FLAT,
            tensors | {"lm_head.weight": read_target_head(TARGET.name).head * scale},
        )
        load_drafter(tmp_path / "theirs", TARGET.name)
        assert ("The output layer in" in capsys.readouterr().err) is warned


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("dspark", {"sample_from_anchor": ...}, "sample_from_anchor, which vLLM then takes as false"),
        ("dflash-speculators-default", {"sliding_window_non_causal": ...}, "vLLM then takes as true"),
        ("dflash2", {"speculators_model_type": "dflash"}, "has DFlash2's conv_kernel_size"),
        ("dspark", {"enable_confidence_head": False}, "holds the unknown confidence_head"),
    ],
)
def test_a_drafter_of_speculators_that_would_be_misread_is_refused(case, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_drafter(by_speculators(tmp_path, case, **changes), TARGET.name)


@pytest.mark.parametrize(
    ("case", "both_ways", "causal", "warned"),
    [
        ("dflash", False, (False, False), True),
        ("dflash", True, (False, False), False),
        ("dflash-speculators-default", False, (True,) * 5, False),
        ("dflash2-speculators-default", ..., (False,) * 5, False),
        ("dspark-window", False, (True, False), False),
        ("dspark-window", True, (False, False), True),
    ],
)
def test_speculators_drafters_attend_as_they_were_trained(case, both_ways, causal, warned, tmp_path, capsys):
    folder = by_speculators(tmp_path, case, sliding_window_non_causal=both_ways)
    assert load_drafter(folder, TARGET.name)[0].causal == causal
    assert ("vLLM would not give" in capsys.readouterr().err) is warned


def test_the_torch_module_gives_our_logits(tmp_path):
    torch, (sample,) = peer("torch"), parity.random_examples([20])
    inputs = {}
    for name, config in HEADS.items():
        export(tmp_path / name, config, torch_module=True)
        states = np.random.default_rng(0).standard_normal((20, len(config.boundaries), 40), np.float32)
        inputs[name] = {"token_ids": sample.token_ids, "aux_states": states}
        np.savez(tmp_path / name / "inputs.npz", **inputs[name])

    torch(*(tmp_path / name for name in HEADS))

    for name, config in HEADS.items():
        weights, found = random_weights(config), np.load(tmp_path / name / "outputs.npz")
        assert found["draft_ids"].tolist() == weights[DRAFT_IDS].tolist()
        wanted = jax.jit(lambda weights, sample, config=config: BlockDrafter.build(config, weights)(**sample))
        np.testing.assert_allclose(found["logits"], wanted(weights, inputs[name]), atol=1e-4)
