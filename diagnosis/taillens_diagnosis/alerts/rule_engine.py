"""The rules applied to one run. The caller brings the data and the time, so a week takes no week to test."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from taillens_data.tables import SAMPLES
from taillens_data.window import ClockOffset
from taillens_diagnosis.alerts import checks, findings, scraped
from taillens_diagnosis.alerts.baselines import Baselines
from taillens_diagnosis.alerts.gauges import Device, Gauges, reserves_all_memory
from taillens_diagnosis.alerts.rounds import Judgement, Judgements, Round, RoundCheck
from taillens_diagnosis.alerts.rules import (
    DIAGNOSING,
    GAUGES,
    LEARNING,
    SELF_CHECKS,
    Component,
    Kind,
    Rule,
    Scope,
    overlap,
)
from taillens_diagnosis.alerts.senders import AbsenceCheck, clock_skew
from taillens_diagnosis.alerts.slots import (
    LATE_S,
    SLOT_NS,
    History,
    Reports,
    between,
    end_slots,
    slots_in,
    stop_of,
)
from taillens_diagnosis.alerts.states import ACCEPTED, CALM, Alert, Key, Reading, State, advance, resolved
from taillens_diagnosis.core.arrays import SECOND
from taillens_diagnosis.core.options import EXPORT_DELAY_NS
from taillens_diagnosis.core.thresholds import MAJORITY
from taillens_diagnosis.core.traffic import Traffic
from taillens_diagnosis.whatif.changes import STATIC_POLICIES

Readings = dict[Scope, Reading | None]

_COUNTED_S = 120  # over which the spans are set against the engines' counters
_CHUNK = slots_in(600)  # of a recording, counted at a time
_MARGIN = slots_in(30)  # around a chunk, for the long requests that delayed its own
_LONGEST_GAP = slots_in(2 * 3600)  # in a recording; the rest of one is skipped
_ROUND = slots_in(60)  # half as often as in a server, since each is a diagnosis
_MOST_HOLD_S = 40  # after a recording's end, which must not count as silence
# Why a rule of this kind has nothing to judge, if not for a lack of requests.
_UNJUDGED = {
    Kind.SCRAPED_FAULT: "It judges only an engine that is scraped, and sends few spans or none.",
    Kind.GPU_MEMORY: "It has no recent samples of GPU memory.",
    Kind.KV_CACHE: "It has no recent samples of the KV cache.",
}


class RuleEngine:
    """`lag_s` is how late data comes by design, as from another collector."""

    def __init__(
        self, rules: Sequence[Rule], started_ns: int, lag_s: float = 0, alerts: Iterable[Alert] = ()
    ) -> None:
        self.rules = rules
        self.history, self.baselines = History(rules), Baselines(rules)
        self.gauges, self.rounds = Gauges(SAMPLES.empty_table()), RoundCheck(self._judge)
        self.conditions: Mapping[str, str] = {}  # of the run
        self.clock_offsets: Sequence[ClockOffset] = ()
        self.problems: Mapping[Component, str] = {}  # of the server itself
        self.alerts: dict[Key, Alert] = {alert.key: alert for alert in alerts}
        self.notes: dict[str, str | None] = {}  # why a rule could not judge, if it could not
        self.judged: set[str] = set()  # the rules that ever could
        self._started_ns, self._lag_s = started_ns, lag_s
        self._had_room: set[Device] = set()
        self._absence = AbsenceCheck(started_ns, lag_s)

    def add(self, requests: pa.Table, first: int, stop: int, now_ns: int | None) -> None:
        self.history.add(requests, first, stop, now_ns, self.conditions.get("policy") in STATIC_POLICIES)

    def evaluate(self, now_ns: int) -> list[Alert]:
        """The alerts that changed state."""
        changed, alive = [], set[Key]()
        self._absence.excuse(self.problems, now_ns)
        names = {rule.name for rule in self.rules}
        for key in [key for key in self.alerts if key[0] not in names]:
            gone = self.alerts.pop(key)
            if gone.state is State.FIRING:
                changed.append(resolved(gone, now_ns, "Its rule was removed."))
        for rule in self.rules:
            own = {scope: alert for (name, scope), alert in self.alerts.items() if name == rule.name}
            firing = {scope: alert for scope, alert in own.items() if alert.state is State.FIRING}
            readings = {s: each for s, each in self._read(rule, firing, now_ns).items() if rule.covers(s)}
            self.notes[rule.name] = self._note(rule, readings)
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

    def play(
        self,
        requests: pa.Table,
        interval_s: float,
        diagnose: Callable[[int], Round] | None = None,
        period_ns: tuple[int, int] | None = None,
    ) -> Iterator[tuple[int, list[Alert]]]:
        """The passes over a recording that changed something, each with the time a server would have made it.

        The default period is that of the requests, and long enough after it for what is pending to fire.
        `diagnose` makes the round of a time. Without it, the rules that read a round do not judge.
        """
        ends, step = end_slots(Traffic.of(requests)), slots_in(interval_s)
        ends = ends[order := np.argsort(ends, kind="stable")]
        hold = slots_in(min(max((rule.for_s for rule in self.rules), default=0), _MOST_HOLD_S)) + step + 1
        first, stop = (
            [ns // SLOT_NS for ns in period_ns] if period_ns else (int(ends[0]), int(ends[-1]) + hold)
        )
        while first < stop:
            until = min(first + _CHUNK, stop)
            low, high = ends.searchsorted([first - _MARGIN, until + _MARGIN])
            self.add(requests.take(order[low:high]), first, until, None)
            for slot in range(first + -first % step, until, step):
                now_ns = (slot + 1) * SLOT_NS - 1
                if diagnose and self.rounds.wanted and slot % _ROUND < step:
                    self.rounds.judge(diagnose(now_ns))
                if changed := self.evaluate(now_ns):
                    yield now_ns + 1 + EXPORT_DELAY_NS, changed
            first = (
                int(ends[high]) if 0 < high < len(ends) and until - ends[high - 1] > _LONGEST_GAP else until
            )

    def _judge(self, rule: Rule, found: Round, before: Judgements) -> Iterator[tuple[Scope, Judgement]]:
        if rule.kind in DIAGNOSING:
            return findings.judge(rule, found, before, self._lag_s)
        return scraped.judge(rule, found, before)

    def _keep(self, rule: Rule, scope: Scope, alert: Alert | None, now_ns: int) -> Alert | None:
        self.alerts.pop((rule.name, scope), None)
        is_new = alert and alert.since_ns == now_ns and alert.state is not State.PENDING
        own = self.history.of(rule, now_ns).get(scope) if is_new and rule.kind in LEARNING else None
        if alert and alert.state is State.RESOLVED:
            self.baselines.remember(alert, min(stop_of(own.slots) * SLOT_NS, now_ns) if own else now_ns)
        elif alert:
            alert = replace(alert, reference=self.baselines.of(rule, scope, own.slots)) if own else alert
            self.alerts[alert.key] = alert
        return alert

    def _read(self, rule: Rule, firing: Mapping[Scope, Alert], now_ns: int) -> Readings:
        if rule.kind in SELF_CHECKS:
            failing = {part: Reading(True, text, now_ns, now_ns) for part, text in self.problems.items()}
            return {(("component", part.value),): failing.get(part, CALM) for part in SELF_CHECKS[rule.kind]}
        if rule.kind in GAUGES:
            reserves_all = reserves_all_memory(self.history.engines, self.conditions)
            return dict(self.gauges.watermarks(rule, firing, now_ns, reserves_all, self._had_room))
        if rule.kind is Kind.CLOCK_SKEW:
            return clock_skew(rule, self.clock_offsets, now_ns)
        every = self.history.of(rule, now_ns)
        if rule.kind is Kind.SILENT:
            return dict(self._absence.read(rule, every, self.gauges, firing, now_ns))
        if rule.kind in DIAGNOSING:
            models = tuple(pair for pair in rule.match.items() if pair[0] == "model")
            own = (reports for scope, reports in every.items() if overlap(scope, models))
            return self.rounds.read(rule, any(self._is_recent(rule, e, now_ns) for e in own), firing, now_ns)
        readings: Readings = {
            scope: self._check(rule, scope, reports, firing.get(scope), now_ns)
            for scope, reports in every.items()
            if rule.covers(scope) and rule.kind is not Kind.SCRAPED_FAULT
        }
        judged = any(readings.values())
        if rule.kind is Kind.ERRORS:
            return readings | self.gauges.errors(rule, firing, now_ns, judged)
        # Scrapes are judged only where the spans cannot be.
        wanted = scraped.can_judge(rule) and not judged and self._has_few_spans(every.values(), now_ns)
        return readings | self.rounds.read(rule, wanted, firing, now_ns)

    def _has_few_spans(self, every: Iterable[Reports], now_ns: int) -> bool:
        since_ns = now_ns - round((_COUNTED_S + self._lag_s) * SECOND)
        recent = (between(slots, since_ns // SLOT_NS, stop_of(slots)) for slots, _ in every)
        counted = self.gauges.completed(since_ns, now_ns)
        return counted is not None and sum(slots["requests"].sum() for slots in recent) <= MAJORITY * counted

    def _is_recent(self, rule: Rule, reports: Reports, now_ns: int) -> bool:
        """A window ends at its scope's newest request, so a source that is always late is still judged."""
        is_quiet = now_ns - reports.heard_ns > (rule.window_s + self._lag_s) * SECOND
        return not is_quiet and now_ns - stop_of(reports.slots) * SLOT_NS <= (LATE_S + self._lag_s) * SECOND

    def _check(
        self, rule: Rule, scope: Scope, reports: Reports, firing: Alert | None, now_ns: int
    ) -> Reading | None:
        if not self._is_recent(rule, reports, now_ns):
            return None
        if rule.kind not in LEARNING:
            check = checks.errors if rule.kind is Kind.ERRORS else checks.slo_burn
            return check(rule, reports.slots, firing)
        usual = (firing and firing.reference) or self.baselines.of(rule, scope, reports.slots)
        past = self.baselines.past_alerts.get((rule.name, scope), [])
        if rule.kind is Kind.MIXED_BATCH:
            relearning = past and usual is None and firing is None
            return None if relearning else checks.mixed_batch(rule, reports.slots, usual, firing)
        return checks.regression(rule, reports.slots, usual, firing, past) if usual and usual.bins else None

    def _note(self, rule: Rule, readings: Readings) -> str | None:
        if any(readings.values()):
            self.judged.add(rule.name)
            full = "It has too many scopes, and more are not watched; split it by fewer labels."
            return full if self.history.is_full(rule) else None
        if rule.kind in DIAGNOSING and rule.name in self.rounds.wanted:
            return self.rounds.notes.get(rule.name, "It waits for a diagnosis of the latest minutes.")
        if readings and rule.kind is Kind.REGRESSION:
            needs = (
                "this model in its baseline" if rule.baseline else "about seven calm minutes to learn from"
            )
            return f"It needs {needs}, and 20 recent requests."
        if readings and rule.kind is Kind.ERRORS:
            return "It sees no recent source that reports failures; a /metrics scrape would."
        return _UNJUDGED.get(rule.kind, "It has too few recent requests.")
