"""`jaxdraft bst`, and the same rule applied to a run that names a finished one as its base."""

import dataclasses
import math
from typing import TypeVar

from jaxdraft import console, files
from jaxdraft.config.fields import Custom, flag
from jaxdraft.config.parse import STATE_SETTINGS
from jaxdraft.config.training import BstSettings, RecipeSettings
from jaxdraft.console import Result
from jaxdraft.errors import UserError
from jaxdraft.optim.schedule import Budget, scale_budget
from jaxdraft.runs.folder import RUN, read_budget, training_folder

Recipe = TypeVar("Recipe", bound=RecipeSettings)


def bst(settings: BstSettings) -> Result:
    _warn_if_not_covered(settings.optimizer)
    base = Budget(settings.base_tokens, settings.base_tokens_per_step, settings.base_lr)
    scaled = scale_budget(base, settings.tokens, multiple_of=settings.multiple_of, **settings.ratios)
    batch, lr = scaled.tokens_per_step, f"{scaled.lr:.4g}"
    steps = math.ceil(settings.tokens / batch)
    text = f"For {settings.tokens:,.0f} tokens, in {steps:,} steps: --tokens-per-step {batch} --lr {lr}"
    if settings.tokens > (start := settings.base_tokens):
        text += f"\nOr after the base settings: --stages {start:.0f}:tokens_per_step={batch},lr={lr}"
    return Result({"tokens_per_step": batch, "lr": scaled.lr, "steps": steps}, text)


def is_warm_start(settings: RecipeSettings) -> bool:
    """A continued run keeps the norm constraints of the run before it."""
    if settings.continue_from:
        return bool(read_budget(settings.continue_from)["warm_start"])
    return settings.from_pretrained is not None


def apply_rule(settings: Recipe, epoch_tokens: int) -> Recipe:
    """The settings with the rule's batch and learning rate, if they name a base run."""
    base_run = settings.continue_from or settings.bst_base
    if base_run is None:
        return settings
    check_base(settings)
    if settings.keep_batch:
        return settings
    if settings.lr or settings.tokens_per_step or settings.rows_per_step:
        console.warn(f"{_flag_of(settings)} sets the batch and the learning rate, in place of those given")
    recorded = read_budget(base_run)
    base = Budget(recorded["tokens"], recorded["tokens_per_step"], recorded["lr"])
    tokens = (settings.epochs or 1) * epoch_tokens + (base.tokens if settings.continue_from else 0)
    scaled = scale_budget(base, tokens, multiple_of=1, **settings.ratios)
    _warn_if_not_covered(settings.optimizer, settings.scion_constrained)
    console.note(
        f"The BST rule, from {base.tokens:,.0f} to {tokens:,.0f} tokens: --tokens-per-step "
        f"{scaled.tokens_per_step} --lr {scaled.lr:.4g}"
    )
    if settings.peak_lr != settings.lr:
        return dataclasses.replace(settings, tokens_per_step=scaled.tokens_per_step, muon_lr=scaled.lr)
    return dataclasses.replace(settings, tokens_per_step=scaled.tokens_per_step, lr=scaled.lr)


def check_base(settings: RecipeSettings) -> None:
    """Refuses a --bst-base or --continue-from that has not finished, or does not fit these settings."""
    base_run, name = settings.continue_from or settings.bst_base, _flag_of(settings)
    if base_run is None:
        return
    if (settings.max_steps or settings.stages) and not settings.keep_batch:
        raise UserError(f"{name} takes its budget from --epochs. Leave --max-steps and --stages out.")
    read_budget(base_run)
    kept = STATE_SETTINGS if settings.continue_from else ("optimizer",)
    theirs = RUN.read(training_folder(base_run))["settings"]
    if changes := files.differences(theirs, {key: settings.plain()[key] for key in kept}):
        raise UserError(f"{name} needs the settings of {base_run}: {'; '.join(changes)}.")


def _flag_of(settings: RecipeSettings) -> str:
    return flag("continue_from" if settings.continue_from else "bst_base")


def _warn_if_not_covered(optimizer: str | Custom, constrained: bool = True) -> None:
    name = "your optimizer" if isinstance(optimizer, Custom) else optimizer
    if optimizer == "scion":
        if constrained:
            return
        name = "unconstrained Scion"
    console.warn(f"the BST rule is derived for constrained Scion. For {name} it is only a guess.")
