"""`run` with a server, as far as the features: in one pass and in two."""

import json
import zlib

import numpy as np
import pytest

from jaxdraft.errors import UserError
from jaxdraft.storage.store import Store
from jaxdraft.storage.writer import StoreWriter
from tests.support import tiny
from tests.support.chats import dialogue, write_lines
from tests.support.served import Served
from tests.support.standin import StandIn, made_up_states, shorten_pauses

END, LONGEST = 2, 6
CHATS = [dialogue(*[f"Question {n}", "old", "And then?", "old"][: 2 + 2 * (n % 2)]) for n in range(24)]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture
def standin(tmp_path, monkeypatch):
    """Its replies end before the limit, at it, one token after it, and later."""
    shorten_pauses(monkeypatch)
    with StandIn(tmp_path / "shared", lambda token_ids: made_up_states(token_ids, hidden=32)) as standin:
        standin.reply = lambda prompt: [*range(70, 73 + zlib.crc32(str(prompt).encode()) % 6), END]
        yield standin


@pytest.fixture
def run(jaxdraft, target, tmp_path):
    def run(name, *flags, data=None, code=0):
        data = data or [write_lines(tmp_path / "chats.jsonl", CHATS)]
        command = ["run", "--target", target, "--data-path", *data, "--save-path", tmp_path / name]
        command += ["--regenerate", "--max-new-tokens", LONGEST, "--total-seq-len", 128]
        return jaxdraft(*command, "--stop-after", "extract", *flags, code=code)

    return run


def examples(folder):
    store = Store(folder)
    return list(store.read([(n, 0, length) for n, length in enumerate(store.index.lengths.tolist())]))


def assert_whole(folder):
    """All that training reads is exact, but for what follows an end token that ends a sample."""
    for example in examples(folder):
        states, taught = made_up_states(example.token_ids, hidden=32), example.loss_mask.copy()
        taught[-1] = example.token_ids[-1] != END
        np.testing.assert_array_equal(example.aux_states[:-1], states[:-1, :3])
        np.testing.assert_array_equal(example.last_state[taught], states[taught, 3])
        assert any((example.last_state[-1] == row).all() for row in states[-2:, 3])


def prefills(standin):
    return [r["prompt"] for r in standin.requests if r["max_tokens"] == 1 and len(r["prompt"]) != 24]


def test_one_pass_gives_the_samples_of_two_and_reads_none_again(run, standin, tmp_path):
    run("one", "--vllm-endpoint", standin.endpoint, "--one-pass")
    assert not prefills(standin) and not list(standin.folder.iterdir())
    run("two", "--vllm-endpoint", standin.endpoint)
    one, two = (examples(tmp_path / name / "features") for name in ("one", "two"))
    assert {int(example.token_ids[-1]) == END for example in one} == {True, False}
    for ours, theirs in zip(one, two, strict=True):
        np.testing.assert_array_equal(ours.token_ids, theirs.token_ids)
        np.testing.assert_array_equal(ours.loss_mask, theirs.loss_mask)
    assert_whole(tmp_path / "one" / "features")


def test_the_last_boundary_may_be_an_auxiliary_one_too(run, standin, tmp_path):
    standin.states = lambda token_ids: made_up_states(token_ids, 3, 32)
    run("out", "--vllm-endpoint", standin.endpoint, "--one-pass", "--target-layer-ids", 1, 4, 8)
    example = examples(tmp_path / "out" / "features")[0]
    np.testing.assert_array_equal(example.aux_states[:-1], standin.states(example.token_ids)[:-1])
    mask = example.loss_mask
    np.testing.assert_array_equal(example.last_state[mask], example.aux_states[mask, 2])


def test_a_broken_pass_goes_on_only_with_the_same_states(run, standin, tmp_path):
    flags, states = ["--vllm-endpoint", standin.endpoint, "--one-pass", "--concurrency", 2], standin.states
    standin.faults = lambda prompt, tries: "503" if len(standin.requests) > 20 else None
    run("out", *flags, code=2)
    assert list((tmp_path / "out" / "features").glob("shard-*"))
    standin.faults, standin.states = lambda prompt, tries: None, lambda token_ids: -states(token_ids)
    assert "does not give the states" in run("out", *flags, code=2).err
    standin.states = states
    run("out", *flags)
    assert_whole(tmp_path / "out" / "features")
    assert not list(standin.folder.iterdir())


