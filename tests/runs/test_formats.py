"""Runs that a release wrote must open in every later one."""

import json
import shutil

import pytest

from jaxdraft import files
from jaxdraft.export.load import load_drafter
from tests.support.paths import DATA
from tests.support.training import steps

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_the_data_folder(monkeypatch):
    monkeypatch.chdir(DATA)


@pytest.mark.parametrize(
    "optimizer", [pytest.param("adamw", marks=SLOW), "muon", pytest.param("scion", marks=SLOW)]
)
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_exports_and_resumes(jaxdraft, tmp_path, version, optimizer):
    run = shutil.copytree(f"formats/run-{version}-{optimizer}", tmp_path / "run")
    jaxdraft("export", "--checkpoint", run, "--save-path", tmp_path / "drafter")
    assert load_drafter(tmp_path / "drafter")[1]["lm_head.kernel"].shape == (40, 16)
    printed = jaxdraft("train", "--config", run / "config.yaml", "--save-path", run, "--max-steps", 4).err
    assert "Resuming after step 2" in printed
    # Step 3's loss shows the weights, and step 4's the optimizer's state.
    assert steps(run, "loss") == pytest.approx(json.loads((run / "expected.json").read_text()), rel=1e-4)


def test_a_run_of_a_later_version_is_refused_and_left_alone(jaxdraft, tmp_path):
    run = shutil.copytree("formats/run-1-muon", tmp_path / "run")
    files.write_json(run / files.MANIFEST, files.read_json(run / files.MANIFEST) | {"version": 3})
    before = sorted(run.rglob("*"))
    for command in (
        ["train", "--config", run / "config.yaml", "--save-path", run, "--max-steps", 4],
        ["export", "--checkpoint", run, "--save-path", tmp_path / "drafter"],
        ["report", "--save-path", run],
    ):
        assert "has format version 3" in jaxdraft(*command, code=2).err
    assert sorted(run.rglob("*")) == before
