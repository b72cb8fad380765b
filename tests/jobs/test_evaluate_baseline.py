"""The target's logits are all equal, so at --top-k 2 it tosses a coin between the tokens 0 and 1. The drafter
always guesses 0. Its baseline, of another family, boundaries and draft length, always guesses 1."""

import dataclasses
import json

import numpy as np
import pytest

from jaxdraft import api
from jaxdraft.drafters.config import DRAFT_IDS, LM_HEAD
from jaxdraft.drafters.families import family_of
from jaxdraft.export.load import load_drafter
from jaxdraft.export.save import export_drafter
from jaxdraft.models.target import read_target_config
from jaxdraft.storage.prepared import open_prepared
from tests.support import heads, parity, tiny
from tests.support.chats import replies, write_lines
from tests.support.paths import PARITY
from tests.support.standin import StandIn

DUMP = PARITY / "dumps" / "speculators-0.9"
TOKENS = 24


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("rivals"), tiny.CONFIG | {"hidden_size": 40}
    tensors = tiny.random_tensors(config, 0, np.float32)
    target = tiny.write_model(
        folder / "target", config, tensors | {"lm_head.weight": 0 * tensors["lm_head.weight"]}
    )
    tiny.write_tokenizer(folder / "target")
    (folder / "target" / "generation_config.json").write_text('{"top_k": 2}')
    for guess, (name, case, boundaries) in enumerate(
        [("new", "eagle3", (2, 4, 5)), ("old", "blocks/dflash", (1, 4, 6))]
    ):
        shape = load_drafter(PARITY / case, parity.TARGET)[0]
        shape = dataclasses.replace(shape, vocab_size=264, draft_vocab_size=96, boundaries=boundaries)
        weights = heads.random_arrays(family_of(shape).weight_shapes(shape))
        weights |= {LM_HEAD: 0 * weights[LM_HEAD], DRAFT_IDS: np.arange(96, dtype=np.int32) + guess}
        export_drafter(shape, weights, read_target_config(target), folder / name, "speculators")
    prompts = [{"turns": [f"Say {number}."], "category": "ab"[number % 2]} for number in range(6)]
    write_lines(folder / "prompts.jsonl", prompts)
    writing = {"max_new_tokens": TOKENS + 4, "generation_config": "auto", "save_path": folder / "prepared"}
    api.prepare_data(target=target, data_path=folder / "prompts.jsonl", **writing)
    storing = {"target_layer_ids": (1, 2, 4, 5, 6), "save_path": folder / "features"}
    api.extract_features(target=target, data_path=folder / "prepared", **storing)
    return folder


@pytest.fixture
def compare(jaxdraft, project, monkeypatch):
    monkeypatch.chdir(project)
    flags = ["--target", "target", "--drafter", "new", "--baseline", "old", "--generation-config", "auto"]
    return lambda *more: jaxdraft("eval", *flags, "--per-prompt", "--total-seq-len", 128, *more).out


def by_hand(project, guess, draft_tokens, tokens):
    """Each prompt's drafts and accepted tokens."""
    sums = np.zeros((6, 2), int)
    for number in range(6):
        [(_, reply)], known = replies(open_prepared(project / "prepared").sample(number)), 1
        while known < tokens:
            accepted = np.cumprod(np.array(reply[known : known + draft_tokens]) == guess).sum()
            sums[number] += 1, accepted
            known += accepted + 1
    return sums


def assert_counts(found, ours, theirs):
    records = found["per_prompt"]
    assert sorted(
        [r["num_drafts"], r["accepted"], r["baseline"]["num_drafts"], r["baseline"]["accepted"]]
        for r in records
    ) == sorted(np.c_[ours, theirs].tolist())
    assert found["difference"] == pytest.approx(mean(ours) - mean(theirs)) != 0
    assert found["difference_interval"][0] < found["difference"] < found["difference_interval"][1]


def mean(sums):
    return sums[:, 1].sum() / sums[:, 0].sum()


