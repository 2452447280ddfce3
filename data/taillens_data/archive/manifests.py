"""Collectors that share one archive. Each lists its own files in a manifest, and reads the others'."""

import logging
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec

from taillens_data import permissions
from taillens_data.archive import catalog, files
from taillens_data.archive.catalog import OWN, Entry, File
from taillens_data.conditions import merged_conditions
from taillens_data.database import Cursor, Database
from taillens_data.errors import ArchiveError, InputError
from taillens_data.query import texts
from taillens_data.runs import Run, RunKind, create_run, find_run, free_name, list_runs, update_run

FOLDER = "manifests"

_FORMAT = 1
_NOTES_APART_NS = 60 * 10**9
_MAX_NOTES = 10_000

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SharedRun:
    """Live runs of one name are one run, whichever collectors fill it."""

    name: str
    conditions: Mapping[str, str]
    files: list[File]
    notes: list[tuple[int | None, int, str | None]]
    markers: list[tuple[int, str]]


@dataclass(frozen=True)
class Manifest:
    format: int
    collector: str
    host: str
    edition: int
    written_ns: int
    keep_ns: int  # a collector that is gone has its files deleted this long after its last manifest
    evaluates_alerts: bool
    runs: list[SharedRun]


def is_archive(folder: Path) -> bool:
    return (folder / FOLDER).is_dir()


def shared_root(cursor: Cursor) -> str | None:
    """The archive that this store last shared."""
    [(root,)] = cursor.sql("SELECT shared FROM collector").fetchall()
    return None if root is None else str(root)


def check_current(database: Database, root: str) -> None:
    """An older copy of a collector's store would unlist the files written since, and flush rows again."""
    with database.reading() as cursor:
        [(name, edition)] = cursor.sql("SELECT name, edition FROM collector").fetchall()
    path = database.path.parent / root / FOLDER / f"{name}.json"
    with files.using(path.parents[1]):
        if path.exists() and (theirs := _read(path)).edition > edition:
            raise InputError(
                f"{database.path} is an older copy of the store of the collector on {theirs.host}; "
                "start with an empty --data-dir, and the archive gives back what that one flushed."
            )


def publish(database: Database, root: str, keep_ns: int, evaluates_alerts: bool) -> None:
    check_current(database, root)
    _share_earlier_files(database, root)
    with database.writing() as cursor:
        query = "UPDATE collector SET edition = edition + 1, shared = ? RETURNING name, edition"
        [(name, edition)] = cursor.execute(query, [root]).fetchall()
    with database.reading() as cursor:
        runs = [_shared(cursor, run, root) for run in list_runs(cursor) if run.kind is RunKind.LIVE]
    manifest = Manifest(
        _FORMAT, name, socket.gethostname(), edition, time.time_ns(), keep_ns, evaluates_alerts, runs
    )
    folder = database.path.parent / root
    with files.using(folder):
        path = folder / FOLDER / f"{name}.json"
        permissions.replace_file(path, msgspec.json.encode(manifest), group=True, durable=True)


def publish_again(database: Database) -> None:
    """With the settings of the last time, for a command that changed a stopped collector's files."""
    with database.reading() as cursor:
        [(name, root)] = cursor.sql("SELECT name, shared FROM collector").fetchall()
    if root is not None and (path := database.path.parent / root / FOLDER / f"{name}.json").exists():
        last = _read(path)
        publish(database, root, last.keep_ns, last.evaluates_alerts)


def _share_earlier_files(database: Database, root: str) -> None:
    """What a collector wrote before it first published is its owner's alone."""
    with database.reading() as cursor:
        if shared_root(cursor) == root:
            return
        paths = [Path(entry.file.path) for entry in catalog.entries(cursor, catalog.OWN)]
    for path in {each for file in (Path(FOLDER), *paths) for each in (file, *file.parents)}:
        permissions.share_with_group(database.path.parent / root / path)


