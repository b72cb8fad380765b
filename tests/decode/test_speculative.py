import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdraft.config.target import GREEDY, Sampling
from jaxdraft.decode.acceptance import walk
from jaxdraft.decode.generation import generate
from jaxdraft.drafters.config import DRAFT_IDS, cast_weights
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.drafters.eagle3.model import Eagle3Config
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import LatentConfig
from jaxdraft.models.layers import weights_of
from jaxdraft.ops.attention import Ranges, attend_densely, merge_own_keys
from tests.support.plain import (
    endless,
    random_prompts,
    sampled_shares,
    short_of_memory,
    speculate,
    whole_pass,
)

STEPS = 3
CUT = Sampling(6, min_p=0.3, top_k=7, top_p=0.9)
FLAGS = dict.fromkeys(("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"), True)


def random_drafter(target, draft_ids=range(8), latent=None, **changes):
    layer = dataclasses.replace(target.config.layer, latent=latent)
    config = dataclasses.replace(Eagle3Config(layer, (None,), (0, 1, 2), 32, 8, len(draft_ids)), **changes)
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(len(shape) == 1, shape[0] ** -0.5, shape).astype(np.float32)
        for name, shape in EAGLE3.weight_shapes(config).items()
    }
    return EAGLE3.module(config, jax.device_put(weights | {DRAFT_IDS: np.array(draft_ids)}))


@functools.partial(jax.jit, static_argnums=0)
def unroll(config, weights, states, token_ids):
    """The draft from every position of a shifted sample, as training sees it: no cache, own keys apart."""
    drafter, start = EAGLE3.module(config, weights), jnp.arange(len(token_ids))
    hidden, seen, drafts = drafter.fuse(states), [[] for _ in config.windows], []

    def attend(step, layer, queries, own):
        seen[layer].append(own)
        window = config.windows[layer] or len(start) + STEPS
        attended = attend_densely(queries, seen[layer][0], Ranges(start + step - window + 1, start))
        return merge_own_keys(attended, queries, seen[layer][1:][-window:])

    for step in range(STEPS):
        embedded = drafter.embed(token_ids)
        hidden, normed = drafter.step(embedded, hidden, start + step, functools.partial(attend, step))
        token_ids = drafter.draft_ids[...][drafter.logits(normed).argmax(-1)]
        drafts.append(token_ids)
    return jnp.stack(drafts, axis=1)


def by_key(replies):
    return {reply.key: reply for reply in replies}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param(
            {"windows": (5, 2), "draft_ids": [0, 1, 3, 4, 6, 7], "boundaries": (0, 1, 2, 3), **FLAGS},
            marks=pytest.mark.slow,
        ),
        pytest.param({"latent": LatentConfig(12, 8, 8, 4, 6)}, marks=pytest.mark.slow),
    ],
    ids=["plain", "two-windowed-layers", "mla"],
)
def test_drafts_and_counts_equal_a_replay_without_caches(target, changes):
    target, prompts, drafter = endless(target), random_prompts(20), random_drafter(target, **changes)
    # The engine verifies its last draft in full, past the limit.
    longer = by_key(generate(target, prompts, max_new_tokens=24 + STEPS, slots=8))
    results = by_key(speculate(target, drafter, prompts, num_draft_tokens=STEPS, max_new_tokens=24, slots=8))
    assert len(results) == 20
    for key, prompt in prompts:
        result, tokens = results[key], np.array([*prompt, *longer[key].token_ids])
        np.testing.assert_array_equal(result.token_ids, longer[key].token_ids[:24])
        padded = np.pad(tokens, (0, 64 - len(tokens)))
        states = whole_pass(target, padded, drafter.config.boundaries)[0]
        drafts = np.asarray(unroll(drafter.config, weights_of(drafter), states[:-1], padded[1:]))
        length, expected = len(prompt) + 1, []
        while length < len(prompt) + 24:
            accepted = np.cumprod(drafts[length - 2] == tokens[length : length + STEPS]).sum()
            expected.append([length, accepted, *drafts[length - 2]])
            length += accepted + 1
        assert np.c_[result.context_lengths, result.accepted, result.proposed].tolist() == expected

        positions = np.arange(len(prompt) + 23)
        hits = drafts[positions] == padded[positions[:, None] + 2 + np.arange(STEPS)]
        predicted = walk(hits, positions >= len(prompt) - 1)
        np.testing.assert_array_equal(predicted.context_length, result.context_lengths)
        np.testing.assert_array_equal(predicted.accepted[:-1], result.accepted[:-1])
    assert {0, 1, 2} <= {count for result in results.values() for count in result.accepted}


@pytest.mark.slow
def test_preemption_changes_no_draft(target, monkeypatch):
    def decode():
        settings = {"num_draft_tokens": STEPS, "max_new_tokens": 70, "slots": 8, "sampling": Sampling(1.5)}
        results = speculate(endless(target), random_drafter(target), random_prompts(6, longest=9), **settings)
        return {each.key: (each.token_ids.tolist(), each.proposed.tolist()) for each in results}

    expected, preempted = decode(), short_of_memory(monkeypatch, pages=11)
    assert decode() == expected and preempted


