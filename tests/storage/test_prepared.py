"""Prepared data: damage is named and mended, a folder knows what it was made from, and old folders open."""

import random
import re
import shutil

import pytest

from jaxdraft import files
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.errors import UserError
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.text import folder as prepared_folder
from jaxdraft.text.corpus import open_corpus
from jaxdraft.text.prepare import prepare_data
from tests.support.chats import dialogue, write_lines
from tests.support.paths import DATA
from tests.support.tiny import CHATML, write_target, write_tokenizer

FORMATS = DATA / "formats"
# What the stored examples were made from.
RECORDS = [
    {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]},
    {"input_ids": [8, 9, 10, 11, 12], "loss_mask": [0, 1, 0, 1, 1]},
    {},
    {"input_ids": [13, 14], "loss_mask": [0, 1]},
]
EXPECTED = [(f"in.jsonl, line {n}", *record.values()) for n, record in enumerate(RECORDS, 1) if record]
SHARDS = ["shard-000000.safetensors", "shard-000001.safetensors"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared_folder, "_CONVERSATIONS_A_SHARD", 2)
    monkeypatch.chdir(write_lines(tmp_path / "project" / "in.jsonl", RECORDS).parent)
    return tmp_path / "project"


def prepare(**changes):
    given = {"target": "owner/target", "data_path": "in.jsonl", "save_path": "out", "max_bad_share": 0.5}
    return prepare_data(PrepareSettings(**given | changes), None)


