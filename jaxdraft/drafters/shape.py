"""A new drafter's decoder layer, from the settings and the target; and a pretrained one's, against them."""

import dataclasses
import json
import math
from typing import Any

from jaxdraft.config.declare import flag
from jaxdraft.config.head import HeadSettings
from jaxdraft.drafters.config import DrafterConfig
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import LayerConfig, TargetConfig, read_rope
from jaxdraft.ops.rope import Rope

_FLASHINFER_HEAD_DIMS = (64, 128, 256)


def new_layer(settings: HeadSettings, target: TargetConfig) -> LayerConfig:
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


def with_own_defaults(settings: HeadSettings, begun: DrafterConfig) -> HeadSettings:
    """These defaults depend on the release, so a run that has begun keeps its own."""
    own: dict[str, Any] = {
        "num_attention_heads": begun.layer.num_heads,
        "intermediate_size": begun.layer.intermediate_size,
        "head_dim": None if begun.layer.latent else begun.layer.head_dim,
        "sliding_window": max(window or 0 for window in begun.windows),
    }
    return dataclasses.replace(settings, **{n: own[n] for n in own if getattr(settings, n) is None})


def _default_head_dim(base: LayerConfig) -> int:
    """An MLA target's `head_dim` is a mere quotient, such as 56, for which SGLang may have no kernel."""
    return next(
        (n for n in (base.head_dim, base.value_shape[1]) if n in _FLASHINFER_HEAD_DIMS), base.head_dim
    )


def _default_heads(settings: HeadSettings, base: LayerConfig) -> int:
    """The engines want a count that divides the hidden size, but not of a Qwen3-style drafter."""
    if settings.draft_arch == "qwen3":
        return base.num_heads
    # In these steps, the heads can still be divided between as many cards as the target's.
    counts = range(base.num_heads, 0, -math.gcd(base.num_heads, base.hidden_size))
    group = settings.num_key_value_heads or 1
    return next((n for n in counts if base.hidden_size % n == 0 and n % group == 0), base.num_heads)


def _default_width(target: TargetConfig) -> int:
    """Where a config gives the width of one small expert, a token passes through several."""
    width, hidden = target.layer.intermediate_size, target.layer.hidden_size
    return 4 * hidden if width == target.expert_width and width < 2 * hidden else width


def _rope(settings: HeadSettings, base: Rope) -> Rope:
    if settings.rope_theta is None and settings.rope_scaling is None:
        return base
    try:
        scaling = dict(json.loads(settings.rope_scaling or "{}"))
    except (ValueError, TypeError):
        raise UserError(f"--rope-scaling must be a JSON object, not {settings.rope_scaling!r}.") from None
    theta = settings.rope_theta or base.rope_theta
    return read_rope({"rope_theta": theta, "rope_scaling": scaling}, "--rope-scaling")


def require_same_shape(
    settings: HeadSettings, config: DrafterConfig, own: dict[str, object], source: str
) -> None:
    """A flag may repeat what the pretrained drafter has, but not contradict it. `own` has the values of the
    family's own settings."""
    layer = config.layer
    facts = own | {
        "draft_arch": "mla" if layer.latent else "qwen3" if layer.qk_norm else "llama",
        "num_layers": config.num_layers,
        "num_attention_heads": layer.num_heads,
        "num_key_value_heads": layer.num_kv_heads,
        "head_dim": layer.head_dim,
        "intermediate_size": layer.intermediate_size,
        "rope_theta": layer.rope.rope_theta,
        "draft_vocab_size": config.draft_vocab_size,
    }
    given = dict(vars(settings))
    if settings.draft_vocab_size:
        given["draft_vocab_size"] = min(settings.draft_vocab_size, config.vocab_size)
    if settings.rope_scaling is not None:
        facts["rope_scaling"], given["rope_scaling"] = layer.rope, _rope(settings, layer.rope)
    for name, fact in facts.items():
        if given[name] not in (None, fact):
            raise UserError(
                f"{flag(name)} is {given[name]}, but {source} has {fact}. "
                "A pretrained drafter keeps its shape: leave the setting out."
            )
