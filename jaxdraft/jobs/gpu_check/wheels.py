"""The packages that a machine with JAX, Flax, Optax, Orbax and transformers still lacks."""

import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

from jaxdraft.errors import UserError

ROOT = Path(__file__).parents[3]
_OTHERS = {
    "grain": "grain>=0.2.19,<0.3",
    "array_record": "array_record",
    "portpicker": "portpicker",
    "chardet": "chardet>=7.7,<8",
    "httpx2": "httpx2",
    "httpcore2": "httpcore2",
    "truststore": "truststore",
}
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)] + ["manylinux2014_x86_64"]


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
        f"PYTHONPATH=site python -m jaxdraft.cli gpu-check --wheels {folder}"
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
