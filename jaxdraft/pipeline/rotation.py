"""`jaxdraft run --max-store-gib`: extract what fits, train on it, free it, and go on.

The data schedule is planned from the prepared data, as for a whole store. A rotation is the next steps of it
whose samples fit, so where rotations end changes nothing in what is trained.
"""

import base64
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdraft import console, files
from jaxdraft.backends import backend_for
from jaxdraft.config.fields import flag
from jaxdraft.config.parse import FIXED_SETTINGS
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.dataset import Dataset, FeatureInfo, Skips
from jaxdraft.data.schedule import DataSchedule
from jaxdraft.data.views import RotationFeatures, Select
from jaxdraft.errors import DamagedFile, UserError
from jaxdraft.jobs.extract import extract, is_whole, remove_store, skipped_in
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.target import read_target_head
from jaxdraft.pipeline.folders import continue_run
from jaxdraft.pipeline.sizes import Numbers, Sizes, samples_by_step
from jaxdraft.pipeline.stages import Staging
from jaxdraft.pipeline.worker import call_in_worker
from jaxdraft.runs.checkpoint import checkpoints_of, repair_manifest
from jaxdraft.runs.folder import ROTATIONS, RUN, TRAINING
from jaxdraft.runs.manifest import resume_position
from jaxdraft.storage.inputs import OpenInputs
from jaxdraft.storage.store import STORE, Store, as_stored
from jaxdraft.train.memory import GIB
from jaxdraft.train.spec import plan_run, require_same_run
from jaxdraft.train.trainer import train_on

_FORMAT = files.Format("set of turns", 2)
_STORE_NAMES = _HELD_OUT, _ROTATION = "held-out", "turn"
# With the data and the devices, these decide which samples the first steps have.
_ROW_SETTINGS = (*FIXED_SETTINGS, "rows_per_step", "tokens_per_step", "data_weights", "data_share")


def check_rotation(staging: Staging) -> None:
    """Refuses a command that cannot go on with the folder's rotations, before anything is written."""
    settings, job = staging.settings, staging.settings.save_path
    if not _has_begun(job) or _is_stored(staging):
        return
    if not settings.max_store_gib:
        raise UserError(
            f"{job} was started in rotation. Give --max-store-gib again, with any budget, or choose another "
            "--save-path."
        )
    if kind := _read(job / ROTATIONS).get("features"):
        before = kind.partition(" ")[2].rsplit(" ", 1)
        now = str(staging.boundaries), settings.hidden_states_dtype
        flags = ("--target-layer-ids", "--hidden-states-dtype")
        files.require_same(job, *(dict(zip(flags, each, strict=True)) for each in (before, now)))


def rotated_data(staging: Staging) -> OpenInputs | None:
    """The run's samples, if the features that it has to make would pass its budget."""
    settings = staging.settings
    if not settings.max_store_gib or _is_stored(staging):
        return None
    data = staging.opened(stored=False)
    # Stores that were planned for all the samples, as earlier releases did, go by those numbers.
    if not _read(settings.save_path / ROTATIONS).get("features", "").startswith(data.samples.fingerprint):
        data = staging.numbered(stored=False)
    if not _has_begun(settings.save_path) and staging.fits(data):
        return None
    if given := [each.given.name for each in staging.inputs if not each.prepared]:
        raise UserError(
            f"The other inputs need more than --max-store-gib, and rotation cannot be mixed with the "
            f"features of {given[0]}. Give the conversations or prepared data that those were made from."
        )
    for each in staging.inputs:
        if each.features.exists():
            console.note(f"{each.features} is not used in rotation, and takes room. You may delete it.")
    return data


def rotate(staging: Staging, data: OpenInputs, greedy: bool, show: Callable[[str], None]) -> bool:
    """Returns whether training has finished. Otherwise `show` has said what to do next."""
    settings = staging.settings
    info = as_stored(data.info, settings.hidden_states_dtype)
    cache = FeatureCache(settings.save_path / ROTATIONS, data.samples, info)
    rotations = _Rotations(staging, data, cache, continue_run(staging.training(False), data), greedy)
    backend = backend_for(settings, staging.boundaries)
    by_hand = backend.holds_gpus  # The user starts and stops this server.
    while True:
        # Training runs in a subprocess, so that its GPU memory is freed before the server starts again.
        progress = call_in_worker(rotations.advance) if backend.needs_free_gpus else rotations.advance()
        if progress.finished:
            return True
        if by_hand and progress.moved:
            advice = "More features are needed. Start the server like this, and run the same command again:"
            show(backend.with_states_command(advice))
            return False
        rotations.extract()
        if by_hand:
            show("This rotation's features are ready. Stop the server, and run the same command to train.")
        if by_hand or settings.stop_after == "extract":
            return False


