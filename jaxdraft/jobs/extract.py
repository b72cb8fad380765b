"""`jaxdraft extract`: prepared data to a feature store, and the record that it leaves beside the shards."""

import hashlib
import itertools
import shlex
import shutil
from collections.abc import Container, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from jaxdraft import console, files, hub, timing
from jaxdraft.backends import backend_for
from jaxdraft.backends.base import Backend, require_prepared_for, unfit
from jaxdraft.backends.client import ServerError
from jaxdraft.config.commands import ExtractSettings
from jaxdraft.config.fields import flag
from jaxdraft.data import fingerprint
from jaxdraft.data.dataset import Dataset, Example, Sample, Skips, digest
from jaxdraft.data.views import Select
from jaxdraft.errors import BadSample, DamagedFile, UserError
from jaxdraft.models.target import target_of
from jaxdraft.storage.index import INDEX, read_index
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.storage.store import (
    DAMAGE_MARK,
    HEAD,
    STORE,
    Store,
    holds_store,
    require_space,
    size_in_store,
    store_bytes,
)
from jaxdraft.storage.tensor_files import shard_numbers, shard_path
from jaxdraft.storage.writer import StoreWriter

# Says which data a finished store was made from, and what was left out.
RECORD = "extraction.json"
_NUMBERED = "skipped_by_number"
_THE_SAME_RUN = "jaxdraft run ..."
_SHARE_OF_FREE_DISK = 0.95  # The replies need room too, and cost more to make again.


@timing.stage("extracting", announce=True)
def extract(
    settings: ExtractSettings,
    read_all: bool = True,
    backend: Backend | None = None,
    portion: Select | None = None,
    probe: str | None = None,
    skips: Skips | None = None,
) -> tuple[int, int]:
    """Returns how many samples and tokens the store holds.

    Without `read_all`, the states of a finished store are checked only if a reader has met damage. A rotation
    extracts a `portion` of the data. `run` shares one `backend` among its stores, and `probe` is their
    record. `skips` knows of the rest of the job, and the samples that it lists already are not tried again.
    """
    target = backend.config if backend else target_of(settings)
    boundaries = target.boundaries(settings.target_layer_ids)
    skips = Skips(settings.max_bad_share) if skips is None else skips
    with ExitStack() as stack:
        backend = backend or stack.enter_context(backend_for(settings, boundaries))
        if not _Extraction(settings, backend, portion, skips).complete(stack, read_all, probe):
            console.note(f"{settings.save_path} is complete already.")
    manifest = STORE.read(settings.save_path)
    return manifest.get("samples", 0), manifest.get("tokens", 0)


