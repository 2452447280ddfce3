"""The first page: the finding, then its evidence, then what to try."""

import math

import streamlit as st

from taillens.api.view import Band, DiagnosisView
from taillens.base.escaping import for_markdown
from taillens.dashboard import browser, links, upload, url, whatif_controls, widgets
from taillens.dashboard.context import Context
from taillens.render import phrases, remedies
from taillens.render.charts import heat, panels, splits
from taillens.render.charts.time_axis import TimeAxis
from taillens.render.sections import review_sections
from taillens.render.series import requests_table
from taillens.render.table import Table
from taillens.render.tables import latencies as tables
from taillens.render.tables import model, requests
from taillens_diagnosis.core import words
from taillens_diagnosis.core.results import Diagnosis, Split
from taillens_diagnosis.ledger.causes import NAMES

_SPLIT = (
    "Percentiles do not add, so this splits the mean of the requests at or above the percentile. "
    "Typical is the middle tenth of requests. Outside is time in none of the engine's three phases."
)
_CAUSES = (
    "The same time, divided among its causes. Own prompt and own output are what the request would take "
    "alone, and are no fault."
)
_MOST_DIFFERENCES = 4


def show(context: Context, data: DiagnosisView) -> None:
    upload.show_outcome(context.run.name)
    time, problems = context.time_axis(data), context.services.monitor.problems()
    if (result := data.result) is None:
        widgets.info(data.why_no_diagnosis or "")
        widgets.warnings(problems)
        _over_time(data, time)
        return
    warnings = [*problems, *result.warnings]
    _finding(context, data, result, warnings)
    widgets.tiles(data.tiles)
    _splits(result)
    widgets.warnings(warnings)
    links.incident_table(context, result)
    for name, table in review_sections(result, context.zone).items():
        _section(table, name)
    _section(tables.histograms(result), "histograms")
    _heat_map(data, time)
    if (band := _band()) and result.tail:
        _differences(data, result.tail, band)
    _tenants(context, result)
    _remedies(context, result)
    _over_time(data, time)
    if result.tail:
        if not band:
            _differences(data, result.tail, None)
        _tables(context, data)


def _section(table: Table, name: str) -> None:
    if table.rows:
        with widgets.section(table.title, gap="xxsmall"):
            widgets.table(table, name)


def _finding(context: Context, data: DiagnosisView, result: Diagnosis, warnings: list[str]) -> None:
    with st.container(gap="xxsmall"):
        widgets.sentence(phrases.finding_in_zone(result.finding, context.zone))
        with widgets.row(gap="xxsmall"):
            widgets.evidence(result.finding.evidence)
            if warnings:  # they stand below the split, which may be off the screen
                st.badge(
                    words.count(len(warnings), "warning") + " below",
                    color="orange",
                    icon=":material/warning:",
                    help=for_markdown(widgets.reworded(warnings[0])),
                )
            _leads(context, result)
            if result.mixed_batches:
                worst = links.to_batch(result.mixed_batches[0])
                context.link("batches", "See the worst batch", worst, ":material/view_timeline:")
            if result.tail:
                slowest = links.to_request(data.slowest, 0)
                context.link("request", "Open the slowest request", slowest, ":material/manage_search:")
            if result.finding.fault and result.remedies and (gain := result.remedies[0].gain):
                context.link("whatif", "Try a fix", whatif_controls.only(gain.changes), ":material/tune:")
            if note := result.conditions.get("note"):
                st.caption(for_markdown(note), width="content")
        if result.finding.record_next:
            widgets.caption(result.finding.record_next)


def _leads(context: Context, result: Diagnosis) -> None:
    """Links that narrow the view to where the finding points."""
    if result.tail and (metric := result.finding.metric) is not result.tail.metric:
        context.link("overview", f"Split {metric.upper()}", {"metric": metric}, ":material/bar_chart:")
    if result.fleet:
        context.link("fleet", words.count(len(result.fleet.rows), "replica"), icon=":material/dns:")
    if result.incidents:
        worst = links.to_incident(context, result.incidents[0], result.period)
        if context.view.link(worst) != context.view.link():
            name = f"Worst of {len(result.incidents)} incidents" if result.incidents[1:] else "The incident"
            context.link("overview", name, worst, ":material/crisis_alert:")


def _tenants(context: Context, result: Diagnosis) -> None:
    rows, key = result.tenants, result.group_by
    if len(rows) < 2 or key is None:
        return
    table = requests.tenants(result)
    with widgets.section(f"Who uses the engine, and who waits: by {key}", gap="xxsmall"):
        widgets.table(
            table,
            "tenants",
            on_open=lambda row: context.go(
                "overview", url.with_filter(context.view.where, key, rows[row].value or "")
            ),
            openable=[bool(each.value) for each in rows],
            action="Filter",
            rows=6,
        )


