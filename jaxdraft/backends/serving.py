"""The server of `--server-command`, started only once a stage has work for it."""

import dataclasses
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from jaxdraft import console
from jaxdraft.backends.client import Server, require_target
from jaxdraft.backends.command import SKIP_DRAFT, Command, command_words, split_assignments, tapped_boundaries
from jaxdraft.backends.connection import distinct_endpoints, is_loopback, root_url
from jaxdraft.backends.process import FailedToStart, running_server
from jaxdraft.config.commands import PlanSettings, RotationSettings, RunSettings
from jaxdraft.config.target import GenerationSettings
from jaxdraft.drafters.engines import untapped_in_vllm
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig

_LOOPBACK, _DEFAULT_PORT = "127.0.0.1", "8000"


def with_endpoint(settings: RunSettings) -> RunSettings:
    """Unless it is given, the server is at the host and the port that its command names."""
    if settings.server_command is None or settings.vllm_endpoint:
        return settings
    options = _command(settings).options
    host, port = options.get("--host", _LOOPBACK), options.get("--port", _DEFAULT_PORT)
    host = _LOOPBACK if host in ("", "0.0.0.0") else "::1" if host == "::" else host
    endpoint = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    return dataclasses.replace(settings, vllm_endpoint=(endpoint,))


def check_server(
    settings: RunSettings | PlanSettings, target: TargetConfig, boundaries: tuple[int, ...]
) -> None:
    """Raises for what is wrong with the server's settings, as far as that shows without starting it."""
    distinct_endpoints(settings.vllm_endpoint or ())
    if settings.one_pass and (settings.server_command or settings.vllm_endpoint):
        _require_no_min_p(settings, "--one-pass")
    if settings.server_command is None:
        return
    command, taps = _command(settings), tapped_boundaries(target, boundaries)
    if loaded := command.model:
        served_as = command.options.get("--served-model-name", loaded)
        require_target(target.name, loaded, served_as, "--server-command")
    command.extracting(taps)
    for problem in untapped_in_vllm(target, tuple(taps)):
        raise UserError(f"vLLM would {problem} If yours is mended, start it yourself: see --vllm-endpoint.")
    if settings.one_pass and command.has_drafter:
        raise UserError(
            "--server-command has a drafter, and vLLM cannot run one while it gives hidden states. Leave out "
            "the drafter or --one-pass."
        )
    if command.speculates and settings.regenerate:
        _require_no_min_p(settings, "the speculative config of --server-command")
    _check_environment(command)


def _require_no_min_p(settings: GenerationSettings, cause: str) -> None:
    if settings.sampling.min_p:
        raise UserError(
            f"vLLM cannot sample with a min-p of {settings.sampling.min_p:g} and {cause}. Leave that out, or "
            "give --min-p 0."
        )


def _check_environment(command: Command) -> None:
    variables, (program, *_) = split_assignments(command.words)
    environment = os.environ | variables
    if not shutil.which(program, path=environment.get("PATH")):
        raise UserError(
            f"--server-command names {program}, which is not a program here. If vLLM has an environment of "
            "its own, give the whole path, such as /opt/vllm/bin/vllm."
        )
    exempt = command.options.keys() & {"--enable-cumem-allocator", "--enable-sleep-mode"}
    if "expandable_segments:True" in environment.get("PYTORCH_CUDA_ALLOC_CONF", "") and not exempt:
        raise UserError(
            "vLLM gives no hidden states with expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF. Unset "
            "that variable, or begin --server-command with PYTORCH_CUDA_ALLOC_CONF= and a space."
        )


@contextmanager
def server_on_demand(
    settings: RunSettings, taps: list[int] | None = None, writes_replies: bool = False
) -> Iterator[Callable[[], None]]:
    """Gives the function to call before a request. After the block, the cards are free.

    With `taps`, the server gives the states at those boundaries.
    """
    with ExitStack() as stack:

        def run(command: Command, server: Server) -> None:
            # An endpoint on another address asks for a server that other hosts can reach.
            if is_loopback(host := root_url(server.address).host):
                command = command.with_default("--host", "::1" if host == "::1" else _LOOPBACK)
            stack.enter_context(running_server(command, server, settings.save_path, settings.server_timeout))

        @functools.cache
        def start() -> None:
            if not (settings.server_command and (server := Server.from_settings(settings, settings.target))):
                return
            command = _command(settings)
            if taps and writes_replies:
                # A script or a container shows its version only by failing, which it does before it loads.
                try:
                    run(command.extracting(taps, skip_draft=True), server)
                    return
                except FailedToStart:
                    console.note(
                        f"The server did not start with {SKIP_DRAFT}, which needs vLLM 0.36. It is started "
                        "without, and then computes two tokens for each that it writes."
                    )
            run(command.extracting(taps) if taps else command, server)

        yield start


def _command(settings: RotationSettings) -> Command:
    return Command(tuple(command_words(settings.server_command or "")))
