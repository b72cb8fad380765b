"""The EAGLE-3 drafter: its shape and its module, whose one `step` serves training and decoding alike."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdraft.drafters.config import FC, DrafterConfig, DraftModel, HostWeights
from jaxdraft.models.architecture import LayerConfig
from jaxdraft.models.layers import Attend, DecoderLayer, Linear, linear, rms_norm
from jaxdraft.ops.attention import KeyValues, Ranges, attend_densely, merge_own_keys
from jaxdraft.ops.products import Weight, product

NORM_FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
QUERIES, KEYS, VALUES, OUTPUT = (f"layers.0.self_attn.{name}_proj.kernel" for name in "qkvo")

# Like `Attend`, with the layer's number first.
AttendInLayer = Callable[[int, Array, KeyValues], Array]


@dataclass(frozen=True)
class Eagle3Config(DrafterConfig):
    family = "eagle3"
    title = "EAGLE-3"

    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False

    @property
    def norm_flags(self) -> dict[str, Any]:
        return {flag: getattr(self, flag) for flag in NORM_FLAGS}

    def facts(self) -> dict[str, str]:
        return super().facts() | {"Norm flags": ", ".join(filter(self.norm_flags.get, NORM_FLAGS)) or "none"}


class StepOutput(NamedTuple):
    hidden: Float[Array, "*tokens hidden"]  # the next step's input
    normed: Float[Array, "*tokens hidden"]  # the input of `logits`


class Halves(NamedTuple):
    """Of a kernel that reads [embedding, hidden]. The training step keeps them apart."""

    embedding: Weight
    hidden: Weight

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


class Drafter(DraftModel):
    def __init__(self, config: Eagle3Config, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.config = config
        layer, states = config.layer, len(config.boundaries)
        if config.norm_before_fc:
            self.input_norm = rms_norm(states * config.target_hidden_size, layer, rngs)
        if config.fc_norm:
            self.fc_norm = nnx.List([rms_norm(config.target_hidden_size, layer, rngs) for _ in range(states)])
        self.fc = linear(states * config.target_hidden_size, layer.hidden_size, rngs)
        later = [DecoderLayer(layer, rngs) for _ in config.windows[1:]]
        self.layers: nnx.List[Any] = nnx.List([FirstLayer(config, rngs), *later])
        self.norm = rms_norm(layer.hidden_size, layer, rngs)
        self.lm_head = linear(layer.hidden_size, config.draft_vocab_size, rngs)

    @classmethod
    def guided_weights(cls, config: Eagle3Config, random: HostWeights) -> HostWeights:
        quiet = super().guided_weights(config, random) | {FC: random[FC] / 5}
        return quiet if config.layer.latent else quiet | _attend_to_newest_token(random, config.layer)

    def __call__(
        self,
        token_ids: Int[Array, "tokens"],
        aux_states: Float[Array, "tokens boundaries target"],
        steps: int = 3,
    ) -> Float[Array, "steps tokens draft_vocab"]:
        """The dense unroll of one sample, shifted as in a row. Position t of step k takes the token at
        t + k, and its last k positions mean nothing. It holds every score and logit at once."""
        indices = jnp.arange(len(token_ids))
        seen: list[list[KeyValues]] = [[] for _ in self.layers]

        def attend(step: int, layer: int, queries: Array, own: KeyValues) -> Array:
            seen[layer].append(own)
            window, (context, *later) = self.config.windows[layer], seen[layer]
            first = indices + step - window + 1 if window else jnp.zeros_like(indices)
            attended = attend_densely(queries, context, Ranges(first, indices))
            return merge_own_keys(attended, queries, later[-(window or step) :])

        hidden, logits = self.fuse(aux_states), []
        for step in range(steps):
            embedded = self.embed(jnp.roll(token_ids, -step))
            hidden, normed = self.step(embedded, hidden, indices + step, functools.partial(attend, step))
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


def input_kernels(config: Eagle3Config) -> list[str]:
    """The names of the kernels that read [embedding, hidden]."""
    attention = Drafter.abstract(config).layers[0].self_attn
    names = {id(layer): name for name, layer in vars(attention).items()}
    return [f"layers.0.self_attn.{names[id(layer)]}.kernel" for layer in attention.projections]


def _attend_to_newest_token(weights: HostWeights, layer: LayerConfig) -> HostWeights:
    """The newest token says most about the next, and reaches the residual through attention alone.

    A query that equals its own key, of unit variance, scores sqrt(head_dim) with itself and about 0 with the
    rest. The values start by carrying only the embedding.
    """
    keys = math.sqrt(3) * weights[KEYS]  # The uniform start has a variance of 1/3.
    by_head = keys.reshape(len(keys), layer.num_kv_heads, layer.head_dim)
    queries = by_head.repeat(layer.num_heads // layer.num_kv_heads, axis=1).reshape(len(keys), -1)
    values = weights[VALUES].copy()
    values[layer.hidden_size :] = 0
    return {QUERIES: queries, KEYS: keys, VALUES: values}
