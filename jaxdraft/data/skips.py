"""Keeping count of the samples that had to be left out."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxdraft import console
from jaxdraft.errors import BadSample, UserError

_LISTED = 20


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
            if len(self) <= _LISTED:
                console.warn(f"skipped {place}: {reason}")
            elif len(self) == _LISTED + 1:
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
                mend = "Mend the data" + ("" if bad >= total else ", or raise --max-bad-share")
                raise UserError(
                    f"{bad:,} of {total:,} samples are unusable, and {self.max_share:.0%} may be. "
                    f"{'One' if self._bad_others else 'The first'} is {self._places.get(key, key)}: "
                    f"{reason}. {mend}."
                )

    def report(self, total: int) -> None:
        """Checks the share, and says how many were skipped in all."""
        self.check(total)
        if self.reasons:
            console.warn(f"skipped {len(self) + self._bad_others:,} of {total + self._others:,} samples")
