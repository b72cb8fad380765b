import shlex

import pytest

from jaxdraft.cli.main import parse_command
from jaxdraft.drafters.families import family_named
from jaxdraft.errors import UserError
from jaxdraft.models.target import read_target_config
from tests.support import parity

BASE = "train --verifier-name-or-path t --data-path d --save-path s "


def parse(flags):
    return parse_command(shlex.split(BASE + flags))[1]


def test_a_command_line_of_speculators_0_3(capsys):
    settings = parse(
        "--epochs 10 --lr 1e-4 --no-resume-from-checkpoint --logger trackio,tensorboard --total-seq-len 8192 "
        "--data-format-version 1 --log-dir logs --run-name r --num-layers 1 --d2t-path d2t.npy "
        "--t2d-path t2d.npy "
        "--ttt-steps 3 --ttt-step-loss-decay 0.8 --use-off-policy-tokens --scheduler-type cosine "
        "--scheduler-warmup-steps 5 --scheduler-total-steps 90 --scheduler-num-cosine-cycles 0.5"
    )
    assert (settings.epochs, settings.logger, settings.scheduler_total_steps) == (10, ("tensorboard",), 90)
    notes = capsys.readouterr().err.splitlines()
    assert [note.split()[1] for note in notes] == [
        *("--data-format-version", "--log-dir", "--use-off-policy-tokens", "--logger")
    ]


def head_of(settings):
    target = read_target_config(str(parity.TARGET))
    return family_named(settings.speculator_type).new_config(settings, target, (2, 4, 5), 160)


def test_a_block_drafters_flags_have_no_effect_on_eagle3(capsys):
    settings = parse("--max-anchors 256 --block-size 8 --markov-head-type rnn --sliding-window-non-causal")
    settled = family_named(None).resolve_defaults(settings, head_of(settings))
    assert capsys.readouterr().err.count("has no effect: it does not concern EAGLE-3") == 4
    assert (settled.loss_fn, settled.num_draft_tokens, settled.max_anchors) == ("kl_div", 3, None)


def test_a_command_line_of_speculators_0_9(capsys):
    settings = parse(
        "--speculator-type eagle3 --from-pretrained '' --logger '' --hidden-states-dtype float32 "
        "--num-layers 2 --sliding-window 2048 "
        "--full-attention-indices 0 1 --no-embed-requires-grad --fsdp-shard --save-best "
        "--hidden-states-path d/hidden_states --token-freq-path ./d/token_freq.pt --checkpoint-freq 0.5 "
        "--muon-lr 2e-3 --muon-ns-steps 5 --num-workers=12 --norm-before-residual --on-missing skip"
    )
    assert (settings.dtype, head_of(settings).windows, settings.from_pretrained) == (
        "float32",
        (None, None),
        None,
    )
    assert (settings.checkpoint_freq, settings.muon_lr, settings.logger) == (0.5, 2e-3, ())
    assert capsys.readouterr().err.count("has no effect") == 4


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--speculator-type peagle", "has eagle3, dflash, dspark, dflash2"),
        ("--embed-requires-grad", "stays frozen"),
        ("--dry-run", "jaxdraft plan"),
        ("--draft-config c.json", "--intermediate-size"),
        ("--num-layers 2 --full-attention-indices 1", "must name every layer"),
        ("--hidden-states-path elsewhere", "Make that a link to elsewhere"),
        ("--hidden-states-dtype float16", "must be one of"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(flags, reason):
    with pytest.raises(UserError, match=reason):
        head_of(parse(flags))


def test_a_fresh_start_never_overwrites_a_run(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(UserError, match="would overwrite"):
        parse(f"--no-resume-from-checkpoint --save-path {tmp_path}")
