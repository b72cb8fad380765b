import json

import numpy as np

from jaxdraft.data.dataset import Example
from jaxdraft.export.load import load_drafter
from jaxdraft.export.save import export_drafter
from jaxdraft.models.target import read_target_config, read_target_head
from tests.support import parity
from tests.support.paths import PARITY


def test_a_best_token_outside_the_draft_vocabulary_is_a_miss(jaxdraft, tmp_path):
    """A drafter with a zeroed lm_head always drafts its first token. One long reply has that token as the
    teacher's best. In the other it is only the best within the draft vocabulary."""
    config, weights = load_drafter(PARITY / "eagle3")
    weights = weights | {"lm_head.kernel": np.zeros_like(weights["lm_head.kernel"])}
    export_drafter(config, weights, read_target_config(str(parity.TARGET)), tmp_path / "drafter")
    ends, inside = read_target_head(str(parity.TARGET)), weights["draft_ids"]
    states = np.random.default_rng(0).normal(size=(50_000, 40)).astype(np.float32)
    logits = states * ends.final_norm @ ends.head.T
    first_inside = logits[:, inside].argmax(1) == 0

    def acceptance(name, chosen):
        (sample,) = parity.random_examples([202], supervised=1)
        last_state = np.tile(states[np.flatnonzero(first_inside & chosen)[0]], (202, 1))
        store = parity.write_store(tmp_path / name, [Example(**vars(sample) | {"last_state": last_state})])
        flags = ["--target", parity.TARGET, "--total-seq-len", 82, "--chunk-size", 32, "--json"]
        return json.loads(
            jaxdraft("eval", "--drafter", tmp_path / "drafter", "--data-path", store, *flags).out
        )

    hit, miss = (
        acceptance("hit", logits.argmax(1) == inside[0]),
        acceptance("miss", logits.argmax(1) != inside[0]),
    )
    assert (miss["acceptance_length"], miss["num_drafts"]) == (1, 200)
    # The sample is split over three rows, and still walked as one.
    assert (hit["acceptance_length"], hit["num_drafts"]) == (4, 50)
    assert {name: band["num_drafts"] for name, band in hit["by_context_length"].items()} == {
        "0-127": 32,
        "128-255": 18,
    }
