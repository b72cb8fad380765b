#!/usr/bin/env python
"""Writes docs/settings.md from the settings' declarations."""

import dataclasses
import typing
from pathlib import Path
from typing import Literal

from jaxdraft.config.arguments import COMMANDS
from jaxdraft.config.fields import flag, without_none
from jaxdraft.config.parse import group_of, help_of

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
_INTRODUCTION = """# Settings

Each setting is a flag, a key of a `--config` file and a Python keyword: `--total-seq-len` is `total_seq_len`
in the other two. A flag overrides the file, and the file the default. One file can serve every command.
Of a repeated flag the last counts, with a warning if it takes a list or a name.
A second `--data-path`, `--data-weights` or `--val-data-path` adds to the first, in the commands that
[take several inputs](mixing.md). A second `--prompts`, `--subset`, `--split` or `--config` is refused.
A switch is turned off with `--no-`.

`scripts/settings_page.py` writes this page from the declarations in `jaxdraft/config/`.
"""


def page() -> str:
    groups: dict[str, dict[dataclasses.Field, list[str]]] = {}
    for command, kind in COMMANDS.items():
        for field in dataclasses.fields(kind):
            groups.setdefault(group_of(kind, field), {}).setdefault(field, []).append(command)
    lines = [_INTRODUCTION]
    for group, fields in groups.items():
        lines += [f"## {group.capitalize()}\n", "| Flag | Commands | Meaning |", "| --- | --- | --- |"]
        lines += [f"| {_flags(f)} | {', '.join(commands)} | {help_of(f)} |" for f, commands in fields.items()]
        lines.append("")
    return "\n".join(lines)


def _flags(field: dataclasses.Field) -> str:
    names = ", ".join(f"`{flag(name)}`" for name in (field.name, *field.metadata["aliases"]))
    kind = without_none(field.type)
    return f"{names}: {', '.join(typing.get_args(kind))}" if typing.get_origin(kind) is Literal else names


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
