"""--data-share, from plans alone."""

import itertools

import numpy as np
import pytest

from jaxdraft.config.training import TrainSettings
from jaxdraft.data.dataset import Skips
from jaxdraft.errors import UserError
from jaxdraft.models.target import read_target_config, read_target_head
from jaxdraft.runs.folder import RUN
from jaxdraft.train.spec import plan_run, run_manifest
from tests.support import parity


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    samples = (parity.random_examples([30] * count, seed=count) for count in (100, 20))
    return [parity.write_store(tmp_path_factory.mktemp("share"), each) for each in samples]


def plan_of(stores, folder, share):
    places = {"target": str(parity.TARGET), "data_path": stores, "save_path": folder}
    settings = TrainSettings(**places, data_share=share, draft_vocab_size=64, total_seq_len=128)
    return plan_run(settings, read_target_config(settings.target), 1, Skips(0))


def test_shares_are_nested_and_have_one_validation_set_and_vocabulary(stores, tmp_path):
    plans = [plan_of(stores, tmp_path, share) for share in (0.001, 0.25, 0.5, None)]
    trained = [set(plan.segments.sample.tolist()) for plan in plans]
    assert [len(each) for each in trained] == pytest.approx([2, 27, 54, 108], abs=1)
    assert all(smaller < larger for smaller, larger in itertools.pairwise(trained))
    for plan, samples in zip(plans, trained, strict=True):
        assert plan.summary.samples == len(samples) and min(samples) < 100 <= max(samples)
        np.testing.assert_equal(plan.split.validation, plans[-1].split.validation)
        np.testing.assert_equal(plan.vocabulary(), plans[-1].vocabulary())


def test_a_run_keeps_its_share(stores, tmp_path):
    def claim(share):
        plan = plan_of(stores, tmp_path, share)
        RUN.write(tmp_path, run_manifest(plan, read_target_head(str(parity.TARGET)), plan.data.features))
        return plan.segments.sample.tolist()

    assert claim(0.5) == claim(0.5)
    with pytest.raises(UserError, match=r"--data-share was 0\.5"):
        claim(0.25)
