"""A fleet's heat map: time across, replicas down, and a figure as the depth of one colour."""

import numpy as np
import plotly.graph_objects as go

from taillens.render.charts.style import (
    GREY,
    KEY_LINE_PX,
    RED,
    axis,
    bars,
    faded,
    figure,
    hover,
    key_note,
    label,
    swatch,
)
from taillens.render.charts.time_axis import TimeAxis
from taillens_diagnosis.core import words
from taillens_diagnosis.core.results import Fleet, FleetHeatMap
from taillens_diagnosis.core.slo import Metric

MOST_ROWS = 20  # with their names, these fill a laptop's screen

_ROW_PX = 21
_FEW_ROWS_PX = 130  # a small fleet's rows grow to fill this height
_FULL_SHARE = 0.5  # the least that gets the full colour, so that a healthy fleet stays pale
_FULL_RATIO = 3  # the same for a latency, over that of the usual cell
_PALE = faded(GREY, 0.14)


def fleet_figure(
    fleet: Fleet, time: TimeAxis, metric: Metric | None = None, first: int = 0, narrow: bool = False
) -> go.Figure | None:
    """Shows the P95 of `metric`, or else the time lost to faults. A cell carries its row's number."""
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
