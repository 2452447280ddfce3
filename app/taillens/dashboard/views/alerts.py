"""What is firing, what fired before, what is silenced, and who gets told."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import streamlit as st

from taillens.alerts import formats
from taillens.alerts.report import deliveries_table, entries_table
from taillens.alerts.status import Entry, Notice, Status
from taillens.base.escaping import for_markdown
from taillens.base.times import parse_duration_s
from taillens.base.zones import Zone
from taillens.dashboard import alert_settings, browser, url, widgets
from taillens.dashboard.cache import REFRESH_S
from taillens.dashboard.context import Context
from taillens.render.phrases import assignments
from taillens_data.errors import InputError
from taillens_data.store.alerts import Silence
from taillens_diagnosis.alerts.rules import LEARNING, Severity
from taillens_diagnosis.alerts.states import State
from taillens_diagnosis.core.words import count, duration

_MOST_CARDS = 10
_ACCEPT = "Ends the incident, and lets the rolling baseline learn today's latencies."
_SILENCED = (
    "A silenced alert is still evaluated and recorded, but nobody is told that it began. "
    "If Alertmanager has it already, silence it there too."
)
_LENGTHS = ("1h", "4h", "1d", "7d")


def firing_count(context: Context) -> int:
    return sum(entry.state is State.FIRING for entry in context.services.alerts.status().alerts)


def show(context: Context) -> None:
    browser.every(REFRESH_S, "alerts", lambda _: _page(context, context.zone))


def _page(context: Context, zone: Zone) -> None:
    status = context.services.alerts.status()
    with st.container():  # of its own, so that the form below keeps its place and what was typed in it
        _now(context, zone, status)
    alert_settings.receivers(context, status)
    alert_settings.rules(context, status)
    _silences(context, status)
    _history(context, status)


def _now(context: Context, zone: Zone, status: Status) -> None:
    firing = [entry for entry in status.alerts if entry.state is State.FIRING]
    pending = [entry for entry in status.alerts if entry.state is State.PENDING]
    with st.container(gap="xxsmall"):
        widgets.sentence(_sentence(status, len(firing), len(pending)))
        if status.evaluated_ns is not None:
            widgets.caption(f"Rules were last evaluated {_ago(status.evaluated_ns)}, on live runs only.")
    widgets.warnings(filter(None, [status.problem]))
    incidents = {entry.notice.incident: entry for entry in reversed(firing) if entry.notice}
    for entry in list(incidents.values())[:_MOST_CARDS]:
        assert entry.notice is not None
        _incident(context, zone, entry.notice, entry.silenced, _told(status, entry.notice))
    if len(status.alerts) > min(len(incidents), _MOST_CARDS):
        widgets.heading("Firing and pending")
        _entries(context, status.alerts, "alerts")


def _history(context: Context, status: Status) -> None:
    with widgets.section("History"):
        if status.history:
            _entries(context, status.history, "alert-history")
        else:
            st.caption("No alert has fired yet.")
    if status.deliveries:
        table = deliveries_table(status.deliveries, context.zone)
        with widgets.section(table.title):
            widgets.table(table, "deliveries", rows=6)


def _told(status: Status, notice: Notice) -> str:
    tries = [each for each in reversed(status.deliveries) if each.incident == notice.incident]
    reached = dict.fromkeys(each.receiver for each in tries if not each.problem)
    missed = {each.receiver: each.problem for each in tries if each.receiver not in reached}
    told = f"{', '.join(reached)}." if reached else "No delivery is on record."
    return " ".join([told, *(f"Not delivered to {name}: {problem}" for name, problem in missed.items())])


def _sentence(status: Status, firing: int, pending: int) -> str:
    waiting = f" {pending:,} pending." if pending else ""
    if firing:
        return f"{count(firing, 'alert')} firing.{waiting}"
    if status.problem or status.evaluated_ns is None:
        return f"The rules {'are not being evaluated' if status.problem else 'have not been evaluated yet'}."
    unknown = sum(rule.state == "unknown" for rule in status.rules)
    unsure = f" {unknown} of {count(len(status.rules), 'rule')} cannot tell yet." if unknown else ""
    return f"Nothing is firing.{waiting}{unsure}"


def _incident(context: Context, zone: Zone, notice: Notice, silenced: bool, told: str) -> None:
    color = "red" if notice.severity is Severity.CRITICAL else "orange"
    service, incident = context.services.alerts, notice.incident
    with st.container(border=True, gap="xsmall"):
        since = f"since {zone.exact(notice.started_ns)[:19]} {zone.label}{', silenced' if silenced else ''}"
        title = for_markdown(formats.title(notice))
        st.markdown(f":{color}[**{title}**] &ensp; :gray[{for_markdown(since)}]")
        st.markdown(widgets.labelled([*formats.lines(notice), ("Told", told)]))
        with widgets.row(), widgets.showing_errors():
            context.link("overview", "Diagnose this window", _window(notice), ":material/troubleshoot:")
            if not silenced and context.action("Silence for 1 h", key=f"silence-{incident}", size="small"):
                service.silence({"rule": notice.rule, **notice.labels}, 3600, f"incident {incident}")
                st.rerun()
            accept = partial(context.action, key=f"accept-{incident}", help=_ACCEPT, size="small")
            if notice.kind in LEARNING and accept("Accept as normal"):
                service.accept(incident)
                st.toast("It will end at the next evaluation.")


def _window(notice: Notice) -> url.Changes:
    """Exactly the link that its receivers got."""
    return {**dict.fromkeys((*url.OF_A_RUN, "length", "metric", "percentile")), **notice.query}


def _entries(context: Context, entries: Sequence[Entry], name: str) -> None:
    def follow(row: int) -> None:
        if notice := entries[row].notice:
            context.go("overview", _window(notice))

    table, openable = entries_table(name, entries, context.zone), [bool(entry.notice) for entry in entries]
    widgets.table(table, name, on_open=follow, openable=openable, rows=8)


def _silences(context: Context, status: Status) -> None:
    service = context.services.alerts
    with widgets.section("Silences", _SILENCED), widgets.showing_errors():
        with st.container(gap="xsmall"):
            for silence in status.silences[: widgets.MOST_ROWS]:
                _silence(context, silence, status.alerts)
        with st.form("silence", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
            rules, labels = [rule.name for rule in status.rules], service.labels()
            rule = st.selectbox("Rule", rules, None, placeholder="All rules", width=160)
            label = st.selectbox("Only where", [name for name in labels if name != "rule"], width=130)
            value = st.text_input("is", width=180).strip()
            length = st.selectbox("For", _LENGTHS, accept_new_options=True, width=100)
            comment = st.text_input("Comment")
            added = context.action("Add silence", st.form_submit_button)
        if added:
            matchers = {name: text for name, text in (("rule", rule), (label, value)) if text}
            service.silence(matchers, parse_duration_s(length or ""), comment.strip())
            st.rerun()


def _silence(context: Context, silence: Silence, alerts: Sequence[Entry]) -> None:
    with widgets.row():
        if context.action("End", key=f"end-{silence.id}", size="small"):
            with suppress(InputError):  # someone else has ended it
                context.services.alerts.end_silence(silence.id)
            st.rerun()
        covered = for_markdown(assignments(silence.matchers) or "Everything")
        until = f"until {context.zone.exact(silence.until_ns)[:16]} {context.zone.label}"
        held = sum(silence.covers({"rule": a.rule, "severity": a.severity, **a.labels}) for a in alerts)
        now = f"It covers {count(held, 'alert') if held else 'no alert'} now."
        st.markdown(f"**{covered}** {for_markdown(f'{until}. {now} {silence.comment}')}")


def _ago(time_ns: int) -> str:
    return f"{duration(max(time.time_ns() - time_ns, 0) / 1e6)} ago"
