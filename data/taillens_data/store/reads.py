"""Reading a window of a run, with the traffic around it, from the DuckDB file and the archive."""

import json
from dataclasses import dataclass, replace
from typing import Any

import duckdb
import pyarrow as pa

from taillens_data.archive import catalog
from taillens_data.database import Cursor
from taillens_data.errors import InputError
from taillens_data.query import (
    EARLIEST,
    FINISH,
    IS_REQUEST,
    LATEST,
    Fetched,
    Query,
    Table,
    parquet,
    select,
    unreadable,
)
from taillens_data.runs import Run, Traffic
from taillens_data.tables import Rows
from taillens_data.window import MARGIN_NS, Window

MAX_WARNINGS = 20


@dataclass(frozen=True)
class ScanRange:
    """The time range to scan, which is a window plus its margins, in a snapshot of a run."""

    run: Run
    start_ns: int
    end_ns: int
    skipped: int
    warnings: tuple[str, ...]

    def query(self, table: Table, start_ns: int = EARLIEST, end_ns: int = LATEST, **more: Any) -> Query:
        """The query for what was in flight between two times, clipped to this range."""
        start, end = max(self.start_ns, start_ns), min(self.end_ns, end_ns)
        query = Query(table, self.run.run_id, self.run.updated_ns, start, end, table is not Table.STEPS)
        if table is Table.REQUESTS:
            query = replace(query, since_ns=clamp(start - self.run.longest_ns), finish_ns=start)
        return replace(query, **more)

    def rows(self, *tables: pa.Table) -> Rows:
        notes = Rows(skipped=self.skipped, warnings=self.warnings, conditions=self.run.known_conditions)
        return replace(notes, **{name.value: table for name, table in zip(Table, tables, strict=False)})


def read_window(cursor: Cursor, run: Run, window: Window) -> Rows:
    """Everything that was in flight within the margin of the window's requests, on every replica.

    The window's model and replica filter nothing here: halves of one request can lie on two replicas,
    and the owner of a sample without a replica depends on how many replicas there are.
    """
    scan_range = scan_range_of(cursor, run, window)
    return scan_range.rows(*(fetch(cursor, scan_range.query(table)).table() for table in Table))


def fetch(cursor: Cursor, query: Query) -> Fetched:
    if not (archived := cursor.sql(f"SELECT archived_ns FROM runs WHERE run_id = {query.run_id}").fetchall()):
        raise InputError("The run was deleted while it was being read; choose another.")
    found = [] if archived == [(None,)] else catalog.matching(cursor, query)
    return Fetched(
        replace(query, untimed=any(entry.file.first_ns is None for entry in found)),  # or each is read twice
        select(cursor, query, stored_rows(query)),
        catalog.locations(cursor, (entry for entry in found if entry.peer is None)),
        catalog.locations(cursor, (entry for entry in found if entry.peer is not None)),
    )


def relation(cursor: Cursor, run: Run, table: Table, since_ns: int, until_ns: int) -> str:
    """For SQL's FROM: a run's rows whose clock lies between two times, those of the archive included."""
    query = Query(table, run.run_id, run.updated_ns, clamp(since_ns), clamp(until_ns), untimed=False)
    [condition] = query.conditions()
    parts = [f"{table} WHERE run_id = {run.run_id}"]
    found = [] if run.archived_ns is None else catalog.matching(cursor, query)
    if paths := catalog.locations(cursor, found):
        parts.append(f"{parquet(paths)} WHERE true")
        try:
            cursor.sql(f"SELECT count(*) FROM {parts[-1]}").fetchall()
        except duckdb.Error as error:
            raise unreadable(paths, error) from error
    columns = ", ".join(table.schema.names)
    rows = " UNION ALL ".join(f"SELECT {columns} FROM {part} AND {condition}" for part in parts)
    if any(entry.peer for entry in found):  # two collectors may have been sent the same row
        rows = f"SELECT DISTINCT ON ({', '.join(table.key)}) * FROM ({rows})"
    return f"({rows})"


def list_traffic(cursor: Cursor, run: Run) -> list[Traffic]:
    found = cursor.execute(
        f"""SELECT replica, model, sum(count)::BIGINT, max(last_ns) FROM (
               SELECT replica, model, count(*) AS count, max(arrival_ns) AS last_ns
               FROM requests WHERE run_id = $run AND {IS_REQUEST} GROUP BY replica, model
               UNION ALL SELECT replica, unnest(from_json(traffic, $shape), recursive := true)
               FROM files WHERE run_id = $run AND holds = 'requests' AND retired_ns IS NULL)
           GROUP BY replica, model ORDER BY replica, model""",
        {"run": run.run_id, "shape": json.dumps([{"model": "TEXT", "count": "BIGINT", "last_ns": "BIGINT"}])},
    ).fetchall()
    return [Traffic(*row) for row in found]


def clamp(time_ns: int) -> int:
    return max(EARLIEST, min(LATEST, int(time_ns)))


def stored_rows(query: Query) -> str:
    """SQL's FROM and WHERE for the rows that are in the store's own file."""
    return f"{query.table} WHERE run_id = {query.run_id} AND stored_ns <= {query.as_of_ns}"


def scan_range_of(cursor: Cursor, run: Run, window: Window) -> ScanRange:
    since = EARLIEST if window.since_ns is None else clamp(window.since_ns)
    until = LATEST if window.until_ns is None else clamp(window.until_ns)
    end = clamp(_last_finish(cursor, run, since, until) + MARGIN_NS)
    return ScanRange(run, clamp(since - MARGIN_NS), end, *_notes(cursor, run, since, until))


def _last_finish(cursor: Cursor, run: Run, since: int, until: int) -> int:
    if until == LATEST:
        return until
    last = relation(cursor, run, Table.REQUESTS, max(since, until - run.longest_ns), until)
    [(finish,)] = cursor.sql(f"SELECT max({FINISH}) FROM {last}").fetchall()
    return until if finish is None else max(until, int(finish))


def _notes(cursor: Cursor, run: Run, since: int, until: int) -> tuple[int, tuple[str, ...]]:
    notes = cursor.sql(
        f"""SELECT warning, sum(skipped) FROM notes
            WHERE run_id = {run.run_id} AND (time_ns IS NULL OR time_ns >= {since} AND time_ns < {until})
            GROUP BY warning ORDER BY warning IS NOT NULL, max(time_ns) DESC, min(rowid)
            LIMIT {MAX_WARNINGS + 2}"""
    ).fetchall()
    warnings = [text for text, _ in notes if text is not None]
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = ["More warnings were recorded; a shorter window shows its own."]
    return sum(int(count) for _, count in notes), tuple(warnings)
