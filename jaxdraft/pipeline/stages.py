"""The stages of `jaxdraft run` that make each input ready to train on. Each has folders of its own."""

import functools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxdraft import console
from jaxdraft.backends import backend_for
from jaxdraft.backends.base import Backend, require_prepared_for, unfit
from jaxdraft.config.commands import ExtractSettings, PrepareSettings, RunSettings
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.dataset import Dataset, Skips
from jaxdraft.data.views import RotationFeatures, Select
from jaxdraft.errors import UserError
from jaxdraft.jobs.extract import ReplyStore, extract, is_whole, remove_store, skipped_in, skips_beside
from jaxdraft.jobs.prepare import prepare
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.target import target_of
from jaxdraft.pipeline.folders import Ready, Text, find_folders
from jaxdraft.pipeline.sizes import Sizes
from jaxdraft.runs import manifest as identity
from jaxdraft.runs.checkpoint import repair_manifest
from jaxdraft.runs.folder import PIPELINE, ROTATIONS, RUN, TRAINING
from jaxdraft.storage.inputs import Input, OpenInputs, inputs_of, kind_of, open_inputs, require_mixable
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.storage.store import STORE
from jaxdraft.text.corpus import open_corpora
from jaxdraft.train.spec import new_info
from jaxdraft.train.start import open_pretrained


@dataclass(frozen=True)
class Staged:
    """An input, and where its stages are or will be."""

    given: Input
    preparing: PrepareSettings | None  # if it is text
    prepared: Path | None  # None if it is features already
    features: Path


@dataclass(frozen=True)
class Staging:
    settings: RunSettings
    target: TargetConfig
    boundaries: tuple[int, ...]
    inputs: tuple[Staged, ...]  # those to train on, and then the validation sets

    @property
    def probe(self) -> str | None:
        """The record of the probe prompt. All inputs' stores must have the same, whenever each is made."""
        for each in self.inputs:
            with suppress(UserError):  # It is another trainer's dump, is yet to be made, or will be repaired.
                manifest = STORE.read(each.features)
                if manifest.get("control") and manifest.get("boundaries") == list(self.boundaries):
                    return manifest["control"]
        return None

    def extracting(self, each: Staged) -> ExtractSettings:
        return self.settings.as_settings(
            ExtractSettings,
            data_path=each.prepared,
            save_path=each.features,
            target_layer_ids=self.boundaries,
        )

    def paths(self, stored: bool) -> list[Path]:
        """Each input's features if they are `stored`, and otherwise its prepared data if it has any."""
        return [each.features if stored else each.prepared or each.features for each in self.inputs]

    def training(self, stored: bool) -> TrainSettings:
        paths, count = self.paths(stored), len(self.settings.data_path)
        folder = self.settings.save_path / TRAINING
        return self.settings.as_settings(
            TrainSettings, data_path=paths[:count], val_data_path=paths[count:], save_path=folder
        )

    def opened(self, stored: bool) -> OpenInputs:
        inputs = [
            replace(each.given, path=p) for each, p in zip(self.inputs, self.paths(stored), strict=True)
        ]
        return _open(self.settings, self.target, inputs, self.boundaries)

    def numbered(self, stored: bool) -> OpenInputs:
        """The inputs, with the numbers that their samples have both in whole stores and in rotation.

        A sample that the target cannot read is known from its tokens, and gets no number. One that fails only
        when its states are made may turn up in the last rotation, long after the rows were planned. So it
        keeps its number and its place in the rows, which stays empty, even where a whole store has shown the
        fault before step 1.
        """
        data, job = self.opened(stored), self.settings.save_path
        repair_manifest(job / TRAINING)
        runs = list(job.glob(f"{TRAINING}*"))  # Its training, and those that it continues.
        if stored:
            parts = zip(self.inputs, data.parts, strict=True)
            return _with_parts(data, [_with_gaps(each, part, self.target) for each, part in parts], runs)
        return readable(data, self.target, Skips(self.settings.max_bad_share), runs)

    def fits(self, data: OpenInputs) -> bool:
        size = Sizes(data, self.target, self.settings.hidden_states_dtype).whole.bytes
        return size <= (self.settings.max_store_gib or math.inf) * 2**30


