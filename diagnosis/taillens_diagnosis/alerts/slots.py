"""Requests counted in slots of five seconds, by the time they ended.

A span is sent when its request ends. Counted by arrival, the newest slots would hold only the quick
requests and hide an incident; counted by their end, a slot is a fair sample however full it is, and
a span that comes late lands in its own past slot, where it does not look like a new incident.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_data.tables import Boundary, Outcome
from taillens_diagnosis.alerts.rules import GAUGES, LABELS, SELF_CHECKS, Kind, Rule, Scope
from taillens_diagnosis.core.arrays import MS, Floats, Ints, Mask, floats, known, mask
from taillens_diagnosis.core.intervals import union
from taillens_diagnosis.core.options import Lengths
from taillens_diagnosis.core.slo import CLASS_ATTRIBUTE, Metric
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.measure.lengths import long_above
from taillens_diagnosis.measure.metrics import meets

SLOT_S = 5  # the OpenTelemetry SDK sends its spans this often
SLOT_NS = SLOT_S * 10**9
LATE_S = 900  # a span may be so late, or its engine's clock so far behind, and still count
BINS = 170  # from 0.1 ms to 40 min
STEP = 0.1  # the width of a bin, in the logarithm of a latency
MOST_SCOPES = 2000  # of one rule, since labels come from the network
MOST_WITH_LATENCIES = 250  # of a regression rule, whose histograms take 2 MB a scope
_LEAST_MS = 0.1  # the lower edge of the first bin
_RECENT_LENGTHS = 5000  # the requests that say what is long: one pass may bring only a handful

# A record for each slot in which a request of the scope ended, in order of time.
Slots = NDArray[np.void]
_FIELDS = [
    ("number", np.int64),  # the slot's time, in slots since the epoch
    ("requests", np.int64),
    ("failed", np.int64),  # or refused; a client that hangs up is no error
    ("witnessed", np.int64),  # from a source that would report a failure
    ("judged", np.int64),  # by the SLO
    ("missed", np.int64),
    ("short_ms", np.float64),  # the short requests' time
    ("held_ms", np.float64),  # and how much of it passed while a long one held the engine
    ("longest_ms", np.float64),
]
_COUNTS = np.dtype(_FIELDS)
# For each metric and bin, `slower` counts the requests in that bin or above.
_WITH_LATENCIES = np.dtype([*_FIELDS, ("slower", np.float32, (len(Metric), BINS))])


class Reports(NamedTuple):
    """All that is kept of one scope."""

    slots: Slots
    heard_ns: int  # when its newest requests came in, by the server's clock


class History:
    """The slots of every scope that some rule watches. Rules that split the requests alike share them."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        counting = [rule for rule in rules if rule.kind not in (*GAUGES, *SELF_CHECKS, Kind.CLOCK_SKEW)]
        self._rules = {_split(rule): rule for rule in counting}  # one for each split
        shared = {split: dict[Scope, Reports]() for split in self._rules}
        self._reports = {rule.name: shared[_split(rule)] for rule in counting}
        self._keep = slots_in(memory_s(counting))
        self._prompts = self._outputs = np.empty(0)  # the lengths of the latest requests
        self._learned = 0  # up to this slot
        self._server_seen = False
        self.engines: set[str | None] = set()  # that have sent requests

    def of(self, rule: Rule, now_ns: int) -> dict[Scope, Reports]:
        """What has ended by now. The requests of a fast clock wait for their time."""
        found = {}
        for scope, (slots, heard_ns) in self._reports[rule.name].items():
            if len(ended := between(slots, 0, now_ns // SLOT_NS + 1)):
                heard_ns = heard_ns if len(ended) == len(slots) else stop_of(ended) * SLOT_NS
                found[scope] = Reports(ended, min(heard_ns, now_ns))
        return found

    def is_full(self, rule: Rule) -> bool:
        """If so, it leaves further scopes out."""
        most = MOST_WITH_LATENCIES if rule.kind is Kind.REGRESSION else MOST_SCOPES
        return len(self._reports.get(rule.name, ())) >= most

    def add(
        self, requests: pa.Table, first: int, stop: int, now_ns: int | None, static: bool = False
    ) -> None:
        """Replaces the slots `[first, stop)`. Requests that ended outside them are only possible culprits.

        Without `now_ns` a request was received when it ended.
        """
        traffic = self._usable(requests)
        if not len(traffic):
            return
        self.engines.update(pc.unique(traffic.table["engine"]).to_pylist())
        ends = end_slots(traffic)
        length = self._length_classes(traffic, (ends >= max(first, self._learned)) & (ends < stop))
        self._learned = max(self._learned, stop)
        sums = _sums(traffic, length > 0 if static else length == 1, static)
        for rule in self._rules.values():
            every, own = self._reports[rule.name], sums | _slo_sums(traffic, rule)
            places = [
                _place_of(traffic.metric_ms(metric)) for metric in Metric if rule.kind is Kind.REGRESSION
            ]
            for scope, rows in _scopes(traffic, rule, length, (ends >= first) & (ends < stop)):
                if scope in every or not self.is_full(rule):
                    new = _count(traffic, rows, ends, own, places)
                    every[scope] = self._replaced(every.get(scope), new, first, stop, now_ns)

    def forget(self, now_ns: int, replicas: Collection[str] = ()) -> None:
        """Drops the scopes that no rule looks back on any more, and those of these replicas."""
        oldest = now_ns // SLOT_NS - self._keep
        for every in self._reports.values():
            for scope, (slots, _) in list(every.items()):
                if stop_of(slots) < oldest or dict(scope).get("replica") in replicas:
                    del every[scope]

    def _replaced(
        self, old: Reports | None, new: Slots, first: int, stop: int, now_ns: int | None
    ) -> Reports:
        heard_ns = (stop_of(new) - 1) * SLOT_NS if now_ns is None else now_ns
        if old is None:
            return Reports(new, heard_ns)
        # A late span, in an earlier slot, is no sign that its source still runs.
        newest, known_newest = ((each["number"][-1], each["requests"][-1]) for each in (new, old.slots))
        before, after = between(old.slots, first - self._keep, first), old.slots[old.slots["number"] >= stop]
        return Reports(
            np.concatenate([before, new, after]), heard_ns if newest > known_newest else old.heard_ns
        )

    def _usable(self, requests: pa.Table) -> Traffic:
        """Once a server has reported, the clients' rows would count its requests again."""
        served = pc.equal(requests["boundary"], Boundary.SERVER)
        self._server_seen |= bool(pc.any(served).as_py())
        usable = pc.is_valid(requests["arrival_ns"])
        usable = pc.and_(usable, served) if self._server_seen else usable
        return Traffic.of(requests if pc.all(usable).as_py() else requests.filter(usable))

    def _length_classes(self, traffic: Traffic, new: Mask) -> Ints:
        """Places in `Lengths`, after learning from the new requests. A cached prompt is not long."""
        computed = traffic.prompt_tokens - np.nan_to_num(floats(traffic.table["cached_tokens"]))
        outputs = traffic.output_tokens
        self._prompts = np.r_[self._prompts, known(computed[new])][-_RECENT_LENGTHS:]
        self._outputs = np.r_[self._outputs, known(outputs[new & traffic.completed])][-_RECENT_LENGTHS:]
        return np.select([computed > long_above(self._prompts), outputs > long_above(self._outputs)], [1, 2])


def memory_s(rules: Iterable[Rule]) -> float:
    """How far back any of them looks."""
    return max((rule.baseline_s + max(rule.long_window_s, rule.window_s) for rule in rules), default=0)


def slots_in(seconds: float) -> int:
    return max(round(seconds / SLOT_S), 1)


def stop_of(slots: Slots) -> int:
    """The number of the slot after the last."""
    return int(slots["number"][-1]) + 1


def between(slots: Slots, first: int, stop: int) -> Slots:
    return slots[slice(*slots["number"].searchsorted([first, stop]))]


def ms_at(place: float) -> float:
    return float(_LEAST_MS * np.exp(place * STEP))


def _split(rule: Rule) -> str:
    return repr((rule.labels, rule.where, rule.slo, rule.kind is Kind.REGRESSION))


def _place_of(ms: Floats) -> Floats:
    return np.clip(np.log(np.maximum(ms, _LEAST_MS) / _LEAST_MS) / STEP, 0, BINS - 1)


def _sums(traffic: Traffic, long: Mask, static: bool) -> dict[str, np.ndarray]:
    """What each request adds to the fields of its slot."""
    short = traffic.completed & ~long
    return {
        "requests": np.ones(len(traffic)),
        "failed": ~traffic.completed & ~traffic.where("outcome", Outcome.CANCELLED),
        "witnessed": mask(traffic.table["failures_visible"]) | ~traffic.completed,
        "short_ms": np.where(short, np.nan_to_num(traffic.e2e) / MS, 0),
        "held_ms": np.where(short, _held(traffic, long, static) / MS, 0),
    }


def _slo_sums(traffic: Traffic, rule: Rule) -> dict[str, np.ndarray]:
    if rule.slo is None:
        return {}
    met, judged = meets(traffic, rule.slo)
    judged &= ~traffic.where("outcome", Outcome.CANCELLED)
    return {"judged": judged, "missed": judged & ~met}


def _count(
    traffic: Traffic, rows: Ints, ends: Ints, sums: Mapping[str, np.ndarray], places: list[Floats]
) -> Slots:
    numbers, slot = np.unique(ends[rows], return_inverse=True)
    slots = np.zeros(len(numbers), _WITH_LATENCIES if places else _COUNTS)
    slots["number"] = numbers
    for name, values in sums.items():
        slots[name] = np.bincount(slot, values[rows])
    np.fmax.at(slots["longest_ms"], slot, traffic.e2e[rows] / MS)
    for metric, place in enumerate(places):
        timed = ~np.isnan(own := place[rows])
        cells = np.bincount(slot[timed] * BINS + own[timed].astype(np.int64), minlength=len(slots) * BINS)
        slots["slower"][:, metric, ::-1] = cells.reshape(-1, BINS)[:, ::-1].cumsum(axis=1)
    return slots


def _scopes(traffic: Traffic, rule: Rule, length: Ints, chosen: Mask) -> Iterator[tuple[Scope, Ints]]:
    """The chosen rows of each of the rule's scopes. A label that a request lacks is left out of its scope."""
    columns: dict[str, tuple[np.ndarray, list[str]]] = {}
    group = np.zeros(len(traffic), dtype=np.int64)
    for label in rule.labels:
        if label == "length":
            columns[label] = length, [each.value for each in Lengths]
        else:
            is_column = label in LABELS and label != CLASS_ATTRIBUTE
            columns[label] = traffic.codes(label) if is_column else traffic.attribute_codes((label,))
        group = group * (len(columns[label][1]) + 1) + columns[label][0] + 1
    rows = np.flatnonzero(chosen & traffic.has_attributes(rule.where))
    rows = rows[np.argsort(group[rows], kind="stable")]
    for own in np.split(rows, np.flatnonzero(np.diff(group[rows])) + 1) if len(rows) else ():
        labels = {
            label: names[codes[own[0]]] for label, (codes, names) in columns.items() if codes[own[0]] >= 0
        }
        yield rule.scope_of(labels), own


def end_slots(traffic: Traffic) -> Ints:
    """Every request must have an arrival time."""
    whole, rest = divmod(traffic.origin_ns, SLOT_NS)
    return whole + ((traffic.arrival + np.nan_to_num(traffic.e2e) + rest) // SLOT_NS).astype(np.int64)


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
