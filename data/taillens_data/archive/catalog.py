"""The store's list of the archive's files. Only listed files are read."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import pyarrow as pa

from taillens_data.database import Cursor
from taillens_data.query import IS_REQUEST, Query, Table, texts


@dataclass(frozen=True)
class File:
    """One table's rows of one replica and one day."""

    path: str  # below the archive's folder
    holds: Table
    replica: str | None
    merges: int  # how often its rows were merged into a larger file
    count: int
    bytes: int
    stored_ns: int  # when its newest row was stored
    first_ns: int | None  # of the table's clock; None for rows without a time
    last_ns: int | None
    finish_ns: int | None  # as `last_ns`, but when the last request ended
    longest_ns: int
    traffic: str  # JSON: for each model its name, its requests and its last arrival


@dataclass(frozen=True)
class Entry:
    run_id: int
    peer: str | None  # the collector that wrote it, if that is another
    root: str  # the archive's folder, which may be relative to the store's
    file: File

    def location(self, home: Path) -> Path:
        return home / self.root / self.file.path


OWN = "peer IS NULL AND retired_ns IS NULL"

_NAMES = [each.name for each in fields(File)]


def entries(cursor: Cursor, where: str) -> list[Entry]:
    query = f"SELECT run_id, peer, root, {', '.join(_NAMES)} FROM files WHERE {where} ORDER BY first_ns, path"
    return [
        Entry(run_id, peer, root, File(path, Table(holds), *rest))
        for run_id, peer, root, path, holds, *rest in cursor.sql(query).fetchall()
    ]


def matching(cursor: Cursor, query: Query) -> list[Entry]:
    """The files that may hold rows of the query. A peer's count as they were listed at its snapshot."""
    timed = f"first_ns <= {query.until_ns} AND last_ns >= {query.since_ns} AND finish_ns >= {query.finish_ns}"
    then = f"listed_ns <= {query.as_of_ns} AND coalesce(retired_ns > {query.as_of_ns}, true)"
    owned = "true" if query.replicas is None else f"replica IN ({texts(query.replicas)})"
    return entries(
        cursor,
        f"""run_id = {query.run_id} AND holds = '{query.table}' AND ({OWN} OR peer IS NOT NULL AND {then})
            AND ({timed} OR {query.untimed} AND first_ns IS NULL) AND {owned}""",
    )


def locations(cursor: Cursor, found: Iterable[Entry]) -> tuple[str, ...]:
    if not (every := list(found)):
        return ()
    query = "SELECT path FROM duckdb_databases() WHERE database_name = current_database()"
    [(path,)] = cursor.sql(query).fetchall()
    home = Path(path or ".").resolve().parent
    return tuple(str(entry.location(home)) for entry in every)


def add(cursor: Cursor, added: Sequence[Entry], *, listed_ns: int = 0, retired_ns: int | None = None) -> None:
    if not added:
        return
    rows = [(entry.run_id, entry.peer, entry.root, *astuple(entry.file)) for entry in added]
    cursor.register(
        "added",
        pa.table(dict(zip(["run_id", "peer", "root", *_NAMES], zip(*rows, strict=True), strict=True))),
    )
    cursor.execute(
        "INSERT INTO files BY NAME SELECT *, ? AS listed_ns, ?::BIGINT AS retired_ns FROM added",
        [listed_ns, retired_ns],
    ).fetchall()
    cursor.unregister("added")
    if retired_ns is None:
        for run_id in {entry.run_id for entry in added}:
            finish = max((e.file.finish_ns or 0 for e in added if e.run_id == run_id), default=0)
            query = "UPDATE runs SET archived_ns = greatest(archived_ns, ?::BIGINT) WHERE run_id = ?"
            cursor.execute(query, [finish, run_id]).fetchall()


def retire(cursor: Cursor, retired: Iterable[Entry], time_ns: int | None = None) -> None:
    """Takes files off the list. They are deleted later, when no reader can still be using them."""
    cursor.execute(
        "UPDATE files SET retired_ns = ? WHERE retired_ns IS NULL AND path IN (SELECT unnest(?::TEXT[]))",
        [time_ns or time.time_ns(), [entry.file.path for entry in retired]],
    ).fetchall()


def forget(cursor: Cursor, forgotten: Iterable[Entry]) -> None:
    cursor.execute(
        "DELETE FROM files WHERE retired_ns IS NOT NULL AND path IN (SELECT unnest(?::TEXT[]))",
        [[entry.file.path for entry in forgotten]],
    ).fetchall()


def recount(cursor: Cursor, run_id: int) -> None:
    """Recomputes a run's counts and time range, after rows were added or removed in bulk."""
    listed = "files WHERE run_id = $run AND retired_ns IS NULL"
    stored = dict.fromkeys(Table, "true") | {Table.REQUESTS: IS_REQUEST}
    archived = dict.fromkeys(Table, "count") | {Table.REQUESTS: "list_sum((traffic->'$[*].count')::BIGINT[])"}
    counts = (
        f"""{table} = (SELECT count(*) FROM {table} WHERE run_id = $run AND {stored[table]})
                    + (SELECT coalesce(sum({archived[table]}), 0) FROM {listed} AND holds = '{table}')"""
        for table in Table
    )
    cursor.execute(
        f"""UPDATE runs SET revision = revision + 1, {", ".join(counts)},
                first_ns = edges.low, last_ns = edges.high, longest_ns = coalesce(edges.longest, 0)
            FROM (SELECT min(low) AS low, max(high) AS high, max(longest) AS longest FROM (
                SELECT min(arrival_ns) AS low, max(arrival_ns) AS high, max(e2e_ns) AS longest
                FROM requests WHERE run_id = $run
                UNION ALL SELECT first_ns, last_ns, longest_ns FROM {listed} AND holds = 'requests')) edges
            WHERE run_id = $run""",
        {"run": run_id},
    ).fetchall()
