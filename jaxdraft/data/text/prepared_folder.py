"""The folder that `prepare` writes: what earlier runs left in it, whether that holds, and what it lacks."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxdraft import console, files, hub
from jaxdraft.config.prepare import PrepareSettings
from jaxdraft.data.skips import Skips
from jaxdraft.data.store.prepared import PREPARED, own_shard, read_manifest
from jaxdraft.data.store.prepared_shards import Outcome, Shard, open_shard, write_shard
from jaxdraft.data.store.tensor_files import shard_path
from jaxdraft.data.text import origin
from jaxdraft.data.text.chat import Chat, has_tokenizer_code
from jaxdraft.data.text.corpus import Corpus
from jaxdraft.data.text.replay import all_agree
from jaxdraft.errors import DamagedFile, UserError

SKIPPED = "skipped.jsonl"

_CONVERSATIONS_A_SHARD = 256
_RULES = {"rules": 2}  # by which records become samples; the first release recorded none
_SHARDS = "shard-*.safetensors"
_OTHER_RULES = "Its input now gives other samples (see CHANGELOG.md): choose another --save-path."


@contextmanager
def opened_folder(settings: PrepareSettings, corpus: Corpus, chat: Callable[[], Chat]) -> Iterator["Folder"]:
    if not settings.save_path.is_dir():
        files.require_empty(settings.save_path)
    with files.locked(settings.save_path):
        yield Folder(settings, corpus, chat)


class Folder:
    """Refuses to open if its shards were made from anything but these settings and this corpus."""

    def __init__(self, settings: PrepareSettings, corpus: Corpus, chat: Callable[[], Chat]) -> None:
        self._settings = settings
        self._path, self._corpus, self._chat, self._stamp = settings.save_path, corpus, chat, corpus.stamp()
        self._earlier = earlier = earlier_manifest(self._path)
        digest = earlier.get("input_digest") if earlier.get("input_stamp") == self._stamp else None
        self.conversations_a_shard: int = earlier.get("conversations_a_shard", _CONVERSATIONS_A_SHARD)
        self._origin = origin.input_origin(settings, corpus, digest or corpus.digest()) | {
            "version": earlier.get("version", PREPARED.version),
            "conversations_a_shard": self.conversations_a_shard,
        }
        if not earlier or "rules" in earlier:
            self._origin |= _RULES
        self._sound: dict[Path, Shard] = {}
        if not earlier:
            return
        self._refuse_changes()
        if has_text := "chat_template_digest" in earlier:
            self._origin |= origin.chat_origin(chat())
            self._refuse_changes()
        self._sound = _sound_shards(self._path, earlier)
        if has_text and earlier["version"] == 1 and has_tokenizer_code(settings.target):
            self._doubt_the_tokenizer()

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
            self._origin |= origin.chat_origin(self._chat())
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
        if changes := origin.changes(self._earlier, self._origin):
            raise UserError(
                f"{self._path} was started with other settings: {'; '.join(changes)}. "
                "Restore them to continue, or choose another --save-path."
            )

    def _by_other_rules(self, paths: list[Path]) -> bool:
        """Whether one of these shards holds other samples than would be made now."""
        if "rules" in self._origin:
            return False
        shards = {number: self._sound[path] for number, path in enumerate(paths) if path in self._sound}
        size = self.conversations_a_shard
        return not all_agree(shards, size, self._corpus, self._settings, self._chat)

    def _doubt_the_tokenizer(self) -> None:
        """Version 1 may have been written with a stand-in for the tokenizer's own code."""
        first = next(iter(self._sound.values()), None)
        if first is not None and origin.split_otherwise(self._chat(), map(first.sample, range(len(first)))):
            raise UserError(
                f"{self._path} was made with another tokenizer than the target's own, as happened without "
                "--trust-remote-code. Choose another --save-path, and make its features again too."
            )
        console.warn(
            f"{self._path} has format version 1, which does not record the tokenizer. If it was made without "
            "--trust-remote-code, its tokens are wrong: choose another --save-path."
        )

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
