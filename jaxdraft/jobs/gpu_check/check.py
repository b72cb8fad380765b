"""Runs the parts, and makes a report to paste. It loads no JAX, so it holds no card."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxdraft import console, files
from jaxdraft.config.gpu_check import PARTS, GpuCheckSettings
from jaxdraft.errors import UserError
from jaxdraft.jobs.gpu_check import baseline, wheels
from jaxdraft.jobs.gpu_check.sizes import SIZES
from jaxdraft.jobs.result import Result

# A run with default settings rests on these, so each has all the time that it can need short of hanging.
_ESSENTIAL, _ESSENTIAL_SECONDS = ("machine", "kernels", "step", "run"), 420
# The other parts share what is left of this.
_WHOLE_SECONDS = 535
_LINES_OF_ERROR = 12


def gpu_check(settings: GpuCheckSettings) -> Result:
    """The figures have a key for each part that was run, and each of those has `ok`."""
    if settings.pack:
        return Result({}, wheels.pack(settings.pack, settings.pack_python))
    if settings.torch_python and not shutil.which(settings.torch_python):
        raise UserError(f"--torch-python must name a Python, and there is no {settings.torch_python}.")
    settings.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Any]] = {}
    deadline = time.monotonic() + _WHOLE_SECONDS
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as temporary:
        wheels.unpack_missing(settings.wheels, Path(temporary) / "site")
        for name in (name for name in PARTS if name in (settings.parts or PARTS)):
            console.note(f"{name} ...")
            seconds = _ESSENTIAL_SECONDS if name in _ESSENTIAL else max(deadline - time.monotonic(), 0)
            limit = seconds if settings.limit and settings.size != "tiny" else None
            results[name] = _run_part(name, settings, Path(temporary), limit)
            files.write_json(settings.out / "results.json", results)
    return Result(results, _report(results))


def _run_part(name: str, settings: GpuCheckSettings, work: Path, limit: float | None) -> dict[str, Any]:
    """In a process of its own, so that a crash or a hang ends only this part, and frees the cards."""
    found, log = work / f"{name}.jsonl", settings.out / f"{name}.log"
    found.touch()
    started, ending = time.monotonic(), {}
    with log.open("w") as output:
        try:
            command, environment = _command(name, settings, work, found), _environment(work)
            done = subprocess.run(command, stdout=output, stderr=output, env=environment, timeout=limit)
            if code := done.returncode:
                cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
                lines = log.read_text(errors="replace").splitlines()[-_LINES_OF_ERROR:]
                ending["error"] = "\n".join([cause, *lines])
        except subprocess.TimeoutExpired:
            stopped = f"it was stopped after {limit:.0f} s. Run it again with --parts {name} --no-limit"
            ending["error" if name in _ESSENTIAL else "skipped"] = stopped
    result: dict[str, Any] = {"ok": "error" not in ending, "seconds": round(time.monotonic() - started, 1)}
    for line in found.read_text().splitlines():
        result |= json.loads(line)
    return result | ending


def _command(name: str, settings: GpuCheckSettings, work: Path, found: Path) -> list[str | Path]:
    if name == "pytorch":
        size = json.dumps(dataclasses.asdict(SIZES[settings.size]))
        return [settings.torch_python or sys.executable, baseline.__file__, size, found]
    return [sys.executable, "-P", "-m", f"{__package__}.part", name, settings.size, work, found]


def _environment(work: Path) -> dict[str, str]:
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(work / "site")])
    # An empty cache, so that the times of compiling are those of a first start.
    own = {"JAXDRAFT_CACHE": str(work / "cache"), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    return os.environ | own | {"PYTHONPATH": os.pathsep.join(paths)}


def _report(results: dict[str, dict[str, Any]]) -> str:
    def words(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key} {words(item)}" for key, item in value.items())
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
        return str(value)

    lines = []
    for name, result in results.items():
        verdict = "FAILED" if not result["ok"] else "skipped" if "skipped" in result else "ok"
        lines.append(f"{name}: {verdict} ({result['seconds']:.0f} s)")
        lines += [f"  {key}: {words(value)}" for key, value in result.items() if key not in ("ok", "seconds")]
    return "\n".join(["```", *lines, "```"])
