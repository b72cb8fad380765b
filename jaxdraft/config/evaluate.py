"""Settings of the command that measures a drafter."""

from dataclasses import dataclass

from jaxdraft.config.common import (
    BoundarySettings,
    GenerationSettings,
    InputSettings,
    ResultSettings,
    ServerSettings,
    TargetSettings,
)
from jaxdraft.config.declare import setting
from jaxdraft.config.step import StepSettings


@dataclass(frozen=True, kw_only=True)
class EvalSettings(
    StepSettings,
    ServerSettings,
    GenerationSettings,
    BoundarySettings,
    InputSettings,
    ResultSettings,
    TargetSettings,
):
    """Measure a drafter's acceptance length, by speculative decoding or from stored features."""

    drafter: str | None = setting(None, help="An exported drafter, a training run's folder or a hub name.")
    prompts: str | None = setting(None, help="Prompts to decode with the drafter.")
    data_path: str | None = setting(None, help="Features to compute the loss and predict acceptance on.")
    num_draft_tokens: int = setting(3, help="Tokens drafted for each pass of the target.", minimum=1)
