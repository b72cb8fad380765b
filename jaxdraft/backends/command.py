"""Commands that start vLLM: `--server-command` with each stage's flags, and those that are printed."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from jaxdraft import console
from jaxdraft.backends.connector import owner
from jaxdraft.backends.engine import Command, compact
from jaxdraft.decode.speedup import SCHEDULE_KEY
from jaxdraft.drafters.engines import VLLM, Host, Serving, quoted, untapped_in_vllm
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig, describe_target

_SPECULATION, _TRANSFER = "--speculative-config", "--kv-transfer-config"
_CONNECTOR: dict[str, Any] = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
SHARED_FOLDER = Path("/dev/shm/hidden-states")
NO_CONTEXT_PARALLELISM = (
    "Do not add --decode-context-parallel-size: it spreads a request's states over the GPUs, and vLLM "
    "writes only the first GPU's."
)
SKIP_DRAFT = "prefill_skip_draft_verification"  # since vLLM 0.36

_CONTEXT_PARALLELISM = "--decode-context-parallel-size"
_NOT_KEPT = (SCHEDULE_KEY, "revision", "code_revision")  # They describe the drafter that is replaced.
# vLLM listens on every interface otherwise, with no key.
_LOOPBACK = "--host 127.0.0.1"


class VllmCommand(Command):
    program, port, follows_schedule = "vllm", 8000, True
    aliases: ClassVar[dict[str, str]] = {"-sc": _SPECULATION, "-dcp": _CONTEXT_PARALLELISM}

    @staticmethod
    def is_speculative(flag: str) -> bool:
        return flag.partition(".")[0] in (_SPECULATION, "--spec-method", "--spec-model", "--spec-tokens")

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

    def drafting(self, serving: Serving) -> Self:
        own = {key: value for key, value in self._json(_SPECULATION).items() if key not in _NOT_KEPT}
        kept = own if own.get("method") in (None, serving.speculative["method"]) else {}
        return self.plain()._with(_SPECULATION, json.dumps(kept | serving.speculative))

    def extracting(self, taps: list[int], skip_draft: bool = False) -> Self:
        """It has no drafter, since vLLM takes one method.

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
            self._without(self.is_speculative)
            ._with(_SPECULATION, compact(speculation))
            # vLLM does not start unless one request of the whole context fits, and states take much room.
            .with_default("--max-model-len", "auto")
            .with_default(_TRANSFER, flags[_TRANSFER])
        )

    def _json(self, flag: str) -> dict[str, Any]:
        with suppress(KeyError, ValueError, TypeError):
            return dict(json.loads(self.options[flag]))
        return {}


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
    return {_SPECULATION: compact(speculation), _TRANSFER: compact(transfer)}


def _conflict(flag: str) -> UserError:
    return UserError(
        f"--server-command has {flag}, which conflicts with extracting hidden states. Leave it out: "
        "jaxdraft adds the flags for that."
    )
