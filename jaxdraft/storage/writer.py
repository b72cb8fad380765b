"""Filling a feature store, continuing one, and repairing one."""

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxdraft import console, files, hub
from jaxdraft.config.commands import Storage
from jaxdraft.data.codecs import CODECS, Codec
from jaxdraft.data.dataset import AUX, LAST, Example, FeatureInfo, Sample, digest
from jaxdraft.errors import BadSample, DamagedFile, UserError
from jaxdraft.storage.index import Index, read_index, write_index
from jaxdraft.storage.prefixes import Place, PrefixIndex
from jaxdraft.storage.shards import OWN_ROWS, Chunk, Entry, Shard, StoredSample, own_last_states, write_shard
from jaxdraft.storage.store import DAMAGE_MARK, HEAD, MOST_THREADS, STORE, claim, read_info, store_bytes
from jaxdraft.storage.tensor_files import shard_numbers, shard_path

# Of coded states. Small shards let the disk start early; large ones make few files.
SHARD_BYTES = 64 << 20
# Of states that wait to be encoded. With three shards and a sample, it bounds the writer's memory.
WAITING_BYTES = 128 << 20
# A shard also ends after this time, which bounds the work that a kill loses.
_SHARD_SECONDS = 60
_OF_THE_INDEX = "samples", "tokens", "index"  # keys that only a complete store's manifest has

_CHUNK_BYTES = 16 << 20
# The host is called the limit when the caller has waited this long, and for this share of the time.
_LONG_WAIT, _LARGE_SHARE = 2.0, 0.2
_SECONDS_BETWEEN_NOTES = 600


class Contents:
    """What a store's shards hold, found from the shards themselves."""

    def __init__(self, folder: Path, version: int) -> None:
        self.index: Index | None = None  # the last one written, if it is sound
        self.checksums: dict[int, int] = {}  # of the sound shards, by their number
        self.damaged: list[int] = []
        self.at_hand: dict[Place, Sample] = {}  # those that are not on the disk yet, or are being surveyed
        at_hand, shard_of = self.at_hand, lru_cache(256)(lambda number: Shard(shard_path(folder, number)))
        on_disk = lru_cache(64)(lambda place: shard_of(place[0]).sample(place[1]))
        self.prefixes = PrefixIndex(lambda place: at_hand.get(place) or on_disk(place), version < 3)
        self.places = self.prefixes.places  # of each digest whose states are all there

    def add_shard(self, number: int, shard: Shard, digests: list[bytes], samples: list[Sample]) -> None:
        self.checksums[number] = shard.checksum
        self.at_hand |= {(number, slot): sample for slot, sample in enumerate(samples)}
        for slot, key in enumerate(digests):
            if samples:
                own_last, shared_rows = shard.last_source(slot) is None, shard.shared_rows[slot].tolist()
                self.prefixes.add(key, (number, slot), samples[slot], own_last, shared_rows)
            else:  # Version 1 shares nothing.
                self.places[key] = number, slot
        self.at_hand.clear()


