"""Requests as rows on one timeline, coloured by phase, above the engine's own tracks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from taillens.render.charts.style import (
    BLUE,
    CAUSE_COLORS,
    GREY,
    PHASE_COLORS,
    Spec,
    axis,
    bars,
    drag,
    faded,
    figure,
    hover,
    label,
    note,
    scatter,
    vertical_band,
)
from taillens.render.phrases import phase_name
from taillens_diagnosis.core import words
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Evidence
from taillens_diagnosis.drilldown.one_request import Gaps
from taillens_diagnosis.drilldown.waterfall import Lane, Waterfall
from taillens_diagnosis.ledger.causes import NAMES

_HARM, _KV = CAUSE_COLORS[Cause.MIXED_BATCH], CAUSE_COLORS[Cause.KV_PRESSURE]
_TRACK_PX = 40
_TRACK_GAP_PX = 12
_MARGIN_PX = {"l": 184, "r": 136, "t": 30, "b": 50}
_LEGEND_LINE = 19
_LABEL = 16  # on a narrow screen, a row's name and remark take a line above it


@dataclass(frozen=True)
class _Row:
    lane: Lane
    number: int  # of the lane: what a click on the row gives
    name: str
    remark: str
    height: int = 15


def batch_timeline(waterfall: Waterfall, narrow: bool = False) -> go.Figure:
    rows = [
        _Row(lane, number, _long_name(lane), f"<b>cost others {words.duration(lane.delay_ms)}</b>", 34)
        if lane.long
        else _Row(lane, number, _name(lane), f"lost {words.duration(lane.delay_ms)}")
        for number, lane in enumerate(waterfall.lanes)
    ]
    return _timeline(waterfall, rows, "from the start of the batch", narrow)


def request_timeline(
    waterfall: Waterfall, preempted_ms: Sequence[tuple[float, float]], narrow: bool = False
) -> go.Figure:
    """The request, a row for each of its phases, and then those that delayed it."""
    *culprits, subject = waterfall.lanes
    whole = subject.phases[-1][2] - subject.phases[0][1] if subject.phases else 0
    rows = [_Row(subject, -1, f"<b>{_name(subject)}</b>", f"<b>{words.duration(whole)}</b>", 30)]
    for name in dict.fromkeys(phase[0] for phase in subject.phases):
        own = tuple(phase for phase in subject.phases if phase[0] == name)
        length = words.duration(sum(end - start for _, start, end in own))
        rows.append(_Row(replace(subject, phases=own, held=()), -1, phase_name(name), length, 20))
    cost = "cost it" if waterfall.holds else "its backlog:"
    rows += [
        _Row(lane, number, _long_name(lane), f"{cost} {words.duration(lane.delay_ms)}", 34)
        for number, lane in enumerate(culprits)
    ]
    out = [(rows[0], _middles(rows, narrow)[0][0], start, end) for start, end in preempted_ms]
    evictions = _span_bars(f"preempted: {NAMES[Cause.KV_PRESSURE]}", out, _KV, 0.55)
    return _timeline(waterfall, rows, "from its arrival", narrow, [evictions] if out else [])


def gap_bars(gaps: Gaps) -> go.Figure:
    piece = "chunk" if gaps.chunks else "token"
    trace = bars(BLUE, x=gaps.position, y=gaps.ms, orientation="v")
    return figure(
        [trace | {"hovertemplate": f"%{{y:,.1f}} ms after {piece} %{{x:,}}<extra></extra>"}],
        170,
        xaxis=axis(title={"text": f"after {piece}"}),
        yaxis=axis(ticksuffix=" ms"),
        bargap=0.15,
    )


def _name(lane: Lane) -> str:
    return label(lane.request_id, 24)


def _long_name(lane: Lane) -> str:
    tokens, kind = max((lane.prompt_tokens or 0, "prompt"), (lane.output_tokens or 0, "answer"))
    return f"<b>{tokens:,}-token {kind}</b><br>{_name(lane)}"


def _middles(rows: Sequence[_Row], narrow: bool) -> tuple[np.ndarray, int]:
    """The middle of each row's bar, in pixels from the top, and the height of all rows."""
    heights = np.array([row.height for row in rows])
    bottoms = np.cumsum(heights + _LABEL * narrow)
    return bottoms - heights / 2, int(bottoms.max(initial=1))


