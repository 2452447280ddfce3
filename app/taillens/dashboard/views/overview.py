"""The first page: the finding, the figures, the tail beside the typical request, and all of it over time."""

import pandas as pd
import streamlit as st

from taillens.dashboard import headline, upload, widgets
from taillens.dashboard.answers import Answer, answer
from taillens.dashboard.context import Context
from taillens.dashboard.controls import Choice, choose
from taillens.dashboard.figures import over_time, splits
from taillens.dashboard.views import data
from taillens.report import phrases
from taillens.text import for_markdown
from taillens.times import format_clock
from taillens_data.errors import NoDataError, TaillensError
from taillens_data.runs import RunKind
from taillens_diagnosis import words
from taillens_diagnosis.results import Diagnosis, Summary

REFRESH_S = 10
_MAX_BATCHES = 200


def show(context: Context) -> None:
    runs = [run for run in context.services.store.runs() if run.requests or run.samples]
    if not runs:
        data.show(context)
        st.fragment(_wait_for_data, run_every=2)(context)
        return
    run, choice = choose(context.services, runs)
    refreshing = run.kind is RunKind.LIVE and st.sidebar.toggle(f"Refresh every {REFRESH_S} s", True)
    upload.show_outcome(run.name)
    st.fragment(_report, run_every=REFRESH_S if refreshing else None)(context, choice)


def _wait_for_data(context: Context) -> None:
    if any(run.requests or run.samples for run in context.services.store.runs()):
        st.rerun()


def _report(context: Context, choice: Choice) -> None:
    try:
        found = answer(context.services.store, choice)
    except TaillensError as error:
        widgets.error(error)
        return
    result = found.result
    if isinstance(result, NoDataError):
        st.info(for_markdown(str(result)))
        widgets.warnings(context.services.monitor.problems())
        _over_time(found)
        return
    read = f"{found.label[0].upper()}{found.label[1:]}: {phrases.period(result.period)}"
    widgets.caption(f"{read}. {result.conditions.get('note', '')}")
    headline.finding(result)
    widgets.warnings([*context.services.monitor.problems(), *result.warnings])
    headline.figures(result)
    _splits(result)
    if isinstance(result, Diagnosis):
        _remedies(result)
    _over_time(found)
    if isinstance(result, Diagnosis):
        _mixed_batches(result)


def _splits(result: Summary) -> None:
    tail, typical = result.tail, result.typical
    columns = st.columns(2 if tail.causes_ms else 1, gap="large")
    with columns[0]:
        st.subheader(f"Where the {tail.metric.upper()} goes", anchor=False, help=_SPLIT_HELP)
        widgets.chart(splits.phase_bars(tail, typical), "phases")
        for name, split in ((phrases.tail_name(tail), tail), ("typical", typical)):
            widgets.caption(f"{name.capitalize()}: {phrases.phase_list(split)}")
    if tail.causes_ms:
        with columns[1]:
            st.subheader("Why", anchor=False, help="The same time, divided among its causes.")
            widgets.chart(splits.cause_bars(tail, typical), "causes")


_SPLIT_HELP = (
    "Percentiles do not add, so this splits the mean of the requests at or above the percentile. "
    "Typical is the middle tenth of requests. Outside is time in none of the engine's three phases."
)


def _remedies(result: Diagnosis) -> None:
    if not result.remedies:
        return
    st.subheader("What to try", anchor=False)
    lines = []
    for number, remedy in enumerate(result.remedies, start=1):
        flag = f" `{remedy.flag.replace('`', '')}`" if remedy.flag else ""
        lines.append(f"{number}. {for_markdown(remedy.action)}{flag}  \n:gray[{for_markdown(remedy.cost)}]")
    st.markdown("\n".join(lines))


def _over_time(found: Answer) -> None:
    series = found.over_time
    panels = over_time.gauge_panels(series.gauges, series.watermarks)
    if not series.requests.empty:
        latency = over_time.latency_panels(series.requests, found.slo)
        panels = [*latency, *over_time.load_panels(series.requests, series.width_s), *panels]
    if not panels:
        return
    batches = found.result.mixed_batches if isinstance(found.result, Diagnosis) else ()
    st.subheader("Over time", anchor=False)
    if not series.requests.empty:
        widgets.caption(
            f"Requests count where they arrived, in buckets of {words.duration(series.width_s * 1000)} "
            f"that hold about {series.requests['count'].mean():,.0f} each."
            + (" Shaded: long and short requests ran together." if batches else "")
        )
    widgets.chart(over_time.stacked(panels, batches), "over time")


def _mixed_batches(result: Diagnosis) -> None:
    st.subheader("Long and short requests together", anchor=False)
    batches = result.mixed_batches
    if not batches:
        widgets.caption("No stretch was found in which long requests delayed short ones.")
        return
    shown = f" The worst {_MAX_BATCHES} are listed." if len(batches) > _MAX_BATCHES else ""
    widgets.caption(f"{len(batches):,} found, ranked by the delay to the short requests.{shown}")
    table = [
        {
            "Start (UTC)": format_clock(batch.start_ns),
            "Lasted, ms": round((batch.end_ns - batch.start_ns) / 1e6),
            "Long requests": len(batch.long),
            "Longest prompt": batch.longest_prompt_tokens,
            "Short requests": len(batch.short),
            "Their delay, ms": round(batch.delay_ms),
            "Worst delay, ms": round(max(batch.delays_ms, default=0)),
            "Evidence": str(batch.evidence),
            "Long request ids": ", ".join(batch.long[:3]) + (", …" if len(batch.long) > 3 else ""),
            "Replica": batch.replica,
        }
        for batch in batches[:_MAX_BATCHES]
    ]
    widgets.table(pd.DataFrame(table), "mixed-batches")
