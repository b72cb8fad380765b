"""Tables that are slow to make, kept in the user's cache folder."""

import hashlib
import os

import numpy as np

from jaxdraft import console, files
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.storage.tensor_files import open_checked, write_checked


class DiskCache:
    """One file for each `kind` and `name`. It holds while `fingerprint` stays the same."""

    def __init__(self, kind: str, name: str, fingerprint: str, description: str) -> None:
        stem = hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
        self._path = files.cache_folder() / kind / f"{stem}.safetensors"
        self._notes, self._description = {"fingerprint": fingerprint}, description

    def read(self) -> dict[str, np.ndarray] | None:
        try:
            file = open_checked(self._path)
            if file.notes == self._notes:
                return {name: np.array(tensor[:]) for name, tensor in file.tensors.items()}
        except DamagedFile:
            pass  # It is made again, as a missing one is.
        return None

    def write(self, tables: dict[str, np.ndarray]) -> None:
        try:
            with files.locked(self._path.parent):
                write_checked(self._path, {name: [table] for name, table in tables.items()}, self._notes)
        except UserError:
            pass  # Another process holds the lock: most likely one of the same run, with the same tables.
        except OSError as error:
            console.warn(
                f"{self._description} cannot be kept in {self._path.parent} ({error.strerror}), so each run "
                "will build it again. Set JAXDRAFT_CACHE to a folder that can be written."
            )
