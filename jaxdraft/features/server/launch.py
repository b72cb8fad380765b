"""The commands that start a server of hidden states or of replies."""

from jaxdraft import console
from jaxdraft.drafters.commands import VLLM, Host, quoted, untapped_in_vllm
from jaxdraft.errors import UserError
from jaxdraft.features.server.command import NO_CONTEXT_PARALLELISM, SHARED_FOLDER, extraction_flags
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.describe import describe_target

# vLLM listens on every interface otherwise, with no key.
_LOOPBACK = "--host 127.0.0.1"


def with_states_command(message: str, config: TargetConfig, boundaries: tuple[int, ...]) -> console.Lines:
    host = _host(config, boundaries)
    remarks = [*host.remarks(), *([NO_CONTEXT_PARALLELISM] if host.cards > 1 else [])]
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
    flags = extraction_flags(tapped_boundaries(config, boundaries), SHARED_FOLDER)
    lines = [f"{flag} {quoted(value)}" for flag, value in flags.items()]
    return _host(config, boundaries).command(VLLM, _LOOPBACK, *lines)


def tapped_boundaries(config: TargetConfig, boundaries: tuple[int, ...]) -> list[int]:
    # vLLM gives one state a boundary, however often it is listed.
    return sorted({*boundaries, config.num_layers})


def _host(config: TargetConfig, boundaries: tuple[int, ...]) -> Host:
    return Host(config, states=len(tapped_boundaries(config, boundaries)))
