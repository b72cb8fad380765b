"""Tells samples by their content, wherever they are kept and however they are numbered."""

from typing import cast

import numpy as np
from jaxtyping import Bool, UInt64

from jaxdraft import console
from jaxdraft.data.cache import Kept
from jaxdraft.data.counts import Counted
from jaxdraft.data.example import SampleSet
from jaxdraft.data.sources import stored_digests
from jaxdraft.data.store.shards import digest

Keys = UInt64[np.ndarray, "samples"]
UNREADABLE = 0


def sample_keys(samples: SampleSet) -> Keys:
    """Equal for samples with the same tokens and mask."""
    if (digests := stored_digests(samples)) is not None:
        return digests.view(">u8")[:, 0].astype(np.uint64)
    counted, total = cast(Counted, samples), len(samples.index.lengths)
    kept = Kept("keys", fingerprint := counted.fingerprint, fingerprint, "the list of the samples")
    if tables := kept.read():
        return tables["keys"].view(np.uint64)
    keys = np.full(total, UNREADABLE, np.uint64)
    with console.progress("Listing the samples", total) as advance:
        for number, sample in counted.samples(range(total)):
            keys[number] = int.from_bytes(digest(sample)[:8])
            advance()
    if UNREADABLE not in keys:
        kept.write({"keys": keys.view(np.int64)})
    return keys


def first_copies(keys: Keys, among: Bool[np.ndarray, "samples"]) -> Bool[np.ndarray, "samples"]:
    numbers = np.flatnonzero(among)
    return np.bincount(numbers[np.unique(keys[numbers], return_index=True)[1]], minlength=len(keys)) > 0
