"""A run's checkpoints, under `checkpoints/`: which are kept, which is the best, and where a run goes on."""

import itertools
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxdraft import console, files, hub
from jaxdraft.data.schedule import Position
from jaxdraft.drafters.config import DrafterConfig, HostWeights
from jaxdraft.drafters.families import config_in_manifest
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.layers import Weights
from jaxdraft.runs.checkpoint import Checkpoint, State, Unusable, brief, record_files
from jaxdraft.runs.folder import CHECKPOINTS, RUN, training_folder
from jaxdraft.sharding import barrier


@dataclass(frozen=True)
class Trained:
    config: DrafterConfig
    weights: HostWeights
    target: TargetConfig
    step: int
    validation: dict[str, Any] | None
    fingerprint: str  # of the target


class Restored(NamedTuple):
    checkpoint: Checkpoint
    state: State
    frozen: HostWeights


def checkpoints_of(run: Path) -> list[Checkpoint]:
    """Oldest first. Orbax writes under another name, and renames a checkpoint once it is whole."""
    found = (Checkpoint(path) for path in (run / CHECKPOINTS).glob("*") if path.name.isdecimal())
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def find_checkpoint(run: Path, step: str, flag: str = "--step") -> Checkpoint:
    """`step` is last, best or a number."""
    if not (checkpoints := checkpoints_of(run)):
        raise UserError(f"{run} has no checkpoint yet.")
    named = {str(checkpoint.step): checkpoint for checkpoint in checkpoints}
    if step == "best" and (best := _best(checkpoints)):
        return best
    if step == "best":
        raise UserError(f"{run} was trained without validation, so no step is best. Use {flag} last.")
    if step not in (*named, "last"):
        steps = ", ".join(named)
        raise UserError(f"{run} has no checkpoint {step!r}. {flag} may be last, best or one of {steps}.")
    return named.get(step, checkpoints[-1])


def _best(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    scores = {
        checkpoint: (validation.get("acceptance_length", 0), -validation["loss"])
        for checkpoint in reversed(checkpoints)
        if (validation := checkpoint.validation())
    }
    return max(scores, key=scores.__getitem__, default=None)


def read_trained(folder: Path, step: str = "last") -> Trained:
    folder = training_folder(folder)
    manifest = RUN.read(folder)
    try:
        checkpoint = find_checkpoint(folder, step)
        weights, validation = checkpoint.read_weights(), checkpoint.validation()
    except Unusable as error:
        raise UserError(f"{error} Choose another --step, or run its command again to mend it.") from error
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


class History:
    """Saves in the background, and keeps the latest few and the best. Only process 0 renames and removes."""

    def __init__(self, run: Path, keep: int) -> None:
        self.run, self._keep = run, keep
        self._leads = jax.process_index() == 0
        self._worker = ThreadPoolExecutor(1, "checkpoints")
        self._tasks: list[Future[None]] = []

    def restore(self, abstract: State, frozen: Weights, last: float) -> Restored | None:
        """The newest checkpoint that can be used, up to the step `last`. Later ones are set aside."""
        checkpoints, restored, unusable = checkpoints_of(self.run), None, []
        for checkpoint in (each for each in reversed(checkpoints) if each.step <= last):
            try:
                restored = Restored(checkpoint, *checkpoint.read_state(abstract, frozen))
                break
            except Unusable as error:
                console.warn(f"the checkpoint {checkpoint.path} cannot be read. {error}")
                unusable.append(checkpoint)
        if unusable and not restored:
            raise UserError(
                f"No checkpoint in {self.run} can be used. Restore the files named above, or start again "
                "with --resume-from-step 0."
            )
        barrier("checkpoint restored")
        self.set_aside(unusable, "damaged")
        self.set_aside((each for each in checkpoints if each.step > last), "abandoned")
        return restored

    def set_aside(self, checkpoints: Iterable[Checkpoint], reason: str) -> None:
        """Newest first, so that a crash leaves no gap."""
        for checkpoint in sorted(checkpoints if self._leads else (), key=lambda each: -each.step):
            names = (
                checkpoint.path.with_suffix(f".{reason}{f'-{n}' if n else ''}") for n in itertools.count()
            )
            aside = checkpoint.path.rename(next(name for name in names if not name.exists()))
            console.warn(f"set the {reason} checkpoint aside as {aside}, which you may delete")

    def save(self, state: State, frozen: Weights, position: Position, notes: dict[str, Any]) -> Checkpoint:
        self.wait()
        barrier("checkpoints pruned")
        checkpoint = Checkpoint(self.run / CHECKPOINTS / str(position.step))
        with self._writing():
            response = checkpoint.start_writing(state, frozen, position._asdict() | notes)
        self._tasks.append(self._worker.submit(response.result))
        self._then(record_files, checkpoint.path)
        return checkpoint

    def conclude(self, checkpoint: Checkpoint, validation: dict[str, Any] | None) -> None:
        """Only once a checkpoint is whole and has its score are older ones removed."""
        if validation:
            self._then(checkpoint.add_validation, validation)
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

    def _then(self, function: Any, *arguments: Any) -> None:
        """In the background, unless what came before has failed."""
        before = list(self._tasks)

        def task() -> None:
            if not any(earlier.exception() for earlier in before):
                function(*arguments)

        if self._leads:
            self._tasks.append(self._worker.submit(task))

    def _prune(self) -> None:
        checkpoints, scored = checkpoints_of(self.run), []
        for checkpoint in checkpoints:
            try:
                checkpoint.validation()
                scored.append(checkpoint)
            except Unusable as error:
                console.warn(f"{error} It may be the best, so it is kept.")
        best = _best(scored)
        for checkpoint in checkpoints[: -self._keep]:
            if checkpoint in scored and checkpoint != best:
                # Renamed first, so that a crash cannot leave half a checkpoint under a step's name.
                checkpoint.path.rename(checkpoint.path.with_suffix(".removed"))
        for path in (self.run / CHECKPOINTS).glob("*"):
            if path.suffix in (".removed", ".orbax-checkpoint-tmp"):
                shutil.rmtree(path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            free = console.format_bytes(shutil.disk_usage(self.run).free)
            raise UserError(
                f"A checkpoint could not be written to {self.run}, whose disk has {free} free: "
                f"{brief(error)}. Earlier checkpoints are whole; the same command resumes from the last."
            ) from error
