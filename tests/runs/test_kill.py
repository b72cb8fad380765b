import subprocess
import sys

import pytest

from jaxdraft.runs.logs import read_metrics
from tests.support.paths import ROOT
from tests.support.training import FLAGS, assert_same_run

MOMENTS = 10


@pytest.mark.slow
def test_a_run_killed_at_any_moment_resumes_to_the_same_bits(jaxdraft, store, tmp_path):
    recipe = ["--epochs", 2, "--checkpoint-steps", 2, "--keep-checkpoints", 2, "--train-data-ratio", 0.9]
    arguments = ["train", *FLAGS, *recipe, "--data-path", store]
    killer = [sys.executable, "-m", "tests.support.killer", tmp_path, MOMENTS, *arguments]
    ended = subprocess.run(list(map(str, killer)), cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, ended.stderr
    assert list(tmp_path.glob("killed-*/checkpoints/*-tmp")), "no kill fell within a checkpoint's write"

    def lines(run):
        return [(line["step"], line.get("validation_loss")) for line in read_metrics(run)]

    def files(run):
        return sorted(path.name for path in [*run.iterdir(), *(run / "checkpoints").iterdir()])

    whole, starts = tmp_path / "whole", set()
    for run in (tmp_path / f"killed-{number}" for number in range(MOMENTS)):
        printed = jaxdraft(*arguments, "--save-path", run).err
        starts.add(printed.partition("Resuming after step ")[2].partition(" ")[0])
        assert "cannot be read" not in printed
        assert_same_run(run, whole)
        assert lines(run) == lines(whole) and files(run) == files(whole)
    assert len(starts) >= 3