class _Extraction:
    """Finds what a store lacks, and adds it. Equal samples are computed once."""

    def __init__(
        self, settings: ExtractSettings, backend: Backend, portion: Select | None, skips: Skips
    ) -> None:
        whole = open_prepared(settings.data_path)
        require_prepared_for(backend.config, whole)
        self.settings, self.backend, self.skips = settings, backend, skips
        self.samples = whole if portion is None else portion
        self.is_rotation = portion is not None
        self.folder, self.resuming = settings.save_path, holds_store(settings.save_path)
        self.writer = open_writer(settings, backend, _THE_SAME_RUN if self.is_rotation else None)
        self.num_stored = 0  # samples that need no work
        self.digests: set[bytes] = set()  # of all the samples
        self.missing: dict[bytes, list[int]] = {}  # the numbers of each digest that is not stored
        self.faults: dict[int, BadSample] = {}

    def complete(self, stack: ExitStack, read_all: bool, probe: str | None) -> bool:
        """Returns whether there was anything to do."""
        folder, writer, samples, skips = self.folder, self.writer, self.samples, self.skips
        record, finished = {}, False
        if self.resuming:
            stack.enter_context(writer)
            record = _read_record(folder)
            if not read_all and record.get("prepared") == samples.fingerprint and _seems_whole(folder):
                return False
            finished = bool(writer.manifest.get("complete"))
            writer.survey(read_all and finished)
        else:
            files.require_empty(folder)

        data_digest = self._survey(writer.contents.places if self.resuming else {})
        if record.get("data_digest") == data_digest:
            if finished and _seems_whole(folder) and self._lacks_nothing():
                if record.get("prepared") != samples.fingerprint:
                    record["prepared"] = samples.fingerprint
                    with suppress(OSError):  # The store may be read-only.
                        files.write_json(folder / RECORD, files.with_checksum(record))
                return False
            self._leave_out_again(skipped_in(folder, samples))
        elif self.resuming and not self.settings.replace_samples:
            self._require_nothing_dropped(data_digest, record)
        self._leave_out_again(skips.reasons)
        for number, fault in self.faults.items():
            skips.add(samples.place(number), fault, number)
        skips.check(len(samples))

        if self.missing:
            self._require_space()
            self.backend.probe()
        # A new folder is claimed only now, so that a refusal leaves the user free to change any setting.
        if not self.resuming and stack.enter_context(writer).manifest.get("data_digest"):
            raise UserError(
                f"Another jaxdraft process has written to {folder} meanwhile. Run the command again."
            )
        if self.missing:
            record_source(writer, self.backend, self._require_same_states(probe))
        writer.manifest |= {"data_digest": data_digest, "source": _absolute(self.settings.data_path)}
        if self.missing:
            self._fill()

        skips.report(len(samples))
        (folder / RECORD).unlink(missing_ok=True)
        skipped = {n: reason for n, reason in skips.reasons.items() if not writer.has(samples.sample(n))}
        if (
            len(skipped) < len(samples) or not self.is_rotation
        ):  # A rotation may have nothing but bad samples.
            writer.finish(map(samples.sample, range(len(samples))))
        _write_record(folder, samples, data_digest, skipped)
        return True

    def _survey(self, stored: Container[bytes]) -> str:
        """Returns the digest of all the data."""
        data_digest = hashlib.sha256()
        for number in range(len(self.samples)):
            sample = self.samples.sample(number)
            data_digest.update(key := digest(sample))
            self.digests.add(key)
            if key in stored:
                self.num_stored += 1
            elif fault := unfit(sample, self.backend.config):
                self.faults[number] = fault
            else:
                self.missing.setdefault(key, []).append(number)
        return data_digest.hexdigest()

    def _lacks_nothing(self) -> bool:
        return not self.writer.contents.damaged and self.writer.manifest["samples"] == self.num_stored

    def _leave_out_again(self, skipped: dict[int, str]) -> None:
        """A repaired store must number its samples as before, or no run on it could resume."""
        for key, numbers in list(self.missing.items()) if skipped else ():
            if reason := next(filter(None, map(skipped.get, numbers)), None):
                self.faults |= dict.fromkeys(self.missing.pop(key), BadSample(reason))

    def _require_nothing_dropped(self, data_digest: str, record: dict[str, Any]) -> None:
        folder, contents = self.folder, self.writer.contents
        begun_for = self.writer.manifest.get("data_digest") or record.get("data_digest")
        # A store that no extraction has begun may hold replies that `prepare` did not keep.
        if begun_for == data_digest or not (begun_for or (folder / INDEX).exists()):
            return
        indexed = contents.index and contents.index.digests()
        held = indexed or {*contents.places, *contents.prefixes.stranded()}
        if dropped := len(held - self.digests):
            raise UserError(
                f"{folder} was made from other data: {self.settings.data_path} lacks {dropped:,} of its "
                f"{len(held):,} samples. Choose another --save-path, or drop them with "
                "`jaxdraft extract --replace-samples`."
            )

    def _passes(self) -> tuple[list[int], list[int]]:
        """Stored samples whose prefix is lost come last, as the others may bring it back."""
        stranded = self.writer.contents.prefixes.stranded() if self.resuming else set()
        absent = [copies[0] for key, copies in self.missing.items() if key not in stranded]
        return absent, [copies[0] for key, copies in self.missing.items() if key in stranded]

    def _require_space(self) -> None:
        storage, boundaries = self.settings.hidden_states_dtype, self.backend.boundaries
        stored = self.writer.contents.prefixes if self.resuming else None
        own_last = self.backend.config.num_layers not in boundaries
        numbers = itertools.chain(*self._passes())
        size = size_in_store(self.backend.info, self.samples, storage, own_last, numbers, stored)
        shared = f" {size.shared_tokens:,} of the tokens repeat a prefix, which is stored once."
        console.note(
            f"Extracting {size.samples:,} samples, {size.tokens:,} tokens, at the boundaries "
            f"{list(boundaries)}: {console.format_bytes(size.bytes)} as {storage}."
            f"{shared if size.shared_tokens else ''}"
        )
        require_space(self.folder, size.bytes)

    def _require_same_states(self, probe: str | None) -> str:
        """Returns the record of the probe prompt. Without one, a stored sample is compared."""
        own, backend = self.writer.manifest.get("control"), self.backend
        if not (own or probe) and (stored := self.writer.shortest()):
            ((_, found),) = backend.hidden_states([(0, stored)])
            if isinstance(found, BadSample):
                raise backend.other_states(self.folder, f"for a stored sample, {found}")
            before, now = fingerprint.states_of(stored), fingerprint.states_of(found)
            before[~stored.loss_mask, -1] = np.nan  # A store has the last state only where it is supervised.
            most = fingerprint.MOST_DIFFERENCE + self.writer.codec.error
            if difference := fingerprint.difference(before, now, backend.boundaries, most):
                raise backend.other_states(self.folder, difference)
        return backend.require_probe(own or probe, self.folder if own else self.folder.parent)

    def _fill(self) -> None:
        copies = {numbers[0]: numbers for numbers in self.missing.values()}
        done = len(self.samples) - sum(map(len, copies.values()))
        with console.progress("Extracting", len(self.samples), done) as advance:

            def lacking(numbers: list[int]) -> Iterator[tuple[int, Sample]]:
                for number in numbers:
                    if self.writer.has(sample := self.samples.sample(number)):
                        advance(len(copies[number]))
                    else:
                        yield number, sample

            try:
                for numbers in filter(None, self._passes()):
                    for number, example in self.backend.hidden_states(lacking(numbers)):
                        self._add(example, copies[number])
                        advance(len(copies[number]))
            except ServerError as error:
                kept = "What was extracted is kept: run the command again to go on."
                message = console.message_of(error)
                several = isinstance(message, console.Lines)
                raise ServerError(console.Lines(message, kept) if several else f"{message} {kept}") from None

    def _add(self, example: Example | BadSample, numbers: list[int]) -> None:
        try:
            if isinstance(example, BadSample):
                raise example
            self.writer.add(example)
        except BadSample as fault:
            for number in numbers:
                self.skips.add(self.samples.place(number), fault, number)
            self.skips.check(len(self.samples))


