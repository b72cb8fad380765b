import numpy as np
import pytest

from jaxdraft.decode.acceptance import Drafts, compare, compare_by_category, on_common_prompts, summarize

# Prompts are of these kinds, equally often: a reply's tokens, and the chance that a draft token is accepted.
TOKENS, EASE = np.array([40, 60, 90, 150, 300]), np.array([0.3, 0.7, 0.45, 0.6, 0.5])
GAIN = np.array([0.1, 0.0, 0.06, -0.02, 0.05])


def drafter(random, kinds, ease, draft_tokens):
    """A better drafter needs fewer drafts for the same reply. Gives its drafts, and their true mean."""
    means = draft_tokens * ease
    counts = (TOKENS / (1 + means)).astype(int)
    prompts = np.arange(len(kinds)).repeat(counts[kinds])
    accepted = random.binomial(draft_tokens, ease[kinds][prompts])
    return Drafts(prompts, prompts, accepted), counts @ means / counts.sum()


@pytest.mark.parametrize(("prompts", "draft_tokens"), [(8, 3), (40, 3), (40, 5)])
def test_the_paired_interval_covers_the_truth(prompts, draft_tokens):
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        kinds = random.integers(5, size=prompts)
        (new, ours), (old, theirs) = (
            drafter(random, kinds, EASE + GAIN, draft_tokens),
            drafter(random, kinds, EASE, 3),
        )
        low, high = compare(new, old).difference_interval
        covered.append(low < ours - theirs < high)
    assert 0.93 < np.mean(covered) < 0.975


def test_pairing_finds_a_gain_that_the_two_intervals_hide():
    random = np.random.default_rng(0)
    prompts, ease = np.arange(30).repeat(200), random.uniform(0.1, 0.8, 30).repeat(200)
    new, old = (Drafts(prompts, prompts, random.binomial(3, ease + gain)) for gain in (0.03, 0))
    assert summarize(new, 3).interval[0] < summarize(old, 3).acceptance_length
    assert "accepted more" in compare(new, old).verdict() and "accepted less" in compare(old, new).verdict()


def test_a_drafter_against_itself_gives_0():
    drafts, _ = drafter(np.random.default_rng(0), np.arange(5), EASE, 3)
    low, high = (found := compare(drafts, drafts)).difference_interval
    assert found.difference == 0 and 0 < high == -low < 0.02 and "do not tell" in found.verdict()


def test_categories_and_a_prompt_that_only_one_drafter_had():
    new = Drafts.join([Drafts.of(2, [5], [3]), Drafts.of(0, [5, 9], [3, 2]), Drafts.of(1, [5], [1])])
    old = Drafts.join([Drafts.of(0, [5, 7], [1, 1]), Drafts.of(2, [5, 6], [0, 2]), Drafts.of(3, [5], [3])])
    new, old = on_common_prompts(new, old)
    assert compare(new, old).difference == pytest.approx(8 / 3 - 1)
    found = compare_by_category(new, old, ["code", "code", "math", "chat"])
    assert {name: part.text() for name, part in found.items()} == {"code": "+1.500", "math": "+2.000"}
