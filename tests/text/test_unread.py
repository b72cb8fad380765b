"""No field that changes a record's meaning is dropped without a word."""

import itertools
import json

import pytest

from jaxdraft.errors import BadSample
from jaxdraft.text.corpus import open_corpus
from jaxdraft.text.messages import Turn
from jaxdraft.text.records import parse_record
from tests.support.chats import dialogue, write_lines

EXCHANGE = dialogue("Q", "A")


def unread_of(record):
    unread = set()
    assert parse_record(record, unread) == parse_record(EXCHANGE)
    return unread


@pytest.mark.parametrize(
    "more",
    [
        {"input_ids": [5, 6], "lossMask": [0, 1]},
        {"critique": "It is too short", "译文": "潮汐"},
        {"response_b": "Noon", "generations": ["42"], "thought": "Hm"},
        {"draft": dialogue("Q", "B")["messages"]},
        {"metadata": {"system": "Terse"}},
        {"weight": 0.5, "sample_weight": 0, "label": False},
        {"enable_thinking": False},
        {"image_urls": ["a.png"], "pixel_values": [[0.5]]},
    ],
    ids=lambda more: next(iter(more)),
)
def test_text_turns_weights_and_settings_are_named_as_written(more):
    assert unread_of(EXCHANGE | more) == set(more)
    assert unread_of(dialogue("Q", {"content": "A"} | more)) == set(more)


def test_labels_numbers_and_copies_are_not_named():
    labels = {"id": "a-1", "source": "my own chats", "score": 0.5, "prompt_type": "open", "has_image": False}
    assert (
        unread_of(EXCHANGE | labels | {"prompt": "Q", "original": EXCHANGE["messages"], "notes": None})
        == set()
    )


@pytest.mark.parametrize("mode", ["on", "off", "High", True, {"effort": "low"}])
def test_a_mode_of_reasoning_is_not_reasoning(mode):
    assert unread_of({"input": "Q", "output": "A", "reasoning": mode}) == {"reasoning"}


def test_a_column_of_reasoning_is_read_unless_the_reply_has_its_own():
    record = {"input": "Q", "output": "A", "reasoning": "The table says so."}
    assert parse_record(record).turns[1] == Turn("assistant", "A", "The table says so.")
    unread, reply = set(), "<think>why</think>A"
    assert parse_record(record | {"output": reply}, unread).turns[1] == Turn("assistant", reply)
    assert unread == {"reasoning"}


@pytest.mark.parametrize("name", ["images", "image", "audio", "videos"])
def test_a_record_with_media_is_refused_and_one_with_an_empty_column_is_not(name):
    for record in (EXCHANGE | {name: ["a"]}, dialogue({"role": "user", "content": "Q", name: "a"}, "A")):
        with pytest.raises(BadSample, match=f"it has `{name}`"):
            parse_record(record)
    assert unread_of(EXCHANGE | {name: []}) == unread_of(EXCHANGE | {name: "[]"}) == set()


def test_each_field_is_named_once_with_its_count(tmp_path, capsys):
    records = [EXCHANGE | {"hint": "Look it up"}] * 3 + [EXCHANGE, EXCHANGE | {"weight": 2}]
    corpus = open_corpus(path := write_lines(tmp_path / "in.jsonl", records))
    assert len(list(corpus)) == len(list(corpus)) == 5
    named = f"warning: {path}: these fields are not read: `hint` in 3, `weight` in 1, of 5 records\n"
    assert capsys.readouterr().err == named
    list(itertools.islice(open_corpus(path), 2))
    assert "`hint` in 2, of 2 records" in capsys.readouterr().err


def test_a_field_beside_the_records_of_a_wrapper_is_named(tmp_path, capsys):
    (path := tmp_path / "in.json").write_text(json.dumps({"system": "S", "version": 1, "data": [EXCHANGE]}))
    assert len(list(open_corpus(path))) == 1
    assert capsys.readouterr().err.count("is not read") == 1
