"""The Overview's chart of time: a latency above, and the incidents, memory and deploys in line with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from taillens.render import phrases
from taillens.render.charts.style import (
    BLUE,
    CAUSE_COLORS,
    GREY,
    KEY_LINE_PX,
    PHASE_COLORS,
    Spec,
    axis,
    bars,
    drag,
    faded,
    figure,
    horizontal_line,
    hover,
    log_ticks,
    note,
    scatter,
    swatch,
)
from taillens.render.charts.time_axis import TimeAxis
from taillens.render.series import TRACKS, TimeSeries
from taillens_diagnosis.core import words
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.drilldown.over_time import HeatMap
from taillens_diagnosis.drilldown.tail import TailOverTime
from taillens_diagnosis.drilldown.tracks import Track
from taillens_diagnosis.ledger.causes import NAMES

_MAIN_PX = 130
_GAUGE_PX = 24
_STRIP_PX = 13  # each cause's row of incidents
_GAP_PX = 6
_TICKS_PX = 24
_KEY_LETTERS, _NARROW_KEY_LETTERS = 80, 44  # that fit on a line
_RANK_WIDTH = 0.07  # of the axis: what an incident's number takes on a phone
_LEAST_PART = 0.02  # of some bucket's tail: a smaller part cannot be seen, and so is left out of the key
_HELD_GAPS = 2  # usual gaps between readings, for which one lasts; a longer silence is drawn empty
_MEMORY = (Track.KV_USAGE, Track.GPU_MEMORY, Track.PROCESS_MEMORY)
_LOAD = (Track.WAITING, Track.BATCH_SIZE)  # in place of a latency, where there are no requests


@dataclass(frozen=True)
class Row:
    height_px: int
    key: Sequence[tuple[str, str, str]]  # each entry's colour, name and glyph
    traces: Sequence[Spec]
    y_axis: Spec
    level: float | None = None  # a dashed line
    notes: Sequence[Spec] = field(default_factory=list)


def timeline(latency: Row | None, series: TimeSeries, time: TimeAxis, narrow: bool) -> go.Figure | None:
    shown = [each for each in (_MEMORY if latency else _LOAD + _MEMORY) if each in series.trends]
    gauges = [_gauge(series, each, time, _GAUGE_PX * (1 if latency else 2)) for each in shown]
    rows = [row for row in (latency, _incidents(time), *gauges) if row]
    if not rows:
        return None
    keys = [_key_lines(row, narrow) for row in rows]
    above = [KEY_LINE_PX * len(lines) + _GAP_PX for lines in keys]
    height = sum(above) + sum(row.height_px for row in rows)
    traces: list[Spec] = []
    layout: Spec = {"shapes": [], "annotations": time.deploy_labels("x", "y")}
    top = height
    for number, (row, lines, key_px) in enumerate(zip(rows, keys, above, strict=True), start=1):
        y, top = f"y{number if number > 1 else ''}", top - key_px
        domain = [(top - row.height_px) / height, top / height]
        layout[y.replace("y", "yaxis")] = axis(domain=domain, automargin=False) | row.y_axis
        traces += [trace | {"yaxis": y} for trace in row.traces]
        layout["shapes"] += time.deploy_lines("x", y)
        layout["shapes"] += [horizontal_line(row.level, GREY, 1.2, yref=y)] if row.level else []
        layout["annotations"] += [note("<br>".join(lines), 0, domain[1], align="left")]
        layout["annotations"] += [each | {"yref": y} for each in row.notes]
        top -= row.height_px
    return figure(
        traces,
        height + _TICKS_PX,
        margin={"l": 56, "r": 8, "t": 0, "b": _TICKS_PX},
        xaxis=time.spec(anchor=y, fixedrange=narrow, nticks=5 if narrow else 8),
        barmode="overlay",
        dragmode=drag("select", narrow),
        selectdirection="h" if rows[0].y_axis.get("fixedrange", True) else "any",
        hovermode="closest",
        **layout,
    )


def _key_lines(row: Row, narrow: bool) -> list[str]:
    lines: list[str] = []
    room = 0
    for color, name, glyph in row.key:
        if len(name) > room:
            lines.append("")
            room = _NARROW_KEY_LETTERS if narrow else _KEY_LETTERS
        lines[-1] += f"{swatch(color, name, glyph)}   "
        room -= len(name) + 4
    return lines


def stacked(
    tail: TailOverTime, parts: pd.DataFrame, by_cause: bool, slo_ms: float | None, time: TimeAxis
) -> Row:
    """Bars, since the parts of a mean add up. A line gives the percentile itself."""
    width_ms, name = tail.buckets.width_ns / 1e6, f"P{tail.percentile:g}"
    middles = time.positions(tail.buckets.times + pd.Timedelta(tail.buckets.width_ns // 2))
    total, bases = parts.sum(axis=1), parts.cumsum(axis=1) - parts
    traces, key = [], []
    for part, ms in parts.items():
        title = NAMES[Cause(str(part))] if by_cause else phrases.phase_name(str(part))
        color = CAUSE_COLORS[Cause(str(part))] if by_cause else PHASE_COLORS[str(part)]
        placed = {"x": middles, "y": ms.to_numpy(), "base": bases[part].to_numpy(), "width": width_ms}
        tips = [
            f"{title}: {words.duration(a)} of {words.duration(b)}" for a, b in zip(ms, total, strict=True)
        ]
        traces.append(bars(color, orientation="v", name=title, **placed) | hover(tips))
        key += [(color, title, "■")] if ms.max() > _LEAST_PART * total.max() else []
    line = {"color": GREY, "width": 1, "shape": "hvh"}
    traces.append(scatter(middles, tail.percentile_ms, "lines", name=name, line=line, hoverinfo="skip"))
    top = 1.05 * max(total.max(), np.nanmax(tail.percentile_ms), slo_ms or 0) or 1
    y_axis = {"range": [0, top], **_ticks(top)}
    return Row(_MAIN_PX, [*key, (GREY, name, "─"), *_slo_key(slo_ms)], traces, y_axis, slo_ms)


def _ticks(top_ms: float) -> Spec:
    power = 10 ** math.floor(math.log10(top_ms / 4))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= top_ms / 4)
    ticks = np.arange(0, top_ms, step)
    return {
        "tickvals": ticks,
        "ticktext": [f"{ms / 1000:g} s" if step >= 500 else f"{ms:g} ms" for ms in ticks],
    }


def _slo_key(slo_ms: float | None) -> list[tuple[str, str, str]]:
    return [(GREY, f"SLO {words.duration(slo_ms)}", "╍")] if slo_ms else []


def every_request(heat: HeatMap, slo_ms: float | None, time: TimeAxis) -> Row:
    """A heat map: latency up, and the count as the depth of one colour."""
    low, high = np.log10(heat.edges_ms[[0, -1]])
    if slo_ms:
        low, high = min(low, np.log10(slo_ms) - 0.05), max(high, np.log10(slo_ms) + 0.05)
    starts = heat.buckets.times
    bounds = [words.duration(ms) for ms in heat.edges_ms]
    text = [
        [f"{words.count(count, 'request')}<br>{least} to {most}" if count else "" for count in row]
        for row, least, most in zip(heat.counts.tolist(), bounds, bounds[1:], strict=False)
    ]
    # By opacity, so that more is stronger in either theme. The scale starts strong enough for a lone request.
    cells = {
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
    # Plotly selects a box only where some trace has points.
    corner = scatter(time.positions(starts[:1]), heat.edges_ms[:1], "markers", opacity=0, hoverinfo="skip")
    y_axis = {"type": "log", "range": [low, high], "fixedrange": False} | log_ticks(low, high, 6)
    return Row(_MAIN_PX + 40, [(BLUE, "requests", "■"), *_slo_key(slo_ms)], [cells, corner], y_axis, slo_ms)


def _incidents(time: TimeAxis) -> Row | None:
    """A row for each cause. An incident has its number in the table, unless a worse one's is in the way."""
    if not (found := time.incidents):
        return None
    causes, (starts, lengths_ms) = time.causes, time.incident_bars()
    trace = bars(
        [CAUSE_COLORS[each.cause] for each in found],
        base=starts,
        x=lengths_ms,
        y=[causes.index(each.cause) for each in found],
        width=0.75,
        name="incidents",
    )
    tips = [f"{NAMES[each.cause]}: {words.duration(each.lost_ms)} lost in all" for each in found]
    room_ns = _RANK_WIDTH * (time.end_ns - time.start_ns)
    placed = {"xref": "x", "xanchor": "right", "yanchor": "middle"}
    ranks = [
        note(f"<b>#{rank + 1}</b>", starts[rank], causes.index(each.cause), **placed)
        for rank, each in enumerate(found)
        if len(found) > 1
        and all(abs(each.start_ns - e.start_ns) > room_ns for e in found[:rank] if e.cause is each.cause)
    ]
    key = [(GREY, "Incidents:", ""), *((CAUSE_COLORS[cause], NAMES[cause], "■") for cause in causes)]
    y_axis = {"visible": False, "range": [len(causes) - 0.5, -0.5]}
    return Row(_STRIP_PX * len(causes), key, [trace | hover(tips)], y_axis, notes=ranks)


