"""What a job needs of its disk, and in how many rotations it fits."""

import math
from dataclasses import dataclass

from jaxdraft.config.plan import PlanSettings
from jaxdraft.jobs.resolve import RunPlan
from jaxdraft.jobs.sizes import OverBudget, Sizes, is_unmade, may_cut_validation
from jaxdraft.train.memory import GIB

_MARGIN = 1.1  # A rotation's store may pass its limit by a tenth.
_PREPARED_TOKEN_BYTES = 5
# Beside the latest checkpoints: the best, the one being written, and the export, which is smaller than one.
_FURTHER_CHECKPOINTS = 3


@dataclass(frozen=True)
class Footprint:
    store: int  # bytes of all the features that are to be stored
    prepared: int
    checkpoints: int
    limit_gib: float | None  # what --max-store-gib should be; None for a whole store
    turns: int | None  # None if the job cannot be done
    extracted_tokens: int
    least: int  # bytes of the disk on which the job can just be done

    @classmethod
    def of(cls, run: RunPlan[PlanSettings], sizes: Sizes, checkpoint_bytes: int) -> "Footprint":
        assert run.index and run.schedule
        settings, lengths, timetable = run.settings, run.index.lengths, run.schedule.timetable
        held_out, store, tokens = run.schedule.split.validation, sizes.whole.bytes, sizes.whole.tokens
        if settings.online:
            store, tokens = 0, trained_tokens(run) + int(lengths[held_out].sum())
        prepared = _PREPARED_TOKEN_BYTES * int(lengths.sum()) if settings.samples else 0
        checkpoints = (settings.keep_checkpoints + _FURTHER_CHECKPOINTS) * checkpoint_bytes
        others, disk = prepared + checkpoints, (settings.disk_gib or math.inf) * GIB
        asked = settings.max_store_gib or math.inf
        whole = store <= asked * GIB and others + store <= disk
        # `run` does not rotate beside an input that is features already.
        if whole or not store or not all(map(is_unmade, sizes.data.parts)):
            return cls(store, prepared, checkpoints, None, 1 if whole else None, tokens, others + store)
        limit_gib = min(asked, _rounded_down((disk - others) / _MARGIN / GIB))
        largest, kept = sizes.largest_step(timetable), sizes.of(held_out).bytes
        if may_cut_validation(settings.max_validation_tokens, sizes.data):
            kept = sizes.of(held_out[:1]).bytes
            held_out = sizes.held_out(held_out, timetable, limit_gib * GIB)
        least = math.ceil(others + min(store, _MARGIN * (largest + kept) * 1.01))  # A limit has three digits.
        try:
            rotations = [each.size.tokens for each in sizes.rotations(timetable, held_out, limit_gib * GIB)]
        except OverBudget:
            return cls(store, prepared, checkpoints, limit_gib, None, tokens, least)
        tokens = sum(rotations) + sizes.of(held_out).tokens
        return cls(store, prepared, checkpoints, limit_gib, len(rotations), tokens, least)


def trained_tokens(run: RunPlan[PlanSettings]) -> int:
    assert run.schedule
    timetable = run.schedule.timetable
    return int(timetable.rows.tokens[: timetable.step_ends[-1]].sum())


def _rounded_down(value: float) -> float:
    """To three digits."""
    if not 0 < value < math.inf:
        return max(value, 0)
    digits = 2 - math.floor(math.log10(value))
    return round(math.floor(value * 10**digits) / 10**digits, digits)
