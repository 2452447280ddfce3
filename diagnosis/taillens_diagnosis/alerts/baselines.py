"""Each rule's baseline for each scope: a pinned run, or a rolling one that leaves out incidents."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from taillens_data.errors import InputError
from taillens_diagnosis.alerts.reference import LEARNS_IN_S, Reference, learn, outside
from taillens_diagnosis.alerts.rules import SHORTEST_S, SLOWING, Rule, Scope, overlap
from taillens_diagnosis.alerts.slots import SLOT_NS, History, Slots, between, end_slots, slots_in, stop_of
from taillens_diagnosis.alerts.states import ACCEPTED, Alert, Key, State
from taillens_diagnosis.core.thresholds import MIN_FOR_P99
from taillens_diagnosis.core.traffic import Traffic

_KEPT_NS = 2 * 86400 * 10**9  # past alerts are remembered for longer than any useful baseline reaches back

Range = tuple[int, int]  # its start and end, in nanoseconds


class Baselines:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self._slowing = {rule.name for rule in rules if rule.kind in SLOWING}
        self._rolling: dict[Key, tuple[int, Reference | None]] = {}  # with the slot it was learned at
        self._pinned: dict[str, Mapping[Scope, Reference]] = {}
        self.past_alerts: dict[Key, list[Range]] = {}
        self._incidents: list[tuple[Scope, int, int]] = []  # that are over, of every rule about latency

    def pin(self, rule: Rule, requests: pa.Table) -> None:
        """Replicas come and go, so each is compared with the whole of the pinned run."""
        whole = replace(rule, by=tuple(label for label in rule.labels if label != "replica"), match={})
        ends = end_slots(Traffic.of(requests.filter(requests["arrival_ns"].is_valid())))
        history = History([whole])
        stop = int(ends.max(initial=0)) + 1
        history.add(requests, stop - slots_in(rule.baseline_s), stop, None)
        every = history.of(whole, stop * SLOT_NS).items()
        if not (learned := {scope: usual for scope, (slots, _) in every if (usual := learn(rule, slots))}):
            raise InputError(
                f"The baseline of the rule {rule.name!r}, {rule.baseline!r}, has too few requests with start "
                f"times; it needs {MIN_FOR_P99} or more."
            )
        self._pinned[rule.name] = learned

    def remember(self, over: Alert, until_ns: int) -> None:
        """A resolved alert's time is never learned. If it was accepted, nothing before it is."""
        accepted = over.ending == ACCEPTED
        if over.reference or accepted:
            kept = [each for each in self.past_alerts.get(over.key, ()) if each[1] > until_ns - _KEPT_NS]
            self.past_alerts[over.key] = [*kept, (0 if accepted else over.reading.since_ns, until_ns)]
            self._rolling[over.key] = (0, None if accepted else over.reference)
        if over.ending is None and over.rule in self._slowing:  # no other rule may learn that time either
            recent = [each for each in self._incidents if each[2] > until_ns - _KEPT_NS]
            self._incidents = [*recent, (over.scope, over.reading.since_ns, until_ns)]
            self._rolling = {key: (0, reference) for key, (_, reference) in self._rolling.items()}

    def of(self, rule: Rule, scope: Scope, slots: Slots) -> Reference | None:
        if rule.baseline is not None:
            pinned = self._pinned.get(rule.name, {})
            wanted = tuple(each for each in scope if each[0] != "replica")
            # A recording that does not name its model stands for any.
            return pinned.get(wanted) or pinned.get(tuple(each for each in wanted if each[0] != "model"))
        learned, reference = self._rolling.get(key := (rule.name, scope), (0, None))
        if stop_of(slots) - learned >= slots_in(SHORTEST_S):
            # After a long incident too few calm slots are left to learn from, so the old baseline is kept.
            excluded = [*self.past_alerts.get(key, ()), *self._past(scope)]
            reference = _rolling(rule, slots, excluded) or reference
            self._rolling[key] = (stop_of(slots), reference)
        return reference

    def calm_ranges(self, alert: Alert, others: Iterable[Alert]) -> list[Range]:
        """The times to compare an alert with, best first: the latest baseline, outside any incident.

        The second may overlap an alert that still fires, in case that has fired since the run began.
        """
        learned = [
            usual for key, (_, usual) in self._rolling.items() if usual and overlap(alert.scope, key[1])
        ]
        usual = alert.reference or max(learned, default=None, key=lambda reference: reference.until_ns)
        if usual is None:
            return []
        firing = (each for each in others if each.state is State.FIRING and each.rule in self._slowing)
        going_on = [(a.reading.since_ns, usual.until_ns) for a in firing if overlap(a.scope, alert.scope)]
        over = self._past(alert.scope)
        return list(dict.fromkeys(_clear_of(usual, incidents) for incidents in (over + going_on, over)))

    def forget(self, alive: set[Key]) -> None:
        self._rolling = {key: each for key, each in self._rolling.items() if key in alive}

    def _past(self, scope: Scope) -> list[Range]:
        return [(since, until) for other, since, until in self._incidents if overlap(scope, other)]


def _rolling(rule: Rule, slots: Slots, excluded: Sequence[Range]) -> Reference | None:
    """Given enough history it ends before the long window, where an incident may still be unnoticed."""
    now = stop_of(slots)
    stop = now - 2 * slots_in(rule.window_s)
    slots = between(slots, now - slots_in(rule.baseline_s + rule.long_window_s), stop)
    if not len(calm := slots[outside(slots["number"], excluded)]):
        return None
    first = int(calm["number"][0])
    left_out = np.count_nonzero(~outside(np.arange(first, stop), excluded))
    enough = first + slots_in(min(LEARNS_IN_S, rule.baseline_s)) + int(left_out)
    if enough > stop:
        return None
    return learn(rule, between(calm, first, max(enough, now - slots_in(rule.long_window_s))))


def _clear_of(usual: Reference, incidents: Iterable[Range]) -> Range:
    """The reference's range, cut short or moved back until no incident lies in it."""
    since, until = usual.since_ns, usual.until_ns
    for began, ended in sorted(incidents, key=lambda each: -each[1]):
        if began >= min(until, ended) or ended <= since:
            continue
        if until - ended >= SHORTEST_S * 10**9:
            return ended, until
        until = began - SHORTEST_S * 10**9  # trouble begins before the window that shows it
        since = until - LEARNS_IN_S * 10**9
    return since, until
