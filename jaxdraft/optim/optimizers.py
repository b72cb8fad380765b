"""AdamW, Muon and Scion as Optax transformations, and the orthogonalization that the last two share."""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxdraft.config.fields import Custom
from jaxdraft.config.training import DEFAULT_LR, Norm, OptimizerSettings
from jaxdraft.ops.products import precision
from jaxdraft.sharding import AXIS, shard_axis, weight_spec

Matrices = dict[str, Array]
Orthogonalize = Callable[[Matrices], Matrices]

_ITERATIONS = 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
# Smaller matrices take no time either way.
_FEWEST_ROWS_FOR_GRAM = 128


@jax.named_scope("orthogonalize")
def newton_schulz(matrix: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Moves every singular value close to 1. Computes in the matrix's type."""
    rows, columns = matrix.shape
    if rows > columns:
        return newton_schulz(matrix.T).T
    norm = jnp.linalg.norm(matrix.astype(jnp.float32))
    start = (matrix / jnp.maximum(norm, 1e-20)).astype(matrix.dtype)
    if matrix.dtype == jnp.float32 and rows >= _FEWEST_ROWS_FOR_GRAM and 2 * columns > 3 * rows:
        return _iterate_on_gram(start)

    def iterate(_: Array, x: Array) -> Array:
        gram = _dot(x, x.T)
        return _LINEAR * x + _dot(_CUBIC * gram + _QUINTIC * _dot(gram, gram), x)

    return jax.lax.fori_loop(0, _ITERATIONS, iterate, start)


def _iterate_on_gram(matrix: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """The same iteration with only two products by the long side. Each pass multiplies the matrix by a
    polynomial of its Gram matrix, so the next Gram matrix follows from the last. bfloat16 is too coarse."""
    gram, factors = _dot(matrix, matrix.T), []
    for _ in range(_ITERATIONS):
        factors.append(factor := _LINEAR * jnp.eye(len(gram)) + _CUBIC * gram + _QUINTIC * _dot(gram, gram))
        gram = _dot(_dot(factor, gram), factor)
    return _dot(functools.reduce(_dot, reversed(factors)), matrix)


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, precision=precision(left.dtype))


def orthogonalize(matrices: Matrices, dtype: jax.typing.DTypeLike, mesh: Mesh | None = None) -> Matrices:
    """Each matrix goes whole to one device and comes back in shards: two all-to-alls in all."""
    matrices = {name: matrix.astype(dtype) for name, matrix in matrices.items()}
    devices = 1 if mesh is None else mesh.size
    split = {
        name: m for name, m in matrices.items() if devices > 1 and shard_axis(m.shape, devices) is not None
    }
    results = {name: newton_schulz(matrix) for name, matrix in matrices.items() if name not in split}
    if split:
        specs = {name: weight_spec(matrix.shape, devices) for name, matrix in split.items()}
        exchange = functools.partial(
            _exchange, {name: matrix.shape for name, matrix in split.items()}, devices
        )
        results |= jax.shard_map(exchange, mesh=mesh, in_specs=(specs,), out_specs=specs, check_vma=False)(
            split
        )
    return {name: result.astype(jnp.float32) for name, result in results.items()}


def _exchange(shapes: dict[str, tuple[int, ...]], devices: int, shards: Matrices) -> Matrices:
    owned = _share_out(shapes, devices)
    width = max(sum(shards[name].size for name in names) for names in owned)
    dtype = next(iter(shards.values())).dtype

    def pack(parts: list[Array], count: int) -> Float[Array, "count width"]:
        flat = jnp.concatenate(
            [jnp.zeros((count, 0), dtype), *(part.reshape(count, -1) for part in parts)], 1
        )
        return jnp.pad(flat, ((0, 0), (0, width - flat.shape[1])))

    def unpack(packed: Float[Array, "count width"], names: list[str]) -> dict[str, Array]:
        parts = jnp.split(packed, np.cumsum([shards[name].size for name in names], dtype=int), axis=1)
        return {name: part.reshape(-1, *shards[name].shape) for name, part in zip(names, parts, strict=False)}

    def work(names: list[str], received: Array) -> Array:
        done = []
        for name, stacked in unpack(received, names).items():
            axis = shard_axis(shapes[name], devices) or 0
            whole = newton_schulz(jnp.concatenate(list(stacked), axis))
            done.append(jnp.stack(jnp.split(whole, devices, axis)))
        return pack(done, devices)

    sent = jnp.concatenate([pack([shards[name] for name in names], 1) for names in owned])
    branches = [functools.partial(work, names) for names in owned]
    done = jax.lax.switch(jax.lax.axis_index(AXIS), branches, jax.lax.all_to_all(sent, AXIS, 0, 0))
    returned = jax.lax.all_to_all(done, AXIS, 0, 0)
    return {
        name: stacked[0]
        for owner, names in enumerate(owned)
        for name, stacked in unpack(returned[owner : owner + 1], names).items()
    }


def _share_out(shapes: dict[str, tuple[int, ...]], devices: int) -> list[list[str]]:
    """The most expensive matrix left goes to the device with the least work."""
    costs = {name: min(shape) * (2 * math.prod(shape) + min(shape) ** 2) for name, shape in shapes.items()}
    owned: list[list[str]] = [[] for _ in range(devices)]
    for name in sorted(costs, key=lambda name: (-costs[name], name)):
        min(owned, key=lambda names: sum(costs[name] for name in names)).append(name)
    return owned


# A hidden layer's matrix, an output layer's, a table with a row for each token, or a gain or bias.
Role = Literal["matrix", "output", "embedding", "vector"]

_TINY = 1e-20
_ON_ONE_DEVICE = functools.partial(orthogonalize, dtype=jnp.float32)


class ScionState(NamedTuple):
    momentum: optax.Updates
    centre: optax.Params | None


def build_optimizer(
    settings: OptimizerSettings,
    roles: dict[str, Role],
    learning_rate: ArrayLike,
    orthogonalize: Orthogonalize,
    warm_start: bool = False,
) -> optax.GradientTransformation:
    """`learning_rate` may be traced, so the schedule stays on the host and compiles nothing."""

    if isinstance(settings.optimizer, Custom):
        return settings.optimizer.value

    def own_matrices(updates: Matrices) -> Matrices:
        # Under `optax.partition`, the weights of other roles are empty nodes.
        return updates | orthogonalize({name: u for name, u in updates.items() if isinstance(u, jax.Array)})

    def for_role(role: Role) -> optax.GradientTransformation:
        if settings.optimizer == "scion":
            return scion(
                learning_rate,
                *_ball(settings, role),
                momentum=settings.scion_momentum,
                constrained=settings.scion_constrained,
                centred=warm_start or role != "matrix",
                orthogonalize=own_matrices,
            )
        if settings.optimizer == "muon" and role == "matrix":
            peak = settings.peak_lr or DEFAULT_LR
            muon_rate = (peak if settings.muon_lr is None else settings.muon_lr) / peak * learning_rate
            return muon(muon_rate, settings.muon_momentum, settings.muon_weight_decay, own_matrices)
        decay = 0 if role in ("vector", "embedding") else settings.weight_decay
        adam_rate = learning_rate if settings.peak_lr == settings.lr else 0.0
        return optax.adamw(adam_rate, settings.adam_beta1, settings.adam_beta2, weight_decay=decay)

    clip = clip_by_global_norm(settings.max_grad_norm) if settings.max_grad_norm else optax.identity()
    return optax.chain(clip, optax.partition({role: for_role(role) for role in roles.values()}, roles))


def clip_by_global_norm(largest: float) -> optax.GradientTransformation:
    """Optax's divides each gradient, and XLA writes a quotient out where it would fuse a product."""

    def clip(gradients: optax.Updates, _: object) -> optax.Updates:
        return optax.tree.scale(largest / jnp.maximum(optax.tree.norm(gradients), largest), gradients)

    return optax.stateless(clip)


def muon(
    learning_rate: ArrayLike, momentum: float, weight_decay: float, orthogonalize: Orthogonalize
) -> optax.GradientTransformation:
    """Updates are scaled to the RMS of AdamW's, so one learning rate suits both."""

    def scale(updates: Matrices, _: object) -> Matrices:
        return jax.tree.map(
            lambda update: 0.2 * math.sqrt(max(update.shape)) * update, orthogonalize(updates)
        )

    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(scale),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def scion(
    learning_rate: ArrayLike | optax.Schedule,
    norm: Norm,
    radius: float,
    *,
    momentum: float = 0.1,
    constrained: bool = True,
    centred: bool = False,
    orthogonalize: Orthogonalize = _ON_ONE_DEVICE,
) -> optax.GradientTransformation:
    """A conditional-gradient method over a norm ball for each weight (Pethick et al., 2025).

        m <- (1 - a) m + a g
        W <- W - b (W - W0) - b r lmo(m)

    a is `momentum`, so 0.1 is the usual 0.9. W0 is the ball's centre. The paper's 0 would shrink a gain or a
    pretrained weight to nothing, so `centred` takes the starting value. Unconstrained, the middle term goes.
    """

    def init(weights: optax.Params) -> ScionState:
        centre = jax.tree.map(jnp.copy, weights) if constrained and centred else None
        return ScionState(optax.tree.zeros_like(weights), centre)

    def update(
        gradients: optax.Updates, state: ScionState, weights: optax.Params | None = None
    ) -> tuple[optax.Updates, ScionState]:
        averaged = optax.incremental_update(gradients, state.momentum, momentum)
        descent = optax.tree.scale(radius, lmo(norm, averaged, orthogonalize))
        if constrained:
            offsets = weights if state.centre is None else optax.tree.sub(weights, state.centre)
            descent = optax.tree.add(descent, offsets)
        return descent, ScionState(averaged, state.centre)

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)
    )


