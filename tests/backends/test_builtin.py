from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxdraft.backends import builtin
from jaxdraft.backends.builtin import compute_examples
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Sample
from jaxdraft.errors import UserError
from jaxdraft.models.target import load_target
from tests.support.paths import PARITY
from tests.support.standin import backend_of

STORED = load_file(PARITY / "samples.safetensors")
SAMPLES = [Sample(STORED[f"{i}.token_ids"], STORED[f"{i}.loss_mask"]) for i in range(5)]
STATES = [STORED[f"{i}.hidden_states"] for i in range(5)]


@pytest.fixture(scope="module")
def target():
    return load_target(str(PARITY / "target"), "float32")


def states_of(target, samples):
    examples = compute_examples(target, iter(samples), (2, 4, 5))
    return [np.concatenate([each.aux_states, each.last_state[:, None]], axis=1) for each in examples]


def test_packed_states_equal_transformers_from_several_threads(target):
    orders = [np.roll(range(5), shift) for shift in range(5)]
    with ThreadPoolExecutor(5) as pool:
        results = pool.map(lambda order: states_of(target, [SAMPLES[i] for i in order]), orders)
        for order, states in zip(orders, results, strict=True):
            for number, computed in zip(order, states, strict=True):
                np.testing.assert_allclose(computed, STATES[number], atol=5e-5)


def test_a_sample_longer_than_a_row_and_an_empty_one_keep_their_places(target):
    long, empty = np.resize(SAMPLES[4].token_ids, 2100), np.zeros(0, int)
    states = states_of(target, [SAMPLES[0], Sample(long, long > 0), Sample(empty, empty > 0), SAMPLES[1]])
    assert [len(each) for each in states] == [37, 2100, 0, 12]
    np.testing.assert_allclose(states[1][:70], STATES[4], atol=5e-5)
    np.testing.assert_allclose(states[3], STATES[1], atol=5e-5)


def test_bfloat16_states_are_close():
    (states,) = states_of(load_target(str(PARITY / "target"), "bfloat16"), SAMPLES[:1])
    assert states.dtype == BFLOAT16
    assert np.linalg.norm(states.astype(np.float32) - STATES[0]) < 0.05 * np.linalg.norm(STATES[0])


@pytest.mark.parametrize("token", [-1, 160])
def test_a_token_outside_the_vocabulary_is_refused(target, token):
    with pytest.raises(UserError, match=f"token id {token}"):
        states_of(target, [Sample(np.array([3, token]), np.ones(2, bool))])


def test_extraction_takes_a_row_of_samples_in_one_pass(monkeypatch):
    passes, prefill = [], builtin.prefill
    monkeypatch.setattr(builtin, "prefill", lambda *arguments: passes.append(1) or prefill(*arguments))
    backend = backend_of([], PARITY / "target", (2, 4, 5), dtype="float32")
    examples = dict(backend.hidden_states(zip([9, 7, 5, 3, 1], SAMPLES, strict=True)))
    assert len(passes) == 1
    np.testing.assert_allclose(examples[3].last_state, STATES[3][:, 3], atol=5e-5)
