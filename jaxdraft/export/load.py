"""Loading a drafter that jaxdraft, speculators, SpecForge or the code of a family's authors wrote."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from jaxdraft import console, files, hub
from jaxdraft.config.fields import Unconfirmed
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, LM_HEAD, DrafterConfig, HostWeights
from jaxdraft.drafters.engines import SHARED_WEIGHTS, STAMP
from jaxdraft.drafters.families import family_in_config, family_of
from jaxdraft.drafters.hf import drafter_json, require_recorded
from jaxdraft.errors import UserError
from jaxdraft.export import save
from jaxdraft.export.headers import read_headers
from jaxdraft.hub import CONFIG, WEIGHTS
from jaxdraft.models.architecture import TargetConfig, describe_target
from jaxdraft.models.target import read_stored_head
from jaxdraft.storage import torch_files


def load_drafter(
    source: str | Path, target: str | Path | None = None, boundaries: tuple[int, ...] | None = None
) -> tuple[DrafterConfig, HostWeights]:
    """Reads a folder or a hub name. The weights keep their stored type, and take our names and layout.

    `target` defaults to the one that the drafter records. `boundaries` are needed only where its layer ids
    are absent or ambiguous; they may not contradict it.
    """
    return load_with_target(source, target, boundaries)[:2]


def load_with_target(
    source: str | Path, target: str | Path | None, boundaries: tuple[int, ...] | None
) -> tuple[DrafterConfig, HostWeights, TargetConfig]:
    stored = hub.read_config(source)
    exported = _config_before_change(source, stored)
    known_as = origin_of(source).fingerprint
    recorded = save.find_target(stored, Path(source).expanduser(), known_as)
    target_config = describe_target(str(target)) if target else _own_target(source, recorded, known_as)
    if recorded and not target:
        note_new_place(source, save.recorded_names(stored)[0], recorded)
    config = _read_config(source, stored, target_config, boundaries)
    if exported and STAMP in stored:
        _require_same(config, _read_config(source, exported, target_config, boundaries), source)
    warn_of_other_target(source, recorded, target_config.name, known_as)
    tensors = _stored_tensors(source)
    weights = family_of(config).adapter.from_hf(config, stored, tensors, source)
    if bad := [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]:
        raise UserError(f"{source} holds NaN or infinity in {bad[0]}. Use another checkpoint.")
    for name in [] if STAMP in stored else own_weights(config, weights, target_config.name):
        console.warn(
            f"The {SHARED_WEIGHTS[name]} in {source} is not that of {target_config.name}. Either it is "
            "another target's drafter, or it trained its own, and then only vLLM can serve it."
        )
    if EMBEDDING not in weights or LM_HEAD not in weights:
        head = read_stored_head(target_config.name)
        weights = {EMBEDDING: head.embedding, LM_HEAD: head.head[weights[DRAFT_IDS]].T} | weights
    return config, weights, target_config


def load_outline(
    source: str | Path, target: TargetConfig, boundaries: tuple[int, ...] | None, vocabulary: bool
) -> tuple[DrafterConfig, HostWeights]:
    """Checks a drafter by its config and its headers. Of its weights it gives at most the `vocabulary`."""
    stored = hub.read_config(source)
    config = _read_config(source, stored, target, boundaries)
    if (tensors := read_headers(source, ("d2t", "t2d") if vocabulary else ())) is None:
        console.note(f"No safetensors of {source} are at hand, so only its {CONFIG} is checked.")
        return config, {}
    if not vocabulary and "t2d" in tensors:  # A mask of zeros would mark no token.
        tensors["t2d"] = np.arange(config.vocab_size) < config.draft_vocab_size
    weights = family_of(config).adapter.from_hf(config, stored, tensors, source)
    return config, {DRAFT_IDS: weights[DRAFT_IDS]} if vocabulary else {}


def origin_of(source: str | Path) -> save.Origin:
    """Another trainer's drafter records none."""
    weights = hub.fetch(source, WEIGHTS) if STAMP in hub.read_config(source) else None
    return save.Metadata(weights).origin if weights else save.Origin()


