"""The folders of `jaxdraft run`: which belong to which input, and which hold earlier runs.

The first input has prepared/ and features/, the next prepared-2/ and features-2/, and so on. The folders say
what they were made from, so an input keeps its own when others are added or their order changes.
When an input is added to a finished run, that run is set aside, and a new one continues from it.
"""

import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxdraft import console, files
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.config.fields import flag
from jaxdraft.config.parse import FIXED_SETTINGS
from jaxdraft.config.training import RecipeSettings, TrainSettings
from jaxdraft.drafters.families import config_in_manifest, family_of
from jaxdraft.errors import UserError
from jaxdraft.jobs.extract import extracted_from
from jaxdraft.runs import manifest as identity
from jaxdraft.runs.checkpoint import checkpoints_of, repair_manifest
from jaxdraft.runs.folder import BUDGET, DRAFTER, EVALUATION, REPORT, RUN, TRAINING
from jaxdraft.storage.inputs import OpenInputs
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.storage.store import STORE
from jaxdraft.text import folder as origin
from jaxdraft.text.corpus import Corpus
from jaxdraft.text.folder import earlier_manifest
from jaxdraft.train.start import with_output_layer

PREPARED, FEATURES = "prepared", "features"
_RESULTS = (DRAFTER, EVALUATION, REPORT)


@dataclass(frozen=True)
class InputFolders:
    prepared: Path
    features: Path

    @classmethod
    def numbered(cls, run: Path, number: int) -> "InputFolders":
        ending = f"-{number}" if number > 1 else ""
        return cls(run / f"{PREPARED}{ending}", run / f"{FEATURES}{ending}")

    @cached_property
    def origin(self) -> dict[str, Any]:
        """Of its prepared data. Empty if none is stored yet."""
        return earlier_manifest(self.prepared) if self.prepared.is_dir() else {}

    @cached_property
    def store(self) -> dict[str, Any]:
        with suppress(UserError):  # `extract` repairs a damaged manifest.
            return STORE.read(self.features)
        return {}

    def extracts(self, prepared: Path) -> bool:
        """A store that does not record its source names it in the command that repairs it."""
        source, command = self.store.get("source"), self.store.get("command") or ""
        return str(prepared.resolve()) in ([source] if source else shlex.split(command))

    @property
    def is_free(self) -> bool:
        """Without prepared data beside it, a store may be that of prepared data from elsewhere."""
        return not self.origin and (self.prepared.exists() or not self.store or self.extracts(self.prepared))


@dataclass(frozen=True)
class Text:
    """An input that is to be prepared and extracted."""

    name: str
    corpus: Corpus
    settings: PrepareSettings

    def content(self, known: Sequence[InputFolders]) -> str:
        """A file that a folder knows by its stamp is not read."""
        stamp = self.corpus.stamp()
        digests = (each.origin["input_digest"] for each in known if each.origin.get("input_stamp") == stamp)
        return next(digests, None) or self.corpus.digest()

    def content_in(self, folders: InputFolders) -> str | None:
        return folders.origin.get("input_digest")

    def is_named_in(self, folders: InputFolders) -> bool:
        return folders.origin.get("data_path") == self.name


@dataclass(frozen=True)
class Ready:
    """An input that was prepared elsewhere, and needs only a store."""

    name: str
    folder: Path

    def content(self, known: Sequence[InputFolders]) -> str:
        return open_prepared(self.folder).fingerprint

    def content_in(self, folders: InputFolders) -> str | None:
        return extracted_from(folders.features)

    def is_named_in(self, folders: InputFolders) -> bool:
        return folders.extracts(self.folder)


def find_folders(
    run: Path, inputs: Sequence[Text | Ready], base: Path | None, store: dict[str, Any], alone: bool
) -> list[InputFolders]:
    """What the pipeline `base` has made of an input is linked to, if its `store` has these entries.

    An input that is `alone` has the first folders, which refuse any other data.
    """
    own, theirs = _folders_in(run), _folders_in(base) if base else []
    if alone and len(own) < 2 and not theirs:
        return [InputFolders.numbered(run, 1) for _ in inputs]
    contents = [each.content([*own, *theirs]) for each in inputs]
    for number, content in enumerate(contents):
        if (earlier := contents.index(content)) < number:
            raise UserError(f"{inputs[number].name} is a copy of {inputs[earlier].name}. Leave one out.")

    found = [_holding(own, each, content) for each, content in zip(inputs, contents, strict=True)]
    for number, each in enumerate(inputs):
        # An input that has changed meets its old folder, which refuses it and says why.
        named = (folders for folders in own if folders not in found and each.is_named_in(folders))
        found[number] = found[number] or next(named, None)
    numbered = (InputFolders.numbered(run, number) for number in itertools.count(1))
    free = (folders for folders in numbered if folders not in found and folders.is_free)
    for number, each in enumerate(inputs):
        if found[number] is None:
            found[number] = folders = next(free)
            if existing := _holding(theirs, each, contents[number]):
                _reuse(existing, folders, each, store)
    return [folders for folders in found if folders]


