"""Charts of a prediction."""

from collections.abc import Mapping, Sequence

import numpy as np
import plotly.graph_objects as go

from taillens.render import phrases
from taillens.render.charts.changes import Shift, shifts
from taillens.render.charts.style import (
    BLUE,
    GREY,
    RED,
    Spec,
    axis,
    figure,
    horizontal_line,
    log_ticks,
    note,
    scatter,
    swatch,
    vertical_line,
)
from taillens.render.phrases import METRICS
from taillens.render.predictions import LEAST_CHANGE, predicted_p99s
from taillens_diagnosis.core.slo import Metric, Slo
from taillens_diagnosis.whatif.results import Level, Prediction

_PANEL_PX = 130
_GAP_PX = 42


def p99_changes(result: Prediction, narrow: bool = False) -> go.Figure:
    every = list(predicted_p99s(result))
    by_class = [each for each in every if each.group != "all"] or every
    rows = [
        Shift(
            METRICS[each.key][0] + ("" if each.group == "all" else f", {each.group}"),
            each.before_ms,
            each.predicted.p99,
            each.predicted.p99_low / each.before_ms,
            each.predicted.p99_high / each.before_ms,
            each.outcome,
        )
        for each in by_class
        if each.before_ms > 0
    ]
    return shifts(rows, LEAST_CHANGE, narrow, row_px=38)


def trade_off(
    curves: Mapping[str, Sequence[Level]],
    slo: Slo | None,
    asked: Metric,
    marked_per_s: float | None,
    mark: str,
) -> go.Figure:
    """A panel for each metric that the SLO bounds. `mark` names the throughput that gets a line."""
    limits = dict(slo.limits_ms) if slo else {}
    measured = [
        metric
        for metric in Metric
        if all(f"{metric}_ms" in point.p99_ms for curve in curves.values() for point in curve)
    ]
    metrics = [metric for metric in limits if metric in measured] or [
        asked if asked in measured else measured[0]
    ]
    panel = _PANEL_PX * (2 if len(metrics) == 1 else 1)
    height = len(metrics) * (panel + _GAP_PX) - _GAP_PX
    colors = dict(zip(curves, (GREY, BLUE), strict=False))
    traces: list[Spec] = []
    layout: Spec = {"shapes": [], "annotations": []}
    for place, metric in enumerate(metrics):
        suffix, top = place + 1 if place else "", 1 - place * (panel + _GAP_PX) / height
        y, limit = f"y{suffix}", limits.get(metric)
        values = [limit] if limit else []
        for name, points in curves.items():
            values += (p99 := [max(point.p99_ms[f"{metric}_ms"], 0.01) for point in points])
            met = [f"<br>{point.load}{_in_slo(point)}" for point in points]
            served = [point.requests_per_s for point in points]
            curve = scatter(served, p99, "lines+markers", yaxis=y, name=name, line={"color": colors[name]})
            traces.append(curve | {"text": met, "hovertemplate": "%{x:,.3r} requests/s: %{y:,.3r} ms%{text}"})
        low, high = np.log10([min(values) / 1.4, max(values) * 1.4])
        layout[f"yaxis{suffix}"] = axis(
            type="log", range=[low, high], domain=[max(top - panel / height, 0), top]
        ) | log_ticks(low, high, 5)
        key = [swatch(color, name, "━") for name, color in colors.items() if place == 0]
        if limit:
            key.append(swatch(RED, f"SLO {limit:g} ms", "╍"))
            layout["shapes"].append(horizontal_line(limit, RED, 1.2, yref=y))
        layout["annotations"] += [
            note(f"<b>P99 {metric.upper()}</b>, all requests", 0, top),
            note("   ".join(key), 1, top, xanchor="right"),
        ]
    if marked_per_s:
        layout["shapes"].append(vertical_line(marked_per_s, GREY, 1))
    dotted = f" (dotted: {mark}, {phrases.rate(marked_per_s)})" if marked_per_s else ""
    title = {"text": f"requests/s served{dotted}", "standoff": 10, "font": {"size": 12}}
    return figure(
        traces,
        height + 76,
        margin={"l": 54, "r": 8, "t": 28, "b": 48},
        xaxis=axis(anchor=f"y{len(metrics) if len(metrics) > 1 else ''}", rangemode="tozero", title=title),
        hovermode="closest",
        **layout,
    )


def _in_slo(level: Level) -> str:
    return "" if level.attainment is None else f", {phrases.share(level.attainment)} in the SLO"
