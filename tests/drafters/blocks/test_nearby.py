import dataclasses

import jax
import numpy as np
import pytest

from jaxdraft.data.dataset import Example
from jaxdraft.drafters.families import family_of
from jaxdraft.models.target import TargetHead
from jaxdraft.ops.rope import Rope
from tests.support import block_heads

HIDDEN, VOCABULARY, CONTEXT = 128, 512, 300
SHAPE = {"hidden_size": HIDDEN, "num_heads": 4, "num_kv_heads": 2, "head_dim": 64, "rope": Rope(1e5)}
SHAPE |= {"target_hidden_size": HIDDEN, "vocab_size": VOCABULARY, "draft_vocab_size": VOCABULARY}
YARN = Rope(5e4, "yarn", factor=64, original_max_position_embeddings=4096)
_random = np.random.default_rng(0)
# As in real models, the embeddings share a mean, and so do the states.
EMBEDDING = (_random.normal(size=(VOCABULARY, HIDDEN)) + _random.normal(size=HIDDEN)).astype(np.float32)
MEAN_STATE = _random.normal(size=(3, HIDDEN))
HEAD = TargetHead(EMBEDDING, EMBEDDING, np.ones(HIDDEN, np.float32))


def examples(count, seed=1):
    random = np.random.default_rng(seed)
    for _ in range(count):
        states = (MEAN_STATE + random.normal(size=(CONTEXT, 3, HIDDEN))).astype(np.float32)
        yield Example(random.integers(VOCABULARY, size=CONTEXT), np.ones(CONTEXT, bool), states, states[:, 0])


def new_weights(config):
    return family_of(config).new_weights(config, HEAD, np.arange(VOCABULARY), 0, "guided")


def attention_by_distance(config, weights):
    """[slots, heads, distance back], in the first layer, for the block after an unseen sample."""
    drafter, (sample,) = family_of(config).module(config, weights), examples(1, seed=2)
    context = drafter.context(drafter.fuse(sample.aux_states), np.arange(CONTEXT))[0]
    seen = []

    def attend(layer, queries, own):
        seen.append((queries[0], own.keys[0]))
        return queries

    drafter.block(sample.token_ids[:1], CONTEXT + np.arange(config.block_size)[None], attend)
    queries, own = seen[0]
    keys = np.concatenate([context.keys, own]).repeat(2, axis=1)
    by_position = jax.nn.softmax(np.einsum("shc,khc->shk", queries, keys))
    return np.stack([each[:, CONTEXT + slot :: -1][:, :CONTEXT] for slot, each in enumerate(by_position)])


@pytest.mark.parametrize(
    "config",
    [
        block_heads.dflash(**SHAPE),
        block_heads.dspark(**SHAPE | {"head_dim": 128, "rope": YARN}),
        block_heads.dflash2(**SHAPE | {"head_dim": 16, "rope": Rope(100.0)}),
    ],
    ids=lambda config: config.family,
)
def test_before_any_step_each_head_attends_its_own_distance_back(config):
    weights = new_weights(config)
    assert attention_by_distance(config, weights).max() < 0.3
    fitted = family_of(config).fitted_weights(config, weights, examples(3), 0)
    assert {(w.dtype, w.shape) for w in fitted.values()} == {
        (weights[n].dtype, weights[n].shape) for n in fitted
    }
    attention = attention_by_distance(config, weights | fitted)
    np.testing.assert_array_equal(attention.argmax(-1), [[1, 2, 3, 4]] * 4)
    assert attention.max(-1).min() > 0.4


def test_too_few_tokens_change_nothing_and_a_sample_without_any_is_passed_over():
    config = block_heads.dflash(**SHAPE)
    weights, fitted, (first,) = new_weights(config), family_of(config).fitted_weights, examples(1)
    few, none = (dataclasses.replace(first, loss_mask=np.arange(CONTEXT) < n) for n in (HIDDEN - 1, 0))
    assert [fitted(config, weights, each, 0) for each in ([], [none], [few])] == [{}, {}, {}]
    np.testing.assert_equal(fitted(config, weights, [none, first], 0), fitted(config, weights, [first], 0))
