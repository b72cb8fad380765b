"""What samples will take in a feature store, found from their tokens."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from jaxdraft.data.example import FeatureInfo, Sample, SampleSet, readable_samples
from jaxdraft.data.store.beginnings import Beginnings, Place
from jaxdraft.data.store.features import Storage, store_bytes
from jaxdraft.data.store.shards import digest

_NO_SHARD = -1


class Size(NamedTuple):
    samples: int  # that must be extracted; equal ones count once
    tokens: int  # theirs
    shared_tokens: int  # those of them whose states another sample holds
    bytes: int


def size_in_store(
    info: FeatureInfo,
    samples: SampleSet,
    storage: Storage,
    own_last: bool = True,
    numbers: Iterable[int] | None = None,
    stored: Beginnings | None = None,
) -> Size:
    return deque(running_sizes(info, samples, storage, own_last, numbers, stored), 1)[0]


def running_sizes(
    info: FeatureInfo,
    samples: SampleSet,
    storage: Storage,
    own_last: bool = True,
    numbers: Iterable[int] | None = None,
    stored: Beginnings | None = None,
) -> Iterator[Size]:
    """As `store_bytes`, with each shared beginning counted once: of no sample, and then after each.

    `own_last` is false if the last state is an auxiliary one. What is `stored` already takes no more room.
    """

    @lru_cache(64)
    def sample_at(place: Place) -> Sample:
        return stored.sample_at(place) if stored and place[0] != _NO_SHARD else samples.sample(place[1])

    beginnings = stored.trial(sample_at) if stored else Beginnings(sample_at)
    numbers = range(len(samples.index.lengths)) if numbers is None else numbers
    count = tokens = shared_tokens = last_states = 0
    yield Size(0, 0, 0, 0)
    for number, sample in readable_samples(samples, numbers):
        if (key := digest(sample)) not in beginnings.places:
            beginnings.add(key, place := (_NO_SHARD, int(number)), sample, own_last)
            aux, last = beginnings.borrowed(place)
            count, tokens, shared_tokens = count + 1, tokens + len(sample.token_ids), shared_tokens + aux
            last_states += int(sample.loss_mask.sum()) - last if own_last else 0
        size = store_bytes(info, tokens, last_states, storage, shared_tokens, count)
        yield Size(count, tokens, shared_tokens, size)
