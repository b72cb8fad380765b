"""A drafter as a Flax module for a researcher's own loop, and the way back to an export."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxdraft import hub
from jaxdraft.drafters.config import DRAFT_IDS
from jaxdraft.drafters.families import family_of
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig, describe_target
from jaxdraft.models.layers import weights_of
from jaxdraft.train.drafters import OpenedDrafter, open_drafter


@dataclass(frozen=True)
class Source:
    """A static attribute of the module, so it outlasts `nnx.split`, `jax.jit` and `jax.tree.map`."""

    name: str
    target: TargetConfig
    fingerprint: str


def load_module(path: str | Path, target: str | None, step: str) -> nnx.Module:
    drafter = open_drafter(path, target, step)
    module: Any = drafter.module()
    module.source = Source(hub.full_name(path), drafter.target, drafter.fingerprint)
    return module


def open_module(module: Any, target: str | None) -> OpenedDrafter:
    """With the weights that the module has now. `target` defaults to the one that it was loaded for."""
    if not isinstance(source := getattr(module, "source", None), Source):
        raise UserError(
            f"Only a module from load_drafter can be exported, and not a {type(module).__name__}."
        )
    config, weights = module.config, jax.device_get(weights_of(module))
    needed, shapes = family_of(config).weight_shapes(config), {n: np.shape(w) for n, w in weights.items()}
    if changed := sorted(name for name in needed | shapes if needed.get(name) != shapes.get(name)):
        raise UserError(
            f"The module's {', '.join(changed[:4])} would not fit an engine's {config.title} drafter. Keep "
            "the names and shapes of the weights, and merge any that you added into them."
        )
    ids = weights[DRAFT_IDS]
    if ids.dtype.kind != "i" or (np.diff(ids, prepend=-1, append=config.vocab_size) <= 0).any():
        raise UserError(f"The module's {DRAFT_IDS} must stay ids of the target's tokens, in ascending order.")
    if target is None:
        return OpenedDrafter(config, weights, source.target, fingerprint=source.fingerprint)
    config.require_fit(given := describe_target(target), "The module")
    return OpenedDrafter(config, weights, given)
