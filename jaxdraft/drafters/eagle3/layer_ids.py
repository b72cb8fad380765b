"""Between boundaries and the layer ids in a drafter's config, which each engine reads in its own way."""

from collections.abc import Sequence
from typing import Any

from jaxdraft import console
from jaxdraft.drafters.faults import is_deepseek
from jaxdraft.drafters.read_json import fitting_boundaries, read_ids, require_recorded
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def sglang_boundaries(ids: Sequence[int], target: TargetConfig) -> tuple[int, ...]:
    """The boundaries that SGLang takes the ids under `eagle_config` for."""
    if is_deepseek(target):
        unchanged = ids[0] != 1
    else:
        unchanged = target.model_type == "gpt_oss" and max(ids) == target.num_layers
    return tuple(ids) if unchanged else tuple(number + 1 for number in ids)


def sglang_ids(boundaries: Sequence[int], target: TargetConfig) -> list[int]:
    """The inverse of `sglang_boundaries`, but for a DeepSeek target's boundaries from 1, which have none."""
    return list(boundaries) if is_deepseek(target) else [boundary - 1 for boundary in boundaries]


def read_boundaries(
    config: dict[str, Any], target: TargetConfig, chosen: tuple[int, ...] | None, source: str
) -> tuple[int, ...]:
    """The boundaries that a drafter was trained on. `chosen` settles what its config leaves open."""
    readings = _readings(config, target, source)
    if chosen is not None:
        require_recorded(chosen, readings, source)
        return target.boundaries(chosen)
    if not readings:
        return _unrecorded(config, target, source)
    fitting = [reading for reading in readings if reading[-1] <= target.num_layers] or readings[:1]
    if len(fitting) > 1:
        flags = [f"--target-layer-ids {' '.join(map(str, reading))}" for reading in fitting]
        raise UserError(
            f"Engines and trainers differ on the layer ids in {source}. They mean boundaries "
            f"{list(fitting[0])}, as {'vLLM' if config.get(LAYER_IDS) else 'SGLang'} reads them, or "
            f"{list(fitting[1])}. Pass those that it was trained on: {flags[0]}, or {flags[1]}."
        )
    return fitting_boundaries(fitting[0], target, source)


def _readings(config: dict[str, Any], target: TargetConfig, source: str) -> list[tuple[int, ...]]:
    """What the recorded ids can mean, the likeliest first."""
    top, nested = (read_ids(place, LAYER_IDS, source) for place in (config, config.get("eagle_config") or {}))
    if not nested:
        return [top] if top else []
    if top and list(nested) == sglang_ids(top, target):
        return [top]
    in_sglang = sglang_boundaries(nested, target)
    other = nested if in_sglang != nested else tuple(number + 1 for number in nested)
    return list(dict.fromkeys([top, in_sglang] if top else [in_sglang, other]))


def _unrecorded(config: dict[str, Any], target: TargetConfig, source: str) -> tuple[int, ...]:
    for key, value in (config | (config.get("eagle_config") or {})).items():
        if key.endswith("layer_ids") and value:
            raise UserError(
                f"{source} gives {key} {value}, and trainers count those in different ways. Pass the "
                "boundaries as --target-layer-ids: i is the state after i layers."
            )
    boundaries = target.boundaries()
    console.note(
        f"{source} records no layer ids. Taking boundaries {list(boundaries)}, as the engines do. "
        "If the drafter was trained on others, pass them as --target-layer-ids."
    )
    return boundaries
