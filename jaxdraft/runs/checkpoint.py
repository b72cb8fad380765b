"""Telling a state that has diverged, by its weights or by its loss.

Checksums of a checkpoint. Orbax keeps none, and reads a flipped bit as a weight.

An array's checksum is the sum of its elements' bit patterns modulo 2^32. Devices compute it where the
shards lie, it does not depend on how many they are, and it is saved with the arrays. The files' own checksums
follow once they are written, and serve only to say which file is at fault.

One Orbax checkpoint: writing it, reading it, and saying what is wrong with it.

A checkpoint is whole by itself: `weights` holds all of the drafter's, frozen ones too, and `optimizer` the
optimizer's state. Both are flat dictionaries, so they do not depend on Flax's or Optax's inner types.
"""

import atexit
import functools
import logging
import math
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from orbax.checkpoint import v1 as orbax

from jaxdraft import files
from jaxdraft.data.schedule import Position
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, LM_HEAD, HostWeights
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.models.layers import Weights

# By the number of dimensions. Sound matrices stay below 0.5, and the largest gains in targets below 500.
_LARGEST_RMS = {1: 10_000, 2: 10}
# A loss has exploded at this many times both the first one and that of a blind guess.
_EXPLOSION = 5


class Diverged(UserError):
    def __init__(self, sign: str, since: int) -> None:
        super().__init__(sign)
        self.since = since  # the first step after which the weights are known to be bad


def runaway_weight(weights: dict[str, Any]) -> str | None:
    """What is wrong with the weights, if their size alone shows it. They may be on the host or on devices."""
    own = {name: weight for name, weight in weights.items() if name not in (DRAFT_IDS, EMBEDDING, LM_HEAD)}
    on_host = all(isinstance(weight, np.ndarray) for weight in own.values())
    with np.errstate(over="ignore", invalid="ignore"):
        sizes = _sizes(own) if on_host else jax.device_get(_sizes_on_devices(own))
    for name, size in sizes.items():
        if not size < _LARGEST_RMS[min(own[name].ndim, 2)]:
            return f"the weights of {name} have reached a size of {size:.3g}"
    return None


class LossWatch:
    """Follows the first draft step's loss, which pruning does not change."""

    def __init__(self, draft_vocab_size: int) -> None:
        self._blind = math.log(draft_vocab_size)
        self._first: float | None = None
        self.explosion: Diverged | None = None  # while it lasts

    def see(self, loss: float, after_step: int) -> None:
        if self._first is None:
            self._first = loss
        if abs(loss) <= _EXPLOSION * max(abs(self._first), self._blind, 1):
            self.explosion = None
        else:
            since = self.explosion.since if self.explosion else after_step
            self.explosion = Diverged(f"the loss has risen from {self._first:.3g} to {loss:.3g}", since)


def _sizes(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: (weight**2).mean() ** 0.5 for name, weight in weights.items()}


_sizes_on_devices = jax.jit(_sizes)


# By name, each array's type and sum.
Checksums = dict[str, list[Any]]

_OF_FILES = "checksums.json"


def checksums(arrays: dict[str, Any]) -> Checksums:
    arrays = {name: _key_data(array) for name, array in arrays.items()}
    on_host = all(isinstance(array, np.ndarray) for array in arrays.values())
    sums = _sum_bits(arrays) if on_host else jax.device_get(_sum_bits_on_devices(arrays))
    return {name: [array.dtype.name, int(sums[name])] for name, array in arrays.items()}


def verify(arrays: dict[str, Any], recorded: Checksums) -> None:
    found = checksums(arrays)
    if changed := [name for name in found | recorded if found.get(name) != recorded.get(name)]:
        raise ValueError(f"{changed[0]} has changed since it was written")


def record_files(checkpoint: Path) -> None:
    written = (path for path in checkpoint.rglob("*") if path.is_file())
    sums = {str(path.relative_to(checkpoint)): _crc(path) for path in written}
    files.write_json(checkpoint / _OF_FILES, files.with_checksum(sums))


def changed_file(checkpoint: Path) -> DamagedFile | None:
    """The first that is not as it was written, if that can be told."""
    with suppress(DamagedFile, OSError):
        listing = checkpoint / _OF_FILES
        for name, written in files.verified(files.read_json(listing), listing).items():
            if not (path := checkpoint / name).is_file():
                return DamagedFile(path, "it is missing")
            if _crc(path) != written:
                return DamagedFile(path, "it has changed since it was written")
    return None


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


def _key_data(array: Any) -> Any:
    """A user's optimizer may keep a random key."""
    return jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def _sum_bits(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: array.view(f"u{array.itemsize}").sum(dtype=np.uint32) for name, array in arrays.items()}


_sum_bits_on_devices = jax.jit(_sum_bits)


_METADATA, _VALIDATION = "_CHECKPOINT_METADATA", "validation.json"

# Each of Orbax's threads logs a failed write with a traceback. The caller explains the same error.
logging.getLogger("absl").addFilter(lambda record: "_SignalingThread.run() raised" not in str(record.msg))


def _report_unraisable(unraisable: Any, report: Any = sys.unraisablehook) -> None:
    """When one array cannot be read, the others' reads end after Orbax has closed its event loop."""
    if str(unraisable.exc_value) != "Event loop is closed":
        report(unraisable)


