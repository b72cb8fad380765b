"""The server of `--server-command`, started only once a stage has work for it."""

import dataclasses
import functools
import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from jaxdraft.config.run import RunSettings
from jaxdraft.errors import UserError
from jaxdraft.features.server.client import Server
from jaxdraft.features.server.launch import extraction_flags
from jaxdraft.features.server.managed import running_server
from jaxdraft.features.server.words import command_words, split_assignments
from jaxdraft.models.architecture import TargetConfig

_DEFAULT_PORT = "8000"  # vLLM's


def with_endpoint(settings: RunSettings) -> RunSettings:
    """Unless it is given, the server is on this host, at the port that its command names."""
    if settings.server_command is None or settings.vllm_endpoint:
        return settings
    words = [part for word in command_words(settings.server_command) for part in word.split("=", 1)]
    port = dict(itertools.pairwise(words)).get("--port", _DEFAULT_PORT)
    return dataclasses.replace(settings, vllm_endpoint=(f"http://127.0.0.1:{port}",))


def check_server(settings: RunSettings, target: TargetConfig, boundaries: tuple[int, ...]) -> None:
    """Raises for what is wrong with the server's settings, as far as that shows without starting it."""
    if settings.one_pass and (settings.server_command or settings.vllm_endpoint) and settings.sampling.min_p:
        raise UserError(
            "vLLM cannot sample with --min-p while it gives states. Leave out that or --one-pass."
        )
    if settings.server_command is None:
        return
    variables, (program, *arguments) = split_assignments(command_words(settings.server_command))
    environment = os.environ | variables
    if not shutil.which(program, path=environment.get("PATH")):
        raise UserError(
            f"--server-command names {program}, which is not a program here. If vLLM has an environment of "
            "its own, give the whole path, such as /opt/vllm/bin/vllm."
        )
    extraction_flags(target, boundaries, settings.server_command)
    if "expandable_segments:True" in environment.get("PYTORCH_CUDA_ALLOC_CONF", "") and not (
        {"--enable-cumem-allocator", "--enable-sleep-mode"} & {*arguments}
    ):
        raise UserError(
            "vLLM gives no hidden states with expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF. Unset "
            "that variable, or begin --server-command with PYTORCH_CUDA_ALLOC_CONF= and a space."
        )


@contextmanager
def server_on_demand(settings: RunSettings, flags: Sequence[str] = ()) -> Iterator[Callable[[], None]]:
    """Gives the function to call before a request. After the block, the cards are free."""
    with ExitStack() as stack:

        @functools.cache
        def start() -> None:
            if settings.server_command and (server := Server.from_settings(settings, settings.target)):
                folder, timeout = settings.save_path, settings.server_timeout
                stack.enter_context(running_server(settings.server_command, flags, server, folder, timeout))

        yield start
