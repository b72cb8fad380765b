"""People share an export, so it names a local target without its path, which this machine remembers."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxdraft import files, hub
from jaxdraft.drafters.serving import STAMP


def public_name(model: str, export: Path | None = None) -> str:
    """A hub name, or a folder's own name; with its parent's, if that is how `export` will find it."""
    path = Path(model)
    if not path.is_absolute():
        return model
    if path.parent.name == "snapshots" and path.parents[1].name.startswith("models--"):  # The hub's cache.
        return path.parents[1].name.removeprefix("models--").replace("--", "/")
    above = export.resolve().parents[:-1] if export else ()
    nephew = path.parent not in above and path.parent.parent in above
    return f"./{path.parent.name}/{path.name}" if nephew else f"./{path.name}"


def name_in_stamp(model: str, export: Path) -> dict[str, str]:
    if not Path(model).is_absolute():
        return {"target": model}
    key = hashlib.sha256(os.fsencode(model)).hexdigest()[:16]
    with suppress(OSError), files.atomic(_note(key)) as partial:
        partial.write_bytes(os.fsencode(model))
    return {"target": public_name(model, export), "target_key": key}


def recorded_names(stored: dict[str, Any]) -> list[str]:
    """Of the target in any drafter's config.json, the most exact first."""
    places = [(STAMP, "target"), ("speculators_config", "verifier", "name_or_path")]
    names = [_text_at(stored, place) for place in places]
    with suppress(OSError, ValueError):
        names.insert(0, os.fsdecode(_note(_text_at(stored, (STAMP, "target_key"))).read_bytes()))
    return [name for name in names if name]


def find_target(stored: dict[str, Any], export: Path, fingerprint: str) -> str | None:
    found = [hub.locate(name, export, fingerprint) for name in recorded_names(stored)]
    return next((name for name in found if hub.is_at_hand(name)), found[0] if found else None)


def _text_at(value: Any, keys: tuple[str, ...]) -> str:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""


def _note(key: str) -> Path:
    return files.cache_folder() / "targets" / Path(key).name
