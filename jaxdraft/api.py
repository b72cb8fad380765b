"""The commands as Python functions, and two building blocks for JAX programs.

Each command's function takes its flags as keywords, with underscores, over an optional `config`: a YAML file
or the name of a bundled one. Bad input raises `UserError`. JAX loads at the first call.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxdraft.config.arguments import from_keywords
from jaxdraft.config.commands import (
    EvalSettings,
    ExportSettings,
    ExtractSettings,
    PlanSettings,
    PrepareSettings,
    ReportSettings,
    RunSettings,
)
from jaxdraft.config.training import BstSettings, RowsSettings, TrainSettings

if TYPE_CHECKING:
    import grain
    from flax import nnx

Config = str | Path | None


def run_pipeline(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft run`. Returns the drafter's folder, or with `stop_after` that of the last stage."""
    from jaxdraft.pipeline.run import run

    return run(from_keywords(RunSettings, config, settings))


def prepare_data(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft prepare`. Returns the folder of the prepared data."""
    from jaxdraft.jobs.prepare import prepare

    prepare(checked := from_keywords(PrepareSettings, config, settings))
    return checked.save_path


def extract_features(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft extract`. Returns the folder of the feature store."""
    from jaxdraft.jobs.extract import extract

    extract(checked := from_keywords(ExtractSettings, config, settings))
    return checked.save_path


def plan_training(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft plan`. Returns what `--json` prints."""
    from jaxdraft.pipeline.plan import plan

    return plan(from_keywords(PlanSettings, config, settings)).figures


def scale_batch(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft bst`. Returns what `--json` prints."""
    from jaxdraft.train.bst import bst

    return bst(from_keywords(BstSettings, config, settings)).figures


def train_drafter(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft train`. Returns the run's folder. `loss_fn` may be a function, and `optimizer` Optax's."""
    from jaxdraft.jobs.train import train

    return train(from_keywords(TrainSettings, config, settings))


def export_drafter(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft export`. Returns the drafter's folder."""
    from jaxdraft.jobs.export import export

    return export(from_keywords(ExportSettings, config, settings))


def evaluate_drafter(config: Config = None, **settings: Any) -> dict[str, Any]:
    """`jaxdraft eval`. Returns what `--json` prints."""
    from jaxdraft.jobs.evaluate import evaluate

    return evaluate(from_keywords(EvalSettings, config, settings)).figures


def write_report(config: Config = None, **settings: Any) -> Path:
    """`jaxdraft report`. Returns the path of report.html."""
    from jaxdraft.report.page import report

    return report(from_keywords(ReportSettings, config, settings))


def load_drafter(
    path: str | Path, target: str | Path | None = None, *, step: int | str = "last"
) -> "nnx.Module":
    """The Flax module of a run, an export or a published drafter. `target` defaults to the recorded one."""
    from jaxdraft.train.drafters import open_drafter

    return open_drafter(path, None if target is None else str(target), str(step)).module()


def open_rows(data_path: str | Path, total_seq_len: int = 8192, **settings: Any) -> "grain.MapDataset":
    """One epoch of packed rows from a feature store or a dump, each a dictionary of NumPy arrays."""
    from jaxdraft.jobs.train import rows

    return rows(
        from_keywords(RowsSettings, None, settings | {"data_path": data_path, "total_seq_len": total_seq_len})
    )