def _labels(name: str, remark: str, y: float, yref: str, half_px: float, narrow: bool) -> list[Spec]:
    """On both sides of a row or a track; on a narrow screen, above its two ends."""
    if narrow:
        above = {"yref": yref, "yshift": half_px - 2, "font": {"size": 11}}
        return [note(name.partition("<br>")[0], 0, y, **above), note(remark, 1, y, xanchor="right", **above)]
    beside = {"yref": yref, "yanchor": "middle"}
    return [
        note(name, 0, y, xanchor="right", align="right", xshift=-4, **beside),
        note(remark, 1, y, xshift=6, **beside),
    ]


def _timeline(
    waterfall: Waterfall, rows: Sequence[_Row], origin: str, narrow: bool, extra: Sequence[Spec] = ()
) -> go.Figure:
    middles, lanes_px = _middles(rows, narrow)
    tracks, track_px = _tracks(waterfall), _TRACK_PX + _TRACK_GAP_PX + _LABEL * narrow
    height = lanes_px + len(tracks) * track_px
    traces = [*_phase_bars(rows, middles), *_held_bars(waterfall, rows, middles), *extra]
    # With an entry as long as "held up by…", a narrow legend puts each on a line of its own.
    margin = _MARGIN_PX | ({"l": 4, "r": 4} if narrow else {})
    if narrow and (waterfall.holds or extra):
        margin["t"] += _LEGEND_LINE * (len(traces) - 1)
    layout: Spec = {"yaxis": axis(domain=[1 - lanes_px / height, 1], range=[lanes_px, 0], visible=False)}
    notes = [
        each
        for row, middle in zip(rows, middles, strict=True)
        for each in _labels(row.name, row.remark, middle, "y", min(0.4 * row.height, 11), narrow)
    ]
    for place, (name, peak, drawn) in enumerate(tracks):
        bottom = (len(tracks) - 1 - place) * track_px / height
        y = f"y{place + 2}"
        layout[f"yaxis{place + 2}"] = axis(domain=[bottom, bottom + _TRACK_PX / height], rangemode="tozero")
        layout[f"yaxis{place + 2}"] |= {"showticklabels": False, "showgrid": False, "zeroline": True}
        traces.append(drawn | {"yaxis": y, "showlegend": False})
        notes += _labels(name, f"up to {peak}", 0.5, f"{y} domain", _TRACK_PX / 2, narrow)
    layout["xaxis"] = axis(range=waterfall.range_ms, anchor=f"y{len(tracks) + 1}" if tracks else "y")
    layout["xaxis"] |= {"fixedrange": False, "showgrid": True, "title": {"text": origin, "standoff": 12}}
    layout["xaxis"] |= {
        "nticks": 5 if narrow else 0,
        "tickangle": 0,
        "tickformat": ",~r",
        "ticksuffix": " ms",
    }
    return figure(
        traces,
        height + margin["t"] + margin["b"],
        margin=margin,
        annotations=notes,
        shapes=[vertical_band(start, end, faded(_HARM, 0.1)) for start, end in waterfall.holds],
        showlegend=True,
        legend={
            "orientation": "h",
            "x": 0,
            "y": 1,
            "yanchor": "bottom",
            "itemclick": False,
            "traceorder": "normal",
        },
        barmode="overlay",
        dragmode=drag("zoom", narrow),
        hovermode="closest",
        **layout,
    )


def _phase_bars(rows: Sequence[_Row], middles: np.ndarray) -> list[Spec]:
    traces = []
    for phase, color in PHASE_COLORS.items():
        spans = [
            (row, middle, start, end)
            for row, middle in zip(rows, middles, strict=True)
            for name, start, end in row.lane.phases
            if name == phase
        ]
        if spans:
            traces.append(_span_bars(phase_name(phase), spans, color))
    return traces


