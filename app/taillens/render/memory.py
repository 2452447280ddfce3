"""What the memory gauges say: their growth, their watermarks and the headroom."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from taillens.base.zones import Zone
from taillens.render import phrases
from taillens.render.series import TRACKS, TimeSeries
from taillens.render.tiles import Tile
from taillens_diagnosis.core.words import count, duration
from taillens_diagnosis.drilldown.tracks import Track

_MIB = 2**20
_LEAST_GROWTH = 128 * _MIB  # less is an allocator's ordinary drift
_PARTS = 4  # of the range; memory must rise from each to the next, which a start-up or one jump does not
_LEAST_RISE = 0.15  # of the whole growth, from each part to the next; an even growth gives a third
_FEWEST_READINGS = 2 * _PARTS
_GROWING = (Track.PROCESS_MEMORY, Track.GPU_MEMORY, Track.ALLOCATOR_PEAK)
_PEAKS = (Track.KV_USAGE, *_GROWING, Track.BATCH_SIZE, Track.WAITING)


def findings(series: TimeSeries) -> list[str]:
    """At least one sentence, and the most pressing first."""
    lines = [
        (TRACKS[track].name + (f" of {name}" if trend.series > 1 else ""), values.dropna())
        for track in _GROWING
        if (trend := series.trends.get(track))
        for name, values in trend.frame.items()
    ]
    judged = [(name, values) for name, values in lines if len(values) >= _FEWEST_READINGS]
    grown = [said for name, values in judged if (said := _growth(name, values))]
    level = ["None of the memory that is charted grew steadily."] if judged and not grown else []
    return [*grown, *_headroom(series), *level] or ["No memory figure was recorded in this range."]


def _growth(name: str, values: pd.Series) -> str | None:
    parts = [values.iloc[rows] for rows in np.array_split(np.arange(len(values)), _PARTS)]
    levels = np.array([part.median() for part in parts])
    growth = levels[-1] - levels[0]
    if growth < _LEAST_GROWTH or np.diff(levels).min() < _LEAST_RISE * growth:
        return None
    first, last = (pd.DatetimeIndex(part.index).mean() for part in (parts[0], parts[-1]))
    per_minute = growth / ((last - first) / pd.Timedelta(minutes=1))
    lasted = duration((values.index[-1] - values.index[0]) / pd.Timedelta(milliseconds=1))
    speed = f"about {phrases.rate(per_minute / _MIB)} MiB a minute"
    return f"{name} grew steadily for {lasted}, by {speed}. It may be a leak."


def _headroom(series: TimeSeries) -> Iterator[str]:
    preemptions = round(evicted.total) if (evicted := series.trends.get(Track.PREEMPTIONS)) else 0
    if cache := series.trends.get(Track.KV_USAGE):
        room = (
            f"with {count(preemptions, 'preemption')}"
            if preemptions
            else f"which leaves {max(1 - cache.peak, 0):.1%} free"
        )
        yield f"The KV cache peaked at {cache.peak:.1%}, {room}."
    elif preemptions:
        yield f"The engine made {count(preemptions, 'preemption')}."
    for track in (Track.GPU_MEMORY, Track.PROCESS_MEMORY):
        if mark := series.watermarks.get(track.value):
            free = (
                f", which leaves {(mark.capacity - mark.peak) / phrases.GIB:,.1f} GiB"
                if mark.capacity
                else ""
            )
            yield f"{TRACKS[track].name} peaked at {phrases.watermark(track.value, mark)}{free}."


def tiles(series: TimeSeries, zone: Zone) -> list[Tile]:
    """A tile for each figure that was recorded."""
    found = []
    for track in (*_PEAKS, Track.PREEMPTIONS):
        if (trend := series.trends.get(track)) is None:
            continue
        info, basis = TRACKS[track], f"from {trend.readings:,} {trend.source}"
        if track is Track.PREEMPTIONS:
            found.append(Tile(info.name, f"{trend.total:,.0f}", ("in all", basis), info.meaning))
            continue
        peak = trend.peak * info.scale
        value = {"GiB": f"{peak:,.1f} GiB", "%": f"{peak:.1f}%"}.get(info.unit, f"{peak:,.0f}")
        meaning = f"{info.meaning} This is the highest reading of any one device or engine."
        found.append(
            Tile(info.name, value, (f"peak near {zone.exact(trend.peak_ns)[11:19]}", basis), meaning)
        )
    return found
