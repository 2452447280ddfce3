"""What changed between a base and a candidate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go

from taillens.render.charts.style import (
    BLUE,
    CAUSE_COLORS,
    GREY,
    RED,
    axis,
    bars,
    faded,
    figure,
    hover,
    note,
    scatter,
    vertical_band,
)
from taillens.render.phrases import milliseconds
from taillens_diagnosis.compare.results import Comparison, Outcome, TailChange
from taillens_diagnosis.ledger.causes import NAMES

_ROW_PX = 30
_NARROW_ROW_PX = 42
_LOOKS = {
    Outcome.WORSE: (RED, "triangle-right"),
    Outcome.BETTER: (BLUE, "triangle-left"),
    Outcome.SAME: (GREY, "circle"),
    Outcome.UNPROVEN: (GREY, "circle-open"),
}
_RATIOS = (0.001, 0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 100, 1000)


@dataclass(frozen=True)
class Shift:
    name: str
    before_ms: float
    after_ms: float
    low: float | None  # the interval of their ratio; None where it has no bound
    high: float | None
    outcome: Outcome


def percentile_changes(result: Comparison, narrow: bool = False) -> go.Figure:
    rows = [
        Shift(
            each.name,
            each.base_ms,
            each.candidate_ms,
            None if each.change_low is None else 1 + each.change_low,
            None if each.change_high is None else 1 + each.change_high,
            each.outcome,
        )
        for each in result.percentiles
    ]
    return shifts(rows, result.min_effect, narrow)


def shifts(rows: Sequence[Shift], least_change: float, narrow: bool, row_px: int = _ROW_PX) -> go.Figure:
    """On a log axis, where twice as slow and twice as fast are equally far from no change."""
    least = 1 + least_change
    ratios = np.clip([each.after_ms / (each.before_ms or 1e-9) for each in rows], 1e-3, 1e3)
    low, high = ratios.min(initial=1 / least) / 1.8, ratios.max(initial=least) * 1.8
    traces, notes = [], []
    for row, (each, ratio) in enumerate(zip(rows, ratios, strict=True)):
        color, symbol = _LOOKS[each.outcome]
        ends = np.clip(
            [low if each.low is None else each.low, high if each.high is None else each.high], low, high
        )
        tip = hover(f"{each.name}: {ratio - 1:+,.0%}, {each.outcome}")
        traces += [
            scatter(ends, [row, row], "lines", line={"color": faded(color, 0.6), "width": 2}) | tip,
            scatter([ratio], [row], "markers", marker={"color": color, "symbol": symbol, "size": 11}) | tip,
        ]
        text = f"{milliseconds(each.before_ms)} → <b>{milliseconds(each.after_ms)}</b> ms"
        if narrow:  # above the line, which then has the whole width
            notes.append(note(each.name, 0, row, yref="y", yshift=5))
            notes.append(note(text, 1, row, yref="y", xanchor="right", yshift=5))
        else:
            notes.append(note(text, 1, row, yref="y", yanchor="middle", xshift=8))
    ticks = [
        ratio for ratio in _RATIOS if low <= ratio <= high and (high / low < 80 or np.log10(ratio) % 1 == 0)
    ]
    return figure(
        traces,
        (_NARROW_ROW_PX if narrow else row_px) * len(rows) + 40,
        margin={"l": 0, "r": 12 if narrow else 125, "t": 8, "b": 0},
        xaxis=axis(type="log", range=np.log10([low, high]), tickvals=ticks, showgrid=True, tickangle=0)
        | {"ticktext": [f"{ratio:g}×" for ratio in ticks]},
        yaxis=axis(range=[len(rows) - 0.5, -0.5], showgrid=False, tickfont={"size": 13})
        | {"tickvals": list(range(len(rows))), "ticktext": [each.name for each in rows]}
        | {"showticklabels": not narrow},
        shapes=[vertical_band(1 / least, least, faded(GREY, 0.18))],
        annotations=notes,
    )


def cause_changes(tail: TailChange, narrow: bool = False) -> go.Figure:
    least = max(tail.base_ms, tail.candidate_ms) / 500
    moved = sorted(
        ((c, ms) for c, ms in tail.causes_ms.items() if abs(ms) > least), key=lambda each: -each[1]
    )
    colors, names = ([table[cause] for cause, _ in moved] for table in (CAUSE_COLORS, NAMES))
    trace = bars(colors, x=[ms for _, ms in moved], y=names, width=0.6)
    trace["hovertemplate"] = "%{y}: %{x:+,.1f} ms<extra></extra>"
    beside = {"xref": "x", "yref": "y", "yanchor": "middle", "xshift": 4}
    notes = [
        note(f"<b>{'+' if ms > 0 else '−'}{milliseconds(abs(ms))} ms</b>", max(ms, 0), row, **beside)
        for row, (_, ms) in enumerate(moved)
    ]
    whole = f"mean: {milliseconds(tail.base_ms)} → <b>{milliseconds(tail.candidate_ms)}</b> ms"
    sizes = [0, *(ms for _, ms in moved)]
    return figure(
        [trace],
        _ROW_PX * max(len(moved), 1) + 40,
        margin={"l": 150, "r": 76 if narrow else 90, "t": 28, "b": 0},
        xaxis=axis(
            showticklabels=False,
            showgrid=False,
            zeroline=True,
            zerolinecolor=GREY,
            range=[min(sizes), max(sizes)],
        ),
        yaxis=axis(range=[len(moved) - 0.5, -0.5], showgrid=False, tickfont={"size": 13}, ticksuffix="  "),
        annotations=[note(whole, 0, 1, xshift=-150, yshift=6), *notes],
    )
