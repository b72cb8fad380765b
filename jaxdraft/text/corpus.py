"""Finds the files behind a `--data-path`, and reads their conversations in order."""

import fnmatch
import hashlib
import itertools
import json
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub import errors

from jaxdraft import console
from jaxdraft.data.dataset import Sample, Skips
from jaxdraft.errors import BadSample, UserError
from jaxdraft.files import natural_order
from jaxdraft.text.fields import MAIN_FIELDS
from jaxdraft.text.files import Records, read_records
from jaxdraft.text.records import Conversation, parse_record

Entry = tuple[str, Conversation | Sample | BadSample]
"""A place, and what is there."""

TRAINING = "demo-prompts"
HELD_OUT = "demo-prompts-held-out"
_DEMO_FILE = Path(__file__).with_name("demo.yaml")

_TRIES_A_TEMPLATE = 120
_SLOT = re.compile(r"\{(?:(\d+)-(\d+)|([a-z_]+)(\d?))\}")
_README = "README.md"
_ENDINGS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".txt")
_NOT_DATA = re.compile(
    r"(dataset_(infos?|dict)|state|manifest)\.json|skipped\.jsonl|(readme|licen[sc]e|notice|requirements)\b.*"
)
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5}).*")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
_REQUEST, _RESULT = {"body", "params"}, {"response", "result", "error"}  # the fields of a batch's two sides
_LISTED = 30  # unread fields in a warning


@dataclass(frozen=True)
class Corpus:
    name: str
    files: dict[str, Callable[[], Path]]  # by the name that the user knows; a hub's file is fetched when read
    revision: str | None = None  # of a data set on the hub
    subset: str | None = None
    split: str | None = None
    parts: tuple["Corpus", ...] = ()  # if it has the files of several
    _said: set[str] = field(default_factory=set, init=False, compare=False)

    def __iter__(self) -> Iterator[Entry]:
        """The first pass names the fields that it did not read, when it ends or is dropped."""
        counts: Counter[str] = Counter()
        total = 0
        try:
            for place, record in self.records():
                entry, unread = parsed(record)
                total += 1
                counts.update(unread)
                yield place, entry
        finally:
            self.name_unread(counts, total)

    def usable(self, skips: Skips, limit: int | None = None) -> Iterator[tuple[str, Conversation | Sample]]:
        """Of the first `limit` records. The others go to `skips`, whose share is checked at the end."""
        total = 0
        for place, entry in itertools.islice(self, limit):
            total += 1
            if isinstance(entry, BadSample):
                skips.add(place, entry)
            else:
                yield place, entry
        if not total:
            raise UserError(f"{self.name} holds no conversations.")
        skips.report(total)

    def records(self) -> Records:
        """Not parsed yet. A batch's requests have their results."""
        with _Batches(lambda: (record for _, record in self._records())) as batches:
            for place, record in self._records():
                try:
                    if not batches.is_joined_elsewhere(record):
                        yield place, batches.joined(record)
                except BadSample as reason:
                    yield place, reason

    def name_unread(self, counts: Counter[str], total: int) -> None:
        named = [f"`{name}` in {count:,}" for name, count in counts.most_common(_LISTED)]
        if len(counts) > _LISTED:
            named.append(f"{len(counts) - _LISTED:,} more fields")
        if named:
            listed = f"{', '.join(named)}, of {total:,} record{'s' * (total > 1)}"
            self._say(f"{self.name}: these fields are not read: {listed}", topic="unread fields")

    def stamp(self) -> str:
        """Quick to take. While it stays the same, so does the digest."""
        if self.parts:
            return _digest([part.stamp() for part in self.parts])
        if self.revision:
            return self.digest()
        paths = [fetch().resolve() for fetch in self.files.values()]
        return _digest(
            [(str(p), p.stat().st_size, p.stat().st_mtime_ns, p.stat().st_ctime_ns) for p in paths]
        )

    def digest(self) -> str:
        """Tells this content from any other, wherever it is kept."""
        if self.parts:
            return _digest([part.digest() for part in self.parts])
        if self.revision:
            return _digest([self.revision, *self.files])
        parts = [self.name if _is_demo(self.name) else ""]
        for fetch in self.files.values():
            with fetch().open("rb") as file:
                parts.append(hashlib.file_digest(file, "sha256").hexdigest())
        return _digest(parts)

    def require_records(self) -> None:
        if next(iter(self._records()), None) is None:
            raise UserError(f"{self.name} holds no conversations.")

    def _records(self) -> Records:
        for name, fetch in self.files.items():
            if _is_demo(name):
                records: Records = ((f"prompt {n}", each) for n, each in enumerate(demo_records(name), 1))
            else:
                records = read_records(fetch(), name, self._say)
            yield from ((f"{name}, {place}", record) for place, record in records)

    def _say(self, warning: str, topic: str = "") -> None:
        """A corpus is read several times, and says each thing once."""
        if (topic or warning) not in self._said:
            self._said.add(topic or warning)
            console.warn(warning)


