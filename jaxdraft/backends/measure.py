"""Measures running servers: their acceptance and speed for `eval`, and their rates for `plan --probe`."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from jaxdraft import console
from jaxdraft.backends.client import Pool, Server, ServerError
from jaxdraft.backends.openai import Completer
from jaxdraft.backends.vllm import VllmBackend
from jaxdraft.config.commands import EvalSettings, PlanSettings
from jaxdraft.config.target import GREEDY
from jaxdraft.console import Result
from jaxdraft.data.dataset import Sample, Skips
from jaxdraft.decode.acceptance import listed
from jaxdraft.decode.speedup import recommend
from jaxdraft.errors import BadSample, UserError
from jaxdraft.models.architecture import TargetConfig

_DRAFTS = "vllm:spec_decode_num_drafts"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos"
_REQUESTS = "vllm:request_success"
_SECONDS_BETWEEN_READINGS = 0.5
_ADVICE = (
    "Start vLLM without --disable-log-stats, and with "
    """--speculative-config '{"method":"eagle3","model":"DRAFTER","num_speculative_tokens":3}'."""
)
# The last timed requests run in an emptying server, so each slot of the batch is filled several times.
_ROUNDS, _FEWEST_REQUESTS = 4, 8
_WARM_UP_TOKENS = 16
_PROBE_SECONDS = 20.0  # in which requests begin
_MOST_PROBE_ROUNDS = 8  # of as many requests as go at once
_LONGEST_PROBE_REPLY = 256
_LOWEST_IDS = 8000  # Far from those that stand for images.

# A counter's name and draft position, with its sum over the server's engines.
_Reading = Counter[tuple[str, int]]


def evaluate_server(settings: EvalSettings, prompts: list[list[int]]) -> Result:
    """Its drafter's acceptance, and its speed beside any baseline server's."""
    baseline = settings.of_baseline() if settings.baseline_endpoint else None
    baseline_drafts = baseline and _check_baseline(baseline)
    figures, text = measure_acceptance(settings, prompts)
    lines = [text]
    if baseline and baseline_drafts:
        theirs = measure_acceptance(baseline, prompts)
        difference = figures["acceptance_length"] - theirs.figures["acceptance_length"]
        figures |= {"difference": difference, "baseline": theirs.figures}
        lines += ["Baseline:", *indented(theirs.text), f"Difference in acceptance length: {difference:+.3f}"]
    if settings.throughput:
        if max(settings.concurrencies) > len(prompts):
            console.note(f"There are {len(prompts)} prompts, so at most {len(prompts)} are timed at once.")
        figures["throughput"] = []
        speeds = {}
        for level in sorted({min(level, len(prompts)) for level in settings.concurrencies}):
            timed = _throughput(replace(settings, concurrency=level), prompts)
            speed = f"{timed['output_tokens_per_second']:,.1f}"
            if baseline:  # One after the other, since the servers may share a machine.
                timed["baseline"] = _throughput(replace(baseline, concurrency=level), prompts)
                rate = timed["baseline"]["output_tokens_per_second"]
                timed["speedup"] = timed["output_tokens_per_second"] / rate
                speed += f", {timed['speedup']:.2f} times the baseline's {rate:,.1f}"
            figures["throughput"].append(timed)
            speeds[f"{level} at once"] = speed
        lines += listed("Output tokens/s", speeds)
    return Result(figures, console.Lines(*lines))


def measure_acceptance(settings: EvalSettings, prompts: list[list[int]]) -> Result:
    moved = _counted(settings, prompts)
    if not (drafts := moved[_DRAFTS, 0]):
        raise UserError("The server drafted nothing: no reply went past its first token.")
    # How many drafts had their token at each position accepted.
    accepted = tuple(moved[key] for key in sorted(moved) if key[0] == _ACCEPTED)
    length = 1 + sum(accepted) / drafts
    figures = {"acceptance_length": length, "num_drafts": drafts, "accepted_per_position": accepted}
    rates = [count / drafts for count in accepted]
    recommendation = recommend(rates, assumed_cost=settings.draft_cost)
    return Result(
        figures | recommendation.plain(),
        console.Lines(
            f"Acceptance length in the server: {length:.3f}, {drafts:,} drafts",
            "Accepted by draft position: " + ", ".join(f"{rate:.1%}" for rate in rates),
            recommendation.text(),
        ),
    )


def extraction_rate(
    settings: PlanSettings, config: TargetConfig, boundaries: tuple[int, ...], tokens: int
) -> float:
    """Tokens a second whose states reach this host, in samples of so many `tokens`."""
    with VllmBackend(settings, boundaries, reply_states=False) as backend:
        backend.config = config  # A plan may have only the target's bundled shape.
        samples = (Sample(ids, np.ones(tokens, bool)) for ids in _prompts(backend.server, config, tokens))
        return _rate(backend.hidden_states(enumerate(samples)), lambda _: tokens, tokens)


def generation_rate(
    settings: PlanSettings, config: TargetConfig, prompt_tokens: int, reply_tokens: int
) -> float:
    """Tokens written a second. A long reply is shortened, and its prompt by the same factor."""
    shortened = min(_LONGEST_PROBE_REPLY / reply_tokens, 1)
    prompt_tokens, reply_tokens = (max(round(n * shortened), 1) for n in (prompt_tokens, reply_tokens))
    server = Server.from_settings(settings, config.name)
    with ExitStack() as stack:
        pool = Pool(server, lambda member: stack.enter_context(Completer(member, reply_tokens, GREEDY, 0)))
        prompts = (ids.tolist() for ids in _prompts(server, config, prompt_tokens))
        choices = pool.map(lambda complete, prompt: complete(0, prompt), prompts)
        rate = _rate(choices, lambda choice: len(choice.get("token_ids") or ()), prompt_tokens)
    if not rate:
        raise UserError(
            "--probe cannot count the server's tokens: it returns no ids. Give --generation-rate."
        )
    return rate


def indented(text: str) -> list[str]:
    return [f"  {line}" for line in text.split("\n")]


def _check_baseline(settings: EvalSettings) -> bool:
    """Fails before anything is measured. Returns whether the baseline has a drafter."""
    server = Server.from_settings(settings, settings.target)
    try:
        with Completer(server, 1, settings.sampling, settings.seed) as complete:
            if complete.connector.extracts:
                raise UserError(f"The server at {server.address} extracts hidden states, which slows it.")
        return (_DRAFTS, 0) in _read(server)
    except UserError as error:
        raise UserError(
            console.Lines("--baseline-endpoint is of no use:", console.message_of(error))
        ) from None


def _counted(settings: EvalSettings, prompts: list[list[int]]) -> _Reading:
    """Sends the prompts, and returns how far the server's counters moved."""
    server, skips = Server.from_settings(settings, settings.target), Skips(settings.max_bad_share)
    if server.peers:
        raise UserError(
            "jaxdraft eval takes one --vllm-endpoint: it measures one server's drafter by that server's own "
            "counters. Run it once for each."
        )
    # The completer opens with a request of its own, which drafts nothing but is counted.
    before, answered = _settled_reading(server, requests=0), 1
    if (_DRAFTS, 0) not in before:
        cause = "runs without a drafter" if (_REQUESTS, 0) in before else "keeps none of vLLM's counters"
        raise ServerError(f"The server at {server.address} {cause}. {_ADVICE}")
    with (
        Completer(server, settings.max_new_tokens, settings.sampling, settings.seed) as complete,
        console.progress("Decoding on the server", len(prompts)) as advance,
    ):
        if complete.connector.extracts:
            raise ServerError(
                f"The server at {server.address} extracts hidden states, with no drafter. {_ADVICE}"
            )
        for (number, _), choice in server.map(lambda item: complete(*item), enumerate(prompts, 1)):
            if isinstance(choice, BadSample):
                skips.add(f"prompt {number}", choice)
            else:
                answered += 1
            advance()
    skips.report(len(prompts))
    moved = _settled_reading(server, requests=before[_REQUESTS, 0] + answered)
    moved.subtract(before)
    if min(moved.values()) < 0:
        raise ServerError(f"The server at {server.address} restarted meanwhile: its counters fell.")
    if (others := moved[_REQUESTS, 0] - complete.connector.requests) > 0:
        raise ServerError(
            f"The counters of the server at {server.address} include {others} request(s) of another client, "
            "so they do not measure these prompts. Stop its other clients, and run the command again."
        )
    return moved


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


