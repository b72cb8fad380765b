"""A family's loss on one row, which is all that the step and validation know of it, and what every
family builds it from: ranges of keys, a walk over the row in chunks, and a backward pass that accumulates.

An index counts the tokens of a row, and a position those of a sample.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxdraft.config.target import HeadConfig
from jaxdraft.data.batches import Row
from jaxdraft.drafters.config import DRAFT_IDS, LM_HEAD, DrafterConfig, HostWeights
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import TargetHead
from jaxdraft.ops.attention import Kernel, Ranges
from jaxdraft.ops.losses import LossFunction, LossMix, Teaching
from jaxdraft.ops.products import Accumulating, in_matmul_dtype, product
from jaxdraft.ops.slices import at, take
from jaxdraft.optim.optimizers import Role
from jaxdraft.sharding import replicate

# The weights as a family's step multiplies them, by name. Any tree of arrays may stand for one.
Operands = dict[str, Any]
Carry = TypeVar("Carry")


class Frozen(NamedTuple):
    """What a step reads and never changes."""

    weights: Weights
    teacher_gain: Float[Array, "target"] | None  # of the final norm; None if the states are past it
    teacher_head: Float[Array, "target draft_vocab"]


class Totals(NamedTuple):
    """Sums, which add up over chunks, rows and devices."""

    loss: Float[Array, "steps"]
    targets: Int[Array, "steps"]
    trained: Int[Array, "steps"]  # the targets that pruning left, over which `loss` is summed
    live: Int[Array, "steps"]  # the targets of drafts that were alive when a step was pruned
    live_dropped: Int[Array, "steps"]  # those of them that did not fit
    keys_seen: Float[Array, ""]  # pairs of a counted query and a key, over all trained steps and layers
    distinct_tokens: Int[Array, ""]  # of each row
    own: dict[str, Array] = {}  # noqa: RUF012  (what a family counts besides; it is never changed)


class DraftTokens(NamedTuple):
    """For each index of a row, in the target's ids; -1 where nothing counts."""

    drafted: Int[Array, "tokens steps"]  # at [t, k], the draft of the teacher's token at t + k
    teacher: Int[Array, "tokens"]  # the teacher's best token, over the whole vocabulary


