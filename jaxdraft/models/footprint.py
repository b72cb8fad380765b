"""What a target's config says of its layers and experts, and so of the memory that it takes in an engine."""

import json
import re
from typing import Any

_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_FOUR_BITS = re.compile(r'bits": 4|fp4|4bit": true', re.IGNORECASE)
_NARROW_CACHE = re.compile(r'"kv_cache_(scheme|quant_algo)": ["{]')


def expert_width(config: dict[str, Any]) -> int:
    """Of one expert's MLP, or 0 if there are no experts."""
    return _count(config, "moe_intermediate_size", "intermediate_size") if _count(config, *_EXPERTS) else 0


def cached_layers(config: dict[str, Any]) -> int:
    """Those whose cache grows with the context."""
    kinds = config.get("layer_types") or config.get("layers_block_type")
    if not isinstance(kinds, list):
        return config["num_hidden_layers"]
    return sum(kind not in ("sliding_attention", "linear_attention", "mamba", "moe", "mlp") for kind in kinds)


def has_fp8_cache(config: dict[str, Any]) -> bool:
    return bool(_NARROW_CACHE.search(json.dumps(config.get("quantization_config"))))


def weight_bytes(config: dict[str, Any], attention_width: int) -> int:
    """An estimate. `attention_width` is that of a layer's four projections together."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    experts = _count(config, *_EXPERTS) + _count(config, "n_shared_experts")
    expert_layers = layers - _count(config, "first_k_dense_replace") if experts else 0
    dense_layers, attending, matrices = layers - expert_layers, layers, 3
    if isinstance(kinds := config.get("layers_block_type"), list) and "moe" in kinds:
        # Nemotron-H: a layer is a mixer or an MLP, never both, and its MLPs have no gate.
        expert_layers, dense_layers, matrices = kinds.count("moe"), 0, 2
        attending = layers - expert_layers
    expert = (_count(config, "moe_latent_size") or hidden) * expert_width(config)
    mlps = matrices * (expert_layers * experts * expert + dense_layers * hidden * config["intermediate_size"])
    quantization = config.get("quantization_config")
    # Four bits come with a scale for each few weights, and among experts they leave the attention as it is.
    each = 2 if not quantization else 4.5 / 8 if _FOUR_BITS.search(json.dumps(quantization)) else 1
    attention = attending * hidden * attention_width * (2 if experts and each < 1 else each)
    return round(mlps * each + attention + 2 * 2 * config["vocab_size"] * hidden)


def _count(config: dict[str, Any], *keys: str) -> int:
    """The first of these settings that is given. Some configs give one for each layer."""
    for value in map(config.get, keys):
        first = value[0] if value and isinstance(value, list) else value
        if type(first) is int and first > 0:
            return first
    return 0
