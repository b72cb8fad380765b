"""`jaxdraft run --max-store-gib`: extract what fits, train on it, free it, and go on.

The timetable is planned from the prepared data, as for a whole store. A rotation is the next steps of it
whose samples fit, so where rotations end changes nothing in what is trained.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxdraft import console
from jaxdraft.backends import backend_for
from jaxdraft.config.fields import flag
from jaxdraft.config.parse import FIXED_SETTINGS, recorded_settings
from jaxdraft.config.training import TrainSettings
from jaxdraft.data.dataset import Skips
from jaxdraft.data.schedule import DataSchedule, Position
from jaxdraft.data.views import Select
from jaxdraft.errors import UserError
from jaxdraft.jobs.extract import extract, is_whole
from jaxdraft.jobs.train import train
from jaxdraft.models.teacher import read_target_head
from jaxdraft.pipeline.cache import FeatureCache, require_same_states, stores_in
from jaxdraft.pipeline.folders import continue_run
from jaxdraft.pipeline.sizes import Sizes, may_cut_validation, samples_by_step
from jaxdraft.pipeline.stages import Staging
from jaxdraft.pipeline.worker import call_in_worker
from jaxdraft.runs.checkpoint import Unusable
from jaxdraft.runs.folder import ROTATIONS, RUN, TRAINING
from jaxdraft.runs.history import checkpoints_of, repair_manifest
from jaxdraft.storage.inputs import OpenInputs
from jaxdraft.storage.store import as_stored
from jaxdraft.train.memory import GIB
from jaxdraft.train.spec import require_same_run, resolve
from jaxdraft.train.trainer import last_step_to_keep

# With the data and the devices, these decide which samples the first steps have.
_ROW_SETTINGS = (*FIXED_SETTINGS, "rows_per_step", "tokens_per_step", "data_weights")


def as_begun(staging: Staging) -> Staging:
    """Refuses a command that cannot go on with the folder's rotations, before anything is written."""
    settings, folder = staging.settings, staging.settings.save_path / ROTATIONS
    if _has_begun(staging) and not _is_stored(staging):
        if not settings.max_store_gib:
            raise UserError(
                f"{settings.save_path} was started in rotation. Give --max-store-gib again, with any budget, "
                "or choose another --save-path."
            )
        require_same_states(folder, staging.boundaries, settings.hidden_states_dtype)
    if folder.exists() and not settings.max_validation_tokens:  # Earlier releases chose one from the budget.
        most = recorded_settings(settings.save_path).get("max_validation_tokens")
        return replace(staging, settings=replace(settings, max_validation_tokens=most))
    return staging


def _has_begun(staging: Staging) -> bool:
    job = staging.settings.save_path
    return bool(stores_in(job / ROTATIONS) or ((job / ROTATIONS).exists() and checkpoints_of(job / TRAINING)))


def _is_stored(staging: Staging) -> bool:
    return all(is_whole(each.features) for each in staging.inputs if each.prepared)


def rotated_data(staging: Staging) -> OpenInputs | None:
    """The run's samples, if the features that it has to make would pass its budget."""
    settings = staging.settings
    if not settings.max_store_gib or _is_stored(staging):
        return None
    data = staging.numbered(stored=False)
    if not _has_begun(staging) and staging.fits(data):
        return None
    if given := [each.given.name for each in staging.inputs if not each.prepared]:
        raise UserError(
            f"The other inputs need more than --max-store-gib, and turns cannot be mixed with the "
            f"features of {given[0]}. Give the conversations or prepared data that those were made from."
        )
    for each in staging.inputs:
        if each.features.exists():
            console.note(f"{each.features} is not used in rotation, and takes room. You may delete it.")
    return data


def rotate(
    staging: Staging, data: OpenInputs, greedy: bool, show: Callable[[str], None]
) -> TrainSettings | None:
    """Returns the settings of the finished training. Otherwise `show` has said what to do next."""
    settings = staging.settings
    rotations = _Rotations(staging, data, continue_run(staging.training(False), data), greedy)
    backend = backend_for(settings, staging.boundaries)
    by_hand = backend.holds_gpus
    while True:
        moved, finished = (
            call_in_worker(rotations.advance) if backend.needs_free_gpus else rotations.advance()
        )
        if finished:
            return rotations.training
        if by_hand and moved:
            advice = "More features are needed. Start the server like this, and run the same command again:"
            show(backend.with_states_command(advice))
            return None
        rotations.extract()
        if by_hand:
            show("This turn's features are ready. Stop the server, and run the same command to train.")
        if by_hand or settings.stop_after == "extract":
            return None


class _Progress(NamedTuple):
    moved: bool  # to another checkpoint
    finished: bool


