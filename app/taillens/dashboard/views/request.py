"""One request: its waterfall, its ledger, and who delayed it."""

import re
from collections.abc import Sequence
from functools import partial

import pandas as pd
import streamlit as st

from taillens.api.view import DiagnosisView
from taillens.base.escaping import for_markdown
from taillens.base.times import SECOND, timestamp
from taillens.dashboard import browser, links, url, widgets
from taillens.dashboard.context import Context
from taillens.query.loading import MOST_FOUND
from taillens.render import one_request
from taillens.render.charts import lanes, splits
from taillens.render.perfetto import trace_around
from taillens.render.table import Table
from taillens_data import query as stored
from taillens_data.errors import InputError
from taillens_data.runs import Run
from taillens_data.store import StoreAccess
from taillens_diagnosis.core import words
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.drilldown.one_request import RequestDetail, find_row
from taillens_diagnosis.ledger.causes import NAMES
from taillens_diagnosis.ledger.replica import ReplicaLedger

_AROUND_NS = 300 * SECOND
_ALONE = "Alone is what this request would take on an idle engine, by the cost model fitted to the trace."
_SHORTEST_PART = 6  # a shorter one would be found in unrelated hexadecimal ids
_TRACEPARENT = re.compile(r"00-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}", re.IGNORECASE)


def show(context: Context, data: DiagnosisView) -> None:
    name, at_ns, replica = url.get("request"), url.moment_ns("at"), url.get("on")
    bar = widgets.row()
    bar.text_input(
        "Request or trace id",
        type="search",
        placeholder="Find by request id or trace id",
        label_visibility="collapsed",
        width=480,
        **url.bound("request", name or "", lambda text: {"request": text.strip(), "at": None, "on": None}),
    )
    if name is not None and replica is None:
        found = context.cached(("find", name), [context.run], partial(_find, context, data, name))
        if len(found) != 1:
            _choose(context, name, found)
            return
        name, replica, arrival = found.iloc[0][["request_id", "replica", "arrival_ns"]]
        at_ns = None if pd.isna(arrival) else int(arrival)
    if replica is None or (name is None and at_ns is None):
        _slowest(context, data)
        return
    with st.spinner("Working out its ledger…"):
        ledger, row = _locate(context, data, name, replica, at_ns)
        detail = data.request_detail(ledger, row)
    with bar:
        st.space("stretch")
        if detail.facts["arrival_ns"] is not None:
            widgets.download(
                "Export for Perfetto",
                partial(trace_around, ledger, data.options.window, detail.facts["arrival_ns"]),
                "taillens-trace.json",
                "application/json",
                help="This replica's requests, steps and gauges in the window. Open the file in Perfetto.",
            )
    _detail(context, detail, data.metric)


def _find(context: Context, data: DiagnosisView, text: str) -> pd.DataFrame:
    """By the id itself, or else by the one id of this run that is like it."""
    found = data.trace.find(text)
    if not found.num_rows:
        similar = _similar_ids(context.services.store, [context.run], text)
        if len(similar) == 1:
            found = data.trace.find(similar["request_id"][0])
    return found.to_pandas(types_mapper=pd.ArrowDtype)  # type: ignore[no-any-return]


def _choose(context: Context, name: str, found: pd.DataFrame) -> None:
    if not found.empty:
        widgets.heading(f"{len(found)} requests have that id")
        links.request_table(context, found, "matches")
        return
    runs = sorted(context.runs, key=lambda run: run.name != context.view.run)
    with st.spinner("Searching the other runs…"):
        similar = context.cached(
            ("similar", name), runs, partial(_similar_ids, context.services.store, runs, name)
        )
    if similar.empty:
        like = (
            f". A part of one needs {_SHORTEST_PART} characters"
            if len(name) < _SHORTEST_PART
            else ", or one like it"
        )
        widgets.info(f"No request in any run has the id {name[:200]!r}{like}.")
        return

    def open_row(row: int) -> None:
        run, request_id = similar.iloc[row]
        context.go("request", {**url.to_run(run), "request": request_id})

    here = context.view.run in set(similar["run"])
    widgets.heading(
        "These ids are like it" if here else f"It is not in {context.run.name!r}, but in another run"
    )
    widgets.table(
        Table("Matches", ["Run", "Request"], similar.to_numpy().tolist()), "matches", on_open=open_row
    )


def _slowest(context: Context, data: DiagnosisView) -> None:
    slowest = data.slowest  # before the heading, since a run may have no requests
    widgets.heading(f"Or open one of the slowest, by {data.metric.upper()}")
    links.request_table(context, slowest, "slowest-requests", rows=16)


def _locate(
    context: Context, data: DiagnosisView, name: str | None, replica: str, at_ns: int | None
) -> tuple[ReplicaLedger, int]:
    """In the view's own ledger if it can be, so that the figures match those of the other pages."""
    window = data.options.window
    inside = at_ns is None or (window.since_ns or 0) <= at_ns < (window.until_ns or at_ns + 1)
    if inside and data.selects(replica):
        ledger = data.ledger(replica, at_ns)
        if (row := find_row(ledger.traffic, name, at_ns)) is not None:
            return ledger, row
    ends = {} if at_ns is None else {"since": max(at_ns - _AROUND_NS, 0), "until": at_ns + _AROUND_NS}
    stamps = {end: timestamp(time_ns) for end, time_ns in ends.items()}
    around = context.diagnose(replica=replica, model=None, where=None, length=None, metric=None, **stamps)
    ledger = around.ledger(replica, at_ns)
    if (row := find_row(ledger.traffic, name, at_ns)) is None:
        raise InputError(
            "The request in this link is not in the run; it may have expired. Search for its id."
        )
    return ledger, row


