"""A run's checkpoints: saving, retaining, restoring and rescuing them.

A checkpoint is whole by itself: `weights` holds all of the drafter's, frozen ones too, and `optimizer` the
optimizer's state. Both are flat dictionaries, so they do not depend on Flax's or Optax's inner types.

Orbax keeps no checksums, and would read a flipped bit as a weight. So each array's is saved with it. The
files' own checksums follow once they are written, and serve only to say which file is at fault.
"""

import atexit
import functools
import itertools
import logging
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from orbax.checkpoint import v1 as orbax

from jaxdraft import console, files, hub, timing
from jaxdraft.data.schedule import Position
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, LM_HEAD, DrafterConfig, HostWeights
from jaxdraft.drafters.families import config_in_manifest
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.layers import Weights
from jaxdraft.runs.folder import CHECKPOINTS, RUN, training_folder
from jaxdraft.runs.results import last_unless_worse, read_scores
from jaxdraft.sharding import barrier

_METADATA, _VALIDATION, _FILE_CHECKSUMS = "_CHECKPOINT_METADATA", "validation.json", "checksums.json"
# By the number of dimensions. Sound matrices stay below 0.5, and the largest gains in targets below 500.
_LARGEST_RMS = {1: 10_000, 2: 10}


class State(NamedTuple):
    weights: Weights  # the trained ones
    optimizer: optax.OptState


class Unusable(UserError):
    """A checkpoint that is damaged or has diverged. The message is a sentence that names it."""


class Diverged(UserError):
    def __init__(self, sign: str, since: int) -> None:
        super().__init__(sign)
        self.since = since  # the first step after which the weights are known to be bad


class Snapshot(NamedTuple):
    """What a checkpoint is written from."""

    state: State
    frozen: Weights
    position: Position
    notes: dict[str, Any]
    diverged: Diverged | None  # by its loss


class Restored(NamedTuple):
    checkpoint: "Checkpoint"
    state: State
    frozen: HostWeights


@dataclass(frozen=True)
class Trained:
    config: DrafterConfig
    weights: HostWeights
    target: TargetConfig
    step: int
    validation: dict[str, Any] | None
    fingerprint: str  # of the target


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
        """Those of format version 1 have no checksum, and hold the validation."""
        with self._reading():
            notes = files.read_json(self.path / _METADATA)["custom_metadata"]
            return files.verified(notes, self.path / _METADATA, required="validation" not in notes)

    def validation(self) -> dict[str, Any] | None:
        if (path := self.path / _VALIDATION).exists():
            with self._reading():
                return files.verified(files.read_json(path), path)
        return self.notes.get("validation")

    def start_writing(self, snapshot: Snapshot) -> Any:
        """Returns once the arrays are copied. The response's `result` waits for the files."""
        contents: Any = _contents(snapshot.state, snapshot.frozen)
        sums = {part: _checksums(arrays) for part, arrays in contents.items()}
        notes = files.with_checksum(snapshot.position._asdict() | snapshot.notes | {"checksums": sums})
        return orbax.save_checkpointables_async(self._for_orbax, contents, custom_metadata=notes)

    def read_weights(self, only: Collection[str] | None = None) -> HostWeights:
        """Into host memory, whatever devices wrote them."""
        with self._reading(), _ignoring_late_reads():
            stored, recorded = orbax.metadata(self._for_orbax, "weights").metadata, self.notes["checksums"]
            names = recorded["weights"] if only is None else only
            on_host = dict.fromkeys(stored, orbax.PLACEHOLDER) | {
                name: np.broadcast_to(np.zeros((), stored[name].dtype), stored[name].shape) for name in names
            }
            loaded: Any = orbax.load(self._for_orbax, on_host, checkpointable_name="weights")
            weights = {name: loaded[name] for name in names}
            _verify(weights, {name: recorded["weights"][name] for name in names})
        self._require_sound(weights)
        return weights

    def read_state(self, abstract: State, frozen: Weights) -> tuple[State, HostWeights]:
        """Laid out like the two abstract trees. The frozen weights keep the type that they were saved in."""
        with self._reading(), _ignoring_late_reads():
            recorded = self.notes["checksums"]
            types = {name: jax.numpy.dtype(recorded["weights"][name][0]) for name in frozen}
            as_saved: Any = frozen
            wanted = _contents(abstract, {name: as_saved[name].update(dtype=types[name]) for name in frozen})
            stored: Any = orbax.load_checkpointables(self._for_orbax, wanted)
            for part in wanted:
                _verify(stored[part], recorded[part])
        leaves = [stored["optimizer"][name] for name in wanted.get("optimizer", ())]
        optimizer = jax.tree.unflatten(jax.tree.structure(abstract.optimizer), leaves)
        state = State({name: stored["weights"][name] for name in abstract.weights}, optimizer)
        self._require_sound(state.weights)
        return state, jax.device_get({name: stored["weights"][name] for name in frozen})

    def _require_sound(self, weights: dict[str, Any]) -> None:
        """Only runs of format version 1 saved such a state."""
        if sign := _runaway_weight(weights):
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
            cause = error if isinstance(error, DamagedFile) else _changed_file(self.path) or error
            raise Unusable(f"{self.path} is damaged: {_brief(cause)}.") from error


