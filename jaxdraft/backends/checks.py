"""The check, before training, that a set of features and a target belong together."""

import dataclasses
import math
from functools import partial

import numpy as np
from jaxtyping import Float, Int

from jaxdraft import console, hub
from jaxdraft.data.dataset import FeatureDataset, FeatureInfo, require_known_ids
from jaxdraft.data.packing import seeded
from jaxdraft.errors import BadSample, UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.target import TargetHead

_SAMPLES = 16
_TOKENS_A_SAMPLE = 64
_SAMPLED_ROWS = 4096
# A model's cross-entropy on text is near its own entropy, however hard the text. States that its head was
# not trained to read make it confident and wrong. docs/results.md has the figures behind this limit.
_MOST_EXCESS_NATS = 1.0
_MOST_OF_BLIND_GUESS = 0.8  # of the cross-entropy of a uniform guess
_LEAST_BEST_SHARE_IF_GREEDY = 0.8
# In blind guesses' cross-entropy. SmolLM2 reaches 1.3 on random tokens, and 2 with scrambled states.
_FOREIGN = 1.6
_FEWEST_TOKENS_TO_REFUSE = 256


@dataclasses.dataclass(frozen=True)
class _Fit:
    """How a teacher predicts the next tokens."""

    best_share: float
    cross_entropy: float
    excess: float  # of the cross-entropy over the entropy, less two standard errors

    def is_poor(self, vocab_size: int, greedy: bool) -> bool:
        blind = self.cross_entropy > _MOST_OF_BLIND_GUESS * math.log(vocab_size)
        strays = greedy and self.best_share < _LEAST_BEST_SHARE_IF_GREEDY
        return blind or strays or self.excess > _MOST_EXCESS_NATS


def check_features(
    features: FeatureDataset,
    target_config: TargetConfig,
    target_head: TargetHead,
    greedy: bool = False,
    name: str = "the data",
) -> float | None:
    """Raises if the features are clearly not the target's, and warns if they may not be.

    Returns the share of about a thousand supervised tokens that are the teacher's best, or None if no
    two supervised tokens in a row could be read. `greedy` says that the target wrote every reply greedily:
    such text is so easy that only this share shows a last state that is slightly wrong.
    """
    info = features.info
    _check_sizes(info, target_config)
    _check_target(info, target_config.name, name)
    states, next_ids = _draw_tokens(features, target_config)
    if not len(next_ids):
        return None

    def fit_if(normed: bool) -> _Fit:
        inputs = states if normed else target_head.normed(states, target_config.layer.rms_norm_eps)
        return _fit(target_head.logits(inputs), next_ids)

    fit, vocab_size = fit_if(info.last_state_normed), target_config.vocab_size
    if not fit.is_poor(vocab_size, greedy):
        return fit.best_share
    symptom = (
        f"does not predict {name}: {fit.best_share:.0%} of {len(next_ids):,} tokens are its best, at a "
        f"cross-entropy of {fit.cross_entropy:.1f}."
    )
    if len(next_ids) >= _FEWEST_TOKENS_TO_REFUSE:
        other = fit_if(not info.last_state_normed)
        if not other.is_poor(vocab_size, greedy) and other.best_share > fit.best_share:
            taken, fitting = ("after", "before") if info.last_state_normed else ("before", "after")
            raise UserError(
                f"The teacher {symptom} The last states are recorded as taken {taken} the final norm, but "
                f"fit the data as if taken {fitting} it. Extract them again."
            )
        is_real = _is_trained(target_head.head) and _is_trained(states)
        if is_real and fit.cross_entropy > _FOREIGN * math.log(vocab_size):
            raise UserError(
                f"The teacher {symptom} That is far worse than a blind guess, so these are not the states "
                f"of {target_config.name}. Name the model that made them as --target, or extract them again."
            )
    console.warn(
        f"the teacher {symptom} The last state may not be that of boundary {target_config.num_layers}, or "
        "may come from another model. If the features are right, the replies are far from what the target "
        "would write, and `jaxdraft prepare --regenerate` gives a better drafter."
    )
    return fit.best_share


