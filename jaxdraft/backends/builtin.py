"""The built-in target as a backend: it runs in this process, on one device."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from jaxtyping import Array

from jaxdraft import console
from jaxdraft.backends.base import Backend, BackendSettings, OnRefusal
from jaxdraft.backends.routes import other_routes
from jaxdraft.config.commands import PrepareSettings
from jaxdraft.config.target import GenerationSettings
from jaxdraft.data.dataset import Example, Sample, require_known_ids
from jaxdraft.decode.generation import Reply, generate
from jaxdraft.decode.prefill import Packed, in_rows, prefill
from jaxdraft.errors import UserError
from jaxdraft.models.target import NotBuiltIn, Target, load_target, require_built_in
from jaxdraft.sharding import compute_dtype
from jaxdraft.text.chat import Chat
from jaxdraft.text.prepare import Prompts


class BuiltinBackend(Backend):
    has_states_at_hand = True

    @staticmethod
    def is_chosen(settings: BackendSettings) -> bool:
        return True

    def generate(
        self, settings: GenerationSettings, chat: Chat, prompts: Prompts, on_refusal: OnRefusal
    ) -> Iterator[Reply]:
        return generate(
            self._target.stopping_at(chat.end_token_ids),
            prompts,
            max_new_tokens=settings.max_new_tokens,
            slots=settings.generation_slots,
            sampling=settings.sampling,
            seed=self.settings.seed,
            boundaries=(*self.boundaries, self.config.num_layers) if self.reply_states else (),
        )

    def hidden_states(self, samples: Iterable[tuple[int, Sample]]) -> Iterator[tuple[int, Example]]:
        numbered, again = itertools.tee(samples)
        examples = compute_examples(self._target, (sample for _, sample in again), self.boundaries)
        return zip((number for number, _ in numbered), examples, strict=True)

    def require_runnable(self) -> None:
        with self._offering_routes():
            require_built_in(self.settings.target)

    def jax_target(self) -> Target:
        return self._target

    @cached_property
    def _target(self) -> Target:
        settings = self.settings
        try:
            with self._offering_routes():
                target = load_target(settings.target, compute_dtype(settings.dtype), settings.attention)
        except UserError as error:
            if isinstance(settings, PrepareSettings) and not settings.regenerate and self._writes_replies:
                why = (
                    "The target is needed because a conversation ends without a reply; "
                    "--missing-replies drop leaves such turns out."
                )
                raise UserError(console.Lines(console.message_of(error), why)) from None
            raise
        if self._writes_replies:
            console.note(
                "The built-in target writes the replies, on one device. For a long job vLLM is several times "
                "faster: see `run --server-command`."
            )
        self.callback(delattr, self, "_target")  # Training needs the device's memory.
        return target

    @property
    def _writes_replies(self) -> bool:
        return self.reply_states or not self.boundaries

    @contextmanager
    def _offering_routes(self) -> Iterator[None]:
        try:
            yield
        except NotBuiltIn as reason:
            routes = other_routes(self.settings, self.config, self.boundaries)
            raise UserError(console.Lines(console.message_of(reason), *routes)) from None


def compute_examples(
    target: Target, samples: Iterable[Sample], boundaries: Sequence[int]
) -> Iterator[Example]:
    """Adds the states at the auxiliary `boundaries`, and the last state before the final norm.

    Examples come in the samples' order. Calls share no state, so several threads may use one target.
    """

    def start(row: list[Sample]) -> Iterator[Example]:
        for sample in row:
            require_known_ids(sample.token_ids, target.config.vocab_size, lambda: "A sample")
        packed = Packed.of([sample.token_ids for sample in row])
        states = prefill(target, packed.aligned(), (*boundaries, target.config.num_layers))
        states.copy_to_host_async()
        return _examples(row, packed, states)

    # The device works on a row while the caller stores the one before.
    before: Iterable[Example] = ()
    for started in map(start, in_rows(samples, lambda sample: len(sample.token_ids))):
        yield from before
        before = started
    yield from before


def _examples(row: list[Sample], packed: Packed, on_device: Array) -> Iterator[Example]:
    states = np.asarray(on_device)
    for number, sample in enumerate(row):
        tokens = packed.tokens_of(number)
        yield Example(sample.token_ids, sample.loss_mask, states[tokens, :-1], states[tokens, -1])
