"""Learning rates: the share of the peak that each step gets, and the peak for a larger budget."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxdraft.config.training import DEFAULT_LR, SCION_TRAVEL, OptimizerSettings

_TRAPEZOID_DECAY_SHARE = 0.28


@dataclass(frozen=True)
class Budget:
    tokens: float  # supervised ones
    tokens_per_step: int
    lr: float


def default_peak(settings: OptimizerSettings, steps: int) -> float:
    if settings.optimizer == "scion":
        return min(SCION_TRAVEL / (settings.scheduler_total_steps or steps), 1.0)
    return DEFAULT_LR


def schedule(
    settings: OptimizerSettings, steps: int, tokens: Float[np.ndarray, "steps"] | None = None
) -> Float[np.ndarray, "steps"]:
    """Given each step's `tokens`, it decays by tokens instead of steps. No step within it gets 0."""
    horizon = settings.scheduler_total_steps or steps
    warmup = settings.scheduler_warmup_steps
    if warmup is None:
        warmup = int(settings.warmup_ratio * horizon)
    done = np.arange(steps)
    elapsed = done if tokens is None else (np.cumsum(tokens) - tokens) / tokens.sum() * steps
    progress = np.clip((elapsed - warmup) / max(horizon - warmup, 1), 0, 1)
    decay = {
        "none": 1,
        "linear": 1 - progress,
        "cosine": (1 + np.cos(np.pi * progress)) / 2,
        "trapezoid": np.minimum((1 - progress) / _TRAPEZOID_DECAY_SHARE, 1),
    }
    kind = settings.scheduler_type or ("trapezoid" if settings.optimizer == "scion" else "linear")
    return np.minimum((done + 1) / (warmup + 1), 1) * decay[kind]


def scale_budget(
    base: Budget,
    tokens: float,
    *,
    l_ratio: float = 1.0,
    mu_ratio: float = 1.0,
    rho_ratio: float = 1.0,
    multiple_of: int = 1,
) -> Budget:
    """The BST rule (arXiv 2603.21191), which is derived for constrained Scion and keeps momentum and radii.

    The ratios are the new problem's constants over the base's. The batch is rounded first, so that the
    learning rate times the number of steps stays the same.
    """
    growth = tokens / base.tokens
    batch = base.tokens_per_step * (growth * mu_ratio * rho_ratio / l_ratio) ** (2 / 3)
    rounded = max(round(batch / multiple_of), 1) * multiple_of
    return Budget(tokens, rounded, base.lr * (rounded / base.tokens_per_step) / growth)
