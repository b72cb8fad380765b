"""The block drafter: its shape and its module, whose `context` and `block` serve training and decoding."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdraft.drafters.blocks.layers import BlockLayer, Convolutions, NoConvolutions
from jaxdraft.drafters.config import DrafterConfig, DraftModel, HostWeights
from jaxdraft.errors import UserError
from jaxdraft.models.layers import linear, rms_norm
from jaxdraft.ops.attention import MASKED, KeyValues, Ranges, attend_densely, merge_block_keys
from jaxdraft.ops.products import look_up, product

MARKOV_TABLE, MARKOV_KERNEL = "markov_head.markov_w1.embedding", "markov_head.markov_w2.kernel"
CONFIDENCE_KERNEL = "confidence_head.proj.kernel"
PREDECESSORS, SUCCESSORS = (f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor"))
SELECTOR_KERNEL = "candidate_selector.hidden_projection.kernel"
_CODEBOOK_DEVIATION = 0.02

# From a layer's number, its queries [anchors, slots, heads, size] and the slots' own keys and values.
AttendInLayer = Callable[[int, Array, KeyValues], Array]


@dataclass(frozen=True)
class BlockConfig(DrafterConfig):
    """Slot 0 of a block holds its anchor's token, and the others the mask token."""

    default_block_size: ClassVar[int]
    block_size: int
    mask_token_id: int
    sample_from_anchor: bool  # whether slot 0 drafts a token too
    causal: tuple[bool, ...]  # one a layer: whether a slot sees only the slots up to itself
    markov_rank: int = 0
    confidence_head: bool = False
    confidence_with_markov: bool = False

    @property
    def first_slot(self) -> int:
        """Draft token j comes from the slot this much further on."""
        return 0 if self.sample_from_anchor else 1

    @property
    def draft_tokens(self) -> int:
        return self.block_size - self.first_slot

    @property
    def distinct_slots(self) -> int:
        """In the first layer's attention, the later slots have the same input as the last of these."""
        return 2

    @property
    def reach(self) -> int:
        """Every layer reads the same context, so windows do not add up."""
        return max(window or 0 for window in self.windows)

    def facts(self) -> dict[str, str]:
        inside = "causal" if all(self.causal) else "both ways" if not any(self.causal) else "by layer"
        return super().facts() | {
            "Block": f"{self.block_size} slots, which draft {self.draft_tokens} tokens",
            "Attention inside a block": inside,
            "Mask token": str(self.mask_token_id),
            "Markov head": f"rank {self.markov_rank}" if self.markov_rank else "none",
            "Confidence head": "yes" if self.confidence_head else "none",
        }

    def require_usable(self, subject: str) -> None:
        """`subject` begins the error's sentence."""
        if self.draft_tokens < 1:
            raise UserError(f"{subject} has a block of {self.block_size} slot, which drafts no token.")
        if not 0 <= self.mask_token_id < self.vocab_size:
            raise UserError(
                f"{subject} has the mask token {self.mask_token_id}, and the target's ids end at "
                f"{self.vocab_size - 1}."
            )
        if any(window and window < self.block_size for window in self.windows):
            raise UserError(f"{subject} has a sliding window shorter than its block of {self.block_size}.")

    def require_exportable(self, format: str) -> None:
        if format == "speculators" and (None, True) in zip(self.windows, self.causal, strict=True):
            raise UserError("The speculators format has no causal layer without a window. Use --format hf.")


@dataclass(frozen=True)
class DFlashConfig(BlockConfig):
    family = "dflash"
    title = "DFlash"
    default_block_size = 16


@dataclass(frozen=True)
class DSparkConfig(BlockConfig):
    family = "dspark"
    title = "DSpark"
    default_block_size = 8


