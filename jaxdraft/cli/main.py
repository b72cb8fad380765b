"""The `jaxdraft` command: flags to settings, the help, results to text, and errors to exit codes."""

import argparse
import dataclasses
import functools
import importlib.metadata
import inspect
import io
import json
import os
import sys
import textwrap
import typing
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

from jaxdraft import console
from jaxdraft.api import ALL_SETTINGS, COMMANDS, PROGRAMS, Command
from jaxdraft.config import parse, speculators
from jaxdraft.config.commands import ExtractSettings, GpuCheckSettings, PrepareSettings, RunSettings
from jaxdraft.config.fields import Settings, flag, without_none
from jaxdraft.errors import UserError

# Whoever gives one of these twice means both, and not the last.
_FILES = ("data_path", "prompts")
_ONCE = (*_FILES, "subset", "split", "config")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        console.arguments.set(sys.argv[1:] if arguments is None else arguments)
        name, settings = parse_command(console.arguments.get())
        return _run(COMMANDS[name], settings)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print(f"error: {console.message_of(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(console.message_of(interrupt) or "Interrupted.", file=sys.stderr)
        return 130
    return 0


def parse_command(arguments: Sequence[str]) -> tuple[str, Settings]:
    name, words = _command_name(arguments[:1]), arguments[1:]
    kind, program = COMMANDS[name].settings, f"jaxdraft {name}"
    foreign: parse.Values = {}
    if name in ("train", "plan"):
        foreign, words = speculators.take_flags(_Parser(program, add_help=False), name, words)
    namespace, unknown = _command_parser(kind, program, "--help-all" in words).parse_known_args(words)
    flags = vars(namespace)
    if kind.positional and (loose := [word for word in unknown if not word.startswith("-")]):
        flags[kind.positional] = [*loose, *flags.get(kind.positional, ())]
        unknown = [word for word in unknown if word not in loose]
    if unknown:
        word, known = unknown[0].split("=")[0], map(flag, parse.by_spelling([kind]))
        raise UserError(f"{program} has no flag {word}.{parse.suggestion(word, known)}")
    values = parse.resolve(kind, flags.pop("config", None), flags, ALL_SETTINGS)
    for note in speculators.apply_flags(foreign, values):
        console.note(f"note: {note}")
    return name, parse.build_settings(kind, values, program)


def groups_of(kind: type[Settings]) -> list[tuple[str, dataclasses.Field]]:
    """Each setting with the title of the class that declares it, the command's own first."""
    left = {field.name: field for field in dataclasses.fields(kind)}
    return [
        (PROGRAMS.get(base) or vars(base)["title"], left.pop(name))
        for base in kind.__mro__
        for name in inspect.get_annotations(base)
        if name in left
    ]


def help_of(field: dataclasses.Field) -> str:
    text = field.metadata["help"]
    if field.default is dataclasses.MISSING:
        return f"{text} Required."
    return text if field.default in (None, ()) else f"{text} Default: {field.default}."


def _run(command: Command, settings: Settings) -> int:
    """Prints the job's result, and returns the exit code."""
    if command.on_cpu:
        import jax

        jax.config.update("jax_platforms", "cpu")
    match settings:
        case RunSettings():  # It has the settings of `prepare` among its own, so it comes first.
            from jaxdraft.runs.folder import DRAFTER, REPORT

            made = command.run(settings, console.result)
            if settings.stop_after:
                console.result(f"{made} is ready. Run the command again without --stop-after to go on.")
            elif made.name == DRAFTER:
                console.result(console.Lines(f"Drafter: {made}", f"Report: {settings.save_path / REPORT}"))
        case PrepareSettings():
            counts = command.run(settings)
            console.result(
                f"{settings.save_path}: {counts['samples']:,} samples from {counts['conversations']:,} "
                f"conversations, {counts['tokens']:,} tokens, {counts['supervised_tokens']:,} supervised"
            )
        case ExtractSettings():
            samples, tokens = command.run(settings)
            console.result(f"{settings.save_path}: features of {samples:,} samples, {tokens:,} tokens")
        case _:
            result = command.run(settings)
            if isinstance(result, console.Result):
                text = console.Lines(*result.text.split("\n"))
                console.result(json.dumps(result.figures) if vars(settings).get("json") else text)
            elif result:
                console.result(result)
            if isinstance(settings, GpuCheckSettings):
                return 0 if all(part["ok"] for part in result.figures.values()) else 1
    return 0


def _command_name(words: Sequence[str]) -> str:
    parser = _Parser("jaxdraft", description="Train drafters for speculative decoding.")
    # A checkout that is not installed has no version, and must still run `gpu-check`.
    version = importlib.metadata.version("jaxdraft") if "--version" in words else ""
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=(command.settings.__doc__ or "").partition("\n")[0])
    return parser.parse_args(words).command


def _command_parser(kind: type[Settings], program: str, show_all: bool) -> argparse.ArgumentParser:
    summary, _, example = inspect.cleandoc(kind.__doc__ or "").partition("\n\n")
    parser = _Parser(
        program,
        usage="%(prog)s [--config FILE] [flags]",
        description=f"{textwrap.fill(summary, 78)}\n\nExample:\n  " + example.replace("\n", " \\\n"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--help-all", action="help", help="show every flag, in groups")
    parser.add_argument(
        "--config", action=_Store, metavar="FILE", help="a YAML file of settings, or a bundled one's name"
    )
    group_named = functools.cache(parser.add_argument_group)
    for title, field in groups_of(kind) if show_all else _short_help(kind):
        names = map(flag, (field.name, *field.metadata["aliases"]))
        text = help_of(field).replace("%", "%%") if title else argparse.SUPPRESS
        group_named(title).add_argument(*names, dest=field.name, help=text, **_syntax(field))
    return parser


def _short_help(kind: type[Settings]) -> list[tuple[str, dataclasses.Field]]:
    """Like `groups_of`. A setting without a title is not shown."""
    left = {field.name: field for _, field in groups_of(kind)}
    required = [name for name, field in left.items() if field.default is dataclasses.MISSING]
    titles = {"Required flags": required, "Usual flags": kind.usual.split()}
    shown = [(title, left.pop(name)) for title, names in titles.items() for name in names]
    return shown + [("", field) for field in left.values()]


def _syntax(field: dataclasses.Field) -> dict[str, Any]:
    kind = without_none(field.type)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(kind) is Literal:
        return {"metavar": "|".join(typing.get_args(kind))}
    if typing.get_origin(kind) is tuple:
        return {"nargs": "+", "metavar": "VALUE", "action": _Add if field.metadata["adds"] else _Store}
    return {"metavar": kind.__name__.upper(), "action": "store" if kind in (int, float) else _Store}


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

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


if __name__ == "__main__":
    sys.exit(main())
