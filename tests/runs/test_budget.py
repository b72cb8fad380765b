import functools
import json
import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdraft.cli.main import main
from jaxdraft.data.schedule import PlannedStep
from jaxdraft.export.load import load_drafter
from jaxdraft.optim.optimizers import orthogonalize
from jaxdraft.runs.checkpoint import read_trained
from jaxdraft.runs.logs import read_metrics
from jaxdraft.train import estimates
from tests.support import training
from tests.support.training import assert_same_run, steps

SCION = ["--optimizer", "scion", "--epochs", 2, "--tokens-per-step", 60, "--scheduler-type", "none"]


def command(data, folder, *flags):
    return training.command(data, folder, *SCION, *flags)


@pytest.fixture(scope="module")
def pilot(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pilot")
    assert main([str(part) for part in command(store, folder)]) == 0
    return folder


@pytest.mark.slow
def test_a_larger_run_takes_its_settings_from_a_pilot(jaxdraft, store, pilot, tmp_path):
    batch = round(np.mean(steps(pilot, "supervised_tokens")))
    printed = jaxdraft(*command(store, tmp_path, "--epochs", 16, "--bst-base", pilot)).err
    assert f"--tokens-per-step {4 * batch} --lr 0.005" in printed and "only a guess" not in printed
    assert set(steps(tmp_path, "lr")) == {0.005} and steps(tmp_path, "supervised_tokens")[0] >= 4 * batch


@pytest.mark.slow
def test_a_continued_run_keeps_the_state_and_takes_the_joint_budget(jaxdraft, pilot, tmp_path):
    more, run = training.uneven_store(tmp_path / "more", seed=1), tmp_path / "run"
    arguments = command(more, run, "--continue-from", pilot)
    at = arguments.index("--from-pretrained")
    jaxdraft(*arguments[:at], *arguments[at + 2 :], "--scion-matrix-radius", 0)
    before, joint = (json.loads((folder / "budget.json").read_text()) for folder in (pilot, run))
    assert joint["tokens"] == before["tokens"] + sum(steps(run, "supervised_tokens"))
    assert joint["lr"] == pytest.approx(0.01 * (before["tokens"] / joint["tokens"]) ** (1 / 3), rel=0.01)
    # With a radius of 0 the matrices only drift to their ball's centre: the pilot's start.
    centre = load_drafter(training.PARITY / "eagle3")[1]["fc.kernel"]
    offsets = [read_trained(folder).weights["fc.kernel"] - centre for folder in (pilot, run)]
    np.testing.assert_allclose(offsets[1], offsets[0] * (1 - joint["lr"]) ** len(steps(run)), atol=1e-6)


@pytest.mark.slow
def test_an_unfinished_or_unlike_base_is_refused(jaxdraft, store, pilot, reference, tmp_path):
    unfinished = shutil.copytree(pilot, tmp_path / "unfinished")
    (unfinished / "budget.json").unlink()
    assert "has not finished" in jaxdraft(*command(store, tmp_path, "--bst-base", unfinished), code=2).err
    assert "optimizer was muon" in jaxdraft(*command(store, tmp_path, "--bst-base", reference), code=2).err
    assert (
        "--max-steps"
        in jaxdraft(*command(store, tmp_path, "--bst-base", pilot, "--max-steps", 3), code=2).err
    )


@pytest.mark.slow
def test_resuming_across_a_stage_boundary_is_exact(jaxdraft, store, tmp_path, monkeypatch):
    flags = ["--stages", "250:tokens_per_step=150,total_seq_len=100,lr=0.02", "--scheduler-type", "linear"]
    jaxdraft(*command(store, tmp_path / "whole", *flags))
    assert {line["tokens"] / line["fill"] / line["rows"] for line in steps(tmp_path / "whole")} >= {82, 100}
    with training.dying_after_a_save(monkeypatch):
        for _ in range(2):
            jaxdraft(*command(store, tmp_path / "broken", *flags, "--checkpoint-steps", 3), code=130)
    assert not (tmp_path / "broken" / "budget.json").exists()
    jaxdraft(*command(store, tmp_path / "broken", *flags))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
def test_estimates_are_logged_and_leave_the_run_as_it_was(jaxdraft, store, pilot, tmp_path):
    jaxdraft(*command(store, tmp_path, "--estimate-steps", 4))
    assert_same_run(tmp_path, pilot)
    first, second, *_ = [line for line in read_metrics(tmp_path) if "estimate_l" in line]
    assert (first["step"], second["step"], first["estimate_mu"]) == (4, 8, None)
    rise, run = (second[key] - first[key] for key in ("estimate_dual_norm", "estimate_loss"))
    assert second["estimate_mu"] == pytest.approx(rise / run)
    assert first["estimate_l"] > 0 and first["estimate_sigma2"] > 0


def test_the_estimates_follow_their_formulas():
    """Gradients that are multiples of one matrix of rank 1, whose dual norm is twice its 2-norm."""
    unit = np.zeros((4, 16), np.float32)
    unit[0, 0] = 1
    sizes = [9.0, 1, 2, 3, 4, 5, 6, 2]
    step = SimpleNamespace(orthogonalize=lambda matrices: jax.tree.map(jnp.sign, matrices))
    plan = SimpleNamespace(select=lambda rows: SimpleNamespace(targets=np.array([[100]])))
    estimator = estimates.Estimator(step, plan, None, 1, [])
    estimator._gradient = lambda weights, batch: ({"w": sizes[batch] * weights["w"]}, batch)
    planned = [PlannedStep(number, (number - 1) % 8, 0, 0) for number in range(9)]
    assert estimator({"w": unit / 4}, {"w": unit}, planned, 0) == pytest.approx(
        {
            "step": 0,
            "estimate_l": 2 * (9 * 0.75) / (0.75 / 2),
            "estimate_rho": 2,
            "estimate_sigma2": 100 * np.var(sizes, ddof=1),
            "estimate_loss": 3.5,
            "estimate_dual_norm": 2 * 4,
            "estimate_mu": None,
        }
    )


def test_the_norms_follow_their_definitions():
    rng = np.random.default_rng(0)
    matrices = {
        "a": rng.normal(size=(12, 48)).astype(np.float32),
        "b": rng.normal(size=(40, 10)).astype(np.float32),
    }
    values = {name: np.linalg.svd(matrix, compute_uv=False) for name, matrix in matrices.items()}
    assert estimates.primal_norm(matrices) == pytest.approx(
        max(values["a"][0] / 2, values["b"][0] * 2), rel=0.01
    )
    dual = estimates.dual_norm(matrices, functools.partial(orthogonalize, dtype=np.float32))
    assert 0.7 < dual / (values["a"].sum() * 2 + values["b"].sum() / 2) < 1.2


def test_the_slope_ignores_an_outlier():
    assert estimates.robust_slope([1, 2, 3, 4, 5, 6], [2, 4, 6, 80, 10, 12]) == 2
