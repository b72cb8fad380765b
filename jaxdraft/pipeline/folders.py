"""Which folders of `jaxdraft run` belong to which input.

The first input has prepared/ and features/, the next prepared-2/ and features-2/, and so on. The folders say
what they were made from, so an input keeps its own when others are added or their order changes.

`jaxdraft run` with one more input: the finished run is set aside, and a new one goes on from it.
"""

import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Callable, Sequence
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
from jaxdraft.runs.folder import BUDGET, DRAFTER, EVALUATION, REPORT, RUN, TRAINING
from jaxdraft.runs.history import checkpoints_of, repair_manifest
from jaxdraft.storage.inputs import OpenInputs
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.storage.store import STORE
from jaxdraft.text import folder as origin
from jaxdraft.text.corpus import Corpus
from jaxdraft.text.folder import earlier_manifest

PREPARED, FEATURES = "prepared", "features"


@dataclass(frozen=True)
class Place:
    run: Path
    number: int

    @property
    def prepared(self) -> Path:
        return self.run / f"{PREPARED}{self._ending}"

    @property
    def features(self) -> Path:
        return self.run / f"{FEATURES}{self._ending}"

    @cached_property
    def origin(self) -> dict[str, Any]:
        """Of its prepared data. Empty if none is stored yet."""
        return earlier_manifest(self.prepared) if self.prepared.is_dir() else {}

    @cached_property
    def store(self) -> dict[str, Any]:
        with suppress(UserError):  # `extract` mends a damaged manifest.
            return STORE.read(self.features)
        return {}

    def extracts(self, prepared: Path) -> bool:
        return str(prepared.resolve()) in shlex.split(self.store.get("command") or "")

    @property
    def is_free(self) -> bool:
        """Without prepared data beside it, a store may be that of prepared data from elsewhere."""
        return not self.origin and (self.prepared.exists() or not self.store or self.extracts(self.prepared))

    @property
    def _ending(self) -> str:
        return f"-{self.number}" if self.number > 1 else ""


@dataclass(frozen=True)
class Text:
    name: str
    corpus: Corpus
    settings: PrepareSettings

    def content(self, places: Sequence[Place]) -> str:
        """A file that a folder knows by its stamp is not read."""
        stamp = self.corpus.stamp()
        known = (place.origin["input_digest"] for place in places if place.origin.get("input_stamp") == stamp)
        return next(known, None) or self.corpus.digest()


@dataclass(frozen=True)
class Ready:
    """Data that was prepared elsewhere, and needs only a store."""

    name: str
    folder: Path

    def content(self, places: Sequence[Place]) -> str:
        return open_prepared(self.folder).fingerprint


def find_places(
    run: Path, inputs: Sequence[Text | Ready], base: Path | None, store: dict[str, Any], alone: bool
) -> list[Place]:
    """What the pipeline `base` has made of an input is linked to, if its `store` has these entries.

    An input that is `alone` has the first place, whose folders refuse any other data.
    """
    own, theirs = _places_in(run), _places_in(base) if base else []
    if alone and len(own) < 2 and not theirs:
        return [Place(run, 1) for _ in inputs]
    contents = [each.content([*own, *theirs]) for each in inputs]
    for number, content in enumerate(contents):
        if (earlier := contents.index(content)) < number:
            raise UserError(f"{inputs[number].name} is a copy of {inputs[earlier].name}. Leave one out.")

    found = [_holding(own, each, content) for each, content in zip(inputs, contents, strict=True)]
    for number, each in enumerate(inputs):
        # An input that has changed meets its old folder, which refuses it and says why.
        found[number] = found[number] or next((p for p in own if p not in found and _named(p, each)), None)
    free = (place for n in itertools.count(1) if (place := Place(run, n)) not in found and place.is_free)
    for number, each in enumerate(inputs):
        if found[number] is None:
            found[number] = place = next(free)
            if lent := _holding(theirs, each, contents[number]):
                _borrow(place, lent, each, store)
    return [place for place in found if place]


