"""A few weights of each role, for the optimizers."""

import functools

import numpy as np

from jaxdraft.optim.optimizers import orthogonalize

ROLES = {"wide": "matrix", "tall": "matrix", "head": "output", "gain": "vector"}
SHAPES = {"wide": (8, 20), "tall": (24, 8), "head": (8, 12), "gain": (8,)}
on_one_device = functools.partial(orthogonalize, dtype=np.float32)


def draw(shapes, seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
