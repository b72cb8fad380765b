"""What differs between the engines that serve a target: their commands, and how they count drafts."""

import itertools
import json
import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml

from jaxdraft.backends.client import Server
from jaxdraft.backends.connector import Choice
from jaxdraft.drafters.engines import Serving
from jaxdraft.errors import UserError

_QUOTED = re.compile(r"""\\\r?\n|\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


@dataclass(frozen=True)
class Command(ABC):
    """One that starts a server, as words. No shell runs it, so what would need one is refused."""

    words: tuple[str, ...]
    program: ClassVar[str]  # which takes `serve MODEL`
    port: ClassVar[int]  # the default
    aliases: ClassVar[dict[str, str]]  # of flags
    follows_schedule: ClassVar[bool]  # It can draft fewer tokens under load, by a table.

    @staticmethod
    @abstractmethod
    def is_speculative(flag: str) -> bool: ...

    @property
    @abstractmethod
    def drafter(self) -> str | None:
        """The folder or hub name that the command itself gives."""

    @abstractmethod
    def drafting(self, serving: Serving) -> Self:
        """A server with this drafter. The command's own options for a drafter of that method stay."""

    @abstractmethod
    def extracting(self, taps: list[int], skip_draft: bool = False) -> Self:
        """A server of the states at these boundaries."""

    @property
    def options(self) -> dict[str, str]:
        """By their long names, with those of the engine's own --config file."""
        given = {name: value for name, value, _ in self._flags()}
        with suppress(KeyError, OSError, ValueError, AttributeError, yaml.YAMLError):
            stored = yaml.safe_load(Path(given["--config"]).read_bytes()).items()
            texts = {key: value if isinstance(value, str) else compact(value) for key, value in stored}
            return {f"--{key}".replace("_", "-"): text for key, text in texts.items()} | given
        return given

    @property
    def model(self) -> str | None:
        for program, action, model in zip(self.words, self.words[1:], self.words[2:], strict=False):
            if (Path(program).name, action) == (self.program, "serve") and not model.startswith("-"):
                return model
        return None

    @property
    def endpoint(self) -> str:
        """Where this host reaches the server."""
        host, port = self.options.get("--host", ""), self.options.get("--port", self.port)
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @property
    def speculates(self) -> bool:
        return any(map(self.is_speculative, self.options))

    @property
    def has_drafter(self) -> bool:
        return self.speculates

    @property
    def states_folder(self) -> Path | None:
        return None

    def with_default(self, flag: str, value: str) -> Self:
        return self if flag in self.options else self._with(flag, value)

    def plain(self) -> Self:
        """A server with no drafter."""
        if (plain := self._without(self.is_speculative)).speculates:
            raise UserError(
                "The --config file of --server-command sets up speculation. Move those options to the "
                "command itself, so that jaxdraft can replace them."
            )
        return plain

    def _flags(self) -> Iterator[tuple[str, str, range]]:
        """Each word as a flag, with its value and the positions of both. `_` stands for `-`."""
        for position, (word, following) in enumerate(itertools.pairwise([*self.words, ""])):
            name, equals, value = word.partition("=")
            name, dot, key = name.partition(".")
            name = self.aliases.get(name, name.replace("_", "-")) + dot + key
            alone = equals or following.startswith("--")
            yield name, value if alone else following, range(position, position + (1 if alone else 2))

    def _with(self, *words: str) -> Self:
        return type(self)((*self.words, *words))

    def _without(self, unwanted: Callable[[str], bool]) -> Self:
        dropped = {position for name, _, span in self._flags() if unwanted(name) for position in span}
        return type(self)(tuple(word for position, word in enumerate(self.words) if position not in dropped))


@dataclass(frozen=True)
class Counts:
    drafts: int
    accepted: tuple[int, ...]  # the drafts whose first 1, 2... tokens were all accepted

    @property
    def rates(self) -> list[float]:
        return [count / self.drafts for count in self.accepted]


class Counters(ABC):
    """Counts the drafts behind the requests that follow `start`."""

    fields: ClassVar[dict[str, Any]] = {}  # that each request needs for it

    def __init__(self, server: Server) -> None:
        self._server = server

    @abstractmethod
    def has_drafter(self) -> bool: ...

    @abstractmethod
    def start(self) -> None:
        """Refuses a server that has no drafter."""

    @abstractmethod
    def counts(self, choices: Sequence[Choice], sent: int) -> Counts:
        """Of one completer's answers. `sent` includes its opening request, refusals and retries."""


def command_words(command: str) -> list[str]:
    """Lines may be continued, words quoted, and paths begun with `~/`. `NAME=value` words may come first."""
    joined = _QUOTED.sub(lambda found: "" if found[0] in ("\\\n", "\\\r\n") else found[0], command)
    try:
        words = shlex.split(joined)
    except ValueError as error:
        raise UserError(f"--server-command cannot be split into words: {str(error).lower()}.") from None
    if special := re.search(r"[$`|&;<>()]|(?<!\S)#", _QUOTED.sub(_still_special, joined)):
        raise UserError(
            f"--server-command holds {special[0]}, which needs a shell, and none runs it. Write the value "
            'out, or name a script that passes its arguments ("$@") to the server.'
        )
    if all(_ASSIGNMENT.match(word) for word in words):
        raise UserError("--server-command names no program. It is a command such as 'vllm serve TARGET'.")
    home = os.environ.get("HOME", "~")
    return [re.sub(r"^([A-Za-z_]\w*=)?~(?=/|$)", lambda found: (found[1] or "") + home, w) for w in words]


def split_assignments(words: Sequence[str]) -> tuple[dict[str, str], Sequence[str]]:
    """The variables that a command sets, and its program with the arguments."""
    assignments = list(itertools.takewhile(_ASSIGNMENT.match, words))
    return dict(word.split("=", 1) for word in assignments), words[len(assignments) :]


def _still_special(quoted: re.Match[str]) -> str:
    """A shell expands variables and commands within double quotes too."""
    inside = re.sub(r"\\.", "", quoted[0]) if quoted[0].startswith('"') else ""
    return "_" + "".join(re.findall(r"[$`]", inside))


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=str)
