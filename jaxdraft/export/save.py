"""Writing a drafter for an engine: config.json, model.safetensors and the files beside them.

People share an export, so it names a local target without its path, which only this machine remembers.
"""

import dataclasses
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax.typing import ArrayLike

from jaxdraft import console, files, hub
from jaxdraft.drafters.config import DrafterConfig
from jaxdraft.drafters.engines import OWN_WEIGHTS, STAMP, STAMP_VERSION, ExportFormat
from jaxdraft.drafters.families import family_of
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.export.names import public_name
from jaxdraft.hub import CONFIG, WEIGHTS
from jaxdraft.models.architecture import TargetConfig

_STAGING = ".export.partial"
_SEAL = "\n<!-- jaxdraft "
_CHECKSUM, _CONFIG_COPY = "jaxdraft_checksum", "jaxdraft_config"
_ORIGIN = ("jaxdraft_target_fingerprint", "jaxdraft_samples")


class Origin(NamedTuple):
    """What a drafter was trained on. Either is empty if it is not known."""

    fingerprint: str = ""  # of the target
    samples: str = ""


class Metadata:
    """That of an export's weights file, with checksums of its tensors and of the files beside it. Other
    trainers' drafters have none, and the first release wrote only the files' checksums."""

    def __init__(self, weights: Path) -> None:
        try:
            with safetensors.safe_open(weights, "numpy") as file:
                self._path, self._values = weights, file.metadata() or {}
        except (OSError, safetensors.SafetensorError) as error:
            reason = f"{error}. If it is cut short or a Git LFS pointer, get it again"
            raise DamagedFile(weights, reason) from error

    @property
    def origin(self) -> Origin:
        return Origin(*(self._values.get(key, "") for key in _ORIGIN))

    def file_checksums(self) -> dict[str, str] | None:
        """By name, or None if jaxdraft did not write this file. Raises `DamagedFile`."""
        if STAMP not in self._values and _CHECKSUM not in self._values:
            return None
        try:
            return dict(json.loads(self._values[STAMP]))
        except (KeyError, ValueError, TypeError):
            raise DamagedFile(self._path, "its metadata is damaged") from None

    def config_before_change(self, config: Path) -> dict[str, Any] | None:
        """Warns if `config` is not the exported one, and then returns that where there is a copy."""
        checksums = self.file_checksums()
        if checksums is None or checksums.get(CONFIG) == _sha256(config.read_bytes()):
            return None
        console.warn(
            f"{config} is not the one that was exported with {self._path.name}. If nobody edited it, one of "
            "them is damaged: export the drafter again."
        )
        copy = self._values.get(_CONFIG_COPY, "")
        return json.loads(copy) if _sha256(copy.encode()) == checksums.get(CONFIG) else None

    def require_unchanged(self, tensors: Mapping[str, np.ndarray]) -> None:
        if _CHECKSUM in self._values and self._values[_CHECKSUM] != _checksum(tensors, self._values):
            raise UserError(
                f"{self._path} has changed since it was exported. Copy or export it again. If you changed "
                f"its tensors on purpose, save them without the metadata key {_CHECKSUM}."
            )


def export_drafter(
    config: DrafterConfig,
    weights: Mapping[str, ArrayLike],
    target: TargetConfig,
    folder: Path,
    format: ExportFormat = "hf",
    dtype: str = "bfloat16",
    draft_tokens: int = 3,
    beside: Mapping[str, str] | None = None,
    origin: Origin | None = None,
    own_weights: Collection[str] = (),
    public: bool = False,
) -> None:
    """Writes into a new or empty folder, or over an earlier export. `beside` has more files' texts.

    speculators opens the target that its format names. So a target that is only a folder keeps its path
    there, unless the export is to be `public`.
    """
    config.require_exportable(format)
    adapter = family_of(config).adapter
    config, tensors = adapter.to_hf(config, weights, format)
    name = public_name(target.name)
    shown = dataclasses.replace(target, name=name) if public or hub.is_hub_name(name) else target
    stored = adapter.config_json(config, shown, format, dtype, draft_tokens)
    named = _name_in_stamp(target.name, folder)
    origin = origin or Origin(hub.fingerprint(target.name))
    stored[STAMP] = {"version": STAMP_VERSION, **named, OWN_WEIGHTS: sorted(own_weights)}
    texts = {**(beside or {}), CONFIG: json.dumps(stored, indent=2) + "\n"}
    tensors = {name: _converted(name, tensor, dtype) for name, tensor in tensors.items()}
    with files.locked(folder):
        earlier = _replaceable_files(folder, texts)
        require_same_target(folder, target.name, origin.fingerprint)
        _write(folder, tensors, texts, origin, earlier)


def require_same_target(folder: Path, target: str, fingerprint: str = "") -> None:
    """Of the export that is there, if there is a whole one."""
    try:
        stored, known_as = files.read_json(folder / CONFIG), Metadata(folder / WEIGHTS).origin.fingerprint
    except DamagedFile:
        return
    found = find_target(stored, folder, known_as)
    if found and not hub.same_model(found, target, known_as, fingerprint):
        raise UserError(
            f"{folder} holds a drafter that was made for {hub.other_model(found, target)}. This export would "
            "replace it. Remove it, or choose another --save-path."
        )


