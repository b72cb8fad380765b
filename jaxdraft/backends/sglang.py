"""All that is SGLang's own. It is written from SGLang's source, and has not run against it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from jaxdraft import console
from jaxdraft.backends.client import Server, ServerError
from jaxdraft.backends.connector import Choice
from jaxdraft.backends.engine import Command, Counters, Counts
from jaxdraft.backends.openai import Completer
from jaxdraft.config.target import GREEDY
from jaxdraft.drafters.engines import SGLANG, Serving
from jaxdraft.errors import UserError

_NO_STATES = console.Lines(
    "SGLang gives hidden states only as JSON, which is too slow to train on. Let it write the replies, with "
    "`jaxdraft prepare --regenerate`. Then give that folder as --data-path, and take the states from one of:",
    "  vLLM, with --server-command 'vllm serve TARGET'",
    "  transformers, with --target-python PATH",
    "  the built-in target, with none of these flags",
    "Or let SpecForge dump the states from SGLang, and give its dump as --data-path.",
)
_ALGORITHM, _DRAFTER = "--speculative-algorithm", "--speculative-draft-model-path"
# Flags that describe another drafter, or that would not keep to the length that is timed.
_NOT_KEPT = ("-revision", "-token-map", "-block-size", "-adaptive", "-adaptive-config")


def is_sglang(server: Server) -> bool:
    return server.model.get("owned_by") == "sglang"


def require_states(server: Server) -> None:
    if is_sglang(server):
        raise UserError(_NO_STATES)


class SglangCommand(Command):
    program, port, follows_schedule = "sglang", 30000, False
    aliases: ClassVar[dict[str, str]] = {"--speculative-draft-model": _DRAFTER}

    @staticmethod
    def is_speculative(flag: str) -> bool:
        return flag.startswith("--speculative-")

    @property
    def model(self) -> str | None:
        """None for another engine's command, which may have --model too."""
        named = any(
            word == "sglang.launch_server" or word.rpartition("/")[2] == "sglang" for word in self.words
        )
        options = self.options
        return super().model or options.get("--model-path") or (options.get("--model") if named else None)

    @property
    def drafter(self) -> str | None:
        return self.options.get(_DRAFTER)

    def drafting(self, serving: Serving) -> Self:
        wanted = type(self)(tuple(shlex.split(" ".join(serving.flags[SGLANG]))))
        algorithm = wanted.options[_ALGORITHM]
        own = self if self.options.get(_ALGORITHM, algorithm).upper() == algorithm else self.plain()
        replaced = own._without(
            lambda flag: self.is_speculative(flag) and (flag in wanted.options or flag.endswith(_NOT_KEPT))
        )
        return replaced._with(*wanted.words)

    def extracting(self, taps: list[int], skip_draft: bool = False) -> Self:
        raise UserError(_NO_STATES)


@dataclass(frozen=True)
class _Details:
    """Of one request."""

    spec_verify_ct: PositiveInt
    spec_num_proposed_drafts: NonNegativeInt
    spec_correct_drafts_histogram: list[NonNegativeInt]  # the drafts with 0, 1, 2... accepted tokens


class SglangCounters(Counters):
    """Each answer has its own counts, so other clients do no harm."""

    fields: ClassVar[dict[str, Any]] = {"return_spec_tokens_details": True}

    def has_drafter(self) -> bool:
        with Completer(self._server, 4, GREEDY, 0, self.fields | {"ignore_eos": True}) as complete:
            return bool(self._details([complete(0, [0, 1, 2])]))

    def start(self) -> None:
        if not self.has_drafter():
            raise ServerError(
                f"The server at {self._server.address} runs without a drafter, or is too old to count "
                "drafts. Start SGLang 1.0.1 or later with the command in the drafter's model card."
            )

    def counts(self, choices: Sequence[Choice], sent: int) -> Counts:
        details = self._details(choices)
        length = max((each.spec_num_proposed_drafts // each.spec_verify_ct for each in details), default=0)
        histograms = [each.spec_correct_drafts_histogram for each in details]
        accepted = (sum(sum(each[position + 1 :]) for each in histograms) for position in range(length))
        return Counts(sum(each.spec_verify_ct for each in details), tuple(accepted))

    def _details(self, choices: Sequence[Choice]) -> list[_Details]:
        """A reply that ends at its first token has none."""
        found = [(choice.get("sglext") or {}).get("spec_tokens_details") for choice in choices]
        try:
            return TypeAdapter(list[_Details]).validate_python(list(filter(None, found)))
        except ValidationError as error:
            name = error.errors()[0]["loc"][-1]
            raise ServerError(f"The server at {self._server.address} answers with no valid {name}.") from None
