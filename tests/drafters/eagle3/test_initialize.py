import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jaxdraft.drafters.config import DRAFT_IDS
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.drafters.eagle3.model import Drafter
from jaxdraft.export.load import load_drafter
from jaxdraft.models.architecture import LatentConfig
from jaxdraft.models.target import read_target_head
from tests.support import parity
from tests.support.paths import PARITY


def start(init, **layer):
    config, weights = load_drafter(PARITY / "eagle3")
    config = dataclasses.replace(config, layer=dataclasses.replace(config.layer, **layer))
    return config, EAGLE3.new_weights(
        config, read_target_head(str(parity.TARGET)), weights[DRAFT_IDS], 0, init
    )


def first_attention(init, hidden):
    """Each head's share of attention on the query's own place, and the values."""
    drafter, seen = Drafter.build(*start(init, head_dim=64)), []

    def attend(_, queries, own):
        scores = np.einsum("qhd,khd->hqk", queries, np.repeat(own.keys, 2, axis=1))
        seen.extend([np.einsum("hqq->hq", np.exp(scores)) / np.exp(scores).sum(-1), own.values])
        return queries

    drafter.step(drafter.embed(jnp.arange(len(hidden))), hidden, jnp.arange(len(hidden)), attend)
    return seen


def test_a_guided_drafter_starts_by_reading_the_newest_token():
    hidden, other = np.random.default_rng(0).standard_normal((2, 30, 40), np.float32)
    shares, values = first_attention("guided", hidden)
    assert shares.mean(-1).min() > 0.7 and first_attention("uniform", hidden)[0].mean() < 0.05
    assert np.array_equal(values, first_attention("guided", other)[1])


@pytest.mark.parametrize("layer", [{}, {"num_kv_heads": 4, "latent": LatentConfig(24, 12, 8, 4, 10)}])
def test_a_guided_drafter_has_every_weight_and_a_third_of_the_targets_gain(layer):
    config, weights = start("guided", **layer)
    assert {name: weight.shape for name, weight in weights.items()} == Drafter.weight_shapes(config)
    np.testing.assert_allclose(
        3 * weights["norm.scale"], read_target_head(str(parity.TARGET)).final_norm, 1e-6
    )
