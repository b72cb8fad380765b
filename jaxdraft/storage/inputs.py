"""Opens all that a run trains and validates on as one dataset, and refuses what cannot be mixed."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdraft import console, hub
from jaxdraft.config.training import MixSettings
from jaxdraft.data.dataset import (
    AUX,
    CodedExample,
    Dataset,
    Example,
    FeatureDataset,
    FeatureInfo,
    Keys,
    Skips,
    Spans,
    digest,
)
from jaxdraft.data.fingerprint import difference, probe_as_text, probe_from_text
from jaxdraft.data.packing import supervised_samples
from jaxdraft.data.views import Concat, ConcatFeatures, FeatureView
from jaxdraft.errors import BadSample, UserError
from jaxdraft.storage.dumps import Dump
from jaxdraft.storage.layouts import holds_dump
from jaxdraft.storage.prepared import PREPARED, Prepared, open_prepared
from jaxdraft.storage.store import Store, holds_store
from jaxdraft.storage.tensor_files import DiskCache

UNREADABLE = 0


@dataclass(frozen=True)
class Input:
    path: Path
    name: str  # as the user knows it, which for `run` is what `path` was made from
    weight: float | None  # None for a validation set


@dataclass(frozen=True)
class OpenInputs:
    """Samples are numbered through all inputs, in their order."""

    inputs: tuple[Input, ...]
    parts: tuple[Dataset, ...]
    samples: Dataset
    features: FeatureDataset | None  # the same samples, unless an input is prepared data
    info: FeatureInfo
    prepared: Mapping[Input, Prepared] = field(default_factory=dict)  # the inputs that have no states

    def with_parts(self, parts: Sequence[Dataset]) -> "OpenInputs":
        """With these datasets for the inputs."""
        stored = [part.features for part in parts if part.features is not None]
        if len(stored) < len(parts):
            return replace(self, parts=tuple(parts), samples=Concat.of(parts), features=None)
        features = ConcatFeatures(stored, self.info) if len(parts) > 1 else stored[0]
        return replace(self, parts=tuple(parts), samples=features, features=features)

    @property
    def owners(self) -> Int[np.ndarray, "samples"]:
        """The number of each sample's input."""
        return np.repeat(np.arange(len(self.parts)), [len(part) for part in self.parts])

    @property
    def weights(self) -> Float[np.ndarray, "inputs"]:
        return np.array([each.weight or 0.0 for each in self.inputs])

    @property
    def named_for_validation(self) -> np.ndarray:
        """Whether each sample is in a validation set."""
        return np.array([each.weight is None for each in self.inputs])[self.owners]


def inputs_of(settings: MixSettings, data: Sequence[str | Path]) -> tuple[Input, ...]:
    """Those to train on, and then the validation sets."""
    weights = [*(settings.data_weights or [1.0] * len(data)), *[None] * len(settings.val_data_path)]
    return tuple(
        Input(Path(given).expanduser(), str(given), weight)
        for given, weight in zip((*data, *settings.val_data_path), weights, strict=True)
    )


def open_inputs(
    inputs: Sequence[Input],
    boundaries: tuple[int, ...] | None,
    new_info: Callable[[tuple[int, ...] | None], FeatureInfo],
    skips: Skips,
) -> OpenInputs:
    """`new_info` describes the features that prepared data will get at the given boundaries."""
    prepared = {each: open_prepared(each.path) for each in inputs if kind_of(each.path) == "prepared"}
    stored = {each: _open_stored(each, boundaries, skips) for each in inputs if each not in prepared}
    boundaries = boundaries or next((part.info.boundaries for part in stored.values()), None)
    parts = [prepared[each] if each in prepared else stored[each] for each in inputs]
    infos = [
        prepared[each].feature_info(new_info(boundaries)) if each in prepared else stored[each].info
        for each in inputs
    ]
    if len(parts) > 1:
        require_mixable([each.name for each in inputs], infos)
        _require_one_tokenizer(prepared)
        for each, part in zip(inputs, parts, strict=True):
            if not len(supervised_samples(part.index)):
                raise UserError(f"{each.name} has no supervised token. `jaxdraft inspect` shows the masks.")
    info = new_info(boundaries) if prepared else _common_info(inputs, infos)
    return OpenInputs(tuple(inputs), (), Concat(()), None, info, prepared).with_parts(parts)


def open_features(path: Path | str, boundaries: tuple[int, ...] | None, skips: Skips) -> FeatureDataset:
    """`boundaries` picks among the recorded ones, or names the states of a dump that records none."""
    path = Path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. --data-path must name a folder of features.")
    if (kind := kind_of(path)) == "prepared":
        raise no_states(path)
    if kind == "text":
        raise UserError(
            f"{path} holds no features. Give a folder that `jaxdraft extract` wrote, or a dump: with "
            "data_<i>.pt or data_<i>.ckpt files, or with state.json and hidden_states/."
        )
    features: FeatureDataset = Store(path) if holds_store(path) else Dump(path, skips)
    return features if boundaries is None else _with_boundaries(features, tuple(boundaries), path)


