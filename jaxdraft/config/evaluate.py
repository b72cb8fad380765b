"""Settings of the command that measures a drafter."""

from dataclasses import dataclass

from jaxdraft.config.common import (
    BoundarySettings,
    GenerationSettings,
    ResultSettings,
    ServerSettings,
)
from jaxdraft.config.declare import setting
from jaxdraft.config.prepare import ConversationSettings
from jaxdraft.config.step import StepSettings


@dataclass(frozen=True, kw_only=True)
class EvalSettings(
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
