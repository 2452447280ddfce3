"""What the Overview and an incident both show: the chart of time, and the fixes."""

from collections.abc import Sequence

import streamlit as st

from taillens.api.view import DiagnosisView
from taillens.base.escaping import for_markdown
from taillens.dashboard import browser, url, whatif_controls, widgets
from taillens.dashboard.context import Context
from taillens.render.charts.time_axis import TimeAxis
from taillens.render.remedies import Card

_CHARTS = {"phases": "Phases", "causes": "Causes", "requests": "Every request"}
_MEANING = (
    "A bar is the mean of the slowest requests that arrived then: those at or above the percentile of that "
    "time, or of the whole range. "
    "A gauge is the highest of any engine. Drag across a range to diagnose it. On every request, "
    "draw a box to see what is different about those in it."
)


def time_chart(data: DiagnosisView, time: TimeAxis | None, first: str = "phases") -> None:
    if time is None:
        return
    with st.container(gap=None):
        chart, title = first, "Over time"
        with widgets.row(gap="xsmall"):
            if has_requests := data.result and data.result.tail:
                title = f"P{data.options.percentile:g} {data.metric.upper()} over time"
            st.subheader(title, anchor=False, width="content", help=_MEANING if has_requests else None)
            if has_requests:
                st.space("stretch")
                chart = url.choice("Show", "chart", {first: ""} | _CHARTS, label_visibility="collapsed")
        if figure := data.timeline(chart, time, browser.is_narrow()):
            widgets.time_chart(figure, "timeline", title, time, bands=chart == "requests")


def best_fix(context: Context, card: Card) -> None:
    with widgets.row(gap="xsmall"):
        flag = f" ({for_markdown(card.flag)})" if card.flag else ""
        st.markdown(f"**Best fix:** {for_markdown(card.action)}{flag} &ensp; {_gain(card)}", width="content")
        if card.changes:
            context.link("whatif", "Try this fix", whatif_controls.only(card.changes), ":material/tune:")


def fixes(context: Context, cards: Sequence[Card]) -> None:
    grid = st.grid(min(len(cards), 4), min_column_width=290, gap="xsmall", border=True)
    for card in cards:
        with grid.container(gap="xsmall"):
            st.markdown(f"**{for_markdown(card.action)}**  \n{_gain(card)}")
            if card.flag:
                widgets.code(card.flag)
            st.caption(widgets.labelled(card.notes.items()))
            if card.changes:
                context.link("whatif", "Try this fix", whatif_controls.only(card.changes), ":material/tune:")


def _gain(card: Card) -> str:
    color = "green" if card.helps else "red"
    return f":{color}[**{for_markdown(card.gain)}**] :gray[predicted]" if card.gain else ""