@dataclass(frozen=True, kw_only=True)
class DFlash2Config(BlockConfig):
    family = "dflash2"
    title = "DFlash2"
    default_block_size = 8
    conv_kernel_size: int = 2
    conv_group_size: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16

    @property
    def method(self) -> str:
        return DFlashConfig.family

    @property
    def distinct_slots(self) -> int:
        return self.conv_kernel_size + 1

    def facts(self) -> dict[str, str]:
        return super().facts() | {
            "Convolutions": f"{self.conv_kernel_size} taps, in groups of {self.conv_group_size} channels",
            "Selector": f"rank {self.selector_rank}, over {self.selector_top_k} candidates",
        }

    def require_usable(self, subject: str) -> None:
        super().require_usable(subject)
        if self.layer.hidden_size % self.conv_group_size:
            raise UserError(
                f"{subject} has a --conv-group-size of {self.conv_group_size}, which must divide its hidden "
                f"size of {self.layer.hidden_size}."
            )
        if self.conv_kernel_size > self.block_size:
            raise UserError(
                f"{subject} has a --conv-kernel-size of {self.conv_kernel_size}, which must fit its block of "
                f"{self.block_size}."
            )
        if self.selector_top_k > self.draft_vocab_size:
            raise UserError(
                f"{subject} has a --selector-top-k of {self.selector_top_k}, and only "
                f"{self.draft_vocab_size} tokens to choose from."
            )


# Settings, fields and keys of config.json have the same names.
DFLASH2_SIZES = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


class MarkovHead(nnx.Module):
    """A bigram model of low rank. It tells a draft token which token came before it."""

    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        start = nnx.initializers.normal(1)
        self.markov_w1 = nnx.Embed(config.vocab_size, config.markov_rank, embedding_init=start, rngs=rngs)
        self.markov_w2 = linear(config.markov_rank, config.draft_vocab_size, rngs)

    def embed(self, previous: Int[Array, "drafted"]) -> Float[Array, "drafted rank"]:
        return look_up(self.markov_w1.embedding.get_value(), previous)


class ConfidenceHead(nnx.Module):
    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        inputs = config.layer.hidden_size + config.markov_rank * config.confidence_with_markov
        self.proj = linear(inputs, 1, rngs, bias=True)


class CandidateSelector(nnx.Module):
    """It tells which of a slot's likeliest tokens fits the token before it."""

    def __init__(self, config: DFlash2Config, rngs: nnx.Rngs) -> None:
        self.top_k, start = config.selector_top_k, nnx.initializers.normal(_CODEBOOK_DEVIATION)
        self.predecessor_codebook = nnx.Param(start(rngs.params(), (config.vocab_size, config.selector_rank)))
        self.successor_codebook = nnx.Param(start(rngs.params(), (config.vocab_size, config.selector_rank)))
        self.hidden_projection = linear(config.layer.hidden_size, config.selector_rank, rngs)

    def candidates(self, logits: Float[Array, "drafted vocab"]) -> Int[Array, "drafted candidates"]:
        """From the likeliest down. On a CPU, XLA sorts the whole vocabulary if it sees the result sliced."""
        return jax.lax.optimization_barrier(jax.lax.top_k(jax.lax.stop_gradient(logits), self.top_k)[1])

    def __call__(
        self,
        outputs: Float[Array, "drafted hidden"],
        previous: Int[Array, "drafted"],
        token_ids: Int[Array, "drafted candidates"],
    ) -> Float[Array, "drafted candidates"]:
        """What it adds to these tokens' logits."""
        before = look_up(self.predecessor_codebook.get_value(), previous).astype(jnp.float32)
        after = look_up(self.successor_codebook.get_value(), token_ids.ravel()).reshape(*token_ids.shape, -1)
        return ((before * self.hidden_projection(outputs))[:, None] * after).sum(-1)


