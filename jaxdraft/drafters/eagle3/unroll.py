"""EAGLE-3's loss on one row and its gradient, in two phases.

Once the step-0 keys and values of a row exist (phase 1, in `context`), positions are independent. Phase 2
takes only the anchors, the positions with a counted target at some step, a chunk at a time: K steps, the
loss and the backward pass at once. So prompts and padding cost little, and logits exist for one chunk only.

The unroll can be pruned. An engine uses step k's token only if the k before it were accepted. So step k runs
on `keep ** k` of a chunk's anchors, which keeps shapes static, and those whose drafts are alive come first.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdraft.data.batches import Row
from jaxdraft.drafters.config import EMBEDDING, FC, LM_HEAD
from jaxdraft.drafters.eagle3.context import Context, ContextPhase, Gradients, Model, RowModel, fold_gains
from jaxdraft.drafters.eagle3.model import Drafter, Eagle3Config, Halves, input_kernels
from jaxdraft.drafters.objective import DraftTokens, Frozen, Objective, Operands, Totals, key_ranges
from jaxdraft.models.layers import Weights
from jaxdraft.ops.attention import KeyValues, attend_accumulating, merge_own_keys
from jaxdraft.ops.losses import Logits, Teaching, log_sum_exp, mixed_loss
from jaxdraft.ops.slices import add, at, select, take, zeros_like

_HOPELESS = -1e30  # The log-probability of a path that no engine drafts, such as one from inside a prompt.
_MAKE_KEYS = tuple(f"{name}.kernel" for name in ("k_proj", "v_proj", "kv_a_proj_with_mqa", "kv_b_proj"))
# A table of a row's distinct tokens takes six bytes a value. Longer rows need that memory more.
_LARGEST_TABLE = 2**30
# Assumed, since planning reads no tokens: this share of a row's tokens are distinct.
_DISTINCT_SHARE = 0.15


class Drafts(NamedTuple):
    """The anchors that are still being unrolled."""

    slots: Int[Array, "kept"]  # in the chunk, ascending
    alive: Bool[Array, "kept"]  # whether every token so far was the teacher's best draft token
    log_path: Float[Array, "kept"]  # the drafter's log-probability of those best tokens

    @classmethod
    def start(cls, size: int) -> "Drafts":
        return cls(jnp.arange(size), jnp.ones(size, bool), jnp.zeros(size))

    def after(self, logits: Logits, best: Int[Array, "kept"], counted: Bool[Array, "kept"]) -> "Drafts":
        logits = jax.lax.stop_gradient(logits)
        chosen = jnp.take_along_axis(logits, best[:, None], -1)[:, 0]
        log_path = jnp.where(counted, self.log_path + chosen - log_sum_exp(logits), _HOPELESS)
        return Drafts(self.slots, self.alive & counted & (chosen >= logits.max(-1)), log_path)

    def choose(
        self, size: int, wanted: Bool[Array, "kept"], lots: Float[Array, "kept"]
    ) -> Int[Array, "size"]:
        """The live drafts in the order of their random `lots`, then the likeliest others, and last those
        with no target left, which are not `wanted`. The result ascends, as attention's blocks need."""
        rank = jnp.where(wanted, jnp.where(self.alive, 1 + lots, self.log_path), -jnp.inf)
        return jnp.sort(jax.lax.top_k(rank, size)[1])


class _Chunk(NamedTuple):
    """C anchors. If index t + k is a counted target then t, ..., t + k are all anchors, so step k finds its
    tokens and its teacher k slots further on, and K - 1 more slots are enough for every step."""

    slots: Int[Array, "C+K-1"]
    counted: Bool[Array, "K C"]

    @property
    def anchors(self) -> Int[Array, "C"]:
        return self.slots[: self.counted.shape[1]]


