"""What is validated on is never trained on, in one run or in a chain of them. Nothing here trains."""

import shutil

import numpy as np
import pytest

from jaxdraft.config.training import TrainSettings
from jaxdraft.data.dataset import Skips
from jaxdraft.errors import UserError
from jaxdraft.optim.schedule import Budget
from jaxdraft.runs import manifest as identity
from jaxdraft.runs.folder import RUN, SAMPLES, record_budget
from jaxdraft.runs.split import (
    HELD_OUT_SET,
    Seen,
    choose_split,
    record_seen,
    seen_as_text,
    seen_by,
    validation_sets,
)
from jaxdraft.storage.inputs import inputs_of, open_inputs, sample_keys
from jaxdraft.storage.prepared import open_prepared
from tests.support import parity
from tests.support.paths import DATA
from tests.support.prepared import random_samples, write_prepared

POOL = random_samples(200)
NUMBERS = {sample.token_ids.tobytes(): number for number, sample in enumerate(POOL)}


class Finished:
    """A run's records, for inputs that are given as ranges of the pool."""

    def __init__(self, folder, *ranges, validation=(), **changes):
        paths = [
            write_prepared(folder.with_suffix(f".{n}"), parity.TARGET, [POOL[i] for i in numbers])
            for n, numbers in enumerate([*ranges, *validation])
        ]
        given = {"data_path": paths[: len(ranges)], "val_data_path": paths[len(ranges) :]}
        settings = TrainSettings(target="t", save_path=folder, train_data_ratio=0.75, **given | changes)
        data = open_inputs(inputs_of(settings, settings.data_path), None, lambda _: parity.INFO, Skips(0))
        split = choose_split(settings, data, None)
        manifest = identity.record_split(split, data.samples.index)
        assert [part.tolist() for part in choose_split(settings, data, manifest)] == [
            p.tolist() for p in split
        ]
        RUN.write(folder, manifest | {identity.INPUTS: identity.describe_inputs(data)})
        record_seen(folder, settings, data, split)
        record_budget(folder, Budget(1, 1, 1), None, False)

        def in_pool(numbers):
            return {NUMBERS[data.samples.sample(n).token_ids.tobytes()] for n in numbers}

        self.folder, (self.trained, self.validated) = folder, map(in_pool, split)
        self.sets = {name: in_pool(numbers) for name, numbers in validation_sets(data, split).items()}


def test_a_copy_of_a_held_out_sample_is_not_trained_on(tmp_path, capsys):
    run = Finished(tmp_path / "run", range(60), range(20, 80), data_weights=[1, 5])
    assert len(run.validated) == 20 and run.trained == set(range(80)) - run.validated
    assert "copies of validation samples" in capsys.readouterr().err


def test_validation_sets_take_the_place_of_held_out_samples(tmp_path):
    run = Finished(tmp_path / "run", range(60), validation=[range(50, 70), range(65, 80)])
    assert run.trained == set(range(50))
    assert list(run.sets.values()) == [set(range(50, 70)), set(range(65, 80))]


def test_a_chain_of_runs_keeps_its_held_out_samples_however_the_data_is_laid_out(tmp_path):
    first = Finished(tmp_path / "first", range(40))
    second = Finished(tmp_path / "second", range(40, 80), continue_from=first.folder, seed=1)
    third = Finished(tmp_path / "third", range(119, -1, -1), continue_from=second.folder, seed=2)
    assert third.validated - set(range(80, 120)) == first.validated | second.validated
    assert len(third.validated) == 30 and third.trained == set(range(120)) - third.validated


def test_an_input_of_weight_0_only_keeps_its_held_out_samples(tmp_path):
    first = Finished(tmp_path / "first", range(40))
    second = Finished(
        tmp_path / "second", range(40), range(40, 80), data_weights=[0, 1], continue_from=first.folder
    )
    assert second.validated - set(range(40, 80)) == first.validated and min(second.trained) >= 40