def stage_inputs(settings: RunSettings) -> Staging:
    """Refuses what cannot be mixed, and finds each input's folders. Nothing is prepared or extracted yet."""
    target, inputs = target_of(settings), inputs_of(settings, settings.data_path)
    kinds = {each: kind_of(each.path) for each in inputs}
    if settings.online and (stored := [each.name for each in inputs if kinds[each] == "features"]):
        raise UserError(f"{stored[0]} holds features, and --online makes them. Leave one of the two out.")
    texts = _open_text(settings, [each for each in inputs if kinds[each] == "text"])
    boundaries = _boundaries(settings, target, inputs, [each for each in inputs if kinds[each] != "text"])

    lacking: dict[Input, Text | Ready] = {
        each: texts.get(each) or Ready(each.name, each.path) for each in inputs if kinds[each] != "features"
    }
    base = (
        settings.continue_from if settings.continue_from and PIPELINE.holds(settings.continue_from) else None
    )
    store = {"boundaries": list(boundaries), "storage": settings.hidden_states_dtype}
    places = find_folders(settings.save_path, list(lacking.values()), base, store, alone=len(inputs) == 1)
    staged = {each: Staged(each, None, None, each.path) for each in inputs}
    for each, place in zip(lacking, places, strict=True):
        preparing = replace(texts[each].settings, save_path=place.prepared) if each in texts else None
        staged[each] = Staged(each, preparing, place.prepared if preparing else each.path, place.features)
    return Staging(settings, target, boundaries, tuple(staged.values()))


def prepare_inputs(staging: Staging, stored: bool) -> None:
    """If the features will be `stored`, a backend that has a reply's states at hand stores them at once.

    With --one-pass any backend does, and it extracts the rest before it is stopped.
    """
    settings = staging.settings
    at_hand = stored and not settings.max_store_gib and backend_for(settings).has_states_at_hand
    one_pass = settings.one_pass and not (settings.save_path / ROTATIONS).exists()
    reply_states = at_hand or one_pass
    with backend_for(settings, staging.boundaries if reply_states else (), reply_states) as backend:
        for each in staging.inputs:
            if each.preparing is None:
                continue
            _announce(staging, "Preparing", each, each.prepared)
            if reply_states:
                room = _room_for(staging, each)
                with ReplyStore(staging.extracting(each), backend, room, staging.probe) as store:
                    prepare(each.preparing, backend, store)
            else:
                prepare(each.preparing, backend)
        if len(staging.inputs) > 1:
            staging.opened(stored=False)  # Only now are all tokenizers and masks known.
        if one_pass and stored:
            _end_the_pass(staging, backend)


def extract_inputs(staging: Staging) -> None:
    with backend_for(staging.settings, staging.boundaries) as backend:
        _extract(staging, backend)


def readable(data: OpenInputs, target: TargetConfig, skips: Skips, runs: Iterable[Path]) -> OpenInputs:
    """Prepared data without the samples that the target cannot read. `runs` may have begun with the data."""
    parts, first = [], 0
    for each, part in zip(data.inputs, data.parts, strict=True):
        count, faults = len(part), {}
        if each in data.prepared:
            require_prepared_for(target, data.prepared[each])
            faults = {n: fault for n in range(count) if (fault := unfit(part.sample(n), target))}
        for number, fault in faults.items():
            skips.add(part.place(number), fault, first + number)
        if len(faults) == count:
            raise UserError(f"The target can read no sample of {each.name}. Repair the data.")
        parts.append(Select.without(part, faults))
        first += count
    skips.check(first)
    return _with_parts(data, parts, runs)


def _extract(staging: Staging, backend: Backend) -> None:
    for each in staging.inputs:
        if each.prepared:
            _announce(staging, "Extracting", each, each.features)
            others = {o.features: o.prepared for o in staging.inputs if o.prepared and o is not each}
            skips = skips_beside(others, staging.settings.max_bad_share)
            extract(staging.extracting(each), False, backend, probe=staging.probe, skips=skips)


def _room_for(staging: Staging, own: Staged) -> float:
    """The bytes of --max-store-gib that the other inputs leave."""
    stores = (each.features for each in staging.inputs if each.prepared and each is not own)
    taken = sum(path.stat().st_size for folder in stores for path in folder.glob("*"))
    return (staging.settings.max_store_gib or math.inf) * 2**30 - taken


