"""Adding rows to a run, each at most once."""

import json
import operator
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_data.archive import catalog
from taillens_data.clocks import is_date
from taillens_data.conditions import merged_conditions
from taillens_data.database import Cursor
from taillens_data.query import ID_HASHES, Query, Table, parquet
from taillens_data.runs import Run, RunKind, require_unpinned
from taillens_data.tables import ROW_GROUP_ROWS, Rows, first_rows, is_gateway

Positions = NDArray[np.int64]

_GAP_NS = 600 * 10**9
_MAX_RANGES = 8


@dataclass(frozen=True)
class Counts:
    requests: int = 0
    steps: int = 0
    samples: int = 0
    gateway_rows: int = 0

    @property
    def total(self) -> int:
        return self.requests + self.steps + self.samples + self.gateway_rows

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.sub, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Write:
    """The totals of the batches of one write."""

    offered: Counts = Counts()
    added: Counts = Counts()
    arrivals_ns: tuple[int, ...] = ()  # each batch's first and last arrival
    longest_ns: int = 0

    def __add__(self, other: "Write") -> "Write":
        return Write(
            self.offered + other.offered,
            self.added + other.added,
            self.arrivals_ns + other.arrivals_ns,
            max(self.longest_ns, other.longest_ns),
        )


def add_rows(cursor: Cursor, run: Run, rows: Rows) -> Counts:
    """Inserts the rows that the run lacks. Rows that were all there already change nothing at all."""
    stamp_ns = run.next_stamp_ns
    write = insert_rows(cursor, run, rows, stamp_ns)
    record_write(cursor, run, write, rows, stamp_ns)
    return write.added


def insert_rows(cursor: Cursor, run: Run, rows: Rows, stamp_ns: int) -> Write:
    """One batch. `record_write` must follow in the same transaction."""
    offered, added = [], []
    for table in Table:
        distinct, missing = _positions(cursor, run, table, rows)
        _insert(cursor, run, table, _in_time_order(getattr(rows, table), missing, table), stamp_ns)
        offered.append(distinct)
        added.append(missing)
    arrivals = tuple(
        each for each in pc.min_max(rows.requests["arrival_ns"]).as_py().values() if each is not None
    )
    longest_ns = pc.max(rows.requests["e2e_ns"]).as_py() or 0
    return Write(_counts(rows, *offered), _counts(rows, *added), arrivals, longest_ns)


def record_write(cursor: Cursor, run: Run, write: Write, notes: Rows, stamp_ns: int) -> None:
    """Of `notes`, only the skipped records, the warnings and the conditions are used."""
    if write.added.total or (not write.offered.total and (notes.skipped or notes.warnings)):
        require_unpinned(run, "take more data")  # which rolls the inserts back
        _add_notes(cursor, run, notes, write)
        _update_run(cursor, run, notes, write, stamp_ns)


def count_rows(cursor: Cursor, run: Run, rows: Rows) -> Write:
    """What `insert_rows` would be offered and would add."""
    distinct, missing = zip(*(_positions(cursor, run, table, rows) for table in Table), strict=True)
    return Write(_counts(rows, *distinct), _counts(rows, *missing))


def _counts(rows: Rows, requests: Positions, steps: Positions, samples: Positions) -> Counts:
    """Of the rows at these positions."""
    gateways = int(is_gateway(rows.requests).to_numpy()[requests].sum()) if len(requests) else 0
    return Counts(len(requests) - gateways, len(steps), len(samples), gateways)