PENALIZED = Sampling(1.5, repetition_penalty=1.5, frequency_penalty=0.5)


@pytest.mark.parametrize(
    ("sampling", "num_draft_tokens"),
    [(GREEDY, 1), (GREEDY, STEPS), (Sampling(1.5), STEPS), (CUT, STEPS), (PENALIZED, STEPS)],
)
def test_replies_equal_plain_generation_up_to_the_end_token(target, sampling, num_draft_tokens):
    prompts = [*random_prompts(60), (60, [3] * 96)]
    settings = {"max_new_tokens": 9, "slots": 8, "sampling": sampling, "seed": 3}
    expected = by_key(generate(target, prompts, **settings))
    results = by_key(
        speculate(target, random_drafter(target), prompts, num_draft_tokens=num_draft_tokens, **settings)
    )
    assert results.keys() == expected.keys()
    for key, result in results.items():
        assert result.token_ids.tolist() == expected[key].token_ids.tolist()
        assert result.finished == expected[key].finished
        assert (len(result.drafts(key)) > 0) == (len(result.token_ids) > 1)
    assert {0, 1, 9} <= {len(result.token_ids) for result in results.values()}


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [Sampling(2.5), CUT], ids=Sampling.text)
def test_sampled_replies_follow_the_targets_distribution(target, sampling):
    target, prompt = endless(target), [1, 5, 3]
    results = speculate(
        target,
        random_drafter(target),
        [(key, prompt) for key in range(2048)],
        num_draft_tokens=STEPS,
        max_new_tokens=3,
        slots=128,
        sampling=sampling,
    )
    counts, accepted = np.zeros((8, 8, 8)), set()
    for result in results:
        counts[tuple(result.token_ids)] += 1
        accepted.add(result.accepted[0])
    assert {0, 1, 2} <= accepted
    logits = {
        start: whole_pass(target, [*prompt, *start])[1][-3:]
        for start in itertools.product(range(8), repeat=2)
    }

    def distribution(**changes):
        joint = np.zeros((8, 8, 8))
        for (first, second), rows in logits.items():
            shares = np.array([sampled_shares(row, dataclasses.replace(sampling, **changes)) for row in rows])
            joint[first, second] = shares[0, first] * shares[1, second] * shares[2]
        return joint

    assert deviation(counts, distribution()) < 3.5
    assert not counts[distribution() == 0].any()

    # The test has the power to tell: another temperature fails, as do leaving out any one cut, and the
    # classic mistake of drawing from the target again after a rejection with the rejected token left in.
    assert deviation(counts, distribution(temperature=sampling.temperature * 1.2)) > 3.5
    for name in sampling.truncations:
        assert deviation(counts, distribution(**{name: getattr(GREEDY, name)})) > 3.5, name
    second = distribution().sum(2, keepdims=True)
    drafted = (second / second.sum(1, keepdims=True).clip(1e-30))[:, :1]
    mistaken = distribution() * (1 - drafted + (np.arange(8) == 0)[:, None])
    assert deviation(counts, mistaken) > 3.5


def deviation(counts, shares):
    """Pearson's chi-squared, in standard deviations above its mean. Rare outcomes are pooled."""
    expected = shares * counts.sum()
    rare = expected < 5
    counts, expected = (np.append(array[~rare], array[rare].sum()) for array in (counts, expected))
    freedom = len(counts) - 1
    return (((counts - expected) ** 2 / expected.clip(1e-30)).sum() - freedom) / np.sqrt(2 * freedom)


@pytest.mark.slow
def test_a_float32_drafter_serves_a_bfloat16_target(target):
    layers, head = (
        tuple(cast_weights(layer, "bfloat16") for layer in target.layers),
        cast_weights(target.head, "bfloat16"),
    )
    narrow = dataclasses.replace(
        target, embedding=target.embedding.astype("bfloat16"), layers=layers, head=head
    )
    prompts = random_prompts(8)
    for result in speculate(
        narrow, random_drafter(target), prompts, num_draft_tokens=STEPS, max_new_tokens=9, slots=8
    ):
        prompt = prompts[result.key][1]
        logits = whole_pass(target, [*prompt, *result.token_ids])[1][len(prompt) - 1 : -1]
        assert (logits.max(-1) - logits[np.arange(len(logits)), result.token_ids]).max() < 0.5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_hidden_size": 16}, "hidden size 16"),
        ({"vocab_size": 9}, "and 9 tokens"),
        ({"boundaries": (1, 2, 4)}, "has 3 layers"),
    ],
)
def test_a_drafter_for_another_target_is_refused(target, changes, message):
    drafter = random_drafter(target, **changes)
    with pytest.raises(UserError, match=message):
        next(speculate(target, drafter, [(0, [1])], num_draft_tokens=1, max_new_tokens=2, slots=1))
