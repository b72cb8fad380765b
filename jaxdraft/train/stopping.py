"""Ending a run early, once more epochs no longer gain on the held-out samples.

A run at a high learning rate can look stuck and still gain from the decay. So it is not cut off: its rate
falls to zero over a few more steps, and the last of them ends it. All this follows from the scores alone, so
a resumed run, and every host, decides the same.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from jaxdraft.data.schedule import DataSchedule
from jaxdraft.runs.results import Score

# Neither measure may have gained for so many validations, and for so many epochs.
_VALIDATIONS, _EPOCHS = 3, 2
_DECAY_SHARE = 0.2  # of the steps so far


def shortened(schedule: DataSchedule, scores: Iterable[Score]) -> DataSchedule:
    """The same schedule, unless the `scores`, in the order of their steps, have stalled."""
    if schedule.stalled_at is not None:
        return schedule
    trained = (score for score in scores if score.step)  # A fine-tune may dip below its start, and recover.
    stalls = list(_stalls(trained, _EPOCHS * schedule.steps_per_epoch))
    repeating = _tokens_until_all_are_seen(schedule) if stalls else 0
    for score in stalls:
        decay = math.ceil(_DECAY_SHARE * score.step)
        end = score.step + decay
        # A run that would save less than the decay takes is left to its own.
        if score.trained_tokens >= repeating and schedule.start.step <= end <= schedule.last_step - decay:
            return schedule.decayed(score.step, end)
    return schedule


def _stalls(scores: Iterable[Score], patience: int) -> Iterator[Score]:
    """Acceptance is noisy on few samples, and an early one may be lucky, so a falling loss is a gain too."""
    longest, lowest, gained_at, idle = 0.0, math.inf, 0, 0
    for score in scores:
        if score.acceptance_length > longest or score.loss < lowest:
            longest, lowest = max(longest, score.acceptance_length), min(lowest, score.loss)
            gained_at, idle = score.step, 0
        elif (idle := idle + 1) >= _VALIDATIONS and score.step - gained_at >= patience:
            yield score


def _tokens_until_all_are_seen(schedule: DataSchedule) -> int:
    """It takes more than an epoch if a weight below 1 draws other samples in each."""
    rows = schedule.rows
    _, firsts = np.unique(rows.segments.sample[rows.order], return_index=True)
    return int(rows.tokens[: rows.bounds.searchsorted(firsts.max(), side="right")].sum())
