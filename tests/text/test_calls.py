"""Tool calls, under templates that each take them in another way."""

import pytest

from jaxdraft.errors import BadSample
from jaxdraft.text.chat import Chat
from tests.support.chats import (
    TEMPLATES,
    chat_for,
    contexts,
    dialogue,
    make_tokenizer,
    samples_of,
    supervised,
)


def calling(*ids, arguments='{"a": 1}', **fields):
    calls = [{"id": each, "function": {"name": "add", "arguments": arguments}} for each in ids]
    results = [{"role": "tool", "content": f"R{n}", "tool_call_id": each} for n, each in enumerate(ids)]
    return dialogue("Q", {"tool_calls": calls, **fields}, *results, {"content": "A"})


def written(chat, record):
    return [text for sample in supervised(chat, samples_of(chat, record)) for text in sample]


def test_a_call_that_comes_before_the_text_is_supervised():
    chat = chat_for("calls_first")
    assert written(chat, calling("c"))[0] == '<|ask|>add{"a": 1}<|result|>'
    assert written(chat, calling("c", content="Wait"))[0] == '<|ask|>add{"a": 1}Wait<|result|>'


def test_the_call_that_made_the_template_show_its_frame_is_in_no_sample():
    record = dialogue("Q", {"reasoning_content": "why", "content": "A"})
    chat = chat_for("calls_first", enable_thinking=True)
    assert written(chat, record) == ["<|aside>mind\nwhy\n<aside|>A<|done|>"]


def test_the_role_that_ends_a_call_is_supervised():
    assert written(chat_for("next_role"), calling("c")) == [
        '</plan><use>add{"a": 1}</use><|seen|>',
        "</plan>A<|user|>",
    ]


def test_parallel_calls_that_cannot_be_shown_become_text_and_their_results_user_turns(capsys):
    chat = chat_for("channels")
    samples = samples_of(chat, calling("c", "d"))
    call = '{"name": "add", "arguments": {"a": 1}}'
    assert supervised(chat, samples)[0] == [f"<|on|>reply<|say|>{call}\n{call}<|out|>"]
    assert "user<|say|>R0<|over|><|from|>user<|say|>R1" in chat.tokenizer.decode(contexts(samples)[1])
    assert "parallel tool calls" in capsys.readouterr().err


@pytest.mark.parametrize(("given", "shown"), [("call_abc123xyz456", "call00000"), ("a1B2c3D4e", "a1B2c3D4e")])
def test_an_id_is_rewritten_only_if_the_template_would_refuse_it(given, shown):
    chat = chat_for("strict_ids")
    samples = samples_of(chat, calling(given))
    assert supervised(chat, samples)[0][0] == f'[CALL]add[ID]{shown}{{"a": 1}}<|end_of_text|>'
    assert chat.tokenizer.decode(contexts(samples)[1]).count(shown) == 2


def test_a_tool_s_input_schema_reaches_the_prompt_as_its_parameters():
    chat = chat_for("channels")
    tools = [{"name": "add", "input_schema": {"properties": {"a": {}}}}]
    [prompt, _] = contexts(samples_of(chat, calling("c") | {"tools": tools}))
    assert '"parameters": {"properties": {"a": {}}}' in chat.tokenizer.decode(prompt)


def test_arguments_that_the_template_cannot_take_are_named():
    source = TEMPLATES["next_role"].replace("arguments | tojson", "arguments | dictsort | tojson")
    with pytest.raises(BadSample, match="a tool call's arguments are not a JSON object"):
        samples_of(Chat(make_tokenizer(source)), calling("c", arguments="one, two"))
