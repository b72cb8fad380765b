"""Which samples a run trains on and which it validates on, and what a run that continues it must know."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxdraft import console
from jaxdraft.config.training import VALIDATION_SAMPLES, VALIDATION_TOKENS, RecipeSettings
from jaxdraft.data.dataset import Dataset, SampleIndex
from jaxdraft.data.schedule import Split, split_samples, usable_samples
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.runs.folder import BUDGET, RUN, SAMPLES, read_budget, training_folder
from jaxdraft.runs.manifest import INPUTS, Manifest, as_text, from_text, is_data_of, split_in
from jaxdraft.storage.inputs import UNREADABLE, Keys, OpenInputs, first_copies, sample_keys
from jaxdraft.storage.tensor_files import open_checked, write_checked

HELD_OUT_SET = "held-out samples"
# An export lists only the lowest keys of those trained on, which are enough to tell the run's own data.
_EXPORTED = 4096


class Seen(NamedTuple):
    """The samples of a run and of those before it, by their content, in ascending order. None is in both."""

    trained: Keys
    validated: Keys

    @classmethod
    def from_text(cls, text: str) -> "Seen":
        return cls(*(from_text(part, "<u8") for part in text.split(" ")))

    def untrained(self, keys: Keys) -> Bool[np.ndarray, "samples"]:
        """All, unless some were trained on. Then one copy of each that is known not to be."""
        if not (trained := np.isin(keys, self.trained)).any():
            return ~trained
        if len(self.trained) == _EXPORTED:
            trained |= keys > self.trained[-1]
        return first_copies(keys, ~trained | np.isin(keys, self.validated))


_NOTHING = Seen(np.zeros(0, np.uint64), np.zeros(0, np.uint64))


def choose_split(settings: RecipeSettings, data: OpenInputs, manifest: Manifest | None) -> Split:
    """A run keeps the split that it began with. A sample may be in neither part, such as a copy of one that
    is validated on."""
    if manifest:
        return split_in(manifest, data.samples)
    index, keys, seen = data.samples.index, keys_of(data), _seen_before(settings, data)
    usable = np.bincount(usable_samples(index), minlength=len(keys)) > 0
    named, offered = usable & data.named_for_validation, usable & (data.weights[data.owners] > 0)
    trained, held_before = np.isin(keys, seen.trained), np.isin(keys, seen.validated)

    held = first_copies(keys, usable & held_before) & ~np.isin(keys, keys[named])
    if not named.any():
        # A sample's first copy stands for all, so one that recurs is no likelier to be chosen.
        new = first_copies(keys, offered & ~trained & ~held_before & (keys != UNREADABLE))
        held[_hold_out(settings, index, np.flatnonzero(new))] = True
    validation = held | (named & ~trained)
    training = offered & ~held_before & ~np.isin(keys, keys[validation])

    _report(data, offered & ~training & ~validation, named & trained)
    for number, each in enumerate(data.inputs):
        if each.weight is None and not validation[data.owners == number].any():
            raise UserError(
                f"{settings.continue_from} was trained on every sample of {each.name}, so that cannot "
                "validate. Choose another --val-data-path."
            )
    if not training.any():
        raise UserError(
            "Every sample of --data-path is validated on, in this run or in one that it continues, so "
            "nothing is left to train on. Give other data."
        )
    return Split(np.flatnonzero(training), np.flatnonzero(validation))


def _hold_out(settings: RecipeSettings, index: SampleIndex, among: np.ndarray) -> np.ndarray:
    given = settings.max_validation_tokens
    tokens, count = (given, np.inf) if given else (VALIDATION_TOKENS, VALIDATION_SAMPLES)
    return split_samples(index, settings.train_data_ratio, settings.seed, tokens, count, among).validation


def _report(data: OpenInputs, copies: np.ndarray, spoilt: np.ndarray) -> None:
    for number, each in enumerate(data.inputs):
        own = data.owners == number
        if count := int(copies[own].sum()):
            console.note(
                f"{each.name}: {count:,} samples are copies of validation samples, and are left out."
            )
        if count := int(spoilt[own].sum()):
            console.note(f"{each.name}: {count:,} samples were trained on before, and are left out.")


def validation_sets(data: OpenInputs, split: Split) -> dict[str, np.ndarray]:
    """The samples of each set by its name. The first set decides which checkpoint is the best."""
    numbers, owners = split.validation, data.owners[split.validation]
    sets = {each.name: numbers[owners == n] for n, each in enumerate(data.inputs) if each.weight is None}
    sets[HELD_OUT_SET] = numbers[~data.named_for_validation[numbers]]
    return {name: samples for name, samples in sets.items() if len(samples)}


def record_seen(run: Path, settings: RecipeSettings, data: OpenInputs, split: Split) -> None:
    """A sound record stays as it is."""
    with suppress(DamagedFile):
        _read_seen(run)
        return
    keys, before = keys_of(data), _seen_before(settings, data)
    seen = _joined(before, keys, split)
    write_checked(run / SAMPLES, {name: [part.view(np.int64)] for name, part in seen._asdict().items()}, {})


def _joined(before: Seen, keys: Keys, split: Split) -> Seen:
    trained = np.union1d(before.trained, keys[split.training])
    return Seen(trained, np.setdiff1d(np.union1d(before.validated, keys[split.validation]), trained))


def _read_seen(run: Path) -> Seen:
    tensors = open_checked(run / SAMPLES).tensors
    return Seen(*(np.array(tensors[name][:]).view(np.uint64) for name in Seen._fields))


def seen_by(run: Path, parts: Sequence[Dataset]) -> Seen | None:
    """A run of an earlier release may have no record, but one of these may be its data."""
    base = RUN.read(run)
    try:
        return _read_seen(run)
    except DamagedFile as error:
        if (run / SAMPLES).exists() or (INPUTS in base and (run / BUDGET).exists()):
            raise UserError(f"{error} Run the command of {run} again to repair it.") from None
    for part in parts:
        if is_data_of(base, part):
            return _joined(_NOTHING, sample_keys(part), split_in(base, part))
    return None


def _seen_before(settings: RecipeSettings, data: OpenInputs) -> Seen:
    if not settings.continue_from:
        return _NOTHING
    read_budget(settings.continue_from)  # It refuses a run that has not finished.
    if seen := seen_by(training_folder(settings.continue_from), data.parts):
        return seen
    console.warn(
        f"{settings.continue_from} does not list its samples, so any that this data shares with it are "
        "taken for new. Run its command again to have them listed."
    )
    return _NOTHING


def seen_as_text(run: Path) -> str:
    """For an export. Empty if the run has no sound record."""
    with suppress(DamagedFile):
        trained, validated = _read_seen(run)
        return " ".join(as_text(part, "<u8") for part in (trained[:_EXPORTED], validated))
    return ""


def keys_of(data: OpenInputs) -> Keys:
    return np.concatenate([sample_keys(part) for part in data.parts])
