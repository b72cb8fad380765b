"""Estimates of the constants in the BST rule, over the hidden matrices, in the norm that Scion gives them.

A matrix's norm is sqrt(in / out) times its largest singular value, and a model's the largest over its
matrices. The dual norm is the sum of sqrt(out / in) times the nuclear norms.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from jaxdraft import console
from jaxdraft.data.packing import RowPlan
from jaxdraft.data.schedule import PlannedStep
from jaxdraft.models.layers import Weights
from jaxdraft.optim.optimizers import Orthogonalize, lmo
from jaxdraft.train.step import Step, Sums

# How many batches make the "much larger batch".
_BATCHES = 8
_POWER_ITERATIONS = 20


def primal_norm(matrices: Weights) -> Array:
    def norm(matrix: Array) -> Array:
        def iterate(_: Array, vector: Array) -> Array:
            vector = (matrix @ vector) @ matrix
            return vector / jnp.maximum(jnp.linalg.norm(vector), 1e-30)

        vector = jax.lax.fori_loop(
            0, _POWER_ITERATIONS, iterate, jnp.sin(jnp.arange(matrix.shape[1]) ** 2.0 + 1)
        )
        return math.sqrt(matrix.shape[0] / matrix.shape[1]) * jnp.linalg.norm(matrix @ vector)

    return jnp.stack([norm(matrix) for matrix in matrices.values()]).max()


def dual_norm(matrices: Weights, orthogonalize: Orthogonalize) -> Array:
    """As the optimizer sees it: Newton-Schulz weighs the singular values by 0.7 to 1.2, tiny ones less."""
    return optax.tree.vdot(matrices, lmo("spectral", matrices, orthogonalize))


def robust_slope(x: list[float], y: list[float]) -> float | None:
    """Theil and Sen's: the median of the slopes between pairs of points."""
    run, rise = np.subtract.outer(x, x), np.subtract.outer(y, y)
    return float(np.median(rise[run > 0] / run[run > 0])) if (run > 0).any() else None


@dataclass
class Estimator:
    """It reads its own rows and changes no state, so a run is the same with it or without."""

    step: Step
    rows: RowPlan
    sums: Callable[[Weights, np.ndarray], Sums]  # of the gradients at these weights, over these rows
    every: int  # steps
    history: list[dict[str, Any]]  # the run's earlier estimates

    def snapshot(self, number: int, weights: Weights) -> Weights | None:
        """If an estimate is due after this step, a copy of the weights that the step will overwrite."""
        return None if number % self.every else jax.tree.map(jnp.copy, weights)

    def __call__(
        self, before: Weights, after: Weights, steps: list[PlannedStep], index: int
    ) -> dict[str, Any]:
        """From the weights on both sides of step `index`, on the batches that come next."""
        batches = [steps[(index + ahead) % len(steps)].rows for ahead in range(1, _BATCHES + 1)]
        if len(steps) < _BATCHES:
            console.warn(f"the run has fewer than {_BATCHES} steps left, so its estimates repeat batches")
        first, loss = self._gradient(after, batches[0])
        change = optax.tree.sub(first, self._gradient(before, batches[0])[0])
        moved = self._primal({name: after[name] - before[name] for name in first})
        smoothness = float(self._dual(change) / moved)
        mean, squares = first, 0.0
        for count, rows in enumerate(batches[1:], 2):  # Welford's running mean and squared deviations.
            gradient, more = self._gradient(after, rows)
            deviation = optax.tree.sub(gradient, mean)
            squares += float(optax.tree.norm(deviation, squared=True)) * (count - 1) / count
            mean, loss = optax.tree.add_scale(mean, 1 / count, deviation), loss + (more - loss) / count
        noise = optax.tree.sub(first, mean)
        tokens = float(np.mean([self.rows.select(rows).targets[:, 0].sum() for rows in batches]))
        record = {
            "step": steps[index].number,
            "estimate_l": smoothness,
            "estimate_rho": float(self._dual(noise) / optax.tree.norm(noise)),
            "estimate_sigma2": tokens * squares / (len(batches) - 1),
            "estimate_loss": loss,
            "estimate_dual_norm": float(self._dual(mean)),
        }
        self.history.append(record)
        points = ([past[key] for past in self.history] for key in ("estimate_loss", "estimate_dual_norm"))
        return record | {"estimate_mu": robust_slope(*points)}

    def _gradient(self, weights: Weights, rows: np.ndarray) -> tuple[Weights, float]:
        gradients, totals = self._reduce(weights, self.sums(weights, rows))
        matrices = {name: gradients[name] for name, role in self.step.roles.items() if role == "matrix"}
        return matrices, self.step.objective.figures(jax.device_get(totals))["loss"]

    @functools.cached_property
    def _reduce(self) -> Any:
        return jax.jit(self.step.mean_gradients)

    @functools.cached_property
    def _dual(self) -> Any:
        return jax.jit(functools.partial(dual_norm, orthogonalize=self.step.orthogonalize))

    _primal = staticmethod(jax.jit(primal_norm))
