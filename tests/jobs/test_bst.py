import json

import pytest

from jaxdraft.cli.main import parse_command

BASE = ["bst", "--base-tokens", "1.3e9", "--base-tokens-per-step", 256 * 1024, "--base-lr", 3.6e-4]
CHANGED = ["--l-ratio", 10.6 / 7.2, "--mu-ratio", 2.9 / 3.1, "--rho-ratio", 111.9 / 62.7]


@pytest.mark.parametrize(
    ("tokens", "batch", "lr", "ratios"),
    [
        (2.7e9, 416, 3e-4, []),
        (5.3e9, 672, 2.4e-4, []),
        (8e9, 896, 2.1e-4, []),
        (10.8e9, 1120, 1.95e-4, CHANGED),
    ],
)
def test_the_rule_gives_the_papers_table(jaxdraft, tokens, batch, lr, ratios):
    printed = jaxdraft(*BASE, "--tokens", tokens, *ratios, "--json")
    found = json.loads(printed.out)
    assert found["tokens_per_step"] == pytest.approx(batch * 1024, rel=0.07)
    assert found["lr"] == pytest.approx(lr, rel=0.07) and not printed.err


def test_the_batch_is_rounded_before_the_step_size_is_set(jaxdraft):
    found = json.loads(jaxdraft(*BASE, "--tokens", 2.6e9, "--multiple-of", 2**18, "--json").out)
    assert (found["tokens_per_step"], found["lr"]) == (2**19, pytest.approx(3.6e-4))


def test_the_printed_stage_parses_and_other_optimizers_get_a_warning(jaxdraft):
    printed = jaxdraft(*BASE, "--tokens", 10.4e9, "--optimizer", "muon")
    stage = parse_command(["plan", "--target", "t", *printed.out.split()[-2:]])[1].all_stages[1]
    assert (stage.start, stage.tokens_per_step, stage.lr) == (1.3e9, 2**20, 1.8e-4)
    assert "derived for constrained Scion" in printed.err
