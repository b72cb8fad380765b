"""Which samples share a prefix. The target is causal, so they have the same states there.

A sample has two kinds of rows: auxiliary states, one a token, and last states, one a supervised token. Of
each kind it shares the longest prefix that earlier samples hold, in whole blocks. A shard records only how
many rows are shared. The parents follow from the tokens, so any sample can replace one that is lost.

Memory holds one hash for each sample and kind: that of its rows up to the first block that was new. The
deepest such hash among a new sample's names the best parent, whose tokens are then read and compared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxdraft.data.dataset import KINDS, LAST, SHARED_BLOCK, Sample

Place = tuple[int, int]  # shard and slot


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Link:
    """A sample's rows of one kind: its own from `first` on, and before that its parent's."""

    place: Place
    first: int
    parent: "Link | None"
    parts: int


@dataclass(frozen=True, slots=True)
class _Claim:
    key: bytes
    place: Place
    own_last: bool
    shared_rows: Sequence[int] | None


@dataclass
class PrefixIndex:
    """A sample is *whole* once its shared rows are here. Parents are whole, so there is no cycle."""

    sample_at: Callable[[Place], Sample]
    # Only stores of version 2 do: a server that generates gives no states for the token that it ends with.
    shares_last_token: bool = False
    places: dict[bytes, Place] = field(default_factory=dict)  # of the whole samples, by their digest
    links: dict[Place, tuple[Link, ...]] = field(default_factory=dict)  # theirs too, one for each kind
    _holders: tuple[dict[int, Link], ...] = field(default_factory=lambda: ({}, {}))
    # By the hash of the prefix that they lack.
    _waiting: tuple[dict[int, list[_Claim]], ...] = field(default_factory=lambda: ({}, {}))

    def add(
        self,
        key: bytes,
        place: Place,
        sample: Sample,
        own_last: bool,
        shared_rows: Sequence[int] | None = None,
    ) -> None:
        """Without `shared_rows`, the rows of each kind that a stored sample lacks, it shares all it can.

        `own_last` is false if its last state is an auxiliary one.
        """
        woken = self._link(_Claim(key, place, own_last, shared_rows), sample)
        while woken:
            claim = woken.pop()
            woken += self._link(claim, self.sample_at(claim.place))

    def shared_rows(self, place: Place) -> list[int]:
        return [link.first for link in self.links[place]]

    def stranded(self) -> set[bytes]:
        """The stored samples whose prefix is lost."""
        keys = {claim.key for waiting in self._waiting for claims in waiting.values() for claim in claims}
        return keys - self.places.keys()

    def trial(self, sample_at: Callable[[Place], Sample]) -> "PrefixIndex":
        """A copy, to see what further samples would take."""
        holders = tuple(map(dict, self._holders))
        waiting = tuple({key: list(claims) for key, claims in each.items()} for each in self._waiting)
        return PrefixIndex(sample_at, self.shares_last_token, dict(self.places), {}, holders, waiting)

    def _link(self, claim: _Claim, sample: Sample) -> list[_Claim]:
        """Returns the samples that waited for this one's rows."""
        sample = self._shareable(sample)
        hashes, links, shares = _hashes(sample, claim.own_last), [], []
        for kind in KINDS:
            parent, shared = self._best_parent(kind, sample, hashes[kind])
            first = shared if claim.shared_rows is None else claim.shared_rows[kind]
            if first > shared:
                self._waiting[kind].setdefault(hashes[kind][first // SHARED_BLOCK - 1], []).append(claim)
                return []
            while parent and parent.first >= first:
                parent = parent.parent
            links.append(Link(claim.place, first, parent, parent.parts + 1 if parent else 1))
            shares.append(shared)
        self.places.setdefault(claim.key, claim.place)
        self.links[claim.place], woken = tuple(links), []
        for kind, waiting in enumerate(self._waiting):
            if new := hashes[kind][shares[kind] // SHARED_BLOCK :]:
                self._holders[kind].setdefault(new[0], links[kind])
            if waiting:
                woken += [each for key in new for each in waiting.pop(key, ())]
        return woken

    def _shareable(self, sample: Sample) -> Sample:
        return sample if self.shares_last_token else Sample(sample.token_ids[:-1], sample.loss_mask[:-1])

    def _best_parent(self, kind: int, sample: Sample, hashes: list[int]) -> tuple[Link | None, int]:
        """With the number of rows that it can share."""
        parent = next(filter(None, map(self._holders[kind].get, reversed(hashes))), None)
        if parent is None:
            return None, 0
        other = self._shareable(self.sample_at(parent.place))
        rows = _common_length(sample.token_ids, other.token_ids)
        if kind == LAST:
            rows = int(
                np.count_nonzero(sample.loss_mask[: _common_length(sample.loss_mask[:rows], other.loss_mask)])
            )
        return parent, rows - rows % SHARED_BLOCK


def _common_length(some: np.ndarray, others: np.ndarray) -> int:
    """Of their common prefix."""
    length = min(len(some), len(others))
    return int(np.append(some[:length] != others[:length], True).argmax())


def _hashes(sample: Sample, own_last: bool) -> tuple[list[int], list[int]]:
    """For each kind, a hash of the prefix that ends with each whole block. None is ever stored."""
    words = np.arange(1, len(sample.token_ids) + 1, dtype=np.uint64) << np.uint64(32)
    words += sample.token_ids.astype(np.uint64)
    for odd in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        words *= np.uint64(odd)
        words ^= words >> np.uint64(29)
    aux = words.cumsum()
    last = aux[np.asarray(sample.loss_mask, bool) & own_last].cumsum()
    ends = slice(SHARED_BLOCK - 1, None, SHARED_BLOCK)
    return aux[ends].tolist(), last[ends].tolist()
