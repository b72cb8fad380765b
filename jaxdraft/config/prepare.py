"""Settings of the commands that read conversations."""

from dataclasses import dataclass

from jaxdraft.config.common import (
    TARGET_ALIASES,
    TARGET_HELP,
    GenerationSettings,
    InputSettings,
    OutputSettings,
    ResultSettings,
    ServerSettings,
    TargetSettings,
)
from jaxdraft.config.declare import setting


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(ServerSettings, GenerationSettings, InputSettings, OutputSettings, TargetSettings):
    """Turn conversations into token ids and loss masks."""

    data_path: str = setting(help="Conversations or bare prompts: a file, a folder or a data set's name.")
    max_samples: int | None = setting(None, help="Read only the first so many conversations.", minimum=1)
    regenerate: bool = setting(False, help="Have the target rewrite every reply, not only missing ones.")


@dataclass(frozen=True, kw_only=True)
class InspectSettings(ResultSettings, InputSettings):
    """Show any input as the trainer sees it, with the supervised text marked."""

    data_path: str = setting(help="Conversations, prepared data or features.")
    target: str | None = setting(None, help=TARGET_HELP, aliases=TARGET_ALIASES)
    max_samples: int | None = setting(None, help="Show only the first so many samples.", minimum=1)