def _held(readings: pd.Series) -> pd.Series:
    """Each lasts until the next, since a busy engine and an idle one may be scraped in turn."""
    gaps = np.diff(np.flatnonzero(readings.notna()))
    return readings.ffill(limit=int(_HELD_GAPS * np.median(gaps)) if len(gaps) else 1)


def _gauge(series: TimeSeries, track: Track, time: TimeAxis, height_px: int) -> Row:
    """The highest of all engines or devices."""
    info, trend, mark = TRACKS[track], series.trends[track], series.watermarks.get(track.value)
    values = trend.frame.apply(_held).max(axis=1).dropna() * info.scale
    peak = phrases.watermark(track.value, mark) if mark else f"{trend.peak * info.scale:,.0f}"
    limit = 100 if info.unit == "%" else mark.capacity * info.scale if mark and mark.capacity else 0
    top = max(limit, values.max()) or 1
    bucket_ms = np.diff(trend.frame.index[:2]) / pd.Timedelta(1, "ms")
    placed = {"x": time.positions(values.index), "y": values.to_numpy(np.float32), "offset": 0}
    placed["width"] = max(bucket_ms, default=None)
    tip = f"%{{y:,.4~r}} {info.unit}<extra></extra>"
    trace = bars(faded(BLUE, 0.8), orientation="v", name=info.name, hovertemplate=tip, **placed)
    unit = {"%": "%", "GiB": " GiB"}.get(info.unit, "")
    y_axis = {"range": [0, 1.02 * top], "tickvals": [top], "ticktext": [f"{top:,.0f}{unit}"]}
    return Row(height_px, [(BLUE, f"{info.name}: peak {peak}", "■")], [trace], y_axis)
