"""Gathers alerts into incidents, so that one incident gives one notification, however many rules see it."""

import csv
import hashlib
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from urllib.parse import urlencode

from taillens.alerts.records import Record
from taillens.alerts.status import Notice, Silence
from taillens.base.times import SECOND, timestamp_s
from taillens_diagnosis.alerts.baselines import Key
from taillens_diagnosis.alerts.results import Explanation
from taillens_diagnosis.alerts.rules import (
    DIAGNOSING,
    LEARNING,
    NO_VALUE,
    SELF_CHECKS,
    SLOWING,
    Kind,
    Rule,
    Scope,
    Severity,
    overlap,
)
from taillens_diagnosis.alerts.scraped import KINDS, SEEN_IN_METRICS
from taillens_diagnosis.alerts.states import Alert, State

_TOGETHER_S = 300  # latency alerts that start so close are one incident
_SAME_CAUSE_S = 1800
_MOST_NAMED = 5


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
        self.records: dict[Key, Record] = {_key(record.alert): record for record in records}

    def update(
        self, alive: Iterable[Alert], changed: Sequence[Alert], silences: Sequence[Silence], now_ns: int
    ) -> tuple[list[Record], list[Notice]]:
        """Takes in a pass. Gives the records that changed state, and the notices to send."""
        before = self.records
        self.records = {
            _key(alert): replace(old, alert=alert)
            if (old := before.get(_key(alert)))
            else _record(self._rules[alert.rule], alert)
            for alert in alive
        }
        firing = [alert for alert in changed if alert.state is State.FIRING]
        for alert in sorted(
            firing, key=lambda each: not self._rules[each.rule].severity.at_least(Severity.CRITICAL)
        ):
            self._assign_incident(alert, silences, now_ns)
        new_notices = self._due_notices(silences)
        ended = [replace(before[_key(a)], alert=a) for a in changed if a.state is State.RESOLVED]
        still_open = {notice.incident for notice in self.open()}
        closed = {
            record.notice.incident: replace(record.notice, resolved_ns=now_ns, ending=record.alert.ending)
            for record in ended
            if record.notice and record.told and record.notice.incident not in still_open
        }
        begun = [self.records[_key(alert)] for alert in changed if alert.state is not State.RESOLVED]
        return [*ended, *begun], [*closed.values(), *new_notices]

    def open(self) -> list[Notice]:
        """The notices that were sent, of incidents that have not ended."""
        told = (record.notice for record in self.records.values() if record.told)
        return list({notice.incident: notice for notice in told if notice}.values())

    def _assign_incident(self, alert: Alert, silences: Sequence[Silence], now_ns: int) -> None:
        rule, record = self._rules[alert.rule], self.records[_key(alert)]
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
        member = member or next((each for each in near if _related(rule, each[1], now_ns)), None)
        if member is None:
            explanation = self._explain(rule, alert)
            member = next((each for each in near if _same_cause(explanation, each[1], now_ns)), None)
            if member is None:
                self.records[_key(alert)] = replace(record, notice=self._notice(rule, alert, explanation))
                return
        self._join(record, *member)

    def _place(self, alert: Alert) -> Scope:
        """Its scope, with one name for a replica, a source and a device."""
        named = (("replica" if name in ("source", "device") else name, value) for name, value in alert.scope)
        return (*named, *((label, NO_VALUE) for label in self._rules[alert.rule].lacking(alert.scope)))

    def _join(self, record: Record, member: Record, notice: Notice) -> None:
        if not member.told:
            members = sum(
                1 for each in self.records.values() if each.notice and each.notice.incident == notice.incident
            )
            where = "".join(f", {name} {value}" for name, value in record.alert.scope)
            line = f"{record.alert.rule}{where}: {record.alert.reading.text}"
            last = line if members <= _MOST_NAMED else f"And {members - _MOST_NAMED:,} more."
            notice = replace(notice, also=(*notice.also[:_MOST_NAMED], last))
        self.records[_key(record.alert)] = replace(record, notice=notice, told=member.told)
        self._update_members(notice, member.told)

    def _due_notices(self, silences: Sequence[Silence]) -> list[Notice]:
        """New incidents, and those that outlasted a silence."""
        due = {
            record.notice.incident: record.notice
            for record in self.records.values()
            if record.notice and not record.told and not record.silenced(silences)
        }
        for notice in due.values():
            self._update_members(notice, True)
        return list(due.values())

    def _update_members(self, notice: Notice, told: bool) -> None:
        for key, record in self.records.items():
            if record.notice and record.notice.incident == notice.incident:
                self.records[key] = replace(record, notice=notice, told=told)

    def _notice(self, rule: Rule, alert: Alert, explanation: Explanation) -> Notice:
        reading, labels = alert.reading, dict(alert.scope)
        # A source that went silent has requests only before then, and scrapes need calm ones beside them.
        earlier = rule.kind is Kind.SILENT or (rule.kind in KINDS and SEEN_IN_METRICS in alert.scope)
        since_ns = reading.since_ns - 300 * SECOND * earlier
        query = {
            "run": self._run,
            "since": timestamp_s(since_ns),
            "until": timestamp_s(reading.until_ns + SECOND - 1),
        }
        query |= {"metric": reading.metric.value} if reading.metric else {}
        # What the diagnosis saw of a replica, it saw beside its peers.
        filters = ("model",) if rule.kind in DIAGNOSING else ("model", "replica", "length")
        query |= {name: labels[name] for name in filters if name in labels}
        if where := rule.where_of(alert.scope):
            csv.writer(line := io.StringIO()).writerow(f"{name}={value}" for name, value in where)
            query["where"] = line.getvalue().removesuffix("\r\n")
        incident = hashlib.sha256(repr((self._run, *_key(alert), alert.since_ns)).encode()).hexdigest()[:8]
        link = self._url and f"{self._url.rstrip('/')}/?{urlencode(query)}"
        if rule.kind in SELF_CHECKS:  # it is about no window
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
    """One rule on many replicas at once. The server's own parts each have a remedy of their own."""
    return notice.started_ns == now_ns and notice.rule == rule.name and rule.kind not in SELF_CHECKS


def _related(rule: Rule, notice: Notice, now_ns: int) -> bool:
    """The same trouble seen another way, within minutes."""
    related = (rule.kind in SLOWING and notice.kind in SLOWING) or rule.kind is notice.kind
    return related and now_ns - notice.started_ns <= _TOGETHER_S * SECOND


def _same_cause(found: Explanation, notice: Notice, now_ns: int) -> bool:
    """Only for a while, or an alert that never ends would keep later incidents from being told."""
    alike = found.cause is not None and found.cause is notice.explanation.cause
    return alike and now_ns - notice.started_ns <= _SAME_CAUSE_S * SECOND


def _record(rule: Rule, alert: Alert) -> Record:
    return Record(alert, rule.severity, rule.kind in LEARNING and rule.baseline is None)


def _key(alert: Alert) -> Key:
    return alert.rule, alert.scope
