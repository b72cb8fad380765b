"""What a run was made from, as its manifest records it, and the checks that it still is."""

import base64
import hashlib
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxdraft import console
from jaxdraft.config.parse import RECIPE, recipe_changes, recorded_settings
from jaxdraft.config.training import RecipeSettings, TrainSettings
from jaxdraft.data import fingerprint
from jaxdraft.data.dataset import Dataset, FeatureDataset, SampleIndex, supervised_spans
from jaxdraft.data.schedule import Position, Split, split_samples, usable_samples
from jaxdraft.errors import BadSample, UserError
from jaxdraft.runs.checkpoint import Checkpoint, Unusable, checkpoints_of, find_checkpoint
from jaxdraft.storage.inputs import OpenInputs

Manifest = dict[str, Any]

DATA, HELD_OUT, IDLE_SEGMENTS, STATES = "the data set", "held out", "idle pieces", "states"
INPUTS, LEFT_OUT = "inputs", "left out"
PROBE = "control"  # the states of the probe prompt, if the target makes features as they are needed

_SKETCHED_SAMPLES, _DIRECTIONS = 16, 8
_ROUNDING = "rounding of the states"
# Beyond the rounding of the type that they are stored in.
_MOST_DRIFT = 0.05


def digest(*arrays: np.ndarray) -> str:
    return "#" + hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12]


