"""A rotation gives the trainer what a whole store gives it. Nothing here trains."""

import json
from contextlib import suppress

import numpy as np
import pytest

from jaxdraft import files, timing
from jaxdraft.cli.main import parse_command
from jaxdraft.errors import UserError
from jaxdraft.pipeline.plan import planned_run, sizes_of
from jaxdraft.pipeline.sizes import Footprint
from jaxdraft.runs import manifest
from jaxdraft.runs.folder import RUN
from tests.support import parity, rotations
from tests.support.prepared import write_prepared
from tests.support.rotations import (
    NOT_FINITE,
    REFUSED,
    TOO_LONG,
    Killed,
    Rig,
    budget,
    on_disk,
    trained,
    validated,
)
from tests.support.training import briefly

FAULTS = (TOO_LONG, REFUSED, NOT_FINITE)
BY_HAND = ["--vllm-endpoint", "http://127.0.0.1:9"]  # The rig answers in its place.


@pytest.fixture
def rig(monkeypatch):
    return Rig().install(monkeypatch)


def inputs(folder, *faults, count=30, seed=0):
    """An input for each dictionary of faults by sample. Sample n of every input is called "line n+1"."""
    random = np.random.default_rng(seed)
    parts = [[rotations.sample(random, 20, each.get(n)) for n in range(count)] for each in faults]
    paths = [write_prepared(folder / f"{seed}-{n}", parity.TARGET, part) for n, part in enumerate(parts)]
    return ["--data-path", *paths]


def assert_alike(rotated, whole):
    rotated, whole = rotated / "training", whole / "training"
    assert trained(rotated) == trained(whole) != [] and validated(rotated) == validated(whole)
    for key in (manifest.DATA, manifest.HELD_OUT, manifest.LEFT_OUT):
        assert RUN.read(rotated)[key] == RUN.read(whole)[key]


def footprint(*flags):
    run = planned_run(parse_command(["plan", *map(str, [*rotations.FLAGS, *briefly(*flags)])])[1])
    return Footprint.of(run, sizes_of(run), 0)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))])
def test_whatever_is_skipped_rerun_or_killed(rig, tmp_path, seed):
    random = np.random.default_rng(seed)
    folder, paths = tmp_path, []
    for number in range(random.integers(1, 4)):
        faults = random.choice([0, *FAULTS], 12, p=[0.7, 0.1, 0.1, 0.1])
        samples = [rotations.sample(random, random.choice([12, 30, 90]), each) for each in faults]
        samples += [samples[0], *rotations.chats(random, 2, 3)]
        name = f"week {number}/{random.choice(['log', 'chats'])}"
        paths.append(write_prepared(folder / name, parity.TARGET, random.permutation(samples)))
    flags = [
        *("--data-path", *paths, "--data-weights", *random.choice([0.5, 1, 2], len(paths))),
        *(
            "--epochs",
            random.integers(1, 3),
            "--rows-per-step",
            random.integers(1, 3),
            "--seed",
            seed,
        ),
        *("--train-data-ratio", random.choice([0.8, 1]), "--max-validation-tokens", 100),
        *("--max-bad-share", 0.9),
    ]
    rig.run(folder / "whole", *flags)
    while True:
        rig.devices, rig.lives = random.choice([1, 2, 8]).item(), random.integers(5, 60)
        by_hand = BY_HAND * random.integers(2)
        before = on_disk(folder / "rotated", but=timing.TIMES)
        with suppress(Killed):
            if not rig.run(folder / "rotated", *flags, *budget(random.integers(400, 460)), *by_hand):
                break
            assert on_disk(folder / "rotated", but=timing.TIMES) != before
    assert (folder / "rotated" / "turns").exists() or footprint(*flags).store < 460 * rotations.TOKEN_BYTES
    assert_alike(folder / "rotated", folder / "whole")


def test_a_sample_that_is_too_long_changes_nothing(rig, tmp_path):
    good = [rotations.sample(np.random.default_rng(n), 20) for n in range(40)]
    long = rotations.sample(np.random.default_rng(0), 0, TOO_LONG)
    for name, samples, limit in (("whole", good, []), ("rotated", [long, *good], budget(200))):
        data = write_prepared(tmp_path / f"for {name}", parity.TARGET, samples)
        rig.run(tmp_path / name, "--data-path", data, *limit)
    assert_alike(tmp_path / "rotated", tmp_path / "whole")


def test_a_rotation_may_hold_nothing_but_bad_samples_and_asks_for_each_once(rig, tmp_path):
    flags = [*inputs(tmp_path, dict.fromkeys(range(27), REFUSED)), "--max-bad-share", 1, "--epochs", 2]
    rig.run(tmp_path / "rotated", *flags, *budget(130))
    assert sum(each.token_ids[-1] == REFUSED for each in rig.asked) == 27
    rig.run(tmp_path / "whole", *flags)
    assert_alike(tmp_path / "rotated", tmp_path / "whole")


@pytest.mark.parametrize("limit", [[], budget(200)])
@pytest.mark.parametrize("kinds", [[each] * 4 for each in FAULTS] + [[*FAULTS, REFUSED]])
@pytest.mark.slow
def test_the_bad_share_is_of_the_whole_job(rig, tmp_path, limit, kinds):
    """Of 60 samples, three may be bad, wherever they are."""
    first = dict(zip((0, 1, 2), kinds, strict=False))
    rig.run(tmp_path / "three", *inputs(tmp_path, first, {}), *limit)
    with pytest.raises(UserError, match="4 of 60 samples are unusable"):
        rig.run(tmp_path / "four", *inputs(tmp_path, first, {0: kinds[3]}, seed=1), *limit)


