"""Sampling from a model's generation_config.json."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

from jaxdraft import console, files, hub
from jaxdraft.config.fields import checked, flag
from jaxdraft.config.target import GREEDY, GenerationSettings
from jaxdraft.errors import UserError

Generating = TypeVar("Generating", bound=GenerationSettings)

_NAME = "generation_config.json"
_FIELDS = {field.name: field for field in dataclasses.fields(GenerationSettings)}


def with_generation_config(settings: Generating, target: str) -> Generating:
    """The settings with the file's values wherever no flag gave one, as a vLLM server takes them:
    `do_sample` plays no part. A second call changes nothing."""
    missing = [name for name in vars(GREEDY) if getattr(settings, name) is None]
    named = settings.generation_config
    if settings.temperature == 0 or not missing:
        return dataclasses.replace(settings, generation_config=None)
    path = _named_file(named, target) if named else _own_file(target)
    taken = ({"temperature": 1.0} if named else {}) | (_read(path, missing) if path else {})
    values: dict[str, Any] = {name: (vars(GREEDY) | taken)[name] for name in missing}
    resolved = dataclasses.replace(settings, generation_config=None, **values)
    flagged = dataclasses.replace(settings, generation_config=None, temperature=1).sampling
    if resolved.sampling.greedy and (
        idle := " and ".join(map(flag, flagged.truncations | flagged.penalties))
    ):
        raise UserError(f"{idle} would do nothing to greedy decoding. Give --temperature too.")
    if taken and not resolved.sampling.greedy:
        console.note(f"Sampling with {resolved.sampling.text()}, by the flags and {_NAME}.")
    return resolved


def _read(path: Path, names: list[str]) -> dict[str, Any]:
    stored = files.read_json(path)
    taken = {name: checked(_FIELDS[name], stored.get(name), f"{path}: {name}") for name in names}
    for name in ("top_p", "repetition_penalty"):
        if taken.get(name) == 0:
            raise UserError(f"{path}: {name} must be above 0.")
    return {name: value for name, value in taken.items() if value is not None}


def _own_file(target: str) -> Path | None:
    """Input that is tokenized already can be prepared with the whole target out of reach."""
    try:
        if not Path(target).expanduser().is_dir():
            hub.read_config(target)
    except UserError:
        return None
    return hub.fetch(target, _NAME)


def _named_file(given: str, target: str) -> Path:
    if given == "auto":
        if path := hub.fetch(target, _NAME):
            return path
        raise UserError(f"{target} has no {_NAME}. Give --temperature in place of --generation-config.")
    path = Path(given).expanduser()
    path = path / _NAME if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"--generation-config must be auto, a file or its folder, and there is no {path}.")
    return path
