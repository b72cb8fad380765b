"""What a family of drafters provides. Nothing outside its folder knows more of it than this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxdraft.config.drafter import HeadSettings, Init
from jaxdraft.config.training import StepSettings
from jaxdraft.decode.generation import Proposer
from jaxdraft.drafters.config import DrafterConfig, HostWeights, cast_weights
from jaxdraft.drafters.engines import ExportFormat, Serving
from jaxdraft.drafters.objective import Objective
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.layers import Weights
from jaxdraft.models.target import Target
from jaxdraft.models.teacher import TargetHead
from jaxdraft.ops.attention import Kernel

Config = TypeVar("Config", bound=DrafterConfig)
Resolved = TypeVar("Resolved", bound=StepSettings)
Given = TypeVar("Given", bound=DrafterConfig, contravariant=True)
Json = dict[str, Any]


class ResolveDefaults(Protocol[Given]):
    def __call__(self, settings: Resolved, config: Given) -> Resolved:
        """Fills in the defaults that depend on the family, and checks the settings against the drafter."""


@dataclass(frozen=True)
class Family(Generic[Config]):
    title: str
    config_type: type[Config]
    whole_vocabulary: bool  # whether a new drafter drafts every token, unless told otherwise

    # A drafter: from the boundaries and the draft vocabulary's size; from the draft ids and a seed.
    new_config: Callable[[HeadSettings, TargetConfig, tuple[int, ...], int], Config]
    new_weights: Callable[[Config, TargetHead, np.ndarray, int, Init], HostWeights]
    check_pretrained: Callable[[HeadSettings, Config, str], None]
    weight_shapes: Callable[[Config], dict[str, tuple[int, ...]]]
    module: Callable[[Config, Weights], nnx.Module]

    # Training and decoding.
    resolve_defaults: ResolveDefaults[Config]
    # From settled settings and the teacher's epsilon: exact, on every anchor, and in one chunk.
    objective: Callable[[Config, StepSettings, Kernel, float], Objective]
    proposer_type: Callable[[Config, Weights], Proposer]

    # An engine's config.json and tensors, with the type's name and the number of draft tokens; and back.
    to_engine: Callable[
        [Config, Mapping[str, ArrayLike], TargetConfig, ExportFormat, str, int], tuple[Json, HostWeights]
    ]
    read_config: Callable[[Json, TargetConfig, tuple[int, ...] | None, str], Config]
    from_engine: Callable[[Config, Json, HostWeights, str | Path], HostWeights]
    torch_module: Callable[[Config], str]
    # From the drafter's path and the number of draft tokens.
    serving: Callable[[Config, TargetConfig, str, int], Serving]

    def proposer(self, config: Config, weights: Mapping[str, Any], target: Target) -> Proposer:
        """It computes in the target's type."""
        config.require_fit(target.config, "The drafter")
        return self.proposer_type(config, jax.device_put(cast_weights(dict(weights), target.dtype)))
