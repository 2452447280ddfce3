"""Cuts a large window into the intervals of the ledger's partitions.

An interval is a power of two of minutes, and starts on a multiple of its length. It is halved while it holds
too many rows. So the cuts follow from the rows alone, and every window and process finds the same ones.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens.query.source import Source, reach
from taillens_data.query import EARLIEST, MINUTE_NS, Table, clamp
from taillens_data.window import Window
from taillens_diagnosis.table.survey import FITTED_REQUESTS

MOST_ROWS = (
    250_000  # more would be fitted sooner, but a live run's newest partition is made anew in every round
)
SHORTEST = 2  # minutes: the margins on its two sides are then half of what is read

_WIDE_FLEET_FACTOR = 2  # times `MOST_ROWS` are allowed, so that each of many replicas has enough for a fit
_WEIGHTS = {Table.REQUESTS: 1, Table.STEPS: 0.1, Table.SAMPLES: 0.1}  # the others cost less to diagnose
_THIN_TRAFFIC_FACTOR = 8  # partitions stay full down to traffic this many times below the window's mean
_LONGEST_MINUTES = 2**26  # this is longer than any run
_MARGIN_MINUTES = 2  # rows this near to a partition can change it


class Interval(NamedTuple):
    window: Window
    start_ns: int  # with the margins, between which its rows are read
    end_ns: int
    digest: str  # the same only for the same rows
    has_steps: bool


def intervals(source: Source, window: Window, requests: pa.Table) -> list[Interval]:
    """The intervals that hold a request of the window, earliest first. `requests` counts those by minute."""
    minutes = requests["minute"].drop_null().to_numpy()
    untimed = Window(None, EARLIEST)
    own = requests.filter(pc.field("minute").is_null())
    found = [Interval(untimed, EARLIEST, EARLIEST, _digest({Table.REQUESTS: own}), False)] if own else []
    if not len(minutes):
        return found
    first, last, longest = int(minutes.min()), int(minutes.max()), _LONGEST_MINUTES
    if window.since_ns is not None or window.until_ns is not None:
        full = _THIN_TRAFFIC_FACTOR * MOST_ROWS * (last + 1 - first) // pc.sum(requests["rows"]).as_py()
        longest = min(max(1 << full.bit_length(), SHORTEST), _LONGEST_MINUTES)
    starts = np.unique(minutes // longest * longest).tolist()
    around = _between(starts[0] - _MARGIN_MINUTES, starts[-1] + longest + _MARGIN_MINUTES)
    counts = {
        table: requests
        if table is Table.REQUESTS and longest == _LONGEST_MINUTES
        else source.count(table, around)
        for table in Table
    }
    for start, stop in (each for top in starts for each in _halved(counts, top, longest)):
        if ((minutes >= start) & (minutes < stop)).any():
            own, near = _of(counts, start, stop), _of(counts, start - _MARGIN_MINUTES, stop + _MARGIN_MINUTES)
            between = _between(start, stop)
            found.append(
                Interval(
                    between, *reach(between, own[Table.REQUESTS]), _digest(near), bool(near[Table.STEPS])
                )
            )
    return found


def _halved(counts: Mapping[Table, pa.Table], start: int, length: int) -> Iterator[tuple[int, int]]:
    own, half = _of(counts, start, start + length), length // 2
    if not (requests := own[Table.REQUESTS]):
        return
    rows = sum(pc.sum(own[table]["rows"], min_count=0).as_py() * _WEIGHTS[table] for table in Table)
    replicas = pc.count_distinct(requests["replica"]).as_py()
    first, last = pc.min_max(requests["minute"]).as_py().values()
    is_full = rows > np.clip(replicas * FITTED_REQUESTS, MOST_ROWS, _WIDE_FLEET_FACTOR * MOST_ROWS)
    if length > SHORTEST and (is_full or last < start + half or first >= start + half):
        yield from (*_halved(own, start, half), *_halved(own, start + half, half))
    else:
        yield start, start + length


def _of(counts: Mapping[Table, pa.Table], start: int, stop: int) -> dict[Table, pa.Table]:
    def between(each: pa.Table) -> pa.Table:
        return each.filter(pc.and_(pc.greater_equal(each["minute"], start), pc.less(each["minute"], stop)))

    return {table: between(each) for table, each in counts.items()}


def _between(start: int, stop: int) -> Window:
    return Window(clamp(start * MINUTE_NS), clamp(stop * MINUTE_NS))


def _digest(counts: Mapping[Table, pa.Table]) -> str:
    """It is made of sums, so it stays the same when rows move to the archive. A stored row never changes."""
    sums = [pc.sum(each[name]).as_py() for each in counts.values() for name in ("rows", "checksum")]
    return hashlib.sha256(repr(sums).encode()).hexdigest()
