"""What a model's Hugging Face configs say. This module loads no JAX, so that `prepare` can ask too."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from jaxdraft import console, files, hub
from jaxdraft.config.commands import ExtractSettings, PrepareSettings
from jaxdraft.config.fields import checked, flag
from jaxdraft.config.target import GREEDY, GenerationSettings, HeadConfig
from jaxdraft.config.training import RecipeSettings
from jaxdraft.errors import UserError
from jaxdraft.storage.store import has_measured_head

SUPPORTED_HEADS = "It supports logits that are an RMSNorm and a linear head, perhaps scaled and soft-capped."

# Settings by which the logits are multiplied, each with its power, and those that cap them afterwards.
_SCALES = {
    "logit_scale": 1,
    "lm_head_multiplier": 1,
    "output_multiplier": 1,
    "logits_mup_width_multiplier": -1,
}
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
# With these, learned weights mix several states into the one that the final norm reads.
_MIXING_SETTINGS = {"hc_mult": 1, "hc_count": 1, "altup_num_inputs": 1, "attn_res_block_size": 0}

# Families, by model_type. What transformers takes for those settings where a config leaves them out:
_IMPLIED: dict[str, dict[str, float]] = {
    "gemma2|gemma3n|vaultgemma": {"final_logit_softcapping": 30},
    "nanochat": {"final_logit_softcapping": 15},
    "recurrent_gemma": {"logits_soft_cap": 30},
    "muse_glimmer": {"final_logit_softcapping": 20, "output_multiplier": 26**-0.5},
    "inkling": {"logits_mup_width_multiplier": 24},
    "minicpm3": {"dim_model_base": 256},
}
_POWER_OF_LOGITS_SCALING = {"granite": -1, "hyperclovax": 1}
_LAYER_NORM = re.compile(
    "cohere|dbrx|mpt|bloom|codegen|gpt2|gptj|gpt_bigcode|gpt_neo|jais|persimmon|phimoe|stablelm|starcoder2"
    "|(falcon|nemotron|olmo|opt|phi)$"
)


class ConfigJson(dict[str, Any]):
    """Another program's config, in which any value may have any type. Errors name `source` and the key."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        super().__init__(values)
        self.source = source

    def updated(self, changes: Mapping[str, Any]) -> "ConfigJson":
        return ConfigJson({**self, **changes}, self.source)

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.source} {problem}")

    def size(self, key: str) -> int:
        value = self.get(key)
        advice = " If it has the value under another name, add this key in a local copy." * (value is None)
        return self._checked(key, type(value) is int and value > 0, "a positive whole number", advice)

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if self.get(key) else None

    def whole_number(self, key: str) -> int:
        return self._checked(key, type(self.get(key)) is int and self[key] >= 0, "a whole number")

    def number(self, key: str, above: float = 0) -> float:
        is_number = type(self.get(key)) in (int, float)
        return self._checked(key, is_number and above < self[key] < math.inf, "a positive number")

    def flag(self, key: str) -> bool | None:
        return self._checked(key, isinstance(self.get(key), bool | None), "true or false")

    def ids(self, key: str) -> tuple[int, ...]:
        ids = self.get(key) or []
        valid = isinstance(ids, list) and all(type(number) is int for number in ids)
        return tuple(self._checked(key, valid, "a list of whole numbers") or ())

    def section(self, key: str) -> "ConfigJson":
        nested = self._checked(key, isinstance(self.get(key), dict | None), "an object")
        return ConfigJson(nested or {}, self.source)

    def _checked(self, key: str, valid: bool, expected: str, advice: str = "") -> Any:
        if not valid:
            raise self.error(f"must give {key} as {expected}, not {self.get(key)!r}.{advice}")
        return self.get(key)


def language_model(whole: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config nests its language model's settings."""
    nested = whole.get("text_config")
    return whole | nested if isinstance(nested, dict) else dict(whole)


def head_in(config: ConfigJson) -> HeadConfig:
    """What a language model's config says of its logits."""
    family = str(config.get("model_type"))
    implied = next((values for names, values in _IMPLIED.items() if re.match(names, family)), {})
    config = ConfigJson(implied | config, config.source)
    powers = _SCALES | {"logits_scaling": _power_of_logits_scaling(family)}
    scale = math.prod(config.number(key) ** power for key, power in powers.items() if config.get(key))
    if config.get("dim_model_base"):
        scale *= config.number("dim_model_base") / config.size("hidden_size")
    cap = next((float(config.number(key)) for key in _CAPS if config.get(key)), None)
    return HeadConfig(float(scale), cap)


def require_supported(name: str) -> None:
    """The teacher is an RMSNorm and a linear head on the last state, so the target's logits must be that.
    Passes a target without a readable config.json, such as a folder that holds only a tokenizer."""
    try:
        whole = hub.read_config(name)
    except UserError:
        return
    if reason := next(_other_logits(language_model(whole)), None):
        raise UserError(
            f"{name} {reason}, so jaxdraft would train toward the wrong distribution. {SUPPORTED_HEADS} "
            "That was told from its config: --target-python measures the model instead."
        )


def require_teacher(settings: PrepareSettings | ExtractSettings | RecipeSettings) -> None:
    """As `require_supported`, unless --target-python measures the head, or has for a store of the job."""
    given = vars(settings).get("data_path") or ()
    folders = [Path(path).expanduser() for path in ([given] if isinstance(given, str) else given)]
    if job := vars(settings).get("save_path"):
        folders += [job, *job.glob("*/")]
    if not (settings.target_python or any(map(has_measured_head, folders))):
        require_supported(settings.target)


def _power_of_logits_scaling(family: str) -> int:
    """0 if it is not known."""
    return next((power for name, power in _POWER_OF_LOGITS_SCALING.items() if family.startswith(name)), 0)


def _other_logits(config: dict[str, Any]) -> Iterator[str]:
    family = str(config.get("model_type"))
    if config.get("logits_scaling") not in (None, 1) and not _power_of_logits_scaling(family):
        yield "sets logits_scaling, by which some models multiply and others divide"
    for key in filter(config.get, ("norm_head", "lm_head_bias")):
        yield f"sets {key} to {config[key]}"
    for key, neutral in _MIXING_SETTINGS.items():
        if config.get(key) not in (None, neutral):
            yield f"mixes several states before its final norm (it sets {key} to {config[key]})"
    if _LAYER_NORM.match(family):
        yield "ends in a LayerNorm"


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
