"""From requests to each scope's slots."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from taillens_data.tables import Outcome
from taillens_diagnosis.alerts.rules import LABELS, Scope, filtered_scope
from taillens_diagnosis.alerts.slots import BINS, METRICS, SLOT_NS, Column, Slots, place_of
from taillens_diagnosis.core.arrays import MS, Floats, Ints, Mask, floats, known, mask
from taillens_diagnosis.core.intervals import union
from taillens_diagnosis.core.options import Lengths
from taillens_diagnosis.core.slo import CLASS_ATTRIBUTE, Slo
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.lengths import long_above
from taillens_diagnosis.measure.metrics import meets

_REMEMBERED = 5000


@dataclass(frozen=True)
class Grouping:
    """Rules that split the requests alike share their slots."""

    labels: tuple[str, ...]
    latencies: bool
    slo: Slo | None
    where: tuple[tuple[str, str], ...]

    def __hash__(self) -> int:
        return hash((self.labels, self.latencies, str(self.slo), self.where))


class RecentLengths:
    """What counts as long, from the latest few thousand requests: one pass may bring only a handful."""

    def __init__(self) -> None:
        self._prompts = self._outputs = np.empty(0)
        self.prompt_above = self.output_above = np.inf

    def learn(self, traffic: Traffic, new: Mask) -> None:
        self._prompts = np.r_[self._prompts, known(_computed(traffic)[new])][-_REMEMBERED:]
        self._outputs = np.r_[self._outputs, known(traffic.output_tokens[new & traffic.completed])][
            -_REMEMBERED:
        ]
        self.prompt_above, self.output_above = long_above(self._prompts), long_above(self._outputs)


class Tally:
    """Of the requests that ended in `[first, stop)`. The others are there as possible culprits."""

    def __init__(self, traffic: Traffic, first: int, stop: int, lengths: RecentLengths, static: bool) -> None:
        self._traffic, self._first, self._stop = traffic, first, stop
        self._slot = end_slots(traffic)
        self._inside = (self._slot >= first) & (self._slot < stop)
        self._long_prompt = _computed(traffic) > lengths.prompt_above
        self._long_output = traffic.output_tokens > lengths.output_above
        long = self._long_prompt | (self._long_output & static)
        e2e_ms = np.nan_to_num(traffic.e2e) / MS
        self._values = {
            Column.REQUESTS: np.ones(len(traffic)),
            Column.FAILED: ~traffic.completed & ~traffic.where("outcome", Outcome.CANCELLED),
            Column.WITNESSED: mask(traffic.table["failures_visible"]) | ~traffic.completed,
            Column.SHORT_MS: e2e_ms * (traffic.completed & ~long),
            Column.HELD_MS: _held(traffic, long, static) / MS * (traffic.completed & ~long),
        }
        self._e2e_ms = e2e_ms

    def by(self, grouping: Grouping) -> Iterator[tuple[Scope, Slots]]:
        traffic, values = self._traffic, dict(self._values)
        if grouping.slo:
            met, judged = meets(traffic, grouping.slo)
            judged &= ~traffic.where("outcome", Outcome.CANCELLED)
            values |= {Column.JUDGED: judged, Column.MISSED: judged & ~met}
        places = [place_of(traffic.metric_ms(metric)) for metric in METRICS if grouping.latencies]
        for scope, rows in self._scopes(grouping):
            slots = Slots.empty(self._first, self._stop, BINS * grouping.latencies)
            slot, length = self._slot[rows] - self._first, self._stop - self._first
            for column, each in values.items():
                slots.counts[:, column] = np.bincount(slot, each[rows], length)
            np.maximum.at(slots.counts[:, Column.LONGEST_MS], slot, self._e2e_ms[rows])
            for position, place in enumerate(places):
                timed = ~np.isnan(own := place[rows])
                cells = np.bincount(slot[timed] * BINS + own[timed].astype(np.int64), minlength=length * BINS)
                slots.slower[:, position, ::-1] = cells.reshape(length, BINS)[:, ::-1].cumsum(axis=1)
            yield scope, slots

    def _scopes(self, grouping: Grouping) -> Iterator[tuple[Scope, Ints]]:
        """A label that a request lacks is left out of its scope."""
        labels, chosen = grouping.labels, self._inside & self._traffic.has_attributes(grouping.where)
        columns = [self._label(label) for label in labels]
        group = np.zeros(len(self._traffic), dtype=np.int64)
        for codes, names in columns:
            group = group * (len(names) + 1) + codes + 1
        for rows in _groups(group, np.flatnonzero(chosen)):
            pairs = zip(labels, columns, strict=True)
            own = {label: names[codes[rows[0]]] for label, (codes, names) in pairs if codes[rows[0]] >= 0}
            yield filtered_scope(own, grouping.where), rows

    def _label(self, label: str) -> tuple[np.ndarray, list[str]]:
        if label == "length":
            return np.select([self._long_prompt, self._long_output], [1, 2]), [each.value for each in Lengths]
        if label in LABELS and label != CLASS_ATTRIBUTE:
            return self._traffic.codes(label)
        return self._traffic.attribute_codes((label,))


def end_slots(traffic: Traffic) -> Ints:
    """Every request must have an arrival time."""
    whole, rest = divmod(traffic.origin_ns, SLOT_NS)
    return whole + ((traffic.arrival + np.nan_to_num(traffic.e2e) + rest) // SLOT_NS).astype(np.int64)


def _computed(traffic: Traffic) -> Floats:
    """A prompt that the cache holds is not long."""
    return traffic.prompt_tokens - np.nan_to_num(floats(traffic.table["cached_tokens"]))


def _held(traffic: Traffic, long: Mask, static: bool) -> Floats:
    """Each request's overlap with long prefills on its replica; in static batches, with long requests.

    It needs no model, and follows the ledger's mixed_batch closely enough to say when to compute that.
    """
    arrival, held = traffic.arrival, np.zeros(len(traffic))
    end, first = arrival + np.nan_to_num(traffic.e2e), arrival + traffic.ttft
    start = first - traffic.prefill
    holds = long & ~np.isnan(start)
    if holds.any():
        for rows in traffic.rows_by_replica.values():
            own = rows[holds[rows]]
            held[rows] = union(start[own], (end if static else first)[own]).covered(arrival[rows], end[rows])
    return held


def _groups(group: Ints, rows: Ints) -> list[Ints]:
    rows = rows[np.argsort(group[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(group[rows])) + 1) if len(rows) else []
