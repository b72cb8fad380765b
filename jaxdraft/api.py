"""The commands as Python functions.

Each takes its command's flags as keywords, with underscores, over an optional `config`: a YAML file or the
name of a bundled one. Bad input raises `UserError`. JAX loads at the first call.
"""

from pathlib import Path
from typing import Any

from jaxdraft.cli.main import COMMANDS, load_command
from jaxdraft.config.parse import build_settings, read_keywords

Config = str | Path | None


def run_pipeline(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft run`. Returns the drafter's folder, or with `stop_after` that of the last stage."""
    return load_command("run").run(_checked("run", config, settings))


def prepare_data(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft prepare`. Returns the folder of the prepared data."""
    checked = _checked("prepare", config, settings)
    load_command("prepare").prepare(checked)
    return checked.save_path


def extract_features(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft extract`. Returns the folder of the feature store."""
    checked = _checked("extract", config, settings)
    load_command("extract").extract(checked)
    return checked.save_path


def plan_training(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft plan`. Returns what `--json` prints."""
    figures, _ = load_command("plan").plan(_checked("plan", config, settings))
    return figures


def scale_batch(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft bst`. Returns what `--json` prints."""
    return load_command("bst").bst(_checked("bst", config, settings))


def train_drafter(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft train`. Returns the run's folder."""
    checked = _checked("train", config, settings)
    load_command("train").train(checked)
    return checked.save_path


def export_drafter(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft export`. Returns the drafter's folder."""
    checked = _checked("export", config, settings)
    load_command("export").export(checked)
    return checked.save_path


def evaluate_drafter(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft eval`. Returns what `--json` prints."""
    figures, _ = load_command("eval").evaluate(_checked("eval", config, settings))
    return figures


def write_report(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft report`. Returns the path of report.html."""
    return load_command("report").report(_checked("report", config, settings))


def _checked(command: str, config: Config, keywords: dict[str, Any]) -> Any:
    kind = COMMANDS[command]
    values = read_keywords(kind, config, keywords, COMMANDS.values())
    return build_settings(kind, values, f"jaxdraft {command}")
