"""The folder that `prepare` writes: what it is made from, what earlier runs left, and what it lacks."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxdraft import console, files, hub
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.config.target import GREEDY
from jaxdraft.data.dataset import Sample, Skips
from jaxdraft.errors import BadSample, DamagedFile, UserError
from jaxdraft.storage.prepared import (
    PREPARED,
    Outcome,
    Shard,
    open_shard,
    own_shard,
    read_manifest,
    write_shard,
)
from jaxdraft.storage.tensor_files import shard_path
from jaxdraft.text.chat import Chat
from jaxdraft.text.corpus import Corpus, parsed
from jaxdraft.text.records import Conversation
from jaxdraft.text.transcript import Transcriber, Transcript

SKIPPED = "skipped.jsonl"

_CONVERSATIONS_A_SHARD = 256
_RULES = {"rules": 2}  # by which records become samples; the first release recorded none
_SHARDS = "shard-*.safetensors"
_OTHER_RULES = "Its input now gives other samples (see CHANGELOG.md): choose another --save-path."
_SETTINGS = ("max_samples", "regenerate", "missing_replies", "max_new_tokens", "seed")
_SINCE_VERSION_2 = {"subset", "split", "tokenizer_class", "tokenizer_vocabulary_digest"}
# Tokenizers of one vocabulary can differ in how they split these.
_PROBE = "It's 1234567.89, WE'LL see:\n\n\t  naïve  camelCase_name(x)=>{} 潮汐表 Прилив 🌊"


@contextmanager
def opened_folder(settings: PrepareSettings, corpus: Corpus, transcriber: Transcriber) -> Iterator["Folder"]:
    if not settings.save_path.is_dir():
        files.require_empty(settings.save_path)
    with files.locked(settings.save_path):
        yield Folder(settings, corpus, transcriber)


class Folder:
    """Refuses to open if its shards were made from anything but these settings and this corpus."""

    def __init__(self, settings: PrepareSettings, corpus: Corpus, transcriber: Transcriber) -> None:
        self._path, self._max_samples = settings.save_path, settings.max_samples
        self._corpus, self._transcriber, self._stamp = corpus, transcriber, corpus.stamp()
        self._earlier = earlier = earlier_manifest(self._path)
        digest = earlier.get("input_digest") if earlier.get("input_stamp") == self._stamp else None
        self.conversations_a_shard: int = earlier.get("conversations_a_shard", _CONVERSATIONS_A_SHARD)
        self._origin = input_origin(settings, corpus, digest or corpus.digest()) | {
            "version": earlier.get("version", PREPARED.version),
            "conversations_a_shard": self.conversations_a_shard,
        }
        if not earlier or "rules" in earlier:
            self._origin |= _RULES
        self._sound: dict[Path, Shard] = {}
        if not earlier:
            return
        self._refuse_changes()
        if "chat_template_digest" in earlier:
            self._origin |= _chat_origin(transcriber.chat)
            self._refuse_changes()
        self._sound = _sound_shards(self._path, earlier)

    def confirm(self) -> dict[str, int] | None:
        """The counts, if the folder is finished and needs no shard."""
        paths = [shard_path(self._path, number) for number in range(self._earlier.get("shards", 0))]
        if not (self._earlier.get("complete") and self._sound.keys() >= set(paths)):
            return None
        counts, skipped = _add_up(paths)
        if counts != self._earlier["counts"]:
            return None
        self._list(skipped)
        if self._by_other_rules(paths[:1]):
            console.warn(
                f"{self._path} stays as an earlier release made it, so that its runs resume. {_OTHER_RULES}"
            )
        if self._earlier["target"] != self._origin["target"]:
            PREPARED.write(self._path, self._earlier | {"target": self._origin["target"]})
        return counts

    def begin(self, total: int, has_text: bool) -> dict[int, int]:
        """Of each shard that is still to write, the number and how many conversations it takes."""
        if self._by_other_rules(self._paths(total)):
            raise UserError(f"{self._path} was started by an earlier release. {_OTHER_RULES}")
        if has_text and "chat_template_digest" not in self._origin:
            self._origin |= _chat_origin(self._transcriber.chat)
        self._write_manifest(complete=False)
        size = self.conversations_a_shard
        return {
            number: min(size, total - number * size)
            for number, path in enumerate(self._paths(total))
            if path not in self._sound
        }

    def write(self, number: int, outcomes: list[Outcome]) -> None:
        write_shard(shard_path(self._path, number), outcomes, self._origin)

    def finish(self, total: int, skips: Skips) -> dict[str, int]:
        """Returns the counts of all shards, including those of earlier runs."""
        if self._corpus.stamp() != self._stamp:
            raise UserError(
                f"{self._corpus.name} changed while it was read. Delete {self._path}, and prepare it again."
            )
        counts, skipped = _add_up(paths := self._paths(total))
        for place, reason in skipped:
            skips.add(place, reason)
        self._list(skipped)
        skips.report(total)
        _warn_of_copies(paths)
        self._write_manifest(complete=True, shards=len(paths), counts=counts)
        return counts

    def _refuse_changes(self) -> None:
        if differences := changes(self._earlier, self._origin):
            raise UserError(
                f"{self._path} was started with other settings: {'; '.join(differences)}. "
                "Restore them to continue, or choose another --save-path."
            )

    def _by_other_rules(self, paths: list[Path]) -> bool:
        """Whether one of these shards holds other samples than would be made now."""
        if "rules" in self._origin:
            return False
        records = itertools.islice(self._corpus.records(), self._max_samples)
        last = max((number for number, path in enumerate(paths) if path in self._sound), default=-1)
        for path in paths[: last + 1]:
            entries = [
                parsed(record)[0] for _, record in itertools.islice(records, self.conversations_a_shard)
            ]
            if path in self._sound and not _is_made_of(self._sound[path], entries, self._transcriber):
                return True
        return False

    def _paths(self, total: int) -> list[Path]:
        return [shard_path(self._path, number) for number in range(-(-total // self.conversations_a_shard))]

    def _write_manifest(self, **state: Any) -> None:
        source = {"data_path": self._corpus.name, "input_stamp": self._stamp}
        if self._origin["version"] > 1:
            known_as = self._earlier.get(hub.FINGERPRINT)
            source[hub.FINGERPRINT] = known_as or hub.fingerprint(self._origin["target"])
        PREPARED.write(self._path, self._origin | source | state)

    def _list(self, skipped: list[tuple[str, str]]) -> None:
        path = self._path / SKIPPED
        text = "".join(json.dumps({"place": place, "reason": reason}) + "\n" for place, reason in skipped)
        if text.encode() != (path.read_bytes() if path.exists() else b""):
            files.write_text(path, text)


def earlier_manifest(folder: Path) -> dict[str, Any]:
    """Empty if no shard was stored, so a false start binds the user to nothing."""
    shards = sorted(folder.glob(_SHARDS))
    try:
        if PREPARED.holds(folder):
            return read_manifest(folder) if shards else {}
    except DamagedFile as damage:
        if not (recovered := _recorded_in(shards)):
            raise UserError(
                f"{damage.path} is damaged, or not of prepared data. Choose another --save-path."
            ) from None
        console.warn(f"{damage.path} is damaged, and is written again")
        return recovered
    if (folder / files.MANIFEST).exists() or not (recovered := _recorded_in(shards)):
        files.require_empty(folder)
        return {}
    return recovered


def input_origin(settings: PrepareSettings, corpus: Corpus, input_digest: str) -> dict[str, Any]:
    template = settings.read_chat_template()
    return {
        "target": hub.full_name(settings.target),
        "subset": corpus.subset,
        "split": corpus.split,
        "input_digest": input_digest,
        "chat_template": template and _digest(template),
        "chat_template_kwargs": json.dumps(settings.template_options(), sort_keys=True),
        **vars(settings.sampling),
    } | {name: getattr(settings, name) for name in _SETTINGS}


def changes(recorded: dict[str, Any], origin: dict[str, Any]) -> list[str]:
    """A target may have moved; its weights and the digests tell whether it is still the same."""
    known = {key: value for key, value in origin.items() if key in recorded or key not in _SINCE_VERSION_2}
    targets = recorded["target"], known.pop("target")
    is_same = hub.same_model(*targets, recorded.get(hub.FINGERPRINT, ""))
    other = [] if is_same else [f"its target was {hub.other_model(*targets)}"]
    # A folder that records no truncations was made with none.
    return other + files.differences(vars(GREEDY) | recorded, known)


def _chat_origin(chat: Chat) -> dict[str, Any]:
    """Input that is already tokenized does not depend on this."""
    tokenizer = chat.tokenizer
    vocabulary = sorted((number, str(token)) for token, number in tokenizer.get_vocab().items())
    ends = [tokenizer.bos_token_id, tokenizer.eos_token_id]
    return {
        "chat_template_digest": _digest(chat.source),
        "tokenizer_class": type(tokenizer).__name__,
        "tokenizer_vocabulary_digest": _digest(json.dumps([vocabulary, ends, chat.encode(_PROBE)])),
    }


def _recorded_in(shards: list[Path]) -> dict[str, Any]:
    """Each shard has its own copy of what the data is made from."""
    for path in shards:
        with suppress(DamagedFile):
            if recorded := open_shard(path)[1].get("origin"):
                return recorded
    return {}


def _sound_shards(folder: Path, manifest: dict[str, Any]) -> dict[Path, Shard]:
    sound = {}
    for path in sorted(folder.glob(_SHARDS)):
        try:
            shard = own_shard(path, manifest)
            shard.whole()
            sound[path] = shard
        except DamagedFile:
            console.warn(f"{path} is damaged, and is written again")
    return sound


def _warn_of_copies(paths: list[Path]) -> None:
    checksums = [each for path in paths if (each := open_shard(path)[0].checksums) is not None]
    _, counts = np.unique(np.concatenate([[], *checksums]), return_counts=True)
    if 2 * len(counts) < counts.sum():
        console.warn(
            f"{counts[counts > 1].sum():,} of {counts.sum():,} samples are the same as another. Look at them "
            "with `jaxdraft inspect`: a log may hold placeholders where its text was removed."
        )


def _add_up(paths: list[Path]) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """The counts, and each skipped conversation's place and reason."""
    counts: Counter[str] = Counter()
    skipped = []
    for path in paths:
        notes = open_shard(path)[1]
        counts.update(notes["counts"])
        skipped += notes["skipped"]
    return {**counts, "skipped": len(skipped)}, skipped


