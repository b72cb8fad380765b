"""A feature store's index: it numbers the samples, and says which shards hold them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from jaxdraft.data.dataset import Counts, Sample, SampleIndex, TokenCounter, counts_of, digest
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.storage.prefixes import Link, PrefixIndex
from jaxdraft.storage.tensor_files import (
    StoredArray,
    open_checked,
    open_tensors,
    shard_path,
    write_checked,
    write_tensors,
)

INDEX = "index.safetensors"
_TABLES = ("lengths", "spans", "places", "shards")
_LINKS = ("aux_links", "last_links")  # only if samples share a prefix


@dataclass(frozen=True)
class Index:
    samples: SampleIndex
    places: Int[np.ndarray, "samples 2"]  # shard and slot
    sizes: dict[int, int]  # of the shards, by their number
    checksums: dict[int, int]  # Empty in version 1, which has none.
    _tensors: dict[str, StoredArray]
    _links: list[Int[np.ndarray, "links 5"]]  # shard, slot, first own row, the parent's link or -1, parts

    def holders(self, number: int, kind: int) -> Iterator[tuple[int, int, int]]:
        """The shard, slot and first own row of a sample, then of its parent, and so on."""
        if not self._links:
            shard, slot = self.places[number].tolist()
            yield shard, slot, 0
        while self._links and number >= 0:
            shard, slot, first, number, _ = self._links[kind][number].tolist()
            yield shard, slot, first

    def digest_table(self) -> UInt8[np.ndarray, "samples 16"] | None:
        return self._tensors["digests"][:] if self.checksums else None

    def digests(self) -> set[bytes] | None:
        return None if (table := self.digest_table()) is None else {row.tobytes() for row in table}

    def token_counts(self) -> Counts:
        return counts_of(self._tensors["token_counts"][:]) if self.checksums else np.zeros(0, np.int64)


def read_index(folder: Path, manifest: dict[str, Any]) -> Index:
    path = folder / INDEX
    if manifest["version"] > 1:
        file = open_checked(path)
        file.read_all()
        if manifest.get("index", file.checksum) != file.checksum:
            raise DamagedFile(path, "it is not the index that this store was finished with")
        tensors = file.tensors
    elif (tensors := open_tensors(path)).keys() != set(_TABLES):
        raise DamagedFile(path, "it does not have the tensors of an index")
    lengths, spans, places, shards = (np.array(tensors[name][:]) for name in _TABLES)
    links = [np.array(tensors[name][:]) for name in _LINKS if name in tensors]
    if places.shape != (len(lengths), 2) or _shards_in(places, *links) != shards[:, 0].tolist():
        raise DamagedFile(path, "its tables disagree")
    numbers, sizes, *with_checksum = shards.T.tolist()
    checksums = dict(zip(numbers, with_checksum[0], strict=True)) if with_checksum else {}
    samples = SampleIndex(lengths, spans)
    return Index(samples, places, dict(zip(numbers, sizes, strict=True)), checksums, tensors, links)


def write_index(
    folder: Path,
    samples: Iterable[Sample],
    stored: PrefixIndex,
    checksums: Mapping[int, int] | None,
) -> dict[str, int]:
    """Numbers those of `samples` that have a place, in version 1 if shards have no checksums.

    Returns what the manifest records of the index.
    """
    digests, counter, places = [], TokenCounter(), stored.places

    def stored_masks() -> Iterable[np.ndarray]:
        for sample in samples:
            if (key := digest(sample)) in places:
                digests.append(key)
                counter.add(sample)
                yield sample.loss_mask

    index = SampleIndex.from_masks(stored_masks())
    if not digests:
        raise UserError(f"No sample has features, so {folder} would be empty. Fix the data.")
    found = np.array([places[key] for key in digests], np.int64)
    by_kind = zip(*(stored.links[places[key]] for key in digests), strict=True) if checksums else ()
    links = [_link_table(list(of_samples)) for of_samples in by_kind]
    numbers = _shards_in(found, *links)
    columns = [numbers, [shard_path(folder, number).stat().st_size for number in numbers]]
    if checksums:
        columns.append([checksums[number] for number in numbers])
    arrays = index.lengths, index.spans, found, np.column_stack(columns)
    tables = {name: [array] for name, array in zip(_TABLES, arrays, strict=True)}
    record = {"samples": len(digests), "tokens": int(index.lengths.sum())}
    if checksums is None:
        write_tensors(folder / INDEX, tables)
        return record
    tables["digests"] = [np.frombuffer(b"".join(digests), np.uint8).reshape(len(digests), -1)]
    tables["token_counts"] = [counter.table()]
    if any(table[:, 2].any() for table in links):
        tables |= {name: [table] for name, table in zip(_LINKS, links, strict=True)}
    return record | {"index": write_checked(folder / INDEX, tables, {})}


def _shards_in(*tables: np.ndarray) -> list[int]:
    return np.unique(np.concatenate([table[:, 0] for table in tables])).tolist()


def _link_table(of_samples: list[Link]) -> Int[np.ndarray, "links 5"]:
    """The samples' links in their order, and then those of parents that the index does not number."""
    links, rows, table = list(of_samples), {link: row for row, link in enumerate(of_samples)}, []
    for link in links:
        if link.parent and link.parent not in rows:
            rows[link.parent] = len(links)
            links.append(link.parent)
        table.append((*link.place, link.first, rows[link.parent] if link.parent else -1, link.parts))
    return np.array(table, np.int64)
