import os
from collections import Counter
from types import SimpleNamespace

import huggingface_hub
import pytest

from jaxdraft.data.dataset import Skips
from jaxdraft.errors import UserError
from jaxdraft.text import corpus as demo
from jaxdraft.text.corpus import open_corpus
from jaxdraft.text.transcript import read_prompts
from tests.support.chats import chat_for, dialogue, write_lines
from tests.support.paths import ROOT

CARD = """---
configs:
- config_name: english
  data_files:
  - {split: train_sft, path: en/learn-*}
  - {split: test_sft, path: en/exam-*}
- config_name: french
  data_dir: fr
---
"""
REVISION = "1" * 40


def fill(folder, *names):
    """Each file holds one prompt: its own name."""
    for name in names:
        write_lines(folder / name, [{"prompt": name}])
    return folder


def prompts(*arguments):
    return [conversation.turns[0].content for _, conversation in open_corpus(*arguments)]


def test_a_folder_is_read_in_natural_order_without_its_other_files(tmp_path):
    fill(
        tmp_path, "part-10.jsonl", "part-2.JSONL", "more/a.json", ".cache/b.json", "README.txt", "state.json"
    )
    assert prompts(tmp_path) == ["more/a.json", "part-2.JSONL", "part-10.jsonl"]


def test_test_splits_are_never_mixed_in(tmp_path, capsys):
    fill(tmp_path, "train.jsonl", "latest.jsonl", "chat_test.jsonl", "val/a.jsonl")
    assert prompts(tmp_path) == ["latest.jsonl", "train.jsonl"]
    assert "leaving out test, validation" in capsys.readouterr().err
    assert prompts(tmp_path, None, "test") == ["chat_test.jsonl"]
    with pytest.raises(UserError, match=r"no split train. It has test"):
        prompts(fill(tmp_path / "other", "test.jsonl"))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """A data set as huggingface_hub keeps it once it is downloaded."""
    repository = tmp_path / "datasets--owner--chats"
    names = ["en/learn-0.jsonl", "en/learn-1.jsonl", "en/exam-0.jsonl", "fr/train.jsonl", "fr/test.jsonl"]
    snapshot = fill(repository / "snapshots" / REVISION, *names)
    (snapshot / "README.md").write_text(CARD)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(REVISION)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return snapshot


def test_a_cache_with_only_some_shards_is_refused(hub_cache):
    fill(hub_cache, "en/learn-00000-of-00002.jsonl")
    with pytest.raises(UserError, match="the cache lacks 1 file"):
        prompts("owner/chats", "english")
    fill(hub_cache, "en/learn-00001-of-00002.jsonl")
    assert len(prompts("owner/chats", "english")) == 4


def test_a_cached_data_set_by_name(hub_cache):
    assert prompts("owner/chats", "english") == ["en/learn-0.jsonl", "en/learn-1.jsonl"]
    assert prompts("owner/chats", "english", "test_sft") == ["en/exam-0.jsonl"]
    assert prompts("owner/chats", "french") == ["fr/train.jsonl"]
    assert open_corpus("owner/chats", "french").digest() != open_corpus("owner/chats", "english").digest()
    with pytest.raises(UserError, match=r"It has english, french. Choose one with --subset"):
        prompts("owner/chats")
    with pytest.raises(UserError, match="owner/other is not a file or folder"):
        prompts("owner/other")


def test_only_the_files_that_are_read_are_downloaded(hub_cache, monkeypatch):
    names = [path.relative_to(hub_cache).as_posix() for path in hub_cache.rglob("*.*")]
    info = SimpleNamespace(sha=REVISION, siblings=[SimpleNamespace(rfilename=name) for name in names])
    fetched = []

    def download(name, file, repo_type, revision):
        fetched.append(file)
        return hub_cache.parent / revision / file

    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    corpus = open_corpus("owner/chats", "english")
    corpus.stamp()
    assert next(iter(corpus))[0] == "owner/chats/en/learn-0.jsonl, line 1"
    assert fetched == ["README.md", "en/learn-0.jsonl"]


def test_paths_that_cannot_be_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    cases = {"data/chats.jsonl": "no file or folder", tmp_path: "holds no file", tmp_path / "pipe": "a pipe"}
    for path, message in cases.items():
        with pytest.raises(UserError, match=message):
            open_corpus(path)


def test_the_demo_prompts_are_distinct_short_and_evenly_mixed():
    training, held_out = demo.demo_records(demo.TRAINING), demo.demo_records(demo.HELD_OUT)
    texts = [record["prompt"] for record in training + held_out]
    assert len(set(texts)) == len(texts) and len(training) >= 6000 and len(held_out) == 48
    assert max(map(len, texts)) < 200
    first = Counter(record["category"] for record in training[:200])
    assert set(first) == {record["category"] for record in held_out} and min(first.values()) >= 8
    assert prompts(demo.HELD_OUT) == texts[-48:]


def test_prompts_are_first_turns(tmp_path):
    chat, skips = chat_for("chatml"), Skips(0.5)
    tokenized = {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}
    path = write_lines(
        tmp_path / "a.jsonl", [{"turns": ["Q", "R"], "category": "c"}, {}, dialogue("Q", "A"), tokenized]
    )
    found = [(prompt.token_ids.tolist(), prompt.category) for prompt in read_prompts(path, chat, skips)]
    ids = chat.encode("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n")
    assert found == [(ids, "c"), (ids, None), ([5, 6], None)]
    assert list(skips.reasons) == [f"{path}, line 2"]


def test_mt_bench_is_read_and_shares_no_prompt_with_the_demo():
    if not (path := ROOT.parent / "shared" / "conversations" / "mt-bench.jsonl").exists():
        pytest.skip("needs the public excerpts")
    categories = Counter(p.category for p in read_prompts(path, chat_for("chatml"), Skips(0)))
    assert list(categories.values()) == [10] * 8
    assert not set(prompts(path)) & {*prompts(demo.TRAINING), *prompts(demo.HELD_OUT)}