class BlockDrafter(DraftModel):
    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.config, layer = config, config.layer
        self.fc = linear(len(config.boundaries) * config.target_hidden_size, layer.hidden_size, rngs)
        self.hidden_norm = rms_norm(layer.hidden_size, layer, rngs)
        self.layers: nnx.List[Any] = nnx.List(
            [BlockLayer(layer, functools.partial(_convolutions, config, rngs), rngs) for _ in config.windows]
        )
        self.norm = rms_norm(layer.hidden_size, layer, rngs)
        self.lm_head = linear(layer.hidden_size, config.draft_vocab_size, rngs)
        if config.markov_rank:
            self.markov_head = MarkovHead(config, rngs)
        if config.confidence_head:
            self.confidence_head = ConfidenceHead(config, rngs)
        if isinstance(config, DFlash2Config):
            self.candidate_selector = CandidateSelector(config, rngs)

    @classmethod
    def guided_weights(cls, config: BlockConfig, random: HostWeights) -> HostWeights:
        """The heads start by adding nothing to the logits. A selector's score has three factors. The two
        that are not zero start at full size, or the third would hardly get a gradient."""
        silent = {name: np.zeros_like(random[name]) for name in (MARKOV_KERNEL, SUCCESSORS) if name in random}
        if PREDECESSORS in random:
            silent[PREDECESSORS] = random[PREDECESSORS] / _CODEBOOK_DEVIATION
        return super().guided_weights(config, random) | silent

    @classmethod
    def token_columns(cls, config: BlockConfig) -> tuple[str, ...]:
        return super().token_columns(config) + (MARKOV_KERNEL,) * bool(config.markov_rank)

    def __call__(
        self, token_ids: Int[Array, "tokens"], aux_states: Float[Array, "tokens boundaries target"]
    ) -> Float[Array, "drafted tokens draft_vocab"]:
        """A block at every position of one sample, shifted as in a row. Draft token j of position t follows
        the token at t + j, so its last j positions mean nothing. It holds every score and logit at once."""
        config, indices = self.config, jnp.arange(len(token_ids))
        context = self.context(self.fuse(aux_states), indices)
        positions = indices[:, None] + 1 + jnp.arange(config.block_size)

        def attend(layer: int, queries: Array, own: KeyValues) -> Array:
            window = config.windows[layer]
            first = positions - window + 1 if window else jnp.zeros_like(positions)
            ranges = Ranges(first.ravel(), indices.repeat(config.block_size))
            attended = attend_densely(jax.lax.collapse(queries, 0, 2), context[layer], ranges)
            return merge_block_keys(attended, queries, own, config.causal[layer])

        outputs = self.block(token_ids, positions, attend)
        logits, drafted = self.logits(outputs), range(config.draft_tokens)
        return jnp.stack(
            [self.given_previous(logits[:, j], outputs[:, j], jnp.roll(token_ids, -j)) for j in drafted]
        )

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
    ) -> Float[Array, "anchors drafted hidden"]:
        """The normalised outputs of the slots that draft."""
        token_ids = jnp.full(positions.shape, self.config.mask_token_id).at[:, 0].set(anchor_tokens)
        hidden = self.embed_tokens.embedding[...][token_ids]
        for number, layer in enumerate(self.layers):
            distinct = None if number else self.config.distinct_slots
            hidden = layer(hidden, positions, functools.partial(attend, number), distinct)
        return self.norm(hidden[:, self.config.first_slot :])

    def given_previous(
        self,
        logits: Float[Array, "drafted vocab"],
        outputs: Float[Array, "drafted hidden"],
        previous: Int[Array, "drafted"],
    ) -> Float[Array, "drafted vocab"]:
        """The logits that a token is drafted from. A selector rules out all but its candidates."""
        if not isinstance(self.config, DFlash2Config):
            return self.with_markov_bias(logits, previous)
        candidates = self.candidate_selector.candidates(logits)
        scores = self.candidate_scores(logits, outputs, previous, candidates)
        return jnp.put_along_axis(jnp.full_like(logits, MASKED), candidates, scores, -1, inplace=False)

    def candidate_scores(
        self,
        logits: Float[Array, "drafted vocab"],
        outputs: Float[Array, "drafted hidden"],
        previous: Int[Array, "drafted"],
        candidates: Int[Array, "drafted candidates"],
    ) -> Float[Array, "drafted candidates"]:
        added = self.candidate_selector(outputs, previous, self.draft_ids[...][candidates])
        return jnp.take_along_axis(logits, candidates, -1) + added

    @jax.named_scope("lm_head")
    def with_markov_bias(
        self, logits: Float[Array, "drafted vocab"], previous: Int[Array, "drafted"]
    ) -> Float[Array, "drafted vocab"]:
        if not self.config.markov_rank:
            return logits
        head = self.markov_head
        return logits + product(head.embed(previous), head.markov_w2.kernel.get_value(), jnp.float32)

    def confidence(
        self, outputs: Float[Array, "drafted hidden"], previous: Int[Array, "drafted"]
    ) -> Float[Array, "drafted"]:
        """The logit of the probability that a draft token is accepted."""
        if self.config.confidence_with_markov:
            outputs = jnp.concatenate([outputs, self.markov_head.embed(previous)], axis=-1)
        return self.confidence_head.proj(outputs)[:, 0].astype(jnp.float32)


def _convolutions(config: BlockConfig, rngs: nnx.Rngs) -> Convolutions | NoConvolutions:
    if not isinstance(config, DFlash2Config):
        return NoConvolutions()
    return Convolutions(config.layer.hidden_size, config.conv_kernel_size, config.conv_group_size, rngs)
