"""The speed that replicas had before a window, which shows a slowdown that lasts through all of it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.compute as pc

from taillens.query.source import Source
from taillens_data.joins import assemble
from taillens_data.query import MINUTE_NS, Table
from taillens_data.tables import Rows
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions
from taillens_diagnosis.fit.speed import SAME_SPEED, SLOWER, Speed, pace_ms
from taillens_diagnosis.measure.selection import sides
from taillens_diagnosis.measure.shards import Shard
from taillens_diagnosis.table.past import Served
from taillens_diagnosis.table.survey import Map, speed_of

_NEAREST_NS = 4 * MINUTE_NS  # before the window; each further look is four times as far back
_LONGEST_NS = 60 * MINUTE_NS  # of one look
_ENOUGH = 500  # requests of each replica in one look
_MOST_ROWS = 50_000  # in one look
_FEWEST = 100  # requests, for a replica's speed then to be held against it now
_MOST_FITTED = 8


def earlier_speeds(
    source: Source, window: Window, paces_ms: Mapping[Served, float], options: AnalysisOptions, spread: Map
) -> dict[Served, Speed]:
    """Of the replicas whose pace was once clearly quicker. Less load does that too, so they are fitted."""
    quickest: dict[Served, tuple[float, Rows, Window]] = {}
    for look in _looks(source, window) if paces_ms else ():
        rows = assemble(
            Rows(source.in_flight(Table.REQUESTS, look.since_ns or 0, look.until_ns or 0, untimed=False))
        )
        traffic = sides(rows.requests)[0]
        for name, own in traffic.rows_by_replica.items():
            served = (
                name,
                min(pc.unique(traffic.table["model"].take(own)).drop_null().to_pylist(), default=None),
            )
            pace = pace_ms(traffic.numbers.take(own), _FEWEST)
            if (
                pace
                and SLOWER * pace <= paces_ms.get(served, 0)
                and pace < quickest.get(served, (np.inf,))[0]
            ):
                quickest[served] = pace, rows, look
    # One fit serves the replicas of a model that had the same pace.
    fitted: dict[Served, Served] = {}
    for served in sorted(quickest, key=lambda each: (quickest[each][0], each[0])):
        alike = (each for each in fitted.values() if each[1] == served[1])
        fitted[served] = next(
            (each for each in alike if quickest[served][0] < SAME_SPEED * quickest[each][0]), served
        )

    def excerpt(served: Served) -> Rows:
        _, rows, look = quickest[served]
        samples = source.in_flight(Table.SAMPLES, look.since_ns or 0, look.until_ns or 0)
        conditions = source.notes(look).conditions
        return Shard(served[0]).own(assemble(replace(rows, samples=samples, conditions=conditions)))

    chosen = list(dict.fromkeys(fitted.values()))[:_MOST_FITTED]
    speeds = dict(zip(chosen, spread(partial(speed_of, options), map(excerpt, chosen)), strict=True))
    return {served: speed for served, like in fitted.items() if (speed := speeds.get(like))}


def _looks(source: Source, window: Window) -> Iterator[Window]:
    """They start on fixed marks, so that a window that moves goes on finding the same speeds."""
    first_ns, back_ns, start_ns = (
        source.extent.accepted_ns or source.extent.first_ns,
        _NEAREST_NS,
        window.since_ns,
    )
    if first_ns is None or window.since_ns is None:
        return
    while start_ns is not None and start_ns > first_ns:
        end_ns, start_ns = start_ns, max((window.since_ns - back_ns) // back_ns * back_ns, first_ns)
        end_ns, back_ns = min(end_ns, start_ns + _LONGEST_NS), 4 * back_ns
        if counts := source.count(Table.REQUESTS, Window(start_ns, end_ns)).sort_by("minute"):
            wanted = min(_ENOUGH * pc.count_distinct(counts["replica"]).as_py(), _MOST_ROWS)
            last = min(int(np.searchsorted(np.cumsum(counts["rows"]), wanted)), len(counts) - 1)
            yield Window(start_ns, min((counts["minute"][last].as_py() + 1) * MINUTE_NS, end_ns))
