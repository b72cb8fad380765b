"""The manifest of a run: what it is made from, which a later start must match."""

from dataclasses import asdict

import numpy as np

from jaxdraft import files, hub
from jaxdraft.config.recorded import FIXED_SETTINGS
from jaxdraft.config.train import TrainSettings
from jaxdraft.data.example import FeatureSet
from jaxdraft.data.inputs import OpenInputs
from jaxdraft.errors import UserError
from jaxdraft.features.live import LiveFeatures
from jaxdraft.jobs.bst import is_warm_start
from jaxdraft.jobs.resolve import RunPlan
from jaxdraft.models.teacher import TargetEnds
from jaxdraft.runs import identity
from jaxdraft.runs.folder import RUN
from jaxdraft.runs.identity import Manifest
from jaxdraft.train import shortcuts

_MIX = "the mix"


def run_manifest(plan: RunPlan[TrainSettings], ends: TargetEnds, features: FeatureSet) -> Manifest:
    """Raises if the folder holds another run. What format version 1 did not record is taken as it is."""
    assert plan.schedule is not None and plan.data is not None
    settings, split, data = plan.settings, plan.schedule.split, plan.data
    folder, resuming = settings.save_path, RUN.holds(settings.save_path)
    require_same_run(plan, ends)
    sketch = identity.sketch_states(features, split)
    begun = {
        "target": asdict(plan.target),
        hub.FINGERPRINT: hub.fingerprint(plan.target.name),
        identity.INPUTS: identity.describe_inputs(data),
        _MIX: _mix(data),
        "grouping": plan.schedule.grouping._asdict(),
        identity.IDLE_PIECES: resuming,
        **identity.record_split(split, features.index),
        **identity.record_states(sketch, features),
        **shortcuts.record(settings),
    }
    if isinstance(features, LiveFeatures):
        begun[identity.CONTROL] = features.control
    if resuming:
        recorded, names = RUN.read(folder), ", ".join(each.name for each in data.inputs)
        identity.require_same_states(folder, recorded, sketch, features, names)
        begun |= recorded
    else:
        files.require_empty(folder)
    return (
        begun | _fixed_entries(plan, ends) | {"recipe": identity.recipe_of(settings), "version": RUN.version}
    )


def require_same_run(plan: RunPlan[TrainSettings], ends: TargetEnds) -> None:
    """All that can be compared with the run in the folder, if it holds one, without reading any states."""
    assert plan.data is not None
    if not RUN.holds(folder := plan.settings.save_path):
        return
    recorded, fixed = RUN.read(folder), _fixed_entries(plan, ends)
    RUN.claim(folder, {key: value for key, value in fixed.items() if key in recorded})
    files.require_same(folder, recorded.get(_MIX, {"--data-weights": [1.0]}), _mix(plan.data))
    before, now = recorded["target"]["name"], plan.target.name
    if hub.same_weights(before, now, recorded.get(hub.FINGERPRINT, "")) is False:
        raise UserError(
            f"{folder} was started for {hub.other_model(before, now)}. Name the same model as --target, or "
            "choose another --save-path."
        )


def _mix(data: OpenInputs) -> Manifest:
    sizes = [len(part.index.lengths) for part in data.parts]
    weights = [each.weight for each in data.inputs if each.weight is not None]
    return {
        "--data-weights": weights,
        "--val-data-path": f"sets of {sizes[len(weights) :]} samples" if sizes[len(weights) :] else None,
    }


def vocabulary_entry(draft_ids: np.ndarray) -> Manifest:
    return {"the draft vocabulary": identity.digest(np.asarray(draft_ids, np.int64))}


def _fixed_entries(plan: RunPlan[TrainSettings], ends: TargetEnds) -> Manifest:
    assert plan.schedule is not None and plan.data is not None
    settings = plan.settings
    stages, plain = settings.all_stages if settings.stages else (), settings.plain()
    start = identity.describe_weights(plan.pretrained.weights) if plan.pretrained else None
    return {
        "family": plan.config.family,
        "drafter": asdict(plan.config),
        "settings": {name: plain[name] for name in FIXED_SETTINGS},
        "the stages": [[s.start, s.tokens_per_step, s.rows_per_step, s.total_seq_len] for s in stages],
        "a warm start": is_warm_start(settings),
        "the start": {
            "--init": None if start else settings.init,
            "--from-pretrained": start if settings.from_pretrained else None,
            "--continue-from": start if settings.continue_from else None,
        },
        identity.DATA: identity.describe_data(plan.data.samples, plan.schedule.split),
        "the target's output layer": identity.digest(np.asarray(ends.head[:64], np.float32)),
    } | ({} if plan.draft_ids is None else vocabulary_entry(plan.draft_ids))
