"""The teacher of a traced target: which stored tensors it is made of, and the proof that it is right."""

import math
import re
from collections.abc import Mapping
from typing import NoReturn, TypeVar

import numpy as np

from jaxdraft import hub
from jaxdraft.config.target import HeadConfig
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.hf_config import SUPPORTED_HEADS
from jaxdraft.models.target import read_target_head

# By the worker's type. On SmolLM2 in bfloat16, a right head is off by 0.3%, and a scale of 0.95 by 5%.
MOST_ERROR = {"bfloat16": 0.02, "float32": 0.001}
IN_A_BATCH = 5  # times as much, between a row and itself in a batch, which rounds otherwise in every layer
_COMPARED_ROWS = 256

Key = TypeVar("Key")


def measure_head(target: TargetConfig, token_ids: np.ndarray, trace: Mapping[str, np.ndarray]) -> HeadConfig:
    """Tensors are known by their values, since transformers renames and ties them as it loads."""
    name, hidden, most = target.name, target.layer.hidden_size, MOST_ERROR[trace["embeddings"].dtype.name]
    trace = {key: array.astype(np.float32) for key, array in trace.items()}

    def refuse(reason: str) -> NoReturn:
        raise UserError(
            f"{name} {reason}, so jaxdraft would train toward the wrong distribution. {SUPPORTED_HEADS}"
        )

    def closest(candidates: Mapping[Key, np.ndarray], wanted: np.ndarray, otherwise: str) -> Key:
        errors = {key: relative_error(values, wanted) for key, values in candidates.items()}
        close = [key for key in errors if errors[key] <= most]
        return min(close, key=errors.__getitem__) if close else refuse(otherwise)

    if not np.isfinite(trace["logits"]).all():
        raise UserError(f"{name}'s logits are not finite. Check its weights, or try --dtype float32.")
    if relative_error(trace["tapped"][0, : len(token_ids), 0], trace["last_state"]) > IN_A_BATCH * most:
        raise UserError(f"{name}'s states change with the tokens that follow. A target must be causal.")
    bias, level, zigzag = trace["norm_of_zero_level_and_zigzag"]
    if bias.any() or relative_error(abs(level), abs(zigzag)) > most:
        refuse("ends in a LayerNorm, or in another norm that centres its input or has a bias")

    outside_layers = (key for key in hub.tensor_names(name) if not re.search(r"\.\d+\.", key))
    shapes = hub.tensor_shapes(name, outside_layers)
    matrices, vectors = (
        hub.read_tensors(name, [key for key in sorted(shapes) if shapes[key] == shape])
        for shape in ((target.vocab_size, hidden), (hidden,))
    )
    inputs, products = trace["head_input"], trace["products"][:, :_COMPARED_ROWS]
    embedding = closest(
        {key: matrix[token_ids] for key, matrix in matrices.items()},
        trace["embeddings"],
        "does not store its embedding as a plain matrix (it may be quantized)",
    )
    head = closest(
        {key: inputs @ matrix[:_COMPARED_ROWS].astype(np.float32).T for key, matrix in matrices.items()},
        products,
        "has a head that is not a product with a stored matrix (it may be quantized, or have a bias)",
    )
    gains = {**vectors, "": np.zeros(hidden)}
    final_norm, offset = closest(
        {(key, offset): gain.astype(np.float32) + offset for key, gain in gains.items() for offset in (0, 1)},
        level,
        "has a final norm whose gain is not among its stored weights",
    )
    del matrices

    scale, cap = trace["scale_and_cap"].tolist()
    scale *= float(np.linalg.norm(inputs) / np.linalg.norm(trace["normed"]))  # Some scale before the head.
    config = HeadConfig(_rounded(scale), _rounded(cap) or None, embedding, head, final_norm, offset)
    teacher = read_target_head(name, config)
    logits = teacher.logits(teacher.normed(trace["last_state"], target.layer.rms_norm_eps))
    if not (error := relative_error(logits, trace["logits"])) <= most:
        refuse(f"gives logits that differ from its final norm's and head's by {error:.1%}")
    return config


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """Of the median row."""
    if found.shape != wanted.shape:
        return math.inf
    lengths = np.linalg.norm(wanted, axis=-1) + 1e-30
    return float(np.median(np.linalg.norm(found.astype(np.float32) - wanted, axis=-1) / lengths))


def _rounded(value: float) -> float:
    """To the digits that float32 measures, which makes a scale of 1 exact."""
    return float(f"{value:.6g}")
