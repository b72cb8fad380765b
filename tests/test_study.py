import json
import shutil
import subprocess
import sys

from tests.support.paths import ROOT


def study(folder):
    line = [sys.executable, ROOT / "scripts" / "study.py", "--config", folder / "study.yaml"]
    return subprocess.run([*line, "--work", folder / "work"], capture_output=True, text=True, timeout=300)


def test_the_recorded_results_are_those_that_the_config_asks_for(tmp_path):
    folder = shutil.copytree(ROOT / "study", tmp_path / "study", ignore=shutil.ignore_patterns("*.svg"))
    ended = study(folder)
    assert ended.returncode == 0 and not (folder / "work").exists(), ended.stderr
    assert sorted(path.name for path in folder.glob("*.svg")) == sorted(
        p.name for p in ROOT.glob("study/*.svg")
    )
    page = (ROOT / "docs" / "results.md").read_text()
    results = json.loads((folder / "results.json").read_text())
    for name, result in results.items():
        if name.startswith(("choice/", "transfer/")):
            assert f"{result['loss']:.2f} | {result['acceptance_length']:.3f}" in page, name
        if name.startswith("shortcut/") and name.endswith("/1"):
            seeds = result, results[name[:-1] + "2"]
            assert ", ".join(f"{seed['acceptance_length']:.3f}" for seed in seeds) in page, name


def test_a_result_is_not_taken_for_a_run_with_other_settings(tmp_path):
    folder = shutil.copytree(ROOT / "study", tmp_path / "study")
    config = folder / "study.yaml"
    config.write_text(config.read_text().replace("seed: 42", "seed: 43"))
    assert "results.json has muon/lr=0.003 with other settings" in study(folder).stderr
