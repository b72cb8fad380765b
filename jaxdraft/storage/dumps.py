"""Another trainer's dump as a dataset: indexed once, and then read where it lies."""

import hashlib
import marshal
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxdraft import console
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import (
    Counts,
    Example,
    FeatureDataset,
    FeatureInfo,
    Sample,
    SampleIndex,
    Skips,
    Spans,
    TokenCounter,
    counts_of,
)
from jaxdraft.errors import BadSample, DamagedFile, UserError
from jaxdraft.storage.layouts import Form, Layout, Record, find_layout
from jaxdraft.storage.tensor_files import DiskCache

_CACHE_VERSION = 2


class _Listing(NamedTuple):
    """The usable samples, by their numbers in the layout. This is what is cached."""

    kept: np.ndarray
    lengths: np.ndarray
    spans: np.ndarray
    state_bytes: np.ndarray  # one number: 2 if every state is bfloat16, and otherwise 4
    token_counts: np.ndarray  # as `TokenCounter.table` gives them


class Dump(FeatureDataset):
    """Samples with bad tokens or shapes go to `skips` here; bad values show in `read`."""

    def __init__(self, path: Path, skips: Skips) -> None:
        self._layout = layout = find_layout(path)
        if not layout.paths:
            raise UserError(f"{path} holds no samples. Give the folder that the dump was written to.")
        self.fingerprint = _fingerprint(path, layout)
        cache = DiskCache("dumps", str(path.resolve()), self.fingerprint, "the dump's index")
        listing = _Listing(**tables) if (tables := cache.read()) else None
        if listing is None or not _report_left_out(layout, listing.kept, skips):
            listing = _scan(layout, skips)
            cache.write(listing._asdict())
        skips.check(len(layout.paths))

        self._kept, self._counts = listing.kept, listing.token_counts
        self.index = SampleIndex(listing.lengths, listing.spans)
        self._form = form = _open(layout, self._kept[0]).form
        dtype = BFLOAT16 if listing.state_bytes[0] == 2 else np.dtype(np.float32)
        self.info = FeatureInfo(*layout.origin(form.num_boundaries), **form._asdict(), dtype=dtype)

    def token_counts(self) -> Counts:
        return counts_of(self._counts)

    def place(self, number: int) -> str:
        return self._layout.paths[self._kept[number]]

    def sample(self, number: int) -> Sample:
        record = self._record(number)
        return Sample(record.token_ids, record.loss_mask)

    def read(self, spans: Spans) -> Iterator[Example | BadSample]:
        for number, start, stop in spans:
            try:
                yield self._example(self._record(number), slice(start, stop))
            except BadSample as error:
                yield error
            except DamagedFile as error:
                yield BadSample(error.reason)

    def _record(self, number: int) -> Record:
        record = _open(self._layout, self._kept[number])
        if len(record.token_ids) != self.index.lengths[number] or record.form != self._form:
            raise BadSample("it has changed since this run began")
        return record

    def _example(self, record: Record, rows: slice) -> Example:
        token_ids, hidden_size = record.token_ids[rows], record.form.hidden_size
        parts = [states[rows].astype(self.info.dtype, copy=False) for states in record.states]
        parts = [part.reshape(len(token_ids), -1, hidden_size) for part in parts]
        *aux, last = parts if len(parts) > 1 else np.split(parts[0], [-1], axis=1)
        aux_states = aux[0] if len(aux) == 1 else np.concatenate(aux, axis=1)
        return Example(token_ids, record.loss_mask[rows], aux_states, last[:, 0]).check()


def _open(layout: Layout, number: int) -> Record:
    try:
        return layout.open(int(number))
    except DamagedFile as error:
        raise BadSample(error.reason) from error


def _scan(layout: Layout, skips: Skips) -> _Listing:
    forms: dict[int, Form] = {}
    dtypes: set[np.dtype] = set()
    counters: dict[Form, TokenCounter] = defaultdict(TokenCounter)

    def masks() -> Iterator[np.ndarray]:
        with console.progress("Indexing the dump", len(layout.paths)) as advance:
            for number, path in enumerate(layout.paths):
                advance()
                try:
                    record = _open(layout, number)
                except BadSample as error:
                    skips.add(path, error)
                    skips.check(len(layout.paths))
                    continue
                forms[number] = record.form
                dtypes.update(states.dtype for states in record.states)
                counters[record.form].add(record)
                yield record.loss_mask

    index = SampleIndex.from_masks(masks())
    ((usual, _),) = Counter(forms.values()).most_common(1)
    for number, form in forms.items():
        if form != usual:
            skips.add(layout.paths[number], _odd_one_out(form, usual))
    fitting = np.flatnonzero([form == usual for form in forms.values()])
    kept, index = np.array(list(forms))[fitting], index.select(fitting)
    state_bytes = np.array([2 if dtypes == {BFLOAT16} else 4])
    return _Listing(kept, index.lengths, index.spans, state_bytes, counters[usual].table())


def _odd_one_out(form: Form, usual: Form) -> str:
    return f"it has {form}, and most samples have {usual}"


def _report_left_out(layout: Layout, kept: np.ndarray, skips: Skips) -> bool:
    """Opens the samples that a cached listing lacks, since a fault may pass. False if one has passed."""
    try:
        usual = _open(layout, kept[0]).form
    except BadSample:
        return False
    for number in np.flatnonzero(np.bincount(kept, minlength=len(layout.paths)) == 0).tolist():
        try:
            form = _open(layout, number).form
        except BadSample as error:
            skips.add(layout.paths[number], error)
            continue
        if form == usual:
            return False
        skips.add(layout.paths[number], _odd_one_out(form, usual))
    return True


def _fingerprint(root: Path, layout: Layout) -> str:
    """Changes when a file is added, removed or changed."""
    content = hashlib.sha256(bytes([_CACHE_VERSION]))
    names = [*map(str, layout.shared_paths), *layout.paths]
    # The dump may be named in another way the next time.
    content.update(os.fsencode("\0".join(["", *names]).replace(f"\0{root}/", "\0")))
    facts: list[int] = []
    for name in names:
        try:
            status = os.stat(name)  # noqa: PTH116
        except OSError:
            continue
        facts += status.st_size, status.st_mtime_ns, status.st_ctime_ns
    content.update(marshal.dumps(facts, 2))
    return content.hexdigest()
