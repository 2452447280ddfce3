"""The Alerts page's receivers, SLO and rules, and the forms that change them."""

import time

import streamlit as st
from msgspec import structs

from taillens.alerts.evaluator import Evaluator
from taillens.alerts.report import receivers_table, rules_table
from taillens.alerts.settings import switchable
from taillens.alerts.status import Status
from taillens.base.alert_settings import ReceiverKind
from taillens.base.escaping import for_markdown
from taillens.dashboard import widgets
from taillens.dashboard.context import Context
from taillens_diagnosis.alerts.rules import Severity

_TRIAL = "alerts-trial"
_TRIAL_SHOWN_S = 60
_SEVERITIES = {"All alerts": Severity.WARNING, "Critical only": Severity.CRITICAL}
_URL = "It is never shown again, and is in no backup. For a bearer token, use the settings file."
_SLO = "Like ttft=200ms,tpot=50ms,target=99%. It turns on the rule slo_burn, and every page uses it."


def receivers(context: Context, status: Status) -> None:
    evaluator = context.services.alerts.evaluator
    with widgets.section("Receivers"), widgets.showing_errors():
        if status.receivers:
            widgets.table(receivers_table(status), "receivers")
        else:
            st.caption("There is none, so alerts show only here and in the server's log.")
        if evaluator is None:
            return
        if evaluator.notifiers:
            _receiver_actions(context, evaluator)
        deliveries, sent = st.session_state.get(_TRIAL, ((), 0))
        for each in deliveries if time.monotonic() - sent < _TRIAL_SHOWN_S else ():
            if each.problem:
                widgets.error(f"{each.receiver}: {each.problem}")
            else:
                st.success(for_markdown(f"{each.receiver} took the trial."))
        _add_receiver(context, evaluator)


def _receiver_actions(context: Context, evaluator: Evaluator) -> None:
    own = [each.label for each in evaluator.config.alerts.receivers]
    with widgets.row():
        if context.action("Send a trial notification", icon=":material/send:"):
            _try(context, None)
        for name in [each.label for each in evaluator.saved.receivers]:
            label = f"Remove {name}" + (" (unused: the settings file has that name)" if name in own else "")
            with st.popover(for_markdown(label), disabled=context.read_only):
                st.write("Its URL is forgotten, and so are the notices that wait for it.")
                if context.action("Remove it", key=f"remove-{name}"):
                    evaluator.change(lambda saved: saved.without_receiver(name))  # noqa: B023
                    st.session_state.pop(_TRIAL, None)
                    st.rerun()
    if own:
        widgets.caption(f"Set in the server's settings file, and changed only there: {', '.join(own)}.")


def _add_receiver(context: Context, evaluator: Evaluator) -> None:
    form = st.form("receiver", border=False, clear_on_submit=True)
    with form, st.container(horizontal=True, vertical_alignment="bottom"):
        kind = st.selectbox("Kind", [each.value for each in ReceiverKind], width=150)
        url = st.text_input("URL", type="password", autocomplete="off", help=_URL, width=300).strip()
        name = st.text_input("Name (optional)", width=150).strip()
        severity = _SEVERITIES[st.selectbox("Send", list(_SEVERITIES), width=150)]
        added = context.action("Add and try", st.form_submit_button)
    if added:
        evaluator.change(lambda saved: saved.with_receiver(evaluator.config, kind, name, url, severity))
        _try(context, name or kind)


def _try(context: Context, name: str | None) -> None:
    with st.spinner("Sending…"):
        st.session_state[_TRIAL] = context.services.alerts.send_test(name), time.monotonic()
    st.rerun()


def rules(context: Context, status: Status) -> None:
    if (evaluator := context.services.alerts.evaluator) is None:
        return
    with widgets.section("SLO and rules", "Thresholds, and more rules, are set in the settings file."):
        with widgets.showing_errors():
            _change_rules(context, evaluator)
        with st.expander(f"Rules that are on: {len(status.rules)}"):
            widgets.prose_table(rules_table(status), "rules")


def _change_rules(context: Context, evaluator: Evaluator) -> None:
    config, kinds = evaluator.config, switchable(evaluator.config)
    with st.form("rules", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        slo = st.text_input(
            "SLO to alert on", evaluator.slo or "", disabled=bool(config.slo), help=_SLO, width=300
        )
        was_off = [kind for kind in kinds if kind in evaluator.saved.off]
        off = st.multiselect("Rules turned off", kinds, was_off, placeholder="None", width=320)
        clicked = context.action("Save", st.form_submit_button)
    fixed = ["the SLO"] if config.slo else []
    fixed += [f"the rule {rule.name}" for rule in config.alerts.rules]
    fixed += [] if config.alerts.defaults else ["that the default rules are off"]
    if fixed:
        widgets.caption(f"Set in the server's settings, and changed only there: {', '.join(fixed)}.")
    if clicked:
        chosen = evaluator.saved.slo if config.slo else slo.strip() or None
        evaluator.change(lambda saved: structs.replace(saved, slo=chosen, off=tuple(off)))
        st.toast("Saved, and in force.")
        st.rerun()