@pytest.mark.slow
def test_two_families_decode_the_same_sampled_replies(compare, project):
    flags = ["--prompts", "prompts.jsonl", "--max-new-tokens", TOKENS, "--baseline-draft-cost", 0.02]
    found = json.loads(compare(*flags, "--draft-cost", 0.5, "--json"))
    ours, theirs = by_hand(project, 0, 3, TOKENS), by_hand(project, 1, 4, TOKENS)
    assert_counts(found, ours, theirs)
    assert found["by_category"]["b"]["difference"] == pytest.approx(mean(ours[1::2]) - mean(theirs[1::2]))
    assert found["estimated_speedup"] == pytest.approx((1 + mean(ours)) / 2.5 / ((1 + mean(theirs)) / 1.08))
    assert found["suggested_num_draft_tokens"] == 1 and found["baseline"]["suggested_num_draft_tokens"] == 4
    last = found["per_prompt"][5]
    assert (last["place"], last["category"], last["accepted"]) == ("prompts.jsonl, line 6", "b", ours[5, 1])
    lines = compare(*flags).splitlines()
    assert {"Drafter:", "Baseline:", "Difference by category:", "By prompt:"} <= set(lines)


@pytest.mark.slow
def test_each_reads_its_own_boundaries_of_the_same_features(compare, project):
    found = json.loads(compare("--data-path", "features", "--baseline-num-draft-tokens", 2, "--json"))
    assert found["exact"] and found["baseline"]["exact"]
    assert_counts(found, by_hand(project, 0, 3, TOKENS + 4), by_hand(project, 1, 2, TOKENS + 4))


def test_a_drafter_against_itself_gives_0():
    drafter = PARITY / "eagle3"
    found = api.evaluate_drafter(
        target=parity.TARGET,
        drafter=drafter,
        baseline=drafter,
        data_path=DUMP,
        total_seq_len=82,
        chunk_size=32,
    )
    assert found["difference"] == 0 and found["estimated_speedup"] == 1
    assert found["baseline"].items() <= found.items()


def test_a_dump_that_names_no_boundaries_cannot_serve_two_sets(jaxdraft, tmp_path):
    config, weights = load_drafter(PARITY / "eagle3")
    export_drafter(dataclasses.replace(config, boundaries=(1, 4, 6)), weights, heads.TARGET, tmp_path / "old")
    flags = ["--target", parity.TARGET, "--drafter", PARITY / "eagle3", "--baseline", tmp_path / "old"]
    printed = jaxdraft("eval", *flags, "--data-path", PARITY / "dumps" / "specforge-0.2", code=2)
    assert "does not record its boundaries" in printed.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--baseline-step", "best"], "--baseline-step needs --baseline"),
        (["--baseline-endpoint", "127.0.0.1:1"], "--baseline-endpoint needs --prompts"),
        (["--baseline", PARITY / "eagle3", "--baseline-step", "best"], "That is about --baseline"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused(jaxdraft, flags, message):
    inputs = ["--target", parity.TARGET, "--drafter", PARITY / "eagle3", "--data-path", DUMP]
    assert message in jaxdraft("eval", *inputs, *flags, code=2).err


@pytest.mark.slow
def test_a_backend_that_cannot_draft_is_replayed_to_the_same_counts(compare, project, monkeypatch):
    monkeypatch.setattr("jaxdraft.backends.builtin.BuiltinBackend.jax_target", lambda self: None)
    found = json.loads(compare("--prompts", "prompts.jsonl", "--max-new-tokens", TOKENS + 4, "--json"))
    assert_counts(found, by_hand(project, 0, 3, TOKENS + 4), by_hand(project, 1, 4, TOKENS + 4))
    assert found["exact"] and list(found["by_category"]) == ["a", "b"]
    assert found["per_prompt"][5]["place"] == "prompts.jsonl, line 6"


def test_a_server_that_gives_states_is_replayed(jaxdraft, project, tmp_path):
    prompts = [{"turns": [text]} for text in ("Say 1.", "x" * 300, "Say 1.")]
    flags = ["--target", project / "target", "--drafter", project / "new", "--total-seq-len", 128]
    flags += ["--prompts", write_lines(tmp_path / "prompts.jsonl", prompts), "--max-bad-share", 0.5]
    with StandIn(tmp_path / "states") as standin:
        standin.reply, standin.context = lambda prompt: [9, 0, 0, 0, 0, 2], 100
        printed = jaxdraft("eval", *flags, "--vllm-endpoint", standin.endpoint, "--per-prompt", "--json")
    places = [each["place"][-6:] for each in json.loads(printed.out)["per_prompt"]]
    assert places == ["line 1", "line 3"] and "line 2" in printed.err
    assert not list((tmp_path / "states").iterdir())
