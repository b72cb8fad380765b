"""Each family's default drafter is one that both engines read rightly."""

import dataclasses
import json

import pytest

from jaxdraft.config.drafter import HeadSettings
from jaxdraft.drafters.families import family_of, new_drafter
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig, bundled_target
from tests.support import tiny
from tests.support.paths import ROOT

FAMILIES = ("eagle3", "dflash", "dspark", "dflash2")
REAL = ROOT.parent / "shared" / "models" / "configs"
KIMI = bundled_target("moonshotai/Kimi-K2.5")
# What no drafter can mend: the engine's code for the target hands out no states to these families.
UNTAPPED = {
    "DeciLMForCausalLM": (["vLLM", "SGLang"], FAMILIES),
    "NemotronHForCausalLM": (["SGLang"], ("eagle3",)),
    "MiniMaxM2ForCausalLM": (["SGLang"], ("dflash", "dspark", "dflash2")),
    "DeepseekV4ForCausalLM": (["SGLang"], ("dflash", "dflash2")),
}
# Here the engines disagree, and training follows vLLM.
MISREAD = {
    ("Gemma4ForConditionalGeneration", "dspark"): [
        "SGLang would silently scale the embedding, as Gemma 4 does. "
        "Training and vLLM take it as it is stored."
    ]
}


def target_with(**changes):
    return TargetConfig.from_dict(tiny.CONFIG | {"max_position_embeddings": 8192} | changes, "target")


def drafter_for(target, manifest=None, **settings):
    return new_drafter(HeadSettings(**settings), target, target.boundaries(), target.vocab_size, manifest)


def warnings(config, target):
    return family_of(config).serving(config, target, "drafter", 3).warnings()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("path", sorted(REAL.glob("*/config.json")), ids=lambda path: path.parent.name)
def test_real_targets(path, family):
    target = TargetConfig.from_dict(json.loads(path.read_text()), "target")
    config = drafter_for(target, speculator_type=family)
    engines, families = UNTAPPED.get(target.architectures[0], ([], ()))
    untapped = [f"{engine} would not start" for engine in engines if family in families]
    misread = MISREAD.get((target.architectures[0], family), [])
    assert [warning.partition(":")[0] for warning in warnings(config, target)] == untapped + misread
    assert config.layer.head_dim in (64, 128, 256, 512)


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({"model_type": "mistral", "sliding_window": 64}, 64),
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "phi3", "sliding_window": 2047}, 2047),
        ({"model_type": "phi3", "sliding_window": 262144}, None),
        ({"layer_types": ["sliding_attention"] * 8, "sliding_window": 64}, 64),
        ({"layer_types": ["sliding_attention", "full_attention"] * 4, "sliding_window": 64}, None),
        ({"model_type": "gemma3_text", "sliding_window": 64}, None),
        ({"model_type": "qwen2", "sliding_window": 64}, None),
        (
            {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True, "max_window_layers": 0},
            64,
        ),
        ({"model_type": "qwen3_moe", "sliding_window": 64, "use_sliding_window": False}, None),
        ({"model_type": "qwen3_moe", "sliding_window": 64, "use_sliding_window": True}, 64),
    ],
)
def test_a_drafter_has_a_window_wherever_vllm_would_give_it_the_targets(changes, window):
    target = target_with(**changes)
    assert drafter_for(target).windows == (window,)
    assert not any(warnings(drafter_for(target, speculator_type=family), target) for family in FAMILIES)
    assert bool(warnings(drafter_for(target, sliding_window=0), target)) is bool(window)


@pytest.mark.parametrize(
    ("target", "earlier"),
    [
        (target_with(model_type="mistral"), {"sliding_window": 0}),
        (KIMI, {"head_dim": 112}),
        (KIMI, {"head_dim": 112, "speculator_type": "dspark"}),
    ],
)
def test_a_run_keeps_the_shape_that_an_earlier_release_gave_it(target, earlier):
    begun, family = drafter_for(target, **earlier), earlier.get("speculator_type")
    manifest = {"family": begun.family, "drafter": dataclasses.asdict(begun)}
    assert drafter_for(target, manifest, speculator_type=family) == begun
    assert drafter_for(target, speculator_type=family) != begun


def test_a_shape_that_no_engine_would_serve_is_refused_unless_a_run_has_begun_with_it():
    with pytest.raises(UserError, match=r"No engine would serve(.|\n)*--no-norm-before-fc"):
        drafter_for(KIMI, draft_arch="mla", norm_before_fc=True)
    begun = dataclasses.replace(drafter_for(KIMI, draft_arch="mla"), norm_before_fc=True, fc_norm=False)
    assert (
        drafter_for(KIMI, {"drafter": dataclasses.asdict(begun)}, draft_arch="mla", norm_before_fc=True)
        == begun
    )


@pytest.mark.parametrize("key", ["num_hidden_layers", "max_position_embeddings"])
def test_a_key_that_a_target_spells_otherwise_is_to_be_added(key):
    with pytest.raises(UserError, match=f"must give {key} .* add this key in a local copy"):
        target_with(**{key: None})
