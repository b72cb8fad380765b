"""Reading a block drafter's config.json: speculators', or the flat one of its authors and SpecForge.

Writing a block drafter's config.json, with all settings spelled out so that no default applies.

Between our weights and the tensors of an engine's file.

The PyTorch file that `export --torch-module` adds. It is text here, and never imported.
"""

import pprint
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from jax.typing import ArrayLike

from jaxdraft import console, hub
from jaxdraft.drafters.blocks.config import BlockConfig, DSparkConfig, require_usable
from jaxdraft.drafters.blocks.model import weight_shapes
from jaxdraft.drafters.config import DRAFT_IDS, HostWeights
from jaxdraft.drafters.engines import STAMP, ExportFormat
from jaxdraft.drafters.hf import (
    ALIASES,
    fitting_boundaries,
    is_speculators,
    layer_json,
    read_flag,
    read_ids,
    read_shape,
    require_readable,
    require_recorded,
    shared_json,
    speculators_json,
    take_draft_ids,
    with_our_names,
    with_torch_names,
    without_aliases,
)
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig, size

Json = dict[str, Any]
Windows = tuple[int | None, ...]

_ARCHITECTURES = ("DFlashDraftModel", "Qwen3DSparkModel", "DSparkDraftModel")
# Settings that change what a head computes, each with the one value that jaxdraft computes.
_FIXED = {
    "markov_head_type": "vanilla",
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "rope_dim": None,
    "mlp_bias": False,
    "use_gemma_norm": False,
    "use_hc": False,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1.0,
    "output_multiplier": 1.0,
    "final_logit_softcapping": None,
    "has_own_lm_head": False,
}
# All else that may stand under dflash_config or dspark_config. The last three concern only its trainer.
_READ = (
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "projector_type"),
    *(
        "sample_from_anchor",
        "shift_label",
        "is_causal",
        "causal",
        "causal_head",
        "use_swa",
        "swa_window_size",
    ),
    *("layer_types", "sliding_window", "num_hidden_layers", "attention_mode", "attention_modes"),
    *("markov_rank", "enable_confidence_head", "confidence_head_with_markov", "use_aux_hidden_state"),
    *("num_anchors", "loss_decay_gamma", "mask_token"),
)


def read_drafter_config(
    kind: type[BlockConfig],
    stored: Json,
    target: TargetConfig,
    boundaries: tuple[int, ...] | None,
    source: str,
) -> BlockConfig:
    require_readable(stored, source)
    speculators = is_speculators(stored)
    flat = _flatten(stored, source)
    _refuse_other_kinds(kind, stored, flat, source)
    _refuse_unknown_keys(stored, source)
    shape = read_shape(_as_qwen3(flat), {}, _FIXED, target, source)
    if speculators:
        causal = _causal_in_speculators(kind, flat, shape["windows"], source)
    else:
        causal = _causal_in_vllm(flat, shape["windows"], source)
    config = kind(
        **shape,
        boundaries=_boundaries(flat, speculators, target, boundaries, source),
        block_size=size(flat, "block_size", source),
        mask_token_id=_whole_number(flat, "mask_token_id", source),
        sample_from_anchor=_sample_from_anchor(kind, flat, speculators, source),
        causal=causal,
        **(_heads(flat, speculators, source) if kind is DSparkConfig else {}),
    )
    require_usable(config, source)
    # Some trainers count the layers that are read, and not those that the target has.
    if flat.get("num_target_layers") not in (None, target.num_layers, len(config.boundaries)):
        raise UserError(
            f"{source} gives num_target_layers as {flat['num_target_layers']!r}, and {target.name} has "
            f"{target.num_layers} layers. Give the drafter's own target as --target."
        )
    return config


def _flatten(stored: Json, source: str) -> Json:
    """Trainers put a setting at the top, or nest it, or both. Engines differ on which of two counts."""
    layer = stored.get("transformer_layer_config") or {}
    flat = {key: value for place in (layer, stored) for key, value in place.items() if value is not None}
    flat["model_type"] = (layer or stored).get("model_type")
    for place in ("dflash_config", "dspark_config"):
        for key, value in (stored.get(place) or {}).items():
            if value is not None and flat.setdefault(key, value) != value:
                raise UserError(
                    f"{source} gives {key} as {flat[key]!r}, and as {value!r} under {place}. "
                    "Keep the one that it was trained with, in a local copy."
                )
    return flat


