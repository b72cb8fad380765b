"""Writing a block drafter's config.json, with all settings spelled out so that no default applies."""

from typing import Any

from jaxdraft.drafters.blocks.config import BlockConfig, DSparkConfig
from jaxdraft.drafters.serving import ExportFormat
from jaxdraft.drafters.write_json import layer_json, shared_json, speculators_json
from jaxdraft.models.architecture import TargetConfig


def drafter_config_json(
    config: BlockConfig, target: TargetConfig, format: ExportFormat, dtype: str
) -> dict[str, Any]:
    config.require_exportable(format)
    # Without layer_types, SGLang does not read is_causal.
    layer = {"model_type": "qwen3", "layer_types": ["full_attention"] * config.num_layers}
    layer |= layer_json(config, target)
    block = {"block_size": config.block_size, "mask_token_id": config.mask_token_id}
    own = (
        _flat(config, target, layer, block) | {"torch_dtype": dtype}
        if format == "hf"
        else _for_speculators(config, target, layer)
    )
    heads = _heads(config) if isinstance(config, DSparkConfig) else {}
    return (
        own | block | {"sample_from_anchor": config.sample_from_anchor} | heads | shared_json(config, dtype)
    )


def _flat(
    config: BlockConfig, target: TargetConfig, layer: dict[str, Any], block: dict[str, int]
) -> dict[str, Any]:
    ids = {"target_layer_ids": [boundary - 1 for boundary in config.boundaries]}
    dspark = isinstance(config, DSparkConfig)
    # vLLM 0.32 refuses what has this in dflash_config. That is wrong for DSpark, but it would misread DFlash.
    anchor = {"sample_from_anchor": True} if config.sample_from_anchor and not dspark else {}
    return {
        "architectures": ["Qwen3DSparkModel" if dspark else "DFlashDraftModel"],
        **layer,
        # Without the key, the layers that have a window are causal and the others are not.
        **({"is_causal": config.causal[0]} if len(set(config.causal)) == 1 else {}),
        **ids,
        "num_target_layers": target.num_layers,
        "dflash_config": block | ids | anchor,
    }


def _for_speculators(config: BlockConfig, target: TargetConfig, layer: dict[str, Any]) -> dict[str, Any]:
    both_ways = not any(config.causal)
    if both_ways:  # For DSpark, vLLM reads this key and not the flag.
        layer = layer | {"is_causal": False}
    return {
        "architectures": ["DSparkDraftModel" if isinstance(config, DSparkConfig) else "DFlashDraftModel"],
        **speculators_json(config, target, layer, config.guesses),
        "aux_hidden_state_layer_ids": list(config.boundaries),
        # Also without any window: for DFlash, vLLM applies the flag to every layer.
        "sliding_window_non_causal": both_ways,
    }


def _heads(config: BlockConfig) -> dict[str, Any]:
    return {
        "markov_rank": config.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": config.confidence_head,
        "confidence_head_with_markov": config.confidence_with_markov,
    }
