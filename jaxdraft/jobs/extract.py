"""What an extraction leaves in its folder: whether that is whole, and removing it.

`jaxdraft extract`: prepared data to a feature store.
"""

import hashlib
import itertools
import shlex
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxdraft import console, files, hub, timing
from jaxdraft.backends.base import Source, open_source, other_states, require_prepared_for, source_info, unfit
from jaxdraft.backends.checks import example_difference, probe_difference
from jaxdraft.backends.client import Server, ServerError
from jaxdraft.config.commands import ExtractSettings
from jaxdraft.config.fields import flag
from jaxdraft.data.dataset import Sample, SampleSet, Skips
from jaxdraft.data.views import Select
from jaxdraft.errors import BadSample, DamagedFile, UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.logits import require_supported
from jaxdraft.models.target import read_target_config
from jaxdraft.storage.index import INDEX, read_index
from jaxdraft.storage.prefixes import PrefixIndex
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.storage.shards import digest
from jaxdraft.storage.store import DAMAGE_MARK, STORE, Store, holds_store, require_space, size_in_store
from jaxdraft.storage.tensor_files import shard_numbers, shard_path
from jaxdraft.storage.writer import StoreWriter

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
    files.write_json(folder / RECORD, files.with_checksum(record))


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
        record = files.verified(files.read_json(path), path, required=False)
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


_THE_SAME_RUN = "jaxdraft run ..."


@dataclass
class _Work:
    """What a store lacks. Equal samples are computed once."""

    data_digest: str = ""
    stored: int = 0  # samples that need no work
    digests: set[bytes] = field(default_factory=set)  # of all the samples
    numbers: dict[bytes, list[int]] = field(default_factory=dict)  # by the samples' digest
    unfit: dict[int, BadSample] = field(default_factory=dict)

    def passes(self, stored: PrefixIndex | None) -> tuple[list[int], list[int]]:
        """Stored samples whose beginning is lost come last, as the others may bring it back."""
        stranded = stored.stranded() if stored else set()
        absent = [copies[0] for key, copies in self.numbers.items() if key not in stranded]
        return absent, [copies[0] for key, copies in self.numbers.items() if key in stranded]


def open_writer(
    settings: ExtractSettings, target_config: TargetConfig, mend: str | None = None
) -> StoreWriter:
    """The writer of the store that `extract` would fill. What it is given is not computed again."""
    boundaries = target_config.boundaries(settings.target_layer_ids)
    command = ["jaxdraft", "extract", flag("target_layer_ids"), *map(str, boundaries)]
    command += [flag("target"), hub.full_name(settings.target)]
    for name in ("data_path", "save_path"):
        command += [flag(name), str(Path(getattr(settings, name)).expanduser().resolve())]
    command += [flag("hidden_states_dtype"), settings.hidden_states_dtype]
    for name in ("dtype", "max_bad_share"):
        if getattr(settings, name) != getattr(ExtractSettings, name):
            command += [flag(name), str(getattr(settings, name))]
    if server := Server.from_settings(settings, settings.target):
        command += [flag("vllm_endpoint"), *(each.address for each in server.with_peers)]
    info = source_info(target_config, boundaries)
    return StoreWriter(settings.save_path, info, settings.hidden_states_dtype, mend or shlex.join(command))


@timing.stage("extracting", announce=True)
def extract(
    settings: ExtractSettings,
    read_all: bool = True,
    before_work: Callable[[], None] = lambda: None,
    portion: Select | None = None,
    control: str | None = None,
    skips: Skips | None = None,
) -> tuple[int, int]:
    """Returns how many samples and tokens the store holds.

    Without `read_all`, the states of a finished store are checked only if a reader has met damage. A
    rotation extracts a `portion` of the data, from a target that gives the `control` states of those before.
    `skips` knows of the rest of the job, and the samples that it lists already are not tried again.
    """
    require_supported(settings.target)
    skips = Skips(settings.max_bad_share) if skips is None else skips
    if not _complete(settings, read_all, before_work, portion, control, skips):
        console.note(f"{settings.save_path} is complete already.")
    manifest = STORE.read(settings.save_path)
    return manifest.get("samples", 0), manifest.get("tokens", 0)


