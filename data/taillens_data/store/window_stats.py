"""Row counts and an arrival histogram of a window, to plan how to read it."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from taillens_data.archive import catalog
from taillens_data.archive.catalog import File
from taillens_data.database import Cursor
from taillens_data.query import Query, Table
from taillens_data.runs import Run
from taillens_data.store.reads import ScanRange, clamp, scan_range_of, stored_rows
from taillens_data.tables import Part
from taillens_data.window import Window

_BUCKETS = 2000
_LATE_BUCKET_NS = 60 * 10**9


@dataclass(frozen=True)
class LateWrite:
    """Some rows of one replica and one minute."""

    replica: str | None
    first_ns: int
    last_ns: int
    stored_ns: int  # of the newest


@dataclass(frozen=True)
class WindowStats:
    """The counts are estimates: the rows of an archive's file are assumed to be evenly spread in time."""

    scan_range: ScanRange
    requests: int
    steps: int
    arrivals: tuple[tuple[int, float], ...]  # a histogram: each bucket's start, and its count
    fingerprint: str  # the same only for the same rows

    def as_of(self, updated_ns: int) -> "WindowStats":
        """For reading an earlier snapshot of the run. The counts stay, as upper bounds."""
        run = replace(self.scan_range.run, updated_ns=min(updated_ns, self.scan_range.run.updated_ns))
        scan_range = replace(self.scan_range, run=run)
        return replace(self, scan_range=scan_range, fingerprint=f"{self.fingerprint} {run.updated_ns}")

    def start_of_last(self, requests: int) -> int:
        """From when on about so many arrived; 0 if there are fewer."""
        later = 0.0
        for time_ns, count in reversed(self.arrivals):
            if (later := later + count) > requests:
                return time_ns
        return 0

    def slices(self, window: Window, rows: int) -> list[Window]:
        """Cuts all of time into slices of about `rows` arrivals, and also at the window's edges."""
        cuts, since_cut = {window.since_ns, window.until_ns}, 0.0
        for time_ns, count in self.arrivals:
            if since_cut >= rows:
                cuts.add(time_ns)
                since_cut = 0
            since_cut += count
        edges = [None, *sorted(cut for cut in cuts if cut is not None), None]
        return [Window(since, until) for since, until in pairwise(edges)]


def stats_of(cursor: Cursor, run: Run, window: Window) -> WindowStats:
    scan_range = scan_range_of(cursor, run, window)
    first, last = max(scan_range.start_ns, run.first_ns or 0), min(scan_range.end_ns, run.last_ns or 0)
    width = max(last - first, 0) // _BUCKETS + 1
    arrivals, counts = np.zeros(_BUCKETS), dict.fromkeys(Table, 0)
    identity: list[object] = [run.run_id, run.known_conditions, scan_range.start_ns, scan_range.end_ns]
    identity += [scan_range.skipped, scan_range.warnings]
    for table in (table for table in Table if getattr(run, table)):
        query = scan_range.query(table)
        bucket = (
            f"(greatest(arrival_ns, {first}) - {first}) // {width}" if table is Table.REQUESTS else "NULL"
        )
        parts = (
            f"SELECT {bucket}, count(*), max(stored_ns) FROM {stored_rows(query)} AND {each} GROUP BY 1"
            for each in query.conditions()
        )
        stored = cursor.sql(" UNION ALL ".join(parts)).fetchall()
        files = [] if run.archived_ns is None else [entry.file for entry in catalog.matching(cursor, query)]
        in_store, newest = sum(row[1] for row in stored), max((row[2] for row in stored), default=0)
        inside = [_rows_inside(file, query) for file in files]
        counts[table] = in_store + sum(map(math.ceil, inside))
        identity += [in_store, newest, [file.path for file in files]]
        if table is Table.REQUESTS:
            for place, count, _ in stored:
                arrivals[min(place, _BUCKETS - 1)] += count
            _spread(arrivals, first, width, files, inside)
    return WindowStats(
        scan_range,
        counts[Table.REQUESTS],
        counts[Table.STEPS],
        tuple((first + place * width, count) for place, count in enumerate(arrivals.tolist()) if count),
        hashlib.sha256(repr(identity).encode()).hexdigest(),
    )


def late_writes(cursor: Cursor, run: Run, times: Window, after_ns: int, late_ns: int) -> list[LateWrite]:
    """Of what a first pass does not show: steps, samples, and the rows that only add to a request.

    They were stored after `after_ns` and, if `late_ns` is not 0, that long after their own time.
    """
    parts = (
        f"""SELECT replica, min({table.clock}), max({table.clock}), max(stored_ns) FROM {table}
            WHERE run_id = {run.run_id} AND stored_ns > {clamp(after_ns)} AND stored_ns <= {run.updated_ns}
            AND {table.clock} >= {clamp(times.since_ns or 0)} AND {table.clock} < {clamp(times.until_ns or 0)}
            {f"AND stored_ns - {clamp(late_ns)} > {table.clock}" * bool(late_ns)}
            {f"AND part <> '{Part.WHOLE}'" * (table is Table.REQUESTS)}
            GROUP BY replica, {table.clock} // {_LATE_BUCKET_NS}"""
        for table in Table
    )
    return [LateWrite(*row) for row in cursor.sql(" UNION ALL ".join(parts)).fetchall()]


def _rows_inside(file: File, query: Query) -> float:
    if file.first_ns is None or file.last_ns is None:
        return file.count
    inside = min(file.last_ns, query.until_ns) - max(file.first_ns, query.since_ns)
    return file.count * (inside + 1) / (file.last_ns - file.first_ns + 1)


def _spread(
    arrivals: np.ndarray, first: int, width: int, files: Sequence[File], inside: Sequence[float]
) -> None:
    for file, count in zip(files, inside, strict=True):
        low, high = (
            min(max((time or 0) - first, 0) // width, _BUCKETS - 1) for time in (file.first_ns, file.last_ns)
        )
        arrivals[low : high + 1] += count / (high + 1 - low)
