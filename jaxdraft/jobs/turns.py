"""`jaxdraft run --max-store-gib`: extract what fits, train on it, free it, and go on.

The timetable is planned from the prepared data, as for a whole store. A turn is the next steps of it whose
samples fit, so where turns end changes nothing in what is trained.
"""

import dataclasses
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import jax
import numpy as np

from jaxdraft import console
from jaxdraft.config.recorded import recorded_settings
from jaxdraft.config.train import VALIDATION_TOKENS, TrainSettings
from jaxdraft.config.turns import HELD_OUT_SHARE
from jaxdraft.data.counts import Counted
from jaxdraft.data.example import FeatureInfo, SampleSet
from jaxdraft.data.skips import Skips
from jaxdraft.data.store.features import Storage, as_stored, store_bytes
from jaxdraft.data.store.sizes import running_sizes, size_in_store
from jaxdraft.data.timetable import Position, Timetable
from jaxdraft.errors import UserError
from jaxdraft.features.server.launch import with_states_command
from jaxdraft.features.source import source_info
from jaxdraft.jobs.apart import call_apart, pickled
from jaxdraft.jobs.extract import extract
from jaxdraft.jobs.extracted import is_whole
from jaxdraft.jobs.inputs import Staging
from jaxdraft.jobs.resolve import resolve
from jaxdraft.jobs.serving import server_on_demand
from jaxdraft.jobs.shelf import Shelf
from jaxdraft.jobs.train import train
from jaxdraft.runs import identity
from jaxdraft.runs.checkpoint import Unusable
from jaxdraft.runs.folder import RUN, TRAINING, TURNS
from jaxdraft.runs.history import checkpoints_of, mend_manifest
from jaxdraft.train.memory import GIB


def needs_turns(staging: Staging) -> bool:
    """Whether the features that this run has to make would pass its budget."""
    settings, made = staging.settings, [each for each in staging.inputs if each.prepared]
    if not settings.max_store_gib or all(is_whole(each.features) for each in made):
        return False
    if not ((settings.save_path / TURNS).exists() and RUN.holds(settings.save_path / TRAINING)):
        parts = zip(staging.inputs, staging.opened(stored=False).parts, strict=True)
        sizes = (_bytes(staging, part) for each, part in parts if each.prepared)
        if sum(sizes) <= settings.max_store_gib * GIB:
            return False
    if given := [each.given.name for each in staging.inputs if not each.prepared]:
        raise UserError(
            f"The other inputs need more than --max-store-gib, and turns cannot be mixed with the features "
            f"of {given[0]}. Give the conversations or prepared data that those were made from."
        )
    for each in made:
        if each.features.exists():
            console.warn(
                f"{each.features} is not used in turns, and takes room beside them. You may delete it."
            )
    return True


def with_room_to_validate(staging: Staging) -> Staging:
    """A run that has begun keeps its held-out samples, whatever its budget is now."""
    settings = staging.settings
    assert settings.max_store_gib
    a_token = store_bytes(_info(staging), 1_000_000, 1_000_000, settings.hidden_states_dtype) / 1_000_000
    fitting = max(int(HELD_OUT_SHARE * settings.max_store_gib * GIB / a_token), 1)
    most = recorded_settings(settings.save_path).get(
        "max_validation_tokens", fitting if fitting < VALIDATION_TOKENS else None
    )
    capped = dataclasses.replace(settings, max_validation_tokens=settings.max_validation_tokens or most)
    return dataclasses.replace(staging, settings=capped)


