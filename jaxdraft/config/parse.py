"""From flags or keywords, a YAML file and what a folder has recorded to a command's settings."""

import dataclasses
import difflib
import functools
import json
import typing
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from jaxdraft import console, files
from jaxdraft.config.drafter import BlockLossSettings, HeadSettings
from jaxdraft.config.fields import Custom, S, Settings, Unconfirmed, checked, flag, without_none
from jaxdraft.config.target import GREEDY
from jaxdraft.config.training import WARMUP_RATIO, ApproximationSettings, OptimizerSettings
from jaxdraft.errors import DamagedFile, UserError

Values = dict[str, Any]
Kinds = Sequence[type[Settings]]

SETTINGS, TRAINING = "config.yaml", "training"

# These decide what the optimizer's state holds, so a continued run must keep them.
STATE_SETTINGS = ("train_lm_head", "optimizer", "scion_constrained")
# A run that changed one of these would not be the same run: its rows or its state would mean something else.
FIXED_SETTINGS = (
    *("seed", "total_seq_len", "batch_size", "ttt_steps", "train_data_ratio", "max_validation_tokens"),
    *STATE_SETTINGS,
)
# These change the drafter too, but a run that has steps left may go on with others.
RECIPE = (
    *("loss_fn", "ttt_step_loss_decay", "noise_std", "tokens_per_step", "rows_per_step", "stages", "dtype"),
    *(
        field.name
        for kind in (OptimizerSettings, ApproximationSettings, BlockLossSettings)
        for field in dataclasses.fields(kind)
    ),
)
# A continued run has a batch and a schedule of its own, and may be on other GPUs.
_NOT_INHERITED = (
    *("lr", "tokens_per_step", "rows_per_step", "stages", "scheduler_total_steps", "scheduler_warmup_steps"),
    *("dtype", "matmul_dtype", "reduce_dtype"),
)
_BATCH = ("tokens_per_step", "rows_per_step")
# A starting drafter's own beat a bundled config's.
_SHAPE = {"target_layer_ids", *(field.name for field in dataclasses.fields(HeadSettings))} - {"train_lm_head"}
# These tell one job from another, so a folder's record never replaces a bundled config's.
_IDENTITY = ("target", "target_layer_ids", "speculator_type", "draft_arch", "data_path", "save_path")


def resolve(kind: type[Settings], config: str | Path | None, given: Values, others: Kinds) -> Values:
    """The rule of precedence: a flag, the user's file, the folder's record, a bundled config, the default.

    Releases change the last two, and work that has begun cannot follow them. One file serves every command,
    so keys that belong to `others` are allowed in it.
    """
    configured = {} if config is None else _read_config(kind, config, given, others)
    is_bundled = config is not None and not Path(config).expanduser().is_file()
    bundled, users_file = (configured, {}) if is_bundled else ({}, configured)
    chosen, names = configured | given, by_spelling([kind])
    folder, base = _folder(chosen.get("save_path")), _folder(chosen.get("continue_from"))
    if chosen.get("from_pretrained") or base:
        bundled = {name: value for name, value in bundled.items() if name not in _SHAPE}

    inherited: Values = {}
    recorded: Values = {}
    if "max_new_tokens" in names:
        recorded |= _kept_by_data(_data_record(folder) or _data_record(base), chosen, bundled)
    if base:
        own = recorded_settings(folder) if folder else {}
        inherited = _inherited(own or recorded_settings(base), chosen)
    elif folder and "continue_from" in names:
        recorded |= _kept_by_run(folder, bundled)
    if "data_path" in given:  # A bundled count is of the config's own data, and would cut the user's.
        bundled.pop("max_samples", None)

    for name in ("max_samples", "max_new_tokens", "max_validation_tokens"):
        kept = None if name in users_file | given else recorded.get(name)
        if kept is not None and kept != bundled.get(name, names[name].default):
            console.note(f"The data was begun with {flag(name)} {kept}, and keeps it.")
    return inherited | bundled | recorded | users_file | given


