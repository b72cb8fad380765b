"""The files of a run's folder, and of the folder of `jaxdraft run`, which holds a run among other things.

What a finished run records of its tokens, batch and learning rate, for the BST rule.
"""

import dataclasses
from pathlib import Path
from typing import Any

from jaxdraft import files
from jaxdraft.config import parse
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.optim.schedule import Budget

RUN = files.Format("training run", 2)
PIPELINE = files.Format("pipeline", 2)

CHECKPOINTS, SCORES, PROFILE, ROTATIONS = "checkpoints", "validations", "profile", "turns"
SETTINGS, VERSIONS, BUDGET = parse.SETTINGS, "versions.json", "budget.json"
SAMPLES = "samples.safetensors"
TRAINING, DRAFTER, EVALUATION, REPORT = parse.TRAINING, "drafter", "evaluation.json", "report.html"


def training_folder(folder: Path) -> Path:
    return folder / TRAINING if PIPELINE.holds(folder) else folder


def record_budget(run: Path, budget: Budget, continued: Path | None, warm_start: bool) -> None:
    """The tokens include those of the run that this one `continued`."""
    tokens = budget.tokens + (read_budget(continued)["tokens"] if continued else 0)
    record = dataclasses.asdict(budget) | {"tokens": tokens, "warm_start": warm_start}
    files.write_json(run / BUDGET, files.with_checksum(record))


def read_budget(run: Path) -> dict[str, Any]:
    folder = training_folder(run)
    version, path = RUN.read(folder)["version"], folder / BUDGET
    if not path.is_file():
        raise UserError(f"{run} has not finished. Run its command again first.")
    try:
        return files.verified(files.read_json(path), path, required=version > 1)
    except DamagedFile as error:
        raise UserError(f"{error} Run the command of {run} again to repair it.") from None
