"""Counts the drafts behind some requests, by vLLM's counters. They are totals, so no other client may run."""

import time
from collections import Counter
from collections.abc import Sequence

from prometheus_client.parser import text_string_to_metric_families

from jaxdraft.backends.client import Server, ServerError
from jaxdraft.backends.connector import Choice
from jaxdraft.backends.engine import Counters, Counts

_DRAFTS = "vllm:spec_decode_num_drafts"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos"
_REQUESTS = "vllm:request_success"
_SECONDS_BETWEEN_READINGS = 0.5
ADVICE = (
    "Start vLLM without --disable-log-stats, and with "
    """--speculative-config '{"method":"eagle3","model":"DRAFTER","num_speculative_tokens":3}'."""
)

# A counter's name and draft position, with its sum over the server's engines.
_Reading = Counter[tuple[str, int]]


class VllmCounters(Counters):
    def has_drafter(self) -> bool:
        return (_DRAFTS, 0) in _read(self._server)

    def start(self) -> None:
        self._before = self._settled(requests=0)
        if (_DRAFTS, 0) not in self._before:
            is_vllm = (_REQUESTS, 0) in self._before
            cause = "runs without a drafter" if is_vllm else "keeps none of vLLM's counters"
            raise ServerError(f"The server at {self._server.address} {cause}. {ADVICE}")

    def counts(self, choices: Sequence[Choice], sent: int) -> Counts:
        answered = len(choices) + 1  # The opening request drafts nothing, but is counted.
        moved, address = self._settled(self._before[_REQUESTS, 0] + answered), self._server.address
        moved.subtract(self._before)
        if min(moved.values()) < 0:
            raise ServerError(f"The server at {address} restarted meanwhile: its counters fell.")
        if (others := moved[_REQUESTS, 0] - sent) > 0:
            raise ServerError(
                f"The counters of the server at {address} include {others} request(s) of another client, so "
                "they do not measure these prompts. Stop its other clients, and run the command again."
            )
        return Counts(moved[_DRAFTS, 0], tuple(moved[key] for key in sorted(moved) if key[0] == _ACCEPTED))

    def _settled(self, requests: int) -> _Reading:
        """vLLM counts a request after answering it. Waits until `requests` are counted and nothing moves."""
        server = self._server
        deadline = time.monotonic() + server.request_timeout
        earlier = _read(server)
        while True:
            time.sleep(_SECONDS_BETWEEN_READINGS)
            reading = _read(server)
            counted = reading[_REQUESTS, 0] >= requests or (_REQUESTS, 0) not in reading
            if counted and reading == earlier:
                return reading
            if time.monotonic() > deadline:
                missing = (
                    "miss some of the requests. Name one server, not a load balancer, and do not restart it"
                )
                fault = "keep moving. Stop its other clients" if counted else missing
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
