"""The list of families, and finding the one that a flag, a manifest or a config.json names."""

from collections.abc import Collection
from typing import Any

from jaxdraft import console
from jaxdraft.config.drafter import HeadSettings
from jaxdraft.drafters import llama_cpp
from jaxdraft.drafters.blocks.family import DFLASH, DFLASH2, DSPARK
from jaxdraft.drafters.config import LM_HEAD, DrafterConfig, with_own_defaults
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.drafters.engines import (
    SGLANG,
    SHARED_WEIGHTS,
    SPECULATORS,
    ExportFormat,
    Fault,
    Serving,
    is_tapped,
)
from jaxdraft.drafters.family import Family
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig

_FAMILIES: dict[str, Family[Any]] = {
    family.config_type.family: family for family in (EAGLE3, DFLASH, DSPARK, DFLASH2)
}


def family_named(name: str | None) -> Family[Any]:
    """For `--speculator-type`."""
    if name is not None and name not in _FAMILIES:
        raise UserError(f"--speculator-type {name} is not supported: jaxdraft has {', '.join(_FAMILIES)}.")
    return _FAMILIES[name] if name else EAGLE3


def family_of(config: DrafterConfig) -> Family[Any]:
    return _FAMILIES[config.family]


def new_drafter(
    settings: HeadSettings,
    target: TargetConfig,
    boundaries: tuple[int, ...],
    draft_vocab_size: int,
    manifest: dict[str, Any] | None,
) -> DrafterConfig:
    """Refuses a shape that no engine would serve, unless the run of this `manifest` has begun with it."""
    family = family_named(settings.speculator_type)
    if settings.llama_cpp:
        settings = family.llama_cpp.with_defaults(settings, target)
    if manifest:
        settings = with_own_defaults(settings, config_in_manifest(manifest))
    config = family.new_config(settings, target, boundaries, draft_vocab_size)
    if not manifest:
        _require_served(config, target)
    return config


def drafter_from(
    settings: HeadSettings, start: DrafterConfig, target: TargetConfig, source: str
) -> DrafterConfig:
    """For a run that begins as `start`. Refuses flags with which no engine would serve it any more."""
    family = family_named(settings.speculator_type or start.family)
    if not family.starts_from(start):
        raise UserError(
            f"--speculator-type is {settings.speculator_type}, but {source} is {start.family}, which cannot "
            "go on as that. Leave the setting out."
        )
    config = family.config_from(settings, start, source)
    if family_of(start).serving(start, target, "", 1).commands():
        _require_served(config, target)
    return config


def _require_served(config: DrafterConfig, target: TargetConfig) -> None:
    serving = family_of(config).serving(config, target, "", 1)
    if not serving.commands() and is_tapped(target):
        raise UserError(console.Lines("No engine would serve this drafter.", *serving.warnings()))


def require_llama_cpp(
    settings: HeadSettings, config: DrafterConfig, target: TargetConfig, format: ExportFormat = "hf"
) -> None:
    """If the settings ask for it."""
    serving = serving_of(config, target, "", 1, [LM_HEAD] if settings.train_lm_head else [])
    if settings.llama_cpp and (faults := llama_cpp.warnings(serving, format)):
        raise UserError(console.Lines("--llama-cpp does not allow this drafter.", *faults))


def serving_of(
    config: DrafterConfig, target: TargetConfig, drafter: str, draft_tokens: int, own_weights: Collection[str]
) -> Serving:
    """`own_weights` began as copies of the target's, and now differ."""
    serving = family_of(config).serving(config, target, drafter, draft_tokens)
    for name in family_of(config).shared_weights(config):
        if name in own_weights:
            problem = f"silently replace the drafter's own {SHARED_WEIGHTS[name]} with the target's."
            serving.faults.append(Fault((SGLANG, SPECULATORS) if name == LM_HEAD else (SGLANG,), problem))
    serving.faults += family_of(config).llama_cpp.faults(config, target, own_weights)
    return serving


def config_in_manifest(manifest: dict[str, Any]) -> DrafterConfig:
    """A manifest that names no family is EAGLE-3's."""
    name = manifest.get("family", "eagle3")
    if name not in _FAMILIES:
        raise UserError(f"This run trains a drafter of the family {name}. Upgrade jaxdraft.")
    return _FAMILIES[name].config_type.from_stored(manifest["drafter"])


def family_in_config(stored: dict[str, Any]) -> Family[Any]:
    """For an engine's config.json. EAGLE-3's reader explains what is wrong with an unknown one."""
    name = str(stored.get("speculators_model_type") or stored.get("architectures")).lower()
    named = (family for family in (DSPARK, DFLASH2, DFLASH) if family.config_type.family in name)
    return next(named, DFLASH if stored.get("dflash_config") else EAGLE3)
