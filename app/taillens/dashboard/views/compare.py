"""The view against a base: another run, the period before it, or the two sides of a deploy."""

from dataclasses import replace
from functools import partial

import streamlit as st

from taillens.api import comparing
from taillens.api.view import DiagnosisView
from taillens.base.arguments import Filters
from taillens.base.escaping import for_markdown
from taillens.dashboard import browser, story, time_range, url, widgets
from taillens.dashboard.context import Context
from taillens.query.loading import Trace, make_window
from taillens.render import phrases, remedies
from taillens.render.charts import changes
from taillens.render.markdown import markdown
from taillens.render.tables import comparison
from taillens_data.errors import InputError
from taillens_data.runs import run_named
from taillens_diagnosis.compare.compare import MIN_CHANGE
from taillens_diagnosis.compare.results import Comparison, Figures, Verdict

_AGAINST = {"run": "Another run", "before": "The period before", "deploy": "Around a deploy"}
_LEAST = "A smaller change decides nothing. Identical runs differ by up to 9%."
_INTERVALS = "Lines are 95% intervals that allow for clustering. The grey band is the least change."
_LOOKS = {
    Verdict.REGRESSION: ("red", "trending_up"),
    Verdict.IMPROVEMENT: ("green", "trending_down"),
    Verdict.TRADE_OFF: ("orange", "swap_vert"),
    Verdict.NO_CHANGE: ("blue", "trending_flat"),
    Verdict.INCONCLUSIVE: ("gray", "help"),
}


def has_own_range() -> bool:
    return url.get("against") == "deploy"


def show(context: Context, data: DiagnosisView) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        against = url.choice("Compare with", "against", _AGAINST)
        choose = {"run": _choose_run, "deploy": _choose_marker}.get(against)
        base = choose(context) if choose else ""
        usual, default = ["10", "20", "50"], f"{MIN_CHANGE * 100:g}"
        effect = url.open_choice("Least change, %", "effect", usual, default, width=150, help=_LEAST)
    if base is None:
        widgets.info(_what_is_missing(context, against))
        return

    def make() -> Comparison:
        with st.spinner("Comparing…", show_time=True):
            sides = _sides(context, data, against, base)
            return comparing.compare(
                *sides, min_effect=url.to_percent("effect", effect) / 100, slo=context.slo
            )

    runs = [context.run, *([run_named(context.runs, base)] if against == "run" else [])]
    base_range = url.get("base_since"), url.get("base_until")
    key = ("compare", replace(context.view, metric=None, tz=None), against, base, effect, base_range)
    _result(context, data, context.cached(key, runs, make, data.options.window))


def _choose_run(context: Context) -> str | None:
    runs = [run for run in context.runs if run.requests]
    pinned = [run.name for run in runs if run.pinned and run.name != context.view.run]
    if url.get("base") is None and pinned:
        url.update({"base": pinned[0]})
    base = url.get("base")
    st.selectbox(
        "Base",
        list(dict.fromkeys(filter(None, [*pinned, *(run.name for run in runs), base]))),
        None,
        placeholder="Choose a run",
        width=190,
        **url.bound("base", base, lambda name: {"base": name, "base_since": None, "base_until": None}),
    )
    narrowed = url.get("base_since") or url.get("base_until")
    with st.popover("Part of it" if narrowed else "All of it", icon=":material/schedule:"):
        time_range.field("base_since", "Since", "the start", context.zone)
        time_range.field("base_until", "Until", "the end", context.zone)
    return base


def _choose_marker(context: Context) -> str | None:
    labels = [marker.label for marker in reversed(context.services.store.markers(context.run.name))]
    if url.get("marker") is None and labels:
        url.update({"marker": labels[0]})
    if label := url.get("marker"):
        st.selectbox("Deploy", list(dict.fromkeys([*labels, label])), width=220, **url.bound("marker", label))
        st.caption(f"Up to {comparing.SPAN_S / 60:g} minutes on each side of it.", width="content")
    return label


def _what_is_missing(context: Context, against: str) -> str:
    if against == "deploy":
        return "This run has no deploy marker. Add one on the Data page, or with: taillens runs mark LABEL"
    if sum(bool(run.requests) for run in context.runs) < 2:
        return "There is no other run. Import one on the Data page, or compare with the period before."
    return "Choose a base. A run that is pinned on the Data page is chosen for you."


def _sides(context: Context, data: DiagnosisView, against: str, base: str) -> tuple[Trace, Trace]:
    view, period = context.view, data.period
    if against == "deploy":
        filters = Filters(context.run.name, view.model, view.replica, list(url.filters(view.where)))
        return comparing.around_marker(context.services.store, filters, base, as_of_ns=context.as_of_ns)
    if against == "run":
        # A replica of one run is seldom in another.
        replica = view.replica if base == view.run else None
        ends = url.get("base_since"), url.get("base_until")
        window = make_window(*ends, view.model, replica, url.filters(view.where))
        return context.load(base, window), data.trace
    if period.start_ns is None or period.end_ns is None or period.start_ns <= (context.run.first_ns or 0):
        raise InputError("Nothing came before this range. Drag across the slow period on the Overview first.")
    before = replace(
        data.options.window, since_ns=2 * period.start_ns - period.end_ns, until_ns=period.start_ns
    )
    return context.load(context.run.name, before), data.trace


def _result(context: Context, data: DiagnosisView, result: Comparison) -> None:
    color, icon = _LOOKS[result.verdict]
    with st.container(border=True, gap="xsmall"):
        verdict = f":{color}[:material/{icon}: {comparison.VERDICTS[result.verdict]}.]"
        st.markdown(f"#### {verdict} {for_markdown(result.summary)}", anchors=False)
        st.markdown(widgets.labelled(comparison.headline(result)))
        widgets.caption(
            f"Base: {_side(context, result.base)}. Candidate: {_side(context, result.candidate)}."
        )
    widgets.warnings(result.warnings)
    percentiles, causes = st.columns(2, gap="medium")
    if result.percentiles:
        with percentiles, widgets.section("Latency, candidate against base", _INTERVALS, gap=None):
            figure = changes.percentile_changes(result, browser.is_narrow())
            widgets.chart(figure, "percentiles", "The change in each percentile")
    asked = [tail for tail in result.tails if tail.metric == data.metric]
    for tail in (asked or result.tails)[:1]:
        title = f"The change in the slowest 1%'s {tail.metric.upper()}, by cause"
        with causes, widgets.section(title, "The parts add up to the change in their mean.", gap=None):
            figure = changes.cause_changes(tail, browser.is_narrow())
            widgets.chart(figure, "causes", "The change in the tail by cause")
    if result.remedies:
        widgets.heading("What to try")
        # Without the view's tail, since a comparison's gains are of the P99 whatever the view's percentile.
        story.fixes(context, remedies.cards(replace(data.diagnosis, remedies=result.remedies, tail=None)))
    every = comparison.tables(replace(result, remedies=()))
    widgets.tabs({table.title: partial(widgets.table, table, "comparison", rows=20) for table in every})
    widgets.download(
        "Markdown for a pull request", partial(markdown, result), "comparison.md", "text/markdown"
    )


def _side(context: Context, side: Figures) -> str:
    start, end = side.period.start_ns, side.period.end_ns
    when = "" if start is None or end is None else f", {context.zone.range(start, end)}"
    return f"{side.label}{when}, {phrases.completed(side.requests)}"
