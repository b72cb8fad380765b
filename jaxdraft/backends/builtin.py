"""Features from the built-in target."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Array

from jaxdraft.backends.checks import probe_record, probe_sample
from jaxdraft.data.dataset import Example, Sample, require_known_ids
from jaxdraft.decode.prefill import Packed, in_rows, prefill
from jaxdraft.models.target import Target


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


def probe_of(target: Target, boundaries: Sequence[int]) -> str:
    (example,) = compute_examples(target, [probe_sample(target.config)], boundaries)
    return probe_record(example)


def _examples(row: list[Sample], packed: Packed, on_device: Array) -> Iterator[Example]:
    states = np.asarray(on_device)
    for number, sample in enumerate(row):
        tokens = packed.tokens_of(number)
        yield Example(sample.token_ids, sample.loss_mask, states[tokens, :-1], states[tokens, -1])
