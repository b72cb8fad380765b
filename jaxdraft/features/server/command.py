"""What `--server-command` says, and what is added to it for each stage."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from jaxdraft.errors import UserError
from jaxdraft.features.server.handover import owner

_SPECULATION, _TRANSFER = "--speculative-config", "--kv-transfer-config"
_CONNECTOR: dict[str, Any] = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
SHARED_FOLDER = Path("/dev/shm/hidden-states")
NO_CONTEXT_PARALLELISM = (
    "Do not add --decode-context-parallel-size: it spreads a request's states over the cards, and vLLM "
    "writes only the first card's."
)
SKIP_DRAFT = "prefill_skip_draft_verification"  # since vLLM 0.36

_CONTEXT_PARALLELISM = "--decode-context-parallel-size"
_SHORT_FLAGS = {"-sc": _SPECULATION, "-dcp": _CONTEXT_PARALLELISM}
_SPECULATING = (_SPECULATION, "--spec-method", "--spec-model", "--spec-tokens")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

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
    def speculates(self) -> bool:
        return any(name.partition(".")[0] in _SPECULATING for name in self.options)

    @property
    def has_drafter(self) -> bool:
        return self.speculates and self._json(_SPECULATION).get("method") != "extract_hidden_states"

    @property
    def states_folder(self) -> Path | None:
        match self._json(_TRANSFER):
            case {"kv_connector_extra_config": {"shared_storage_path": str(folder)}}:
                return Path(folder)
        return None

    def with_default(self, flag: str, value: str) -> "Command":
        return self if flag in self.options else Command((*self.words, flag, value))

    def extracting(self, taps: list[int], skip_draft: bool = False) -> "Command":
        """A server of the states at these boundaries. It has no drafter, since vLLM takes one method.

        The command may have the flags already, and its own connector may name another folder.
        """
        if self.options.get(_CONTEXT_PARALLELISM, "1") != "1":
            raise UserError(f"--server-command has {_CONTEXT_PARALLELISM}. {NO_CONTEXT_PARALLELISM}")
        flags = extraction_flags(taps, SHARED_FOLDER / f"{owner()}states")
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
        """Each word as a flag, with its value and the places of both. vLLM takes `_` for `-`."""
        for place, (word, following) in enumerate(itertools.pairwise([*self.words, ""])):
            name, equals, value = word.partition("=")
            name, dot, key = name.partition(".")
            name = _SHORT_FLAGS.get(name, name.replace("_", "-")) + dot + key
            yield name, value if equals else following, range(place, place + (1 if equals else 2))

    def _without(self, names: tuple[str, ...]) -> list[str]:
        dropped = {n for name, _, places in self._flags() if name.partition(".")[0] in names for n in places}
        return [word for place, word in enumerate(self.words) if place not in dropped]

    def _json(self, flag: str) -> dict[str, Any]:
        with suppress(KeyError, ValueError, TypeError):
            return dict(json.loads(self.options[flag]))
        return {}


def extraction_flags(taps: list[int], folder: Path) -> dict[str, str]:
    """For a server that writes the states at these boundaries to `folder`."""
    speculation = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": taps}},
    }
    transfer = _CONNECTOR | {"kv_connector_extra_config": {"shared_storage_path": str(folder)}}
    return {_SPECULATION: _compact(speculation), _TRANSFER: _compact(transfer)}


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=str)


def _conflict(flag: str) -> UserError:
    return UserError(
        f"--server-command has {flag}, which conflicts with extracting hidden states. Leave it out: "
        "jaxdraft adds the flags for that."
    )
