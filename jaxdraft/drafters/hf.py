"""Between our drafters and the Hugging Face files that engines and other trainers use, as far as all
families agree. A config.json is in speculators' format, or flat."""

import dataclasses
import pprint
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar, Generic

import numpy as np
from jax.typing import ArrayLike

from jaxdraft import console
from jaxdraft.drafters.config import (
    DRAFT_IDS,
    EMBEDDING,
    FC,
    LM_HEAD,
    Config,
    DrafterConfig,
    DraftModel,
    HostWeights,
)
from jaxdraft.drafters.engines import STAMP, STAMP_VERSION, ExportFormat
from jaxdraft.errors import UserError
from jaxdraft.hub import CONFIG
from jaxdraft.models.architecture import LayerConfig, TargetConfig, read_windows, well_typed
from jaxdraft.models.hf_config import ConfigJson
from jaxdraft.models.layers import torch_name
from jaxdraft.models.target import check_weight
from jaxdraft.ops.rope import Rope
from jaxdraft.storage.vocabulary import draft_ids_from_maps, maps_of

Json = dict[str, Any]
Windows = tuple[int | None, ...]

# Settings that change what a drafter computes, each with the one value that jaxdraft computes.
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
_ROPE_KEYS = ("rope_parameters", "rope_scaling")
_SECTIONS = (
    "transformer_layer_config",
    "speculators_config",
    "eagle_config",
    "dflash_config",
    "dspark_config",
)

# What trainers save beside a drafter, and no engine computes with.
_UNUSED = ("verifier_lm_head.weight", "verifier_norm.weight", "rotary_emb.inv_freq")


class Adapter(ABC, Generic[Config]):
    """A family gives its own keys of config.json, and overrides the rest where its tensors need it."""

    module_type: ClassVar[type[DraftModel]]
    # Other prefixes that published drafters give their tensors, in the order that they are replaced.
    aliases: ClassVar[dict[str, str]] = {"model.": "", "midlayer.": "layers.0."}

    @abstractmethod
    def read_config(self, stored: ConfigJson, target: TargetConfig, chosen: tuple[int, ...] | None) -> Config:
        """The `chosen` boundaries decide what the config leaves open."""

    @abstractmethod
    def config_json(
        self, config: Config, target: TargetConfig, format: ExportFormat, dtype: str, draft_tokens: int
    ) -> Json:
        """With every setting spelled out, so that no reader's default applies."""

    @abstractmethod
    def torch_shape(self, config: Config) -> Json:
        """What the family's modeling_drafter.py.in needs beyond the shape that all families have."""

    def to_hf(
        self, config: Config, weights: Mapping[str, ArrayLike], format: ExportFormat
    ) -> tuple[Config, HostWeights]:
        """The tensors, and the config that describes them."""
        tensors = {
            stored: np.asarray(weights[name]).T if _is_transposed(name) else np.asarray(weights[name])
            for name, stored in self._torch_names(config).items()
        }
        # With the whole vocabulary vLLM has no place for a map, and fails on one.
        if config.draft_vocab_size < config.vocab_size:
            tensors["d2t"], tensors["t2d"] = maps_of(np.asarray(weights[DRAFT_IDS]), config.vocab_size)
        return config, tensors

    def from_hf(self, config: Config, stored: Json, tensors: HostWeights, source: str | Path) -> HostWeights:
        """Checks every tensor. The embedding and the output layer may be absent."""
        tensors = self.with_usual_names(config, tensors, source)
        draft_ids = _take_draft_ids(tensors, config, source)
        names, shapes = self._torch_names(config), self.module_type.weight_shapes(config)
        _require_names(tensors, names, config, source)
        if (width := tensors["fc.weight"].shape[-1:]) != shapes[FC][:1]:
            raise UserError(
                f"{source} has an fc of input size {list(width)}, which does not fit the "
                f"{len(config.boundaries)} boundaries {list(config.boundaries)} of "
                f"{config.target_hidden_size} channels each. Give the trained ones as --target-layer-ids."
            )
        weights = {}
        for name in (name for name in names if names[name] in tensors):
            tensor, order = tensors[names[name]], -1 if _is_transposed(name) else 1
            check_weight(str(source), names[name], tensor, shapes[name][::order])
            weights[name] = tensor.T if _is_transposed(name) else tensor
        return weights | {DRAFT_IDS: draft_ids}

    def with_usual_names(self, config: Config, stored: HostWeights, source: str | Path) -> HostWeights:
        tensors: HostWeights = {}
        for name, tensor in stored.items():
            for alias, prefix in self.aliases.items():
                if name.startswith(alias):
                    name = prefix + name.removeprefix(alias)
            if name in tensors:
                raise UserError(f"{source} holds {name} twice, under two spellings. Keep one.")
            if not name.endswith(_UNUSED):
                tensors[name] = tensor
        return tensors

    def torch_module(self, config: Config) -> str:
        """The file that `export --torch-module` adds. The drafter's shape is written in, so that it needs no
        reader of configs and no RoPE scalings."""
        layer = config.layer
        rotary_size = layer.latent.qk_rope_head_dim if layer.latent else layer.head_dim
        shape = {
            "windows": list(config.windows),
            "boundaries": list(config.boundaries),
            "eps": layer.rms_norm_eps,
            "frequencies": layer.rope.frequencies(rotary_size).tolist(),
            "amplitude": layer.rope.amplitude,
        } | self.torch_shape(config)
        folder = resources.files(type(self).__module__.rpartition(".")[0])
        template = (folder / "modeling_drafter.py.in").read_text(encoding="utf-8")
        return template.replace("SHAPE = {}", f"SHAPE = {pprint.pformat(shape, width=100, compact=True)}")

    def _torch_names(self, config: Config) -> dict[str, str]:
        """From our name of each weight to PyTorch's. The draft ids become `d2t` and `t2d` instead."""
        names = self.module_type.weight_shapes(config)
        return {name: torch_name(name) for name in names if name != DRAFT_IDS}


