"""A first layer whose heads begin by each attending a fixed distance back.

A slot holds only the mask token, so all it knows must come through attention, and random heads average the
whole context. RoPE can tell distances apart if queries and keys are nearly constant. The layers have no bias,
so the constant is read from their inputs, along the one direction in which all of them agree.
"""

import math
from collections.abc import Iterable

import numpy as np

from jaxdraft.data.dataset import Example
from jaxdraft.drafters.blocks.model import BlockConfig
from jaxdraft.drafters.config import EMBEDDING, FC, HostWeights
from jaxdraft.drafters.fitting import Matrix, first_tokens, normed, with_ridge
from jaxdraft.models.architecture import LayerConfig

_QUERIES, _KEYS = (f"layers.0.self_attn.{side}_proj.kernel" for side in "qk")
_QUERY_GAIN = "layers.0.self_attn.q_norm.scale"
_TOKENS_A_CHANNEL = 4  # of the hidden size, to fit on
_PEAK_SCORE = 16.0  # of a query with the key at its distance
_RANDOM_SHARE = 0.3


def nearby_weights(config: BlockConfig, weights: HostWeights, examples: Iterable[Example]) -> HostWeights:
    """What changes in the new `weights`."""
    layer, fc, embedding = config.layer, weights[FC], weights[EMBEDDING]
    token_ids, context = first_tokens(
        examples, _TOKENS_A_CHANNEL * layer.hidden_size, lambda states: states.reshape(-1, len(fc)) @ fc
    )
    if len(token_ids) < layer.hidden_size:
        return {}
    slots = np.append(token_ids, np.full(len(token_ids) // 4, config.mask_token_id))
    inputs = np.concatenate([context, normed(embedding[slots])])
    to_one = np.linalg.solve(with_ridge(inputs.T @ inputs), inputs.sum(0))

    # Whichever slot asks, some head finds the anchor, and another the newest token of the context.
    distances = {
        _QUERIES: 1 + np.arange(layer.num_heads) % config.block_size,
        _KEYS: np.zeros(layer.num_kv_heads),
    }
    gain = _PEAK_SCORE / (math.sqrt(layer.head_dim) * layer.rope.amplitude**2)
    return {_QUERY_GAIN: gain * weights[_QUERY_GAIN]} | {
        name: _RANDOM_SHARE * weights[name] + np.outer(to_one, _turned_back(layer, each))
        for name, each in distances.items()
    }


def _turned_back(layer: LayerConfig, distances: np.ndarray) -> Matrix:
    """For each head, a vector that RoPE turns as if it stood that far back. Only fast channels take part."""
    size = layer.head_dim
    fast = np.arange(size // 2) < max(8, size // 8)
    turned = fast * np.exp(-1j * np.outer(distances, layer.rope.frequencies(size)))
    return normed(np.concatenate([turned.real, turned.imag], -1))
