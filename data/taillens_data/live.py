"""One commit of a live source: its rows, the spans still waiting for their root, and scrape cursors."""

import time
from collections.abc import Collection

import pyarrow as pa

from taillens_data.database import Cursor
from taillens_data.runs import RunKind, create_run, find_run
from taillens_data.tables import PENDING_SPANS, Rows
from taillens_data.writes import Counts, add_rows, incoming

_COLUMNS = ", ".join(PENDING_SPANS.names)


class LiveCommit:
    """Everything done through one of these is committed together, or not at all."""

    def __init__(self, cursor: Cursor, run_name: str) -> None:
        self._cursor = cursor
        self._run = find_run(cursor, run_name) or create_run(cursor, run_name, RunKind.LIVE)

    def add(self, rows: Rows) -> Counts:
        return add_rows(self._cursor, self._run, rows)

    def take_pending(self, trace_ids: Collection[str]) -> pa.Table:
        """Removes and returns the waiting spans of these traces."""
        if not trace_ids:
            return PENDING_SPANS.empty_table()
        with incoming(self._cursor, pa.table({"trace_id": pa.array(trace_ids, pa.string())})):
            return self._take("trace_id IN (SELECT trace_id FROM incoming)")

    def take_expired(self, received_before_ns: int) -> pa.Table:
        """Removes and returns the waiting spans of traces that have had none since that time."""
        return self._take(
            f"trace_id IN (SELECT trace_id FROM pending_spans WHERE run_id = {self._run.run_id} "
            f"GROUP BY trace_id HAVING max(received_ns) < {int(received_before_ns)})"
        )

    def keep_pending(self, spans: pa.Table) -> None:
        if not spans.num_rows:
            return
        with incoming(self._cursor, spans):
            self._cursor.execute(
                f"""INSERT INTO pending_spans
                    SELECT DISTINCT ON (trace_id, span_id) $run, $now, {_COLUMNS} FROM incoming
                    ANTI JOIN (SELECT trace_id, span_id FROM pending_spans WHERE run_id = $run)
                    USING (trace_id, span_id)""",
                {"run": self._run.run_id, "now": time.time_ns()},
            ).fetchall()

    def set_cursor(self, source: str, cursor: str) -> None:
        key = [self._run.run_id, source]
        self._cursor.execute("DELETE FROM cursors WHERE run_id = ? AND source = ?", key).fetchall()
        self._cursor.execute("INSERT INTO cursors VALUES (?, ?, ?)", [*key, cursor]).fetchall()

    def _take(self, condition: str) -> pa.Table:
        rows = f"pending_spans WHERE run_id = {self._run.run_id} AND {condition}"
        taken = self._cursor.sql(f"SELECT {_COLUMNS} FROM {rows}").to_arrow_table().cast(PENDING_SPANS)
        if taken.num_rows:
            self._cursor.execute(f"DELETE FROM {rows}").fetchall()
        return taken


def read_cursor(cursor: Cursor, run_name: str, source: str) -> str | None:
    found = cursor.execute(
        "SELECT cursor FROM cursors JOIN runs USING (run_id) WHERE name = ? AND source = ?",
        [run_name, source],
    ).fetchall()
    return str(found[0][0]) if found else None


def count_pending(cursor: Cursor) -> int:
    [(count,)] = cursor.execute("SELECT count(*) FROM pending_spans").fetchall()
    return int(count)