def _held_bars(waterfall: Waterfall, rows: Sequence[_Row], middles: np.ndarray) -> list[Spec]:
    """Solid where steps recorded it, hatched where it is inferred. The phase shows at the edges."""
    spans = [
        (row, middle, *held) for row, middle in zip(rows, middles, strict=True) for held in row.lane.held
    ]
    trace = _span_bars(f"held up by {NAMES[Cause.MIXED_BATCH]} ({waterfall.evidence})", spans, _HARM, 0.55)
    if waterfall.evidence is not Evidence.RECORDED:
        colors = {"fgcolor": _HARM, "fgopacity": 1, "bgcolor": "rgba(255,255,255,0.75)"}
        trace["marker"]["pattern"] = {"shape": "/", "size": 7, "solidity": 0.62, **colors}
    return [trace] if spans else []


def _span_bars(
    name: str, spans: Sequence[tuple[_Row, float, float, float]], color: str, share: float = 1
) -> Spec:
    tips = [
        f"{_described(row.lane)}<br>{name}: {words.duration(end - start)}" for row, _, start, end in spans
    ]
    return hover(tips) | bars(
        color,
        name=name,
        base=[start for _, _, start, _ in spans],
        x=[end - start for _, _, start, end in spans],
        y=[middle for _, middle, _, _ in spans],
        width=[share * min(0.8 * row.height, 22) for row, *_ in spans],
        customdata=[row.number for row, *_ in spans],
    )


def _described(lane: Lane) -> str:
    prompt, output = (
        "?" if count is None else f"{count:,}" for count in (lane.prompt_tokens, lane.output_tokens)
    )
    return f"<b>{label(lane.request_id, 60)}</b><br>{prompt} tokens in, {output} out"


def _tracks(waterfall: Waterfall) -> list[tuple[str, str, Spec]]:
    """Each has a name, its peak in words, and its trace. Spans stand in for what no step recorded."""
    steps, tracks = waterfall.steps, dict[str, tuple[str, str, Spec]]()
    if not steps.empty:
        lengths = steps["end"] - steps["start"]
        colors = [PHASE_COLORS["prefill" if tokens > 0 else "decode"] for tokens in steps["prefill_tokens"]]
        placed = bars(
            colors, x=(steps["start"] + lengths / 2).to_numpy(), width=lengths.to_numpy(), orientation="v"
        )
        placed["customdata"] = steps[["size", "prefill_tokens"]].assign(ms=lengths).to_numpy(dtype=np.float32)
        placed["hovertemplate"] = (
            "%{customdata[2]:,.1f} ms, %{customdata[0]} requests, "
            "%{customdata[1]:,} prompt tokens<extra></extra>"
        )
        tracks["length"] = "step length", words.duration(lengths.max()), placed | {"y": lengths.to_numpy()}
        tracks["running"] = (
            "batch size",
            f"{steps['size'].max():,.0f}",
            placed | {"y": steps["size"].to_numpy()},
        )
    for count, name, phase, values in (
        ("waiting", "waiting", "queue", steps.set_index("start")["waiting"].dropna()),
        ("running", "batch size (inferred)", "decode", waterfall.load.get("running")),
        ("waiting", "waiting (inferred)", "queue", waterfall.load.get("waiting")),
    ):
        if values is not None and len(values) and count not in tracks:
            tracks[count] = (
                name,
                f"{values.max():,.0f}",
                _area(values, PHASE_COLORS[phase], f"%{{y}} {count}"),
            )
    if len(kv := waterfall.kv_usage):
        tracks["kv"] = "KV cache", f"{kv.max():.1%}", _area(kv, GREY, "%{y:.1%} of the KV cache")
    return list(tracks.values())


def _area(values: pd.Series, color: str, tip: str) -> Spec:
    line = scatter(values.index.to_numpy(), values.to_numpy(), "lines", hovertemplate=f"{tip}<extra></extra>")
    filled = {"fill": "tozeroy", "fillcolor": faded(color, 0.35)}
    return line | filled | {"line": {"color": color, "width": 1.2, "shape": "hv"}}
