"""An import: which run it goes to, and its batches in one transaction that does not hold up live commits."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import chain

from taillens_data.archive import catalog
from taillens_data.database import Cursor, Database
from taillens_data.errors import InputError
from taillens_data.query import EARLIEST, IS_REQUEST, LATEST, Table
from taillens_data.runs import Run, RunKind, create_run, find_run, free_name, list_runs, usable_name
from taillens_data.store.reads import relation
from taillens_data.store.writes import Counts, Write, count_rows, incoming, insert_rows, record_write
from taillens_data.tables import Rows, count_requests

Batches = Callable[[], Iterable[Rows]]  # each call gives them all again

_ZONE_STEP_NS = 900 * 10**9  # every time zone's offset is a multiple of this
_MIN_DISTINCT_LATENCIES = 10  # two different runs do not share this many latencies by chance
_SAME = """new.boundary = old.boundary AND new.part = old.part AND coalesce(new.own_id = old.own_id, true)
           AND new.latency IS NOT DISTINCT FROM old.latency"""
_VALUES = (
    "own_id, replica, model, outcome, arrival_ns, latency, ttft_ns, queue_ns, prompt_tokens, output_tokens"
)


@dataclass(frozen=True)
class Imported:
    run: str
    created: bool
    added: Counts
    already_stored: Counts
    skipped: int
    warnings: tuple[str, ...]


def import_batches(
    database: Database,
    batches: Batches,
    notes: Rows,
    name: str | None,
    suggestion: str,
    live_names: Collection[str],
) -> Imported:
    """`notes` has the skipped records, the warnings and the conditions of all the batches."""
    with database.long_writing() as (cursor, lock_writers):
        if name is None:
            name = _choose_name(cursor, batches, usable_name(suggestion), live_names)
        existing = find_run(cursor, name)
        if existing and existing.kind is RunKind.LIVE:  # only one writer at a time keeps its rows unique
            lock_writers()
            cursor.rollback()
            cursor.begin()
            existing = find_run(cursor, name)
        run = existing or create_run(cursor, name, RunKind.IMPORT)
        stamp_ns = run.next_stamp_ns
        replaced = bool(existing and existing.samples and _remove_in_another_zone(cursor, run, batches))
        said = [f"The samples replace those that run {name!r} had in another time zone."] if replaced else []
        write = sum((insert_rows(cursor, run, rows, stamp_ns) for rows in batches()), Write())
        if not write.offered.total:
            raise InputError(" ".join(["The input holds no requests, steps or samples.", *notes.warnings]))
        if existing and write.added.requests:
            _require_new_latencies(cursor, run, write, stamp_ns)
            if repeats := _remove_repeats(cursor, run, write, stamp_ns):
                write = replace(write, added=write.added - Counts(repeats))
                said.append(
                    f"{repeats:,} of the requests have the times of requests that run {name!r} held already, "
                    "and were left out. To read a file another way, import it under a new name."
                )
        lock_writers()
        with database.reading() as latest:
            if find_run(latest, name) != existing:
                raise InputError(
                    f"Run {name!r} changed during the import, so nothing was stored; import again."
                )
        record_write(cursor, run, write, notes, stamp_ns)
        if replaced:
            catalog.recount(cursor, run.run_id)
    already = write.offered - write.added
    return Imported(name, existing is None, write.added, already, notes.skipped, (*notes.warnings, *said))


def _remove_in_another_zone(cursor: Cursor, run: Run, batches: Batches) -> bool:
    """Removes the run's copy of the batches' samples, if that was read in another time zone."""
    # The digest of a series' readings adds up over batches, and is the same in every time zone.
    summary = f"""SELECT replica, name, series, sum(hash(time_ns % {_ZONE_STEP_NS}, bound, value)) AS digest,
                         coalesce(min(time_ns), 0) AS first_ns, min(value) < max(value) AS varies"""
    offered = defaultdict[tuple[str | None, ...], list[tuple[int, int]]](list)
    for rows in batches():
        with incoming(cursor, rows.samples):
            query = f"{summary} FROM (SELECT DISTINCT * FROM incoming) GROUP BY ALL"
            for row in cursor.sql(query).fetchall():
                offered[row[:3]].append(row[3:5])
    stored = cursor.sql(f"{summary} FROM samples WHERE run_id = {run.run_id} GROUP BY ALL")
    moved = {
        tuple(key): varies
        for *key, digest, first_ns, varies in (stored.fetchall() if offered else ())
        if (parts := offered.get(tuple(key)))
        and digest == sum(part[0] for part in parts)
        and first_ns != min(part[1] for part in parts)
    }
    if not any(moved.values()):  # constant readings can be equal an hour later
        return False
    same = "(replica, name, series) IS NOT DISTINCT FROM (?::TEXT, ?::TEXT, ?::TEXT)"
    cursor.executemany(f"DELETE FROM samples WHERE run_id = {run.run_id} AND {same}", list(moved)).fetchall()
    return True


def _requests(rows: str) -> str:
    """SQL for the columns by which a request is recognised when it is stored under another key."""
    return f"""(SELECT *, coalesce(e2e_ns, ttft_ns) AS latency, nullif(request_id, span_id) AS own_id
                FROM {rows} AND {IS_REQUEST})"""


def _stored(run: Run, when: str) -> str:
    return _requests(f"(SELECT *, rowid FROM requests) WHERE run_id = {run.run_id} AND {when}")


def _count(cursor: Cursor, query: str) -> int:
    return int(cursor.execute(f"SELECT count(*) FROM ({query})").fetchall()[0][0])


def _require_new_latencies(cursor: Cursor, run: Run, write: Write, stamp_ns: int) -> None:
    """Refuses the run's own requests with other values, as when their times are read in another zone."""
    new, old = (_stored(run, f"stored_ns {sign} {stamp_ns}") for sign in "=<")

    def shared(columns: str, how: str = "ALL") -> int:
        return _count(cursor, f"SELECT {columns} FROM {new} INTERSECT {how} SELECT {columns} FROM {old}")

    if (
        write.added.requests == run.requests
        and shared("part, latency") == run.requests > shared(_VALUES)
        and shared("latency", "DISTINCT") >= _MIN_DISTINCT_LATENCIES
    ):
        raise InputError(
            f"Run {run.name!r} holds these requests already, read another way, so nothing was stored; "
            "import them under a new name, or delete that run first."
        )