def _complete(
    settings: ExtractSettings,
    read_all: bool,
    before_work: Callable[[], None],
    portion: Select | None,
    control: str | None,
    skips: Skips,
) -> bool:
    """Returns whether there was anything to do."""
    folder, config = settings.save_path, read_target_config(settings.target)
    whole = open_prepared(settings.data_path)
    require_prepared_for(config, whole)
    prepared: SampleSet = portion or whole
    total = len(prepared.index.lengths)
    fingerprint = (portion or whole).fingerprint
    writer = open_writer(settings, config, _THE_SAME_RUN if portion else None)
    with ExitStack() as stack:
        record, finished = {}, False
        if resuming := holds_store(folder):
            stack.enter_context(writer)
            record = read_record(folder)
            if not read_all and record.get("prepared") == fingerprint and seems_whole(folder):
                return False
            finished = bool(writer.manifest.get("complete"))
            writer.survey(read_all and finished)
        else:
            files.require_empty(folder)
        work = _survey(prepared, config, writer.contents.places if resuming else {})
        if record.get("data_digest") == work.data_digest:
            if finished and seems_whole(folder) and _lacks_nothing(writer, work):
                if record.get("prepared") != fingerprint:
                    with suppress(OSError):  # The store may be read-only.
                        files.write_json(
                            folder / RECORD, files.with_checksum(record | {"prepared": fingerprint})
                        )
                return False
            _leave_out_again(skipped_in(folder, prepared), work)
        elif resuming and not settings.replace_samples:
            _require_nothing_dropped(settings, writer, work, record)
        _leave_out_again(skips.reasons, work)
        for number, fault in work.unfit.items():
            skips.add(prepared.place(number), fault, number)
        skips.check(total)
        if work.numbers:
            stored = writer.contents.prefixes if resuming else None
            source = stack.enter_context(
                closing(_start(settings, config, prepared, work, stored, before_work))
            )
            # A new folder is claimed only now, so that a refusal leaves the user free to change any setting.
            if not resuming:
                _claim(writer, folder, stack)
            _require_same_states(settings, config, source, writer, control)
            writer.manifest |= {
                "data_digest": work.data_digest,
                "control": writer.manifest.get("control") or control or source.control,
            }
            _fill(writer, source, prepared, work, skips)
        elif not resuming:
            _claim(writer, folder, stack)
        skips.report(total)
        (folder / RECORD).unlink(missing_ok=True)
        writer.manifest["data_digest"] = work.data_digest
        skipped = {n: reason for n, reason in skips.reasons.items() if not writer.has(prepared.sample(n))}
        if len(skipped) < total or not portion:  # A rotation may have nothing but bad samples.
            writer.finish(map(prepared.sample, range(total)))
        write_record(folder, prepared, work.data_digest, fingerprint, skipped)
    return True


def _claim(writer: StoreWriter, folder: Path, stack: ExitStack) -> None:
    if stack.enter_context(writer).manifest.get("data_digest"):
        raise UserError(f"Another jaxdraft process has written to {folder} meanwhile. Run the command again.")


def _survey(prepared: SampleSet, config: TargetConfig, stored: Container[bytes]) -> _Work:
    work, data_digest = _Work(), hashlib.sha256()
    for number in range(len(prepared.index.lengths)):
        sample = prepared.sample(number)
        data_digest.update(key := digest(sample))
        work.digests.add(key)
        if key in stored:
            work.stored += 1
            continue
        if fault := unfit(sample, config):
            work.unfit[number] = fault
            continue
        work.numbers.setdefault(key, []).append(number)
    work.data_digest = data_digest.hexdigest()
    return work


def _lacks_nothing(writer: StoreWriter, work: _Work) -> bool:
    return not writer.contents.damaged and writer.manifest["samples"] == work.stored


def _leave_out_again(skipped: dict[int, str], work: _Work) -> None:
    """A mended store must number its samples as before, or no run on it could resume."""
    for key, numbers in list(work.numbers.items()) if skipped else ():
        if reason := next(filter(None, map(skipped.get, numbers)), None):
            work.unfit |= dict.fromkeys(work.numbers.pop(key), BadSample(reason))


