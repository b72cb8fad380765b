import json
import re
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxdraft import hub
from jaxdraft.backends import backend_for
from jaxdraft.config.commands import ExtractSettings
from jaxdraft.data.dataset import Example, Sample
from jaxdraft.jobs.extract import open_writer
from jaxdraft.models.target import read_target_config
from jaxdraft.storage.shards import Shard
from jaxdraft.storage.store import STORE, Store
from tests.support import tiny
from tests.support.paths import PARITY
from tests.support.prepared import random_samples, write_prepared
from tests.support.standin import StandIn, made_up_states, shorten_pauses

TARGET = PARITY / "target"
SAMPLES = random_samples(40)
NUMBERS = {tuple(sample.token_ids.tolist()): number for number, sample in enumerate(SAMPLES)}


@pytest.fixture
def standin(tmp_path, monkeypatch):
    shorten_pauses(monkeypatch)
    with StandIn(tmp_path / "shared") as standin:
        standin.models = [{"id": str(TARGET)}]
        yield standin


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def extract(jaxdraft, tmp_path, store):
    def run(*flags, samples=SAMPLES, server=None, code=0):
        data = write_prepared(tmp_path / "prepared", TARGET, samples)
        flags += ("--vllm-endpoint", server.endpoint, "--concurrency", 4) if server else ()
        return jaxdraft(
            "extract", "--target", TARGET, "--data-path", data, "--save-path", store, *flags, code=code
        )

    return run


def examples(folder):
    store = Store(folder)
    return list(store.read([(number, 0, length) for number, length in enumerate(store.index.lengths)]))


def assert_holds_once(folder, samples):
    for example, sample in zip(examples(folder), samples, strict=True):
        states, mask = made_up_states(sample.token_ids), sample.loss_mask
        np.testing.assert_array_equal(example.token_ids, sample.token_ids)
        np.testing.assert_array_equal(example.aux_states, states[:, :3])
        np.testing.assert_array_equal(example.last_state[mask], states[mask, 3])
    digests = [digest for path in folder.glob("shard-*") for digest in Shard(path).digests()]
    assert len(digests) == len(set(digests))


def asked_for(standin):
    return sorted(
        NUMBERS[key] for request in standin.requests if (key := tuple(request["prompt"])) in NUMBERS
    )


def test_the_built_in_target_gives_transformers_states(extract, store):
    stored = load_file(PARITY / "samples.safetensors")
    samples = [Sample(stored[f"{n}.token_ids"], stored[f"{n}.loss_mask"].astype(bool)) for n in range(5)]
    printed = extract("--hidden-states-dtype", "float32", samples=samples)
    assert "5 samples" in printed.out and "[2, 4, 5]" in printed.err
    for number, example in enumerate(examples(store)):
        states, mask = stored[f"{number}.hidden_states"], example.loss_mask
        np.testing.assert_allclose(example.aux_states, states[:, :3], atol=1e-4)
        np.testing.assert_allclose(example.last_state[mask], states[mask, 3], atol=1e-4)


def test_an_unruly_server_that_dies_loses_and_doubles_nothing(extract, standin, store):
    def faults(prompt, tries):
        number = NUMBERS.get(tuple(prompt), 0)
        if number == 25:
            return "die"
        return (
            ["slow", "late", "429", "500", "wrong ids", "wrong file", "hang up"][number % 7]
            if tries < 2
            else None
        )

    standin.faults = faults
    *earlier, last_message = extract(server=standin, code=2).err.splitlines()
    assert any("fault 429); retry 2 of 3" in line for line in earlier)
    assert "could not be reached" in last_message and "refused" in last_message and "again" in last_message
    kept = {digest for path in store.glob("shard-*") for digest in Shard(path).digests()}
    assert 20 <= len(kept) < 40

    with StandIn(standin.folder) as restarted:
        restarted.faults = lambda prompt, tries: "late"
        assert "skipped" not in extract(server=restarted).err
    assert len(asked_for(restarted)) == 40 - len(kept)
    assert_holds_once(store, SAMPLES)
    assert not list(standin.folder.iterdir())


@pytest.mark.parametrize(
    ("fault", "cause"), [("500", "fault 500"), ("429", "fault 429"), ("never writes", "disk")]
)
def test_a_server_that_breaks_is_blamed_not_the_data(extract, standin, fault, cause):
    standin.faults = lambda prompt, tries: fault if len(standin.requests) > 10 else None
    printed = extract("--max-retries", 1, server=standin, code=2).err
    assert cause in printed.splitlines()[-1] and "skipped" not in printed


