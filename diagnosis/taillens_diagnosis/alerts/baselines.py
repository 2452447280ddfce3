"""Each rule's baseline for each scope: a pinned run, or a rolling one that leaves out incidents."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from taillens_diagnosis.alerts.history import History
from taillens_diagnosis.alerts.reference import LEARNS_IN_S, Reference, calm_slots, learn
from taillens_diagnosis.alerts.rules import Kind, Rule, Scope, overlap
from taillens_diagnosis.alerts.slots import SLOT_NS, Slots, slots_in
from taillens_diagnosis.alerts.states import Alert
from taillens_diagnosis.alerts.tally import end_slots
from taillens_diagnosis.core.traffic import Traffic

_RELEARN_S = 60
_ONSET_NS = 60 * 10**9  # trouble begins before the window that shows it
_SHORTEST_NS = 60 * 10**9  # of a range to compare an alert with
_KEPT_NS = 2 * 86400 * 10**9
ACCEPTED = "It was accepted as the new normal."

Key = tuple[str, Scope]


class Baselines:
    def __init__(self) -> None:
        self._rolling: dict[Key, tuple[int, Reference | None]] = {}  # with the slot it was learned at
        self._pinned: dict[str, Mapping[Scope, Reference]] = {}
        self._alert_ranges: dict[Key, list[tuple[int, int]]] = {}
        self._incidents: list[tuple[Scope, int, int]] = []  # that are over, of every rule about latency

    def pin(self, rule: Rule, references: Mapping[Scope, Reference]) -> None:
        self._pinned[rule.name] = references

    def excluded_ranges(self, rule: Rule, scope: Scope) -> list[tuple[int, int]]:
        return self._alert_ranges.get((rule.name, scope), [])

    def remember(self, over: Alert, until_ns: int) -> None:
        """A resolved alert's time is never learned. If it was accepted, nothing before it is."""
        key, accepted = (over.rule, over.scope), over.ending == ACCEPTED
        if over.reference is None and not accepted:
            return
        kept = [each for each in self._alert_ranges.get(key, ()) if each[1] > until_ns - _KEPT_NS]
        self._alert_ranges[key] = [*kept, (0 if accepted else over.reading.since_ns, until_ns)]
        self._rolling[key] = (0, None if accepted else over.reference)

    def remember_incident(self, over: Alert, until_ns: int) -> None:
        """Keeps its time out of every rule's baseline, unless it ended without a recovery."""
        if over.ending is None:
            kept = [each for each in self._incidents if each[2] > until_ns - _KEPT_NS]
            self._incidents = [*kept, (over.scope, over.reading.since_ns, until_ns)]
            self._rolling = {key: (0, reference) for key, (_, reference) in self._rolling.items()}

    def of(self, rule: Rule, scope: Scope, slots: Slots) -> Reference | None:
        if rule.baseline is not None:
            pinned = self._pinned.get(rule.name, {})
            wanted = _portable(scope)
            # A recording that does not name its model stands for any.
            return pinned.get(wanted) or pinned.get(tuple(each for each in wanted if each[0] != "model"))
        learned, reference = self._rolling.get((rule.name, scope), (0, None))
        if slots.stop - learned >= slots_in(_RELEARN_S):
            # After a long incident little calm is left in memory, and the old normal stands.
            excluded = [*self.excluded_ranges(rule, scope), *self._excluded_ranges(scope)]
            reference = _rolling(rule, slots, _merged(excluded)) or reference
            self._rolling[rule.name, scope] = (slots.stop, reference)
        return reference

    def calm_ranges(self, alert: Alert, firing: Iterable[Alert]) -> list[tuple[int, int]]:
        """The times to compare an alert with, best first: the latest baseline, outside any incident.

        The second may overlap an alert that still fires, in case that has fired since the run began.
        """
        learned = [
            reference
            for (_, other), (_, reference) in self._rolling.items()
            if reference and overlap(alert.scope, other)
        ]
        usual = alert.reference or max(learned, default=None, key=lambda reference: reference.until_ns)
        if usual is None:
            return []
        over = self._excluded_ranges(alert.scope)
        going_on = [(a.reading.since_ns, usual.until_ns) for a in firing if overlap(a.scope, alert.scope)]
        return list(dict.fromkeys(_outside(usual, incidents) for incidents in (over + going_on, over)))

    def _excluded_ranges(self, scope: Scope) -> list[tuple[int, int]]:
        return [(since, until) for other, since, until in self._incidents if overlap(scope, other)]

    def forget(self, alive: set[Key]) -> None:
        self._rolling = {key: each for key, each in self._rolling.items() if key in alive}


def pinned_references(rule: Rule, requests: pa.Table) -> dict[Scope, Reference]:
    """Replicas come and go, so each is held to the whole of the pinned run."""
    whole = replace(rule, by=tuple(label for label in rule.labels if label != "replica"), match={})
    timed = Traffic.of(requests.filter(requests["arrival_ns"].is_valid()))
    if not len(timed):
        return {}
    slots, history = end_slots(timed), History([whole])
    stop = int(slots.max()) + 1
    history.add(requests, max(int(slots.min()), stop - slots_in(rule.baseline_s)), stop, None)
    learned = {
        scope: learn(series.slots, calm_slots(series.slots, ()), _above(rule))
        for scope, series in history.of(whole).items()
    }
    return {scope: reference for scope, reference in learned.items() if reference}


def _rolling(rule: Rule, slots: Slots, excluded_ranges: list[tuple[int, int]]) -> Reference | None:
    """Given enough history it ends before the long window, where an incident may still be unnoticed."""
    slots = slots.between(
        slots.stop - slots_in(rule.baseline_s + rule.long_window_s), slots.stop - 2 * slots_in(rule.window_s)
    )
    calm, numbers = calm_slots(slots, excluded_ranges), slots.numbers
    if not calm.any():
        return None
    excluded = sum(
        max(min(until // SLOT_NS, slots.stop) - max(since // SLOT_NS, int(numbers[calm][0])), 0)
        for since, until in excluded_ranges
    )
    enough = int(numbers[calm][0]) + slots_in(min(LEARNS_IN_S, rule.baseline_s)) + excluded
    if enough > slots.stop:
        return None
    before = slots.stop + 2 * slots_in(rule.window_s) - slots_in(rule.long_window_s)
    return learn(slots, calm & (numbers < np.maximum(enough, before)), _above(rule))


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for since, until in sorted(ranges):
        if merged and since <= merged[-1][1]:
            since, before = merged.pop()
            until = max(until, before)
        merged.append((since, until))
    return merged


def _outside(usual: Reference, incidents: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """The reference's range, cut short or moved back until no incident lies in it."""
    since, until = usual.since_ns, usual.until_ns
    for began, ended in reversed(_merged(each for each in incidents if each[0] < each[1])):
        if began >= until or ended <= since:
            continue
        if until - ended >= _SHORTEST_NS:
            return ended, until
        until = began - _ONSET_NS
        since = until - LEARNS_IN_S * 10**9
    return since, until


def _above(rule: Rule) -> float | None:
    return rule.above if rule.kind is Kind.REGRESSION else None


def _portable(scope: Scope) -> Scope:
    return tuple(each for each in scope if each[0] != "replica")
