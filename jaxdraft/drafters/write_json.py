"""The parts of a drafter's config.json that every family writes alike."""

import dataclasses
from typing import Any

from jaxdraft.drafters.config import DrafterConfig
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.ops.rope import Rope


def shared_json(config: DrafterConfig, dtype: str) -> dict[str, Any]:
    """At the top in both formats."""
    return {
        "draft_vocab_size": config.draft_vocab_size,
        "target_hidden_size": config.target_hidden_size,
        "tie_word_embeddings": False,
        "dtype": dtype,
    }


def speculators_json(
    config: DrafterConfig, target: TargetConfig, layer: dict[str, Any], draft_tokens: int
) -> dict[str, Any]:
    return {
        "speculators_model_type": config.family,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": config.family,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_tokens}],
            # speculators opens this, so it is the one place where an export may have a local path.
            "verifier": {"architectures": list(target.architectures), "name_or_path": target.name},
        },
        "transformer_layer_config": layer,
    }


def layer_json(config: DrafterConfig, target: TargetConfig) -> dict[str, Any]:
    layer = config.layer
    return {
        "hidden_size": layer.hidden_size,
        "intermediate_size": layer.intermediate_size,
        "hidden_act": "silu",
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": layer.num_heads,
        "num_key_value_heads": layer.key_shape[0],
        **(dataclasses.asdict(layer.latent) if layer.latent else {"head_dim": layer.head_dim}),
        "attention_bias": layer.qkv_bias,
        "mlp_bias": layer.mlp_bias,
        "rms_norm_eps": layer.rms_norm_eps,
        **_rope(layer.rope),
        **_windows(config.windows),
        # Engines stop drafting at this length, or refuse to serve a longer context.
        "max_position_embeddings": target.max_positions,
        "num_aux_hidden_states": len(config.boundaries),
        "vocab_size": config.vocab_size,
        "bos_token_id": target.bos_token_id,
        "eos_token_id": next(iter(target.eos_token_ids), None),
        "tie_word_embeddings": False,
    }


def _rope(rope: Rope) -> dict[str, Any]:
    """transformers 5 treats `rope_scaling` as a second name of `rope_parameters`, so both must be equal."""
    parameters = {key: value for key, value in dataclasses.asdict(rope).items() if value is not None}
    both = {"rope_parameters": parameters, "rope_theta": rope.rope_theta}
    return both if rope.rope_type == "default" else both | {"rope_scaling": parameters}


def _windows(windows: tuple[int | None, ...]) -> dict[str, Any]:
    sizes = sorted({window for window in windows if window})
    if not sizes:
        return {}
    if len(sizes) > 1:
        raise UserError(f"A drafter's config holds one sliding window, and this head has {sizes}.")
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    return {"layer_types": kinds, "sliding_window": sizes[0], "use_sliding_window": True}
