"""Each replica against its peers, and replicas by time."""

import streamlit as st

from taillens.api.view import DiagnosisView
from taillens.dashboard import browser, links, url, widgets
from taillens.dashboard.context import Context
from taillens.render.charts.heat import MOST_ROWS, fleet_figure
from taillens.render.charts.style import RED
from taillens.render.tables import fleet as tables
from taillens_data.tables import PREFILL_REPLICA_KEY
from taillens_diagnosis.core import words
from taillens_diagnosis.core.results import Fleet, FleetRow

_FAULTS, _LATENCY = "faults", "latency"


def show(context: Context, data: DiagnosisView) -> None:
    result = data.diagnosis
    if (fleet := result.fleet) is None:
        _one_replica(context)
        return
    names = [row.replica for row in fleet.rows]
    with st.container(gap="xxsmall"):
        widgets.sentence(tables.fleet_sentence(fleet))
        with widgets.row():
            widgets.evidence(result.finding.evidence)
            context.link(
                "overview",
                "Diagnose the worst replica",
                _only(context, fleet.rows[0]),
                ":material/troubleshoot:",
            )
            chosen = st.selectbox(
                "Diagnose a replica",
                names,
                None,
                placeholder="Or choose one",
                label_visibility="collapsed",
                width=240,
            )
    if chosen is not None:
        context.go("overview", _only(context, fleet.rows[names.index(chosen)]))
    _replicas(context, fleet)
    _heat_map(context, data, fleet)
    if result.incidents:
        with widgets.section("Incidents, worst first", gap="xxsmall"):
            links.incident_table(context, result)


def _only(context: Context, row: FleetRow) -> url.Changes:
    """The filter for its requests. A disaggregated request's own replica is its decoder."""
    if row.pool == "prefill" and row.e2e_p99_ms is not None:
        return url.with_filter(context.view.where, PREFILL_REPLICA_KEY, row.replica)
    return {"replica": row.replica}


def _one_replica(context: Context) -> None:
    widgets.sentence("This run does not show several replicas, so there is no fleet to compare.")
    widgets.caption(
        "Replicas are told apart by pod name, instance id or host. "
        "If yours differ in another attribute, name it with --replica-from."
    )
    context.link("overview", "Back to the finding", icon=":material/arrow_back:")


def _replicas(context: Context, fleet: Fleet) -> None:
    table = tables.replicas(fleet)
    lost = st.column_config.ProgressColumn(format="%.1f", min_value=0, max_value=100, color=RED, width=130)
    widgets.table(
        table.without("Peers") if browser.is_narrow() else table,
        "replicas",
        on_open=lambda row: context.go("overview", _only(context, fleet.rows[row])),
        action="Diagnose",
        rows=6,
        columns={"Lost, %": lost},
    )


def _heat_map(context: Context, data: DiagnosisView, fleet: Fleet) -> None:
    time = context.time_axis(data)
    if time is None or fleet.heat_map is None:
        return
    metric, total = data.metric, len(fleet.rows)
    first = min(max(int(url.number("row") or 1), 1), total) - 1
    with st.container(gap="xxsmall"):
        with widgets.row():
            st.subheader("Replicas over time", anchor=False, width="content")
            shown = {_FAULTS: "Time lost to faults", _LATENCY: f"P95 {metric.upper()}"}
            color = url.choice("Colour", "color", shown, label_visibility="collapsed")
            if total > MOST_ROWS or first:
                _pager(first, total)
        figure = fleet_figure(fleet, time, metric if color == _LATENCY else None, first, browser.is_narrow())
        if figure is None:
            widgets.caption("This run does not record that figure for each replica and time.")
            return
        widgets.clickable_chart(
            figure,
            "fleet-heat-map",
            "Heat map of the replicas over time, worst first",
            lambda row: context.go("overview", _only(context, fleet.rows[row])),
        )
        pools = " It counts their time in both pools." if any(row.pool for row in fleet.rows) else ""
        widgets.caption(
            f"By arrival, in {time.zone.label}. A cell is {words.duration(fleet.heat_map.bucket_ns / 1e6)}, "
            f"and is blank without requests.{pools} Click one to diagnose its replica."
        )


def _pager(first: int, total: int) -> None:
    st.space("stretch")
    last = min(first + MOST_ROWS, total)
    st.caption(f"{first + 1} to {last} of {total:,}, worst first", width="content")
    for name, row, off in (("Previous", max(first - MOST_ROWS, 0), not first), ("Next", last, last == total)):
        url.button(name, {"row": row + 1}, disabled=off, size="small")
