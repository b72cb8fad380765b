"""`jaxdraft export`."""

from collections.abc import Collection
from pathlib import Path

from jaxdraft import console, files, hub
from jaxdraft.config.commands import ExportSettings
from jaxdraft.config.fields import Custom
from jaxdraft.drafters.engines import OWN_WEIGHTS, STAMP
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.hf import format_of
from jaxdraft.errors import UserError
from jaxdraft.export import save
from jaxdraft.export.load import own_weights
from jaxdraft.export.save import Origin
from jaxdraft.report import card
from jaxdraft.report.card import CARD, Measured
from jaxdraft.runs.folder import RUN
from jaxdraft.train.drafters import OpenedDrafter, open_drafter
from jaxdraft.train.modules import open_module

TORCH_MODULE = "modeling_drafter.py"


def export(settings: ExportSettings, acceptance: Measured | None = None) -> Path:
    """The model card gives `acceptance`, or else what the run's validation found."""
    folder, format = settings.save_path, settings.format
    save.earlier_export(folder)  # Refuses other people's folders before the checkpoint is read.
    drafter, history = _open(settings)
    config, target, weights = drafter.config, drafter.target, drafter.weights
    if hub.same_weights("", target.name, drafter.fingerprint) is False:
        raise UserError(
            f"The drafter was trained for other weights than {target.name} has. Give its own "
            "target as --target, or train it further for this one with --from-pretrained."
        )
    acceptance, own = acceptance or drafter.acceptance, _own_weights(drafter)
    advice = card.advice_for(config, target, lambda: weights, acceptance)
    serving = card.shared_serving(config, target, folder, advice, own)
    named = serving.host.target.name
    described = card.description(config, named, format, history, acceptance, settings.license)
    beside = {CARD: described + card.serving_section(serving, format, advice)}
    if settings.torch_module:
        beside[TORCH_MODULE] = family_of(config).adapter.torch_module(config)
    save.export_drafter(
        *(config, weights, target, folder, format, settings.export_dtype, advice.draft_tokens, beside),
        origin=Origin(drafter.fingerprint or hub.fingerprint(target.name), drafter.samples),
        own_weights=own,
        public=bool(settings.license),
    )
    if not hub.is_hub_name(target.name) and not hub.is_at_hand(target.name):
        console.warn(
            f"the export names the target {target.name}, which is not there. --target gives its path."
        )
    for warning in serving.warnings(format):
        console.warn(warning)
    return folder


def refresh_card(folder: Path, drafter: OpenedDrafter) -> None:
    """Gives the card of this drafter's export the recommendation from new timings, unless it was edited."""
    if not (text := save.unedited(folder, CARD)):
        return
    config, target, stored = drafter.config, drafter.target, files.read_json(folder / hub.CONFIG)
    advice = card.advice_for(config, target, lambda: drafter.weights, None)
    serving = card.shared_serving(config, target, folder, advice, stored.get(STAMP, {}).get(OWN_WEIGHTS, ()))
    section = card.serving_section(serving, format_of(stored), advice)
    files.write_text(folder / CARD, save.sealed(text.partition(card.SERVING)[0] + section))


def _open(settings: ExportSettings) -> tuple[OpenedDrafter, list[str]]:
    """The drafter, and what its card says of where it comes from."""
    source = settings.checkpoint
    if isinstance(source, Custom):
        if settings.step != ExportSettings.step:
            raise UserError("A module has no steps. Give step to load_drafter.")
        drafter = open_module(source.value, settings.target)
        return drafter, [f"Began as {card.drafter_name(source.value.source.name)}, and exported from Python."]
    drafter = open_drafter(source, settings.target, settings.step, settings.target_layer_ids)
    if drafter.run:
        return drafter, list(card.history_of(drafter.run, drafter.step))
    return drafter, [f"Converted from {card.drafter_name(hub.full_name(source))}."]


def _own_weights(drafter: OpenedDrafter) -> Collection[str]:
    """A run from scratch began with the target's, so there is no need to fetch and compare those."""
    manifest = RUN.read(drafter.run) if drafter.run else {}
    own = set(card.trained_weights(manifest))
    if manifest and not manifest["a warm start"]:
        return own
    return own.union(own_weights(drafter.config, drafter.weights, drafter.target.name))
