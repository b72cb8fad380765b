import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdraft.devices.kernels import HeadShape
from jaxdraft.ops.attention import (
    MASKED,
    KeyValues,
    Ranges,
    attend,
    attend_accumulating,
    attend_densely,
    merge_own_keys,
)
from jaxdraft.ops.blockwise import Blockwise
from tests.support.attention_cases import (
    GROUPED,
    QUERIES,
    RANGES,
    assert_matches_dense,
    assert_trees_close,
    make_inputs,
    make_ranges,
)

KERNEL = Blockwise(query_block=16, key_block=32)


def test_the_dense_reference_on_a_case_worked_by_hand():
    keys = jnp.log(jnp.array([1.0, 3.0, 100.0])).reshape(3, 1, 1)
    values = jnp.array([4.0, 8.0, 1000.0]).reshape(3, 1, 1)
    ranges = Ranges(first=jnp.array([0, 2]), last=jnp.array([1, 1]))
    output, log_sum_exp = jax.jit(attend_densely)(jnp.ones((2, 1, 1)), KeyValues(keys, values), ranges)
    np.testing.assert_allclose(output.ravel(), [7, 0], rtol=1e-6)
    np.testing.assert_allclose(log_sum_exp.ravel(), [np.log(4), MASKED], rtol=1e-6)


@pytest.mark.parametrize("ranges", RANGES)
def test_blockwise_matches_dense(ranges):
    assert_matches_dense(KERNEL, GROUPED, ranges)


def test_blockwise_in_bfloat16_with_keys_wider_than_values():
    assert_matches_dense(KERNEL, HeadShape(2, 2, 192, 128), "segments", "bfloat16")


def test_blockwise_with_less_than_one_block():
    assert_matches_dense(KERNEL, HeadShape(7, 1, 24, 8), "segments", count=3, keys=5)


def test_calls_that_share_a_tally_sum_their_gradients():
    queries, context, upstream = make_inputs(GROUPED)
    calls = [make_ranges("segments"), make_ranges("scattered")]

    def tallied(queries, tally):
        results = []
        for ranges in calls:
            attended, tally = attend_accumulating(KERNEL, queries, context, ranges, tally)
            results.append(attended)
        return results

    def dense(queries, context):
        return [attend_densely(queries, context, ranges) for ranges in calls]

    def gradients(function, second):
        return jax.jit(lambda *inputs: jax.vjp(function, *inputs)[1]([upstream] * 2))(queries, second)

    with jax.default_matmul_precision("highest"):
        found = gradients(tallied, jax.tree.map(np.zeros_like, context))
    assert_trees_close(found, gradients(dense, context), 1e-5)


def one_softmax_over_context_and_own_keys(queries, context, own, ranges):
    """Every query's own keys are appended to the context, and a mask says whose they are."""
    keys, values = (jnp.concatenate(parts).repeat(3, axis=1) for parts in zip(context, *own, strict=True))
    index = jnp.arange(len(context.keys))
    in_range = (ranges.first[:, None] <= index) & (index <= ranges.last[:, None])
    visible = jnp.concatenate([in_range, *[jnp.eye(len(queries), dtype=bool)] * len(own)], axis=1)
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", queries, keys), where=visible)
    return jnp.einsum("hqk,khd->qhd", weights, values)


@pytest.mark.parametrize("steps", [0, 2])
def test_blockwise_merged_with_own_keys_has_dense_attentions_gradients(steps):
    queries, context, upstream = make_inputs(GROUPED)
    own = [make_inputs(GROUPED, keys=QUERIES, seed=1 + step)[1] for step in range(steps)]

    def merged(queries, context, own, ranges):
        return merge_own_keys(attend(KERNEL, queries, context, ranges), queries, own)

    def run(function):
        ranges = make_ranges("window")
        output, pull_back = jax.vjp(lambda *inputs: function(*inputs, ranges), queries, context, own)
        return output, pull_back(upstream.output)

    with jax.default_matmul_precision("highest"):
        found, expected = jax.jit(lambda: (run(merged), run(one_softmax_over_context_and_own_keys)))()
    assert_trees_close(found, expected, 1e-5)
