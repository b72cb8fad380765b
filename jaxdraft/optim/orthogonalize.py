"""Newton-Schulz orthogonalisation of whole matrices, shared out among the devices that hold their shards."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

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
