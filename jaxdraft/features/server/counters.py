"""The acceptance that a running vLLM server reaches, read from its own counters."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from jaxdraft import console
from jaxdraft.config.sampling import GREEDY, Sampling
from jaxdraft.data.skips import Skips
from jaxdraft.errors import BadSample, UserError
from jaxdraft.features.server.client import Server, ServerError
from jaxdraft.features.server.replies import Completer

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
