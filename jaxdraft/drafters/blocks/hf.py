"""Block drafters in Hugging Face files: speculators' format, or the flat one of their authors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxdraft import console, hub
from jaxdraft.drafters import hf
from jaxdraft.drafters.blocks.model import (
    DFLASH2_SIZES,
    BlockConfig,
    BlockDrafter,
    DFlash2Config,
    DFlashConfig,
    DSparkConfig,
)
from jaxdraft.drafters.config import HostWeights
from jaxdraft.drafters.engines import STAMP, ExportFormat
from jaxdraft.drafters.hf import Json, Windows
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.hf_config import ConfigJson

_SECTIONS = ("dflash_config", "dspark_config")
_OWN_MASK = "mask_embedding.pt"
# A flat config gets a family's first name, and speculators' format its last.
_ARCHITECTURES: dict[type[BlockConfig], tuple[str, ...]] = {
    DFlashConfig: ("DFlashDraftModel",),
    DSparkConfig: ("Qwen3DSparkModel", "DSparkDraftModel"),
    DFlash2Config: ("DFlash2DraftModel",),
}
# Settings that change what a drafter computes, each with the one value that jaxdraft computes.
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
    "input_embedding_scale": 1.0,
    "output_multiplier": 1.0,
    "final_logit_softcapping": None,
    "has_own_lm_head": False,
}
# All else that may stand under dflash_config or dspark_config. The last four concern only its trainer.
_READ = (
    *DFLASH2_SIZES,
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "projector_type"),
    *("sample_from_anchor", "shift_label", "is_causal", "causal", "causal_head"),
    *("use_swa", "swa_window_size"),
    *("layer_types", "sliding_window", "num_hidden_layers", "attention_mode", "attention_modes"),
    *("markov_rank", "enable_confidence_head", "use_confidence_head", "confidence_head_with_markov"),
    *("use_aux_hidden_state", "num_anchors", "loss_decay_gamma", "mask_token", "confidence_head_alpha"),
)


@dataclass(frozen=True)
class BlockAdapter(hf.Adapter[BlockConfig]):
    module_type = BlockDrafter
    kind: type[BlockConfig]

    def read_config(
        self, stored: ConfigJson, target: TargetConfig, chosen: tuple[int, ...] | None
    ) -> BlockConfig:
        dspark, speculators, flat = self.kind is DSparkConfig, hf.is_speculators(stored), _flatten(stored)
        _refuse_other_kinds(self.kind, stored, flat)
        _refuse_unknown_keys(stored)
        shape = hf.read_shape(_as_qwen3(flat), {}, _FIXED, target)
        windows = shape["windows"]
        sizes: Json = {key: flat.size(key) for key in DFLASH2_SIZES if self.kind is DFlash2Config}
        config = self.kind(
            **shape,
            causal=_causal_in_speculators(flat, windows, self.kind)
            if speculators
            else _causal_in_vllm(flat, windows),
            boundaries=_boundaries(flat, speculators, target, chosen),
            block_size=flat.size("block_size"),
            mask_token_id=flat.whole_number("mask_token_id"),
            sample_from_anchor=_sample_from_anchor(flat, speculators, dspark),
            **(_heads(flat, speculators) if dspark else {}),
            **sizes,
        )
        config.require_usable(stored.source)
        # Some trainers count the layers that are read, and not those that the target has.
        if flat.get("num_target_layers") not in (None, target.num_layers, len(config.boundaries)):
            raise stored.error(
                f"gives num_target_layers as {flat['num_target_layers']!r}, and {target.name} has "
                f"{target.num_layers} layers. Give the drafter's own target as --target."
            )
        return config

    def config_json(
        self, config: BlockConfig, target: TargetConfig, format: ExportFormat, dtype: str, draft_tokens: int
    ) -> Json:
        """It asks for the block that was trained, whatever `draft_tokens` is."""
        # Without layer_types, SGLang does not read is_causal.
        layer = {"model_type": "qwen3", "layer_types": ["full_attention"] * config.num_layers}
        layer |= hf.layer_json(config, target)
        block = {"block_size": config.block_size, "mask_token_id": config.mask_token_id}
        block |= _dflash2_sizes(config)
        if format == "hf":
            stored = _flat(config, target, layer, block) | {"torch_dtype": dtype}
        else:
            stored = _for_speculators(config, target, layer)
        stored |= block | {"sample_from_anchor": config.sample_from_anchor}
        if isinstance(config, DSparkConfig):
            stored |= {
                "markov_rank": config.markov_rank,
                "markov_head_type": "vanilla",
                "enable_confidence_head": config.confidence_head,
                "confidence_head_with_markov": config.confidence_with_markov,
            }
            if config.draft_vocab_size == config.vocab_size:
                # llama.cpp's converter drops the output layer. Without this, the embedding stands in for it.
                stored["has_embed_tokens"] = False
        return stored | hf.shared_json(config, dtype)

    def torch_shape(self, config: BlockConfig) -> Json:
        fields = ("block_size", "mask_token_id", "first_slot", "markov_rank")
        shape = {name: getattr(config, name) for name in fields} | _dflash2_sizes(config)
        return {"causal": list(config.causal)} | shape

    def from_hf(
        self, config: BlockConfig, stored: Json, tensors: HostWeights, source: str | Path
    ) -> HostWeights:
        if hub.fetch(source, _OWN_MASK):
            raise UserError(
                f"{source} has a {_OWN_MASK}, which engines put in the mask token's place. "
                "jaxdraft has no such drafter."
            )
        return super().from_hf(config, stored, tensors, source)

    def _torch_names(self, config: BlockConfig) -> dict[str, str]:
        """These belong to no layer of PyTorch's, so they are not called `weight`."""
        names = super()._torch_names(config)
        return names | {name: name for name in names if name.endswith(("base_kernel", "codebook"))}


