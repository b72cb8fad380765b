import functools

import jax
import numpy as np
import optax
import pytest

from jaxdraft.config.training import OptimizerSettings
from jaxdraft.optim.optimizers import build_optimizer, newton_schulz, orthogonalize
from jaxdraft.optim.schedule import schedule
from jaxdraft.sharding import device_mesh, weight_sharding
from tests.support.matrices import ROLES, SHAPES, draw, on_one_device


def three_steps(optimizer):
    @jax.jit
    def run(weights):
        state = optimizer.init(weights)
        for step in range(3):
            updates, state = optimizer.update(draw(SHAPES, step + 1), state, weights)
            weights = optax.apply_updates(weights, updates)
        return weights

    return run(draw(SHAPES, 0))


def test_newton_schulz_keeps_the_singular_vectors_and_evens_the_values():
    matrix = draw({"m": (30, 12)}, 0)["m"]
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    values = left.T @ np.asarray(newton_schulz(matrix)) @ right.T
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-4)
    assert np.diag(values).min() > 0.65 and np.diag(values).max() < 1.2
    assert not np.asarray(newton_schulz(0 * matrix)).any()


@pytest.mark.parametrize("smallest", [1, 1e-3, 0])
def test_the_iteration_on_the_gram_matrix_equals_the_plain_one(smallest):
    left, _, right = np.linalg.svd(draw({"m": (128, 300)}, 0)["m"], full_matrices=False)
    values = np.geomspace(1, smallest, 128) if smallest else np.arange(128.0) < 3
    matrix, values = (left * values @ right).astype(np.float32), values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    wanted = left * values @ right
    assert np.linalg.norm(newton_schulz(matrix) - wanted) < 2e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize("count", [2, 6])
def test_shared_out_matrices_equal_whole_ones(count):
    shapes = dict(
        list({"a": (8, 20), "b": (6, 12), "c": (24, 8), "d": (5, 7), "e": (4, 4), "f": (16, 3)}.items())[
            :count
        ]
    )
    matrices, mesh = draw(shapes, 0), device_mesh()
    sharded = {name: jax.device_put(m, weight_sharding(m.shape, mesh)) for name, m in matrices.items()}
    program = jax.jit(functools.partial(orthogonalize, dtype=np.float32, mesh=mesh)).lower(sharded)
    assert program.as_text().count("all_to_all") == 2
    assert "all-gather" not in program.compile().as_text()
    found, wanted = program.compile()(sharded), jax.jit(on_one_device)(matrices)
    for name in shapes:
        np.testing.assert_allclose(found[name], wanted[name], atol=2e-5)


def test_muon_is_optax_muon_on_matrices_and_adamw_elsewhere():
    settings = OptimizerSettings(optimizer="muon", lr=0.01, muon_lr=0.03, max_grad_norm=0)
    found = three_steps(build_optimizer(settings, ROLES, 0.01, on_one_device))
    # Optax corrects the momentum's bias, which tilts its Nesterov blend in early steps. So compare without.
    plain = OptimizerSettings(optimizer="muon", lr=0.01, muon_lr=0.03, max_grad_norm=0, muon_momentum=0)
    wanted = three_steps(optax.contrib.muon(0.03, beta=0, weight_decay=0.1, consistent_rms=0.2))
    without_momentum = three_steps(build_optimizer(plain, ROLES, 0.01, on_one_device))
    for name in ("wide", "tall"):
        np.testing.assert_allclose(without_momentum[name], wanted[name], atol=1e-5)
        weight, momentum = draw(SHAPES, 0)[name], 0
        for step in range(3):
            gradient = draw(SHAPES, step + 1)[name]
            momentum = 0.95 * momentum + gradient
            update = 0.2 * max(weight.shape) ** 0.5 * newton_schulz(gradient + 0.95 * momentum)
            weight = weight - 0.03 * (update + 0.1 * weight)
        np.testing.assert_allclose(found[name], weight, atol=1e-5)
    for name, decay in (("head", 0.01), ("gain", 0)):
        np.testing.assert_allclose(
            found[name], three_steps(optax.adamw(0.01, weight_decay=decay))[name], atol=1e-6
        )


def test_gradients_are_clipped_by_their_joint_norm():
    settings = OptimizerSettings(optimizer="adamw", max_grad_norm=0.5)
    optimizer, gradients = build_optimizer(settings, ROLES, 0.01, on_one_device), draw(SHAPES, 1)
    _, state = optimizer.update(gradients, optimizer.init(gradients), gradients)
    momenta = [moment for _, moment in optax.tree.get_all_with_path(state, "mu")]
    assert optax.tree.norm(momenta) == pytest.approx(0.1 * 0.5)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"scheduler_warmup_steps": 1}, [0.5, 1, 0.75, 0.5, 0.25]),
        ({"scheduler_type": "cosine", "scheduler_total_steps": 3}, [1, 0.75, 0.25, 0, 0]),
        ({"scheduler_type": "trapezoid"}, [1, 1, 1, 1, 0.2 / 0.28]),
        ({"scheduler_type": "none"}, [1] * 5),
        ({"scheduler_warmup_ratio": 0.3, "scheduler_total_steps": 10}, [0.25, 0.5, 0.75, 1, 6 / 7]),
        ({"scheduler_type": "none", "scheduler_warmup_steps": 3}, [0.25, 0.5, 0.75, 1, 1]),
        ({"scheduler_type": "none", "scheduler_warmup_ratio": 0.2}, [0.5, 1, 1, 1, 1]),
        ({"scheduler_type": "none", "scheduler_total_steps": 1000}, [1] * 5),
    ],
)
def test_schedules(options, wanted):
    np.testing.assert_allclose(schedule(OptimizerSettings(**options), 5), wanted, atol=1e-12)
