"""A block drafter's loss on one row and its gradient, in two phases.

The anchor at index t of a row is the token there. Its context ends with the auxiliary states at t, and the
teacher at t + j gives the label of its draft token j.

Phase 1 makes every layer's keys and values for every token of the row. It needs no attention, and runs in
chunks, so only its results grow with the row. Blocks are then independent. Phase 2 takes the anchors a chunk
at a time: the layers, the loss and the backward pass at once. So logits exist for one chunk only.
"""

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxdraft.data.batches import Row
from jaxdraft.drafters.blocks.model import (
    CONFIDENCE_KERNEL,
    MARKOV_KERNEL,
    MARKOV_TABLE,
    PREDECESSORS,
    SELECTOR_KERNEL,
    SUCCESSORS,
    BlockConfig,
    BlockDrafter,
    DFlash2Config,
)
from jaxdraft.drafters.config import FC, LM_HEAD
from jaxdraft.drafters.objective import (
    Chunks,
    DraftTokens,
    Frozen,
    Objective,
    Operands,
    Totals,
    key_ranges,
    pull_back,
)
from jaxdraft.models.layers import Weights
from jaxdraft.ops.attention import KeyValues, Ranges, attend_accumulating, merge_block_keys
from jaxdraft.ops.losses import Teaching, mixed_loss, overlap
from jaxdraft.ops.slices import add, at, put, take, zeros_like
from jaxdraft.optim.optimizers import Role

_TABLES = (MARKOV_TABLE, PREDECESSORS, SUCCESSORS)
# None is a hidden layer's matrix. The confidence head gives a single number.
_ROLES: dict[str, Role] = {MARKOV_KERNEL: "output", CONFIDENCE_KERNEL: "vector"}

Layers = tuple[KeyValues, ...]


class Context(NamedTuple):
    fused: Float[Array, "tokens hidden"]  # kept, so that the way back need not repeat `fc`
    layers: Layers