def continue_run(settings: TrainSettings, data: OpenInputs) -> TrainSettings:
    """The settings to train with. Earlier runs are beside `save_path`, as training-1, training-2 and so on.

    Each rename leaves a state from which this works again, with the new inputs or with the old.
    """
    training, folder = settings.save_path, settings.save_path.parent
    repair_manifest(training)
    if not RUN.holds(training) and not checkpoints_of(training) and (last := _last(folder, TRAINING)):
        # The new run has not begun, so the user is still free to take the new input out again.
        if identity.added_inputs(RUN.read(_numbered(training, last)), data):
            for name in _RESULTS:
                _move(folder / name, _numbered(folder / name, last))
        else:
            for name in _RESULTS:
                _move(_numbered(folder / name, last), folder / name)
            _numbered(training, last).rename(training)
    several = len(settings.data_path) > 1
    if several and RUN.holds(training) and (new := identity.added_inputs(RUN.read(training), data)):
        if not (training / BUDGET).exists():
            raise UserError(
                f"{training} has not finished, so it cannot go on with {', '.join(new)} yet. Finish it with "
                "the inputs that it began with, and then add the new ones, whose features are kept."
            )
        check_fixed_settings(settings, training)
        number = max(_last(folder, TRAINING), _last(folder, DRAFTER)) + 1
        for name in (TRAINING, *_RESULTS):
            _move(folder / name, _numbered(folder / name, number))
        console.note(
            f"New data: {', '.join(new)}. The finished run is now {_numbered(training, number)}, and a new "
            "one goes on from it."
        )
    if not (last := _last(folder, TRAINING)):
        return settings
    scaled = bool(settings.bst_base or settings.continue_from) and not settings.keep_batch
    return dataclasses.replace(
        settings,
        continue_from=_numbered(training, last),
        keep_batch=not scaled,
        from_pretrained=None,
        bst_base=None,
    )


def check_fixed_settings(settings: RecipeSettings, training: Path) -> None:
    """Refuses those that the run in this folder cannot change, whether it resumes or takes a new input."""
    if not RUN.holds(training):
        return
    manifest = RUN.read(training)
    recorded, config = manifest["settings"], config_in_manifest(manifest)
    # A run records its settings as its family resolves them.
    plain = family_of(config).resolve_defaults(with_output_layer(settings, manifest), config).plain()
    names = [name for name in FIXED_SETTINGS if name in recorded]
    before, now = ({flag(name): each[name] for name in names} for each in (recorded, plain))
    if changes := files.differences(before, now):
        raise UserError(
            f"{training} was started with other settings: {'; '.join(changes)}. Restore them to go on, or "
            "choose another --save-path, with --continue-from if it has finished."
        )


def _folders_in(run: Path) -> list[InputFolders]:
    numbers = set()
    for path in run.glob("*"):
        if named := re.fullmatch(rf"(?:{PREPARED}|{FEATURES})(?:-([1-9]\d*))?", path.name):
            if not path.exists():
                raise UserError(
                    f"{path} is a link to {path.readlink()}, which is gone. Restore that, or delete the link "
                    "to have the data made again."
                )
            numbers.add(int(named[1] or 1))
    return [InputFolders.numbered(run, number) for number in sorted(numbers)]


def _holding(known: Sequence[InputFolders], each: Text | Ready, content: str) -> InputFolders | None:
    return next((folders for folders in known if each.content_in(folders) == content), None)


def _reuse(existing: InputFolders, own: InputFolders, each: Text | Ready, store: dict[str, Any]) -> None:
    if isinstance(each, Text):
        wanted = origin.input_origin(each.settings, each.corpus, existing.origin["input_digest"])
        if changes := origin.changes(existing.origin, wanted):
            console.warn(
                f"{each.name} is prepared again, as {existing.prepared} has other settings: "
                f"{'; '.join(changes)}. A sample whose tokens change counts as a new one."
            )
            return
        _link(own.prepared, existing.prepared)
    if existing.store and not files.differences(existing.store, store):
        _link(own.features, existing.features)


def _link(link: Path, folder: Path) -> None:
    if not link.exists():
        link.symlink_to(os.path.relpath(folder.resolve(), link.parent.resolve()))
        console.note(f"{link} is a link to {folder}.")


def _last(folder: Path, name: str) -> int:
    found = (re.fullmatch(rf"{name}-(\d+)", path.name) for path in folder.iterdir())
    return max((int(match[1]) for match in found if match), default=0)


def _numbered(path: Path, number: int) -> Path:
    return path.with_stem(f"{path.stem}-{number}")


def _move(path: Path, to: Path) -> None:
    if path.exists() and not to.exists():
        path.rename(to)