def _remove_repeats(cursor: Cursor, run: Run, write: Write, stamp_ns: int) -> int:
    """Removes the new rows that equal older ones: a table's keys change when it is cut another way."""

    def remove(repeats: str) -> int:
        [(count,)] = cursor.execute(
            f"""DELETE FROM requests WHERE run_id = {run.run_id} AND stored_ns = {stamp_ns}
                AND (trace_id, span_id) IN (SELECT (trace_id, span_id) FROM ({repeats}))"""
        ).fetchall()
        return int(count)

    removed, new = 0, _stored(run, f"stored_ns = {stamp_ns}")
    if write.arrivals_ns:
        # The old rows of other times are not read, or each import would be slower.
        near = relation(cursor, run, Table.REQUESTS, min(write.arrivals_ns), max(write.arrivals_ns))
        old = f"(FROM {_requests(f'{near} WHERE true')} ANTI JOIN {new} USING (trace_id, span_id))"
        repeats = f"FROM {new} new SEMI JOIN {old} old ON new.arrival_ns = old.arrival_ns AND {_SAME}"
        during = f"FROM {new} WHERE arrival_ns BETWEEN {run.first_ns or 0} AND {run.last_ns or 0}"
        if _count(cursor, repeats) > _count(cursor, during) / 2:  # a few can be equal by chance
            removed += remove(repeats)
    # Rows without a time are repeats if they begin with all those of an earlier import, in their order.
    while count := remove(
        f"""WITH untimed AS (SELECT *, row_number() OVER (import ORDER BY rowid) AS place,
                                    count(*) OVER import AS size
                             FROM {_stored(run, "arrival_ns IS NULL")}
                             WINDOW import AS (PARTITION BY stored_ns))
            SELECT new.* FROM untimed new JOIN untimed old ON new.place = old.place AND {_SAME}
            WHERE new.stored_ns = {stamp_ns} AND old.stored_ns < {stamp_ns}
            QUALIFY count(*) OVER (PARTITION BY old.stored_ns) = old.size"""
    ):
        removed += count
    return removed


def _choose_name(cursor: Cursor, batches: Batches, suggestion: str, live_names: Collection[str]) -> str:
    """Picks the import with all these rows, or that of a shorter version of the file, or else a new name.

    Unrelated files never end up together, even when they share a name.
    """
    runs = list_runs(cursor)
    imports = [run for run in runs if run.kind is RunKind.IMPORT]
    candidates, requests = [(run, Write()) for run in imports], 0

    def may_have_grown(run: Run) -> bool:
        return not run.pinned and re.fullmatch(rf"{re.escape(suggestion)}(-\d+)?", run.name) is not None

    for rows in batches() if imports else ():
        counted = ((run, write + count_rows(cursor, run, rows)) for run, write in candidates)
        candidates = [(run, write) for run, write in counted if not write.added.total or may_have_grown(run)]
        requests += count_requests(rows.requests)
    fitting = chain(
        (run for run, write in candidates if not write.added.total),
        (run for run, write in candidates if _is_all_of(run, write.offered - write.added)),
        (run for run in imports if run.requests == requests and _differs_only_in_keys(cursor, run, batches)),
    )
    return next((run.name for run in fitting), free_name(suggestion, {*live_names, *(r.name for r in runs)}))


def _is_all_of(run: Run, stored: Counts) -> bool:
    return (stored.requests, stored.steps, stored.samples) == (run.requests, run.steps, run.samples)


def _differs_only_in_keys(cursor: Cursor, run: Run, batches: Batches) -> bool:
    def digest(requests: str) -> int:
        return int(cursor.sql(f"SELECT sum(hash({_VALUES})::HUGEINT) FROM {requests}").fetchall()[0][0] or 0)

    timed = relation(cursor, run, Table.REQUESTS, EARLIEST, LATEST)
    left = digest(_requests(f"{timed} WHERE true")) + digest(_stored(run, "arrival_ns IS NULL"))
    for rows in batches():
        if count_rows(cursor, run, Rows(steps=rows.steps, samples=rows.samples)).added.total:
            return False
        with incoming(cursor, rows.requests):
            left -= digest(_requests("incoming WHERE true"))
    return not left
