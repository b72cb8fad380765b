"""Where `speedup` leaves what it found, for `eval`, the card and the report.

Timings are of this machine, so they stay in its cache. They go by the drafter's weights: a checkpoint, its
exports and their copies share them, and a drafter that was trained further has none.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from pydantic import TypeAdapter

from jaxdraft import console, files, hub
from jaxdraft.config.commands import DRAFT_TOKEN_COST
from jaxdraft.decode.speedup import Recommendation, Speedups, recommend
from jaxdraft.drafters.config import DrafterConfig
from jaxdraft.errors import DamagedFile

_SAMPLED_ROWS = 16  # of each matrix


@dataclass(frozen=True)
class _Record:
    target: str
    target_fingerprint: str
    speedups: Speedups


def recommendation_for(
    config: DrafterConfig,
    target: str,
    weights: Callable[[], Mapping[str, Any]],
    rates: Sequence[float],
    assumed_cost: float = DRAFT_TOKEN_COST,
) -> Recommendation:
    """`weights` is called only if some drafter of this shape was timed."""
    return recommend(rates, _find(config, target, weights), config.draft_tokens, assumed_cost)


def keep_speedups(config: DrafterConfig, target: str, weights: Mapping[str, Any], speedups: Speedups) -> None:
    record = _Record(target, hub.fingerprint(target), speedups)
    stored = TypeAdapter(_Record).dump_python(record, mode="json")
    files.write_json(_folder(config) / f"{digest_of(weights)}.json", files.with_checksum(stored))


def digest_of(weights: Mapping[str, Any], exported_as: Any = np.float32) -> str:
    """The same for weights in float32 and in bfloat16."""
    digest = hashlib.sha256()
    for name in sorted(name for name in weights if name.endswith(".kernel")):
        rows = np.asarray(weights[name])[:: len(weights[name]) // _SAMPLED_ROWS + 1]
        digest.update(rows.astype(exported_as).astype(ml_dtypes.bfloat16).tobytes())
    return digest.hexdigest()[:16]


def _folder(config: DrafterConfig) -> Path:
    shape = (config.family, config.num_layers, config.layer.hidden_size, config.draft_tokens or 0)
    return files.cache_folder() / "speedups" / "-".join(map(str, shape))


def _find(config: DrafterConfig, target: str, weights: Callable[[], Mapping[str, Any]]) -> Speedups | None:
    if not (folder := _folder(config)).is_dir():
        return None
    loaded = weights()
    paths = (folder / f"{digest_of(loaded, dtype)}.json" for dtype in (np.float32, np.float16))
    if not (path := next(filter(Path.is_file, paths), None)):
        return None
    try:
        record = TypeAdapter(_Record).validate_python(files.verified(files.read_json(path), path))
    except DamagedFile as error:
        console.warn(f"{error} Its timings are not used: `jaxdraft speedup` writes it again.")
        return None
    return record.speedups if hub.same_model(record.target, target, record.target_fingerprint) else None
