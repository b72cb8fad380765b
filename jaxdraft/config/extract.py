"""Settings of the command that stores features."""

from dataclasses import dataclass

from jaxdraft.config.common import (
    BoundarySettings,
    InputSettings,
    OutputSettings,
    ServerSettings,
    TargetSettings,
)
from jaxdraft.config.declare import setting


@dataclass(frozen=True, kw_only=True)
class ExtractSettings(ServerSettings, BoundarySettings, InputSettings, OutputSettings, TargetSettings):
    """Store the target's hidden states for prepared data."""

    data_path: str = setting(help="The folder that `jaxdraft prepare` wrote.")