def test_held_out_samples_beyond_the_budget_change_no_step(rig, tmp_path, capsys):
    flags = [*inputs(tmp_path, {}, {}), "--train-data-ratio", 0.7]
    rig.run(tmp_path / "whole", *flags)
    rig.run(tmp_path / "rotated", *flags, *budget(200))
    rotated, whole = tmp_path / "rotated" / "training", tmp_path / "whole" / "training"
    assert trained(rotated) == trained(whole) and set(validated(rotated)) < set(validated(whole))
    assert "room for 5 of the 18 held-out samples" in capsys.readouterr().err


@pytest.mark.parametrize("commands", [1, 2, 3], ids=["extracted", "trained", "extracted again"])
def test_a_wrong_flag_changes_nothing_and_the_right_command_goes_on(rig, tmp_path, commands):
    data, out = inputs(tmp_path, {}, count=40), tmp_path / "out"
    right = [*budget(200), *BY_HAND]
    for _ in range(commands):
        rig.run(out, *data, *right)
    wrong = {
        "target-layer-ids was": [*data, *right, "--target-layer-ids", 1, 3, 6],
        "hidden-states-dtype was": [*data, *right, "--hidden-states-dtype", "int8"],
        "seed was": [*data, *right, "--seed", 1],
        "total.seq.len was": [*data, *right, "--total-seq-len", 48],
        "other samples|the data set was": [*inputs(tmp_path, {}, count=40, seed=1), *right],
        "Give --max-store-gib again": [*data, *BY_HAND],
    }
    if commands > 1:
        wrong["max-steps"] = [*data, *right, "--max-steps", 1]
    before = on_disk(out)
    for cause, flags in wrong.items():
        with pytest.raises(UserError, match=cause):
            rig.run(out, *flags)
        assert on_disk(out) == before, cause
    while rig.run(out, *data, *right):
        pass
    assert len(rig.asked) == 40
    rig.run(tmp_path / "whole", *data)
    assert_alike(out, tmp_path / "whole")


def test_a_first_rotation_for_other_devices_is_kept_and_both_counts_are_named(rig, tmp_path):
    flags, out = [*inputs(tmp_path, {}, count=80), *budget(450), *BY_HAND], tmp_path / "out"
    rig.run(out, *flags)
    rig.devices, before = 4, on_disk(out)
    with pytest.raises(UserError, match="the number of devices was 1, and is now 4"):
        rig.run(out, *flags)
    assert on_disk(out) == before
    assert "Start the server" in rig.run(out, *flags, "--rows-per-step", 1) and trained(out / "training")


def test_a_step_that_cannot_fit_is_refused_before_the_first_rotation(rig, tmp_path):
    random = np.random.default_rng(0)
    samples = [rotations.sample(random, length) for length in [*[20] * 60, 250]]
    data = write_prepared(tmp_path / "data", parity.TARGET, samples)
    with pytest.raises(UserError, match="the rows of step"):
        rig.run(tmp_path / "out", "--data-path", data, "--train-data-ratio", 1, *budget(150))
    assert not rig.asked and not (tmp_path / "out" / "turns").exists()


@pytest.mark.parametrize(("limit", "lives"), [([], 61), (budget(400), 45), (budget(400), 10)])
def test_a_run_keeps_the_numbering_that_an_earlier_release_gave_it(rig, tmp_path, monkeypatch, limit, lives):
    """That numbered a whole store's samples, or in rotation all, and listed skipped ones by their places."""
    flags = [*inputs(tmp_path, {4: TOO_LONG}, {5: REFUSED, 9: NOT_FINITE}), "--train-data-ratio", 1, *limit]
    with monkeypatch.context() as patch:
        patch.setattr("jaxdraft.pipeline.stages._with_parts", lambda data, *_: data)
        rig.run(tmp_path / "unbroken", *flags)
        rig.lives = lives
        with pytest.raises(Killed):
            rig.run(tmp_path / "out", *flags)
    assert bool(trained(tmp_path / "out" / "training")) == (lives > 10)
    for path in (tmp_path / "out").rglob("extraction.json"):
        record = files.verified(json.loads(path.read_text()), path)
        del record["skipped_by_number"]
        files.write_json(path, files.with_checksum(record))
    rig.run(tmp_path / "out", *flags)
    assert_alike(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ([], 700),
        (["--epochs", 2, "--target-layer-ids", 2, 4, 8], 600),
        (["--hidden-states-dtype", "int8", "--train-data-ratio", 0.7], 250),
        (["--hidden-states-dtype", "int4"], 150),
    ],
)
def test_plan_gives_the_bytes_and_rotations_of_conversations_with_many_replies(rig, tmp_path, flags, tokens):
    random = np.random.default_rng(0)
    samples = [*rotations.chats(random, 12, 6), rotations.sample(random, 0, TOO_LONG)]
    flags = ["--data-path", write_prepared(tmp_path / "data", parity.TARGET, samples), *flags]
    rig.run(tmp_path / "rotated", *flags, *budget(tokens))
    planned = footprint(*flags, *budget(tokens))
    assert planned.rotations == rig.starts > 2
    assert planned.extracted_tokens == sum(len(each.token_ids) for each in rig.asked)
    rig.run(tmp_path / "whole", *flags, "--stop-after", "extract")
    stored = sum(path.stat().st_size for path in (tmp_path / "whole" / "features").iterdir())
    assert footprint(*flags).store == pytest.approx(stored, rel=0.03)
