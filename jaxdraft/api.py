"""The table of commands, their Python functions, and two building blocks for JAX programs.

Each command's function takes its flags as keywords, with underscores, over an optional `config`: a YAML file
or the name of a bundled one. Bad input raises `UserError`. JAX loads at the first call.
"""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxdraft.config import commands, parse, speedup, training
from jaxdraft.config.fields import S, Settings

if TYPE_CHECKING:
    import grain
    from flax import nnx

Config = str | Path | None


@dataclass(frozen=True)
class Command:
    settings: type[Settings]
    job: str  # MODULE:FUNCTION. It is imported only when it runs, which keeps `--help` quick.
    on_cpu: bool = False  # The command line keeps it off the GPUs, which may be absent or busy with the run.

    def run(self, settings: Settings, *arguments: Any) -> Any:
        return pkgutil.resolve_name(self.job)(settings, *arguments)


COMMANDS = {
    "run": Command(commands.RunSettings, "jaxdraft.pipeline.run:run"),
    "prepare": Command(commands.PrepareSettings, "jaxdraft.jobs.prepare:prepare"),
    "extract": Command(commands.ExtractSettings, "jaxdraft.jobs.extract:extract"),
    "inspect": Command(commands.InspectSettings, "jaxdraft.jobs.inspect:show"),
    "plan": Command(commands.PlanSettings, "jaxdraft.pipeline.plan:plan", on_cpu=True),
    "train": Command(training.TrainSettings, "jaxdraft.train.trainer:train"),
    "bst": Command(training.BstSettings, "jaxdraft.train.bst:bst"),
    "export": Command(commands.ExportSettings, "jaxdraft.jobs.export:export", on_cpu=True),
    "eval": Command(commands.EvalSettings, "jaxdraft.jobs.evaluate:evaluate"),
    "report": Command(commands.ReportSettings, "jaxdraft.jobs.report:report", on_cpu=True),
    "speedup": Command(speedup.SpeedupSettings, "jaxdraft.jobs.speedup:speedup"),
    "gpu-check": Command(commands.GpuCheckSettings, "jaxdraft.gpu_check.check:gpu_check"),
}
PROGRAMS = {command.settings: f"jaxdraft {name}" for name, command in COMMANDS.items()}
ALL_SETTINGS = list(PROGRAMS)


def run_pipeline(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft run`. Returns the drafter's folder, or with `stop_after` that of the last stage."""
    return _call("run", config, settings)


def prepare_data(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft prepare`. Returns the folder of the prepared data."""
    checked = from_keywords(commands.PrepareSettings, config, settings)
    COMMANDS["prepare"].run(checked)
    return checked.save_path


def extract_features(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft extract`. Returns the folder of the feature store."""
    checked = from_keywords(commands.ExtractSettings, config, settings)
    COMMANDS["extract"].run(checked)
    return checked.save_path


def plan_training(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft plan`. Returns what `--json` prints."""
    return _call("plan", config, settings).figures


def scale_batch(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft bst`. Returns what `--json` prints."""
    return _call("bst", config, settings).figures


def train_drafter(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft train`. Returns the run's folder. `loss_fn` may be a function, and `optimizer` Optax's."""
    return _call("train", config, settings)


def export_drafter(config: "Config | nnx.Module" = None, **settings: Any) -> Path:
    """`jaxdraft export`. Returns the drafter's folder. A module from `load_drafter` may be the `checkpoint`,
    or the first argument."""
    if not callable(config):
        return _call("export", config, settings)
    return export_drafter(checkpoint=config, **settings)


def evaluate_drafter(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft eval`. Returns what `--json` prints."""
    return _call("eval", config, settings).figures


def measure_speedup(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft speedup`. Returns what `--json` prints."""
    return _call("speedup", config, settings).figures


def write_report(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft report`. Returns the path of the page."""
    return Path(_call("report", config, settings).figures["report"])


def compare_runs(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft report`. Returns what `--json` prints."""
    return _call("report", config, settings | {"json": True}).figures


def load_drafter(
    path: str | Path, target: str | Path | None = None, *, step: int | str = "auto"
) -> "nnx.Module":
    """The Flax module of a run, an export or a published drafter. `target` defaults to the recorded one."""
    from jaxdraft.train.modules import load_module

    return load_module(path, None if target is None else str(target), str(step))


def open_rows(data_path: str | Path, total_seq_len: int = 8192, **settings: Any) -> "grain.MapDataset":
    """One epoch of packed rows from a feature store or a dump, each a dictionary of NumPy arrays."""
    from jaxdraft.train.loader import open_rows as rows

    given = settings | {"data_path": data_path, "total_seq_len": total_seq_len}
    return rows(from_keywords(training.RowsSettings, None, given))


def from_keywords(kind: type[S], config: Config, keywords: dict[str, Any]) -> S:
    values = parse.read_keywords(kind, config, keywords, ALL_SETTINGS)
    return parse.build_settings(kind, values, PROGRAMS.get(kind, "This function"))


def _call(name: str, config: Config, keywords: dict[str, Any]) -> Any:
    return COMMANDS[name].run(from_keywords(COMMANDS[name].settings, config, keywords))
