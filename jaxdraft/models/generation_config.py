"""Taking the sampling from a model's generation_config.json, as a vLLM server does."""

import dataclasses
from pathlib import Path
from typing import TypeVar

from jaxdraft import console, files, hub
from jaxdraft.config.declare import checked
from jaxdraft.config.sampling import PENALTIES, TRUNCATIONS, GenerationSettings
from jaxdraft.errors import UserError

Generating = TypeVar("Generating", bound=GenerationSettings)

_NAME = "generation_config.json"
_FIELDS = {field.name: field for field in dataclasses.fields(GenerationSettings)}


def with_generation_config(settings: Generating, target: str) -> Generating:
    """The settings with the file's values wherever no flag gave one. They then name no file."""
    if settings.generation_config is None:
        return settings
    path = _find(settings.generation_config, target)
    stored = {name: value for name, value in files.read_json(path).items() if value is not None}
    taken = {
        name: checked(_FIELDS[name], value, f"{path}: {name}")
        for name, value in ({"temperature": 1.0} | stored).items()
        if name in ("temperature", *TRUNCATIONS) and getattr(settings, name) is None
    }
    if taken.get("top_p") == 0:
        raise UserError(f"{path}: top_p must be above 0.")
    settings = dataclasses.replace(settings, generation_config=None, **taken)
    console.note(f"Sampling with {settings.sampling.text()}.")
    if stored.get("do_sample") is False and taken.get("temperature"):
        console.warn(f"{path} has do_sample false, which vLLM ignores too; --temperature 0 is greedy")
    for name, neutral in PENALTIES.items():
        if stored.get(name, neutral) != neutral:
            console.warn(f"{path} has {name} {stored[name]}, which vLLM applies and jaxdraft does not")
    return settings


def _find(given: str, target: str) -> Path:
    if given == "auto":
        if path := hub.fetch(target, _NAME):
            return path
        raise UserError(f"{target} has no {_NAME}. Give --temperature in place of --generation-config.")
    path = Path(given).expanduser()
    path = path / _NAME if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"--generation-config must be auto, a file or its folder, and there is no {path}.")
    return path
