"""A log is not a chat: what is supervised in one, and how it is held against what its server saw."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from jaxdraft.data.dataset import Skips
from jaxdraft.errors import BadSample
from jaxdraft.text.chat import Chat
from jaxdraft.text.corpus import open_corpus
from jaxdraft.text.messages import Call, Turn
from jaxdraft.text.records import parse_record
from jaxdraft.text.transcript import Transcript, read_prompts
from tests.support.chats import (
    chat_for,
    contexts,
    dialogue,
    make_tokenizer,
    replies,
    samples_of,
    served_prompt,
    supervised,
    write_lines,
)

ASKED, SESSION = dialogue("Q"), dialogue("Q1", "A1", "Q2", "", "Q3")
ANSWER = {"role": "assistant", "content": "A"}
LONG = "High water at Oban is at noon, and low water some six hours later."
CALL = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}


def log(request=ASKED, text="A", whole=None, **choice):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"} | choice
    return {"request": request, "response": {"choices": [choice]} | (whole or {})}


def prompt_of(chat, record):
    return chat.tokenizer.decode(Transcript(chat, parse_record(record), regenerate=True).advance())


@pytest.mark.parametrize(
    "record",
    [
        log(SESSION),
        SESSION | log()["response"],
        {"messages": [*SESSION["messages"], ANSWER], "response": log()["response"]},
        {"request": SESSION, "response": "A"},
        SESSION | {"model": "m", "response": "A"},
        {"input": json.dumps(SESSION["messages"]), "output": json.dumps(ANSWER)},
        {"input": SESSION, "output": json.dumps([ANSWER])},
    ],
)
def test_only_the_logged_response_is_supervised_or_written_again(record):
    chat = chat_for("chatml")
    samples, prompt = samples_of(chat, record), served_prompt(chat, SESSION["messages"])
    assert supervised(chat, samples) == [["A<|im_end|>"]] and contexts(samples) == [prompt]
    transcript = Transcript(chat, parse_record(record), regenerate=True)
    assert transcript.advance() == prompt
    transcript.answer(chat.encode("B<|im_end|>"), finished=True)
    assert transcript.advance() is None


def test_a_request_without_a_response_is_one_prompt(tmp_path):
    chat, failed = chat_for("chatml"), {"error": {"message": "Too busy"}}
    records = [{"body": SESSION}, SESSION | {"model": "m"}, SESSION | {"response": failed}]
    prompts = read_prompts(write_lines(tmp_path / "in.jsonl", records), chat, Skips(0))
    assert [each.token_ids.tolist() for each in prompts] == [served_prompt(chat, SESSION["messages"])] * 3


def test_a_chat_keeps_all_its_replies_but_an_empty_one():
    chat = chat_for("chatml")
    assert supervised(chat, samples_of(chat, SESSION | {"response": "A"})) == [
        ["A1<|im_end|>", "A<|im_end|>"]
    ]


@pytest.mark.parametrize(
    ("ending", "is_normal"),
    [
        ({"stop_reason": None}, True),
        ({"stop_reason": 128009}, True),
        ({"finish_reason": "STOP"}, True),
        ({"finish_reason": "abort"}, False),
        ({"finish_reason": "a new word"}, False),
        ({"finish_reason": None}, False),
        ({"stop_reason": "\n\n"}, False),
        ({"matched_stop": "END"}, False),
        ({"message": ANSWER | {"stop_reason": "stop_sequence"}}, False),
    ],
)
def test_only_a_known_normal_ending_gets_an_end_token(ending, is_normal):
    chat = chat_for("chatml")
    assert supervised(chat, samples_of(chat, log(**ending))) == [["A" + "<|im_end|>" * is_normal]]


def test_a_logs_token_ids_are_taken():
    chat = chat_for("chatml")
    prompt = chat.encode("<|im_start|>system\nOnly the server knows this.<|im_end|>")
    reply = [token for letter in LONG for token in chat.encode(letter)]
    assert reply != chat.encode(LONG)
    on_the_choice = {"text": LONG, "finish_reason": "stop", "prompt_token_ids": prompt, "token_ids": reply}
    for request in (ASKED, {"prompt": chat.tokenizer.decode(prompt)}, {"prompt": prompt}):
        parsed = parse_record(record := {"request": request, "response": {"choices": [on_the_choice]}})
        [sample] = [parsed] if request.get("prompt") == prompt else samples_of(chat, record)
        assert replies(sample) == [(prompt, reply)]
    record = log(SESSION, LONG, {"prompt_token_ids": prompt}, token_ids=reply)
    assert [replies(sample) for sample in samples_of(chat, record)] == [[(prompt, reply)]]
    transcript = Transcript(chat, parse_record(record), regenerate=True)
    assert transcript.advance() == prompt
    transcript.answer(reply[:3], finished=False)
    assert transcript.advance() is None and replies(transcript.samples[0]) == [(prompt, reply[:3])]


@pytest.mark.parametrize(("text", "ids"), [(LONG, [40, 41]), ("A", [10**6])])
def test_another_tokenizers_ids_are_refused_unless_the_target_writes_the_reply(text, ids):
    chat, record = chat_for("chatml"), log(ASKED, text, {"prompt_token_ids": [5]}, token_ids=ids)
    with pytest.raises(BadSample, match=r"do not give its reply.*--regenerate"):
        samples_of(chat, record)
    assert prompt_of(chat, record) == prompt_of(chat, ASKED)


def test_the_prompts_length_is_compared_with_the_logs(capsys):
    chat = chat_for("chatml")
    length = len(served_prompt(chat, SESSION["messages"]))

    def mismatches(**usage):
        transcript = Transcript(chat, parse_record(log(SESSION, whole={"usage": usage})))
        assert transcript.advance() is None
        return transcript.counts["prompts_of_another_length"]

    assert not mismatches(prompt_tokens=length) and not mismatches(total_tokens=3)
    assert not mismatches(input_tokens=2, cache_read_input_tokens=length - 2)
    assert not capsys.readouterr().err
    assert mismatches(prompt_tokens=length + 1) and mismatches(input_tokens=2)
    [warning] = capsys.readouterr().err.splitlines()
    assert f"{length} tokens here, and {length + 1} by" in warning


def test_text_parts_are_joined_as_in_vllm():
    parts = [{"type": "text", "text": text} for text in ("One.", "", "Two.")]
    record = dialogue({"role": "user", "content": parts}, {"content": parts})
    chat = chat_for("chatml")
    assert "One.\nTwo." in prompt_of(chat, record)
    assert supervised(chat, samples_of(chat, record)) == [["One.Two.<|im_end|>"]]
    by_parts = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}<|end|>{% endfor %}"
    )
    assert prompt_of(Chat(make_tokenizer(by_parts)), record) == "One.Two.<|end|>"


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({"reasoning_effort": "none"}, (False, "none")),
        ({"reasoning": {"effort": "low"}}, (True, "low")),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, (False, "low")),
    ],
)
def test_an_effort_sets_enable_thinking(more, options):
    expected = dict(zip(("enable_thinking", "reasoning_effort"), options, strict=True))
    assert parse_record(log(ASKED | more)).template_options == expected


def test_instructions_make_one_system_turn_and_a_servers_own_tool_is_no_function():
    developer, asked = {"role": "developer", "content": "Be brief."}, ASKED["messages"]
    for record in (
        {"messages": [{"role": "system", "content": "Help."}, developer, *asked]},
        {"instructions": "Help.", "input": [developer, *asked], "tools": [{"type": "web_search"}]},
    ):
        parsed = parse_record(record)
        assert parsed.turns[:2] == (Turn("system", "Help.\n\nBe brief."), Turn("user", "Q"))
        assert not parsed.tools


def test_what_the_prompt_must_lack_is_named(capsys):
    calling = dialogue("Q", {"tool_calls": [CALL]})
    samples_of(chat_for("qwen3"), calling | {"tools": [{"name": "tide"}], "reasoning_effort": "low"})
    assert not capsys.readouterr().err
    samples_of(chat_for("qwen3"), calling | {"chat_template_kwargs": {"persona": "A pilot"}})
    said = capsys.readouterr().err
    assert "its record has no `tools`" in said and "no variable `persona`" in said


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": [1, 2, 3], "response": "A"}, "prompt is token ids.*return_token_ids"),
        ({"prompt": [[1, 2, 3]]}, "prompt is token ids"),
        (log({"prompt": "user\nQ<|im_end|>"}), "through the chat template already.*return_token_ids"),
        ({"event": "finished", "obj": {"input_ids": [1]}}, "it has event, obj.*jq.*conversations.md"),
        (dialogue("Q", "A", {"role": "exit", "content": "Done"}), "'exit'.*jq"),
        ({"input": [*ASKED["messages"], {"type": "shell_call"}]}, "'shell_call'.*jq"),
    ],
)
def test_a_refusal_says_what_to_do(record, reason):
    with pytest.raises(BadSample, match=reason):
        samples_of(chat_for("chatml"), record)


def test_a_rendered_prompt_may_have_no_end_token():
    unclosed = (
        "{% for m in messages %}{{ m.content }}{{ '<|bot|>' if m.role == 'user' else '<|end|>' }}{% endfor %}"
    )
    with pytest.raises(BadSample, match="through the chat template already"):
        samples_of(Chat(make_tokenizer(unclosed)), {"prompt": "Q<|bot|>", "response": "A"})


def test_reasoning_without_a_frame_is_left_out(capsys):
    chat, thinking = chat_for("chatml"), {"content": "A", "reasoning_content": "why"}
    [sample] = samples_of(chat, dialogue("Q", thinking, "Q", thinking))
    assert chat.tokenizer.decode(sample.token_ids).count("A<|im_end|>") == 2
    assert "why" not in chat.tokenizer.decode(sample.token_ids) and "left out" in capsys.readouterr().err


def test_a_frame_that_the_template_leaves_open_is_closed():
    prefill = (
        "{% for m in messages %}{{ '<think>' if m.role == 'assistant' and loop.last }}"
        "{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}{{ '<think>' if add_generation_prompt }}"
    )
    chat = Chat(make_tokenizer(prefill))
    assert supervised(chat, samples_of(chat, dialogue("Q", "A"))) == [["</think>A<|end|>"]]


def test_nulls_are_padding_in_parquet_and_values_in_json(tmp_path):
    def calling(**arguments):
        call = CALL | {"function": {"name": "tide", "arguments": arguments}}
        return dialogue({"role": "user", "content": "Q", "tool_calls": None}, {"tool_calls": [call]})

    def calls(path):
        return [entry.turns[1].calls[0] for _, entry in open_corpus(path)]

    records = [calling(port="Oban"), calling(day=3)]
    pa.parquet.write_table(pa.Table.from_pylist(records), tmp_path / "in.parquet")
    assert calls(tmp_path / "in.parquet") == calls(write_lines(tmp_path / "in.jsonl", records))
    assert calls(write_lines(tmp_path / "in.jsonl", [calling(day=None)])) == [
        Call("tide", {"day": None}, "c")
    ]
