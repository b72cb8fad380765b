"""The acceptance that a running vLLM server reaches, read from its own counters.

The output tokens a second that a running server gives, with so many requests in flight.

How fast the servers are, from a short burst of requests. Random tokens get no help from a prefix cache.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from jaxdraft import console
from jaxdraft.backends.client import Pool, Server, ServerError
from jaxdraft.backends.openai import Completer
from jaxdraft.backends.vllm import VllmBackend
from jaxdraft.config.commands import PlanSettings
from jaxdraft.config.target import GREEDY, Sampling
from jaxdraft.data.dataset import Sample, Skips
from jaxdraft.errors import BadSample, UserError
from jaxdraft.models.architecture import TargetConfig

_DRAFTS = "vllm:spec_decode_num_drafts"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos"
_REQUESTS = "vllm:request_success"
_SECONDS_BETWEEN_READINGS = 0.5
_MEND = (
    "Start vLLM without --disable-log-stats, and with "
    """--speculative-config '{"method":"eagle3","model":"DRAFTER","num_speculative_tokens":3}'."""
)

# A counter's name and draft position, with its sum over the server's engines.
_Reading = Counter[tuple[str, int]]


@dataclass(frozen=True)
class ServedAcceptance:
    num_drafts: int
    accepted_per_position: tuple[int, ...]  # how many drafts had their token at each position accepted

    @property
    def acceptance_length(self) -> float:
        return 1 + sum(self.accepted_per_position) / self.num_drafts


def has_drafter(server: Server) -> bool:
    return (_DRAFTS, 0) in _read(server)


def measure_acceptance(
    server: Server,
    prompts: Iterable[Sequence[int]],
    skips: Skips,
    *,
    max_new_tokens: int,
    sampling: Sampling = GREEDY,
    seed: int = 0,
) -> ServedAcceptance:
    """Sends the prompts, and returns how far the server's counters moved."""
    if server.peers:
        raise UserError(
            "jaxdraft eval takes one --vllm-endpoint: it measures one server's drafter by that server's own "
            "counters. Run it once for each."
        )
    numbered = list(enumerate(prompts, 1))
    # The completer opens with a request of its own, which drafts nothing but is counted.
    before, answered = _settled_reading(server, requests=0), 1
    if (_DRAFTS, 0) not in before:
        cause = "runs without a drafter" if (_REQUESTS, 0) in before else "keeps none of vLLM's counters"
        raise ServerError(f"The server at {server.address} {cause}. {_MEND}")
    with (
        Completer(server, max_new_tokens, sampling, seed) as complete,
        console.progress("Decoding on the server", len(numbered)) as advance,
    ):
        if complete.extracts:
            raise ServerError(
                f"The server at {server.address} extracts hidden states, with no drafter. {_MEND}"
            )
        for (number, _), choice in server.map(lambda item: complete(*item), numbered):
            if isinstance(choice, BadSample):
                skips.add(f"prompt {number}", choice)
            else:
                answered += 1
            advance()
    skips.report(len(numbered))
    moved = _settled_reading(server, requests=before[_REQUESTS, 0] + answered)
    moved.subtract(before)
    if min(moved.values()) < 0:
        raise ServerError(f"The server at {server.address} restarted meanwhile: its counters fell.")
    if (others := moved[_REQUESTS, 0] - complete.requests) > 0:
        raise ServerError(
            f"The counters of the server at {server.address} include {others} request(s) of another client, "
            "so they do not measure these prompts. Stop its other clients, and run the command again."
        )
    if not moved[_DRAFTS, 0]:
        raise UserError("The server drafted nothing: no reply went past its first token.")
    positions = sorted(key for key in moved if key[0] == _ACCEPTED)
    return ServedAcceptance(moved[_DRAFTS, 0], tuple(moved[key] for key in positions))


def _settled_reading(server: Server, requests: int) -> _Reading:
    """vLLM counts a request after answering it. Waits until `requests` are counted and nothing moves."""
    deadline = time.monotonic() + server.request_timeout
    earlier = _read(server)
    while True:
        time.sleep(_SECONDS_BETWEEN_READINGS)
        reading = _read(server)
        counted = reading[_REQUESTS, 0] >= requests or (_REQUESTS, 0) not in reading
        if counted and reading == earlier:
            return reading
        if time.monotonic() > deadline:
            fault = (
                "keep moving. Stop its other clients"
                if counted
                else "miss some of the requests. Name one server, not a load balancer, and do not restart it"
            )
            raise ServerError(f"The counters of the server at {server.address} {fault}.")
        earlier = reading


def _read(server: Server) -> _Reading:
    reading: _Reading = Counter()
    try:
        for family in text_string_to_metric_families(server.read_text("metrics")):
            for series in family.samples:
                if (name := series.name.removesuffix("_total")) in (_DRAFTS, _ACCEPTED, _REQUESTS):
                    reading[name, int(series.labels.get("position", 0))] += int(series.value)
    except (ValueError, OverflowError):
        raise ServerError(f"{server.address}/metrics is not in Prometheus's format.") from None
    return reading


