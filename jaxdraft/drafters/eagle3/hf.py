"""EAGLE-3 in Hugging Face files: speculators' format, or the flat one of SpecForge and the EAGLE authors.

A config gives boundaries as layer ids, which each engine reads in its own way.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxdraft import console
from jaxdraft.drafters import hf
from jaxdraft.drafters.config import HostWeights
from jaxdraft.drafters.eagle3.model import NORM_FLAGS, Drafter, Eagle3Config
from jaxdraft.drafters.engines import STAMP, ExportFormat, is_deepseek
from jaxdraft.drafters.hf import Json
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import LayerConfig, TargetConfig
from jaxdraft.models.hf_config import ConfigJson

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# Settings that change what a drafter computes, each with the one value that jaxdraft computes.
_FIXED = {
    "spec_config": None,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}
_TORCHSPEC = "_torchspec_version"
_DEEPSPEC = ("Qwen3Eagle3Model", "Eagle3DraftModel")


class Eagle3Adapter(hf.Adapter[Eagle3Config]):
    module_type = Drafter
    aliases = hf.Adapter.aliases | {
        "aux_norm_low.": "fc_norm.0.",
        "aux_norm_mid.": "fc_norm.1.",
        "aux_norm_high.": "fc_norm.2.",
    }

    def read_config(
        self, stored: ConfigJson, target: TargetConfig, chosen: tuple[int, ...] | None
    ) -> Eagle3Config:
        flat = _flatten(stored) if hf.is_speculators(stored) else _with_engines_model_type(stored)
        return Eagle3Config(
            **hf.read_shape(flat, flat.section("eagle_config"), _FIXED, target),
            boundaries=read_boundaries(flat, target, chosen),
            **_read_flags(flat),
        )

    def config_json(
        self, config: Eagle3Config, target: TargetConfig, format: ExportFormat, dtype: str, draft_tokens: int
    ) -> Json:
        shared = {LAYER_IDS: list(config.boundaries)} | config.norm_flags | hf.shared_json(config, dtype)
        architecture, model_type = _kind(config.layer)
        layer = {"model_type": model_type} | hf.layer_json(config, target)
        if format == "hf":
            for_sglang = {LAYER_IDS: sglang_ids(config.boundaries, target), "use_aux_hidden_state": True}
            rest = {"eagle_config": for_sglang, "torch_dtype": dtype}
            return {"architectures": [architecture]} | layer | shared | rest
        nested = hf.speculators_json(config, target, layer, draft_tokens)
        return {"architectures": ["Eagle3DraftModel"]} | nested | shared

    def torch_shape(self, config: Eagle3Config) -> Json:
        layer, rope = config.layer, config.layer.rope
        gain = rope.yarn_gain(rope.mscale_all_dim or 0) ** 2 if layer.latent else 1
        return config.norm_flags | {
            "heads": layer.num_heads,
            "kv_heads": layer.key_shape[0],
            "latent": layer.latent and dataclasses.asdict(layer.latent),
            "scale": layer.key_shape[1] ** -0.5 * gain,
        }

    def to_hf(
        self, config: Eagle3Config, weights: Mapping[str, ArrayLike], format: ExportFormat
    ) -> tuple[Eagle3Config, HostWeights]:
        config, tensors = super().to_hf(*_with_all_biases_or_none(config, weights), format)
        if format == "hf" and config.num_layers == 1:
            tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        elif format == "hf":
            tensors |= {in_sglang: tensors[in_vllm] for in_vllm, in_sglang in _later_norms(config).items()}
        return config, tensors

    def from_hf(
        self, config: Eagle3Config, stored: Json, tensors: HostWeights, source: str | Path
    ) -> HostWeights:
        weights = super().from_hf(config, stored, tensors, source)
        if STAMP not in stored and _TORCHSPEC not in stored and not hf.is_speculators(stored):
            _warn_of_specforge_norm(stored, weights, source)
        return weights

    def with_usual_names(self, config: Eagle3Config, stored: HostWeights, source: str | Path) -> HostWeights:
        """A file may hold a later layer's input norm under both names. One that is all ones never trained."""
        tensors = super().with_usual_names(config, stored, source)
        for in_vllm, in_sglang in _later_norms(config).items():
            held = [tensors.pop(name) for name in (in_vllm, in_sglang) if name in tensors]
            trained = [gain for gain in held if (gain != 1).any()] or held
            if len(trained) == 2 and not np.array_equal(trained[0], trained[1]):
                raise UserError(
                    f"{source} holds both {in_vllm}, which vLLM applies, and a different {in_sglang}, which "
                    "SGLang applies in its place. Keep the one that it was trained with."
                )
            if trained:
                tensors[in_vllm] = trained[0]
        return tensors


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
    config: ConfigJson, target: TargetConfig, chosen: tuple[int, ...] | None
) -> tuple[int, ...]:
    """The boundaries that a drafter was trained on. `chosen` decides what its config leaves open."""
    readings, source = _readings(config, target), config.source
    if chosen is None and not readings:
        return _unrecorded(config, target)
    fitting = [reading for reading in readings if reading[-1] <= target.num_layers] or readings[:1]
    if chosen is None and len(fitting) > 1:
        if _is_from_modelopt_or_torchspec(config) and target.boundaries() in fitting:
            return _usual(config, target)
        flags = [f"--target-layer-ids {' '.join(map(str, reading))}" for reading in fitting]
        raise UserError(
            f"Engines and trainers differ on the layer ids in {source}. They mean boundaries "
            f"{list(fitting[0])}, as {'vLLM' if config.get(LAYER_IDS) else 'SGLang'} reads them, or "
            f"{list(fitting[1])}. Pass those that it was trained on: {flags[0]}, or {flags[1]}."
        )
    return hf.fitting_boundaries(fitting if chosen is None else readings, chosen, target, source)


