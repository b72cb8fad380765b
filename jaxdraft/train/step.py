"""One optimizer step over all devices, as three programs. Every collective of training is in this file,
but for the two that `optim.orthogonalize` makes.

    begin       all-gathers a copy of the weights, in the form that the objective multiplies
    accumulate  adds one row a device to that device's own gradient, with no collective
    apply       reduce-scatters the gradients, and updates the sharded float32 weights

The host calls `accumulate` as often as the step has rows, so the batch can change without a compilation.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxdraft.config.training import OptimizerSettings
from jaxdraft.data.batches import Row, row_layout
from jaxdraft.data.dataset import FeatureInfo
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, LM_HEAD, cast_weights
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.objective import Frozen, Objective, Operands, Totals
from jaxdraft.models.layers import Weights
from jaxdraft.ops.slices import zeros_like
from jaxdraft.optim.optimizers import Role, build_optimizer, orthogonalize
from jaxdraft.runs.checkpoint import State
from jaxdraft.sharding import AXIS, place, shard_axis, weight_sharding, weight_spec

_WHOLE, _BY_DEVICE = PartitionSpec(), PartitionSpec(AXIS)
_FLOAT32 = np.dtype(np.float32)


class Sums(NamedTuple):
    """Each device's own running sums, along a leading axis."""

    gradients: Operands
    totals: Totals


class Outcome(NamedTuple):
    totals: Totals
    gradient_norm: Float[Array, ""]  # if it is not finite, the step changed nothing


class Programs(NamedTuple):
    begin: Any
    accumulate: Any
    apply: Any

    def sums(
        self,
        weights: Weights,
        frozen: Frozen,
        row_numbers: Int[np.ndarray, "microbatches devices"],
        rows: Iterator[Row[Array]],
        step_weights: Float[np.ndarray, "steps"],
        queued: Callable[[Array], object] = jax.block_until_ready,
    ) -> Sums:
        """`queued` gets something of each microbatch to wait on. It must wait for that one or the one before,
        or rows would pile up on the devices."""
        copy, sums = self.begin(weights)
        for numbers in row_numbers:
            sums, done = self.accumulate(sums, copy, frozen, next(rows), numbers, step_weights)
            queued(done)
        return sums