def _dflash2_sizes(config: BlockConfig) -> dict[str, int]:
    return {key: size for key, size in vars(config).items() if key in DFLASH2_SIZES}


def _flatten(stored: ConfigJson) -> ConfigJson:
    """Trainers put a setting at the top, or nest it, or both. Engines differ on which of two counts."""
    layer = stored.section("transformer_layer_config")
    flat = {key: value for section in (layer, stored) for key, value in section.items() if value is not None}
    flat["model_type"] = (layer or stored).get("model_type")
    for section in _SECTIONS:
        for key, value in stored.section(section).items():
            if value is not None and flat.setdefault(key, value) != value:
                raise stored.error(
                    f"gives {key} as {flat[key]!r}, and as {value!r} under {section}. "
                    "Keep the one that it was trained with, in a local copy."
                )
    return ConfigJson(flat, stored.source)


def _refuse_other_kinds(kind: type[BlockConfig], stored: ConfigJson, flat: ConfigJson) -> None:
    speculators = hf.is_speculators(stored)
    name = str(stored.get("speculators_model_type")) if speculators else hf.architecture_in(stored)
    modes = f"{flat.get('attention_mode')} {flat.get('attention_modes')}".lower()
    if name == "K3DSparkModel" or "mla" in modes or (flat.get("kv_lora_rank") and "gqa" not in modes):
        raise stored.error("is a block drafter with MLA. jaxdraft's have Qwen3's grouped attention.")
    projectors = (kind.family, DFlashConfig.family) if kind is DFlash2Config else (kind.family,)
    if flat.get("projector_type") not in (None, *projectors):
        raise stored.error(
            f"names {name} with the projector_type {flat['projector_type']!r}, which jaxdraft lacks."
        )
    # To vLLM, this name with any other type is the drafter inside DeepSeek-V4.
    if name == "DSparkDraftModel" and flat["model_type"] != "qwen3":
        name = f"{name} of the type {flat['model_type']}"
    if name not in (known := (kind.family,) if speculators else _ARCHITECTURES[kind]):
        raise stored.error(
            f"names {name}. jaxdraft reads {kind.title} drafters with Qwen3's layers. If this "
            f"is one, write its usual name in a local copy: {' or '.join(known)}."
        )
    if kind is not DFlash2Config and (given := [key for key in DFLASH2_SIZES if flat.get(key)]):
        raise stored.error(
            f"names {name}, but has DFlash2's {given[0]}. If it is a DFlash2 drafter, name it "
            f"{DFlash2Config.family if speculators else _ARCHITECTURES[DFlash2Config][0]} in a local copy."
        )


def _refuse_unknown_keys(stored: ConfigJson) -> None:
    for section in _SECTIONS:
        given = (key for key, value in stored.section(section).items() if value is not None)
        if unknown := [key for key in given if key not in (*_READ, *_FIXED)]:
            raise stored.error(
                f"has {', '.join(unknown)} under {section}, which jaxdraft does not know and would "
                "ignore. Remove, in a local copy, what does not change what the drafter computes."
            )


