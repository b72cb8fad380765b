"""The groups of settings that training takes, and the commands `train` and `bst`."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from jaxdraft.config.drafter import BlockLossSettings, HeadSettings
from jaxdraft.config.fields import Custom, Settings, checked, setting
from jaxdraft.config.target import (
    BoundarySettings,
    InputSettings,
    ResultSettings,
    ServerSettings,
    TargetSettings,
)
from jaxdraft.errors import UserError

DEFAULT_LR, WARMUP_RATIO = 1e-3, 0.01
DEFAULT_EPOCHS = 4
WIDE_DRAFTER = 4096  # the hidden size from which DEFAULT_LR suits Muon
# Scion's default learning rate is this over the number of steps, which is what the BST rule keeps fixed.
SCION_TRAVEL = 0.9
DEFAULT_TTT_STEPS, DEFAULT_TTT_KEEP = 3, 0.7
VALIDATION_TOKENS, VALIDATION_SAMPLES = 1_000_000, 4096
_SMALLEST_RATIO = 1e-6

Norm = Literal["spectral", "sign", "colnorm", "rownorm", "biasrms"]


class OptimizerSettings(Settings, title="Optimizer and learning rate"):
    optimizer: Literal["adamw", "muon", "scion"] | Custom = setting(
        "muon", help="muon orthogonalises the updates of matrices, and leaves the rest to AdamW."
    )
    lr: float | None = setting(
        None,
        help=f"The peak learning rate. Default: {DEFAULT_LR}; for Scion, {SCION_TRAVEL} / steps. Muon from "
        f"scratch multiplies it by the root of {WIDE_DRAFTER:,} / the hidden size, if that is above 1.",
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
    scheduler_warmup_ratio: float | None = setting(
        None,
        help=f"The warm-up's share of the run. Default: {WARMUP_RATIO}, or 0 with --scheduler-type none.",
        minimum=0,
        maximum=1,
    )
    scheduler_total_steps: int | None = setting(
        None, help="The step at which the schedule ends. Default: the run's last.", minimum=1
    )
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

    @property
    def warmup_ratio(self) -> float:
        default = 0 if self.scheduler_type == "none" else WARMUP_RATIO
        return default if self.scheduler_warmup_ratio is None else self.scheduler_warmup_ratio

    @property
    def peak_lr(self) -> float | None:
        """What the schedule scales. It is Muon's own if --lr 0 leaves only the matrices to learn."""
        return self.muon_lr if self.optimizer == "muon" and self.lr == 0 and self.muon_lr else self.lr


class Stage(Settings):
    """The batch, row length and learning rate from some count of supervised tokens on."""

    start: int = setting(0, help="The supervised tokens before it.", minimum=0)
    tokens_per_step: int | None = setting(None, help="As the flag.", minimum=1)
    rows_per_step: int | None = setting(None, help="As the flag.", minimum=1)
    total_seq_len: int = setting(help="As the flag.", minimum=2)
    lr: float | None = setting(None, help="As the flag.", minimum=0)


_FIELDS = {field.name: field for field in dataclasses.fields(Stage)}
_CHANGEABLE = [name for name in _FIELDS if name != "start"]


def _parse_stages(first: Stage, texts: Sequence[str]) -> tuple[Stage, ...]:
    """Each text is TOKENS:KEY=VALUE,... and keeps what it does not name from the stage before."""
    stages = [first]
    for text in texts:
        start, _, listed = text.partition(":")
        pairs = [part.partition("=")[::2] for part in listed.split(",")]
        given = {key.strip().replace("-", "_"): value for key, value in pairs}
        if len(given) < len(pairs) or not given.keys() <= set(_CHANGEABLE):
            raise UserError(
                f"--stages {text}: write TOKENS:KEY=VALUE,... with keys from {', '.join(_CHANGEABLE)}."
            )
        changes = {
            key: checked(_FIELDS[key], value, f"--stages {text}: {key}")
            for key, value in (given | {"start": start}).items()
        }
        if "rows_per_step" in changes:
            changes.setdefault("tokens_per_step", None)
        stage = dataclasses.replace(stages[-1], **changes)
        if stage.start <= stages[-1].start or stage.total_seq_len < stages[-1].total_seq_len:
            raise UserError(
                f"--stages {text}: a stage must start after the one before, with rows no shorter."
            )
        stages.append(stage)
    return tuple(stages)


