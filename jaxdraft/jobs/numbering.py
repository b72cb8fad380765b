"""How `run` numbers its samples, which is the same for a whole store and in rotation.

A sample that the target cannot read is known from its tokens, and gets no number. One that fails only when
its states are made may turn up in the last rotation, long after the rows were planned. So it keeps its number
and its place in the rows, which stays empty, even where a whole store has shown the fault before step 1.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from jaxdraft.data.example import FeatureSet, SampleSet
from jaxdraft.data.inputs import OpenInputs
from jaxdraft.data.mix import Joined, Mix
from jaxdraft.data.portions import Portion, TurnFeatures
from jaxdraft.data.skips import Skips
from jaxdraft.data.store.prepared import Prepared, open_prepared
from jaxdraft.errors import UserError
from jaxdraft.features.source import require_prepared_for, unfit
from jaxdraft.jobs.extracted import skipped_in
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.runs import identity
from jaxdraft.runs.folder import RUN, TRAINING
from jaxdraft.runs.history import mend_manifest


def readable(data: OpenInputs, target: TargetConfig, skips: Skips, runs: Iterable[Path]) -> OpenInputs:
    """Prepared data without the samples that the target cannot read. `runs` may have begun with the data."""
    parts, first = [], 0
    for each, part in zip(data.inputs, data.parts, strict=True):
        count, faults = len(part.index.lengths), {}
        if isinstance(part, Prepared):
            require_prepared_for(target, part)
            faults = {n: fault for n in range(count) if (fault := unfit(part.sample(n), target))}
        for number, fault in faults.items():
            skips.add(part.place(number), fault, first + number)
        if len(faults) == count:
            raise UserError(f"The target can read no sample of {each.name}. Mend the data.")
        parts.append(Portion.without(part, faults))
        first += count
    skips.check(first)
    return _with_parts(data, parts, runs)


def with_gaps(
    data: OpenInputs, prepared: Sequence[Path | None], target: TargetConfig, runs: Iterable[Path]
) -> OpenInputs:
    """Whole stores, with a number again for each sample of their `prepared` data whose states failed."""
    parts = [
        _with_gaps(cast(FeatureSet, part), each.path, open_prepared(folder), target) if folder else part
        for each, part, folder in zip(data.inputs, data.parts, prepared, strict=True)
    ]
    return _with_parts(data, parts, runs)


def runs_in(job: Path) -> list[Path]:
    """Its training, and those that it went on from."""
    mend_manifest(job / TRAINING)
    return list(job.glob(f"{TRAINING}*"))


def _with_gaps(store: FeatureSet, folder: Path, prepared: Prepared, target: TargetConfig) -> FeatureSet:
    skipped = skipped_in(folder, prepared)
    known = {number for number in skipped if unfit(prepared.sample(number), target)}
    if len(known) == len(skipped):
        return store
    numbers = [number for number in range(len(prepared)) if number not in known]
    gaps = {new: skipped[old] for new, old in enumerate(numbers) if old in skipped}
    held = np.delete(np.arange(len(numbers)), list(gaps))
    return TurnFeatures(Portion.without(prepared, known), store.info, [(store, held)], gaps)


def _with_parts(data: OpenInputs, parts: Sequence[SampleSet], runs: Iterable[Path]) -> OpenInputs:
    """A run that numbered an input as it is stored, as earlier releases did, goes on with that."""
    if tuple(parts) == data.parts:
        return data
    for run in filter(RUN.holds, runs):
        known = _known_parts(RUN.read(run), data)
        parts = [old if kept else new for old, new, kept in zip(data.parts, parts, known, strict=True)]
    if data.features is None:
        return replace(data, parts=tuple(parts), samples=Joined(parts) if len(parts) > 1 else parts[0])
    stores = cast(Sequence[FeatureSet], parts)
    features = Mix(stores, data.info) if len(parts) > 1 else stores[0]
    return replace(data, parts=tuple(parts), samples=features, features=features)


def _known_parts(manifest: identity.Manifest, data: OpenInputs) -> list[bool]:
    if identity.is_data_of(manifest, data.samples):
        return [True] * len(data.parts)
    listed = [each in manifest.get(identity.INPUTS, ()) for each in identity.describe_inputs(data)]
    return [any(listed[n : n + 1]) or identity.is_data_of(manifest, p) for n, p in enumerate(data.parts)]