def _require_nothing_dropped(
    settings: ExtractSettings, writer: StoreWriter, work: _Work, record: dict[str, Any]
) -> None:
    folder, contents = settings.save_path, writer.contents
    begun_for = writer.manifest.get("data_digest") or record.get("data_digest")
    # What `prepare` handed to a store that no extraction has begun may include replies that it did not keep.
    if begun_for == work.data_digest or not (begun_for or (folder / INDEX).exists()):
        return
    held = (contents.index and contents.index.digests()) or {
        *contents.places,
        *contents.prefixes.stranded(),
    }
    if dropped := len(held - work.digests):
        raise UserError(
            f"{folder} was made from other data: {settings.data_path} lacks {dropped:,} of its {len(held):,} "
            "samples. Choose another --save-path, or drop them with `jaxdraft extract --replace-samples`."
        )


def _start(
    settings: ExtractSettings,
    config: TargetConfig,
    prepared: SampleSet,
    work: _Work,
    stored: PrefixIndex | None,
    before_work: Callable[[], None],
) -> Source:
    boundaries, storage = config.boundaries(settings.target_layer_ids), settings.hidden_states_dtype
    info, own_last = source_info(config, boundaries), config.num_layers not in boundaries
    size = size_in_store(info, prepared, storage, own_last, itertools.chain(*work.passes(stored)), stored)
    shared = f" {size.shared_tokens:,} of the tokens repeat a beginning, which is stored once."
    console.note(
        f"Extracting {size.samples:,} samples, {size.tokens:,} tokens, at the boundaries {list(boundaries)}: "
        f"{console.format_bytes(size.bytes)} as {storage}.{shared if size.shared_tokens else ''}"
    )
    require_space(settings.save_path, size.bytes)
    before_work()
    server = Server.from_settings(settings, config.name)
    return open_source(config, boundaries, server, settings.dtype, settings.attention)


def _require_same_states(
    settings: ExtractSettings, config: TargetConfig, source: Source, writer: StoreWriter, control: str | None
) -> None:
    """A store that has no record of the control prompt is compared by one of its samples."""
    boundaries = config.boundaries(settings.target_layer_ids)
    own = writer.manifest.get("control")
    if recorded := own or control:
        difference = probe_difference(recorded, source.control, boundaries)
    elif stored := writer.shortest():
        ((_, found),) = source.examples([(0, stored)])
        difference = (
            f"for a stored sample, {found}"
            if isinstance(found, BadSample)
            else example_difference(stored, found, boundaries, writer.codec.error)
        )
    else:
        return
    if difference:
        made = settings.save_path.parent if control and not own else settings.save_path
        raise other_states(str(made), difference, config, boundaries, bool(settings.vllm_endpoint))


def _fill(writer: StoreWriter, source: Source, prepared: SampleSet, work: _Work, skips: Skips) -> None:
    total = len(prepared.index.lengths)
    copies = {numbers[0]: numbers for numbers in work.numbers.values()}
    with console.progress("Extracting", total, total - sum(map(len, copies.values()))) as advance:

        def lacking(numbers: list[int]) -> Iterator[tuple[int, Sample]]:
            for number in numbers:
                if writer.has(sample := prepared.sample(number)):
                    advance(len(copies[number]))
                else:
                    yield number, sample

        passes = filter(None, work.passes(writer.contents.prefixes))
        try:
            for number, example in itertools.chain.from_iterable(map(source.examples, map(lacking, passes))):
                try:
                    if isinstance(example, BadSample):
                        raise example
                    writer.add(example)
                except BadSample as fault:
                    for copy in copies[number]:
                        skips.add(prepared.place(copy), fault, copy)
                    skips.check(total)
                advance(len(copies[number]))
        except ServerError as error:
            kept = "What was extracted is kept: run the command again to go on."
            message = console.message_of(error)
            several = isinstance(message, console.Lines)
            raise ServerError(console.Lines(message, kept) if several else f"{message} {kept}") from None
