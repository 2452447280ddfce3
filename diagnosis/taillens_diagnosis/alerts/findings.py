"""The rules that read a diagnosis of the latest minutes: one bad replica, and repeated stalls.

A diagnosis takes seconds, so the caller makes it apart from the passes, and each pass reads the latest.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from taillens_data.errors import TaillensError
from taillens_data.window import Window
from taillens_diagnosis.alerts.checks import STAYS
from taillens_diagnosis.alerts.rules import Kind, Rule, Scope, overlap
from taillens_diagnosis.alerts.slots import LATE_S, SLOT_NS, Column, Series, slots_in
from taillens_diagnosis.alerts.states import CALM, NO_DATA_S, Alert, Reading
from taillens_diagnosis.core.arrays import MS, SECOND
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import AnyDiagnosis, Diagnosis, Fleet, Stretch
from taillens_diagnosis.core.words import duration
from taillens_diagnosis.ledger.causes import NAMES

Diagnose = Callable[[Window], Diagnosis]

EVERY_S = 60
_SETTLED_S = 15  # newer arrivals are left out: their slower neighbours have not reported yet
_FEWEST_REQUESTS, _MOST_REQUESTS = 100, 300_000
_FEWEST_OWN = 10  # of one replica, in the latest minute
_FEWEST_STALLS = 3
# The diagnoses in a row that must name a replica. A restarted one has a cold cache for some minutes.
_IN_A_ROW, _IN_A_ROW_IF_COLD = 2, 6
_COMES_WITH_TRAFFIC = (Cause.MIXED_BATCH, Cause.UNEXPLAINED)  # a long prompt lands on any replica by chance


@dataclass(frozen=True)
class Fault:
    """What a diagnosis says of one replica."""

    cause: Cause
    text: str
    diagnosis: AnyDiagnosis


@dataclass(frozen=True)
class _Latest:
    until_ns: int = 0
    faults: Mapping[str, Fault] = field(default_factory=dict)
    readings: Mapping[str, tuple[float, Reading]] = field(default_factory=dict)  # each with its strength
    in_a_row: Mapping[str, int] = field(default_factory=dict)
    stalls: Mapping[str, tuple[Stretch, ...]] = field(default_factory=dict)


class FindingCheck:
    """`refresh` may run on a thread of its own: it only replaces whole entries."""

    def __init__(self, lag_s: float) -> None:
        self._lag_s = lag_s
        self.notes: dict[str, str] = {}
        self._wanted: dict[str, Window] = {}
        self._latest: dict[str, _Latest] = {}

    def read(
        self, rule: Rule, history: Mapping[Scope, Series], firing: Mapping[Scope, Alert], now_ns: int
    ) -> dict[Scope, Reading | None]:
        models = tuple(pair for pair in rule.match.items() if pair[0] == "model")
        series = [each for scope, each in history.items() if overlap(scope, models)]
        self._plan(rule, series, now_ns)
        latest = self._latest.get(rule.name, _Latest())
        window = self._wanted.get(rule.name)
        if window is None or (window.until_ns or 0) - latest.until_ns > NO_DATA_S * SECOND:
            return {}
        readings: dict[Scope, Reading | None] = {}
        for replica, (strength, reading) in latest.readings.items():
            scope = rule.scope_of({**rule.match, "replica": replica})
            fault = latest.faults.get(replica)
            needed = _IN_A_ROW_IF_COLD if fault and fault.cause is Cause.PREFIX_CACHE_MISS else _IN_A_ROW
            confirmed = rule.kind is Kind.STALLS or latest.in_a_row.get(replica, 0) >= needed
            breached = strength >= STAYS if scope in firing else strength >= 1 and confirmed
            readings[scope] = reading if breached else CALM
        return readings

    def fault(self, alert: Alert) -> Fault | None:
        return self._latest.get(alert.rule, _Latest()).faults.get(dict(alert.scope).get("replica", ""))

    def refresh(self, rules: Iterable[Rule], diagnose: Diagnose) -> None:
        """Diagnoses for each rule whose window has moved on. Rules with the same window share the work."""
        made, wanted = dict[Window, Diagnosis](), dict(self._wanted)
        for rule in rules:
            window, before = wanted.get(rule.name), self._latest.get(rule.name, _Latest())
            if window is None or (window.until_ns or 0) - before.until_ns < EVERY_S * SECOND:
                continue
            try:
                made[window] = made.get(window) or diagnose(window)
            except TaillensError as error:
                self.notes[rule.name] = f"The latest minutes cannot be diagnosed. {error}"
                self._latest[rule.name] = _Latest(window.until_ns or 0)
                continue
            judge = _stalls if rule.kind is Kind.STALLS else _bad_replicas
            self._latest[rule.name] = judge(rule, made[window], window, before)
            self.notes.pop(rule.name, None)

    def _plan(self, rule: Rule, series: list[Series], now_ns: int) -> None:
        """The window ends near the newest request, so a source that is always late is still judged."""
        stop = min(max((each.newest for each in series), default=0), now_ns // SLOT_NS)
        quiet_s = (now_ns - max((each.heard_ns for each in series), default=0)) / SECOND
        stop -= slots_in(_SETTLED_S + self._lag_s)
        first = stop - slots_in(rule.window_s)
        counts = [each.slots.between(first, stop).column(Column.REQUESTS) for each in series]
        requests = sum(own.sum() for own in counts)
        lasted = max((np.ptp(np.flatnonzero(own)) + 1 for own in counts if own.any()), default=0)
        note = None
        if quiet_s > rule.window_s + self._lag_s or now_ns - stop * SLOT_NS > (LATE_S + self._lag_s) * SECOND:
            note = "It has too few recent requests."
        elif requests < _FEWEST_REQUESTS or lasted < slots_in(min(EVERY_S, rule.window_s / 2)):
            note = f"It needs {_FEWEST_REQUESTS} recent requests, over a minute or more."
        elif requests > _MOST_REQUESTS:
            note = f"Its window has over {_MOST_REQUESTS:,} requests; shorten window_s."
        elif rule.kind is Kind.BAD_REPLICA and sum(own.any() for own in counts) < 2:
            note = "It needs two replicas or more."
        if note:
            self.notes[rule.name] = note
            self._wanted.pop(rule.name, None)
            self._latest.pop(rule.name, None)
        else:
            model = rule.match.get("model")
            self._wanted[rule.name] = Window(first * SLOT_NS, stop * SLOT_NS, model, where=rule.where)


def _faults(found: Diagnosis) -> Iterator[tuple[str, Fault]]:
    """Each replica that the finding or an incident names, worst first."""
    if found.finding.fault:
        everywhere = [model.replica for model in found.replicas if found.finding.cause is Cause.STALL]
        fault = Fault(found.finding.cause, found.finding.text, found)
        yield from ((replica, fault) for replica in found.finding.replicas or everywhere)
    for incident in found.incidents:
        yield from ((replica, Fault(incident.cause, incident.text, found)) for replica in incident.replicas)


def _bad_replicas(rule: Rule, found: Diagnosis, window: Window, before: _Latest) -> _Latest:
    since_ns, until_ns = window.since_ns or 0, window.until_ns or 0
    if found.fleet is None:
        return _Latest(until_ns)
    faults: dict[str, Fault] = {}
    for replica, fault in _faults(found):
        if fault.cause not in _COMES_WITH_TRAFFIC:
            faults.setdefault(replica, fault)
    shares, readings = _recent_shares(found.fleet, until_ns - round(EVERY_S * SECOND)), {}
    for row in (row for row in found.fleet.rows if row.replica in shares):
        peers = [
            shares[other.replica]
            for other in found.fleet.rows
            if other.peer_group == row.peer_group and other is not row and other.replica in shares
        ]
        readings[row.replica] = (0.0, CALM)
        if row.replica in faults and peers and (usual := float(np.median(peers))) < shares[row.replica] / 2:
            text = (
                f"Its requests lose {shares[row.replica]:.0%} of their time, mostly to "
                f"{NAMES[faults[row.replica].cause]}, against {usual:.0%} on its peers."
            )
            strength = (shares[row.replica] - usual) / rule.above
            readings[row.replica] = (strength, Reading(True, text, since_ns, until_ns))
    in_a_row = {name: before.in_a_row.get(name, 0) + 1 for name, each in readings.items() if each[0] >= 1}
    return _Latest(until_ns, faults, readings, in_a_row)


def _recent_shares(fleet: Fleet, since_ns: int) -> dict[str, float]:
    """Of each replica's time that was lost to faults. Trouble that is over must not count."""
    if (grid := fleet.heat_map) is None:
        return {}
    first, shares = max((since_ns - grid.start_ns) // grid.bucket_ns, 0), {}
    for row, requests, lost in zip(fleet.rows, grid.requests, grid.fault_share, strict=True):
        if sum(requests[first:]) >= _FEWEST_OWN:
            shares[row.replica] = float(
                np.average([each or 0 for each in lost[first:]], weights=requests[first:])
            )
    return shares


def _stalls(rule: Rule, found: Diagnosis, window: Window, before: _Latest) -> _Latest:
    """Only stalls that the diagnosis calls a fault count. They are remembered over the long window."""
    until_ns = window.until_ns or 0
    oldest_ns = until_ns - round(rule.long_window_s * SECOND)
    named = {replica: fault for replica, fault in _faults(found) if fault.cause is Cause.STALL}
    stalls = {name: [s for s in own if s.start_ns >= oldest_ns] for name, own in before.stalls.items()}
    for model in found.replicas:
        known = stalls.setdefault(model.replica, [])
        for new in model.stalls if model.replica in named else ():
            if not any(new.start_ns <= old.end_ns and old.start_ns <= new.end_ns for old in known):
                known.append(new)
    readings = {}
    for replica, own in stalls.items():
        readings[replica] = (0.0, CALM)
        if len(own) >= _FEWEST_STALLS:
            since_ns, lengths = min(s.start_ns for s in own), [(s.end_ns - s.start_ns) / MS for s in own]
            text = (
                f"The engine stood still {len(own):,} times in {duration((until_ns - since_ns) / MS)}, "
                f"for up to {duration(max(lengths))}."
            )
            readings[replica] = (1.0, Reading(True, text, since_ns - round(_SETTLED_S * SECOND), until_ns))
    kept = {replica: tuple(own) for replica, own in stalls.items() if own}
    return _Latest(until_ns, named, readings, stalls=kept)
