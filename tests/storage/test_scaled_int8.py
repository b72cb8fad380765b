import numpy as np
import pytest

from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.storage.shards import SCALED_FIELDS, SCALES, decode_scaled, encode_scaled


def coded(states):
    tensors = encode_scaled([states])
    return [np.concatenate(tensors[field]) for field in SCALED_FIELDS], tensors[SCALES][0]


def round_trip(states):
    return decode_scaled(*coded(states)).astype(np.float32)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def relative_errors(found, states):
    return np.linalg.norm(found - states, axis=-1) / np.linalg.norm(states, axis=-1)


@pytest.mark.parametrize("hidden", [40, 576])
def test_channels_that_are_always_large_do_not_drown_the_others(hidden):
    states = noise(200, 3, hidden)
    states[..., :20] *= 5000  # more of them than a state keeps aside
    found = round_trip(states)
    assert relative_errors(found[..., 20:], states[..., 20:]).mean() < 0.01
    assert relative_errors(found[..., :20], states[..., :20]).mean() < 0.01


def test_a_token_that_is_huge_in_a_few_channels_keeps_the_rest_and_harms_no_other_token():
    states = noise(200, 576).astype(BFLOAT16)
    states[0, :5] = [26_000, -9_000, 4_000, 700, -300]
    found, states = round_trip(states), states.astype(np.float32)
    np.testing.assert_array_equal(found[0, :5], states[0, :5])
    assert relative_errors(found[:, 5:], states[:, 5:]).max() < 0.01


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
@pytest.mark.parametrize("tokens", [1, 2, 300])
def test_any_magnitude_and_length_keeps_its_precision(size, tokens):
    states = noise(tokens, 576)
    assert relative_errors(round_trip(states * size) / size, states).max() < 0.04


def test_zero_tokens_and_dead_channels_stay_zero():
    states = noise(20, 576)
    states[3] = states[:, :400] = 0
    found = round_trip(states)
    assert not found[3].any() and not found[:, :400].any()
    np.testing.assert_allclose(found, states, atol=0.03)


def test_decoding_in_blocks_equals_the_plain_formula():
    states = noise(400, 3, 576)
    (codes, steps, channels, outliers), scales = stored = coded(states)
    plain = (codes * steps.astype(np.float32) * scales).astype(BFLOAT16)
    for token, state in np.ndindex(400, 3):
        plain[token, state, channels[token, state]] = outliers[token, state]
    np.testing.assert_array_equal(decode_scaled(*stored), plain)
