import json
import re

import numpy as np
import pytest

from jaxdraft.cli import plan
from jaxdraft.cli.main import parse_command
from jaxdraft.train import memory
from jaxdraft.train.head import new_config
from tests import parity, training
from tests.gpus import needs_plan_extra

COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\(")


def planned(monkeypatch, *flags):
    """The plan's figures, and the step that it compiled."""
    compiled, compile_step = [], memory.compile_step
    monkeypatch.setattr(memory, "compile_step", lambda *a: compiled.append(compile_step(*a)) or compiled[-1])
    figures, _ = plan.plan(parse_command(["plan", *map(str, flags)])[1])
    return figures, compiled[-1]


@needs_plan_extra
@pytest.mark.parametrize(
    ("config", "row", "budget"),
    [("kimi-k2.5", 32768, 28), ("kimi-k2.5", 131072, 64), ("kimi-k2.5-mla", 32768, 48)],
)
def test_the_kimi_step_fits_its_budget_on_four_cards(monkeypatch, config, row, budget):
    flags = ["--config", config, "--gpu", "rtx-pro-6000", "--devices", 4, "--total-seq-len", row]
    figures, compiled = planned(monkeypatch, *flags)
    assert figures["fits"] and figures["chunk_size"] == 2048
    # At the least, a card holds a bfloat16 copy, float32 gradients, and its share of three float32 copies.
    assert figures["trained_parameters"] * (2 + 4 + 12 / 4) / 2**30 < figures["peak_gib_per_device"] <= budget
    if config == "kimi-k2.5":
        assert figures["trained_parameters"] == pytest.approx(1.19e9, rel=0.005)
    begin, accumulate, apply = (program.as_text() for program in compiled.programs)
    assert "__gpu$xla.gpu.triton" in accumulate
    # Both loops, over a step's rows and over a row's chunks, run `accumulate` alone.
    assert not COLLECTIVE.search(accumulate)
    assert COLLECTIVE.search(begin) and COLLECTIVE.search(apply)


@needs_plan_extra
def test_a_plan_counts_the_data_and_says_what_to_change(jaxdraft, tmp_path, monkeypatch):
    store = training.uneven_store(tmp_path / "store")
    monkeypatch.setattr(memory, "USABLE_SHARE", 1e-6)
    flags = ["--target", parity.TARGET, "--data-path", store, "--total-seq-len", 82, "--train-data-ratio", 1]
    shape = [
        "--ttt-steps",
        1,
        "--optimizer",
        "adamw",
        "--attention",
        "xla",
        "--hidden-states-dtype",
        "float32",
    ]
    figures = json.loads(jaxdraft("plan", *flags, *shape, "--devices", 2, "--epochs", 3, "--json").out)
    assert (figures["samples"], figures["tokens"], figures["dropped_tokens"]) == (25, 1019, 0)
    assert figures["fill"] == 1019 / (82 * figures["rows"])
    assert figures["steps"] == 3 * figures["steps_per_epoch"] == 3 * -(-figures["rows"] // 2)
    assert figures["disk_bytes"] == pytest.approx(sum(f.stat().st_size for f in store.iterdir()), rel=0.02)
    assert not figures["fits"] and "--draft-vocab-size" in figures["advice"]


@pytest.mark.parametrize(
    ("config", "hidden"), [("llama-3.1-8b", 4096), ("qwen3-8b", 4096), ("kimi-k2.5", 7168)]
)
def test_bundled_targets_need_no_network_and_their_heads_serve_on_both_engines(config, hidden):
    settings = parse_command(["plan", "--config", config])[1]
    target = plan._target_shape(settings.target)
    assert target.boundaries() == settings.target_layer_ids and target.layer.hidden_size == hidden
    assert not plan.serving_warnings(new_config(settings, target, target.boundaries(), 32000), target)


def test_the_chunk_size_leaves_little_padding():
    assert memory.choose_chunk_size(np.array([2056]), "cpu") == 688
    assert memory.choose_chunk_size(np.array([2100, 2250]), "gpu") == 1152
    assert memory.choose_chunk_size(np.arange(20000, 30000), "gpu") == 2048
