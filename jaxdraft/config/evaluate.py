"""Settings of the command that measures a drafter."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from jaxdraft.config.common import (
    BoundarySettings,
    ResultSettings,
    ServerSettings,
)
from jaxdraft.config.declare import Settings, flag, setting
from jaxdraft.config.prepare import ConversationSettings
from jaxdraft.config.sampling import GenerationSettings
from jaxdraft.config.step import StepSettings
from jaxdraft.errors import UserError

DRAFT_TOKEN_COST = 0.1


@dataclass(frozen=True, kw_only=True)
class ComparisonSettings(Settings):
    baseline: str | None = setting(
        None, help="A second drafter, to compare --drafter with on the same input."
    )
    baseline_step: str = setting("last", help="As --step, for the baseline.")
    baseline_num_draft_tokens: int | None = setting(
        None, help="As --num-draft-tokens, which is its default, for the baseline.", minimum=1
    )
    baseline_layer_ids: tuple[int, ...] | None = setting(
        None, help="As --target-layer-ids, which is its default, for the baseline.", minimum=0
    )
    baseline_draft_cost: float | None = setting(
        None, help="As --draft-cost, which is its default, for the baseline.", minimum=0
    )
    baseline_endpoint: str | None = setting(
        None, help="A second server, with another drafter or none, to compare --vllm-endpoint's speed with."
    )


@dataclass(frozen=True, kw_only=True)
class EvalSettings(
    ComparisonSettings,
    StepSettings,
    ServerSettings,
    GenerationSettings,
    BoundarySettings,
    ConversationSettings,
    ResultSettings,
):
    """Measure a drafter's acceptance length, by speculative decoding or from stored features."""

    drafter: str | None = setting(None, help="An exported drafter, a training run's folder or a hub name.")
    prompts: str | None = setting(None, help="Prompts to decode with the drafter.")
    data_path: str | None = setting(None, help="Features to compute the loss and predict acceptance on.")
    step: str = setting("last", help="Which checkpoint of a run: last, best or a step's number.")
    max_samples: int | None = setting(None, help="Use only the first so many prompts or samples.", minimum=1)
    draft_cost: float = setting(
        DRAFT_TOKEN_COST,
        help="What drafting and verifying one more token costs, as a share of a pass of the target.",
        minimum=0,
    )
    per_prompt: bool = setting(False, help="Give the figures of each prompt or sample too.")
    throughput: bool = setting(True, help="With a server, time its output tokens a second too.")
    concurrencies: tuple[int, ...] = setting(
        (1, 8, 32), help="The numbers of requests in flight at which a server is timed.", minimum=1
    )

    def check_inputs(self) -> None:
        """Nothing that asks for a comparison is passed over."""
        if bool(self.prompts) == bool(self.data_path):
            raise UserError("jaxdraft eval needs either --prompts, to decode, or --data-path, for features.")
        served = bool(self.prompts and self.vllm_endpoint)
        if served and self.baseline:
            raise UserError("A server has its own drafter. Give --baseline-endpoint in place of --baseline.")
        if served and self.per_prompt:
            raise UserError("--per-prompt cannot be had from a server, whose counters are totals.")
        if served and self.throughput and not self.concurrencies:
            raise UserError("--concurrencies is empty. To time nothing, give --no-throughput.")
        if self.baseline_endpoint and not served:
            raise UserError("--baseline-endpoint needs --prompts, and a --vllm-endpoint to compare it with.")
        if not (served or self.drafter):
            raise UserError(
                "jaxdraft eval needs --drafter, unless --vllm-endpoint names a server that has one."
            )
        for field in fields(ComparisonSettings):
            for_a_server = self.baseline_endpoint and field.name in (
                "baseline_endpoint",
                "baseline_draft_cost",
            )
            if not (self.baseline or for_a_server) and getattr(self, field.name) != field.default:
                raise UserError(f"{flag(field.name)} needs --baseline.")

    def of_baseline(self) -> Self:
        """The settings that measure the baseline alone."""
        own: dict[str, Any] = {
            "drafter": self.baseline,
            "step": self.baseline_step,
            "num_draft_tokens": self.baseline_num_draft_tokens,
            "target_layer_ids": self.baseline_layer_ids,
            "draft_cost": self.baseline_draft_cost,
            "vllm_endpoint": self.baseline_endpoint,
        }
        return replace(self, **{name: value for name, value in own.items() if value is not None})
