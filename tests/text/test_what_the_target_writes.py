"""The property: each prompt is the one that a server builds, and each supervised stretch is what the target
writes after it.

The prompts come straight from transformers, and the replies from the table in `tests/support/manners.py`.
"""

import functools
import itertools
import json
import random
import re
from dataclasses import replace

import pytest

from jaxdraft.errors import BadSample
from jaxdraft.text.chat import Chat
from jaxdraft.text.corpus import open_corpus
from jaxdraft.text.messages import Call, Turn
from jaxdraft.text.records import Conversation, parse_record
from jaxdraft.text.transcript import Transcript
from tests.support.chats import TEMPLATES, make_tokenizer, replies, served_prompt
from tests.support.manners import EOS, OWN, REAL, REAL_TEMPLATES, Reply
from tests.support.paths import ROOT

PUBLIC = ROOT.parent / "shared" / "conversations"
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": PORT}}]
CONVERSATIONS = 6

needs_real = pytest.mark.skipif(not REAL_TEMPLATES.is_dir(), reason="needs real models' templates")


class Target:
    """One template, with thinking on or off, and its markers as special tokens or as plain text."""

    def __init__(self, is_real, name, thinking, special):
        self.manner = manner = (REAL if is_real else OWN)[name]
        self.thinking, self.special = thinking, special
        self.options = manner.on if thinking else manner.off
        self.tokenizer = tokenizer_for(is_real, name, special)
        self.chat = Chat(self.tokenizer, options=self.options)

    def transcript(self, conversation, options_in_record, regenerate=False):
        if not options_in_record:
            return Transcript(self.chat, conversation, regenerate)
        conversation = replace(conversation, template_options=self.options)
        return Transcript(plain_chat(self.tokenizer), conversation, regenerate)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def assert_served(self, prompts, written, turns, tools=None):
        """Each prompt has a server's tokens, unless it goes on from a reply whose own tokens it keeps."""
        served, seams = [], []
        for place, turn in enumerate(turns):
            if isinstance(turn, Reply):
                messages = [message for each in turns[:place] for message in self._served(each)]
                served.append(served_prompt(self, messages, tools=tools or tools_of(turns), **self.options))
        for prompt, reply, expected in zip(prompts, written, served, strict=True):
            if any(prompt[: len(seam)] == seam for seam in seams):
                assert self.tokenizer.decode(prompt) == self.tokenizer.decode(expected)
            else:
                assert prompt == expected
            if self.encode(self.tokenizer.decode(meeting := [prompt[-1], reply[0]])) != meeting:
                seams.append(prompt + reply)

    def writings(self, turns):
        return [
            self.manner.written(turn, self.thinking, follows_result=isinstance(before, Reply))
            for before, turn in itertools.pairwise(turns)
            if isinstance(turn, Reply)
        ]

    def _served(self, turn):
        if not isinstance(turn, Reply):
            return [{"role": "user", "content": turn}]
        manner, shown = self.manner, self.manner.shown(turn)
        as_text = "+ call.function.arguments }}" in self.tokenizer.chat_template
        message = assistant(shown, manner.call_id, json.dumps if as_text else dict)
        if shown.reasoning:
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), shown.reasoning)
        if shown.ports:
            return [message, *results(turn, manner.call_id)]
        role = "tool" if manner.lone_results else "user"
        return [message, *(result | {"role": role} for result in results(turn, manner.call_id))]


target_for, plain_chat = functools.cache(Target), functools.cache(Chat)


@functools.cache
def tokenizer_for(is_real, name, special):
    source = (REAL_TEMPLATES / f"{name}.jinja").read_text() if is_real else TEMPLATES[name]
    manner = (REAL if is_real else OWN)[name]
    tags = re.findall(r"</?[|\uff5c][^<>\s']+>|</?[\w:]+\|?>|\[/?[A-Z_]+\]", source)
    return make_tokenizer(source, {*tags, manner.end} - {EOS} if special else ())


def targets(manners, is_real, marks=()):
    return [
        pytest.param((is_real, name, thinking), id=f"{name}-{'on' if thinking else 'off'}", marks=marks)
        for name, manner in manners.items()
        for thinking in (True, False)
        if thinking or manner.off is not None
    ]


