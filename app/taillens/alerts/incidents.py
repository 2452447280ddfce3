"""Gathers alerts into incidents, so that one incident gives one notification, however many rules see it."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from urllib.parse import urlencode

from taillens.alerts.status import Explanation, Notice, Record
from taillens.base.escaping import csv_line
from taillens.base.times import SECOND, timestamp_s
from taillens_data.store.alerts import Silence
from taillens_diagnosis.alerts import rules as kinds
from taillens_diagnosis.alerts.rules import NO_VALUE, Kind, Rule, Scope, Severity, overlap
from taillens_diagnosis.alerts.states import Alert, Key, State
from taillens_diagnosis.core.causes import Cause

_TOGETHER_S = 300  # latency alerts that start so close are one incident, unless their causes differ
_SAME_CAUSE_S = 1800
_MOST_NAMED = 5
_EARLIER_NS = 300 * SECOND


class Incidents:
    def __init__(
        self,
        rules: Sequence[Rule],
        run: str,
        url: str | None,
        explain: Callable[[Rule, Alert], Explanation],
        records: Iterable[Record] = (),
    ) -> None:
        self._rules = {rule.name: rule for rule in rules}
        self._run, self._url, self._explain = run, url, explain
        self.records: dict[Key, Record] = {record.alert.key: record for record in records}

    def update(
        self, alive: Iterable[Alert], changed: Sequence[Alert], silences: Sequence[Silence], now_ns: int
    ) -> tuple[list[Record], list[Notice]]:
        """Takes in a pass. Gives the records that changed state, and the notices to send."""
        before = self.records
        self.records = {alert.key: self._record(alert, before.get(alert.key)) for alert in alive}
        firing = [alert for alert in changed if alert.state is State.FIRING]
        for alert in sorted(firing, key=lambda each: self._rules[each.rule].severity is Severity.WARNING):
            self._assign_incident(alert, silences, now_ns)
        new_notices = self._due_notices(silences)
        ended = [replace(before[a.key], alert=a) for a in changed if a.state is State.RESOLVED]
        still_open = {notice.incident for notice in self.open()}
        closed = {
            record.notice.incident: replace(record.notice, resolved_ns=now_ns, ending=record.alert.ending)
            for record in ended
            if record.notice and record.told and record.notice.incident not in still_open
        }
        begun = [self.records[alert.key] for alert in changed if alert.state is not State.RESOLVED]
        return [*ended, *begun], [*closed.values(), *new_notices]

    def open(self) -> list[Notice]:
        """The notices that were sent, of incidents that have not ended."""
        told = (record.notice for record in self.records.values() if record.told)
        return list({notice.incident: notice for notice in told if notice}.values())

    def _record(self, alert: Alert, old: Record | None) -> Record:
        rule = self._rules[alert.rule]
        rolling = rule.kind in kinds.LEARNING and rule.baseline is None
        return replace(old, alert=alert) if old else Record(alert, rule.severity, rolling)

    def _members(self, notice: Notice) -> list[Record]:
        return [record for record in self.records.values() if record.incident == notice.incident]

    def _assign_incident(self, alert: Alert, silences: Sequence[Silence], now_ns: int) -> None:
        rule, record = self._rules[alert.rule], self.records[alert.key]
        silenced = record.silenced(silences)
        # Joining an incident whose notice was silenced would hide this alert too.
        candidates = [
            (other, other.notice)
            for other in self.records.values()
            if other.notice and other.notice.severity.at_least(rule.severity)
            if (other.told and not silenced) or (not other.told and other.silenced(silences) == silenced)
        ]
        near = [each for each in candidates if overlap(self._place(alert), self._place(each[0].alert))]
        member = next((each for each in candidates if _same_pass(rule, each[1], now_ns)), None)
        if member is None:
            explanation = self._explain(rule, alert)
            member = next((each for each in near if _same_incident(rule, explanation, each[1], now_ns)), None)
            if member is None:
                self.records[alert.key] = replace(record, notice=self._notice(rule, alert, explanation))
                return
        self._join(record, *member)

    def _place(self, alert: Alert) -> Scope:
        """The alert's scope, in which a source or a device counts as a replica."""
        named = (("replica" if name in ("source", "device") else name, value) for name, value in alert.scope)
        return (*named, *((label, NO_VALUE) for label in self._rules[alert.rule].lacking(alert.scope)))

    def _join(self, record: Record, member: Record, notice: Notice) -> None:
        members = self._members(notice)
        if not member.told:
            where = "".join(f", {name} {value}" for name, value in record.alert.scope)
            line = f"{record.alert.rule}{where}: {record.alert.reading.text}"
            last = line if len(members) <= _MOST_NAMED else f"And {len(members) - _MOST_NAMED:,} more."
            notice = replace(notice, also=(*notice.also[:_MOST_NAMED], last))
        for each in (*members, record):
            self.records[each.alert.key] = replace(each, notice=notice, told=member.told)

    def _due_notices(self, silences: Sequence[Silence]) -> list[Notice]:
        """New incidents, and those that outlasted a silence."""
        due = {
            record.notice.incident: record.notice
            for record in self.records.values()
            if record.notice and not record.told and not record.silenced(silences)
        }
        for notice in due.values():
            self.records |= {each.alert.key: replace(each, told=True) for each in self._members(notice)}
        return list(due.values())

    def _notice(self, rule: Rule, alert: Alert, explanation: Explanation) -> Notice:
        reading, labels = alert.reading, dict(alert.scope)
        # The link starts earlier: a silent source has no later requests, and scrapes need a baseline.
        is_earlier = rule.kind is Kind.SILENT or rule.reads_scrapes(alert.scope)
        since = timestamp_s(reading.since_ns - _EARLIER_NS if is_earlier else reading.since_ns)
        query = {"run": self._run, "since": since, "until": timestamp_s(reading.until_ns + SECOND - 1)}
        query |= {"metric": reading.metric.value} if reading.metric else {}
        # The diagnosis compared the replica with its peers, so the link must not filter them out.
        filters = ("model",) if rule.kind in kinds.DIAGNOSING else ("model", "replica", "length")
        query |= {name: labels[name] for name in filters if name in labels}
        if where := rule.where_of(alert.scope):
            query["where"] = csv_line(f"{name}={value}" for name, value in where)
        incident = hashlib.sha256(repr((self._run, *alert.key, alert.since_ns)).encode()).hexdigest()[:8]
        link = self._url and f"{self._url.rstrip('/')}/?{urlencode(query)}"
        if rule.kind in kinds.SELF_CHECKS:  # it is about no window
            query, link = {"run": self._run}, self._url
        return Notice(
            incident,
            rule.name,
            rule.kind,
            rule.severity,
            self._run,
            labels,
            alert.since_ns,
            reading.text,
            (),
            explanation,
            query,
            link,
        )


def _same_pass(rule: Rule, notice: Notice, now_ns: int) -> bool:
    """Whether one rule fired on many replicas at once. Self-checks stay apart, as their remedies differ."""
    return notice.started_ns == now_ns and notice.rule == rule.name and rule.kind not in kinds.SELF_CHECKS


def _same_incident(rule: Rule, found: Explanation, notice: Notice, now_ns: int) -> bool:
    """An incident takes in related alerts for a limited time, or a lasting one would hide later ones."""
    age_s = (now_ns - notice.started_ns) / SECOND
    if {found.cause, notice.explanation.cause}.isdisjoint((None, Cause.UNEXPLAINED)):
        return found.cause is notice.explanation.cause and age_s <= _SAME_CAUSE_S
    related = (rule.kind in kinds.SLOWING and notice.kind in kinds.SLOWING) or rule.kind is notice.kind
    return related and age_s <= _TOGETHER_S