def _readings(config: ConfigJson, target: TargetConfig) -> list[tuple[int, ...]]:
    """What the recorded ids can mean, the likeliest first."""
    top, nested = config.ids(LAYER_IDS), config.section("eagle_config").ids(LAYER_IDS)
    if not nested:
        return [top] if top else []
    if top and list(nested) == sglang_ids(top, target):
        return [top]
    in_sglang = sglang_boundaries(nested, target)
    other = nested if in_sglang != nested else tuple(number + 1 for number in nested)
    return list(dict.fromkeys([top, in_sglang] if top else [in_sglang, other]))


def _is_from_modelopt_or_torchspec(config: ConfigJson) -> bool:
    """Both train on the default boundaries unless told otherwise, and write them in either convention."""
    return _TORCHSPEC in config or "use_last_layernorm" in config.section("eagle_config")


def _usual(config: ConfigJson, target: TargetConfig) -> tuple[int, ...]:
    boundaries = target.boundaries()
    in_vllm = config.ids(LAYER_IDS) or config.section("eagle_config").ids(LAYER_IDS)
    if in_vllm != boundaries:
        console.note(
            f"Taking the layer ids in {config.source} for boundaries {list(boundaries)}, as its trainer "
            f"counts. vLLM takes them for {list(in_vllm)}, so serve the copy that `jaxdraft export` makes."
        )
    return boundaries


def _unrecorded(config: ConfigJson, target: TargetConfig) -> tuple[int, ...]:
    for key, value in (config | config.section("eagle_config")).items():
        if key.endswith("layer_ids") and value:
            raise config.error(
                f"gives {key} {value}, and trainers count those in different ways. Pass the "
                "boundaries as --target-layer-ids: i is the state after i layers."
            )
    boundaries = target.boundaries()
    console.note(
        f"{config.source} records no layer ids. Taking boundaries {list(boundaries)}, as the engines do. "
        "If the drafter was trained on others, pass them as --target-layer-ids."
    )
    return boundaries


def _flatten(stored: ConfigJson) -> ConfigJson:
    if (kind := stored.get("speculators_model_type")) != "eagle3":
        raise stored.error(f"is a drafter of type {kind}. jaxdraft reads eagle3, dflash, dspark and dflash2.")
    if "norm_before_residual" not in stored:
        raise hf.left_open(stored, "norm_before_residual", in_vllm=True)
    layer = stored.section("transformer_layer_config")
    if (model_type := layer.get("model_type")) not in ("llama", "qwen3"):
        raise stored.error(f"must give llama or qwen3 as its layer's model_type, not {model_type!r}.")
    return stored.updated(layer | {key: stored.get(key) for key in (*NORM_FLAGS, "draft_vocab_size")})