def test_with_no_server_it_prints_the_command_and_binds_to_nothing(extract, standin, store):
    standin.die()
    printed = extract("--target-layer-ids", 1, 3, 7, server=standin, code=2).err
    assert "could not be reached" in printed and '"eagle_aux_hidden_state_layer_ids":[1,3,7,8]' in printed
    assert not store.exists()


def test_a_target_that_only_a_server_can_run_gets_the_command(jaxdraft, store, tmp_path):
    target = tiny.write_target(tmp_path / "target", tokenizer=False, model_type="kimi_k2")
    data = write_prepared(tmp_path / "prepared", target, SAMPLES)
    printed = jaxdraft("extract", "--target", target, "--data-path", data, "--save-path", store, code=2).err
    assert "--vllm-endpoint" in printed and f"vllm serve {target}" in printed and "[2,4,5,8]" in printed


def test_bad_samples_are_listed_and_a_finished_store_needs_nothing(extract, standin, store, monkeypatch):
    too_long = np.full(read_target_config(str(TARGET)).max_positions + 1, 5)
    samples = SAMPLES + [Sample(token_ids, token_ids > 0) for token_ids in (np.array([5, 160]), too_long)]
    standin.faults = lambda prompt, tries: {3: "nan", 4: "400"}.get(NUMBERS.get(tuple(prompt)))
    assert "raise --max-bad-share" in extract(samples=samples, server=standin, code=2).err
    printed = extract("--max-bad-share", 0.1, samples=samples, server=standin).err
    skipped = json.loads((store / "extraction.json").read_text())["skipped"]
    for line, reason in {4: "NaN", 5: "fault 400", 41: "token id 160", 42: "the target reads"}.items():
        assert reason in skipped[f"line {line}"] and f"skipped line {line}:" in printed
    assert_holds_once(store, SAMPLES[:3] + SAMPLES[5:])

    standin.die()
    monkeypatch.setattr("jaxdraft.backends.builtin.load_target", None)
    before = {path: path.stat().st_mtime_ns for path in store.iterdir()}
    for server in (standin, None):
        assert "38 samples" in extract(samples=samples, server=server).out
    assert {path: path.stat().st_mtime_ns for path in store.iterdir()} == before


def test_all_nan_is_an_error_long_before_the_end(extract, standin):
    standin.faults = lambda prompt, tries: "nan"
    assert "NaN" in extract(server=standin, code=2).err.splitlines()[-1]
    assert len(asked_for(standin)) < 10


def test_changed_data_costs_only_its_new_samples(extract, standin, store):
    extract(samples=SAMPLES[:30], server=standin)
    standin.requests.clear()
    changed = SAMPLES[:4:-1] + SAMPLES[-2:]
    extract("--replace-samples", samples=changed, server=standin)
    assert asked_for(standin) == list(range(30, 40))
    assert_holds_once(store, changed)


@pytest.mark.parametrize("zeroed", [False, True])
def test_a_lost_shard_is_made_again(extract, standin, store, zeroed):
    extract(server=standin)
    shard = next(store.glob("shard-*"))
    shard.write_bytes(bytes(shard.stat().st_size)) if zeroed else shard.unlink()
    extract(server=standin)
    assert_holds_once(store, SAMPLES)


def test_what_was_handed_to_the_writer_is_not_computed_again(extract, standin, store, tmp_path):
    settings = ExtractSettings(target=str(TARGET), data_path=str(tmp_path / "prepared"), save_path=store)
    with open_writer(settings, backend_for(settings, (2, 4, 5))) as writer:
        for sample in SAMPLES[:9:-1]:
            states = made_up_states(sample.token_ids)
            writer.add(Example(sample.token_ids, sample.loss_mask, states[:, :3], states[:, 3]))
    extract(server=standin)
    shortest = min(range(39, 9, -1), key=lambda number: len(SAMPLES[number].token_ids))
    assert asked_for(standin) == [*range(10), shortest]  # which shows that the server's states are the same
    assert_holds_once(store, SAMPLES)


