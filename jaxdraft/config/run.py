"""Settings of the command that runs every stage, and of the one that reports on a run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxdraft.config.declare import Settings, setting
from jaxdraft.config.export import FormatSettings
from jaxdraft.config.extract import StorageSettings
from jaxdraft.config.prepare import PrepareSettings
from jaxdraft.config.train import RecipeSettings
from jaxdraft.config.turns import TurnSettings


@dataclass(frozen=True, kw_only=True)
class RunSettings(TurnSettings, FormatSettings, RecipeSettings, StorageSettings, PrepareSettings):
    """Prepare, extract, train, export and evaluate. Run it again to continue."""

    data_path: tuple[str, ...] = setting(
        help="One or more inputs: conversations or bare prompts, or prepared data or features to start from.",
        adds=True,
    )
    prompts: str | None = setting(None, help="Held-out prompts, to end with real speculative decoding.")
    stop_after: Literal["prepare", "extract", "train"] | None = setting(
        None, help="Stop after this stage, such as to shut down a server that holds the cards."
    )


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """Write report.html for a run, finished or not."""

    save_path: Path = setting(help="The run's folder.")
