"""The names that users' programs and stored data rest on. One may be added, and none may change or go."""

import dataclasses
import json
from pathlib import Path

import pytest
import yaml
from safetensors import safe_open

from jaxdraft import hub
from jaxdraft.api import COMMANDS
from jaxdraft.cli.main import main
from jaxdraft.config.fields import flag
from jaxdraft.storage.inputs import sample_keys
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.storage.store import Store
from tests.support import parity, tiny
from tests.support.gpus import needs_plan_extra
from tests.support.paths import DATA

PINNED = json.loads((DATA / "pinned.json").read_text())
FORMATS = DATA / "formats"


def keys(value, above=""):
    """Each key's path. Keys that are data, such as numbers and digests, are left out."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, above)}
    if not isinstance(value, dict):
        return set()
    named = {key: item for key, item in value.items() if not key.startswith(("turn-", "held-out-"))}
    return {path for key, item in named.items() for path in (above + key, *keys(item, f"{above}{key}/"))}


def keys_in(path: Path):
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            return {*file.keys(), *(file.metadata() or ())}
    if path.suffix == ".jsonl":
        return keys([json.loads(line) for line in path.read_text().splitlines() if line])
    return keys(yaml.safe_load(path.read_text()))


def require(name, found):
    assert set(PINNED[name]) - set(found) == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command):
    fields = dataclasses.fields(COMMANDS[command].settings)
    require(f"{command} flags", [flag(field.name) for field in fields])


def test_fingerprints():
    found = {"target": hub.fingerprint(parity.TARGET)}
    for name, samples in {
        "prepared-2": open_prepared(FORMATS / "prepared-2"),
        "store-2-shared": Store(FORMATS / "store-2-shared"),
        "store-3-int4": Store(FORMATS / "store-3-int4"),
    }.items():
        found |= {name: samples.fingerprint, f"{name} keys": f"{sample_keys(samples).sum():x}"}
    require("fingerprints", [f"{name}: {value}" for name, value in found.items()])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    (prompts := folder / "prompts.txt").write_text("".join(f"{n} is how many?\n" for n in range(24)))
    shared = ["--target", tiny.write_target(folder / "target"), "--total-seq-len", 82, "--ttt-steps", 1]
    shared += ["--max-new-tokens", 8, "--chunk-size", 32]
    run = ["run", *shared, "--data-path", prompts, "--rows-per-step", 1, "--hidden-states-dtype", "int4"]
    for flags in (
        ["--save-path", folder / "whole", "--prompts", prompts],
        ["--save-path", folder / "rotated", "--max-store-gib", 4e-5, "--stop-after", "extract"],
    ):
        assert main([str(part) for part in (*run, *flags)]) == 0
    return folder, shared


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    [
        *(f"whole/{folder}manifest.json" for folder in ("", "prepared/", "features/", "training/")),
        *(f"whole/features/{name}" for name in ("extraction.json", "index.safetensors", "shard-*")),
        *(f"whole/training/{name}" for name in ("config.yaml", "metrics.jsonl", "budget.json")),
        *(f"whole/drafter/{name}" for name in ("config.json", "model.safetensors")),
        *("whole/prepared/shard-*", "whole/evaluation.json", "rotated/turns/manifest.json"),
    ],
)
def test_stored_keys(job, file):
    require(file, keys_in(min(job[0].glob(file))))


@pytest.mark.slow
@needs_plan_extra
def test_the_keys_of_json_results(jaxdraft, job):
    folder, shared = job
    drafter = ["--drafter", folder / "whole" / "drafter", "--baseline", folder / "whole" / "drafter"]
    for name, arguments in {
        "eval --json": ["eval", *shared, *drafter, "--data-path", folder / "whole" / "features"],
        "plan --json": ["plan", *shared, "--samples", 99, "--mean-tokens", 40, "--regenerate"],
        "bst --json": [
            "bst",
            "--base-tokens",
            9,
            "--base-tokens-per-step",
            3,
            "--base-lr",
            1,
            "--tokens",
            99,
        ],
    }.items():
        require(name, keys(json.loads(jaxdraft(*arguments, "--json").out)))
