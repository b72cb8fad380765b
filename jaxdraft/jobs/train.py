"""`jaxdraft train`: starts a run, or resumes it.

Packed rows as a Grain data set, for a training loop of the user's own.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import cast

import grain
import jax
import numpy as np

from jaxdraft import files, timing
from jaxdraft.backends.checks import check_features
from jaxdraft.backends.client import Server
from jaxdraft.backends.online import live_features
from jaxdraft.config.training import RowsSettings, TrainSettings
from jaxdraft.data.batches import RowReader
from jaxdraft.data.dataset import FeatureSet, Skips
from jaxdraft.data.packing import pack, seeded, shuffle_rows
from jaxdraft.data.schedule import cut_for_rows, usable_samples
from jaxdraft.data.views import Mix, RotationFeatures
from jaxdraft.devices.hosts import start_devices
from jaxdraft.errors import UserError
from jaxdraft.models.target import read_target_config
from jaxdraft.models.teacher import TargetHead, read_target_head
from jaxdraft.runs import manifest
from jaxdraft.runs.folder import RUN
from jaxdraft.runs.history import repair_manifest
from jaxdraft.sharding import barrier
from jaxdraft.storage.inputs import OpenInputs, no_states, open_features
from jaxdraft.storage.prepared import Prepared
from jaxdraft.train.spec import RunPlan, resolve
from jaxdraft.train.trainer import Session


@timing.job()
@timing.stage("loading")
def train(settings: TrainSettings, greedy: bool = False, data: OpenInputs | None = None) -> Path:
    """`greedy` says that the target wrote every reply greedily, which allows a stricter check.

    `run` opens the `data` itself. If that has the states of only some samples, training ends where they do.
    """
    mesh, skips = start_devices(settings), Skips(settings.max_bad_share)
    target = read_target_config(settings.target)
    with ExitStack() as stack:
        if jax.process_index() == 0:
            stack.enter_context(files.locked(settings.save_path))
            repair_manifest(settings.save_path)
        barrier("manifest mended")
        plan = resolve(settings, target, settings.data_path, settings.save_path, mesh.size, skips, data)
        assert plan.schedule is not None and plan.data is not None
        features, ends = _features(plan, plan.data), read_target_head(settings.target)
        _check(plan, plan.data, features, ends, greedy)
        Session(plan, plan.schedule, mesh, ends, features, skips).train(stack)
    return settings.save_path


def _features(plan: RunPlan[TrainSettings], data: OpenInputs) -> FeatureSet:
    settings, folder = plan.settings, plan.settings.save_path
    for each, part in zip(data.inputs, data.parts, strict=True):
        if isinstance(part, Prepared) and not (settings.online or data.features):
            raise no_states(each.path)
        if settings.online and not isinstance(part, Prepared):
            raise UserError(f"{each.name} holds features, and --online makes them. Leave one of the two out.")
    return data.features or live_features(
        [each.path for each in data.inputs],
        plan.target,
        plan.config.boundaries,
        Server.from_settings(settings, settings.target),
        settings.dtype,
        settings.total_seq_len,
        RUN.read(folder).get(manifest.CONTROL) if RUN.holds(folder) else None,
        settings.attention,
    )


def _check(
    plan: RunPlan[TrainSettings], data: OpenInputs, features: FeatureSet, ends: TargetHead, greedy: bool
) -> None:
    """Each input by itself, since a few samples of all would miss a small one."""
    if isinstance(features, Mix):
        for each, part in zip(data.inputs, features.parts, strict=True):
            check_features(cast(FeatureSet, part), plan.target, ends, greedy, each.name)
    else:
        for stored in features.stores[-1:] if isinstance(features, RotationFeatures) else [features]:
            check_features(stored, plan.target, ends, greedy)


def rows(settings: RowsSettings) -> grain.MapDataset:
    skips, length = Skips(settings.max_bad_share), settings.total_seq_len
    features = open_features(settings.data_path, settings.target_layer_ids, skips)
    pieces = cut_for_rows(features.index, usable_samples(features.index), settings, 0)
    random = seeded(settings.seed)
    plan = shuffle_rows(pack(pieces, np.arange(len(pieces)), length, settings.batch_size, random), 1, random)
    reader = RowReader(features, plan, np.iinfo(np.int32).max, skips)  # No target limits the token ids here.
    return grain.MapDataset.range(len(plan)).map(lambda number: reader.read(number, length)._asdict())
