"""Settings that trade exactness for speed. A run keeps those that it began with, unless told otherwise."""

import dataclasses
from typing import Any, TypeVar

from jaxdraft.config.step import DEFAULT_TTT_KEEP, ShortcutSettings
from jaxdraft.drafters.objective import Objective

Shortcuts = TypeVar("Shortcuts", bound=ShortcutSettings)

KEY = "began with"
_DEFAULTS: dict[str, Any] = {"ttt_keep": DEFAULT_TTT_KEEP, "matmul_dtype": "auto", "reduce_dtype": "auto"}
# What a run did if its manifest says nothing.
_EXACT: dict[str, Any] = {"ttt_keep": 1.0, "matmul_dtype": "auto", "reduce_dtype": "float32"}


def settle(settings: Shortcuts, manifest: dict[str, Any] | None = None) -> Shortcuts:
    """Fills in what was not given: from the manifest of a run that is resumed, or else the defaults."""
    fallback = _DEFAULTS if manifest is None else manifest.get(KEY, _EXACT)
    return dataclasses.replace(
        settings, **{n: fallback[n] for n in _DEFAULTS if getattr(settings, n) is None}
    )


def record(settings: ShortcutSettings) -> dict[str, Any]:
    return {KEY: {name: getattr(settings, name) for name in _DEFAULTS}}


def describe(objective: Objective) -> str:
    """The end of a sentence about the step."""
    pruned = (
        f", pruned with --ttt-keep {objective.keep:g}" if objective.keep < 1 and objective.steps > 1 else ""
    )
    return pruned + ("" if objective.matmul_dtype == "auto" else f", with {objective.matmul_dtype} products")
