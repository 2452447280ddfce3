"""One commit of a live source: its rows, and the spans still waiting for their root."""

import time
from dataclasses import replace

import pyarrow as pa

from taillens_data.database import Cursor
from taillens_data.runs import RunKind, create_run, find_run, update_run
from taillens_data.store.writes import Counts, add_rows, incoming
from taillens_data.tables import PENDING_SPANS, Rows

_COLUMNS = ", ".join(PENDING_SPANS.names)
# A gateway's spans get this share of the limit. Many never find a request, and must not displace an engine's.
_ANCESTRY_SHARE = 0.1
_NEVER_WHOLE = (
    "Some requests were skipped: their root span did not come within an hour, or before "
    "limits.max_pending_spans was reached."
)


class LiveCommit:
    """Everything done through one of these is committed together, or not at all."""

    def __init__(self, cursor: Cursor, run_name: str) -> None:
        self._cursor = cursor
        self._run = find_run(cursor, run_name) or create_run(cursor, run_name, RunKind.LIVE)
        if self._run.kind is RunKind.IMPORT and not self._run.pinned:  # or a fleet would never flush it
            self._run = replace(self._run, kind=RunKind.LIVE)
            update_run(cursor, self._run, kind=RunKind.LIVE.value)
        self._own = f"pending_spans WHERE run_id = {self._run.run_id}"

    def add(self, rows: Rows) -> Counts:
        return add_rows(self._cursor, self._run, rows)

    def pending(self, trace_ids: list[str]) -> pa.Table:
        with incoming(self._cursor, pa.table({"trace_id": pa.array(trace_ids, pa.string())})):
            query = f"SELECT {_COLUMNS} FROM {self._own} AND trace_id IN (SELECT trace_id FROM incoming)"
            return self._cursor.sql(query).to_arrow_table().cast(PENDING_SPANS)

    def update_pending(self, *, keep: pa.Table, drop: pa.Table) -> None:
        if drop.num_rows:
            with incoming(self._cursor, drop):
                self._cursor.execute(
                    f"""DELETE FROM {self._own} AND EXISTS (SELECT 1 FROM incoming
                        WHERE incoming.trace_id = pending_spans.trace_id
                        AND incoming.span_id = pending_spans.span_id)"""
                ).fetchall()
        if keep.num_rows:
            with incoming(self._cursor, keep):
                self._cursor.execute(
                    f"""INSERT INTO pending_spans
                        SELECT DISTINCT ON (trace_id, span_id) ?, ?, {_COLUMNS} FROM incoming
                        ANTI JOIN (SELECT trace_id, span_id FROM {self._own}) USING (trace_id, span_id)""",
                    [self._run.run_id, time.time_ns()],
                ).fetchall()


def expire_pending(cursor: Cursor, received_before_ns: int, keep_at_most: int) -> int:
    for which, most in (("end_ns IS NULL", int(keep_at_most * _ANCESTRY_SHARE)), ("true", keep_at_most)):
        every = f"pending_spans WHERE {which}"
        spans = f"""{every} AND (received_ns < {received_before_ns} OR received_ns <= (
            SELECT received_ns FROM {every} ORDER BY received_ns DESC LIMIT 1 OFFSET {most}))"""
        cursor.execute(
            f"""INSERT INTO notes (run_id, time_ns, skipped, warning)
                SELECT run_id, max(end_ns), count(DISTINCT trace_id), ? FROM {spans} AND end_ns IS NOT NULL
                GROUP BY run_id""",
            [_NEVER_WHOLE],
        ).fetchall()
        cursor.execute(f"DELETE FROM {spans}").fetchall()
    [(count,)] = cursor.execute("SELECT count(*) FROM pending_spans").fetchall()
    return int(count)
