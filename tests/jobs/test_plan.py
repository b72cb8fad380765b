import json
import re
from unittest import mock

import numpy as np
import pytest

from jaxdraft.cli.main import parse_command
from jaxdraft.devices.hlo import fp8_share
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.models.architecture import bundled_target
from jaxdraft.pipeline import plan
from jaxdraft.train import memory
from tests.support import parity, training
from tests.support.gpus import needs_plan_extra

COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\(")


def planned(monkeypatch, *flags):
    """The plan's figures, and the step that it compiled."""
    compiled, compile_step = [], memory.compile_step
    monkeypatch.setattr(memory, "compile_step", lambda *a: compiled.append(compile_step(*a)) or compiled[-1])
    figures = plan.plan(parse_command(["plan", *map(str, flags)])[1]).figures
    return figures, compiled[-1]


@pytest.mark.slow
@needs_plan_extra
@pytest.mark.parametrize(
    ("config", "row", "chunk", "budget"),
    [("kimi-k2.5", 32768, None, 40), ("kimi-k2.5", 131072, None, 64), ("kimi-k2.5-mla", 32768, 2048, 48)],
)
def test_the_kimi_step_fits_its_budget_on_four_cards(monkeypatch, config, row, chunk, budget):
    flags = ["--config", config, "--gpu", "rtx-pro-6000", "--devices", 4, "--total-seq-len", row]
    flags += ["--ttt-keep", 1, "--supervised-share", 1, *(["--chunk-size", chunk] if chunk else [])]
    figures, compiled = planned(monkeypatch, *flags)
    assert figures["fits"] and figures["chunk_size"] == (chunk or 8192)
    # At the least, a card holds a bfloat16 copy, float32 gradients, and its share of three float32 copies.
    assert figures["trained_parameters"] * (2 + 4 + 12 / 4) / 2**30 < figures["peak_gib_per_device"] <= budget
    if config == "kimi-k2.5":
        assert figures["trained_parameters"] == pytest.approx(1.19e9, rel=0.005)
        seconds = figures["card_seconds"]
        assert figures["limit"] == "products" and seconds["products"] > 7 * seconds["memory"]
        # A card sends three quarters of the weights and of their gradients, in bfloat16, at 35 GB/s.
        assert seconds["collectives"] == pytest.approx(2 * 1.19e9 * 2 * 0.75 / 35e9, rel=0.01)
    begin, accumulate, apply = (program.as_text() for program in compiled.programs)
    assert "__gpu$xla.gpu.triton" in accumulate
    # Both loops, over a step's rows and over a row's chunks, run `accumulate` alone.
    assert not COLLECTIVE.search(accumulate)
    assert COLLECTIVE.search(begin) and COLLECTIVE.search(apply)


@pytest.mark.slow
@needs_plan_extra
@pytest.mark.parametrize("family", ["dspark", "dflash2"])
def test_a_kimi_block_step_fits_on_eight_cards_with_the_whole_vocabulary(monkeypatch, family):
    figures, compiled = planned(monkeypatch, "--config", f"kimi-k2.5-{family}", "--devices", 8)
    config, accumulate = compiled.step.objective.config, compiled.programs.accumulate.as_text()
    assert (config.num_layers, config.draft_vocab_size, compiled.row_length) == (5, 163_840, 32_768)
    assert figures["fits"] and figures["peak_gib_per_device"] > figures["trained_parameters"] * 6 / 2**30
    assert "__gpu$xla.gpu.triton" in accumulate and not COLLECTIVE.search(accumulate)


@pytest.mark.slow
@needs_plan_extra
def test_the_pruned_fp8_step_multiplies_in_fp8_on_the_card(jaxdraft, tmp_path):
    flags = [
        "--config",
        "kimi-k2.5",
        "--devices",
        8,
        "--supervised-share",
        1,
        "--save-hlo",
        tmp_path,
        "--json",
    ]
    figures = json.loads(jaxdraft("plan", *flags, "--ttt-keep", 0.7, "--matmul-dtype", "fp8").out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["accumulate.hlo", "apply.hlo", "begin.hlo"]
    assert fp8_share((tmp_path / "accumulate.hlo").read_text()) > 0.9
    # No more than the FP8 rate allows for 12.5 GFLOP a token.
    assert 220_000 < figures["tokens_per_second"] < 8 * 608e12 / 12.5e9


@pytest.mark.slow
@needs_plan_extra
def test_a_plan_counts_the_data_and_says_what_to_change(jaxdraft, tmp_path, monkeypatch):
    store = training.uneven_store(tmp_path / "store")
    monkeypatch.setattr("jaxdraft.devices.hosts.USABLE_SHARE", 1e-6)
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
    disk = ["--disk-gbps", 0.001, "--gpu", "a100"]
    figures = json.loads(jaxdraft("plan", *flags, *shape, "--devices", 2, "--epochs", 3, "--json", *disk).out)
    assert figures["limit"] == "disk"
    # The XLA kernel's scores pass through memory, so it is far from the fused kernel's 150 TFLOP/s.
    assert figures["card_seconds"]["attention"] > 5 * 1.5 * 82 * (82 + 64) * 6 * 4 * 32 / 150e12
    assert figures["tokens_per_second"] == pytest.approx(1e6 / figures["bytes_per_token"])
    # The first piece of the long sample has no target.
    assert (figures["samples"], figures["tokens"], figures["dropped_tokens"]) == (25, 982, 37)
    assert figures["fill"] == 982 / (82 * figures["rows"])
    assert figures["steps"] == 3 * figures["steps_per_epoch"] == 3 * -(-figures["rows"] // 2)
    assert figures["disk_bytes"] == pytest.approx(sum(f.stat().st_size for f in store.iterdir()), rel=0.02)
    assert not figures["fits"] and "--draft-vocab-size" in figures["advice"]
    assert figures["hours"]["training"] * 3600 * figures["tokens_per_second"] == pytest.approx(3 * 982)
    assert "extracting" not in figures["hours"] and not figures["feasible"]


@pytest.mark.parametrize(
    ("config", "hidden"), [("llama-3.1-8b", 4096), ("qwen3-8b", 4096), ("kimi-k2.5", 7168)]
)
def test_bundled_targets_need_no_network_and_their_heads_serve_on_both_engines(config, hidden):
    settings = parse_command(["plan", "--config", config])[1]
    target = bundled_target(settings.target)
    assert target.boundaries() == settings.target_layer_ids and target.layer.hidden_size == hidden
    assert not EAGLE3.serving(
        EAGLE3.new_config(settings, target, target.boundaries(), 32000), target, "drafter", 3
    ).warnings()


def test_only_train_takes_speculators_type_flag_for_its_arithmetic():
    flags = ["--target", "T", "--data-path", "D", "--save-path", "S", "--hidden-states-dtype", "float32"]
    assert [parse_command([name, *flags])[1].dtype for name in ("plan", "train")] == ["auto", "float32"]


@pytest.mark.parametrize("storage", ["bfloat16", "float32", "int8", "int4"])
def test_a_plan_without_features_is_for_the_step_that_their_store_gives(monkeypatch, tmp_path, storage):
    def compiled_for(*flags):
        monkeypatch.setattr(plan, "_compile", mock.Mock(side_effect=InterruptedError))
        with pytest.raises(InterruptedError):
            plan.plan(parse_command(["plan", "--target", str(parity.TARGET), *map(str, flags)])[1])
        run, _ = plan._compile.call_args.args
        return run.info.dtype, run.info.coding

    parity.write_store(tmp_path, parity.random_examples([20, 30]), storage)
    assert compiled_for("--hidden-states-dtype", storage) == compiled_for("--data-path", tmp_path)


def test_the_chunk_size_leaves_little_padding():
    assert memory.choose_chunk_size(np.array([2056]), "cpu") == 688
    assert memory.choose_chunk_size(np.array([2100, 2250]), "gpu") == 2304
    assert memory.choose_chunk_size(np.arange(20000, 30000), "gpu") == 3712
    assert memory.choose_chunk_size(np.array([32768]), "gpu") == 8192
