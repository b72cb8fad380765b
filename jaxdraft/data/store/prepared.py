"""Prepared data: token ids and loss masks in numbered shards, and a manifest that says when all are there."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxdraft import files, hub
from jaxdraft.data.example import Sample, SampleIndex, readable_samples
from jaxdraft.data.store.prepared_shards import Shard, damaged, open_shard
from jaxdraft.data.store.tensor_files import open_tensors, shard_path
from jaxdraft.errors import DamagedFile, UserError

PREPARED = files.Format("prepared-data", 2)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Version 1 has no checksum, so the fields that every reader needs are looked for."""
    try:
        manifest = PREPARED.read(folder)
    except DamagedFile as error:
        raise damaged(error.path, error.reason) from None
    match manifest:
        case {"target": str(), "complete": True, "shards": int(n), "counts": {"tokens": int()}} if n:
            return manifest
        case {"target": str(), "complete": False}:
            return manifest
    raise DamagedFile(folder / files.MANIFEST, "it is damaged. Prepare the data again, in a new folder")


def own_shard(path: Path, manifest: dict[str, Any]) -> Shard:
    """Refuses a sound shard too, if it was written for another folder or under another name."""
    shard, notes = open_shard(path)
    if shard.checksums is None:
        belongs = manifest["version"] == 1
    else:
        # The target's folder may have moved since.
        origin = notes["origin"] | {"target": manifest["target"]}
        belongs = notes["name"] == path.name and not files.differences(manifest, origin)
    if not belongs:
        raise damaged(path, "it is a copy of another shard")
    return shard


class Prepared:
    """A finished folder. Only the index is kept in memory."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        if not manifest["complete"]:
            raise UserError(f"{folder} is unfinished. Run the same `jaxdraft prepare` again to continue it.")
        self.folder = folder
        self.target_fingerprint: str = manifest.get(hub.FINGERPRINT, "")
        self.target: str = hub.locate(manifest["target"], folder, self.target_fingerprint)
        self._shards = [
            own_shard(shard_path(folder, number), manifest) for number in range(manifest["shards"])
        ]
        indexes = [shard.index for shard in self._shards]
        self._firsts = np.cumsum([0] + [len(shard) for shard in self._shards])
        spans = [index.spans + np.array([self._firsts[n], 0, 0]) for n, index in enumerate(indexes)]
        self.index = SampleIndex(np.concatenate([index.lengths for index in indexes]), np.concatenate(spans))
        if self.index.lengths.sum() != manifest["counts"]["tokens"]:
            raise damaged(folder / files.MANIFEST, "it does not fit the shards")

    def __len__(self) -> int:
        return len(self.index.lengths)

    @property
    def fingerprint(self) -> str:
        """Tells this data from any other, without reading its samples one by one."""
        content = hashlib.sha256()
        for shard in self._shards:
            tensors = open_tensors(shard.path)
            # Version 1 has no checksums of its samples.
            for name in ("lengths", "spans", "checksums" if "checksums" in tensors else "token_ids"):
                content.update(tensors[name][:].tobytes())
        return content.hexdigest()

    def samples(self, numbers: Iterable[int]) -> Iterable[tuple[int, Sample]]:
        return readable_samples(self, numbers)

    def sample(self, number: int) -> Sample:
        shard, slot = self._find(number)
        return shard.sample(slot)

    def place(self, number: int) -> str:
        shard, slot = self._find(number)
        places = open_shard(shard.path)[1]["places"]
        place = places[slot]
        return f"{place}, sample {slot - places.index(place) + 1}" if places.count(place) > 1 else place

    def token_counts(self) -> Int[np.ndarray, "ids"]:
        """How often each id is supervised, up to the largest id in the data, supervised or not."""
        counts = np.zeros(0, np.int64)
        for shard in self._shards:
            joined = shard.whole()
            if (size := int(joined.token_ids.max(initial=-1)) + 1) > len(counts):
                counts, earlier = np.zeros(size, np.int64), counts
                counts[: len(earlier)] = earlier
            np.add.at(counts, joined.token_ids[joined.loss_mask], 1)
        return counts

    def _find(self, number: int) -> tuple[Shard, int]:
        """The shard, and the sample's slot in it."""
        if not 0 <= number < len(self):
            raise IndexError(f"{self.folder} has no sample {number}")
        shard = int(self._firsts.searchsorted(number, side="right")) - 1
        return self._shards[shard], int(number - self._firsts[shard])


def open_prepared(folder: Path | str) -> Prepared:
    return Prepared(Path(folder).expanduser())
