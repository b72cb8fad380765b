"""The folder `turns/` of a run: which stores it should hold now, and freeing those that it should not."""

import base64
import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from jaxdraft import console, files
from jaxdraft.data.dataset import FeatureInfo, SampleSet
from jaxdraft.data.fingerprint import Counted
from jaxdraft.data.views import RotationFeatures, Select
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.jobs.extract import is_whole, remove_store, skipped_in
from jaxdraft.storage.store import STORE, Store

_FORMAT = files.Format("set of turns", 2)
_NAMES = _HELD_OUT, _ROTATION = "held-out", "turn"


def stores_in(folder: Path) -> list[Path]:
    """Those whose extraction has begun."""
    found = (path for name in _NAMES for path in folder.glob(f"{name}-{'?' * 12}"))
    return [path for path in found if (path / files.MANIFEST).exists()]


def is_planned_for(folder: Path, samples: SampleSet) -> bool:
    kind = _read(folder).get("features")
    return bool(kind and kind.startswith(cast(Counted, samples).fingerprint))


def require_same_states(folder: Path, boundaries: tuple[int, ...], storage: str) -> None:
    if kind := _read(folder).get("features"):
        before = kind.partition(" ")[2].rsplit(" ", 1)
        flags = ("--target-layer-ids", "--hidden-states-dtype")
        both = (dict(zip(flags, each, strict=True)) for each in (before, (str(boundaries), storage)))
        files.require_same(folder.parent, *both)


def _read(folder: Path) -> dict[str, Any]:
    try:
        return _FORMAT.read(folder) if _FORMAT.holds(folder) else {}
    except DamagedFile as error:
        console.warn(f"{error} The rotation is planned again.")
    _FORMAT.write(folder, record := {"stores": {path.name: "" for path in stores_in(folder)}})
    return record


@dataclass(frozen=True)
class FeatureCache:
    """A store is named after its content, so a rotation that is planned again finds what it has."""

    folder: Path
    samples: SampleSet
    info: FeatureInfo

    def portions(self) -> dict[Path, Select]:
        """The samples that stay for the whole run, and then this rotation's."""
        return {
            self.folder / name: Select(self.samples, np.frombuffer(base64.b64decode(text), "<u4").astype(int))
            for name, text in self._own().get("stores", {}).items()
        }

    def lacking(self) -> dict[Path, Select]:
        """Those that are yet to be extracted. Nothing but bad samples leave no store."""
        return {
            path: each
            for path, each in self.portions().items()
            if not is_whole(path) and len(skipped_in(path, each)) < len(each.numbers)
        }

    def plans_for(self, numbers: np.ndarray) -> bool:
        planned = np.concatenate([np.zeros(0, int), *(each.numbers for each in self.portions().values())])
        return bool(np.isin(numbers, planned).all())

    @property
    def budget(self) -> float | None:
        return self._own().get("budget")

    @property
    def control(self) -> str | None:
        """The target's states for a fixed prompt, as the job's first store has them, whatever its data."""
        record = _read(self.folder)
        same_states = record.get("features", "").endswith(self._kind.partition(" ")[2])
        stores = (STORE.read(path) for path in self.portions() if is_whole(path))
        kept = record["control"] if same_states else None
        return kept or next((store.get("control") for store in stores), None)

    @property
    def skipped(self) -> dict[int, str]:
        """Why samples have no states, by their numbers, from the first rotation on."""
        found = {int(number): reason for number, reason in self._own().get("skipped", {}).items()}
        for path, each in self.portions().items():
            found |= {int(each.numbers[own]): reason for own, reason in skipped_in(path, each).items()}
        return found

    def features(self) -> RotationFeatures:
        stored = [
            (Store(path), np.delete(each.numbers, list(skipped_in(path, each))))
            for path, each in self.portions().items()
            if is_whole(path)
        ]
        return RotationFeatures(self.samples, self.info, stored, self.skipped)

    def require_planned_with(self, settings: dict[str, Any]) -> None:
        """Raises if other settings would throw away a rotation that is extracted, or partly so."""
        record = _read(self.folder)
        if not (
            stores_in(self.folder) and any(name.startswith(_ROTATION) for name in record.get("stores", ()))
        ):
            return
        changes = files.differences(record["settings"], settings) if "settings" in record else []
        if record.get("features", self._kind) != self._kind:
            changes.append("--data-path had other samples")
        if changes:
            raise UserError(
                f"{self.folder} holds the first rotation of a run with other rows: {'; '.join(changes)}. "
                "Restore the settings, or delete that folder to extract again. With --rows-per-step, the "
                "rows are the same on any number of devices."
            )

    def plan(
        self, held_out: np.ndarray, rotation: np.ndarray, budget: float, settings: dict[str, Any]
    ) -> None:
        """Records the stores that come next before it frees the others, so that a kill strands none."""
        record, stores = _read(self.folder) or _FORMAT.claim(self.folder, {}), {}
        for name, numbers in zip(_NAMES, (held_out, rotation), strict=True):
            if len(numbers):
                content = np.sort(numbers).astype("<u4").tobytes()
                digest = hashlib.sha256(self._kind.encode() + content).hexdigest()[:12]
                stores[f"{name}-{digest}"] = base64.b64encode(content).decode()
        done = {*record.get("stores", ()), *record.get("freeing", ())} - stores.keys()
        known = {"features": self._kind, "control": self.control, "skipped": self.skipped}
        planned = {"budget": budget, "settings": settings, "stores": stores, "freeing": sorted(done)}
        _FORMAT.write(self.folder, known | planned)
        self.free()

    def free(self) -> None:
        for name in _read(self.folder).get("freeing", ()):
            remove_store(self.folder / name)

    @cached_property
    def _kind(self) -> str:
        return f"{cast(Counted, self.samples).fingerprint} {self.info.boundaries} {self.info.codec.name}"

    def _own(self) -> dict[str, Any]:
        """The record, unless it is of other data."""
        record = _read(self.folder)
        return record if record.get("features") == self._kind else {}