def _as_qwen3(flat: ConfigJson) -> ConfigJson:
    """The layers are Qwen3's under any `model_type`, which decides only the default size of a head."""
    layer = flat.updated({"model_type": "qwen3", "kv_lora_rank": None})
    sizes = flat.get("hidden_size"), flat.get("num_attention_heads")
    if flat["model_type"] != "qwen3" and all(type(number) is int and number > 0 for number in sizes):
        layer.setdefault("head_dim", flat["hidden_size"] // flat["num_attention_heads"])
    if "swa_window_size" in flat:
        layer["sliding_window"] = flat["swa_window_size"]
    if _slides_all(flat) and type(flat.get("num_hidden_layers")) is int:
        layer["layer_types"] = ["sliding_attention"] * flat["num_hidden_layers"]
    return layer


def _slides_all(flat: ConfigJson) -> bool:
    """Where no layer is listed as sliding, `use_swa` gives every layer the window."""
    return bool(flat.get("use_swa")) and "sliding_attention" not in str(flat.get("layer_types"))


def _causal_in_vllm(flat: ConfigJson, windows: Windows) -> tuple[bool, ...]:
    """But for `causal_head`, which only the trainer that writes it reads."""
    spellings = "is_causal", "causal", "causal_head"
    given = _one_value({key: flat.flag(key) for key in spellings}, flat.source)
    return tuple(bool(window) and not _slides_all(flat) if given is None else given for window in windows)


def _causal_in_speculators(flat: ConfigJson, windows: Windows, kind: type[BlockConfig]) -> tuple[bool, ...]:
    both_ways = flat.flag("sliding_window_non_causal")
    if kind is DFlash2Config and both_ways is None:
        both_ways = True
    if kind is not DSparkConfig:
        if both_ways is None and any(windows):
            raise hf.left_open(flat, "sliding_window_non_causal", in_vllm=True)
        if "is_causal" not in flat:
            flat = flat.updated({"causal": both_ways is False})
    trained = tuple(bool(window) and not both_ways for window in windows)
    if STAMP not in flat and trained != _causal_in_vllm(flat, windows):
        console.warn(
            f"vLLM would not give {flat.source} the attention inside a block that speculators trains it "
            "with. Taking speculators'. An export in the format hf is served as it was trained."
        )
    return trained


def _sample_from_anchor(flat: ConfigJson, speculators: bool, dspark: bool) -> bool:
    spellings = {key: flat.flag(key) for key in ("sample_from_anchor", "shift_label")}
    if (bonus := flat.flag("dspark_bonus_anchor")) is not None:
        spellings["dspark_bonus_anchor"] = not bonus
    given = _one_value(spellings, flat.source)
    if given is None and speculators and dspark:
        raise hf.left_open(flat, "sample_from_anchor", in_vllm=False)
    return dspark if given is None else given


def _boundaries(
    flat: ConfigJson, speculators: bool, target: TargetConfig, chosen: tuple[int, ...] | None
) -> tuple[int, ...]:
    """A flat config names the layer that gives a state, from 0, which is the boundary less 1."""
    offsets = {"target_layer_ids": 1, "dspark_target_layer_ids": 1, "eagle_aux_hidden_state_layer_ids": 0}
    readings = {
        key: tuple(number + offset for number in flat.ids(key)) or None
        for key, offset in ({"aux_hidden_state_layer_ids": 0} if speculators else offsets).items()
    }
    recorded = _one_value(readings, flat.source)
    if chosen is None and recorded is None:
        raise flat.error(
            f"does not give {next(iter(readings))}. Pass the boundaries as --target-layer-ids: "
            "i is the state after i layers."
        )
    return hf.fitting_boundaries([recorded] if recorded else [], chosen, target, flat.source)


def _heads(flat: ConfigJson, speculators: bool) -> Json:
    """Where a default is wrong for a drafter, its weights do not fit."""
    rank = flat.whole_number("markov_rank") if "markov_rank" in flat else 256 * speculators
    spellings = {key: flat.flag(key) for key in ("enable_confidence_head", "use_confidence_head")}
    confidence = _one_value(spellings, flat.source) is not False
    with_markov = flat.flag("confidence_head_with_markov") is not False
    return {
        "markov_rank": rank,
        "confidence_head": confidence,
        "confidence_with_markov": confidence and with_markov and rank > 0,
    }


def _one_value(by_key: Json, source: str) -> Any:
    """What the keys that are given agree on; None if none is."""
    given = {key: value for key, value in by_key.items() if value is not None}
    if len(set(given.values())) > 1:
        raise UserError(
            f"In {source}, {' and '.join(given)} contradict each other. "
            "Keep the one that it was trained with, in a local copy."
        )
    return next(iter(given.values()), None)


def _flat(config: BlockConfig, target: TargetConfig, layer: Json, block: dict[str, int]) -> Json:
    ids = {"target_layer_ids": [boundary - 1 for boundary in config.boundaries]}
    dspark = isinstance(config, DSparkConfig)
    # vLLM 0.32 refuses what has this in dflash_config. That is wrong for DSpark, but it would misread DFlash.
    anchor = {"sample_from_anchor": True} if config.sample_from_anchor and not dspark else {}
    return {
        "architectures": [_ARCHITECTURES[type(config)][0]],
        **layer,
        # Without the key, the layers that have a window are causal and the others are not.
        **({"is_causal": config.causal[0]} if len(set(config.causal)) == 1 else {}),
        **ids,
        "num_target_layers": target.num_layers,
        "dflash_config": block | ids | anchor,
    }


def _for_speculators(config: BlockConfig, target: TargetConfig, layer: Json) -> Json:
    both_ways = not any(config.causal)
    if both_ways:  # For DSpark, vLLM reads this key and not the flag.
        layer = layer | {"is_causal": False}
    return {
        "architectures": [_ARCHITECTURES[type(config)][-1]],
        **hf.speculators_json(config, target, layer, config.draft_tokens),
        "aux_hidden_state_layer_ids": list(config.boundaries),
        # Also without any window: for DFlash, vLLM applies the flag to every layer.
        "sliding_window_non_causal": both_ways,
    }
