import itertools
import json
import os
import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from jaxdraft import files
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.errors import BadSample, UserError
from jaxdraft.storage.prepared import open_prepared
from jaxdraft.storage.tensor_files import shard_path
from jaxdraft.text import folder as prepared_folder
from jaxdraft.text import prepare as preparation
from jaxdraft.text import records as conversation
from jaxdraft.text.prepare import prepare_data
from tests.support.chats import dialogue, replies, write_lines
from tests.support.tiny import write_tokenizer

END = 2
RECORDS = [{"turns": [f"Q{n}"] * (1 + n % 3)} if n % 5 else dialogue(f"Q{n}", "given") for n in range(14)]


class Target:
    """Answers with the prompt's length, a few prompts at once and in a random order."""

    def __init__(self, seed=0, dies_after=None, context=1000):
        self.random, self.dies_after, self.context, self.written = random.Random(seed), dies_after, context, 0

    def __call__(self, chat, prompts, on_refusal):
        waiting, prompts = [], iter(prompts)
        while waiting := waiting + [
            prompt for _, prompt in zip(range(3 - len(waiting)), prompts, strict=False)
        ]:
            if self.written == self.dies_after:
                raise KeyboardInterrupt
            key, prompt = waiting.pop(self.random.randrange(len(waiting)))
            self.written += 1
            ids = [*chat.encode(str(len(prompt))), END] if len(prompt) < self.context else []
            if not ids:
                on_refusal(key, BadSample("too long"))
            yield SimpleNamespace(key=key, token_ids=ids, finished=True, states=None)


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared_folder, "_CONVERSATIONS_A_SHARD", 4)
    write_tokenizer(tmp_path / "target")
    write_lines(tmp_path / "in.jsonl", RECORDS)

    def run(target=None, out="out", **changes):
        given = {
            "target": tmp_path / "target",
            "data_path": tmp_path / "in.jsonl",
            "save_path": tmp_path / out,
        }
        return prepare_data(PrepareSettings(**given | changes), target)

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_samples_follow_the_input_and_know_their_places(prepare, tmp_path):
    counts = prepare(Target())
    prepared = open_prepared(tmp_path / "out")
    assert prepared.target == str(tmp_path / "target") and len(prepared) == counts["samples"] == 14
    for number, record in enumerate(RECORDS):
        assert prepared.place(number) == f"{tmp_path / 'in.jsonl'}, line {number + 1}"
        written = [
            (len(before), bytes(t - 3 for t in ids[:-1]).decode())
            for before, ids in replies(prepared.sample(number))
        ]
        assert len(written) == len(record.get("turns", "1"))
        assert all(text == (str(length) if "turns" in record else "given") for length, text in written)
    assert counts["supervised_tokens"] == sum(prepared.sample(n).loss_mask.sum() for n in range(14))
    samples = [prepared.sample(number) for number in range(14)]
    supervised = np.concatenate([sample.token_ids[sample.loss_mask] for sample in samples])
    size = max(sample.token_ids.max() for sample in samples) + 1
    assert prepared.token_counts().tolist() == np.bincount(supervised, minlength=size).tolist()


@pytest.mark.parametrize("dies_after", [0, 9, 17])
def test_a_killed_run_resumes_to_the_same_bytes(prepare, tmp_path, dies_after):
    prepare(whole := Target(seed=1), "whole")
    with pytest.raises(KeyboardInterrupt):
        prepare(Target(seed=2, dies_after=dies_after))
    with pytest.raises(UserError, match="unfinished"):
        open_prepared(tmp_path / "out")
    prepare(rest := Target(seed=3))
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert (rest.written < whole.written) == (dies_after > 0)


def test_a_finished_folder_needs_no_target_and_is_left_as_it_is(prepare, tmp_path):
    counts = prepare(Target())
    before = contents(tmp_path / "out")
    os.utime(tmp_path / "in.jsonl", (0, 0))
    assert prepare(generation_slots=2) == counts and contents(tmp_path / "out") == before