def parsed(record: Any) -> tuple[Conversation | Sample | BadSample, set[str]]:
    """With the fields that were not read."""
    unread: set[str] = set()
    try:
        return record if isinstance(record, BadSample) else parse_record(record, unread), unread
    except BadSample as reason:
        return reason, unread


def open_corpus(data_path: str | Path, subset: str | None = None, split: str | None = None) -> Corpus:
    """Takes a file, a folder, the name of a data set on the Hugging Face hub, or that of the demo prompts."""
    name, path = str(data_path), Path(data_path).expanduser()
    is_demo = _is_demo(name)
    if is_demo or path.is_file():
        if subset or split:
            raise UserError(f"{name} is a single file, so --subset and --split have nothing to choose from.")
        return Corpus(name, {name: lambda: _DEMO_FILE if is_demo else path})
    if path.is_dir():
        return _choose(name, _listing(path), path.joinpath, subset, split)
    if path.exists():
        raise UserError(f"{name} is a pipe or a device, and the input is read twice. Save it to a file.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or name.lower().endswith((*_ENDINGS, ".gz")):
        raise UserError(
            f"There is no file or folder {name}. Give one, a Hugging Face data set as owner/name, "
            f"or {TRAINING}."
        )
    return _from_hub(name, subset, split)


def open_corpora(names: Sequence[str], subset: str | None = None, split: str | None = None) -> list[Corpus]:
    """`subset` and `split` pass over single files, unless all are such."""
    single = [_is_demo(name) or Path(name).expanduser().is_file() for name in names]
    return [
        open_corpus(name) if is_single and not all(single) else open_corpus(name, subset, split)
        for name, is_single in zip(names, single, strict=True)
    ]


def join_corpora(parts: Sequence[Corpus]) -> Corpus:
    """Reads as one folder would, so a batch's requests meet their results."""
    if len(parts) == 1:
        return parts[0]
    files: dict[str, Callable[[], Path]] = {}
    for part in parts:
        part.require_records()
        if twice := sorted(files.keys() & part.files.keys()):
            raise UserError(f"{twice[0]} would be read twice, as two --data-path hold it. Leave one out.")
        files |= part.files
    return Corpus(" + ".join(part.name for part in parts), files, parts=tuple(parts))


def demo_records(name: str) -> list[dict[str, str]]:
    """The project's own prompts, in a fixed order. The templates alternate, so any first N cover all."""
    book = yaml.safe_load(_DEMO_FILE.read_text(encoding="utf-8"))
    by_template = []
    for category, templates in book["held_out" if name == HELD_OUT else "templates"].items():
        for template in templates:
            filled = (_fill(template, book["topics"], attempt) for attempt in range(_TRIES_A_TEMPLATE))
            by_template.append([{"prompt": text, "category": category} for text in dict.fromkeys(filled)])
    return [
        record
        for one_of_each in itertools.zip_longest(*by_template)
        for record in sorted(filter(None, one_of_each), key=lambda record: _draw(record["prompt"]))
    ]


def _fill(template: str, topics: dict[str, list[str]], attempt: int) -> str:
    def choose(slot: re.Match[str]) -> str:
        low, high, topic, ordinal = slot.groups()
        if not topic:
            return str(int(low) + _draw(template, attempt, slot.start()) % (int(high) - int(low) + 1))
        choices = topics[topic]
        first = _draw(template, attempt, topic)
        stride = 1 + _draw(template, attempt) % (len(choices) // 3)  # Three strides never come full circle.
        return choices[(first + stride * (int(ordinal or 1) - 1)) % len(choices)]

    return _SLOT.sub(choose, template)


def _draw(*seed: object) -> int:
    """A random number that, unlike those of `random`, is the same in every version of Python."""
    return int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:8])