class _Progress(NamedTuple):
    moved: bool  # to another checkpoint
    finished: bool


@dataclass(frozen=True)
class _Rotations:
    staging: Staging
    data: OpenInputs
    cache: "FeatureCache"
    training: TrainSettings
    greedy: bool

    def advance(self) -> _Progress:
        """Trains the steps whose features are at hand, and plans the rotation for those that follow."""
        start = resume_position(self.training)
        _, at_hand = self._plan(trained=False)
        if not at_hand or self.staging.settings.stop_after == "extract":
            return _Progress(False, False)
        features = self.cache.features()
        train_on(self.training, self.greedy, replace(self.data, features=features, info=features.info))
        left, _ = self._plan(trained=True)
        return _Progress(resume_position(self.training) != start, not left)

    def extract(self) -> None:
        staging, cache = self.staging, self.cache
        with backend_for(staging.settings, staging.boundaries) as backend:
            for folder, selection in cache.lacking().items():
                extracting = replace(staging.extracting(staging.inputs[0]), save_path=folder)
                extract(extracting, False, backend, selection, cache.probe, self._skips(selection))

    def _skips(self, selection: Select) -> Skips:
        """With all that the job has skipped so far, the samples that have no number included."""
        total, skipped = len(self.staging.opened(False).samples), self.cache.skipped
        own = {n: skipped[number] for n, number in enumerate(selection.numbers.tolist()) if number in skipped}
        bad = total - len(self.data.samples) + len(skipped)
        skips = Skips(self.training.max_bad_share, total - len(selection), bad - len(own))
        for number, reason in own.items():
            skips.add(selection.place(number), reason, number)
        return skips

    def _plan(self, trained: bool) -> tuple[bool, bool]:
        """Returns whether steps are left, and whether the next one's features are at hand.

        It takes no GPU memory, and frees nothing until the command has passed every check.
        """
        settings, cache = self.staging.settings, self.cache
        assert settings.max_store_gib
        budget = settings.max_store_gib * GIB
        sizes = Sizes(self.data, self.staging.target, settings.hidden_states_dtype)
        data_schedule, held_out = self._data_schedule(sizes, budget)
        steps = samples_by_step(data_schedule)
        needed = np.concatenate([held_out, *steps[:1]])
        at_hand = bool(cache.features().at_hand(needed).all())
        planned = cache.plans_for(needed)
        if not trained and (at_hand or (planned and cache.budget == budget)):
            cache.free()
            return bool(steps), at_hand
        if not planned and not RUN.holds(self.training.save_path):
            cache.require_planned_with(self._row_settings)
        rotation = next(sizes.rotations(data_schedule, held_out, budget), None)
        cache.plan(held_out, rotation.samples if rotation else held_out[:0], budget, self._row_settings)
        if rotation:
            done = data_schedule.start.step
            console.log(
                f"The next rotation has the steps {done + 1:,} to {done + rotation.steps:,} of "
                f"{data_schedule.last_step:,}."
            )
        return bool(steps), not cache.lacking()

    def _data_schedule(self, sizes: Sizes, budget: float) -> tuple[DataSchedule, Numbers]:
        """From the newest checkpoint on, and the samples to validate on."""
        settings, folder = self.training, self.training.save_path
        repair_manifest(folder)
        skips = Skips(settings.max_bad_share)
        plan = plan_run(settings, self.staging.target, jax.device_count(), skips, self.data)
        held_out = validation = plan.split.validation
        if RUN.holds(folder):
            recorded = TargetConfig.from_stored(RUN.read(folder)["target"])
            require_same_run(plan, read_target_head(settings.target, recorded.head))
        else:
            held_out = sizes.held_out(plan, budget)
        if len(held_out) < len(validation):
            console.note(
                f"--max-store-gib has room for {len(held_out):,} of the {len(validation):,} held-out "
                "samples, so only those are validated on."
            )
        return plan.schedule_from(resume_position(settings)), held_out

    @property
    def _row_settings(self) -> dict[str, Any]:
        plain = self.training.plain()
        flags = {flag(name): plain[name] for name in _ROW_SETTINGS}
        return flags | {"the number of devices": jax.device_count()}