def _check_target(info: FeatureInfo, target: str, name: str) -> None:
    if info.target is None:
        return
    same = hub.same_weights(info.target, target, info.target_fingerprint)
    if same is False:
        raise UserError(
            f"The states in {name} come from {hub.other_model(info.target, target)}. Name the model "
            "that made them as --target, or extract them again."
        )
    if same is None and not hub.same_model(info.target, target):
        console.warn(
            f"the features were made with {info.target}, whose weights cannot be compared with {target}'s"
        )


def _is_trained(vectors: Float[np.ndarray, "rows hidden"]) -> bool:
    """Training gives a head's rows, and a model's states, a common direction. Random ones have none: a
    random target predicts no text even from its own states, and random states only serve benchmarks."""
    rows = vectors[:: len(vectors) // _SAMPLED_ROWS + 1].astype(np.float32)
    return bool(np.square(rows.sum(axis=0)).sum() > 20 * np.square(rows).sum())


def _check_sizes(info: FeatureInfo, config: TargetConfig) -> None:
    advice = "Name the model that made them as --target."
    if info.hidden_size != config.layer.hidden_size:
        raise UserError(
            f"The features have a hidden size of {info.hidden_size}, and {config.name} has "
            f"{config.layer.hidden_size}. {advice}"
        )
    if info.boundaries and max(info.boundaries) > config.num_layers:
        raise UserError(
            f"The features come from the boundaries {list(info.boundaries)}, and {config.name} has only "
            f"{config.num_layers} layers. {advice}"
        )


def _draw_tokens(
    features: FeatureDataset, config: TargetConfig
) -> tuple[Float[np.ndarray, "tokens hidden"], Int[np.ndarray, "tokens"]]:
    """Last states, each with the token that follows it, from supervised spans of a few samples."""
    random = seeded(0)
    spans = features.index.spans
    spans = spans[spans[:, 2] - spans[:, 1] > 1]
    sizes = spans[:, 2] - spans[:, 1]
    states, next_ids = [np.zeros((0, config.layer.hidden_size), np.float32)], [np.zeros(0, np.int64)]
    if len(spans) > _SAMPLES:
        spans = spans[random.choice(len(spans), _SAMPLES, replace=False, p=sizes / sizes.sum())]
    drawn = []
    for number, first, end in spans.tolist():
        start = random.randint(first, max(first + 1, end - _TOKENS_A_SAMPLE))
        drawn.append((number, start, min(end, start + _TOKENS_A_SAMPLE + 1)))
    for (number, _, _), example in zip(drawn, features.read(drawn), strict=True):
        if isinstance(example, BadSample):
            continue  # Training lists it when it gets there.
        require_known_ids(
            features.sample(number).token_ids, config.vocab_size, partial(features.place, number)
        )
        states.append(example.last_state[:-1].astype(np.float32))
        next_ids.append(example.token_ids[1:])
    return np.concatenate(states), np.concatenate(next_ids)


def _fit(logits: Float[np.ndarray, "tokens vocab"], next_ids: Int[np.ndarray, "tokens"]) -> _Fit:
    surprises, entropies = np.empty((2, len(logits)))
    for token, row in enumerate(logits):
        shifted = row - row.max()
        log_probabilities = shifted - np.log(np.exp(shifted).sum())
        surprises[token] = -log_probabilities[next_ids[token]]
        entropies[token] = -np.exp(log_probabilities) @ log_probabilities
    excess = surprises - entropies
    return _Fit(
        best_share=float(np.mean(logits.argmax(axis=-1) == next_ids)),
        cross_entropy=float(surprises.mean()),
        excess=float(excess.mean() - 2 * excess.std() / math.sqrt(len(excess))),
    )
