"""The loss of one row and its gradient, in two phases.

Once the step-0 keys and values of a row exist (phase 1, in `context`), positions are independent. Phase 2
takes only the anchors, the positions with a counted target at some step, a chunk at a time: K steps, the
loss and the backward pass at once. So prompts and padding cost little, and logits exist for one chunk only.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdraft.data.rows import Row
from jaxdraft.models.architecture import DrafterConfig
from jaxdraft.models.drafter import Drafter, build_drafter
from jaxdraft.models.parts import Weights
from jaxdraft.ops.attention import Kernel, KeyValues, attend_tallying, merge_own_keys
from jaxdraft.ops.logits import project
from jaxdraft.ops.losses import LossMix, Teaching, mixed_loss
from jaxdraft.ops.slices import add, take
from jaxdraft.train.context import Context, ContextPhase, Gradients, key_ranges, zeros_like


class Frozen(NamedTuple):
    """What a step reads and never changes."""

    weights: Weights
    teacher_gain: Float[Array, "target"] | None  # of the final norm; None if the states are past it
    teacher_head: Float[Array, "target draft_vocab"]


class Totals(NamedTuple):
    """Sums, which add up over chunks, rows and devices."""

    loss: Float[Array, "steps"]
    targets: Int[Array, "steps"]
    keys_seen: Float[Array, ""]  # pairs of a counted query and a key, over all steps and layers


class Guesses(NamedTuple):
    """For each place of a row, in the target's ids; -1 where nothing counts."""

    drafted: Int[Array, "tokens steps"]  # step k's guess at what the teacher says k places on
    teacher: Int[Array, "tokens"]  # the teacher's best token, over the whole vocabulary


class _Chunk(NamedTuple):
    """C anchors. If place t + k is a counted target then t, ..., t + k are all anchors, so step k finds its
    tokens and its teacher k slots further on, and K - 1 more slots are enough for every step."""

    slots: Int[Array, "C+K-1"]
    counted: Bool[Array, "K C"]

    @property
    def anchors(self) -> Int[Array, "C"]:
        return self.slots[: self.counted.shape[1]]