class RowSettings(Settings, title="Batches and length of training"):
    total_seq_len: int = setting(8192, help="Tokens in a packed row.", aliases=("max_seq_len",), minimum=2)
    batch_size: int | None = setting(
        None, help="The most samples in a row. A cap leaves rows part empty, so there is none.", minimum=1
    )
    ttt_steps: int = setting(
        DEFAULT_TTT_STEPS, help="Draft steps to unroll in training (TTT is training-time test).", minimum=1
    )


class StepSettings(BlockLossSettings, RowSettings, TargetSettings, title="Loss and training step"):
    ttt_step_loss_decay: float = setting(
        1.0, help="Draft step k's loss is weighted by this to the power k.", minimum=0
    )
    loss_fn: str | Custom | None = setting(
        None,
        help="The loss between the target's and the drafter's distributions: kl_div, rkl, jsd, ce, tv, nla, "
        """lk_hybrid, or a weighted sum such as '{"ce": 0.1, "tv": 0.9}'. """
        "Default: kl_div, or ce for DFlash.",
        json=True,
    )
    num_draft_tokens: int | None = setting(
        None,
        help="Tokens in a draft, when measuring acceptance. Default: 3, or all that a block drafts.",
        minimum=1,
    )
    chunk_size: int | None = setting(
        None, help="Anchors taken at once. Default: what wastes least and fits in memory.", minimum=1
    )
    prefetch_gib: float = setting(
        4.0, help="Host memory for rows that are read ahead. One row for each GPU always is.", minimum=0
    )


class ApproximationSettings(Settings, title="Loss and training step"):
    """None means "not given": a resumed run then keeps its own, and a new one takes the help's default."""

    ttt_keep: float | None = setting(
        None,
        help="The share of positions that go on from one draft step to the next in training, first those "
        "where an engine would still be drafting. It grows by itself when those do not fit. 1 trains on all. "
        f"Default: {DEFAULT_TTT_KEEP}.",
        minimum=0.001,
        maximum=1,
    )
    matmul_dtype: Literal["auto", "bfloat16", "fp8"] | None = setting(
        None, help="The type in which training multiplies by the weights. Default: auto, which is --dtype."
    )
    reduce_dtype: Literal["auto", "bfloat16", "float32"] | None = setting(
        None, help="The type in which GPUs exchange gradients. Default: auto, which is --dtype."
    )


