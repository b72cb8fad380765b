from dataclasses import replace

import pytest

from jaxdraft.drafters.eagle3.family import EAGLE3
from tests.support.heads import KIMI, LATENT, LINEAR, LLAMA3, TARGET, YARN, head

MISTRAL = replace(TARGET, windows=(64,) * 8)


def serving_warnings(config, target, format="hf"):
    return EAGLE3.serving(config, target, "drafter", 3).warnings(format)


@pytest.mark.parametrize(
    ("target", "changes"),
    [
        (TARGET, {}),
        (TARGET, {"fc_norm": True, "norm_before_fc": True, "norm_output": True, "rope": LLAMA3}),
        (TARGET, {"windows": (None, None), "boundaries": (0, 1, 2, 7), "rope": replace(YARN, mscale=0.7)}),
        (MISTRAL, {"windows": (8,)}),
        (KIMI, {"boundaries": (2, 30, 61), "rope": YARN}),
        (KIMI, {"latent": LATENT, "rope": YARN, "fc_norm": True, "norm_output": True}),
        (KIMI, {"latent": LATENT, "rope": replace(YARN, mscale=None, mscale_all_dim=None)}),
    ],
)
def test_heads_that_both_engines_serve_have_no_warning(target, changes):
    assert serving_warnings(head(**changes), target) == []


@pytest.mark.parametrize(
    ("target", "changes", "start"),
    [
        (TARGET, {"norm_before_residual": True}, "SGLang would silently ignore norm_before_residual"),
        (TARGET, {"qk_norm": True}, "SGLang would refuse a Qwen3"),
        (TARGET, {"qkv_bias": True}, "SGLang would silently drop"),
        (TARGET, {"boundaries": (2, 4, 8)}, "SGLang would not tap boundary 8"),
        (TARGET, {"boundaries": (4,)}, "SGLang would silently skip fc"),
        (
            TARGET,
            {"rope": replace(YARN, attention_factor=1.3)},
            "SGLang would silently scale YaRN's rotation by 1,",
        ),
        (TARGET, {"num_heads": 6}, "vLLM and SGLang would refuse 6 attention heads"),
        (MISTRAL, {}, "vLLM would silently apply the target's sliding window"),
        (KIMI, {"boundaries": (0, 30, 58)}, "vLLM would crash on boundary 0"),
        (replace(TARGET, architectures=("NemotronHForCausalLM",)), {}, "SGLang would not start"),
        (replace(TARGET, architectures=("Glm4MoeForCausalLM",)), {}, "vLLM would not start"),
        (replace(TARGET, architectures=("Qwen2MoeForCausalLM",)), {}, "vLLM 0.32 would not start"),
        (KIMI, {"boundaries": (1, 29, 57)}, "SGLang would silently tap boundaries [2, 30, 58]"),
    ],
)
def test_each_misreading_is_named(target, changes, start):
    (warning,) = serving_warnings(head(**changes), target)
    assert warning.startswith(start)


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({"norm_before_fc": True}, "vLLM and SGLang would not apply norm_before_fc"),
        ({"windows": (8,)}, "vLLM and SGLang would silently ignore an MLA drafter's sliding window"),
        ({"windows": (None, None)}, "SGLang would refuse an MLA drafter of several layers"),
        (
            {"latent": replace(LATENT, q_lora_rank=None)},
            "SGLang would refuse an MLA drafter without q_lora_rank",
        ),
        ({"rope": LINEAR}, "vLLM and SGLang would take an MLA drafter's linear RoPE scaling for YaRN"),
        ({"rope": replace(YARN, truncate=False)}, "vLLM and SGLang would silently ignore YaRN's truncate"),
        ({"rope": replace(YARN, mscale=None)}, "vLLM and SGLang would silently scale YaRN's rotation by 1,"),
        ({"rope": replace(YARN, attention_factor=1.0)}, "vLLM would silently leave mscale_all_dim out"),
    ],
)
def test_each_misreading_of_an_mla_head_is_named(changes, start):
    (warning,) = serving_warnings(head(**{"latent": LATENT} | changes), KIMI)
    assert warning.startswith(start)


def test_no_engine_serves_layers_with_different_windows():
    vllm, sglang = serving_warnings(head(windows=(8, None)), TARGET)
    assert vllm.startswith("vLLM would refuse") and sglang.startswith("SGLang would silently")


def test_sglang_is_given_the_window_by_a_flag():
    served = EAGLE3.serving(head(windows=(8,)), TARGET, "drafter", 3)
    assert served.commands()["SGLang"].endswith("--speculative-draft-window-size 7")
    assert "--speculative-draft-window-size 7" in served.remarks()[0] and not served.remarks("speculators")


@pytest.mark.parametrize("name", ["Exaone", "Gemma", "GraniteMoe", "Olmoe", "Qwen2Moe"])
def test_a_target_that_only_a_later_vllm_taps_gets_a_command_that_says_so(name):
    served = EAGLE3.serving(head(), replace(TARGET, architectures=(f"{name}ForCausalLM",)), "drafter", 3)
    assert served.commands()["vLLM"].startswith("# This needs vLLM 0.36.\nvllm serve")


def test_only_the_formats_readers_are_named():
    config = head(norm_before_residual=True, norm_before_fc=True, fc_norm=True, windows=(8,))

    (warning,) = serving_warnings(config, TARGET, "speculators")
    assert warning.startswith("speculators would refuse norm_before_fc together with fc_norm")
