"""Writing a drafter's config.json, with every setting spelled out so that no reader's default applies."""

from typing import Any

from jaxdraft.drafters.eagle3.config import NORM_FLAGS, Eagle3Config
from jaxdraft.drafters.eagle3.layer_ids import LAYER_IDS, sglang_ids
from jaxdraft.drafters.serving import ExportFormat
from jaxdraft.drafters.write_json import layer_json, shared_json, speculators_json
from jaxdraft.models.architecture import LayerConfig, TargetConfig


def drafter_config_json(
    config: Eagle3Config, target: TargetConfig, format: ExportFormat, dtype: str, num_draft_tokens: int
) -> dict[str, Any]:
    config.require_exportable(format)
    flags = {flag: getattr(config, flag) for flag in NORM_FLAGS}
    shared = {LAYER_IDS: list(config.boundaries)} | flags | shared_json(config, dtype)
    architecture, model_type = _kind(config.layer)
    layer = {"model_type": model_type} | layer_json(config, target)
    if format == "hf":
        for_sglang = {LAYER_IDS: sglang_ids(config.boundaries, target), "use_aux_hidden_state": True}
        rest = {"eagle_config": for_sglang, "torch_dtype": dtype}
        return {"architectures": [architecture]} | layer | shared | rest
    return (
        {"architectures": ["Eagle3DraftModel"]}
        | speculators_json(config, target, layer, num_draft_tokens)
        | shared
    )


def _kind(layer: LayerConfig) -> tuple[str, str]:
    if layer.latent:
        # vLLM would take a drafter of type deepseek_v3 for the target's own multi-token head.
        return "Eagle3DeepseekV2ForCausalLM", "deepseek_v2"
    return ("Eagle3Qwen3ForCausalLM", "qwen3") if layer.qk_norm else ("LlamaForCausalLMEagle3", "llama")
