"""Reasoning is supervised as the target would write it, and never turns into an answer."""

import pytest

from jaxdraft.errors import BadSample
from jaxdraft.text.messages import Turn
from jaxdraft.text.records import Conversation, parse_record
from jaxdraft.text.transcript import Transcript
from tests.support.chats import chat_for, contexts, dialogue, samples_of, served_prompt, supervised

THOUGHT = {"reasoning_content": "why", "content": "A"}


def regenerated(chat, text, finished):
    """Two questions, to each of which the target writes `text`."""
    transcript = Transcript(chat, parse_record({"turns": ["Q1", "Q2"]}))
    while transcript.advance():
        transcript.answer(chat.encode(text), finished)
    return transcript


@pytest.mark.parametrize("reply", [THOUGHT, "<think>why</think>A", "why\n</think>\n\nA"])
def test_a_prompt_that_closes_the_frame_gets_only_the_answer(reply, capsys):
    chat = chat_for("qwen3", enable_thinking=False)
    assert supervised(chat, samples_of(chat, dialogue("Q", reply))) == [["A<|im_end|>"]]
    assert "turns thinking off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "reply", "reason"),
    [
        ({"enable_thinking": False}, {"reasoning_content": "why"}, "turn 2: it has only reasoning"),
        ({}, "<think>why", "turn 2: its reasoning is never closed"),
    ],
)
def test_a_whole_reply_without_an_answer_is_refused(options, reply, reason):
    with pytest.raises(BadSample, match=reason):
        samples_of(chat_for("qwen3", **options), dialogue("Q", reply))


def test_the_newlines_around_inline_reasoning_are_written_once_and_leave_the_history():
    record = dialogue("Q1", "<think>\nwhy\n</think>\n\nA1", "Q2", "<think>\nso\n</think>\n\nA2")
    chat = chat_for("always_open")
    assert supervised(chat, samples_of(chat, record)) == [
        ["why\n</reason>\n\nA1<|halt|>"],
        ["so\n</reason>\n\nA2<|halt|>"],
    ]
    chat = chat_for("qwen3")
    assert "assistant\nA1<|im_end|>" in chat.tokenizer.decode(contexts(samples_of(chat, record))[1])


def test_a_tag_between_backticks_is_only_quoted():
    chat, text = chat_for("kimi"), "Reasoning ends at `</think>`."
    assert supervised(chat, samples_of(chat, dialogue("Q", text))) == [[f"</think>{text}<|im_end|>"]]
    reply = f"{text}</think>A"
    assert supervised(chat, samples_of(chat, dialogue("Q", reply))) == [[f"{reply}<|im_end|>"]]


def test_a_reply_cut_off_in_its_reasoning_ends_the_conversation():
    chat = chat_for("kimi")
    written = regenerated(chat, "Let me see", finished=False)
    cut = Turn("assistant", reasoning="Let me see", finished=False)
    turns = (Turn("user", "Q1"), cut, Turn("user", "Q2"), Turn("assistant", "A2"))
    recorded = Transcript(chat, Conversation(turns))
    assert recorded.advance() is None
    for transcript in (written, recorded):
        assert supervised(chat, transcript.samples) == [["Let me see"]]
        assert transcript.counts["conversations_ended_in_reasoning"] == 1


def test_a_logged_reply_that_reached_its_limit_has_no_end_token():
    chat = chat_for("kimi")
    record = dialogue("Q", THOUGHT) | {"finish_reason": "length"}
    assert supervised(chat, samples_of(chat, record)) == [["why</think>A"]]


def test_a_written_reply_is_parted_by_the_target_s_own_frame():
    chat = chat_for("channels")
    text = "<|on|>notes<|say|>why<|over|><|from|>me<|on|>reply<|say|>A<|out|>"
    samples = regenerated(chat, text, finished=True).samples
    assert supervised(chat, samples) == [[text], [text]]
    assert contexts(samples)[1] == served_prompt(chat, dialogue("Q1", "A", "Q2")["messages"])


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize(
    ("own", "expected"), [(True, "<think>\nwhy\n</think>\n\nA<|im_end|>"), (False, "A<|im_end|>")]
)
def test_a_record_s_own_variables_override_those_given_for_all(given, own, expected):
    chat, record = chat_for("qwen3", enable_thinking=given), dialogue("Q", THOUGHT)
    before = supervised(chat, samples_of(chat, record))
    samples = samples_of(chat, record | {"chat_template_kwargs": {"enable_thinking": own}})
    assert supervised(chat, samples) == [[expected]]
    assert contexts(samples) == [served_prompt(chat, record["messages"][:1], enable_thinking=own)]
    assert supervised(chat, samples_of(chat, record)) == before


def test_a_record_s_variables_give_no_orders_to_the_tokenizer(capsys):
    chat, record = chat_for("chatml"), dialogue("Q", "A")
    options = {"chat_template": "{{ messages[-1].content }}", "tokenize": True}
    samples = samples_of(chat, record | {"chat_template_kwargs": options})
    assert contexts(samples) == [served_prompt(chat, record["messages"][:1])]
    assert "`chat_template` in chat_template_kwargs is ignored" in capsys.readouterr().err
