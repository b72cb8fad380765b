"""Any model that transformers runs, as a backend. A worker runs it, in a Python that the user names."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxdraft import console, hub, timing
from jaxdraft.backends.base import Backend, BackendSettings, OnRefusal, probe_sample
from jaxdraft.backends.transformers.head import IN_A_BATCH, MOST_ERROR, measure_head, relative_error
from jaxdraft.backends.transformers.worker import Batcher, Row, Worker, WorkerError, as_array, find_python
from jaxdraft.config.commands import PlanSettings, RunSettings
from jaxdraft.config.fields import flag
from jaxdraft.config.target import GenerationSettings, HeadConfig
from jaxdraft.data.dataset import Example, Sample, require_known_ids
from jaxdraft.data.packing import seeded
from jaxdraft.decode.generation import Reply, stream_of
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.text.chat import Chat
from jaxdraft.text.prepare import Prompts

# In a batch of states and of replies, at first. The system kills a process that takes too much of the host.
_TOKENS_ON_A_CPU, _TOKENS_ON_GPUS = (2**10, 2**14), (2**14, 2**18)
_PADDING_OF_STATES, _PADDING_OF_PROMPTS = 1 / 16, 1 / 2
_SORTED_TOKENS = 2**20  # So many are read ahead, to find samples of like lengths.
_FIRST_STEPS = 256


class _Loaded(NamedTuple):
    worker: Worker
    head: HeadConfig
    most_error: float
    states: Batcher
    reply_tokens: int


@dataclass(eq=False, kw_only=True)
class _Request(Row):
    """Its `tokens` are the prompt, and then the reply so far."""

    prompt_length: int
    limit: int  # on the length of `tokens`
    stream: int
    finished: bool = False  # by an end token

    def __post_init__(self) -> None:
        self.extend([], [])

    @property
    def written(self) -> int:
        return len(self.tokens) - self.prompt_length

    def extend(self, token_ids: list[int], ends: list[int]) -> None:
        """A batch lasts as long as its longest reply, so replies are written in rounds, between which ended
        ones make room. Each round reads the tokens again, and doubles the reply to keep that cheap."""
        for token in token_ids[: self.limit - len(self.tokens)]:
            self.tokens.append(token)
            if token in ends:
                self.finished = True
                break
        room = 0 if self.finished else self.limit - len(self.tokens)
        self.steps = min(room, max(_FIRST_STEPS, self.written))

    def draws(self, seed: int, steps: int) -> list[float]:
        """From above 0 to 1. Each belongs to a position, so neither batches nor rounds change them."""
        return (1 - seeded(seed, self.stream).random_sample(self.written + steps)[self.written :]).tolist()


class TransformersBackend(Backend):
    needs_free_gpus = True
    has_states_at_hand = True  # One more pass is little beside the reply, and spares loading the model again.

    @staticmethod
    def is_chosen(settings: BackendSettings) -> bool:
        return bool(settings.target_python)

    def check(self, job: RunSettings | PlanSettings, target: TargetConfig) -> None:
        with closing(self._spawn()) as worker:
            worker.require_packages()

    def flags(self) -> list[str]:
        trust = [flag("trust_remote_code")] * self.settings.trust_remote_code
        return [flag("target_python"), find_python(str(self.settings.target_python)), *trust]

    def measured_head(self) -> HeadConfig:
        return self._loaded.head

    def hidden_states(self, samples: Iterable[tuple[int, Sample]]) -> Iterator[tuple[int, Example]]:
        loaded, boundaries = self._loaded, [*self.boundaries, self.config.num_layers]

        def submit(batch: list[Row]) -> Future:
            return loaded.worker.submit("states", rows=[row.tokens for row in batch], boundaries=boundaries)

        for rows in self._windows(samples):
            for batch, answer in loaded.states.answers(rows, submit):
                for row, padded in zip(batch, as_array(answer), strict=True):
                    (number, sample), states = row.key, padded[: len(row.tokens)]
                    yield number, Example(sample.token_ids, sample.loss_mask, states[:, :-1], states[:, -1])

    def generate(
        self, settings: GenerationSettings, chat: Chat, prompts: Prompts, on_refusal: OnRefusal
    ) -> Iterator[Reply]:
        ends = sorted({*self.config.eos_token_ids, *chat.end_token_ids})

        def submit(batch: list[_Request]) -> Future:
            steps = max(request.steps for request in batch)
            return self._loaded.worker.submit(
                "replies",
                rows=[request.tokens for request in batch],
                written=[request.written for request in batch],
                draws=[request.draws(self.settings.seed, steps) for request in batch],
                ends=ends,
                sampling=asdict(settings.sampling),
            )

        running, prompts = list[_Request](), iter(prompts)
        while True:
            for key, prompt in itertools.islice(prompts, settings.generation_slots - len(running)):
                running.append(self._request(key, prompt, settings.max_new_tokens))
            if not running:
                return
            yield from (Reply(r.key, np.zeros(0, np.int32), False) for r in running if not r.steps)
            for batch, answer in self._replies.answers([r for r in running if r.steps], submit):
                for request, token_ids in zip(batch, answer, strict=True):
                    request.extend(token_ids, ends)
                yield from self._completed([request for request in batch if not request.steps])
            running = [request for request in running if request.steps]

    def _request(self, key: int, prompt: list[int], max_new_tokens: int) -> _Request:
        """One that is empty, or fills the context, has no steps."""
        token_ids = np.asarray(prompt, np.int64)
        require_known_ids(token_ids, self.config.vocab_size, lambda: "A prompt")
        tokens, length = token_ids.tolist(), len(token_ids)
        fits = 0 < length < self.config.max_positions
        limit = min(length + max_new_tokens, self.config.max_positions) if fits else length
        return _Request(key, tokens, prompt_length=length, limit=limit, stream=stream_of(key, tokens))

    def _completed(self, requests: list[_Request]) -> Iterator[Reply]:
        replies = [
            Reply(r.key, np.array(r.tokens[r.prompt_length :], np.int32), r.finished) for r in requests
        ]
        if not self.reply_states:
            yield from replies
            return
        samples = (Sample(np.array(r.tokens, np.int32), np.ones(len(r.tokens), bool)) for r in requests)
        for number, example in self.hidden_states(enumerate(samples)):
            states = np.concatenate([example.aux_states, example.last_state[:, None]], axis=1)
            yield replace(replies[number], states=states)

    def _windows(self, samples: Iterable[tuple[int, Sample]]) -> Iterator[list[Row]]:
        rows, tokens = list[Row](), 0
        for number, sample in samples:
            require_known_ids(sample.token_ids, self.config.vocab_size, lambda: "A sample")
            rows.append(Row((number, sample), sample.token_ids.tolist()))
            if (tokens := tokens + len(sample.token_ids)) >= _SORTED_TOKENS:
                yield rows
                rows, tokens = [], 0
        yield rows

    def _spawn(self) -> Worker:
        return Worker(str(self.settings.target_python), self.settings.target_gpus)

    @cached_property
    def _loaded(self) -> _Loaded:
        target, settings, token_ids = self.config, self.settings, probe_sample(self.config).token_ids
        worker = self.enter_context(closing(self._spawn()))
        worker.require_packages()
        hub.tensor_names(target.name)  # The teacher needs safetensors.
        console.note(f"Loading {target.name} in {worker.python}.")
        with timing.stage("loading"):
            options = {"dtype": settings.dtype, "trust_remote_code": settings.trust_remote_code}
            try:
                devices = worker.submit("load", name=target.name, **options).result()
            except WorkerError as error:
                if settings.trust_remote_code or "trust_remote_code" not in str(error):
                    raise
                raise UserError(
                    f"{target.name} comes with its own code, and the transformers in {worker.python} has "
                    "none for it. Upgrade that, or read the code and give --trust-remote-code."
                ) from None
            sizes = {"num_layers": target.num_layers, "hidden_size": target.layer.hidden_size}
            sent = worker.submit("trace", token_ids=token_ids.tolist(), **sizes).result()
            trace = {name: as_array(array) for name, array in sent.items()}
            head = measure_head(target, token_ids, trace)
        dtype = trace["embeddings"].dtype.name
        console.note(f"It runs on {', '.join(devices)} in {dtype}, and the teacher reproduces its logits.")
        states, replies = _TOKENS_ON_A_CPU if devices == ["cpu"] else _TOKENS_ON_GPUS
        return _Loaded(worker, head, MOST_ERROR[dtype], Batcher(states, _PADDING_OF_STATES), replies)

    @cached_property
    def _replies(self) -> Batcher:
        loaded, token_ids = self._loaded, probe_sample(self.config).token_ids.tolist()
        alone, padded = map(as_array, loaded.worker.submit("alone_and_padded", token_ids=token_ids).result())
        if relative_error(padded, alone) <= IN_A_BATCH * loaded.most_error:
            return Batcher(loaded.reply_tokens, _PADDING_OF_PROMPTS)
        console.note("Padding changes this target's replies, so only prompts of one length share a batch.")
        return Batcher(loaded.reply_tokens, 0)
