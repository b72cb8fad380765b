"""What the drafters of every family have: a shape, and a module with an embedding and an output layer."""

import dataclasses
import functools
import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxdraft.config.drafter import HeadSettings
from jaxdraft.config.fields import flag
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import LayerConfig, TargetConfig, read_rope, restored_fields
from jaxdraft.models.layers import Linear, Weights, weights_of, with_weights
from jaxdraft.ops.products import product
from jaxdraft.ops.rope import Rope

EMBEDDING = "embed_tokens.embedding"
LM_HEAD = "lm_head.kernel"
FC = "fc.kernel"
DRAFT_IDS = "draft_ids"

_FLASHINFER_HEAD_DIMS = (64, 128, 256)

HostWeights = dict[str, np.ndarray]
Config = TypeVar("Config", bound="DrafterConfig")


@dataclass(frozen=True)
class DrafterConfig:
    """A family adds its own fields."""

    family: ClassVar[str]  # as in --speculator-type
    title: ClassVar[str]  # for people
    layer: LayerConfig
    windows: tuple[int | None, ...]  # one a layer; a window of W keys includes the query's own
    boundaries: tuple[int, ...]
    target_hidden_size: int
    vocab_size: int
    draft_vocab_size: int

    @property
    def method(self) -> str:
        """The engines' name for the code that runs it."""
        return self.family

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def draft_tokens(self) -> int | None:
        """The length of every draft, or None if a draft may have any length."""
        return None

    @property
    def reach(self) -> int:
        """How many earlier tokens the sliding windows let a position depend on; 0 without windows."""
        return sum(window or 0 for window in self.windows)

    def facts(self) -> dict[str, str]:
        """For the model card."""
        kind = "MLA" if self.layer.latent else "Qwen3" if self.layer.qk_norm else "Llama"
        return {
            "Layers": f"{self.num_layers}, {kind}",
            "Reads the target's states after this many layers": ", ".join(map(str, self.boundaries)),
            "Draft vocabulary": f"{self.draft_vocab_size:,} of {self.vocab_size:,} tokens",
            "Sliding window": str(max(window or 0 for window in self.windows) or "none"),
        }

    def require_fit(self, target: TargetConfig, name: str) -> None:
        target.require_sizes(self.target_hidden_size, self.vocab_size, name)
        target.boundaries(self.boundaries)

    def require_exportable(self, format: str) -> None:
        if format == "speculators" and self.layer.latent:
            raise UserError("The speculators format has no MLA drafter. Use --format hf.")

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        return cls(**restored_fields(stored))


