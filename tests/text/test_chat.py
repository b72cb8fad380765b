import json
import sys

import pytest

from jaxdraft.config.commands import PrepareSettings
from jaxdraft.errors import UserError
from jaxdraft.text.chat import Chat, load_tokenizer
from jaxdraft.text.prepare import prepare_data
from tests.support.chats import TEMPLATES, chat_for, dialogue, samples_of, supervised, write_lines
from tests.support.tiny import write_target, write_tokenizer

# As Kimi's does, it lives in the model's folder and gives no offsets.
SLOW_TOKENIZER = """
import pathlib
from transformers import PreTrainedTokenizer

pathlib.Path({witness!r}).touch()

class Slow(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {{chr(code): code for code in range(128)}} | self.added_tokens_encoder
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token)
    def _convert_id_to_token(self, number): return chr(number)
    def convert_tokens_to_string(self, tokens): return "".join(tokens)
"""


def test_remote_code_runs_only_when_trusted_and_needs_no_offsets(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder, witness = tmp_path / "target", tmp_path / "ran"
    target = write_target(folder, tokenizer=False)
    (folder / "tokenization_slow.py").write_text(SLOW_TOKENIZER.format(witness=str(witness)))
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_slow.Slow", None]},
        "tokenizer_class": "Slow",
        "eos_token": "[EOS]",
        "additional_special_tokens": ["<|im_end|>", "<|im_middle|>", "<|im_user|>", "<|im_assistant|>"],
        "chat_template": TEMPLATES["kimi"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="--trust-remote-code"):
        load_tokenizer(target, False)
    assert not witness.exists()

    chat = Chat(load_tokenizer(target, True))
    assert witness.exists() and not chat.tokenizer.is_fast
    samples = samples_of(chat, dialogue("Q1", "why</think>A1", "Q2", "so</think>A2"))
    assert supervised(chat, samples) == [["why</think>A1<|im_end|>"], ["so</think>A2<|im_end|>"]]

    write_lines(data := tmp_path / "in.jsonl", [dialogue("Q", "A")])
    prepare_data(
        PrepareSettings(target=target, data_path=data, save_path=tmp_path / "out", trust_remote_code=True),
        None,
    )
    assert '"tokenizer_class": "Slow"' in (tmp_path / "out" / "manifest.json").read_text()


@pytest.mark.parametrize("classes", [{"AutoTokenizer": ["own.Own", None]}, ["own.Own", None]])
def test_own_code_is_refused_though_transformers_could_build_another_tokenizer(tmp_path, classes):
    write_tokenizer(tmp_path, TEMPLATES["chatml"])
    config = tmp_path / "tokenizer_config.json"
    settings = json.loads(config.read_text())
    config.write_text(json.dumps(settings | {"auto_map": {"AutoModel": "own.Model"}}))
    assert load_tokenizer(str(tmp_path), False).chat_template
    config.write_text(json.dumps(settings | {"auto_map": classes}))
    with pytest.raises(UserError, match=r"has its own tokenizer code.*--trust-remote-code"):
        load_tokenizer(str(tmp_path), False)


def test_the_end_of_a_turn_is_found_in_the_template():
    chat = chat_for("llama3")
    assert chat.tokenizer.convert_ids_to_tokens(chat.end_token_ids) == ["<|eot_id|>", "<|end_of_text|>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{% if %}", "template fails"), ("nothing", "leaves out the text")],
)
def test_an_unusable_template_is_refused(tmp_path, template, message):
    write_tokenizer(tmp_path, template)
    with pytest.raises(UserError, match=message):
        Chat(load_tokenizer(str(tmp_path), False))


def test_a_target_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match="has no tokenizer"):
        load_tokenizer(write_target(tmp_path, tokenizer=False), False)