def is_speculators(stored: Json) -> bool:
    return "speculators_model_type" in stored or "transformer_layer_config" in stored


def format_of(stored: Json) -> ExportFormat:
    return "speculators" if is_speculators(stored) else "hf"


def drafter_json(values: Json, source: str) -> ConfigJson:
    """Checks what every family's reader relies on."""
    stored = ConfigJson(values, source)
    for key in _SECTIONS:
        stored.section(key)
    if stored.section(STAMP).get("version", STAMP_VERSION) != STAMP_VERSION:
        raise stored.error("was written by a later jaxdraft. Upgrade jaxdraft.")
    return stored


def architecture_in(stored: Json) -> str:
    names = stored.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else "no architecture"


def read_shape(flat: ConfigJson, nested: Json, fixed: Json, target: TargetConfig) -> Json:
    """A `DrafterConfig`'s fields, but for its boundaries. `fixed` has the family's own fixed settings."""
    windows = _read_windows(flat)
    ropes = {key: _for_all_layers(flat.section(key), windows) for key in _ROPE_KEYS}
    for settings in (flat, nested, *ropes.values()):
        for key, value in (_FIXED | fixed).items():
            if settings.get(key) not in (None, value):
                raise flat.error(f"sets {key} to {settings[key]!r}. jaxdraft has no such drafter.")
    with well_typed(flat.source):
        layer = LayerConfig.from_dict(flat | ropes, flat.source)
    vocab_size = flat.size("vocab_size")
    sizes = {"target_hidden_size": layer.hidden_size, "draft_vocab_size": vocab_size}
    sizes |= {key: flat.size(key) for key in sizes if flat.get(key) is not None}
    target.require_sizes(sizes["target_hidden_size"], vocab_size, flat.source)
    return {"layer": layer, "windows": windows, "vocab_size": vocab_size, **sizes}


def require_recorded(chosen: tuple[int, ...], readings: list[tuple[int, ...]], source: str) -> None:
    """`readings` are what the config's layer ids can mean, if it has any."""
    if readings and chosen not in readings:
        raise UserError(
            f"{source} is for boundaries {list(readings[0])}, not {list(chosen)}. "
            "Use features of those boundaries, and leave --target-layer-ids out or give it those."
        )


def fitting_boundaries(
    readings: list[tuple[int, ...]], chosen: tuple[int, ...] | None, target: TargetConfig, source: str
) -> tuple[int, ...]:
    """The `chosen` ones, or else the first of the `readings`."""
    if chosen is not None:
        require_recorded(chosen, readings, source)
        return target.boundaries(chosen)
    try:
        return target.boundaries(readings[0])
    except UserError as error:
        raise UserError(f"{source} does not fit this target. {error}") from None


