"""Features that are made as rows need them, for training with no store."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from jaxdraft.backends.base import Source, open_source, other_states, require_prepared_for, source_info, unfit
from jaxdraft.backends.checks import probe_difference
from jaxdraft.backends.client import Server
from jaxdraft.data.dataset import Example, Sample, SampleIndex, readable_samples
from jaxdraft.data.fingerprint import Counts
from jaxdraft.data.views import Joined
from jaxdraft.devices.kernels import Choice
from jaxdraft.errors import BadSample
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.storage.prepared import Prepared, open_prepared

_SHARE_OF_MEMORY = 1 / 8  # of the host's, for samples that are longer than a row


def live_features(
    folders: Path | str | Sequence[Path],
    target_config: TargetConfig,
    boundaries: tuple[int, ...] | None = None,
    server: Server | None = None,
    dtype: str = "auto",
    row_length: int | None = None,
    control: str | None = None,
    attention: Choice = "auto",
) -> "LiveFeatures":
    """The prepared data in `folders`, with states from the server or else the built-in target.

    States are rounded as a store of the default type rounds them, so both train alike. Samples longer than
    `row_length` are kept for their other pieces. `control` is that of the features that a run began with.
    """
    parts = [open_prepared(folder) for folder in ([folders] if isinstance(folders, Path | str) else folders)]
    for part in parts:
        require_prepared_for(target_config, part)
    prepared = Joined(parts) if len(parts) > 1 else parts[0]
    boundaries = target_config.boundaries(boundaries)
    source = open_source(target_config, boundaries, server, dtype, attention)
    if control and (difference := probe_difference(control, source.control, boundaries)):
        raise other_states("the run", difference, target_config, boundaries, server is not None)
    return LiveFeatures(prepared, target_config, boundaries, source, row_length)


class _Recent:
    """The examples that were used last, within a budget of bytes."""

    def __init__(self, budget: float) -> None:
        self._budget, self._bytes = budget, 0
        self._examples: dict[int, Example] = {}
        self._turns: dict[int, threading.Lock] = {}
        self._guard = threading.Lock()

    def turn(self, number: int) -> threading.Lock:
        """Held while a sample is computed, so that another reader waits for it and does not ask again."""
        return self._turns.setdefault(number, threading.Lock())

    def get(self, number: int) -> Example | None:
        with self._guard:
            if example := self._examples.pop(number, None):
                self._examples[number] = example
            return example

    def put(self, number: int, example: Example) -> None:
        with self._guard:
            if _size(example) <= self._budget:
                self._examples[number] = example
                self._bytes += _size(example)
            while self._bytes > self._budget:
                self._bytes -= _size(self._examples.pop(next(iter(self._examples))))


def _size(example: Example) -> int:
    return example.aux_states.nbytes + example.last_state.nbytes


class LiveFeatures:
    def __init__(
        self,
        samples: Prepared | Joined,
        config: TargetConfig,
        boundaries: tuple[int, ...],
        source: Source,
        row_length: int | None,
    ) -> None:
        self._samples, self._config, self._source = samples, config, source
        self._row_length = row_length
        self._recent = _Recent(_SHARE_OF_MEMORY * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        self.info = source_info(config, boundaries)

    @property
    def control(self) -> str:
        return self._source.control

    @property
    def fingerprint(self) -> str:
        return self._samples.fingerprint

    def token_counts(self) -> Counts:
        return self._samples.token_counts()

    @property
    def index(self) -> SampleIndex:
        return self._samples.index

    def sample(self, number: int) -> Sample:
        return self._samples.sample(number)

    def samples(self, numbers: Iterable[int]) -> Iterable[tuple[int, Sample]]:
        return readable_samples(self, numbers)

    def place(self, number: int) -> str:
        return self._samples.place(number)

    def read(self, stretches: Sequence[tuple[int, int, int]]) -> list[Example | BadSample]:
        found: dict[tuple[int, int, int], Example | BadSample] = {}
        for number, whole in self._examples({number for number, _, _ in stretches}):
            for stretch in stretches:
                if stretch[0] == number:
                    found[stretch] = whole if isinstance(whole, BadSample) else self._cut(whole, *stretch[1:])
        return [found[stretch] for stretch in stretches]

    def _examples(self, numbers: set[int]) -> Iterator[tuple[int, Example | BadSample]]:
        # A row of n positions holds n + 1 tokens.
        long = {n for n in numbers if self._row_length and self.index.lengths[n] > self._row_length + 1}
        with ExitStack() as turns:
            kept = {}
            for number in sorted(long):  # In one order, so that no two readers wait for each other.
                turns.enter_context(self._recent.turn(number))
                if example := self._recent.get(number):
                    kept[number] = example
            yield from kept.items()
            for number, made in self._compute(numbers - kept.keys()):
                if number in long and isinstance(made, Example):
                    # A copy, since the built-in target's states are part of a larger array.
                    self._recent.put(number, made := self._cut(made, 0, len(made.token_ids)))
                yield number, made

    def _compute(self, numbers: set[int]) -> Iterator[tuple[int, Example | BadSample]]:
        # A stretch's states depend on all that precedes it, so samples go through the target whole.
        readable = []
        for number in sorted(numbers):
            sample = self.sample(number)
            if fault := unfit(sample, self._config):
                yield number, fault
            else:
                readable.append((number, sample))
        for number, example in self._source.examples(readable):
            try:
                yield number, example if isinstance(example, BadSample) else example.check()
            except BadSample as fault:
                yield number, fault

    def _cut(self, example: Example, start: int, stop: int) -> Example:
        rows, dtype = slice(start, stop), self.info.dtype
        aux_states, last_state = (np.array(s[rows], dtype) for s in (example.aux_states, example.last_state))
        return Example(example.token_ids[rows], example.loss_mask[rows], aux_states, last_state)