@dataclass(frozen=True)
class BlockLoss(Objective):
    """The weighted sum of the counted draft tokens' losses, divided by their number."""

    config: BlockConfig
    dpace_alpha: float | None = None  # None weights token j by `decay` to the power j
    confidence_alpha: float = 1.0
    selector_alpha: float = 1.0
    max_anchors: int = 512
    anchor_share: float = 1.0  # of the supervised tokens, in training
    # Engines slide the window on with each slot, and a reply's end ends a draft. speculators does neither,
    # and two parity tests follow it.
    window_slides: bool = True
    stops_at_gaps: bool = True

    @property
    def width(self) -> int:
        return self.config.block_size

    @property
    def heads(self) -> dict[str, float]:
        """The factor of each loss that is added to the draft tokens' own."""
        if isinstance(self.config, DFlash2Config):
            return {"selector": self.selector_alpha}
        return {"confidence": self.confidence_alpha} if self.config.confidence_head else {}

    def sampling(self, supervised: float) -> Self:
        return dataclasses.replace(self, anchor_share=min(self.max_anchors / max(supervised, 1), 1.0))

    def anchors_in(self, unrolled: Any, supervised: Any) -> Any:
        return np.ceil(supervised * self.anchor_share).astype(int)

    def role(self, name: str, shape: tuple[int, ...]) -> Role:
        return "embedding" if name in _TABLES else _ROLES.get(name) or super().role(name, shape)

    def multiplied(self, operands: Operands) -> Operands:
        plain = {name: operands[name] for name in (*_TABLES, CONFIDENCE_KERNEL) if name in operands}
        return super().multiplied(operands) | plain

    def step_weights(self, targets: Int[np.ndarray, "steps"]) -> Float[np.ndarray, "steps"]:
        return (self.decay ** np.arange(self.steps)).astype(np.float32)

    def divisor(self, totals: Totals) -> Array:
        """The anchors of a tiny step may all miss. Only a step without a supervised token is at fault."""
        return jnp.maximum(totals.targets.sum(), totals.own["supervised"] > 0)

    def figures(self, totals: Totals) -> dict[str, Any]:
        own, count = totals.own, max(int(totals.targets.sum()), 1)
        return (
            super().figures(totals)
            | {"loss": float(own["loss"]) / count, "supervised_tokens": int(own["supervised"])}
            | {"anchors": int(own["anchors"])}
            | {f"{head}_loss": float(own[head]) / count for head in self.heads}
        )

    def no_totals(self) -> Totals:
        count, total = jnp.zeros((), jnp.int32), jnp.zeros(())
        own = dict.fromkeys(("loss", *self.heads), total) | {"anchors": count, "supervised": count}
        return super().no_totals()._replace(own=own)

    def gradients(
        self,
        operands: Operands,
        frozen: Frozen,
        row: Row[Array],
        step_weights: Float[Array, "steps"],
        sums: Operands,
        key: Array,
    ) -> tuple[Operands, Totals]:
        fixed, chunks = self.frozen_operands(frozen), self.context_chunks(row, key)

        def build(trained: Operands) -> BlockDrafter:
            return BlockDrafter.build(self.config, fixed | trained)

        context = _make_context(build(operands), chunks)
        # The noise has the keys of the indices.
        drawn = draw_anchors(row.loss_mask, self.anchor_share, jax.random.fold_in(key, len(row.token_ids)))
        indices, num_chunks = self.anchor_indices(drawn)

        def train_chunk(number: Array, carry: tuple[Operands, Layers, Totals]) -> tuple[Any, ...]:
            sums, d_layers, totals = carry
            anchors = take(indices, number * self.chunk_size, self.chunk_size)
            teaching = self._teaching(frozen, row, anchors, self.anchor_share)

            def loss(trained: Operands, accumulators: Layers) -> tuple[tuple[Array, Layers], Totals]:
                drafter = build(trained)
                outputs, accumulators = self._blocks(drafter, row, anchors, context.layers, accumulators)
                found = self._score(drafter, row, anchors, outputs, teaching, step_weights)
                return (found.own["loss"], accumulators), found

            seeds = jnp.ones(()), d_layers
            sums, (d_layers,), found = pull_back(loss, operands, (zeros_like(d_layers),), seeds, sums)
            return sums, d_layers, add(totals, found)

        with jax.named_scope("anchors"):
            start = sums, zeros_like(context.layers), self._totals_before(row)
            sums, d_layers, totals = jax.lax.fori_loop(0, num_chunks, train_chunk, start)
        return _pull_back_context(build, operands, chunks, context, d_layers, sums), totals

    def evaluate(
        self, weights: Weights, frozen: Frozen, whole_head: Float[Array, "vocab target"], row: Row[Array]
    ) -> tuple[Totals, DraftTokens]:
        drafter = BlockDrafter.build(self.config, frozen.weights | weights)
        layers = _make_context(drafter, self.context_chunks(row)).layers
        indices, num_chunks = self.anchor_indices(row.loss_mask)
        decays = jnp.asarray(self.step_weights(np.zeros(self.steps, int)))

        def score_chunk(number: Array, carry: tuple[Totals, DraftTokens]) -> tuple[Totals, DraftTokens]:
            anchors = take(indices, number * self.chunk_size, self.chunk_size)
            outputs, _ = self._blocks(drafter, row, anchors, layers, zeros_like(layers))
            found = self._score(drafter, row, anchors, outputs, self._teaching(frozen, row, anchors), decays)
            logits = drafter.given_previous(drafter.logits(outputs), outputs, self._previous(row, anchors))
            drafted = drafter.draft_ids[...][logits.argmax(-1)].reshape(len(anchors), -1)
            taught = _supervised_ahead(row, anchors, self.steps)
            so_far = self.with_draft_tokens(carry[1], frozen, whole_head, row, anchors, drafted, taught)
            return add(carry[0], found), so_far

        return jax.lax.fori_loop(
            0, num_chunks, score_chunk, (self._totals_before(row), self.no_draft_tokens(row))
        )

    def useful_flops(self, train_lm_head: bool, tokens: int, totals: Totals) -> float:
        config, targets = self.config, int(totals.targets.sum())
        sizes = BlockDrafter.matrix_sizes(config)

        def size_of(pattern: str) -> int:
            return sum(sizes[name] for name in fnmatch.filter(sizes, pattern))

        repeated = max(config.block_size - config.distinct_slots, 0) * size_of("layers.0.*.[qkv]_proj.*")
        lm_head = (6 if train_lm_head else 4) * sizes[LM_HEAD]
        return (
            tokens * (4 * sizes[FC] + 6 * size_of("*.[kv]_proj.*"))
            + int(totals.own["anchors"]) * 6 * (config.block_size * size_of("layers.*") - repeated)
            + targets * (lm_head + 6 * (size_of(MARKOV_KERNEL) + size_of(SELECTOR_KERNEL)))
            + min(targets, int(totals.own["supervised"]))
            * 2
            * config.target_hidden_size
            * config.draft_vocab_size
            + float(totals.keys_seen) * self.flops_per_key
        )

    def attention_flops(self, tokens: int, targets: float, context: float) -> float:
        keys = sum(min(context, window or math.inf) for window in self.config.windows)
        return targets * self.anchor_share * self.width * keys * self.flops_per_key

    def _blocks(
        self, drafter: BlockDrafter, row: Row[Array], anchors: Array, layers: Layers, accumulators: Layers
    ) -> tuple[Float[Array, "drafted hidden"], Layers]:
        """A slot attends to the context up to its anchor, and to the slots of its own block."""
        passed = list(accumulators)

        def attend(layer: int, queries: Array, own: KeyValues) -> Array:
            ranges, flat = self._ranges(row, anchors, layer), jax.lax.collapse(queries, 0, 2)
            attended, passed[layer] = attend_accumulating(
                self.kernel, flat, layers[layer], ranges, passed[layer]
            )
            return merge_block_keys(attended, queries, own, self.config.causal[layer])

        positions = at(row.positions, anchors)[:, None] + 1 + jnp.arange(self.width)
        outputs = drafter.block(at(row.token_ids, anchors), positions, attend)
        return jax.lax.collapse(outputs, 0, 2), tuple(passed)

    def _teaching(self, frozen: Frozen, row: Row[Array], anchors: Array, share: float = 1) -> Teaching:
        """For each draft token. Blocks overlap if the anchors are a large `share` of the supervised tokens,
        and a teacher that several have is then computed once."""
        indices, most = self._teacher_indices(anchors), math.ceil(len(anchors) / share) + self.steps
        if most >= len(indices) or not self.stops_at_gaps:
            return self.teaching(frozen, row, indices)
        needed = jnp.where(_supervised_ahead(row, anchors, self.steps).ravel(), indices, anchors[0])
        distinct, places = jnp.unique(needed, size=most, return_inverse=True)
        return jax.tree.map(lambda part: part[places], self.teaching(frozen, row, distinct))

    def _score(
        self,
        drafter: BlockDrafter,
        row: Row[Array],
        anchors: Int[Array, "anchors"],
        outputs: Float[Array, "drafted hidden"],
        teaching: Teaching,
        decays: Float[Array, "steps"],
    ) -> Totals:
        counted = _supervised_ahead(row, anchors, self.width, self.stops_at_gaps)[:, self.config.first_slot :]
        previous, heads = self._previous(row, anchors), {}
        logits = drafter.with_markov_bias(drafter.logits(outputs), previous)

        def by_anchor(losses: Array) -> Float[Array, "anchors steps"]:
            return jnp.where(counted, losses.reshape(counted.shape), 0)

        def weighted(losses: Float[Array, "anchors steps"]) -> Float[Array, ""]:
            alpha = self.dpace_alpha
            return ((decays if alpha is None else _dpace_weights(losses, counted, alpha)) * losses).sum()

        with jax.named_scope("loss"):
            losses = by_anchor(mixed_loss(self.loss, logits, teaching))
            if "confidence" in self.heads:
                accepted = overlap(jax.lax.stop_gradient(logits), teaching)
                errors = optax.sigmoid_binary_cross_entropy(drafter.confidence(outputs, previous), accepted)
                heads["confidence"] = (decays * by_anchor(errors)).sum()
            if "selector" in self.heads:
                errors = _selector_losses(drafter, logits, outputs, previous, teaching.best)
                heads["selector"] = weighted(by_anchor(errors))
            loss = weighted(losses) + sum(factor * heads[name] for name, factor in self.heads.items())
        nothing, targets = self.no_totals(), counted.sum(0)
        own = nothing.own | heads | {"loss": loss, "anchors": at(row.loss_mask, anchors).sum()}
        spans = [self._ranges(row, anchors, layer) for layer in range(self.config.num_layers)]
        keys_seen = jnp.stack([jnp.maximum(last - first + 1, 0.0).sum() for first, last in spans]).sum()
        found = functools.partial(nothing._replace, targets=targets, trained=targets, keys_seen=keys_seen)
        return found(loss=losses.sum(0), own=own)

    def _ranges(self, row: Row[Array], anchors: Array, layer: int) -> Ranges:
        """Slot k lies k + 1 positions after the last token of its context."""
        shifts = jnp.tile(jnp.arange(1, self.width + 1), len(anchors)) * self.window_slides
        return key_ranges(row, anchors.repeat(self.width), self.config.windows[layer], shifts)

    def _teacher_indices(self, anchors: Int[Array, "anchors"]) -> Int[Array, "drafted"]:
        return (anchors[:, None] + jnp.arange(self.steps)).ravel()

    def _previous(self, row: Row[Array], anchors: Int[Array, "anchors"]) -> Int[Array, "drafted"]:
        """The token before each draft token, which is the one that its teacher has just read."""
        return at(row.token_ids, self._teacher_indices(anchors))

    def _totals_before(self, row: Row[Array]) -> Totals:
        nothing = self.no_totals()
        return nothing._replace(own=nothing.own | {"supervised": row.loss_mask.sum()})


