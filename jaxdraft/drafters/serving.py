"""The programs that read an export, and what a family says of serving a drafter with them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jaxdraft import console
from jaxdraft.drafters.commands import OLD_VLLM, SGLANG, VLLM, Host
from jaxdraft.drafters.config import EMBEDDING, LM_HEAD

ExportFormat = Literal["hf", "speculators"]

SPECULATORS = "speculators"

# The key that tells jaxdraft's own exports, and names their target.
STAMP = "jaxdraft"
STAMP_VERSION = 1
# The weights that an engine may take from the target. Under the stamp, this key lists those that differ.
ENDS, OWN_ENDS = {EMBEDDING: "embedding", LM_HEAD: "output layer"}, "own_weights"


class Fault(NamedTuple):
    engines: tuple[str, ...]
    problem: str  # what follows "X would"
    formats: tuple[ExportFormat, ...] = ("hf", "speculators")


@dataclass(frozen=True)
class Serving:
    host: Host
    flags: dict[str, list[str]]  # by engine, the lines that its command needs
    faults: list[Fault]
    reminders: dict[str, str] = field(default_factory=dict)  # by engine, of a flag that its command must keep
    sglang_formats: tuple[ExportFormat, ...] = ("hf",)

    def warnings(self, format: ExportFormat = "hf") -> list[str]:
        """A sentence for each way in which a reader of the format would not compute what was trained."""
        readers = self._readers(format)
        affected = (
            ([e for e in engines if e in readers], problem) for engines, problem, _ in self._in(format)
        )
        return [f"{' and '.join(engines)} would {problem}" for engines, problem in affected if engines]

    def remarks(self, format: ExportFormat = "hf") -> list[str]:
        """On the commands that there are."""
        engines = self.commands(format)
        sizes = self.host.remarks() if VLLM in engines else []
        return sizes + [text for engine, text in self.reminders.items() if engine in engines]

    def commands(self, format: ExportFormat = "hf") -> dict[str, str]:
        """Only for the engines that compute what was trained."""
        faulty = {engine for fault in self._in(format) for engine in fault.engines}
        commands: dict[str, str] = {
            engine: self.host.command(engine, *lines)
            for engine, lines in self.flags.items()
            if engine in self._readers(format) and engine not in faulty
        }
        if VLLM in commands and OLD_VLLM in faulty:
            commands[VLLM] = console.Lines("# This needs vLLM 0.36.", commands[VLLM])
        return commands

    def _readers(self, format: ExportFormat) -> set[str]:
        readers = {VLLM, OLD_VLLM, SPECULATORS} if format == "speculators" else {VLLM, OLD_VLLM}
        return readers | {SGLANG} if format in self.sglang_formats else readers

    def _in(self, format: ExportFormat) -> list[Fault]:
        return [fault for fault in self.faults if format in fault.formats]