class _Batches(ExitStack):
    """Joins a batch's requests to its results, which are in other files and in any order.

    `records` goes through the whole corpus. It is called only once a record of a batch turns up.
    """

    def __init__(self, records: Callable[[], Iterable[Any]]) -> None:
        super().__init__()
        self._records = records

    def is_joined_elsewhere(self, record: Any) -> bool:
        """Whether this is a result, and its request is there to take it."""
        return _side(record) == "result" and bool(self._find(record, "request"))

    def joined(self, record: Any) -> Any:
        """A request with its result, if there is one. Any other record as it is."""
        if _side(record) != "request" or not (results := self._find(record, "result")):
            return record
        if len(results) > 1 or len(self._find(record, "request")) > 1:
            raise BadSample("its custom_id is not unique, so its result is unknown; give one batch at a time")
        return record | json.loads(results[0])

    def _find(self, record: dict[str, Any], side: str) -> list[str]:
        query = "SELECT result FROM sides WHERE id = ? AND side = ? LIMIT 2"
        return [result for (result,) in self._table.execute(query, (ascii(record["custom_id"]), side))]

    @cached_property
    def _table(self) -> sqlite3.Connection:
        table = sqlite3.connect("")  # A temporary file, so memory does not grow with the batch.
        self.callback(table.close)
        table.execute("CREATE TABLE sides (id, side, result)")
        for record in self._records():
            if side := _side(record):
                result = json.dumps({key: record[key] for key in _RESULT & record.keys()}, default=str)
                table.execute(
                    "INSERT INTO sides VALUES (?, ?, ?)", (ascii(record["custom_id"]), side, result)
                )
        table.execute("CREATE INDEX by_id ON sides (id, side)")
        return table


def _side(record: Any) -> str | None:
    if not (isinstance(record, dict) and isinstance(record.get("custom_id"), str | int)):
        return None
    present = {key for key, value in record.items() if value}
    match bool(present & (_REQUEST | MAIN_FIELDS)), bool(present & _RESULT):
        case True, False:
            return "request"
        case False, True:
            return "result"
    return None


def _is_demo(name: str) -> bool:
    return name in (TRAINING, HELD_OUT)


def _listing(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _from_hub(name: str, subset: str | None, split: str | None) -> Corpus:
    is_cached = False
    with _hub_errors(name):
        try:
            info = huggingface_hub.dataset_info(name)
            revision, names = info.sha, [file.rfilename for file in info.siblings or ()]
        except (errors.OfflineModeIsEnabled, errors.HTTPError) as error:
            if isinstance(error, errors.HfHubHTTPError):
                raise
            cached = Path(huggingface_hub.snapshot_download(name, repo_type="dataset", local_files_only=True))
            console.warn(
                f"the Hugging Face hub cannot be reached; reading the files of {name} that are cached"
            )
            revision, names, is_cached = cached.name, _listing(cached), True

    def fetch(file: str) -> Path:
        with _hub_errors(name):
            return Path(huggingface_hub.hf_hub_download(name, file, repo_type="dataset", revision=revision))

    corpus = _choose(name, names, fetch, subset, split)
    # Files are fetched as they are read, so a cache may hold only the first few.
    shards = Counter(found.groups() for file in corpus.files if (found := _SHARD.fullmatch(file)))
    if is_cached and (lacking := sum(int(count) - held for (_, count), held in shards.items())):
        raise UserError(
            f"The Hugging Face hub cannot be reached, and the cache lacks {lacking:,} file(s) of {name}. "
            "Check the network and HF_HUB_OFFLINE."
        )
    return replace(corpus, revision=revision)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on its page, then run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is not a file or folder, and the Hugging Face hub has no such data set. "
            "Check the name; if the data set is private, run `hf auth login`."
        ) from None
    except (errors.HTTPError, OSError) as error:
        raise UserError(
            f"{name} is not a file or folder, and fetching it from the Hugging Face hub failed: {error}"
        ) from None


