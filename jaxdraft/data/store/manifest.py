"""A feature store's manifest, and the command in it that finishes or mends the store."""

import json
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxdraft import console, files, hub
from jaxdraft.data.store.checked_files import open_checked
from jaxdraft.data.store.index import INDEX
from jaxdraft.data.store.shards import origin_in
from jaxdraft.data.store.tensor_files import shard_numbers, shard_path
from jaxdraft.errors import DamagedFile, UserError

STORE = files.Format("feature store", version=3)
# A reader that meets damage leaves this file, and the next writer then reads every shard to its end.
DAMAGE_MARK = "damaged"


def holds_store(folder: Path) -> bool:
    """From version 2 on shards say what they are, even if the manifest is lost."""
    with suppress(DamagedFile):
        if (folder / files.MANIFEST).is_file():
            return STORE.holds(folder)
    # Listing a large dump's folder would be slow.
    likely = any(path.is_file() for path in (folder / files.MANIFEST, folder / INDEX, shard_path(folder, 0)))
    return likely and (next(shard_origins(folder), None) is not None or STORE.holds(folder))


def shard_origins(folder: Path) -> Iterator[dict[str, Any]]:
    """The settings that each sound shard was made with."""
    for number in shard_numbers(folder):
        with suppress(DamagedFile):
            yield origin_in(open_checked(shard_path(folder, number)).notes)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / files.MANIFEST
    stored = files.read_json(path)
    # If the seal fits one of our versions, another number is damage and no later format.
    if any(_is_sound(stored | {"version": version}, path) for version in range(2, STORE.version + 1)):
        files.unsealed(stored, path)
    return STORE.read(folder)


def _is_sound(stored: dict[str, Any], path: Path) -> bool:
    with suppress(DamagedFile):
        return bool(files.unsealed(stored, path))
    return False


def claim(folder: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """As `Format.claim`, but a lost manifest is made again from the shards, and the target may have moved."""
    if not holds_store(folder):
        return STORE.claim(folder, identity)
    try:
        manifest = read_manifest(folder)
    except DamagedFile as error:
        origins = Counter(map(json.dumps, shard_origins(folder)))
        if not origins:
            raise
        console.warn(f"{error} It is made again.")
        (folder / DAMAGE_MARK).touch()
        STORE.write(folder, manifest := json.loads(origins.most_common(1)[0][0]))
    recorded, target = manifest.get("target"), identity["target"]
    if isinstance(recorded, str) and target:
        known_as = manifest.get(hub.FINGERPRINT, "")
        if not hub.same_model(hub.locate(recorded, folder, known_as), target, known_as):
            raise UserError(
                f"{folder} was made for {hub.other_model(recorded, target)}. "
                "Name the same model as --target, or choose another --save-path."
            )
        identity = identity | {"target": recorded}
    return STORE.claim(folder, identity)


def mending_command(folder: Path, manifest: dict[str, Any]) -> str:
    """The recorded command, for where the store is now. Its inputs may have moved with it."""
    try:
        words = shlex.split(str(manifest.get("command") or ""))
    except ValueError:
        words = []
    if not words:
        words = ["jaxdraft", "extract", "--target", str(manifest.get("target")), "--data-path", "PREPARED"]
        words += ["--save-path", str(folder)]
    values = {word: place + 1 for place, word in enumerate(words[:-1])}
    if "--save-path" in values:
        before, words[values["--save-path"]] = words[values["--save-path"]], str(folder)
        for place in (values[flag] for flag in ("--target", "--data-path") if flag in values):
            if Path(before).is_absolute() and (path := Path(words[place])).is_absolute():
                beside = (folder / os.path.relpath(path, before)).resolve()
                words[place] = str(
                    beside if os.access(beside, os.F_OK) and not os.access(path, os.F_OK) else path
                )
    return shlex.join(words)
