"""Loss masks: each reply once, as the target saw it."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdraft.data.dataset import Example
from jaxdraft.errors import BadSample, UserError
from jaxdraft.text.chat import Chat, load_tokenizer
from jaxdraft.text.corpus import open_corpus
from jaxdraft.text.messages import Turn
from jaxdraft.text.records import Conversation, parse_record
from jaxdraft.text.transcript import Transcript
from tests.support.chats import (
    TEMPLATES,
    chat_for,
    contexts,
    dialogue,
    make_tokenizer,
    replies,
    samples_of,
    served_prompt,
    supervised,
)
from tests.support.paths import ROOT

SHARED = ROOT.parent / "shared" / "conversations"
FAMILIAR = ["chatml", "kimi", "llama3", "qwen3"]
CALL = {"id": "c0", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL_USE = dialogue(
    "Q",
    {"reasoning_content": "plan", "tool_calls": [CALL]},
    {"role": "tool", "content": "RESULT", "tool_call_id": "c0"},
    {"reasoning_content": "why", "content": "A"},
) | {"tools": [{"name": "add", "parameters": {}}]}


@pytest.fixture(scope="module")
def smollm2():
    try:
        return Chat(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct", False))
    except UserError:
        pytest.skip("SmolLM2 is not in the Hugging Face cache")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", [["A1<|im_end|>", "A2<|im_end|>"]]),
        ("llama3", [["A1<|eot_id|>", "A2<|eot_id|>"]]),
        ("qwen3", [["<think>\n\n</think>\n\nA1<|im_end|>"], ["<think>\n\n</think>\n\nA2<|im_end|>"]]),
        ("kimi", [["</think>A1<|im_end|>", "</think>A2<|im_end|>"]]),
    ],
)
def test_replies_and_their_end_tokens_are_supervised(name, expected):
    chat = chat_for(name)
    assert supervised(chat, samples_of(chat, dialogue("Q1", "A1", "Q2", "A2"))) == expected


@pytest.mark.parametrize("name", FAMILIAR)
@given(
    texts=st.lists(
        st.sampled_from(["user", "the answer", "assistant\nwhy", "é 🦉", "a<|im_end|>b"]),
        min_size=2,
        max_size=7,
    )
)
def test_each_reply_is_supervised_once_after_the_prompt_that_a_server_builds(name, texts):
    """The turns repeat each other's words, and quote roles and markers."""
    chat, record = chat_for(name), dialogue(*texts[: len(texts) // 2 * 2])
    samples, messages = samples_of(chat, record), record["messages"]
    assert contexts(samples) == [served_prompt(chat, messages[:n]) for n in range(1, len(messages), 2)]
    written = [text for sample in supervised(chat, samples) for text in sample]
    assert [text.rpartition("</think>")[2].lstrip() for text in written] == [
        message["content"] + chat.end_token for message in messages[1::2]
    ]


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: f"why{n}</think>answer{n}",
        lambda n: f"<think>why{n}</think>answer{n}",
        lambda n: {"reasoning_content": f"why{n}", "content": f"answer{n}"},
        lambda n: {
            "content": [{"type": "reasoning", "value": f"why{n}"}, {"type": "text", "text": f"answer{n}"}]
        },
    ],
)
@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", "<think>\nwhy{0}\n</think>\n\nanswer{0}<|im_end|>"),
        ("kimi", "why{0}</think>answer{0}<|im_end|>"),
    ],
)
def test_reasoning_is_supervised_in_its_own_turn_and_gone_from_the_next(name, reply, spell):
    chat = chat_for(name)
    samples = samples_of(chat, dialogue("Q1", spell(1), "Q2", spell(2)))
    assert supervised(chat, samples) == [[reply.format(1)], [reply.format(2)]]
    history = dialogue("Q1", "answer1", "Q2")["messages"]
    assert contexts(samples) == [served_prompt(chat, history[:1]), served_prompt(chat, history)]


@pytest.mark.parametrize(
    ("name", "call", "answer"),
    [
        (
            "qwen3",
            "<think>\nplan\n</think>\n\n<tool_call>\n"
            '{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>',
            "<think>\nwhy\n</think>\n\nA<|im_end|>",
        ),
        (
            "kimi",
            "plan</think><|tool_call_begin|>functions.add:0"
            '<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|><|im_end|>',
            "why</think>A<|im_end|>",
        ),
        ("llama3", '{"name": "add", "parameters": {"a": 1}}<|eom_id|>', "A<|eot_id|>"),
        ("chatml", '{"name": "add", "arguments": {"a": 1}}<|im_end|>', "A<|im_end|>"),
    ],
)
def test_a_tool_call_is_supervised_and_its_result_is_context(name, call, answer, capsys):
    chat = chat_for(name)
    samples = samples_of(chat, TOOL_USE)
    assert supervised(chat, samples) == [[call, answer]]
    assert "RESULT" in chat.tokenizer.decode(contexts(samples)[1])
    assert ("the chat template" in capsys.readouterr().err) == (name in ("llama3", "chatml"))