@dataclass(frozen=True)
class _Rotations:
    staging: Staging
    data: OpenInputs
    training: TrainSettings
    greedy: bool

    def advance(self) -> _Progress:
        """Trains the steps whose features are at hand, and plans the rotation for those that follow."""
        start = _saved_position(self.training)
        _, at_hand = self._plan(trained=False)
        if not at_hand or self.staging.settings.stop_after == "extract":
            return _Progress(False, False)
        features = self._cache.features()
        train(self.training, self.greedy, replace(self.data, features=features, info=features.info))
        left, _ = self._plan(trained=True)
        return _Progress(_saved_position(self.training) != start, not left)

    def extract(self) -> None:
        staging, cache = self.staging, self._cache
        with backend_for(staging.settings, staging.boundaries) as backend:
            for folder, portion in cache.lacking().items():
                extracting = replace(staging.extracting(staging.inputs[0]), save_path=folder)
                extract(extracting, False, backend, portion, cache.control, self._skips(portion))

    def _skips(self, portion: Select) -> Skips:
        """With all that the job has skipped so far, the samples that have no number included."""
        total, skipped = len(self.staging.opened(False).samples.index.lengths), self._cache.skipped
        own = {n: skipped[number] for n, number in enumerate(portion.numbers.tolist()) if number in skipped}
        bad = total - len(self.data.samples.index.lengths) + len(skipped)
        skips = Skips(self.training.max_bad_share, total - len(portion.numbers), bad - len(own))
        for number, reason in own.items():
            skips.add(portion.place(number), reason, number)
        return skips

    def _plan(self, trained: bool) -> tuple[bool, bool]:
        """Returns whether steps are left, and whether the next one's features are at hand.

        It takes no card's memory, and frees nothing until the command has passed every check.
        """
        cache, budget = self._cache, cast(float, self.staging.settings.max_store_gib) * GIB
        data_schedule, held_out = self._data_schedule(budget)
        steps = samples_by_step(data_schedule)
        needed = np.concatenate([held_out, *steps[:1]])
        at_hand = bool(cache.features().at_hand(needed).all())
        planned = cache.plans_for(needed)
        if not trained and (at_hand or (planned and cache.budget == budget)):
            cache.free()
            return bool(steps), at_hand
        if not planned and not RUN.holds(self.training.save_path):
            cache.require_planned_with(self._row_settings)
        rotation = next(self._sizes.rotations(data_schedule, held_out, budget), None)
        cache.plan(held_out, rotation.samples if rotation else held_out[:0], budget, self._row_settings)
        if rotation:
            done = data_schedule.start.step
            console.log(
                f"The next turn has the steps {done + 1:,} to {done + rotation.steps:,} of "
                f"{data_schedule.last_step:,}."
            )
        return bool(steps), not cache.lacking()

    def _data_schedule(self, budget: float) -> tuple[DataSchedule, np.ndarray]:
        """From the newest checkpoint on, and the samples to validate on."""
        settings, folder = self.training, self.training.save_path
        repair_manifest(folder)
        paths, skips = settings.data_path, Skips(settings.max_bad_share)
        plan = resolve(settings, self.staging.target, paths, folder, jax.device_count(), skips, self.data)
        assert plan.schedule is not None
        held_out = validation = plan.schedule.split.validation
        if RUN.holds(folder):
            require_same_run(plan, read_target_head(settings.target))
        elif may_cut_validation(settings.max_validation_tokens, self.data):
            held_out = self._sizes.held_out(validation, plan.schedule.data_schedule, budget)
        if len(held_out) < len(validation):
            console.note(
                f"--max-store-gib has room for {len(held_out):,} of the {len(validation):,} held-out "
                "samples, so only those are validated on."
            )
        return plan.schedule.from_position(plan.settings, _saved_position(settings)), held_out

    @property
    def _row_settings(self) -> dict[str, Any]:
        plain = self.training.plain()
        flags = {flag(name): plain[name] for name in _ROW_SETTINGS}
        return flags | {"the number of devices": jax.device_count()}

    @property
    def _sizes(self) -> Sizes:
        return Sizes(self.data, self.staging.target, self.staging.settings.hidden_states_dtype)

    @property
    def _cache(self) -> FeatureCache:
        settings = self.staging.settings
        info = as_stored(self.data.info, settings.hidden_states_dtype)
        return FeatureCache(settings.save_path / ROTATIONS, self.data.samples, info)


def _saved_position(settings: TrainSettings) -> Position:
    last = last_step_to_keep(settings)
    for checkpoint in reversed(checkpoints_of(settings.save_path)):
        with suppress(Unusable):
            if checkpoint.step <= last:
                return checkpoint.position
    return Position()
