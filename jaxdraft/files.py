"""Writing files so that a crash leaves nothing that looks whole, and the manifests of stored formats."""

import fcntl
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxdraft.errors import DamagedFile, UserError

MANIFEST = "manifest.json"
_PARTIAL = ".partial"
_CHECKSUM = "jaxdraft_crc32"

# A wheel carries the configs inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@dataclass(frozen=True)
class Format:
    """A kind of folder that jaxdraft writes, told by its manifest, which has a checksum from version 2 on."""

    kind: str
    version: int

    def holds(self, folder: Path) -> bool:
        """Raises `DamagedFile` if a manifest is there, but cannot be trusted to say."""
        path = folder / MANIFEST
        return path.is_file() and self._load(path).get("kind") == self.kind

    def read(self, folder: Path) -> dict[str, Any]:
        if not self.holds(folder):
            raise UserError(f"{folder} is not a {self.kind} folder: it has no {MANIFEST} of that kind.")
        manifest = self._load(folder / MANIFEST)
        version = manifest.get("version")
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise UserError(
                f"{folder / MANIFEST} has format version {version}, and this jaxdraft reads up to version "
                f"{self.version}. Upgrade jaxdraft."
            )
        return manifest

    def write(self, folder: Path, fields: dict[str, Any]) -> None:
        """`fields` may name an earlier version, for a folder that keeps it."""
        manifest = {"kind": self.kind, "version": self.version, **fields}
        write_json(folder / MANIFEST, with_checksum(manifest) if manifest["version"] > 1 else manifest)

    def claim(self, folder: Path, identity: dict[str, Any]) -> dict[str, Any]:
        """Starts a folder, or reopens one that was started with the same `identity`. Returns its manifest."""
        if not self.holds(folder):
            require_empty(folder)
            self.write(folder, identity)
        manifest = self.read(folder)
        require_same(folder, manifest, json.loads(json.dumps(identity)))
        return manifest

    def _load(self, path: Path) -> dict[str, Any]:
        """A later version may have another kind of checksum."""
        manifest = read_json(path)
        version = manifest.get("version")
        if manifest.get("kind") != self.kind or not isinstance(version, int):
            return verified(manifest, path, required=False)
        return manifest if version > self.version else verified(manifest, path, required=version > 1)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{_PARTIAL}")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # A full disk names no file.
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise DamagedFile(path, str(error.strerror)) from error
    except (ValueError, RecursionError) as error:
        raise DamagedFile(path, f"it is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise DamagedFile(path, "it must hold a JSON object")
    return value


def with_checksum(record: dict[str, Any]) -> dict[str, Any]:
    """The record with a checksum of its content, which does not depend on how its JSON is laid out."""
    text = json.dumps(json.loads(json.dumps(record)), sort_keys=True)
    return record | {_CHECKSUM: f"{zlib.crc32(text.encode()):08x}"}


def verified(stored: dict[str, Any], path: Path, required: bool = True) -> dict[str, Any]:
    """The inverse of `with_checksum`. Unless one is `required`, a record without one passes as it is."""
    record = {key: value for key, value in stored.items() if key != _CHECKSUM}
    if (required or _CHECKSUM in stored) and with_checksum(record)[_CHECKSUM] != stored.get(_CHECKSUM):
        raise DamagedFile(path, "it has changed since it was written")
    return record


def cache_folder() -> Path:
    """For what can be made again."""
    import platformdirs  # `gpu-check` loads this module before it has unpacked the dependencies.

    return Path(os.environ.get("JAXDRAFT_CACHE") or platformdirs.user_cache_dir("jaxdraft"))


def natural_order(path: Path | str) -> tuple[str, str]:
    """A sort key that puts data_9 before data_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other jaxdraft processes out of a folder. The lock ends with the process, however it dies.

    Take it before looking at what the folder holds. A new folder that is left empty is removed again.
    """
    _require_no_file(folder)
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        if not _lock(descriptor, folder):
            raise UserError(
                f"Another jaxdraft process is writing to {folder}. Stop it, or choose another --save-path."
            )
        stack.callback(_remove_empty, new)
        yield


def require_empty(folder: Path) -> None:
    _require_no_file(folder)
    if folder.exists() and any(not entry.name.endswith(_PARTIAL) for entry in folder.iterdir()):
        raise UserError(f"{folder} holds files that this command did not write. Choose another --save-path.")


def require_same(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := differences(before, now):
        raise UserError(
            f"{folder} was started with other settings: {'; '.join(changes)}. "
            "Restore them to continue, or choose another --save-path."
        )


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Names each key of `now` whose value differs in `before`, looking into nested objects."""
    found = []
    for key, value in now.items():
        old = before.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            found += differences(old, value)
        elif old != value:
            found.append(f"{key} was {old}, and is now {value}")
    return found


def _lock(descriptor: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), folder.stat())  # Its last holder may have removed it.
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:
        return True  # Some network file systems cannot lock a folder, and must still be usable.


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _require_no_file(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. --save-path must name a folder.")