def read_keywords(kind: type[Settings], config: str | Path | None, keywords: Values, others: Kinds) -> Values:
    """Like `resolve`, for the keyword arguments of a Python call."""
    fields, given = by_spelling([kind]), {}
    for key, value in keywords.items():
        if key not in fields:
            raise UserError(f"There is no setting {key} for this job.{suggestion(key, fields)}")
        if fields[key].name in given:
            raise UserError(f"{fields[key].name} is set twice. Keep one.")
        given[fields[key].name] = _from_python(fields[key], value)
    return resolve(kind, config, given, others)


def build_settings(kind: type[S], values: Values, program: str) -> S:
    required = [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
    if missing := [flag(name) for name in required if name not in values]:
        raise UserError(f"{program} needs {' and '.join(missing)}. Give flags, or a --config.")
    return kind(**values)


def recorded_settings(run: Path) -> Values:
    """Those of its last start, or none if the folder holds no run. Format version 1 has them only as YAML."""
    folder = _training(run)
    with suppress(DamagedFile, KeyError):
        manifest = files.verified(files.read_json(folder / files.MANIFEST), folder / files.MANIFEST)
        return manifest["settings"] | manifest["recipe"]
    return {name: value for name, value in _written(folder).items() if name in (*FIXED_SETTINGS, *RECIPE)}


def recipe_changes(before: Values, now: Values) -> list[str]:
    names = [name for name in RECIPE if name in before]
    recipes = map(_with_default_warmup, (before, now))
    return files.differences(*({flag(name): recipe[name] for name in names} for recipe in recipes))


def by_spelling(kinds: Kinds) -> dict[str, dataclasses.Field]:
    """The fields by every accepted name. One command's alias gives way to another's name."""
    fields = [field for kind in kinds for field in dataclasses.fields(kind)]
    aliased = {alias: field for field in fields for alias in field.metadata["aliases"]}
    return aliased | {field.name: field for field in fields}


def suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _kept_by_data(record: Values, chosen: Values, bundled: Values) -> Values:
    if not record:
        return {}
    sizes = ["max_new_tokens", *(bundled.keys() & {"max_samples"})]
    kept = {name: record[name] for name in sizes if name in record}
    if chosen.get("generation_config"):
        return kept
    # Earlier releases read no generation_config.json, so what the data did without stays off.
    return kept | {name: value for name, value in vars(GREEDY).items() if record.get(name, value) == value}


def _kept_by_run(folder: Path, bundled: Values) -> Values:
    record: Values = {}
    with suppress(DamagedFile):  # The next start repairs it, or says that it cannot.
        record = recorded_settings(folder)
        record = _written(_training(folder)) | record
    # Earlier releases chose the validation set's size from --max-store-gib.
    names = ["max_validation_tokens", *(name for name in bundled if name not in _IDENTITY)]
    return {name: record[name] for name in names if name in record and record[name] != "custom"}


def _inherited(record: Values, chosen: Values) -> Values:
    """What --continue-from takes from its run, in place of the defaults."""
    record = _with_default_warmup(record)
    inherited = {n: value for n, value in record.items() if n not in _NOT_INHERITED and value != "custom"}
    if record.get("lr") == 0:
        inherited["lr"] = 0
    if chosen.get("keep_batch"):
        kept = ("lr",) if chosen.keys() & set(_BATCH) else ("lr", *_BATCH)
        inherited |= {name: record[name] for name in kept if name in record}
    return inherited


def _with_default_warmup(record: Values) -> Values:
    """Earlier releases recorded the default as its number, which they ignored with --scheduler-type none."""
    is_default = record.get("scheduler_warmup_ratio") == WARMUP_RATIO
    return record | {"scheduler_warmup_ratio": None} if is_default else record


def _data_record(folder: Path | None) -> Values:
    """Of a prepared folder, or of a job's first. A start that stored no shard binds the user to nothing."""
    for path in (folder, *sorted(folder.glob("prepared*"))) if folder else ():
        with suppress(DamagedFile):
            found = files.read_json(path / files.MANIFEST)
            if "max_new_tokens" in found and any(path.glob("shard-*")):
                return found
    return {}


def _folder(value: object) -> Path | None:
    return Path(value).expanduser() if value and isinstance(value, str | Path) else None


def _training(run: Path) -> Path:
    return run / TRAINING if (run / TRAINING).is_dir() else run


def _written(folder: Path) -> Values:
    if not (path := folder / SETTINGS).is_file():
        return {}
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        raise DamagedFile(path, "it is not the YAML that the run wrote") from None


def _from_python(field: dataclasses.Field, value: Any) -> Any:
    if field.metadata["json"] and isinstance(value, dict | list):
        try:
            return json.dumps(value)
        except (TypeError, ValueError) as error:
            raise UserError(f"{field.name} must hold only what JSON can: {error}.") from None
    if field.name == "loss_fn" and callable(value):
        return Custom(functools.partial(value))  # Like `Custom`, it equals no earlier one.
    if field.name == "checkpoint" and callable(value):
        return Custom(value)
    return Custom(value) if field.name == "optimizer" and hasattr(value, "init") else value


def _read_config(kind: type[Settings], config: str | Path, given: Values, others: Kinds) -> Values:
    """The file's values for this command."""
    own = {field.name: field for field in dataclasses.fields(kind)}
    stored = _checked_entries(_find_config(str(config)), [*others, kind])
    values = {key: _one_value(own[key], value, key in given) for key, value in stored.items() if key in own}
    drafters = given.keys() & {"from_pretrained", "drafter", "baseline", "checkpoint"}
    if values.get("target_layer_ids") and any(given[name] != values.get(name) for name in drafters):
        values["target_layer_ids"] = Unconfirmed(values["target_layer_ids"])
    return values


def _one_value(field: dataclasses.Field, stored: Any, overridden: bool) -> Any:
    """A file may list several inputs, which a command that reads one cannot take."""
    if not isinstance(stored, tuple) or typing.get_origin(without_none(field.type)) is tuple or overridden:
        return stored
    if len(stored) > 1:
        raise UserError(
            f"The config file lists {len(stored)} values of {field.name}, and this command takes one. "
            f"Name it with {flag(field.name)}."
        )
    return stored[0] if stored else None


def _find_config(name: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    bundled = {config.stem: config for config in sorted(files.CONFIGS.glob("*.yaml"))}
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    if stem not in bundled:
        raise UserError(f"There is no config file {name}. The bundled ones are {', '.join(bundled)}.")
    return bundled[stem]


def _checked_entries(path: Path, kinds: Kinds) -> Values:
    lists = {
        field.name: field for kind in kinds for field in dataclasses.fields(kind) if field.metadata["adds"]
    }
    fields = by_spelling(kinds)
    values: Values = {}
    for line, key, value in _entries(path):
        field, label = fields.get(key.replace("-", "_")), f"{path}, line {line}"
        if field is None:
            raise UserError(f"{label}: there is no setting {key}.{suggestion(key, fields)}")
        if field.name in values:
            raise UserError(f"{label}: {field.name} is set twice. Keep one.")
        if isinstance(value, list) and not field.metadata["adds"]:
            field = lists.get(field.name, field)
        values[field.name] = checked(field, value, f"{label}: {key}")
    return values


class _Loader(yaml.SafeLoader):
    """Leaves numbers and dates as text for the setting's type to read: to YAML, 010 is 8 and 10:12 is 612."""


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _entries(path: Path) -> list[tuple[int, str, Any]]:
    """Walks the nodes, because a loaded mapping has lost its line numbers and repeated keys."""
    try:
        loader = _Loader(path.read_bytes())
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} must hold `key: value` lines.")
        return [
            (key.start_mark.line + 1, str(key.value), loader.construct_object(value, deep=True))
            for key, value in root.value
        ]
    except yaml.MarkedYAMLError as error:  # Its own text quotes part of a line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
