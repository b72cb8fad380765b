"""Settings of the command that checks a host's cards."""

import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxdraft.config.declare import Settings, setting

Part = Literal[
    "machine", "kernels", "step", "profile", "run", "options", "blocks", "async_dispatch", "pytorch"
]
PARTS: tuple[Part, ...] = typing.get_args(Part)


@dataclass(frozen=True, kw_only=True)
class GpuCheckSettings(Settings):
    """Check and time jaxdraft on this host's cards. The exit code is 1 if a part fails."""

    out: Path = setting(Path("runs/gpu-check"), help="The folder for results.json, and a log a part.")
    size: Literal["kimi", "tiny"] = setting(
        "kimi", help="kimi needs a card with 64 GiB, and tiny runs on a CPU."
    )
    parts: tuple[Part, ...] = setting((), help=f"Run only these, of {', '.join(PARTS)}.")
    limit: bool = setting(True, help="Stop a part that takes too long. --no-limit lets each run to its end.")
    torch_python: str | None = setting(None, help="The Python that has PyTorch. Default: this one.")
    pack: Path | None = setting(
        None, help="Only put in this folder the wheels that a machine with no network needs."
    )
    pack_python: str = setting("3.12", help="The version of Python that those wheels are for.")
    wheels: Path | None = setting(None, help="What --pack made. Default: such a folder in the checkout.")
