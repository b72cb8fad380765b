"""Reading and updating some of the tokens in every array of a tree."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Int

Tree = TypeVar("Tree")


def take(tree: Tree, start: ArrayLike, size: int) -> Tree:
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), tree)


def select(tree: Tree, chosen: Int[Array, "chosen"]) -> Tree:
    """No token is chosen twice, so the gradient is a gather too, which fuses where a scatter cannot."""

    def of(array: Array) -> Array:
        count = len(chosen)
        inverse = jnp.full(len(array), count).at[chosen].set(jnp.arange(count), unique_indices=True)
        return _select(array, chosen, inverse)

    return jax.tree.map(of, tree)


@jax.custom_vjp
def _select(array: Array, chosen: Array, inverse: Array) -> Array:
    return array.at[chosen].get(mode="promise_in_bounds")


def _select_backward(inverse: Array, gradient: Array) -> tuple[Any, ...]:
    return gradient.at[inverse].get(mode="fill", fill_value=0), None, None


_select.defvjp(lambda array, chosen, inverse: (_select(array, chosen, inverse), inverse), _select_backward)


def put(tree: Tree, part: Tree, start: ArrayLike) -> Tree:
    return jax.tree.map(lambda array, new: lax.dynamic_update_slice_in_dim(array, new, start, 0), tree, part)


def add_at(tree: Tree, part: Tree, start: ArrayLike) -> Tree:
    size = len(jax.tree.leaves(part)[0])
    return put(tree, add(take(tree, start, size), part), start)


def add(total: Tree, part: Tree) -> Tree:
    return jax.tree.map(lambda array, more: array + more, total, part)


def at(array: Array, indices: Array) -> Array:
    """Zeros for indices beyond the end."""
    return array.at[indices].get(mode="fill", fill_value=0)


def zeros_like(tree: Tree) -> Tree:
    """In float32, as running sums are."""
    return jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), tree)