@dataclass(frozen=True)
class Step:
    objective: Objective
    optimizer: OptimizerSettings
    train_lm_head: bool
    mesh: Mesh
    dtype: np.dtype
    seed: int = 0
    warm_start: bool = False  # whether the matrices began as another drafter's
    reduce_dtype: np.dtype = _FLOAT32  # in which the matrices' gradients travel between devices

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        """The weights that learn."""
        frozen = {EMBEDDING, DRAFT_IDS} if self.train_lm_head else {EMBEDDING, DRAFT_IDS, LM_HEAD}
        return {
            name: self.objective.role(name, shape)
            for name, shape in self._weight_shapes.items()
            if name not in frozen
        }

    @property
    def trained_parameters(self) -> int:
        return sum(math.prod(self._weight_shapes[name]) for name in self.roles)

    @property
    def prunes(self) -> bool:
        return self.objective.keep < 1 and self.objective.steps > 1

    def keeping(self, keep: float) -> "Step":
        return replace(self, objective=replace(self.objective, keep=keep))

    @jax.named_scope("gather")
    def begin(self, weights: Weights) -> tuple[Operands, Sums]:
        def gather(shards: Weights) -> tuple[Operands, Sums]:
            copy = cast_weights(shards, self.dtype)
            for name, axis in self._axes.items():
                if axis is not None:
                    copy[name] = jax.lax.all_gather(copy[name], AXIS, axis=axis, tiled=True)
            operands = self.objective.split(copy)
            sums = _stacked(Sums(zeros_like(operands), self.objective.no_totals()))
            return self.objective.multiplied(operands), sums

        return self._on_each_device(gather, (self._specs,), (_WHOLE, _BY_DEVICE))(
            self.objective.fold(weights)
        )

    def accumulate(
        self,
        sums: Sums,
        copy: Operands,
        frozen: Frozen,
        rows: Row[Array],
        row_numbers: Int[Array, "devices"],
        step_weights: Float[Array, "steps"],
    ) -> tuple[Sums, Array]:
        """The second result is a few bytes to wait on, since the sums are donated to the next call."""

        def add_row(
            sums: Sums, copy: Operands, frozen: Frozen, row: Row, numbers: Array, weights: Array
        ) -> Sums:
            gradients, totals = _unstacked(sums)
            key = jax.random.fold_in(jax.random.key(self.seed), numbers[jax.lax.axis_index(AXIS)])
            gradients, more = self.objective.gradients(copy, frozen, row, weights, gradients, key)
            return _stacked(Sums(gradients, jax.tree.map(jnp.add, totals, more)))

        specs = (_BY_DEVICE, _WHOLE, _WHOLE, _BY_DEVICE, _WHOLE, _WHOLE)
        add_rows = self._on_each_device(add_row, specs, _BY_DEVICE)
        sums = add_rows(sums, copy, frozen, rows, row_numbers, step_weights)
        return sums, sums.totals.targets[:, 0]

    @jax.named_scope("reduce")
    def mean_gradients(self, weights: Weights, sums: Sums) -> tuple[Weights, Totals]:
        def scatter(gradient: Array, axis: int | None) -> Array:
            if self.mesh.size == 1:
                return gradient
            if axis is None:
                return jax.lax.psum(gradient, AXIS)
            sent = gradient.astype(self.reduce_dtype)
            return jax.lax.psum_scatter(sent, AXIS, scatter_dimension=axis, tiled=True).astype(jnp.float32)

        def reduce(sums: Sums) -> tuple[Weights, Totals]:
            gradients, totals = _unstacked(sums)
            shards = {
                name: scatter(whole, self._axes[name])
                for name, whole in self.objective.join(gradients).items()
            }
            return shards, jax.lax.psum(totals, AXIS)

        summed, totals = self._on_each_device(reduce, (_BY_DEVICE,), (self._specs, _WHOLE))(sums)
        (unfolded,) = jax.vjp(self.objective.fold, weights)[1](summed)
        return optax.tree.scale(1 / self.objective.divisor(totals), unfolded), totals

    def apply(self, state: State, sums: Sums, learning_rate: ArrayLike) -> tuple[State, Outcome]:
        gradients, totals = self.mean_gradients(state.weights, sums)
        with jax.named_scope("optimizer"):
            norm = optax.tree.norm(gradients)
            updates, optimizer = self._transformation(learning_rate).update(
                gradients, state.optimizer, state.weights
            )
            updated = State(optax.apply_updates(state.weights, updates), optimizer)
            return optax.tree.where(jnp.isfinite(norm), updated, state), Outcome(totals, norm)

    def start(self, weights: Mapping[str, ArrayLike]) -> State:
        """The state before step 1, from the trained weights wherever they are."""
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state())
        placed = {name: place(weights[name], np.float32, shardings.weights[name]) for name in self.roles}
        return State(
            placed, jax.jit(self._transformation(0.0).init, out_shardings=shardings.optimizer)(placed)
        )

    def abstract_state(self) -> State:
        shapes = self._weight_shapes
        weights: Any = {name: jax.ShapeDtypeStruct(shapes[name], jnp.float32) for name in self.roles}
        state = State(weights, jax.eval_shape(self._transformation(0.0).init, weights))
        return jax.tree.map(lambda leaf: leaf.update(sharding=weight_sharding(leaf.shape, self.mesh)), state)

    def abstract_frozen(self, info: FeatureInfo) -> Frozen:
        config = self.objective.config
        return Frozen(
            {
                name: self._given(shape, np.int32 if name == DRAFT_IDS else self.dtype)
                for name, shape in self._weight_shapes.items()
                if name not in self.roles
            },
            None if info.last_state_normed else self._given((config.target_hidden_size,), np.float32),
            self._given((config.target_hidden_size, config.draft_vocab_size), self.dtype),
        )

    def lower(self, row_length: int, info: FeatureInfo) -> Programs:
        """Needs shapes only, so it serves devices that are not there as well."""
        state, frozen, given = self.abstract_state(), self.abstract_frozen(info), self._given
        whole, by_device = NamedSharding(self.mesh, _WHOLE), NamedSharding(self.mesh, _BY_DEVICE)
        copy, sums = jax.eval_shape(self.begin, state.weights)
        copy = jax.tree.map(lambda leaf: given(leaf.shape, leaf.dtype), copy)
        sums = jax.tree.map(lambda leaf: given(leaf.shape, leaf.dtype, _BY_DEVICE), sums)
        rows = Row(*(given(*part, _BY_DEVICE) for part in row_layout(row_length * self.mesh.size, info)))
        numbers, step_weights = given((self.mesh.size,), np.int32), given((self.objective.steps,), np.float32)
        state_shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
        return Programs(
            jax.jit(self.begin, out_shardings=(whole, by_device)).lower(state.weights),
            jax.jit(self.accumulate, donate_argnums=0, out_shardings=by_device, keep_unused=True).lower(
                sums, copy, frozen, rows, numbers, step_weights
            ),
            jax.jit(self.apply, donate_argnums=0, out_shardings=(state_shardings, whole)).lower(
                state, sums, given((), np.float32)
            ),
        )

    def _given(self, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec = _WHOLE) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec))

    def _transformation(self, learning_rate: ArrayLike) -> optax.GradientTransformation:
        return build_optimizer(self.optimizer, self.roles, learning_rate, self.orthogonalize, self.warm_start)

    def orthogonalize(self, matrices: Weights) -> Weights:
        return orthogonalize(matrices, self.dtype, self.mesh)

    def _on_each_device(self, function: Any, in_specs: Any, out_specs: Any) -> Any:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    @functools.cached_property
    def _weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return family_of(self.objective.config).weight_shapes(self.objective.config)

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights that travel between devices."""
        trained = {name: jax.ShapeDtypeStruct(self._weight_shapes[name], jnp.float32) for name in self.roles}
        return {name: weight.shape for name, weight in jax.eval_shape(self.objective.fold, trained).items()}

    @property
    def _axes(self) -> dict[str, int | None]:
        return {name: shard_axis(shape, self.mesh.size) for name, shape in self._shapes.items()}

    @property
    def _specs(self) -> dict[str, PartitionSpec]:
        return {name: weight_spec(shape, self.mesh.size) for name, shape in self._shapes.items()}


def _stacked(sums: Sums) -> Sums:
    return jax.tree.map(lambda leaf: leaf[None], sums)


def _unstacked(sums: Sums) -> Sums:
    return jax.tree.map(lambda leaf: leaf[0], sums)