def _end_the_pass(staging: Staging, backend: Backend) -> None:
    """Rotations have stores of their own, and need all the room."""
    begun = [each for each in staging.inputs if each.prepared and not is_whole(each.features)]
    if begun and (not staging.settings.max_store_gib or staging.fits(staging.numbered(stored=False))):
        _extract(staging, backend)
    elif unused := [e.features for e in begun if e.features.exists() and not e.features.is_symlink()]:
        console.note("The features need more than --max-store-gib, so those of the one pass are deleted.")
        for folder in unused:
            remove_store(folder)


def _announce(staging: Staging, stage: str, each: Staged, folder: Path | None) -> None:
    if len(staging.inputs) > 1:
        console.note(f"{stage} {each.given.name}, in {folder}.")


def _open_text(settings: RunSettings, inputs: Sequence[Input]) -> dict[Input, Text]:
    """--subset and --split choose within what is trained on, unless that is a single file."""
    training = [each for each in inputs if each.weight is not None]
    corpora = open_corpora([each.name for each in training], settings.subset, settings.split)
    corpora += open_corpora([each.name for each in inputs[len(training) :]])
    texts = {}
    for each, corpus in zip(inputs, corpora, strict=True):
        if len(settings.data_path) + len(settings.val_data_path) > 1:
            corpus.require_records()
        choice = {} if each in training and corpus.split else {"subset": None, "split": None}
        texts[each] = Text(
            each.name, corpus, settings.as_settings(PrepareSettings, data_path=each.name, **choice)
        )
    return texts


def _open(
    settings: RunSettings, target: TargetConfig, inputs: Sequence[Input], boundaries: tuple[int, ...] | None
) -> OpenInputs:
    return open_inputs(inputs, boundaries, functools.partial(new_info, target), Skips(settings.max_bad_share))


def _boundaries(
    settings: RunSettings, target: TargetConfig, inputs: Sequence[Input], made: Sequence[Input]
) -> tuple[int, ...]:
    """Features that are given decide them for the other inputs, which must be fit to mix with them."""
    chosen = settings.target_layer_ids
    if chosen is None and (pretrained := open_pretrained(settings)):
        chosen = pretrained.config.boundaries
    if not made or (len(inputs) == 1 and kind_of(made[0].path) == "prepared"):
        return target.boundaries(chosen)
    opened = _open(settings, target, made, chosen)
    boundaries = target.boundaries(opened.info.boundaries)
    if opened.features is None or len(made) < len(inputs):
        new = new_info(target, boundaries)
        name = next((each.name for each in inputs if each not in made), f"new features of {target.name}")
        for each, part in zip(made, opened.parts, strict=True):
            info = (
                replace(new, target=opened.prepared[each].target)
                if part.features is None
                else part.features.info
            )
            require_mixable([each.name, name], [info, new])
    return boundaries


def _with_gaps(each: Staged, part: Dataset, target: TargetConfig) -> Dataset:
    """A whole store, with a number again for each prepared sample whose states failed."""
    if not each.prepared or (store := part.features) is None:
        return part
    prepared = open_prepared(each.prepared)
    skipped = skipped_in(each.features, prepared)
    known = {number for number in skipped if unfit(prepared.sample(number), target)}
    if len(known) == len(skipped):
        return store
    numbers = [number for number in range(len(prepared)) if number not in known]
    gaps = {new: skipped[old] for new, old in enumerate(numbers) if old in skipped}
    held = np.delete(np.arange(len(numbers)), list(gaps))
    return RotationFeatures(Select.without(prepared, known), store.info, [(store, held)], gaps)


def _with_parts(data: OpenInputs, parts: Sequence[Dataset], runs: Iterable[Path]) -> OpenInputs:
    """A run that numbered an input as it is stored, as earlier releases did, goes on with that."""
    if tuple(parts) == data.parts:
        return data
    for run in filter(RUN.holds, runs):
        known = _known_parts(RUN.read(run), data)
        parts = [old if kept else new for old, new, kept in zip(data.parts, parts, known, strict=True)]
    return data.with_parts(parts)


def _known_parts(manifest: identity.Manifest, data: OpenInputs) -> list[bool]:
    if identity.is_data_of(manifest, data.samples):
        return [True] * len(data.parts)
    listed = [each in manifest.get(identity.INPUTS, ()) for each in identity.describe_inputs(data)]
    return [any(listed[n : n + 1]) or identity.is_data_of(manifest, p) for n, p in enumerate(data.parts)]
