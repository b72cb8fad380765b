import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdraft.errors import BadSample
from jaxdraft.text.fields import FIELDS
from jaxdraft.text.messages import UNWRITTEN, Call, Turn
from jaxdraft.text.records import Conversation, parse_record
from tests.support.chats import dialogue

Q, A = Turn("user", "Q"), Turn("assistant", "A")
MESSAGES = dialogue("Q", "A")["messages"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        MESSAGES,
        {"messages": json.dumps(MESSAGES)},
        {"messages": MESSAGES, "prompt": "Q", "tools": "[]", "system": None},
        {"Conversations": [{"From": "Human", "Value": "Q"}, {"From": "GPT", "Value": "A"}]},
        {"messages": [{"role": "user", "content": [{"type": "input_text", "text": "Q"}]}, MESSAGES[1]]},
        {"instruction": "Q", "input": "", "output": "A"},
        {"input": "Q", "output": "A"},
        {"prompt": "Q", "response": "A"},
        {" Question ": "Q", "ANSWER": "A"},
        {"problem": "Q", "solution": "A", "answer": "4"},
        {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
        {"prompt": "Q", "chosen": MESSAGES, "rejected": []},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
    ],
)
def test_spellings_of_one_exchange(record):
    assert parse_record(record) == Conversation((Q, A))


@pytest.mark.parametrize(
    ("record", "turns"),
    [
        ("Q", [Q, UNWRITTEN]),
        ({"turns": ["Q", "Q"]}, [Q, UNWRITTEN, Q, UNWRITTEN]),
        (dialogue("Q", "A", "Q"), [Q, A, Q, UNWRITTEN]),
        ({"messages": MESSAGES[:1], "answer": "4"}, [Q, UNWRITTEN]),
        ({"instruction": "Is 4 even?", "input": "4"}, [Turn("user", "Is 4 even?\n\n4"), UNWRITTEN]),
        ({"prompt": "Q", "response": 0}, [Q, Turn("assistant", "0")]),
        (
            {"system": "S", "history": [["Q", "A"]], "instruction": "Q", "output": "A"},
            [Turn("system", "S"), Q, A, Q, A],
        ),
        ({"prompt": "Q", "response": json.dumps(MESSAGES)}, [Q, Turn("assistant", json.dumps(MESSAGES))]),
    ],
)
def test_turns(record, turns):
    assert list(parse_record(record).turns) == turns


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}],
            },
            {"role": "tool", "content": {"b": 2}},
        ),
        (
            {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
            {"from": "observation", "value": '{"b": 2}'},
        ),
        (
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": '{"b": 2}'}]},
        ),
    ],
)
def test_spellings_of_tool_use(call, result):
    parsed = parse_record({"messages": [MESSAGES[0], call, result, MESSAGES[1]], "tools": '[{"name": "f"}]'})
    assert parsed.turns == (Q, Turn("assistant", calls=(Call("f", {"a": 1}),)), Turn("tool", '{"b": 2}'), A)
    assert parsed.tools == ({"type": "function", "function": {"name": "f"}},)


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]},
        {"token_ids": "[5, 6, 7]", "lossMask": [False, True, True]},
        {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, -100], "attention_mask": [1, 1, 1, 0]},
    ],
)
def test_tokenized_records(record):
    sample = parse_record(record)
    assert (sample.token_ids.tolist(), sample.loss_mask.tolist()) == ([5, 6, 7], [False, True, True])


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({}, "has nothing"),
        ({"messages": []}, "no messages"),
        (None, "must be a JSON object"),
        ({"text": "Q A"}, "who wrote what"),
        ({"messages": ["Q", "A"]}, "without roles"),
        (dialogue({"role": "system", "content": "S"}), "no assistant turn"),
        (dialogue("Q", {"role": "narrator", "content": "A"}), "turn 2: its role is 'narrator'"),
        (dialogue({"role": "user", "content": [{"type": "image_url"}]}), "'image_url'"),
        (dialogue("Q", {"tool_calls": [{"arguments": {}}]}), "no name"),
        ({"prompt": "Q", "Prompt": "R"}, "differ only in spelling"),
        ({"prompt": "\ud83d"}, "not valid text"),
        ({"prompt": "Q", "more": json.loads("[" * 70 + "]" * 70)}, "nested more than 64"),
        ({"input_ids": [1, 2]}, "neither loss_mask nor labels"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "another length"),
        ({"input_ids": [1, 2], "loss_mask": [0, 0]}, "no supervised token"),
        ({"input_ids": [1, 2**31], "loss_mask": [0, 1]}, "must lie in"),
        ({"input_ids": [1, 2.5], "loss_mask": [0, 1]}, "whole numbers"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "shifted"),
    ],
)
def test_bad_records(record, reason):
    with pytest.raises(BadSample, match=reason):
        parse_record(record)


_WORDS = st.sampled_from(
    sorted({*FIELDS, "role", "content", "type", "tool_calls", "function", "name", "[]", "tool"})
)
_JSON = st.recursive(
    st.none() | st.integers() | st.floats() | _WORDS | st.just(MESSAGES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=300)
@given(
    st.dictionaries(_WORDS, _JSON, max_size=3),
    st.sampled_from(["user", "gpt", "tool", "function_call"]),
    _JSON,
)
def test_any_json_is_parsed_or_refused_with_a_reason(record, role, content):
    for candidate in (record, dialogue("Q", record | {"role": role, "content": content})):
        with contextlib.suppress(BadSample):
            parsed = parse_record(candidate)
            assert all(isinstance(turn.content, str) for turn in getattr(parsed, "turns", ()))
