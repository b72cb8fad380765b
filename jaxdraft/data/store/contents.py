"""What a feature store's shards hold, found from the shards themselves."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from jaxdraft import console, files
from jaxdraft.data.example import Sample
from jaxdraft.data.store.beginnings import Beginnings, Place
from jaxdraft.data.store.index import Index, read_index
from jaxdraft.data.store.manifest import DAMAGE_MARK
from jaxdraft.data.store.shards import Shard
from jaxdraft.data.store.tensor_files import shard_numbers, shard_path
from jaxdraft.errors import DamagedFile


class Contents:
    def __init__(self, folder: Path, version: int) -> None:
        self.index: Index | None = None  # the last one written, if it is sound
        self.seals: dict[int, int] = {}  # of the sound shards, by their number
        self.damaged: list[int] = []
        self.at_hand: dict[Place, Sample] = {}  # those that are not on the disk yet, or are being surveyed
        at_hand, shard_of = self.at_hand, lru_cache(256)(lambda number: Shard(shard_path(folder, number)))
        on_disk = lru_cache(64)(lambda place: shard_of(place[0]).sample(place[1]))
        self.beginnings = Beginnings(lambda place: at_hand.get(place) or on_disk(place), version < 3)
        self.places = self.beginnings.places  # of each digest whose states are all there

    def _add(self, number: int, shard: Shard, digests: list[bytes], samples: list[Sample]) -> None:
        self.seals[number] = shard.seal
        self.at_hand |= {(number, slot): sample for slot, sample in enumerate(samples)}
        for slot, key in enumerate(digests):
            if samples:
                own_last, borrowed = shard.last_source(slot) is None, shard.borrowed[slot].tolist()
                self.beginnings.add(key, (number, slot), samples[slot], own_last, borrowed)
            else:  # Version 1 shares nothing.
                self.places[key] = number, slot
        self.at_hand.clear()


def survey(folder: Path, manifest: dict[str, Any], read_all: bool) -> Contents:
    """Names each damaged file. Without `read_all` or a reader's mark, it reads none of the shards' states."""
    contents = Contents(folder, manifest["version"])
    numbers, complete = shard_numbers(folder), manifest.get("complete")
    try:
        contents.index = read_index(folder, manifest)
    except DamagedFile as error:
        if complete:
            console.warn(f"{error} It is made again.")
    listed = contents.index if complete else None
    seals, read_all = listed.seals if listed else {}, read_all or (folder / DAMAGE_MARK).exists()
    numbers = sorted({*numbers, *(listed.sizes if listed else ())})
    with console.progress("Checking shards", len(numbers)) as advance:
        for number in numbers:
            try:
                shard = Shard(path := shard_path(folder, number), manifest["version"])
                # The target's folder may have moved since.
                strange = files.differences(manifest, shard.origin | {"target": manifest["target"]})
                if strange or seals.get(number, shard.seal) != shard.seal:
                    raise DamagedFile(path, "it is a copy of another shard")
                if read_all:
                    shard.read_all()
                digests = shard.digests()
                samples = shard.samples(range(len(digests))) if manifest["version"] > 1 else []
            except DamagedFile as error:
                console.warn(f"{error} Its samples are extracted again.")
                contents.damaged.append(number)
            else:
                contents._add(number, shard, digests, samples)
            advance()
    if stranded := len(contents.beginnings.stranded()):
        console.note(f"{stranded:,} other samples have lost their beginning. The rest of each is kept.")
    with suppress(OSError):  # The store may be read-only.
        if not contents.damaged:
            (folder / DAMAGE_MARK).unlink(missing_ok=True)
        elif read_all and manifest["version"] > 1:
            (folder / DAMAGE_MARK).touch()
    return contents
