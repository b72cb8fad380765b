"""Prepared data: token ids and loss masks in numbered shards, and a manifest that says when all are there."""

import hashlib
import itertools
import json
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from jaxdraft import files, hub
from jaxdraft.data.dataset import Counts, Dataset, FeatureInfo, Sample, SampleIndex
from jaxdraft.data.views import Concat
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.storage.tensor_files import StoredArray, shard_path

_ID_TYPE = np.dtype(np.int32)
_CHANGED = "it is damaged"

PREPARED = files.Format("prepared-data", 2)


@dataclass
class Outcome:
    """What became of one conversation."""

    place: str
    samples: list[Sample] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    skipped: str | None = None  # the reason


class Prepared(Concat):
    """A finished folder. Only the index is kept in memory."""

    parts: tuple["Shard", ...]

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        if not manifest["complete"]:
            raise UserError(f"{folder} is unfinished. Run the same `jaxdraft prepare` again to continue it.")
        self.folder = folder
        self.target_fingerprint: str = manifest.get(hub.FINGERPRINT, "")
        self.target: str = hub.locate(manifest["target"], folder, self.target_fingerprint)
        self.tokenizer_digest: str | None = manifest.get("tokenizer_vocabulary_digest")  # if made from text
        super().__init__([own_shard(shard_path(folder, n), manifest) for n in range(manifest["shards"])])
        if self.index.lengths.sum() != manifest["counts"]["tokens"]:
            raise _damaged(folder / files.MANIFEST, "it does not fit the shards")

    @cached_property
    def fingerprint(self) -> str:
        """Tells this data from any other, without reading its samples one by one."""
        content = hashlib.sha256()
        for shard in self.parts:
            ids = shard.token_ids[:] if shard.checksums is None else shard.checksums
            for table in (shard.index.lengths, shard.index.spans, ids):
                content.update(table.tobytes())
        return content.hexdigest()

    def feature_info(self, new: FeatureInfo) -> FeatureInfo:
        """Of features like the `new` ones, from the target that this data was prepared for."""
        return replace(new, target=self.target, target_fingerprint=self.target_fingerprint)


def open_prepared(folder: Path | str) -> Prepared:
    return Prepared(Path(folder).expanduser())


def read_manifest(folder: Path) -> dict[str, Any]:
    """Version 1 has no checksum, so the fields that every reader needs are looked for."""
    try:
        manifest = PREPARED.read(folder)
    except DamagedFile as error:
        raise _damaged(error.path, error.reason) from None
    match manifest:
        case {"target": str(), "complete": True, "shards": int(n), "counts": {"tokens": int()}} if n:
            return manifest
        case {"target": str(), "complete": False}:
            return manifest
    raise DamagedFile(folder / files.MANIFEST, "it is damaged. Prepare the data again, in a new folder")


@dataclass(eq=False)
class Shard(Dataset):
    """The samples of consecutive conversations. Holds no file open, and checks ids as they are read."""

    path: Path
    index: SampleIndex
    starts: Int[np.ndarray, "samples+1"]  # of the samples among the shard's tokens
    token_ids: StoredArray
    checksums: Int[np.ndarray, "samples"] | None  # Version 1 has none.

    def sample(self, number: int) -> Sample:
        ids = self._token_ids(number, number + 1)
        mask = np.zeros(len(ids), bool)
        first, stop = self.index.spans[:, 0].searchsorted((number, number + 1))
        for _, begin, end in self.index.spans[first:stop].tolist():
            mask[begin:end] = True
        return Sample(ids, mask)

    def place(self, number: int) -> str:
        places = open_shard(self.path)[1]["places"]
        place = places[number]
        return f"{place}, sample {number - places.index(place) + 1}" if places.count(place) > 1 else place

    def token_counts(self) -> Counts:
        whole = self.whole()
        return np.bincount(whole.token_ids[whole.loss_mask], minlength=whole.token_ids.max(initial=-1) + 1)

    def whole(self) -> Sample:
        """All its samples, end to end."""
        slots, spans = self.index.spans[:, 0], self.index.spans[:, 1:]
        edges = (spans + self.starts[slots, None]).ravel()
        lengths = np.diff(edges, prepend=0, append=self.starts[-1])
        mask = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        return Sample(self._token_ids(0, len(self)), mask)

    def _token_ids(self, first: int, stop: int) -> Int[np.ndarray, "tokens"]:
        """Those of the samples in these slots, end to end."""
        edges = (self.starts[first : stop + 1] - self.starts[first]).tolist()
        try:
            ids = self.token_ids[self.starts[first] : self.starts[stop]].copy()
        except DamagedFile as error:
            raise _damaged(self.path, error.reason) from None
        if self.checksums is None:
            sound = ids.min(initial=0) >= 0
        else:
            found = [zlib.crc32(ids.data[start:end]) for start, end in itertools.pairwise(edges)]
            sound = found == self.checksums[first:stop].tolist()
        if not sound:
            raise _damaged(self.path, _CHANGED)
        return ids


