import pytest

from tests.support.standin import shorten_pauses


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    shorten_pauses(monkeypatch)
