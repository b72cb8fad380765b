"""An EAGLE-3 drafter's shape, and how settings give it.

The EAGLE-3 drafter. Its one `step` serves training and decoding alike.

A new drafter's first weights.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdraft.config.drafter import HeadSettings, Init
from jaxdraft.drafters.config import DrafterConfig, HostWeights, new_layer, random_weights, require_same_shape
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import LayerConfig, TargetConfig
from jaxdraft.models.layers import (
    Attend,
    DecoderLayer,
    Linear,
    Weights,
    linear,
    rms_norm,
    weights_of,
    with_weights,
)
from jaxdraft.models.teacher import TargetHead
from jaxdraft.ops.attention import KeyValues, Ranges, attend_densely, merge_own_keys
from jaxdraft.ops.products import Kernel, product

NORM_FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")


@dataclass(frozen=True)
class Eagle3Config(DrafterConfig):
    family = "eagle3"

    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False

    def facts(self) -> dict[str, str]:
        return super().facts() | {
            "Norm flags": ", ".join(f for f in NORM_FLAGS if getattr(self, f)) or "none"
        }


def new_config(
    settings: HeadSettings, target: TargetConfig, boundaries: tuple[int, ...], draft_vocab_size: int
) -> Eagle3Config:
    layers = settings.num_layers or 1
    window = _window(settings, layers)
    if window is None and settings.draft_arch != "mla":  # Engines give an MLA head no window.
        window = target.shared_window
    return Eagle3Config(
        layer=new_layer(settings, target),
        windows=(window or None,) * layers,
        boundaries=boundaries,
        target_hidden_size=target.layer.hidden_size,
        vocab_size=target.vocab_size,
        draft_vocab_size=min(draft_vocab_size, target.vocab_size),
        norm_before_fc=bool(settings.norm_before_fc),
        fc_norm=not settings.norm_before_fc if settings.fc_norm is None else settings.fc_norm,
        norm_before_residual=bool(settings.norm_before_residual),
        norm_output=settings.norm_output is not False,
    )


def check_pretrained(settings: HeadSettings, config: Eagle3Config, source: str) -> None:
    facts: dict[str, object] = {name: getattr(config, name) for name in NORM_FLAGS}
    given = dataclasses.replace(settings, sliding_window=_window(settings, config.num_layers))
    require_same_shape(given, config, facts | {"sliding_window": config.windows[0] or 0}, source)


def _window(settings: HeadSettings, layers: int) -> int | None:
    if not settings.full_attention_indices:
        return settings.sliding_window
    if set(settings.full_attention_indices) != set(range(layers)):
        raise UserError("--full-attention-indices must name every layer: engines give all layers one window.")
    return 0


FC = "fc.kernel"

# Like `Attend`, with the layer's number first.
AttendInLayer = Callable[[int, Array, KeyValues], Array]


class StepOutput(NamedTuple):
    hidden: Float[Array, "*tokens hidden"]  # the next step's input
    normed: Float[Array, "*tokens hidden"]  # the input of `logits`


class Halves(NamedTuple):
    """Of a kernel that reads [embedding, hidden]. The training step keeps them apart."""

    embedding: Kernel
    hidden: Kernel

    @classmethod
    def of(cls, layer: Linear) -> "Halves":
        kernel = layer.kernel.get_value()
        return kernel if isinstance(kernel, Halves) else cls(*jnp.split(kernel, 2))


class FirstLayer(DecoderLayer):
    """Its attention reads [embedding, hidden]. The halves are projected apart and summed, because the
    embedding's half is the same at every step that meets a token."""

    def __init__(self, config: Eagle3Config, rngs: nnx.Rngs) -> None:
        size = config.layer.hidden_size
        super().__init__(config.layer, rngs, input_size=2 * size)
        self.hidden_norm = rms_norm(size, config.layer, rngs)
        self.norm_before_residual = config.norm_before_residual

    def project_embedding(self, embedding: Array) -> list[Array]:
        normed, layers = self.input_layernorm(embedding), self.self_attn.projections
        return [layer.add_bias(product(normed, Halves.of(layer).embedding)) for layer in layers]

    def combine(self, embedded: list[Array], hidden: Array, positions: Array, attend: Attend) -> Array:
        with jax.named_scope("projections"):
            normed = self.hidden_norm(hidden)
            halves = zip(embedded, self.self_attn.projections, strict=True)
            projected = [half + product(normed, Halves.of(layer).hidden) for half, layer in halves]
        return self.finish(normed if self.norm_before_residual else hidden, projected, positions, attend)


