"""A record's cost stays in proportion to its size. Work is counted, not timed."""

import pytest

from jaxdraft.errors import BadSample
from jaxdraft.text import chat as chat_module
from jaxdraft.text import transcript
from jaxdraft.text.chat import Chat
from jaxdraft.text.messages import MAX_TURNS
from jaxdraft.text.records import parse_record
from jaxdraft.text.template import Template
from tests.support.chats import chat_for, dialogue, make_tokenizer, samples_of, supervised


@pytest.fixture
def calls(monkeypatch):
    """The sizes of the first arguments of a method, from now on."""

    def watch(owner, name):
        sizes, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: sizes.append(len(a[1])) or method(*a, **k))
        return sizes

    return watch


@pytest.mark.parametrize("text", ["the answer,  why\n\n think<|im_end|>\n" * 99, "why" * 999])
def test_a_long_text_is_tokenized_in_pieces(monkeypatch, calls, text):
    monkeypatch.setattr(chat_module, "_PIECE", 50)
    chat = chat_for("chatml")
    whole = chat.tokenizer(text, add_special_tokens=False)["input_ids"]
    sizes = calls(type(chat.tokenizer), "__call__")
    ids = chat.encode(text)
    assert max(sizes) < 200 and chat.tokenizer.decode(ids) == text
    assert ids == whole or " " not in text


def test_each_turn_is_tokenized_once(calls):
    chat = chat_for("chatml")
    sizes = calls(type(chat.tokenizer), "__call__")
    samples_of(chat, dialogue(*(f"{n} why" * 200 for n in range(10))))
    assert 10_000 < sum(sizes) < 11_000


def test_turns_that_a_template_respells_are_checked_in_one_rendering(calls):
    chat = Chat(make_tokenizer("{% for m in messages %}{{ m.content | tojson }}<|end|>{% endfor %}"))
    sizes = calls(Template, "render")
    samples_of(chat, dialogue(*[{"role": "user", "content": '"Q"'}] * 300, {"content": "A"}))
    assert sum(size >= 300 for size in sizes) == 3


def test_too_many_turns_or_replies_are_refused_before_any_rendering(calls):
    chat = chat_for("chatml")
    sizes = calls(Template, "render")
    call = {"name": "f", "arguments": {}}
    for record in (dialogue(*"Q" * (MAX_TURNS + 1)), dialogue("Q", {"tool_calls": [call] * MAX_TURNS})):
        with pytest.raises(BadSample, match=r"more than 8,192 turns.*split it"):
            parse_record(record)
    tools = [{"name": f"f{n}"} for n in range(20_000)]
    for record in (dialogue(*"QA" * 600), dialogue(*"QA" * 30) | {"tools": tools}):
        with pytest.raises(BadSample, match=r"too long to render.*split it"):
            samples_of(chat, record)
    assert not sizes
    logged = {"request": dialogue(*"QA" * 600, "Q"), "response": "B"}
    assert supervised(chat, samples_of(chat, logged)) == [["B<|im_end|>"]]


def test_copies_of_the_history_are_limited(monkeypatch):
    monkeypatch.setattr(transcript, "MAX_REPEATED", 500)
    assert len(samples_of(chat_for("qwen3"), dialogue(*"QA" * 3))) == 3
    assert len(samples_of(chat_for("chatml"), dialogue(*"QA" * 60))) == 1
    with pytest.raises(BadSample, match="copies pass the limit of 500 tokens"):
        samples_of(chat_for("qwen3"), dialogue(*"QA" * 20))
