"""Jobs of 1,000 samples of 100 tokens for the parity target, half supervised, with a tenth held out."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from jaxdraft.backends import measure
from jaxdraft.cli.main import parse_command
from jaxdraft.data.codecs import CODECS
from jaxdraft.data.dataset import Sample
from jaxdraft.data.views import AssumedSamples
from jaxdraft.errors import UserError
from jaxdraft.pipeline.plan import Decoding, Forecast, TargetRates, planned_run, sizes_of
from jaxdraft.pipeline.sizes import Footprint
from tests.support import parity, training
from tests.support.prepared import write_prepared
from tests.support.standin import StandIn

JOB = [
    "--target",
    parity.TARGET,
    "--samples",
    1000,
    "--mean-tokens",
    100,
    "--total-seq-len",
    1024,
    "--epochs",
    2,
]
RATES = ["--regenerate", "--generation-rate", 5, "--extraction-rate", 10, "--server-start-minutes", 28]
GIB, CHECKPOINT = 2**30, 1_000_000
# Three states of 40 values for every token and a fourth for half of them, then an id and a mask.
# A sample has about 100 bytes of tables, or 200 if it shares a prefix.
STORE, OTHERS = 100_000 * (3.5 * 40 * 2 + 5) + 1000 * 100, 100_000 * 5 + 6 * CHECKPOINT


def run_of(*flags):
    return planned_run(parse_command(["plan", *map(str, [*JOB, *flags])])[1])


def figures_of(*flags, fits=True):
    run = run_of(*flags)
    return Forecast(run, sizes_of(run), TargetRates.of(run), 100.0, CHECKPOINT, fits).result().figures


@pytest.mark.parametrize(
    ("count", "mean", "share"), [(1, 2, 1), (7, 3, 0.001), (1000, 2000, 0.25), (4, 9, 0.5)]
)
def test_assumed_samples_have_the_mean_and_each_a_target(count, mean, share):
    samples = AssumedSamples.of(count, mean, share)
    masks = [samples.sample(number).loss_mask for number in range(count)]
    assert sum(map(len, masks)) == count * mean and all(mask[-1] and not mask[0] for mask in masks)
    assert samples.index.supervised_tokens == sum(map(np.sum, masks))
    assert samples.index.supervised_tokens == pytest.approx(count * mean * share, abs=count)


def test_a_whole_store_is_extracted_once():
    found = figures_of(*RATES, "--data-path", "unread", "--disk-gib", 1.01 * (STORE + OTHERS) / GIB)
    assert (found["turns"], found["max_store_gib"], found["feasible"]) == (1, None, True)
    assert sum(found["job_bytes"].values()) == pytest.approx(STORE + OTHERS, rel=0.001)
    seconds = {name: hours * 3600 for name, hours in found["hours"].items()}
    expected = {
        "generating": 10_000 + 5000,  # the replies, and the prompts' prefill
        "extracting": 10_000,
        "training": 1800,
        "validating": 2 * 100 / 3,  # after step 100, and after the last
        "starting": 2 * 28 * 60 + 120,
    }
    assert seconds == pytest.approx(expected, rel=0.05)
    assert found["total_hours"] == pytest.approx(sum(found["hours"].values()))


def test_in_rotation_every_epoch_extracts_and_every_rotation_starts():
    found = figures_of(*RATES, "--disk-gib", (1.1 * STORE / 2 + OTHERS) / GIB)
    assert found["max_store_gib"] == pytest.approx(STORE / 2 / GIB, rel=0.01)
    # Of 50,000 tokens, 10,000 are held out. Two epochs of 90,000 pass through the rest, but the rotation
    # in which the first ends has a ninth of the second's samples already.
    assert found["turns"] == 5 and found["hours"]["starting"] == pytest.approx(2.5 + 28 / 60)
    assert found["hours"]["extracting"] * 3600 == pytest.approx(19_000 - 3750 / 10, rel=0.02)
    assert f"--max-store-gib {found['max_store_gib']}, in 5 rotations" in found["verdict"]
    assert "with extracting the longest" in found["verdict"]


def test_the_held_out_samples_take_at_most_half():
    # Of 12,500 tokens, 6,250 are left, which hold 6 steps. The run has about 176.
    assert figures_of("--max-store-gib", STORE / 8 / GIB)["turns"] == 30


@pytest.mark.parametrize("ratio", [0.9, 0.999, 1])
def test_the_least_disk_that_a_refusal_names_is_enough(ratio):
    def footprint(*flags):
        run = run_of("--train-data-ratio", ratio, *flags)
        return Footprint.of(run, sizes_of(run), CHECKPOINT)

    least = footprint("--disk-gib", 1e-6).least
    assert footprint("--disk-gib", least / GIB).rotations
    assert footprint("--disk-gib", (OTHERS + 0.95 * (least - OTHERS)) / GIB).rotations is None


@pytest.mark.parametrize(
    ("flags", "fits", "feasible", "verdict"),
    [
        ([], True, True, "Without rotation it needs .* More than .* hours: the target's rates are not known"),
        (["--disk-gib", 0.001], True, False, "too small, even in rotation: the job needs at least 0.01 GiB"),
        (["--max-store-gib", 1e-5], True, False, "does not hold one step's features"),
        (
            ["--max-store-gib", 1, "--disk-gib", 0.03],
            True,
            True,
            "too small for --max-store-gib 1. .* need none",
        ),
        (["--disk-gib", 1], False, False, "The step does not fit the GPUs"),
    ],
)
def test_verdicts(flags, fits, feasible, verdict):
    found = figures_of(*flags, fits=fits)
    assert re.search(verdict, found["verdict"]) and found["feasible"] == feasible
    assert found["total_hours"] is None and found["hours"]["extracting"] is None


def test_prepared_data_counts_a_shared_prefix_once_and_features_are_not_rotated(tmp_path):
    def figures(*flags):
        words = ["plan", "--target", parity.TARGET, "--total-seq-len", 256, "--data-path", prepared, *flags]
        run = planned_run(parse_command(list(map(str, words)))[1])
        return Forecast(run, sizes_of(run), TargetRates.of(run), 100.0, CHECKPOINT, True).result().figures

    samples = [Sample(np.array([*range(90), *[100 + n] * 10]), np.arange(100) >= 90) for n in range(50)]
    prepared = write_prepared(tmp_path / "prepared", parity.TARGET, samples)
    alone = figures()
    assert alone["job_bytes"]["features"] < 0.2 * 5000 * 3 * 40 * 2 + 50 * 200
    assert "generating" not in alone["hours"]
    mixed = figures(training.uneven_store(tmp_path / "store"), "--max-store-gib", 1e-5)
    assert mixed["job_bytes"] == alone["job_bytes"] and "rotation cannot be mixed" in mixed["verdict"]


def test_online_needs_no_store_and_extracts_while_it_trains():
    found = figures_of(*RATES, "--online", "--disk-gib", 1.01 * OTHERS / GIB)
    hours = found["hours"]
    assert found["feasible"] and not found["job_bytes"]["features"]
    assert found["total_hours"] == pytest.approx(sum(hours.values()) - hours["training"])


def test_a_writer_that_is_slower_than_the_server_sets_the_pace(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    found = figures_of("--extraction-rate", 1e12, "--hidden-states-dtype", "int4")
    assert found["hours"]["extracting"] * 3600 == pytest.approx(STORE / CODECS["int4"].write_rate, rel=0.01)
    assert "writer" in found["hours_from"]["extracting"]


def test_one_pass_starts_one_server_and_extracts_only_in_rotation():
    two, one = figures_of(*RATES), figures_of(*RATES, "--one-pass")
    assert "extracting" not in one["hours"] and one["hours"]["starting"] == 0.5
    assert one["hours"]["generating"] > two["hours"]["generating"] and one["routes"] == two["routes"]
    assert (one["total_hours"], two["total_hours"]) == (
        one["routes"]["one_pass"],
        one["routes"]["two_passes"],
    )
    rotated = figures_of(*RATES, "--max-store-gib", STORE / 2 / GIB)
    assert rotated["routes"]["one_pass"] > rotated["total_hours"] and rotated["faster_route"] == "two_passes"
    assert figures_of(*RATES[1:])["routes"] is None and figures_of("--regenerate")["faster_route"] is None


KIMI = ["--config", "kimi-k2.5", "--devices", 8, "--generation-rate", 2250, "--extraction-rate", 7000]
FP8 = ["--server-command", "vllm serve kimi --kv-cache-dtype fp8"]
QWEN = ["--config", "qwen3-8b", "--generation-rate", 3400, "--extraction-rate", 24_000]


@pytest.mark.parametrize(
    ("flags", "tokens", "requests", "order"),
    [
        (KIMI, 2000, (120, 66), ["one_pass_without_draft", "two_passes", "one_pass"]),
        ([*KIMI, *FP8], 2000, (128, 91), ["one_pass_without_draft", "two_passes", "one_pass"]),
        ([*KIMI, *FP8], 8000, (60, 22), ["two_passes", "one_pass_without_draft", "one_pass"]),
        (QWEN, 2000, (128, 128), ["one_pass_without_draft", "one_pass", "two_passes"]),
    ],
)
def test_one_pass_wins_where_the_states_leave_room_for_the_requests(flags, tokens, requests, order):
    job = ["--regenerate", "--samples", 1000, "--mean-tokens", tokens, "--server-start-minutes", 0]
    run = planned_run(parse_command(["plan", *map(str, [*flags, *job])])[1])
    found = Forecast(run, sizes_of(run), TargetRates.of(run), 3e5, CHECKPOINT, True).result().figures
    assert tuple(map(Decoding(run).requests, (False, True))) == pytest.approx(requests, abs=1)
    assert sorted(found["routes"], key=found["routes"].get) == order
    assert found["faster_route"] == next(name for name in order if name != "one_pass_without_draft")


def test_a_probe_divides_what_the_server_did_by_its_time(tmp_path, monkeypatch):
    with StandIn(tmp_path) as standin:
        standin.models = None
        monkeypatch.setattr(measure, "time", SimpleNamespace(monotonic=lambda: len(standin.requests) / 2))
        flags = ["--probe", "--vllm-endpoint", standin.endpoint, "--concurrency", 2, "--regenerate"]
        assert TargetRates.of(run_of(*flags)) == TargetRates(
            (3 * 2, "probed"), (pytest.approx(200, rel=0.1), "probed")
        )
        asked = len(standin.requests)
        TargetRates.of(run_of(*flags, *RATES))
        assert len(standin.requests) == asked
        with pytest.raises(UserError, match=r"--probe sent a sample of 5,000 tokens, but .* maximum context"):
            TargetRates.of(run_of(*flags, "--samples", 10, "--mean-tokens", 5000, "--total-seq-len", 8192))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--probe"], "needs --vllm-endpoint"), (["--disk-gib", "1"], "give --samples")]
)
def test_a_flag_that_could_do_nothing_is_refused(flags, cause):
    with pytest.raises(UserError, match=cause):
        parse_command(["plan", "--target", "T", *flags])
