"""A running vLLM server as a backend: it writes replies as any server does, and hidden states as files."""

import dataclasses
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import psutil

from jaxdraft import console
from jaxdraft.backends.base import Backend, BackendSettings, probe_difference, probe_record, probe_sample
from jaxdraft.backends.client import Failure, Pool, Server, ServerError, distinct_endpoints
from jaxdraft.backends.command import tapped_boundaries, warn_of_boundaries
from jaxdraft.backends.connector import Choice, HiddenStatesConnector
from jaxdraft.backends.openai import Completer, OpenAIBackend
from jaxdraft.backends.sglang import require_states
from jaxdraft.config.commands import PlanSettings, RunSettings
from jaxdraft.config.target import GREEDY, GenerationSettings
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, Sample
from jaxdraft.decode.generation import Reply
from jaxdraft.errors import BadSample, UserError
from jaxdraft.models.architecture import TargetConfig

_BYTES_IN_FLIGHT = 4 * 2**30  # Several of vLLM's batches, even for the widest target.
_SHARE_OF_MEMORY, _SHARE_OF_FOLDER = 0.5, 0.8
_STATE_TYPES = (BFLOAT16, np.dtype(np.float16), np.dtype(np.float32))
_SECONDS_TO_RESTART = 2.0  # at the very least
_SHORT_STATES = (
    "as prefix caching makes vLLM 0.23 and earlier do (use vLLM 0.24 or later, or --no-enable-prefix-caching)"
)


class VllmBackend(OpenAIBackend):
    """Of several servers, each must give the states that the first gave for the probe prompt."""

    pads_end_token = True

    def __init__(self, settings: BackendSettings, boundaries: tuple[int, ...], reply_states: bool) -> None:
        super().__init__(settings, boundaries, reply_states)
        self._extractors: list[_Extractor] = []

    @staticmethod
    def is_chosen(settings: BackendSettings) -> bool:
        return bool(settings.vllm_endpoint)

    def hidden_states(
        self, samples: Iterable[tuple[int, Sample]]
    ) -> Iterator[tuple[int, Example | BadSample]]:
        pool = self._pool
        bytes_a_token, room = self._extractors[0].bytes_a_token, self._room
        results = pool.map(
            lambda extractor, item: extractor.example(item[1]),
            samples,
            lambda item: len(item[1].token_ids) * bytes_a_token / room,
        )
        return ((number, example) for (number, _), example in results)

    def probe(self) -> str:
        _ = self._pool
        return self._extractors[0].probe

    def check(self, job: RunSettings | PlanSettings, target: TargetConfig) -> None:
        distinct_endpoints(job.vllm_endpoint or ())
        if job.one_pass:
            require_no_min_p(job, "--one-pass")

    def require_runnable(self) -> None:
        """A server that is not up yet is asked later."""
        for server in self.server.with_peers:
            if server.is_ready():
                require_states(server)

    def has_own_drafter(self) -> bool:
        """vLLM cannot both draft and give hidden states."""
        with Completer(self.server, 1, GREEDY, 0) as complete:
            return not complete.connector.extracts

    def other_states(self, owner: object, difference: str) -> UserError:
        message = (
            f"The server does not give the states that {owner} was begun with: {difference}. "
            "Choose another --save-path, or start the server with the same model and layers as before:"
        )
        return UserError(self.with_states_command(message))

    @cached_property
    def _pool(self) -> "Pool[_Extractor]":
        warn_of_boundaries(self.config, self.boundaries)
        return Pool(self._running_server(), self._admit)

    @cached_property
    def _room(self) -> float:
        room = min(_BYTES_IN_FLIGHT, *(each.room for each in self._extractors))
        if room < _BYTES_IN_FLIGHT / 4:
            console.note(self._extractors[0].cramped)
        return room

    def _admit(self, server: Server) -> "_Extractor":
        extractor = self.enter_context(closing(_Extractor(self, server)))
        first = self._extractors[0] if self._extractors else extractor
        if difference := probe_difference(first.probe, extractor.probe, self.boundaries):
            message = (
                f"The servers at {first.server.address} and {server.address} do not give the same states: "
                f"{difference}. Each must be started like this:"
            )
            raise ServerError(self.with_states_command(message))
        self._extractors.append(extractor)
        return extractor

    def _completer(self, server: Server, settings: GenerationSettings) -> Completer:
        if not self.reply_states:
            return super()._completer(server, settings)
        confirmed = (each for each in self._extractors if each.server is server and not each.is_doubted)
        extractor = next(confirmed, None) or self._admit(server)
        if server.concurrency * settings.max_new_tokens * extractor.bytes_a_token > extractor.room:
            console.note(f"{extractor.cramped} A lower --max-new-tokens lets more replies run at once.")
        return _StateCompleter(extractor, settings.max_new_tokens, settings.sampling, self.settings.seed)

    def _share_of_memory(self, tokens: int) -> float:
        return max((tokens * each.bytes_a_token / each.room for each in self._extractors), default=0.0)

    def _with_states(self, reply: Reply, prompt_tokens: int, choice: Choice) -> Reply:
        """An end token's row repeats the one before. It teaches only what follows the end, which no engine
        drafts, and a store shares no sample's last row with another."""
        tokens = prompt_tokens + len(reply.token_ids)
        if not self.reply_states or len(states := choice["states"]) < tokens - reply.finished:
            return reply
        rows = np.minimum(np.arange(tokens), len(states) - 1)
        return dataclasses.replace(reply, states=states[rows[:, None], [*range(len(self.boundaries)), -1]])


