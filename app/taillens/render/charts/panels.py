"""Small charts on one time axis, so that a spike in one is read against the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, product

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from taillens.render import phrases
from taillens.render.charts.style import (
    BLUE,
    CAUSE_COLORS,
    GREEN,
    GREY,
    PERCENTILE_COLORS,
    RED,
    SERIES_COLORS,
    Spec,
    axis,
    bars,
    drag,
    faded,
    figure,
    horizontal_line,
    label,
    note,
    swatch,
)
from taillens.render.charts.time_axis import TimeAxis
from taillens.render.series import TRACKS, TimeSeries
from taillens_diagnosis.core import words
from taillens_diagnosis.core.slo import Metric
from taillens_diagnosis.drilldown.tracks import Track
from taillens_diagnosis.ledger.causes import NAMES

_PLOT_PX = 92
_GAP_PX = 58
_TOP_PX = 24
_KEY_PX = 16
_GUTTER = 0.075


@dataclass(frozen=True)
class Line:
    name: str
    values: pd.Series  # indexed by time
    color: str | None = None  # none for a replica or a device, which keeps one colour across the panels


@dataclass(frozen=True)
class Panel:
    title: str
    lines: Sequence[Line]
    level: tuple[str, float] | None = None  # a labelled horizontal line
    top: float | None = None  # of the axis, where there is a natural limit


def panel_grid(columns: Sequence[Sequence[Panel]], time: TimeAxis, narrow: bool = False) -> go.Figure:
    """On a narrow screen there is one column, and a panel's key has a line of its own."""
    columns = [list(chain(*columns))] if narrow else list(filter(None, columns))
    key_px = _KEY_PX if narrow else 0
    gap = _GAP_PX + key_px
    rows = max(map(len, columns))
    height = rows * (_PLOT_PX + gap) - gap
    width = (1 - _GUTTER * (len(columns) - 1)) / len(columns)
    names = sorted(
        {line.name for column in columns for each in column for line in each.lines if not line.color}
    )
    looks = dict(zip(names, cycle(product(("solid", "dot", "dash"), SERIES_COLORS)), strict=False))
    traces: list[Spec] = []
    layout: Spec = {"shapes": [], "annotations": []}
    cells = [(x, y, panel) for x, column in enumerate(columns) for y, panel in enumerate(column)]
    for number, (across, down, panel) in enumerate(cells, start=1):
        suffix = number if number > 1 else ""
        x, y = f"x{suffix}", f"y{suffix}"
        left, top = across * (width + _GUTTER), 1 - down * (_PLOT_PX + gap) / height
        ceiling = _ceiling(panel)
        across_at, down_at = [left, min(left + width, 1)], [max(top - _PLOT_PX / height, 0), top]
        ticks, values = 4 if narrow else 12 // len(columns), [-0.02 * ceiling, ceiling]
        layout[f"xaxis{suffix}"] = time.spec(domain=across_at, anchor=y, fixedrange=False, nticks=ticks)
        layout[f"yaxis{suffix}"] = axis(domain=down_at, anchor=x, range=values, nticks=5, tickformat=",~r")
        listed = {trace.get("legendgroup") for trace in traces}
        drawn = [_line(line, time, looks, listed) for line in panel.lines]
        drawn += [_shading(time, ceiling)] if time.incidents else []
        traces += [trace | {"xaxis": x, "yaxis": y} for trace in drawn]
        layout["shapes"] += time.deploy_lines(x, y)
        layout["annotations"] += _heading(panel, x, y, narrow) + ([] if down else time.deploy_labels(x, y))
        if panel.level:
            layout["shapes"].append(horizontal_line(panel.level[1], GREY, 1, xref=f"{x} domain", yref=y))
    below = 24 + (22 * math.ceil(len(names) / (1 if narrow else 4)) + 10 if names else 0)
    return figure(
        traces,
        height + _TOP_PX + key_px + below,
        margin={"l": 44, "r": 8, "t": _TOP_PX + key_px, "b": below},
        showlegend=bool(names),
        legend={"orientation": "h", "x": 0, "y": -30 / height, "yanchor": "top"},
        hovermode="x unified",
        dragmode=drag("select", narrow),
        selectdirection="h",
        **layout,
    )


def _ceiling(panel: Panel) -> float:
    peaks = [line.values.max() for line in panel.lines] + [panel.level[1] if panel.level else 0]
    return float(max(1.12 * np.nanmax(peaks), 1.04 * (panel.top or 0)) or 1)


def _heading(panel: Panel, x: str, y: str, narrow: bool) -> list[Spec]:
    key = [swatch(line.color, line.name, "━") for line in panel.lines if line.color and len(panel.lines) > 1]
    key += [swatch(GREY, panel.level[0], "╍")] if panel.level else []
    on = {"xref": f"{x} domain", "yref": f"{y} domain"}
    if narrow:
        lines = filter(None, [f"<b>{panel.title}</b>", "  ".join(key)])
        return [note("<br>".join(lines), 0, 1, align="left", **on)]
    title = note(f"<b>{panel.title}</b>", 0, 1, font={"size": 13}, **on)
    return [title, note("   ".join(key), 1, 1, xanchor="right", **on)] if key else [title]


