"""An export's weights file vouches for its own tensors and for the files beside it, in its metadata.

Other trainers' drafters have no such metadata, and exports of the first release lack the checksum and
the copy of their config.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from jaxdraft import console
from jaxdraft.drafters.serving import STAMP
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.hub import CONFIG

_CHECKSUM, _CONFIG_COPY = "jaxdraft_checksum", "jaxdraft_config"


class Origin(NamedTuple):
    """What a drafter was trained on. Either is empty if it is not known."""

    fingerprint: str = ""  # of the target
    samples: str = ""


_ORIGIN = Origin("jaxdraft_target_fingerprint", "jaxdraft_samples")


def metadata_for(
    tensors: Mapping[str, np.ndarray], texts: Mapping[str, str], origin: Origin
) -> dict[str, str]:
    digests = json.dumps({name: digest(text.encode()) for name, text in texts.items()})
    return {
        "format": "pt",
        STAMP: digests,
        _CHECKSUM: _checksum(tensors, digests + "".join(origin)),
        _CONFIG_COPY: texts[CONFIG],
        **dict(zip(_ORIGIN, origin, strict=True)),
    }


def origin_of(weights: Path) -> Origin:
    metadata = _metadata(weights)
    return Origin(*(metadata.get(key, "") for key in _ORIGIN))


def vouched_files(weights: Path) -> dict[str, str] | None:
    """Their digests by name, or None if jaxdraft did not write this file. Raises `DamagedFile`."""
    metadata = _metadata(weights)
    if STAMP not in metadata and _CHECKSUM not in metadata:
        return None
    try:
        return dict(json.loads(metadata[STAMP]))
    except (KeyError, ValueError, TypeError):
        raise DamagedFile(weights, "its metadata is damaged") from None


def config_before_change(weights: Path, config: Path) -> dict[str, Any] | None:
    """Warns if `config` is not the exported one, and then returns that where there is a copy."""
    digests = vouched_files(weights)
    if digests is None or digests.get(CONFIG) == digest(config.read_bytes()):
        return None
    console.warn(
        f"{config} is not the one that was exported with {weights.name}. If nobody edited it, one of "
        "them is damaged: export the drafter again."
    )
    copy = _metadata(weights).get(_CONFIG_COPY, "")
    return json.loads(copy) if digest(copy.encode()) == digests.get(CONFIG) else None


def require_whole(weights: Path, tensors: Mapping[str, np.ndarray]) -> None:
    metadata = _metadata(weights)
    vouched = "".join(metadata.get(key, "") for key in (STAMP, *_ORIGIN))
    if _CHECKSUM in metadata and metadata[_CHECKSUM] != _checksum(tensors, vouched):
        raise UserError(
            f"{weights} has changed since it was exported. Copy or export it again. If you changed its "
            f"tensors on purpose, save them without the metadata key {_CHECKSUM}."
        )


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _metadata(weights: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(weights, "numpy") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise DamagedFile(
            weights, f"{error}. If it is cut short or a Git LFS pointer, get it again"
        ) from error


def _checksum(tensors: Mapping[str, np.ndarray], vouched: str) -> str:
    total = zlib.crc32(vouched.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype.name} {tensor.shape}".encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"
