"""The distribution that the target draws from: its logits, penalized and truncated as in vLLM."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdraft.config.target import Sampling
from jaxdraft.models.architecture import LayerConfig
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import head_logits

# A float32 from 0 to 1 is an integer of this many bits, and the two have the same order.
_BITS = 30
_BLOCK = 128


@functools.partial(jax.jit, static_argnames=("config", "sampling"))
def next_tokens(
    config: LayerConfig,
    sampling: Sampling,
    head: Weights,
    last_state: Float[Array, "slots width hidden"],
    seed: int,
    positions: Int[Array, "slots width"],
    streams: Int[Array, "slots"],
    token_ids: Int[Array, "slots tokens"],
    prompt_lengths: Int[Array, "slots"],
) -> Int[Array, "slots width"]:
    """The target's token after each position. `token_ids` is read only for penalties."""
    logits = head_logits(config, head, last_state)
    if sampling.greedy:
        return logits.argmax(-1)

    def pick(logits: Array, position: Array, stream: Array, token_ids: Array, prompt_length: Array) -> Array:
        if sampling.penalties:
            logits = _penalized(logits, token_ids, prompt_length, position, sampling)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), position)
        return draw(key, logits, sampling)

    of_slot = jax.vmap(pick, (0, 0, None, None, None))
    return jax.vmap(of_slot)(logits, positions, streams, token_ids, prompt_lengths)


def _penalized(
    logits: Float[Array, "vocab"],
    token_ids: Int[Array, "tokens"],
    prompt_length: Array,
    position: Array,
    sampling: Sampling,
) -> Float[Array, "vocab"]:
    """For the token that follows the one at `position`. Only the repetition penalty counts the prompt."""
    positions = jnp.arange(len(token_ids))

    def counts_from(first: Array | int) -> Array:
        return jnp.zeros_like(logits).at[token_ids].add((first <= positions) & (positions <= position))

    scale = jnp.where(counts_from(0) > 0, sampling.repetition_penalty, 1)
    replied = counts_from(prompt_length)
    logits = jnp.where(logits > 0, logits / scale, logits * scale)
    return logits - sampling.frequency_penalty * replied - sampling.presence_penalty * (replied > 0)


def draw(key: Array, logits: Float[Array, "vocab"], sampling: Sampling) -> Int[Array, ""]:
    """Draws a block of the vocabulary and then a token in it, which takes a hundredth of the random numbers.

    The k likeliest tokens lie in the k blocks with the largest logits, so top-k looks at no other block.
    """
    size = min(_BLOCK, len(logits))
    blocks = jnp.pad(logits, (0, -len(logits) % size), constant_values=-jnp.inf).reshape(-1, size)
    numbers = jnp.arange(len(blocks))
    noise = jax.random.gumbel(jax.random.fold_in(key, _BLOCK), numbers.shape)
    if 0 < sampling.top_k < len(blocks):
        numbers = jax.lax.top_k(blocks.max(-1), sampling.top_k)[1].sort()
        blocks, noise = blocks[numbers], noise[numbers]
    blocks = truncated(blocks.ravel(), sampling).reshape(blocks.shape)
    best = (jax.nn.logsumexp(blocks, axis=-1) + noise).argmax()
    return numbers[best] * size + jax.random.categorical(key, blocks[best])


def truncated(logits: Float[Array, "*tokens vocab"], sampling: Sampling) -> Float[Array, "*tokens vocab"]:
    """The logits to draw from, with -inf for a token that is cut. Each cut sees what the one before left."""
    scaled = (logits - logits.max(-1, keepdims=True)) / sampling.temperature
    if not sampling.truncations:
        return scaled
    weights = jnp.exp(scaled)
    weights *= weights >= sampling.min_p
    if 0 < sampling.top_k < logits.shape[-1]:
        weights *= _likeliest(weights, jnp.ones_like(weights), sampling.top_k)
    if sampling.top_p < 1:
        weights *= _likeliest(weights, weights, sampling.top_p * weights.sum(-1, keepdims=True))
    return jnp.where(weights > 0, scaled, -jnp.inf)


def _likeliest(
    weights: Float[Array, "*tokens vocab"], amounts: Float[Array, "*tokens vocab"], needed: Array | int
) -> Bool[Array, "*tokens vocab"]:
    """The fewest of the likeliest tokens whose amounts reach `needed`. Of equal tokens, lower ids go first.

    The last one's weight is found a bit at a time, which spares sorting the vocabulary.
    """
    ranks = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def amount_from(rank: Array) -> Array:
        return jnp.where(ranks >= rank, amounts, 0).sum(-1, keepdims=True)

    def try_bit(number: Array, last: Array) -> Array:
        higher = last | (1 << (_BITS - 1 - number))
        return jnp.where(amount_from(higher) >= needed, higher, last)

    last = jax.lax.fori_loop(0, _BITS, try_bit, jnp.zeros_like(ranks[..., :1]))
    tied = ranks == last
    before = amount_from(last + 1) + (jnp.cumsum(tied, axis=-1) - 1) * amounts
    return (ranks > last) | (tied & (before < needed))