REAL_TARGETS = targets(REAL, True, needs_real)
every_target = pytest.mark.parametrize("which", targets(OWN, False) + REAL_TARGETS)
either_tokenizer = pytest.mark.parametrize("special", [True, False], ids=["special", "plain"])


def conversation(rng):
    """Questions, as text, and replies. The results of a reply's calls are implied."""
    turns, calls = [], 0

    def maybe(text):
        return rng.choice(["", f"{text} {len(turns)}, é 🦉.", f"{text} {len(turns)}:\n\n- the user"])

    for _ in range(rng.randint(1, 3)):
        turns.append(f"Question {len(turns)}?")
        for _ in range(rng.choice([0, 0, 1, 2])):
            ports = ("Oban", "Wick")[: rng.randint(1, 2)]
            turns.append(Reply(maybe("Plan"), maybe("Wait"), ports, calls))
            calls += len(ports)
        turns.append(Reply(maybe("Because"), maybe("Answer") or "Answer it so."))
    return turns


def tools_of(turns):
    return TOOLS if any(isinstance(turn, Reply) and turn.ports for turn in turns) else None


def assistant(reply, call_id, spell_arguments):
    calls = [
        {
            "type": "function",
            "id": call_id.format(number),
            "function": {"name": "tide", "arguments": spell_arguments({"port": port})},
        }
        for number, port in enumerate(reply.ports, reply.first_call)
    ]
    return {"role": "assistant", "content": reply.text} | ({"tool_calls": calls} if calls else {})


def results(reply, call_id):
    return [
        {"role": "tool", "content": f"Noon at {port}", "tool_call_id": call_id.format(number)}
        for number, port in enumerate(reply.ports, reply.first_call)
    ]


def recorded(turns, manner, rng):
    """The conversation as a data set holds it, with each reasoning spelt in one of the usual ways."""
    messages = []
    for turn in turns:
        if not isinstance(turn, Reply):
            messages.append({"role": "user", "content": turn})
            continue
        message, why = assistant(turn, "call_number_{}", json.dumps), turn.reasoning
        spellings = [{"reasoning_content": why}]
        if why and manner.thought:
            frames = ["<think>WHY</think>", "WHY</think>", manner.thought]
            frames += ["<think>\nWHY\n</think>\n\n"] if manner.shows_spacing else []
            spellings += [{"content": frame.replace("WHY", why) + turn.text} for frame in frames]
            spellings += [{"reasoning_content": f"<think>{why}</think>"}]
        messages += [message | rng.choice(spellings), *results(turn, "call_number_{}")]
    return parse_record({"messages": messages, "tools": tools_of(turns)})


def stretches(transcript):
    return [stretch for sample in transcript.samples for stretch in replies(sample)]


@every_target
@either_tokenizer
def test_recorded_replies(which, special):
    target, rng = target_for(*which, special), random.Random(str((which, special)))
    for number in range(CONVERSATIONS):
        turns = conversation(rng)
        transcript = target.transcript(recorded(turns, target.manner, rng), number % 2)
        assert transcript.advance() is None
        prompts, written = zip(*stretches(transcript), strict=True)
        target.assert_served(prompts, written, turns)
        answers = [turn for turn in turns if isinstance(turn, Reply)]
        for reply, ids, expected in zip(answers, written, target.writings(turns), strict=True):
            text = target.tokenizer.decode(ids)
            if not special:  # Without a token to stop at, a turn goes on to where the next one starts.
                text, expected = text.rstrip(), expected.removesuffix("<|user|>")
            if reply.ports:  # The table leaves out the white space within calls.
                text, expected = "".join(text.split()), "".join(expected.split())
            assert text.lstrip(" ") == expected  # DeepSeek-V3.1's own indentation follows a result.