def test_a_store_larger_than_the_disk_is_refused_before_its_first_byte(extract, standin, store, monkeypatch):
    size = sum(len(s.token_ids) * (5 + 3 * 80) + int(s.loss_mask.sum()) * 80 for s in SAMPLES)
    size += 40 * 98 + size // 2048 + 4000  # tables, checksums and headers
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size - 1))
    assert f"need {size / 1000:.0f} kB" in extract(server=standin, code=2).err
    assert not store.exists() and not standin.requests
    extract("--hidden-states-dtype", "int8", server=standin)
    assert len(examples(store)) == 40


def test_other_settings_and_other_targets_are_refused(extract, standin, tmp_path):
    extract(server=standin)
    assert "boundaries was [2, 4, 5]" in extract("--target-layer-ids", 1, 4, 5, code=2).err
    other = tiny.write_target(tmp_path / "target", tokenizer=False)
    assert f"was prepared for {TARGET}" in extract("--target", other, code=2).err


def other_layer(token_ids):
    states = made_up_states(token_ids)
    states[:, 1] = states[:, 1] + states[:, 0] / 4
    return states


@pytest.mark.parametrize("recorded", [True, False])
def test_a_server_with_other_states_is_refused_at_the_start_and_one_that_rounds_is_not(
    extract, standin, store, recorded
):
    extract(samples=SAMPLES[:30], server=standin)
    if not recorded:
        STORE.write(store, STORE.read(store) | {"control": None})
    standin.states = other_layer
    message, command, *_ = (
        extract(server=standin, code=2).err.partition("The server does not")[2].splitlines()
    )
    assert re.search(r"begun with: they differ by 2\d% at boundary 4\. ", message) and "vllm serve" in command
    assert_holds_once(store, SAMPLES[:30])
    standin.states = lambda token_ids: made_up_states(token_ids).astype(np.float32) * 1.03
    assert "40 samples" in extract(server=standin).out


def test_a_server_that_comes_back_with_other_states_adds_none_of_them(extract, standin, store):
    def restart(prompt, tries):
        if len(standin.requests) == 20:
            time.sleep(0.1)  # Those under way end.
            standin.states = other_layer
        return "hang up" if 20 <= len(standin.requests) < 24 else None

    standin.faults = restart
    printed = extract(server=standin, code=2).err
    assert "no longer gives the states" in printed and "at boundary 4" in printed and "is kept" in printed
    standin.states = made_up_states
    extract(server=standin)
    assert_holds_once(store, SAMPLES)


def test_a_built_in_target_with_other_weights_is_refused(extract, store, tmp_path, jaxdraft):
    target = shutil.copytree(TARGET, tmp_path / "target")

    def run(samples, code=0):
        data = write_prepared(tmp_path / "prepared", target, samples)
        return jaxdraft("extract", "--target", target, "--data-path", data, "--save-path", store, code=code)

    run(SAMPLES[:1])
    run(SAMPLES[:2])
    weights = load_file(target / "model.safetensors")
    weights["model.layers.4.mlp.down_proj.weight"] = -weights["model.layers.4.mlp.down_proj.weight"]
    save_file(weights, target / "model.safetensors")
    assert "made for other weights" in run(SAMPLES[:3], code=2).err
    STORE.write(store, STORE.read(store) | {hub.FINGERPRINT: ""})  # as earlier releases left it
    assert re.search(r"differ by \d+% at boundary 5, \d+% in the last", run(SAMPLES[:3], code=2).err)


def test_prepare_and_extract_share_one_server(jaxdraft, standin, store, tmp_path):
    target = tiny.write_target(tmp_path / "target")
    standin.models = [{"id": target}]
    (prompts := tmp_path / "prompts.txt").write_text("Short\nA longer one\nRefused, being the longest\n")
    standin.states = lambda token_ids: made_up_states(token_ids, hidden=32)
    standin.reply = lambda prompt: [70] * (1 if len(prompt) < 30 else 9) + [2]
    standin.faults = lambda prompt, tries: "400" if len(prompt) > 40 else None
    common = ("--target", target, "--vllm-endpoint", standin.endpoint, "--max-bad-share", 0.5)
    prepared = tmp_path / "prepared"
    printed = jaxdraft(
        "prepare", *common, "--data-path", prompts, "--save-path", prepared, "--max-new-tokens", 4
    )
    assert "fault 400" in printed.err and "cut short" in printed.err
    jaxdraft("extract", *common, "--data-path", prepared, "--save-path", store)
    assert [e.token_ids[e.loss_mask].tolist() for e in examples(store)] == [[70, 2], [70] * 4]
    assert not list(standin.folder.iterdir())
