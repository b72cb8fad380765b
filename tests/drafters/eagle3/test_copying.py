import dataclasses

import numpy as np
import pytest

from jaxdraft.data.dataset import Example
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.models.target import TargetHead
from jaxdraft.ops.rope import Rope
from tests.support import heads

HIDDEN, VOCABULARY, PHRASE = 128, 512, 24
CONFIG = heads.head(
    **{"hidden_size": HIDDEN, "num_heads": 4, "num_kv_heads": 2, "head_dim": 64, "rope": Rope(1e6)},
    **{"target_hidden_size": HIDDEN, "vocab_size": VOCABULARY, "draft_vocab_size": VOCABULARY},
    fc_norm=True,
)
_random = np.random.default_rng(0)
# As in real models, embeddings share a mean, and neither the states nor the head are in their basis.
EMBEDDING = (_random.normal(size=(VOCABULARY, HIDDEN)) + _random.normal(size=HIDDEN)).astype(np.float32)
TO_STATE, TO_HEAD = np.linalg.qr(_random.normal(size=(2, HIDDEN, HIDDEN)))[0].astype(np.float32)
HEAD = TargetHead(EMBEDDING, EMBEDDING @ TO_HEAD, np.ones(HIDDEN, np.float32))


def example(token_ids, random):
    states = random.normal(size=(len(token_ids), 3, HIDDEN)).astype(np.float32)
    states[:, 0] = 5 * EMBEDDING[token_ids] @ TO_STATE + states[:, 0]
    return Example(token_ids, np.ones(len(token_ids), bool), states, states[:, -1])


def noise(count):
    """No token tells anything of the next."""
    random = np.random.default_rng(1)
    return (example(random.integers(VOCABULARY, size=100), random) for _ in range(count))


def new_weights(config=CONFIG):
    return EAGLE3.new_weights(config, HEAD, np.arange(VOCABULARY), 0, "guided")


def share_copied(config, weights, gap):
    random = np.random.default_rng(2)
    tokens = random.permutation(VOCABULARY)
    sample = example(np.concatenate([tokens[: PHRASE + gap], tokens[:PHRASE]]), random)
    logits = EAGLE3.module(config, weights)(sample.token_ids[1:], sample.aux_states[:-1], steps=1)[0]
    return np.mean(logits.argmax(-1)[-PHRASE:-1] == sample.token_ids[-PHRASE + 1 :])


@pytest.mark.parametrize(("changes", "gap"), [({}, 0), ({}, 400), ({"qk_norm": True}, 0)])
def test_before_any_step_a_drafter_continues_a_phrase_that_it_meets_again(changes, gap):
    config = dataclasses.replace(CONFIG, layer=dataclasses.replace(CONFIG.layer, **changes))
    weights = new_weights(config)
    assert share_copied(config, weights, gap) < 0.1
    assert share_copied(config, weights | EAGLE3.fitted_weights(config, weights, noise(30), 0), gap) > 0.8


def test_hosts_that_round_differently_find_the_same_weights():
    weights, random = new_weights(), np.random.default_rng(3)
    rounded = (
        dataclasses.replace(each, aux_states=each.aux_states * random.normal(1, 1e-6, each.aux_states.shape))
        for each in noise(30)
    )
    first, second = (EAGLE3.fitted_weights(CONFIG, weights, each, 0) for each in (noise(30), rounded))
    assert len(first) == 5
    for name, weight in first.items():
        assert weight.dtype == np.float32
        assert np.linalg.norm(second[name] - weight) < 1e-3 * np.linalg.norm(weight), name


def test_it_reads_no_more_samples_than_it_fits_on():
    examples = noise(30)
    EAGLE3.fitted_weights(CONFIG, new_weights(), examples, 0)
    assert len(list(examples)) == 30 - 21  # 16 tokens a channel


def test_too_few_tokens_change_nothing_and_one_token_over_and_over_does_no_harm():
    weights = new_weights()
    assert [EAGLE3.fitted_weights(CONFIG, weights, noise(count), 0) for count in (0, 1)] == [{}, {}]
    same = Example(np.full(300, 7), np.ones(300, bool), np.ones((300, 3, HIDDEN)), np.ones((300, HIDDEN)))
    for weight in EAGLE3.fitted_weights(CONFIG, weights, [same], 0).values():
        assert np.abs(weight).max() < 100