def _places_in(run: Path) -> list[Place]:
    numbers = set()
    for path in run.glob("*"):
        if named := re.fullmatch(rf"(?:{PREPARED}|{FEATURES})(?:-([1-9]\d*))?", path.name):
            if not path.exists():
                raise UserError(
                    f"{path} is a link to {path.readlink()}, which is gone. Restore that, or delete the link "
                    "to have the data made again."
                )
            numbers.add(int(named[1] or 1))
    return [Place(run, number) for number in sorted(numbers)]


def _holding(places: Sequence[Place], each: Text | Ready, content: str) -> Place | None:
    if isinstance(each, Text):
        return next((place for place in places if place.origin.get("input_digest") == content), None)
    return next((place for place in places if extracted_from(place.features) == content), None)


def _named(place: Place, each: Text | Ready) -> bool:
    return (
        place.origin.get("data_path") == each.name if isinstance(each, Text) else place.extracts(each.folder)
    )


def _borrow(place: Place, lent: Place, each: Text | Ready, store: dict[str, Any]) -> None:
    if isinstance(each, Text):
        wanted = origin.input_origin(each.settings, each.corpus, lent.origin["input_digest"])
        if changes := origin.changes(lent.origin, wanted):
            console.warn(
                f"{each.name} is prepared again, as {lent.prepared} has other settings: "
                f"{'; '.join(changes)}. A sample whose tokens change counts as a new one."
            )
            return
        _link(place.prepared, lent.prepared)
    if lent.store and not files.differences(lent.store, store):
        _link(place.features, lent.features)


def _link(link: Path, folder: Path) -> None:
    if not link.exists():
        link.symlink_to(os.path.relpath(folder.resolve(), link.parent.resolve()))
        console.note(f"{link} is a link to {folder}.")


_RESULTS = (DRAFTER, EVALUATION, REPORT)


def continue_run(settings: TrainSettings, data: Callable[[], OpenInputs]) -> TrainSettings:
    """The settings to train with. Earlier runs are beside `save_path`, as training-1, training-2 and so on.

    Each rename leaves a state from which this works again, with the new inputs or with the old.
    """
    training, folder = settings.save_path, settings.save_path.parent
    repair_manifest(training)
    if not RUN.holds(training) and not checkpoints_of(training) and (last := _last(folder, TRAINING)):
        # Going on has not begun, so the user is still free to take the new input out again.
        if identity.added_inputs(RUN.read(_numbered(training, last)), data()):
            for name in _RESULTS:
                _move(folder / name, _numbered(folder / name, last))
        else:
            for name in _RESULTS:
                _move(_numbered(folder / name, last), folder / name)
            _numbered(training, last).rename(training)
    several = len(settings.data_path) > 1
    if several and RUN.holds(training) and (new := identity.added_inputs(RUN.read(training), data())):
        _require_ready(settings, new)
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


def _require_ready(settings: TrainSettings, new: list[str]) -> None:
    training = settings.save_path
    if not (training / BUDGET).exists():
        raise UserError(
            f"{training} has not finished, so it cannot go on with {', '.join(new)} yet. Finish it with the "
            "inputs that it began with, and then add the new ones, whose features are kept."
        )
    check_fixed_settings(settings, training)


def check_fixed_settings(settings: RecipeSettings, training: Path, but: tuple[str, ...] = ()) -> None:
    """Refuses those that the run in this folder cannot change, whether it resumes or takes a new input."""
    if not RUN.holds(training):
        return
    manifest = RUN.read(training)
    recorded, config = manifest["settings"], config_in_manifest(manifest)
    plain = (
        family_of(config).resolve_defaults(settings, config).plain()
    )  # A run records them as its family sets them.
    names = [name for name in FIXED_SETTINGS if name in recorded and name not in but]
    if changes := files.differences(
        *({flag(name): each[name] for name in names} for each in (recorded, plain))
    ):
        raise UserError(
            f"{training} was started with other settings: {'; '.join(changes)}. Restore them to go on, or "
            "choose another --save-path, with --continue-from if it has finished."
        )


def _last(folder: Path, name: str) -> int:
    found = (re.fullmatch(rf"{name}-(\d+)", path.name) for path in folder.iterdir())
    return max((int(match[1]) for match in found if match), default=0)


def _numbered(path: Path, number: int) -> Path:
    return path.with_stem(f"{path.stem}-{number}")


def _move(path: Path, to: Path) -> None:
    if path.exists() and not to.exists():
        path.rename(to)
