"""The settings of `jaxdraft speedup`."""

import itertools
import json
import math
from pathlib import Path

from jaxdraft.config.commands import ConversationSettings, ManagedServerSettings
from jaxdraft.config.fields import flag, setting
from jaxdraft.config.target import (
    TARGET_ALIASES,
    BoundarySettings,
    GenerationSettings,
    ResultSettings,
)
from jaxdraft.errors import UserError

_EXAMPLE = """'{"1": 10.8, "2": 13.2, "4": 16.7}'"""
_MOST_REQUESTS = 100_000
STEP_NOISE = 1.2  # A step with less work may be timed this much slower.


class SpeedupSettings(
    ConversationSettings,
    ResultSettings,
    BoundarySettings,
    GenerationSettings,
    ManagedServerSettings,
):
    """Say how much faster a drafter makes a server, and with how many draft tokens.

    jaxdraft speedup --server-command 'vllm serve Qwen/Qwen3-8B'
        --drafter drafter --prompts test.jsonl
    """

    usual = """server_command drafter prompts concurrencies num_draft_tokens check_draft_tokens step_ms
        acceptance_rates draft_cost out json"""
    drafter: str | None = setting(None, help="The drafter to time: an export or a hub name.")
    prompts: str | None = setting(None, help="Prompts like the traffic's, to time the server on.")
    target: str | None = setting(
        None,
        help="The target model. Default: that of --server-command, or else the drafter's.",
        aliases=TARGET_ALIASES,
    )
    concurrencies: tuple[int, ...] = setting(
        (),
        help="The numbers of requests in flight to give a speed-up for. Default: 1 2 4 8 16 32, or with no "
        "server those of --step-ms.",
        minimum=1,
        maximum=_MOST_REQUESTS,
    )
    num_draft_tokens: int | None = setting(
        None,
        help="The most draft tokens to consider, with which the draft's cost is fitted. Default: 5, or all "
        "that a block drafts.",
        minimum=1,
    )
    check_draft_tokens: tuple[int, ...] = setting(
        (), help="Time these numbers of draft tokens too, and compare each with its prediction.", minimum=1
    )
    step_ms: str | None = setting(
        None,
        help=f"The milliseconds of a step without a drafter, by requests in flight: {_EXAMPLE}. "
        "Default: --server-command is timed.",
        json=True,
    )
    acceptance_rates: tuple[float, ...] = setting(
        (),
        help="In place of --drafter: the shares of drafts whose first 1, 2... tokens are all accepted.",
        minimum=0,
        maximum=1,
    )
    draft_cost: float | None = setting(
        None,
        help="In place of --drafter: what drafting one token adds to a step, as a share of it.",
        minimum=0,
    )
    max_samples: int | None = setting(128, help="Use only the first so many prompts.", minimum=1)
    max_new_tokens: int = setting(512, help="The longest reply.", minimum=1)
    seed: int = setting(42, help="Seeds sampling.", minimum=0, maximum=2**31 - 1)
    out: Path | None = setting(
        None,
        help="The folder for the plot, the timings and the server's log. Default: one in jaxdraft's cache.",
        aliases=("save_path",),
    )

    def check_inputs(self) -> None:
        """Each of the model's three inputs is either given or timed."""
        given = {"acceptance_rates": bool(self.acceptance_rates), "draft_cost": self.draft_cost is not None}
        if self.drafter and any(given.values()):
            raise UserError(
                "The acceptance and the cost of --drafter are measured. Leave out --acceptance-rates and "
                "--draft-cost, or --drafter."
            )
        if not self.drafter and (missing := [flag(name) for name in given if not given[name]]):
            raise UserError(
                f"jaxdraft speedup needs a --drafter to time, or else {' and '.join(missing)}. For example, "
                "Kimi's EAGLE-3 drafter has --acceptance-rates 0.65 0.39 0.24 --draft-cost 0.04."
            )
        if self.needs_server and not (self.server_command and self.prompts):
            wanted = "To time --drafter" if self.drafter else "Without --step-ms"
            raise UserError(
                f"{wanted}, jaxdraft speedup needs --server-command and --prompts. It starts and stops the "
                "servers itself, since they take turns on the same GPUs."
            )
        if self.drafter and self.max_new_tokens == 1:
            raise UserError("--max-new-tokens 1 leaves nothing to draft. Raise it.")
        if self.check_draft_tokens and not self.drafter:
            raise UserError("--check-draft-tokens needs a --drafter to time.")
        for earlier, later in itertools.pairwise(self.acceptance_rates):
            if later > earlier:
                raise UserError(
                    f"--acceptance-rates rise from {earlier:g} to {later:g}, but a draft token is accepted "
                    "only if all before it are. If each of yours assumes that, give their running products."
                )
        self.given_step_ms()

    @property
    def needs_server(self) -> bool:
        return bool(self.drafter or not self.step_ms)

    def given_step_ms(self) -> dict[int, float]:
        if not self.step_ms:
            return {}
        try:
            pairs = json.loads(self.step_ms, object_pairs_hook=tuple, parse_int=float)
        except (ValueError, RecursionError):
            pairs = None
        if not isinstance(pairs, tuple) or len(pairs) < 2:
            raise UserError(f"--step-ms must be a JSON object of two timings or more, such as {_EXAMPLE}.")
        timings: dict[int, float] = {}
        for key, ms in pairs:
            if not (key.strip().isdecimal() and 1 <= float(key) <= _MOST_REQUESTS):
                raise UserError(f"--step-ms has the key {key!r}, which is no number of requests in flight.")
            if not (isinstance(ms, float) and 1e-3 <= ms < math.inf):
                raise UserError(
                    f"--step-ms has {ms!r} for {key}, which is no number of milliseconds above 0."
                )
            if timings.setdefault(int(key), ms) != ms:
                raise UserError(f"--step-ms has two timings for {int(key)}. Keep one.")
        if fall := fall_in(timings):
            raise UserError(
                f"--step-ms {fall}, but more requests make no step shorter. A step takes 1000 ms times the "
                "requests, over their tokens a second."
            )
        return dict(sorted(timings.items()))


def fall_in(step_ms: dict[int, float]) -> str | None:
    """Says where more requests have a shorter step, by more than noise."""
    for (few, slow), (many, quick) in itertools.combinations(sorted(step_ms.items()), 2):
        if slow > STEP_NOISE * quick:
            return f"falls from {slow:g} at {few} to {quick:g} at {many}"
    return None
