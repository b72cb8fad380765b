"""A target that is named by a relative path, or has moved with its project."""

import shutil

import pytest

from jaxdraft.export.save import recorded_names
from tests.support.heads import read_files
from tests.support.paths import DATA, PARITY


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(PARITY / "target", tmp_path / "project" / "parity" / "target")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path.resolve() / "project"


def named_in(export):
    return recorded_names(read_files(export)[0])[0]


def test_a_relative_target_is_found_from_elsewhere_and_after_a_move(jaxdraft, project, monkeypatch):
    jaxdraft("export", "--checkpoint", PARITY / "eagle3", "--target", "parity/target", "--save-path", "out")
    assert named_in(project / "out") == str(project / "parity" / "target")
    assert "base_model" not in (project / "out" / "README.md").read_text()

    monkeypatch.chdir(project.parent)
    moved = project.rename(project.with_name("moved"))
    printed = jaxdraft("export", "--checkpoint", "moved/out", "--save-path", "again").err
    assert named_in(project.parent / "again") == str(moved / "parity" / "target") and "is gone" in printed

    shutil.rmtree(moved / "parity")
    assert "--target" in jaxdraft("export", "--checkpoint", "moved/out", "--save-path", "last", code=2).err


def test_a_run_that_recorded_a_relative_target_exports_from_elsewhere(jaxdraft, project, monkeypatch):
    run = shutil.copytree(DATA / "formats" / "run-1-adamw", project / "runs" / "first")
    monkeypatch.chdir(project.parent)
    jaxdraft("export", "--checkpoint", run, "--save-path", "out")
    assert named_in(project.parent / "out") == str(project / "parity" / "target")
