"""`Dataset` and `FeatureDataset`, the records that they give, and the count of their bad samples.

A `BadSample` is raised by a call about one sample. A call about many gives it in that sample's position.
"""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from jaxdraft import console
from jaxdraft.config.target import HeadConfig
from jaxdraft.data.codecs import BFLOAT16, CODECS, Codec
from jaxdraft.errors import BadSample, UserError

# A store shares a prefix in whole blocks of so many rows, so only a span's ends have shorter parts.
SHARED_BLOCK = 8
# The kinds of rows: auxiliary states, one a token, and last states, one a supervised token.
AUX, LAST = KINDS = 0, 1
_LISTED_SKIPS = 20
_LARGEST_VOCABULARY = 1 << 22

Spans = Sequence[tuple[int, int, int]]  # (sample, start, stop)
Counts = Int[np.ndarray, "ids"]
Keys = UInt64[np.ndarray, "samples"]


@dataclass(frozen=True)
class Sample:
    """A conversation as the target saw it. The mask marks the tokens that the target wrote."""

    token_ids: Int[np.ndarray, "tokens"]
    loss_mask: Bool[np.ndarray, "tokens"]


@dataclass(frozen=True)
class Example(Sample):
    """A sample, or a span of one, with the target's states at each token. Nothing is shifted.

    `last_state` means something only where the mask is set.
    """

    aux_states: Float[np.ndarray, "tokens boundaries hidden"]
    last_state: Float[np.ndarray, "tokens hidden"]

    def check(self) -> "Example":
        """Raises `BadSample` unless the four arrays agree in length and every state is finite."""
        tokens = len(self.token_ids)
        for name in ("loss_mask", "aux_states", "last_state"):
            if (rows := len(getattr(self, name))) != tokens:
                raise BadSample(f"it has {tokens} token ids but {rows} rows of {name}")
        if not (_all_finite(self.aux_states) and _all_finite(self.last_state)):
            raise BadSample("its hidden states hold NaN or infinity")
        return self


class Part(NamedTuple):
    """Rows of states that lie together in a store."""

    kind: int
    arrays: tuple[np.ndarray, ...]  # as its codec made them

    def select(self, rows: slice | np.ndarray, boundaries: int | slice | list[int]) -> "Part":
        return Part(self.kind, tuple(array[rows, boundaries] for array in self.arrays))


@dataclass(frozen=True)
class CodedExample(Sample):
    """An example as a store has it: in parts, and coded, for a device to decode."""

    # In order within each kind. Each is read when it is reached, since a mapped one holds a file open.
    parts: Iterator[Part]


@dataclass(frozen=True)
class SampleIndex:
    """All that planning needs to know of a dataset: each sample's length and supervised spans."""

    lengths: Int[np.ndarray, "samples"]
    spans: Int[np.ndarray, "spans 3"]  # (sample, start, stop), in ascending order

    @classmethod
    def from_masks(cls, masks: Iterable[Bool[np.ndarray, "tokens"]]) -> "SampleIndex":
        lengths, spans = [], [np.zeros((0, 3), np.int64)]
        for sample, mask in enumerate(masks):
            lengths.append(len(mask))
            spans.append(np.insert(supervised_spans(mask), 0, sample, axis=1))
        return cls(np.array(lengths, np.int64), np.concatenate(spans))

    @property
    def supervised_tokens(self) -> int:
        return int(np.diff(self.spans[:, 1:]).sum())

    def select(self, numbers: Int[np.ndarray, "chosen"]) -> "SampleIndex":
        """`numbers` ascend."""
        spans = self.spans[np.isin(self.spans[:, 0], numbers)]
        spans[:, 0] = numbers.searchsorted(spans[:, 0])
        return SampleIndex(self.lengths[numbers], spans)


