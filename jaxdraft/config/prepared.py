"""The settings that a command takes from prepared data that it goes on with.

Releases change defaults and bundled configs, and stored replies cannot follow them.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxdraft import console, files
from jaxdraft.config.declare import flag
from jaxdraft.config.sampling import GREEDY
from jaxdraft.errors import DamagedFile

_EARLIER_LENGTH = {"max_new_tokens": 512}
_SIZES = ("max_samples", "max_new_tokens")


def with_prepared(stored: dict[str, Any], given: dict[str, Any], bundled: bool) -> dict[str, Any]:
    """`stored`, a config file's values, with what the data was begun with in place of a newer default."""
    values = stored | given
    record = _record(values.get("save_path")) or _record(values.get("continue_from"))
    sizes = {name: record[name] for name in _SIZES if bundled and name in stored and name in record}
    if bundled and "data_path" in given:  # The config's count is of its own data, and would cut the user's.
        stored = {name: value for name, value in stored.items() if name != "max_samples"}
    defaults = _EARLIER_LENGTH | ({} if values.get("generation_config") else vars(GREEDY))
    earlier = {name: value for name, value in defaults.items() if record and record.get(name, value) == value}
    kept = earlier | stored | sizes
    for name in _SIZES:
        if name not in given and kept.get(name) not in (None, stored.get(name)):
            console.note(f"The data was begun with {flag(name)} {kept[name]}, and keeps it.")
    return kept


def _record(folder: object) -> dict[str, Any]:
    """Of a prepared folder, or of a run's first. A start that stored no shard binds the user to nothing."""
    if isinstance(folder, str | Path):
        for path in (Path(folder).expanduser() / name for name in ("", "prepared")):
            with suppress(DamagedFile):
                found = files.read_json(path / files.MANIFEST)
                if "max_new_tokens" in found and any(path.glob("shard-*")):
                    return found
    return {}
