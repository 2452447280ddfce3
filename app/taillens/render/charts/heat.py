"""Heat maps: time across, latency or a fleet's replicas up, and a figure as the depth of one colour."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from taillens.render.charts.style import (
    BLUE,
    CAUSE_COLORS,
    GREEN,
    GREY,
    KEY_LINE_PX,
    RED,
    Spec,
    axis,
    bars,
    faded,
    figure,
    horizontal_line,
    hover,
    key_note,
    label,
    log_ticks,
    note,
    scatter,
    swatch,
)
from taillens.render.charts.time_axis import TimeAxis
from taillens.render.series import TimeSeries
from taillens_diagnosis.core import words
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Fleet, FleetHeatMap
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.drilldown.over_time import HeatMap
from taillens_diagnosis.ledger.causes import NAMES

_HEIGHT_PX = 290
_STRIP_PX = 15  # each cause's row of episodes and incidents
_RANK_WIDTH = 0.07  # of the axis: what an incident's number takes on a phone
MOST_ROWS = 20  # with their names, these fill a laptop's screen

_ROW_PX = 21
_FEW_ROWS_PX = 130  # a small fleet's rows grow to fill this height
_FULL_SHARE = 0.5  # the least that gets the full colour, so that a healthy fleet stays pale
_FULL_RATIO = 3  # the same for a latency, over that of the usual cell
_PALE = faded(GREY, 0.14)


def heat_figure(heat: HeatMap, series: TimeSeries, time: TimeAxis, narrow: bool = False) -> go.Figure:
    causes = list(dict.fromkeys([*time.episodes, *(each.cause for each in time.incidents)]))
    over_time, slo = series.over_time, series.options.slo
    limit_ms = slo.limits_ms.get(heat.metric) if slo else None
    low, high = np.log10(heat.edges_ms[[0, -1]])
    shapes, key = time.deploy_lines("x", "y"), [swatch(BLUE, "requests"), swatch(RED, "P99", "━")]
    if limit_ms is not None:
        low, high = min(low, np.log10(limit_ms) - 0.05), max(high, np.log10(limit_ms) + 0.05)
        shapes.append(horizontal_line(limit_ms, GREY, 1.5))
        key.append(swatch(GREY, f"SLO {words.duration(limit_ms)}", "╍"))
    key += [swatch(CAUSE_COLORS[cause], NAMES[cause]) for cause in causes]
    key += [swatch(GREEN, "deploy", "⚑")] if time.markers else []
    middles = time.positions(pd.DatetimeIndex(over_time.index) + pd.Timedelta(series.bucket_ns // 2))
    p99 = scatter(middles, over_time[f"{heat.metric}_p99_ms"].to_numpy(), "lines+markers", hoverinfo="skip")
    p99 |= {"marker": {"size": 3}, "line": {"color": RED, "width": 1.3}}
    strip = (_STRIP_PX * len(causes)) / _HEIGHT_PX
    per_line = 2 if narrow else len(key)
    return figure(
        [_cells(heat, time), p99, *_episodes(time), *_incidents(time, causes)],
        _HEIGHT_PX,
        margin={"l": 0, "r": 8, "t": 8 + KEY_LINE_PX * math.ceil(len(key) / per_line), "b": 0},
        xaxis=time.spec(anchor="y2" if strip else "y", fixedrange=False, nticks=4 if narrow else 0),
        yaxis=axis(type="log", range=[low, high], domain=[strip + 0.02 * bool(strip), 1], fixedrange=False)
        | log_ticks(low, high, 8),
        yaxis2=axis(domain=[0, strip or 0.01], visible=False, range=[len(causes) - 0.5, -0.5]),
        shapes=shapes,
        annotations=[key_note(key, per_line), *time.deploy_labels("x", "y"), *_ranks(time, causes)],
        barmode="overlay",
        dragmode="select",
        hovermode="closest",
    )


def _cells(heat: HeatMap, time: TimeAxis) -> Spec:
    starts = heat.buckets.times
    bounds = [words.duration(ms) for ms in heat.edges_ms]
    text = [
        [f"{words.count(count, 'request')}<br>{low} to {high}" if count else "" for count in row]
        for row, low, high in zip(heat.counts.tolist(), bounds, bounds[1:], strict=False)
    ]
    # By opacity, so that more is stronger in either theme. The scale starts strong enough for a lone request.
    return {
        "type": "heatmap",
        "x": time.positions(starts.append(starts[-1:] + pd.Timedelta(heat.buckets.width_ns))),
        "y": heat.edges_ms,
        "z": np.log1p(np.where(heat.counts > 0, heat.counts - 1, np.nan)).astype(np.float32),
        "zmin": 0,
        "zmax": np.log(max(heat.counts.max(), 2)),
        "text": text,
        "colorscale": [[0, faded(BLUE, 0.42)], [1, faded(BLUE, 1)]],
        "showscale": False,
        "hoverongaps": False,
        "hovertemplate": "%{text}<br>%{x}<extra></extra>",
    }


def _incidents(time: TimeAxis, causes: Sequence[Cause]) -> list[Spec]:
    """A frame around each, in its cause's row."""
    if not (found := time.incidents):
        return []
    colors = [CAUSE_COLORS[each.cause] for each in found]
    spans = time.widened([(each.start_ns, each.end_ns) for each in found])
    tips = [
        f"Incident {rank}: {NAMES[each.cause]}, for {words.duration((each.end_ns - each.start_ns) / 1e6)}"
        for rank, each in enumerate(found, start=1)
    ]
    trace = bars(
        [faded(color, 0.25) for color in colors],
        base=time.positions([start for start, _ in spans]),
        x=[(end - start) / 1e6 for start, end in spans],
        y=[causes.index(each.cause) for each in found],
        width=0.85,
        yaxis="y2",
        name="incidents",
    )
    trace["marker"]["line"] = {"color": colors, "width": 1.5}
    return [trace | hover(tips)]


