import json
import os
import subprocess
import sys
import zipfile

import pytest

from jaxdraft.errors import UserError
from jaxdraft.gpu_check import check
from jaxdraft.gpu_check import check as wheels
from tests.support.paths import ROOT


def gpu_check(out, *flags):
    flags_of_xla = os.environ["XLA_FLAGS"].replace("device_count=4", "device_count=2")
    environment = os.environ | {"PYTHON": sys.executable, "XLA_FLAGS": flags_of_xla}
    command = [ROOT / "scripts" / "gpu-check", "--out", out, *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done, json.loads((out / "results.json").read_text())


@pytest.mark.slow
def test_every_part_runs_on_a_cpu(tmp_path):
    done, results = gpu_check(tmp_path, "--size", "tiny")
    assert done.returncode == 0, done.stdout
    assert list(results) == [
        "machine",
        "kernels",
        "step",
        "profile",
        "run",
        "options",
        "blocks",
        "async_dispatch",
        "pytorch",
    ]
    assert all(f"\n{name}: ok" in done.stdout for name in list(results)[:-1])
    assert results["blocks"]["fp8"]["loss"] != results["blocks"]["resident"]["loss"]
    step, options = results["step"], results["options"]
    assert step["fed"]["loss"] == pytest.approx(step["resident"]["loss"], rel=1e-6)
    assert step["fed"]["loss"] != step["fed from int8"]["loss"] != step["fed from int4"]["loss"]
    assert options["ttt-keep 0.7"]["loss"] < options["all off"]["loss"] != options["fp8"]["loss"]
    assert options["bfloat16 reduce-scatter"]["gradient_norm"] != options["all off"]["gradient_norm"]
    assert 0 < results["kernels"]["long row, pallas"]["error"] < 0.02
    assert "anchors: mlp" in results["profile"]["time_shares"]


@pytest.mark.skipif(os.environ["JAX_PLATFORMS"] != "cpu", reason="the first part must find no card")
def test_a_part_that_fails_does_not_stop_the_next(tmp_path):
    done, results = gpu_check(tmp_path, "--parts", "machine", "pytorch", "--torch-python", "true")
    assert done.returncode == 1 and "machine: FAILED" in done.stdout
    assert "JAX finds no GPU" in results["machine"]["error"] and results["pytorch"]["ok"]


def test_only_the_wheels_that_are_missing_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name] * (name != "grain"))
    with pytest.raises(UserError, match="lacks grain"):
        wheels.unpack_missing(tmp_path, tmp_path / "site")
    for name in ("grain", "portpicker"):
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    wheels.unpack_missing(tmp_path, tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["grain.py"]


def test_only_an_essential_part_fails_for_want_of_time(jaxdraft, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_command", lambda *_: ["sleep", "500"])
    monkeypatch.setattr(check, "_WHOLE_SECONDS", 0)
    monkeypatch.setattr(check, "_ESSENTIAL_SECONDS", 0)
    command = ["gpu-check", "--out", tmp_path, "--parts", "options"]
    assert "options: skipped" in jaxdraft(*command).out
    assert "--parts step --no-limit" in jaxdraft(*command, "step", code=1).out
    monkeypatch.setattr(check, "_command", lambda *_: ["sleep", "0.1"])
    assert "step: ok" in jaxdraft(*command, "step", "--no-limit").out


@pytest.mark.parametrize("flags", [["--parts", "steps"], ["--torch-python", "no-such-python"]])
def test_a_wrong_flag_is_refused_before_any_part(jaxdraft, tmp_path, flags):
    assert flags[0] in jaxdraft("gpu-check", "--out", tmp_path / "out", *flags, code=2).err
    assert not (tmp_path / "out").exists()


def test_an_installed_package_packs_its_own_files(tmp_path, monkeypatch):
    kept = ["jaxdraft/a.py", "jaxdraft-1.dist-info/METADATA", "jaxdraft-1.dist-info/RECORD"]
    listed = [*kept, "jaxdraft/__pycache__/a.pyc", "../bin/jaxdraft"]
    for name in listed:
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Name: jaxdraft\nVersion: 1\n" if "METADATA" in name else ",,\n".join([*listed, ""]))
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(wheels, "ROOT", tmp_path / "site")
    monkeypatch.setattr(wheels, "_pip", lambda *arguments: None)
    assert "python -m jaxdraft.cli.main gpu-check" in wheels.pack(tmp_path, "3.12")
    assert zipfile.ZipFile(tmp_path / "jaxdraft-1-py3-none-any.whl").namelist() == kept
