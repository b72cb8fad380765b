import json

import pytest

from tests.support import parity
from tests.support.paths import PARITY

DUMPS = sorted(path.name for path in (PARITY / "dumps").iterdir())
FLAGS = ["--target", parity.TARGET, "--total-seq-len", 82, "--chunk-size", 32]


def evaluate(jaxdraft, case, data, *flags):
    expected = parity.expected(case)
    depth = ["--ttt-steps", expected["ttt_steps"], "--ttt-step-loss-decay", expected["ttt_step_loss_decay"]]
    printed = jaxdraft(
        "eval", *FLAGS, "--drafter", PARITY / case, "--data-path", data, *depth, "--json", *flags
    )
    return json.loads(printed.out), expected


@pytest.mark.parametrize("dump", DUMPS)
@pytest.mark.parametrize("case", ["eagle3", "fc-norm-ttt7-decay"])
@pytest.mark.slow
def test_each_peers_dump_gives_speculators_loss(jaxdraft, case, dump):
    found, expected = evaluate(jaxdraft, case, PARITY / "dumps" / dump)
    assert found["supervised_per_step"] == expected["supervised_per_step"]
    assert found["loss_per_step"] == pytest.approx(expected["loss_per_step"], rel=1e-5)
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert found["exact"] is False


def test_the_text_calls_the_figure_an_estimate_on_replies_that_are_not_greedy(jaxdraft):
    printed = jaxdraft(
        "eval", *FLAGS, "--drafter", PARITY / "eagle3", "--data-path", PARITY / "dumps" / DUMPS[0]
    )
    loss, verdict, *_ = printed.out.splitlines()
    assert loss.startswith("Loss: 9.9051") and "only an estimate" in verdict


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--drafter", PARITY / "eagle3"], "either --prompts"),
        (["--data-path", PARITY / "dumps" / DUMPS[0]], "needs --drafter"),
    ],
)
def test_missing_inputs_are_named(jaxdraft, flags, message):
    assert message in jaxdraft("eval", *FLAGS, *flags, code=2).err