def _refuse_other_kinds(kind: type[BlockConfig], stored: Json, flat: Json, source: str) -> None:
    names = stored.get("architectures")
    name = str(names[0]) if names and isinstance(names, list) else "no architecture"
    if is_speculators(stored):
        name = str(stored.get("speculators_model_type"))
    if "dflash2" in name.lower() or flat.get("conv_kernel_size") or flat.get("selector_rank"):
        raise UserError(f"{source} is a DFlash2 drafter. jaxdraft has DFlash and DSpark, but not DFlash2.")
    modes = f"{flat.get('attention_mode')} {flat.get('attention_modes')}".lower()
    if name == "K3DSparkModel" or "mla" in modes or (flat.get("kv_lora_rank") and "gqa" not in modes):
        raise UserError(f"{source} is a block drafter with MLA. jaxdraft's have Qwen3's grouped attention.")
    if flat.get("projector_type") not in (None, kind.family):
        raise UserError(
            f"{source} names {name} with the projector_type {flat['projector_type']!r}. "
            "jaxdraft has no such head."
        )
    # To vLLM, this name with any other type is the drafter inside DeepSeek-V4.
    if name == "DSparkDraftModel" and flat["model_type"] != "qwen3":
        name = f"{name} of the type {flat['model_type']}"
    if name not in (known := (kind.family,) if is_speculators(stored) else _ARCHITECTURES):
        raise UserError(
            f"{source} names {name}. jaxdraft reads DFlash and DSpark drafters with Qwen3's layers. If this "
            f"is one, write its usual name in a local copy: {' or '.join(known)}."
        )


def _refuse_unknown_keys(stored: Json, source: str) -> None:
    for place in ("dflash_config", "dspark_config"):
        given = (key for key, value in (stored.get(place) or {}).items() if value is not None)
        if unknown := [key for key in given if key not in (*_READ, *_FIXED)]:
            raise UserError(
                f"{source} has {', '.join(unknown)} under {place}, which jaxdraft does not know and would "
                "ignore. Remove, in a local copy, what does not change what the drafter computes."
            )


