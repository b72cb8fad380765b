import struct
import typing

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxdraft.config.commands import Storage
from jaxdraft.data import codecs
from jaxdraft.data.codecs import BFLOAT16, CODECS, state_bytes

each_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=list(CODECS))
each_quantized = pytest.mark.parametrize("codec", [CODECS["int8"], CODECS["int4"]], ids=["int8", "int4"])


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(BFLOAT16).astype(np.float32)


def round_trip(codec, states):
    return codec.decode(codec.encode(states), states.shape[-1]).astype(np.float32)


def errors(found, states):
    found, states = found.astype(np.float64), states.astype(np.float64)
    return np.linalg.norm(found - states, axis=-1) / np.linalg.norm(states, axis=-1)


def awkward(hidden):
    """Heavy tails, zeros, equal values, and the largest and smallest numbers."""
    states = np.random.default_rng(0).standard_t(1, (12, 2, hidden))
    largest = float(ml_dtypes.finfo(BFLOAT16).max)
    states[0], states[1], states[2], states[3, :, ::2] = 0, -3, largest, 0
    states[4] = np.sign(states[4]) * largest * np.linspace(0, 1, hidden)
    states[5] *= 1e-39
    states[6] *= 1e-35
    return states.astype(BFLOAT16)


def test_the_setting_offers_every_codec_and_they_are_listed_by_size():
    assert set(typing.get_args(Storage)) == CODECS.keys()
    for hidden in (4, 40, 577, 7168):
        sizes = [state_bytes(codec, hidden) for codec in CODECS.values()]
        assert sizes == sorted(set(sizes), reverse=True)


@each_codec
@pytest.mark.parametrize("hidden", [1, 2, 7, 40, 193, 576, 2881, 7168])
def test_any_width_has_its_stated_layout_size_and_error(codec, hidden):
    states = noise(30, 2, hidden)
    arrays = codec.encode(states)
    assert [(array.shape, array.dtype) for array in arrays] == codec.layout(states.shape)
    assert sum(array.nbytes for array in arrays) == 60 * state_bytes(codec, hidden)
    assert errors(round_trip(codec, states), states).mean() <= codec.error
    assert round_trip(codec, states[:0]).shape == (0, 2, hidden)


@each_quantized
@pytest.mark.parametrize("hidden", [576, 7168])
def test_huge_channels_and_first_tokens_are_kept_and_harm_no_other_value(codec, hidden):
    states, huge = noise(50, hidden), [0, 1, 2, 3, 64, 128, 300, 301, 575]
    states[:, huge] *= 1024
    states[0, 5:7] = 26_112, -9_216
    found, others = round_trip(codec, states), np.setdiff1d(np.arange(hidden), [*huge, 5, 6])
    np.testing.assert_array_equal(found[0, 5:7], states[0, 5:7])
    assert errors(found[:, huge], states[:, huge]).max() < 1e-3
    assert errors(found[:, others], states[:, others]).max() < 1.1 * codec.error


def test_four_bits_keep_huge_channels_aside_even_in_a_narrow_state():
    states = noise(200, 40)
    states[:, :3] *= 1024
    found = round_trip(CODECS["int4"], states)
    assert errors(found[:, :3], states[:, :3]).max() < 0.01
    assert errors(found[:, 3:], states[:, 3:]).mean() < CODECS["int4"].error


@pytest.mark.parametrize("hidden", [40, 576])
@pytest.mark.parametrize(("storage", "size", "most"), [("int8", 4096, 0.1), ("int4", 32, 0.45)])
def test_more_large_channels_than_are_kept_aside_do_not_drown_the_others(storage, size, most, hidden):
    """On even levels, nearly all of the others would round to zero."""
    states, large = noise(200, hidden), hidden // 4
    states[:, :large] *= size
    found = round_trip(CODECS[storage], states)
    assert errors(found[:, large:], states[:, large:]).mean() < most
    assert errors(found, states).mean() < 3 * CODECS[storage].error


@each_quantized
@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_any_magnitude_keeps_its_precision(codec, size):
    states = noise(20, 576)
    np.testing.assert_array_equal(round_trip(codec, states * size) / size, round_trip(codec, states))


@each_quantized
def test_zero_tokens_and_dead_channels_stay_zero(codec):
    states = noise(20, 576)
    states[0] = states[:, :400] = 0
    found = round_trip(codec, states)
    assert not found[0].any() and not found[:, :400].any()
    assert errors(found[1:], states[1:]).max() < codec.error


@each_quantized
def test_a_state_is_coded_the_same_whatever_is_beside_it(codec, monkeypatch):
    monkeypatch.setattr(codecs, "_BLOCK_VALUES", 2000)
    states = awkward(193)
    together = codec.encode(states)
    for token, state in np.ndindex(12, 2):
        for alone, among in zip(codec.encode(states[token, state][None]), together, strict=True):
            assert alone.tobytes() == among[token, state].tobytes()


def levels(codec, exponent, step):
    """The plain reference, from docs/reference.md."""
    knee, step = int(exponent) << 23, int(step) << (20 - codec.bits)
    bits = (min(knee + n * step, 0x7F7F0000) for n in range(2 ** (codec.bits - 1)))
    values = np.array([struct.unpack("<f", struct.pack("<I", each))[0] for each in bits], np.float32)
    return values - values[0]


@each_quantized
def test_each_value_takes_a_level_beside_it_as_documented(codec):
    states = awkward(193).reshape(24, 193)
    arrays = codec.encode(states)
    for state, found, codes, grid, channels, outliers in zip(
        states, codec.decode(arrays, 193), *arrays, strict=True
    ):
        codes = codes if codec.bits == 8 else np.append(codes % 16, codes // 16)[:193]
        sizes, (sign, level) = levels(codec, *grid), np.divmod(codes, 2 ** (codec.bits - 1))
        plain = (np.where(sign, -1, 1) * sizes[level]).astype(BFLOAT16)
        plain[channels] = outliers
        np.testing.assert_array_equal(found, plain)
        wanted = np.abs(state.astype(np.float32))
        assert np.array_equal(outliers, state[channels]) and np.isfinite(found).all()
        assert np.delete(wanted, channels).max() <= wanted[channels].min()
        above = sizes.searchsorted(wanted)
        assert np.isin(np.delete(above - level, channels), (0, 1)).all()


@each_codec
def test_a_device_decodes_to_the_same_bits(codec):
    arrays = codec.encode(awkward(193))
    found = jax.jit(lambda arrays: codec.decode_on_device(arrays, 193, jnp))(arrays)
    assert found.dtype == codec.dtype and np.asarray(found).tobytes() == codec.decode(arrays, 193).tobytes()