class Drafter(nnx.Module):
    """Computes in the type of its weights."""

    def __init__(self, config: Eagle3Config, rngs: nnx.Rngs) -> None:
        self.config = config
        layer, states = config.layer, len(config.boundaries)
        self.embed_tokens = nnx.Embed(config.vocab_size, layer.hidden_size, rngs=rngs)
        if config.norm_before_fc:
            self.input_norm = rms_norm(states * config.target_hidden_size, layer, rngs)
        if config.fc_norm:
            self.fc_norm = nnx.List([rms_norm(config.target_hidden_size, layer, rngs) for _ in range(states)])
        self.fc = linear(states * config.target_hidden_size, layer.hidden_size, rngs)
        later = [DecoderLayer(layer, rngs) for _ in config.windows[1:]]
        self.layers: nnx.List[Any] = nnx.List([FirstLayer(config, rngs), *later])
        self.norm = rms_norm(layer.hidden_size, layer, rngs)
        self.lm_head = linear(layer.hidden_size, config.draft_vocab_size, rngs)
        # The target's id of each draft token, in ascending order.
        self.draft_ids = nnx.Variable(jnp.arange(config.draft_vocab_size))

    @property
    def dtype(self) -> jnp.dtype:
        return self.embed_tokens.embedding[...].dtype

    def __call__(
        self,
        token_ids: Int[Array, "tokens"],
        aux_states: Float[Array, "tokens boundaries target"],
        steps: int = 3,
    ) -> Float[Array, "steps tokens draft_vocab"]:
        """The dense unroll of one sample, shifted as in a row. Position t of step k takes the token k places
        on, and its last k positions mean nothing. It holds every score and logit at once."""
        places = jnp.arange(len(token_ids))
        seen: list[list[KeyValues]] = [[] for _ in self.layers]

        def attend(step: int, layer: int, queries: Array, own: KeyValues) -> Array:
            seen[layer].append(own)
            window, (context, *later) = self.config.windows[layer], seen[layer]
            first = places + step - window + 1 if window else jnp.zeros_like(places)
            attended = attend_densely(queries, context, Ranges(first, places))
            return merge_own_keys(attended, queries, later[-(window or step) :])

        hidden, logits = self.fuse(aux_states), []
        for step in range(steps):
            embedded = self.embed(jnp.roll(token_ids, -step))
            hidden, normed = self.step(embedded, hidden, places + step, functools.partial(attend, step))
            logits.append(self.logits(normed))
        return jnp.stack(logits)

    @jax.named_scope("fc")
    def fuse(self, aux_states: Float[Array, "*tokens boundaries target"]) -> Float[Array, "*tokens hidden"]:
        """The hidden state that step 0 starts from."""
        joined = aux_states.astype(self.dtype).reshape(*aux_states.shape[:-2], -1)
        if self.config.norm_before_fc:
            joined = self.input_norm(joined)
        if self.config.fc_norm:
            states = zip(self.fc_norm, jnp.split(joined, len(self.fc_norm), axis=-1), strict=True)
            joined = jnp.concatenate([norm(state) for norm, state in states], axis=-1)
        return self.fc(joined)

    @jax.named_scope("projections")
    def embed(self, token_ids: Int[Array, "*tokens"]) -> list[Array]:
        """What the first layer takes from these target token ids; each array has their leading axes."""
        return self.layers[0].project_embedding(self.embed_tokens.embedding[...][token_ids])

    def step(
        self,
        embedded: list[Array],
        hidden: Float[Array, "*tokens hidden"],
        positions: Int[Array, "*tokens"],
        attend: AttendInLayer,
    ) -> StepOutput:
        hidden = self.layers[0].combine(embedded, hidden, positions, functools.partial(attend, 0))
        for number in range(1, len(self.layers)):
            hidden = self.layers[number](hidden, positions, functools.partial(attend, number))
        normed = self.norm(hidden)
        return StepOutput(normed if self.config.norm_output else hidden, normed)

    @jax.named_scope("lm_head")
    def logits(self, normed: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens draft_vocab"]:
        """In float32, since bfloat16 cannot tell nearly equal logits apart."""
        return product(normed, self.lm_head.kernel.get_value(), jnp.float32)


@functools.cache
def _abstract(config: Eagle3Config) -> Drafter:
    return jax.eval_shape(lambda: Drafter(config, nnx.Rngs(0)))


def weight_shapes(config: Eagle3Config) -> dict[str, tuple[int, ...]]:
    return {name: weight.shape for name, weight in weights_of(_abstract(config)).items()}


def input_kernels(config: Eagle3Config) -> list[str]:
    """The names of the kernels that read [embedding, hidden]."""
    attention = _abstract(config).layers[0].self_attn
    names = {id(layer): name for name, layer in vars(attention).items()}
    return [f"layers.0.self_attn.{names[id(layer)]}.kernel" for layer in attention.projections]


def build_drafter(config: Eagle3Config, weights: Weights) -> Drafter:
    return with_weights(_abstract(config), weights)


_QUERIES, _KEYS, _VALUES = (f"layers.0.self_attn.{name}_proj.kernel" for name in "qkv")


def new_weights(
    config: Eagle3Config, ends: TargetHead, draft_ids: Int[np.ndarray, "draft_vocab"], seed: int, init: Init
) -> HostWeights:
    weights = random_weights(lambda rngs: Drafter(config, rngs), ends, draft_ids, seed)
    if init == "guided":
        weights |= _quiet_output(weights, ends)
        if config.layer.latent is None:
            weights |= _attend_to_newest_token(weights, config.layer)
    return weights


def _quiet_output(weights: HostWeights, ends: TargetHead) -> HostWeights:
    """Random weights at full strength make confident, wrong logits, which the first steps must undo."""
    noisy = [name for name in weights if name == FC or name.endswith("down_proj.kernel")]
    return {name: weights[name] / 5 for name in noisy} | {"norm.scale": ends.final_norm / 3}


def _attend_to_newest_token(weights: HostWeights, layer: LayerConfig) -> HostWeights:
    """The newest token says most about the next, and reaches the residual through attention alone.

    A query that equals its own key, of unit variance, scores sqrt(head_dim) with itself and about 0 with the
    rest. The values start by carrying only the embedding.
    """
    keys = math.sqrt(3) * weights[_KEYS]  # The uniform start has a variance of 1/3.
    by_head = keys.reshape(len(keys), layer.num_kv_heads, layer.head_dim)
    queries = by_head.repeat(layer.num_heads // layer.num_kv_heads, axis=1).reshape(len(keys), -1)
    values = weights[_VALUES].copy()
    values[layer.hidden_size :] = 0
    return {_QUERIES: queries, _KEYS: keys, _VALUES: values}
