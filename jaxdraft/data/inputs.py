"""Opens all that a run trains and validates on as one set of samples, and refuses what cannot be mixed."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
from jaxtyping import Float, Int

from jaxdraft import console, hub
from jaxdraft.config.mix import MixSettings
from jaxdraft.data.example import FeatureInfo, FeatureSet, SampleSet
from jaxdraft.data.mix import Joined, Mix
from jaxdraft.data.packing import supervised_samples
from jaxdraft.data.sketches import difference, probe_from_text
from jaxdraft.data.skips import Skips
from jaxdraft.data.sources import kind_of, open_features
from jaxdraft.data.store.prepared import Prepared, open_prepared, read_manifest
from jaxdraft.errors import UserError


@dataclass(frozen=True)
class Input:
    path: Path
    name: str  # as the user knows it, which for `run` is what `path` was made from
    weight: float | None  # None for a validation set


def inputs_of(settings: MixSettings, data: Sequence[str | Path]) -> tuple[Input, ...]:
    """Those to train on, and then the validation sets."""
    weights = [*(settings.data_weights or [1.0] * len(data)), *[None] * len(settings.val_data_path)]
    return tuple(
        Input(Path(given).expanduser(), str(given), weight)
        for given, weight in zip((*data, *settings.val_data_path), weights, strict=True)
    )


@dataclass(frozen=True)
class OpenInputs:
    """Samples are numbered through all inputs, in their order."""

    inputs: tuple[Input, ...]
    parts: tuple[SampleSet, ...]
    samples: SampleSet
    features: FeatureSet | None  # the same samples, unless an input is prepared data
    info: FeatureInfo

    @property
    def owners(self) -> Int[np.ndarray, "samples"]:
        """The number of each sample's input."""
        return np.repeat(np.arange(len(self.parts)), [len(part.index.lengths) for part in self.parts])

    @property
    def weights(self) -> Float[np.ndarray, "inputs"]:
        return np.array([each.weight or 0.0 for each in self.inputs])

    @property
    def named_for_validation(self) -> np.ndarray:
        """Whether each sample is in a validation set."""
        return np.array([each.weight is None for each in self.inputs])[self.owners]


def open_inputs(
    inputs: Sequence[Input],
    boundaries: tuple[int, ...] | None,
    new_info: Callable[[tuple[int, ...] | None], FeatureInfo],
    skips: Skips,
) -> OpenInputs:
    """`new_info` describes the features that prepared data will get at the given boundaries."""
    parts = tuple(_open(each, boundaries, skips) for each in inputs)
    stored = [cast(FeatureSet, part) for part in parts if not isinstance(part, Prepared)]
    boundaries = boundaries or next((part.info.boundaries for part in stored), None)
    infos = [
        replace(new_info(boundaries), target=part.target, target_fingerprint=part.target_fingerprint)
        if isinstance(part, Prepared)
        else cast(FeatureSet, part).info
        for part in parts
    ]
    if len(parts) > 1:
        require_mixable([each.name for each in inputs], infos)
        _require_one_tokenizer(inputs, parts)
        for each, part in zip(inputs, parts, strict=True):
            if not len(supervised_samples(part.index)):
                raise UserError(f"{each.name} has no supervised token. `jaxdraft inspect` shows the masks.")
    if len(stored) < len(parts):
        samples = Joined(parts) if len(parts) > 1 else parts[0]
        return OpenInputs(tuple(inputs), parts, samples, None, new_info(boundaries))
    features = Mix(stored, _common_info(inputs, infos)) if len(parts) > 1 else stored[0]
    return OpenInputs(tuple(inputs), parts, features, features, features.info)


def _open(given: Input, boundaries: tuple[int, ...] | None, skips: Skips) -> SampleSet:
    if kind_of(given.path) == "prepared":
        return open_prepared(given.path)
    own = Skips(skips.max_share)  # A dump holds its bad samples against its own size.
    features = open_features(given.path, boundaries, own)
    skips.reasons |= own.reasons
    if features.info.boundaries is None:
        raise UserError(
            f"{given.path} does not record which layers its states come from, and a wrong guess would train "
            "well and serve badly. Give --target-layer-ids, as boundaries: i is the state after i layers."
        )
    return features


def require_mixable(names: Sequence[str], infos: Sequence[FeatureInfo]) -> None:
    for (one, first), (other, second) in itertools.combinations(zip(names, infos, strict=True), 2):
        if reason := _difference(first, second):
            raise UserError(f"{one} and {other} cannot be mixed: {reason}.")


def _difference(first: FeatureInfo, second: FeatureInfo) -> str | None:
    fingerprints = first.target_fingerprint, second.target_fingerprint
    if first.target and second.target and not hub.same_model(first.target, second.target, *fingerprints):
        other = "other weights of that name" if first.target == second.target else second.target
        return f"one was made for {first.target}, and the other for {other}. Use one target's data"
    if first.hidden_size != second.hidden_size:
        return f"their hidden sizes are {first.hidden_size} and {second.hidden_size}. Use one target's data"
    if first.boundaries != second.boundaries:
        return (
            f"they hold the boundaries {list(first.boundaries or ())} and {list(second.boundaries or ())}. "
            "Give --target-layer-ids that both hold, or extract one again"
        )
    if first.last_state_normed != second.last_state_normed:
        sides = ("after", "before") if first.last_state_normed else ("before", "after")
        return (
            f"one has its last states from {sides[0]} the target's final norm and the other from {sides[1]} "
            "it, and a run has one teacher. Train on them in turn, with --continue-from"
        )
    if first.control and second.control:
        probes = [probe_from_text(info.control or "", info.num_boundaries) for info in (first, second)]
        if found := difference(probes[0], probes[1], first.boundaries or ()):
            return (
                f"another model or other layers made their states, since for one probe prompt {found}. "
                "Extract the wrong one again"
            )
    return None


def _require_one_tokenizer(inputs: Sequence[Input], parts: Sequence[SampleSet]) -> None:
    """Only data that was prepared from text records its tokenizer."""
    names: dict[str, str] = {}
    for each, part in zip(inputs, parts, strict=True):
        manifest = read_manifest(part.folder) if isinstance(part, Prepared) else {}
        if digest := manifest.get("tokenizer_vocabulary_digest"):
            names.setdefault(digest, each.name)
    if len(names) > 1:
        one, other, *_ = names.values()
        raise UserError(
            f"{one} and {other} cannot be mixed: they were prepared with different tokenizers, so a token "
            "may mean two things. Prepare the older one again."
        )


def _common_info(inputs: Sequence[Input], infos: Sequence[FeatureInfo]) -> FeatureInfo:
    common = infos[0].reading(infos)
    coded = [each.name for each, info in zip(inputs, infos, strict=True) if info.codec.error]
    if coded and not common.coding:
        console.note(
            f"The inputs are not stored in one type, so the host decodes {', '.join(coded)}, which is slower."
        )
    return replace(common, target=next((info.target for info in infos if info.target), None))