class _Stream:
    """DuckDB keeps what is registered until the transaction ends. This can let go of its table before."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)


@contextmanager
def incoming(cursor: Cursor, batch: pa.Table) -> Iterator[None]:
    """Lets SQL read `batch` under the name `incoming`."""
    cursor.register("incoming", stream := _Stream(batch))
    yield
    cursor.unregister("incoming")  # after a failure the cursor is closed, and the name goes with it
    del stream.table


def _insert(cursor: Cursor, run: Run, table: Table, batch: pa.Table, stamp_ns: int) -> None:
    if batch.num_rows:
        # DuckDB writes chunks in parallel only if each fills a row group.
        with incoming(cursor, pa.Table.from_batches(batch.combine_chunks().to_batches(ROW_GROUP_ROWS))):
            more = f"{run.run_id} AS run_id, {stamp_ns} AS stored_ns"
            more += f", {ID_HASHES}" if table is Table.REQUESTS else ""
            cursor.execute(f"INSERT INTO {table} BY NAME SELECT *, {more} FROM incoming").fetchall()


def _in_time_order(batch: pa.Table, positions: Positions, table: Table) -> pa.Table:
    if not len(positions):
        return batch[:0]
    positions = positions[pc.sort_indices(batch[table.clock].take(positions)).to_numpy()]
    return batch if np.array_equal(positions, np.arange(len(batch))) else batch.take(positions)


def _positions(cursor: Cursor, run: Run, table: Table, rows: Rows) -> tuple[Positions, Positions]:
    """Of the distinct rows, and of those among them that are not stored."""
    batch = getattr(rows, table)
    if not batch.num_rows:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    key = ", ".join(table.key)
    stored = " UNION ALL ".join(
        f"SELECT {key} FROM {source} {table.clock} {condition}"
        for source in (f"{table} WHERE run_id = {run.run_id} AND", *_archived(cursor, run, table, batch))
        for condition in _time_conditions(batch[table.clock])
    )
    same = " AND ".join(f"incoming.{name} IS NOT DISTINCT FROM stored.{name}" for name in table.key)
    distinct = first_rows(keys := batch.select(table.key))
    with incoming(cursor, keys.append_column("place", pa.array(np.arange(len(keys)))).combine_chunks()):
        found = cursor.sql(f"SELECT place FROM incoming SEMI JOIN ({stored}) stored ON {same}").fetchnumpy()
    return distinct, distinct[~np.isin(distinct, found["place"])]


def _archived(cursor: Cursor, run: Run, table: Table, batch: pa.Table) -> list[str]:
    """The files that may hold some of the batch. A row that ends after all of a file's is not in it."""
    if run.archived_ns is None:
        return []
    clock = batch[table.clock]
    ends = pc.add(clock, batch["e2e_ns"].fill_null(0)) if table is Table.REQUESTS else clock
    old = batch.select([table.clock, "replica"]).filter(pc.less_equal(ends, run.archived_ns).fill_null(True))
    if not old.num_rows:
        return []
    times, replicas = pc.min_max(old[table.clock]).as_py(), pc.unique(old["replica"]).to_pylist()
    query = Query(
        table,
        run.run_id,
        run.updated_ns,
        times["min"] or 0,
        times["max"] or 0,
        untimed=clock.null_count > 0,
        finish_ns=pc.min(ends).as_py() or 0,
        replicas=None if None in replicas else tuple(replicas),
    )
    # An unreadable file, as when the archive is not mounted, must not block ingest.
    listed = catalog.locations(cursor, catalog.matching(cursor, query))
    paths = [path for path in listed if os.access(path, os.R_OK)]
    return [f"{parquet(paths)} WHERE"] if paths else []


def _time_conditions(clock: pa.ChunkedArray) -> list[str]:
    """The batch's times as a few ranges, so that one old straggler does not mean scanning all since."""
    conditions = ["IS NULL"] if clock.null_count else []
    times = np.sort(clock.drop_null().to_numpy())
    if times.size:
        gaps = np.diff(times)
        wide = np.flatnonzero(gaps > _GAP_NS)
        cuts = np.sort(wide[np.argsort(gaps[wide])[::-1][: _MAX_RANGES - 1]])
        conditions += [f"BETWEEN {part[0]} AND {part[-1]}" for part in np.split(times, cuts + 1)]
    return conditions


def _add_notes(cursor: Cursor, run: Run, rows: Rows, write: Write) -> None:
    """An import's notes hold for the whole run; a live source's only around the time they came."""
    if not rows.skipped and not rows.warnings:
        return
    skipped, time_ns = rows.skipped, None
    if run.kind is RunKind.LIVE:
        latest_ns = max(write.arrivals_ns, default=0)
        time_ns = latest_ns if is_date(latest_ns) else time.time_ns()
    elif write.added.requests < write.offered.requests:
        # A file that grew since its last import skips its old records again.
        [(before,)] = cursor.execute(
            "SELECT coalesce(sum(skipped), 0) FROM notes WHERE run_id = ?", [run.run_id]
        ).fetchall()
        skipped = max(0, skipped - before)
    cursor.execute(
        "INSERT INTO notes (run_id, time_ns, skipped, warning) SELECT $run, $time, $skipped, NULL "
        "UNION ALL SELECT $run, $time, 0, unnest($warnings::TEXT[])",
        {"run": run.run_id, "time": time_ns, "skipped": skipped, "warnings": list(rows.warnings)},
    ).fetchall()


def _update_run(cursor: Cursor, run: Run, rows: Rows, write: Write, stamp_ns: int) -> None:
    added = write.added
    cursor.execute(
        """UPDATE runs SET revision = revision + 1, updated_ns = greatest(updated_ns + 1, ?),
               requests = requests + ?, steps = steps + ?, samples = samples + ?,
               first_ns = least(?::BIGINT, ?::BIGINT), last_ns = greatest(?::BIGINT, ?::BIGINT),
               longest_ns = greatest(longest_ns, ?::BIGINT), conditions = ?
           WHERE run_id = ?""",
        [
            stamp_ns,
            added.requests,
            added.steps,
            added.samples,
            run.first_ns,
            min(write.arrivals_ns, default=None),
            run.last_ns,
            max(write.arrivals_ns, default=None),
            write.longest_ns,
            json.dumps(merged_conditions(run.conditions, rows.conditions)),
            run.run_id,
        ],
    ).fetchall()