class ReplyStore(ExitStack):
    """Stores the states that come with the replies, up to `budget` bytes. `extract` adds what is missing.

    `probe` is the record of the run's other stores.
    """

    def __init__(self, settings: ExtractSettings, backend: Backend, budget: float, probe: str | None) -> None:
        super().__init__()
        self._settings, self._backend, self._budget, self._probe = settings, backend, budget, probe
        self._writer = open_writer(settings, backend)
        self._is_full = False
        if holds_store(settings.save_path):  # A new one is claimed only once there are states for it.
            self.enter_context(self._writer)

    def open(self) -> None:
        """Refuses a backend that does not give the states that are stored already."""
        folder, writer = self._settings.save_path, self._writer
        probe = self._backend.require_probe(writer.manifest.get("control") or self._probe, folder.parent)
        if not writer.manifest:
            self.enter_context(writer)
        record_source(writer, self._backend, probe)
        free = _SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free
        self._budget = min(self._budget, writer.stored_bytes + free)

    def add(self, example: Example) -> None:
        # Before version 3, a store shares a sample's last row, so that must not be padding.
        if self._is_full or (self._backend.pads_end_token and self._writer.manifest["version"] < 3):
            return
        storage = self._settings.hidden_states_dtype
        most = store_bytes(self._backend.info, len(example.token_ids), example.loss_mask.sum(), storage)
        if self._writer.stored_bytes + most > self._budget:
            self._is_full = True
            console.note("The features do not fit, so no more are stored while the replies are written.")
            return
        with suppress(BadSample):  # `extract` meets the sample again, and lists it with its place.
            self._writer.add(example)


