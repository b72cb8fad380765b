"""Hidden states from a vLLM server."""

import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil

from jaxdraft import console
from jaxdraft.backends.checks import probe_difference, probe_record, probe_sample
from jaxdraft.backends.client import Failure, Pool, Server, ServerError, require_echo
from jaxdraft.backends.command import tapped_boundaries, with_states_command
from jaxdraft.backends.connector import HiddenStatesConnector
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, Sample
from jaxdraft.errors import BadSample
from jaxdraft.models.architecture import TargetConfig

_BYTES_IN_FLIGHT = 4 * 2**30  # Several of vLLM's batches, even for the widest target.
_SHARE_OF_MEMORY, _SHARE_OF_FOLDER = 0.5, 0.8
_STATE_TYPES = (BFLOAT16, np.dtype(np.float16), np.dtype(np.float32))
_SECONDS_TO_RESTART = 2.0  # at the very least
_SHORT_STATES = (
    "as prefix caching makes vLLM 0.23 and earlier do (use vLLM 0.24 or later, or --no-enable-prefix-caching)"
)


class ServedStates:
    """The states of a server and its peers, which must all give the same ones for the control prompt."""

    def __init__(self, server: Server, config: TargetConfig, boundaries: tuple[int, ...]) -> None:
        self._extractors: list[Extractor] = []
        self._pool = Pool(server, partial(_admit, config, boundaries, self._extractors))
        self.control = self._extractors[0].control
        self._room = min(_BYTES_IN_FLIGHT, *(each.room for each in self._extractors))
        if self._room < _BYTES_IN_FLIGHT / 4:
            console.note(self._extractors[0].cramped)

    def examples(self, samples: Iterable[tuple[int, Sample]]) -> Iterator[tuple[int, Example | BadSample]]:
        """Yields each sample's number with its example, in the order that they arrive."""

        def share(item: tuple[int, Sample]) -> float:
            return len(item[1].token_ids) * self._extractors[0].bytes_a_token / self._room

        for (number, _), example in self._pool.map(lambda each, item: each.example(item[1]), samples, share):
            yield number, example

    def close(self) -> None:
        for extractor in self._extractors:
            extractor.close()


def _admit(
    config: TargetConfig, boundaries: tuple[int, ...], admitted: list["Extractor"], server: Server
) -> "Extractor":
    extractor = Extractor(server, config, boundaries)
    for first in admitted[:1]:
        if difference := probe_difference(first.control, extractor.control, boundaries):
            message = (
                f"The servers at {first.address} and {server.address} do not give the same states: "
                f"{difference}. Each must be started like this:"
            )
            raise ServerError(with_states_command(message, config, boundaries))
    admitted.append(extractor)
    return extractor


