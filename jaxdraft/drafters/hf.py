"""What the config.json of every family's drafters holds, in speculators' format or a flat one.

The parts of a drafter's config.json that every family writes alike.

Between our weights and the tensors of an engine's file, as far as all families agree.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxdraft import console
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, LM_HEAD, DrafterConfig, HostWeights
from jaxdraft.drafters.engines import STAMP, STAMP_VERSION
from jaxdraft.errors import UserError
from jaxdraft.hub import CONFIG
from jaxdraft.models.architecture import LayerConfig, TargetConfig, read_windows, size, well_typed
from jaxdraft.models.teacher import check_weight
from jaxdraft.ops.rope import Rope
from jaxdraft.storage.vocabulary import draft_ids_from_maps, maps_of

# Settings that change what a head computes, each with the one value that jaxdraft computes.
_FIXED = {
    "hidden_act": "silu",
    "logit_scale": 1.0,
    "partial_rotary_factor": 1.0,
    "rope_interleave": True,
    "attn_factor": 1.0,
    "extrapolation_factor": 1.0,
    "apply_yarn_scaling": True,
    "quantization_config": None,
    "use_aux_hidden_state": True,
}
_OBJECTS = (
    "transformer_layer_config",
    "speculators_config",
    "eagle_config",
    "dflash_config",
    "dspark_config",
    STAMP,
)
_LAYER_OBJECTS = ("rope_parameters", "rope_scaling")


def is_speculators(stored: dict[str, Any]) -> bool:
    return "speculators_model_type" in stored or "transformer_layer_config" in stored


def require_readable(stored: dict[str, Any], source: str) -> None:
    _require_objects(stored, _OBJECTS, source)
    if (stored.get(STAMP) or {}).get("version", STAMP_VERSION) != STAMP_VERSION:
        raise UserError(f"{source} was written by a later jaxdraft. Upgrade jaxdraft.")


def read_shape(
    flat: dict[str, Any],
    nested: dict[str, Any],
    fixed: Mapping[str, object],
    target: TargetConfig,
    source: str,
) -> dict[str, Any]:
    """A `DrafterConfig`'s fields, but for its boundaries. `fixed` has the family's own fixed settings."""
    _require_objects(flat, _LAYER_OBJECTS, source)
    windows = _read_windows(flat, source)
    flat = flat | {key: _for_all_layers(flat.get(key), windows, source) for key in _LAYER_OBJECTS}
    for settings in (flat, nested, *(flat.get(key) or {} for key in _LAYER_OBJECTS)):
        for key, value in {**_FIXED, **fixed}.items():
            if settings.get(key) not in (None, value):
                raise UserError(f"{source} sets {key} to {settings[key]!r}. jaxdraft has no such head.")
    with well_typed(source):
        layer = LayerConfig.from_dict(flat, source)
    vocab_size = size(flat, "vocab_size", source)
    sizes = {"target_hidden_size": layer.hidden_size, "draft_vocab_size": vocab_size}
    sizes |= {key: size(flat, key, source) for key in sizes if flat.get(key) is not None}
    target.require_sizes(sizes["target_hidden_size"], vocab_size, source)
    return {"layer": layer, "windows": windows, "vocab_size": vocab_size, **sizes}


def read_ids(place: dict[str, Any], key: str, source: str) -> tuple[int, ...]:
    ids = place.get(key) or []
    if not isinstance(ids, list) or any(type(number) is not int for number in ids):
        raise UserError(f"{source} must give {key} as a list of whole numbers, not {ids!r}.")
    return tuple(ids)


def require_recorded(chosen: tuple[int, ...], readings: list[tuple[int, ...]], source: str) -> None:
    """`readings` are what the config's layer ids can mean, if it has any."""
    if readings and chosen not in readings:
        raise UserError(
            f"{source} is for boundaries {list(readings[0])}, not {list(chosen)}. "
            "Use features of those boundaries, and leave --target-layer-ids out or give it those."
        )


def fitting_boundaries(recorded: tuple[int, ...], target: TargetConfig, source: str) -> tuple[int, ...]:
    try:
        return target.boundaries(recorded)
    except UserError as error:
        raise UserError(f"{source} does not fit this target. {error}") from None


def read_flag(key: str, value: object, source: str) -> bool | None:
    if not isinstance(value, bool | None):
        raise UserError(f"{source} must give {key} as true or false, not {value!r}.")
    return value


def _require_objects(config: dict[str, Any], keys: tuple[str, ...], source: str) -> None:
    for key in keys:
        if not isinstance(config.get(key), dict | None):
            raise UserError(f"{source} must give {key} as an object, not {config[key]!r}.")


def _for_all_layers(rope: dict[str, Any] | None, windows: tuple[int | None, ...], source: str) -> Any:
    """RoPE's settings may be nested by the type of a layer."""
    if not rope or not any(isinstance(value, dict) for value in rope.values()):
        return rope
    first, *others = (rope.get("sliding_attention" if window else "full_attention") for window in windows)
    if not isinstance(first, dict) or any(other != first for other in others):
        raise UserError(
            f"{source} gives RoPE's settings by layer type, and no one entry covers all of its layers. "
            "jaxdraft has one RoPE for all. If it was trained with one, give only that, in a local copy."
        )
    return first


