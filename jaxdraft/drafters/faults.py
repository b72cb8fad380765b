"""Where vLLM 0.32 and 0.36, and SGLang 1.0.1, would misread or refuse a drafter of any family."""

import math
from collections.abc import Iterator

from jaxdraft.drafters.commands import OLD_VLLM, SGLANG, VLLM, untapped_in_vllm, without_taps
from jaxdraft.drafters.config import DrafterConfig
from jaxdraft.drafters.serving import SPECULATORS, Fault
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.ops.rope import Rope

# The targets that SGLang runs with its DeepSeek code, by how their architecture's name starts.
_DEEPSEEK_FAMILY = ("DeepseekV2", "DeepseekV3", "KimiK25", "Glm4MoeLite", "GlmMoeDsa", "MistralLarge")


def is_deepseek(target: TargetConfig) -> bool:
    if target.architectures:
        return target.architectures[0].startswith(_DEEPSEEK_FAMILY)
    return target.model_type.startswith(("deepseek_v2", "deepseek_v3", "kimi_k2"))


def common_faults(config: DrafterConfig, target: TargetConfig) -> Iterator[Fault]:
    for problem in untapped_in_vllm(target, config.boundaries):
        yield Fault((VLLM,), problem)
    for problem in without_taps(OLD_VLLM, target):
        yield Fault((OLD_VLLM,), problem)
    taps_last = is_deepseek(target) or target.model_type == "gpt_oss"
    if config.boundaries[-1] == target.num_layers and not taps_last:
        yield Fault(
            (SGLANG,),
            f"not tap boundary {target.num_layers}, this target's last. End --target-layer-ids below it.",
        )
    if config.layer.hidden_size != config.target_hidden_size:
        yield Fault((SPECULATORS,), "refuse a head whose hidden size is not the target's.")
    if (window := target.shared_window) and not all(config.windows) and not config.layer.latent:
        yield Fault((VLLM,), f"silently apply the target's sliding window. Train with a window of {window}.")
    rope = config.layer.rope
    both_given = rope.mscale is not None and rope.mscale_all_dim is not None
    amplitude = deepseek_amplitude(rope) if both_given else rope.yarn_gain(1)
    if not config.layer.latent and not math.isclose(amplitude, rope.amplitude):
        yield Fault((SGLANG,), amplitude_problem(amplitude, rope))


def deepseek_amplitude(rope: Rope) -> float:
    return rope.yarn_gain(1 if rope.mscale is None else rope.mscale) / rope.yarn_gain(
        rope.mscale_all_dim or 0
    )


def amplitude_problem(amplitude: float, rope: Rope) -> str:
    return (
        f"silently scale YaRN's rotation by {amplitude:.4g}, where training has {rope.amplitude:.4g}. "
        "Give the scale as both mscale and mscale_all_dim, without attention_factor."
    )
