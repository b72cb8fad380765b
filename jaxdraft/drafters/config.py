"""What the drafters of every family have: a shape, and three weights that come from the target."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxdraft.errors import UserError
from jaxdraft.models.architecture import LayerConfig, TargetConfig, restored_fields
from jaxdraft.models.parts import Weights

EMBEDDING = "embed_tokens.embedding"
LM_HEAD = "lm_head.kernel"
DRAFT_IDS = "draft_ids"

HostWeights = dict[str, np.ndarray]


@dataclass(frozen=True)
class DrafterConfig:
    """A family adds its own fields."""

    family: ClassVar[str]
    layer: LayerConfig
    windows: tuple[int | None, ...]  # one a layer; a window of W keys includes the query's own
    boundaries: tuple[int, ...]
    target_hidden_size: int
    vocab_size: int
    draft_vocab_size: int

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def reach(self) -> int:
        """How many earlier tokens the sliding windows let a position depend on; 0 without windows."""
        return sum(window or 0 for window in self.windows)

    def facts(self) -> dict[str, str]:
        """For the model card."""
        kind = "MLA" if self.layer.latent else "Qwen3" if self.layer.qk_norm else "Llama"
        return {
            "Layers": f"{self.num_layers}, {kind}",
            "Reads the target's states after this many layers": ", ".join(map(str, self.boundaries)),
            "Draft vocabulary": f"{self.draft_vocab_size:,} of {self.vocab_size:,} tokens",
            "Sliding window": str(max(window or 0 for window in self.windows) or "none"),
        }

    def require_fit(self, target: TargetConfig, name: str) -> None:
        target.require_sizes(self.target_hidden_size, self.vocab_size, name)
        target.boundaries(self.boundaries)

    def require_exportable(self, format: str) -> None:
        if format == "speculators" and self.layer.latent:
            raise UserError("The speculators format has no MLA head. Use --format hf.")

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        return cls(**restored_fields(stored))


def cast_weights(weights: Weights, dtype: jax.typing.DTypeLike) -> Weights:
    return {name: weight if name == DRAFT_IDS else weight.astype(dtype) for name, weight in weights.items()}
