"""Features that are made as rows need them, for training with no store."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import psutil
from cachetools import LRUCache

from jaxdraft.backends.base import Backend, require_prepared_for, unfit
from jaxdraft.data.dataset import Example, Spans
from jaxdraft.data.views import Concat, FeatureView
from jaxdraft.errors import BadSample
from jaxdraft.storage.prepared import Prepared

_SHARE_OF_MEMORY = 1 / 8  # of the host's, for samples that are longer than a row


class LiveFeatures(FeatureView):
    """The prepared data in `parts`, with the backend's states.

    States are rounded as a store of the default type rounds them, so both train alike. Samples longer than
    `row_length` are cached for their other segments. `probe` is the record that the run began with.
    """

    def __init__(
        self,
        parts: Sequence[Prepared],
        backend: Backend,
        row_length: int | None = None,
        probe: str | None = None,
    ) -> None:
        for part in parts:
            require_prepared_for(backend.config, part)
        super().__init__(Concat.of(parts), replace(backend.info, head=backend.measured_head()))
        self._backend, self._row_length = backend, row_length
        self.live_probe = backend.require_probe(probe, "the run")
        self._recent = LRUCache[int, Example](_SHARE_OF_MEMORY * psutil.virtual_memory().total, _size)
        self._recent_lock = threading.Lock()
        # One is held while its sample is computed, so that another reader waits and does not ask again.
        self._sample_locks: dict[int, threading.Lock] = {}

    def read(self, spans: Spans) -> list[Example | BadSample]:
        found: dict[tuple[int, int, int], Example | BadSample] = {}
        for number, whole in self._examples({number for number, _, _ in spans}):
            for span in spans:
                if span[0] == number:
                    found[span] = whole if isinstance(whole, BadSample) else self._cut(whole, *span[1:])
        return [found[span] for span in spans]

    def _examples(self, numbers: set[int]) -> Iterator[tuple[int, Example | BadSample]]:
        # A row of n positions holds n + 1 tokens.
        long = {n for n in numbers if self._row_length and self.index.lengths[n] > self._row_length + 1}
        with ExitStack() as locks:
            kept = {}
            for number in sorted(long):  # In one order, so that no two readers wait for each other.
                locks.enter_context(self._sample_locks.setdefault(number, threading.Lock()))
                with self._recent_lock, suppress(KeyError):
                    kept[number] = self._recent[number]
            yield from kept.items()
            for number, made in self._compute(numbers - kept.keys()):
                if number in long and isinstance(made, Example):
                    # A copy, since the built-in target's states are part of a larger array.
                    made = self._cut(made, 0, len(made.token_ids))
                    with self._recent_lock, suppress(ValueError):  # It may be larger than the whole cache.
                        self._recent[number] = made
                yield number, made

    def _compute(self, numbers: set[int]) -> Iterator[tuple[int, Example | BadSample]]:
        # A span's states depend on all that precedes it, so samples go through the target whole.
        readable = []
        for number in sorted(numbers):
            sample = self.sample(number)
            if fault := unfit(sample, self._backend.config):
                yield number, fault
            else:
                readable.append((number, sample))
        for number, example in self._backend.hidden_states(readable):
            try:
                yield number, example if isinstance(example, BadSample) else example.check()
            except BadSample as fault:
                yield number, fault

    def _cut(self, example: Example, start: int, stop: int) -> Example:
        rows, dtype = slice(start, stop), self.info.dtype
        aux_states, last_state = (np.array(s[rows], dtype) for s in (example.aux_states, example.last_state))
        return Example(example.token_ids[rows], example.loss_mask[rows], aux_states, last_state)


def _size(example: Example) -> int:
    return example.aux_states.nbytes + example.last_state.nbytes
