"""How a setting is declared: one dataclass field gives its flag, its YAML key, its help and its checks."""

import dataclasses
import math
import os
import types
import typing
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, dataclass_transform

from jaxdraft.credentials import redact
from jaxdraft.errors import UserError

S = TypeVar("S", bound="Settings")


@dataclass(frozen=True, eq=False)
class Custom:
    """A Python object in place of a setting's text: a loss function, an Optax transformation or a module.

    No two are equal, so that each job traces its own: the variables that it reads may have changed.
    """

    value: Any


class Unconfirmed(tuple[int, ...]):
    """A config file's layer ids, beside a drafter that a flag names. The file was not written for that
    drafter, so they must agree with it, and cannot decide what its own ids mean."""


def setting(
    default: Any = MISSING,
    *,
    help: str,
    aliases: tuple[str, ...] = (),
    minimum: float | None = None,
    maximum: float | None = None,
    json: bool = False,
    adds: bool = False,
) -> Any:
    """Declares a setting. Its type is bool, int, float, str, Path, a Literal or a tuple, perhaps `| None`.

    `json` marks text that may be JSON, for which Python callers may give a dictionary. `adds` marks a
    tuple to which a repeated flag adds.
    """
    metadata = {"help": help, "aliases": aliases, "minimum": minimum, "maximum": maximum, "json": json}
    return dataclasses.field(default=default, metadata=metadata | {"adds": adds})


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings. Each subclass is a frozen dataclass, and a command inherits the groups it takes.

    A command's docstring is its description and an example. Every field is converted and checked, so text
    from a flag, YAML and Python values all end up alike.
    """

    title: ClassVar[str]  # a group's heading in --help-all and docs/settings.md; a command has its name
    usual: ClassVar[str] = ""  # the settings that a command's --help shows after the required ones
    positional: ClassVar[str] = ""  # the setting that takes the words without a flag

    def __init_subclass__(cls, title: str = "") -> None:
        cls.title = title
        dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, checked(field, getattr(self, field.name), flag(field.name)))

    def as_settings(self, kind: type[S], **changes: Any) -> S:
        """The settings of another command: those that it shares with this one, and `changes`."""
        shared = {field.name for field in dataclasses.fields(kind)} & vars(self).keys()
        return kind(**{name: getattr(self, name) for name in shared} | changes)

    def plain(self) -> dict[str, Any]:
        """The settings as they are recorded, in JSON or YAML: with no credentials, and one input as one."""
        values = {name: _plain(value) for name, value in vars(self).items()}
        if isinstance(paths := values.get("data_path"), list) and len(paths) == 1:
            values["data_path"] = paths[0]
        return values


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def without_none(kind: Any) -> Any:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return next(option for option in typing.get_args(kind) if option is not type(None))
    return kind


def checked(field: dataclasses.Field, value: Any, label: str) -> Any:
    """The value in the field's type. `label` names it in an error."""
    kind, options = without_none(field.type), typing.get_args(field.type)
    if (value is None and type(None) in options) or (Custom in options and isinstance(value, Custom)):
        return value
    try:
        value = _convert(kind, value)
        if value == () and field.metadata["adds"] and field.default != ():
            raise ValueError("one value or more")
        for item in value if isinstance(value, tuple) else (value,):
            if (minimum := field.metadata["minimum"]) is not None and item < minimum:
                raise ValueError(f"at least {minimum}")
            if (maximum := field.metadata["maximum"]) is not None and item > maximum:
                raise ValueError(f"at most {maximum}")
    except ValueError as expected:
        raise UserError(f"{label} must be {expected}, not {_plain(value)}.") from None
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, Custom):
        return "custom"
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return redact(str(value)) if isinstance(value, str | Path) else value


def _convert(kind: Any, value: Any) -> Any:
    """Raises a ValueError that says what was expected."""
    if isinstance(value, Unconfirmed):
        return value
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if typing.get_args(kind)[0] not in (str, Path):
            items = [part for item in items for part in str(item).replace(",", " ").split()]
        return tuple(_convert(typing.get_args(kind)[0], item) for item in items)
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise ValueError("one of " + ", ".join(typing.get_args(kind)))
        return value
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return value
    if kind in (int, float):
        return _number(kind, value)
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError("a path" if kind is Path else "text")
    return Path(value).expanduser() if kind is Path else os.fspath(value)


def _number(kind: type, value: Any) -> float:
    if type(value) is int:
        return kind(value)
    try:
        number = float(value)  # 2e6 is a fair way to write a count.
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError("a whole number" if kind is int else "a number")
    return kind(number)
