"""Applies the retention that the settings state. A row's age counts from when it was stored.

The disk's free space never deletes a row: short of room, the server refuses new ones.
"""

import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from taillens_data.archive import catalog, moves
from taillens_data.archive.catalog import OWN
from taillens_data.database import Database
from taillens_data.query import Table
from taillens_data.runs import Run, RunKind, delete_run, list_runs
from taillens_data.store import derived

_EXTRA_SHARE = 0.02  # of the rows, expired beyond what the size limit needs, to leave headroom
_DERIVED_SHARE = 0.2  # of the size limit, which derived files may take on top of it
_ROUNDING_NS = 1000
_MAX_OVERDUE_NS = 3600 * 10**9

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ArchivePolicy:
    root: str  # may be relative to the store's folder
    max_age_ns: int
    max_bytes: int | None = None


@dataclass(frozen=True)
class Policy:
    max_ages_ns: Mapping[Table, int]
    max_bytes: int | None = None
    archive: ArchivePolicy | None = None  # where requests go instead of being deleted


def enforce(database: Database, policy: Policy, now_ns: int) -> None:
    """One round of retention. It logs what it deletes, and deletes nothing while the archive is missing."""
    derived.trim(database.path.parent, policy.max_bytes and round(_DERIVED_SHARE * policy.max_bytes))
    if policy.archive is not None:
        moves.check_mounted(database, policy.archive.root)
    _expire(database, policy, now_ns, policy.max_ages_ns, _MAX_OVERDUE_NS)
    if shortened := _ages_that_fit(database, policy, now_ns):
        _expire(database, policy, now_ns, shortened)
    if policy.archive is not None:  # without one in the policy, the files that are there stay
        moves.relocate(database, policy.archive.root)
        _expire_files(database, policy, policy.archive, now_ns)
        moves.merge(database, policy.archive.root, now_ns)
    moves.sweep(database, now_ns - moves.GRACE_NS)
    with database.reading() as cursor:
        derived.remove_expired(database.path.parent, list_runs(cursor))


def _unpinned(database: Database) -> list[Run]:
    with database.reading() as cursor:
        return [run for run in list_runs(cursor) if not run.pinned]


