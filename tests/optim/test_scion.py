import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from jaxdraft.config.training import OptimizerSettings
from jaxdraft.optim.optimizers import build_optimizer, scion
from tests.support.matrices import ROLES, SHAPES, draw, on_one_device
from tests.support.paths import PARITY

RECORDED = load_file(PARITY / "scion.safetensors")


def run(optimizer, weights, gradients):
    def step(carry, gradient):
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (weights, optimizer.init(weights)), gradients)[0][0]


@pytest.mark.parametrize("case", sorted(key.removesuffix(".end") for key in RECORDED if key.endswith(".end")))
def test_three_steps_match_the_authors(case):
    norm, _, radius, form = case.split(".")
    start, gradients, end = (RECORDED[f"{case}.{part}"] for part in ("start", "gradients", "end"))
    optimizer = scion(
        0.01, norm.lower(), float(radius.removeprefix("radius")), constrained=form == "constrained"
    )
    found = run(optimizer, {"w": start.T}, {"w": np.stack([gradient.T for gradient in gradients])})["w"].T
    # The authors orthogonalise in bfloat16.
    assert np.linalg.norm(found - end) < (0.03 if norm == "Spectral" else 1e-5) * np.linalg.norm(end - start)


def test_a_centred_ball_is_the_same_algorithm_on_the_offset():
    start, gradients = draw({"w": (8, 20)}, 0), draw({"w": (30, 8, 20)}, 1)
    centred = run(scion(0.1, "sign", 2.0, centred=True), start, gradients)
    from_zero = run(scion(0.1, "sign", 2.0), {"w": 0 * start["w"]}, gradients)
    np.testing.assert_allclose(centred["w"] - start["w"], from_zero["w"], atol=2e-6)
    assert 0 < np.abs(from_zero["w"]).max() <= 2.0 / 8


@pytest.mark.parametrize(("warm_start", "shrunk"), [(False, {"wide", "tall"}), (True, set())])
def test_only_fresh_matrices_shrink_toward_zero(warm_start, shrunk):
    optimizer = build_optimizer(OptimizerSettings(optimizer="scion"), ROLES, 0.5, on_one_device, warm_start)
    start = draw(SHAPES, 0)
    end = run(optimizer, start, {name: np.zeros((2, *shape), np.float32) for name, shape in SHAPES.items()})
    for name in SHAPES:
        np.testing.assert_allclose(end[name], start[name] * (0.25 if name in shrunk else 1), rtol=1e-6)
