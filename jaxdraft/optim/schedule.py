"""The share of the peak step size that each step gets."""

import numpy as np
from jaxtyping import Float

from jaxdraft.config.optimizer import OptimizerSettings

_TRAPEZOID_DECAY_SHARE = 0.28


def schedule(settings: OptimizerSettings, steps: int) -> Float[np.ndarray, "steps"]:
    """No step within the schedule gets 0, so none is wasted."""
    if settings.scheduler_type == "none":
        return np.ones(steps)
    horizon = settings.scheduler_total_steps or steps
    warmup = settings.scheduler_warmup_steps
    if warmup is None:
        warmup = int(settings.scheduler_warmup_ratio * horizon)
    done = np.arange(steps)
    progress = np.clip((done - warmup) / max(horizon - warmup, 1), 0, 1)
    decay = {
        "linear": 1 - progress,
        "cosine": (1 + np.cos(np.pi * progress)) / 2,
        "trapezoid": np.minimum((1 - progress) / _TRAPEZOID_DECAY_SHARE, 1),
    }
    return np.minimum((done + 1) / (warmup + 1), 1) * decay[settings.scheduler_type]
