import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxdraft.ops.products import Accumulating, Fp8Weight, look_up, product
from jaxdraft.ops.slices import select

RNG = np.random.default_rng(0)
INPUTS, UPSTREAM, KERNEL, BEFORE = (RNG.normal(size=(n, 32)).astype(np.float32) for n in (24, 24, 32, 32))


def pulled_back(function, operand, inputs=INPUTS, upstream=UPSTREAM):
    """The outputs, the inputs' gradient, and a tally that began as BEFORE."""

    def tallying(inputs, tally):
        kernel = Accumulating(operand, tally)
        return function(inputs, kernel), kernel.accumulator

    (outputs, _), pull_back = jax.vjp(tallying, inputs, jnp.zeros_like(BEFORE))
    return outputs, *pull_back((upstream.astype(outputs.dtype), jnp.asarray(BEFORE)))


def test_a_tally_gains_what_autodiff_gives_for_every_use():
    def twice(multiply):
        return lambda inputs, kernel: multiply(jnp.tanh(multiply(inputs, kernel) / 8), kernel)

    wanted, pull_back = jax.vjp(twice(jnp.dot), INPUTS, KERNEL)
    d_inputs, d_kernel = pull_back(UPSTREAM)
    found = pulled_back(twice(product), KERNEL)
    for left, right in zip(found, (wanted, d_inputs, BEFORE + d_kernel), strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-5, atol=1e-5)


def test_a_product_that_nothing_reads_costs_no_backward_product():
    def ignoring(inputs, kernel):
        product(inputs, kernel)
        return inputs

    assert "dot_general" not in jax.jit(lambda: pulled_back(ignoring, KERNEL)).lower().as_text()


def test_a_bfloat16_gradient_is_not_rounded_before_it_is_added():
    inputs, upstream, kernel = (a.astype(ml_dtypes.bfloat16) for a in (INPUTS, UPSTREAM, KERNEL))
    _, _, tally = pulled_back(product, kernel, inputs, upstream)
    np.testing.assert_allclose(tally, BEFORE + inputs.astype(float).T @ upstream.astype(float), atol=1e-5)


def rounded(array, dtype):
    scale = 2 ** np.ceil(np.log2(np.abs(array).max() / float(ml_dtypes.finfo(dtype).max)))
    return (array / scale).astype(dtype).astype(float) * scale


@pytest.mark.parametrize("size", [1e-12, 1, 1e6])
def test_fp8_multiplies_the_rounded_operands_at_any_scale(size):
    inputs, upstream = np.float32(size) * INPUTS, UPSTREAM / np.float32(size)
    outputs, d_inputs, tally = pulled_back(product, Fp8Weight.of(KERNEL), inputs, upstream)
    left, right = (rounded(array, ml_dtypes.float8_e4m3fn) for array in (inputs, KERNEL))
    gradient = rounded(upstream, ml_dtypes.float8_e5m2)
    for found, wanted, exact in [
        (outputs, left @ right, inputs @ KERNEL),
        (d_inputs, gradient @ right.T, upstream @ KERNEL.T),
        (tally - BEFORE, left.T @ gradient, inputs.T @ upstream),
    ]:
        found, exact = np.asarray(found, float), exact.astype(float)
        assert np.linalg.norm(found - wanted) < 1e-5 * np.linalg.norm(wanted)
        assert 0.01 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.08


def test_fp8_keeps_zeros_and_shows_a_nan():
    outputs, d_inputs, tally = pulled_back(product, Fp8Weight.of(KERNEL), 0 * INPUTS, 0 * UPSTREAM)
    assert not outputs.any() and not d_inputs.any() and np.array_equal(tally, BEFORE)
    for bad in (np.nan, np.inf):
        assert not np.isfinite(product(jnp.asarray(INPUTS).at[0, 0].set(bad), Fp8Weight.of(KERNEL))).all()


def test_float32_is_not_left_to_a_cards_tf32():
    assert "HIGHEST" in jax.jit(product).lower(INPUTS, KERNEL).as_text()


def test_a_table_gains_the_gradient_of_each_look_up():
    rows = RNG.integers(5, size=24)
    found, _, tally = pulled_back(lambda _, table: look_up(table, rows), jnp.asarray(KERNEL))
    np.testing.assert_array_equal(found, KERNEL[rows])
    np.testing.assert_allclose(tally, BEFORE + np.eye(32)[rows].T @ UPSTREAM, atol=1e-5)


def test_select_is_indexing_in_value_and_gradient():
    chosen = np.array([0, 3, 4, 23])
    found, pull_back = jax.vjp(lambda array: select(array, chosen), jnp.asarray(INPUTS))
    np.testing.assert_array_equal(found, INPUTS[chosen])
    np.testing.assert_array_equal(
        pull_back(jnp.asarray(UPSTREAM[:4]))[0], np.eye(24)[chosen].T @ UPSTREAM[:4]
    )