def write_shard(path: Path, outcomes: list[Outcome], origin: dict[str, Any] | None = None) -> None:
    """`origin` is the part of the manifest that says what the data is made from."""
    samples = [sample for outcome in outcomes for sample in outcome.samples]
    index = SampleIndex.from_masks(sample.loss_mask for sample in samples)
    counts = sum((outcome.counts for outcome in outcomes), Counter[str]())
    counts.update(
        conversations=len(outcomes),
        samples=len(samples),
        tokens=int(index.lengths.sum()),
        supervised_tokens=index.supervised_tokens,
    )
    notes = {
        "name": path.name,
        "origin": origin or {},
        "places": [outcome.place for outcome in outcomes for _ in outcome.samples],
        "skipped": [(outcome.place, outcome.skipped) for outcome in outcomes if outcome.skipped],
        "counts": counts,
    }
    text = json.dumps(notes, sort_keys=True)
    ids = [np.ascontiguousarray(sample.token_ids, np.int32) for sample in samples]
    tables = {
        "lengths": index.lengths,
        "spans": np.ascontiguousarray(index.spans),
        "checksums": np.array([zlib.crc32(each.data) for each in ids], np.int64),
    }
    tensors = tables | {
        "seal": np.array([_checksum(text, tables)], np.int64),
        "token_ids": np.concatenate([np.zeros(0, np.int32), *ids]),
    }
    with files.atomic(path) as partial:
        partial.write_bytes(save(tensors, {"notes": text}))


def open_shard(path: Path) -> tuple[Shard, dict[str, Any]]:
    """The shard and its notes. This checks all but the token ids."""
    try:
        with safe_open(path, "numpy") as file:
            text, (tokens,) = file.metadata()["notes"], file.get_slice("token_ids").get_shape()
            tables = {name: file.get_tensor(name) for name in file.keys() if name != "token_ids"}  # noqa: SIM118
        index, checksums, notes = SampleIndex(tables["lengths"], tables["spans"]), None, json.loads(text)
        if len(tables) == 2:
            sound = _adds_up(index, tokens, notes)
        else:
            sound, checksums = tables.pop("seal").item() == _checksum(text, tables), tables["checksums"]
    except FileNotFoundError:
        raise _damaged(path, "it is missing") from None
    except (SafetensorError, OSError, LookupError, TypeError, ValueError):
        sound = False
    if not sound:
        raise _damaged(path, _CHANGED)
    # safetensors stores the narrowest type last.
    token_ids = StoredArray(path, path.stat().st_size - _ID_TYPE.itemsize * tokens, _ID_TYPE, (tokens,))
    starts = np.cumulative_sum(index.lengths, include_initial=True)
    return Shard(path, index, starts, token_ids, checksums), notes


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
        raise _damaged(path, "it is a copy of another shard")
    return shard


def _checksum(notes: str, tables: dict[str, np.ndarray]) -> int:
    return zlib.crc32(notes.encode() + b"".join(tables[name].tobytes() for name in sorted(tables)))


def _damaged(path: Path, reason: str) -> DamagedFile:
    return DamagedFile(path, f"{reason}. Run the `jaxdraft prepare` that made it again, which repairs it")


def _adds_up(index: SampleIndex, tokens: int, notes: dict[str, Any]) -> bool:
    """What can be checked of a shard of version 1."""
    (slots, starts, stops), counts = index.spans.T, notes["counts"]
    firsts = np.cumulative_sum(index.lengths, include_initial=True)[slots]
    edges = np.stack([firsts + starts, firsts + stops], axis=1).ravel()
    return bool(
        index.lengths.sum() == counts["tokens"] == tokens
        and index.supervised_tokens == counts["supervised_tokens"]
        and len(index.lengths) == counts["samples"] == len(notes["places"])
        and len(notes["skipped"]) <= counts["conversations"]
        and (np.diff(edges, prepend=0) >= 0).all()
        and (stops <= index.lengths[slots]).all()
    )
