"""The drafter that a fine-tune begins as, and what the run's settings make of it."""

import dataclasses
from typing import TypeVar

import numpy as np

from jaxdraft.config.commands import PlanSettings
from jaxdraft.config.training import RecipeSettings
from jaxdraft.drafters.config import DRAFT_IDS, DrafterConfig
from jaxdraft.drafters.families import config_in_manifest, drafter_from, family_of
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.runs.folder import RUN, training_folder
from jaxdraft.runs.manifest import Manifest
from jaxdraft.storage.vocabulary import read_draft_ids
from jaxdraft.train.drafters import OpenedDrafter, open_drafter, outline_drafter

Recipe = TypeVar("Recipe", bound=RecipeSettings)


def open_pretrained(settings: RecipeSettings) -> OpenedDrafter | None:
    """`plan` needs no weights, and the vocabulary only to say how much of its data that covers."""
    if (source := settings.from_pretrained or settings.continue_from) is None:
        return None
    if isinstance(settings, PlanSettings):
        return outline_drafter(source, settings.target, _layer_ids(settings), bool(settings.data_path))
    return open_drafter(source, settings.target, boundaries=_layer_ids(settings))


def asked_boundaries(settings: RecipeSettings, pretrained: OpenedDrafter | None) -> tuple[int, ...] | None:
    return pretrained.config.boundaries if pretrained else settings.target_layer_ids


def adapted(
    settings: RecipeSettings, start: OpenedDrafter, target: TargetConfig
) -> tuple[DrafterConfig, np.ndarray | None]:
    """The run's drafter, and its draft ids unless a count is to extend them."""
    source, own = str(settings.from_pretrained or settings.continue_from), start.weights.get(DRAFT_IDS)
    if (given := given_draft_ids(settings, target)) is not None:
        if own is not None and not np.isin(own, given).all():
            path = settings.d2t_path or settings.t2d_path
            raise UserError(f"{path} lacks tokens of the vocabulary of {source}. Leave it out.")
        settings = dataclasses.replace(settings, draft_vocab_size=len(given))
    config = drafter_from(settings, start.config, target, source)
    before, now = (family_of(each).weight_shapes(each) for each in (start.config, config))
    if settings.continue_from and before != now:
        raise UserError(
            f"These settings add weights to {source}, so its optimizer's state would not fit. Give it as "
            "--from-pretrained, in place of --continue-from."
        )
    return config, own if config.draft_vocab_size == start.config.draft_vocab_size else given


def given_draft_ids(settings: RecipeSettings, target: TargetConfig) -> np.ndarray | None:
    if not (path := settings.d2t_path or settings.t2d_path):
        return None
    given = read_draft_ids(settings.d2t_path, settings.t2d_path, target.vocab_size)
    if settings.draft_vocab_size and (size := min(settings.draft_vocab_size, target.vocab_size)) != len(
        given
    ):
        raise UserError(f"{path} has {len(given):,} draft tokens, and --draft-vocab-size is {size:,}.")
    return given


def with_output_layer(settings: Recipe, recorded: Manifest | None, extends: bool = False) -> Recipe:
    """Unless a flag decides, it learns if it gets new tokens, or did in the run that goes on."""
    if settings.train_lm_head is not None:
        return settings
    if settings.continue_from:
        recorded = recorded or RUN.read(training_folder(settings.continue_from))
    learns = recorded["settings"]["train_lm_head"] if recorded else extends
    return dataclasses.replace(settings, train_lm_head=learns)


def _layer_ids(settings: RecipeSettings) -> tuple[int, ...] | None:
    """A run that has begun has decided what a foreign drafter's layer ids mean."""
    chosen, folder = settings.target_layer_ids, getattr(settings, "save_path", None)
    if not folder or not RUN.holds(run := training_folder(folder)):
        return chosen
    own = config_in_manifest(RUN.read(run)).boundaries
    return own if chosen in (None, own) else chosen
