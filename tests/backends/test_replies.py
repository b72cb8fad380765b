import json
import threading

import pytest

from jaxdraft.backends.client import ServerError
from jaxdraft.config.target import GREEDY, Sampling
from tests.support import tiny
from tests.support.standin import StandIn, backend_of, replies_from

END = 2
HI = [ord("H") + 3, ord("i") + 3]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Like Kimi's, its tokenizer's eos_token is not the token that ends a turn."""
    folder = tmp_path_factory.mktemp("target")
    tiny.write_target(folder, eos_token_id=[0, END])
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "<|endoftext|>"}))
    return str(folder)


@pytest.fixture(scope="module")
def tokenizer(target):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(target)


@pytest.fixture
def standin(target, tokenizer):
    with StandIn() as standin:
        standin.models = [{"id": target, "max_model_len": 4096}]
        standin.reply = lambda prompt: [*HI, END]
        standin.decode = lambda token_ids: tokenizer.decode(token_ids, skip_special_tokens=True)
        yield standin


@pytest.fixture
def replies(standin, target, tokenizer):
    def run(prompts=(("a", [9, 9]),), sampling=GREEDY, on_refusal=lambda key, reason: None, **options):
        backend = backend_of([standin], target, **{"max_new_tokens": 8} | vars(sampling) | options)
        made = list(replies_from(backend, prompts, tokenizer, on_refusal))
        assert len(made) == len(prompts)
        return {reply.key: (reply.token_ids.tolist(), reply.finished) for reply in made}

    return run


def change_choice(standin, **changes):
    standin.rewrite = lambda answer: answer | {"choices": [answer["choices"][0] | changes]}


def test_every_prompt_gets_its_own_reply_through_faults(standin, replies):
    faults = ["slow", "429", "500", "wrong ids", "hang up", "html", None]
    standin.faults = lambda prompt, tries: faults[prompt[0] % 7] if tries < 2 else None
    standin.reply = lambda prompt: [prompt[0] + 1, END]
    assert replies([(n, [n]) for n in range(10, 40)]) == {n: ([n + 1, END], True) for n in range(10, 40)}
    assert 1 < standin.most_at_once <= 4


def test_the_servers_ids_beat_its_text(standin, replies):
    change_choice(standin, text="Something else")
    assert replies() == {"a": ([*HI, END], True)}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("limit", "expected"), [(8, ([*HI, END], True)), (2, (HI, False))])
def test_only_a_finished_reply_has_the_end_token(standin, replies, capsys, strict, limit, expected):
    standin.strict = strict
    assert replies(max_new_tokens=limit) == {"a": expected}
    assert ("returns no token ids" in capsys.readouterr().err) == strict


@pytest.mark.parametrize(
    ("changes", "ends"),
    [
        ({"token_ids": HI}, [END]),
        ({"token_ids": [*HI, 0]}, [0]),
        ({"token_ids": [*HI, 1], "stop_reason": 1}, [1]),
        ({"token_ids": [*HI, END], "finish_reason": "length"}, [END]),
        ({"token_ids": None, "matched_stop": 0}, [0]),
        ({"token_ids": None, "text": "Hi<|im_end|>"}, [END]),
    ],
)
def test_the_end_token_is_there_once(standin, replies, changes, ends):
    change_choice(standin, **changes)
    assert replies() == {"a": (HI + ends, True)}


def test_ids_outside_the_vocabulary_never_become_a_reply(standin, replies):
    refused = {}
    change_choice(standin, token_ids=[264, END])
    assert replies(on_refusal=refused.__setitem__) == {"a": ([], False)}
    assert "token ids that the target does not have" in str(refused["a"])


def test_an_aborted_reply_is_not_taken_for_a_whole_one(standin, replies):
    change_choice(standin, finish_reason="abort")
    with pytest.raises(ServerError, match="abort"):
        replies()


def test_a_reply_fits_the_servers_context_or_is_refused(standin, replies):
    refused = {}
    standin.faults = lambda prompt, tries: "400" if prompt == [4] else None
    prompts = [("near", [9] * 4093), ("over", [9] * 4095), ("bad", [4])]
    made = replies(prompts, on_refusal=refused.__setitem__)
    assert made == {"near": (HI, False), "over": ([], False), "bad": ([], False)}
    assert "context of 4,096" in str(refused["over"]) and "fault 400" in str(refused["bad"])


@pytest.mark.parametrize("listed", [{}, {"max_model_len": 4096}])
def test_a_reply_is_shortened_to_the_context_that_a_refusal_names(standin, replies, target, listed):
    standin.models, standin.context = [{"id": target} | listed], 12
    assert replies([("near", [9] * 9), ("over", [9] * 11)]) == {"near": (HI, False), "over": ([], False)}


def test_a_server_with_another_tokenizer_is_refused_before_any_prompt(standin, replies, tokenizer):
    standin.detokenize = lambda token_ids: " " + tokenizer.decode(token_ids)
    assert replies() == {"a": ([*HI, END], True)}
    standin.detokenize = lambda token_ids: tokenizer.decode([token + 1 for token in token_ids])
    with pytest.raises(ServerError, match="does not serve"):
        replies([("a", [4, 4])])
    assert [4, 4] not in [request["prompt"] for request in standin.requests]


def test_a_later_turn_does_not_wait_for_the_other_conversations(standin, target, tokenizer):
    class Ready(list):
        def __iter__(self):
            return self

        def __next__(self):
            if not self:
                raise StopIteration
            return self.pop()

    ready, went_on = Ready([("slow", [4]), ("first", [5])]), threading.Event()
    standin.reply = lambda prompt: [END] if prompt != [4] or went_on.wait(30) else []
    keys = []
    for reply in replies_from(backend_of([standin], target, max_new_tokens=8), ready, tokenizer):
        keys.append(reply.key)
        ready.append(("second", [6])) if reply.key == "first" else went_on.set()
    assert keys == ["first", "second", "slow"]


def test_sampling_is_plain_and_seeded_by_the_key(standin, replies):
    def seeds(keys, seed):
        standin.requests.clear()
        replies([(key, [9]) for key in keys], sampling=Sampling(0.7), seed=seed)
        return {request["seed"] for request in standin.requests[1:]}

    first = seeds([1, 2, 3], seed=0)
    assert len(first) == 3 and seeds([3], seed=0) < first and not seeds([1, 2, 3], seed=1) & first
    plain = {"temperature": 0.7, "top_p": 1, "top_k": -1, "min_p": 0}
    penalties = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert (plain | penalties).items() <= standin.requests[-1].items()


def test_truncations_reach_the_server(standin, replies):
    replies(sampling=(sampling := Sampling(0.7, min_p=0.05, top_k=20, top_p=0.9, presence_penalty=1.5)))
    assert vars(sampling).items() <= standin.requests[-1].items()


def test_a_truncation_that_the_server_refuses_is_not_dropped(standin, replies):
    standin.strict = True
    replies(sampling=Sampling(0.7, top_p=0.9))
    assert standin.requests[-1]["top_p"] == 0.9
    with pytest.raises(
        ServerError, match=r"cannot sample with temperature 0.7, min-p 0.05: .*argument: min_p"
    ):
        replies(sampling=Sampling(0.7, min_p=0.05))


def test_an_extracting_server_is_left_no_files(standin, replies, tmp_path):
    standin.folder, standin.faults = tmp_path, lambda prompt, tries: "late"
    assert replies() == {"a": ([*HI, END], True)}
    standin.wait_until_idle()
    assert not list(tmp_path.iterdir())


def test_files_that_would_pile_up_on_another_host_are_an_error(standin, replies, tmp_path):
    elsewhere = {"hidden_states_path": f"{tmp_path}/elsewhere/cmpl-1.safetensors"}
    standin.rewrite = lambda answer: answer | {"kv_transfer_params": elsewhere}
    with pytest.raises(ServerError, match="this host has no"):
        replies()


def test_a_dead_server_matters_only_if_there_are_prompts(standin, replies, target):
    standin.die()
    with backend_of([standin], target):
        pass
    with pytest.raises(ServerError, match=r"could not be reached.*\nvllm serve"):
        replies()
