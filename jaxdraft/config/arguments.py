"""Old names, until the tests import them from `jaxdraft.api` and `jaxdraft.cli`."""

from jaxdraft import api
from jaxdraft.cli.main import parse_command  # noqa: F401

COMMANDS = {name: command.settings for name, command in api.COMMANDS.items()}
