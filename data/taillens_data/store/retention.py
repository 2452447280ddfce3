"""Keeps the store within an age and a size. A row's age counts from when it was stored."""

import shutil
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

from taillens_data.archive import catalog, files, moves
from taillens_data.archive.catalog import OWN
from taillens_data.database import Database
from taillens_data.errors import ArchiveError
from taillens_data.query import Table
from taillens_data.runs import Run, RunKind, delete_run, list_runs
from taillens_data.store import derived

_MAX_DISK_SHARE = 0.8  # of the files' present size plus the disk's free space, less the reserve
_EXTRA_SHARE = 0.02  # of the rows, expired beyond what the size limit needs, to leave headroom
_DERIVED_SHARE = 0.2  # of the size limit, which derived files may take on top of it
_ROUNDING_NS = 1000
_MAX_OVERDUE_NS = 3600 * 10**9


@dataclass(frozen=True)
class ArchivePolicy:
    root: str  # may be relative to the store's folder
    max_age_ns: int
    max_bytes: int


@dataclass(frozen=True)
class Policy:
    max_ages_ns: Mapping[Table, int]
    max_bytes: int
    archive: ArchivePolicy | None = None  # where requests go instead of being deleted
    reserve_bytes: int = 0  # with less free, the server takes no spans


def enforce(database: Database, policy: Policy, now_ns: int) -> bool:
    """One round of retention. Returns whether a size limit made rows expire early."""
    derived.trim(
        database.path.parent, round(_DERIVED_SHARE * policy.max_bytes)
    )  # before any row goes for room
    try:
        _expire(database, policy, now_ns, policy.max_ages_ns, _MAX_OVERDUE_NS)
    finally:
        expired_early = _make_room(database, policy, now_ns)
    if policy.archive is not None:  # without one in the policy, the files that are there stay
        moves.relocate(database, policy.archive.root)
        expired_early |= _expire_files(database, policy, policy.archive, now_ns)
        moves.merge(database, policy.archive.root, now_ns)
    moves.sweep(database, now_ns - moves.GRACE_NS)
    with database.reading() as cursor:
        derived.remove_expired(database.path.parent, list_runs(cursor))
    return expired_early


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
                _delete(database, run, table, cut_ns)
    if changed:
        database.checkpoint()


def _delete(database: Database, run: Run, table: Table, stored_by_ns: int) -> None:
    for batch in moves.batches(database, run, table, stored_by_ns):
        with database.writing() as cursor:
            if cursor.sql(f"SELECT 1 FROM runs WHERE run_id = {run.run_id} AND pinned").fetchall():
                break
            [(count,)] = cursor.execute(f"DELETE FROM {table} WHERE {batch}").fetchall()
            query = f"UPDATE runs SET {table} = {table} - ?, revision = revision + 1 WHERE run_id = ?"
            cursor.execute(query, [count, run.run_id]).fetchall()
    _clean_up(database, run.run_id, stored_by_ns if table is Table.REQUESTS else None)


def _clean_up(database: Database, run_id: int, requests_gone_ns: int | None) -> None:
    """Deletes the notes and markers of expired requests, and an import that has no rows left."""
    with database.writing() as cursor:
        catalog.recount(cursor, run_id)
        for run in (run for run in list_runs(cursor) if run.run_id == run_id and not run.pinned):
            if run.kind is RunKind.IMPORT and not run.requests + run.steps + run.samples:
                delete_run(cursor, run)
            elif run.kind is RunKind.LIVE and requests_gone_ns is not None:
                before_ns = min(requests_gone_ns, run.first_ns or requests_gone_ns)
                for table in ("notes", "markers"):
                    query = f"DELETE FROM {table} WHERE run_id = ? AND peer IS NULL AND time_ns < ?"
                    cursor.execute(query, [run_id, before_ns]).fetchall()


def _make_room(database: Database, policy: Policy, now_ns: int) -> bool:
    """Scales the three maximum ages down by one factor, so that enough rows expire to fit the limit."""
    room = database.room_bytes(policy.reserve_bytes)
    if database.used_bytes() <= min(policy.max_bytes, _MAX_DISK_SHARE * room):
        return False
    with database.writing() as cursor:
        cursor.execute("DELETE FROM derived").fetchall()  # what the first release cached
    database.checkpoint()
    ages, pinned = _ages(database, policy, now_ns)
    rows = sum(count for _, count in ages)
    used = database.used_bytes() * rows / (rows + pinned or 1)
    if room > (pinned_bytes := database.used_bytes() - used):
        room -= round(pinned_bytes)
    if used <= (limit := min(policy.max_bytes, _MAX_DISK_SHARE * room)):
        return False
    wanted = rows * min(1 - limit / used + _EXTRA_SHARE, 1)
    age, _ = ages[bisect_left(list(accumulate(count for _, count in ages)), wanted)]
    max_ages_ns = {table: int(max_age_ns * age) for table, max_age_ns in policy.max_ages_ns.items()}
    try:
        _expire(database, policy, now_ns, max_ages_ns)
    except ArchiveError:  # a full disk would cost the newest rows instead of the oldest
        _expire(database, replace(policy, archive=None), now_ns, max_ages_ns)
        raise
    return True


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


def _expire_files(database: Database, policy: Policy, archive: ArchivePolicy, now_ns: int) -> bool:
    with database.reading() as cursor:
        listed = catalog.entries(cursor, f"{OWN} AND run_id IN (SELECT run_id FROM runs WHERE NOT pinned)")
        [(retired,)] = cursor.sql(
            "SELECT sum(bytes) FROM files WHERE peer IS NULL AND retired_ns > 0"
        ).fetchall()
    max_ages_ns = {**policy.max_ages_ns, Table.REQUESTS: archive.max_age_ns}
    ages = {entry: (now_ns - entry.file.stored_ns) / max_ages_ns[entry.file.holds] for entry in listed}
    size, folder = sum(entry.file.bytes for entry in listed), database.path.parent / archive.root
    with files.using(folder):
        room = size + (retired or 0) + shutil.disk_usage(folder).free if listed else 0
        if room > policy.reserve_bytes and folder.stat().st_dev == database.path.stat().st_dev:
            room -= policy.reserve_bytes
    limit = min(archive.max_bytes, _MAX_DISK_SHARE * room)
    expired = []
    for entry in sorted(listed, key=ages.__getitem__, reverse=True):
        if ages[entry] >= 1 or size > limit:
            expired.append(entry)
            size -= entry.file.bytes
    for run_id in {entry.run_id for entry in expired}:
        own = [entry for entry in expired if entry.run_id == run_id]
        with database.writing() as cursor:
            catalog.retire(cursor, own)
            catalog.recount(cursor, run_id)
        requests = (entry.file.stored_ns for entry in own if entry.file.holds is Table.REQUESTS)
        _clean_up(database, run_id, max(requests, default=None))
    return any(ages[entry] < 1 for entry in expired)
