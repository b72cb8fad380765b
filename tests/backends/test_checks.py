import dataclasses
from pathlib import Path

import numpy as np
import pytest

from jaxdraft import hub
from jaxdraft.backends.checks import check_features
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, FeatureDataset, FeatureInfo, SampleIndex
from jaxdraft.errors import BadSample, UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.target import TargetHead
from tests.support import tiny

VOCAB, HIDDEN = 5000, 32
CONFIG = TargetConfig.from_dict(tiny.CONFIG | {"vocab_size": VOCAB}, "owner/model")
RANDOM = np.random.default_rng(0)
HEAD = RANDOM.normal(size=(VOCAB, HIDDEN)).astype(BFLOAT16)
ENDS = TargetHead(HEAD, HEAD, np.exp(RANDOM.normal(size=HIDDEN) * 0.8).astype(np.float32) * 0.6)


def normed(states):
    return states / np.sqrt(np.mean(states**2, -1, keepdims=True)) * ENDS.final_norm


def make_example(tokens=70, greedy=False):
    """The teacher wrote the second half. Elsewhere a store holds no last state."""
    states = 30 * RANDOM.normal(size=(tokens, HIDDEN)).astype(np.float32)
    logits = normed(states) @ HEAD.astype(np.float32).T
    token_ids = np.roll((logits + (not greedy) * RANDOM.gumbel(size=logits.shape)).argmax(-1), 1)
    mask = np.arange(tokens) >= tokens // 2
    return Example(token_ids, mask, np.zeros((tokens, 3, HIDDEN)), states * mask[:, None])


SAMPLED = [make_example() for _ in range(10)]


class Features(FeatureDataset):
    def __init__(self, examples=SAMPLED, change=lambda states: states, **info):
        self.examples, self.change, self.tokens_read = examples, change, 0
        self.index = SampleIndex.from_masks(example.loss_mask for example in examples)
        self.info = dataclasses.replace(
            FeatureInfo("owner/model", (2, 4, 5), 3, HIDDEN, False, BFLOAT16), **info
        )

    def sample(self, number):
        return self.examples[number]

    def place(self, number):
        return f"sample {number}"

    def read(self, stretches):
        for number, start, stop in stretches:
            self.tokens_read += stop - start
            *rest, last_state = (array[start:stop] for array in vars(self.examples[number]).values())
            yield Example(*rest, self.change(last_state).astype(BFLOAT16))


def test_right_features_pass_in_either_norm_convention(capsys):
    before = check_features(Features(), CONFIG, ENDS)
    after = check_features(Features(change=normed, last_state_normed=True), CONFIG, ENDS)
    assert 0.2 < before < 0.8 and after == pytest.approx(before, abs=0.02)
    assert not capsys.readouterr().err


def test_greedy_replies_are_the_teachers_best_and_few_are_read():
    features = Features([make_example(200, greedy=True)] * 100)
    assert check_features(features, CONFIG, ENDS) > 0.97
    assert features.tokens_read < 1100


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (Features(change=lambda states: states + 20 * RANDOM.normal(size=states.shape)), "boundary 8"),
        (Features(change=lambda states: states[:, ::-1]), "another model"),
        (Features(change=lambda states: np.roll(states, 1, axis=0)), "another model"),
        (Features(change=np.zeros_like), "another model"),
    ],
    ids=["a layer early", "another model", "shifted", "zeros"],
)
def test_a_teacher_that_does_not_predict_the_data_is_a_warning(capsys, features, cause):
    check_features(features, CONFIG, ENDS)
    warning = capsys.readouterr().err
    assert "does not predict the data" in warning and cause in warning


@pytest.mark.parametrize(("noise", "greedy", "warns"), [(0, True, False), (8, False, False), (8, True, True)])
def test_a_slight_fault_shows_on_replies_that_are_known_to_be_greedy(capsys, noise, greedy, warns):
    examples = [make_example(greedy=True) for _ in range(10)]
    features = Features(examples, lambda states: states + noise * RANDOM.normal(size=states.shape))
    check_features(features, CONFIG, ENDS, greedy)
    assert ("does not predict" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(("name", "warns"), [("owner/other", True), ("/models/model", False), (None, False)])
def test_another_name_whose_weights_are_unknown_is_a_warning(capsys, name, warns):
    check_features(Features(target=name), CONFIG, ENDS)
    assert ("were made with" in capsys.readouterr().err) == warns


def test_the_features_of_other_weights_are_refused_and_those_of_a_copy_pass(tmp_path, capsys):
    made, other = (tiny.write_target(tmp_path / name / "final", seed=n) for n, name in enumerate("ab"))
    features = Features(target=made, target_fingerprint=hub.fingerprint(made))
    for without_record in (Features(target=made), features):
        with pytest.raises(UserError, match=f"{other} is another model"):
            check_features(without_record, dataclasses.replace(CONFIG, name=other), ENDS)
    moved = Path(made).rename(tmp_path / "renamed")
    check_features(features, dataclasses.replace(CONFIG, name=str(moved)), ENDS)
    assert not capsys.readouterr().err
    with pytest.raises(UserError, match="other weights than"):
        check_features(
            features, dataclasses.replace(CONFIG, name=tiny.write_target(Path(made), seed=2)), ENDS
        )


def test_states_that_a_trained_head_cannot_read_are_refused_but_not_on_a_few_tokens():
    # A common direction, such as training gives a head's rows, changes no probability.
    trained = dataclasses.replace(ENDS, head=HEAD.astype(np.float32) + 0.5)
    check_features(Features(), CONFIG, trained)

    def of_another_model(states):
        return states[:, ::-1] + states.std() / 2

    check_features(Features(SAMPLED[:3], of_another_model), CONFIG, trained)
    with pytest.raises(UserError, match="far worse than a blind guess"):
        check_features(Features(change=of_another_model), CONFIG, trained)


def test_a_benchmarks_random_states_get_only_a_warning(capsys):
    trained = dataclasses.replace(ENDS, head=HEAD.astype(np.float32) + 0.5)
    noise = Features(change=lambda states: np.random.default_rng(0).normal(size=states.shape))
    check_features(noise, CONFIG, trained)
    assert "does not predict" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (Features(change=normed), "recorded as taken before the final norm"),
        (Features(last_state_normed=True), "recorded as taken after the final norm"),
        (Features(hidden_size=40), "hidden size of 40"),
        (Features(boundaries=(2, 15, 27)), "only 8 layers"),
        (Features([dataclasses.replace(SAMPLED[0], token_ids=np.r_[VOCAB, np.ones(69, int)])]), "id 5000"),
    ],
)
def test_wrong_norms_sizes_and_ids_are_errors(features, message):
    with pytest.raises(UserError, match=message):
        check_features(features, CONFIG, ENDS)


def test_nothing_to_judge_by():
    unreadable = Features()
    unreadable.read = lambda stretches: [BadSample("NaN") for _ in stretches]
    assert check_features(unreadable, CONFIG, ENDS) is None
    assert check_features(Features([make_example(2)]), CONFIG, ENDS) is None
