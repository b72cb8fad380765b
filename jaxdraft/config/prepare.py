"""Settings of the commands that read conversations."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jaxdraft.config.common import (
    TARGET_ALIASES,
    TARGET_HELP,
    InputSettings,
    OutputSettings,
    ResultSettings,
    ServerSettings,
    TargetSettings,
)
from jaxdraft.config.declare import setting
from jaxdraft.config.mix import require_distinct
from jaxdraft.config.sampling import GenerationSettings
from jaxdraft.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ConversationSettings(InputSettings):
    subset: str | None = setting(None, help="The subset of a data set that has several.")
    split: str | None = setting(None, help="The split of a data set or a folder. Default: train.")
    chat_template: Path | None = setting(None, help="A Jinja file to use in place of the target's template.")
    chat_template_kwargs: str | None = setting(
        None, help="Variables for the chat template, as JSON text: '{\"enable_thinking\": false}'.", json=True
    )

    def read_chat_template(self) -> str | None:
        try:
            return self.chat_template.read_text("utf-8-sig") if self.chat_template else None
        except (OSError, UnicodeError) as error:
            raise UserError(f"--chat-template must name a UTF-8 text file: {error}.") from None

    def template_options(self) -> dict[str, Any]:
        try:
            options = json.loads(self.chat_template_kwargs or "{}")
        except (ValueError, RecursionError):
            options = None
        if not isinstance(options, dict):
            raise UserError(f"--chat-template-kwargs must be a JSON object, not {self.chat_template_kwargs}.")
        return options


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(
    ServerSettings, GenerationSettings, ConversationSettings, OutputSettings, TargetSettings
):
    """Turn conversations into token ids and loss masks."""

    data_path: tuple[str, ...] = setting(
        help="Conversations or bare prompts: files, folders or data sets' names, read in this order.",
        adds=True,
    )
    max_samples: int | None = setting(None, help="Read only the first so many conversations.", minimum=1)
    regenerate: bool = setting(False, help="Have the target rewrite every reply, not only missing ones.")
    missing_replies: Literal["write", "drop"] = setting(
        "write", help="Whether the target answers a last turn that has no reply, or that turn is dropped."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_distinct(self.data_path)


@dataclass(frozen=True, kw_only=True)
class InspectSettings(ResultSettings, ConversationSettings):
    """Show any input as the trainer sees it, with the supervised text marked."""

    data_path: str = setting(help="Conversations, prepared data or features.")
    target: str | None = setting(None, help=TARGET_HELP, aliases=TARGET_ALIASES)
    max_samples: int | None = setting(None, help="Show only the first so many samples.", minimum=1)