def _heat_map(data: DiagnosisView, time: TimeAxis | None) -> None:
    if time is None or data.heat_map is None:
        return
    metric = data.options.metric
    figure = heat.heat_figure(data.heat_map, data.series, time, browser.is_narrow())
    with st.container(gap=None):
        with widgets.row():
            st.subheader(f"{metric.upper()} of every request", anchor=False, width="content")
            st.caption(
                f"By arrival, in {time.zone.label}. Drag across a range to diagnose it, or draw a box."
            )
        widgets.time_chart(figure, "heat-map", f"Heat map of {metric.upper()} over time", time, bands=True)


def _splits(result: Diagnosis) -> None:
    where, why = st.columns(2, gap="medium")
    if not (result.tail and result.typical):
        with where:
            _section(tables.phases(result), "mean-phases")
        with why:
            _section(tables.causes(result), "losses")
        return
    by_phase, by_cause = splits.tail_bars(result.tail, result.typical, browser.is_narrow())
    with where, widgets.section(f"Where the tail's {result.tail.metric.upper()} goes", _SPLIT, gap=None):
        widgets.chart(by_phase, "phases", f"The tail by phase: {phrases.phase_list(result.tail)}")
    with why, widgets.section("Why", _CAUSES, gap=None):
        if by_cause:
            widgets.chart(by_cause, "causes", "The tail by cause")


def _remedies(context: Context, result: Diagnosis) -> None:
    if not result.remedies:
        return
    predicted = any(each.gain for each in result.remedies)
    how = "Gains are predicted by replaying these requests with the change."
    widgets.heading(
        remedies.title(result),
        how if predicted else "Predicting a gain takes spans, or histograms that a replay can match.",
    )
    grid = st.grid(min(len(result.remedies), 4), min_column_width=290, gap="xsmall", border=True)
    for card in remedies.cards(result):
        with grid.container(gap="xsmall"):
            gain = (
                f"  \n:{'green' if card.helps else 'red'}[**{for_markdown(card.gain)}**]" if card.gain else ""
            )
            st.markdown(f"**{for_markdown(card.action)}**{gain}")
            if card.flag:
                widgets.code(card.flag)
            st.caption(widgets.labelled(card.notes.items()))
            if card.changes:
                context.link("whatif", "Try it", whatif_controls.only(card.changes), ":material/tune:")


def _over_time(data: DiagnosisView, time: TimeAxis | None) -> None:
    only_scrapes = data.result and not data.result.tail
    columns = (panels.engine_columns if only_scrapes else panels.overview_columns)(data.series)
    if time is None or not any(columns):
        return
    with widgets.section(f"Over time ({time.zone.label})"):
        widgets.caption(panels.explanation(data.series, time))
        figure = panels.panel_grid(columns, time, browser.is_narrow())
        widgets.time_chart(figure, "over-time", "Latency, load and memory over time", time)


def _band() -> Band | None:
    low, _, high = (url.get("band") or "").partition("~")
    return (url.to_number("band", low), url.to_number("band", high)) if low else None


def _differences(data: DiagnosisView, tail: Split, band: Band | None) -> None:
    found = data.contrast(band or (tail.value_ms, math.inf))
    if not (found.differences or band):
        return
    group = f"the {phrases.tail_name(tail)}"
    if band:
        group = f"those of {words.duration(band[0])} to {words.duration(band[1])}"
    with widgets.section(f"What is different about {group}"):
        st.caption(
            f":red[■] {for_markdown(group)} (n = {found.inside:,}) &ensp; "
            f"■ the rest (n = {found.outside:,}). A difference is a lead, not a measured cause."
        )
        grid = st.grid(_MOST_DIFFERENCES, min_column_width=230)
        for place, each in enumerate(found.differences[:_MOST_DIFFERENCES]):
            with grid.container():
                widgets.chart(splits.paired_histogram(each, group), f"difference-{place}", each.name)
        if band:
            url.button("Back to the tail", {"band": None}, type="tertiary")


def _tables(context: Context, data: DiagnosisView) -> None:
    result = data.diagnosis

    def latencies() -> None:
        widgets.table(tables.latencies(result), "latencies")
        if failures := tables.gateway_failures(result):
            widgets.caption(f"At the gateway, {failures}.")
            widgets.table(tables.gateway(result), "gateway")

    def split() -> None:
        widgets.table(tables.phases(result), "phases")
        widgets.table(tables.causes(result), "causes", rows=len(NAMES))

    def lengths() -> None:
        widgets.table(requests.classes(result), "length-classes")
        st.caption("Lengths are in tokens. Slowdown is E2E over what the request would take alone.")

    def engine() -> None:
        if (behaviour := model.behaviour(result.replicas, context.zone)).rows:
            widgets.table(behaviour, "engine-behaviour")
        widgets.table(model.fitted(result.replicas, context.zone), "replicas")
        if result.conditions:
            widgets.table(model.conditions(result.conditions), "conditions")

    widgets.tabs(
        {
            "Slowest requests": lambda: links.request_table(context, data.slowest, "slowest-requests"),
            "Mixed batches": lambda: links.batch_table(context, result.mixed_batches),
            "All latencies": latencies,
            "The split": split,
            "By length": lengths,
            "Over time": lambda: widgets.table(requests_table(data.series, context.zone), "over-time"),
            "Engine": engine,
        }
    )
