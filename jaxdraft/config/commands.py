"""Each command's settings, from a command line or from Python's keywords."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdraft import console
from jaxdraft.config.bst import BstSettings
from jaxdraft.config.declare import S, Settings
from jaxdraft.config.evaluate import EvalSettings
from jaxdraft.config.export import ExportSettings
from jaxdraft.config.extract import ExtractSettings
from jaxdraft.config.gpu_check import GpuCheckSettings
from jaxdraft.config.parse import Parser, build_settings, read_keywords, read_values
from jaxdraft.config.plan import PlanSettings
from jaxdraft.config.prepare import InspectSettings, PrepareSettings
from jaxdraft.config.run import ReportSettings, RunSettings
from jaxdraft.config.speculators import apply_flags, take_flags
from jaxdraft.config.train import TrainSettings

COMMANDS: dict[str, type[Settings]] = {
    "run": RunSettings,
    "prepare": PrepareSettings,
    "extract": ExtractSettings,
    "inspect": InspectSettings,
    "plan": PlanSettings,
    "train": TrainSettings,
    "bst": BstSettings,
    "export": ExportSettings,
    "eval": EvalSettings,
    "report": ReportSettings,
    "gpu-check": GpuCheckSettings,
}


def parse_command(arguments: Sequence[str]) -> tuple[str, Settings]:
    parser = Parser("jaxdraft", description="Train drafters for speculative decoding.")
    # A checkout that is not installed has no version, and must still run `gpu-check`.
    version = importlib.metadata.version("jaxdraft") if "--version" in arguments[:1] else ""
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, kind in COMMANDS.items():
        commands.add_parser(name, help=kind.__doc__)
    command = parser.parse_args(arguments[:1]).command
    kind, program = COMMANDS[command], f"jaxdraft {command}"
    foreign, flags = (
        take_flags(arguments[1:], program) if command in ("train", "plan") else ({}, arguments[1:])
    )
    if states := foreign.pop("hidden_states_dtype", None):
        flags = [*_type_flags(command, states, flags), *flags]
    values = read_values(kind, flags, program, COMMANDS.values())
    for note in apply_flags(foreign, values):
        console.note(f"note: {note}")
    return command, build_settings(kind, values, program)


def _type_flags(command: str, states: str, given: Sequence[str]) -> list[str]:
    """speculators trains in its --hidden-states-dtype. To `plan`, as to `run`, it is the store's type."""
    if command == "plan":
        return ["--hidden-states-dtype", states]
    return [] if any(word.partition("=")[0] == "--dtype" for word in given) else ["--dtype", states]


def from_keywords(kind: type[S], config: str | Path | None, keywords: dict[str, Any]) -> S:
    job = next((f"jaxdraft {name}" for name, each in COMMANDS.items() if each is kind), "This function")
    return build_settings(kind, read_keywords(kind, config, keywords, COMMANDS.values()), job)