def left_open(stored: ConfigJson, key: str, in_vllm: bool) -> UserError:
    return stored.error(
        f"does not give {key}, which vLLM then takes as {str(in_vllm).lower()} and speculators as "
        f"{str(not in_vllm).lower()}. Add the value that it was trained with, in a local copy."
    )


def shared_json(config: DrafterConfig, dtype: str) -> Json:
    """At the top in both formats."""
    return {
        "draft_vocab_size": config.draft_vocab_size,
        "target_hidden_size": config.target_hidden_size,
        "tie_word_embeddings": False,
        "dtype": dtype,
    }


def speculators_json(config: DrafterConfig, target: TargetConfig, layer: Json, draft_tokens: int) -> Json:
    return {
        "speculators_model_type": config.family,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": config.family,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_tokens}],
            "verifier": {"architectures": list(target.architectures), "name_or_path": target.name},
        },
        "transformer_layer_config": layer,
    }


def layer_json(config: DrafterConfig, target: TargetConfig) -> Json:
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


def _rope(rope: Rope) -> Json:
    """transformers 5 treats `rope_scaling` as a second name of `rope_parameters`, so both must be equal."""
    parameters = {key: value for key, value in dataclasses.asdict(rope).items() if value is not None}
    both = {"rope_parameters": parameters, "rope_theta": rope.rope_theta}
    return both if rope.rope_type == "default" else both | {"rope_scaling": parameters}


def _windows(windows: Windows) -> Json:
    sizes = sorted({window for window in windows if window})
    if not sizes:
        return {}
    if len(sizes) > 1:
        raise UserError(f"A drafter's config holds one sliding window, and this drafter has {sizes}.")
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    return {"layer_types": kinds, "sliding_window": sizes[0], "use_sliding_window": True}


def _for_all_layers(rope: ConfigJson, windows: Windows) -> Json:
    """RoPE's settings may be nested by the type of a layer."""
    if not any(isinstance(value, dict) for value in rope.values()):
        return rope
    first, *others = (rope.get("sliding_attention" if window else "full_attention") for window in windows)
    if not isinstance(first, dict) or any(other != first for other in others):
        raise rope.error(
            "gives RoPE's settings by layer type, and no one entry covers all of its layers. "
            "jaxdraft has one RoPE for all. If it was trained with one, give only that, in a local copy."
        )
    return first


def _read_windows(flat: ConfigJson) -> Windows:
    kinds = flat.get("layer_types") or []
    if not isinstance(kinds, list) or any(k not in ("full_attention", "sliding_attention") for k in kinds):
        raise flat.error(f"must list full_attention or sliding_attention in layer_types: {kinds!r}.")
    if "sliding_attention" in kinds:
        flat.size("sliding_window")
    windows = read_windows(flat)
    if not kinds and not any(windows) and flat.get("sliding_window") and flat.get("use_sliding_window", True):
        console.warn(
            f"{flat.source} has a sliding_window but no layer_types. Taking full attention, as the engines "
            'do. If the drafter was trained with the window, add "layer_types": ["sliding_attention"].'
        )
    return windows


def _take_draft_ids(tensors: HostWeights, config: DrafterConfig, source: str | Path) -> np.ndarray:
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


def _require_names(
    tensors: HostWeights, names: dict[str, str], config: DrafterConfig, source: str | Path
) -> None:
    optional = (EMBEDDING, LM_HEAD) if config.layer.hidden_size == config.target_hidden_size else ()
    missing = [stored for name, stored in names.items() if stored not in tensors and name not in optional]
    unknown = sorted(tensors.keys() - names.values())
    if missing or unknown:
        found = {"lacks": missing, "holds the unknown": unknown}
        listed = " and ".join(f"{verb} {', '.join(held[:4])}" for verb, held in found.items() if held)
        raise UserError(
            f"{source} is not the {config.title} drafter that its {CONFIG} describes: it {listed}. "
            "Check the architecture, the layer count and the flags there."
        )


def _is_transposed(name: str) -> bool:
    """Our kernels are [in, out], and PyTorch's [out, in]."""
    return name.endswith(".kernel")