def test_template_variables_reach_the_prompt():
    chat = chat_for("qwen3", enable_thinking=False)
    samples = samples_of(chat, dialogue("Q", "A"))
    assert supervised(chat, samples) == [["A<|im_end|>"]]
    assert contexts(samples) == [served_prompt(chat, dialogue("Q")["messages"], enable_thinking=False)]


def test_no_token_spans_the_prompt_and_the_reply():
    chat = chat_for("chatml")
    assert len(chat.encode("\n\n")) == 1
    samples = samples_of(chat, dialogue("Q", "\nA"))
    assert contexts(samples) == [served_prompt(chat, dialogue("Q")["messages"])]
    assert supervised(chat, samples) == [["\nA<|im_end|>"]]


@pytest.mark.parametrize(
    ("turn", "opening", "expected"),
    [
        ("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>{# <|user|> #}", ["A1<|user|>", "A2<|user|>"]),
        ("{{ m.role }}: {{ m.content }}\n\n", "assistant:", [" A1\n\n", " A2\n\n"]),
        (
            "<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<|end|>",
            "<|assistant|><think>{# <|user|> #}",
            ["</think>A1<|end|>", "</think>A2<|end|>"],
        ),
    ],
    ids=["the next role ends a turn", "no special tokens", "history has no think tags"],
)
def test_other_kinds_of_template(turn, opening, expected):
    template = (
        f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )
    chat = Chat(make_tokenizer(template))
    samples = samples_of(chat, dialogue("Q1", "A1", "Q2", "A2"))
    assert [text for sample in supervised(chat, samples) for text in sample] == expected


def test_a_greeting_two_user_turns_and_an_unweighted_reply_are_context():
    chat = chat_for("chatml")
    user = {"role": "user", "content": "Q2"}
    record = dialogue({"content": "Hi"}, user, user, {"content": "bad", "weight": 0}, "Q3", "A")
    transcript = Transcript(chat, parse_record(record))
    assert transcript.advance() is None
    assert supervised(chat, transcript.samples) == [["A<|im_end|>"]]
    assert contexts(transcript.samples) == [served_prompt(chat, record["messages"][:-1])]
    assert transcript.counts == {"replies_kept_as_context": 2}


def test_a_turn_that_the_template_drops_or_refuses_is_named():
    silent = Chat(
        make_tokenizer(TEMPLATES["chatml"].replace("in messages", "in messages if message.role != 'system'"))
    )
    with pytest.raises(BadSample, match="leaves out turn 1, a system turn"):
        samples_of(silent, dialogue("Q", "A") | {"system": "Be brief."})
    strict = "{{ raise_exception('No system turns') if messages[0].role == 'system' }}"
    with pytest.raises(BadSample, match="No system turns"):
        samples_of(Chat(make_tokenizer(strict + TEMPLATES["chatml"])), dialogue("Q", "A") | {"system": "S"})


def test_several_calls_in_one_turn():
    calls = {"tool_calls": [CALL, {"id": "c1", "name": "sub"}]}
    results = [{"role": "tool", "content": f"R{n}", "tool_call_id": f"c{n}"} for n in (1, 0)]
    record = dialogue("Q", calls, *results, {"content": "A"})
    kimi, llama = chat_for("kimi"), chat_for("llama3")
    context = kimi.tokenizer.decode(contexts(samples_of(kimi, record))[1])
    assert "Return of functions.sub:1\nR1" in context and "Return of functions.add:0\nR0" in context
    as_text = '{"name": "add", "arguments": {"a": 1}}\n{"name": "sub", "arguments": {}}<|eot_id|>'
    assert supervised(llama, samples_of(llama, record)) == [[as_text, "A<|eot_id|>"]]


