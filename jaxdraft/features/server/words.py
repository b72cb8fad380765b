"""The user's command for a server, as words. No shell runs it, so what would need one is refused."""

import itertools
import os
import re
import shlex
from collections.abc import Sequence

from jaxdraft.errors import UserError

_QUOTED = re.compile(r"""\\\r?\n|\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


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