class StoreWriter:
    """Adds samples to a store in any order; entering it again resumes. Use it from one thread.

    Samples are known by their token ids and mask. `command` is what readers of the unfinished store are
    told to run. `manifest` is what the store records; what is put there is saved with the next shard.
    States are encoded and written in the background, so a full disk is raised by a later call, or on leaving.
    """

    def __init__(self, folder: Path, info: FeatureInfo, storage: Storage, command: str | None = None) -> None:
        self._folder, self._info = folder, info
        self.codec = CODECS[storage]
        self._identity = {
            "target": info.target,
            "boundaries": None if info.boundaries is None else list(info.boundaries),
            "num_boundaries": info.num_boundaries,
            "hidden_size": info.hidden_size,
            "last_state_normed": info.last_state_normed,
            "storage": storage,
        }
        self._command = command
        self.manifest: dict[str, Any] = {}
        self._contents: Contents | None = None
        self._pending: list[Entry] = []
        self._pending_bytes = 0
        self._pending_since = 0.0
        self._next_shard = 0
        self._stored_bytes = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack, self._writing():
            stack.enter_context(files.locked(self._folder))
            self.manifest = claim(self._folder, self._identity) | {"command": self._command}
            self._record_fingerprint()
            if not self.manifest.get("complete"):
                self._mark(complete=False)
            for partial in self._folder.glob(".shard-*.partial"):
                partial.unlink()
            self._stored_info = read_info(self._folder, self.manifest)
            self._backlog = stack.enter_context(closing(_Backlog(self._stored_info.codec, WAITING_BYTES)))
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._flush()

    @property
    def contents(self) -> Contents:
        return self._contents or self.survey(read_all=False)

    def survey(self, read_all: bool) -> Contents:
        """Finds the samples in the sound shards. States are read if asked, or if a reader has met damage."""
        self._flush()
        self._contents = _survey(self._folder, self.manifest, read_all)
        sound = (shard_path(self._folder, number) for number in self._contents.checksums)
        self._stored_bytes = sum(path.stat().st_size for path in sound)
        return self._contents

    @property
    def stored_bytes(self) -> int:
        """What the shards take, with the samples that are on their way."""
        _ = self.contents
        return self._stored_bytes

    def has(self, sample: Sample) -> bool:
        return digest(sample) in self.contents.places

    def shortest(self) -> Example | None:
        """The shortest sample that shares no prefix, in the first shard that has one."""
        self._flush()
        for number in sorted(self.contents.checksums):
            shard = Shard(shard_path(self._folder, number), self.manifest["version"])
            if slots := np.flatnonzero(~shard.shared_rows.any(axis=1)).tolist():
                return _shortest(self._stored_info, shard, slots)
        return None

    def add(self, example: Example) -> None:
        """Raises `BadSample`, and stores nothing, if the states are malformed or not finite."""
        shapes = example.aux_states.shape[1:], example.last_state.shape[1:]
        expected = (self._info.num_boundaries, self._info.hidden_size), (self._info.hidden_size,)
        if shapes != expected:
            raise BadSample(f"a token's states have the shapes {shapes}, and the store holds {expected}")
        if self.has(example.check()):
            return
        if not self._pending:
            self._pending_since = time.monotonic()
            # A damaged or missing shard's number is used again.
            self._next_shard = next(
                n for n in itertools.count(self._next_shard) if n not in self.contents.checksums
            )
        self._pending.append(self._entry(example, (self._next_shard, len(self._pending))))
        if self._pending_bytes >= SHARD_BYTES or time.monotonic() - self._pending_since > _SHARD_SECONDS:
            self._end_shard()
        with self._writing():
            self._backlog.make_room()

    def finish(self, samples: Iterable[Sample]) -> None:
        """Numbers those of `samples` that the store has, in their order, and marks it complete."""
        self._flush()
        contents = self.contents
        with self._writing():
            self._delete_damaged()
            self._record_fingerprint()  # The built-in target may have been downloaded only since.
            self._mark(complete=False)
            checksums = contents.checksums if self.manifest["version"] > 1 else None
            self._mark(complete=True, **write_index(self._folder, samples, contents.prefixes, checksums))
            (self._folder / DAMAGE_MARK).unlink(missing_ok=True)

    def _entry(self, example: Example, place: Place) -> Entry:
        """Gives the example its place, and starts to encode the states that it does not share."""
        sample = Sample(np.array(example.token_ids, np.int32), np.array(example.loss_mask, bool))
        last_source, last_rows = own_last_states(example, self.codec.dtype)
        contents, shared_rows = self.contents, [0, 0]
        if self.manifest["version"] > 1:
            contents.at_hand[place] = sample
            contents.prefixes.add(digest(sample), place, sample, last_source == OWN_ROWS)
            shared_rows = contents.prefixes.shared_rows(place)
        else:
            contents.places[digest(sample)] = place
        aux, last = np.asarray(example.aux_states)[shared_rows[AUX] :], last_rows[shared_rows[LAST] :]
        size = store_bytes(self._info, len(sample.token_ids), len(last), self.codec.name, shared_rows[AUX])
        self._pending_bytes += size
        self._stored_bytes += size
        states = [self._backlog.encode(rows) for rows in (aux, last)]
        return Entry(sample.token_ids, sample.loss_mask, last_source, shared_rows, states)

    def _flush(self) -> None:
        """Returns when all samples are on the disk."""
        self._end_shard()
        with self._writing():
            self._backlog.wait()

    def _end_shard(self) -> None:
        if not self._pending:
            return
        with self._writing():
            self._delete_damaged()
        number, entries, contents = self._next_shard, self._pending, self.contents
        self.manifest = self._marked(complete=False)
        manifest, origin = dict(self.manifest), {"version": self.manifest["version"]} | self._identity
        origin |= {HEAD: manifest[HEAD]} if HEAD in manifest else {}  # A lost manifest is made from it.

        def write() -> int:
            STORE.write(self._folder, manifest)
            return write_shard(shard_path(self._folder, number), entries, self._stored_info.codec, origin)

        slots = range(len(entries))

        def written(checksum: int) -> None:
            contents.checksums[number] = checksum
            for slot in slots:
                contents.at_hand.pop((number, slot), None)

        self._backlog.write(write, written)
        self._pending, self._pending_bytes, self._next_shard = [], 0, number + 1

    def _delete_damaged(self) -> None:
        # Until now, a user could still have copied a damaged shard again.
        while self.contents.damaged:
            shard_path(self._folder, self.contents.damaged.pop()).unlink(missing_ok=True)

    def _record_fingerprint(self) -> None:
        if not self.manifest.get(hub.FINGERPRINT):
            self.manifest[hub.FINGERPRINT] = hub.fingerprint(self._info.target or "")

    def _marked(self, **state: Any) -> dict[str, Any]:
        kept = {key: value for key, value in self.manifest.items() if key not in _OF_THE_INDEX}
        return kept | self._identity | state

    def _mark(self, **state: Any) -> None:
        self.manifest = self._marked(**state)
        STORE.write(self._folder, self.manifest)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"{self._folder} cannot be written: {error.strerror}. "
                "Fix that and run the command again: it keeps the shards that are whole."
            ) from error


