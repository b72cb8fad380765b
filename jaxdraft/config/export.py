"""Settings of the command that writes a drafter for an engine."""

from dataclasses import dataclass
from typing import Literal

from jaxdraft.config.common import OutputSettings
from jaxdraft.config.declare import Settings, setting


@dataclass(frozen=True, kw_only=True)
class FormatSettings(Settings):
    format: Literal["hf", "speculators"] = setting(
        "hf", help="hf is read by vLLM and SGLang; speculators by vLLM and speculators."
    )
    export_dtype: Literal["bfloat16", "float16", "float32"] = setting(
        "bfloat16", help="The type of the exported weights."
    )


@dataclass(frozen=True, kw_only=True)
class ExportSettings(FormatSettings, OutputSettings):
    """Write a checkpoint as a PyTorch drafter: config.json and model.safetensors."""

    checkpoint: str = setting(help="A training run's folder.")
    step: str = setting("last", help="Which checkpoint: last, best or a step's number.")