class MixSettings(BoundarySettings, InputSettings, title="Input and output"):
    data_weights: tuple[float, ...] = setting(
        (),
        help="For each --data-path, how often its samples are trained on in an epoch: 2 is twice, and 0.5 a "
        "half that each epoch draws afresh. Default: 1 each.",
        minimum=0,
        maximum=1000,
        adds=True,
    )
    val_data_path: tuple[str, ...] = setting(
        (),
        help="Validation sets, of the kinds that --data-path takes, in place of held-out samples. Each is "
        "reported separately, and the first decides which checkpoint is the best.",
        adds=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        paths, weights = vars(self).get("data_path") or (), self.data_weights
        if paths and weights and len(weights) != len(paths):
            raise UserError(
                f"--data-weights needs one number for each --data-path, in the same order: it has "
                f"{len(weights)}, for {len(paths)}."
            )
        if weights and not any(weights):
            raise UserError("--data-weights are all 0, which leaves nothing to train on.")
        require_distinct((*paths, *self.val_data_path))


def require_distinct(paths: tuple[str | Path, ...]) -> None:
    resolved = [Path(path).expanduser().resolve() for path in paths]
    for number, path in enumerate(resolved):
        if path in resolved[:number]:
            raise UserError(
                f"{paths[number]} is named twice. Name each input once: --data-weights repeats one, "
                "and a validation set is never trained on."
            )


class RatioSettings(Settings, title="Scaling from an earlier run"):
    l_ratio: float = setting(
        1.0, help="This run's smoothness L divided by the base run's.", minimum=_SMALLEST_RATIO
    )
    mu_ratio: float = setting(
        1.0, help="This run's slope mu divided by the base run's.", minimum=_SMALLEST_RATIO
    )
    rho_ratio: float = setting(
        1.0, help="This run's norm ratio rho divided by the base run's.", minimum=_SMALLEST_RATIO
    )

    @property
    def ratios(self) -> dict[str, float]:
        return {"l_ratio": self.l_ratio, "mu_ratio": self.mu_ratio, "rho_ratio": self.rho_ratio}


class BstSettings(RatioSettings, ResultSettings):
    """Scale a tuned run's batch and learning rate to a larger budget of tokens.

    jaxdraft bst --base-tokens 2e7 --base-tokens-per-step 2e4 --base-lr 1e-3
        --tokens 1e9
    """

    usual = "multiple_of optimizer json"
    base_tokens: float = setting(help="Supervised tokens that the tuned run trained on.", minimum=1)
    base_tokens_per_step: int = setting(help="Its batch, in supervised tokens.", minimum=1)
    base_lr: float = setting(help="Its peak learning rate.", minimum=0)
    tokens: float = setting(help="Supervised tokens that the new run will train on.", minimum=1)
    multiple_of: int = setting(1, help="Round the batch to a multiple of this.", minimum=1)
    optimizer: str = setting(
        "scion", help="The runs' optimizer, for a warning: the scaling is derived only for Scion."
    )


class ScheduleSettings(OptimizerSettings, RowSettings, title="Batches and length of training"):
    """What decides a run's rows, its steps and their learning rates."""

    epochs: int | None = setting(
        None,
        help=f"Passes over the data. Default: as many as --max-steps takes, or else {DEFAULT_EPOCHS}.",
        minimum=1,
    )
    max_steps: int | None = setting(None, help="End the run after this step.", minimum=1)
    early_stop: bool | None = setting(
        None,
        help="Once two epochs gain nothing on the held-out samples, decay the learning rate and end. "
        "Default: on, but not with --stages.",
    )
    tokens_per_step: int | None = setting(
        None, help="A step takes rows until it has this many supervised tokens, over all devices.", minimum=1
    )
    rows_per_step: int | None = setting(
        None,
        help="Rows in a step, over all devices, unless --tokens-per-step is set. Default: one a device.",
        minimum=1,
    )
    stages: tuple[str, ...] = setting(
        (),
        help="Settings that change after so many supervised tokens, each as TOKENS:KEY=VALUE,... The keys "
        "are tokens_per_step, rows_per_step, total_seq_len and lr.",
    )
    train_data_ratio: float = setting(
        0.9, help="The share of samples to train on. The rest is for validation.", minimum=0.001, maximum=1
    )
    data_share: float | None = setting(
        None,
        help="Train on only this share of the training samples. A smaller share is part of a larger one, and "
        "has the same held-out samples and vocabulary. Default: 1.",
        minimum=1e-6,
        maximum=1,
    )
    max_validation_tokens: int | None = setting(
        None,
        help="The most tokens to hold out for validation; the samples beyond are trained on. "
        f"Default: {VALIDATION_TOKENS:,}, in at most {VALIDATION_SAMPLES:,} samples.",
        minimum=1,
    )
    noise_std: float = setting(0.0, help="Add uniform noise of up to this to auxiliary states.", minimum=0)
    online: bool = setting(False, help="Train on prepared data, and make features as rows are needed.")

    @property
    def can_stop_early(self) -> bool:
        return not (self.stages or isinstance(self.optimizer, Custom))

    @property
    def all_stages(self) -> tuple[Stage, ...]:
        return _parse_stages(self.as_settings(Stage, lr=self.peak_lr), self.stages)


class ScalingSettings(RatioSettings, title="Scaling from an earlier run"):
    bst_base: Path | None = setting(
        None, help="A finished, smaller run. This run's batch and learning rate are scaled up from its own."
    )
    continue_from: Path | None = setting(
        None,
        help="A finished run to continue on new data. Its batch and learning rate are scaled up to suit "
        "the tokens of both runs, as `jaxdraft bst` would.",
    )
    keep_batch: bool = setting(
        False, help="With --continue-from: keep that run's batch and learning rate, and scale nothing."
    )
    estimate_steps: int | None = setting(
        None,
        help="Every so many steps, estimate the constants that `jaxdraft bst` takes ratios of. An estimate "
        "takes as long as nine steps.",
        minimum=1,
    )


class CheckpointSettings(Settings, title="Checkpoints and logs"):
    checkpoint_steps: int | None = setting(
        None,
        help="Save and validate every so many steps. Default: an epoch or a tenth of the run, whichever is "
        "shorter, from 100 to 1,000.",
        minimum=1,
    )
    checkpoint_freq: float | None = setting(
        None, help="Save and validate every so many epochs instead; it may be a fraction.", minimum=0
    )
    keep_checkpoints: int = setting(3, help="Keep the latest so many, and the best.", minimum=1)
    resume_from_step: str | None = setting(
        None,
        help="Go back to this checkpoint, and set later ones aside: a step's number, best, or 0 to start "
        "again. A run that has gone back with this command resumes as usual.",
    )
    log_freq: int = setting(1, help="Log every so many steps.", minimum=1)
    logger: tuple[Literal["tensorboard", "wandb"], ...] = setting(
        (), help="Where to log besides metrics.jsonl: tensorboard, wandb or both."
    )
    run_name: str | None = setting(None, help="The run's name in those logs. Default: its folder's.")
    profile_steps: str | None = setting(None, help="A:B writes a profiler trace of steps A to B.")
    profiler_port: int | None = setting(
        None, help="Let XProf capture a trace from the live run on this port.", minimum=1, maximum=65535
    )

    def steps_between_saves(self, steps_per_epoch: int, steps: int) -> int:
        if self.checkpoint_freq is None:
            return self.checkpoint_steps or min(max(min(steps_per_epoch, math.ceil(steps / 10)), 100), 1000)
        return max(round(self.checkpoint_freq * steps_per_epoch), 1)

    @property
    def profiled(self) -> range:
        if self.profile_steps is None:
            return range(0)
        first, _, last = self.profile_steps.partition(":")
        if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) and int(last) > 0):
            raise UserError(f"--profile-steps must be A:B with A at most B, not {self.profile_steps!r}.")
        return range(max(int(first), 1), int(last) + 1)