sys.unraisablehook = _report_unraisable


class State(NamedTuple):
    weights: Weights  # the trained ones
    optimizer: optax.OptState


class Unusable(UserError):
    """A checkpoint that is damaged or has diverged. The message is a sentence that names it."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name)

    @property
    def position(self) -> Position:
        return Position(self.notes["step"], self.notes["row"])

    @functools.cached_property
    def notes(self) -> dict[str, Any]:
        """Those of format version 1 have no seal, and hold the validation."""
        with self._reading():
            notes = files.read_json(self.path / _METADATA)["custom_metadata"]
            return files.verified(notes, self.path / _METADATA, required="validation" not in notes)

    def validation(self) -> dict[str, Any] | None:
        if (path := self.path / _VALIDATION).exists():
            with self._reading():
                return files.verified(files.read_json(path), path)
        return self.notes.get("validation")

    def add_validation(self, validation: dict[str, Any]) -> None:
        files.write_json(self.path / _VALIDATION, files.with_checksum(validation))

    def start_writing(self, state: State, frozen: Weights, notes: dict[str, Any]) -> Any:
        """Returns once the arrays are copied. The response's `result` waits for the files."""
        contents: Any = _contents(state, frozen)
        sums = {part: checksums(arrays) for part, arrays in contents.items()}
        with_checksum = files.with_checksum(notes | {"checksums": sums})
        return orbax.save_checkpointables_async(self._for_orbax, contents, custom_metadata=with_checksum)

    def read_weights(self) -> HostWeights:
        """Into host memory, whatever devices wrote them."""
        with self._reading():
            stored = orbax.metadata(self._for_orbax, "weights").metadata
            on_host = {
                name: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) for name, leaf in stored.items()
            }
            weights: Any = orbax.load(self._for_orbax, on_host, checkpointable_name="weights")
            verify(weights, self.notes["checksums"]["weights"])
        self._require_sound(weights)
        return weights

    def read_state(self, abstract: State, frozen: Weights) -> tuple[State, HostWeights]:
        """Laid out like the two abstract trees. The frozen weights keep the type that they were saved in."""
        with self._reading():
            recorded = self.notes["checksums"]
            types = {name: jax.numpy.dtype(recorded["weights"][name][0]) for name in frozen}
            as_saved: Any = frozen
            wanted = _contents(abstract, {name: as_saved[name].update(dtype=types[name]) for name in frozen})
            stored: Any = orbax.load_checkpointables(self._for_orbax, wanted)
            for part in wanted:
                verify(stored[part], recorded[part])
        leaves = [stored["optimizer"][name] for name in wanted.get("optimizer", ())]
        optimizer = jax.tree.unflatten(jax.tree.structure(abstract.optimizer), leaves)
        state = State({name: stored["weights"][name] for name in abstract.weights}, optimizer)
        self._require_sound(state.weights)
        return state, jax.device_get({name: stored["weights"][name] for name in frozen})

    def _require_sound(self, weights: dict[str, Any]) -> None:
        """Only runs of format version 1 saved such a state."""
        if sign := runaway_weight(weights):
            raise Unusable(f"{self.path} has diverged: {sign}.")

    @property
    def _for_orbax(self) -> Path:
        return _plain_path(self.path.parents[1].resolve()) / self.path.parent.name / self.path.name

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Unusable:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            cause = error if isinstance(error, DamagedFile) else changed_file(self.path) or error
            raise Unusable(f"{self.path} is damaged: {brief(cause)}.") from error


@functools.cache
def _plain_path(run: Path) -> Path:
    """Orbax takes its own folder's path for a pattern, and TensorStore for part of a URL. So a run whose
    path has other characters than these goes by a link."""
    if re.fullmatch(r"[\w/.+=-]*", str(run), re.ASCII):
        return run
    links = tempfile.mkdtemp(prefix="jaxdraft-", dir="/tmp")
    atexit.register(shutil.rmtree, links, ignore_errors=True)
    (link := Path(links, "run")).symlink_to(run)
    return link


def _contents(state: State, frozen: Weights) -> dict[str, dict[str, Any]]:
    """A user's optimizer may have no state, or one whose parts only their places tell apart."""
    leaves = jax.tree.leaves_with_path(state.optimizer)
    optimizer = {_name(keys): leaf for keys, leaf in leaves}
    if len(optimizer) < len(leaves):
        optimizer = {jax.tree_util.keystr(keys, simple=True, separator="."): leaf for keys, leaf in leaves}
    return {"weights": frozen | state.weights} | ({"optimizer": optimizer} if optimizer else {})


def _name(keys: jax.tree_util.KeyPath) -> str:
    """Such as "matrix.mu.fc.kernel": the role, the statistic and the weight."""
    parts = (jax.tree_util.keystr((key,), simple=True) for key in keys)
    return (
        ".".join(part for part in parts if not part.isdecimal() and not part.startswith("inner_state"))
        or "state"
    )


def brief(error: Exception) -> str:
    """TensorStore puts the cause after a long path, and a list of `[key='value']` after the cause."""
    line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return re.sub(r" \[[\w ]+='.*", "", line).rstrip(".")
