"""JAX's CUDA plugin on a machine with no NVIDIA GPU, where it serves only to compile. Imports no JAX."""

import importlib
import os
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PLUGIN = "jax_plugins.xla_cuda12"
# JAX imports these when it loads, if it can. They run on a GPU, and compiling needs none of them.
_RUNTIME_MODULES = [f"jax_cuda12_plugin.{name}" for name in ("_linalg", "_prng", "_solver", "_sparse")]
# JAX itself passes over CUDA when none of these exists.
_DEVICE_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")


class _Deferred(types.ModuleType):
    def initialize(self) -> None:
        """JAX calls this on each plugin that it finds."""


def defer_cuda_plugin() -> None:
    """Call before JAX loads. Without a GPU, the plugin would delay every command and log a traceback."""
    if any(Path(file).exists() for file in _DEVICE_FILES):
        return
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    sys.modules.setdefault(_PLUGIN, _Deferred(_PLUGIN))
    for name in _RUNTIME_MODULES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # None makes an import fail.


def load_deferred_plugin() -> None:
    """Call after JAX has looked for its plugins, or it would load this one a second time."""
    if isinstance(sys.modules.get(_PLUGIN), _Deferred):
        del sys.modules[_PLUGIN]
        with _muted():  # Its libraries report the missing driver as they load, whatever the log level.
            importlib.import_module(_PLUGIN).initialize()


@contextmanager
def _muted() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
