import jax
import numpy as np
import pytest

from jaxdraft.decode.cache import FREE, PAGE_TOKENS, Cache, attend_cached, write
from jaxdraft.ops.attention import KeyValues


@pytest.mark.parametrize(("window", "causal"), [(None, True), (70, True), (70, False)])
def test_scattered_pages_give_plain_attention(window, causal):
    """Slot 1 is idle, and every page starts with another owner's large values."""
    random, starts, width = np.random.default_rng(0), {0: 190, 2: 0, 3: 62}, 3
    table = [(slot, n) for slot, start in starts.items() for n in range((start + width) // PAGE_TOKENS + 1)]
    table = random.permutation(np.array([*table, (FREE, 0), (FREE, 1)], np.int32))
    stale = (100 * random.standard_normal((len(table), 2, PAGE_TOKENS, size), np.float32) for size in (8, 4))
    keys, values = (random.standard_normal((4, 200, 2, size), np.float32) for size in (8, 4))
    queries = random.standard_normal((4, width, 6, 8), np.float32)
    positions = np.array([starts.get(slot, 0) for slot in range(4)])[:, None] + np.arange(width)
    earlier = np.where(np.arange(200) < positions[:, :1], np.arange(4)[:, None], 4)
    cache = write(Cache(*stale, table), KeyValues(keys, values), earlier, np.tile(np.arange(200), (4, 1)))
    own = KeyValues(*(array[np.arange(4)[:, None], positions] for array in (keys, values)))

    found, _ = jax.jit(attend_cached, static_argnums=(4, 5))(cache, queries, own, positions, window, causal)

    assert np.isfinite(found).all()
    for slot in starts:
        for number, position in enumerate(positions[slot]):
            seen = slice(
                max(position + 1 - (window or 200), 0), (position if causal else positions[slot, -1]) + 1
            )
            weights = np.exp(np.einsum("hd,khd->hk", queries[slot, number], keys[slot, seen].repeat(3, 1)))
            wanted = (
                np.einsum("hk,khd->hd", weights, values[slot, seen].repeat(3, 1)) / weights.sum(1)[:, None]
            )
            np.testing.assert_allclose(found[slot, number], wanted, atol=1e-5)
