"""The shapes of targets and drafters, and reading them from Hugging Face configs or a run's record."""

import dataclasses
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxdraft import files, hub
from jaxdraft.config.target import HeadConfig
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.models.hf_config import ConfigJson, head_in, language_model
from jaxdraft.ops.rope import Rope

_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_FOUR_BITS = re.compile(r'bits": 4|fp4|4bit": true', re.IGNORECASE)
_FP8_CACHE = re.compile(r'"kv_cache_(scheme|quant_algo)": ["{]')
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
# Families for which transformers fills in absent layer_types, with full layers among the sliding ones.
_ALTERNATING = re.compile("gemma|gpt_oss|exaone|olmo3|qwen[23]$")


@dataclass(frozen=True)
class LatentConfig:
    """The sizes of multi-head latent attention (MLA), under DeepSeek's names."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


@dataclass(frozen=True)
class LayerConfig:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float
    rope: Rope
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    latent: LatentConfig | None = None

    @property
    def key_shape(self) -> tuple[int, int]:
        if self.latent:
            return self.num_heads, self.latent.qk_nope_head_dim + self.latent.qk_rope_head_dim
        return self.num_kv_heads, self.head_dim

    @property
    def value_shape(self) -> tuple[int, int]:
        return (self.num_heads, self.latent.v_head_dim) if self.latent else self.key_shape

    @classmethod
    def from_dict(cls, values: dict[str, Any], source: str) -> "LayerConfig":
        """Reads a flat Hugging Face config. `source` names it in messages."""
        config = ConfigJson({"rms_norm_eps": 1e-6} | values, source)
        hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        model_type = config.get("model_type", "")
        usual_head_dim = 128 if model_type == "qwen3" else hidden_size // num_heads
        config.optional_size("q_lora_rank")
        latent = None
        if config.get("kv_lora_rank"):
            sizes = (config.size(field.name) for field in dataclasses.fields(LatentConfig)[1:])
            latent = LatentConfig(config.get("q_lora_rank"), *sizes)
        return cls(
            hidden_size=hidden_size,
            intermediate_size=config.size("intermediate_size"),
            num_heads=num_heads,
            num_kv_heads=config.optional_size("num_key_value_heads") or num_heads,
            head_dim=config.optional_size("head_dim") or usual_head_dim,
            rms_norm_eps=config.number("rms_norm_eps"),
            rope=read_rope(config, source),
            qk_norm=model_type.startswith("qwen3"),
            qkv_bias=model_type == "qwen2" or bool(config.get("attention_bias")),
            output_bias=model_type != "qwen2" and bool(config.get("attention_bias")),
            mlp_bias=bool(config.get("mlp_bias")),
            latent=latent,
        )


@dataclass(frozen=True)
class TargetConfig:
    """What jaxdraft needs to know of any target, whether or not it can run it."""

    name: str
    model_type: str
    architectures: tuple[str, ...]
    layer: LayerConfig
    windows: tuple[int | None, ...]  # one a layer
    vocab_size: int
    max_positions: int
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    # Runs of format version 1 did not record these.
    expert_width: int = 0
    remote_code: bool = False  # whether an engine must run code that comes with the target
    weight_bytes: int = 0
    cached_layers: int = 0
    fp8_cache: bool = False  # whether its config asks an engine for one
    unlisted_window: int | None = None  # a sliding_window that the config gives without layer_types
    head: HeadConfig = dataclasses.field(default_factory=HeadConfig)

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def shared_window(self) -> int | None:
        """vLLM gives it to every layer that has none of its own, and so to a drafter's."""
        window = self.windows[0] if all(self.windows) else self.unlisted_window
        return window if window and window < self.max_positions else None

    @classmethod
    def from_dict(cls, whole: dict[str, Any], name: str) -> "TargetConfig":
        config = ConfigJson(_with_usual_keys(language_model(whole)), f"{name}'s config.json")
        eos, hidden_size = config.get("eos_token_id"), config.size("hidden_size")
        # A target's layer is only the model for a drafter's, unless the built-in target runs it. So one that
        # is all experts, or has a RoPE scaling that jaxdraft lacks, can still be drafted for.
        if config.get("intermediate_size") is None:
            config["intermediate_size"] = 4 * hidden_size
        if (rope := _rope_values(config))["rope_type"] not in _ROPE_NEEDS:
            config.update(rope_parameters={"rope_theta": rope["rope_theta"]}, rope_scaling=None)
        layer = LayerConfig.from_dict(config, config.source)
        heads = layer.num_heads + (0 if layer.latent else layer.num_kv_heads)
        return cls(
            name=name,
            model_type=config.get("model_type", ""),
            architectures=tuple(whole.get("architectures") or ()),
            layer=layer,
            windows=read_windows(config),
            vocab_size=config.size("vocab_size"),
            max_positions=config.size("max_position_embeddings"),
            bos_token_id=config.get("bos_token_id"),
            eos_token_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
            expert_width=_expert_width(config),
            remote_code=bool(config.get("auto_map")),
            weight_bytes=_weight_bytes(config, 2 * heads * layer.value_shape[1]),
            cached_layers=_cached_layers(config),
            fp8_cache=bool(_FP8_CACHE.search(json.dumps(config.get("quantization_config")))),
            unlisted_window=_unlisted_window(config),
            head=head_in(config),
        )

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "TargetConfig":
        return cls(**restored_fields(stored)).with_head(HeadConfig(**stored.get("head", {})))

    def with_head(self, measured: HeadConfig | None) -> "TargetConfig":
        return dataclasses.replace(self, head=measured or self.head)

    def require_sizes(self, hidden_size: int, vocab_size: int, drafter: str) -> None:
        if (hidden_size, vocab_size) != (self.layer.hidden_size, self.vocab_size):
            raise UserError(
                f"{drafter} is for a target of hidden size {hidden_size} and {vocab_size} tokens, but "
                f"{self.name} has {self.layer.hidden_size} and {self.vocab_size}. "
                "Give the drafter's own target as --target."
            )

    def boundaries(self, chosen: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """Checks the chosen boundaries, or gives the default ones."""
        layers = self.num_layers
        boundaries = (2, layers // 2, layers - 3) if chosen is None else chosen
        if boundaries and list(boundaries) == sorted(set(boundaries) & set(range(layers + 1))):
            return boundaries
        if chosen is None:
            raise UserError(
                f"{self.name} has {layers} layers, so the default boundaries {list(boundaries)} collide. "
                f"Choose ascending ones from 0 to {layers} with --target-layer-ids."
            )
        raise UserError(
            f"The layer ids {list(boundaries)} must ascend, without repeats, from 0 to at most {layers}: "
            f"{self.name} has {layers} layers, and engines join the states in that order."
        )


def restored_fields(stored: dict[str, Any]) -> dict[str, Any]:
    layer = stored["layer"]
    latent = LatentConfig(**layer["latent"]) if layer["latent"] else None
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
    return fields | {"layer": LayerConfig(**layer | {"rope": Rope(**layer["rope"]), "latent": latent})}


@contextmanager
def well_typed(source: str) -> Iterator[None]:
    """Around the reading of another program's config, in which any value may have any type."""
    try:
        yield
    except (AttributeError, TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"{source} has a value of the wrong type: {error}.") from error


def read_rope(config: dict[str, Any], source: str) -> Rope:
    values = _rope_values(config)
    kind = values["rope_type"]
    if kind not in _ROPE_NEEDS:
        raise UserError(f"{source} asks for {kind} RoPE. jaxdraft knows {', '.join(_ROPE_NEEDS)}.")
    names = {field.name for field in dataclasses.fields(Rope)}
    for key in sorted(names & values.keys() - {"rope_type", "truncate"}):
        if values[key] != 0 or key in ("rope_theta", "attention_factor"):
            ConfigJson(values, source).number(key, above=key == "rope_theta")
    if kind == "default":
        return Rope(float(values["rope_theta"]))
    if kind == "yarn" and "max_position_embeddings" in config:
        values.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if missing := [key for key in _ROPE_NEEDS[kind] if key not in values]:
        raise UserError(f"{source} asks for {kind} RoPE, but gives no {missing[0]}.")
    rope = Rope(**{key: values[key] for key in names & values.keys()})
    with suppress(TypeError, ValueError, ArithmeticError):
        if isinstance(rope.truncate, bool | None) and np.isfinite(rope.frequencies(2)).all():
            return rope
    raise UserError(f"{source} must give the RoPE settings as positive numbers.")


def read_windows(config: ConfigJson) -> tuple[int | None, ...]:
    layers = config.size("num_hidden_layers")
    window = config.get("sliding_window")
    if kinds := config.get("layer_types"):
        if len(kinds) != layers:
            raise config.error(f"has {layers} layers but {len(kinds)} layer_types.")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if config.get("model_type", "").startswith("qwen"):
        first = config.get("max_window_layers", 28) if config.get("use_sliding_window") else layers
        return tuple(window if index >= first else None for index in range(layers))
    return (window if config.get("model_type") == "mistral" else None,) * layers


def _rope_values(config: dict[str, Any]) -> dict[str, Any]:
    """From either spelling: `rope_parameters`, or `rope_theta` with `rope_scaling`."""
    given = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    given = given.get("full_attention") or given.get("sliding_attention") or given
    values = {key: value for key, value in given.items() if value is not None}
    values.setdefault("rope_theta", config.get("rope_theta") or 10000.0)
    kind = values.get("rope_type") or values.get("type", "default")
    # On text, the three position axes of M-RoPE coincide, which makes it plain RoPE.
    return values | {"rope_type": {"mrope": "default", "deepseek_yarn": "yarn"}.get(kind, kind)}


def _with_usual_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Some families spell two settings in their own way, Nemotron-H among them."""
    spelled = {
        "num_hidden_layers": len(
            config.get("layers_block_type") or config.get("hybrid_override_pattern") or ()
        ),
        "rms_norm_eps": config.get("layer_norm_epsilon") or config.get("norm_eps"),
    }
    implied = {"sliding_window": 4096} if config.get("model_type") == "mistral" else {}  # by transformers
    return implied | config | {key: value for key, value in spelled.items() if value and not config.get(key)}


def _unlisted_window(config: ConfigJson) -> int | None:
    family = config.get("model_type", "")
    if config.get("layer_types") or _ALTERNATING.match(family) or not config.get("sliding_window"):
        return None
    is_used = config.get("use_sliding_window", not family.startswith("qwen"))
    return config.size("sliding_window") if is_used else None


def _expert_width(config: dict[str, Any]) -> int:
    """Of one expert's MLP, or 0 if there are no experts."""
    return _count(config, "moe_intermediate_size", "intermediate_size") if _count(config, *_EXPERTS) else 0


def _cached_layers(config: dict[str, Any]) -> int:
    """Those whose cache grows with the context."""
    kinds = config.get("layer_types") or config.get("layers_block_type")
    if not isinstance(kinds, list):
        return config["num_hidden_layers"]
    return sum(kind not in ("sliding_attention", "linear_attention", "mamba", "moe", "mlp") for kind in kinds)


def _weight_bytes(config: dict[str, Any], attention_width: int) -> int:
    """An estimate. `attention_width` is that of a layer's four projections together."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    experts = _count(config, *_EXPERTS) + _count(config, "n_shared_experts")
    expert_layers = layers - _count(config, "first_k_dense_replace") if experts else 0
    dense_layers, attending, matrices = layers - expert_layers, layers, 3
    if isinstance(kinds := config.get("layers_block_type"), list) and "moe" in kinds:
        # Nemotron-H: a layer is a mixer or an MLP, never both, and its MLPs have no gate.
        expert_layers, dense_layers, matrices = kinds.count("moe"), 0, 2
        attending = layers - expert_layers
    expert = (_count(config, "moe_latent_size") or hidden) * _expert_width(config)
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


def describe_target(name: str) -> TargetConfig:
    """For any architecture, even one that jaxdraft cannot train for."""
    with well_typed(f"{name}'s config.json"):
        config = TargetConfig.from_dict(hub.read_config(name), hub.full_name(name))
    return dataclasses.replace(
        config,
        eos_token_ids=_end_tokens(name, config),
        remote_code=config.remote_code or _tokenizer_has_code(name),
    )


def bundled_target(name: str) -> TargetConfig | None:
    """The bundled configs' targets are described in the package, so planning for them needs no network."""
    described = files.CONFIGS / "targets" / f"{name.replace('/', '--')}.json"
    if hub.is_hub_name(name) and described.is_file():
        return TargetConfig.from_dict(files.read_json(described), name)
    return None


def as_it_is_now(recorded: TargetConfig, run: Path, fingerprint: str) -> TargetConfig:
    """A run's target under the name that finds it today, and with what an earlier release did not record."""
    name = hub.locate(recorded.name, run, fingerprint)
    if name == recorded.name and recorded.weight_bytes:
        return recorded
    with suppress(UserError):
        found = describe_target(name) if hub.is_at_hand(name) else bundled_target(name)
        if found and _sizes(found) == _sizes(recorded):
            later = {key: getattr(found, key) for key in ("remote_code", "weight_bytes", "cached_layers")}
            return dataclasses.replace(recorded, name=name, **later)
    return recorded


def _sizes(target: TargetConfig) -> tuple[str, int, int, int]:
    return target.model_type, target.num_layers, target.layer.hidden_size, target.vocab_size


def _end_tokens(name: str, config: TargetConfig) -> tuple[int, ...]:
    """Chat models often list the token that ends a turn only in generation_config."""
    path = hub.fetch(name, "generation_config.json")
    given = files.read_json(path).get("eos_token_id") if path else None
    more = [] if given is None else given if isinstance(given, list) else [given]
    tokens = [*config.eos_token_ids, *more]
    if any(type(token) is not int for token in tokens):
        raise UserError(f"{name}'s configs must give eos_token_id as token ids, not {tokens}.")
    return tuple(dict.fromkeys(tokens))


def _tokenizer_has_code(name: str) -> bool:
    with suppress(DamagedFile):  # Training from features needs no tokenizer.
        if path := hub.fetch(name, "tokenizer_config.json"):
            return bool(files.read_json(path).get("auto_map"))
    return False