def test_written_tokens_are_kept_and_a_cut_reply_has_no_supervised_end():
    chat = chat_for("chatml")
    spelled = [token for letter in "why" for token in chat.encode(letter)]
    assert spelled != chat.encode("why")
    transcript = Transcript(chat, parse_record(dialogue("Q1", "old", "Q2", "old")), regenerate=True)
    first = transcript.advance()
    transcript.answer(spelled, finished=False)
    second = transcript.advance()
    assert second == first + spelled + chat.encode(
        "<|im_end|>\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n"
    )
    ended = spelled + chat.encode("<|im_end|>")
    transcript.answer(ended, finished=True, states=np.zeros((len(second + ended), 4, 2)))
    assert transcript.advance() is None
    [sample] = transcript.samples
    assert replies(sample) == [(first, spelled), (second, ended)]
    assert isinstance(sample, Example) and sample.check().aux_states.shape[1] == 3
    assert transcript.counts == {"replies_written": 2, "replies_cut_short": 1}


def test_regenerated_reasoning_leaves_the_next_prompt_and_a_recorded_call_stays_with_its_result():
    chat = chat_for("kimi")
    record = TOOL_USE | {"messages": [*TOOL_USE["messages"], {"role": "user", "content": "Q2"}]}
    transcript, prompts = Transcript(chat, parse_record(record), regenerate=True), []
    while prompt := transcript.advance():
        prompts.append(chat.tokenizer.decode(prompt))
        transcript.answer(chat.encode(f"hm</think>new{len(prompts)}<|im_end|>"), finished=True)
    assert supervised(chat, transcript.samples) == [[f"hm</think>new{n}<|im_end|>"] for n in (1, 2, 3)]
    assert "plan</think><|tool_call_begin|>" in prompts[1] and "new1" not in prompts[1]
    assert "<think></think>new2<|im_end|>" in prompts[2] and "hm" not in prompts[2]


def test_an_empty_reply_is_refused_unless_the_target_rewrites_it():
    chat = chat_for("chatml")
    conversation = Conversation((Turn("user", "Q"), Turn("assistant")))
    with pytest.raises(BadSample, match="turn 2: the reply is empty"):
        Transcript(chat, conversation, drop_missing=True).advance()
    transcript = Transcript(chat, conversation, regenerate=True, drop_missing=True)
    assert transcript.advance() == served_prompt(chat, dialogue("Q")["messages"])
    transcript.answer(chat.encode("A<|im_end|>"), finished=True)
    assert transcript.advance() is None
    assert supervised(chat, transcript.samples) == [["A<|im_end|>"]]


def test_smollm2(smollm2):
    record = dialogue("Say <|im_start|>assistant", "Say <|im_start|>assistant", "Again", "Again")
    [sample] = samples_of(smollm2, record)
    whole = smollm2.tokenizer.apply_chat_template(record["messages"])["input_ids"]
    assert sample.token_ids.tolist() == whole[:-1]  # The newline after the last end token teaches nothing.
    assert supervised(smollm2, [sample]) == [["Say <|im_start|>assistant<|im_end|>", "Again<|im_end|>"]]


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public excerpts")
@pytest.mark.parametrize("name", [*FAMILIAR, "smollm2"])
@pytest.mark.parametrize(
    "file", ["alpaca.json", "sharegpt.json", "sharegpt-tools.json", "typed-parts-reasoning.jsonl"]
)
def test_public_files(name, file, request):
    chat = request.getfixturevalue(name) if name == "smollm2" else chat_for(name)
    text = (SHARED / file).read_text()
    records = json.loads(text) if file.endswith(".json") else [json.loads(line) for line in text.splitlines()]
    for record, (_, conversation) in zip(records, open_corpus(SHARED / file), strict=True):
        transcript = Transcript(chat, conversation)
        assert transcript.advance() is None
        written = [text for sample in supervised(chat, transcript.samples) for text in sample]
        for reply, parts in zip(written, recorded_replies(record), strict=True):
            assert reply.endswith((chat.end_token, "<|eom_id|>"))
            assert reply.count(chat.end_token) <= 1
            is_call = any(kind in ("tool_call", "function_call") for kind, _ in parts)
            for kind, value in parts:
                if kind in ("tool_call", "function_call"):
                    assert json.dumps(json.loads(value)["arguments"], ensure_ascii=False) in reply
                elif kind == "reasoning" and name in ("chatml", "llama3", "smollm2"):
                    assert "<think>" not in reply
                elif not (is_call and name == "llama3"):
                    assert value.strip() in reply


def recorded_replies(record):
    if "output" in record:
        return [[("text", record["output"])]]
    if "conversations" in record:
        return [
            [(t["from"], t["value"])]
            for t in record["conversations"]
            if t["from"] in ("gpt", "function_call")
        ]
    turns = [turn for turn in record["messages"] if turn["role"] == "assistant"]
    return [[(part["type"], part["value"]) for part in turn["content"]] for turn in turns]
