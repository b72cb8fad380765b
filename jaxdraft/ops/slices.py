"""Reading and updating a stretch of tokens in every array of a tree."""

from typing import TypeVar

import jax
from jax import lax
from jax.typing import ArrayLike

Tree = TypeVar("Tree")


def take(tree: Tree, start: ArrayLike, size: int) -> Tree:
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), tree)


def put(tree: Tree, part: Tree, start: ArrayLike) -> Tree:
    return jax.tree.map(lambda array, new: lax.dynamic_update_slice_in_dim(array, new, start, 0), tree, part)


def add_at(tree: Tree, part: Tree, start: ArrayLike) -> Tree:
    size = len(jax.tree.leaves(part)[0])
    return put(tree, add(take(tree, start, size), part), start)


def add(total: Tree, part: Tree) -> Tree:
    return jax.tree.map(lambda array, more: array + more, total, part)