def _as_qwen3(flat: Json) -> Json:
    """The layers are Qwen3's under any `model_type`, which decides only the default size of a head."""
    layer = flat | {"model_type": "qwen3", "kv_lora_rank": None}
    sizes = flat.get("hidden_size"), flat.get("num_attention_heads")
    if flat["model_type"] != "qwen3" and all(type(number) is int and number > 0 for number in sizes):
        layer.setdefault("head_dim", flat["hidden_size"] // flat["num_attention_heads"])
    if "swa_window_size" in flat:
        layer["sliding_window"] = flat["swa_window_size"]
    if _slides_all(flat) and type(flat.get("num_hidden_layers")) is int:
        layer["layer_types"] = ["sliding_attention"] * flat["num_hidden_layers"]
    return layer


def _slides_all(flat: Json) -> bool:
    """Where no layer is listed as sliding, `use_swa` gives every layer the window."""
    return bool(flat.get("use_swa")) and "sliding_attention" not in str(flat.get("layer_types"))


def _causal_in_vllm(flat: Json, windows: Windows, source: str) -> tuple[bool, ...]:
    """But for `causal_head`, which only the trainer that writes it reads."""
    spellings = "is_causal", "causal", "causal_head"
    given = _one_value({key: _flag(flat, key, source) for key in spellings}, source)
    return tuple(bool(window) and not _slides_all(flat) if given is None else given for window in windows)


def _causal_in_speculators(
    kind: type[BlockConfig], flat: Json, windows: Windows, source: str
) -> tuple[bool, ...]:
    both_ways = _flag(flat, "sliding_window_non_causal", source)
    if kind is not DSparkConfig:
        if both_ways is None and any(windows):
            raise _left_open("sliding_window_non_causal", True, source)
        if "is_causal" not in flat:
            flat = flat | {"causal": both_ways is False}
    trained = tuple(bool(window) and not both_ways for window in windows)
    if STAMP not in flat and trained != _causal_in_vllm(flat, windows, source):
        console.warn(
            f"vLLM would not give {source} the attention inside a block that speculators trains it with. "
            "Taking speculators'. An export in the format hf is served as it was trained."
        )
    return trained


def _sample_from_anchor(kind: type[BlockConfig], flat: Json, speculators: bool, source: str) -> bool:
    spellings = {key: _flag(flat, key, source) for key in ("sample_from_anchor", "shift_label")}
    if (bonus := _flag(flat, "dspark_bonus_anchor", source)) is not None:
        spellings["dspark_bonus_anchor"] = not bonus
    given = _one_value(spellings, source)
    if given is None and speculators and kind is DSparkConfig:
        raise _left_open("sample_from_anchor", False, source)
    return kind is DSparkConfig if given is None else given


def _boundaries(
    flat: Json, speculators: bool, target: TargetConfig, chosen: tuple[int, ...] | None, source: str
) -> tuple[int, ...]:
    """A flat config names the layer that gives a state, from 0, which is the boundary less 1."""
    offsets = {"target_layer_ids": 1, "dspark_target_layer_ids": 1, "eagle_aux_hidden_state_layer_ids": 0}
    readings = {
        key: tuple(number + offset for number in read_ids(flat, key, source)) or None
        for key, offset in ({"aux_hidden_state_layer_ids": 0} if speculators else offsets).items()
    }
    recorded = _one_value(readings, source)
    if chosen is not None:
        require_recorded(chosen, [recorded] if recorded else [], source)
        return target.boundaries(chosen)
    if recorded is None:
        raise UserError(
            f"{source} does not give {next(iter(readings))}. Pass the boundaries as --target-layer-ids: "
            "i is the state after i layers."
        )
    return fitting_boundaries(recorded, target, source)


def _heads(flat: Json, speculators: bool, source: str) -> Json:
    """Where a default is wrong for a drafter, its weights do not fit."""
    rank = _whole_number({"markov_rank": 256 * speculators} | flat, "markov_rank", source)
    confidence = _flag(flat, "enable_confidence_head", source) is not False
    with_markov = _flag(flat, "confidence_head_with_markov", source) is not False
    return {
        "markov_rank": rank,
        "confidence_head": confidence,
        "confidence_with_markov": confidence and with_markov and rank > 0,
    }


def _flag(flat: Json, key: str, source: str) -> bool | None:
    return read_flag(key, flat.get(key), source)


def _whole_number(flat: Json, key: str, source: str) -> int:
    if type(value := flat.get(key)) is not int or value < 0:
        raise UserError(f"{source} must give {key} as a whole number, not {value!r}.")
    return value


def _one_value(by_key: Json, source: str) -> Any:
    """What the keys that are given agree on; None if none is."""
    given = {key: value for key, value in by_key.items() if value is not None}
    if len(set(given.values())) > 1:
        raise UserError(
            f"In {source}, {' and '.join(given)} contradict each other. "
            "Keep the one that it was trained with, in a local copy."
        )
    return next(iter(given.values()), None)


def _left_open(key: str, in_vllm: bool, source: str) -> UserError:
    return UserError(
        f"{source} does not give {key}, which vLLM then takes as {str(in_vllm).lower()} and speculators as "
        f"{str(not in_vllm).lower()}. Add the value that it was trained with, in a local copy."
    )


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
    heads = _head_json(config) if isinstance(config, DSparkConfig) else {}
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


def _head_json(config: BlockConfig) -> dict[str, Any]:
    return {
        "markov_rank": config.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": config.confidence_head,
        "confidence_head_with_markov": config.confidence_with_markov,
    }


_OWN_MASK = "mask_embedding.pt"


def to_engine(
    config: BlockConfig,
    weights: Mapping[str, ArrayLike],
    target: TargetConfig,
    format: ExportFormat,
    dtype: str,
    draft_tokens: int,
) -> tuple[dict[str, Any], HostWeights]:
    """The config asks for the block that was trained, whatever `draft_tokens` is."""
    tensors = with_torch_names(weights, config, weight_shapes(config))
    return drafter_config_json(config, target, format, dtype), tensors


def from_engine(
    config: BlockConfig, stored: dict[str, Any], tensors: HostWeights, source: str | Path
) -> HostWeights:
    if hub.fetch(source, _OWN_MASK):
        raise UserError(
            f"{source} has a {_OWN_MASK}, which engines put in the mask token's place. "
            "jaxdraft has no such head."
        )
    tensors = without_aliases(tensors, ALIASES, source)
    draft_ids = take_draft_ids(tensors, config, source)
    return with_our_names(tensors, config, weight_shapes(config), "block", source) | {DRAFT_IDS: draft_ids}


_FIELDS = ("block_size", "mask_token_id", "first_slot", "markov_rank")


def torch_source(config: BlockConfig) -> str:
    """With this drafter's shape written in, so that it needs no reader of configs and no RoPE scalings."""
    layer = config.layer
    shape = {
        "windows": list(config.windows),
        "causal": list(config.causal),
        "boundaries": list(config.boundaries),
        "eps": layer.rms_norm_eps,
        "frequencies": layer.rope.frequencies(layer.head_dim).tolist(),
        "amplitude": layer.rope.amplitude,
    } | {name: getattr(config, name) for name in _FIELDS}
    template = (resources.files(__package__) / "modeling_drafter.py.in").read_text(encoding="utf-8")
    return template.replace("SHAPE = {}", f"SHAPE = {pprint.pformat(shape, width=100, compact=True)}")
