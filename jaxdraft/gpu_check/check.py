"""`jaxdraft gpu-check`: runs the parts, and makes a report to paste. It loads no JAX, so it holds no GPU."""

import dataclasses
import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxdraft import console, files
from jaxdraft.config.commands import PARTS, GpuCheckSettings
from jaxdraft.console import Result
from jaxdraft.errors import UserError
from jaxdraft.gpu_check import baseline

ROOT = Path(__file__).parents[2]
# The packages that a machine with JAX, Flax, Optax, Orbax and transformers still lacks.
_OTHERS = {
    "grain": "grain>=0.2.19,<0.3",
    "array_record": "array_record",
    "portpicker": "portpicker",
    "chardet": "chardet>=7.7,<8",
    "httpx2": "httpx2",
    "httpcore2": "httpcore2",
    "truststore": "truststore",
    "cachetools": "cachetools>=6",
    "platformdirs": "platformdirs>=4,<5",
    "annotated_types": "annotated_types",
    "typing_inspection": "typing_inspection",
    # Each release of pydantic needs exactly one of its core.
    "pydantic": "pydantic==2.14.4",
    "pydantic_core": "pydantic_core==2.50.5",
}
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)] + ["manylinux2014_x86_64"]
# A run with default settings rests on these, so each has all the time that it can need short of hanging.
_ESSENTIAL, _ESSENTIAL_SECONDS = ("machine", "kernels", "step", "run"), 420
# The other parts share what is left of this.
_WHOLE_SECONDS = 535
_LINES_OF_ERROR = 12

# A part yields its figures as it finds them, and raises if something is wrong.
Figures = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Size:
    hidden: int
    heads: int
    head_size: int
    intermediate: int
    vocab: int
    draft_vocab: int
    ttt_steps: int
    row: int
    sample: int
    timed_steps: int
    matrix: int  # the side of the product that gives the GPU's rate
    queries: int  # in a check of the kernels
    long_row: int  # for the same check
    target_hidden: int  # of the target that writes text
    prompts: int


# The first is the drafter of configs/kimi-k2.5.yaml.
SIZES = {
    "kimi": Size(7168, 64, 128, 18432, 163840, 32000, 3, 32768, 2048, 3, 8192, 256, 20480, 512, 256),
    "tiny": Size(64, 2, 16, 96, 256, 64, 2, 128, 32, 2, 256, 32, 512, 32, 8),
}


def gpu_check(settings: GpuCheckSettings) -> Result:
    """The figures have a key for each part that was run, and each of those has `ok`."""
    if settings.pack:
        return Result({}, pack(settings.pack, settings.pack_python))
    if settings.torch_python and not shutil.which(settings.torch_python):
        raise UserError(f"--torch-python must name a Python, and there is no {settings.torch_python}.")
    settings.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Any]] = {}
    deadline = time.monotonic() + _WHOLE_SECONDS
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as temporary:
        unpack_missing(settings.wheels, Path(temporary) / "site")
        for name in (name for name in PARTS if name in (settings.parts or PARTS)):
            console.note(f"{name} ...")
            seconds = _ESSENTIAL_SECONDS if name in _ESSENTIAL else max(deadline - time.monotonic(), 0)
            limit = seconds if settings.limit and settings.size != "tiny" else None
            results[name] = _run_part(name, settings, Path(temporary), limit)
            files.write_json(settings.out / "results.json", results)
    return Result(results, _report(results))


def _run_part(name: str, settings: GpuCheckSettings, work: Path, limit: float | None) -> dict[str, Any]:
    """In a process of its own, so that a crash or a hang ends only this part, and frees the GPUs."""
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
    return [sys.executable, "-P", "-m", f"{__package__}.parts", name, settings.size, work, found]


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


def pack(folder: Path, python_version: str) -> str:
    """Returns what to do on the other machine."""
    for name in ("jaxdraft", *_OTHERS):
        for older in folder.glob(f"{name}-*.whl"):
            older.unlink()
    target = ["--python-version", python_version, *(f"--platform={name}" for name in _PLATFORMS)]
    _pip("download", "--dest", str(folder), "--only-binary=:all:", *target, *_OTHERS.values())
    if (ROOT / "configs").is_dir() and (ROOT / "pyproject.toml").is_file():
        _pip("wheel", "--wheel-dir", str(folder), str(ROOT))
        return f"Copy the checkout and {folder}, and run: scripts/gpu-check --wheels {folder}"
    return (
        f"Copy {folder}, and run: python -m zipfile -e {_zip_installed(folder)} site && "
        f"PYTHONPATH=site python -m jaxdraft.cli.main gpu-check --wheels {folder}"
    )


def _pip(*arguments: str) -> None:
    if subprocess.call([sys.executable, "-m", "pip", *arguments, "--no-deps", "--quiet"]):
        raise UserError("pip could not make the wheels. --pack needs pip and a network.")


def _zip_installed(folder: Path) -> Path:
    """Without a checkout there is nothing to build from, but the installed files are those of the wheel."""
    installed = importlib.metadata.distribution("jaxdraft")
    path = folder / f"jaxdraft-{installed.version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as wheel:
        for file in installed.files or ():
            if file.parts[0].startswith("jaxdraft") and file.suffix != ".pyc":
                wheel.write(str(file.locate()), str(file))
    return path


def unpack_missing(folder: Path | None, site: Path) -> None:
    """A wheel is a zip file that can be imported once it is unpacked, so this needs no pip."""
    for name in ("jaxdraft", *_OTHERS):
        if any(importlib.metadata.distributions(name=name)):
            continue
        found = sorted(folder.glob(f"{name}-*.whl") if folder else ROOT.glob(f"*/{name}-*.whl"))
        if not found:
            raise UserError(
                f"{sys.executable} lacks {name}, and {folder or ROOT} has no wheel of it. Install "
                "jaxdraft, or make wheels with --pack DIR where there is a network, and pass --wheels DIR."
            )
        with zipfile.ZipFile(found[-1]) as wheel:
            wheel.extractall(site)