def describe_weights(weights: Mapping[str, np.ndarray]) -> str:
    """By a few thousand elements of each, since a large embedding would take seconds."""
    spread = (weight.flat[:: weight.size // 4096 | 1] for _, weight in sorted(weights.items()))
    return "the weights " + digest(*(elements.astype(np.float32) for elements in spread))


def describe_data(samples: Dataset, split: Split) -> str:
    index, spread = samples.index, split.training[:: -(-len(split.training) // 64)].tolist()
    tokens = [np.asarray(samples.sample(number).token_ids, np.int64) for number in spread]
    return f"{len(index.lengths)} samples {digest(index.lengths, index.spans, *tokens)}"


def describe_inputs(data: OpenInputs) -> list[str]:
    """Those to train on, in words that prepared data shares with its features."""
    parts = (part for each, part in zip(data.inputs, data.parts, strict=True) if each.weight is not None)
    return [describe_data(part, Split(usable_samples(part.index), np.zeros(0, int))) for part in parts]


def added_inputs(manifest: Manifest, data: OpenInputs) -> list[str]:
    """The names of the inputs that a run was not trained on, unless it knows none: that is other data."""
    if INPUTS in manifest:
        known = [description in manifest[INPUTS] for description in describe_inputs(data)]
    else:
        known = [
            is_data_of(manifest, part)
            for each, part in zip(data.inputs, data.parts, strict=True)
            if each.weight is not None
        ]
    return [each.name for each, old in zip(data.inputs, known, strict=False) if any(known) and not old]


def is_data_of(manifest: Manifest, samples: Dataset) -> bool:
    return describe_data(samples, split_in(manifest, samples)) == manifest[DATA]


def split_in(manifest: Manifest, samples: Dataset) -> Split:
    if HELD_OUT not in manifest:  # Format version 1 held out the whole share.
        ratio, seed = (manifest["settings"][name] for name in ("train_data_ratio", "seed"))
        return split_samples(samples.index, ratio, seed)
    split = Split.holding_out(samples.index, from_text(manifest[HELD_OUT], "<u4"))
    left_out = from_text(manifest.get(LEFT_OUT, ""), "<u4").reshape(-1, 2)
    training = split.training[left_out.ravel().searchsorted(split.training, side="right") % 2 == 0]
    if not len(training):  # This is other data, which the caller describes in order to refuse it.
        return Split(usable_samples(samples.index), training)
    return Split(training, split.validation)


def record_split(split: Split, index: SampleIndex) -> Manifest:
    """What is in neither part is recorded as ranges, since it may be a whole input."""
    unused = np.zeros(len(index.lengths), bool)
    unused[usable_samples(index)] = True
    unused[np.concatenate(split)] = False
    return {HELD_OUT: as_text(split.validation, "<u4"), LEFT_OUT: as_text(supervised_spans(unused), "<u4")}


def sketch_states(features: FeatureDataset, split: Split) -> Float[np.ndarray, "samples states directions"]:
    """The first supervised token's states in a few samples, along fixed directions. NaN for a bad sample."""
    numbers = split.validation if len(split.validation) else split.training
    numbers, spans = numbers[:: -(-len(numbers) // _SKETCHED_SAMPLES)], features.index.spans
    firsts = spans[spans[:, 0].searchsorted(numbers), 1]
    wanted = [
        (number, first, first + 1) for number, first in zip(numbers.tolist(), firsts.tolist(), strict=True)
    ]
    sketch = np.full((len(numbers), features.info.num_boundaries + 1, _DIRECTIONS), np.nan, np.float32)
    if features.is_partial and not len(split.validation):
        return sketch  # No sample outlasts a rotation. Rotations compare a probe prompt's states.
    for row, example in zip(sketch, features.read(wanted), strict=True):
        if not isinstance(example, BadSample):
            row[:] = fingerprint.project(fingerprint.states_of(example), b"directions", _DIRECTIONS)[0]
    return sketch


def record_states(sketch: np.ndarray, features: FeatureDataset) -> Manifest:
    return {STATES: as_text(sketch, "<f4"), _ROUNDING: features.coding_error}


def require_same_states(
    run: Path, manifest: Manifest, sketch: np.ndarray, features: FeatureDataset, source: str
) -> None:
    if STATES not in manifest:
        return
    before = from_text(manifest[STATES], "<f4").reshape(sketch.shape)
    most = _MOST_DRIFT + math.hypot(manifest.get(_ROUNDING, 0), features.coding_error)
    read = np.isfinite(sketch).all(axis=(1, 2))
    if found := fingerprint.difference(before[read], sketch[read], features.info.boundaries or (), most):
        raise UserError(
            f"The features of {source} are not those that {run} was trained on: for the same tokens, "
            f"{found}. Restore the features, or choose another --save-path."
        )


def recipe_of(settings: RecipeSettings) -> dict[str, Any]:
    plain = settings.plain()
    return {name: plain[name] for name in (*RECIPE, "resume_from_step")}


def _trained_with(run: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    notes = checkpoint.notes
    return notes["manifest"]["recipe"] if "manifest" in notes else recorded_settings(run)


def compare_recipes(run: Path, checkpoint: Checkpoint, settings: RecipeSettings, finished: bool) -> None:
    """Other settings are for the steps that are left. If there are none, they would pass for trained."""
    changes = recipe_changes(_trained_with(run, checkpoint), recipe_of(settings))
    if changes and finished:
        raise UserError(
            f"{run} was trained to its end with other settings: {'; '.join(changes)}. Restore them, choose "
            "another --save-path, or train again with --resume-from-step 0."
        )
    if changes:
        console.note(f"From step {checkpoint.step + 1:,} on, the settings differ: {'; '.join(changes)}.")


def last_step_to_keep(settings: TrainSettings) -> float:
    """A job's script may keep --resume-from-step, so the same command goes back only once."""
    folder, wanted = settings.save_path, settings.resume_from_step
    if wanted is None:
        return math.inf
    for checkpoint in reversed(checkpoints_of(folder)):
        with suppress(Unusable):
            if _trained_with(folder, checkpoint) == recipe_of(settings):
                return math.inf
            break
    return -1 if wanted == "0" else find_checkpoint(folder, wanted, "--resume-from-step").step


def resume_position(settings: TrainSettings) -> Position:
    """Where this command will resume, as far as that shows without reading any weights."""
    last = last_step_to_keep(settings)
    for checkpoint in reversed(checkpoints_of(settings.save_path)):
        with suppress(Unusable):
            if checkpoint.step <= last:
                return checkpoint.position
    return Position()


def as_text(array: np.ndarray, dtype: str) -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


def from_text(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)
