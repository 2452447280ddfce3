"""The figures of the charts over time: a row for each bucket, and the peaks."""

import pandas as pd

from taillens.base.zones import Zone
from taillens.render.series import TRACKS, TimeSeries
from taillens.render.table import Cell, Table
from taillens_diagnosis.drilldown.tracks import Track

_COUNTERS = (Track.PREEMPTIONS, Track.FAILED, Track.DROPPED)
_TITLES = {
    "count": "Completed",
    "failed": "Failed",
    "requests_per_s": "Requests/s",
    "output_tokens_per_s": "Output tokens/s",
    "goodput_per_s": "Goodput/s",
}


def requests(series: TimeSeries, zone: Zone) -> Table:
    def title(column: str) -> str:
        metric, _, level = column.removesuffix("_ms").upper().partition("_")
        return _TITLES.get(column, f"{level} {metric}, ms")

    table = _table("Over time", series.over_time.rename(columns=title), zone)
    return table if series.sees_failures else table.without(_TITLES["failed"])


def readings(series: TimeSeries, zone: Zone) -> Table:
    columns = {
        f"{TRACKS[track].name}, {TRACKS[track].unit} {name if trend.series > 1 else ''}".strip(): values
        * TRACKS[track].scale
        for track, trend in series.trends.items()
        for name, values in trend.frame.items()
    }
    return _table("Readings", pd.DataFrame(columns), zone)


def peaks(series: TimeSeries, zone: Zone) -> Table:
    rows: list[list[Cell]] = [
        [
            f"{TRACKS[track].name}, {TRACKS[track].unit}",
            None if track in _COUNTERS else round(trend.peak * TRACKS[track].scale, 2),
            round(trend.total) if track in _COUNTERS else None,
            zone.exact(trend.peak_ns)[5:21] if trend.peak else None,
            f"{trend.readings:,} {trend.source}",
            TRACKS[track].meaning,
        ]
        for track, trend in series.trends.items()
    ]
    header = ["Figure", "Highest", "Total", f"Peak near ({zone.label})", "From", "Definition"]
    return Table("Peaks and definitions", header, rows).known()


def _table(title: str, frame: pd.DataFrame, zone: Zone) -> Table:
    rows: list[list[Cell]] = [
        [zone.exact(start.value), *(None if pd.isna(value) else round(value, 2) for value in values)]
        for start, *values in frame.itertuples()
    ]
    return Table(title, [f"From ({zone.label})", *frame.columns], rows).known()
