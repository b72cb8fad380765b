import jax
import numpy as np
import pytest

from jaxdraft.config.target import Sampling
from jaxdraft.decode.sampling import draw, truncated
from tests.support.plain import sampled_shares

CASES = [
    Sampling(0.7, top_k=5),
    Sampling(1.3, top_p=0.83),
    Sampling(0.6, min_p=0.11),
    Sampling(2, min_p=0.02, top_k=20, top_p=0.91),
    Sampling(1, top_k=5000, top_p=1e-6),
]


def shares(logits, sampling):
    return np.asarray(jax.jit(lambda x: jax.nn.softmax(truncated(x, sampling)))(np.float32(logits)))


@pytest.mark.parametrize("sampling", CASES, ids=Sampling.text)
def test_the_cuts_are_those_of_a_sorted_vocabulary(sampling):
    logits = 3 * np.random.default_rng(0).normal(size=(40, 300)).astype(np.float32)
    logits[20:] = logits[20:].round()  # Many ties.
    expected = np.array([sampled_shares(row, sampling) for row in logits])
    found = shares(logits, sampling)
    np.testing.assert_array_equal(found > 0, expected > 0)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("sampling", "kept"),
    [
        (Sampling(1, top_p=0.75), [0, 1, 3]),
        (Sampling(0.5, top_p=0.75), [1, 3]),  # after the temperature
        (Sampling(1, top_k=3, top_p=0.75), [1, 3]),  # of what top-k left: 0.7 of 0.85
        (Sampling(1, min_p=0.3, top_p=0.75), [1, 3]),  # and of what min-p left
        (Sampling(1, top_k=3), [0, 1, 3]),  # of two equal tokens, the lower id
        (Sampling(1, min_p=1), [1]),
    ],
    ids=str,
)
def test_the_order_of_the_cuts(sampling, kept):
    chances = [0.15, 0.4, 0.15 if sampling == Sampling(1, top_k=3) else 0.11, 0.3, 0.04]
    assert np.flatnonzero(shares(np.log(chances), sampling)).tolist() == kept


@pytest.mark.parametrize("sampling", [Sampling(1.3), Sampling(2, top_k=4), CASES[3]], ids=Sampling.text)
def test_drawing_by_blocks_follows_the_sorted_vocabulary(sampling):
    logits = (
        (3 * np.random.default_rng(1).normal(size=700).clip(max=2)).round().astype(np.float32)
    )  # Many ties.
    keys = jax.random.split(jax.random.key(0), 10_000)
    drawn = jax.jit(jax.vmap(lambda key: draw(key, jax.numpy.asarray(logits), sampling)))(keys)
    counts, expected = np.bincount(drawn, minlength=700), sampled_shares(logits, sampling) * len(keys)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) < 4 * expected**0.5 + 3).all()