def require_no_min_p(settings: GenerationSettings, cause: str) -> None:
    if settings.sampling.min_p:
        raise UserError(
            f"vLLM cannot sample with a min-p of {settings.sampling.min_p:g} and {cause}. Leave that out, or "
            "give --min-p 0."
        )


class _Extractor:
    """A server that has shown, on the probe prompt, that its states reach this host in the right shape.

    After a failed request or a silence it may be another server, so it must show the same states again
    before any more are passed on.
    """

    def __init__(self, backend: Backend, server: Server) -> None:
        self._backend, self.server, self._boundaries = backend, server, backend.boundaries
        config = backend.config
        self._shape = (len(tapped_boundaries(config, self._boundaries)), config.layer.hidden_size)
        self._connector = HiddenStatesConnector(server)
        self._heard = self._doubted = self._confirmed = time.monotonic()
        self._confirming = threading.Lock()
        try:
            require_states(server)
            example = server.retry(self._probe_example)
        except ServerError as error:
            self.close()
            raise self._with_command(str(error), type(error)) from None
        self._confirmed = time.monotonic()
        self.probe = probe_record(example)
        self.bytes_a_token = self._shape[0] * example.last_state[0].nbytes
        # The bytes of states that may be in flight: first as the server's files, then as our arrays.
        folder, memory = str(self._connector.folder), psutil.virtual_memory().total
        self.room = max(min(_SHARE_OF_MEMORY * memory, _SHARE_OF_FOLDER * shutil.disk_usage(folder).free), 1)
        self.cramped = (
            f"This host limits the server: its memory and {folder} have room for only "
            f"{console.format_bytes(self.room)} of states in flight."
        )

    @property
    def is_doubted(self) -> bool:
        return self._doubted > self._confirmed

    def close(self) -> None:
        self._connector.close()

    def example(self, sample: Sample) -> Example:
        if (context := self.server.shared_context) and (tokens := len(sample.token_ids)) >= context:
            raise BadSample(f"its {tokens:,} tokens fill the shortest server's context of {context:,}")
        example = self.server.retry(lambda: self._read(sample), self._probe_example)
        self.confirm()
        return example

    def attempt(self, prompt: list[int], **fields: Any) -> tuple[Choice, np.ndarray]:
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
                self._probe_again()

    def _probe_again(self) -> None:
        asked, example = self.server.retry(lambda: (time.monotonic(), self._probe_example()))
        if difference := probe_difference(self.probe, probe_record(example), self._boundaries):
            raise self._with_command(
                f"The server at {self.server.address} no longer gives the states that it gave at the start: "
                f"{difference}. It was restarted with other layers or another model."
            )
        self._confirmed = asked

    def _with_command(self, message: str, kind: type[ServerError] = ServerError) -> ServerError:
        message = f"{message} The server must be started like this:"
        return kind(self._backend.with_states_command(message))

    def _probe_example(self) -> Example:
        try:
            return self._read(probe_sample(self._backend.config))
        except BadSample as refusal:
            raise ServerError(f"{self.server.address} refuses even a few token ids: {refusal}.") from None

    def _read(self, sample: Sample) -> Example:
        _, states = self.attempt(sample.token_ids.tolist(), max_tokens=1)
        return Example(sample.token_ids, sample.loss_mask, states[:, : len(self._boundaries)], states[:, -1])

    def _complete(self, prompt: list[int], fields: dict[str, Any]) -> tuple[Choice, np.ndarray]:
        fields = fields | {"return_token_ids": True}
        if fields["max_tokens"] > 1:
            fields["kv_transfer_params"] = {"include_output_tokens": True}
        choice, tensors = self._connector.complete(prompt, fields, keep=True)
        if not tensors:
            raise ServerError(f"The server at {self.server.address} does not extract hidden states.")
        token_ids, states = tensors
        # The last token that it writes is never read.
        read = prompt + written[:-1] if isinstance(written := choice.get("token_ids"), list) else prompt
        if states.shape[1:] != self._shape or states.dtype not in _STATE_TYPES:
            raise ServerError(
                f"The server at {self.server.address} gives {states.dtype} states of shape "
                f"{list(states.shape[1:])} a token. The target and boundaries need {list(self._shape)}."
            )
        if len(states) == len(prompt) < len(read):
            raise ServerError(
                f"The server at {self.server.address} gives no states for the tokens that it writes. Use a "
                "newer vLLM, or leave out --one-pass."
            )
        if len(states) != len(read):
            cause = f"wrote {len(states)} rows of states for {len(read)} tokens"
            raise Failure(
                f"{cause}, {_SHORT_STATES}" if len(states) < len(read) else cause, sample_suspected=True
            )
        if token_ids.tolist() != read:
            raise Failure("wrote the states of other token ids than were sent", sample_suspected=True)
        return choice, states


class _StateCompleter(Completer):
    """Its choices have `states` too: a row for each token of the prompt and the reply, but an end token."""

    def __init__(self, extractor: _Extractor, *arguments: Any) -> None:
        super().__init__(extractor.server, *arguments)
        self._extractor = extractor

    def __call__(self, *arguments: Any, **options: Any) -> Choice:
        choice = super().__call__(*arguments, **options)
        self._extractor.confirm()
        return choice

    def _complete(self, prompt: list[int], fields: dict[str, Any]) -> Choice:
        """A token gets its row only when the next one is written. So one more is asked for, and dropped."""
        most = fields["max_tokens"]
        choice, states = self._extractor.attempt(prompt, **fields | {"max_tokens": most + 1})
        if isinstance(written := choice.get("token_ids"), list) and len(written) > most:
            choice = {"token_ids": written[:most], "finish_reason": "length"}
        return choice | {"states": states}
