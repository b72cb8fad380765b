"""jaxdraft's own feature store: a manifest, shards of samples and an index. And the room that one takes."""

import functools
import hashlib
import itertools
import json
import shlex
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdraft import console, files, hub
from jaxdraft.config.commands import Storage
from jaxdraft.config.target import HeadConfig
from jaxdraft.data.codecs import CODECS, state_bytes
from jaxdraft.data.dataset import (
    CodedExample,
    Counts,
    Dataset,
    Example,
    FeatureDataset,
    FeatureInfo,
    Keys,
    Part,
    Sample,
    Spans,
    digest,
    readable_samples,
)
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.storage.index import INDEX, read_index
from jaxdraft.storage.prefixes import Place, PrefixIndex
from jaxdraft.storage.shards import Shard, StoredSample, has_scaled_int8, origin_in
from jaxdraft.storage.tensor_files import open_checked, shard_numbers, shard_path

STORE = files.Format("feature store", version=3)
# A reader that meets damage leaves this file, and the next writer then reads every shard to its end.
DAMAGE_MARK = "damaged"
HEAD = "head"  # the manifest's key for the target's head, if a backend has measured it

_TOKEN_BYTES = 5  # an id and a mask
_SAMPLE_BYTES, _LINK_BYTES = 98, 96  # its rows in a shard's tables and the index; more with shared prefixes
_STORE_BYTES = 4000  # about, for headers, the manifest and the counts of tokens
_CHECKSUM_SHARE = 2048
MOST_THREADS = 8  # Beyond this, the writer's threads mostly wait for the GIL.
_ONE_THREADS_RATE = 2e9  # bytes of states a second, which the caller checks and copies
_REMEMBERED_SHARDS = 4096  # about 5 kB each

_NO_SHARD = -1


