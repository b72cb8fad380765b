"""When a run stops early. Its 16 samples make an epoch of 4 steps."""

import shutil

import numpy as np
import pytest

from jaxdraft.cli.main import main
from jaxdraft.config.training import CheckpointSettings, TrainSettings
from jaxdraft.data.dataset import Skips
from jaxdraft.data.schedule import Position
from jaxdraft.errors import UserError
from jaxdraft.models.target import read_target_config
from jaxdraft.runs.folder import read_budget
from jaxdraft.runs.results import Facts, Score, read_scores
from jaxdraft.train.spec import plan_run, specify_run
from jaxdraft.train.stopping import shortened
from tests.support import parity
from tests.support.paths import DATA
from tests.support.training import assert_same_run, command, dying_after_a_save, on_two_hosts, steps

LONG = ["--train-data-ratio", 0.8, "--epochs", 50, "--checkpoint-steps", 6]
RISING, FLAT = np.arange(9), np.array([1, 2, 3, 3, 3, 3, 3, 3, 3])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return parity.write_store(tmp_path_factory.mktemp("small"), parity.random_examples([33] * 16))


def plan_of(store, **given):
    rows = {"total_seq_len": 128, "rows_per_step": 1, "train_data_ratio": 1, "epochs": 100} | given
    settings = TrainSettings(target=str(parity.TARGET), data_path=store, save_path=store / "none", **rows)
    return plan_run(settings, read_target_config(settings.target), 1, Skips(0))


def scores(schedule, accepted, losses, every):
    """After `every` so many steps, so many of 100 drafts are `accepted`."""
    numbers = range(every, every * len(accepted) + 1, every)
    tokens = (schedule.tokens_before(Position(step, step)) for step in numbers)
    counts = (np.array([[100 - count, count]]) for count in accepted)
    figures = zip(numbers, tokens, losses, counts, strict=True)
    return [Score(step, seen, loss, np.ones(1, np.uint64), each) for step, seen, loss, each in figures]


@pytest.mark.parametrize(
    ("accepted", "losses", "every", "given", "stalled_at"),
    [
        (FLAT, -FLAT, 10, {}, 60),
        (FLAT, -FLAT, 2, {}, 14),  # Three validations are less than two epochs.
        (FLAT, -RISING, 10, {}, None),
        (RISING, RISING, 10, {}, None),
        (FLAT, -FLAT, 10, {"epochs": 20}, None),  # Its own decay is nearly as quick.
        (FLAT, -FLAT, 2, {"data_weights": (0.0625,), "epochs": 400}, None),  # Fresh samples are to come.
    ],
)
def test_only_a_run_that_has_stalled_is_shortened(small, accepted, losses, every, given, stalled_at):
    schedule = plan_of(small, **given).data_schedule
    assert shortened(schedule, scores(schedule, accepted, losses, every)).stalled_at == stalled_at


def test_the_rate_falls_to_zero_before_it_stops(small):
    schedule = plan_of(small, scheduler_type="none", lr=1).data_schedule
    short = shortened(schedule, scores(schedule, FLAT, -FLAT, 10))
    np.testing.assert_allclose(short.learning_rates, [*[1] * 60, *np.arange(12, 0, -1) / 12])
    assert short.budget.tokens == schedule.budget.tokens * 72 / 400


@pytest.mark.parametrize(
    ("epoch", "run", "between"), [(4, 400, 100), (300, 9000, 300), (2000, 4000, 400), (5000, 50_000, 1000)]
)
def test_validations_come_often_enough_to_show_a_stall(epoch, run, between):
    assert CheckpointSettings().steps_between_saves(epoch, run) == between


def test_a_run_in_stages_does_not_stop_early(small):
    assert plan_of(small).settings.early_stop
    assert not plan_of(small, stages=("99:lr=0.1",)).settings.early_stop
    with pytest.raises(UserError, match="--early-stop cannot be used with --stages"):
        plan_of(small, stages=("99:lr=0.1",), early_stop=True)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("given", "wanted"),
    [({}, (False, 1000)), ({"early_stop": True, "checkpoint_steps": 7}, (True, 7))],
)
def test_a_run_of_an_earlier_release_goes_on_as_it_began(version, given, wanted):
    run = DATA / "formats" / f"run-{version}-muon"
    settings = TrainSettings(target=str(parity.TARGET), data_path=run, save_path=run, **given)
    resumed = specify_run(settings, read_target_config(settings.target)).settings
    assert (resumed.early_stop, resumed.checkpoint_steps) == wanted


@pytest.fixture(scope="module")
def stopped(store, tmp_path_factory):
    """Its teacher is random, so the drafter soon overfits."""
    folder = tmp_path_factory.mktemp("stopped")
    assert main(list(map(str, command(store, folder, *LONG)))) == 0
    return folder


@pytest.mark.slow
def test_a_stopped_run_has_finished(jaxdraft, store, stopped, tmp_path):
    rates, budget = steps(stopped, "lr"), read_budget(stopped)
    assert len(rates) < 75 and rates[-1] < rates[len(rates) // 2] / 2
    assert max(read_scores(stopped)) == len(rates)
    assert budget["tokens"] == sum(steps(stopped, "supervised_tokens"))
    assert Facts.of(stopped).trained_tokens == sum(steps(stopped, "tokens"))

    run = shutil.copytree(stopped, tmp_path / "run")
    assert "is trained already. --no-early-stop goes on" in jaxdraft(*command(store, run, *LONG)).err
    jaxdraft(*command(store, run, *LONG, "--no-early-stop", "--epochs", 25))
    assert steps(run, "epoch")[-1] == 25


@pytest.mark.slow
def test_a_run_that_dies_before_each_score_stops_at_the_same_step(
    jaxdraft, store, stopped, tmp_path, monkeypatch
):
    with dying_after_a_save(monkeypatch):
        starts = [jaxdraft(*command(store, tmp_path, *LONG), code=130).err for _ in read_scores(stopped)]
    jaxdraft(*command(store, tmp_path, *LONG))
    assert any("stops early" in printed for printed in starts)
    assert_same_run(tmp_path, stopped)
    assert Facts.of(tmp_path) == Facts.of(stopped) and read_budget(tmp_path) == read_budget(stopped)


@pytest.mark.slow
def test_two_hosts_stop_where_one_does(store, stopped, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "programs"))
    on_two_hosts(command(store, tmp_path / "run", *LONG))
    assert_same_run(tmp_path / "run", stopped, 1e-3)
    assert not list(tmp_path.glob("programs/*")), "the next start could deadlock in a cached program"
