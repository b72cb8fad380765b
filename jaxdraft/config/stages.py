"""Stages: a batch, row length and step size that change at given counts of supervised tokens."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jaxdraft.config.declare import Settings, checked, setting
from jaxdraft.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Stage(Settings):
    start: int = setting(0, help="The supervised tokens before it.", minimum=0)
    tokens_per_step: int | None = setting(None, help="As the flag.", minimum=1)
    rows_per_step: int | None = setting(None, help="As the flag.", minimum=1)
    total_seq_len: int = setting(help="As the flag.", minimum=2)
    lr: float | None = setting(None, help="As the flag.", minimum=0)


_FIELDS = {field.name: field for field in dataclasses.fields(Stage)}
_CHANGEABLE = [name for name in _FIELDS if name != "start"]


def parse_stages(first: Stage, texts: Sequence[str]) -> tuple[Stage, ...]:
    """Each text is TOKENS:KEY=VALUE,... and keeps what it does not name from the stage before."""
    stages = [first]
    for text in texts:
        start, _, listed = text.partition(":")
        pairs = [part.partition("=")[::2] for part in listed.split(",")]
        given = {key.strip().replace("-", "_"): value for key, value in pairs}
        if len(given) < len(pairs) or not given.keys() <= set(_CHANGEABLE):
            raise UserError(
                f"--stages {text}: write TOKENS:KEY=VALUE,... with keys from {', '.join(_CHANGEABLE)}."
            )
        changes = {
            key: checked(_FIELDS[key], value, f"--stages {text}: {key}")
            for key, value in (given | {"start": start}).items()
        }
        if "rows_per_step" in changes:
            changes.setdefault("tokens_per_step", None)
        stage = dataclasses.replace(stages[-1], **changes)
        if stage.start <= stages[-1].start or stage.total_seq_len < stages[-1].total_seq_len:
            raise UserError(
                f"--stages {text}: a stage must start after the one before, with rows no shorter."
            )
        stages.append(stage)
    return tuple(stages)
