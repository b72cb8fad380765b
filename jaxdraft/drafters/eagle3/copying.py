"""Attention heads that begin by copying: they find the newest token earlier on, and propose what followed it.

Replies repeat names, phrases and code from their context. One layer can do this, because position t holds
both the target's states at token t and token t + 1. But it takes much data to learn, and little to fit:

    query  = a code of the newest token, from its embedding
    key    = the same code of token t, read out of its first auxiliary state
    value  = a code of token t + 1, which the output turns into that token's logit
"""

import math
from collections.abc import Iterable

import numpy as np

from jaxdraft.data.dataset import Example
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, FC, LM_HEAD, HostWeights
from jaxdraft.drafters.eagle3.model import KEYS, OUTPUT, QUERIES, VALUES, Eagle3Config
from jaxdraft.drafters.fitting import Matrix, first_tokens, normed, with_ridge

_GROUPS = 2  # of heads that share their keys and values. One is always left to attend to the newest token.
_TOKENS_A_CHANNEL = 16  # of the hidden size, to fit on
_MATCH_SCORE = 12.0  # of a query with an earlier copy of its token
# Root mean squares, of the key's code in the output of `fc`, of a value, and of what the heads add together.
_CODE_SIZE, _VALUE_SIZE, _OUTPUT_SIZE = 0.3, 0.5, 0.45
_ROUNDS = 4


def copying_weights(
    config: Eagle3Config, weights: HostWeights, examples: Iterable[Example], seed: int
) -> HostWeights:
    """What changes in the new `weights`."""
    layer = config.layer
    hidden, size, groups = layer.hidden_size, layer.head_dim, min(_GROUPS, layer.num_kv_heads - 1)
    if layer.latent or not (config.fc_norm and groups) or size > hidden:
        return {}
    token_ids, states = first_tokens(examples, _TOKENS_A_CHANNEL * hidden, lambda states: states[:, 0])
    if len(token_ids) < hidden:
        return {}

    # RoPE turns these channels least, so a match holds at a distance.
    slow = np.flatnonzero(np.arange(size) % (size // 2) >= size // 4)
    random, embedding = np.random.RandomState(seed), weights[EMBEDDING]
    to_query, to_key = _shared_code(normed(embedding[token_ids]), states, len(slow), random)
    drafted = normed(embedding[weights[DRAFT_IDS]])
    to_logit = weights[LM_HEAD].T.astype(np.float32) * weights["norm.scale"].astype(np.float32)
    to_value, from_value = _shared_code(drafted, to_logit, groups * size, random)

    fc, queries, keys, values, output = (weights[name].copy() for name in (FC, QUERIES, KEYS, VALUES, OUTPUT))
    fc[:, : len(slow)] = 0
    fc[: len(to_key), : len(slow)] = _CODE_SIZE * to_key
    fused_size = math.sqrt(((fc[:, len(slow) :] ** 2).sum() + len(slow) * _CODE_SIZE**2) / hidden)
    gain = math.sqrt(_MATCH_SCORE * math.sqrt(size) / len(slow)) / layer.rope.amplitude
    heads = layer.num_heads // layer.num_kv_heads  # in a group
    from_value *= _OUTPUT_SIZE / (heads * _VALUE_SIZE * math.sqrt((from_value**2).sum() / hidden))

    keys[:, : groups * size] = values[:, : groups * size] = queries[:, : groups * heads * size] = 0
    values[:hidden, : groups * size] = _VALUE_SIZE * to_value
    for group in range(groups):
        keys[hidden + np.arange(len(slow)), group * size + slow] = gain * fused_size / _CODE_SIZE
        # Heads of a group differ in how sharply they attend, or they would learn the same.
        for head, sharpness in enumerate(np.linspace(1, 0.5, heads), group * heads):
            queries[:hidden, head * size + slow] = sharpness * gain * to_query
            output[head * size : (head + 1) * size] = from_value.T[group * size : (group + 1) * size]
    return {FC: fc, QUERIES: queries, KEYS: keys, VALUES: values, OUTPUT: output}


def _shared_code(left: Matrix, right: Matrix, size: int, random: np.random.RandomState) -> list[Matrix]:
    """Two projections that give a row of `left` and its row of `right` nearly the same code, whose channels
    are uncorrelated, with a mean of 0 and a variance of 1: canonical correlation, by alternating regressions.

    Eigenvectors would do too, but rounding decides their signs, and every host must find the same weights.
    """
    sides = [_without_mean(side) for side in (left, right)]
    inverses = [np.linalg.inv(with_ridge(side.T @ side)) for side in sides]
    code, projections = random.standard_normal((len(left), size)).astype(np.float32), []
    for side, inverse in [*zip(sides, inverses, strict=True)] * _ROUNDS:
        projection = inverse @ (side.T @ code)
        code = side @ projection
        whitening = np.linalg.inv(np.linalg.cholesky(with_ridge(code.T @ code / len(code), 1e-4))).T
        code = code @ whitening
        projections.append(projection @ whitening)
    return projections[-2:]


def _without_mean(rows: Matrix) -> Matrix:
    """The layers have no bias to subtract it, so its whole direction goes."""
    mean = rows.mean(0)
    return rows - np.outer(rows @ mean, mean / max(mean @ mean, 1e-12))
