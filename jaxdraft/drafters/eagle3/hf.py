"""Between boundaries and the layer ids in a drafter's config, which each engine reads in its own way.

Reading a drafter's config.json: speculators', or the flat one of SpecForge and the EAGLE authors.

Writing a drafter's config.json, with every setting spelled out so that no reader's default applies.

Between our weights and the tensors of an engine's file, by one table of names.

The PyTorch file that `export --torch-module` adds. It is text here, and never imported.
"""

import dataclasses
import pprint
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxdraft import console
from jaxdraft.drafters.config import DRAFT_IDS, HostWeights
from jaxdraft.drafters.eagle3.model import NORM_FLAGS, Eagle3Config, weight_shapes
from jaxdraft.drafters.engines import STAMP, ExportFormat, is_deepseek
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
from jaxdraft.models.architecture import LayerConfig, TargetConfig, size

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


_FIXED = {
    "spec_config": None,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


def read_drafter_config(
    stored: dict[str, Any], target: TargetConfig, boundaries: tuple[int, ...] | None, source: str
) -> Eagle3Config:
    require_readable(stored, source)
    flat = _flatten(stored, source) if is_speculators(stored) else _with_engines_model_type(stored, source)
    nested = flat.get("eagle_config") or {}
    return Eagle3Config(
        **read_shape(flat, nested, _FIXED, target, source),
        boundaries=read_boundaries(flat, target, boundaries, source),
        **_read_flags(flat, nested, source),
    )


def _flatten(stored: dict[str, Any], source: str) -> dict[str, Any]:
    if (kind := stored.get("speculators_model_type")) != "eagle3":
        raise UserError(f"{source} is a drafter of type {kind}. jaxdraft reads eagle3, dflash and dspark.")
    if "norm_before_residual" not in stored:
        raise UserError(
            f"{source} does not give norm_before_residual, which vLLM then takes as true and speculators "
            "as false. Add the value that it was trained with, in a local copy."
        )
    layer = stored.get("transformer_layer_config") or {}
    if (model_type := layer.get("model_type")) not in ("llama", "qwen3"):
        raise UserError(f"{source} must give llama or qwen3 as its layer's model_type, not {model_type!r}.")
    return stored | layer | {key: stored.get(key) for key in (*NORM_FLAGS, "draft_vocab_size")}


def _with_engines_model_type(stored: dict[str, Any], source: str) -> dict[str, Any]:
    """Engines choose the kind of head by its architecture. `model_type` is often left from the target."""
    names = stored.get("architectures")
    name = str(names[0]) if names and isinstance(names, list) else "no architecture"
    kind = name.replace("Eagle3", "").removesuffix("ForCausalLM")
    if kind in ("DeepseekV2", "DeepseekV3"):
        size(stored, "kv_lora_rank", source)
        return stored | {"model_type": "deepseek_v2"}
    if kind not in ("Qwen3", "Llama", "MiniMaxM2", "Qwen2_5vl", "Qwen3vl"):
        raise UserError(
            f"{source} names {name}. jaxdraft reads EAGLE-3 drafters with Llama, Qwen3 or DeepSeek layers."
        )
    # The EAGLE authors' configs name a plain Llama, and differ from a target's in these two.
    if "Eagle3" not in name and "draft_vocab_size" not in stored and stored.get("num_hidden_layers") != 1:
        raise UserError(f"{source} is a whole model's config, not a drafter's. Name an EAGLE-3 drafter.")
    head_dim = stored.get("head_dim") or (128 if stored.get("model_type") == "qwen3" else None)
    model_type = "qwen3" if kind == "Qwen3" else "llama"
    return stored | {"model_type": model_type, "head_dim": head_dim, "kv_lora_rank": None}


def _read_flags(flat: dict[str, Any], nested: dict[str, Any], source: str) -> dict[str, Any]:
    given = {flag: flat.get(flag) for flag in NORM_FLAGS}
    given["norm_before_fc"] = nested.get("norm_before_fc", given["norm_before_fc"])
    given["fc_norm"] = given["fc_norm"] or flat.get("use_aux_norm")
    for flag, value in given.items():
        read_flag(flag, value, source)
        if nested.get(flag) and not value:
            raise UserError(
                f"{source} sets {flag} under eagle_config, where no engine reads it. Move it up a level."
            )
    return {flag: bool(value) for flag, value in given.items()}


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


_ALIASES = ALIASES | {
    "aux_norm_low.": "fc_norm.0.",
    "aux_norm_mid.": "fc_norm.1.",
    "aux_norm_high.": "fc_norm.2.",
}


def to_engine(
    config: Eagle3Config,
    weights: Mapping[str, ArrayLike],
    target: TargetConfig,
    format: ExportFormat,
    dtype: str,
    draft_tokens: int,
) -> tuple[dict[str, Any], HostWeights]:
    config, weights = _with_all_biases_or_none(config, weights)
    tensors = with_torch_names(weights, config, weight_shapes(config))
    if format == "hf" and config.num_layers == 1:
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    elif format == "hf":
        tensors |= {in_sglang: tensors[in_vllm] for in_vllm, in_sglang in later_norms(config).items()}
    return drafter_config_json(config, target, format, dtype, draft_tokens), tensors


def from_engine(
    config: Eagle3Config, stored: dict[str, Any], tensors: HostWeights, source: str | Path
) -> HostWeights:
    tensors = without_aliases(tensors, _ALIASES, source)
    draft_ids = take_draft_ids(tensors, config, source)
    _merge_later_norms(tensors, config, source)
    weights = with_our_names(tensors, config, weight_shapes(config), "EAGLE-3", source) | {
        DRAFT_IDS: draft_ids
    }
    if STAMP not in stored and not is_speculators(stored):
        _warn_of_specforge_norm(stored, weights, source)
    return weights


def later_norms(config: Eagle3Config) -> dict[str, str]:
    """From vLLM's name to SGLang's, for the input norm of each layer after the first."""
    later = range(1, config.num_layers)
    return {f"layers.{i}.input_layernorm.weight": f"layers.{i}.hidden_norm.weight" for i in later}


def _with_all_biases_or_none(
    config: Eagle3Config, weights: Mapping[str, ArrayLike]
) -> tuple[Eagle3Config, Mapping[str, ArrayLike]]:
    """A config has one switch for all of the attention's biases, so those that a head lacks become zeros."""
    if config.layer.qkv_bias == config.layer.output_bias:
        return config, weights
    layer = dataclasses.replace(config.layer, qkv_bias=True, output_bias=True)
    config = dataclasses.replace(config, layer=layer)
    zeros = {name: np.zeros(shape) for name, shape in weight_shapes(config).items() if name.endswith(".bias")}
    return config, {**zeros, **weights}


def _merge_later_norms(tensors: HostWeights, config: Eagle3Config, source: str | Path) -> None:
    """A file may hold a later layer's input norm under both names. One that is all ones never trained."""
    for in_vllm, in_sglang in later_norms(config).items():
        held = [tensors.pop(name) for name in (in_vllm, in_sglang) if name in tensors]
        trained = [gain for gain in held if (gain != 1).any()] or held
        if len(trained) == 2 and not np.array_equal(trained[0], trained[1]):
            raise UserError(
                f"{source} holds both {in_vllm}, which vLLM applies, and a different {in_sglang}, which "
                "SGLang applies in its place. Keep the one that it was trained with."
            )
        if trained:
            tensors[in_vllm] = trained[0]


def _warn_of_specforge_norm(stored: dict[str, Any], weights: HostWeights, source: str | Path) -> None:
    """To SpecForge 0.2, `norm_output` says whether there is a final norm. No config names its trainer."""
    if stored.get("norm_output"):
        console.warn(
            f"{source} sets norm_output. Feeding the normalised state to the next step, as the engines do. "
            "SpecForge 0.2 does not train that way: if it made this drafter, remove the key in a local copy."
        )
    elif stored.get("norm_output") is False and (weights["norm.scale"] == 1).all():
        console.warn(
            f"{source} turns norm_output off and its final norm is untrained, so SpecForge 0.2 may have "
            "trained it without that norm. Applying the norm, as the engines do: the best tokens stay the "
            "same, and their probabilities change."
        )


def torch_source(config: Eagle3Config) -> str:
    """With this drafter's shape written in, so that it needs no reader of configs and no RoPE scalings."""
    layer, rope, latent = config.layer, config.layer.rope, config.layer.latent
    shape = {
        "windows": list(config.windows),
        "boundaries": list(config.boundaries),
        "heads": layer.num_heads,
        "kv_heads": layer.key_shape[0],
        "latent": latent and asdict(latent),
        "eps": layer.rms_norm_eps,
        "frequencies": rope.frequencies(latent.qk_rope_head_dim if latent else layer.head_dim).tolist(),
        "amplitude": rope.amplitude,
        "scale": layer.key_shape[1] ** -0.5
        * (rope.yarn_gain(rope.mscale_all_dim or 0) ** 2 if latent else 1),
    } | {flag: getattr(config, flag) for flag in NORM_FLAGS}
    template = (resources.files(__package__) / "modeling_drafter.py.in").read_text(encoding="utf-8")
    return template.replace("SHAPE = {}", f"SHAPE = {pprint.pformat(shape, width=100, compact=True)}")
