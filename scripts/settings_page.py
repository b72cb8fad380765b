#!/usr/bin/env python
"""Writes docs/settings.md from the settings' declarations."""

import dataclasses
import typing
from pathlib import Path
from typing import Literal

from jaxdraft.api import COMMANDS
from jaxdraft.cli.main import groups_of, help_of
from jaxdraft.config.fields import flag, without_none

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
_INTRODUCTION = """# Settings

Each setting is a flag, a key of a `--config` file and a Python keyword: `--total-seq-len` is `total_seq_len`
in the other two. One file can serve every command. `jaxdraft COMMAND --help` shows a command's usual flags,
and `--help-all` all of them.

The first of these that has a value counts: a flag, your file, the record in `--save-path`, a bundled config,
the default. The record gives only what a release may have changed: the length of replies, greedy sampling,
the size of the validation set, and a bundled config's recipe. Repeat your other flags when you resume.
What `--continue-from` inherits takes the place of the default.

Of a repeated flag the last counts, with a warning if it takes a list or a name.
A second `--data-path`, `--data-weights` or `--val-data-path` adds to the first, in the commands that
take several inputs. A second `--prompts`, `--subset`, `--split` or `--config` is refused.
A switch is turned off with `--no-`.

`scripts/settings_page.py` writes this page from the declarations in `jaxdraft/config/`.
"""


def page() -> str:
    groups: dict[str, dict[dataclasses.Field, list[str]]] = {}
    for name, command in COMMANDS.items():
        for title, field in groups_of(command.settings):
            groups.setdefault(title, {}).setdefault(field, []).append(name)
    lines = [_INTRODUCTION]
    for group, fields in groups.items():
        lines += [f"## {group}\n", "| Flag | Commands | Meaning |", "| --- | --- | --- |"]
        lines += [f"| {_flags(f)} | {', '.join(commands)} | {help_of(f)} |" for f, commands in fields.items()]
        lines.append("")
    return "\n".join(lines)


def _flags(field: dataclasses.Field) -> str:
    names = ", ".join(f"`{flag(name)}`" for name in (field.name, *field.metadata["aliases"]))
    kind = without_none(field.type)
    return f"{names}: {', '.join(typing.get_args(kind))}" if typing.get_origin(kind) is Literal else names


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
