"""Panels that share one time axis, so that a spike in one is read against the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from taillens.dashboard.figures.style import BLUE, GREEN, GREY, PERCENTILE_COLORS, SERIES_COLORS, VERMILION
from taillens.report import phrases
from taillens.text import for_plotly
from taillens.times import moment_of
from taillens_data.tables import Signal
from taillens_diagnosis.results import MixedBatch, Watermark
from taillens_diagnosis.slo import Metric, Slo

_PANEL_HEIGHT = 150
_MAX_SERIES = 6
_MAX_SHADED = 40


@dataclass(frozen=True)
class Line:
    name: str
    values: pd.Series  # indexed by time
    color: str


@dataclass(frozen=True)
class Panel:
    title: str
    lines: Sequence[Line]
    level: tuple[str, float] | None = None  # a labelled horizontal line


def latency_panels(requests: pd.DataFrame, slo: Slo | None) -> list[Panel]:
    panels = []
    for metric in (Metric.TTFT, Metric.TPOT, Metric.E2E):
        lines = [
            Line(f"P{level}", requests[f"{metric}_p{level}_ms"], color)
            for level, color in PERCENTILE_COLORS.items()
        ]
        limit = slo.limits_ms.get(metric) if slo else None
        if lines[0].values.notna().any():
            panels.append(
                Panel(f"{metric.upper()}, ms", lines, (f"SLO {limit:g} ms", limit) if limit else None)
            )
    return panels


def load_panels(requests: pd.DataFrame, width_s: float) -> list[Panel]:
    if requests.empty:
        return []
    rates = [Line("completed", requests["requests_per_s"], BLUE)]
    if "goodput_per_s" in requests:
        rates.append(Line("goodput", requests["goodput_per_s"], GREEN))
    if requests["failed"].any():
        rates.append(Line("failed", requests["failed"] / width_s, VERMILION))
    panels = [Panel("Requests/s", rates)]
    if requests["output_tokens_per_s"].any():
        panels.append(Panel("Output tokens/s", [Line("all requests", requests["output_tokens_per_s"], BLUE)]))
    return panels


def gauge_panels(gauges: Mapping[Signal, pd.DataFrame], marks: Mapping[str, Watermark]) -> list[Panel]:
    """Of many devices or engines, those that peaked highest."""
    panels = []
    for signal, frame in gauges.items():
        if frame.empty or signal not in marks:
            continue
        unit, scale = ("GiB", 1 / phrases.GIB) if signal.endswith("_bytes") else ("%", 100)
        highest = frame.max().nlargest(_MAX_SERIES).index.sort_values()
        lines = [
            Line(for_plotly(name[:60]) if len(highest) > 1 else "in use", frame[name].dropna() * scale, color)
            for name, color in zip(highest, SERIES_COLORS, strict=False)
        ]
        some = f" (the highest {len(highest)} of {frame.shape[1]})" if len(highest) < frame.shape[1] else ""
        level = (f"high-water mark {phrases.watermark(signal, marks[signal])}", marks[signal].peak * scale)
        panels.append(Panel(f"{phrases.WATERMARKS[signal]}, {unit}{some}", lines, level))
    return panels


def stacked(panels: Sequence[Panel], batches: Sequence[MixedBatch] = ()) -> go.Figure:
    """The worst mixed batches are shaded through all panels."""
    height = _PANEL_HEIGHT * len(panels) + 60
    figure = make_subplots(rows=len(panels), shared_xaxes=True, vertical_spacing=42 / height)
    for row, panel in enumerate(panels, start=1):
        _draw(figure, row, panel)
    shades = [
        {"type": "rect", "xref": "x", "yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line_width": 0}
        | {"x0": _naive(batch.start_ns), "x1": _naive(batch.end_ns), "fillcolor": VERMILION, "opacity": 0.12}
        for batch in batches[:_MAX_SHADED]
    ]
    figure.update_layout(
        shapes=[*figure.layout.shapes, *shades],
        height=height,
        margin={"l": 0, "r": 8, "t": 28, "b": 0},
        hovermode="x unified",
        uirevision="kept across refreshes",
    )
    return figure.update_xaxes(title_text="UTC", row=len(panels))


def _draw(figure: go.Figure, row: int, panel: Panel) -> None:
    legend = "legend" if row == 1 else f"legend{row}"
    for line in panel.lines:
        trace = go.Scatter(
            x=pd.DatetimeIndex(line.values.index).tz_localize(None),
            y=line.values.to_numpy(),
            name=line.name,
            mode="lines+markers",  # a bucket between two empty ones has no line
            marker_size=3,
            line={"color": line.color, "width": 1.6},
            legend=legend,
            yhoverformat=",.4~r",
        )
        figure.add_trace(trace, row, 1)
    top = figure.get_subplot(row, 1).yaxis.domain[1]
    above = {"y": top, "yanchor": "bottom"}
    figure.update_layout(
        {legend: {"orientation": "h", "x": 1, "xanchor": "right", "bgcolor": "rgba(0,0,0,0)"} | above}
    )
    figure.add_annotation(
        text=f"<b>{panel.title}</b>", x=0, xref="paper", yref="paper", showarrow=False, **above
    )
    peak = max(line.values.max() for line in panel.lines)
    if panel.level is not None:
        label, level = panel.level
        peak = max(peak, level)
        dashed = {"color": GREY, "width": 1, "dash": "dash"}
        text = {"text": label, "textposition": "start", "yanchor": "bottom", "font": {"size": 11}}
        figure.add_hline(level, row=row, col=1, line=dashed, label=text)
    figure.update_yaxes(range=[0, 1.25 * peak or 1], fixedrange=True, nticks=4, tickformat=",~r", row=row)


def _naive(time_ns: int) -> str:
    return moment_of(time_ns).replace(tzinfo=None).isoformat()