@dataclass(frozen=True)
class Objective(ABC):
    """From the anchor at t a drafter drafts `steps` tokens. The teacher at t + k gives token k's label."""

    config: DrafterConfig
    steps: int
    loss: LossMix | LossFunction
    kernel: Kernel
    chunk_size: int
    teacher_eps: float
    noise_std: float = 0.0
    keep: float = 1.0  # the share of a step's anchors that go on to the next
    matmul_dtype: str = "auto"  # The trained kernels come in it, and a frozen `lm_head` follows them.
    decay: float = 1.0  # of a loss's weight, from one draft token to the next
    teacher: HeadConfig = field(default_factory=HeadConfig)

    @property
    def width(self) -> int:
        """The positions that an anchor puts through a layer at once."""
        return 1

    @property
    def flops_per_key(self) -> int:
        """For one query and one key that it sees."""
        layer = self.config.layer
        return 6 * layer.num_heads * (layer.key_shape[1] + layer.value_shape[1])

    def sampling(self, supervised: float) -> Self:
        """For training on rows that have so many supervised tokens, on average."""
        return self

    def anchors_in(self, unrolled: Any, supervised: Any) -> Any:
        """Of rows with so many positions that have a target at some step, and so many supervised tokens."""
        return unrolled

    def role(self, name: str, shape: tuple[int, ...]) -> Role:
        return "output" if name == LM_HEAD else "matrix" if len(shape) == 2 else "vector"

    def fold(self, weights: Weights) -> Weights:
        """What the GPUs exchange in place of the trained weights. The step differentiates it."""
        return weights

    def split(self, folded: Weights) -> Operands:
        return folded

    def join(self, sums: Operands) -> Weights:
        """The inverse of `split`."""
        return sums

    def multiplied(self, operands: Operands) -> Operands:
        return in_matmul_dtype(operands, self.matmul_dtype)

    def step_weights(self, targets: Int[np.ndarray, "steps"]) -> Float[np.ndarray, "steps"]:
        """From a batch's planned targets. Each step's loss is a mean over its own, with one `divisor`."""
        decays = self.decay ** np.arange(len(targets))
        return (decays * targets[0] / np.maximum(targets, 1)).astype(np.float32)

    def divisor(self, totals: Totals) -> Array:
        """Of a batch's summed gradient."""
        return totals.targets[0]

    def figures(self, totals: Totals) -> dict[str, Any]:
        """For the metrics, from sums on the host."""
        per_step = np.asarray(totals.loss, np.float64) / np.maximum(totals.targets, 1)
        return {
            "loss": float(per_step @ self.decay ** np.arange(len(per_step))),
            "loss_per_step": per_step.tolist(),
            "supervised_tokens": int(totals.targets[0]),
        }

    @abstractmethod
    def gradients(
        self,
        operands: Operands,
        frozen: Frozen,
        row: Row[Array],
        step_weights: Float[Array, "steps"],
        sums: Operands,
        key: Array,
    ) -> tuple[Operands, Totals]:
        """Adds the gradient of the row's summed loss, weighted by step, to the float32 `sums`."""

    @abstractmethod
    def evaluate(
        self, weights: Weights, frozen: Frozen, whole_head: Float[Array, "vocab target"], row: Row[Array]
    ) -> tuple[Totals, DraftTokens]:
        """From plain weights, and never pruned."""

    @abstractmethod
    def useful_flops(self, train_lm_head: bool, tokens: int, totals: Totals) -> float:
        """The arithmetic that a step cannot do without, so no padding and no recomputation. A weight costs
        2 operations forwards, and 2 for each of its two gradients that is needed."""

    @abstractmethod
    def attention_flops(self, tokens: int, targets: float, context: float) -> float:
        """The useful ones for a row, if a target has `context` tokens before it."""

    def trips(self, scope: str, tokens: int, chunks: float) -> float:
        """How often a loop of `gradients` should run on a row, by its named scope."""
        return chunks if "anchors" in scope else math.ceil(tokens / self.context_chunk(tokens))

    def no_totals(self) -> Totals:
        counts = jnp.zeros(self.steps, jnp.int32)
        return Totals(jnp.zeros(self.steps), counts, counts, counts, counts, jnp.zeros(()), counts[0])

    def no_draft_tokens(self, row: Row[Array]) -> DraftTokens:
        tokens = len(row.token_ids)
        return DraftTokens(jnp.full((tokens, self.steps), -1, jnp.int32), jnp.full(tokens, -1, jnp.int32))

    def with_draft_tokens(
        self,
        so_far: DraftTokens,
        frozen: Frozen,
        whole_head: Float[Array, "vocab target"],
        row: Row[Array],
        anchors: Int[Array, "anchors"],
        drafted: Int[Array, "anchors steps"],
        taught: Bool[Array, "anchors steps"],
    ) -> DraftTokens:
        best = self.teacher_logits(frozen, row, anchors, whole_head.T).argmax(-1)
        found = DraftTokens(jnp.where(taught, drafted, -1), jnp.where(taught[:, 0], best, -1))
        return jax.tree.map(lambda old, new: old.at[anchors].set(new, mode="drop"), so_far, found)

    def context_chunk(self, tokens: int) -> int:
        """Phase 1 takes every token, so its chunks divide the row evenly."""
        largest = self.chunk_size * self.width
        even = -(-tokens // -(-tokens // largest))
        return min(-(-even // 16) * 16, largest, tokens)

    def context_chunks(self, row: Row[Array], key: Array | None = None) -> "Chunks":
        return Chunks(row, self.context_chunk(len(row.token_ids)), self.noise_std, key)

    def anchor_indices(self, is_anchor: Bool[Array, "tokens"], spare: int = 0) -> tuple[Array, Array]:
        """In order, padded with an index beyond the row; and how many chunks they make."""
        tokens = len(is_anchor)
        (indices,) = jnp.nonzero(is_anchor, size=tokens + self.chunk_size + spare, fill_value=tokens)
        return indices, -(-is_anchor.sum() // self.chunk_size)

    def frozen_operands(self, frozen: Frozen) -> Operands:
        fixed = frozen.weights
        return fixed | self.multiplied({LM_HEAD: fixed[LM_HEAD]}) if LM_HEAD in fixed else fixed

    @jax.named_scope("teacher")
    def teaching(self, frozen: Frozen, row: Row[Array], indices: Array) -> Teaching:
        return Teaching.from_logits(self.teacher_logits(frozen, row, indices, frozen.teacher_head))

    def teacher_logits(
        self, frozen: Frozen, row: Row[Array], indices: Array, head: Float[Array, "target vocab"]
    ) -> Array:
        """Never in FP8, which would change what the drafter learns."""
        state = at(row.last_state, indices).astype(jnp.float32)
        if frozen.teacher_gain is not None:
            state *= (
                jax.lax.rsqrt((state**2).mean(-1, keepdims=True) + self.teacher_eps) * frozen.teacher_gain
            )
        return self.teacher.logits(product(state, head, jnp.float32))


def freeze(
    weights: HostWeights, trained: set[str], head: TargetHead, normed: bool, dtype: np.dtype, mesh: Mesh
) -> Frozen:
    """Puts the teacher and the weights that do not learn on every device."""
    return Frozen(
        {
            name: replicate(weight, np.int32 if name == DRAFT_IDS else dtype, mesh)
            for name, weight in weights.items()
            if name not in trained
        },
        None if normed else replicate(head.final_norm, np.float32, mesh),
        replicate(head.head[weights[DRAFT_IDS]].T, dtype, mesh),
    )


def key_ranges(
    row: Row[Array], indices: Int[Array, "queries"], window: int | None, shift: Array | int = 0
) -> Ranges:
    """The row's keys that the queries at these indices see, once the window has slid `shift` further.

    Padding, and indices beyond the row, see none.
    """
    index = jnp.arange(len(row.segment_ids))
    starts = jax.lax.cummax(jnp.where(row.segment_ids != jnp.roll(row.segment_ids, 1), index, 0))
    first = jnp.where(row.segment_ids > 0, starts, len(index)).at[indices].get(mode="fill", fill_value=2**30)
    return Ranges(first if window is None else jnp.maximum(first, indices + shift - window + 1), indices)


@dataclass(frozen=True)
class Chunks:
    """A row's tokens, `size` at a time. A last, short chunk slides back to end with the row."""

    row: Row[Array]
    size: int
    noise_std: float = 0.0
    key: Array | None = None  # of the noise

    def visit(self, body: Callable[[Array, Array, Carry], Carry], carry: Carry) -> Carry:
        """Of the chunks that hold tokens. `body` gets a start, and marks the tokens that are new in it."""
        size, tokens = self.size, len(self.row.token_ids)

        def visit(number: Array, carry: Carry) -> Carry:
            start = jnp.minimum(number * size, tokens - size)
            return body(start, start + jnp.arange(size) >= number * size, carry)

        return jax.lax.fori_loop(0, -(-jnp.count_nonzero(self.row.segment_ids) // size), visit, carry)

    def aux_states(self, start: Array) -> Float[Array, "chunk boundaries target"]:
        """A token has the same noise on the way forward and back."""
        states = take(self.row.aux_states, start, self.size)
        if self.key is None or not self.noise_std:
            return states
        keys = jax.vmap(jax.random.fold_in, (None, 0))(self.key, start + jnp.arange(self.size))
        uniform = jax.vmap(lambda key: jax.random.uniform(key, states.shape[1:], minval=-1))(keys)
        return states + self.noise_std * uniform

    def seed(self, gradient: Carry, start: Array, fresh: Bool[Array, "chunk"]) -> Carry:
        """A chunk's part of a row-long gradient, without the tokens that an earlier chunk had."""

        def seed(part: Array) -> Array:
            return jnp.where(fresh.reshape(-1, *[1] * (part.ndim - 1)), part, 0)

        return jax.tree.map(seed, take(gradient, start, self.size))


def pull_back(
    function: Callable[..., tuple[Any, Any]], trained: Operands, inputs: tuple, d_outputs: Any, sums: Operands
) -> tuple[Operands, list, Any]:
    """For `function(trained, *inputs) -> (outputs, extra)`: the `sums` with the weights' gradients added,
    the inputs' gradients, and `extra`."""

    def accumulating(accumulators: Operands, *inputs: Any) -> tuple[tuple[Any, Operands], Any]:
        used = jax.tree.map(_with_accumulator, accumulators, trained)
        outputs, extra = function(used, *inputs)
        return (outputs, jax.tree.map(_accumulator, accumulators, used)), extra

    zeros = jax.tree.map(jnp.zeros_like, sums)
    (outputs, _), backward, extra = jax.vjp(accumulating, zeros, *inputs, has_aux=True)
    d_outputs = jax.tree.map(lambda gradient, output: gradient.astype(output.dtype), d_outputs, outputs)
    sums, *d_inputs = backward((d_outputs, sums))
    return sums, d_inputs, extra


def _with_accumulator(accumulator: Float[Array, "..."], operand: Any) -> Any:
    """A vector is small, so plain autodiff serves: its accumulator is a zero that is added to it."""
    return (
        Accumulating(operand, accumulator)
        if accumulator.ndim == 2
        else operand + accumulator.astype(operand.dtype)
    )


def _accumulator(first: Float[Array, "..."], used: Any) -> Array:
    return used.accumulator if isinstance(used, Accumulating) else first
