"""What the config.json of every family's drafters holds, in speculators' format or a flat one."""

from collections.abc import Mapping
from typing import Any

from jaxdraft import console
from jaxdraft.drafters.serving import STAMP, STAMP_VERSION
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import LayerConfig, TargetConfig, read_windows, size, well_typed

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
