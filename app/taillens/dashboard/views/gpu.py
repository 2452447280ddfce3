"""Memory, the GPU and the scheduler, on the same time axis as the P99."""

from collections.abc import Collection, Mapping

import streamlit as st

from taillens.api.view import DiagnosisView
from taillens.dashboard import browser, widgets
from taillens.dashboard.context import Context
from taillens.dashboard.wording import ON_IMPORT
from taillens.render import memory
from taillens.render.charts import panels
from taillens.render.charts.time_axis import TimeAxis
from taillens.render.series import TRACKS, peaks_table, readings_table
from taillens_diagnosis.drilldown.tracks import Track

_OPTIONAL = (Track.THROTTLED, Track.DROPPED, Track.FAILED, Track.PROCESS_MEMORY)
_OF_A_GPU = (Track.GPU_MEMORY, Track.OTHERS_MEMORY, Track.ALLOCATOR_PEAK, Track.UTILIZATION)


def show(context: Context, data: DiagnosisView) -> None:
    time = context.time_axis(data)
    if time is None:
        widgets.info(data.why_no_diagnosis or "These requests have no start times, so there is no time axis.")
        return
    series, zone = data.series, time.zone
    is_part = bool(context.view.since or context.view.until or context.is_live)
    elsewhere = {} if is_part else data.recorded_at_other_times()
    first, *rest = memory.findings(series)
    with st.container(gap="xxsmall"):
        widgets.sentence(first)
        if rest:
            widgets.caption(" ".join(rest))
    widgets.tiles(memory.tiles(series, zone))
    widgets.warnings([*context.services.monitor.problems(), *_at_other_times(elsewhere, time)])
    columns = panels.engine_columns(series)
    if any(columns):
        explanation = panels.explanation(series, time)
        drag = "" if browser.is_narrow() else " Drag across a range to narrow to it."
        widgets.caption(f"Times are in {time.zone.label}. {explanation}{drag}")
        figure = panels.panel_grid(columns, time, browser.is_narrow())
        widgets.time_chart(figure, "engine", "Memory, GPU and scheduler over time", time)
    _missing([*series.trends, *elsewhere], "range" if is_part else "run")
    if series.trends:
        widgets.tabs(
            {
                "Peaks and definitions": lambda: widgets.table(peaks_table(series, zone), "peaks", rows=13),
                "Readings": lambda: widgets.table(readings_table(series, zone), "readings"),
            }
        )


def _at_other_times(elsewhere: Mapping[Track, tuple[int, int]], time: TimeAxis) -> list[str]:
    if not elsewhere:
        return []
    names = ", ".join(TRACKS[track].name for track in elsewhere)
    starts, ends = zip(*elsewhere.values(), strict=True)
    return [
        f"{names}: recorded from {time.zone.range(min(starts), max(ends))}, but not in this range. If the "
        f"log is in local time, import it again with “{ON_IMPORT['time-zone']}” set on the Data page."
    ]


def _missing(recorded: Collection[Track], where: str) -> None:
    by_source: dict[str, list[str]] = {}
    for track in Track:
        if track not in (*recorded, *_OPTIONAL, *(_OF_A_GPU if Track.PROCESS_MEMORY in recorded else ())):
            by_source.setdefault(TRACKS[track].comes_from, []).append(TRACKS[track].name)
    if by_source:
        lines = [f"{', '.join(names)}: from {source}." for source, names in by_source.items()]
        st.caption("  \n".join([f"**Not recorded in this {where}**", *lines]))