@dataclass(frozen=True)
class FeatureInfo:
    """Where a set of features came from. What a dump does not record is None."""

    target: str | None
    boundaries: tuple[int, ...] | None  # of the auxiliary states
    num_boundaries: int
    hidden_size: int
    last_state_normed: bool  # whether the target's final norm is already applied
    dtype: np.dtype  # of the states that `read` returns
    coding: Codec | None = None  # of a store, whose `read_coded` gives the states as they lie in it
    target_fingerprint: str = field(default="", compare=False)
    control: str | None = field(default=None, compare=False)  # the record of the probe prompt's states
    head: HeadConfig | None = field(default=None, compare=False)  # the target's, if it was measured

    @property
    def codec(self) -> Codec:
        """How the states travel to a device."""
        return self.coding or CODECS[np.dtype(self.dtype).name]

    def reading(self, infos: Sequence["FeatureInfo"]) -> "FeatureInfo":
        """For `infos` read as one dataset. Only stores of one codec hand over their parts undecoded."""
        codings = {info.coding for info in infos}
        dtype = max((info.dtype for info in infos), key=lambda dtype: dtype.itemsize, default=self.dtype)
        head = next((info.head for info in infos if info.head), self.head)
        return replace(self, dtype=dtype, coding=codings.pop() if len(codings) == 1 else None, head=head)


class Dataset(ABC):
    """Numbered samples. A subclass gives `index` and `sample`, and overrides what it can do faster."""

    index: SampleIndex
    has_tokens = True  # False if only the lengths and masks mean anything

    def __len__(self) -> int:
        return len(self.index.lengths)

    @abstractmethod
    def sample(self, number: int) -> Sample: ...

    def place(self, number: int) -> str:
        """Where a user finds this sample, for messages."""
        return f"sample {number}"

    def samples(self, numbers: Iterable[int]) -> Iterator[tuple[int, Sample]]:
        """Those that can be read, with their numbers, in the order that is quickest."""
        return readable_samples(self, numbers)

    @cached_property
    def fingerprint(self) -> str:
        """Changes when any sample does."""
        digests = (digest(sample) for _, sample in self.samples(range(len(self))))
        return hashlib.sha256(b"".join(digests)).hexdigest()

    def token_counts(self) -> Counts:
        """How often each id is supervised, up to the largest id in the data. Empty if that is not known."""
        return np.zeros(0, np.int64)

    def known_keys(self) -> Keys | None:
        """The start of each sample's `digest`, if no sample has to be read for it."""
        return None

    @property
    def features(self) -> "FeatureDataset | None":
        """The dataset itself, if it has hidden states."""
        return None


class FeatureDataset(Dataset):
    """Samples with hidden states: a store, another trainer's dump, or a live target."""

    info: FeatureInfo
    is_partial = False  # whether the samples that have states may change during a run
    live_probe: str | None = None  # the probe prompt's states, from a target that makes the features now

    @abstractmethod
    def read(self, spans: Spans, /) -> Iterable[Example | BadSample]:
        """A call asks for one row's spans, so a live target can batch them. Several threads call at once."""

    def read_coded(self, spans: Spans) -> Iterator[CodedExample | BadSample]:
        """Like `read`, with the states in parts, as `info.codec` lays them out."""
        for example in self.read(spans):
            if isinstance(example, BadSample):
                yield example
                continue
            supervised = example.last_state.compress(example.loss_mask, axis=0)
            parts = Part(AUX, (example.aux_states,)), Part(LAST, (supervised,))
            yield CodedExample(example.token_ids, example.loss_mask, iter(parts))

    def at_hand(self, numbers: Int[np.ndarray, "asked"]) -> Bool[np.ndarray, "asked"]:
        """Whether each sample needs no more extraction."""
        return np.ones(len(numbers), bool)

    def parts_to_check(self) -> Sequence["FeatureDataset"]:
        """What to compare with the target: one for each input of a mix, and otherwise at most one."""
        return [self]

    @property
    def coding_error(self) -> float:
        """The largest `Codec.error` of any sample."""
        return self.info.codec.error

    @property
    def features(self) -> "FeatureDataset":
        return self


