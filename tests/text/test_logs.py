"""Request logs, batch files and preference pairs."""

import json

import pytest

from jaxdraft.errors import BadSample
from jaxdraft.text.corpus import open_corpus
from jaxdraft.text.messages import UNWRITTEN, Call, Turn
from jaxdraft.text.records import Conversation, parse_record
from tests.support.chats import dialogue, write_lines

Q, A = Turn("user", "Q"), Turn("assistant", "A")
ASKED, ANSWER = dialogue("Q", "A")["messages"]
WORSE = {"role": "assistant", "content": "B"}
REQUEST = {"model": "m", "temperature": 0.7, "messages": [ASKED]}


def completion(text="A", reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
    return {"id": "c-1", "object": "chat.completion", "choices": [choice], "usage": {"total_tokens": 9}}


def anthropic(text="A", reason="end_turn"):
    content = [{"type": "text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content, "stop_reason": reason}


def responses(status="completed"):
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]}
    return {"object": "response", "status": status, "output": [message]}


def parsed(record):
    unread = set()
    return parse_record(record, unread), unread


@pytest.mark.parametrize(
    "record",
    [
        REQUEST | completion(),
        REQUEST | {"response": completion()},
        {"request": REQUEST, "response": completion(), "timestamp": "2 May, 10:00", "user": "Ann Lee"},
        {"request": json.dumps(REQUEST), "response": json.dumps(completion())},
        {"request": {"url": "/v1/chat/completions", "body": REQUEST}, "response": {"body": completion()}},
        {"payload": REQUEST, "resp": completion()},
        {"requestBody": REQUEST, "responseBody": anthropic()},
        {"request": {"model": "m", "input": "Q", "user": "u-7"}, "response": responses()},
        {"request": REQUEST, "response": {"message": ANSWER, "done": True, "done_reason": "stop"}},
        {"messages": [ASKED, ANSWER], "response": completion()},
    ],
)
def test_a_logged_request_has_its_response_for_a_reply(record):
    assert parsed(record) == (Conversation((Q, A)), set())


@pytest.mark.parametrize(
    "record",
    [
        REQUEST | completion(reason="length"),
        {"request": REQUEST, "response": anthropic(reason="max_tokens")},
        {"request": REQUEST, "response": {"content": "A", "stop_reason": "max_tokens"}},
        {"request": REQUEST, "response": responses("incomplete")},
        {"request": REQUEST, "response": {"message": ANSWER, "done": True, "done_reason": "length"}},
        {"messages": [ASKED, ANSWER | {"finish_reason": "length"}]},
        {"prompt": "Q", "response": "A", "finish_reason": "length"},
    ],
)
def test_a_reply_that_was_cut_off_is_not_finished(record):
    assert parse_record(record).turns == (Q, Turn("assistant", "A", finished=False))


def test_a_request_keeps_its_system_blocks_tools_and_template_options():
    schema = {"type": "object", "properties": {"port": {"type": "string"}}}
    request = REQUEST | {
        "system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "tide", "input_schema": schema}],
        "extra_body": {"chat_template_kwargs": {"thinking": False}},
    }
    tool = {"type": "function", "function": {"name": "tide", "parameters": schema}}
    expected = Conversation((Turn("system", "S"), Q, UNWRITTEN), (tool,), None, {"thinking": False})
    assert parsed({"custom_id": "a", "params": request}) == (expected, set())


def test_the_items_of_a_response_make_one_turn():
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "why"}]}
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'}
    result = {"type": "function_call_output", "call_id": "c", "output": "2"}
    record = {"model": "m", "input": [ASKED, thought, call, result], "response": responses()}
    calling = Turn("assistant", reasoning="why", calls=(Call("f", {"a": 1}, "c"),), supervised=False)
    assert parse_record(record).turns == (Q, calling, Turn("tool", "2", call_id="c"), A)


def test_a_failed_request_is_a_bare_prompt_and_its_error_is_named():
    conversation, unread = parsed({"request": REQUEST, "response": {"error": {"message": "Too busy"}}})
    assert conversation.turns[-1] is UNWRITTEN and unread == {"error"}


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (REQUEST | {"response": [{"choices": [{"delta": {"content": "A"}}]}]}, "stream of chunks"),
        ({"messages": [ASKED, WORSE], "response": completion()}, "start of a reply"),
        ({"custom_id": "a", "response": {"status_code": 200, "body": completion()}}, "without its request"),
        (REQUEST | {"response": {"said": "A"}}, "`response`.* an object with said"),
    ],
)
def test_a_log_that_does_not_show_the_whole_reply_is_refused(record, reason):
    with pytest.raises(BadSample, match=reason):
        parse_record(record)


def test_text_that_is_json_stays_text():
    prompt, reply = json.dumps(REQUEST), json.dumps({"choices": ["x", "y"]})
    assert parse_record({"prompt": prompt}).turns[0] == Turn("user", prompt)
    assert parse_record({"prompt": "Q", "response": reply}).turns == (Q, Turn("assistant", reply))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [ASKED], "chosen": [ANSWER], "rejected": [WORSE]},
        {"chosen": [ASKED, ANSWER], "rejected": [ASKED, WORSE]},
        {"prompt": "Q", "chosen": json.dumps([ASKED, ANSWER]), "rejected": json.dumps([ASKED, WORSE])},
        {"conversations": [ASKED], "chosen": {"from": "gpt", "value": "A"}, "rejected": WORSE},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"input": {"messages": [ASKED]}, "preferred_output": [ANSWER], "non_preferred_output": [WORSE]},
    ],
)
def test_a_preference_pair_gives_its_chosen_side_and_names_the_other(record):
    assert parsed(record) == (Conversation((Q, A)), {list(record)[-1]})


def openai_batch(name):
    return (
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": dialogue(f"{name}?")},
        {"custom_id": name, "response": {"status_code": 200, "body": completion(f"{name}!")}, "error": None},
    )


def anthropic_batch(name):
    result = {"type": "succeeded", "message": anthropic(f"{name}!")}
    return {"custom_id": name, "params": dialogue(f"{name}?")}, {"custom_id": name, "result": result}


@pytest.mark.parametrize("batch", [openai_batch, anthropic_batch])
def test_a_batch_is_joined_to_its_results_by_id(tmp_path, batch):
    def texts(path):
        return [[turn.content for turn in entry.turns] for _, entry in open_corpus(path)]

    requests, results = zip(*map(batch, "abc"), strict=True)
    path = write_lines(tmp_path / "requests.jsonl", requests)
    write_lines(tmp_path / "output.jsonl", [results[2], results[0]])
    assert texts(path) == [["a?", ""], ["b?", ""], ["c?", ""]]
    assert texts(tmp_path) == [["a?", "a!"], ["b?", ""], ["c?", "c!"]]

    write_lines(tmp_path / "output-2.jsonl", [results[0], batch("d")[1]])
    refused = [str(entry) for _, entry in open_corpus(tmp_path) if isinstance(entry, BadSample)]
    assert len(refused) == 2 and "without its request" in refused[0] and "not unique" in refused[1]
