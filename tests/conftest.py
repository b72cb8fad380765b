import atexit
import gc
import os
import resource
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

# Before JAX loads, and inherited by workers and child processes: four simulated devices and no network.
# Compiling is most of the suite's time, so LLVM does not optimise, and equal programs are compiled once.
if "JAXDRAFT_TESTING" not in os.environ:
    cache = tempfile.mkdtemp(prefix="jaxdraft-tests-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    os.environ |= {
        "JAXDRAFT_TESTING": "1",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0",
        "JAXDRAFT_CACHE": f"{cache}/indexes",
        "JAX_COMPILATION_CACHE_DIR": f"{cache}/programs",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("HF_HUB_OFFLINE", "1")

import hypothesis
import jaxtyping
import pytest

import tests.support.shapes  # noqa: F401  (the hook looks it up by name)

# The array code's shapes are checked at every call, which under jit is once a trace.
_ARRAY_CODE = [
    "ops",
    "optim",
    "models.layers",
    "drafters.eagle3",
    "drafters.blocks",
    "decode.cache",
]
jaxtyping.install_import_hook([f"jaxdraft.{name}" for name in _ARRAY_CODE], "tests.support.shapes.check")

from jaxdraft.cli.main import main
from jaxdraft.devices.cuda_plugin import defer_cuda_plugin

defer_cuda_plugin()

import jax

from jaxdraft.train.memory import _programs
from tests.support import training

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run the slow tests too.")


def pytest_collection_modifyitems(config, items):
    """A slow test also runs if it is asked for: by its file, its name or its mark."""
    asked = config.option.keyword or config.option.markexpr or any(".py" in each for each in config.args)
    if not (config.option.all or asked):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def _few_compiled_programs():
    """Each compiled program holds many memory maps. Linux allows a process 65,530, and then XLA aborts."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        _programs.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def jaxdraft(capsys):
    """Runs a command line in this process, checks its exit code, and returns what it printed."""

    def run(*arguments, code=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert returned == code, printed.err
        return printed

    return run


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return training.uneven_store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def reference(store, tmp_path_factory):
    """Two epochs on four devices, undisturbed."""
    folder = tmp_path_factory.mktemp("reference")
    assert main([str(part) for part in training.command(store, folder, "--epochs", 2)]) == 0
    return folder


@pytest.fixture
def small_files():
    """Within this context manager a write past 20 kB really fails, also from another thread or from C++."""

    @contextmanager
    def limited():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited
