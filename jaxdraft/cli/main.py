"""The `jaxdraft` command: flags to a job, and errors to exit codes."""

import io
import os
import sys
from collections.abc import Sequence

from jaxdraft import console
from jaxdraft.cli.commands import carry_out
from jaxdraft.config.commands import parse_command
from jaxdraft.errors import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return carry_out(parse_command(sys.argv[1:] if arguments is None else arguments)[1])
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print(f"error: {console.message_of(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(console.message_of(interrupt) or "Interrupted.", file=sys.stderr)
        return 130
    return 0
