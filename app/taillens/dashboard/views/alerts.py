"""What is firing, what fired before, what is silenced, and who gets told."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import streamlit as st

from taillens.alerts import formats
from taillens.alerts.report import entries_table, receivers_table, rules_table
from taillens.alerts.status import Entry, Notice, Status
from taillens.base.escaping import for_markdown
from taillens.base.times import parse_duration_s
from taillens.base.zones import Zone
from taillens.dashboard import browser, url, widgets
from taillens.dashboard.cache import REFRESH_S
from taillens.dashboard.context import Context
from taillens.render.phrases import assignments
from taillens_data.errors import InputError, TaillensError
from taillens_diagnosis.alerts.rules import LEARNING, Severity
from taillens_diagnosis.alerts.states import State
from taillens_diagnosis.core.words import count, duration

_MOST_CARDS = 10
_TRIAL = "alerts-trial"
_TRIAL_SHOWN_S = 60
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
        return (
            "The rules are not being evaluated."
            if status.problem
            else "The rules have not been evaluated yet."
        )
    unknown = sum(rule.state == "unknown" for rule in status.rules)
    unsure = f" {unknown} of {count(len(status.rules), 'rule')} cannot tell yet." if unknown else ""
    return f"Nothing is firing.{waiting}{unsure}"


def _incident(context: Context, zone: Zone, notice: Notice, silenced: bool) -> None:
    color = "red" if notice.severity is Severity.CRITICAL else "orange"
    button = partial(st.button, size="small", disabled=context.read_only)
    service = context.services.alerts
    with st.container(border=True, gap="xsmall"):
        since = f"since {zone.exact(notice.started_ns)[:19]} {zone.label}{', silenced' * silenced}"
        title = for_markdown(formats.title(notice))
        st.markdown(f":{color}[**{title}**] &ensp; :gray[{for_markdown(since)}]")
        st.markdown("  \n".join(f"**{name}:** {for_markdown(text)}" for name, text in formats.lines(notice)))
        with st.container(horizontal=True, vertical_alignment="center"):
            context.link("overview", "Diagnose this window", _window(notice), ":material/troubleshoot:")
            try:
                if not silenced and button("Silence for 1 h", f"silence-{notice.incident}"):
                    context.require_full_access()
                    service.silence(
                        {"rule": notice.rule, **notice.labels}, 3600, f"incident {notice.incident}"
                    )
                    st.rerun()
                meaning = "Ends the incident, and lets the rolling baseline learn today's latencies."
                if notice.kind in LEARNING and button(
                    "Accept as normal", f"accept-{notice.incident}", meaning
                ):
                    context.require_full_access()
                    service.accept(notice.incident)
                    st.toast("It will resolve at the next evaluation.")
            except TaillensError as error:
                widgets.error(error)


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
    with st.container(gap="xsmall"):
        widgets.heading(
            "Silences",
            "A silenced alert is still evaluated and recorded, but nobody is told. "
            "If Alertmanager has it already, silence it there too.",
        )
        listed = st.container(gap="xsmall")
        for silence in status.silences[: widgets.MOST_ROWS]:
            with listed.container(horizontal=True, vertical_alignment="center"):
                st.button(
                    "End",
                    f"end-{silence.id}",
                    on_click=_end,
                    args=(context, silence.id),
                    size="small",
                    disabled=context.read_only,
                )
                covered = for_markdown(assignments(silence.matchers) or "Everything")
                until = f"until {context.zone.exact(silence.until_ns)[:16]} {context.zone.label}"
                st.markdown(f"**{covered}** {for_markdown(f'{until}. {silence.comment}')}")
        with st.form("silence", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
            rule = st.selectbox(
                "Rule", [rule.name for rule in status.rules], None, placeholder="All rules", width=160
            )
            label = st.selectbox(
                "Only where", [name for name in service.labels() if name != "rule"], width=130
            )
            value = st.text_input("is", placeholder="anything", width=180).strip()
            length = st.selectbox("For", _LENGTHS, accept_new_options=True, width=100)
            comment = st.text_input("Comment")
            added = st.form_submit_button("Add silence", disabled=context.read_only)
        if added:
            matchers = {name: text for name, text in (("rule", rule), (label, value)) if text}
            try:
                context.require_full_access()
                service.silence(matchers, parse_duration_s(length or ""), comment.strip())
            except TaillensError as error:
                widgets.error(error)
            else:
                st.rerun()


def _end(context: Context, silence_id: str) -> None:
    with suppress(InputError):  # someone else has ended it, or a reader got past the disabled button
        context.require_full_access()
        context.services.alerts.end_silence(silence_id)


def _receivers(context: Context, status: Status) -> None:
    with st.container(gap="xsmall"):
        widgets.heading("Receivers")
        if not status.receivers:
            st.caption(
                "None, so alerts show only here. Add a webhook, Slack or Alertmanager in the settings:"
            )
            widgets.code('[[alerts.receivers]]\nkind = "slack"\nurl_env = "SLACK_WEBHOOK_URL"', "toml")
            return
        table = st.container()
        if st.button("Send a trial notification", icon=":material/send:", disabled=context.read_only):
            context.require_full_access()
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
