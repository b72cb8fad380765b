"""Damage to a store is named, and `extract` mends it in place. Nothing else replaces its samples."""

import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from jaxdraft.config.commands import ExtractSettings
from jaxdraft.data.dataset import Sample
from jaxdraft.errors import UserError
from jaxdraft.jobs.extract import extract
from jaxdraft.storage.store import STORE
from tests.support import tiny
from tests.support.features_kit import assert_holds, causal_example, flip, opened, read_all
from tests.support.paths import PARITY
from tests.support.prepared import random_samples, write_prepared
from tests.support.standin import StandIn, made_up_states, shorten_pauses

TARGET = PARITY / "target"
SAMPLES = random_samples(6, lengths=(6, 20))
SHARD = "shard-000002.safetensors"


class Project:
    def __init__(self, folder, standin):
        self.standin, self.store = standin, folder / "store"
        self.data = write_prepared(folder / "prepared", TARGET, SAMPLES)

    def extract(self, read_all=True, **changes):
        settings = {"target": str(TARGET), "data_path": str(self.data), "save_path": self.store}
        server = {"vllm_endpoint": self.standin.endpoint, "concurrency": 1}
        self.standin.requests.clear()
        return extract(ExtractSettings(**settings | server | changes), read_all)

    def asked(self):
        prompts = [request["prompt"] for request in self.standin.requests]
        return [n for n, sample in enumerate(SAMPLES) if sample.token_ids.tolist() in prompts]

    def bytes(self):
        return {path.name: path.read_bytes() for path in self.store.iterdir()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Sample n goes to shard n."""
    shorten_pauses(monkeypatch)
    monkeypatch.setattr("jaxdraft.storage.writer.SHARD_BYTES", 1)
    with StandIn(tmp_path / "shared") as standin:
        standin.models = [{"id": str(TARGET)}]
        yield Project(tmp_path / "project", standin)


@pytest.mark.parametrize("name", [SHARD, "index.safetensors", "manifest.json", "extraction.json"])
def test_a_flipped_bit_is_named_and_mended_to_the_byte(project, capsys, name):
    project.extract(hidden_states_dtype="int8")
    sound, random = project.bytes(), np.random.default_rng(0)
    manifest = STORE.read(project.store)
    for bit in random.integers(8 * len(sound[name]), size=8):
        flip(project.store / name, bit)
        capsys.readouterr()
        project.extract(hidden_states_dtype="int8")
        assert f"{name} cannot be read" in capsys.readouterr().err
        assert project.asked() == ([2] if name == SHARD else [])
        if name == "manifest.json":  # The record of the control prompt goes with it.
            assert STORE.read(project.store) | {"control": manifest["control"]} == manifest
            (project.store / name).write_bytes(sound[name])
        assert project.bytes() == sound


@pytest.mark.parametrize("damage", ["lost", "a later version"])
def test_a_manifest_is_made_again_only_with_the_settings_of_the_shards(project, damage):
    project.extract()
    path = project.store / "manifest.json"
    path.unlink() if damage == "lost" else path.write_text(
        path.read_text().replace('"version": 3', '"version": 4')
    )
    with pytest.raises(UserError, match=r"manifest\.json cannot be read.*jaxdraft extract"):
        opened(project.store)
    with pytest.raises(UserError, match=r"boundaries was \[2, 4, 5\]"):
        project.extract(target_layer_ids=(1, 4, 5))
    project.extract()
    assert project.asked() == [] and len(read_all(opened(project.store))) == 6


def test_a_shard_of_another_store_is_not_taken_for_its_own(project, tmp_path):
    project.standin.states = lambda token_ids: -made_up_states(token_ids)
    project.extract(save_path=tmp_path / "other")
    project.standin.states = made_up_states
    project.extract()
    sound = project.bytes()
    shutil.copy(tmp_path / "other" / SHARD, project.store)
    with pytest.raises(UserError, match=f"{SHARD} cannot be read: it is not the shard"):
        read_all(opened(project.store))
    project.extract()
    assert project.bytes() == sound


def test_a_quick_start_reads_no_sample_until_a_reader_has_met_damage(project, monkeypatch):
    project.extract()
    sound = project.bytes()
    flip(project.store / SHARD, 8 * (len(sound[SHARD]) - 500))
    with monkeypatch.context() as patch:
        patch.setattr("jaxdraft.storage.prepared.Prepared.sample", None)
        assert project.extract(read_all=False)[0] == 6
    with pytest.raises(UserError, match=SHARD):
        read_all(opened(project.store))
    project.extract(read_all=False)
    assert project.bytes() == sound


def test_a_damaged_shard_stays_until_its_states_can_be_had(project):
    project.extract()
    flip(project.store / SHARD, 20_000)
    damaged = project.bytes()
    project.standin.die()
    with pytest.raises(UserError, match="could not be reached"):
        project.extract()
    assert project.bytes().items() >= damaged.items()


def test_a_mended_store_skips_what_it_skipped(project):
    project.standin.faults = lambda prompt, tries: (
        "400" if prompt == SAMPLES[4].token_ids.tolist() and not tries else None
    )
    project.extract(max_bad_share=0.5)
    sound = project.bytes()
    (project.store / SHARD).unlink()
    project.extract(max_bad_share=0.5)
    assert project.bytes() == sound and project.asked() == [2]


def test_the_printed_command_mends_a_moved_project_where_it_is(project, jaxdraft, tmp_path):
    target = shutil.copytree(TARGET, project.store.with_name("target"))
    write_prepared(project.data, target, SAMPLES)
    project.extract(target=str(target))
    moved = project.store.parent.rename(tmp_path / "moved here")
    (moved / "store" / SHARD).unlink()
    with pytest.raises(UserError, match=f"{SHARD} cannot be read: it is missing") as error:
        opened(moved / "store")
    project.standin.requests.clear()
    words = shlex.split(str(error.value).partition("run: jaxdraft ")[2])
    for flag, name in {"--target": "target", "--data-path": project.data.name}.items():
        words[words.index(flag) + 1] = str(moved / name)  # The user names what has moved with the store.
    jaxdraft(*words)
    assert project.asked() == [2] and not project.store.parent.exists()
    assert len(read_all(opened(moved / "store"))) == 6


def test_a_store_of_version_1_is_finished_and_mended_in_its_version(project):
    identity = {"target": str(TARGET), "boundaries": [2, 4, 5], "num_boundaries": 3, "hidden_size": 40}
    STORE.write(project.store, identity | {"version": 1, "last_state_normed": False, "storage": "bfloat16"})
    project.extract()
    sound = project.bytes()
    assert STORE.read(project.store)["version"] == 1 and b"checksums" not in sound[SHARD]
    (project.store / SHARD).write_bytes(b"")
    project.extract()
    assert project.bytes() == sound and project.asked() == [2]


@pytest.mark.parametrize("state", ["finished", "unfinished", "without shards", "without records"])
def test_other_data_replaces_samples_only_when_asked(project, tmp_path, state):
    if state == "unfinished":
        project.standin.faults = lambda prompt, tries: (
            "404" if prompt == SAMPLES[4].token_ids.tolist() else None
        )
        with pytest.raises(UserError, match="404"):
            project.extract()
        project.standin.faults = lambda prompt, tries: None
    else:
        project.extract()
    lost = {"without shards": ["shard-*"], "without records": ["index.*", "extraction.json"]}
    for pattern in lost.get(state, ()):
        for path in project.store.glob(pattern):
            path.unlink()
    other, before = str(write_prepared(tmp_path / "other", TARGET, SAMPLES[2:])), project.bytes()
    with pytest.raises(UserError, match=r"other lacks 2 of its \d samples.*--replace-samples"):
        project.extract(data_path=other)
    assert all(project.bytes()[name] == before[name] for name in before if name != "manifest.json")
    assert project.extract(data_path=other, replace_samples=True)[0] == 4


def test_data_that_only_adds_samples_needs_no_flag(project, tmp_path):
    project.extract(data_path=str(write_prepared(tmp_path / "first", TARGET, SAMPLES[1:4])))
    assert project.extract(read_all=False)[0] == 6 and project.asked() == [0, 4, 5]


def test_a_target_that_training_refuses_is_refused_before_any_work(project, tmp_path):
    target = tiny.write_target(tmp_path / "mixing", tokenizer=False, hc_mult=4)
    with pytest.raises(UserError, match="wrong distribution"):
        project.extract(target=str(target), data_path="not even there")
    assert not project.store.exists()


PROMPT = np.arange(3, 67, dtype=np.int32)
ALIKE = [Sample(np.append(PROMPT, s.token_ids), np.append(PROMPT < 0, s.loss_mask)) for s in SAMPLES]


def asked_of_alike(project):
    prompts = [request["prompt"] for request in project.standin.requests]
    return [n for n, sample in enumerate(ALIKE) if sample.token_ids.tolist() in prompts]


def test_space_is_asked_only_for_what_is_not_shared(project, tmp_path, monkeypatch):
    def extract_with_just_enough(samples, new, prompts):
        size = sum(5 * 64 + len(s.token_ids) * 245 + int(s.loss_mask.sum()) * 80 for s in new)
        size, data = size + prompts * 64 * 240, str(write_prepared(tmp_path / "alike", TARGET, samples))
        size += len(new) * (98 + 96 * (len(new) > prompts)) + size // 2048 + 4000  # tables and checksums
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size - 1))
        with pytest.raises(UserError, match="The features need"):
            project.extract(data_path=data)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size))
        project.extract(data_path=data)

    extract_with_just_enough(ALIKE[:4], SAMPLES[:4], prompts=1)
    extract_with_just_enough(ALIKE, SAMPLES[4:], prompts=0)
    (project.store / "shard-000000.safetensors").unlink()
    extract_with_just_enough(ALIKE, SAMPLES[:1], prompts=1)


@pytest.mark.parametrize("storage", ["bfloat16", "int8"])
def test_a_damaged_beginning_is_mended_without_the_samples_that_borrow_it(project, tmp_path, storage):
    settings = {"data_path": str(write_prepared(tmp_path / "alike", TARGET, ALIKE))}
    project.extract(hidden_states_dtype=storage, **settings)
    sound = project.bytes()
    flip(path := project.store / "shard-000000.safetensors", 4 * path.stat().st_size)
    with pytest.raises(UserError, match=f"{path} cannot be read"):
        list(opened(project.store).read([(5, 0, 70)]))
    project.extract(hidden_states_dtype=storage, **settings)
    assert project.bytes() == sound and asked_of_alike(project) == [0]


def test_a_beginning_whose_sample_was_dropped_is_mended_by_one_that_borrows_it(project, tmp_path):
    project.extract(data_path=str(write_prepared(tmp_path / "alike", TARGET, ALIKE)))
    fewer = str(write_prepared(tmp_path / "fewer", TARGET, ALIKE[1:]))
    project.extract(data_path=fewer, replace_samples=True)
    (project.store / "shard-000000.safetensors").unlink()
    project.extract(data_path=fewer)
    assert len(list(project.store.glob("shard-*"))) == 6
    assert_holds(opened(project.store), [causal_example(s.token_ids, s.loss_mask, 40) for s in ALIKE[1:]])
    project.extract(data_path=fewer)
    assert asked_of_alike(project) == []
