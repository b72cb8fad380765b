"""Reading a run's files for a report. A damaged part is named and left out, and the rest is still shown."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, TypeAdapter

from jaxdraft import console, files
from jaxdraft.errors import DamagedFile
from jaxdraft.runs.logs import METRICS, Record, read_metrics
from jaxdraft.runs.results import Score

_OF_A_STEP = ("tokens", "step_seconds", "tokens_per_second", "fill", "data_wait_share", "peak_memory_gib")
_VALIDATION = "validation_"

_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_adapter = functools.cache(TypeAdapter)  # A run has a line of metrics for each step.


# What a report needs of each kind of record. A record may hold more.
@dataclass
class _Estimate:
    acceptance_length: _Number
    num_drafts: Annotated[int, Field(strict=True, gt=0)]
    interval: tuple[_Number, _Number] | None


@dataclass
class _Acceptance(_Estimate):
    accepted_per_position: Annotated[list[_Number], Field(min_length=1)]
    by_context_length: dict[str, _Estimate]
    by_category: dict[str, _Estimate]


@dataclass
class _Validation(_Acceptance):
    exact: bool
    teacher_agreement: _Number


@dataclass
class _Line:
    step: Annotated[int, Field(strict=True, ge=0)]
    loss: _Number | None = None  # A loss that was not finite is stored as null.
    validation_loss: _Number | None = None
    lr: _Number | None = None


def sound_metrics(run: Path) -> list[Record]:
    records = []
    for record in read_metrics(run):
        if _is_sound(record):
            records.append(record)
        else:
            console.warn(f"{run / METRICS} has a damaged line for step {record['step']}, which is left out")
    return records


def validations_in(metrics: list[Record]) -> list[Record]:
    """Those that have acceptance figures, under the names that `eval` gives them."""
    return [
        {key.removeprefix(_VALIDATION): value for key, value in record.items()}
        for record in metrics
        if f"{_VALIDATION}acceptance_length" in record
    ]


def validation_of(score: Score | None, validations: list[Record]) -> Record | None:
    """Or else the last, as for a run of an earlier release, which has no scores."""
    at_its_step = [found for found in validations if score and found["step"] == score.step]
    return next(reversed(at_its_step or validations), None)


def sets_in(validation: Record | None) -> dict[str, Record]:
    """The validation sets that have acceptance figures, by name."""
    sets = validation.get("sets") if validation else None
    named = sets.items() if isinstance(sets, dict) else ()
    return {name: figures for name, figures in named if _is_a(_Acceptance, figures)}


def read_settings(path: Path) -> Record:
    try:
        return dict(yaml.safe_load(path.read_bytes())) if path.exists() else {}
    except (yaml.YAMLError, TypeError, ValueError):
        console.warn(f"{path} does not hold settings as YAML. The report leaves them out.")
        return {}


def read_evaluation(path: Path) -> Record:
    return read_json(path, _Acceptance)


def read_shares(path: Path) -> Record:
    return read_json(path, dict[str, _Number])


def read_json(path: Path, kind: Any = dict) -> Record:
    """Empty if the file is absent or damaged."""
    try:
        if not path.exists():
            return {}
        if _is_a(kind, figures := files.read_json(path)):
            return figures
        raise DamagedFile(path, "it lacks some of its figures")
    except DamagedFile as error:
        console.warn(f"{error} The report leaves it out.")
        return {}


def _is_sound(record: Record) -> bool:
    if not _is_a(_Line, record):
        return False
    if not record.keys().isdisjoint(_OF_A_STEP):
        return "loss" in record and _is_a(list[_Number], [record.get(key) for key in _OF_A_STEP])
    if validations := validations_in([record]):
        return _is_a(list[_Validation], validations)
    return f"{_VALIDATION}accepted_per_position" not in record


def _is_a(kind: Any, value: Any) -> bool:
    return _adapter(kind).validator.isinstance_python(value)