def _is_made_of(shard: Shard, entries: Iterable[object], transcriber: Transcriber) -> bool:
    """Whether today's rules make the shard's samples from these entries."""
    stored, made = list(map(shard.sample, range(len(shard)))), list[Sample]()
    for entry in entries:
        if isinstance(entry, Sample):
            made.append(entry)
        elif isinstance(entry, Conversation):
            made += _replayed(transcriber.start(entry), stored[len(made) :], transcriber.chat)
    return list(map(_content, made)) == list(map(_content, stored))


def _replayed(transcript: Transcript, stored: list[Sample], chat: Chat) -> list[Sample]:
    """The stored replies stand in for the target. It refused a prompt that has none."""
    ends = {*chat.end_token_ids, *chat.tokenizer.all_special_ids}
    try:
        while (prompt := transcript.advance()) is not None:
            sample = next(iter(stored[len(transcript.samples) :]), None)
            if sample is None or not (reply := _reply_to(prompt, sample)):
                transcript.close()
                break
            transcript.answer(reply, finished=reply[-1] in ends)
    except BadSample:
        return []
    return transcript.samples


def _reply_to(prompt: list[int], sample: Sample) -> list[int]:
    ids, length = sample.token_ids.tolist(), len(prompt)
    written = sum(1 for _ in itertools.takewhile(bool, sample.loss_mask[length:]))
    return ids[length : length + written] if ids[:length] == prompt else []


def _content(sample: Sample) -> tuple[bytes, bytes]:
    return sample.token_ids.tobytes(), sample.loss_mask.tobytes()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
