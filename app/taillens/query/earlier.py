"""The speed that replicas had before a window, which shows a slowdown that lasts through all of it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens.query.source import Source
from taillens_data.joins import assemble
from taillens_data.query import MINUTE_NS, Table
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.core.thresholds import MIN_EFFECT, SAME
from taillens_diagnosis.fit.speed import Speed, pace_ms
from taillens_diagnosis.measure.selection import sides
from taillens_diagnosis.measure.shards import Shard
from taillens_diagnosis.table.past import Served
from taillens_diagnosis.table.survey import Map, speed_of

_NEAREST_NS = 4 * MINUTE_NS  # before the window; each further excerpt is four times as far back
_LONGEST_NS = 60 * MINUTE_NS  # of one excerpt
_ENOUGH = 500  # requests of each replica in one excerpt
_MOST_ROWS = 50_000  # in one excerpt
_FEWEST = 100  # requests, for a replica's speed then to be held against it now
_MOST_FITTED = 8  # excerpts, which bounds the time that a question takes


class _Excerpt(NamedTuple):
    """A few minutes of all replicas' requests, and one replica's pace in them."""

    pace_ms: float
    requests: pa.Table
    start_ns: int
    end_ns: int


def earlier_speeds(
    source: Source, window: Window, paces_ms: Mapping[Served, float], options: AnalysisOptions, spread: Map
) -> dict[Served, Speed]:
    """Of the replicas whose pace was once clearly quicker. Less load does that too, so they are fitted."""
    quickest: dict[Served, _Excerpt] = {}
    for served, excerpt in _excerpts(source, window) if paces_ms else ():
        to_beat = quickest[served].pace_ms if served in quickest else paces_ms.get(served, 0) / MIN_EFFECT
        if excerpt.pace_ms < to_beat:
            quickest[served] = excerpt
    # One fit serves the replicas of a model that had the same pace.
    stands_for: dict[Served, Served] = {}
    for served in sorted(quickest, key=lambda each: (quickest[each].pace_ms, each[0])):
        least_ms = quickest[served].pace_ms / SAME
        alike = (
            each for each in stands_for.values() if each[1] == served[1] and quickest[each].pace_ms > least_ms
        )
        stands_for[served] = next(alike, served)

    def rows_of(served: Served) -> Rows:
        _, requests, start_ns, end_ns = quickest[served]
        samples = source.in_flight(Table.SAMPLES, start_ns, end_ns)
        notes = source.notes(Window(start_ns, end_ns))
        rows = assemble(replace(notes, requests=requests, samples=samples))
        return Shard(served[0]).own(sides(rows.requests)[0], rows)

    fitted = list(dict.fromkeys(stands_for.values()))[:_MOST_FITTED]
    speeds = dict(zip(fitted, spread(partial(speed_of, options), map(rows_of, fitted)), strict=True))
    return {served: speed for served, like in stands_for.items() if (speed := speeds.get(like))}


def _excerpts(source: Source, window: Window) -> Iterator[tuple[Served, _Excerpt]]:
    for start_ns, end_ns in _times(source, window):
        requests = source.in_flight(Table.REQUESTS, start_ns, end_ns, untimed=False)
        traffic = sides(assemble(Rows(requests)).requests)[0]
        for name, rows in traffic.rows_by_replica.items():
            if pace := pace_ms(traffic.numbers.take(rows), _FEWEST):
                model = pc.min(traffic.table["model"].take(rows)).as_py()
                yield (name, model), _Excerpt(pace, requests, start_ns, end_ns)


def _times(source: Source, window: Window) -> Iterator[tuple[int, int]]:
    """They start on fixed marks, so that a window that moves goes on finding the same speeds."""
    first_ns = source.extent.accepted_ns or source.extent.first_ns
    if first_ns is None or window.since_ns is None:
        return
    start_ns, back_ns = window.since_ns, _NEAREST_NS
    while start_ns > first_ns:
        end_ns, start_ns = start_ns, max((window.since_ns - back_ns) // back_ns * back_ns, first_ns)
        end_ns, back_ns = min(end_ns, start_ns + _LONGEST_NS), 4 * back_ns
        if counts := source.count(Table.REQUESTS, Window(start_ns, end_ns)).sort_by("minute"):
            wanted = min(_ENOUGH * pc.count_distinct(counts["replica"]).as_py(), _MOST_ROWS)
            last = min(int(np.searchsorted(np.cumsum(counts["rows"]), wanted)), len(counts) - 1)
            yield start_ns, min((counts["minute"][last].as_py() + 1) * MINUTE_NS, end_ns)
