"""The settings that a run records of itself, and those that a later command takes from them.

The settings that a command takes from prepared data that it goes on with.

Releases change defaults and bundled configs, and stored replies cannot follow them.

From a command line and a YAML file to settings. Flag beats `--config` beats default.
"""

import argparse
import dataclasses
import difflib
import functools
import inspect
import json
import typing
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, Literal, NoReturn

import yaml

from jaxdraft import console, files
from jaxdraft.config.drafter import BlockLossSettings
from jaxdraft.config.fields import Custom, S, Settings, Unconfirmed, checked, flag, without_none
from jaxdraft.config.target import GREEDY
from jaxdraft.config.training import ApproximationSettings, OptimizerSettings
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.files import CONFIGS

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
        for field in fields(kind)
    ),
)
# A continued run has a batch and a schedule of its own, and may be on other cards.
_NOT_INHERITED = (
    *("lr", "tokens_per_step", "rows_per_step", "stages", "scheduler_total_steps", "scheduler_warmup_steps"),
    *("dtype", "matmul_dtype", "reduce_dtype"),
)
_BATCH = ("tokens_per_step", "rows_per_step")
# Releases tune these in the bundled configs. A run that has begun keeps its own.
_TUNED = (
    *("rows_per_step", "lr", "muon_momentum", "epochs", "ttt_steps", "ttt_step_loss_decay", "ttt_keep"),
    *("noise_std", "total_seq_len", "train_data_ratio", "draft_vocab_size", "max_anchors"),
    *("intermediate_size", "num_attention_heads", "muon_weight_decay"),
    *("intermediate_size", "num_attention_heads", "muon_weight_decay"),
)


def recorded_settings(run: Path) -> dict[str, Any]:
    """Those of its last start, or none if the folder holds no run. Format version 1 has them only as YAML."""
    folder = _training(run)
    with suppress(DamagedFile, KeyError):
        manifest = files.verified(files.read_json(folder / files.MANIFEST), folder / files.MANIFEST)
        return manifest["settings"] | manifest["recipe"]
    return {name: value for name, value in _written(folder).items() if name in (*FIXED_SETTINGS, *RECIPE)}


def recipe_changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    names = [name for name in RECIPE if name in before]
    return files.differences(*({flag(name): recipe[name] for name in names} for recipe in (before, now)))


def _training(run: Path) -> Path:
    return run / TRAINING if (run / TRAINING).is_dir() else run


def _written(folder: Path) -> dict[str, Any]:
    if not (path := folder / SETTINGS).is_file():
        return {}
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        raise DamagedFile(path, "it is not the YAML that the run wrote") from None


def with_recorded(stored: dict[str, Any], given: dict[str, Any], bundled: bool) -> dict[str, Any]:
    """A flag beats a config file, which beats the run that is continued."""
    values, inherited = stored | given, {}
    base, folder = values.get("continue_from"), values.get("save_path")
    own = _recorded(folder) if base or bundled else {}
    if base:
        theirs = own or _recorded(base)
        inherited = {n: value for n, value in theirs.items() if n not in _NOT_INHERITED and value != "custom"}
        if theirs.get("lr") == 0:
            inherited["lr"] = 0
        if values.get("keep_batch"):
            kept = ("lr",) if values.keys() & set(_BATCH) else ("lr", *_BATCH)
            inherited |= {name: theirs[name] for name in kept if name in theirs}
    elif own and folder:
        with suppress(DamagedFile):  # The next start writes it again.
            own = _written(_training(Path(folder).expanduser())) | own
        stored = stored | {name: own[name] for name in _TUNED if name in own and name in stored}
    return inherited | stored | given


def _recorded(folder: object) -> dict[str, Any]:
    return recorded_settings(Path(folder).expanduser()) if isinstance(folder, str | Path) else {}


_EARLIER_LENGTH = {"max_new_tokens": 512}
_SIZES = ("max_samples", "max_new_tokens")


