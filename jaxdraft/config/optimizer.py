"""Settings of the optimizer and its schedule."""

from dataclasses import dataclass
from typing import Literal

from jaxdraft.config.declare import Settings, setting


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    optimizer: Literal["adamw", "muon"] = setting(
        "muon", help="muon orthogonalises the updates of matrices, and leaves the rest to AdamW."
    )
    lr: float = setting(1e-3, help="The peak step size.", minimum=0)
    weight_decay: float = setting(0.01, help="AdamW's weight decay. Gains are not decayed.", minimum=0)
    adam_beta1: float = setting(0.9, help="AdamW's momentum.", minimum=0, maximum=0.99999)
    adam_beta2: float = setting(0.999, help="AdamW's decay of squared gradients.", minimum=0, maximum=0.99999)
    muon_lr: float | None = setting(None, help="Muon's peak step size. Default: --lr.", minimum=0)
    muon_momentum: float = setting(0.95, help="Muon's momentum.", minimum=0, maximum=0.99999)
    muon_weight_decay: float = setting(0.1, help="Muon's weight decay.", minimum=0)
    max_grad_norm: float = setting(1.0, help="Gradients are clipped to this norm; 0 is off.", minimum=0)
    scheduler_type: Literal["linear", "cosine", "trapezoid", "none"] = setting(
        "linear", help="How the step size falls to 0. trapezoid holds it until the last 28% of the run."
    )
    scheduler_warmup_steps: int | None = setting(
        None, help="Steps over which the step size rises. Default: by --scheduler-warmup-ratio.", minimum=0
    )
    scheduler_warmup_ratio: float = setting(
        0.01, help="The warm-up's share of the run.", minimum=0, maximum=1
    )
    scheduler_total_steps: int | None = setting(
        None, help="The step at which the schedule ends. Default: the run's last.", minimum=1
    )
