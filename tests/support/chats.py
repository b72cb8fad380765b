"""Tokenizers with chat templates in the manner of several models, and conversations for them."""

import functools
import json
import re

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from jaxdraft.text.chat import Chat
from jaxdraft.text.records import parse_record
from jaxdraft.text.transcript import Transcript
from tests.support.paths import DATA
from tests.support.tiny import CHATML

TEMPLATES = {"chatml": CHATML} | {path.stem: path.read_text() for path in (DATA / "templates").iterdir()}


def make_tokenizer(template, markers=None):
    """It merges bytes, newlines among them. Its `eos_token` is not the one that ends a turn.

    `markers` become special tokens. By default they are the template's tags that are written `<|so|>`.
    """
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\n+| ?\w+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    if markers is None:
        markers = {*re.findall(r"<\|\w+\|>", template), "<|im_user|>", "<|im_assistant|>"}
    special = ["<|end_of_text|>", *sorted(markers)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["user assistant\n\nwhy the answer think"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[0], chat_template=template)


@functools.cache
def _tokenizer(name):
    return make_tokenizer(TEMPLATES[name])


def chat_for(name, **options):
    return Chat(_tokenizer(name), options=options)


def dialogue(*contents):
    """Alternating turns. A dictionary stands as it is, and is an assistant's unless it has a role."""
    return {
        "messages": [
            {"role": "assistant"} | content
            if isinstance(content, dict)
            else {"role": ("user", "assistant")[number % 2], "content": content}
            for number, content in enumerate(contents)
        ]
    }


def served_prompt(chat, messages, **options):
    """The reference: the token ids that a server makes of these messages."""
    return chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def samples_of(chat, record):
    transcript = Transcript(chat, parse_record(record))
    assert transcript.advance() is None
    return transcript.samples


def replies(sample):
    """The token ids before each supervised stretch, and those in it."""
    edges = np.flatnonzero(np.diff(sample.loss_mask, prepend=False, append=False)).reshape(-1, 2)
    return [(sample.token_ids[:a].tolist(), sample.token_ids[a:b].tolist()) for a, b in edges]


def contexts(samples):
    return [before for sample in samples for before, _ in replies(sample)]


def supervised(chat, samples):
    """For each sample, the text of each supervised stretch."""
    return [[chat.tokenizer.decode(ids) for _, ids in replies(sample)] for sample in samples]


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
