"""Settings of the optimizer and its schedule."""

from dataclasses import dataclass
from typing import Literal

from jaxdraft.config.declare import Custom, Settings, setting

DEFAULT_LR, WARMUP_RATIO = 1e-3, 0.01
# Scion's default step size is this over the number of steps, which is what the BST rule keeps fixed.
SCION_TRAVEL = 0.9

Norm = Literal["spectral", "sign", "colnorm", "rownorm", "biasrms"]


@dataclass(frozen=True, kw_only=True)
class ScionSettings(Settings):
    scion_momentum: float = setting(
        0.1, help="The new gradient's weight in Scion's running average.", minimum=1e-6, maximum=1
    )
    scion_constrained: bool = setting(True, help="Bound each weight's norm by its radius.")
    scion_matrix_norm: Norm = setting("spectral", help="The norm of hidden matrices.")
    scion_matrix_radius: float = setting(2.0, help="The bound on their norm.", minimum=0)
    scion_output_norm: Norm = setting("sign", help="The norm of a trained lm_head.")
    scion_output_radius: float = setting(30.0, help="The bound on the norm of its change.", minimum=0)
    scion_vector_norm: Literal["sign", "biasrms"] = setting("sign", help="The norm of gains and biases.")
    scion_vector_radius: float = setting(0.5, help="The bound on the norm of their change.", minimum=0)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(ScionSettings):
    optimizer: Literal["adamw", "muon", "scion"] | Custom = setting(
        "muon", help="muon orthogonalises the updates of matrices, and leaves the rest to AdamW."
    )
    lr: float | None = setting(
        None,
        help=f"The peak learning rate. Default: {DEFAULT_LR}; for Scion, {SCION_TRAVEL} / steps.",
        minimum=0,
    )
    weight_decay: float = setting(0.01, help="AdamW's weight decay. Gains are not decayed.", minimum=0)
    adam_beta1: float = setting(0.9, help="AdamW's momentum.", minimum=0, maximum=0.99999)
    adam_beta2: float = setting(0.999, help="AdamW's decay of squared gradients.", minimum=0, maximum=0.99999)
    muon_lr: float | None = setting(None, help="Muon's peak learning rate. Default: --lr.", minimum=0)
    muon_momentum: float = setting(0.95, help="Muon's momentum.", minimum=0, maximum=0.99999)
    muon_weight_decay: float = setting(0.1, help="Muon's weight decay.", minimum=0)
    max_grad_norm: float = setting(1.0, help="Gradients are clipped to this norm; 0 is off.", minimum=0)
    scheduler_type: Literal["linear", "cosine", "trapezoid", "none"] | None = setting(
        None,
        help="How the learning rate falls to 0; trapezoid holds it until the last 28% of the run. "
        "Default: linear, and trapezoid for Scion.",
    )
    scheduler_warmup_steps: int | None = setting(
        None,
        help="Steps over which the learning rate rises. Default: by --scheduler-warmup-ratio.",
        minimum=0,
    )
    scheduler_warmup_ratio: float = setting(
        WARMUP_RATIO,
        help="The warm-up's share of the run. With --scheduler-type none, the default gives none.",
        minimum=0,
        maximum=1,
    )
    scheduler_total_steps: int | None = setting(
        None, help="The step at which the schedule ends. Default: the run's last.", minimum=1
    )

    @property
    def peak_lr(self) -> float | None:
        """What the schedule scales. It is Muon's own if --lr 0 leaves only the matrices to learn."""
        return self.muon_lr if self.optimizer == "muon" and self.lr == 0 and self.muon_lr else self.lr