def _line(line: Line, time: TimeAxis, looks: dict[str, tuple[str, str]], listed: set[object]) -> Spec:
    dash, color = ("solid", line.color) if line.color else looks[line.name]
    values = _broken_at_gaps(line.values)
    return {
        "type": "scatter",
        "x": time.positions(values.index),
        "y": values.to_numpy(dtype=np.float32),
        "name": label(line.name, 40),
        "legendgroup": (group := label(line.name, 200)),
        "showlegend": not line.color and group not in listed,
        # A reading between two gaps has no line.
        "mode": "lines+markers" if len(values) < 30 or values.hasnans else "lines",
        "marker": {"size": 4 if len(values) < 30 else 2},
        "line": {"color": color, "width": 1.6, "dash": dash},
        "yhoverformat": ",.4~r",
    }


def _broken_at_gaps(values: pd.Series) -> pd.Series:
    """Readings may come slower than the buckets, so only an unusual silence breaks the line."""
    had = np.flatnonzero(values.notna())
    spacing = np.diff(had)
    silences = had[:-1][spacing > 3 * np.median(spacing)] + 1 if len(spacing) else had[:0]
    return values.iloc[np.union1d(had, silences)]


def _shading(time: TimeAxis, top: float) -> Spec:
    """One trace for all incidents, since the time to build a figure grows with its traces."""
    colors = [faded(CAUSE_COLORS[each.cause], 0.12) for each in time.incidents]
    starts, lengths_ms = time.incident_bars()
    placed = {"x": starts, "width": lengths_ms, "offset": 0, "y": [top] * len(starts)}
    return bars(colors, orientation="v", hoverinfo="skip", showlegend=False, **placed)


def overview_columns(series: TimeSeries) -> list[list[Panel]]:
    latencies = [latency(series, metric) for metric in phrases.LATENCIES]
    return _halves([*latencies, _errors(series), *_load(series)])


def engine_columns(series: TimeSeries) -> list[list[Panel]]:
    """The latency, then memory, and then the scheduler."""
    tracks = [track(series, which) for which in series.trends if which is not Track.FAILED]
    return _halves([latency(series, series.options.metric), *tracks])


def explanation(series: TimeSeries, time: TimeAxis) -> str:
    sentences, shaded = [], [NAMES[cause] for cause in time.causes]
    if not series.over_time.empty:
        sentences.append(
            f"Requests count where they arrived, in buckets of {words.duration(series.bucket_ns / 1e6)} "
            f"that hold about {series.over_time['count'].mean():,.0f} each."
        )
    sentences.append("Gauges keep each bucket's highest reading.")
    return " ".join([*sentences, *([f"Shaded: {', '.join(shaded)}."] if shaded else [])])


def latency(series: TimeSeries, metric: Metric) -> Panel | None:
    slo = series.options.slo
    if series.over_time.empty:
        return None
    lines = [
        Line(f"P{level}", _column(series, f"{metric}_p{level}_ms"), color)
        for level, color in reversed(PERCENTILE_COLORS.items())
    ]
    limit = slo.limits_ms.get(metric) if slo else None
    return Panel(f"{metric.upper()}, ms", lines, (f"SLO {limit:g}", limit) if limit else None)


def track(series: TimeSeries, which: Track) -> Panel | None:
    trend, info = series.trends.get(which), TRACKS[which]
    if trend is None:
        return None
    alone = trend.frame.shape[1] == 1
    lines = [
        Line(info.name if alone else str(name), values * info.scale, BLUE if alone else None)
        for name, values in trend.frame.items()
    ]
    some = f" (highest {len(lines)} of {trend.series:,})" if len(lines) < trend.series else ""
    mark = series.watermarks.get(which.value) if info.unit in ("GiB", "%") else None
    level = (f"peak {phrases.watermark(which.value, mark)}", mark.peak * info.scale) if mark else None
    top = 100 if info.unit == "%" else mark.capacity * info.scale if mark and mark.capacity else None
    return Panel(f"{info.name}, {info.unit}{some}", lines, level, top)


def _load(series: TimeSeries) -> list[Panel]:
    frame = series.over_time
    if frame.empty:
        return []
    rates = [Line("completed", _column(series, "requests_per_s"), BLUE)]
    if "goodput_per_s" in frame and frame["goodput_per_s"].notna().any():
        rates.append(Line("goodput", _column(series, "goodput_per_s"), GREEN))
    tokens = Panel("Output tokens/s", [Line("output tokens/s", _column(series, "output_tokens_per_s"), BLUE)])
    return [Panel("Requests/s", rates), tokens]


def _errors(series: TimeSeries) -> Panel | None:
    """From the requests where they show any, else from the engine's counter."""
    if series.over_time.empty or not series.over_time["failed"].any():
        return track(series, Track.FAILED)
    return Panel("Errors, count", [Line("failed", _column(series, "failed"), RED)])


def _column(series: TimeSeries, name: str) -> pd.Series:
    """Drawn at the middle of each bucket."""
    values = series.over_time[name]
    return values.set_axis(values.index + pd.Timedelta(series.bucket_ns // 2))


def _halves(panels: Sequence[Panel | None]) -> list[list[Panel]]:
    """Two columns of the panels that show something other than zero."""
    shown = [each for each in panels if each and any(line.values.any() for line in each.lines)]
    half = (len(shown) + 1) // 2
    return [shown[:half], shown[half:]]
