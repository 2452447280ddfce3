"""Named bars beside others to compare them with: time by phase or cause, and a group against the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import plotly.graph_objects as go

from taillens.render import phrases
from taillens.render.charts.style import (
    CAUSE_COLORS,
    GREY,
    KEY_LINE_PX,
    PEERS,
    PHASE_COLORS,
    SUBJECT,
    Spec,
    axis,
    bars,
    figure,
    hover,
    key_note,
    label,
    note,
    swatch,
)
from taillens.render.phrases import milliseconds
from taillens_diagnosis.core import words
from taillens_diagnosis.core.causes import Cause
from taillens_diagnosis.core.results import Diagnosis
from taillens_diagnosis.drilldown.contrast import Difference
from taillens_diagnosis.ledger.causes import NAMES

_ROW = 29
_LEAST_SHARE = 0.005  # a smaller part would read as 0%
_PHASES = (
    "Percentiles do not add, so this splits the mean of the requests at or above the percentile. "
    "Typical is the middle tenth of requests. Overhead is the time that is not queue, prefill or decode, "
    "such as tokenizing, or waiting for the running step to end."
)
_CAUSES = (
    "The tail's mean time, divided among its causes. Own prompt and own output are what the request "
    "would take alone, and are no fault."
)
_MEANS = "The engine's histograms give each phase's mean, but not the tail's."
_LOST = "Summed over the requests, and estimated from the engine's own figures."


@dataclass(frozen=True)
class Bar:
    name: str
    color: str
    ms: float
    reference_ms: float | None = None


def phase_parts(phases: Mapping[str, float | None], reference: Mapping[str, float | None]) -> list[Bar]:
    return [
        Bar(phrases.phase_name(phase), PHASE_COLORS.get(phase, GREY), ms, reference.get(phase))
        for phase, ms in phases.items()
        if ms is not None
    ]


def cause_parts(causes: Mapping[Cause, float], reference: Mapping[Cause, float]) -> list[Bar]:
    """Largest first. Those that are tiny on both sides are left out."""
    return [
        Bar(NAMES[cause], CAUSE_COLORS[cause], ms, reference.get(cause))
        for cause, ms in sorted(causes.items(), key=lambda each: -each[1])
        if any(side.get(cause, 0) > _LEAST_SHARE * sum(side.values()) for side in (causes, reference))
    ]


class Section(NamedTuple):
    title: str
    meaning: str
    figure: go.Figure


def where_and_why(result: Diagnosis, narrow: bool) -> dict[str, Section]:
    """Charts of the tail against the typical request. Scrapes alone give only means and totals."""
    tail, typical, found = result.tail, result.typical, {}
    if tail and typical:
        names = [
            f"{name}: mean {words.duration(split.mean_ms)}, n = {split.count:,}"
            for name, split in ((phrases.tail_name(tail), tail), ("typical", typical))
        ]
        draw = partial(part_bars, names=names, unit=phrases.split_unit(tail), narrow=narrow)
        if len(phases := phase_parts(tail.phases_ms, typical.phases_ms)) > 1:  # one alone would be 100%
            found["phases"] = Section(f"Where the tail's {tail.metric.upper()} goes", _PHASES, draw(phases))
        causes = cause_parts(tail.causes_ms, typical.causes_ms)
        if causes := [each for each in causes if each.ms > _LEAST_SHARE * tail.mean_ms]:
            found["causes"] = Section("Why", _CAUSES, draw(causes, keyed=not found))
    elif scraped := result.scraped:
        draw = partial(part_bars, names=[""], narrow=narrow, keyed=False)
        if means := phase_parts(scraped.phases_ms, {}):
            found["phases"] = Section("Where the mean request's time went", _MEANS, draw(means))
        if lost := cause_parts(scraped.lost_ms, {}):
            found["causes"] = Section("Time lost", _LOST, draw(lost))
    return found


def part_bars(
    parts: Sequence[Bar],
    names: Sequence[str],
    unit: str = "ms",
    rows: int = 0,
    narrow: bool = False,
    keyed: bool = True,
) -> go.Figure:
    """`names` are of the subject and, if there is one, of the reference."""
    total = sum(part.ms for part in parts) or 1
    compared = len(names) > 1

    def trace(
        name: str, color: object, x: Sequence[float | None], text: Sequence[str], **placed: float
    ) -> Spec:
        labels = {"text": text, "textposition": "outside", "constraintext": "none", "cliponaxis": False}
        tip = f"%{{y}}: %{{x:,.1f}} {unit}<extra>{name}</extra>"
        return bars(color, x=x, y=[part.name for part in parts], hovertemplate=tip, **labels, **placed)

    own, colors = [part.ms for part in parts], [part.color for part in parts]
    texts = [f" <b>{_length(ms)}</b> · {ms / total:.0%}" for ms in own]
    width, offset = (0.26, -0.42) if narrow else (0.46, -0.42) if compared else (0.6, -0.3)
    traces = [trace(names[0], colors, own, texts, width=width, offset=offset)]
    if compared:
        usual = [part.reference_ms for part in parts]
        texts = ["" if ms is None else f" {_length(ms)}" for ms in usual]
        traces.append(
            trace(names[1], GREY, usual, texts, width=0.12, offset=-0.08 if narrow else 0.16)
            | {"textfont": {"size": 11}}
        )
    longest = max([part.ms for part in parts] + [part.reference_ms or 0 for part in parts], default=0)
    key = [f"▇ {names[0]}", *(swatch(GREY, name, "━") for name in names[1:])] if keyed else []
    # On a narrow screen the charts are stacked, so their heights need not match, and names go above the bars.
    rows, left = (len(parts), 2) if narrow else (max(rows, len(parts)), 150)
    top = 4 + KEY_LINE_PX * (len(key) + 1 if narrow else keyed)
    above = [note(part.name, 0, row + offset, yref="y") for row, part in enumerate(parts) if narrow]
    return figure(
        traces,
        (_ROW + 27 * narrow) * rows + top + 2,
        margin={"l": left, "r": 112, "t": top, "b": 0},
        barmode="overlay",
        xaxis=axis(visible=False, range=[0, longest or 1]),
        yaxis=axis(range=[rows - 0.5, -0.5], showgrid=False, tickfont={"size": 13}, ticksuffix="  ")
        | {"showticklabels": not narrow},
        annotations=[key_note(key, 1 if narrow else 2, xshift=-left, yshift=14 * narrow), *above],
    )


def _length(ms: float) -> str:
    return f"{milliseconds(ms)} ms" if ms < 10_000 else words.duration(ms)


def paired_histogram(difference: Difference, group: str) -> go.Figure:
    places = list(range(len(difference.labels)))
    traces = []
    for name, color, shares in ((group, SUBJECT, difference.inside), ("the rest", PEERS, difference.outside)):
        pairs = zip(difference.labels, shares, strict=True)
        tips = [f"{label(text, 60)}: {share:.0%} of {name}" for text, share in pairs]
        traces.append(bars(color, x=shares, y=places) | hover(tips))
    verdict = "differs" if difference.beyond_chance else "within chance"
    names = [label(text, 14) for text in difference.labels]
    return figure(
        traces,
        170,
        margin={"l": 96, "r": 16, "t": 24, "b": 0},
        xaxis=axis(range=[0, 1], tickformat=".0%", tickvals=[0, 0.5, 1], showgrid=True),
        yaxis=axis(tickvals=places, ticktext=names, autorange="reversed", showgrid=False),
        annotations=[
            note(f"<b>{label(difference.name, 22)}</b>  {verdict}", 0, 1, xshift=-96, font={"size": 13})
        ],
        bargap=0.25,
    )
