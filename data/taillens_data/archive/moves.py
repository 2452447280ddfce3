"""Moves rows into the archive, and compacts its small files.

Both take three steps, so that a crash after any of them loses and duplicates nothing:
1. List the new files as retired, so that `sweep` would delete them.
2. Write them.
3. In one commit, list them as current and drop the rows or files that they replace.
"""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pyarrow as pa

from taillens_data import permissions
from taillens_data.archive import catalog, files
from taillens_data.archive.catalog import OWN, Entry
from taillens_data.archive.manifests import FOLDER as MANIFESTS
from taillens_data.archive.manifests import is_archive, shared_root
from taillens_data.database import Cursor, Database
from taillens_data.errors import ArchiveError
from taillens_data.query import EARLIEST, LATEST, Table, texts
from taillens_data.runs import Run

GRACE_NS = 3600 * 10**9  # for readers to finish with a retired file
LAST_ARCHIVE_FILE = "archive.txt"  # beside the store: the folder in which it last found its archive

_BATCH = {Table.REQUESTS: 250_000, Table.STEPS: 50_000, Table.SAMPLES: 500_000}
_MERGED_AT = 12  # files of about one size
_IDLE_NS = 7200 * 10**9
_LOST_NS = LATEST  # as the time at which a file was retired, so that no round of retention sweeps it


def batches(database: Database, run: Run, table: Table, stored_by_ns: int) -> Iterator[str]:
    """SQL conditions for the rows stored by then, a bounded batch each. Delete each before the next.

    Later rows get a later `stored_ns`, so a condition means the same rows in every transaction.
    """
    own, clock = f"run_id = {run.run_id} AND stored_ns <=", f"coalesce({table.clock}, {EARLIEST})"
    while True:
        with database.reading() as cursor:
            due = f"{table} WHERE {own} {min(stored_by_ns, run.updated_ns)} LIMIT {_BATCH[table]}"
            [(stamp,)] = cursor.sql(f"SELECT max(stored_ns) FROM (SELECT stored_ns FROM {due})").fetchall()
            if stamp is None:
                return
            oldest = (
                f"SELECT {clock} AS time FROM {table} WHERE {own} {stamp} ORDER BY 1 LIMIT {_BATCH[table]}"
            )
            [(last,)] = cursor.sql(f"SELECT max(time) FROM ({oldest})").fetchall()
        yield f"{own} {stamp} AND {clock} <= {last}"


def move(database: Database, root: str, run: Run, table: Table, stored_by_ns: int) -> None:
    for batch in batches(database, run, table, stored_by_ns):
        with database.reading() as cursor:
            rows = cursor.sql(f"SELECT * EXCLUDE run_id FROM {table} WHERE {batch}").to_arrow_table()

        def drop(cursor: Cursor, batch: str = batch, count: int = rows.num_rows) -> bool:
            return cursor.execute(f"DELETE FROM {table} WHERE {batch}").fetchall() == [(count,)]

        replace_rows(database, root, run.run_id, table, rows, 0, drop)


def merge(database: Database, root: str, now_ns: int) -> None:
    """Compaction. A flush a minute would leave 1,440 files a day for each replica."""
    with database.reading() as cursor:
        listed = catalog.entries(cursor, OWN)
    for group in _mergeable(listed, now_ns):
        home, first = database.path.parent, group[0]
        with files.using(home / root):
            rows = pa.concat_tables(files.read_parquet(entry.location(home)) for entry in group)

        def drop(cursor: Cursor, group: Sequence[Entry] = group) -> bool:
            still = catalog.entries(cursor, f"{OWN} AND path IN ({texts(e.file.path for e in group)})")
            catalog.retire(cursor, still)
            return len(still) == len(group)

        merges = max(entry.file.merges for entry in group) + 1
        replace_rows(database, root, first.run_id, first.file.holds, rows, merges, drop)


def relocate(database: Database, root: str) -> None:
    """Moves the files that lie elsewhere to `root`, after a restore or a change of the archive's folder."""
    with database.reading() as cursor:
        elsewhere = catalog.entries(cursor, f"{OWN} AND root <> {texts([root])}")
        group = shared_root(cursor) == root
    home = database.path.parent
    for entry in elsewhere:
        check_mounted(database, root)
        old, new = entry.location(home), replace(entry, root=root).location(home)
        with files.using(home / root):
            copied = not new.exists()
            if copied:
                copy_file(old, new, group=group)
            with database.writing() as cursor:
                cursor.execute("UPDATE files SET root = ? WHERE path = ?", [root, entry.file.path]).fetchall()
            if copied:
                files.remove(old)