class Store(FeatureDataset):
    """A complete store. All that it reads is checked, unless it is of version 1."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._opened = folder, False  # What opening finds, the writer finds without a mark.
        try:
            self._manifest = manifest = _read_manifest(folder) if holds_store(folder) else STORE.read(folder)
        except DamagedFile as error:
            raise UserError(
                f"{error} Copy it again, or run the `jaxdraft extract` that made the store, "
                f"with --save-path {folder}."
            ) from error
        self.info = read_info(folder, manifest)
        if not manifest.get("complete"):
            command = _repair_command(folder, manifest)
            raise UserError(f"{folder} is an unfinished feature store. To finish it, run: {command}")
        with self._reading():
            self._index = read_index(folder, manifest)
            for number, size in self._index.sizes.items():
                _check_size(shard_path(folder, number), size)
        self.index, self._places = self._index.samples, self._index.places
        self._shard = functools.lru_cache(_REMEMBERED_SHARDS)(self._open_shard)
        self._opened = True
        (first,) = self.read_coded([(0, 0, 1)])
        aux, *_ = first.parts
        named = self.info.num_boundaries if self.info.boundaries is None else len(self.info.boundaries)
        found = [(array.shape, array.dtype) for array in aux.arrays], self.info.num_boundaries
        if found != (self.info.codec.layout((1, named, self.info.hidden_size)), named):
            raise UserError(f"{folder / files.MANIFEST} is damaged: the shards do not fit it. Restore it.")

    @functools.cached_property
    def fingerprint(self) -> str:
        content = hashlib.sha256((self._folder / INDEX).read_bytes())
        if self._manifest["version"] == 1:  # Its index says nothing of the token ids.
            content.update(f"{self._folder.resolve()} {(self._folder / INDEX).stat().st_ctime_ns}".encode())
        return content.hexdigest()

    def known_keys(self) -> Keys | None:
        with self._reading():
            digests = self._index.digest_table()
        return None if digests is None else digests.view(">u8")[:, 0].astype(np.uint64)

    def token_counts(self) -> Counts:
        with self._reading():
            return self._index.token_counts()

    def place(self, number: int) -> str:
        return f"{self._folder}, sample {number}"

    def sample(self, number: int) -> Sample:
        shard, slot = self._places[number].tolist()
        with self._reading():
            return self._shard(shard).sample(slot)

    def samples(self, numbers: Iterable[int]) -> Iterator[tuple[int, Sample]]:
        wanted = np.fromiter(numbers, np.int64)
        places = sorted(np.column_stack([self._places[wanted], wanted]).tolist())
        for shard, group in itertools.groupby(places, lambda place: place[0]):
            _, slots, found = zip(*group, strict=True)
            with self._reading():
                yield from zip(found, self._shard(shard).samples(slots), strict=True)

    def read(self, spans: Spans) -> Iterator[Example]:
        return self._read(StoredSample.read, spans)

    def read_coded(self, spans: Spans) -> Iterator[CodedExample]:
        for example in self._read(StoredSample.read_coded, spans):
            yield replace(example, parts=self._watched(example.parts))

    def _watched(self, parts: Iterator[Part]) -> Iterator[Part]:
        with self._reading():
            yield from parts

    def _open_shard(self, number: int) -> Shard:
        shard = Shard(path := shard_path(self._folder, number), self._manifest["version"])
        if shard.checksum != self._index.checksums.get(number, 0):
            raise DamagedFile(path, "it is not the shard that this store was finished with")
        return shard

    def _read(self, read: Callable[..., Any], spans: Spans) -> Iterator[Any]:
        for number, start, stop in spans:
            shard, slot = self._places[number].tolist()
            holders = functools.partial(self._index.holders, number)
            with self._reading():
                yield read(StoredSample(self.info, self._shard, (shard, slot), holders), start, stop)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except DamagedFile as error:
            if self._opened and self._manifest["version"] > 1:
                with suppress(OSError):  # The store may be read-only.
                    (self._folder / DAMAGE_MARK).touch()
            command = _repair_command(self._folder, self._manifest)
            raise UserError(f"{error} Copy it again, or to make it anew, run: {command}") from error


def holds_store(folder: Path) -> bool:
    """From version 2 on shards say what they are, even if the manifest is lost."""
    with suppress(DamagedFile):
        if (folder / files.MANIFEST).is_file():
            return STORE.holds(folder)
    # Listing a large dump's folder would be slow.
    likely = any(path.is_file() for path in (folder / files.MANIFEST, folder / INDEX, shard_path(folder, 0)))
    return likely and (next(_shard_origins(folder), None) is not None or STORE.holds(folder))


def has_measured_head(folder: Path) -> bool:
    with suppress(UserError, OSError):
        return HEAD in STORE.read(folder)
    return False


def claim(folder: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """As `Format.claim`, but a lost manifest is made again from the shards, and the target may have moved."""
    if not holds_store(folder):
        return STORE.claim(folder, identity)
    try:
        manifest = _read_manifest(folder)
    except DamagedFile as error:
        origins = Counter(map(json.dumps, _shard_origins(folder)))
        if not origins:
            raise
        console.warn(f"{error} It is made again.")
        (folder / DAMAGE_MARK).touch()
        STORE.write(folder, manifest := json.loads(origins.most_common(1)[0][0]))
    recorded, target = manifest.get("target"), identity["target"]
    if isinstance(recorded, str) and target:
        known_as = manifest.get(hub.FINGERPRINT, "")
        if not hub.same_model(hub.locate(recorded, folder, known_as), target, known_as):
            raise UserError(
                f"{folder} was made for {hub.other_model(recorded, target)}. "
                "Name the same model as --target, or choose another --save-path."
            )
        identity = identity | {"target": recorded}
    return STORE.claim(folder, identity)


def read_info(folder: Path, manifest: dict[str, Any]) -> FeatureInfo:
    try:
        boundaries = manifest["boundaries"]
        codec = CODECS["bfloat16" if has_scaled_int8(manifest) else manifest["storage"]]
        return FeatureInfo(
            target=manifest["target"],
            boundaries=None if boundaries is None else tuple(map(int, boundaries)),
            num_boundaries=int(manifest["num_boundaries"]),
            hidden_size=int(manifest["hidden_size"]),
            last_state_normed={True: True, False: False}[manifest["last_state_normed"]],
            dtype=codec.dtype,
            coding=codec,
            target_fingerprint=manifest.get(hub.FINGERPRINT, ""),
            control=manifest.get("control") or None,
            head=HeadConfig(**manifest[HEAD]) if HEAD in manifest else None,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / files.MANIFEST} is damaged ({error!r}). Restore it.") from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / files.MANIFEST
    stored = files.read_json(path)
    # If the checksum fits one of our versions, another number is damage and no later format.
    for version in range(2, STORE.version + 1):
        try:
            files.verified(stored | {"version": version}, path)
        except DamagedFile:
            continue
        files.verified(stored, path)
    return STORE.read(folder)


def _shard_origins(folder: Path) -> Iterator[dict[str, Any]]:
    """The settings that each sound shard was made with."""
    for number in shard_numbers(folder):
        with suppress(DamagedFile):
            yield origin_in(open_checked(shard_path(folder, number)).notes)


def _repair_command(folder: Path, manifest: dict[str, Any]) -> str:
    """The recorded command that finishes or repairs the store, for where the store is now."""
    try:
        words = shlex.split(str(manifest.get("command") or ""))
    except ValueError:
        words = []
    if not words:
        words = ["jaxdraft", "extract", "--target", str(manifest.get("target")), "--data-path", "PREPARED"]
        words += ["--save-path", str(folder)]
    if "--save-path" in words[:-1]:
        words[words.index("--save-path") + 1] = str(folder)
    return shlex.join(words)


def _check_size(path: Path, written: int) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError as error:
        raise DamagedFile(path, "it is missing") from error
    if size != written:
        raise DamagedFile(path, f"it has {size:,} bytes, and was written with {written:,}")


class Size(NamedTuple):
    samples: int  # that must be extracted; equal ones count once
    tokens: int  # theirs
    shared_tokens: int  # those of them whose states another sample holds
    bytes: int


def size_in_store(
    info: FeatureInfo,
    samples: Dataset,
    storage: Storage,
    own_last: bool = True,
    numbers: Iterable[int] | None = None,
    stored: PrefixIndex | None = None,
) -> Size:
    return deque(running_sizes(info, samples, storage, own_last, numbers, stored), 1)[0]


def running_sizes(
    info: FeatureInfo,
    samples: Dataset,
    storage: Storage,
    own_last: bool = True,
    numbers: Iterable[int] | None = None,
    stored: PrefixIndex | None = None,
) -> Iterator[Size]:
    """As `store_bytes`, with each shared prefix counted once: of no sample, and then after each.

    `own_last` is false if the last state is an auxiliary one. What is `stored` already takes no more room.
    """

    @lru_cache(64)
    def sample_at(place: Place) -> Sample:
        return stored.sample_at(place) if stored and place[0] != _NO_SHARD else samples.sample(place[1])

    prefixes = stored.trial(sample_at) if stored else PrefixIndex(sample_at)
    numbers = range(len(samples)) if numbers is None else numbers
    count = tokens = shared_tokens = last_states = 0
    yield Size(0, 0, 0, 0)
    for number, sample in readable_samples(samples, numbers):
        if (key := digest(sample)) not in prefixes.places:
            prefixes.add(key, place := (_NO_SHARD, int(number)), sample, own_last)
            aux, last = prefixes.shared_rows(place)
            count, tokens, shared_tokens = count + 1, tokens + len(sample.token_ids), shared_tokens + aux
            last_states += int(sample.loss_mask.sum()) - last if own_last else 0
        size = store_bytes(info, tokens, last_states, storage, shared_tokens, count)
        yield Size(count, tokens, shared_tokens, size)


def store_bytes(
    info: FeatureInfo,
    tokens: int,
    supervised_tokens: int,
    storage: Storage,
    shared_tokens: int = 0,
    samples: int = 0,
) -> int:
    """The size of a store. Without `samples`, it lacks the tables and checksums."""
    states = (int(tokens) - shared_tokens) * info.num_boundaries + int(supervised_tokens)
    size = states * state_bytes(CODECS[storage], info.hidden_size) + int(tokens) * _TOKEN_BYTES
    tables = samples * (_SAMPLE_BYTES + (_LINK_BYTES if shared_tokens else 0))
    return size + (tables + size // _CHECKSUM_SHARE + _STORE_BYTES if samples else 0)


def write_seconds(
    info: FeatureInfo, tokens: int, supervised_tokens: int, storage: Storage, cores: int
) -> float:
    """The writer's time on a host with so many cores, if the disk keeps up."""
    rate = CODECS[storage].write_rate * min(cores, MOST_THREADS)
    return store_bytes(info, tokens, supervised_tokens, "bfloat16") / min(rate, _ONE_THREADS_RATE)


def as_stored(info: FeatureInfo, storage: Storage) -> FeatureInfo:
    """How features that are yet to be made will be read."""
    return replace(info, dtype=CODECS[storage].dtype, coding=CODECS[storage])


def require_space(folder: Path, size: int) -> None:
    """Refuses to start on `size` more bytes than the folder's disk has free. The folder need not exist."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise UserError(
            f"The features need {console.format_bytes(size)}, and the disk of {folder} has "
            f"{console.format_bytes(free)} free. Choose another --save-path, a smaller "
            "--hidden-states-dtype or fewer samples, or train with --online."
        )