@dataclass(frozen=True)
class FeatureCache:
    """The stores in a job's folder `turns/`: which it should hold now, and freeing the others.

    A store is named after its content, so a rotation that is planned again finds what it has.
    """

    folder: Path
    samples: Dataset
    info: FeatureInfo

    def _selections(self) -> dict[Path, Select]:
        """The samples that stay for the whole run, and then this rotation's."""
        return {
            self.folder / name: Select(self.samples, np.frombuffer(base64.b64decode(text), "<u4").astype(int))
            for name, text in self._own().get("stores", {}).items()
        }

    def lacking(self) -> dict[Path, Select]:
        """Those that are yet to be extracted. Nothing but bad samples leave no store."""
        return {
            path: each
            for path, each in self._selections().items()
            if not is_whole(path) and len(skipped_in(path, each)) < len(each)
        }

    def plans_for(self, numbers: Numbers) -> bool:
        planned = np.concatenate([np.zeros(0, int), *(each.numbers for each in self._selections().values())])
        return bool(np.isin(numbers, planned).all())

    @property
    def budget(self) -> float | None:
        return self._own().get("budget")

    @property
    def probe(self) -> str | None:
        """The target's states for the probe prompt, as the job's first store has them, whatever its data."""
        record = _read(self.folder)
        same_states = record.get("features", "").endswith(self._kind.partition(" ")[2])
        stores = (STORE.read(path) for path in self._selections() if is_whole(path))
        kept = record["control"] if same_states else None
        return kept or next((store.get("control") for store in stores), None)

    @property
    def skipped(self) -> dict[int, str]:
        """Why samples have no states, by their numbers, from the first rotation on."""
        found = {int(number): reason for number, reason in self._own().get("skipped", {}).items()}
        for path, each in self._selections().items():
            found |= {int(each.numbers[own]): reason for own, reason in skipped_in(path, each).items()}
        return found

    def features(self) -> RotationFeatures:
        stored = [
            (Store(path), np.delete(each.numbers, list(skipped_in(path, each))))
            for path, each in self._selections().items()
            if is_whole(path)
        ]
        return RotationFeatures(self.samples, self.info, stored, self.skipped)

    def require_planned_with(self, settings: dict[str, Any]) -> None:
        """Raises if other settings would throw away a rotation that is extracted, or partly so."""
        record = _read(self.folder)
        planned = any(name.startswith(_ROTATION) for name in record.get("stores", ()))
        if not (planned and _stores_in(self.folder)):
            return
        changes = files.differences(record["settings"], settings) if "settings" in record else []
        if record.get("features", self._kind) != self._kind:
            changes.append("--data-path had other samples")
        if changes:
            raise UserError(
                f"{self.folder} holds the first rotation of a run with other rows: {'; '.join(changes)}. "
                "Restore the settings, or delete that folder to extract again. With --rows-per-step, the "
                "rows are the same on any number of devices."
            )

    def plan(self, held_out: Numbers, rotation: Numbers, budget: float, settings: dict[str, Any]) -> None:
        """Records the stores that come next before it frees the others, so that a kill strands none."""
        record, stores = _read(self.folder) or _FORMAT.claim(self.folder, {}), {}
        for name, numbers in zip(_STORE_NAMES, (held_out, rotation), strict=True):
            if len(numbers):
                content = np.sort(numbers).astype("<u4").tobytes()
                digest = hashlib.sha256(self._kind.encode() + content).hexdigest()[:12]
                stores[f"{name}-{digest}"] = base64.b64encode(content).decode()
        done = {*record.get("stores", ()), *record.get("freeing", ())} - stores.keys()
        known = {"features": self._kind, "control": self.probe, "skipped": self.skipped}
        planned = {"budget": budget, "settings": settings, "stores": stores, "freeing": sorted(done)}
        _FORMAT.write(self.folder, known | planned)
        self.free()

    def free(self) -> None:
        for name in _read(self.folder).get("freeing", ()):
            remove_store(self.folder / name)

    @cached_property
    def _kind(self) -> str:
        return f"{self.samples.fingerprint} {self.info.boundaries} {self.info.codec.name}"

    def _own(self) -> dict[str, Any]:
        """The record, unless it is of other data."""
        record = _read(self.folder)
        return record if record.get("features") == self._kind else {}


def _has_begun(job: Path) -> bool:
    folder = job / ROTATIONS
    return bool(_stores_in(folder) or (folder.exists() and checkpoints_of(job / TRAINING)))


def _is_stored(staging: Staging) -> bool:
    return all(is_whole(each.features) for each in staging.inputs if each.prepared)


def _stores_in(folder: Path) -> list[Path]:
    """Those whose extraction has begun."""
    found = (path for name in _STORE_NAMES for path in folder.glob(f"{name}-{'?' * 12}"))
    return [path for path in found if (path / files.MANIFEST).exists()]


def _read(folder: Path) -> dict[str, Any]:
    try:
        return _FORMAT.read(folder) if _FORMAT.holds(folder) else {}
    except DamagedFile as error:
        console.warn(f"{error} The rotation is planned again.")
    _FORMAT.write(folder, record := {"stores": {path.name: "" for path in _stores_in(folder)}})
    return record
