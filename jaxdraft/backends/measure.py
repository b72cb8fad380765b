"""Measures running servers: their acceptance and speed for `eval`, and their rates for `plan --probe`."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from jaxdraft import console
from jaxdraft.backends.client import Pool, Server, ServerError
from jaxdraft.backends.counters import ADVICE
from jaxdraft.backends.engine import Counts
from jaxdraft.backends.engines import counters_of
from jaxdraft.backends.openai import Completer
from jaxdraft.backends.vllm import VllmBackend
from jaxdraft.config.commands import EvalSettings, PlanSettings
from jaxdraft.config.speedup import SpeedupSettings
from jaxdraft.config.target import GREEDY
from jaxdraft.console import Result
from jaxdraft.data.dataset import Sample, Skips
from jaxdraft.decode.acceptance import listed
from jaxdraft.decode.speedup import Recommendation, acceptance_length
from jaxdraft.errors import BadSample, UserError
from jaxdraft.models.architecture import TargetConfig

# The last timed requests run in an emptying server, so each slot of the batch is filled several times.
_ROUNDS, _FEWEST_REQUESTS = 4, 8
_WARM_UP_TOKENS = 16
_PROBE_SECONDS = 20.0  # in which requests begin
_MOST_PROBE_ROUNDS = 8  # of as many requests as go at once
_LONGEST_PROBE_REPLY = 256
_LOWEST_IDS = 8000  # Far from those that stand for images.


def evaluate_server(
    server: Server,
    settings: EvalSettings,
    prompts: list[list[int]],
    recommend: Callable[[list[float]], Recommendation],
) -> Result:
    """Its drafter's acceptance, and its speed beside any baseline server's."""
    baseline = (
        Server.from_settings(settings.of_baseline(), server.target) if settings.baseline_endpoint else None
    )
    baseline_drafts = baseline and _check_baseline(baseline, settings)
    counts = count_drafts(server, settings, prompts)
    (figures, text), advice = _acceptance(counts), recommend(counts.rates)
    figures, lines = figures | advice.plain(), [text, advice.text()]
    if baseline and baseline_drafts:
        theirs = _acceptance(count_drafts(baseline, settings, prompts))
        difference = figures["acceptance_length"] - theirs.figures["acceptance_length"]
        figures |= {"difference": difference, "baseline": theirs.figures}
        lines += ["Baseline:", *indented(theirs.text), f"Difference in acceptance length: {difference:+.3f}"]
    if settings.throughput:
        if max(settings.concurrencies) > len(prompts):
            console.note(f"There are {len(prompts)} prompts, so at most {len(prompts)} are timed at once.")
        figures["throughput"] = []
        speeds = {}
        for level in sorted({min(level, len(prompts)) for level in settings.concurrencies}):
            timed = _throughput(server.taking(level), settings, prompts)
            speed = f"{timed['output_tokens_per_second']:,.1f}"
            if baseline:  # One after the other, since the servers may share a machine.
                timed["baseline"] = _throughput(baseline.taking(level), settings, prompts)
                rate = timed["baseline"]["output_tokens_per_second"]
                timed["speedup"] = timed["output_tokens_per_second"] / rate
                speed += f", {timed['speedup']:.2f} times the baseline's {rate:,.1f}"
            figures["throughput"].append(timed)
            speeds[f"{level} at once"] = speed
        lines += listed("Output tokens/s", speeds)
    return Result(figures, console.Lines(*lines))


def count_drafts(
    server: Server, settings: EvalSettings | SpeedupSettings, prompts: list[list[int]]
) -> Counts:
    """Has the server answer the prompts."""
    if server.peers:
        raise UserError("A drafter is measured on one --vllm-endpoint, by its counters. Give one at a time.")
    counters, skips, choices = counters_of(server), Skips(settings.max_bad_share), []
    counters.start()
    with (
        Completer(
            server, settings.max_new_tokens, settings.sampling, settings.seed, counters.fields
        ) as complete,
        console.progress("Decoding on the server", len(prompts)) as advance,
    ):
        if complete.connector.extracts:
            raise ServerError(
                f"The server at {server.address} extracts hidden states, with no drafter. {ADVICE}"
            )
        for (number, _), choice in server.map(lambda item: complete(*item), enumerate(prompts, 1)):
            if isinstance(choice, BadSample):
                skips.add(f"prompt {number}", choice)
            else:
                choices.append(choice)
            advance()
    skips.report(len(prompts))
    if not (counts := counters.counts(choices, complete.connector.requests)).drafts:
        raise UserError("The server drafted nothing: no reply went past its first token.")
    return counts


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


def _acceptance(counts: Counts) -> Result:
    length = acceptance_length(counts.rates)
    return Result(
        {"acceptance_length": length, "num_drafts": counts.drafts, "accepted_per_position": counts.accepted},
        console.Lines(
            f"Acceptance length in the server: {length:.3f}, {counts.drafts:,} drafts",
            "Accepted by draft position: " + ", ".join(f"{rate:.1%}" for rate in counts.rates),
        ),
    )


def _check_baseline(server: Server, settings: EvalSettings) -> bool:
    """Fails before anything is measured. Returns whether the baseline has a drafter."""
    try:
        with Completer(server, 1, settings.sampling, settings.seed) as complete:
            if complete.connector.extracts:
                raise UserError(f"The server at {server.address} extracts hidden states, which slows it.")
        return counters_of(server).has_drafter()
    except UserError as error:
        raise UserError(
            console.Lines("--baseline-endpoint is of no use:", console.message_of(error))
        ) from None


def _throughput(server: Server, settings: EvalSettings, prompts: list[list[int]]) -> dict[str, Any]:
    """Times prompts from all over the list, as many at once as `server` takes. Their prefill counts too."""
    most, sampling, seed = settings.max_new_tokens, settings.sampling, settings.seed
    count = min(max(_ROUNDS * server.concurrency, _FEWEST_REQUESTS), len(prompts))
    numbers = [position * len(prompts) // count for position in range(count)]
    chosen = [(number + 1, prompts[number]) for number in numbers]
    with Completer(server, min(_WARM_UP_TOKENS, most), sampling, seed, _own_cache()) as warm_up:
        list(server.map(lambda item: warm_up(*item), chosen[: server.concurrency]))
    lengths = []
    with (
        Completer(server, most, sampling, seed, _own_cache()) as complete,
        console.progress(f"Timing {server.address}, {server.concurrency} at once", count) as advance,
    ):
        start = time.perf_counter()
        for _, choice in server.map(lambda item: complete(*item), chosen):
            if not isinstance(choice, BadSample):
                lengths.append(complete.tokens_in(choice))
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


def _own_cache() -> dict[str, str]:
    """With these fields, the server reuses no prompt that it read for anyone else."""
    return {"cache_salt": uuid.uuid4().hex}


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