def _survey(folder: Path, manifest: dict[str, Any], read_all: bool) -> Contents:
    """Names each damaged file. Without `read_all` or a reader's mark, it reads none of the shards' states."""
    contents = Contents(folder, manifest["version"])
    numbers, complete = shard_numbers(folder), manifest.get("complete")
    try:
        contents.index = read_index(folder, manifest)
    except DamagedFile as error:
        if complete:
            console.warn(f"{error} It is made again.")
    listed = contents.index if complete else None
    checksums, read_all = listed.checksums if listed else {}, read_all or (folder / DAMAGE_MARK).exists()
    numbers = sorted({*numbers, *(listed.sizes if listed else ())})
    with console.progress("Checking shards", len(numbers)) as advance:
        for number in numbers:
            try:
                shard = Shard(path := shard_path(folder, number), manifest["version"])
                # The target's folder may have moved since.
                strange = files.differences(manifest, shard.origin | {"target": manifest["target"]})
                if strange or checksums.get(number, shard.checksum) != shard.checksum:
                    raise DamagedFile(path, "it is a copy of another shard")
                if read_all:
                    shard.read_all()
                digests = shard.digests()
                samples = shard.samples(range(len(digests))) if manifest["version"] > 1 else []
            except DamagedFile as error:
                console.warn(f"{error} Its samples are extracted again.")
                contents.damaged.append(number)
            else:
                contents.add_shard(number, shard, digests, samples)
            advance()
    if stranded := len(contents.prefixes.stranded()):
        console.note(f"{stranded:,} other samples have lost their shared prefix. The rest of each is kept.")
    with suppress(OSError):  # The store may be read-only.
        if not contents.damaged:
            (folder / DAMAGE_MARK).unlink(missing_ok=True)
        elif read_all and manifest["version"] > 1:
            (folder / DAMAGE_MARK).touch()
    return contents