def draw_anchors(loss_mask: Bool[Array, "tokens"], share: float, key: Array) -> Bool[Array, "tokens"]:
    """Evenly spaced over the supervised tokens, from a random start. So each is drawn with the probability
    `share`, and every sample gets its part to within one anchor, whatever it is packed with."""
    if share >= 1:
        return loss_mask
    drawn = jnp.floor(jnp.cumsum(loss_mask) * share + jax.random.uniform(key))
    return jnp.diff(drawn, prepend=0) > 0


def _supervised_ahead(
    row: Row[Array], anchors: Int[Array, "anchors"], size: int, stop_at_gaps: bool = True
) -> Bool[Array, "anchors size"]:
    """For the `size` tokens from each anchor on: whether they are supervised tokens of its own reply."""
    indices = anchors[:, None] + jnp.arange(size)
    supervised = at(row.loss_mask, indices) & (
        at(row.segment_ids, indices) == at(row.segment_ids, indices[:, :1])
    )
    return jnp.cumprod(supervised, axis=1).astype(bool) if stop_at_gaps else supervised


def _dpace_weights(
    losses: Float[Array, "anchors steps"], counted: Bool[Array, "anchors steps"], alpha: float
) -> Float[Array, "anchors steps"]:
    """A draft token weighs as much as the accepted length that depends on it: the probabilities of the drafts
    that reach it or go beyond. A loss of 0, as of a token that does not count, is a probability of 1."""
    probabilities = alpha + (1 - alpha) * jnp.exp(-jax.lax.stop_gradient(losses))
    return jax.lax.cumsum(jnp.cumprod(probabilities, axis=1) * counted, axis=1, reverse=True)


