"""The rules applied to one run. The caller brings the data and the time, so a week takes no week to test."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from taillens_data.tables import SAMPLES
from taillens_data.window import ClockOffset
from taillens_diagnosis.alerts import checks, scraped
from taillens_diagnosis.alerts.absent import AbsenceCheck
from taillens_diagnosis.alerts.baselines import ACCEPTED, Baselines, Key
from taillens_diagnosis.alerts.clocks import clock_skew
from taillens_diagnosis.alerts.gauges import Device, Gauges, reserves_all_memory
from taillens_diagnosis.alerts.history import History, grouping_of
from taillens_diagnosis.alerts.round_check import RoundCheck
from taillens_diagnosis.alerts.rules import (
    DIAGNOSING,
    GAUGES,
    LEARNING,
    SELF_CHECKS,
    SLOWING,
    Component,
    Kind,
    Rule,
    Scope,
    overlap,
)
from taillens_diagnosis.alerts.slots import LATE_S, SLOT_NS, Column, Series, Slots
from taillens_diagnosis.alerts.states import CALM, Alert, Reading, State, advance, resolved
from taillens_diagnosis.core.arrays import SECOND

Readings = dict[Scope, Reading | None]

_COUNTED_S = 120  # over which the spans are set against the engines' counters
_TRACED = 0.5  # spans for at most this share of the requests are a sample


class RuleEngine:
    """`lag_s` is how late data comes by design, as from another collector."""

    def __init__(
        self, rules: Sequence[Rule], started_ns: int, lag_s: float = 0, alerts: Iterable[Alert] = ()
    ) -> None:
        self.rules = rules
        self.history, self.baselines, self.gauges = History(rules), Baselines(), Gauges(SAMPLES.empty_table())
        self.rounds = RoundCheck(lag_s)
        self.conditions: Mapping[str, str] = {}  # of the run
        self.clock_offsets: Sequence[ClockOffset] = ()
        self.problems: Mapping[Component, str] = {}  # of the server itself
        self.alerts: dict[Key, Alert] = {(alert.rule, alert.scope): alert for alert in alerts}
        self.notes: dict[str, str] = {}  # why a rule could not judge, if it could not
        self.judged: set[str] = set()  # the rules that ever could
        self._started_ns, self._lag_s = started_ns, lag_s
        self._had_room: set[Device] = set()
        self._listener = AbsenceCheck(started_ns, lag_s)

    def evaluate(self, now_ns: int) -> list[Alert]:
        """The alerts that changed state."""
        changed, alive = [], set[Key]()
        self._listener.excuse(self.problems, now_ns)
        names = {rule.name for rule in self.rules}
        for key in [key for key in self.alerts if key[0] not in names]:
            gone = self.alerts.pop(key)
            if gone.state is State.FIRING:
                changed.append(resolved(gone, now_ns, "Its rule was removed."))
        for rule in self.rules:
            own = {scope: alert for (name, scope), alert in self.alerts.items() if name == rule.name}
            firing = {scope: alert for scope, alert in own.items() if alert.state is State.FIRING}
            readings = {s: each for s, each in self._read(rule, firing, now_ns).items() if rule.covers(s)}
            self._note(rule, readings)
            for scope in sorted(readings.keys() | own.keys()):
                alive.add((rule.name, scope))
                before, reading = own.get(scope), readings.get(scope)
                # A restart must not count as time without data.
                if before and reading is None and before.breached_ns < self._started_ns:
                    before = replace(before, breached_ns=self._started_ns)
                after = self._keep(rule, scope, advance(before, rule, scope, reading, now_ns), now_ns)
                if after and (before is None or after.state is not before.state):
                    changed.append(after)
        self.history.forget(now_ns)
        self.baselines.forget(alive)
        return changed

    def accept(self, key: Key, now_ns: int) -> Alert:
        """Ends an alert, and has its rule learn afresh."""
        over = resolved(self.alerts.pop(key), now_ns, ACCEPTED)
        self.baselines.remember(over, now_ns)
        return over

    def remember(self, over: Alert, until_ns: int) -> None:
        """Keeps a resolved alert's time out of the baselines."""
        self.baselines.remember(over, until_ns)
        if over.rule in self._slowing():
            self.baselines.remember_incident(over, until_ns)

    def calm_ranges(self, alert: Alert) -> list[tuple[int, int]]:
        slowing = self._slowing()
        firing = [a for a in self.alerts.values() if a.state is State.FIRING and a.rule in slowing]
        return self.baselines.calm_ranges(alert, firing)

    def _slowing(self) -> set[str]:
        return {rule.name for rule in self.rules if rule.kind in SLOWING}

    def _keep(self, rule: Rule, scope: Scope, alert: Alert | None, now_ns: int) -> Alert | None:
        self.alerts.pop((rule.name, scope), None)
        series = self.history.of(rule).get(scope) if rule.kind in LEARNING else None
        if alert and alert.state is State.RESOLVED:
            self.remember(alert, min(series.newest * SLOT_NS, now_ns) if series else now_ns)
        elif alert:
            if series and alert.state is State.FIRING and alert.since_ns == now_ns:
                alert = replace(alert, reference=self.baselines.of(rule, scope, _until(series, now_ns)))
            self.alerts[rule.name, scope] = alert
        return alert

    def _read(self, rule: Rule, firing: Mapping[Scope, Alert], now_ns: int) -> Readings:
        if rule.kind in SELF_CHECKS:
            return {
                (("component", each.value),): Reading(True, self.problems[each], now_ns, now_ns)
                if each in self.problems
                else CALM
                for each in SELF_CHECKS[rule.kind]
            }
        if rule.kind in GAUGES:
            reserves_all = reserves_all_memory(self.history.engines, self.conditions)
            return dict(self.gauges.watermarks(rule, firing, now_ns, reserves_all, self._had_room))
        if rule.kind in DIAGNOSING:
            models = tuple(pair for pair in rule.match.items() if pair[0] == "model")
            own = (series for scope, series in self.history.of(rule).items() if overlap(scope, models))
            return self.rounds.read(rule, any(self._recent(rule, s, now_ns) for s in own), firing, now_ns)
        if rule.kind is Kind.SCRAPED_FAULT:
            return self._of_scrapes(rule, firing, now_ns, False)
        if rule.kind is Kind.CLOCK_SKEW:
            return clock_skew(rule, self.clock_offsets, now_ns)
        if rule.kind is Kind.SILENT:
            heard = {
                scope: (slots := _until(series, now_ns), _heard_ns(series, slots, now_ns))
                for scope, series in self.history.of(rule).items()
            }
            return dict(self._listener.read(rule, heard, self.gauges, firing, now_ns))
        readings: Readings = {
            scope: self._check(rule, scope, series, firing.get(scope), now_ns)
            for scope, series in self.history.of(rule).items()
            if rule.covers(scope)
        }
        if rule.kind is Kind.ERRORS:
            readings |= self.gauges.errors(rule, firing, now_ns, any(readings.values()))
        return readings | self._of_scrapes(rule, firing, now_ns, any(readings.values()))

    def _of_scrapes(self, rule: Rule, firing: Mapping[Scope, Alert], now_ns: int, judged: bool) -> Readings:
        """Scrapes are judged only where the spans cannot be."""
        if not scraped.can_judge(rule):
            return {}
        since_ns = now_ns - round((_COUNTED_S + self._lag_s) * SECOND)
        counted = None if judged else self.gauges.completed(since_ns, now_ns)
        slots = (
            each.slots.between(since_ns // SLOT_NS, now_ns // SLOT_NS + 1)
            for each in self.history.of(rule).values()
        )
        needed = (
            counted is not None
            and sum(each.column(Column.REQUESTS).sum() for each in slots) <= _TRACED * counted
        )
        return self.rounds.read(rule, needed, firing, now_ns)

    def _recent(self, rule: Rule, series: Series, now_ns: int) -> Slots | None:
        """They end at the scope's newest request, so a source that is always late is still judged."""
        slots = _until(series, now_ns)
        is_quiet = now_ns - _heard_ns(series, slots, now_ns) > (rule.window_s + self._lag_s) * SECOND
        is_too_late = now_ns - slots.stop * SLOT_NS > (LATE_S + self._lag_s) * SECOND
        return None if is_quiet or is_too_late else slots

    def _check(
        self, rule: Rule, scope: Scope, series: Series, firing: Alert | None, now_ns: int
    ) -> Reading | None:
        if (slots := self._recent(rule, series, now_ns)) is None:
            return None
        if rule.kind is Kind.ERRORS:
            return checks.errors(rule, slots, firing)
        if rule.kind is Kind.SLO_BURN:
            return checks.slo_burn(rule, slots, firing)
        usual = (firing and firing.reference) or self.baselines.of(rule, scope, slots)
        if rule.kind is Kind.MIXED_BATCH:
            relearning = usual is None and firing is None and self.baselines.excluded_ranges(rule, scope)
            return None if relearning else checks.mixed_batch(rule, slots, usual, firing)
        if usual is None or not usual.bins:
            return None
        return checks.regression(rule, slots, usual, firing, self.baselines.excluded_ranges(rule, scope))

    def _note(self, rule: Rule, readings: Readings) -> None:
        note = None
        if any(readings.values()):
            self.judged.add(rule.name)
            if grouping_of(rule) in self.history.crowded:
                note = "It has too many scopes, and some are not watched; split it by fewer labels."
        elif rule.kind in DIAGNOSING and rule.name in self.rounds.wanted:
            note = self.rounds.notes.get(rule.name, "It waits for a diagnosis of the latest minutes.")
        elif rule.kind is Kind.SCRAPED_FAULT:
            note = "It judges only an engine that is scraped, and sends few spans or none."
        elif rule.kind in GAUGES:
            what = "GPU memory" if rule.kind is Kind.GPU_MEMORY else "the KV cache"
            note = f"It has no recent samples of {what}."
        elif readings and rule.kind is Kind.REGRESSION:
            needs = (
                "this model in its baseline" if rule.baseline else "about seven calm minutes to learn from"
            )
            note = f"It needs {needs}, and 20 recent requests."
        elif readings and rule.kind is Kind.ERRORS:
            note = "It sees no recent source that reports failures; a /metrics scrape would."
        else:
            note = "It has too few recent requests."
        self.notes = (
            {**self.notes, rule.name: note}
            if note
            else {n: t for n, t in self.notes.items() if n != rule.name}
        )


def _until(series: Series, now_ns: int) -> Slots:
    """Up to the newest request that has ended by now. Those of a fast clock wait for their time."""
    slots = series.slots.between(series.slots.first, min(series.newest, now_ns // SLOT_NS + 1))
    if slots.stop < series.newest and len(slots.counts) and not slots.counts[-1, Column.REQUESTS]:
        occupied = np.flatnonzero(slots.column(Column.REQUESTS))
        return slots.between(slots.first, slots.first + (int(occupied[-1]) + 1 if len(occupied) else 0))
    return slots


def _heard_ns(series: Series, slots: Slots, now_ns: int) -> int:
    if slots.stop == series.newest:
        return min(series.heard_ns, now_ns)
    return min(slots.stop * SLOT_NS, now_ns) if len(slots.counts) else 0