def check_mounted(database: Database, root: str) -> None:
    """Files written below a mount point while nothing is mounted would be hidden once it is."""
    folder, last = database.path.parent / root, database.path.with_name(LAST_ARCHIVE_FILE)
    with files.using(folder):
        was_there = last.exists() and last.read_bytes() == os.fsencode(root)
        if not is_archive(folder):
            with database.reading() as cursor:
                if was_there or catalog.entries(cursor, f"{OWN} AND root = {texts([root])}"):
                    raise ArchiveError(
                        f"The archive in {folder} is gone; mount it or, if it is lost for good, "
                        f"make the folder {folder / MANIFESTS}."
                    )
            permissions.make_folder(folder / MANIFESTS)
    if not was_there:
        with suppress(OSError):  # the store's disk is full, and the next check writes it
            permissions.replace_file(last, os.fsencode(root))


def unlist_lost(database: Database, root: str) -> int:
    """Unlists files that are not there, since they would fail every read. Returns how many."""
    check_mounted(database, root)
    with database.reading() as cursor:
        listed = catalog.entries(cursor, f"{OWN} AND root = {texts([root])}")
    with files.using(database.path.parent / root):
        lost = [entry for entry in listed if not entry.location(database.path.parent).exists()]
    for run_id in {entry.run_id for entry in lost}:
        with database.writing() as cursor:
            catalog.retire(cursor, (entry for entry in lost if entry.run_id == run_id), _LOST_NS)
            catalog.recount(cursor, run_id)
    return len(lost)


def relist_found(database: Database, root: str) -> int:
    """Lists the lost files that are back, as when another disk had been mounted. Returns how many."""
    with database.reading() as cursor:
        lost = catalog.entries(cursor, f"retired_ns = {_LOST_NS} AND run_id IN (SELECT run_id FROM runs)")
    with files.using(database.path.parent / root):
        found = [entry for entry in lost if entry.location(database.path.parent).exists()]
    for run_id in {entry.run_id for entry in found}:
        own = [entry for entry in found if entry.run_id == run_id]
        with database.writing() as cursor:
            catalog.forget(cursor, own)
            catalog.add(cursor, own)
            catalog.recount(cursor, run_id)
    return len(found)


def sweep(database: Database, retired_by_ns: int, where: str = "true") -> None:
    """Deletes the retired files. A peer deletes its own. Those of a missing archive wait for it."""
    with database.reading() as cursor:
        retired = catalog.entries(cursor, f"retired_ns <= {retired_by_ns} AND {where}")
    home = database.path.parent
    retired = [entry for entry in retired if is_archive(home / entry.root) or entry.location(home).exists()]
    for entry in retired:
        if entry.peer is None:
            with files.using(home / entry.root):
                files.remove(entry.location(home))
    if retired:
        with database.writing() as cursor:
            catalog.forget(cursor, retired)


def copy_file(source: Path, target: Path, *, group: bool = False) -> None:
    with source.open("rb") as file, permissions.replacing(target, group=group) as copy:
        shutil.copyfileobj(file, copy)


def replace_rows(
    database: Database,
    root: str,
    run_id: int,
    table: Table,
    rows: pa.Table,
    merges: int,
    drop: Callable[[Cursor], bool],
) -> None:
    """`drop` removes what the files replace. It returns False if the run was deleted meanwhile."""
    check_mounted(database, root)
    home = database.path.parent
    with database.reading() as cursor:
        [(name,)] = cursor.sql("SELECT name FROM collector").fetchall()
        group = shared_root(cursor) == root
    parts = [
        (Entry(run_id, None, root, file), own) for file, own in files.partitions(table, rows, name, merges)
    ]
    with database.writing() as cursor:
        catalog.add(cursor, [entry for entry, _ in parts], retired_ns=time.time_ns())
    with files.using(home / root):
        written = []
        for entry, own in parts:
            size = files.write_parquet(entry.location(home), own, group=group)
            written.append(replace(entry, file=replace(entry.file, bytes=size)))
    with database.writing() as cursor:
        if drop(cursor):
            catalog.forget(cursor, written)
            catalog.add(cursor, written)


def _mergeable(listed: Sequence[Entry], now_ns: int) -> Iterator[list[Entry]]:
    """Small files of one folder: a dozen of about one size, or any two once the folder is idle."""
    folders: dict[tuple[int, PurePosixPath, str | None], list[Entry]] = defaultdict(list)
    for entry in listed:
        if entry.file.count < _BATCH[entry.file.holds] // 2:
            folders[entry.run_id, PurePosixPath(entry.file.path).parent, entry.file.replica].append(entry)
    for small in folders.values():
        idle = max(entry.file.stored_ns for entry in small) < now_ns - _IDLE_NS
        for merges in {0} if idle else {entry.file.merges for entry in small}:
            alike = [entry for entry in small if idle or entry.file.merges == merges]
            if len(alike) >= (2 if idle else _MERGED_AT):
                yield from (group for group in _in_groups(alike) if len(group) > 1)


def _in_groups(small: Sequence[Entry]) -> Iterator[list[Entry]]:
    group: list[Entry] = []
    for entry in small:
        group.append(entry)
        if sum(each.file.count for each in group) >= _BATCH[entry.file.holds]:
            yield group
            group = []
    yield group
