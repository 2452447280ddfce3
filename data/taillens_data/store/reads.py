"""Reading a window of a run, with the traffic around it, from the DuckDB file and the archive."""

import json
from dataclasses import replace

import duckdb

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
    clamp,
    parquet,
    select,
    unreadable,
)
from taillens_data.runs import Run, Traffic
from taillens_data.tables import Rows
from taillens_data.window import MARGIN_NS, Window

MAX_WARNINGS = 20


def window_queries(cursor: Cursor, run: Run, window: Window) -> list[Query]:
    """For everything that was in flight within the margin of the window's requests, on every replica."""
    since, until = _edges(window)
    start, end = clamp(since - MARGIN_NS), clamp(_last_finish(cursor, run, since, until) + MARGIN_NS)
    requests, steps, samples = (Query(table, run.run_id, run.updated_ns, start, end) for table in Table)
    return [replace(requests, since_ns=clamp(start - run.longest_ns), finish_ns=start), steps, samples]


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


def stored_rows(query: Query) -> str:
    """SQL's FROM and WHERE for the rows that are in the store's own file."""
    return f"{query.table} WHERE run_id = {query.run_id} AND stored_ns <= {query.as_of_ns}"


def _edges(window: Window) -> tuple[int, int]:
    since, until = window.since_ns, window.until_ns
    return EARLIEST if since is None else clamp(since), LATEST if until is None else clamp(until)


def _last_finish(cursor: Cursor, run: Run, since: int, until: int) -> int:
    if until == LATEST:
        return until
    last = relation(cursor, run, Table.REQUESTS, max(since, until - run.longest_ns), until)
    [(finish,)] = cursor.sql(f"SELECT max({FINISH}) FROM {last}").fetchall()
    return until if finish is None else max(until, int(finish))


def notes_of(cursor: Cursor, run: Run, window: Window) -> Rows:
    """A window's count of skipped records, its warnings and its conditions."""
    since, until = _edges(window)
    notes = cursor.sql(
        f"""SELECT warning, sum(skipped) FROM notes
            WHERE run_id = {run.run_id} AND (time_ns IS NULL OR time_ns >= {since} AND time_ns < {until})
            GROUP BY warning ORDER BY warning IS NOT NULL, max(time_ns) DESC, min(rowid)
            LIMIT {MAX_WARNINGS + 2}"""
    ).fetchall()
    warnings = [text for text, _ in notes if text is not None]
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = ["More warnings were recorded; a shorter window shows its own."]
    skipped = sum(int(count) for _, count in notes)
    return Rows(skipped=skipped, warnings=tuple(warnings), conditions=run.known_conditions)
