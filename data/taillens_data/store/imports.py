"""An import: which run it goes to, and its batches in one transaction that does not hold up live commits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from taillens_data.database import Cursor, Database
from taillens_data.errors import InputError
from taillens_data.query import IS_REQUEST
from taillens_data.runs import Run, RunKind, create_run, find_run, free_name, list_runs, usable_name
from taillens_data.store.writes import Counts, Write, count_rows, insert_rows, record_write
from taillens_data.tables import Rows

Batches = Callable[[], Iterable[Rows]]  # each call gives them all again


@dataclass(frozen=True)
class Imported:
    run: str
    created: bool
    added: Counts
    already_stored: Counts
    skipped: int
    warnings: tuple[str, ...]


def import_batches(
    database: Database, batches: Batches, notes: Rows, name: str | None, suggestion: str
) -> Imported:
    """`notes` has the skipped records, the warnings and the conditions of them all."""
    with database.long_writing() as (cursor, lock_writers):
        if name is None:
            name = _choose_name(cursor, batches, usable_name(suggestion))
        existing = find_run(cursor, name)
        if existing and existing.kind is RunKind.LIVE:  # only one writer at a time keeps its rows unique
            lock_writers()
            cursor.rollback()
            cursor.begin()
            existing = find_run(cursor, name)
        run = existing or create_run(cursor, name, RunKind.IMPORT)
        stamp_ns = run.next_stamp_ns
        write = sum((insert_rows(cursor, run, rows, stamp_ns) for rows in batches()), Write())
        if not write.offered.total:
            raise InputError(" ".join(["The input holds no requests, steps or samples.", *notes.warnings]))
        if existing and write.added.requests and (repeats := _count_repeats(cursor, run, write, stamp_ns)):
            warning = (
                f"{repeats:,} of the requests imported into run {name!r} have the times of requests that it "
                "held already, and are probably counted twice. Import all its files together, under a new "
                "name."
            )
            notes = replace(notes, warnings=(*notes.warnings, warning))
        lock_writers()
        with database.reading() as latest:
            if find_run(latest, name) != existing:
                raise InputError(
                    f"Run {name!r} changed during the import, so nothing was stored; import again."
                )
        record_write(cursor, run, write, notes, stamp_ns)
    already = write.offered - write.added
    return Imported(name, existing is None, write.added, already, notes.skipped, notes.warnings)


def _count_repeats(cursor: Cursor, run: Run, write: Write, stamp_ns: int) -> int:
    """The new rows that look like older ones: a table's keys change when it is cut or mapped another way."""
    columns = "arrival_ns, coalesce(e2e_ns, ttft_ns) AS latency"
    own = f"SELECT {columns} FROM requests WHERE run_id = {run.run_id} AND {IS_REQUEST}"
    new, old = f"{own} AND stored_ns = {stamp_ns}", f"{own} AND stored_ns < {stamp_ns}"

    def count(query: str) -> int:
        return int(cursor.execute(f"SELECT count(*) FROM ({query})").fetchall()[0][0])

    if write.arrivals_ns:  # the old rows of other times are not read, or each import would be slower
        near = f"{old} AND arrival_ns BETWEEN {min(write.arrivals_ns)} AND {max(write.arrivals_ns)}"
        same_time = count(f"FROM ({new}) SEMI JOIN ({near}) USING (arrival_ns, latency)")
        first, last = (f"(SELECT {end}(arrival_ns) FROM ({old}))" for end in ("min", "max"))
        # A few can be equal by chance.
        if same_time and same_time > count(f"{new} AND arrival_ns BETWEEN {first} AND {last}") / 2:
            return same_time
    every = write.added.requests
    same_latencies = f"SELECT latency FROM ({new}) INTERSECT ALL SELECT latency FROM ({old})"
    return every if every == run.requests and every == count(same_latencies) else 0


def _choose_name(cursor: Cursor, batches: Batches, suggestion: str) -> str:
    """The import that has all these rows; else the one from a shorter version of the file; else a new one.

    Unrelated files never end up together, even when they share a name.
    """
    runs = list_runs(cursor)
    candidates = [(run, Write()) for run in runs if run.kind is RunKind.IMPORT]

    def may_have_grown(run: Run) -> bool:
        return not run.pinned and _numbered_from(run.name, suggestion)

    for rows in batches() if candidates else ():
        counted = ((run, write + count_rows(cursor, run, rows)) for run, write in candidates)
        if not (
            candidates := [
                (run, write) for run, write in counted if not write.added.total or may_have_grown(run)
            ]
        ):
            break
    whole = (run.name for run, write in candidates if not write.added.total)
    grown = (run.name for run, write in candidates if _is_all_of(run, write.offered - write.added))
    return next(whole, None) or next(grown, None) or free_name(suggestion, {run.name for run in runs})


def _is_all_of(run: Run, stored: Counts) -> bool:
    return stored.requests == run.requests if run.requests else stored.total == run.steps + run.samples


def _numbered_from(name: str, suggestion: str) -> bool:
    stem, _, number = name.rpartition("-")
    return name == suggestion or (stem == suggestion and number.isdigit())