def test_changed_input_settings_or_template_are_refused(prepare, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        prepare(Target(dies_after=12))
    before = contents(tmp_path / "out")
    with pytest.raises(UserError, match="max_new_tokens was 8192, and is now 9"):
        prepare(max_new_tokens=9)
    with files.locked(tmp_path / "out"), pytest.raises(UserError, match="Another jaxdraft process"):
        prepare()
    write_tokenizer(tmp_path / "target", "{{ messages }}")
    with pytest.raises(UserError, match="chat_template_digest was"):
        prepare()
    write_lines(tmp_path / "in.jsonl", RECORDS[::-1])
    with pytest.raises(UserError, match="input_digest was"):
        prepare()
    assert contents(tmp_path / "out") == before
    with pytest.raises(UserError, match="did not write"):
        prepare(out="target")


def test_a_start_that_stored_nothing_can_be_corrected(prepare):
    with pytest.raises(KeyboardInterrupt):
        prepare(Target(dies_after=0), max_new_tokens=9)
    assert prepare(Target())["samples"] == 14


def test_a_lost_shard_is_noticed_and_written_again(prepare, tmp_path):
    prepare(Target())
    before = contents(tmp_path / "out")
    shard_path(tmp_path / "out", 1).unlink()
    with pytest.raises(UserError, match=r"shard-000001.safetensors cannot be read: it is missing"):
        open_prepared(tmp_path / "out")
    prepare(Target())
    assert contents(tmp_path / "out") == before


def test_bad_records_are_listed_up_to_a_share_and_found_before_the_target_writes(prepare, tmp_path):
    path = write_lines(tmp_path / "in.jsonl", [*RECORDS, {}, dialogue("Q", {"role": "elf", "content": "A"})])
    with pytest.raises(UserError, match=r"2 of 16 samples are unusable.*line 15"):
        prepare(Target(dies_after=0))
    assert prepare(Target(), max_bad_share=0.2)["skipped"] == 2
    listed = [json.loads(line) for line in (tmp_path / "out" / "skipped.jsonl").read_text().splitlines()]
    assert [entry["place"] for entry in listed] == [f"{path}, line 15", f"{path}, line 16"]
    assert "'elf'" in listed[1]["reason"]


@pytest.mark.parametrize(
    ("records", "message"),
    [([], "no conversations"), ([{}], "1 of 1"), (["Q", "R"], "2 of 2.*no reply to train on")],
)
def test_nothing_to_train_on_is_an_error(prepare, tmp_path, records, message):
    write_lines(tmp_path / "in.jsonl", records)
    with pytest.raises(UserError, match=message):
        prepare(max_bad_share=1, missing_replies="drop")


def test_a_refused_prompt_keeps_the_replies_before_it(prepare, tmp_path):
    write_lines(tmp_path / "in.jsonl", [{"turns": ["Q", "Q" * 99]}, "Q" * 99])
    counts = prepare(Target(context=99), max_bad_share=0.5)
    assert (counts["conversations_cut_short"], counts["skipped"]) == (1, 1)
    sample = open_prepared(tmp_path / "out").sample(0)
    assert len(replies(sample)) == 1 and sample.loss_mask[-1]
    assert "too long" in (tmp_path / "out" / "skipped.jsonl").read_text()


def test_memory_is_flat_at_ten_times_the_input(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "_BYTES", 2**14)
    monkeypatch.setattr(preparation, "spare_cores", lambda: 0)  # test_workers.py bounds what they hold.
    prepare(Target())  # Imports are no part of it.

    def peak(count):
        write_lines(tmp_path / "in.jsonl", [dialogue("Q", "x" * 4000)] * count)
        tracemalloc.start()
        try:
            assert prepare(out=str(count))["samples"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 1.5 * peak(20)


def test_a_later_turn_is_offered_while_another_reply_is_slow(prepare, tmp_path):
    write_lines(tmp_path / "in.jsonl", [{"turns": [f"Q{n}"] * 3} for n in range(300)])
    in_flight = []

    def server(chat, prompts, on_refusal):
        waiting = []
        while waiting := waiting + list(itertools.islice(prompts, 128 - len(waiting))):
            in_flight.append(len(waiting))
            key, _ = waiting.pop(min(1, len(waiting) - 1))  # The first ends last.
            yield SimpleNamespace(key=key, token_ids=[7, END], finished=True, states=None)

    assert prepare(server)["replies_written"] == 900
    assert in_flight == sorted(in_flight, reverse=True) and in_flight.count(128) > 900 - 3 * 128


def test_copies_are_warned_of_if_they_are_most(prepare, tmp_path, capsys):
    prepare(Target())
    assert "same as another" not in capsys.readouterr().err
    write_lines(tmp_path / "in.jsonl", [dialogue("Q", "A"), *[dialogue("removed", "removed")] * 9])
    prepare(out="copies")
    assert "9 of 10 samples are the same as another" in capsys.readouterr().err


@pytest.mark.parametrize("has_log", [False, True])
def test_a_folder_of_the_earlier_rules_goes_on_only_if_its_samples_are_todays(
    prepare, tmp_path, monkeypatch, capsys, has_log
):
    log = {"request": dialogue("Q1", "A1", "Q2"), "response": "A2"}
    write_lines(tmp_path / "in.jsonl", [log] * has_log + [{"turns": ["Q", "Q" * 999]}, *RECORDS])
    with monkeypatch.context() as earlier:
        earlier.setattr(prepared_folder, "_RULES", {})
        earlier.setattr(conversation, "_as_context", list)
        counts = prepare(Target())
    before = contents(tmp_path / "out")
    assert prepare() == counts and ("earlier release" in capsys.readouterr().err) == has_log
    shard_path(tmp_path / "out", 2).unlink()
    if has_log:
        with pytest.raises(UserError, match=r"started by an earlier release.*another --save-path"):
            prepare(Target())
        del before["shard-000002.safetensors"]
    else:
        assert prepare(Target()) == counts
    assert contents(tmp_path / "out") == before
