"""Tells what a path holds, and opens features, whoever wrote them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, cast

import numpy as np

from jaxdraft.data.counts import Counted, Counts
from jaxdraft.data.dumps.dump import Dump
from jaxdraft.data.dumps.layouts import holds_dump
from jaxdraft.data.example import (
    AUX,
    CodedExample,
    CodedSet,
    Example,
    FeatureInfo,
    FeatureSet,
    Sample,
    SampleIndex,
    SampleSet,
)
from jaxdraft.data.sketches import probe_as_text, probe_from_text
from jaxdraft.data.skips import Skips
from jaxdraft.data.store.features import Store
from jaxdraft.data.store.manifest import holds_store
from jaxdraft.data.store.prepared import PREPARED
from jaxdraft.errors import BadSample, UserError


def kind_of(path: Path | str) -> Literal["prepared", "features", "text"]:
    """What a `--data-path` names. Features are a store, finished or not, or another trainer's dump."""
    path = Path(path).expanduser()
    if holds_store(path):
        return "features"
    return "prepared" if PREPARED.holds(path) else "features" if holds_dump(path) else "text"


def open_features(path: Path | str, boundaries: tuple[int, ...] | None, skips: Skips) -> FeatureSet:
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
    features: FeatureSet = Store(path) if holds_store(path) else Dump(path, skips)
    return features if boundaries is None else _with_boundaries(features, tuple(boundaries), path)


def no_states(path: Path) -> UserError:
    return UserError(
        f"{path} holds prepared data, which has no hidden states. Run `jaxdraft extract` on it, or train "
        "with --online."
    )


def _with_boundaries(features: FeatureSet, wanted: tuple[int, ...], path: Path) -> FeatureSet:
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
        return _Selection(features, info, slice(None))
    if not set(wanted) <= set(recorded):
        raise UserError(
            f"{path} holds the boundaries {list(recorded)}, and {list(wanted)} are wanted. "
            "Give --target-layer-ids that it holds, or extract the features again."
        )
    columns = [recorded.index(boundary) for boundary in wanted]
    probe = info.control and probe_as_text(probe_from_text(info.control, count)[:, [*columns, -1]])
    return _Selection(features, replace(info, control=probe), columns)


def stored_digests(samples: SampleSet) -> np.ndarray | None:
    """Each sample's, if a store's index has them."""
    whole = samples.features if isinstance(samples, _Selection) else samples
    return whole.digests() if isinstance(whole, Store) else None


@dataclass(frozen=True)
class _Selection:
    """A feature set with some of its auxiliary states, under the names in `info`."""

    features: FeatureSet
    info: FeatureInfo
    columns: slice | list[int]

    @property
    def index(self) -> SampleIndex:
        return self.features.index

    @property
    def fingerprint(self) -> str:
        return cast(Counted, self.features).fingerprint

    def token_counts(self) -> Counts:
        return cast(Counted, self.features).token_counts()

    def sample(self, number: int) -> Sample:
        return self.features.sample(number)

    def samples(self, numbers: Iterable[int]) -> Iterable[tuple[int, Sample]]:
        return cast(Counted, self.features).samples(numbers)

    def place(self, number: int) -> str:
        return self.features.place(number)

    def read(self, stretches: Sequence[tuple[int, int, int]]) -> Iterator[Example | BadSample]:
        for example in self.features.read(stretches):
            if isinstance(example, Example):
                example = replace(example, aux_states=example.aux_states[:, self.columns])
            yield example

    def read_coded(self, stretches: Sequence[tuple[int, int, int]]) -> Iterator[CodedExample]:
        for example in cast(CodedSet, self.features).read_coded(stretches):
            parts = (p.select(slice(None), self.columns) if p.kind == AUX else p for p in example.parts)
            yield replace(example, parts=parts)
