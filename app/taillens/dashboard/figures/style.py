"""Colours and layout that all figures share. The colours hold on light and dark backgrounds."""

import plotly.graph_objects as go

from taillens_diagnosis.causes import Cause

# Okabe and Ito's palette for colour-blind readers, with greys for what is not a fault.
BLUE, SKY, GREEN, YELLOW = "#0072B2", "#56B4E9", "#009E73", "#E9D73B"
ORANGE, VERMILION, PINK, GREY = "#E69F00", "#D55E00", "#CC79A7", "#8C939B"

PHASE_COLORS = {
    "queue": ORANGE,
    "prefill": GREEN,
    "before_first_token": GREEN,
    "transfer": YELLOW,
    "decode": BLUE,
    "outside": PINK,
    "unknown": GREY,
}
CAUSE_COLORS = {
    Cause.LONG_INPUT: "#9CC5B9",
    Cause.LONG_OUTPUT: "#9DB7D1",
    Cause.BATCHING: "#C9CDD2",
    Cause.MIXED_BATCH: VERMILION,
    Cause.BATCH_WINDOW: YELLOW,
    Cause.SLOT_LIMIT: ORANGE,
    Cause.OVERLOAD: "#A3284F",
    Cause.KV_PRESSURE: "#7B5CC4",
    Cause.PREFIX_CACHE_MISS: GREEN,
    Cause.SLOW_STEPS: SKY,
    Cause.STALL: "#8A5A2B",
    Cause.FRONTEND: PINK,
    Cause.UNEXPLAINED: GREY,
}
PERCENTILE_COLORS = {99: VERMILION, 95: ORANGE, 50: SKY}
SERIES_COLORS = (BLUE, GREEN, PINK, ORANGE, SKY, VERMILION)


def compact(figure: go.Figure, height: int) -> go.Figure:
    return figure.update_layout(
        height=height,
        margin={"l": 0, "r": 8, "t": 30, "b": 0},
        legend={"orientation": "h", "traceorder": "normal", "x": 0, "y": 1, "yanchor": "bottom"},
    )
