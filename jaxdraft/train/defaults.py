"""The defaults that depend on the run, or on the release that began it. docs/results.md has the evidence."""

import dataclasses
import math
from typing import Any, NamedTuple, TypeVar

from jaxdraft.config.training import (
    DEFAULT_EPOCHS,
    DEFAULT_LR,
    DEFAULT_TTT_KEEP,
    WIDE_DRAFTER,
    RecipeSettings,
)
from jaxdraft.runs.manifest import Manifest

Recipe = TypeVar("Recipe", bound=RecipeSettings)

_BEGAN_WITH = "began with"


class _Default(NamedTuple):
    new: Any
    earlier: Any  # what a run did if its manifest says nothing


# A run keeps what it began with, unless told otherwise. None leaves a setting to the run's schedule.
_KEPT = {
    "ttt_keep": _Default(DEFAULT_TTT_KEEP, 1.0),
    "matmul_dtype": _Default("auto", "auto"),
    "reduce_dtype": _Default("auto", "float32"),
    "early_stop": _Default(True, False),
    "checkpoint_steps": _Default(None, 1000),
    "epochs": _Default(DEFAULT_EPOCHS, None),
    "lr": _Default(None, None),
}


def with_defaults(settings: Recipe, hidden_size: int, recorded: Manifest | None) -> Recipe:
    """`recorded` is the manifest of the run that is resumed."""
    if recorded is None:
        defaults = {name: default.new for name, default in _KEPT.items()}
        if _is_muon_from_scratch(settings):
            # An update's spectral norm grows with the root of the width, so a narrow drafter needs more.
            defaults["lr"] = float(f"{DEFAULT_LR * math.sqrt(max(WIDE_DRAFTER / hidden_size, 1)):.2g}")
    else:
        defaults = {name: default.earlier for name, default in _KEPT.items()} | recorded.get(_BEGAN_WITH, {})
    defaults["early_stop"] &= settings.can_stop_early
    if settings.max_steps:
        defaults["epochs"] = None
    if settings.bst_base or settings.continue_from:
        defaults["lr"] = None
    unset = {name: defaults[name] for name in _KEPT if getattr(settings, name) is None}
    return dataclasses.replace(settings, **unset)


def began_with(settings: RecipeSettings) -> Manifest:
    return {_BEGAN_WITH: {name: getattr(settings, name) for name in _KEPT}}


def _is_muon_from_scratch(settings: RecipeSettings) -> bool:
    """A starting drafter has much to forget."""
    return settings.optimizer == "muon" and not (settings.from_pretrained or settings.continue_from)