def test_a_later_validation_set_loses_what_was_trained(tmp_path, capsys):
    first = Finished(tmp_path / "first", range(40))
    more = {"continue_from": first.folder}
    second = Finished(tmp_path / "second", range(60), validation=[range(20, 50)], **more)
    named, held = second.sets.values()
    assert named == set(range(20, 50)) - first.trained and "trained on before" in capsys.readouterr().err
    assert held == second.sets[HELD_OUT_SET] == first.validated - named
    with pytest.raises(UserError, match="was trained on every sample of"):
        Finished(tmp_path / "third", range(60), validation=[sorted(first.trained)], **more)
    with pytest.raises(UserError, match="nothing is left to train on"):
        Finished(tmp_path / "fourth", sorted(first.validated), **more)


def test_a_damaged_list_of_samples_is_refused(tmp_path):
    path = Finished(tmp_path / "first", range(40)).folder / SAMPLES
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{SAMPLES}.*again to repair it"):
        Finished(tmp_path / "second", range(80), continue_from=path.parent)


def test_a_run_of_version_1_is_known_by_its_data(tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    base = shutil.copytree("formats/run-1-muon", tmp_path / "base")
    new = parity.write_store(tmp_path / "new", parity.random_examples([9] * 4))
    paths = [new, "parity/dumps/speculators-0.3"]
    settings = TrainSettings(
        target="t", save_path="s", data_path=paths, continue_from=base, train_data_ratio=0.01
    )
    data = open_inputs(inputs_of(settings, settings.data_path), None, lambda _: parity.INFO, Skips(0))
    assert identity.added_inputs(RUN.read(base), data) == [str(new)]
    theirs, ours = identity.split_in(RUN.read(base), data.parts[1]), choose_split(settings, data, None)
    assert (ours.training[ours.training >= 4] - 4).tolist() == theirs.training.tolist()


@pytest.mark.parametrize("caps", [{}, {"max_validation_tokens": 60}])
@pytest.mark.parametrize("inputs", [[200], [30, 170]])
def test_copies_fall_on_one_side_and_count_once(tmp_path, inputs, caps):
    run = Finished(tmp_path / "run", *([n % 20 for n in range(size)] for size in inputs), **caps)
    plain = Finished(tmp_path / "plain", range(20), **caps)
    assert run.validated and not run.validated & run.trained
    assert (run.trained, run.validated) == (plain.trained, plain.validated)


def test_a_stored_run_keeps_a_split_that_parts_copies(tmp_path):
    data = write_prepared(tmp_path / "data", parity.TARGET, POOL[:4] * 2)
    settings = TrainSettings(target="t", save_path="s", data_path=[data])
    opened = open_inputs(inputs_of(settings, [data]), None, lambda _: parity.INFO, Skips(0))
    split = choose_split(settings, opened, {identity.HELD_OUT: identity.as_text(np.array([5]), "<u4")})
    assert split.training.tolist() == [0, 1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize("exported", [4096, 10])
def test_a_run_and_its_export_know_what_was_not_trained_on(tmp_path, monkeypatch, exported):
    monkeypatch.setattr("jaxdraft.runs.split._EXPORTED", exported)
    run = Finished(tmp_path / "run", range(80))

    def untrained(seen, numbers):
        folder = write_prepared(tmp_path / str(len(numbers)), parity.TARGET, [POOL[n] for n in numbers])
        return np.array(numbers)[seen.untrained(sample_keys(open_prepared(folder)))].tolist()

    whole, short = seen_by(run.folder, []), Seen.from_text(seen_as_text(run.folder))
    for seen in (whole, short):
        assert untrained(seen, [*range(80)] * 2) == sorted(run.validated)
        assert untrained(seen, [90, 91, 91]) == [90, 91, 91]
    assert set(untrained(whole, range(100))) == set(range(100)) - run.trained
    assert run.validated <= set(untrained(short, range(100))) <= set(range(100)) - run.trained
