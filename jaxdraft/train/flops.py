"""The arithmetic that a step cannot do without. Padding and recomputation are not counted."""

import math
from dataclasses import dataclass

from jaxdraft.models.architecture import DrafterConfig
from jaxdraft.models.drafter import EMBEDDING, weight_shapes

_FIRST_ATTENTION = "layers.0.self_attn."
_READ_THE_INPUT = ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa")
_MAKE_KEYS = ("k_proj", "v_proj", "kv_a_proj_with_mqa", "kv_b_proj")


@dataclass(frozen=True)
class Flops:
    """A weight costs 2 operations forwards, and 2 for each of its two gradients that is needed."""

    per_token: int  # phase 1
    per_first_target: int
    per_later_target: int
    per_key_seen: int

    @classmethod
    def of(cls, config: DrafterConfig, train_lm_head: bool) -> "Flops":
        shapes = weight_shapes(config)
        sizes = {name: math.prod(shape) for name, shape in shapes.items() if len(shape) == 2}
        sizes = {name.removesuffix(".kernel"): size for name, size in sizes.items() if name != EMBEDDING}
        fc, lm_head = sizes.pop("fc"), sizes.pop("lm_head")
        last = f"layers.{config.num_layers - 1}."
        context = sum(size for name, size in sizes.items() if last not in name or name.endswith(_MAKE_KEYS))
        embedding_half = sum(sizes.get(_FIRST_ATTENTION + name, 0) for name in _READ_THE_INPUT) // 2
        layers, output = sum(sizes.values()), (6 if train_lm_head else 4) * lm_head
        teacher = 2 * config.target_hidden_size * config.draft_vocab_size
        return cls(
            per_token=4 * fc + 6 * context,
            per_first_target=6 * (layers - context) + output + teacher,
            per_later_target=6 * (layers - embedding_half) + output,
            per_key_seen=6
            * config.layer.num_heads
            * (config.layer.key_shape[1] + config.layer.value_shape[1]),
        )

    def count(self, tokens: int, targets: list[int], keys_seen: float) -> float:
        return (
            self.per_token * tokens
            + self.per_first_target * targets[0]
            + self.per_later_target * sum(targets[1:])
            + self.per_key_seen * keys_seen
        )
