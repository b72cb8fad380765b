"""Tells whether two sources give the same states, from those of a fixed prompt.

A server does not say which layers it taps, and its model's name proves nothing. Its states show both.
"""

from collections.abc import Sequence

import numpy as np

from jaxdraft.data import sketches
from jaxdraft.data.example import Example, Sample
from jaxdraft.models.architecture import TargetConfig

# Longer than a block of vLLM's prefix cache. The first tokens' states are alike in all layers, and unused.
_TOKENS, _USED_TOKENS = 24, 16


def control_sample(config: TargetConfig) -> Sample:
    """Scattered ids from the start of the vocabulary, far from the ones that stand for images."""
    steps = np.arange(min(_TOKENS, config.max_positions))
    token_ids = (97 * steps**2 + 389 * steps + 300) % min(config.vocab_size, 8000)
    return Sample(token_ids.astype(np.int32), np.ones(len(steps), bool))


def control_record(example: Example) -> str:
    """The control sample's states, projected on a few fixed directions, as 5 kB of text."""
    states = sketches.states_of(example)[-_USED_TOKENS:]
    return sketches.probe_as_text(sketches.project(states, b"control", sketches.PROBE_DIRECTIONS))


def control_difference(recorded: str, found: str, boundaries: Sequence[int]) -> str | None:
    """How two records differ, if by more than rounding does."""
    if len(recorded) != len(found):
        return "their number differs"
    before, now = (sketches.probe_from_text(text, len(boundaries)) for text in (recorded, found))
    return sketches.difference(before, now, boundaries)


def example_difference(
    stored: Example, found: Example, boundaries: Sequence[int], rounding: float
) -> str | None:
    """The same for a sample's states. A store has the last state only where it is supervised."""
    before = sketches.states_of(stored)
    before[~stored.loss_mask, -1] = np.nan
    most = sketches.MOST_DIFFERENCE + rounding
    return sketches.difference(before, sketches.states_of(found), boundaries, most)
