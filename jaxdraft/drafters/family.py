"""What a family of drafters provides. Nothing outside its folder knows more of it than this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxdraft.config.drafter import HeadSettings, Init
from jaxdraft.config.training import StepSettings
from jaxdraft.data.dataset import Example
from jaxdraft.decode.generation import Proposer
from jaxdraft.drafters.config import (
    DRAFT_IDS,
    EMBEDDING,
    LM_HEAD,
    Config,
    DrafterConfig,
    DraftModel,
    HostWeights,
    cast_weights,
)
from jaxdraft.drafters.engines import Serving
from jaxdraft.drafters.extension import extended
from jaxdraft.drafters.hf import Adapter
from jaxdraft.drafters.llama_cpp import Rules
from jaxdraft.drafters.objective import Objective
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.layers import Weights, weights_of
from jaxdraft.models.target import Target, TargetHead
from jaxdraft.ops.attention import Kernel

Resolved = TypeVar("Resolved", bound=StepSettings)


@dataclass(frozen=True)
class Family(ABC, Generic[Config]):
    llama_cpp: ClassVar[Rules]
    config_type: type[Config]
    module_type: type[DraftModel]
    proposer_type: Callable[[Config, Weights], Proposer]
    adapter: Adapter[Config]
    whole_vocabulary: bool  # whether a new drafter drafts every token, unless told otherwise

    @abstractmethod
    def new_config(
        self, settings: HeadSettings, target: TargetConfig, boundaries: tuple[int, ...], draft_vocab_size: int
    ) -> Config: ...

    @abstractmethod
    def config_from(self, settings: HeadSettings, start: DrafterConfig, source: str) -> Config:
        """For a run that begins as `start`, which `starts_from` has allowed. Refuses settings that contradict
        its tensors. `source` names it."""

    @abstractmethod
    def resolve_defaults(self, settings: Resolved, config: Config) -> Resolved:
        """Fills in the defaults that depend on the family, and checks the settings against the drafter."""

    @abstractmethod
    def objective(self, config: Config, settings: StepSettings, kernel: Kernel, eps: float) -> Objective:
        """From resolved settings and the target norm's epsilon: exact, on every anchor, and in one chunk."""

    @abstractmethod
    def serving(self, config: Config, target: TargetConfig, drafter: str, draft_tokens: int) -> Serving:
        """`drafter` is the export's path."""

    @property
    def title(self) -> str:
        return self.config_type.title

    def starts_from(self, start: DrafterConfig) -> bool:
        """Whether that drafter can go on as one of this family."""
        return start.family == self.config_type.family

    def new_weights(
        self, config: Config, head: TargetHead, draft_ids: np.ndarray, seed: int, init: Init
    ) -> HostWeights:
        """Random, but for the embedding and the output layer, which are the target's."""
        copied = {EMBEDDING: head.embedding, LM_HEAD: head.head[draft_ids].T, DRAFT_IDS: draft_ids}

        def random() -> Weights:
            weights = weights_of(self.module_type(config, nnx.Rngs(seed)))
            return {name: weight for name, weight in weights.items() if name not in copied}

        weights = jax.device_get(jax.jit(random)()) | copied
        if init == "guided":
            gain = head.final_norm * head.config.scale / 3
            weights |= self.module_type.guided_weights(config, weights) | {"norm.scale": gain}
        return weights

    def fitted_weights(
        self, config: Config, weights: HostWeights, examples: Iterable[Example], seed: int
    ) -> HostWeights:
        """What `--init guided` changes in `new_weights` once there are training samples."""
        return {}

    def weights_from(
        self,
        config: Config,
        start: Mapping[str, np.ndarray],
        head: TargetHead,
        draft_ids: np.ndarray,
        seed: int,
        train_lm_head: bool,
    ) -> HostWeights:
        """Those of the `start`, for these draft tokens. What it lacks begins as under `--init guided`."""
        weights = dict(start)
        if len(draft_ids) > len(start[DRAFT_IDS]):
            weights = extended(
                weights, self.module_type.token_columns(config), draft_ids, head, train_lm_head
            )
        if self.weight_shapes(config).keys() - weights.keys():
            weights = self.new_weights(config, head, draft_ids, seed, "guided") | weights
        return weights

    def weight_shapes(self, config: Config) -> dict[str, tuple[int, ...]]:
        return self.module_type.weight_shapes(config)

    def module(self, config: Config, weights: Weights) -> DraftModel:
        return self.module_type.build(config, weights)

    def proposer(self, config: Config, weights: Mapping[str, Any], target: Target) -> Proposer:
        """It computes in the target's type."""
        config.require_fit(target.config, "The drafter")
        return self.proposer_type(config, jax.device_put(cast_weights(dict(weights), target.dtype)))

    def shared_weights(self, config: Config) -> tuple[str, ...]:
        """The weights for which SGLang takes the target's."""
        whole = self.whole_vocabulary and config.draft_vocab_size == config.vocab_size
        return (EMBEDDING, LM_HEAD) if whole else (EMBEDDING,)
