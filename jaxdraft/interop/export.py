"""Writing a drafter for an engine: config.json, model.safetensors and what lies beside them."""

import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax.typing import ArrayLike

from jaxdraft import files, hub
from jaxdraft.drafters.config import DrafterConfig
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.serving import OWN_ENDS, STAMP, STAMP_VERSION, ExportFormat
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.hub import CONFIG, WEIGHTS
from jaxdraft.interop import seal, target_names
from jaxdraft.models.architecture import TargetConfig

_STAGING = ".export.partial"


def export_drafter(
    config: DrafterConfig,
    weights: Mapping[str, ArrayLike],
    target: TargetConfig,
    folder: Path,
    format: ExportFormat = "hf",
    dtype: str = "bfloat16",
    draft_tokens: int = 3,
    beside: Mapping[str, str] | None = None,
    origin: seal.Origin | None = None,
    own_ends: Collection[str] = (),
) -> None:
    """Writes into a new or empty folder, or over an earlier export. `beside` has more files' texts."""
    stored, tensors = family_of(config).to_engine(config, weights, target, format, dtype, draft_tokens)
    named = target_names.name_in_stamp(target.name, folder)
    origin = origin or seal.Origin(hub.fingerprint(target.name))
    stored[STAMP] = {"version": STAMP_VERSION, **named, OWN_ENDS: sorted(own_ends)}
    texts = {**(beside or {}), CONFIG: json.dumps(stored, indent=2) + "\n"}
    tensors = {name: _converted(name, tensor, dtype) for name, tensor in tensors.items()}
    with files.locked(folder):
        earlier = _replaceable_files(folder, texts)
        require_same_target(folder, target.name, origin.fingerprint)
        _write(folder, tensors, texts, origin, earlier)


def require_same_target(folder: Path, target: str, fingerprint: str = "") -> None:
    """Of the export that is there, if there is a whole one."""
    try:
        stored, known_as = files.read_json(folder / CONFIG), seal.origin_of(folder / WEIGHTS).fingerprint
    except DamagedFile:
        return
    found = target_names.find_target(stored, folder, known_as)
    if found and not hub.same_model(found, target, known_as, fingerprint):
        raise UserError(
            f"{folder} holds a drafter that was made for {hub.other_model(found, target)}. This export would "
            "replace it. Remove it, or choose another --save-path."
        )


def earlier_export(folder: Path) -> dict[str, str]:
    """The digests of the files of the export that is there, if any. Refuses a folder of other files."""
    try:
        digests = seal.vouched_files(folder / WEIGHTS)
    except DamagedFile:
        digests = {} if _is_stamped(folder / CONFIG) else None
    if digests is None:
        files.require_empty(folder)
    return digests or {}


def _is_stamped(config: Path) -> bool:
    try:
        return STAMP in files.read_json(config)
    except DamagedFile:
        return False


def _replaceable_files(folder: Path, texts: dict[str, str]) -> list[str]:
    """A file may go if it is as jaxdraft wrote it, or as it is about to be written."""
    digests = earlier_export(folder)
    written = [path.name for path in folder.glob("*") if path.name in {*digests, *texts}]
    for name in written:
        content = (folder / name).read_bytes()
        if seal.digest(content) != digests.get(name) and content != texts.get(name, "").encode():
            raise UserError(
                f"{folder / name} was changed after jaxdraft wrote it, and this export would overwrite it. "
                "Move it away, or choose another --save-path."
            )
    return written


def _converted(name: str, weight: np.ndarray, dtype: str) -> np.ndarray:
    if weight.dtype.kind in "ib":  # A vocabulary's map.
        return weight
    with np.errstate(over="ignore"):
        converted = weight.astype(jnp.dtype(dtype), order="C")
    if np.isfinite(converted).all():
        return converted
    if not np.isfinite(weight).all():
        raise UserError(f"The weight {name} holds NaN or infinity. Export an earlier --step.")
    raise UserError(
        f"The weight {name} reaches {float(np.abs(weight).max()):.3g}, which overflows {dtype}. "
        f"Export with --export-dtype {'bfloat16' if dtype == 'float16' else 'float32'}."
    )


def _write(
    folder: Path,
    tensors: dict[str, np.ndarray],
    texts: dict[str, str],
    origin: seal.Origin,
    earlier: list[str],
) -> None:
    """No reader takes a folder without config.json for a drafter, so that file goes first and comes last."""
    staging = folder / _STAGING
    staging.mkdir(exist_ok=True)
    try:
        for name, text in texts.items():
            files.write_text(staging / name, text)
        with files.atomic(staging / WEIGHTS) as partial:
            safetensors.numpy.save_file(tensors, partial, seal.metadata_for(tensors, texts, origin))
            shutil.copymode(staging / CONFIG, partial)  # An engine often runs as another user.
        for name in (CONFIG, *earlier):
            (folder / name).unlink(missing_ok=True)
        for name in (WEIGHTS, *texts):
            (staging / name).replace(folder / name)
    except safetensors.SafetensorError as error:
        raise UserError(f"{folder / WEIGHTS} cannot be written: {error}") from error
    finally:
        shutil.rmtree(staging)
