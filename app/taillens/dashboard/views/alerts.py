"""What is firing, what fired before, what is silenced, and who gets told."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import streamlit as st

from taillens.alerts import formats
from taillens.alerts.report import entries_table, receivers_table, rules_table
from taillens.alerts.status import Entry, Notice, Silence, Status
from taillens.base.escaping import for_markdown
from taillens.base.times import parse_duration_s
from taillens.base.zones import Zone
from taillens.dashboard import browser, url, widgets
from taillens.dashboard.cache import REFRESH_S
from taillens.dashboard.context import Context
from taillens.render.phrases import assignments
from taillens_data.errors import InputError
from taillens_diagnosis.alerts.rules import LEARNING, Severity
from taillens_diagnosis.alerts.states import State
from taillens_diagnosis.core.words import count, duration

_MOST_CARDS = 10
_TRIAL = "alerts-trial"
_TRIAL_SHOWN_S = 60
_ACCEPT = "Ends the incident, and lets the rolling baseline learn today's latencies."
_SILENCED = (
    "A silenced alert is still evaluated and recorded, but nobody is told. "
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
    _silences(context, status)
    _receivers(context, status)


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
        _incident(context, zone, entry.notice, entry.silenced)
    if len(status.alerts) > min(len(incidents), _MOST_CARDS):
        widgets.heading("Firing and pending")
        _entries(context, status.alerts, "alerts")
    if status.rules:
        widgets.heading("Rules", "Change them, or add more, in the settings file.")
        widgets.prose_table(rules_table(status), "rules")
    widgets.heading("History")
    if status.history:
        _entries(context, status.history, "alert-history")
    else:
        st.caption("No alert has fired yet.")


def _sentence(status: Status, firing: int, pending: int) -> str:
    waiting = f" {pending:,} pending." if pending else ""
    if firing:
        return f"{count(firing, 'alert')} firing.{waiting}"
    if status.problem or status.evaluated_ns is None:
        return f"The rules {'are not being evaluated' if status.problem else 'have not been evaluated yet'}."
    unknown = sum(rule.state == "unknown" for rule in status.rules)
    unsure = f" {unknown} of {count(len(status.rules), 'rule')} cannot tell yet." if unknown else ""
    return f"Nothing is firing.{waiting}{unsure}"


def _incident(context: Context, zone: Zone, notice: Notice, silenced: bool) -> None:
    color = "red" if notice.severity is Severity.CRITICAL else "orange"
    service, incident = context.services.alerts, notice.incident
    with st.container(border=True, gap="xsmall"):
        since = f"since {zone.exact(notice.started_ns)[:19]} {zone.label}{', silenced' if silenced else ''}"
        title = for_markdown(formats.title(notice))
        st.markdown(f":{color}[**{title}**] &ensp; :gray[{for_markdown(since)}]")
        st.markdown(widgets.labelled(formats.lines(notice)))
        with widgets.row(), widgets.showing_errors():
            context.link("overview", "Diagnose this window", _window(notice), ":material/troubleshoot:")
            if not silenced and context.action("Silence for 1 h", key=f"silence-{incident}", size="small"):
                service.silence({"rule": notice.rule, **notice.labels}, 3600, f"incident {incident}")
                st.rerun()
            accept = partial(context.action, key=f"accept-{incident}", help=_ACCEPT, size="small")
            if notice.kind in LEARNING and accept("Accept as normal"):
                service.accept(incident)
                st.toast("It will resolve at the next evaluation.")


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
                _silence(context, silence)
        with st.form("silence", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
            rules, labels = [rule.name for rule in status.rules], service.labels()
            rule = st.selectbox("Rule", rules, None, placeholder="All rules", width=160)
            label = st.selectbox("Only where", [name for name in labels if name != "rule"], width=130)
            value = st.text_input("is", placeholder="anything", width=180).strip()
            length = st.selectbox("For", _LENGTHS, accept_new_options=True, width=100)
            comment = st.text_input("Comment")
            added = context.action("Add silence", st.form_submit_button)
        if added:
            matchers = {name: text for name, text in (("rule", rule), (label, value)) if text}
            service.silence(matchers, parse_duration_s(length or ""), comment.strip())
            st.rerun()


def _silence(context: Context, silence: Silence) -> None:
    with widgets.row():
        if context.action("End", key=f"end-{silence.id}", size="small"):
            with suppress(InputError):  # someone else has ended it
                context.services.alerts.end_silence(silence.id)
            st.rerun()
        covered = for_markdown(assignments(silence.matchers) or "Everything")
        until = f"until {context.zone.exact(silence.until_ns)[:16]} {context.zone.label}"
        st.markdown(f"**{covered}** {for_markdown(f'{until}. {silence.comment}')}")


def _receivers(context: Context, status: Status) -> None:
    with widgets.section("Receivers"):
        if not status.receivers:
            st.caption(
                "None, so alerts show only here. Add a webhook, Slack or Alertmanager in the settings:"
            )
            widgets.code('[[alerts.receivers]]\nkind = "slack"\nurl_env = "SLACK_WEBHOOK_URL"', "toml")
            return
        table = st.container()
        if context.action("Send a trial notification", icon=":material/send:"):
            with st.spinner("Sending…"):
                st.session_state[_TRIAL] = context.services.alerts.send_test(), time.monotonic()
            status = context.services.alerts.status()
        with table:
            widgets.table(receivers_table(status), "receivers")
        deliveries, sent = st.session_state.get(_TRIAL, ((), 0))
        if time.monotonic() - sent < _TRIAL_SHOWN_S:
            for each in deliveries:
                if each.problem:
                    widgets.error(f"{each.receiver}: {each.problem}")
                else:
                    st.success(for_markdown(f"{each.receiver} took the trial."))


def _ago(time_ns: int) -> str:
    return f"{duration(max(time.time_ns() - time_ns, 0) / 1e6)} ago"