def earlier_export(folder: Path) -> dict[str, str]:
    """The checksums of the files of the export that is there, if any. Refuses a folder of other files."""
    try:
        checksums = Metadata(folder / WEIGHTS).file_checksums()
    except DamagedFile:
        checksums = {} if _is_stamped(folder / CONFIG) else None
    if checksums is None:
        files.require_empty(folder)
    return checksums or {}


def unedited(folder: Path, name: str) -> str | None:
    """The text of a file of the export in this folder, if there is one and it is as jaxdraft wrote it."""
    with suppress(DamagedFile, OSError):
        checksums, content = Metadata(folder / WEIGHTS).file_checksums(), (folder / name).read_bytes()
        if checksums and _is_as_written(content, checksums.get(name)):
            return content.decode()
    return None


def sealed(markdown: str) -> str:
    """With its own checksum, so that it can replace a card without a change to the weights' metadata."""
    return f"{markdown}{_SEAL}{_sha256(markdown.encode())[:16]} -->\n"


def recorded_names(stored: dict[str, Any]) -> list[str]:
    """Of the target in any drafter's config.json, the most exact first."""
    paths = [(STAMP, "target"), ("speculators_config", "verifier", "name_or_path")]
    names = [_text_at(stored, keys) for keys in paths]
    with suppress(OSError, ValueError):
        names.insert(0, os.fsdecode(_path_record(_text_at(stored, (STAMP, "target_key"))).read_bytes()))
    return [name for name in names if name]


def find_target(stored: dict[str, Any], export: Path, fingerprint: str) -> str | None:
    found = [hub.locate(name, export, fingerprint) for name in recorded_names(stored)]
    return next((name for name in found if hub.is_at_hand(name)), found[0] if found else None)


def _name_in_stamp(model: str, export: Path) -> dict[str, str]:
    if not Path(model).is_absolute():
        return {"target": model}
    key = _sha256(os.fsencode(model))[:16]
    with suppress(OSError), files.atomic(_path_record(key)) as partial:
        partial.write_bytes(os.fsencode(model))
    return {"target": public_name(model, export), "target_key": key}


def _text_at(value: Any, keys: tuple[str, ...]) -> str:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""


def _path_record(key: str) -> Path:
    """The file in which this machine keeps the path of a local target."""
    return files.cache_folder() / "targets" / Path(key).name


def _is_stamped(config: Path) -> bool:
    try:
        return STAMP in files.read_json(config)
    except DamagedFile:
        return False


def _replaceable_files(folder: Path, texts: dict[str, str]) -> list[str]:
    """A file may go if it is as jaxdraft wrote it, or as it is about to be written."""
    checksums = earlier_export(folder)
    written = [path.name for path in folder.glob("*") if path.name in {*checksums, *texts}]
    for name in written:
        content = (folder / name).read_bytes()
        if not _is_as_written(content, checksums.get(name)) and content != texts.get(name, "").encode():
            raise UserError(
                f"{folder / name} was changed after jaxdraft wrote it, and this export would overwrite it. "
                "Move it away, or choose another --save-path."
            )
    return written


def _is_as_written(content: bytes, checksum: str | None) -> bool:
    text = content.decode(errors="replace")
    return _sha256(content) == checksum or text == sealed(text.rpartition(_SEAL)[0])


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
    folder: Path, tensors: dict[str, np.ndarray], texts: dict[str, str], origin: Origin, earlier: list[str]
) -> None:
    """No reader takes a folder without config.json for a drafter, so that file goes first and comes last."""
    staging = folder / _STAGING
    staging.mkdir(exist_ok=True)
    try:
        for name, text in texts.items():
            files.write_text(staging / name, text)
        with files.atomic(staging / WEIGHTS) as partial:
            safetensors.numpy.save_file(tensors, partial, _new_metadata(tensors, texts, origin))
            shutil.copymode(staging / CONFIG, partial)  # An engine often runs as another user.
        for name in (CONFIG, *earlier):
            (folder / name).unlink(missing_ok=True)
        for name in (WEIGHTS, *texts):
            (staging / name).replace(folder / name)
    except safetensors.SafetensorError as error:
        raise UserError(f"{folder / WEIGHTS} cannot be written: {error}") from error
    finally:
        shutil.rmtree(staging)


def _new_metadata(tensors: Mapping[str, np.ndarray], texts: dict[str, str], origin: Origin) -> dict[str, str]:
    checksums = json.dumps({name: _sha256(text.encode()) for name, text in texts.items()})
    covered = {STAMP: checksums, **dict(zip(_ORIGIN, origin, strict=True))}
    return covered | {"format": "pt", _CHECKSUM: _checksum(tensors, covered), _CONFIG_COPY: texts[CONFIG]}


def _checksum(tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> str:
    total = zlib.crc32("".join(metadata.get(key, "") for key in (STAMP, *_ORIGIN)).encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype.name} {tensor.shape}".encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