@every_target
@either_tokenizer
def test_regenerated_replies_whole_or_cut_short(which, special):
    """The later prompts hold what the target answered, and never its reasoning as an answer."""
    target, rng = target_for(*which, special), random.Random(str((special, which)))
    for number in range(CONVERSATIONS):
        turns = conversation(rng)
        places = [place for place, turn in enumerate(turns) if isinstance(turn, Reply)]
        plain = [place for place in places if not turns[place].ports]
        stale = [Reply("Old plan", "Old answer") if n in plain else turn for n, turn in enumerate(turns)]
        transcript = target.transcript(recorded(stale, target.manner, rng), number % 2, regenerate=True)
        reasons = target.thinking and target.manner.thought
        cut_at = [None, "Answer", "Because" if reasons else None][number % 3]
        cut = rng.choice(plain) if cut_at else None
        for place in plain:
            why = "Because of the moon" if place == cut else turns[place].reasoning
            turns[place] = replace(turns[place], reasoning=why if reasons else "")

        written = []
        for place, text in zip(places, target.writings(turns), strict=True):
            assert transcript.advance() is not None
            if place == cut:
                text = text[: text.index(cut_at) + len(cut_at)]
            elif not special and place in plain:
                text = text.removesuffix(target.manner.end) + EOS
            written.append(target.encode(text))
            transcript.answer(written[-1], finished=place != cut)
            if place == cut and cut_at == "Because":
                break
        assert transcript.advance() is None
        if cut:
            turns[cut] = replace(turns[cut], text="Answer")
        prompts, kept = zip(*stretches(transcript), strict=True)
        assert list(kept) == written
        target.assert_served(prompts, written, turns[: places[len(written) - 1] + 1], tools_of(turns))
        assert transcript.counts["conversations_ended_in_reasoning"] == (len(written) < len(places))


@every_target
def test_a_recorded_reply_that_was_cut_off_is_the_start_of_the_whole_one(which):
    target = target_for(*which, True)
    manner, why = target.manner, "Because of the moon"
    cut_call = Call("tide", '{"port": "Ob')
    cuts = [(Turn("assistant", "Answer", why), "Answer")]
    if target.thinking and manner.thought:
        cuts += [(Turn("assistant", reasoning="Because"), "Because")]
        cuts += [(Turn("assistant", manner.thought.partition("WHY")[0] + "Because"), "Because")]
    whole = manner.written(Reply(why, "Answer it so."), target.thinking, False)

    def written(turn):
        transcript = Transcript(target.chat, Conversation((Turn("user", "Question?"), turn)))
        assert transcript.advance() is None
        assert transcript.counts["replies_cut_short"] == (not turn.finished)
        [(_, ids)] = stretches(transcript)
        return target.tokenizer.decode(ids)

    for turn, last_word in cuts:
        assert written(replace(turn, finished=False)) == "".join(whole.partition(last_word)[:2])
    calling = written(Turn("assistant", reasoning=why, calls=(Call("tide", {"port": "Oban"}),)))
    cut = written(Turn("assistant", reasoning=why, calls=(cut_call,), finished=False))
    assert cut == calling.partition("port")[0]


@needs_real
def test_every_real_template_is_in_the_table():
    assert {path.stem for path in REAL_TEMPLATES.iterdir()} == set(REAL)


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs the public excerpts")
@pytest.mark.parametrize("which", REAL_TARGETS)
def test_public_conversations(which):
    target = target_for(*which, True)
    manner = target.manner
    for file in ("alpaca.json", "sharegpt.json", "sharegpt-tools.json", "typed-parts-reasoning.jsonl"):
        for _, entry in itertools.islice(open_corpus(PUBLIC / file), 6):
            transcript = Transcript(target.chat, entry)
            calls = sum(len(turn.calls) for turn in entry.turns)
            if manner.counts_results and calls > sum(turn.role == "tool" for turn in entry.turns):
                with pytest.raises(BadSample, match="opens no reply"):
                    transcript.advance()
                continue
            assert transcript.advance() is None
            answers = [turn for turn in entry.turns if turn.role == "assistant"]
            for turn, (_, ids) in zip(answers, stretches(transcript), strict=True):
                text = target.tokenizer.decode(ids)
                if turn.calls:
                    assert all(call.name in text for call in turn.calls)
                    is_shown = manner.parallel or len(turn.calls) == 1
                    assert text.endswith((is_shown and manner.call_end) or manner.end)
                else:
                    expected = manner.written(Reply(turn.reasoning, turn.content), target.thinking, False)
                    after_result = manner.written(Reply(turn.reasoning, turn.content), target.thinking, True)
                    assert text.split() in (expected.split(), after_result.split())