def read(folder):
    prepared = open_prepared(folder)
    samples = map(prepared.sample, range(len(prepared)))
    return [(prepared.place(n), s.token_ids.tolist(), s.loss_mask.tolist()) for n, s in enumerate(samples)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


@pytest.mark.parametrize("name", ["manifest.json", "skipped.jsonl", *SHARDS])
def test_a_flipped_bit_is_harmless_or_named_and_the_same_command_mends_it(project, name):
    counts = prepare()
    sound, path = contents(project / "out"), project / "out" / name
    for bit in random.Random(name).sample(range(8 * len(sound[name])), 40):
        path.write_bytes(flipped(sound[name], bit))
        try:
            assert read("out") == EXPECTED, bit
            assert open_prepared("out").target == "owner/target", bit
        except UserError as error:
            assert name in str(error), bit
        assert prepare() == counts and read("out") == EXPECTED, bit
        assert contents(project / "out") | {name: sound[name]} == sound, bit
        assert name != "skipped.jsonl" or path.read_bytes() == sound[name], bit


def test_a_changed_token_id_is_found_by_every_reader(project):
    prepare()
    path = project / "out" / SHARDS[1]
    sound = path.read_bytes()
    path.write_bytes(flipped(sound, 8 * (len(sound) - 4)))
    prepared = open_prepared("out")
    for use in (lambda: prepared.sample(2), prepared.token_counts):
        with pytest.raises(UserError, match=f"{SHARDS[1]}.*`jaxdraft prepare`.* repairs it"):
            use()
    prepare()
    assert path.read_bytes() == sound


@pytest.mark.parametrize("name", ["manifest.json", SHARDS[0]])
@pytest.mark.parametrize("kept", [None, 0, 200])
def test_a_file_that_is_lost_or_cut_short_is_written_again(project, name, kept):
    prepare()
    sound, path = contents(project / "out"), project / "out" / name
    path.unlink()
    if kept is not None:
        path.write_bytes(sound[name][:kept])
    with pytest.raises(UserError, match=name):
        read("out")
    with pytest.raises(UserError, match="seed was 42, and is now 1"):
        prepare(seed=1)
    prepare()
    assert contents(project / "out") == sound


def test_a_sound_shard_in_the_wrong_place_is_named_and_replaced(project):
    prepare()
    write_lines(project / "other.jsonl", [record and record | {"id": 1} for record in RECORDS])
    prepare(data_path="other.jsonl", save_path="other")
    for source in (f"out/{SHARDS[0]}", f"other/{SHARDS[1]}"):
        shutil.copy(source, f"out/{SHARDS[1]}")
        with pytest.raises(UserError, match=f"{SHARDS[1]}.*a copy of another shard"):
            read("out")
        prepare()
        assert read("out") == EXPECTED


def test_a_finished_folder_refuses_an_edited_template_or_tokenizer(project):
    write_lines(project / "in.jsonl", [dialogue("Q", "A")])
    write_tokenizer(project / "target")
    counts, sound = prepare(target="target"), contents(project / "out")

    write_tokenizer(project / "target", "Tides.\n" + CHATML)
    with pytest.raises(UserError, match="chat_template_digest was"):
        prepare(target="target")
    write_tokenizer(project / "target")
    assert prepare(target="target") == counts

    tokenizer = files.read_json(path := project / "target" / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["Q"], vocabulary["A"] = vocabulary["A"], vocabulary["Q"]
    files.write_json(path, tokenizer)
    with pytest.raises(UserError, match="tokenizer_vocabulary_digest was"):
        prepare(target="target")
    assert contents(project / "out") == sound


def test_a_moved_project_finds_its_target_and_is_mended_where_it_is(project, monkeypatch, jaxdraft):
    write_lines(project / "in.jsonl", [dialogue("Q", f"A{n}") for n in range(4)])
    write_target(project / "target")
    counts, samples = prepare(target="target"), read("out")
    moved = project.rename(project.with_name("moved"))

    monkeypatch.chdir(moved.parent)
    assert open_prepared("moved/out").target == str(moved / "target")
    assert "⟦A3<|im_end|>⟧" in jaxdraft("inspect", "--data-path", "moved/out").out

    monkeypatch.chdir(moved)
    assert prepare(target="target") == counts
    (moved / "out" / SHARDS[0]).unlink()
    assert prepare(target="target") == counts and read("out") == samples and not project.exists()


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_example_opens_whole_and_is_mended_in_its_own_version(project, version):
    folder = shutil.copytree(FORMATS / f"prepared-{version}", project / "out")
    manifest = files.read_json(folder / files.MANIFEST)
    assert manifest["version"] == version
    assert read(folder) == EXPECTED and open_prepared(folder).target == "owner/target"
    assert open_prepared(folder).token_counts().nonzero()[0].tolist() == [6, 7, 9, 11, 12, 14]

    if version == 1:  # Its input held the same records in other bytes.
        files.write_json(
            folder / files.MANIFEST, manifest | {"input_digest": open_corpus("in.jsonl").digest()}
        )
    before = contents(folder)
    assert prepare(max_new_tokens=512) == manifest["counts"] and contents(folder) == before
    (folder / SHARDS[0]).unlink()
    assert prepare(max_new_tokens=512) == manifest["counts"] and read(folder) == EXPECTED
    assert files.read_json(folder / files.MANIFEST)["version"] == version


@pytest.mark.parametrize("name", ["manifest.json", *SHARDS])
def test_a_flipped_bit_in_version_1_is_never_a_traceback(project, name):
    """Version 1 has no checksums, so it may be read as other samples."""
    path = shutil.copytree(FORMATS / "prepared-1", project / "out") / name
    sound, refused = path.read_bytes(), 0
    for bit in random.Random(name).sample(range(8 * len(sound)), 100):
        path.write_bytes(flipped(sound, bit))
        try:
            assert len(read("out")) == len(EXPECTED), bit
        except UserError as error:
            assert re.search(r"manifest\.json|shard-\d+\.safetensors", str(error)), bit
            refused += 1
    assert refused


def test_a_later_version_is_refused_and_left_as_it_is(project):
    folder = shutil.copytree(FORMATS / "prepared-2", project / "out")
    files.write_json(folder / files.MANIFEST, files.read_json(folder / files.MANIFEST) | {"version": 3})
    before = contents(folder)
    for use in (lambda: read(folder), prepare):
        with pytest.raises(UserError, match="Upgrade"):
            use()
    assert contents(folder) == before
