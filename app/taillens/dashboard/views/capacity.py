"""How much load a replica takes: the run's levels, and those predicted from it."""

from functools import partial

import streamlit as st

from taillens.api import sizing
from taillens.api.view import DiagnosisView
from taillens.dashboard import url, widgets
from taillens.dashboard.context import Context
from taillens.render import phrases
from taillens.render.charts.predictions import trade_off
from taillens.render.tables import whatif as tables
from taillens_diagnosis.whatif.sizing import size

# The parameter in the URL, its label, and an example.
_FIELDS = (
    ("traffic", "Traffic to size for", "Such as 5x, or a rate in requests/s"),
    ("gpu_hour", "Price of a replica for an hour", "Not given"),
    ("replicas", "Replicas in this run", "As the run shows, else 1"),
)


def show(context: Context, data: DiagnosisView) -> None:
    slo, answer = data.options.slo, st.container(gap="xsmall")
    with st.grid(len(_FIELDS), min_column_width=210):
        for name, label, example in _FIELDS:
            st.text_input(
                label, placeholder=example, disabled=not slo, **url.bound(name, url.get(name) or "")
            )
    stated = [url.get(name) if slo else None for name, _, _ in _FIELDS]
    plan = sizing.plan_of(context.slo, *stated)
    with answer, st.spinner("Diagnosing each level…", show_time=True):
        measured = data.cached("levels", lambda: list(sizing.measured_levels(data.trace, data.options)))
        result = data.cached(("capacity", plan), partial(size, measured, slo, plan))
    details = list(result.details)
    if run := data.result:  # its finding is among them, with times in UTC
        details = [phrases.in_zone(each, context.zone, (run.finding, *run.incidents)) for each in details]
    with answer:
        widgets.sentence(result.text)
        st.markdown("  \n".join(map(widgets.message, details)))
        if result.flag:
            widgets.code(result.flag)
        if not slo:
            widgets.info(
                "Set an SLO in the sidebar, for the users and requests a second that a replica takes."
            )
        widgets.warnings(result.warnings)
    widgets.table(tables.levels(result), "levels", rows=16)
    drawn = [each for each in result.levels if each.requests_per_s and each.p99_ms]
    if len(drawn) > 1:
        curves = {"predicted": drawn} if not all(each.measured for each in drawn) else {}
        curves["measured"] = [each for each in drawn if each.measured]
        widgets.heading("Throughput against P99")
        knee_per_s = result.knee.requests_per_s if result.knee else None
        figure = trade_off(curves, slo, data.metric, knee_per_s, "the knee")
        widgets.chart(figure, "levels", "P99 against throughput, at each level")
