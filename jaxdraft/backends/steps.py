"""Times one decoding step of a server, with a given number of requests in flight.

The same requests are sent all at once, for short replies and then for long ones. The ends of replies are
ignored, so the two waves differ only in decoding steps: prefill and the cost of a request cancel.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxdraft import console
from jaxdraft.backends.client import Server, ServerError
from jaxdraft.backends.connector import Choice
from jaxdraft.backends.engines import counters_of
from jaxdraft.backends.openai import Completer
from jaxdraft.config.target import Sampling
from jaxdraft.errors import BadSample

_SHORT_REPLY, _GROWTH = 16, 4  # The long wave has so many times the tokens of the short one.
_LEAST_SECONDS = 1.0  # of the long wave
# With this ratio of their times, prefill takes at most half of the short wave, so its requests all overlap.
_LEAST_RATIO = 2.5
_ROUGH_RATIO = 1.5
_AGREEMENT = 0.05
# Requests that wait for a place end a whole reply after the first.
_QUEUED = 1.4
_SPARE_TOKENS = 32  # of the context, for a draft


@dataclass(frozen=True)
class _Wave:
    ends: np.ndarray  # the seconds after which each request ended, in order
    steps: int  # summed over the requests

    def seconds(self, step_time: Callable[[int], float]) -> float:
        """Summed over the requests, as if none had run in the faster steps that follow another's end."""
        in_flight = range(len(self.ends), 0, -1)
        weights = [count * step_time(len(self.ends)) / step_time(count) for count in in_flight]
        return float(np.diff(self.ends, prepend=0) @ weights)


_Pair = tuple[_Wave, _Wave]  # of short replies, and of long ones


@dataclass(frozen=True)
class StepTimer:
    """It has as many requests in flight as its `server` takes at once."""

    server: Server
    prompts: Sequence[list[int]]
    max_new_tokens: int
    sampling: Sampling
    seed: int

    def plain_ms(self) -> float | None:
        """None if the server cannot run so many requests at once."""
        step_ms, pairs = self._timed(False, lambda requests: 1.0)
        added = [long.ends - short.ends for short, long in pairs]
        return None if all(each[-1] > _QUEUED * each[0] > 0 for each in added) else step_ms

    def drafting_ms(self, step_time: Callable[[int], float]) -> float:
        """With a drafter some replies end sooner. `step_time` says how steps vary with the requests left."""
        return self._timed(True, step_time)[0]

    def _timed(self, drafting: bool, step_time: Callable[[int], float]) -> tuple[float, list[_Pair]]:
        """The mean of two timings that agree, or else the median of three."""
        timings, pairs = [], []
        for short, long in itertools.islice(self._pairs(drafting), 3):
            seconds, steps = long.seconds(step_time) - short.seconds(step_time), long.steps - short.steps
            timings.append(1000 * seconds / steps if steps > 0 else 0.0)
            pairs.append((short, long))
            if len(timings) == 2 and math.isclose(*timings, rel_tol=_AGREEMENT):
                break
        requests = self.server.concurrency
        if (step_ms := statistics.median(timings)) <= 0:
            raise ServerError(
                f"With {requests} in flight, longer replies took no more time or steps than short ones, so a "
                "step cannot be timed. Stop other work on this host, or raise --max-new-tokens."
            )
        if all(long.ends.sum() < _ROUGH_RATIO * short.ends.sum() for short, long in pairs):
            console.warn(
                f"with {requests} in flight, most of the time is not decoding, so the timing is rough. Raise "
                "--max-new-tokens, or leave the server's prefix cache on."
            )
        return round(step_ms, 4), pairs

    def _pairs(self, drafting: bool) -> Iterator[_Pair]:
        """Before the first, replies grow until decoding outweighs prefill and the clock's noise."""
        prompts, most = self._chosen()
        many = min(_SHORT_REPLY, most // _GROWTH)
        self._wave(prompts, many, drafting=False)  # Warms up, and fills the prefix cache for all alike.
        long = self._wave(prompts, many, drafting)
        while True:
            few, many = many, min(_GROWTH * many, most)
            short, long = long, self._wave(prompts, many, drafting)
            outweighs = long.ends.sum() > _LEAST_RATIO * short.ends.sum()
            if (outweighs and long.ends.mean() > _LEAST_SECONDS) or 2 * many > most:
                break
        while True:
            yield short, long
            short, long = self._wave(prompts, few, drafting), self._wave(prompts, many, drafting)

    def _chosen(self) -> tuple[list[list[int]], int]:
        """Prompts of typical lengths, and the longest reply that all have room for.

        A prompt that must serve again is rotated: equal requests would share their cache and their experts.
        """
        count, room = self.server.concurrency, (self.server.context or 2**31) - _SPARE_TOKENS
        ordered, chosen = sorted(self.prompts, key=len), []
        for number in range(count):
            prompt = ordered[(2 * number + 1) * len(ordered) // (2 * count)]
            prompt = prompt[-max(room - _GROWTH * _SHORT_REPLY, 1) :]
            chosen.append(np.roll(prompt, -(number % -(-count // len(ordered)))).tolist())
        return chosen, max(min(self.max_new_tokens, room - max(map(len, chosen))), _SHORT_REPLY)

    def _wave(self, prompts: list[list[int]], tokens: int, drafting: bool) -> _Wave:
        """A retry's pause would count as decoding, so a wave that had one is sent again."""
        counters = counters_of(self.server)
        fields = counters.fields | {"ignore_eos": True}
        for _ in range(self.server.max_retries + 1):
            if drafting:
                counters.start()
            with Completer(self.server, tokens, self.sampling, self.seed, fields) as complete:
                opening = complete.connector.requests
                ends, choices = self._send(complete, prompts)
            if (sent := complete.connector.requests) > opening + len(prompts):
                continue
            if drafting:
                return _Wave(np.sort(ends), counters.counts(choices, sent).drafts)
            # A reply's first token comes from its prefill.
            return _Wave(np.sort(ends), sum(complete.tokens_in(choice) - 1 for choice in choices))
        raise ServerError(f"Some of {len(prompts)} requests at once keep failing, so they cannot be timed.")

    def _send(self, complete: Completer, prompts: list[list[int]]) -> tuple[list[float], list[Choice]]:
        """The time of each request's end, and its answer."""
        start, ends, choices = time.perf_counter(), [], []
        timed = self.server.map(lambda item: (complete(*item), time.perf_counter()), enumerate(prompts))
        for (_, prompt), result in timed:
            if isinstance(result, BadSample):
                raise ServerError(f"A prompt of {len(prompt):,} tokens cannot be timed: {result}.")
            choices.append(result[0])
            ends.append(result[1] - start)
        return ends, choices
