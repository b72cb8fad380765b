"""What DFlash2 adds. test_loss.py compares it with speculators."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxdraft.cli.main import parse_command
from jaxdraft.drafters.blocks.model import BlockDrafter, DFlash2Config
from jaxdraft.drafters.blocks.objective import _selector_losses
from jaxdraft.models.target import read_target_config, read_target_head
from jaxdraft.ops.attention import MASKED
from jaxdraft.runs.checkpoint import read_trained
from jaxdraft.train.spec import specify_run
from tests.support import blocks, parity, training
from tests.support.paths import PARITY
from tests.support.training import assert_same_run, steps

DFLASH, DFLASH2 = (PARITY / "blocks" / case for case in ("dflash-dpace", "dflash2"))
SIZES = ["--speculator-type", "dflash2", "--conv-group-size", 8, "--selector-rank", 12]


def spec_of(*flags):
    words = ["train", "--target", parity.TARGET, "--data-path", "none", "--save-path", "none", *flags]
    return specify_run(
        parse_command([str(word) for word in words])[1], read_target_config(str(parity.TARGET))
    )


def logits_of(config, weights):
    (sample,) = parity.random_examples([20])
    forward = jax.jit(
        lambda own: BlockDrafter.build(config, own)(sample.token_ids[1:], sample.aux_states[:-1])
    )
    return np.asarray(forward(weights))


def going_on(store, folder, *flags):
    rows = ["--total-seq-len", 82, "--rows-per-step", 4, "--chunk-size", 8, "--train-data-ratio", 1]
    paths = ["--target", parity.TARGET, "--data-path", store, "--save-path", folder]
    return ["train", "--from-pretrained", DFLASH, *SIZES, *rows, *paths, *flags]


def test_the_defaults_are_speculators():
    spec, theirs = spec_of(*SIZES), blocks.load("dflash2-speculators-default")[0]
    assert spec.config == dataclasses.replace(theirs, mask_token_id=159)
    wanted = blocks.loss_settings("dflash2-speculators-default")
    assert {name: getattr(spec.settings, name) for name in wanted} == wanted
    assert spec.settings.ttt_keep == 1  # A block is not unrolled, so nothing is pruned.


def test_dflash_goes_on_with_the_drafts_that_it_had():
    spec = spec_of("--from-pretrained", DFLASH, *SIZES, "--conv-kernel-size", 3, "--init", "uniform")
    assert isinstance(spec.config, DFlash2Config) and spec.config.conv_kernel_size == 3

    before = logits_of(*blocks.load(DFLASH.name))
    after = logits_of(spec.config, spec.first_weights(read_target_head(str(parity.TARGET))))

    candidates = before >= np.sort(before)[..., -16, None]
    np.testing.assert_allclose(after, np.where(candidates, before, MASKED), atol=1e-4)


def test_the_selector_finds_its_candidates_without_sorting_the_vocabulary():
    config, weights = blocks.load(DFLASH2.name)
    outputs, tokens = np.ones((8, config.layer.hidden_size), np.float32), np.arange(8)

    def losses(own, outputs):
        drafter = BlockDrafter.build(config, own)
        return _selector_losses(drafter, drafter.logits(outputs), outputs, tokens, tokens)

    assert " sort(" not in jax.jit(losses).lower(weights, outputs).compile().as_text()


def test_only_the_number_of_candidates_may_change_in_a_fine_tune(jaxdraft, store, tmp_path):
    assert spec_of("--from-pretrained", DFLASH2, "--selector-top-k", 8).config.selector_top_k == 8
    printed = jaxdraft(*going_on(store, tmp_path, "--from-pretrained", DFLASH2, "--selector-rank", 4), code=2)
    assert "--selector-rank is 4, but" in printed.err


def test_another_family_notes_its_flags_and_records_none(capsys):
    spec = spec_of("--from-pretrained", DFLASH, "--selector-rank", 8, "--selector-loss-alpha", 2)
    assert spec.config == blocks.load(DFLASH.name)[0] and spec.settings.selector_loss_alpha is None
    assert capsys.readouterr().err.count("has no effect without --speculator-type dflash2") == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--conv-group-size", 16], "must divide its hidden size of 40"),
        (["--conv-kernel-size", 9], "must fit its block"),
        (["--selector-top-k", 161], "only 160 tokens"),
        (["--from-pretrained", PARITY / "blocks" / "dspark"], "is dspark, which cannot go on as that"),
        (["--from-pretrained", DFLASH2, "--speculator-type", "dflash"], "is dflash2, which cannot go on"),
        (["--from-pretrained", "", "--draft-vocab-size", 96], "No engine would serve"),
        (["--from-pretrained", "", "--markov-rank", 8], "DFlash2 has no Markov"),
    ],
)
def test_settings_that_make_no_dflash2_drafter_are_refused(jaxdraft, store, tmp_path, flags, cause):
    assert cause in jaxdraft(*going_on(store, tmp_path / "run", *flags), code=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "scion"])
def test_the_additions_alone_come_to_lower_the_loss(jaxdraft, store, tmp_path, optimizer):
    jaxdraft(*going_on(store, tmp_path, "--optimizer", optimizer, "--epochs", 5, "--lr", 0.01))
    trained, (_, backbone) = read_trained(tmp_path), blocks.load(DFLASH.name)
    first = spec_of("--from-pretrained", DFLASH, *SIZES).first_weights(read_target_head(str(parity.TARGET)))
    added = {name: trained.weights[name] for name in first if name not in backbone}
    assert all(np.abs(weight - first[name]).max() > 1e-3 for name, weight in added.items())

    rows = parity.packed_rows(training.uneven_samples()[:6], 82, trained.config.draft_tokens)

    def figures(part):
        weights = first | {name: weight for name, weight in added.items() if part in name}
        return blocks.run(*blocks.setup(trained.config, weights), rows)[1]

    neither, convolved, selected = (figures(part) for part in ("nothing", "_conv", "selector"))
    assert sum(convolved["loss_per_step"]) < sum(neither["loss_per_step"]) - 0.01
    assert selected["selector_loss"] < neither["selector_loss"] - 0.01


@pytest.mark.slow
def test_a_run_resumes_and_one_device_equals_four(jaxdraft, store, tmp_path):
    recipe = ["--optimizer", "muon", "--lr", 0.01, "--scheduler-total-steps", 6]
    jaxdraft(*going_on(store, tmp_path / "four", *recipe, "--max-steps", 6))
    jaxdraft(*going_on(store, tmp_path / "one", *recipe, "--max-steps", 2))
    training.finish(training.start(going_on(store, tmp_path / "one", *recipe, "--max-steps", 6), devices=1))
    assert_same_run(tmp_path / "one", tmp_path / "four", 1e-3)
    assert all(loss > 0 for loss in steps(tmp_path / "four", "selector_loss"))