@dataclass(frozen=True)
class Unroll(Objective):
    config: Eagle3Config
    # Engines slide the window on with each step. speculators does not, and the parity tests follow it.
    window_slides: bool = True

    def fold(self, weights: Weights) -> Weights:
        return fold_gains(self.config, weights)

    def split(self, folded: Weights) -> Operands:
        return folded | {name: Halves(*jnp.split(folded[name], 2)) for name in input_kernels(self.config)}

    def join(self, sums: Operands) -> Weights:
        return {name: jnp.concatenate(s) if isinstance(s, tuple) else s for name, s in sums.items()}

    def gradients(
        self,
        operands: Operands,
        frozen: Frozen,
        row: Row[Array],
        step_weights: Float[Array, "steps"],
        sums: Operands,
        key: Array,
    ) -> tuple[Operands, Totals]:
        fixed = self.frozen_operands(frozen)
        model, finish = RowModel.of(self.config, fixed, operands, row.token_ids), lambda sums: sums
        if block := self.table_block(len(row.token_ids)):
            model, sums, finish = model.with_table(sums, block)
        phase = ContextPhase(model, self.context_chunks(row, key), self.kernel)
        context = phase.forward()
        slots, num_chunks = self._anchor_slots(row)
        # The noise has the keys of the indices.
        lots = jax.random.uniform(jax.random.fold_in(key, len(row.token_ids)), row.token_ids.shape)

        def train_chunk(number: Array, carry: tuple[Gradients, Totals]) -> tuple[Gradients, Totals]:
            (sums, d_context), totals = carry
            chunk = self._chunk(row, slots, number)
            teaching = self.teaching(frozen, row, chunk.slots)

            def loss(model: Model, hidden: Array, accumulators: tuple) -> tuple[tuple[Array, tuple], Totals]:
                found, _, accumulators = self._steps(
                    model, row, chunk, teaching, hidden, context, accumulators, lots
                )
                return ((step_weights * found.loss).sum(), accumulators), found

            inputs = at(context.fused, chunk.anchors), zeros_like(context.layers)
            sums, (d_hidden, d_layers), found = model.pull_back(
                loss, inputs, (jnp.ones(()), d_context.layers), sums
            )
            with jax.named_scope("accumulate"):
                d_fused = d_context.fused.at[chunk.anchors].set(d_hidden.astype(jnp.float32), mode="drop")
                return Gradients(sums, Context(d_fused, d_layers)), add(totals, found)

        with jax.named_scope("anchors"):
            start = Gradients(sums, zeros_like(context)), self.no_totals()
            gradients, totals = jax.lax.fori_loop(0, num_chunks, train_chunk, start)
        return finish(phase.backward(context, gradients)), totals._replace(
            distinct_tokens=model.present.sum()
        )

    def evaluate(
        self, weights: Weights, frozen: Frozen, whole_head: Float[Array, "vocab target"], row: Row[Array]
    ) -> tuple[Totals, DraftTokens]:
        row_model = RowModel.of(self.config, frozen.weights, weights, row.token_ids)
        phase = ContextPhase(row_model, self.context_chunks(row), self.kernel)
        model, context = phase.model.build(), phase.forward()
        slots, num_chunks = self._anchor_slots(row)

        def score_chunk(number: Array, carry: tuple[Totals, DraftTokens]) -> tuple[Totals, DraftTokens]:
            totals, so_far = carry
            chunk = self._chunk(row, slots, number)
            teaching, hidden = self.teaching(frozen, row, chunk.slots), at(context.fused, chunk.anchors)
            more, logits, _ = self._steps(
                model, row, chunk, teaching, hidden, context, zeros_like(context.layers)
            )
            drafted = model.drafter.draft_ids[...][jnp.stack([step.argmax(-1) for step in logits])]
            so_far = self.with_draft_tokens(
                so_far, frozen, whole_head, row, chunk.anchors, drafted.T, chunk.counted.T
            )
            return add(totals, more), so_far

        return jax.lax.fori_loop(0, num_chunks, score_chunk, (self.no_totals(), self.no_draft_tokens(row)))

    def useful_flops(self, train_lm_head: bool, tokens: int, totals: Totals) -> float:
        config = self.config
        sizes = {
            name: math.prod(shape) for name, shape in Drafter.weight_shapes(config).items() if len(shape) == 2
        }
        _, fc, lm_head = (sizes.pop(name) for name in (EMBEDDING, FC, LM_HEAD))
        embedding_halves = {name: sizes[name] // 2 for name in input_kernels(config)}
        sizes |= embedding_halves  # What remains of these is as large.
        last = f"layers.{config.num_layers - 1}."
        context = sum(size for name, size in sizes.items() if last not in name or name.endswith(_MAKE_KEYS))
        a_step = 6 * sum(sizes.values()) + (6 if train_lm_head else 4) * lm_head
        teacher = 2 * config.target_hidden_size * config.draft_vocab_size
        first, *later = totals.trained.tolist()
        return (
            tokens * (4 * fc + 6 * context)
            + int(totals.distinct_tokens) * 4 * sum(embedding_halves.values())
            + first * (a_step - 6 * context + teacher)
            + sum(later) * a_step
            + float(totals.keys_seen) * self.flops_per_key
        )

    def trips(self, scope: str, tokens: int, chunks: float) -> float:
        if "embeddings" in scope:
            distinct = min(_DISTINCT_SHARE * tokens, self.config.vocab_size)
            return math.ceil(distinct / (self.table_block(tokens) or tokens))
        return super().trips(scope, tokens, chunks)

    def attention_flops(self, tokens: int, targets: float, context: float) -> float:
        queries = targets * sum(anchors_per_step(self.chunk_size, self.steps, self.keep)) / self.chunk_size
        keys = [min(context, window or math.inf) for window in self.config.windows]
        # All but the last layer also attend in phase 1, from every token.
        return (queries * sum(keys) + tokens * sum(keys[:-1])) * self.flops_per_key

    def table_block(self, tokens: int) -> int | None:
        """How many distinct tokens are projected at once; None if a row this long gets no table."""
        shapes = Drafter.weight_shapes(self.config)
        width = sum(shapes[name][1] for name in input_kernels(self.config))
        if min(tokens, self.config.vocab_size) * width > _LARGEST_TABLE:
            return None
        return -(-self.context_chunk(tokens) // 64) * 16

    def _steps(
        self,
        model: Model,
        row: Row[Array],
        chunk: _Chunk,
        teaching: Teaching,
        hidden: Array,
        context: Context,
        accumulators: tuple,
        lots: Float[Array, "tokens"] | None = None,
    ) -> tuple[Totals, list[Array], tuple[KeyValues, ...]]:
        """The K steps, which are pruned if there are `lots`. At step k an anchor takes its own last output
        and the token at t + k. It attends to the step-0 keys up to its own index t, and to its own keys from
        steps 1 to k."""
        sizes = anchors_per_step(self.chunk_size, self.steps, 1 if lots is None else self.keep)
        embedded, drafts = model.embed(chunk.slots), Drafts.start(self.chunk_size)
        anchors, counted = chunk.anchors, chunk.counted
        own_keys: list[list[KeyValues]] = [[] for _ in context.layers]
        passed, by_step, all_logits, keys_seen = list(accumulators), [], [], jnp.zeros(())

        def attend(step: int, layer: int, queries: Array, own: KeyValues) -> Array:
            window = self.config.windows[layer]
            ranges = key_ranges(row, anchors, window, step * self.window_slides)
            attended, passed[layer] = attend_accumulating(
                self.kernel, queries, context.layers[layer], ranges, passed[layer]
            )
            if step > 0:
                own_keys[layer].append(own)
            return merge_own_keys(attended, queries, own_keys[layer][-(window or step) :])

        for step, size in enumerate(sizes):
            live = dropped = jnp.zeros((), jnp.int32)
            if lots is not None and size < len(anchors):
                live = (drafts.alive & counted[step]).sum()
                chosen = drafts.choose(size, counted[step:].any(0), at(lots, anchors))
                drafts, anchors, hidden, own_keys = select((drafts, anchors, hidden, own_keys), chosen)
                counted = counted[:, chosen]
                dropped = live - (drafts.alive & counted[step]).sum()
            if size == self.chunk_size:
                tokens, taught = take((embedded, teaching), step, size)
            else:
                tokens, taught = select((embedded, teaching), drafts.slots + step)
            positions = at(row.positions, anchors) + step
            hidden, normed = model.drafter.step(tokens, hidden, positions, functools.partial(attend, step))
            all_logits.append(logits := model.drafter.logits(normed))
            with jax.named_scope("loss"):
                loss = jnp.where(counted[step], mixed_loss(self.loss, logits, taught), 0).sum()
                drafts = drafts.after(logits, taught.best, counted[step])
            by_step.append((loss, chunk.counted[step].sum(), counted[step].sum(), live, dropped))
            keys_seen += (self._keys_seen(row, anchors, step) * counted[step]).sum()
        columns = [jnp.stack(column) for column in zip(*by_step, strict=True)]
        return Totals._make([*columns, keys_seen, jnp.zeros((), jnp.int32), {}]), all_logits, tuple(passed)

    def _keys_seen(self, row: Row[Array], anchors: Array, step: int) -> Float[Array, "anchors"]:
        ranges = [key_ranges(row, anchors, w, step * self.window_slides) for w in self.config.windows]
        return jnp.stack([jnp.maximum(last - first + 1, 0.0) for first, last in ranges]).sum(0)

    def _anchor_slots(self, row: Row[Array]) -> tuple[Int[Array, "slots"], Int[Array, ""]]:
        indices = jnp.arange(len(row.token_ids))
        is_anchor = jnp.stack([_counts(row, indices, step) for step in range(self.steps)]).any(0)
        return self.anchor_indices(is_anchor, spare=self.steps)

    def _chunk(self, row: Row[Array], slots: Array, number: Array) -> _Chunk:
        slots = take(slots, number * self.chunk_size, self.chunk_size + self.steps - 1)
        return _Chunk(
            slots, jnp.stack([_counts(row, slots[: self.chunk_size], k) for k in range(self.steps)])
        )


def anchors_per_step(chunk_size: int, steps: int, keep: float) -> list[int]:
    """Rounded up to a 32nd of the chunk at most, in powers of two, which suit a GPU's tiles."""
    unit = min(1 << max(chunk_size.bit_length() - 6, 0), 128)
    sizes = (math.ceil(round(chunk_size * keep**step, 6) / unit) * unit for step in range(steps))
    return [min(max(size, 1), chunk_size) for size in sizes]


def _counts(row: Row[Array], indices: Int[Array, "anchors"], step: int) -> Bool[Array, "anchors"]:
    """Whether the target `step` tokens on is supervised, and in the same segment."""
    ahead = indices + step
    return at(row.loss_mask, ahead) & (at(row.segment_ids, ahead) == at(row.segment_ids, indices))
