"""Mixed batches ranked by harm, and the timeline of one of them."""

from functools import partial

import streamlit as st

from taillens.api.view import DiagnosisView
from taillens.dashboard import browser, links, url, widgets
from taillens.dashboard.context import Context
from taillens.render import phrases
from taillens.render.charts import lanes
from taillens.render.charts.style import CAUSE_COLORS
from taillens.render.table import Table, rounded
from taillens.render.tables import requests as tables
from taillens_diagnosis.core import words
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis, MixedBatch
from taillens_diagnosis.findings.mixed_batches import MOST_BATCHES

_RANKED = (
    "A mixed batch is an interval on one replica in which long requests delayed short ones. Its harm is the "
    "delay summed over the short ones, measured at the server."
)


def show(context: Context, data: DiagnosisView) -> None:
    result = data.analysis.diagnosis
    batches = result.mixed_batches
    if not batches:
        _none(context, result)
        return
    rank = _chosen(batches)
    at_least = "at least " if len(batches) == MOST_BATCHES else ""
    times = at_least + words.count(len(batches), "time")
    total = at_least + words.duration(sum(batch.delay_ms for batch in batches))
    with widgets.section(
        f"Long requests delayed short ones {times}, by {total} in all", _RANKED, gap="xxsmall"
    ):
        links.batch_table(context, batches, rows=4)
    _timeline(context, data, rank)
    _culprits(result)


def _none(context: Context, result: Diagnosis) -> None:
    if all(each.fit_error is None for each in result.replicas):
        widgets.sentence("This run cannot show which requests ran together.")
        widgets.caption(result.finding.record_next or "Send the engine's spans, with their token counts.")
    else:
        widgets.sentence("No long request delayed a short one here.")
        above = result.long_prompt_tokens
        alike = "No prompt is much longer than the rest."
        widgets.caption(f"Prompts over {above:,} tokens count as long." if above else alike)
    context.link("overview", "Back to the finding", icon=":material/arrow_back:")


def _chosen(batches: tuple[MixedBatch, ...]) -> int:
    """The nearest to the link's moment: on a live run a batch's edges move a little with each new fit."""
    at_ns, replica = url.moment_ns("batch"), url.get("on")
    if at_ns is None:
        return 0
    rank = min(
        range(len(batches)), key=lambda k: (batches[k].replica != replica, abs(batches[k].start_ns - at_ns))
    )
    found = batches[rank]
    if abs(found.start_ns - at_ns) > found.end_ns - found.start_ns or replica not in (None, found.replica):
        widgets.info("The batch in this link is not among those listed; this is the nearest.")
    return rank


def _timeline(context: Context, data: DiagnosisView, rank: int) -> None:
    batches = data.diagnosis.mixed_batches
    batch, zone = batches[rank], context.zone
    with st.container(border=True, gap="xsmall"):
        widgets.sentence(phrases.batch_sentence(batch))
        with st.spinner("Placing the requests…"):
            waterfall = data.waterfall(batch)
        victims = [lane for lane in waterfall.lanes if not lane.long]
        with widgets.row():
            widgets.evidence(batch.evidence)
            if victims:
                worst = links.to_lane(max(victims, key=lambda lane: lane.delay_ms), batch.replica)
                context.link("request", "Open the worst-hit request", worst, ":material/manage_search:")
            st.space("stretch")
            st.caption(f"{rank + 1} of {len(batches):,}", width="content")
            for label, other in (("Previous", rank - 1), ("Next", rank + 1)):
                changes = links.to_batch(batches[other % len(batches)])
                url.button(label, changes, disabled=not 0 <= other < len(batches), size="small")
        widgets.clickable_chart(
            lanes.batch_timeline(waterfall, browser.is_narrow()),
            "batch-timeline",
            "A row for each request in the batch, coloured by phase",
            lambda lane: context.go("request", links.to_lane(waterfall.lanes[lane], batch.replica)),
        )
        some = f"{len(victims)} of the {len(batch.short):,} are drawn, the worst among them. "
        some = some if len(victims) < len(batch.short) else ""
        zoom = "" if browser.is_narrow() else "; drag to zoom, and double-click to zoom out"
        widgets.caption(
            f"{some}Click a bar to open its request{zoom}. "
            f"Zero is {zone.exact(batch.start_ns)} {zone.label}{links.on_replica(context, batch.replica)}."
        )
    with st.expander(f"All {words.count(len(batch.short), 'delayed request')}"):
        delayed = list(zip(batch.short, map(rounded, batch.delays_ms), strict=True))
        widgets.table(
            Table("Delayed requests", ["Request", "Delay, ms"], delayed),
            "delayed-requests",
            on_open=lambda row: context.go("request", {"request": batch.short[row]}),
        )


def _culprits(result: Diagnosis) -> None:
    widgets.heading(
        "Who sends the long requests", "A large share of the delay from a small share of the requests."
    )
    if not result.culprits:
        widgets.caption("No attribute sets them apart. Add one to the spans, such as a tenant or a route.")
        return
    colors = {"Of the delay, %": CAUSE_COLORS[Cause.MIXED_BATCH], "Of all requests, %": "gray"}
    bar = partial(st.column_config.ProgressColumn, format="%.1f", min_value=0, max_value=100)
    bars = {name: bar(color=color) for name, color in colors.items()}
    widgets.table(tables.culprits(result.culprits), "culprits", columns=bars)