class Skips:
    """Lists bad samples as they turn up, and fails once they pass a share of the data.

    The share is of a whole job, which may have so many `others` beside these samples, some of them bad.
    """

    def __init__(self, max_share: float, others: int = 0, bad_others: int = 0) -> None:
        self.max_share, self._others, self._bad_others = max_share, others, bad_others
        self.reasons: dict[Any, str] = {}  # by the sample's number, or else its place
        self._places: dict[int | str, str] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.reasons)

    def add(self, place: str, reason: object, number: int | None = None) -> None:
        """Samples of two inputs can have one place, so give the `number` if there is one."""
        key = place if number is None else number
        with self._lock:
            if key in self.reasons:
                return
            self.reasons[key], self._places[key] = str(reason), place
            if len(self) <= _LISTED_SKIPS:
                console.warn(f"skipped {place}: {reason}")
            elif len(self) == _LISTED_SKIPS + 1:
                console.warn("further skipped samples are counted, not shown")

    @contextmanager
    def catching(self, place: str) -> Iterator[None]:
        try:
            yield
        except BadSample as reason:
            self.add(place, reason)

    def check(self, total: int) -> None:
        """Raises if the samples skipped so far are too many out of `total`."""
        with self._lock:
            bad, total = len(self) + self._bad_others, total + self._others
            if self.reasons and (bad > self.max_share * total or bad >= total):
                key, reason = next(iter(self.reasons.items()))
                advice = "Fix the data" + ("" if bad >= total else ", or raise --max-bad-share")
                raise UserError(
                    f"{bad:,} of {total:,} samples are unusable, and {self.max_share:.0%} may be. "
                    f"{'One' if self._bad_others else 'The first'} is {self._places.get(key, key)}: "
                    f"{reason}. {advice}."
                )

    def report(self, total: int) -> None:
        """Checks the share, and says how many were skipped in all."""
        self.check(total)
        if self.reasons:
            console.warn(f"skipped {len(self) + self._bad_others:,} of {total + self._others:,} samples")


class TokenCounter:
    """`Dataset.token_counts`, as the sparse table that stores and caches keep."""

    def __init__(self) -> None:
        self._counts = np.zeros(0, np.int64)
        self._possible = True

    def add(self, sample: Sample) -> None:
        size = int(sample.token_ids.max(initial=0)) + 1
        if size > _LARGEST_VOCABULARY or sample.token_ids.min(initial=0) < 0:
            self._possible = False  # A count by samples will name this one.
            return
        if size > len(self._counts):
            self._counts = np.pad(self._counts, (0, size - len(self._counts)))
        np.add.at(self._counts, sample.token_ids[np.asarray(sample.loss_mask, bool)], 1)

    def table(self) -> Int[np.ndarray, "seen 2"]:
        """Each supervised id with its count, and the largest id."""
        if not (self._possible and len(self._counts)):
            return np.zeros((0, 2), np.int64)
        ids = np.union1d(np.flatnonzero(self._counts), [len(self._counts) - 1])
        return np.stack([ids, self._counts[ids]], axis=1)


def counts_of(table: Int[np.ndarray, "seen 2"]) -> Counts:
    counts = np.zeros(table[:, 0].max(initial=-1) + 1, np.int64)
    counts[table[:, 0]] = table[:, 1]
    return counts


def supervised_spans(mask: Bool[np.ndarray, "tokens"]) -> Int[np.ndarray, "spans 2"]:
    """The start and stop of each span that the mask marks."""
    return np.flatnonzero(np.diff(np.asarray(mask, bool), prepend=False, append=False)).reshape(-1, 2)


def stray_id(token_ids: Int[np.ndarray, "tokens"], vocab_size: int) -> int | None:
    """The first id outside the vocabulary. JAX would read it from an embedding without a word."""
    return next(iter(token_ids[(token_ids < 0) | (token_ids >= vocab_size)].tolist()), None)


def require_known_ids(
    token_ids: Int[np.ndarray, "tokens"], vocab_size: int, place: Callable[[], str]
) -> None:
    """A stray id means not a bad sample but another tokenizer's data, whose other ids are wrong too."""
    if (stray := stray_id(token_ids, vocab_size)) is not None:
        raise UserError(
            f"{place()} has the token id {stray}, outside the target's vocabulary of {vocab_size:,}. "
            "Give the --target that the data was made for."
        )


def readable_samples(dataset: Dataset, numbers: Iterable[int]) -> Iterator[tuple[int, Sample]]:
    """In the order of `numbers`, which are taken one at a time."""
    for number in numbers:
        with suppress(BadSample):  # Whoever reads its features reports it.
            yield number, dataset.sample(number)


def digest(sample: Sample) -> bytes:
    """Equal for samples with the same tokens and mask."""
    content = np.asarray(sample.token_ids, "<i4").tobytes() + np.asarray(sample.loss_mask, bool).tobytes()
    return hashlib.blake2b(content, digest_size=16).digest()


def _all_finite(states: np.ndarray) -> bool:
    if states.dtype != BFLOAT16 or states.size == 0:
        return bool(np.isfinite(states).all())
    # NumPy has no fast bfloat16 loops. NaN and infinity are the largest bit patterns of each sign.
    return bool(states.view(np.int16).max() < 0x7F80 and states.view(np.uint16).max() < 0xFF80)
