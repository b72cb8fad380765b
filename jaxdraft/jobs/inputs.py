"""The stages of `jaxdraft run` that make each input ready to train on. Each input has folders of its own."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from jaxdraft import console
from jaxdraft.config.extract import ExtractSettings
from jaxdraft.config.prepare import PrepareSettings
from jaxdraft.config.run import RunSettings
from jaxdraft.config.train import TrainSettings
from jaxdraft.data.example import FeatureSet
from jaxdraft.data.inputs import Input, OpenInputs, inputs_of, open_inputs, require_mixable
from jaxdraft.data.skips import Skips
from jaxdraft.data.sources import kind_of
from jaxdraft.data.store.prepared import Prepared
from jaxdraft.data.text.corpus import open_corpora
from jaxdraft.errors import UserError
from jaxdraft.features.server.launch import tapped_boundaries
from jaxdraft.jobs.extract import extract
from jaxdraft.jobs.extracted import is_whole, remove_store, skips_beside
from jaxdraft.jobs.numbering import readable, runs_in, with_gaps
from jaxdraft.jobs.one_pass import ReplyStates, recorded_control
from jaxdraft.jobs.places import Ready, Text, find_places
from jaxdraft.jobs.prepare import prepare
from jaxdraft.jobs.resolve import new_info, open_pretrained
from jaxdraft.jobs.serving import server_on_demand
from jaxdraft.jobs.shelf import is_planned_for
from jaxdraft.jobs.sizes import Sizes
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.target import read_target_config
from jaxdraft.runs.folder import PIPELINE, TRAINING, TURNS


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
    def taps(self) -> list[int]:
        """The boundaries that a server of these states is started with."""
        return tapped_boundaries(self.target, self.boundaries)

    @property
    def control(self) -> str | None:
        """All inputs' stores must have the same states, whenever each is made."""
        return recorded_control((each.features for each in self.inputs), self.boundaries)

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
        """The inputs, with the numbers that their samples have both in whole stores and in rotation."""
        data, runs = self.opened(stored), runs_in(self.settings.save_path)
        if stored:
            return with_gaps(data, [each.prepared for each in self.inputs], self.target, runs)
        if is_planned_for(self.settings.save_path / TURNS, data.samples):  # Its stores go by these numbers.
            return data
        return readable(data, self.target, Skips(self.settings.max_bad_share), runs)

    def fits(self, data: OpenInputs) -> bool:
        size = Sizes(data, self.target, self.settings.hidden_states_dtype).whole.bytes
        return size <= (self.settings.max_store_gib or math.inf) * 2**30


def stage_inputs(settings: RunSettings) -> Staging:
    """Refuses what cannot be mixed, and finds each input's folders. Nothing is prepared or extracted yet."""
    target, inputs = read_target_config(settings.target), inputs_of(settings, settings.data_path)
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
    places = find_places(settings.save_path, list(lacking.values()), base, store, alone=len(inputs) == 1)
    staged = {each: Staged(each, None, None, each.path) for each in inputs}
    for each, place in zip(lacking, places, strict=True):
        preparing = replace(texts[each].settings, save_path=place.prepared) if each in texts else None
        staged[each] = Staged(each, preparing, place.prepared if preparing else each.path, place.features)
    return Staging(settings, target, boundaries, tuple(staged.values()))


def prepare_inputs(staging: Staging, stored: bool) -> None:
    """If the features will be `stored`, the built-in target stores a reply's states at once, as it has them
    at hand. With --one-pass a server does too, and it extracts the rest before it is stopped."""
    settings = staging.settings
    at_hand = stored and not (settings.vllm_endpoint or settings.max_store_gib)
    one_pass = settings.one_pass and not (settings.save_path / TURNS).exists()
    with server_on_demand(settings, staging.taps if one_pass else None, writes_replies=True) as start_server:
        for each in staging.inputs:
            if each.preparing is None:
                continue
            _announce(staging, "Preparing", each, each.prepared)
            if at_hand or one_pass:
                extracting, room = staging.extracting(each), _room_for(staging, each)
                with closing(ReplyStates(extracting, staging.target, room, staging.control)) as states:
                    prepare(each.preparing, staging.boundaries, states.add, start_server, states.begin)
            else:
                prepare(each.preparing, before_replies=start_server)
        if len(staging.inputs) > 1:
            staging.opened(stored=False)  # Only now are all tokenizers and masks known.
        if one_pass and stored:
            _end_the_pass(staging, start_server)


def extract_inputs(staging: Staging) -> None:
    with server_on_demand(staging.settings, staging.taps) as start_server:
        _extract(staging, start_server)


def _extract(staging: Staging, start_server: Callable[[], None]) -> None:
    for each in staging.inputs:
        if each.prepared:
            _announce(staging, "Extracting", each, each.features)
            others = {o.features: o.prepared for o in staging.inputs if o.prepared and o is not each}
            skips = skips_beside(others, staging.settings.max_bad_share)
            extract(staging.extracting(each), False, start_server, control=staging.control, skips=skips)


def _room_for(staging: Staging, own: Staged) -> float:
    """The bytes of --max-store-gib that the other inputs leave."""
    stores = (each.features for each in staging.inputs if each.prepared and each is not own)
    taken = sum(path.stat().st_size for folder in stores for path in folder.glob("*"))
    return (staging.settings.max_store_gib or math.inf) * 2**30 - taken


def _end_the_pass(staging: Staging, start_server: Callable[[], None]) -> None:
    """Rotations have stores of their own, and need all the room."""
    begun = [each for each in staging.inputs if each.prepared and not is_whole(each.features)]
    if begun and (not staging.settings.max_store_gib or staging.fits(staging.numbered(stored=False))):
        _extract(staging, start_server)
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
                replace(new, target=part.target)
                if isinstance(part, Prepared)
                else cast(FeatureSet, part).info
            )
            require_mixable([each.name, name], [info, new])
    return boundaries