@dataclass(frozen=True)
class Turns:
    staging: Staging
    training: TrainSettings
    greedy: bool

    def take(self, show: Callable[[str], None]) -> bool:
        """Returns whether training has ended. Otherwise `show` has said what to do next."""
        settings, shelf = self.staging.settings, self._shelf()
        by_hand = bool(settings.vllm_endpoint and not settings.server_command)
        if settings.server_command:
            pickled(self._train)
        call = call_apart if settings.server_command else lambda function: function()
        shelf.free()
        if not shelf.is_ready:
            call(self._plan_next)
        while True:
            if not shelf.is_ready:
                self._extract(shelf)
                if by_hand:
                    show(
                        "This turn's features are ready. Stop the server, and run the same command to train."
                    )
                    return False
            if settings.stop_after == "extract":
                return False
            if not call(self._train):
                return True
            if by_hand and not shelf.is_ready:
                advice = "This turn is trained. Start the server like this, and run the same command again:"
                show(with_states_command(advice, self.staging.target, self.staging.boundaries))
                return False

    def _extract(self, shelf: Shelf) -> None:
        staging = self.staging
        with server_on_demand(staging.settings, staging.taps) as start_server:
            for folder, portion in shelf.portions().items():
                if not is_whole(folder):
                    extracting = dataclasses.replace(staging.extracting(staging.inputs[0]), save_path=folder)
                    extract(extracting, False, start_server, portion, shelf.control)

    def _train(self) -> bool:
        """Returns whether steps are left. `train` has saved its last step by the time that it returns."""
        train(self.training, self.greedy, self.staging.names(stored=False), self._shelf().features())
        return self._plan_next()

    def _plan_next(self) -> bool:
        """From the newest checkpoint. It takes no card's memory."""
        settings, shelf = self.training, self._shelf()
        folder, skips = settings.save_path, Skips(settings.max_bad_share)
        mend_manifest(folder)
        plan = resolve(settings, self.staging.target, settings.data_path, folder, jax.device_count(), skips)
        assert plan.schedule is not None
        split = plan.schedule.split
        if RUN.holds(folder):
            RUN.claim(folder, {identity.DATA: identity.describe_data(shelf.samples, split)})
        timetable = plan.schedule.from_position(plan.settings, _saved_position(folder))
        steps, samples = self._fitting(shelf.samples, timetable, split.validation)
        shelf.plan(split.validation, samples)
        if steps:
            first = timetable.start.step + 1
            console.log(
                f"The next turn has the steps {first:,} to {first + steps - 1:,} of {timetable.last_step:,}."
            )
        return steps > 0

    def _fitting(
        self, whole: SampleSet, timetable: Timetable, held_out: np.ndarray
    ) -> tuple[int, np.ndarray]:
        """How many of the next steps fit beside the held-out samples, and the samples that they add."""
        if not len(timetable.step_ends):
            return 0, np.zeros(0, int)
        staging, rows = self.staging, timetable.rows
        budget = cast(float, staging.settings.max_store_gib) * GIB
        bounds = rows.bounds[[timetable.start.row, *timetable.step_ends]]
        used = rows.pieces.sample[rows.order[bounds[0] : bounds[-1]]]
        firsts = np.sort(np.unique(used, return_index=True)[1])
        firsts = firsts[~np.isin(used[firsts], held_out)]
        needed = firsts.searchsorted(bounds[1:] - bounds[0])  # samples, up to and with each step

        kept = _bytes(staging, whole, held_out.tolist())
        sizes = running_sizes(_info(staging), whole, *_storing(staging), used[firsts].tolist())
        fitting = sum(1 for _ in itertools.takewhile(lambda size: kept + size.bytes <= budget, sizes)) - 1
        steps = int(needed.searchsorted(fitting, side="right"))
        if not steps:
            step = _bytes(staging, whole, used[firsts[: needed[0]]].tolist())
            raise UserError(
                f"--max-store-gib allows {console.format_bytes(budget)}, and the rows of step "
                f"{timetable.start.step + 1:,} need {console.format_bytes(step)}, beside "
                f"{console.format_bytes(kept)} for the validation samples. Allow more, or lower the batch, "
                "--total-seq-len or --max-validation-tokens."
            )
        return steps, used[firsts[: needed[steps - 1]]]

    def _shelf(self) -> Shelf:
        staging = self.staging
        samples = staging.opened(stored=False).samples
        parts = cast(Counted, samples).fingerprint, staging.boundaries, staging.settings.hidden_states_dtype
        return Shelf(staging.settings.save_path / TURNS, samples, _info(staging), " ".join(map(str, parts)))


def _saved_position(run: Path) -> Position:
    for checkpoint in reversed(checkpoints_of(run)):
        with suppress(Unusable):
            return checkpoint.position
    return Position()


def _info(staging: Staging) -> FeatureInfo:
    return as_stored(source_info(staging.target, staging.boundaries), staging.settings.hidden_states_dtype)


def _bytes(staging: Staging, samples: SampleSet, numbers: list[int] | None = None) -> int:
    return size_in_store(_info(staging), samples, *_storing(staging), numbers).bytes


def _storing(staging: Staging) -> tuple[Storage, bool]:
    """The storage, and whether last states take room of their own."""
    return staging.settings.hidden_states_dtype, staging.target.num_layers not in staging.boundaries
