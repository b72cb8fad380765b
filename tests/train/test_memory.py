import dataclasses
from types import SimpleNamespace

import pytest

from jaxdraft.train import memory


@dataclasses.dataclass(frozen=True)
class Chunked:
    chunk_size: int
    width: int = 1


@dataclasses.dataclass(frozen=True)
class Step:
    objective: Chunked
    prunes: bool = False


@pytest.mark.parametrize(
    ("budget", "shrink", "tried"),
    [
        (20_000, True, [8192]),
        (12_100, True, [8192, 4096, 2048]),
        (12_100, False, [8192]),
        (9_000, True, [8192, 4096]),
        (10_001, True, [8192, 4096, 2048, 1024, 512, 256]),
    ],
)
def test_the_chunk_is_halved_until_the_step_fits_or_that_cannot_help(monkeypatch, budget, shrink, tried):
    sizes = []

    def compile_step(step, *_):
        sizes.append(step.objective.chunk_size)
        return SimpleNamespace(step=step, peak_bytes=10_000 + sizes[-1])

    monkeypatch.setattr(memory, "compile_step", compile_step)
    compiled = memory.compile_to_fit(Step(Chunked(8192)), 8192, None, budget, shrink)
    assert sizes == tried and compiled.step.objective.chunk_size == tried[-1]