def _expire(
    database: Database, policy: Policy, now_ns: int, max_ages_ns: Mapping[Table, int], overdue_ns: int = 0
) -> None:
    """Waits until the oldest row is a little overdue, so that rows go in few, large batches."""
    changed = False
    for run in _unpinned(database):
        for table in sorted(Table, key=lambda table: table is Table.REQUESTS):
            cut_ns = now_ns - max_ages_ns[table]
            late_ns = cut_ns - min(overdue_ns, max_ages_ns[table] // 24)
            with database.reading() as cursor:
                query = (
                    f"SELECT 1 FROM {table} WHERE run_id = {run.run_id} AND stored_ns <= {late_ns} LIMIT 1"
                )
                if not cursor.sql(query).fetchall():
                    continue
            changed = True
            if table is Table.REQUESTS and policy.archive is not None:
                moves.move(database, policy.archive.root, run, table, cut_ns)
            else:
                by_age = max_ages_ns[table] == policy.max_ages_ns[table]
                _delete(database, run, table, cut_ns, f"retention.{f'{table}_days' if by_age else 'max_gib'}")
    if changed:
        database.checkpoint()


def _delete(database: Database, run: Run, table: Table, stored_by_ns: int, setting: str) -> None:
    for batch in moves.batches(database, run, table, stored_by_ns):
        with database.writing() as cursor:
            if cursor.sql(f"SELECT 1 FROM runs WHERE run_id = {run.run_id} AND pinned").fetchall():
                break
            [(count,)] = cursor.execute(f"DELETE FROM {table} WHERE {batch}").fetchall()
            query = f"UPDATE runs SET {table} = {table} - ?, revision = revision + 1 WHERE run_id = ?"
            cursor.execute(query, [count, run.run_id]).fetchall()
        _log_deleted(run, table, count, setting)
    _clean_up(database, run.run_id, stored_by_ns if table is Table.REQUESTS else None)


def _log_deleted(run: Run, table: Table, count: int, setting: str) -> None:
    _log.warning("Deleted %s of the %s of run %r, as %s says.", f"{count:,}", table, run.name, setting)


def _clean_up(database: Database, run_id: int, requests_gone_ns: int | None) -> None:
    """Deletes the notes and markers of expired requests, and an import that has no rows left."""
    with database.writing() as cursor:
        catalog.recount(cursor, run_id)
        for run in (run for run in list_runs(cursor) if run.run_id == run_id and not run.pinned):
            if run.kind is RunKind.IMPORT and not run.requests + run.steps + run.samples:
                delete_run(cursor, run)
                _log.warning("Deleted run %r, which had no rows left.", run.name)
            elif run.kind is RunKind.LIVE and requests_gone_ns is not None:
                before_ns = min(requests_gone_ns, run.first_ns or requests_gone_ns)
                for table in ("notes", "markers"):
                    query = f"DELETE FROM {table} WHERE run_id = ? AND peer IS NULL AND time_ns < ?"
                    cursor.execute(query, [run_id, before_ns]).fetchall()


def _ages_that_fit(database: Database, policy: Policy, now_ns: int) -> dict[Table, int] | None:
    """The three maximum ages, scaled down by one factor to fit the size limit. None if the store fits."""
    if policy.max_bytes is None or database.used_bytes() <= policy.max_bytes:
        return None
    database.checkpoint()
    ages, pinned = _ages(database, policy, now_ns)
    rows = sum(count for _, count in ages)
    used = database.used_bytes() * rows / (rows + pinned or 1)
    if used <= policy.max_bytes:
        return None
    wanted = rows * min(1 - policy.max_bytes / used + _EXTRA_SHARE, 1)
    age, _ = ages[bisect_left(list(accumulate(count for _, count in ages)), wanted)]
    return {table: int(max_age_ns * age) for table, max_age_ns in policy.max_ages_ns.items()}


def _ages(database: Database, policy: Policy, now_ns: int) -> tuple[list[tuple[float, int]], int]:
    """A histogram of the unpinned rows by age / maximum age, oldest first; and the pinned rows' count."""
    ages, pinned = [], 0
    with database.reading() as cursor:
        for table, max_age_ns in policy.max_ages_ns.items():
            query = f"""SELECT pinned, max(stored_ns), count(*) FROM {table} JOIN runs USING (run_id)
                        GROUP BY pinned, round(ln(greatest({now_ns} - stored_ns, 1)), 3)"""
            for is_pinned, stored_ns, count in cursor.sql(query).fetchall():
                if is_pinned:
                    pinned += count
                else:
                    ages.append(((now_ns - stored_ns - _ROUNDING_NS) / max_age_ns, count))
    return sorted(ages, reverse=True), pinned


def _expire_files(database: Database, policy: Policy, archive: ArchivePolicy, now_ns: int) -> None:
    with database.reading() as cursor:
        listed = catalog.entries(cursor, f"{OWN} AND run_id IN (SELECT run_id FROM runs WHERE NOT pinned)")
    max_ages_ns = {**policy.max_ages_ns, Table.REQUESTS: archive.max_age_ns}
    ages = {entry: (now_ns - entry.file.stored_ns) / max_ages_ns[entry.file.holds] for entry in listed}
    size = sum(entry.file.bytes for entry in listed)
    expired = defaultdict[tuple[int, Table, str], list[catalog.Entry]](list)
    for entry in sorted(listed, key=ages.__getitem__, reverse=True):
        table = entry.file.holds
        if ages[entry] >= 1:
            setting = "archive.days" if table is Table.REQUESTS else f"retention.{table}_days"
        elif archive.max_bytes is not None and size > archive.max_bytes:
            setting = "archive.max_gib"
        else:
            break
        expired[entry.run_id, table, setting].append(entry)
        size -= entry.file.bytes
    runs = {run.run_id: run for run in _unpinned(database)}
    for (run_id, table, setting), entries in expired.items():
        if run_id in runs:
            with database.writing() as cursor:
                catalog.retire(cursor, entries)
            _log_deleted(runs[run_id], table, sum(entry.file.count for entry in entries), setting)
            newest_ns = max(entry.file.stored_ns for entry in entries)
            _clean_up(database, run_id, newest_ns if table is Table.REQUESTS else None)
