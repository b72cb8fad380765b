import pytest

from jaxdraft.cli.main import parse_command
from jaxdraft.train.defaults import began_with, with_defaults


def resolved(*flags, hidden_size=7168, recorded=None):
    words = ["train", "--target", "t", "--data-path", "d", "--save-path", "s", *map(str, flags)]
    return with_defaults(parse_command(words)[1], hidden_size, recorded)


@pytest.mark.parametrize(
    ("flags", "hidden_size", "lr"),
    [
        ((), 7168, 1e-3),
        ((), 4096, 1e-3),
        ((), 1024, 2e-3),
        (("--lr", 5e-4), 1024, 5e-4),
        (("--from-pretrained", "owner/drafter"), 1024, None),
        (("--optimizer", "adamw"), 1024, None),
        (("--optimizer", "scion"), 1024, None),
        (("--bst-base", "pilot"), 1024, None),
    ],
)
def test_only_a_narrow_drafter_that_muon_trains_from_scratch_gets_a_higher_rate(flags, hidden_size, lr):
    assert resolved(*flags, hidden_size=hidden_size).lr == lr


def test_a_new_run_has_four_epochs_unless_steps_are_given():
    assert [resolved(*flags).epochs for flags in ((), ("--epochs", 1), ("--max-steps", 9))] == [4, 1, None]


def test_a_run_of_an_earlier_release_gains_no_epochs_and_keeps_its_rate():
    for recorded in ({}, {"began with": {"ttt_keep": 0.7}}):
        settings = resolved(hidden_size=576, recorded=recorded)
        assert (settings.epochs, settings.lr) == (None, None)


def test_a_run_keeps_what_it_began_with_until_a_flag_says_otherwise():
    recorded = began_with(resolved("--epochs", 2, "--lr", 0.01))
    kept, changed = resolved(recorded=recorded), resolved("--max-steps", 9, "--lr", 0.02, recorded=recorded)
    assert [(each.epochs, each.lr) for each in (kept, changed)] == [(2, 0.01), (None, 0.02)]