def _shortest(info: FeatureInfo, shard: Shard, slots: list[int]) -> Example:
    length, slot = min(zip((len(sample.token_ids) for sample in shard.samples(slots)), slots, strict=True))
    return StoredSample(info, lambda _: shard, (0, slot), lambda _: [(0, slot, 0)]).read(0, length)


class _Backlog:
    """Threads that encode states, and one that writes shards.

    Between calls of `make_room` it holds at most `most_bytes` of states to encode, and two shards.
    """

    def __init__(self, codec: Codec, most_bytes: int) -> None:
        self._codec, self._most_bytes = codec, most_bytes
        self._encoders = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS), "encode")
        self._disk = ThreadPoolExecutor(1, "write")  # Parents reach the disk before their children.
        self._chunks: deque[tuple[Chunk, int]] = deque()
        self._shards: deque[tuple[Future[int], Callable[[int], None]]] = deque()
        self._since: float | None = None
        self._waited, self._noted = {"encoding them": 0.0, "the disk": 0.0}, False

    def encode(self, states: np.ndarray) -> list[Chunk]:
        """The states are copied, so the caller may reuse them. Without rows, one chunk gives the shapes."""
        rows, chunks = max(1, _CHUNK_BYTES * len(states) // max(1, states.nbytes)), []
        for start in range(0, max(1, len(states)), rows):
            own = states[start : start + rows].copy()
            chunks.append(self._encoders.submit(self._codec.encode, own))
            self._chunks.append((chunks[-1], own.nbytes))
        return chunks

    def write(self, shard: Callable[[], int], then: Callable[[int], None]) -> None:
        """`then` gets the result, in the caller's thread."""
        self._shards.append((self._disk.submit(shard), then))

    def make_room(self) -> None:
        """Raises what a thread has raised, now and at every later call."""
        started = time.monotonic()
        held = sum(size for _, size in self._chunks)
        while self._chunks and (held > self._most_bytes or self._chunks[0][0].done()):
            self._chunks[0][0].result()
            held -= self._chunks.popleft()[1]
        encoded = time.monotonic()
        self.wait(shards_left=2)
        self._waited["encoding them"] += encoded - started
        self._waited["the disk"] += time.monotonic() - encoded
        self._note_a_limit(started)

    def wait(self, shards_left: int = 0) -> None:
        """A shard stays listed until it is written, so that a wait can be interrupted and begun again."""
        while self._shards and (len(self._shards) > shards_left or self._shards[0][0].done()):
            written, then = self._shards[0]
            then(written.result())
            self._shards.popleft()

    def close(self) -> None:
        self._disk.shutdown()
        self._encoders.shutdown()

    def _note_a_limit(self, started: float) -> None:
        if self._since is None:
            self._since = started
        waited, seconds = sum(self._waited.values()), time.monotonic() - self._since
        if not self._noted and waited > max(_LONG_WAIT, _LARGE_SHARE * seconds):
            self._noted, cause = True, max(self._waited, key=self._waited.__getitem__)
            need = "a faster disk or a smaller --hidden-states-dtype" if cause == "the disk" else "free cores"
            console.note(
                f"The host is the limit: the store's writer held up the target's states for "
                f"{waited / seconds:.0%} of the time, mostly waiting for {cause}. It needs {need}."
            )
        if seconds > _SECONDS_BETWEEN_NOTES:
            self._since, self._waited, self._noted = None, dict.fromkeys(self._waited, 0.0), False
