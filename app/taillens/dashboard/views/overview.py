"""The first page. Its first screen has the finding, the best fix, the figures, time, and where and why."""

import math
from collections.abc import Callable
from functools import partial

import streamlit as st

from taillens.api.view import Band, DiagnosisView
from taillens.base.escaping import for_markdown
from taillens.dashboard import browser, links, story, upload, url, widgets
from taillens.dashboard.context import Context
from taillens.dashboard.views import incident
from taillens.render import phrases, remedies
from taillens.render.charts import panels, splits
from taillens.render.sections import sections
from taillens.render.series import requests_table
from taillens.render.table import Table
from taillens_diagnosis.core import words
from taillens_diagnosis.core.results import Diagnosis, Split
from taillens_diagnosis.ledger.causes import NAMES

_MOST_DIFFERENCES = 4
_DIFFERENT = "What is different"
# The sections of a report that a tab holds.
_TABLES = {
    "All figures": ("latencies", "gateway", "histograms", "load", "phases", "causes", "classes"),
    "Days": ("days",),
    "Error budget": ("error-budget",),
    "Engine": ("behaviour", "fitted", "conditions"),
}


def show(context: Context, data: DiagnosisView) -> None:
    upload.show_outcome(context.run.name)
    widgets.warnings(context.services.monitor.problems())
    if data.result is None:
        widgets.info(data.why_no_diagnosis or "")
        story.time_chart(data, context.time_axis(data))
        return
    if url.get("incident") and incident.show(context, data.result):
        return
    result = data.shown
    with st.container(gap="xsmall"):
        _finding(context, data, result)
        widgets.tiles(data.tiles)
        when, why = st.columns([3, 2], gap="medium")
        parts = splits.where_and_why(result, browser.is_narrow())
        with when:
            story.time_chart(data, context.time_axis(data), next(iter(parts), "phases"))
        with why, st.container(gap="xxsmall"):
            for name, (title, meaning, figure) in parts.items():
                with widgets.section(title, meaning, gap=None):
                    widgets.chart(figure, name, title)
        if caveats := [*result.warnings, *filter(None, [result.finding.record_next])]:
            st.caption("  \n".join(map(widgets.message, caveats)))
        widgets.tabs(_details(context, data, result))


def _finding(context: Context, data: DiagnosisView, result: Diagnosis) -> None:
    with st.container(gap="xxsmall"):
        widgets.sentence(phrases.finding_in_zone(result, context.zone))
        if result.finding.fault and result.remedies:
            story.best_fix(context, remedies.cards(result)[0])
        with widgets.row(gap="xxsmall"):
            widgets.evidence(result.finding.evidence)
            if result.warnings:  # they stand below the charts, which may be off the screen
                st.badge(
                    words.count(len(result.warnings), "caveat") + " below",
                    color="gray",
                    help=widgets.message(result.warnings[0]),
                )
            if found := result.incidents:
                name = f"Worst of {len(found)} incidents" if found[1:] else "The incident"
                context.link("overview", name, links.to_incident(found[0]), ":material/crisis_alert:")
            if result.fleet:
                context.link("fleet", words.count(len(result.fleet.rows), "replica"), icon=":material/dns:")
            if result.mixed_batches:
                worst = links.to_batch(result.mixed_batches[0])
                context.link("batches", "See the worst batch", worst, ":material/view_timeline:")
            if result.tail:
                slowest = links.to_request(data.slowest, 0)
                context.link("request", "Open the slowest request", slowest, ":material/manage_search:")
            if note := result.conditions.get("note"):
                st.caption(for_markdown(note), width="content")


def _details(context: Context, data: DiagnosisView, result: Diagnosis) -> dict[str, Callable[[], None]]:
    """The tabs that have something in them."""
    listed, tail = sections(result, context.zone, brief=False), result.tail
    tabs: dict[str, Callable[[], None]] = {}
    if result.incidents:
        tabs["Incidents"] = partial(links.incident_table, context, result)
    if result.remedies:
        tabs["What to try"] = partial(story.fixes, context, remedies.cards(result))
    if "tenants" in listed:
        tabs["Tenants"] = partial(_tenants, context, result, listed["tenants"])
    if tail:
        tabs["Slowest requests"] = lambda: links.request_table(context, data.slowest, "slowest-requests")
        tabs[_DIFFERENT] = partial(_differences, data, tail, _band())
    if result.mixed_batches:
        tabs["Mixed batches"] = partial(links.batch_table, context, result.mixed_batches)
    if any(panels.overview_columns(data.series)):
        tabs["Over time"] = partial(_over_time, context, data)
    for title, names in _TABLES.items():
        if held := {name: listed[name] for name in names if name in listed}:
            tabs[title] = partial(_tables, held)
    return {_DIFFERENT: tabs[_DIFFERENT]} | tabs if tail and _band() else tabs


def _tables(named: dict[str, Table]) -> None:
    for name, table in named.items():
        with widgets.section(table.title, gap="xxsmall"):
            widgets.table(table, name, rows=len(NAMES))


def _tenants(context: Context, result: Diagnosis, table: Table) -> None:
    rows, key = phrases.by_harm(result.tenants), result.group_by or ""
    widgets.table(
        table,
        "tenants",
        on_open=lambda row: context.go(
            "overview", url.with_filter(context.view.where, key, rows[row].value or "")
        ),
        openable=[bool(each.value) for each in rows],
        action="Filter",
    )


def _over_time(context: Context, data: DiagnosisView) -> None:
    if time := context.time_axis(data):
        widgets.caption(panels.explanation(data.series, time))
        figure = panels.panel_grid(panels.overview_columns(data.series), time, browser.is_narrow())
        widgets.time_chart(figure, "over-time", "Latency and load over time", time)
    if not data.series.over_time.empty:
        widgets.table(requests_table(data.series, context.zone), "over-time")


def _band() -> Band | None:
    low, _, high = (url.get("band") or "").partition("~")
    return (url.to_number("band", low), url.to_number("band", high)) if low else None


def _differences(data: DiagnosisView, tail: Split, band: Band | None) -> None:
    found = data.contrast(band or (tail.value_ms, math.inf))
    group = f"the {phrases.tail_name(tail)}"
    if band:
        group = f"those of {words.duration(band[0])} to {words.duration(band[1])}"
    verdict = "A difference is a lead, not a measured cause." if found.differences else "They do not differ."
    st.caption(
        f":red[■] {for_markdown(group)} (n = {found.inside:,}) &ensp; "
        f"■ the rest (n = {found.outside:,}). {verdict}"
    )
    grid = st.grid(_MOST_DIFFERENCES, min_column_width=230)
    for place, each in enumerate(found.differences[:_MOST_DIFFERENCES]):
        with grid.container():
            widgets.chart(splits.paired_histogram(each, group), f"difference-{place}", each.name)
    if band:
        url.button("Back to the tail", {"band": None}, type="tertiary")