def _detail(context: Context, detail: RequestDetail, asked: Metric) -> None:
    metric = asked if asked in detail.causes_ms else Metric.E2E
    facts, zone = detail.facts, context.zone
    with st.container(gap="xxsmall"):
        widgets.sentence(one_request.request_sentence(detail, metric))
        with widgets.row():
            widgets.evidence(detail.waterfall.evidence)
            arrival_ns = facts["arrival_ns"]
            when = "" if arrival_ns is None else f" arrived {zone.exact(arrival_ns)} {zone.label}"
            where = links.on_replica(context, facts["replica"])
            widgets.caption(f"{facts['request_id'][:200]}{when}{where}. {detail.unmodelled or ''}")
        for sentence in filter(
            None, (one_request.backlog_sentence(detail), one_request.cache_sentence(detail))
        ):
            st.markdown(for_markdown(sentence))
    widgets.tiles(one_request.request_tiles(detail))
    if detail.waterfall.lanes[-1].phases:
        widgets.clickable_chart(
            lanes.request_timeline(detail.waterfall, detail.preempted_ms, browser.is_narrow()),
            "waterfall",
            "The request's phases, the long requests that it met, and the engine's load",
            lambda lane: context.go("request", links.to_lane(detail.waterfall.lanes[lane], facts["replica"])),
        )
    _ledger(detail, metric)
    _others(context, detail)
    _gaps(detail)
    with st.expander("Attributes and recorded values"):
        widgets.table(one_request.facts_table(facts), "attributes", rows=14)


def _ledger(detail: RequestDetail, metric: Metric) -> None:
    if metric not in detail.causes_ms:
        return
    phases = splits.phase_parts(detail.phases_ms, detail.alone_ms)
    causes = splits.cause_parts(detail.causes_ms[metric], {})
    rows = max(len(phases), len(causes))
    narrow, unit = browser.is_narrow(), "ms per token" if metric is Metric.TPOT else "ms"
    where, why = st.columns(2, gap="medium")
    with where, widgets.section(one_request.phase_gap(detail), _ALONE if detail.alone_ms else None, gap=None):
        names = ["this request's E2E", *(["alone"] if detail.alone_ms else [])]
        widgets.chart(splits.part_bars(phases, names, "ms", rows, narrow), "phases", "Its time by phase")
    with why, widgets.section("Its ledger", "The parts add up to the request's own figure.", gap=None):
        names = [f"its {metric.upper()}, {unit}"]
        widgets.chart(splits.part_bars(causes, names, unit, rows, narrow), "causes", "Its time by cause")
    with st.expander("The ledger as a table"):
        widgets.table(one_request.ledger_table(detail), "ledger", rows=len(NAMES))


def _others(context: Context, detail: RequestDetail) -> None:
    replica = detail.facts["replica"]
    if not detail.delayed_by.empty:
        widgets.heading("Who delayed it")
        links.request_table(context, detail.delayed_by, "delayed-by", replica)
    if detail.victims:
        widgets.heading(f"It delayed {words.count(detail.victims, 'request')}")
        links.request_table(context, detail.delayed, "delayed", replica)


def _gaps(detail: RequestDetail) -> None:
    gaps = detail.gaps
    if gaps is None:
        widgets.caption("Its token gaps are unknown: they need the probe's steps, or a client's chunk times.")
        return
    with widgets.section(f"Gaps between {'chunks' if gaps.chunks else 'tokens'}", gap="xxsmall"):
        joined = " Each bar is the worst of several." if len(gaps.ms) < gaps.count else ""
        widgets.caption(
            f"{words.count(gaps.count, 'gap')}: median {words.duration(gaps.median_ms)}, "
            f"worst {words.duration(gaps.ms.max())}.{joined}"
        )
        widgets.chart(lanes.gap_bars(gaps), "gaps", "The gap after each token")


def _similar_ids(store: StoreAccess, runs: Sequence[Run], text: str) -> pd.DataFrame:
    """The `run` and `request_id` of requests whose id or trace id contains the text, as people paste it."""
    text = text.strip("\"'`, ")
    text = header[1] if (header := _TRACEPARENT.fullmatch(text)) else text
    whole, part = (text, None) if len(text) < _SHORTEST_PART else (None, text)
    found: list[tuple[str, str]] = []
    for run in runs:
        query = stored.Query(stored.Table.REQUESTS, run.run_id, run.updated_ns, request=whole, id_part=part)
        ids = store.fetch(query).table()["request_id"].to_pylist()
        found += [(run.name, each) for each in dict.fromkeys(ids)]
        if len(found) >= MOST_FOUND:
            break
    return pd.DataFrame(found[:MOST_FOUND], columns=["run", "request_id"])
