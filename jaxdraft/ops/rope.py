"""Rotary position embeddings, with the scalings that targets use."""

import math
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int


@dataclass(frozen=True)
class Rope:
    """Field names follow transformers' `rope_parameters`."""

    rope_theta: float = 10000.0
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = None

    def frequencies(self, size: int) -> Float[np.ndarray, "pairs"]:
        """Radians a position for each pair of channels."""
        plain = self.rope_theta ** (-np.arange(0, size, 2) / size)
        slowed = self._slowed_share(plain)
        return (plain * (1 - slowed + slowed / (self.factor or 1))).astype(np.float32)

    def _slowed_share(self, plain: Float[np.ndarray, "pairs"]) -> Float[np.ndarray, "pairs"]:
        """Each scaling blends a pair's plain frequency with that frequency over `factor`."""
        context = self.original_max_position_embeddings or 0
        if self.rope_type == "llama3":
            low, high = self.low_freq_factor or 1.0, self.high_freq_factor or 4.0
            turns = context * plain / (2 * math.pi)
            return np.clip((high - turns) / (high - low), 0, 1)
        if self.rope_type == "yarn":
            first, last = (
                len(plain) * math.log(context / (2 * math.pi * turns), self.rope_theta)
                for turns in (self.beta_fast or 32, self.beta_slow or 1)
            )
            if self.truncate is not False:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * len(plain) - 1)
            return np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)
        return np.full_like(plain, self.rope_type == "linear")

    def yarn_gain(self, strength: float) -> float:
        if self.rope_type != "yarn":
            return 1.0
        return 1 + 0.1 * strength * math.log(max(self.factor or 1, 1))

    @property
    def amplitude(self) -> float:
        """What YaRN multiplies the rotated channels by."""
        if self.rope_type == "yarn" and self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim)
        return self.yarn_gain(1.0)


def rotate(
    vectors: Float[Array, "*tokens heads size"],
    positions: Int[Array, "*tokens"],
    rope: Rope,
    scale: float = 1.0,
) -> Float[Array, "*tokens heads size"]:
    """Channel i is paired with channel i + size/2. `scale` is applied before the result is rounded."""
    angles = positions[..., None, None].astype(jnp.float32) * rope.frequencies(vectors.shape[-1])
    cos, sin = jnp.cos(angles) * (scale * rope.amplitude), jnp.sin(angles) * (scale * rope.amplitude)
    # Otherwise XLA takes them anew for each head and each half.
    cos, sin = lax.optimization_barrier((cos, sin))
    left, right = jnp.split(vectors, 2, axis=-1)
    return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], -1).astype(vectors.dtype)
