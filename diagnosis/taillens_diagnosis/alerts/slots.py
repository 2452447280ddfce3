"""Requests counted in slots of five seconds, by the time they ended.

A span is sent when its request ends. Counted by arrival, the newest slots would hold only the quick
requests and hide an incident; counted by their end, a slot is a fair sample however full it is, and
a span that comes late lands in its own past slot, where it does not look like a new incident.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from taillens_diagnosis.core.arrays import Floats, Ints
from taillens_diagnosis.core.slo import Metric

SLOT_S = 5
SLOT_NS = SLOT_S * 10**9
LATE_S = 900  # a span may be so late, or its engine's clock so far behind, and still count
METRICS = tuple(Metric)
BINS = 170  # from 0.1 ms to 40 min
STEP = 0.1  # the width of a bin, in the logarithm of a latency
_LEAST_MS = 0.1


class Column(IntEnum):
    REQUESTS = 0
    FAILED = 1  # or refused; a client that hangs up is no error
    JUDGED = 2
    MISSED = 3
    SHORT_MS = 4  # the short requests' time
    HELD_MS = 5  # and how much of it passed while a long one held the engine
    LONGEST_MS = 6
    WITNESSED = 7  # from a source that would report a failure


def place_of(ms: Floats) -> Floats:
    return np.clip(np.log(np.maximum(ms, _LEAST_MS) / _LEAST_MS) / STEP, 0, BINS - 1)


def ms_at(place: float) -> float:
    return float(_LEAST_MS * np.exp(place * STEP))


def slots_in(seconds: float) -> int:
    return max(round(seconds / SLOT_S), 1)


@dataclass(frozen=True)
class Slots:
    """Consecutive slots of one scope."""

    first: int
    counts: Floats  # slot, Column
    slower: NDArray[
        np.float32
    ]  # slot, metric, bin: the requests in that bin or above; no bins if no rule needs them

    @classmethod
    def empty(cls, first: int, stop: int, bins: int) -> "Slots":
        length = max(stop - first, 0)
        return cls(first, np.zeros((length, len(Column))), np.zeros((length, len(METRICS), bins), np.float32))

    @property
    def stop(self) -> int:
        return self.first + len(self.counts)

    @property
    def numbers(self) -> Ints:
        return np.arange(self.first, self.stop)

    def column(self, column: Column) -> Floats:
        return self.counts[:, column]

    def between(self, first: int, stop: int) -> "Slots":
        """As far as there are any."""
        first = min(max(first, self.first), self.stop)
        rows = slice(first - self.first, max(stop, first) - self.first)
        return Slots(first, self.counts[rows], self.slower[rows])


@dataclass
class Series:
    """All that is kept of one scope."""

    slots: Slots
    heard_ns: int  # when its newest requests came in, by the server's clock
    newest: int = 0  # the slot after its last request

    def write(self, new: Slots, keep_from: int) -> None:
        old = self.slots
        if new.first < old.first or new.stop > old.stop:
            # With room to spare, so that the arrays are copied once in minutes.
            self.slots = Slots.empty(
                max(min(old.first, new.first), keep_from), max(old.stop, new.stop + 60), new.slower.shape[2]
            )
            self._paste(old)
        self._paste(new)

    def _paste(self, part: Slots) -> None:
        part = part.between(self.slots.first, self.slots.stop)
        place = self.slots.between(part.first, part.stop)
        place.counts[:], place.slower[:] = part.counts, part.slower
