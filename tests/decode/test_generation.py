import dataclasses

import numpy as np
import pytest

from jaxdraft.backends.builtin import compute_examples
from jaxdraft.config.target import GREEDY, Sampling
from jaxdraft.data.dataset import Sample
from jaxdraft.decode.generation import Slots, generate
from jaxdraft.decode.prefill import Packed
from jaxdraft.models.target import head_logits
from tests.support.plain import endless, random_prompts, short_of_memory, whole_pass


def assert_greedy(target, prompts, replies, max_new_tokens, boundaries):
    assert sorted(reply.key for reply in replies) == [key for key, _ in prompts]
    for reply in replies:
        prompt = prompts[reply.key][1]
        states, logits = whole_pass(target, [*prompt, *reply.token_ids], boundaries or (1,))
        np.testing.assert_array_equal(reply.token_ids, logits[len(prompt) - 1 : -1].argmax(-1))
        ends = np.isin(reply.token_ids, target.config.eos_token_ids)
        assert reply.finished == ends[-1] and not ends[:-1].any()
        assert reply.finished or len(reply.token_ids) == min(max_new_tokens, 96 - len(prompt))
        if boundaries:
            np.testing.assert_allclose(reply.states, states, atol=5e-5)
        else:
            assert reply.states is None


@pytest.mark.parametrize("boundaries", [(), (0, 2, 3)])
@pytest.mark.parametrize("max_new_tokens", [1, 9])
def test_refilled_slots_give_the_greedy_replies_and_every_state(target, boundaries, max_new_tokens):
    prompts = random_prompts(60)
    replies = list(generate(target, prompts, max_new_tokens=max_new_tokens, slots=16, boundaries=boundaries))
    assert {reply.finished for reply in replies} == {True, False}
    assert_greedy(target, prompts, replies, max_new_tokens, boundaries)


def test_the_cache_grows_until_the_context_ends(target):
    target, prompts = endless(target), random_prompts(10)
    replies = list(generate(target, prompts, max_new_tokens=90, slots=8, boundaries=(2,)))
    assert_greedy(target, prompts, replies, 90, (2,))


def test_prompts_without_room_get_empty_replies(target):
    prompts = [("long", [3] * 200), ("fits", [3] * 95), ("empty", []), ("full", [3] * 96)]
    lengths = {each.key: len(each.token_ids) for each in generate(target, prompts, max_new_tokens=5, slots=8)}
    assert lengths == {"long": 0, "fits": 1, "empty": 0, "full": 0}


def test_prompts_are_read_as_slots_come_free(target):
    prompts = iter(random_prompts(100))
    next(generate(target, prompts, max_new_tokens=9, slots=8))
    assert len(list(prompts)) == 92


def test_requests_wait_and_are_preempted_when_memory_is_short(target, monkeypatch):
    preempted = short_of_memory(monkeypatch, pages=8)
    prompts, target = random_prompts(12, longest=9), endless(target)
    waiting = iter(prompts)
    replies = generate(target, waiting, max_new_tokens=80, slots=16, boundaries=(2,))
    first = next(replies)
    assert waiting.__length_hint__() == 12 - 6 - 1
    assert_greedy(target, prompts, [first, *replies], 80, (2,))
    assert preempted


def test_the_cache_follows_the_sum_of_the_lengths_and_not_the_longest_or_the_limit(target):
    target = endless(target)
    target = dataclasses.replace(target, config=dataclasses.replace(target.config, max_positions=10**5))
    prompts = [(0, [3] * 1500), *random_prompts(64)[1:]]
    batch = Slots(target, prompts, 64, 8192, GREEDY, 0, ())
    assert len(batch.refill()) == 64
    assert (
        len(batch.caches.layers[0].keys) == 96
    )  # 24 pages and 63, where slots of one length would have 1,536.
    list(batch.release(lambda request: request.key > 0))
    batch.refill()
    assert len(batch.caches.layers[0].keys) == 32 and len(batch.requests) == 8
    for _ in range(40):  # Into a new page, with the others moved.
        batch.advance()
        batch.refill()
    tokens = np.array(batch.running[0][1].tokens)
    (example,) = compute_examples(target, [Sample(tokens, tokens > 0)], (1,))
    logits = head_logits(target.config.layer, target.head, example.last_state[1499:-1])
    np.testing.assert_array_equal(tokens[1500:], logits.argmax(-1))


def test_penalties_are_those_of_vllm(target):
    sampling = Sampling(1, top_k=1, repetition_penalty=1.5, presence_penalty=0.3, frequency_penalty=0.2)
    target, prompts = endless(target), random_prompts(8)
    changed = 0
    for reply in generate(target, prompts, max_new_tokens=12, slots=8, sampling=sampling):
        prompt, written = prompts[reply.key][1], reply.token_ids.tolist()
        logits = whole_pass(target, [*prompt, *written])[1][len(prompt) - 1 : -1].copy()
        changed += (logits.argmax(-1) != written).sum()
        for count, row in enumerate(logits):
            for token in {*prompt, *written[:count]}:
                row[token] = row[token] / 1.5 if row[token] > 0 else row[token] * 1.5
                row[token] -= 0.3 * (token in written[:count]) + 0.2 * written[:count].count(token)
        assert logits.argmax(-1).tolist() == written
    assert changed


def test_a_sampled_reply_depends_on_its_seed_and_key_but_not_on_the_batch(target):
    def sample(prompts, seed, slots):
        settings = {"max_new_tokens": 20, "slots": slots, "sampling": Sampling(2), "seed": seed}
        replies = generate(endless(target), prompts, **settings)
        return {reply.key: tuple(reply.token_ids) for reply in replies}

    prompts = [(key, [1, 4]) for key in range(16)]
    replies = sample(prompts, 0, 16)
    assert len(set(replies.values())) == 16
    assert sample(prompts[:4:-1], 0, 8).items() <= replies.items()
    assert not sample(prompts, 1, 16).items() & replies.items()


def test_only_a_common_beginning_is_shared():
    packed = Packed.of([[1, 2, 3], [1, 2, 4, 3], [2, 3], [1, 2]], share=True)
    assert [packed.tokens_of(i).tolist() for i in range(4)] == [[0, 1, 2], [0, 1, 3, 4], [5, 6], [0, 1]]