@dataclass(frozen=True)
class Unroll:
    config: DrafterConfig
    steps: int
    loss: LossMix
    kernel: Kernel
    chunk_size: int
    teacher_eps: float
    noise_std: float = 0.0
    # Engines slide the window on with each step. speculators does not, and the parity tests follow it.
    window_slides: bool = True

    def gradients(
        self,
        weights: Weights,
        frozen: Frozen,
        row: Row[Array],
        step_weights: Float[Array, "steps"],
        d_weights: Weights,
        noise_key: Array | None = None,
    ) -> tuple[Weights, Totals]:
        """Adds the gradient of the row's summed loss, weighted by step, to the float32 `d_weights`."""
        phase = self._context_phase(weights, frozen, row, noise_key)
        context = phase.forward()
        slots, num_chunks = self._anchor_slots(row)

        def train_chunk(number: Array, carry: tuple[Gradients, Totals]) -> tuple[Gradients, Totals]:
            gradients, totals = carry
            chunk = self._chunk(row, slots, number)
            teaching = self._teaching(frozen, row, chunk)

            def loss(weights: Weights, hidden: Array, tallies: tuple) -> tuple[tuple[Array, tuple], Totals]:
                logits, tallies = self._logits(phase.drafter(weights), row, chunk, hidden, context, tallies)
                sums = self._totals(row, chunk, logits, teaching)
                return (step_weights @ sums.loss, tallies), sums

            hidden = _at(context.fused, chunk.anchors)
            _, pull_back, sums = jax.vjp(loss, weights, hidden, zeros_like(context.layers), has_aux=True)
            d_chunk, d_hidden, d_layers = pull_back((jnp.ones(()), gradients.context.layers))
            d_fused = gradients.context.fused.at[chunk.anchors].set(d_hidden.astype(jnp.float32), mode="drop")
            with jax.named_scope("accumulate"):
                gradients = Gradients(add(gradients.weights, d_chunk), Context(d_fused, d_layers))
                return gradients, add(totals, sums)

        with jax.named_scope("anchors"):
            start = Gradients(d_weights, zeros_like(context)), self.no_totals()
            gradients, totals = jax.lax.fori_loop(0, num_chunks, train_chunk, start)
        return phase.backward(context, gradients), totals

    def evaluate(
        self, weights: Weights, frozen: Frozen, whole_head: Float[Array, "target vocab"], row: Row[Array]
    ) -> tuple[Totals, Guesses]:
        phase = self._context_phase(weights, frozen, row, None)
        drafter, context = phase.drafter(weights), phase.forward()
        slots, num_chunks = self._anchor_slots(row)

        def score_chunk(number: Array, carry: tuple[Totals, Guesses]) -> tuple[Totals, Guesses]:
            totals, guesses = carry
            chunk = self._chunk(row, slots, number)
            hidden = _at(context.fused, chunk.anchors)
            logits, _ = self._logits(drafter, row, chunk, hidden, context, zeros_like(context.layers))
            drafted = drafter.draft_ids[...][jnp.stack([step.argmax(-1) for step in logits])]
            best = project(self._teacher_input(frozen, row, chunk.anchors), whole_head).argmax(-1)
            found = Guesses(jnp.where(chunk.counted, drafted, -1).T, jnp.where(chunk.counted[0], best, -1))
            guesses = jax.tree.map(
                lambda old, new: old.at[chunk.anchors].set(new, mode="drop"), guesses, found
            )
            return add(totals, self._totals(row, chunk, logits, self._teaching(frozen, row, chunk))), guesses

        tokens = len(row.token_ids)
        nothing = Guesses(jnp.full((tokens, self.steps), -1, jnp.int32), jnp.full(tokens, -1, jnp.int32))
        return jax.lax.fori_loop(0, num_chunks, score_chunk, (self.no_totals(), nothing))

    def no_totals(self) -> Totals:
        return Totals(jnp.zeros(self.steps), jnp.zeros(self.steps, jnp.int32), jnp.zeros(()))

    def _logits(
        self,
        drafter: Drafter,
        row: Row[Array],
        chunk: _Chunk,
        hidden: Array,
        context: Context,
        tallies: tuple,
    ) -> tuple[list[Array], tuple[KeyValues, ...]]:
        """The K steps. At step k an anchor takes its own last output and the token k places on. It attends
        to the step-0 keys up to its place, and to its own keys from steps 1 to k."""
        embedded = drafter.embed(_at(row.token_ids, chunk.slots))
        positions = _at(row.positions, chunk.anchors)
        own_keys: list[list[KeyValues]] = [[] for _ in context.layers]
        passed = list(tallies)

        def attend(step: int, layer: int, queries: Array, own: KeyValues) -> Array:
            window = self.config.windows[layer]
            ranges = key_ranges(row, chunk.anchors, window, step * self.window_slides)
            attended, passed[layer] = attend_tallying(
                self.kernel, queries, context.layers[layer], ranges, passed[layer]
            )
            if step > 0:
                own_keys[layer].append(own)
            return merge_own_keys(attended, queries, own_keys[layer][-(window or step) :])

        logits = []
        for step in range(self.steps):
            tokens = take(embedded, step, self.chunk_size)
            hidden, normed = drafter.step(tokens, hidden, positions + step, functools.partial(attend, step))
            logits.append(drafter.logits(normed))
        return logits, tuple(passed)

    @jax.named_scope("loss")
    def _totals(self, row: Row[Array], chunk: _Chunk, logits: list[Array], teaching: Teaching) -> Totals:
        losses = [mixed_loss(self.loss, z, take(teaching, k, self.chunk_size)) for k, z in enumerate(logits)]
        ranges = [key_ranges(row, chunk.anchors, window) for window in self.config.windows]
        keys = sum(jnp.maximum(last - first + 1, 0).astype(jnp.float32) for first, last in ranges)
        counted = chunk.counted
        return Totals(jnp.where(counted, jnp.stack(losses), 0).sum(1), counted.sum(1), (counted * keys).sum())

    @jax.named_scope("teacher")
    def _teaching(self, frozen: Frozen, row: Row[Array], chunk: _Chunk) -> Teaching:
        return Teaching.from_logits(
            project(self._teacher_input(frozen, row, chunk.slots), frozen.teacher_head)
        )

    def _teacher_input(self, frozen: Frozen, row: Row[Array], places: Array) -> Array:
        state = _at(row.last_state, places).astype(jnp.float32)
        if frozen.teacher_gain is not None:
            state *= (
                jax.lax.rsqrt((state**2).mean(-1, keepdims=True) + self.teacher_eps) * frozen.teacher_gain
            )
        return state.astype(frozen.teacher_head.dtype)

    def _anchor_slots(self, row: Row[Array]) -> tuple[Int[Array, "slots"], Int[Array, ""]]:
        """The anchors' places in order, padded with a place beyond the row, and how many chunks they make."""
        tokens = len(row.token_ids)
        places = jnp.arange(tokens)
        is_anchor = jnp.stack([_counts(row, places, step) for step in range(self.steps)]).any(0)
        (slots,) = jnp.nonzero(is_anchor, size=tokens + self.chunk_size + self.steps, fill_value=tokens)
        return slots, -(-is_anchor.sum() // self.chunk_size)

    def _chunk(self, row: Row[Array], slots: Array, number: Array) -> _Chunk:
        slots = take(slots, number * self.chunk_size, self.chunk_size + self.steps - 1)
        return _Chunk(
            slots, jnp.stack([_counts(row, slots[: self.chunk_size], k) for k in range(self.steps)])
        )

    def _context_phase(
        self, weights: Weights, frozen: Frozen, row: Row[Array], noise_key: Array | None
    ) -> ContextPhase:
        def noise(states: Array, places: Array) -> Array:
            if noise_key is None or not self.noise_std:
                return states
            keys = jax.vmap(jax.random.fold_in, (None, 0))(noise_key, places)
            uniform = jax.vmap(lambda key: jax.random.uniform(key, states.shape[1:], minval=-1))(keys)
            return states + self.noise_std * uniform

        def drafter(trained: Weights) -> Drafter:
            return build_drafter(self.config, frozen.weights | trained)

        return ContextPhase(
            drafter, weights, row, self.kernel, min(self.chunk_size, len(row.token_ids)), noise
        )


def _counts(row: Row[Array], places: Int[Array, "anchors"], step: int) -> Bool[Array, "anchors"]:
    """Whether the target `step` places on is supervised, and in the same segment."""
    ahead = places + step
    return _at(row.loss_mask, ahead) & (_at(row.segment_ids, ahead) == _at(row.segment_ids, places))


def _at(array: Array, places: Array) -> Array:
    return array.at[places].get(mode="fill", fill_value=0)
