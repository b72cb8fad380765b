"""What an extraction leaves in its folder: whether that is whole, and removing it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxdraft import console, files
from jaxdraft.data.example import SampleSet
from jaxdraft.data.skips import Skips
from jaxdraft.data.store.features import Store
from jaxdraft.data.store.index import INDEX, read_index
from jaxdraft.data.store.manifest import DAMAGE_MARK, STORE
from jaxdraft.data.store.prepared import open_prepared
from jaxdraft.data.store.shards import digest
from jaxdraft.data.store.tensor_files import shard_numbers, shard_path
from jaxdraft.errors import DamagedFile, UserError

# Says which data a finished store was made from, and what was left out.
RECORD = "extraction.json"
_NUMBERED = "skipped_by_number"


def is_whole(folder: Path) -> bool:
    """Whether an extraction has ended here, and no reader has met damage since."""
    return seems_whole(folder) and bool(read_record(folder))


def write_record(
    folder: Path, samples: SampleSet, data_digest: str, fingerprint: str, skipped: dict[int, str]
) -> None:
    """The places are for people. Two samples can share one."""
    numbered = dict(sorted(skipped.items()))
    places = {samples.place(number): reason for number, reason in numbered.items()}
    record = {"data_digest": data_digest, "prepared": fingerprint, "skipped": places, _NUMBERED: numbered}
    files.write_json(folder / RECORD, files.sealed(record))


def skipped_in(folder: Path, samples: SampleSet) -> dict[int, str]:
    """Why some of the `samples` that a store was made from were left out, by their numbers."""
    record = read_record(folder)
    if _NUMBERED in record or not record.get("skipped"):
        return {int(number): reason for number, reason in record.get(_NUMBERED, {}).items()}
    # Earlier records have only the places. Of samples that share one, the index knows which are stored.
    stored: set[bytes] = set()
    with suppress(UserError):
        stored = read_index(folder, STORE.read(folder)).digests() or stored
    absent = (n for n in range(len(samples.index.lengths)) if digest(samples.sample(n)) not in stored)
    return {n: reason for n in absent if (reason := record["skipped"].get(samples.place(n)))}


def skips_beside(others: dict[Path, Path], max_share: float) -> Skips:
    """For one input of a job. `others` has the rest's stores, finished or not, with their prepared data."""
    opened = {store: open_prepared(folder) for store, folder in others.items()}
    bad = sum(len(skipped_in(store, samples)) for store, samples in opened.items())
    return Skips(max_share, sum(map(len, opened.values())), bad)


def remove_store(folder: Path) -> None:
    """Only the files that an extraction writes, and the folder if nothing else is in it."""
    if folder.is_dir():
        with files.locked(folder):
            shards = [shard_path(folder, number) for number in shard_numbers(folder)]
            others = [folder / name for name in (INDEX, DAMAGE_MARK, files.MANIFEST)]
            for path in (folder / RECORD, *folder.glob(".*.partial"), *shards, *others):
                path.unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()


def read_record(folder: Path) -> dict[str, Any]:
    if not (path := folder / RECORD).exists():
        return {}
    try:
        record = files.unsealed(files.read_json(path), path, required=False)
        if not isinstance(record.get("skipped"), dict):
            raise DamagedFile(path, "it does not list the skipped samples")
    except DamagedFile as error:
        console.warn(f"{error} It is made again.")
        return {}
    return record


def seems_whole(folder: Path) -> bool:
    with suppress(UserError):
        Store(folder)
        return not (folder / DAMAGE_MARK).exists()
    return False


def extracted_from(folder: Path) -> str | None:
    """The fingerprint of the prepared data that a finished store was made from."""
    return read_record(folder).get("prepared")
