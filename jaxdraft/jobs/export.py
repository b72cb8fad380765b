"""`jaxdraft export`."""

from collections.abc import Collection
from pathlib import Path

from jaxdraft import console, hub
from jaxdraft.config.commands import ExportSettings
from jaxdraft.drafters.families import family_of
from jaxdraft.errors import UserError
from jaxdraft.export.load import own_weights
from jaxdraft.export.save import Origin, earlier_export, export_drafter
from jaxdraft.report.card import CARD, Measured, model_card, shared_serving, tokens_to_serve, trained_weights
from jaxdraft.runs.folder import RUN
from jaxdraft.train.drafters import OpenedDrafter, open_drafter

TORCH_MODULE = "modeling_drafter.py"


def export(settings: ExportSettings, acceptance: Measured | None = None) -> Path:
    """The model card gives `acceptance`, or else what the run's validation found."""
    folder, format = settings.save_path, settings.format
    earlier_export(folder)  # Refuses other people's folders before the checkpoint is read.
    drafter = open_drafter(settings.checkpoint, settings.target, settings.step, settings.target_layer_ids)
    config, target = drafter.config, drafter.target
    if hub.same_weights("", target.name, drafter.fingerprint) is False:
        raise UserError(
            f"{settings.checkpoint} was trained for other weights than {target.name} has. Give its own "
            "target as --target, or train it further for this one with --from-pretrained."
        )
    acceptance, own = acceptance or drafter.acceptance, _own_weights(drafter)
    draft_tokens = tokens_to_serve(acceptance.num_draft_tokens if acceptance else None)
    serving = shared_serving(config, target, folder, draft_tokens, own)
    beside = {CARD: model_card(config, serving, format, acceptance)}
    if settings.torch_module:
        beside[TORCH_MODULE] = family_of(config).adapter.torch_module(config)
    origin = Origin(drafter.fingerprint or hub.fingerprint(target.name), drafter.samples)
    weights, dtype = drafter.weights, settings.export_dtype
    export_drafter(config, weights, target, folder, format, dtype, draft_tokens, beside, origin, own)
    if not hub.is_hub_name(target.name) and not hub.is_at_hand(target.name):
        console.warn(
            f"the export names the target {target.name}, which is not there. --target gives its path."
        )
    for warning in serving.warnings(format):
        console.warn(warning)
    return folder


def _own_weights(drafter: OpenedDrafter) -> Collection[str]:
    """A run from scratch began with the target's, so there is no need to fetch and compare those."""
    manifest = RUN.read(drafter.run) if drafter.run else {}
    own = set(trained_weights(manifest))
    if manifest and not manifest["a warm start"]:
        return own
    return own.union(own_weights(drafter.config, drafter.weights, drafter.target.name))
