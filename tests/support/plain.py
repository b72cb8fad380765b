"""Decoding's references, which keep no cache."""

import dataclasses

import jax
import numpy as np

from jaxdraft.backends.builtin import compute_examples
from jaxdraft.data.dataset import Sample
from jaxdraft.decode import cache, generation
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.models.layers import weights_of
from jaxdraft.models.target import head_logits

_head_logits = jax.jit(head_logits, static_argnums=0)


def whole_pass(target, token_ids, boundaries=(1,)):
    """The states at the boundaries and the logits, from one pass over these tokens alone."""
    padded = np.pad(token_ids, (0, 96 - len(token_ids)))
    (example,) = compute_examples(target, [Sample(padded, padded > 0)], boundaries)
    logits = np.asarray(_head_logits(target.config.layer, target.head, example.last_state))
    return example.aux_states[: len(token_ids)], logits[: len(token_ids)]


def random_prompts(count, longest=20):
    """Every other one begins with a part of the same system prompt."""
    random = np.random.default_rng(0)
    system = [1, 5, 3, 3, 7, 4]
    return [
        (key, system[: key % 2 * (key % 7)] + random.integers(8, size=random.integers(1, longest)).tolist())
        for key in range(count)
    ]


def endless(target):
    return dataclasses.replace(target, config=dataclasses.replace(target.config, eos_token_ids=()))


def short_of_memory(monkeypatch, pages):
    """Of the decoding tests' target. Returns the list that gains each preempted request."""
    preempted, preempt = [], generation.Slots._preempt
    monkeypatch.setattr(cache, "_memory_budget", lambda: pages * cache.PAGE_TOKENS * 3 * 2 * 2 * 16 * 4)
    monkeypatch.setattr(
        generation.Slots, "_preempt", lambda *given: (preempted.append(given), preempt(*given))
    )
    return preempted


def speculate(target, drafter, prompts, **settings):
    """Speculative decoding with a Flax module."""
    proposer = EAGLE3.proposer(drafter.config, weights_of(drafter), target)
    yield from generation.speculate(target, proposer, prompts, **settings)


def sampled_shares(logits, sampling):
    """The probabilities of one position, cut in a sorted vocabulary in float64."""
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order].astype(float) - logits.max()) / sampling.temperature)
    weights = weights[weights >= sampling.min_p][: sampling.top_k or None]
    weights = weights[weights.cumsum() - weights < sampling.top_p * weights.sum()]
    shares = np.zeros(len(logits))
    shares[order[: len(weights)]] = weights / weights.sum()
    return shares
