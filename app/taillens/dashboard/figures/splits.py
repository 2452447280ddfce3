"""The tail beside the typical request, as stacked bars."""

from collections.abc import Sequence

import plotly.graph_objects as go

from taillens.dashboard.figures.style import CAUSE_COLORS, GREY, PHASE_COLORS, compact
from taillens.report import phrases
from taillens_diagnosis.causes import NAMES
from taillens_diagnosis.results import Split

# A name, a colour, and the milliseconds in the tail and in the typical request.
Segment = tuple[str, str, Sequence[float | None]]


def phase_bars(tail: Split, typical: Split) -> go.Figure:
    segments = [
        (
            phrases.phase_name(phase),
            PHASE_COLORS.get(phase, GREY),
            [s.phases_ms.get(phase) for s in (tail, typical)],
        )
        for phase in {**tail.phases_ms, **typical.phases_ms}
    ]
    return _bars(tail, typical, [each for each in segments if any(ms is not None for ms in each[2])])


def cause_bars(tail: Split, typical: Split) -> go.Figure:
    segments = [
        (name, CAUSE_COLORS[cause], [split.causes_ms.get(cause, 0) for split in (tail, typical)])
        for cause, name in NAMES.items()
        if phrases.worth_showing(cause, tail, typical)
    ]
    return _bars(tail, typical, segments)


def _bars(tail: Split, typical: Split, segments: Sequence[Segment]) -> go.Figure:
    unit = phrases.split_unit(tail)
    labels = [
        f"{name}<br>{phrases.milliseconds(split.mean_ms)} ms, n={split.count:,}"
        for name, split in ((phrases.tail_name(tail), tail), ("typical", typical))
    ]
    figure = go.Figure(
        [
            go.Bar(
                name=name,
                x=list(values),
                y=labels,
                orientation="h",
                marker_color=color,
                text=[phrases.milliseconds(ms) for ms in values],
                hovertemplate=f"{name}: %{{text}} {unit}<extra></extra>",
            )
            for name, color, values in segments
        ]
    )
    figure.update_traces(textposition="inside", insidetextanchor="middle", textangle=0)
    figure.update_layout(barmode="stack", showlegend=True, uniformtext={"minsize": 11, "mode": "hide"})
    figure.update_xaxes(title_text=f"mean, {unit}", fixedrange=True)
    figure.update_yaxes(autorange="reversed", fixedrange=True)
    return compact(figure, 230)