def _ranks(time: TimeAxis, causes: Sequence[Cause]) -> list[Spec]:
    """Each incident's number in the table, unless a worse one's is in the way."""
    room_ns, notes = _RANK_WIDTH * (time.end_ns - time.start_ns), []
    for rank, each in enumerate(time.incidents):
        if all(
            abs(each.start_ns - worse.start_ns) > room_ns
            for worse in time.incidents[:rank]
            if worse.cause is each.cause
        ):
            [x] = time.positions([max(each.start_ns, time.start_ns)])
            placed = {"xref": "x", "yref": "y2", "xanchor": "right", "yanchor": "middle"}
            notes.append(note(f"<b>#{rank + 1}</b>", x, causes.index(each.cause), **placed))
    return notes


def _episodes(time: TimeAxis) -> list[Spec]:
    traces = []
    for row, (cause, spans) in enumerate(time.episodes.items()):
        starts = time.positions([start for start, _ in spans])
        lengths = [(end - start) / 1e6 for start, end in time.widened(spans)]
        tips = [f"{NAMES[cause]}, for {words.duration((end - start) / 1e6)}" for start, end in spans]
        trace = bars(CAUSE_COLORS[cause], base=starts, x=lengths, y=[row] * len(spans), width=0.8, yaxis="y2")
        traces.append(trace | hover(tips))
    return traces


def fleet_figure(
    fleet: Fleet, time: TimeAxis, metric: Metric | None = None, first: int = 0, narrow: bool = False
) -> go.Figure | None:
    """Of the P95 of `metric`, or else of the time lost to faults. A cell carries its row's number."""
    if (heat := fleet.heat_map) is None:
        return None
    grid = np.array(getattr(heat, f"{metric}_p95_ms") if metric else heat.fault_share, dtype=np.float64)
    if np.isnan(grid).all():
        return None
    # From all rows, so that a colour means the same on every page of them.
    low = float(np.nanmedian(grid)) if metric else 0
    high = max(float(np.nanpercentile(grid, 99)), _FULL_RATIO * low if metric else _FULL_SHARE)
    names = [row.replica for row in fleet.rows[first : first + MOST_ROWS]]
    rows, columns = np.nonzero(~np.isnan(grid[first : first + MOST_ROWS]))
    rows += first
    # Bars, since a click cannot select a cell of Plotly's own heat map.
    cells = bars(
        grid[rows, columns],
        base=time.positions(heat.start_ns + columns * heat.bucket_ns),
        x=[heat.bucket_ns / 1e6] * len(rows),
        y=rows.tolist(),
        width=0.88,
        customdata=rows.tolist(),
    )
    cells["marker"] |= {
        "cmin": low,
        "cmax": high,
        "colorscale": [[0, _PALE], [0.1, faded(RED, 0.16)], [1, RED]],
    }
    tips = [
        f"{label(fleet.rows[row].replica, 60)}<br>{_cell(heat, row, column, time)}<br>"
        + (f"P95 {metric.upper()} {words.duration(value)}" if metric else f"{value:.0%} of the time lost")
        for row, column, value in zip(rows.tolist(), columns.tolist(), grid[rows, columns], strict=True)
    ]
    pale, full = (f"{words.duration(low)} or less", words.duration(high)) if metric else ("0%", f"{high:.0%}")
    key = [swatch(faded(GREY, 0.3), pale), swatch(RED, f"{full} or more")]
    places, top = list(range(first, first + len(names))), 8 + KEY_LINE_PX
    return figure(
        [cells | hover(tips)],
        max(_ROW_PX * len(names), min(_FEW_ROWS_PX, 2 * _ROW_PX * len(names))) + top + 26,
        margin={"l": 0, "r": 8, "t": top, "b": 0},
        xaxis=time.spec(nticks=3 if narrow else 0),
        yaxis=axis(range=[places[-1] + 0.5, first - 0.5], showgrid=False, tickvals=places)
        | {"ticktext": [f"{label(name, 14 if narrow else 36)} " for name in names]},
        shapes=time.deploy_lines("x", "y"),
        annotations=[key_note(key, len(key)), *time.deploy_labels("x", "y")],
        barmode="overlay",
        hovermode="closest",
    )


def _cell(heat: FleetHeatMap, row: int, column: int, time: TimeAxis) -> str:
    start = time.zone.exact(heat.start_ns + column * heat.bucket_ns)[5:19]
    return f"{words.count(heat.requests[row][column], 'request')} from {start}"
