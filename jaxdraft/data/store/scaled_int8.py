"""`int8` as stores of versions 1 and 2 have it: `code * step * channel scale`, and a few values kept aside.

Its scales are a shard's own, so it is no `Codec`. A shard codes and decodes it, and gives bfloat16 states.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxdraft.data.quantize import BFLOAT16, blocks

FIELDS = ".codes", ".steps", ".outlier_channels", ".outlier_values"
SCALES = ".scales"

_LARGEST_CODE = 127
_CALIBRATION_TOKENS = 256
_ENOUGH_TOKENS = 32  # to believe that a channel is quiet


def is_used_by(manifest: dict[str, Any]) -> bool:
    return manifest["storage"] == "int8" and manifest["version"] < 3


def encode(pieces: Sequence[Float[np.ndarray, "tokens *states hidden"]]) -> dict[str, list[np.ndarray]]:
    """A shard's tensors, for its states of one kind."""
    stride = 1 + sum(map(len, pieces)) // _CALIBRATION_TOKENS
    scales = _channel_scales(np.concatenate([piece[::stride] for piece in pieces]))
    coded = [
        _quantize(piece[block], scales) for piece in pieces for block in blocks(piece.shape) or [slice(0)]
    ]
    return {SCALES: [scales], **dict(zip(FIELDS, map(list, zip(*coded, strict=True)), strict=True))}


def decode(arrays: Sequence[np.ndarray], scales: np.ndarray) -> Float[np.ndarray, "tokens *states hidden"]:
    codes, steps, outlier_channels, outlier_values = arrays
    states = np.empty(codes.shape, BFLOAT16)
    for block in blocks(states.shape):
        states[block] = codes[block] * steps[block].astype(np.float32) * scales
    np.put_along_axis(states, outlier_channels, outlier_values, -1)
    return states


def _channel_scales(states: np.ndarray) -> Float[np.ndarray, "*states hidden"]:
    """Each channel's usual size, relative to the others. Quantiles ignore the outlier tokens."""
    if len(states) == 0:
        return np.ones(states.shape[1:], np.float32)
    sizes = np.quantile(np.abs(states.astype(np.float32)), 0.75, axis=0, method="lower")
    # Dead channels count as large, so that they do not make the reference zero.
    small = np.quantile(np.where(sizes > 0, sizes, np.inf), 0.25, axis=-1, keepdims=True, method="lower")
    # A channel that was quiet in these tokens may not be in others, where it would inflate the step.
    floor = 2.0**-3 if len(states) >= _ENOUGH_TOKENS else 1.0
    return np.clip(sizes / small, floor, 2.0**20)


def _quantize(states: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, ...]:
    rest = states.shape[-1] - min(max(0, (states.shape[-1] - 36) // 48), 32)
    levelled = states.astype(np.float32) / scales
    outliers = np.argpartition(np.abs(levelled), rest - 1, axis=-1)[..., rest:]
    np.put_along_axis(levelled, outliers, 0, -1)
    # Rounding a step to bfloat16 shrinks it by 1/256 at most, so the largest code still rounds to 127.
    largest = np.abs(levelled).max(axis=-1, keepdims=True)
    steps = np.maximum(largest / _LARGEST_CODE, np.finfo(np.float32).tiny).astype(BFLOAT16)
    codes = np.rint(levelled / steps.astype(np.float32)).astype(np.int8)
    return codes, steps, outliers.astype(np.uint16), np.take_along_axis(states, outliers, -1)
