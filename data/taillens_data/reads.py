"""Reading a window of a run, with the traffic around it."""

from dataclasses import replace

import pyarrow as pa

from taillens_data.database import Cursor
from taillens_data.runs import Run, Traffic
from taillens_data.tables import REQUESTS, SAMPLES, STEPS, Rows
from taillens_data.window import Window

# A request that ended shortly before the window can still have left a backlog in it.
MARGIN_NS = 60 * 10**9
MAX_WARNINGS = 20

_EARLIEST, _LATEST = -(2**63) + 1, 2**63 - 1


def read_window(cursor: Cursor, run: Run, window: Window) -> Rows:
    """Everything that was in flight within the margin of the window's requests, on every replica.

    The window's model and replica filter nothing here: halves of one request can lie on two replicas,
    and whose an unnamed sample is depends on how many replicas there are.
    """
    since = _EARLIEST if window.since_ns is None else _clamp(window.since_ns)
    until = _LATEST if window.until_ns is None else _clamp(window.until_ns)
    start = _clamp(since - MARGIN_NS)
    end = _clamp(_last_finish(cursor, run, since, until) + MARGIN_NS)
    earliest = _clamp(start - run.longest_ns)
    in_flight = f"arrival_ns BETWEEN {earliest} AND {end} AND {_FINISH} >= {start}"
    rows = Rows(
        requests=_select(cursor, run, "requests", REQUESTS, in_flight, "arrival_ns IS NULL"),
        steps=_select(cursor, run, "steps", STEPS, f"start_ns BETWEEN {start} AND {end}"),
        samples=_select(
            cursor, run, "samples", SAMPLES, f"time_ns BETWEEN {start} AND {end}", "time_ns IS NULL"
        ),
        conditions=run.known_conditions,
    )
    return _with_notes(cursor, run, rows, since, until)


def list_traffic(cursor: Cursor, run: Run) -> list[Traffic]:
    found = cursor.execute(
        "SELECT replica, model, count(*), max(arrival_ns) FROM requests WHERE run_id = ? "
        "GROUP BY replica, model ORDER BY replica, model",
        [run.run_id],
    ).fetchall()
    return [Traffic(*row) for row in found]


_FINISH = "arrival_ns::HUGEINT + coalesce(e2e_ns, 0)"


def _clamp(time_ns: int) -> int:
    return max(_EARLIEST, min(_LATEST, int(time_ns)))


def _last_finish(cursor: Cursor, run: Run, since: int, until: int) -> int:
    if until == _LATEST:
        return until
    [(finish,)] = cursor.execute(
        f"SELECT max({_FINISH}) FROM requests WHERE run_id = ? AND arrival_ns BETWEEN ? AND ?",
        [run.run_id, max(since, _clamp(until - run.longest_ns)), until],
    ).fetchall()
    return until if finish is None else max(until, int(finish))


def _select(cursor: Cursor, run: Run, table: str, schema: pa.Schema, *conditions: str) -> pa.Table:
    # A union, where an OR would keep DuckDB from skipping row groups by their time range.
    columns = ", ".join(schema.names)
    query = " UNION ALL ".join(
        f"SELECT {columns} FROM {table} WHERE run_id = {run.run_id} AND {condition}"
        for condition in conditions
    )
    return cursor.sql(query).to_arrow_table().cast(schema)


def _with_notes(cursor: Cursor, run: Run, rows: Rows, since: int, until: int) -> Rows:
    notes = cursor.execute(
        """SELECT warning, sum(skipped) FROM notes
           WHERE run_id = ? AND (time_ns IS NULL OR time_ns >= ? AND time_ns < ?)
           GROUP BY warning ORDER BY warning IS NOT NULL, max(time_ns) DESC, min(rowid) LIMIT ?""",
        [run.run_id, since, until, MAX_WARNINGS + 2],
    ).fetchall()
    warnings = [text for text, _ in notes if text is not None]
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = ["More warnings were recorded; a shorter window shows its own."]
    return replace(rows, skipped=sum(int(count) for _, count in notes), warnings=tuple(warnings))
