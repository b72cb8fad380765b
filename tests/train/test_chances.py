"""A drafter with a zeroed lm_head always drafts its first token. The teacher is a Markov chain: its state
depends on the last token alone, so the true acceptance is known."""

import json

import numpy as np
import pytest

from jaxdraft.config.target import Sampling
from jaxdraft.data.dataset import Example
from jaxdraft.export.load import load_drafter
from jaxdraft.export.save import export_drafter
from jaxdraft.models.target import read_target_config, read_target_head
from tests.support import parity
from tests.support.paths import PARITY
from tests.support.plain import sampled_shares

SAMPLING = Sampling(1.5, top_k=4, top_p=0.9)
LENGTH = 600  # It is split over several rows.


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """The drafter, its guess, and the teacher's state and probabilities after that token and after others."""
    folder, target = tmp_path_factory.mktemp("chain") / "drafter", read_target_config(str(parity.TARGET))
    config, weights = load_drafter(PARITY / "eagle3")
    export_drafter(config, weights | {"lm_head.kernel": 0 * weights["lm_head.kernel"]}, target, folder)
    ends, guess = read_target_head(str(parity.TARGET)), weights["draft_ids"][0]
    states = np.random.default_rng(0).normal(size=(50_000, 40)).astype(np.float32)
    states /= np.sqrt((states**2).mean(-1, keepdims=True))
    logits = states * ends.final_norm @ ends.head.T
    best = np.flatnonzero(logits.argmax(1) == guess)
    shares = np.array([sampled_shares(row, SAMPLING) for row in logits[best]])
    chosen = [np.abs(shares[:, guess] - wanted).argmin() for wanted in (0.8, 0.35)]
    return folder, guess, states[best[chosen]], shares[chosen]


def predict(jaxdraft, folder, chain, replies):
    drafter, guess, states, _ = chain
    aux, mask = np.zeros((LENGTH, 3, 40), np.float32), np.arange(LENGTH) > 0
    samples = [Example(ids, mask, aux + 1, states[(ids != guess).astype(int)]) for ids in replies]
    flags = ["--target", parity.TARGET, "--total-seq-len", 256, "--chunk-size", 64, "--json"]
    sampling = ["--temperature", SAMPLING.temperature, "--top-k", SAMPLING.top_k, "--top-p", SAMPLING.top_p]
    store = parity.write_store(folder, samples)
    return json.loads(jaxdraft("eval", "--drafter", drafter, "--data-path", store, *flags, *sampling).out)


def test_replies_that_were_sampled_so_are_replayed_exactly(jaxdraft, tmp_path, chain):
    (_, guess, _, shares), random = chain, np.random.default_rng(0)
    replies, accepted = np.zeros((8, LENGTH), int), []
    for reply in replies:
        for place in range(1, LENGTH):
            reply[place] = random.choice(160, p=shares[int(reply[place - 1] != guess)])
        known = 2
        while known < LENGTH:
            accepted.append(np.cumprod(reply[known : known + 3] == guess).sum())
            known += accepted[-1] + 1
    found = predict(jaxdraft, tmp_path / "store", chain, replies)
    assert found["exact"] and found["num_drafts"] == len(accepted)
    assert found["accepted_per_position"] == [(np.array(accepted) > k).sum() for k in range(3)]


def test_other_replies_are_judged_by_the_teachers_truncated_probabilities(jaxdraft, tmp_path, chain):
    """These are greedy, so every guess is the next token."""
    _, guess, _, shares = chain
    found = predict(jaxdraft, tmp_path / "store", chain, np.full((8, LENGTH), guess))
    assert not found["exact"] and found["teacher_agreement"] == 1
    assert found["teacher_probability"] == pytest.approx(shares[0, guess], rel=1e-3)
    assert found["expected_probability"] == pytest.approx(shares[0] @ shares[0], rel=1e-3)
    by_position = np.array(found["accepted_per_position"]) / found["num_drafts"]
    assert by_position == pytest.approx(shares[0, guess] ** np.arange(1, 4), abs=0.03)