def note_new_place(source: str | Path, recorded: str, found: str) -> None:
    if Path(recorded).is_absolute() and found != recorded:
        console.note(f"{source} records the target {recorded}, which is gone. Taking {found} for it.")


def warn_of_other_target(source: str | Path, recorded: str | None, given: str, known_as: str = "") -> None:
    """Not an error: people measure a drafter on a fine-tuned target, and train it further for that."""
    if recorded and not hub.same_model(recorded, given, known_as):
        console.warn(f"{source} was trained for {recorded}. It may draft badly if {given} is another model.")


def own_weights(config: DrafterConfig, weights: Mapping[str, Any], target: str) -> list[str]:
    """Of the weights that an engine may take from the target, those that are not the target's."""
    if not (held := [name for name in family_of(config).shared_weights(config) if name in weights]):
        return []
    try:
        head = read_stored_head(target)
    except UserError:
        return []  # A whole drafter can be converted with only its target's config at hand.
    theirs = {EMBEDDING: head.embedding, LM_HEAD: head.head.T}
    return [name for name in held if _differ(weights[name], theirs[name])]


def _read_config(
    source: str | Path, stored: dict[str, Any], target: TargetConfig, boundaries: tuple[int, ...] | None
) -> DrafterConfig:
    chosen, name = None if isinstance(boundaries, Unconfirmed) else boundaries, f"{source}/{CONFIG}"
    config = family_in_config(stored).adapter.read_config(drafter_json(stored, name), target, chosen)
    require_recorded(boundaries or config.boundaries, [config.boundaries], name)
    return config


def _own_target(source: str | Path, recorded: str | None, known_as: str) -> TargetConfig:
    if recorded is None:
        raise UserError(f"{source} does not record its target. Give it as --target.")
    if hub.same_weights("", recorded, known_as) is False:
        raise UserError(
            f"{source}/{WEIGHTS} was made for other weights than {recorded} has now. Give its own --target."
        )
    try:
        return describe_target(recorded)
    except UserError as error:
        raise UserError(
            f"{source} records the target {recorded}. Give its path as --target: {error}"
        ) from error


def _config_before_change(source: str | Path, stored: dict[str, Any]) -> dict[str, Any] | None:
    if STAMP not in stored and not Path(source).expanduser().is_dir():
        return None  # Looking could download a whole model.
    weights, config = hub.fetch(source, WEIGHTS), hub.fetch(source, CONFIG)
    return save.Metadata(weights).config_before_change(config) if weights and config else None


def _require_same(config: DrafterConfig, exported: DrafterConfig, source: str | Path) -> None:
    """People edit a config on purpose, so only a change in what the drafter computes is an error."""
    if changes := files.differences(asdict(exported), asdict(config)):
        raise UserError(
            f"{source}/{CONFIG} describes another drafter than was exported: {'; '.join(changes)}. Export "
            f'it again. If the change is meant, remove the key "{STAMP}" from that file, and give --target.'
        )


def _stored_tensors(source: str | Path) -> HostWeights:
    if path := hub.fetch(source, WEIGHTS):
        tensors = hub.read_tensors(source, hub.tensor_names(source))
        save.Metadata(path).require_unchanged(tensors)
        return tensors
    if hub.fetch(source, f"{WEIGHTS}.index.json") or not (path := hub.fetch(source, "pytorch_model.bin")):
        return hub.read_tensors(source, hub.tensor_names(source))
    saved = torch_files.load(path)
    if not isinstance(saved, dict) or not all(
        isinstance(name, str) and isinstance(tensor, np.ndarray) for name, tensor in saved.items()
    ):
        raise UserError(f"{path} must hold a model's state_dict: names with their tensors, and nothing else.")
    return saved


def _differ(own: np.ndarray, expected: np.ndarray) -> bool:
    if own.shape != expected.shape:
        return False
    own, expected = (table[:: len(table) // 1024 + 1].astype(np.float32) for table in (own, expected))
    return not np.allclose(own, expected, rtol=2**-7, atol=1e-5)  # Either may have been rounded to bfloat16.
