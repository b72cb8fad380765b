import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest

from jaxdraft.train import memory
from jaxdraft.train.metrics import Pruning
from tests.support import parity, training


def totals(keep, right):
    """Of 1,000 anchors and three draft steps, for a drafter that is right so often."""
    live, dropped, alive = [0], [0], 1000
    for step in (1, 2):
        live.append(round(alive * right))
        alive = min(live[-1], round(1000 * keep**step))
        dropped.append(live[-1] - alive)
    return SimpleNamespace(live=np.array(live), live_dropped=np.array(dropped))


def keeps(pruning, rights, first_step=1):
    found = []
    for step, right in enumerate(rights, first_step):
        found.append(pruning.keep_at(step))
        pruning.see(step, totals(found[-1], right))
    return found


@pytest.mark.parametrize(
    ("first", "right", "wanted"),
    [
        (0.7, 0.69, [0.7] * 8),
        (0.7, 0.704, [0.7] * 8),
        (0.7, 0.72, [0.7] * 4 + [0.8] * 4),
        (0.7, 0.85, [0.7] * 2 + [0.9] * 6),
        (0.2, 0.55, [0.2] * 2 + [0.6] * 6),
        (0.7, 0.99, [0.7] * 2 + [1] * 6),
    ],
)
def test_the_unroll_widens_as_far_as_the_live_drafts_need(first, right, wanted):
    assert keeps(Pruning(first), [right] * 8) == wanted


def test_a_resume_after_any_step_widens_alike():
    rights = np.linspace(0.4, 0.97, 40) + np.random.default_rng(0).normal(0, 0.02, 40)
    wanted = keeps(Pruning(0.5), rights)
    assert len(set(wanted)) > 4
    for stop in range(len(rights)):
        before = keeps(pruning := Pruning(0.5), rights[:stop])
        resumed = Pruning.resumed(0.5, json.loads(json.dumps(pruning.notes())))
        assert before + keeps(resumed, rights[stop:], stop + 1) == wanted


@dataclasses.dataclass(frozen=True)
class Objective:
    keep: float
    chunk_size: int = 4096
    width: int = 1


@dataclasses.dataclass(frozen=True)
class Step:
    objective: Objective

    @property
    def prunes(self):
        return self.objective.keep < 1

    def keeping(self, keep):
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, keep=keep))


@pytest.mark.parametrize(
    ("keep", "budget", "wanted"), [(0.5, 3000, (0.5, 2048, 2048)), (0.9, 4200, (1, 4096, 4096))]
)
def test_the_memory_is_that_of_the_exact_step(monkeypatch, keep, budget, wanted):
    def compile_step(step, row_length, _):
        share = {0.5: 0.5, 0.9: 1.1, 1: 1}[step.objective.keep]
        return memory.Compiled(step, None, row_length, share * step.objective.chunk_size, 0)

    monkeypatch.setattr(memory, "compile_step", compile_step)
    compiled = memory.compile_to_fit(Step(Objective(keep)), 8192, None, budget, True)
    assert (compiled.step.objective.keep, compiled.step.objective.chunk_size, compiled.peak_bytes) == wanted


@pytest.mark.slow
def test_a_run_widens_and_repeats_that_wherever_it_is_stopped(jaxdraft, tmp_path, monkeypatch):
    """The teacher says the same everywhere, so soon most drafts are alive."""
    samples = parity.random_examples([40] * 48, supervised=1)
    for sample in samples:
        sample.last_state[:] = 8 * np.sign(samples[0].last_state[0])
    store = parity.write_store(tmp_path / "store", samples)

    def train(name, *flags, code=0):
        flags = "--epochs", 2, "--lr", 0.05, "--ttt-keep", 0.7, *flags
        return jaxdraft(*training.command(store, tmp_path / name, *flags), code=code).err

    assert "--ttt-keep widens" in train("whole")
    keeps, dropped = (training.steps(tmp_path / "whole", key) for key in ("ttt_keep", "live_dropped_share"))
    assert keeps == sorted(keeps) and keeps[0] == 0.7 < keeps[-1] and dropped[-1] < max(dropped) / 2

    for step in range(keeps.count(0.7) - 1, keeps.count(0.7) + 2):  # From the step that showed the need.
        with training.dying_after_a_save(monkeypatch):
            train("stopped", "--checkpoint-steps", step, code=130)
    train("stopped")
    training.assert_same_run(tmp_path / "stopped", tmp_path / "whole")
    assert training.steps(tmp_path / "stopped", "ttt_keep") == keeps
