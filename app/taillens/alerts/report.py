"""The alerts' tables, and the reports that `taillens alerts` prints."""

from collections.abc import Sequence

from taillens.alerts.formats import lines, title
from taillens.alerts.replay import Replayed
from taillens.alerts.status import Delivery, Entry, Status
from taillens.base.times import format_time
from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.table import Table
from taillens.render.terminal.layout import Report, heading, labelled, plain, table
from taillens_diagnosis.alerts.states import ACCEPTED, State
from taillens_diagnosis.core.words import count

_MOST_HISTORY = 15
_SHORT_S = 90


def status_report(status: Status) -> Report:
    evaluated = (
        f"The rules were last evaluated at {format_time(status.evaluated_ns)} UTC."
        if status.evaluated_ns
        else ""
    )
    yield plain(status.problem or evaluated or "The rules have not been evaluated yet.")
    if not status.alerts:
        yield heading("No alert is pending or firing.")
    yield from table(entries_table("Alerts", status.alerts, Zone()))
    yield from table(rules_table(status).without("Severity", "For each"))
    silences = [
        [
            each.id,
            phrases.assignments(each.matchers) or "everything",
            format_time(each.until_ns),
            each.comment,
        ]
        for each in status.silences
    ]
    yield from table(Table("Silences", ["Id", "Of", "Until (UTC)", "Comment"], silences))
    yield from table(receivers_table(status))
    yield from table(deliveries_table(status.deliveries[:_MOST_HISTORY], Zone()))
    if status.rules and not status.receivers:
        yield heading("No receiver is set, so alerts show only here, on the dashboard and in the log.")
    yield from table(entries_table("History, the latest first", status.history[:_MOST_HISTORY], Zone()))


def replay_report(result: Replayed, source: str) -> Report:
    requests = "" if result.requests is None else f"{count(result.requests, 'request')}, "
    yield plain(f"{source}: {requests}{phrases.period(result.period)}")
    incidents = sum(notice.resolved_ns is None for notice in result.notifications)
    yield heading(
        f"{count(incidents, 'incident')} would have been told." if incidents else "Nothing would have fired."
    )
    if not incidents and (result.period.duration_s or 0) < _SHORT_S:
        yield plain(
            "The rules ask for a minute or more of trouble. For so short a run, use `taillens diagnose`."
        )
    yield from table(entries_table("", result.history, Zone()))
    for notice in result.notifications:
        yield heading(f"{format_time(notice.resolved_ns or notice.started_ns)}  {title(notice)}")
        yield labelled(lines(notice))
    if result.never_judged:
        yield heading("Rules that could not judge")
        yield labelled(result.never_judged.items())


def entries_table(title: str, entries: Sequence[Entry], zone: Zone) -> Table:
    rows = [
        [
            zone.exact(each.time_ns)[:19],
            ("accepted" if each.summary == ACCEPTED else each.state)
            + (", silenced" if each.silenced else ""),
            each.notice.incident if each.notice else None,
            each.rule,
            phrases.assignments(each.labels) or "all requests",
            each.summary,
        ]
        for each in entries
    ]
    return Table(title, [f"Time ({zone.label})", "State", "Incident", "Rule", "Of", "What"], rows).known()


def rules_table(status: Status) -> Table:
    rows = []
    for each in status.rules:
        state = each.state.upper() if each.state == State.FIRING else each.state
        rows.append([each.name, state, str(each.severity), ", ".join(each.by), each.description, each.note])
    return Table("Rules", ["Rule", "State", "Severity", "For each", "Fires when", "Note"], rows).known()


def receivers_table(status: Status) -> Table:
    tried = {each.receiver for each in status.deliveries}
    rows = [
        (
            each.name,
            each.kind,
            each.waiting,
            each.problem or ("delivered" if each.name in tried else "none yet"),
        )
        for each in status.receivers
    ]
    return Table("Receivers", ["Receiver", "Kind", "Waiting", "Last delivery"], rows)


def deliveries_table(deliveries: Sequence[Delivery], zone: Zone) -> Table:
    rows = [
        (
            zone.exact(each.time_ns)[:19],
            each.receiver,
            f"incident {each.incident} {'began' if each.state is State.FIRING else 'ended'}"
            if each.incident
            else "a trial",
            f"Not delivered. {each.problem}" if each.problem else "Delivered.",
        )
        for each in deliveries
    ]
    return Table("Who was told what", [f"Time ({zone.label})", "Receiver", "Notice", "Outcome"], rows)