def _selector_losses(
    drafter: BlockDrafter,
    logits: Float[Array, "drafted vocab"],
    outputs: Float[Array, "drafted hidden"],
    previous: Int[Array, "drafted"],
    best: Int[Array, "drafted"],
) -> Float[Array, "drafted"]:
    """The cross-entropy of the teacher's `best` among the candidates. If it is none, it replaces the last."""
    candidates = drafter.candidate_selector.candidates(logits)
    among = (candidates == best[:, None]).any(-1)
    candidates = candidates.at[:, -1].set(jnp.where(among, candidates[:, -1], best))
    scores = drafter.candidate_scores(logits, outputs, previous, candidates)
    return optax.softmax_cross_entropy_with_integer_labels(scores, (candidates == best[:, None]).argmax(-1))


@jax.named_scope("context")
def _make_context(drafter: BlockDrafter, chunks: Chunks) -> Context:
    def of_chunk(start: Array) -> Context:
        fused = drafter.fuse(chunks.aux_states(start))
        return Context(fused, drafter.context(fused, take(chunks.row.positions, start, chunks.size)))

    tokens, parts = len(chunks.row.token_ids), jax.eval_shape(of_chunk, jnp.zeros((), jnp.int32))
    empty = jax.tree.map(lambda part: jnp.zeros((tokens, *part.shape[1:]), part.dtype), parts)
    return chunks.visit(lambda start, _, context: put(context, of_chunk(start), start), empty)


@jax.named_scope("context")
def _pull_back_context(
    build: Callable[[Operands], BlockDrafter],
    trained: Operands,
    chunks: Chunks,
    context: Context,
    d_layers: Layers,
    sums: Operands,
) -> Operands:
    """Adds what the keys' and values' gradients give to the weights' `sums`. Of the forward products only
    the keys' are repeated, for their norm; XLA drops the others, as nothing reads them."""

    def add_chunk(start: Array, fresh: Array, sums: Operands) -> Operands:
        fused, positions = take((context.fused, chunks.row.positions), start, chunks.size)
        sums, (d_fused,), _ = pull_back(
            lambda used, fused: (build(used).context(fused, positions), None),
            trained,
            (fused,),
            chunks.seed(d_layers, start, fresh),
            sums,
        )
        states = chunks.aux_states(start)
        return pull_back(lambda used: (build(used).fuse(states), None), trained, (), d_fused, sums)[0]

    return chunks.visit(add_chunk, sums)
