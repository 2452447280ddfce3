"""The time slices in which a stored window's rows are joined. They lie on a grid, so they can be kept."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_high

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taillens.query.code_hash import code_hash
from taillens.query.packing import DamagedError, decode, encode
from taillens.query.stored import StoredWindow
from taillens_data.joins.stats import JoinStats
from taillens_data.query import EARLIEST, LATEST, Query, Table
from taillens_data.store.reads import ScanRange
from taillens_data.window import MARGIN_NS, Window

Joined = tuple[pa.Table, JoinStats, pa.Table]  # projected requests, and a gateway's calls without one

_MINUTE_NS = 60 * 10**9


@dataclass(frozen=True)
class Slice:
    arrivals: Window
    handed_over_ns: int = EARLIEST  # when its one-token requests, perhaps prefill halves, had all ended

    @classmethod
    def spanning(cls, slices: Sequence["Slice"]) -> "Slice":
        arrivals = Window(slices[0].arrivals.since_ns, slices[-1].arrivals.until_ns)
        return cls(arrivals, max(each.handed_over_ns for each in slices))

    @property
    def reach(self) -> tuple[int, int]:
        """The times between which its requests can have other parts."""
        since, until = self.arrivals.since_ns, self.arrivals.until_ns
        end = LATEST if until is None else max(until, self.handed_over_ns) + MARGIN_NS
        return EARLIEST if since is None else since - MARGIN_NS, end

    def with_partners(self, scan_range: ScanRange, replicas: tuple[str, ...] | None = None) -> Query:
        untimed = self.arrivals.since_ns is None
        return scan_range.query(Table.REQUESTS, *self.reach, untimed=untimed, replicas=replicas)


@dataclass
class Minutes:
    """A window's stored rows, by the minute of their arrival."""

    rows: Counter[int] = field(default_factory=Counter)
    handed_over_ns: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(cls, stored: pa.Table) -> "Minutes":
        counts = pc.value_counts(pc.divide(stored["arrival_ns"].drop_null(), _MINUTE_NS))
        single = stored.select(["arrival_ns", "e2e_ns"]).filter(pc.less_equal(stored["output_tokens"], 1))
        arrival, e2e = (each.to_numpy() for each in single.drop_null().columns)
        end = arrival + np.where(e2e > 0, e2e, 0).astype(np.int64)
        order = np.argsort(end)
        return cls(
            Counter(dict(zip(*(each.to_pylist() for each in counts.flatten()), strict=True))),
            dict(zip((arrival[order] // _MINUTE_NS).tolist(), end[order].tolist(), strict=True)),
        )

    def update(self, other: "Minutes") -> None:
        self.rows.update(other.rows)
        for minute, time_ns in other.handed_over_ns.items():
            self.handed_over_ns[minute] = max(time_ns, self.handed_over_ns.get(minute, EARLIEST))

    def slices(self, rows: int) -> list[Slice]:
        """Of all time. Each has a power of two of minutes, and usually between `rows` and twice as many."""
        width = 1 << max(rows // median_high([*self.rows.values()] or [1]) - 1, 0).bit_length()
        cells = sorted({minute // width for minute in self.rows})
        ends: dict[int, int] = {}
        for minute, time_ns in self.handed_over_ns.items():
            ends[minute // width] = max(time_ns, ends.get(minute // width, EARLIEST))
        edges = [None, *(cell * width * _MINUTE_NS for cell in cells[1:]), None]
        return [
            Slice(Window(*between), ends.get(cell, EARLIEST))
            for cell, between in zip(cells or [0], pairwise(edges), strict=True)
        ]

    def between(self, start_ns: int, end_ns: int) -> int:
        first, stop = start_ns // _MINUTE_NS, -(-end_ns // _MINUTE_NS)
        return sum(count for minute, count in self.rows.items() if first <= minute < stop)


def kept_or_joined(
    stored: StoredWindow, part: Slice, minutes: Minutes, columns: object, join: Callable[[], Joined]
) -> Joined:
    """`columns` stands for all else that shapes the result. Rows never change, so a count will do."""
    (start_ns, end_ns), scan_range = part.reach, stored.stats.scan_range
    if not (max(scan_range.start_ns, EARLIEST + 1) <= start_ns and end_ns < scan_range.end_ns):
        return join()  # at the window's edge, it is not read whole
    key = hashlib.sha256(repr((code_hash(), part.arrivals, columns)).encode()).hexdigest()
    files, name = stored.derived, f"{part.arrivals.since_ns}_{key}"
    rows = encode(minutes.between(start_ns, end_ns))
    if files.read(name, 0) == rows:
        with suppress(DamagedError):
            return decode(files.read(name, 1), tuple[pa.Table, JoinStats, pa.Table])
    files.write(name, rows, encode(found := join()))
    return found
