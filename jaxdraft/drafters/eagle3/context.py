"""Phase 1 of EAGLE-3's step: `fc` and the step-0 keys and values, for every token of a row.

It runs in chunks, forwards and backwards, so only its results grow with the row. Two changes to the weights
make both phases cheaper and leave their result as it is:

- A norm whose input does not learn has its gain folded into the kernels that follow. The gain's gradient then
  comes from theirs, once a step, and not from a product at every token.
- The kernels that read [embedding, hidden] are kept as two halves, so that no chunk has to slice them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdraft.drafters import objective
from jaxdraft.drafters.config import FC
from jaxdraft.drafters.eagle3.model import Drafter, Eagle3Config, input_kernels
from jaxdraft.drafters.objective import Chunks, Operands, key_ranges
from jaxdraft.models.layers import Weights
from jaxdraft.ops.attention import Kernel, KeyValues, attend_accumulating
from jaxdraft.ops.products import look_up
from jaxdraft.ops.slices import add_at, put, take, zeros_like

_EMBEDDING_GAIN = "layers.0.input_layernorm.scale"
_TABLE = "table"


def fold_gains(config: Eagle3Config, weights: Weights) -> Weights:
    """The weights without the folded gains. Those count as ones from here on."""
    folded = {name: weight for name, weight in weights.items() if name not in _folded_gains(config)}
    if gains := _state_gains(config):
        folded[FC] *= jnp.concatenate([weights[name] for name in gains])[:, None]
    gain = weights[_EMBEDDING_GAIN]
    for name in input_kernels(config):
        folded[name] *= jnp.concatenate([gain, jnp.ones_like(gain)])[:, None]
    return folded


class Model(NamedTuple):
    drafter: Drafter
    embed: Callable[[Int[Array, "indices"]], list[Array]]  # `drafter.embed` of the tokens at these indices


@dataclass(frozen=True)
class RowModel:
    """The drafter for one row, built anew inside each function that is differentiated."""

    config: Eagle3Config
    fixed: Operands
    trained: Operands
    token_ids: Int[Array, "tokens"]
    table_rows: Int[Array, "tokens"] | None = None

    @classmethod
    def of(cls, config: Eagle3Config, frozen: Operands, trained: Operands, token_ids: Array) -> "RowModel":
        """Gains that neither dictionary has were folded."""
        shapes, dtype = Drafter.weight_shapes(config), (frozen | trained)["norm.scale"].dtype
        ones = {name: jnp.ones(shapes[name], dtype) for name in _folded_gains(config)}
        return cls(config, ones | frozen, trained, token_ids)

    @property
    def present(self) -> Bool[Array, "vocab"]:
        return jnp.zeros(self.config.vocab_size, bool).at[self.token_ids].set(True)

    def build(self, trained: Operands | None = None) -> Model:
        operands = self.fixed | (trained or self.trained)
        drafter = Drafter.build(self.config, operands)

        def embed(indices: Array) -> list[Array]:
            if self.table_rows is None:
                return drafter.embed(self.token_ids.at[indices].get(mode="clip"))
            return [look_up(part, self.table_rows.at[indices].get(mode="clip")) for part in operands[_TABLE]]

        return Model(drafter, embed)

    def pull_back(
        self, function: Callable[..., tuple[Any, Any]], inputs: tuple, d_outputs: Any, sums: Operands
    ) -> tuple[Operands, list, Any]:
        """`objective.pull_back`, for a function of the model."""
        return objective.pull_back(
            lambda used, *inputs: function(self.build(used), *inputs), self.trained, inputs, d_outputs, sums
        )

    @jax.named_scope("embeddings")
    def with_table(self, sums: Operands, block: int) -> tuple["RowModel", Operands, Callable[..., Operands]]:
        """Projects each distinct token of the row once, `block` at a time. Gives the model that looks them
        up, sums that have room for the table's gradient, and the function that pulls that gradient back."""
        size = -(-min(len(self.token_ids), self.config.vocab_size) // block) * block
        present = self.present
        (distinct,) = jnp.nonzero(present, size=size)
        blocks = -(-present.sum() // block)

        def project(model: Model, number: Array) -> list[Array]:
            return model.drafter.embed(take(distinct, number * block, block))

        @jax.named_scope("embeddings")
        def pull_back_table(sums: Operands) -> Operands:
            d_table = sums.pop(_TABLE)

            def add_block(number: Array, sums: Operands) -> Operands:
                d_block = take(d_table, number * block, block)
                return self.pull_back(lambda model: (project(model, number), None), (), d_block, sums)[0]

            return jax.lax.fori_loop(0, blocks, add_block, sums)

        parts = jax.eval_shape(lambda: project(self.build(), jnp.zeros((), jnp.int32)))
        empty = [jnp.zeros((size, part.shape[1]), part.dtype) for part in parts]
        table = jax.lax.fori_loop(
            0, blocks, lambda number, table: put(table, project(self.build(), number), number * block), empty
        )
        rows = (jnp.cumsum(present) - 1)[self.token_ids]
        model = replace(self, trained=self.trained | {_TABLE: table}, table_rows=rows)
        return model, sums | {_TABLE: [jnp.zeros(part.shape, jnp.float32) for part in table]}, pull_back_table


class Context(NamedTuple):
    fused: Float[Array, "tokens hidden"]
    layers: tuple[KeyValues, ...]


class Gradients(NamedTuple):
    """Running float32 sums."""

    weights: Operands
    context: Context


@dataclass(frozen=True)
class ContextPhase:
    model: RowModel
    chunks: Chunks
    kernel: Kernel

    @jax.named_scope("context")
    def forward(self) -> Context:
        model, tokens = self.model.build(), len(self.chunks.row.token_ids)
        layer, dtype = self.model.config.layer, model.drafter.dtype
        fused = self.chunks.visit(
            lambda start, _, fused: put(fused, self._fuse(model, start), start),
            jnp.zeros((tokens, layer.hidden_size), dtype),
        )
        shapes = layer.key_shape, layer.value_shape
        empty = KeyValues(*(jnp.zeros((tokens, *shape), dtype) for shape in shapes))
        context = Context(fused, ())
        for _ in model.drafter.layers:
            context = Context(fused, (*context.layers, self._next_layer(model, context, empty)))
        return context

    @jax.named_scope("context")
    def backward(self, context: Context, gradients: Gradients) -> Operands:
        """Pulls the context's gradients back into the weights'. XLA drops the forward products that it
        would repeat, as nothing reads them."""
        for layer in reversed(range(len(context.layers))):
            gradients = self._pull_back_layer(Context(context.fused, context.layers[:layer]), gradients)

        def pull_back_fc(start: Array, fresh: Array, sums: Operands) -> Operands:
            seed = self.chunks.seed(gradients.context.fused, start, fresh)
            return self.model.pull_back(lambda model: (self._fuse(model, start), None), (), seed, sums)[0]

        return self.chunks.visit(pull_back_fc, gradients.weights)

    def _fuse(self, model: Model, start: Array) -> Array:
        return model.drafter.fuse(self.chunks.aux_states(start))

    def _keys(
        self,
        model: Model,
        fused: Array,
        accumulators: tuple[KeyValues, ...],
        below: tuple[KeyValues, ...],
        start: Array,
    ) -> tuple[KeyValues, tuple[KeyValues, ...]]:
        """One chunk's keys and values in the first layer that `below` lacks. XLA drops the step's rest."""
        indices, passed, found = start + jnp.arange(self.chunks.size), list(accumulators), []

        def attend(layer: int, queries: Array, own: KeyValues) -> Array:
            found.append(own)
            if layer >= len(below):
                return jnp.zeros((*queries.shape[:-1], own.values.shape[-1]), queries.dtype)
            ranges = key_ranges(self.chunks.row, indices, self.model.config.windows[layer])
            attended, passed[layer] = attend_accumulating(
                self.kernel, queries, below[layer], ranges, passed[layer]
            )
            return attended.output

        model.drafter.step(
            model.embed(indices), fused, take(self.chunks.row.positions, start, len(indices)), attend
        )
        return found[len(below)], tuple(passed)

    def _next_layer(self, model: Model, below: Context, empty: KeyValues) -> KeyValues:
        def write(start: Array, _: Array, layer: KeyValues) -> KeyValues:
            fused = take(below.fused, start, self.chunks.size)
            keys, _unused = self._keys(model, fused, zeros_like(below.layers), below.layers, start)
            return put(layer, keys, start)

        return self.chunks.visit(write, empty)

    def _pull_back_layer(self, below: Context, gradients: Gradients) -> Gradients:
        *d_below, d_layer = gradients.context.layers

        def pull_back_chunk(start: Array, fresh: Array, total: Gradients) -> Gradients:
            sums, (d_fused, d_layers), _ = self.model.pull_back(
                lambda model, fused, accumulators: (
                    self._keys(model, fused, accumulators, below.layers, start),
                    None,
                ),
                (take(below.fused, start, self.chunks.size), zeros_like(below.layers)),
                (self.chunks.seed(d_layer, start, fresh), total.context.layers),
                total.weights,
            )
            return Gradients(sums, Context(add_at(total.context.fused, d_fused, start), d_layers))

        d_context = Context(gradients.context.fused, tuple(d_below))
        return self.chunks.visit(pull_back_chunk, Gradients(gradients.weights, d_context))


def _folded_gains(config: Eagle3Config) -> list[str]:
    return [_EMBEDDING_GAIN, *_state_gains(config)]


def _state_gains(config: Eagle3Config) -> list[str]:
    """Of the norm before `fc`. With both kinds, the first must pass through the second, so none is folded."""
    if config.norm_before_fc == config.fc_norm:
        return []
    by_boundary = [f"fc_norm.{number}.scale" for number in range(len(config.boundaries))]
    return by_boundary if config.fc_norm else ["input_norm.scale"]
