"""Settings of the command that stores features."""

from dataclasses import dataclass
from typing import Literal

from jaxdraft.config.common import (
    BoundarySettings,
    InputSettings,
    OutputSettings,
    ServerSettings,
    TargetSettings,
)
from jaxdraft.config.declare import Settings, setting

Storage = Literal["bfloat16", "float32", "int8", "int4"]


@dataclass(frozen=True, kw_only=True)
class StorageSettings(Settings):
    hidden_states_dtype: Storage = setting(
        "bfloat16",
        help="The type that hidden states are stored in. int8 takes about half of bfloat16's bytes, and int4 "
        "a little over a quarter.",
    )


@dataclass(frozen=True, kw_only=True)
class ExtractSettings(
    StorageSettings, ServerSettings, BoundarySettings, InputSettings, OutputSettings, TargetSettings
):
    """Store the target's hidden states for prepared data."""

    data_path: str = setting(help="The folder that `jaxdraft prepare` wrote.")
    replace_samples: bool = setting(
        False, help="Let a store that was made from other data drop the samples that this data lacks."
    )
