import resource
from contextlib import contextmanager

import pytest

from jaxdraft.cli.main import main
from tests import training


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