def with_prepared(stored: dict[str, Any], given: dict[str, Any], bundled: bool) -> dict[str, Any]:
    """`stored`, a config file's values, with what the data was begun with in place of a newer default."""
    values = stored | given
    record = _record(values.get("save_path")) or _record(values.get("continue_from"))
    sizes = {name: record[name] for name in _SIZES if bundled and name in stored and name in record}
    if bundled and "data_path" in given:  # The config's count is of its own data, and would cut the user's.
        stored = {name: value for name, value in stored.items() if name != "max_samples"}
    defaults = _EARLIER_LENGTH | ({} if values.get("generation_config") else vars(GREEDY))
    earlier = {name: value for name, value in defaults.items() if record and record.get(name, value) == value}
    kept = earlier | stored | sizes
    for name in _SIZES:
        if name not in given and kept.get(name) not in (None, stored.get(name)):
            console.note(f"The data was begun with {flag(name)} {kept[name]}, and keeps it.")
    return kept


def _record(folder: object) -> dict[str, Any]:
    """Of a prepared folder, or of a run's first. A start that stored no shard binds the user to nothing."""
    if isinstance(folder, str | Path):
        for path in (Path(folder).expanduser() / name for name in ("", "prepared")):
            with suppress(DamagedFile):
                found = files.read_json(path / files.MANIFEST)
                if "max_new_tokens" in found and any(path.glob("shard-*")):
                    return found
    return {}


# Whoever gives one of these twice means both, and not the last.
_FILES = ("data_path", "prompts")
_ONCE = (*_FILES, "subset", "split", "config")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


class _Store(argparse.Action):
    """For a list or a name. Unlike with a number or a choice, a second may be meant as an addition."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if (earlier := getattr(namespace, self.dest, values)) != values:
            first, second = (each if isinstance(each, str) else " ".join(each) for each in (earlier, values))
            twice = f"{flag(self.dest)} is given twice, as {first} and as {second}"
            if self.dest in _ONCE:
                hint = "To read several files, put them in one folder" if self.dest in _FILES else "Keep one"
                raise UserError(f"{twice}, and takes one value. {hint}.")
            console.warn(f"{twice}; only the last counts")
        setattr(namespace, self.dest, values)


class _Add(argparse.Action):
    """The same paths again add nothing, but the same number again is another input's."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, [])
        if earlier != values or not self.dest.endswith("_path"):
            setattr(namespace, self.dest, [*earlier, *values])


def build_parser(kind: type[Settings], program: str) -> Parser:
    parser = Parser(program, description=kind.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.usage = "%(prog)s [--config FILE] [flags]"
    parser.add_argument(
        "--config", action=_Store, help="A YAML file of these settings, or the name of a bundled one."
    )
    group_named = functools.cache(parser.add_argument_group)
    for field in dataclasses.fields(kind):
        names, text = map(flag, (field.name, *field.metadata["aliases"])), help_of(field).replace("%", "%%")
        group_named(group_of(kind, field)).add_argument(*names, dest=field.name, help=text, **_syntax(field))
    return parser


def group_of(kind: type[Settings], field: dataclasses.Field) -> str:
    owner = next(base for base in kind.__mro__ if field.name in inspect.get_annotations(base))
    return owner.__name__.removesuffix("Settings").lower()


def help_of(field: dataclasses.Field) -> str:
    text = field.metadata["help"]
    if field.default is MISSING:
        return f"{text} Required."
    return text if field.default in (None, ()) else f"{text} Default: {field.default}."


def _syntax(field: dataclasses.Field) -> dict[str, Any]:
    kind = without_none(field.type)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(kind) is Literal:
        return {"metavar": "|".join(typing.get_args(kind))}
    if typing.get_origin(kind) is tuple:
        return {"nargs": "+", "metavar": "VALUE", "action": _Add if field.metadata["adds"] else _Store}
    return {"metavar": kind.__name__.upper(), "action": "store" if kind in (int, float) else _Store}


def read_values(
    kind: type[Settings], arguments: Sequence[str], program: str, others: Iterable[type[Settings]]
) -> dict[str, Any]:
    """One file serves every command, so keys that belong to `others` are allowed in it."""
    namespace, unknown = build_parser(kind, program).parse_known_args(arguments)
    if unknown:
        name = unknown[0].split("=")[0]
        raise UserError(f"{program} has no flag {name}.{_suggestion(name, map(flag, _fields([kind])))}")
    flags = vars(namespace)
    return _over_config(kind, flags.pop("config", None), flags, others)


def read_keywords(
    kind: type[Settings],
    config: str | Path | None,
    keywords: dict[str, Any],
    others: Iterable[type[Settings]],
) -> dict[str, Any]:
    """Like `read_values`, for the keyword arguments of a Python call."""
    fields, given = _fields([kind]), {}
    for key, value in keywords.items():
        if key not in fields:
            raise UserError(f"There is no setting {key} for this job.{_suggestion(key, fields)}")
        if fields[key].name in given:
            raise UserError(f"{fields[key].name} is set twice. Keep one.")
        given[fields[key].name] = _from_python(fields[key], value)
    return _over_config(kind, config, given, others)


def _from_python(field: dataclasses.Field, value: Any) -> Any:
    if field.metadata["json"] and isinstance(value, dict | list):
        try:
            return json.dumps(value)
        except (TypeError, ValueError) as error:
            raise UserError(f"{field.name} must hold only what JSON can: {error}.") from None
    if field.name == "loss_fn" and callable(value):
        return Custom(functools.partial(value))  # Like `Custom`, it equals no earlier one.
    return Custom(value) if field.name == "optimizer" and hasattr(value, "init") else value


def _over_config(
    kind: type[Settings], config: str | Path | None, given: dict[str, Any], others: Iterable[type[Settings]]
) -> dict[str, Any]:
    own = {field.name: field for field in dataclasses.fields(kind)}
    stored: dict[str, Any] = {}
    bundled = config is not None and not Path(config).expanduser().is_file()
    if config is not None:
        stored = read_config(find_config(str(config)), [*others, kind])
        stored = {key: _for(own[key], value, key in given) for key, value in stored.items() if key in own}
    drafters = given.keys() & {"from_pretrained", "drafter", "baseline", "checkpoint"}
    if stored.get("target_layer_ids") and any(given[name] != stored.get(name) for name in drafters):
        stored["target_layer_ids"] = Unconfirmed(stored["target_layer_ids"])
    if "max_new_tokens" in own:
        stored = with_prepared(stored, given, bundled)
    if "continue_from" not in own:
        return stored | given
    return with_recorded(stored, given, bundled)


def _for(field: dataclasses.Field, stored: Any, overridden: bool) -> Any:
    """A file may list several inputs, which a command that reads one cannot take."""
    if not isinstance(stored, tuple) or typing.get_origin(without_none(field.type)) is tuple or overridden:
        return stored
    if len(stored) > 1:
        raise UserError(
            f"The config file lists {len(stored)} values of {field.name}, and this command takes one. "
            f"Name it with {flag(field.name)}."
        )
    return stored[0] if stored else None


def build_settings(kind: type[S], values: dict[str, Any], program: str) -> S:
    required = [field.name for field in dataclasses.fields(kind) if field.default is MISSING]
    if missing := [flag(name) for name in required if name not in values]:
        raise UserError(f"{program} needs {' and '.join(missing)}. Give flags, or a --config.")
    return kind(**values)


def find_config(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    bundled = {config.stem: config for config in sorted(CONFIGS.glob("*.yaml"))}
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    if stem not in bundled:
        raise UserError(f"There is no config file {name}. The bundled ones are {', '.join(bundled)}.")
    return bundled[stem]


def read_config(path: Path, kinds: Iterable[type[Settings]]) -> dict[str, Any]:
    kinds = list(kinds)
    lists = {
        field.name: field for kind in kinds for field in dataclasses.fields(kind) if field.metadata["adds"]
    }
    fields = _fields(kinds)
    values: dict[str, Any] = {}
    for line, key, value in _entries(path):
        field, place = fields.get(key.replace("-", "_")), f"{path}, line {line}"
        if field is None:
            raise UserError(f"{place}: there is no setting {key}.{_suggestion(key, fields)}")
        if field.name in values:
            raise UserError(f"{place}: {field.name} is set twice. Keep one.")
        if isinstance(value, list) and not field.metadata["adds"]:
            field = lists.get(field.name, field)
        values[field.name] = checked(field, value, f"{place}: {key}")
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


def _fields(kinds: Iterable[type[Settings]]) -> dict[str, dataclasses.Field]:
    """By every accepted spelling. One command's alias gives way to another's name."""
    fields = [field for kind in kinds for field in dataclasses.fields(kind)]
    aliased = {alias: field for field in fields for alias in field.metadata["aliases"]}
    return aliased | {field.name: field for field in fields}


def _suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