def test_states_that_were_lost_with_the_process_are_extracted(run, standin, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise UserError("killed")

    flags = ["--vllm-endpoint", standin.endpoint, "--one-pass"]
    with monkeypatch.context() as patch:
        patch.setattr(StoreWriter, "add", lambda self, example: None)
        patch.setattr("jaxdraft.pipeline.stages.extract", fail)
        run("out", *flags, code=2)
    standin.requests.clear()
    run("out", *flags)
    assert {request["max_tokens"] for request in standin.requests} == {1}
    assert_whole(tmp_path / "out" / "features")


def test_a_server_that_gives_only_the_prompts_states_is_refused_at_once(run, standin):
    complete = standin.complete
    standin.complete = lambda body, *others: complete(body | {"kv_transfer_params": {}}, *others)
    assert "leave out --one-pass" in run("out", "--vllm-endpoint", standin.endpoint, "--one-pass", code=2).err
    assert len(standin.requests) == 2


@pytest.mark.parametrize("route", [[], ["--one-pass"]])
def test_a_new_input_is_refused_from_a_server_with_other_states(run, standin, tmp_path, route):
    first, second = (write_lines(tmp_path / f"{n}.jsonl", CHATS[n::2]) for n in range(2))
    flags, states = ["--vllm-endpoint", standin.endpoint, *route], standin.states
    run("out", *flags, data=[first])
    standin.states = lambda token_ids: -states(token_ids)
    assert "does not give the states" in run("out", *flags, data=[second, first], code=2).err
    assert not list((tmp_path / "out").glob("features-2/shard-*"))
    standin.states = states
    run("out", *flags, data=[second, first])


def test_features_that_do_not_fit_keep_the_budget_and_make_way_for_rotation(
    run, standin, tmp_path, monkeypatch
):
    from jaxdraft.pipeline import stages

    budget, remove, sizes = 150_000, stages.remove_store, []

    def measure_and_remove(folder):
        sizes.append(sum(path.stat().st_size for path in folder.glob("shard-*")))
        remove(folder)

    monkeypatch.setattr(stages, "remove_store", measure_and_remove)
    flags = ["--vllm-endpoint", standin.endpoint, "--one-pass", "--rows-per-step", 1]
    run("out", *flags, "--max-store-gib", budget / 2**30)
    assert 0 < sizes[0] < 1.05 * budget and not (tmp_path / "out" / "features").exists()
    assert list((tmp_path / "out" / "turns").rglob("shard-*"))
    standin.requests.clear()
    run("roomy", *flags, "--max-store-gib", 1)
    assert_whole(tmp_path / "roomy" / "features")
    assert not prefills(standin)


def managed(tmp_path, *options):
    served = Served(tmp_path)
    command = served.command("--hidden", 32, *options)
    return served, ["--server-command", command, "--vllm-endpoint", served.endpoint]


@pytest.mark.parametrize("old", [False, True])
def test_one_start_serves_both_stages_and_drops_the_forced_draft_if_it_can(run, tmp_path, old):
    served, flags = managed(tmp_path, *["--old"] * old)
    recorded = write_lines(tmp_path / "weightless.jsonl", [{"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}])
    data = [write_lines(tmp_path / "prompts.jsonl", ["One?", "Two?"]), recorded]
    run("out", *flags, "--one-pass", "--no-regenerate", data=data)
    configs = [each["speculative_config"] for each in served.arguments()]
    assert [each.get("prefill_skip_draft_verification") for each in configs] == [True, None][: 1 + old]
    assert_whole(tmp_path / "out" / "features")
    assert len(examples(tmp_path / "out" / "features-2")) == 1
    assert not served.alive() and not served.files()


@pytest.mark.parametrize("host", [None, "127.0.0.2"])
def test_a_drafter_writes_the_replies_and_is_dropped_for_extraction(run, tmp_path, host):
    drafter = {"method": "eagle3", "model": "drafter"}
    served, flags = managed(
        tmp_path, "--speculative-config", json.dumps(drafter), *["--host", host] * bool(host)
    )
    run("out", *flags)
    writing, extracting = served.arguments()
    assert (writing["speculative_config"], writing["kv_transfer_config"]) == (drafter, None)
    assert extracting["speculative_config"]["method"] == "extract_hidden_states"
    assert writing["host"] == extracting["host"] == (host or "127.0.0.1")
