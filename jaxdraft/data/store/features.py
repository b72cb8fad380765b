"""jaxdraft's own feature store: a manifest, shards of samples, and an index that numbers them."""

import functools
import hashlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxdraft import console, files, hub
from jaxdraft.config.extract import Storage
from jaxdraft.data.codecs import CODECS, state_bytes
from jaxdraft.data.counts import Counts
from jaxdraft.data.example import CodedExample, Example, FeatureInfo, Part, Sample
from jaxdraft.data.store import scaled_int8
from jaxdraft.data.store.backlog import MOST_THREADS
from jaxdraft.data.store.index import INDEX, read_index
from jaxdraft.data.store.manifest import (
    DAMAGE_MARK,
    STORE,
    holds_store,
    mending_command,
    read_manifest,
)
from jaxdraft.data.store.parts import StoredSample
from jaxdraft.data.store.shards import Shard
from jaxdraft.data.store.tensor_files import shard_path
from jaxdraft.errors import DamagedFile, UserError

_TOKEN_BYTES = 5  # an id and a mask
_SAMPLE_BYTES, _LINK_BYTES = 98, 96  # its rows in a shard's tables and the index; more if any sample borrows
_STORE_BYTES = 4000  # about, for headers, the manifest and the counts of tokens
_CHECKSUM_SHARE = 2048
_ONE_THREADS_RATE = 2e9  # bytes of states a second, which the caller checks and copies
_REMEMBERED_SHARDS = 4096  # about 5 kB each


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


class Store:
    """A complete store, as a `FeatureSet`. All that it reads is checked, unless it is of version 1."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._opened = folder, False  # What opening finds, the writer finds without a mark.
        try:
            self._manifest = manifest = read_manifest(folder) if holds_store(folder) else STORE.read(folder)
        except DamagedFile as error:
            raise UserError(
                f"{error} Copy it again, or run the `jaxdraft extract` that made the store, "
                f"with --save-path {folder}."
            ) from error
        self.info = read_info(folder, manifest)
        if not manifest.get("complete"):
            command = mending_command(folder, manifest)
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

    @property
    def fingerprint(self) -> str:
        content = hashlib.sha256((self._folder / INDEX).read_bytes())
        if self._manifest["version"] == 1:  # Its index says nothing of the token ids.
            content.update(f"{self._folder.resolve()} {(self._folder / INDEX).stat().st_ctime_ns}".encode())
        return content.hexdigest()

    def digests(self) -> np.ndarray | None:
        """Each sample's 16 bytes, which an index of version 1 lacks."""
        with self._reading():
            return self._index.digest_table()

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

    def read(self, stretches: Sequence[tuple[int, int, int]]) -> Iterator[Example]:
        return self._read(StoredSample.read, stretches)

    def read_coded(self, stretches: Sequence[tuple[int, int, int]]) -> Iterator[CodedExample]:
        for example in self._read(StoredSample.read_coded, stretches):
            yield replace(example, parts=self._watched(example.parts))

    def _watched(self, parts: Iterator[Part]) -> Iterator[Part]:
        with self._reading():
            yield from parts

    def _open_shard(self, number: int) -> Shard:
        shard = Shard(path := shard_path(self._folder, number), self._manifest["version"])
        if shard.seal != self._index.seals.get(number, 0):
            raise DamagedFile(path, "it is not the shard that this store was finished with")
        return shard

    def _read(self, read: Callable[..., Any], stretches: Sequence[tuple[int, int, int]]) -> Iterator[Any]:
        for number, start, stop in stretches:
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
            command = mending_command(self._folder, self._manifest)
            raise UserError(f"{error} Copy it again, or to make it anew, run: {command}") from error


def read_info(folder: Path, manifest: dict[str, Any]) -> FeatureInfo:
    try:
        boundaries = manifest["boundaries"]
        codec = CODECS["bfloat16" if scaled_int8.is_used_by(manifest) else manifest["storage"]]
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
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / files.MANIFEST} is damaged ({error!r}). Restore it.") from error


def _check_size(path: Path, written: int) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError as error:
        raise DamagedFile(path, "it is missing") from error
    if size != written:
        raise DamagedFile(path, f"it has {size:,} bytes, and was written with {written:,}")