def _with_engines_model_type(stored: ConfigJson) -> ConfigJson:
    """Engines choose the kind of layer by the architecture. `model_type` is often left from the target."""
    name = hf.architecture_in(stored)
    if name in _DEEPSPEC and (layers := stored.ids("target_layer_ids")):
        return stored.updated({"model_type": "qwen3", LAYER_IDS: [layer + 1 for layer in layers]})
    kind = name.replace("Eagle3", "").removesuffix("ForCausalLM")
    if kind in ("DeepseekV2", "DeepseekV3"):
        return stored.updated({"model_type": "deepseek_v2", "kv_lora_rank": stored.size("kv_lora_rank")})
    if kind not in ("Qwen3", "Llama", "MiniMaxM2", "Qwen2_5vl", "Qwen3vl"):
        raise stored.error(f"names {name}. jaxdraft reads EAGLE-3 with Llama, Qwen3 or DeepSeek layers.")
    # The EAGLE authors' configs name a plain Llama, and differ from a target's in these two.
    if "Eagle3" not in name and "draft_vocab_size" not in stored and stored.get("num_hidden_layers") != 1:
        raise stored.error("is a whole model's config, not a drafter's. Name an EAGLE-3 drafter.")
    head_dim = stored.get("head_dim") or (128 if stored.get("model_type") == "qwen3" else None)
    model_type = "qwen3" if kind == "Qwen3" else "llama"
    return stored.updated({"model_type": model_type, "head_dim": head_dim, "kv_lora_rank": None})


def _read_flags(flat: ConfigJson) -> dict[str, Any]:
    nested = flat.section("eagle_config")
    before_fc = nested.get("norm_before_fc", flat.get("norm_before_fc"))
    fc_norm = flat.get("fc_norm") or flat.get("use_aux_norm")
    given = flat.updated({"norm_before_fc": before_fc, "fc_norm": fc_norm})
    for flag in NORM_FLAGS:
        if not given.flag(flag) and nested.get(flag):
            raise flat.error(f"sets {flag} under eagle_config, where no engine reads it. Move it up a level.")
    return {flag: bool(given.flag(flag)) for flag in NORM_FLAGS}


def _kind(layer: LayerConfig) -> tuple[str, str]:
    if layer.latent:
        # vLLM would take a drafter of type deepseek_v3 for the target's own multi-token head.
        return "Eagle3DeepseekV2ForCausalLM", "deepseek_v2"
    return ("Eagle3Qwen3ForCausalLM", "qwen3") if layer.qk_norm else ("LlamaForCausalLMEagle3", "llama")


def _later_norms(config: Eagle3Config) -> dict[str, str]:
    """From vLLM's name to SGLang's, for the input norm of each layer after the first."""
    later = range(1, config.num_layers)
    return {f"layers.{i}.input_layernorm.weight": f"layers.{i}.hidden_norm.weight" for i in later}


def _with_all_biases_or_none(
    config: Eagle3Config, weights: Mapping[str, ArrayLike]
) -> tuple[Eagle3Config, Mapping[str, ArrayLike]]:
    """A config has one switch for all of the attention's biases, so those that it lacks become zeros."""
    if config.layer.qkv_bias == config.layer.output_bias:
        return config, weights
    layer = dataclasses.replace(config.layer, qkv_bias=True, output_bias=True)
    config = dataclasses.replace(config, layer=layer)
    shapes = Drafter.weight_shapes(config)
    zeros = {name: np.zeros(shape) for name, shape in shapes.items() if name.endswith(".bias")}
    return config, {**zeros, **weights}


def _warn_of_specforge_norm(stored: Json, weights: HostWeights, source: str | Path) -> None:
    """To SpecForge 0.2, `norm_output` says whether there is a final norm. Its configs do not name it."""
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