def open_writer(settings: ExtractSettings, backend: Backend, repair: str | None = None) -> StoreWriter:
    """The writer of the store that `extract` would fill. What it is given is not computed again."""
    command = ["jaxdraft", "extract", flag("target_layer_ids"), *map(str, backend.boundaries)]
    command += [flag("target"), hub.full_name(settings.target)]
    for name in ("data_path", "save_path"):
        command += [flag(name), _absolute(getattr(settings, name))]
    command += [flag("hidden_states_dtype"), settings.hidden_states_dtype]
    for name in ("dtype", "max_bad_share"):
        if getattr(settings, name) != getattr(ExtractSettings, name):
            command += [flag(name), str(getattr(settings, name))]
    repair = repair or shlex.join(command + backend.flags())
    return StoreWriter(settings.save_path, backend.info, settings.hidden_states_dtype, repair)


def record_source(writer: StoreWriter, backend: Backend, probe: str) -> None:
    writer.manifest["control"] = probe
    if head := backend.measured_head():
        writer.manifest.setdefault(HEAD, asdict(head))


def is_whole(folder: Path) -> bool:
    """Whether an extraction has ended here, and no reader has met damage since."""
    return _seems_whole(folder) and bool(_read_record(folder))


def skipped_in(folder: Path, samples: Dataset) -> dict[int, str]:
    """Why some of the `samples` that a store was made from were left out, by their numbers."""
    record = _read_record(folder)
    if _NUMBERED in record or not record.get("skipped"):
        return {int(number): reason for number, reason in record.get(_NUMBERED, {}).items()}
    # Earlier records have only the places. Of samples that share one, the index knows which are stored.
    stored: set[bytes] = set()
    with suppress(UserError):
        stored = read_index(folder, STORE.read(folder)).digests() or stored
    absent = (n for n in range(len(samples)) if digest(samples.sample(n)) not in stored)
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


def extracted_from(folder: Path) -> str | None:
    """The fingerprint of the prepared data that a finished store was made from."""
    return _read_record(folder).get("prepared")


def _read_record(folder: Path) -> dict[str, Any]:
    if not (path := folder / RECORD).exists():
        return {}
    try:
        record = files.verified(files.read_json(path), path, required=False)
        if not isinstance(record.get("skipped"), dict):
            raise DamagedFile(path, "it does not list the skipped samples")
    except DamagedFile as error:
        console.warn(f"{error} It is made again.")
        return {}
    return record


def _seems_whole(folder: Path) -> bool:
    with suppress(UserError):
        Store(folder)
        return not (folder / DAMAGE_MARK).exists()
    return False


def _write_record(folder: Path, samples: Dataset, data_digest: str, skipped: dict[int, str]) -> None:
    """The places are for people. Two samples can share one."""
    numbered = dict(sorted(skipped.items()))
    places = {samples.place(number): reason for number, reason in numbered.items()}
    record = {
        "data_digest": data_digest,
        "prepared": samples.fingerprint,
        "skipped": places,
        _NUMBERED: numbered,
    }
    files.write_json(folder / RECORD, files.with_checksum(record))


def _absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())
