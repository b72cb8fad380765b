"""Prepared data of random tokens, with no tokenizer."""

import numpy as np

from jaxdraft.data.dataset import Sample
from jaxdraft.storage.prepared import PREPARED, Outcome, write_shard
from jaxdraft.storage.tensor_files import shard_path


def random_samples(count, seed=0, vocab_size=160, lengths=(6, 40)):
    random = np.random.default_rng(seed)
    sizes = random.integers(*lengths, count)
    return [Sample(random.integers(3, vocab_size, n).astype(np.int32), np.arange(n) >= n // 3) for n in sizes]


def write_prepared(folder, target, samples):
    """Sample i has the place "line i+1"."""
    write_shard(
        shard_path(folder, 0), [Outcome(f"line {n}", [sample]) for n, sample in enumerate(samples, 1)]
    )
    counts = {"tokens": sum(len(sample.token_ids) for sample in samples)}
    PREPARED.write(folder, {"target": str(target), "complete": True, "shards": 1, "counts": counts})
    return folder