def _choose(
    name: str, listed: list[str], fetch: Callable[[str], Path], subset: str | None, split: str | None
) -> Corpus:
    """Keeps the files of one subset and one split."""
    visible = [file for file in listed if not re.search(r"(^|/)(\.|__)", file)]
    others = [file for file in visible if not _NOT_DATA.fullmatch(PurePosixPath(file).name.lower())]
    data = [file for file in others if file.lower().removesuffix(".gz").endswith(_ENDINGS)]
    data.sort(key=natural_order)
    if not data:
        raise UserError(f"{name} holds no file that ends in {', '.join(_ENDINGS)}, gzipped or not.")
    if passed := [file for file in others if file not in data and not file.lower().endswith(".md")]:
        console.warn(f"{name}: {len(passed):,} files with other endings are not read, such as {passed[0]}")
    if declared := _declared_subsets(fetch(_README) if _README in listed else None):
        usual = next(iter(declared)) if len(declared) == 1 else "default"
        subset = subset or next((key for key, entry in declared.items() if entry.get("default")), usual)
        splits = _declared_splits(_pick(name, "subset", declared, subset), data)
    else:
        if subset:
            folders = {file.split("/")[0] for file in data if "/" in file}
            data = _pick(name, "subset", {f: _matching(f"{f}/*", data) for f in sorted(folders)}, subset)
        splits = _named_splits(data)
    if not splits:
        raise UserError(f"{name} has none of the files that its {_README} lists.")
    training = [key for key in splits if "train" in key]
    split = split or (training[0] if len(training) == 1 else "train")
    chosen = _pick(name, "split", splits, split)
    if left := [key for key, files in splits.items() if files is not chosen]:
        console.note(f"{name}: reading the split {split}, and leaving out {', '.join(left)}")
    fetches: dict[str, Callable[[], Path]] = {
        f"{name.rstrip('/')}/{file}": partial(fetch, file) for file in chosen
    }
    return Corpus(name, fetches, subset=subset, split=split)


def _pick(name: str, kind: str, options: dict[str, Any], wanted: str) -> Any:
    if wanted in options:
        return options[wanted]
    raise UserError(
        f"{name} has no {kind} {wanted}. It has {', '.join(options) or 'none'}. "
        f"Choose one with --{kind}, or name a file."
    )


def _declared_subsets(card: Path | None) -> dict[str, dict[str, Any]]:
    """The `configs` of a data set's card."""
    front = card and re.match(r"\s*---\s*\n(.*?)\n---", card.read_text("utf-8-sig", "replace"), re.DOTALL)
    try:
        configs = yaml.safe_load(front[1])["configs"] if front else []
        return {str(entry["config_name"]): entry for entry in configs}
    except (yaml.YAMLError, KeyError, TypeError):
        return {}


def _declared_splits(subset: dict[str, Any], data: list[str]) -> dict[str, list[str]]:
    folder = f"{subset['data_dir'].rstrip('/')}/" if subset.get("data_dir") else ""
    match subset.get("data_files"):
        case None:
            return _named_splits(_matching(f"{folder}*", data))
        case [dict(), *_] as entries:
            patterns = {str(entry.get("split")): entry.get("path") for entry in entries}
        case dict() as patterns:
            pass
        case pattern:
            patterns = {"train": pattern}
    found = {split: _matching(pattern, data, folder) for split, pattern in patterns.items()}
    return {split: files for split, files in found.items() if files}


def _matching(patterns: Any, files: list[str], folder: str = "") -> list[str]:
    globs = [
        f"{folder}{each}".replace("**/", "*")
        for each in (patterns if isinstance(patterns, list) else [patterns])
    ]
    return [
        file for file in files if any(fnmatch.fnmatchcase(file, glob.removeprefix("./")) for glob in globs)
    ]


def _named_splits(files: list[str]) -> dict[str, list[str]]:
    """As on the hub, a word in a file's path names its split. A file without one is for training."""
    splits: dict[str, list[str]] = {}
    for file in files:
        words = [_SPLITS[word] for word in re.split(r"[^a-z]+", file.lower()) if word in _SPLITS]
        sharded = re.fullmatch(r"(\w+_\w+)-\d{5}-of-\d{5}.*", PurePosixPath(file).name)
        if words and sharded and _SPLITS.keys() & set(sharded[1].split("_")):
            words = [sharded[1]]  # such as train_sft
        splits.setdefault(words[-1] if words else "train", []).append(file)
    return splits


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
