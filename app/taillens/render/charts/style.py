"""Colours and layout that all charts share. Each colour holds on a light and on a dark background."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import plotly.graph_objects as go

from taillens.base.escaping import for_plotly
from taillens_diagnosis.core.causes import Cause

Spec = dict[str, Any]  # a trace, an axis or a shape, as Plotly takes it

BLUE, SKY, GREEN, ORANGE = "#2F80C8", "#56B4E9", "#12A58C", "#E69F00"
RED, PINK, GREY = "#E0364F", "#CC79A7", "#8C939B"
KEY_LINE_PX = 16
RULE = "rgba(128,134,144,0.22)"

# Any two stay apart under each kind of colour blindness, and charts also write the name beside the colour.
_OWN_COLORS = {
    Cause.LONG_INPUT: "#73C091",
    Cause.LONG_OUTPUT: "#596C99",
    Cause.BATCHING: "#BABEC0",
    Cause.MIXED_BATCH: "#D55E00",
    Cause.BATCH_WINDOW: "#D7BA71",
    Cause.SLOT_LIMIT: "#EA970F",
    Cause.OVERLOAD: "#A63142",
    Cause.KV_TRANSFER: "#770055",
    Cause.KV_PRESSURE: "#8550EB",
    Cause.PREFIX_CACHE_MISS: "#10795A",
    Cause.SLOW_STEPS: "#48CFFB",
    Cause.STALL: "#996733",
    Cause.FRONTEND: "#EB7BCF",
    Cause.UNEXPLAINED: "#8C8C8C",
}
SPARE_COLORS = ("#CC77FF", "#1133FF", "#7733AA")  # for new causes, in their order
CAUSE_COLORS = _OWN_COLORS | dict(zip((c for c in Cause if c not in _OWN_COLORS), cycle(SPARE_COLORS)))
PHASE_COLORS = {
    "queue": "#E3BC2E",
    "prefill": "#0E8F8F",
    "before_first_token": "#0E8F8F",
    "transfer": "#7D4A8C",
    "decode": "#86B6EE",
    "outside": "#B08FA5",
    "unknown": GREY,
}
PERCENTILE_COLORS = {99: RED, 95: ORANGE, 50: BLUE}
SERIES_COLORS = (BLUE, GREEN, PINK, ORANGE, SKY, RED)
# The requests asked about, and the rest.
SUBJECT, PEERS = RED, GREY


def figure(traces: Sequence[Spec], height: int, **layout: Any) -> go.Figure:
    shared = {
        "height": height,
        "margin": {"l": 0, "r": 8, "t": 8, "b": 0},
        "showlegend": False,
        "dragmode": False,
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "hoverlabel": {"namelength": -1, "align": "left"},
    }
    return go.Figure(list(traces), shared | layout)


def drag(mode: str, narrow: bool) -> str | bool:
    """On a phone a tall chart fills the screen, so a drag over it must scroll the page."""
    return False if narrow else mode


def key_note(entries: Sequence[str], per_line: int, **settings: Any) -> Spec:
    """Above the plot. Each line needs `KEY_LINE_PX` of the top margin."""
    lines = ["    ".join(entries[first : first + per_line]) for first in range(0, len(entries), per_line)]
    return note("<br>".join(lines), 0, 1, align="left", **settings)


def axis(**settings: Any) -> Spec:
    return {"fixedrange": True, "gridcolor": RULE, "zeroline": False, "automargin": True} | settings


def log_ticks(low: float, high: float, most: int) -> Spec:
    """Round times for an axis of milliseconds that runs between these powers of ten."""
    powers = range(math.floor(low), math.ceil(high))
    for steps in ((1, 2, 5), (1, 3), (1,)):
        ticks = [
            ms for power in powers for step in steps if low <= math.log10(ms := step * 10.0**power) <= high
        ]
        if len(ticks) <= most:
            break
    return {
        "tickvals": ticks,
        "ticktext": [f"{ms / 1000:,g} s" if ms >= 1000 else f"{ms:g} ms" for ms in ticks],
    }


def note(text: str, x: object, y: object, **settings: Any) -> Spec:
    placed = {"x": x, "y": y, "xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "bottom"}
    return {"text": text, "showarrow": False, "font": {"size": 12}} | placed | settings


def bars(color: object, **settings: Any) -> Spec:
    """Horizontal, unless `orientation` says otherwise."""
    return {"type": "bar", "orientation": "h", "marker": {"color": color, "line": {"width": 0}}} | settings


def scatter(x: object, y: object, mode: str, **settings: Any) -> Spec:
    return {"type": "scatter", "x": x, "y": y, "mode": mode} | settings


def hover(text: str | Sequence[str]) -> Spec:
    return {"hovertext": text, "hoverinfo": "text"}


def vertical_band(x0: float, x1: float, color: str) -> Spec:
    placed = {"type": "rect", "yref": "paper", "x0": x0, "x1": x1, "y0": 0, "y1": 1, "layer": "below"}
    return placed | {"fillcolor": color, "line": {"width": 0}}


def horizontal_line(y: float, color: str, width: float, **refs: str) -> Spec:
    line = {"color": color, "width": width, "dash": "dash"}
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": line} | refs


def vertical_line(x: object, color: str, width: float, **refs: str) -> Spec:
    line = {"color": color, "width": width, "dash": "dot"}
    return {"type": "line", "yref": "paper", "x0": x, "x1": x, "y0": 0, "y1": 1, "line": line} | refs


def swatch(color: str, name: str, glyph: str = "■") -> str:
    return f'<span style="color:{color}">{glyph}</span> {name}'


def faded(color: str, opacity: float) -> str:
    return f"rgba({','.join(str(int(color[k : k + 2], 16)) for k in (1, 3, 5))},{opacity})"


def label(text: str, most: int = 28) -> str:
    """A name from a trace, cut in the middle: ids tend to differ at their ends."""
    return for_plotly(text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}")
