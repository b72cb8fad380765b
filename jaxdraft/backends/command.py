"""Commands that start a server: `--server-command` with each stage's flags, and those that are printed."""

import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from jaxdraft import console
from jaxdraft.backends.connector import owner
from jaxdraft.decode.speedup import SCHEDULE_KEY
from jaxdraft.drafters.engines import VLLM, Host, Serving, quoted, untapped_in_vllm
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig, describe_target

_QUOTED = re.compile(r"""\\\r?\n|\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SPECULATION, _TRANSFER = "--speculative-config", "--kv-transfer-config"
_CONNECTOR: dict[str, Any] = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
SHARED_FOLDER = Path("/dev/shm/hidden-states")
NO_CONTEXT_PARALLELISM = (
    "Do not add --decode-context-parallel-size: it spreads a request's states over the GPUs, and vLLM "
    "writes only the first GPU's."
)
SKIP_DRAFT = "prefill_skip_draft_verification"  # since vLLM 0.36

_CONTEXT_PARALLELISM = "--decode-context-parallel-size"
_SHORT_FLAGS = {"-sc": _SPECULATION, "-dcp": _CONTEXT_PARALLELISM}
_SPECULATING = (_SPECULATION, "--spec-method", "--spec-model", "--spec-tokens")
# vLLM listens on every interface otherwise, with no key.
_LOOPBACK = "--host 127.0.0.1"


@dataclass(frozen=True)
class Command:
    """As words. No shell runs it, so what would need one is refused."""

    words: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Command":
        return cls(tuple(command_words(text)))

    @property
    def options(self) -> dict[str, str]:
        """By their long names, with those of vLLM's own --config file."""
        given = {name: value for name, value, _ in self._flags()}
        with suppress(KeyError, OSError, ValueError, AttributeError, yaml.YAMLError):
            stored = yaml.safe_load(Path(given["--config"]).read_bytes()).items()
            texts = {key: value if isinstance(value, str) else _compact(value) for key, value in stored}
            return {f"--{key}".replace("_", "-"): text for key, text in texts.items()} | given
        return given

    @property
    def model(self) -> str | None:
        """What follows `vllm serve`."""
        for program, action, model in zip(self.words, self.words[1:], self.words[2:], strict=False):
            if (Path(program).name, action) == ("vllm", "serve"):
                return model
        return None

    @property
    def endpoint(self) -> str:
        """Where this host reaches the server."""
        host, port = self.options.get("--host", ""), self.options.get("--port", "8000")
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @property
    def speculates(self) -> bool:
        return any(name.partition(".")[0] in _SPECULATING for name in self.options)

    @property
    def has_drafter(self) -> bool:
        return self.speculates and self._json(_SPECULATION).get("method") != "extract_hidden_states"

    @property
    def drafter(self) -> str | None:
        return self._json(_SPECULATION).get("model") or self.options.get("--spec-model")

    @property
    def states_folder(self) -> Path | None:
        match self._json(_TRANSFER):
            case {"kv_connector_extra_config": {"shared_storage_path": str(folder)}}:
                return Path(folder)
        return None

    def with_default(self, flag: str, value: str) -> "Command":
        return self if flag in self.options else Command((*self.words, flag, value))

    def plain(self) -> "Command":
        """A server with no drafter."""
        if (plain := Command(tuple(self._without(_SPECULATING)))).speculates:
            raise UserError(
                f"The --config file of --server-command has {_SPECULATION}. Move that to the command itself, "
                "so that jaxdraft can replace it."
            )
        return plain

    def drafting(self, serving: Serving) -> "Command":
        """A server with this drafter. It keeps the command's other keys for a drafter of the same method."""
        own = {key: value for key, value in self._json(_SPECULATION).items() if key != SCHEDULE_KEY}
        kept = own if own.get("method") in (None, serving.speculative["method"]) else {}
        return Command((*self.plain().words, _SPECULATION, json.dumps(kept | serving.speculative)))

    def extracting(self, taps: list[int], skip_draft: bool = False) -> "Command":
        """A server of the states at these boundaries. It has no drafter, since vLLM takes one method.

        The command may have the flags already, and its own connector may name another folder.
        """
        if self.options.get(_CONTEXT_PARALLELISM, "1") != "1":
            raise UserError(f"--server-command has {_CONTEXT_PARALLELISM}. {NO_CONTEXT_PARALLELISM}")
        flags = _extraction_flags(taps, SHARED_FOLDER / f"{owner()}states")
        wanted, own = json.loads(flags[_SPECULATION]), {} if self.has_drafter else self._json(_SPECULATION)
        if own and not wanted.items() <= own.items():
            raise _conflict(_SPECULATION)
        has_connector = any(name.partition(".")[0] == _TRANSFER for name in self.options)
        if has_connector and not _CONNECTOR.items() <= self._json(_TRANSFER).items():
            raise _conflict(_TRANSFER)
        speculation = wanted | ({SKIP_DRAFT: True} if skip_draft else {}) | own
        return (
            Command((*self._without(_SPECULATING), _SPECULATION, _compact(speculation)))
            # vLLM does not start unless one request of the whole context fits, and states take much room.
            .with_default("--max-model-len", "auto")
            .with_default(_TRANSFER, flags[_TRANSFER])
        )

    def _flags(self) -> Iterator[tuple[str, str, range]]:
        """Each word as a flag, with its value and the positions of both. vLLM takes `_` for `-`."""
        for position, (word, following) in enumerate(itertools.pairwise([*self.words, ""])):
            name, equals, value = word.partition("=")
            name, dot, key = name.partition(".")
            name = _SHORT_FLAGS.get(name, name.replace("_", "-")) + dot + key
            yield name, value if equals else following, range(position, position + (1 if equals else 2))

    def _without(self, names: tuple[str, ...]) -> list[str]:
        dropped = {n for name, _, span in self._flags() if name.partition(".")[0] in names for n in span}
        return [word for position, word in enumerate(self.words) if position not in dropped]

    def _json(self, flag: str) -> dict[str, Any]:
        with suppress(KeyError, ValueError, TypeError):
            return dict(json.loads(self.options[flag]))
        return {}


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


def with_states_command(message: str, config: TargetConfig, boundaries: tuple[int, ...]) -> console.Lines:
    host = _host(config, boundaries)
    remarks = [*host.remarks(), *([NO_CONTEXT_PARALLELISM] if host.gpus > 1 else [])]
    return console.Lines(message, server_command(config, boundaries), *remarks)


def with_replies_command(message: str, target: str) -> console.Lines:
    try:
        host = Host(describe_target(target))
    except UserError:  # A server can be asked with only the target's tokenizer at hand.
        return console.Lines(message, f"vllm serve {quoted(target)} {_LOOPBACK}")
    return console.Lines(message, host.command(VLLM, _LOOPBACK), *host.remarks())


def warn_of_boundaries(config: TargetConfig, boundaries: tuple[int, ...]) -> None:
    for problem in untapped_in_vllm(config, tuple(tapped_boundaries(config, boundaries))):
        console.warn(f"{VLLM} would {problem}")


def server_command(config: TargetConfig, boundaries: tuple[int, ...]) -> str:
    """The command that starts a server which gives these boundaries' states and the last state."""
    flags = _extraction_flags(tapped_boundaries(config, boundaries), SHARED_FOLDER)
    lines = [f"{flag} {quoted(value)}" for flag, value in flags.items()]
    return _host(config, boundaries).command(VLLM, _LOOPBACK, *lines)


def tapped_boundaries(config: TargetConfig, boundaries: tuple[int, ...]) -> list[int]:
    # vLLM gives one state a boundary, however often it is listed.
    return sorted({*boundaries, config.num_layers})


def _host(config: TargetConfig, boundaries: tuple[int, ...]) -> Host:
    return Host(config, states=len(tapped_boundaries(config, boundaries)))


def _extraction_flags(taps: list[int], folder: Path) -> dict[str, str]:
    """For a server that writes the states at these boundaries to `folder`."""
    speculation = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": taps}},
    }
    transfer = _CONNECTOR | {"kv_connector_extra_config": {"shared_storage_path": str(folder)}}
    return {_SPECULATION: _compact(speculation), _TRANSFER: _compact(transfer)}


def _still_special(quoted: re.Match[str]) -> str:
    """A shell expands variables and commands within double quotes too."""
    inside = re.sub(r"\\.", "", quoted[0]) if quoted[0].startswith('"') else ""
    return "_" + "".join(re.findall(r"[$`]", inside))


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=str)


def _conflict(flag: str) -> UserError:
    return UserError(
        f"--server-command has {flag}, which conflicts with extracting hidden states. Leave it out: "
        "jaxdraft adds the flags for that."
    )
