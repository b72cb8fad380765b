"""The block drafter. Its `context` and its `block` serve training and decoding alike.

A new block drafter's first weights.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdraft.config.drafter import Init
from jaxdraft.drafters.blocks.config import BlockConfig
from jaxdraft.drafters.config import HostWeights, random_weights
from jaxdraft.models.layers import DecoderLayer, Weights, linear, rms_norm, weights_of, with_weights
from jaxdraft.models.teacher import TargetHead
from jaxdraft.ops.attention import KeyValues, Ranges, attend_densely, merge_block_keys
from jaxdraft.ops.products import look_up, product

FC = "fc.kernel"
MARKOV_TABLE, MARKOV_KERNEL = "markov_head.markov_w1.embedding", "markov_head.markov_w2.kernel"
CONFIDENCE_KERNEL = "confidence_head.proj.kernel"

# From a layer's number, its queries [anchors, slots, heads, size] and the slots' own keys and values.
AttendInLayer = Callable[[int, Array, KeyValues], Array]


class MarkovHead(nnx.Module):
    """A bigram model of low rank. It tells a guess which token came before it."""

    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        start = nnx.initializers.normal(1)
        self.markov_w1 = nnx.Embed(config.vocab_size, config.markov_rank, embedding_init=start, rngs=rngs)
        self.markov_w2 = linear(config.markov_rank, config.draft_vocab_size, rngs)

    def embed(self, previous: Int[Array, "guesses"]) -> Float[Array, "guesses rank"]:
        return look_up(self.markov_w1.embedding.get_value(), previous)


class ConfidenceHead(nnx.Module):
    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        inputs = config.layer.hidden_size + config.markov_rank * config.confidence_with_markov
        self.proj = linear(inputs, 1, rngs, bias=True)


class BlockDrafter(nnx.Module):
    """Computes in the type of its weights."""

    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config, layer = config, config.layer
        self.embed_tokens = nnx.Embed(config.vocab_size, layer.hidden_size, rngs=rngs)
        self.fc = linear(len(config.boundaries) * config.target_hidden_size, layer.hidden_size, rngs)
        self.hidden_norm = rms_norm(layer.hidden_size, layer, rngs)
        self.layers: nnx.List[Any] = nnx.List([DecoderLayer(layer, rngs) for _ in config.windows])
        self.norm = rms_norm(layer.hidden_size, layer, rngs)
        self.lm_head = linear(layer.hidden_size, config.draft_vocab_size, rngs)
        if config.markov_rank:
            self.markov_head = MarkovHead(config, rngs)
        if config.confidence_head:
            self.confidence_head = ConfidenceHead(config, rngs)
        # The target's id of each draft token, in ascending order.
        self.draft_ids = nnx.Variable(jnp.arange(config.draft_vocab_size))

    @property
    def dtype(self) -> jnp.dtype:
        return self.embed_tokens.embedding[...].dtype

    def __call__(
        self, token_ids: Int[Array, "tokens"], aux_states: Float[Array, "tokens boundaries target"]
    ) -> Float[Array, "guesses tokens draft_vocab"]:
        """A block at every position of one sample, shifted as in a row. Guess j of position t follows the
        token j places on, so its last j positions mean nothing. It holds every score and logit at once."""
        config, places = self.config, jnp.arange(len(token_ids))
        context = self.context(self.fuse(aux_states), places)
        positions = places[:, None] + 1 + jnp.arange(config.block_size)

        def attend(layer: int, queries: Array, own: KeyValues) -> Array:
            window = config.windows[layer]
            first = positions - window + 1 if window else jnp.zeros_like(positions)
            ranges = Ranges(first.ravel(), places.repeat(config.block_size))
            attended = attend_densely(jax.lax.collapse(queries, 0, 2), context[layer], ranges)
            return merge_block_keys(attended, queries, own, config.causal[layer])

        outputs = self.block(token_ids, positions, attend)
        return jnp.stack([self.logits(outputs[:, j], jnp.roll(token_ids, -j)) for j in range(config.guesses)])

    @jax.named_scope("fc")
    def fuse(self, aux_states: Float[Array, "*tokens boundaries target"]) -> Float[Array, "*tokens hidden"]:
        return self.fc(aux_states.astype(self.dtype).reshape(*aux_states.shape[:-2], -1))

    @jax.named_scope("projections")
    def context(
        self, fused: Float[Array, "*tokens hidden"], positions: Int[Array, "*tokens"]
    ) -> tuple[KeyValues, ...]:
        """Each layer's keys and values of tokens that the target has read. No layer runs on those."""
        normed = self.hidden_norm(fused)
        return tuple(layer.self_attn.key_values(normed, positions) for layer in self.layers)

    def block(
        self,
        anchor_tokens: Int[Array, "anchors"],
        positions: Int[Array, "anchors slots"],
        attend: AttendInLayer,
    ) -> Float[Array, "anchors guesses hidden"]:
        """The normalised outputs of the slots that guess."""
        token_ids = jnp.full(positions.shape, self.config.mask_token_id).at[:, 0].set(anchor_tokens)
        hidden = self.embed_tokens.embedding[...][token_ids]
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, positions, functools.partial(attend, number))
        return self.norm(hidden[:, self.config.first_slot :])

    def logits(
        self, outputs: Float[Array, "guesses hidden"], previous: Int[Array, "guesses"]
    ) -> Float[Array, "guesses draft_vocab"]:
        return self.with_markov_bias(self.backbone_logits(outputs), previous)

    @jax.named_scope("lm_head")
    def backbone_logits(self, outputs: Float[Array, "*guesses hidden"]) -> Float[Array, "*guesses vocab"]:
        """In float32, since bfloat16 cannot tell nearly equal logits apart."""
        return product(outputs, self.lm_head.kernel.get_value(), jnp.float32)

    @jax.named_scope("lm_head")
    def with_markov_bias(
        self, logits: Float[Array, "guesses vocab"], previous: Int[Array, "guesses"]
    ) -> Float[Array, "guesses vocab"]:
        if not self.config.markov_rank:
            return logits
        head = self.markov_head
        return logits + product(head.embed(previous), head.markov_w2.kernel.get_value(), jnp.float32)

    def confidence(
        self, outputs: Float[Array, "guesses hidden"], previous: Int[Array, "guesses"]
    ) -> Float[Array, "guesses"]:
        """The logit of the chance that a guess is accepted."""
        if self.config.confidence_with_markov:
            outputs = jnp.concatenate([outputs, self.markov_head.embed(previous)], axis=-1)
        return self.confidence_head.proj(outputs)[:, 0].astype(jnp.float32)


@functools.cache
def _abstract(config: BlockConfig) -> BlockDrafter:
    return jax.eval_shape(lambda: BlockDrafter(config, nnx.Rngs(0)))


def weight_shapes(config: BlockConfig) -> dict[str, tuple[int, ...]]:
    return {name: weight.shape for name, weight in weights_of(_abstract(config)).items()}


def build_drafter(config: BlockConfig, weights: Weights) -> BlockDrafter:
    return with_weights(_abstract(config), weights)


def new_weights(
    config: BlockConfig, ends: TargetHead, draft_ids: Int[np.ndarray, "draft_vocab"], seed: int, init: Init
) -> HostWeights:
    weights = random_weights(lambda rngs: BlockDrafter(config, rngs), ends, draft_ids, seed)
    if init == "guided":
        # Random weights at full strength make confident, wrong logits, which the first steps must undo.
        weights |= {name: weights[name] / 5 for name in weights if name.endswith("down_proj.kernel")}
        weights["norm.scale"] = ends.final_norm / 3
        if config.markov_rank:
            weights[MARKOV_KERNEL] = np.zeros_like(weights[MARKOV_KERNEL])
    return weights
