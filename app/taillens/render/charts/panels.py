"""Small charts on one time axis, so that a spike in one is read against the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, product

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from taillens.render.charts.style import (
    CAUSE_COLORS,
    GREY,
    SERIES_COLORS,
    Spec,
    axis,
    drag,
    faded,
    figure,
    horizontal_line,
    label,
    note,
    scatter,
    swatch,
)
from taillens.render.charts.time_axis import TimeAxis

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
    if narrow:
        columns = [list({each.title: each for column in columns for each in column}.values())]
    columns = [column for column in columns if column]
    key_px = _KEY_PX if narrow else 0
    gap = _GAP_PX + key_px
    rows = max(map(len, columns))
    height = rows * (_PLOT_PX + gap) - gap
    width = (1 - _GUTTER * (len(columns) - 1)) / len(columns)
    names = sorted(
        {line.name for column in columns for each in column for line in each.lines if not line.color}
    )
    looks = dict(zip(names, cycle(product(("solid", "dot", "dash"), SERIES_COLORS)), strict=False))
    traces: list[Spec] = [_legend_entry(name, *look) for name, look in looks.items()]
    layout: Spec = {"shapes": [], "annotations": []}
    cells = [
        (across, down, each) for across, column in enumerate(columns) for down, each in enumerate(column)
    ]
    for number, (across, down, panel) in enumerate(cells, start=1):
        suffix = str(number) * (number > 1)
        x, y = f"x{suffix}", f"y{suffix}"
        left, top = across * (width + _GUTTER), 1 - down * (_PLOT_PX + gap) / height
        ceiling = _ceiling(panel)
        layout[f"xaxis{suffix}"] = time.spec(
            domain=[left, min(left + width, 1)],
            anchor=y,
            fixedrange=False,
            nticks=4 if narrow else 12 // len(columns),
        )
        layout[f"yaxis{suffix}"] = axis(
            domain=[max(top - _PLOT_PX / height, 0), top],
            anchor=x,
            range=[-0.02 * ceiling, ceiling],
            nticks=5,
            tickformat=",~r",
        )
        drawn = [*_shading(time, ceiling), *(_line(line, time, looks) for line in panel.lines)]
        traces += [trace | {"xaxis": x, "yaxis": y} for trace in drawn]
        layout["shapes"] += time.deploy_lines(x, y)
        layout["annotations"] += [
            *_heading(panel, x, y, narrow),
            *(time.deploy_labels(x, y) if not down else ()),
        ]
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
        return [
            note(
                "<br>".join([f"<b>{panel.title}</b>", *["  ".join(key)][: len(key)]]),
                0,
                1,
                align="left",
                **on,
            )
        ]
    title = note(f"<b>{panel.title}</b>", 0, 1, font={"size": 13}, **on)
    return [title, note("   ".join(key), 1, 1, xanchor="right", **on)] if key else [title]


def _line(line: Line, time: TimeAxis, looks: dict[str, tuple[str, str]]) -> Spec:
    dash, color = ("solid", line.color) if line.color else looks[line.name]
    values = _broken_at_gaps(line.values)
    return {
        "type": "scatter",
        "x": time.positions(values.index),
        "y": values.to_numpy(dtype=np.float32),
        "name": label(line.name, 40),
        "legendgroup": label(line.name, 200),
        "showlegend": False,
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


def _shading(time: TimeAxis, top: float) -> list[Spec]:
    traces = []
    for cause, spans in time.episodes.items():
        # Four corners, then a point without a y, which ends the box.
        x = time.positions([at for a, b in time.widened(spans) for at in (a, a, b, b, b)])
        y = np.tile(np.array([0, top, top, 0, np.nan], np.float32), len(spans))
        color = faded(CAUSE_COLORS[cause], 0.16)
        traces.append(
            scatter(x, y, "none", fill="toself", fillcolor=color, hoverinfo="skip", showlegend=False)
        )
    return traces


def _legend_entry(name: str, dash: str, color: str) -> Spec:
    line = {"color": color, "dash": dash}
    return scatter([None], [None], "lines", line=line, name=label(name, 44), legendgroup=label(name, 200))
