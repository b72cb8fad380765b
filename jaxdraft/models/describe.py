"""A target's description: from its own files, from those bundled here, or from the record of a run."""

import dataclasses
from contextlib import suppress
from pathlib import Path

from jaxdraft import files, hub
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.models.architecture import TargetConfig, well_typed


def describe_target(name: str) -> TargetConfig:
    """For any architecture, even one that jaxdraft cannot train for."""
    with well_typed(f"{name}'s config.json"):
        config = TargetConfig.from_dict(hub.read_config(name), hub.full_name(name))
    return dataclasses.replace(
        config,
        eos_token_ids=_end_tokens(name, config),
        remote_code=config.remote_code or _tokenizer_has_code(name),
    )


def bundled_target(name: str) -> TargetConfig | None:
    """The bundled configs' targets are described in the package, so planning for them needs no network."""
    described = files.CONFIGS / "targets" / f"{name.replace('/', '--')}.json"
    if hub.is_hub_name(name) and described.is_file():
        return TargetConfig.from_dict(files.read_json(described), name)
    return None


def as_it_is_now(recorded: TargetConfig, run: Path, fingerprint: str) -> TargetConfig:
    """A run's target under the name that finds it today, and with what an earlier release did not record."""
    name = hub.locate(recorded.name, run, fingerprint)
    if name == recorded.name and recorded.weight_bytes:
        return recorded
    with suppress(UserError):
        found = describe_target(name) if hub.is_at_hand(name) else bundled_target(name)
        if found and _sizes(found) == _sizes(recorded):
            later = {key: getattr(found, key) for key in ("remote_code", "weight_bytes", "cached_layers")}
            return dataclasses.replace(recorded, name=name, **later)
    return recorded


def _sizes(target: TargetConfig) -> tuple[str, int, int, int]:
    return target.model_type, target.num_layers, target.layer.hidden_size, target.vocab_size


def _end_tokens(name: str, config: TargetConfig) -> tuple[int, ...]:
    """Chat models often list the token that ends a turn only in generation_config."""
    path = hub.fetch(name, "generation_config.json")
    given = files.read_json(path).get("eos_token_id") if path else None
    more = [] if given is None else given if isinstance(given, list) else [given]
    tokens = [*config.eos_token_ids, *more]
    if any(type(token) is not int for token in tokens):
        raise UserError(f"{name}'s configs must give eos_token_id as token ids, not {tokens}.")
    return tuple(dict.fromkeys(tokens))


def _tokenizer_has_code(name: str) -> bool:
    with suppress(DamagedFile):  # Training from features needs no tokenizer.
        if path := hub.fetch(name, "tokenizer_config.json"):
            return bool(files.read_json(path).get("auto_map"))
    return False