class Peers:
    """Keeps the store's list of files in step with the other collectors' manifests."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._seen: dict[Path, tuple[object, Manifest]] = {}

    def forget(self) -> None:
        self._seen = {}

    def sync(self, root: str) -> list[Manifest]:
        """An unreadable manifest does not stop the others from being applied. Its error is raised last."""
        folder = self._database.path.parent / root
        with self._database.reading() as cursor:
            [(own,)] = cursor.sql("SELECT name FROM collector").fetchall()
            known = {peer for (peer,) in cursor.sql(_KNOWN_PEERS).fetchall()}
        with files.using(folder):
            paths = [
                path for path in (folder / FOLDER).iterdir() if path.suffix == ".json" and path.stem != own
            ]
        failures = []
        for path in sorted(paths):
            try:
                with files.using(folder):
                    self._refresh(path, root)
            except ArchiveError as error:
                failures.append(error)
        for gone in known - {path.stem for path in paths}:
            with self._database.writing() as cursor:
                _apply(cursor, gone, [], root)
        self._seen = {path: self._seen[path] for path in paths if path in self._seen}
        if failures:
            raise failures[0]
        return [manifest for _, manifest in self._seen.values()]

    def _refresh(self, path: Path, root: str) -> None:
        status = path.stat()
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        before = self._seen.get(path)
        if before is None or before[0] != stamp:
            manifest = _read(path)
            if before is None or before[1].runs != manifest.runs:
                with self._database.writing() as cursor:
                    _apply(cursor, path.stem, manifest.runs, root)
            self._seen[path] = stamp, manifest


def remove_expired_peers(folder: Path, peers: list[Manifest], now_ns: int) -> None:
    """Deletes the manifest and files of a collector that has written nothing for its retention time."""
    for manifest in peers:
        if manifest.written_ns + manifest.keep_ns < now_ns:
            with files.using(folder), suppress(FileNotFoundError):  # another collector was first
                (folder / FOLDER / f"{manifest.collector}.json").unlink()
                for path in list(folder.glob("*/day=*/replica=*/*.parquet")):
                    if path.name.startswith(f"{manifest.collector}-"):
                        files.remove(path)
                _log.warning(
                    "Deleted the files of the collector on %r, which has been gone for its archive.days.",
                    manifest.host,
                )


def drop_peers(cursor: Cursor) -> None:
    """Removes the peers' files, notes and markers from the store's lists."""
    for (peer,) in cursor.sql(_KNOWN_PEERS).fetchall():
        _apply(cursor, peer, [], "")
    cursor.execute("UPDATE collector SET shared = NULL").fetchall()


_KNOWN_PEERS = """SELECT DISTINCT peer FROM (SELECT peer FROM files WHERE retired_ns IS NULL
                  UNION SELECT peer FROM notes UNION SELECT peer FROM markers) WHERE peer IS NOT NULL"""


def _shared(cursor: Cursor, run: Run, root: str) -> SharedRun:
    listed = catalog.entries(cursor, f"run_id = {run.run_id} AND {OWN} AND root = {texts([root])}")
    own = f"WHERE run_id = {run.run_id} AND peer IS NULL"
    notes = cursor.sql(
        f"""SELECT max(time_ns), sum(skipped)::BIGINT, warning FROM notes {own}
            GROUP BY time_ns // {_NOTES_APART_NS}, warning ORDER BY 1 DESC, 3 LIMIT {_MAX_NOTES}"""
    ).fetchall()
    markers = cursor.sql(f"SELECT time_ns, label FROM markers {own} ORDER BY ALL").fetchall()
    return SharedRun(run.name, run.known_conditions, [entry.file for entry in listed], notes, markers)


def _read(path: Path) -> Manifest:
    try:
        manifest = msgspec.json.decode(path.read_bytes(), type=Manifest)
        if manifest.format != _FORMAT:
            raise ValueError(f"its format is {manifest.format}, not {_FORMAT}")
        if manifest.collector != path.stem:
            raise ValueError("it is a copy of another collector's")
        paths = (PurePosixPath(file.path) for run in manifest.runs for file in run.files)
        if any(each.is_absolute() or ".." in each.parts for each in paths):
            raise ValueError("it lists a file outside the archive")
    except (msgspec.DecodeError, ValueError) as error:
        raise ArchiveError(
            f"The manifest {path} cannot be used ({error}); run one taillens version on every collector, "
            "or remove the file."
        ) from error
    return manifest


def _apply(cursor: Cursor, peer: str, shared: list[SharedRun], root: str) -> None:
    """Updates the store's files, notes and markers of one peer to match its manifest."""
    theirs = f"peer = {texts([peer])}"
    cursor.execute(f"UPDATE files SET root = ? WHERE {theirs} AND root <> ?", [root, root]).fetchall()
    had = {entry.file.path: entry for entry in catalog.entries(cursor, f"{theirs} AND retired_ns IS NULL")}
    for table in ("notes", "markers"):
        cursor.execute(f"DELETE FROM {table} WHERE {theirs}").fetchall()
    added = [
        entry
        for each in shared
        for entry in _apply_run(cursor, peer, each, root)
        if entry.file.path not in had
    ]
    listed = {file.path for each in shared for file in each.files}
    retired = [entry for path, entry in had.items() if path not in listed]
    for run in list_runs(cursor):
        new, old = ([entry for entry in some if entry.run_id == run.run_id] for some in (added, retired))
        if new or old:
            stamp_ns = run.next_stamp_ns
            catalog.add(cursor, new, listed_ns=stamp_ns)
            catalog.retire(cursor, old, stamp_ns)
            update_run(cursor, run, updated_ns=stamp_ns)
            catalog.recount(cursor, run.run_id)


def _apply_run(cursor: Cursor, peer: str, shared: SharedRun, root: str) -> Iterator[Entry]:
    if not (shared.files or shared.markers):
        return
    run = find_run(cursor, shared.name)
    if run is None or run.kind is not RunKind.LIVE:  # if an import has that name, use another
        name = free_name(
            shared.name, {each.name for each in list_runs(cursor) if each.kind is not RunKind.LIVE}
        )
        run = find_run(cursor, name) or create_run(cursor, name, RunKind.LIVE)
    if (conditions := merged_conditions(shared.conditions, run.conditions)) != run.conditions:
        update_run(cursor, run, revised=True, conditions=conditions)
    for table, rows, kinds in (
        ("notes", shared.notes, ("BIGINT", "BIGINT", "TEXT")),
        ("markers", shared.markers, ("BIGINT", "TEXT")),
    ):
        if rows:
            columns = ", ".join(f"unnest(?::{kind}[])" for kind in kinds)
            values = [run.run_id, *map(list, zip(*rows, strict=True)), peer]
            cursor.execute(f"INSERT INTO {table} SELECT ?, {columns}, ?", values).fetchall()
    yield from (Entry(run.run_id, peer, root, file) for file in shared.files)