def lmo(norm: Norm, directions: Matrices, orthogonalize: Orthogonalize = _ON_ONE_DEVICE) -> Matrices:
    """The point of each unit ball that lies furthest along its direction. Matrices are [in, out], so a column
    of the paper is a row here."""

    def over_rms(array: Array, axis: int | None) -> Array:
        return array / jnp.maximum(jnp.sqrt((array**2).mean(axis, keepdims=True)), _TINY)

    def point(direction: Array) -> Array:
        inputs = len(direction) if direction.ndim > 1 else 1
        match norm:
            case "spectral":
                return math.sqrt(direction.shape[1] / inputs) * direction
            case "sign":
                return jnp.sign(direction) / inputs
            case "colnorm":
                return over_rms(direction, axis=-1)
            case "rownorm":
                return over_rms(direction, axis=0) / inputs
            case "biasrms":
                return over_rms(direction, axis=None)

    return jax.tree.map(point, orthogonalize(directions) if norm == "spectral" else directions)


def _ball(settings: OptimizerSettings, role: Role) -> tuple[Norm, float]:
    """Each row of a table moves as a vector does."""
    if role == "embedding":
        return "colnorm", settings.scion_vector_radius
    return getattr(settings, f"scion_{role}_norm"), getattr(settings, f"scion_{role}_radius")
