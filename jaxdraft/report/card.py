"""The model card of an export: what the drafter is, how to serve it, and what it reached."""

import html
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from jaxdraft import console, hub
from jaxdraft.drafters.config import LM_HEAD, DrafterConfig
from jaxdraft.drafters.engines import ExportFormat, Serving
from jaxdraft.drafters.families import family_of, serving_of
from jaxdraft.export.save import public_name
from jaxdraft.models.architecture import TargetConfig

CARD = "README.md"
FOLDERS = "In these commands, a name that starts with ./ stands for that folder's path."

_USUAL_DRAFT_TOKENS = 3
_MARKUP = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])")  # Within a word, _ is plain.


@dataclass(frozen=True)
class Measured:
    """An acceptance length, as the card states it."""

    length: float
    num_draft_tokens: int
    method: str  # how it was measured, as a sentence

    @classmethod
    def from_validation(cls, validation: dict[str, Any]) -> Self | None:
        if "acceptance_length" not in validation:
            return None
        method = (
            "Predicted from the stored features of held-out samples: the target's own greedy replies."
            if validation["exact"]
            else "An estimate from the stored features of held-out samples. They are not the target's own "
            "greedy replies, so an engine's figure will differ."
        )
        return cls(validation["acceptance_length"], validation["num_draft_tokens"], method)


def tokens_to_serve(measured: int | None) -> int:
    """As many as were measured, so that the figure holds. A block drafter's family serves its whole block."""
    return measured or _USUAL_DRAFT_TOKENS


def trained_weights(manifest: dict[str, Any]) -> list[str]:
    return [LM_HEAD] if manifest.get("settings", {}).get("train_lm_head") else []


def shared_serving(
    config: DrafterConfig, target: TargetConfig, export: Path, draft_tokens: int, own_weights: Collection[str]
) -> Serving:
    """For a page that people share, so its commands name folders without their paths."""
    named = replace(target, name=public_name(target.name))
    return serving_of(config, named, public_name(str(export.resolve())), draft_tokens, own_weights)


def model_card(
    config: DrafterConfig, serving: Serving, format: ExportFormat, acceptance: Measured | None
) -> str:
    target = serving.host.target.name
    base_model = f"base_model: {json.dumps(target)}\n" if hub.is_hub_name(target) else ""
    table = [
        f"| Format | {format} |",
        "| --- | --- |",
        *(f"| {name} | {_text(value)} |" for name, value in config.facts().items()),
    ]
    blocks = [
        f"---\n{base_model}tags: [{config.family}, speculative-decoding, jaxdraft]\n---",
        f"# {family_of(config).title} drafter for {_text(target.removeprefix('./'))}",
        "\n".join(table),
        "## Acceptance",
        f"Acceptance length **{acceptance.length:.2f}** with {acceptance.num_draft_tokens} draft tokens. "
        f"{_text(acceptance.method)}"
        if acceptance
        else "Not measured. `jaxdraft eval` measures it.",
        "## Serving",
        FOLDERS if serving.commands(format) else "",
        *(f"{engine}:\n\n```sh\n{command}\n```" for engine, command in serving.commands(format).items()),
        *serving.remarks(format),
        "\n".join(f"- {warning}" for warning in serving.warnings(format)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _text(words: str) -> str:
    """For the middle of a line of Markdown."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", console.printable(words)), quote=False)