def kind_of(path: Path | str) -> Literal["prepared", "features", "text"]:
    """What a `--data-path` names. Features are a store, finished or not, or another trainer's dump."""
    path = Path(path).expanduser()
    if holds_store(path):
        return "features"
    return "prepared" if PREPARED.holds(path) else "features" if holds_dump(path) else "text"


def no_states(path: Path) -> UserError:
    return UserError(
        f"{path} holds prepared data, which has no hidden states. Run `jaxdraft extract` on it, or train "
        "with --online."
    )


def require_mixable(names: Sequence[str], infos: Sequence[FeatureInfo]) -> None:
    for (one, first), (other, second) in itertools.combinations(zip(names, infos, strict=True), 2):
        if reason := _difference(first, second):
            raise UserError(f"{one} and {other} cannot be mixed: {reason}.")


def sample_keys(samples: Dataset) -> Keys:
    """Equal for samples with the same tokens and mask."""
    if (keys := samples.known_keys()) is not None:
        return keys
    total = len(samples)
    kept = DiskCache("keys", samples.fingerprint, samples.fingerprint, "the list of the samples")
    if tables := kept.read():
        return tables["keys"].view(np.uint64)
    keys = np.full(total, UNREADABLE, np.uint64)
    with console.progress("Listing the samples", total) as advance:
        for number, sample in samples.samples(range(total)):
            keys[number] = int.from_bytes(digest(sample)[:8])
            advance()
    if UNREADABLE not in keys:
        kept.write({"keys": keys.view(np.int64)})
    return keys


def first_copies(keys: Keys, among: Bool[np.ndarray, "samples"]) -> Bool[np.ndarray, "samples"]:
    numbers = np.flatnonzero(among)
    return np.bincount(numbers[np.unique(keys[numbers], return_index=True)[1]], minlength=len(keys)) > 0


def _open_stored(given: Input, boundaries: tuple[int, ...] | None, skips: Skips) -> FeatureDataset:
    own = Skips(skips.max_share)  # A dump holds its bad samples against its own size.
    features = open_features(given.path, boundaries, own)
    skips.reasons |= own.reasons
    if features.info.boundaries is None:
        raise UserError(
            f"{given.path} does not record which layers its states come from, and a wrong guess would train "
            "well and serve badly. Give --target-layer-ids, as boundaries: i is the state after i layers."
        )
    return features


def _with_boundaries(features: FeatureDataset, wanted: tuple[int, ...], path: Path) -> FeatureDataset:
    recorded, count = features.info.boundaries, features.info.num_boundaries
    if wanted == recorded:
        return features
    if not wanted or len(set(wanted)) < len(wanted):
        raise UserError(f"--target-layer-ids must name each boundary once, and is {list(wanted)}.")
    info = replace(features.info, boundaries=wanted, num_boundaries=len(wanted))
    if recorded is None:
        if len(wanted) != count:
            raise UserError(
                f"{path} has {count} auxiliary states a token, and --target-layer-ids names {len(wanted)}: "
                f"{list(wanted)}. Name each one, in the order of the dump, and leave out the last state."
            )
        return _SelectBoundaries(features, info, slice(None))
    if not set(wanted) <= set(recorded):
        raise UserError(
            f"{path} holds the boundaries {list(recorded)}, and {list(wanted)} are wanted. "
            "Give --target-layer-ids that it holds, or extract the features again."
        )
    columns = [recorded.index(boundary) for boundary in wanted]
    probe = info.control and probe_as_text(probe_from_text(info.control, count)[:, [*columns, -1]])
    return _SelectBoundaries(features, replace(info, control=probe), columns)


class _SelectBoundaries(FeatureView):
    """Features with some of their auxiliary states, under the names in `info`."""

    tokens: FeatureDataset

    def __init__(self, features: FeatureDataset, info: FeatureInfo, columns: slice | list[int]) -> None:
        super().__init__(features, info)
        self._columns = columns

    def read(self, spans: Spans) -> Iterator[Example | BadSample]:
        for example in self.tokens.read(spans):
            if isinstance(example, Example):
                example = replace(example, aux_states=example.aux_states[:, self._columns])
            yield example

    def read_coded(self, spans: Spans) -> Iterator[CodedExample | BadSample]:
        for example in self.tokens.read_coded(spans):
            if isinstance(example, CodedExample):
                parts = (p.select(slice(None), self._columns) if p.kind == AUX else p for p in example.parts)
                example = replace(example, parts=parts)
            yield example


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
            "it, and a run has one teacher. Train on them one after the other, with --continue-from"
        )
    if first.control and second.control:
        probes = [probe_from_text(info.control or "", info.num_boundaries) for info in (first, second)]
        if found := difference(probes[0], probes[1], first.boundaries or ()):
            return (
                f"another model or other layers made their states, since for one probe prompt {found}. "
                "Extract the wrong one again"
            )
    return None


def _require_one_tokenizer(prepared: Mapping[Input, Prepared]) -> None:
    names: dict[str, str] = {}
    for each, part in prepared.items():
        if part.tokenizer_digest:
            names.setdefault(part.tokenizer_digest, each.name)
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