def _read_windows(flat: dict[str, Any], source: str) -> tuple[int | None, ...]:
    kinds = flat.get("layer_types") or []
    if not isinstance(kinds, list) or any(k not in ("full_attention", "sliding_attention") for k in kinds):
        raise UserError(f"{source} must list full_attention or sliding_attention in layer_types: {kinds!r}.")
    if "sliding_attention" in kinds:
        size(flat, "sliding_window", source)
    windows = read_windows(flat, source)
    if not kinds and not any(windows) and flat.get("sliding_window") and flat.get("use_sliding_window", True):
        console.warn(
            f"{source} has a sliding_window but no layer_types. Taking full attention, as the engines do. "
            'If the drafter was trained with the window, add "layer_types": ["sliding_attention"].'
        )
    return windows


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


Shapes = Mapping[str, tuple[int, ...]]

_LEAVES = {"kernel": "weight", "scale": "weight", "embedding": "weight", "bias": "bias"}

# Other spellings of a name's start that published drafters use, in the order that they are undone.
ALIASES = {"model.": "", "midlayer.": "layers.0."}

# What trainers save beside a drafter, and no engine computes with.
_UNUSED = ("verifier_lm_head.weight", "verifier_norm.weight", "rotary_emb.inv_freq")


def torch_names(shapes: Shapes) -> dict[str, str]:
    """From our name of each weight to PyTorch's. The draft ids are no weight: they become `d2t` and `t2d`."""
    parts = {name: name.rpartition(".") for name in shapes if name != DRAFT_IDS}
    return {name: f"{module}.{_LEAVES[leaf]}" for name, (module, _, leaf) in parts.items()}


def is_transposed(name: str) -> bool:
    """Our kernels are [in, out], and PyTorch's [out, in]."""
    return name.endswith(".kernel")


def with_torch_names(weights: Mapping[str, ArrayLike], config: DrafterConfig, shapes: Shapes) -> HostWeights:
    tensors = {
        stored: np.asarray(weights[name]).T if is_transposed(name) else np.asarray(weights[name])
        for name, stored in torch_names(shapes).items()
    }
    # With the whole vocabulary vLLM has no place for a map, and fails on one.
    if config.draft_vocab_size < config.vocab_size:
        tensors["d2t"], tensors["t2d"] = maps_of(np.asarray(weights[DRAFT_IDS]), config.vocab_size)
    return tensors


def without_aliases(stored: HostWeights, aliases: Mapping[str, str], source: str | Path) -> HostWeights:
    tensors: HostWeights = {}
    for stored_name, tensor in stored.items():
        name = stored_name
        for alias, start in aliases.items():
            if name.startswith(alias):
                name = start + name.removeprefix(alias)
        if name in tensors:
            raise UserError(f"{source} holds {name} twice, under two spellings. Keep one.")
        if not name.endswith(_UNUSED):
            tensors[name] = tensor
    return tensors


def take_draft_ids(tensors: HostWeights, config: DrafterConfig, source: str | Path) -> np.ndarray:
    d2t, t2d = tensors.pop("d2t", None), tensors.pop("t2d", None)
    # Some trainers start both maps as zeros, and never fill one that they do not need. Engines read only d2t.
    if config.draft_vocab_size == config.vocab_size:
        d2t, t2d = d2t if _is_filled(d2t) else None, None
    elif _is_filled(d2t) and not _is_filled(t2d):
        t2d = None
    ids = draft_ids_from_maps(d2t, t2d, config.vocab_size, str(source))
    if len(ids) != config.draft_vocab_size:
        found = "no d2t or t2d" if d2t is None and t2d is None else f"a map of {len(ids):,} tokens"
        raise UserError(
            f"{source} has a draft vocabulary of {config.draft_vocab_size:,} tokens, but its weights hold "
            f"{found}. Add the d2t that it was trained with."
        )
    return ids.astype(np.int32)


def _is_filled(vocabulary_map: np.ndarray | None) -> bool:
    return vocabulary_map is not None and bool(vocabulary_map.any())


def with_our_names(
    tensors: HostWeights, config: DrafterConfig, shapes: Shapes, title: str, source: str | Path
) -> HostWeights:
    """Checks every tensor. The embedding and the output layer may be absent."""
    names = torch_names(shapes)
    optional = (EMBEDDING, LM_HEAD) if config.layer.hidden_size == config.target_hidden_size else ()
    missing = [stored for name, stored in names.items() if stored not in tensors and name not in optional]
    unknown = sorted(tensors.keys() - names.values())
    if missing or unknown:
        found = {"lacks": missing, "holds the unknown": unknown}
        listed = " and ".join(f"{verb} {', '.join(held[:4])}" for verb, held in found.items() if held)
        raise UserError(
            f"{source} is not the {title} head that its {CONFIG} describes: it {listed}. "
            "Check the architecture, the layer count and the flags there."
        )
    if (width := tensors["fc.weight"].shape[-1:]) != shapes["fc.kernel"][:1]:
        raise UserError(
            f"{source} has an fc of input size {list(width)}, which does not fit the "
            f"{len(config.boundaries)} boundaries {list(config.boundaries)} of {config.target_hidden_size} "
            "channels each. Give the trained ones as --target-layer-ids."
        )
    weights = {}
    for name in (name for name in names if names[name] in tensors):
        tensor, order = tensors[names[name]], -1 if is_transposed(name) else 1
        check_weight(str(source), names[name], tensor, shapes[name][::order])
        if not np.isfinite(tensor).all():
            raise UserError(f"{source} holds NaN or infinity in {names[name]}. Use another checkpoint.")
        weights[name] = tensor.T if is_transposed(name) else tensor
    return weights