class Extractor:
    """A server that has shown, on the control prompt, that its states reach this host in the right shape.

    After a failed request or a silence it may be another server, so it must show the same states again
    before any more are passed on.
    """

    def __init__(self, server: Server, config: TargetConfig, boundaries: tuple[int, ...]) -> None:
        self._server, self._config, self._boundaries = server, config, boundaries
        self.address = server.address
        self._shape = (len(tapped_boundaries(config, boundaries)), config.layer.hidden_size)
        self._connector = HiddenStatesConnector(server)
        self._heard = self._doubted = self._confirmed = time.monotonic()
        self._confirming = threading.Lock()
        try:
            example = server.retry(self._control)
        except ServerError as error:
            self.close()
            raise self._with_command(str(error), type(error)) from None
        self._confirmed = time.monotonic()
        self.control = probe_record(example)
        self.bytes_a_token = self._shape[0] * example.last_state[0].nbytes
        # The bytes of states that may be in flight: first as the server's files, then as our arrays.
        folder, memory = str(self._connector.folder), psutil.virtual_memory().total
        self.room = max(min(_SHARE_OF_MEMORY * memory, _SHARE_OF_FOLDER * shutil.disk_usage(folder).free), 1)
        self.cramped = (
            f"This host limits the server: its memory and {folder} have room for only "
            f"{console.format_bytes(self.room)} of states in flight."
        )

    def close(self) -> None:
        self._connector.close()

    def example(self, sample: Sample) -> Example:
        if (context := self._server.shared_context) and (tokens := len(sample.token_ids)) >= context:
            raise BadSample(f"its {tokens:,} tokens fill the shortest server's context of {context:,}")
        example = self._server.retry(lambda: self._attempt(sample), self._control)
        self.confirm()
        return example

    def attempt(self, prompt: list[int], **fields: Any) -> tuple[dict[str, Any], np.ndarray]:
        """A completion's choice, and the states of every token that the server read to write it."""
        if (now := time.monotonic()) - self._heard > _SECONDS_TO_RESTART:
            self._doubted = now
        try:
            completion = self._complete(prompt, fields)
        except (Failure, ServerError):
            self._doubted = time.monotonic()
            raise
        self._heard = time.monotonic()
        return completion

    def confirm(self) -> None:
        """Call it before passing on the states of an attempt."""
        doubted = self._doubted
        with self._confirming:
            if doubted > self._confirmed:
                self._compare()

    def _compare(self) -> None:
        asked, example = self._server.retry(lambda: (time.monotonic(), self._control()))
        if difference := probe_difference(self.control, probe_record(example), self._boundaries):
            raise self._with_command(
                f"The server at {self._server.address} no longer gives the states that it gave at the start: "
                f"{difference}. It was restarted with other layers or another model."
            )
        self._confirmed = asked

    def _with_command(self, message: str, kind: type[ServerError] = ServerError) -> ServerError:
        message = f"{message} The server must be started like this:"
        return kind(with_states_command(message, self._config, self._boundaries))

    def _control(self) -> Example:
        try:
            return self._attempt(probe_sample(self._config))
        except BadSample as refusal:
            raise ServerError(f"{self._server.address} refuses even a few token ids: {refusal}.") from None

    def _attempt(self, sample: Sample) -> Example:
        _, states = self.attempt(sample.token_ids.tolist(), max_tokens=1)
        return Example(sample.token_ids, sample.loss_mask, states[:, : len(self._boundaries)], states[:, -1])

    def _complete(self, prompt: list[int], fields: dict[str, Any]) -> tuple[dict[str, Any], np.ndarray]:
        fields = fields | {"return_token_ids": True}
        if fields["max_tokens"] > 1:
            fields["kv_transfer_params"] = {"include_output_tokens": True}
        with self._connector.request() as request_id:
            answer = self._server.complete(prompt, request_id, **fields)
            match answer.get("kv_transfer_params"):
                case {"hidden_states_path": path}:
                    token_ids, states = self._connector.take(path)
                case _:
                    raise ServerError(f"The server at {self._server.address} does not extract hidden states.")
        require_echo(choice := answer["choices"][0], prompt)
        # The last token that it writes is never read.
        read = prompt + written[:-1] if isinstance(written := choice.get("token_ids"), list) else prompt
        if states.shape[1:] != self._shape or states.dtype not in _STATE_TYPES:
            raise ServerError(
                f"The server at {self._server.address} gives {states.dtype} states of shape "
                f"{list(states.shape[1:])} a token. The target and boundaries need {list(self._shape)}."
            )
        if len(states) == len(prompt) < len(read):
            raise ServerError(
                f"The server at {self.address} gives no states for the tokens that it writes. Use a newer "
                "vLLM, or leave out --one-pass."
            )
        if len(states) != len(read):
            cause = f"wrote {len(states)} rows of states for {len(read)} tokens"
            raise Failure(
                f"{cause}, {_SHORT_STATES}" if len(states) < len(read) else cause, sample_suspected=True
            )
        if token_ids.tolist() != read:
            raise Failure("wrote the states of other token ids than were sent", sample_suspected=True)
        return choice, states
