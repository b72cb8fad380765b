"""`jaxdraft train`."""

import numpy as np

from jaxdraft import console
from jaxdraft.cli.drafters import OpenedDrafter
from jaxdraft.cli.inputs import boundaries_of, open_pretrained, open_stored_features
from jaxdraft.config.head import DEFAULT_DRAFT_VOCAB_SIZE
from jaxdraft.config.train import TrainSettings
from jaxdraft.data import vocabulary
from jaxdraft.data.example import FeatureSet
from jaxdraft.data.skips import Skips
from jaxdraft.errors import UserError
from jaxdraft.features.checks import check_features
from jaxdraft.features.live import live_features
from jaxdraft.features.server import Server
from jaxdraft.interop.engines import serving_warnings
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.drafter import DRAFT_IDS
from jaxdraft.models.target import read_target_config
from jaxdraft.models.teacher import read_target_ends
from jaxdraft.train.head import new_config, new_weights
from jaxdraft.train.hosts import start_devices
from jaxdraft.train.session import Session
from jaxdraft.train.timetable import split_samples


def main(settings: TrainSettings) -> None:
    train(settings)
    print(settings.save_path)


def train(settings: TrainSettings, greedy: bool = False) -> None:
    """`greedy` says that the target wrote every reply greedily, which allows a stricter check."""
    mesh, skips = start_devices(settings), Skips(settings.max_bad_share)
    target = read_target_config(settings.target)
    pretrained = open_pretrained(settings)
    features = _open_features(settings, target, pretrained, skips)
    boundaries = boundaries_of(features, target, settings.data_path)
    split = split_samples(features.index, settings.train_data_ratio, settings.seed)
    ends = read_target_ends(settings.target)
    check_features(features, target, ends, greedy)
    draft_ids = _draft_ids(settings, target, pretrained, features, split.training)
    if pretrained:
        config, weights = pretrained.config, dict(pretrained.weights)
    else:
        config = new_config(settings, target, boundaries, len(draft_ids))
        weights = new_weights(config, ends, draft_ids, settings.seed)
    for warning in serving_warnings(config, target):
        console.warn(warning)
    Session(settings, mesh, target, ends, features, split, skips, config, weights).train()


def _open_features(
    settings: TrainSettings, target: TargetConfig, pretrained: OpenedDrafter | None, skips: Skips
) -> FeatureSet:
    boundaries = pretrained.config.boundaries if pretrained else settings.target_layer_ids
    if not settings.online:
        return open_stored_features(settings.data_path, boundaries, skips)
    server = Server.from_settings(settings, settings.target)
    return live_features(settings.data_path, target, boundaries, server, settings.dtype)


def _draft_ids(
    settings: TrainSettings,
    target: TargetConfig,
    pretrained: OpenedDrafter | None,
    features: FeatureSet,
    samples: np.ndarray,
) -> np.ndarray:
    """A pretrained drafter's own map, or the given one, or the one beside a dump, or else a count."""
    size = settings.draft_vocab_size and min(settings.draft_vocab_size, target.vocab_size)
    given = None
    if path := settings.d2t_path or settings.t2d_path:
        given = vocabulary.read_draft_ids(settings.d2t_path, settings.t2d_path, target.vocab_size)
        if size not in (None, len(given)):
            raise UserError(f"{path} has {len(given):,} draft tokens, and --draft-vocab-size is {size:,}.")
    if pretrained:
        if given is not None and not np.array_equal(given, pretrained.weights[DRAFT_IDS]):
            raise UserError(f"{path} is not the vocabulary of the pretrained drafter. Leave it out.")
        return pretrained.weights[DRAFT_IDS]
    if given is None:
        given = vocabulary.stored_draft_ids(settings.data_path, target.vocab_size, size)
    if given is None:
        return vocabulary.count_draft_ids(
            features, samples, target.vocab_size, size or DEFAULT_DRAFT_VOCAB_SIZE
        )
    return given
