"""Naming a model in what people share. This module loads no JAX."""

from pathlib import Path


def public_name(model: str, export: Path | None = None) -> str:
    """A hub name, or a folder's own name; with its parent's, if that is how `export` will find it."""
    path = Path(model)
    if not path.is_absolute():
        return model
    if path.parent.name == "snapshots" and path.parents[1].name.startswith("models--"):  # The hub's cache.
        return path.parents[1].name.removeprefix("models--").replace("--", "/")
    above = export.resolve().parents[:-1] if export else ()
    needs_parent = path.parent not in above and path.parent.parent in above
    return f"./{path.parent.name}/{path.name}" if needs_parent else f"./{path.name}"