class HostSettings(Settings, title="Several hosts"):
    coordinator_address: str | None = setting(
        None, help="HOST:PORT of process 0, for a run on several hosts. Under srun, Slurm supplies it."
    )
    num_processes: int | None = setting(None, help="How many processes take part.", minimum=1)
    process_id: int | None = setting(None, help="This process's number, from 0.", minimum=0)
    collective_timeout: float = setting(
        120.0, help="Seconds to wait for the first exchange between devices.", minimum=0.001
    )


class RecipeSettings(
    HeadSettings,
    MixSettings,
    ScheduleSettings,
    StepSettings,
    ApproximationSettings,
    CheckpointSettings,
    ScalingSettings,
    ServerSettings,
    HostSettings,
):
    """All that `train` takes, but for where its data is and where it writes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.profiled, self.all_stages
        if self.stages and self.scheduler_total_steps:
            raise UserError("With --stages the schedule runs by tokens. Leave --scheduler-total-steps out.")
        if self.early_stop and not self.can_stop_early:
            raise UserError(
                "--early-stop cannot be used with --stages, since a later stage may gain, or with an "
                "optimizer of your own, whose learning rate it cannot lower."
            )
        if self.peak_lr != self.lr and any(stage.lr != self.peak_lr for stage in self.all_stages):
            raise UserError("A stage's lr scales --muon-lr as it does --lr, so it needs an --lr above 0.")
        if self.keep_batch and not self.continue_from:
            raise UserError("--keep-batch needs --continue-from, which names the run whose batch is kept.")
        if self.continue_from and (self.from_pretrained or self.bst_base):
            raise UserError(
                "--continue-from takes the place of --from-pretrained and --bst-base. Leave them out."
            )


class TrainSettings(RecipeSettings):
    """Train a drafter on features. Run it again to resume.

    jaxdraft train --target Qwen/Qwen3-8B --data-path features --save-path run
    """

    usual = """speculator_type from_pretrained draft_vocab_size epochs max_steps tokens_per_step
        total_seq_len ttt_steps optimizer lr checkpoint_steps logger"""
    data_path: tuple[Path, ...] = setting(
        help="One or more feature stores or other trainers' dumps, or with --online prepared data.", adds=True
    )
    save_path: Path = setting(help="The run's folder, for its checkpoints and metrics.")


class RowsSettings(RowSettings, BoundarySettings, InputSettings):
    """Of `jaxdraft.open_rows`."""

    data_path: Path = setting(help="A feature store, or another trainer's dump.")
    seed: int = setting(42, help="Seeds the packing and the rows' order.", minimum=0)
