"""`jaxdraft run` with one more input: the finished run is set aside, and a new one goes on from it."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from jaxdraft import console, files
from jaxdraft.config.declare import flag
from jaxdraft.config.recorded import FIXED_SETTINGS
from jaxdraft.config.train import RecipeSettings, TrainSettings
from jaxdraft.data.inputs import OpenInputs
from jaxdraft.drafters.families import config_in_manifest, family_of
from jaxdraft.errors import UserError
from jaxdraft.runs import identity
from jaxdraft.runs.folder import BUDGET, DRAFTER, EVALUATION, REPORT, RUN, TRAINING
from jaxdraft.runs.history import checkpoints_of, mend_manifest

_RESULTS = (DRAFTER, EVALUATION, REPORT)


def go_on(settings: TrainSettings, data: Callable[[], OpenInputs]) -> TrainSettings:
    """The settings to train with. Earlier runs are beside `save_path`, as training-1, training-2 and so on.

    Each rename leaves a state from which this works again, with the new inputs or with the old.
    """
    training, folder = settings.save_path, settings.save_path.parent
    mend_manifest(training)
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
    plain = family_of(config).settle(settings, config).plain()  # A run records them as its family sets them.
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