class Checkpointer:
    """Saves in the background, and keeps the latest few and the best. Only process 0 renames and removes."""

    def __init__(self, run: Path, keep: int) -> None:
        self._run, self._keep = run, keep
        self._leads = jax.process_index() == 0
        self._worker = ThreadPoolExecutor(1, "checkpoints")
        self._tasks: list[Future[None]] = []
        self._saved_step = 0
        logging.getLogger("absl").addFilter(_is_worth_logging)

    def restore(self, abstract: State, frozen: Weights, last: float) -> Restored | None:
        """The newest checkpoint that can be used, up to the step `last`. Later ones are set aside."""
        checkpoints, restored, unusable = checkpoints_of(self._run), None, []
        for checkpoint in (each for each in reversed(checkpoints) if each.step <= last):
            try:
                restored = Restored(checkpoint, *checkpoint.read_state(abstract, frozen))
                self._saved_step = checkpoint.step
                break
            except Unusable as error:
                console.warn(f"the checkpoint {checkpoint.path} cannot be read. {error}")
                unusable.append(checkpoint)
        if unusable and not restored:
            raise UserError(
                f"No checkpoint in {self._run} can be used. Restore the files named above, or start again "
                "with --resume-from-step 0."
            )
        barrier("checkpoint restored")
        self._set_aside(unusable, "damaged")
        self._set_aside((each for each in checkpoints if each.step > last), "abandoned")
        return restored

    @timing.stage("saving")
    def save(self, snapshot: Snapshot) -> Checkpoint:
        """A state that has diverged is never saved."""
        step = snapshot.position.step
        if snapshot.diverged:
            raise snapshot.diverged
        if sign := _runaway_weight(snapshot.state.weights):
            raise Diverged(sign, step)
        self._saved_step = step
        self.wait()
        barrier("checkpoints pruned")
        checkpoint = Checkpoint(self._run / CHECKPOINTS / str(step))
        with self._writing():
            response = checkpoint.start_writing(snapshot)
        self._tasks.append(self._worker.submit(response.result))
        self._then(_record_files, checkpoint.path)
        return checkpoint

    def conclude(self, checkpoint: Checkpoint, validation: dict[str, Any] | None) -> None:
        """Only once a checkpoint is whole and has its score are older ones removed."""
        if validation:
            self._then(files.write_json, checkpoint.path / _VALIDATION, files.with_checksum(validation))
        self._then(self._prune)

    def check(self) -> None:
        """Raises if a save has failed meanwhile."""
        if all(task.done() for task in self._tasks):
            self.wait()

    def wait(self) -> None:
        for task in self._tasks:
            task.exception()
        tasks, self._tasks = self._tasks, []
        with self._writing():
            for task in tasks:
                task.result()

    @contextmanager
    def rescuing(self, latest: Callable[[], Snapshot | None] = lambda: None) -> Iterator[None]:
        """Saves the `latest` state if the block fails. However it ends, nothing is being written after it."""
        try:
            try:
                yield
            except Exception as error:
                if not isinstance(error, Diverged) and (snapshot := latest()):
                    self._rescue(snapshot)
                raise
        except Diverged as diverged:
            raise self._disown(diverged) from None
        except BaseException:
            try:
                self.wait()
            except UserError as failure:
                console.warn(str(failure))
            raise
        with timing.stage("saving"):
            self.wait()

    def _rescue(self, snapshot: Snapshot) -> None:
        if (step := snapshot.position.step) <= self._saved_step:
            return
        try:
            self.conclude(self.save(snapshot), None)
            self.wait()
        except Diverged:
            raise
        except Exception as failure:
            console.warn(f"step {step:,} could not be saved: {failure}")
        else:
            console.note(f"Saved step {step:,}. The same command resumes from there.")

    def _disown(self, diverged: Diverged) -> UserError:
        with suppress(UserError):
            self.wait()
        checkpoints, since = checkpoints_of(self._run), max(diverged.since, 1)
        self._set_aside((each for each in checkpoints if each.step >= since), "diverged")
        sound = max((each.step for each in checkpoints if each.step < since), default=None)
        state = "is worse than the start, and " if sound == 0 else ""
        resumes = f"resumes after step {sound:,}" if sound else "starts again"
        return UserError(
            f"Training has diverged: {diverged}. That state {state}is not kept. With a lower --lr, the same "
            f"command {resumes}."
        )

    def _set_aside(self, checkpoints: Iterable[Checkpoint], reason: str) -> None:
        """Newest first, so that a crash leaves no gap."""
        for checkpoint in sorted(checkpoints if self._leads else (), key=lambda each: -each.step):
            names = (
                checkpoint.path.with_suffix(f".{reason}{f'-{n}' if n else ''}") for n in itertools.count()
            )
            aside = checkpoint.path.rename(next(name for name in names if not name.exists()))
            console.warn(f"set the {reason} checkpoint aside as {aside}, which you may delete")

    def _then(self, function: Any, *arguments: Any) -> None:
        """In the background, unless what came before has failed."""
        before = list(self._tasks)

        def task() -> None:
            if not any(earlier.exception() for earlier in before):
                function(*arguments)

        if self._leads:
            self._tasks.append(self._worker.submit(task))

    def _prune(self) -> None:
        checkpoints, scored = checkpoints_of(self._run), []
        for checkpoint in checkpoints:
            try:
                checkpoint.validation()
                scored.append(checkpoint)
            except Unusable as error:
                console.warn(f"{error} It may be the best, so it is kept.")
        best = best_of(scored)
        # A fine-tune's start is kept only while no trained step is better.
        latest = [each for each in checkpoints if each.step][-self._keep :] or checkpoints
        for checkpoint in scored:
            if checkpoint not in (*latest, best):
                # Renamed first, so that a crash cannot leave half a checkpoint under a step's name.
                checkpoint.path.rename(checkpoint.path.with_suffix(".removed"))
        for path in (self._run / CHECKPOINTS).glob("*"):
            if path.suffix in (".removed", ".orbax-checkpoint-tmp"):
                shutil.rmtree(path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            free = console.format_bytes(shutil.disk_usage(self._run).free)
            raise UserError(
                f"A checkpoint could not be written to {self._run}, whose disk has {free} free: "
                f"{_brief(error)}. Earlier checkpoints are whole; the same command resumes from the last."
            ) from error


def checkpoints_of(run: Path) -> list[Checkpoint]:
    """Oldest first. Orbax writes under another name, and renames a checkpoint once it is whole."""
    found = (Checkpoint(path) for path in (run / CHECKPOINTS).glob("*") if path.name.isdecimal())
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def find_checkpoint(run: Path, step: str, flag: str = "--step") -> Checkpoint:
    """`step` is auto, last, best or a number."""
    if not (checkpoints := checkpoints_of(run)):
        raise UserError(f"{run} has no checkpoint yet.")
    named = {str(checkpoint.step): checkpoint for checkpoint in checkpoints}
    if step == "auto":
        return _last_unless_worse(run, checkpoints)
    if step == "best" and (best := best_of(checkpoints)):
        return best
    if step == "best":
        raise UserError(f"{run} was trained without validation, so no step is best. Use {flag} last.")
    if step not in (*named, "last"):
        steps = ", ".join(named)
        raise UserError(f"{run} has no checkpoint {step!r}. {flag} may be last, best or one of {steps}.")
    return named.get(step, checkpoints[-1])


def _last_unless_worse(run: Path, checkpoints: list[Checkpoint]) -> Checkpoint:
    scores, last = read_scores(run), checkpoints[-1]
    kept = {each.step: each for each in checkpoints if each.step in scores}
    chosen = last_unless_worse([scores[step] for step in kept])
    if not chosen or last.step not in kept or chosen.step == last.step:
        return last
    console.note(f"Taking step {chosen.step:,} of {run}, since its last is worse on the held-out samples.")
    return kept[chosen.step]


def best_of(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    scores = {
        checkpoint: (validation.get("acceptance_length", 0), -validation["loss"])
        for checkpoint in reversed(checkpoints)
        if (validation := checkpoint.validation())
    }
    return max(scores, key=scores.__getitem__, default=None)


def read_trained(folder: Path, step: str = "last", only: Collection[str] | None = None) -> Trained:
    folder = training_folder(folder)
    manifest = RUN.read(folder)
    try:
        checkpoint = find_checkpoint(folder, step)
        weights, validation = checkpoint.read_weights(only), checkpoint.validation()
    except Unusable as error:
        raise UserError(f"{error} Choose another --step, or run its command again to repair it.") from error
    config, target = config_in_manifest(manifest), TargetConfig.from_stored(manifest["target"])
    return Trained(config, weights, target, checkpoint.step, validation, manifest.get(hub.FINGERPRINT, ""))


def repair_manifest(run: Path) -> None:
    """Each checkpoint has a copy."""
    try:
        if RUN.holds(run):
            return
        fault = f"{run / files.MANIFEST} is missing."
    except DamagedFile as error:
        fault = str(error)
    for checkpoint in reversed(checkpoints_of(run)):
        with suppress(Unusable, KeyError):
            RUN.write(run, checkpoint.notes["manifest"])
            console.warn(f"{fault} Restored it from {checkpoint.path}.")
            return


def _runaway_weight(weights: dict[str, Any]) -> str | None:
    """What is wrong with the weights, if their size alone shows it."""
    own = {name: weight for name, weight in weights.items() if name not in (DRAFT_IDS, EMBEDDING, LM_HEAD)}
    with np.errstate(over="ignore", invalid="ignore"):
        sizes = _reduced(_sizes, own)
    for name, size in sizes.items():
        if not size < _LARGEST_RMS[min(own[name].ndim, 2)]:
            return f"the weights of {name} have reached a size of {size:.3g}"
    return None


def _checksums(arrays: dict[str, Any]) -> dict[str, list[Any]]:
    """Each array's type, and the sum of its elements' bit patterns modulo 2^32, whatever its shards are."""
    arrays = {name: _key_data(array) for name, array in arrays.items()}
    sums = _reduced(_sum_bits, arrays)
    return {name: [array.dtype.name, int(sums[name])] for name, array in arrays.items()}


def _verify(arrays: dict[str, Any], recorded: dict[str, list[Any]]) -> None:
    found = _checksums(arrays)
    if changed := [name for name in found | recorded if found.get(name) != recorded.get(name)]:
        raise ValueError(f"{changed[0]} has changed since it was written")


def _reduced(reduce: Callable[[dict[str, Any]], dict[str, Any]], arrays: dict[str, Any]) -> dict[str, Any]:
    """Computed where the arrays lie, on the host or on the devices."""
    on_host = all(isinstance(array, np.ndarray) for array in arrays.values())
    return reduce(arrays) if on_host else jax.device_get(jax.jit(reduce)(arrays))


def _sizes(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: (weight**2).mean() ** 0.5 for name, weight in weights.items()}


def _sum_bits(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: array.view(f"u{array.itemsize}").sum(dtype=np.uint32) for name, array in arrays.items()}


def _key_data(array: Any) -> Any:
    """A user's optimizer may keep a random key."""
    return jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def _record_files(checkpoint: Path) -> None:
    written = (path for path in checkpoint.rglob("*") if path.is_file())
    sums = {str(path.relative_to(checkpoint)): _crc(path) for path in written}
    files.write_json(checkpoint / _FILE_CHECKSUMS, files.with_checksum(sums))


def _changed_file(checkpoint: Path) -> DamagedFile | None:
    """The first that is not as it was written, if that can be told."""
    with suppress(DamagedFile, OSError):
        listing = checkpoint / _FILE_CHECKSUMS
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
    """A user's optimizer may have no state, or one whose parts only their positions tell apart."""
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


def _brief(error: Exception) -> str:
    """TensorStore puts the cause after a long path, and a list of `[key='value']` after the cause."""
    line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return re.sub(r" \[[\w ]+='.*", "", line).rstrip(".")


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a failed write with a traceback, and we explain the same error."""
    return "_SignalingThread.run() raised" not in str(record.msg)


@contextmanager
def _ignoring_late_reads() -> Iterator[None]:
    """When one array cannot be read, the others' reads end after Orbax has closed its event loop, and each
    would print a traceback. They can end at any time, so the filter stays if the block fails."""
    report = sys.unraisablehook

    def filtered(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = filtered
    yield
    sys.unraisablehook = report
