"""Opening whatever a user names as a drafter: a training run, an export or a hub name."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdraft import files, hub
from jaxdraft.drafters.config import DRAFT_IDS, DrafterConfig, cast_weights
from jaxdraft.drafters.families import family_of
from jaxdraft.errors import UserError
from jaxdraft.export.load import (
    load_outline,
    load_with_target,
    note_new_place,
    origin_of,
    warn_of_other_target,
)
from jaxdraft.hub import CONFIG
from jaxdraft.models.architecture import TargetConfig, as_it_is_now, bundled_target, describe_target
from jaxdraft.report.card import Measured
from jaxdraft.runs.folder import training_folder


@dataclass(frozen=True)
class OpenedDrafter:
    config: DrafterConfig
    weights: Mapping[str, Any]  # on the host, in their stored types
    target: TargetConfig
    acceptance: Measured | None = None  # what a run's validation found at this step
    fingerprint: str = ""  # of the target that it was trained for
    samples: str = ""  # what it was trained and validated on, as `seen_as_text` gives it
    run: Path | None = None
    step: int | None = None

    def module(self) -> nnx.Module:
        """In the widest type among its weights, since a run keeps the frozen ones in the type of its step."""
        dtype = jnp.result_type(*(weight for name, weight in self.weights.items() if name != DRAFT_IDS))
        return family_of(self.config).module(
            self.config, jax.device_put(cast_weights(dict(self.weights), dtype))
        )


def open_drafter(
    source: str | Path,
    target: str | None = None,
    step: str = "auto",
    boundaries: tuple[int, ...] | None = None,
) -> OpenedDrafter:
    """`target` defaults to the one that the source records. `step` is auto, last, best or a number."""
    folder = Path(source).expanduser()
    if _is_run(folder):
        return _open_run(folder, target, step, boundaries)
    if step not in ("auto", "last"):
        raise UserError(f"{source} is not a training run, so it has no step {step}. Leave --step out.")
    return OpenedDrafter(*load_with_target(source, target, boundaries), None, *origin_of(source))


def outline_drafter(
    source: str | Path, target: str, boundaries: tuple[int, ...] | None, vocabulary: bool
) -> OpenedDrafter:
    """With no weights but the draft ids, if the `vocabulary` is wanted and can be read alone."""
    if _is_run(folder := Path(source).expanduser()):
        return _open_run(folder, target, "last", boundaries, [DRAFT_IDS])
    described = bundled_target(target) or describe_target(target)
    return OpenedDrafter(*load_outline(source, described, boundaries, vocabulary), described)


def _is_run(folder: Path) -> bool:
    return (folder / files.MANIFEST).is_file() and not (folder / CONFIG).is_file()


def _open_run(
    folder: Path,
    target: str | None,
    step: str,
    boundaries: tuple[int, ...] | None,
    only: list[str] | None = None,
) -> OpenedDrafter:
    # Orbax is slow to import, and only runs need it.
    from jaxdraft.runs.checkpoint import read_trained
    from jaxdraft.runs.split import seen_as_text

    trained, run = read_trained(folder, step, only), training_folder(folder)
    config, target_config = trained.config, as_it_is_now(trained.target, folder, trained.fingerprint)
    if target is None:
        if hub.same_weights("", target_config.name, trained.fingerprint) is False:
            raise UserError(
                f"{folder} was trained for {hub.other_model(trained.target.name, target_config.name)}. "
                "Give the path of its own target as --target."
            )
        note_new_place(folder, trained.target.name, target_config.name)
    elif hub.full_name(target) != target_config.name:
        target_config = describe_target(target)
        config.require_fit(target_config, str(folder))
    if target is not None:
        warn_of_other_target(folder, trained.target.name, target, trained.fingerprint)
    if boundaries not in (None, config.boundaries):
        raise UserError(
            f"{folder} was trained on boundaries {list(config.boundaries)}, not {list(boundaries or ())}. "
            "Use features of those boundaries, and leave --target-layer-ids out."
        )
    acceptance = Measured.from_validation(trained.validation or {})
    return OpenedDrafter(
        config,
        trained.weights,
        target_config,
        acceptance,
        trained.fingerprint,
        seen_as_text(run),
        run,
        trained.step,
    )
