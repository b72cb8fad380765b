"""Where to run a target that the built-in one cannot, as commands to copy."""

from collections.abc import Iterator

from jaxdraft import console
from jaxdraft.backends.base import BackendSettings
from jaxdraft.backends.command import tapped_boundaries, with_replies_command, with_states_command
from jaxdraft.backends.transformers.worker import PACKAGES
from jaxdraft.config.commands import RunSettings
from jaxdraft.drafters.engines import VLLM, Host, quoted, untapped_in_vllm
from jaxdraft.models.architecture import TargetConfig

_ENVIRONMENT = "~/torch-env"


def other_routes(
    settings: BackendSettings, target: TargetConfig, boundaries: tuple[int, ...]
) -> Iterator[str]:
    """The lines of a message. Each route ends in the user's own command, with one more flag."""
    again = " ".join(["jaxdraft", *map(quoted, console.arguments.get())])
    yield "Run it in transformers. The first command is needless if you have a Python with these packages:"
    yield f"python3 -m venv {_ENVIRONMENT} && {_ENVIRONMENT}/bin/pip install {PACKAGES}"
    yield f"{again} --target-python {_ENVIRONMENT}/bin/python"

    taps = tuple(tapped_boundaries(target, boundaries))
    if boundaries and (problem := next(untapped_in_vllm(target, taps), None)):
        yield f"A server is no way to its states, since {VLLM} would {problem}"
        return
    serve = f"Or serve it with {VLLM}, which is faster:"
    if isinstance(settings, RunSettings) and not settings.online:
        host = Host(target, states=len(taps))
        yield from (serve, f"{again} --server-command {quoted(host.command(VLLM))}", *host.remarks())
        return
    if boundaries:
        yield with_states_command(serve, target, boundaries)
    else:
        yield with_replies_command(serve, target.name)
    yield f"{again} --vllm-endpoint http://127.0.0.1:8000"