# The last requests run in an emptying server, so each place in the batch is filled several times.
_ROUNDS, _FEWEST_REQUESTS = 4, 8
_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Throughput:
    concurrency: int
    requests: int  # that were answered
    output_tokens: int
    seconds: float
    output_tokens_per_second: float


def measure_throughput(
    server: Server, prompts: Sequence[Sequence[int]], *, max_new_tokens: int, sampling: Sampling, seed: int
) -> Throughput:
    """Times prompts from all over the list, at the server's `concurrency`. Their prefill counts too."""
    count = min(max(_ROUNDS * server.concurrency, _FEWEST_REQUESTS), len(prompts))
    numbers = [place * len(prompts) // count for place in range(count)]
    chosen = [(number + 1, prompts[number]) for number in numbers]
    with Completer(server, min(_WARM_UP_TOKENS, max_new_tokens), sampling, seed, own_cache=True) as warm_up:
        list(server.map(lambda item: warm_up(*item), chosen[: server.concurrency]))
    lengths = []
    with (
        Completer(server, max_new_tokens, sampling, seed, own_cache=True) as complete,
        console.progress(f"Timing {server.address}, {server.concurrency} at once", count) as advance,
    ):
        start = time.perf_counter()
        for _, choice in server.map(lambda item: complete(*item), chosen):
            if not isinstance(choice, BadSample):
                if not isinstance(choice.get("token_ids"), list):
                    raise ServerError(f"{server.address} returns no token ids, so they cannot be counted.")
                lengths.append(len(choice["token_ids"]))
            advance()
        seconds = time.perf_counter() - start
    if not sum(lengths):
        raise ServerError(f"{server.address} answered none of the {count} prompts that were to be timed.")
    if len(lengths) < count:
        console.warn(f"{server.address} refused {count - len(lengths)} of the {count} timed prompts")
    return Throughput(server.concurrency, len(lengths), sum(lengths), seconds, sum(lengths) / seconds)


_SECONDS = 20.0  # in which requests begin
_MOST_ROUNDS = 8  # of as many requests as go at once
_LONGEST_REPLY = 256
_LOWEST_IDS = 8000  # Far from those that stand for images.


def extraction_rate(
    settings: PlanSettings, config: TargetConfig, boundaries: tuple[int, ...], tokens: int
) -> float:
    """Tokens a second whose states reach this host, in samples of so many `tokens`."""
    with VllmBackend(settings, boundaries, reply_states=False) as backend:
        backend.config = config  # A plan may have only the target's bundled shape.
        backend.probe()
        began, count, faults = time.monotonic(), 0, []
        samples = (Sample(ids, np.ones(tokens, bool)) for ids in _prompts(backend.server, config, tokens))
        for _, example in backend.hidden_states(enumerate(samples)):
            if isinstance(example, BadSample):
                faults.append(example)
            count += tokens
        _require_none(faults, tokens)
        return count / (time.monotonic() - began)


def generation_rate(
    settings: PlanSettings, config: TargetConfig, prompt_tokens: int, reply_tokens: int
) -> float:
    """Tokens written a second. A long reply is shortened, and its prompt by the same factor."""
    shortened = min(_LONGEST_REPLY / reply_tokens, 1)
    prompt_tokens, reply_tokens = (max(round(n * shortened), 1) for n in (prompt_tokens, reply_tokens))
    server = Server.from_settings(settings, config.name)
    with ExitStack() as stack:
        pool = Pool(server, lambda member: stack.enter_context(Completer(member, reply_tokens, GREEDY, 0)))
        began, count, faults = time.monotonic(), 0, []
        prompts = (ids.tolist() for ids in _prompts(server, config, prompt_tokens))
        for _, choice in pool.map(lambda complete, prompt: complete(0, prompt), prompts):
            if isinstance(choice, BadSample):
                faults.append(choice)
            else:
                count += len(choice.get("token_ids") or ())
        _require_none(faults, prompt_tokens)
        if not count:
            raise UserError(
                "--probe cannot count the server's tokens: it returns no ids. Give --generation-rate."
            )
        return count / (time.monotonic() - began)


def _prompts(server: Server, config: TargetConfig, tokens: int) -> Iterator[np.ndarray]:
    """Unseeded, or a second probe would find the first one's prompts in the cache."""
    random, deadline = np.random.default_rng(), time.monotonic() + _SECONDS
    for _ in range(_MOST_ROUNDS * server.concurrency * len(server.with_peers)):
        yield random.integers(min(config.vocab_size, _LOWEST_IDS), size=tokens, dtype=np.int32)
        if time.monotonic() > deadline:
            return


def _require_none(faults: list[BadSample], tokens: int) -> None:
    if faults:
        raise UserError(f"--probe sent a sample of {tokens:,} tokens, but {faults[0]}.")