class DraftModel(nnx.Module):
    """A family adds the layers between these two. It computes in the type of its weights."""

    lm_head: Linear

    def __init__(self, config: DrafterConfig, rngs: nnx.Rngs) -> None:
        self.embed_tokens = nnx.Embed(config.vocab_size, config.layer.hidden_size, rngs=rngs)
        # The target's id of each draft token, in ascending order.
        self.draft_ids = nnx.Variable(jnp.arange(config.draft_vocab_size))

    @classmethod
    @functools.cache
    def abstract(cls, config: DrafterConfig) -> Any:
        """The module, with shapes in place of its weights."""
        return jax.eval_shape(lambda: cls(config, nnx.Rngs(0)))

    @classmethod
    def build(cls, config: DrafterConfig, weights: Weights) -> Self:
        return with_weights(cls.abstract(config), weights)

    @classmethod
    def weight_shapes(cls, config: DrafterConfig) -> dict[str, tuple[int, ...]]:
        return {name: weight.shape for name, weight in weights_of(cls.abstract(config)).items()}

    @classmethod
    def matrix_sizes(cls, config: DrafterConfig) -> dict[str, int]:
        return {name: math.prod(s) for name, s in cls.weight_shapes(config).items() if len(s) == 2}

    @classmethod
    def guided_weights(cls, config: Any, random: HostWeights) -> HostWeights:
        """What `--init guided` changes. Random weights at full strength make confident, wrong logits, which
        the first steps must undo."""
        return {name: random[name] / 5 for name in random if name.endswith("down_proj.kernel")}

    @classmethod
    def token_columns(cls, config: Any) -> tuple[str, ...]:
        """The kernels that have a column for each draft token, and whose products add up to its logit."""
        return (LM_HEAD,)

    @property
    def dtype(self) -> jnp.dtype:
        return self.embed_tokens.embedding[...].dtype

    @jax.named_scope("lm_head")
    def logits(self, normed: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens draft_vocab"]:
        """In float32, since bfloat16 cannot tell nearly equal logits apart."""
        return product(normed, self.lm_head.kernel.get_value(), jnp.float32)


def cast_weights(weights: Weights, dtype: jax.typing.DTypeLike) -> Weights:
    return {name: weight if name == DRAFT_IDS else weight.astype(dtype) for name, weight in weights.items()}


def new_shape(settings: HeadSettings, target: TargetConfig, draft_vocab_size: int) -> dict[str, Any]:
    """A `DrafterConfig`'s fields, but for its windows and boundaries."""
    return {
        "layer": _new_layer(settings, target),
        "target_hidden_size": target.layer.hidden_size,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": min(draft_vocab_size, target.vocab_size),
    }


def with_own_defaults(settings: HeadSettings, begun: DrafterConfig) -> HeadSettings:
    """These defaults depend on the release, so a run that has begun keeps its own."""
    own: dict[str, Any] = {
        "num_attention_heads": begun.layer.num_heads,
        "intermediate_size": begun.layer.intermediate_size,
        "head_dim": None if begun.layer.latent else begun.layer.head_dim,
        "sliding_window": max(window or 0 for window in begun.windows),
    }
    return dataclasses.replace(settings, **{n: own[n] for n in own if getattr(settings, n) is None})


def adapted_shape(
    settings: HeadSettings, start: DrafterConfig, own: dict[str, object], source: str
) -> dict[str, Any]:
    """A `DrafterConfig`'s fields for a run that begins as `start`.

    A flag may repeat what shapes its tensors, but not contradict it. `own` has the family's such settings.
    """
    layer, rope = start.layer, start.layer.rope
    facts = own | {
        "draft_arch": "mla" if layer.latent else "qwen3" if layer.qk_norm else "llama",
        "num_layers": start.num_layers,
        "num_attention_heads": layer.num_heads,
        "num_key_value_heads": layer.num_kv_heads,
        "head_dim": layer.head_dim,
        "intermediate_size": layer.intermediate_size,
    }
    for name, fact in facts.items():
        if (given := getattr(settings, name)) not in (None, fact):
            raise UserError(
                f"{flag(name)} is {given}, but {source} has {fact}. "
                "A starting drafter's tensors keep their shapes: leave the setting out."
            )
    size = min(settings.draft_vocab_size or start.draft_vocab_size, start.vocab_size)
    if size < start.draft_vocab_size:
        raise UserError(
            f"--draft-vocab-size is {size:,}, but {source} has {start.draft_vocab_size:,}. "
            "A starting drafter's vocabulary can only grow: leave the setting out."
        )
    if settings.rope_scaling is None:
        rope = dataclasses.replace(rope, rope_theta=settings.rope_theta or rope.rope_theta)
    else:
        rope = _rope(settings, rope)
    return {
        "layer": dataclasses.replace(layer, rope=rope),
        "windows": _adapted_windows(settings, start),
        "draft_vocab_size": size,
    }


def windows_of(layers: int, window: int | None, full: Collection[int]) -> tuple[int | None, ...]:
    """`full` has the layers that have none."""
    if full and max(full) >= layers:
        raise UserError(f"--full-attention-indices names layer {max(full)}, and the last is {layers - 1}.")
    return tuple(None if number in full else window or None for number in range(layers))


def _adapted_windows(settings: HeadSettings, start: DrafterConfig) -> tuple[int | None, ...]:
    """The window's size and the layers that have it each stay, unless a flag names others."""
    own, full = max(window or 0 for window in start.windows), settings.full_attention_indices
    size = own if settings.sliding_window is None else settings.sliding_window
    if own and not full:
        full = tuple(number for number, window in enumerate(start.windows) if not window)
    return windows_of(start.num_layers, size, full)


def _new_layer(settings: HeadSettings, target: TargetConfig) -> LayerConfig:
    base, latent = target.layer, settings.draft_arch == "mla"
    if latent and base.latent is None:
        raise UserError(f"--draft-arch mla takes its sizes from the target, and {target.name} has no MLA.")
    heads = settings.num_attention_heads or _default_heads(settings, base)
    kv_heads = settings.num_key_value_heads or math.gcd(min(base.num_kv_heads, heads), heads)
    layer = LayerConfig(
        hidden_size=base.hidden_size,
        intermediate_size=settings.intermediate_size or _default_width(target),
        num_heads=heads,
        num_kv_heads=heads if latent else kv_heads,
        head_dim=settings.head_dim or (base.head_dim if latent else _default_head_dim(base)),
        rms_norm_eps=base.rms_norm_eps,
        rope=_rope(settings, base.rope),
        qk_norm=settings.draft_arch == "qwen3",
        latent=base.latent if latent else None,
    )
    if latent and (settings.head_dim or settings.num_key_value_heads not in (None, heads)):
        raise UserError("--head-dim and --num-key-value-heads do not apply to --draft-arch mla.")
    if layer.num_heads % layer.num_kv_heads:
        raise UserError(
            f"--num-key-value-heads is {layer.num_kv_heads}, which must divide the {heads} heads."
        )
    if not latent and layer.head_dim % 2:
        raise UserError(f"--head-dim is {layer.head_dim}, and RoPE needs an even one.")
    return layer


def _default_head_dim(base: LayerConfig) -> int:
    """An MLA target's `head_dim` is a mere quotient, such as 56, for which SGLang may have no kernel."""
    return next(
        (n for n in (base.head_dim, base.value_shape[1]) if n in _FLASHINFER_HEAD_DIMS), base.head_dim
    )


def _default_heads(settings: HeadSettings, base: LayerConfig) -> int:
    """The engines want a count that divides the hidden size, but not of a Qwen3-style drafter."""
    if settings.draft_arch == "qwen3":
        return base.num_heads
    # In these steps, the heads can still be divided between as many GPUs as the target's.
    counts = range(base.num_heads, 0, -math.gcd(base.num_heads, base.hidden_size))
    group = settings.num_key_value_heads or 1
    return next((n for n in counts if base.hidden_size % n == 0 and n % group == 0), base.num_heads)


def _default_width(target: TargetConfig) -> int:
    """Where a config gives the width of one small expert, or of an MLP beside experts, a token has more."""
    width, hidden = target.layer.intermediate_size, target.layer.hidden_size
    is_small = width < (2 * hidden if width == target.expert_width else hidden)
    return 4 * hidden if target.expert_width and is_small else width


def _rope(settings: HeadSettings, base: Rope) -> Rope:
    if settings.rope_theta is None and settings.rope_scaling is None:
        return base
    try:
        scaling = dict(json.loads(settings.rope_scaling or "{}"))
    except (ValueError, TypeError):
        raise UserError(f"--rope-scaling must be a JSON object, not {settings.rope_scaling!r}.") from None
    theta = settings.rope_theta or base.rope_theta
    return read_rope({"rope_theta": theta, "rope_scaling": scaling}, "--rope-scaling")