def _throughput(settings: EvalSettings, prompts: list[list[int]]) -> dict[str, Any]:
    """Times prompts from all over the list, at the settings' `concurrency`. Their prefill counts too."""
    server = Server.from_settings(settings, settings.target)
    most, sampling, seed = settings.max_new_tokens, settings.sampling, settings.seed
    count = min(max(_ROUNDS * server.concurrency, _FEWEST_REQUESTS), len(prompts))
    numbers = [position * len(prompts) // count for position in range(count)]
    chosen = [(number + 1, prompts[number]) for number in numbers]
    with Completer(server, min(_WARM_UP_TOKENS, most), sampling, seed, own_cache=True) as warm_up:
        list(server.map(lambda item: warm_up(*item), chosen[: server.concurrency]))
    lengths = []
    with (
        Completer(server, most, sampling, seed, own_cache=True) as complete,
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
    return {
        "concurrency": server.concurrency,
        "requests": len(lengths),  # that were answered
        "output_tokens": sum(lengths),
        "seconds": seconds,
        "output_tokens_per_second": sum(lengths) / seconds,
    }


def _prompts(server: Server, config: TargetConfig, tokens: int) -> Iterator[np.ndarray]:
    """Random tokens get no help from a prefix cache. Unseeded, or a second probe would find them there."""
    random, deadline = np.random.default_rng(), time.monotonic() + _PROBE_SECONDS
    for _ in range(_MOST_PROBE_ROUNDS * server.concurrency * len(server.with_peers)):
        yield random.integers(min(config.vocab_size, _LOWEST_IDS), size=tokens, dtype=np.int32)
        if time.monotonic() > deadline:
            return


def _rate(results: Iterable[tuple[Any, Any]], tokens_in: Callable[[Any], int], prompt_tokens: int) -> float:
    began, count, faults = time.monotonic(), 0, []
    for _, result in results:
        if isinstance(result, BadSample):
            faults.append(result)
        else:
            count += tokens_in(result)
    if faults:
        raise UserError(f"--probe sent a sample of {prompt_tokens:,} tokens, but {faults[0]}.")
    return count / (time.monotonic() - began)
