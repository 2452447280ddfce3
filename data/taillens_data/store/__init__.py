"""The store: runs of requests, steps and samples in one DuckDB file."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol, Self

from taillens_data import markers, runs
from taillens_data.archive import manifests, moves
from taillens_data.database import FILE_NAME, Database
from taillens_data.errors import InputError
from taillens_data.markers import Marker
from taillens_data.query import LATEST, Fetched, Query
from taillens_data.runs import LIVE_NAME, Run, RunKind, Traffic
from taillens_data.store import backup, baselines, derived, imports, live, reads
from taillens_data.store.imports import Batches, Imported
from taillens_data.store.spool import Uploads
from taillens_data.tables import Rows
from taillens_data.window import Window

_TRIAL_BYTES = 2**16


class StoreAccess(Protocol):
    """What a command can ask of the store, whether it holds the file or a server does."""

    @property
    def folder(self) -> Path: ...
    @property
    def closed(self) -> bool: ...
    @property
    def read_only(self) -> bool: ...
    def runs(self) -> list[Run]: ...
    def notes(self, run: Run, window: Window) -> Rows: ...
    def fetch(self, query: Query) -> Fetched: ...
    def copy_database(self) -> str: ...
    def import_rows(self, rows: Rows, run: str | None, suggestion: str) -> Imported: ...
    def upload_rows(self, upload: str, number: int, rows: Rows) -> None: ...
    def import_upload(self, upload: str, notes: Rows, run: str | None, suggestion: str) -> Imported: ...
    def rename_run(self, run: str, name: str) -> None: ...
    def delete_run(self, run: str) -> None: ...
    def pin_run(self, run: str, pinned: bool) -> None: ...
    def pin_window(self, run: str, window: Window, name: str) -> Run: ...
    def state_conditions(self, run: str, changes: Mapping[str, str | None]) -> None: ...
    def markers(self, run: str) -> list[Marker]: ...
    def mark(self, run: str | None, label: str, time_ns: int | None) -> Marker: ...
    def unmark(self, run: str, label: str) -> None: ...
    def close(self) -> None: ...


class Store:
    """Safe to share between threads. While it is open for writing, no other process can open the file.

    A shared archive's folder opens as a store too, for reading what its collectors have flushed.
    """

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        self._archive_alone = manifests.is_archive(folder) and not (folder / FILE_NAME).exists()
        if self._archive_alone and not read_only:
            raise InputError(
                f"{folder} is an archive, which only collectors write; choose another --data-dir."
            )
        self.folder, self.read_only = folder.absolute(), read_only
        self.database = Database(self.folder, read_only=read_only, in_memory=self._archive_alone)
        self.path = self.database.path
        self.peers = manifests.Peers(self.database)
        self.uploads = Uploads(self.folder)
        self.live_names = {LIVE_NAME}  # a server adds that of its own run
        if self._archive_alone:
            self.peers.sync(str(self.folder))

    @property
    def closed(self) -> bool:
        return self.database.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.uploads.expire(0)
        if not self._archive_alone:  # that is in memory: it holds no lock, and could not be reopened
            self.database.close()

    def runs(self) -> list[Run]:
        """The most recently written first."""
        with self.database.reading() as cursor:
            return runs.list_runs(cursor)

    def traffic(self, run: str) -> list[Traffic]:
        with self.database.reading() as cursor:
            return reads.list_traffic(cursor, runs.require_run(cursor, run))

    def read(self, run: str, window: Window) -> Rows:
        """The window's requests and their neighbours; diagnosis applies the window itself."""
        with self.database.reading() as cursor:
            found = runs.require_run(cursor, run)
            tables = {
                each.table.value: reads.fetch(cursor, each).table()
                for each in reads.window_queries(cursor, found, window)
            }
            return replace(reads.notes_of(cursor, found, window), **tables)

    def notes(self, run: Run, window: Window) -> Rows:
        with self.database.reading() as cursor:
            return reads.notes_of(cursor, run, window)

    def fetch(self, query: Query) -> Fetched:
        with self.database.reading() as cursor:
            return reads.fetch(cursor, query)

    def try_write(self) -> None:
        """Raises StoreWriteError unless a commit of an export's size reaches the disk."""
        # Two commits: in one they would cancel out.
        with self.database.writing() as cursor:
            cursor.execute("INSERT INTO notes VALUES (0, NULL, 0, ?, NULL)", [" " * _TRIAL_BYTES]).fetchall()
        with self.database.writing() as cursor:
            cursor.execute("DELETE FROM notes WHERE run_id = 0").fetchall()  # no run has that id

    def copy_database(self) -> str:
        """Returns the copy's folder, relative to the store's."""
        return backup.copy_database(self.database)

    def shared_archive(self) -> str | None:
        with self.database.reading() as cursor:
            return manifests.shared_root(cursor)

    def import_rows(self, rows: Rows, run: str | None = None, suggestion: str = "import") -> Imported:
        """Adds to the named run, making it if need be. With no name, a new run takes `suggestion`."""
        return self.import_batches(lambda: [rows], rows, run, suggestion)

    def import_batches(self, batches: Batches, notes: Rows, run: str | None, suggestion: str) -> Imported:
        """As `import_rows`, with one batch in memory at a time. All of them are stored, or none."""
        return imports.import_batches(self.database, batches, notes, run, suggestion, self.live_names)

    def upload_rows(self, upload: str, number: int, rows: Rows) -> None:
        """Keeps a batch, numbered from 0, for `import_upload`."""
        self.uploads.add(upload, number, rows)

    def import_upload(self, upload: str, notes: Rows, run: str | None, suggestion: str) -> Imported:
        spool, pieces = self.uploads.take(upload)
        with closing(spool):
            return self.import_batches(lambda: (read() for read in pieces), notes, run, suggestion)

    @contextmanager
    def live_commit(self, run: str) -> Iterator[live.LiveCommit]:
        with self.database.writing() as cursor:
            yield live.LiveCommit(cursor, run)

    def expire_pending(self, received_before_ns: int, keep_at_most: int) -> int:
        """Forgets spans whose root never came, oldest first. Returns how many still wait."""
        with self.database.writing() as cursor:
            return live.expire_pending(cursor, received_before_ns, keep_at_most)

    def rename_run(self, run: str, name: str) -> None:
        with self.database.writing() as cursor:
            if (found := runs.require_run(cursor, run)).kind is not RunKind.LIVE:
                self._require_not_live(name, "choose another")
            runs.check_name(name)
            if name != run:
                runs.require_unused(cursor, name)
            runs.update_run(cursor, found, name=name)

    def pin_run(self, run: str, pinned: bool = True) -> None:
        """A pinned run takes no more rows, and is neither deleted nor expired."""
        with self.database.writing() as cursor:
            if (found := runs.require_run(cursor, run)).kind is RunKind.LIVE and pinned:
                raise InputError(
                    f"Run {run!r} is live and would grow without end; pin a part of it: "
                    f"`taillens runs pin {run} --since 1h --as NAME`"
                )
            if pinned:
                self._require_not_live(run, "rename the run before you pin it")
            runs.update_run(cursor, found, pinned=pinned)

    def pin_window(self, run: str, window: Window, name: str) -> Run:
        """Copies a part of a run into a new, pinned run."""
        self._require_not_live(name, "choose another")
        return baselines.pin_copy(self.database, run, window, name)

    def _require_not_live(self, name: str, advice: str) -> None:
        """Live data would be mixed into that run or, if it is pinned, be refused for good."""
        if name in self.live_names:
            raise InputError(f"The name {name!r} is kept for the run that live data goes to; {advice}.")

    def state_conditions(self, run: str, changes: Mapping[str, str | None]) -> None:
        with self.database.writing() as cursor:
            runs.state_conditions(cursor, runs.require_run(cursor, run), changes)

    def markers(self, run: str) -> list[Marker]:
        """Oldest first."""
        with self.database.reading() as cursor:
            return markers.list_markers(cursor, runs.require_run(cursor, run))

    def mark(self, run: str | None, label: str, time_ns: int | None = None) -> Marker:
        """With no run, on the live run written last. With no time, now."""
        with self.database.writing() as cursor:
            return markers.add_marker(cursor, run, label, time_ns)

    def unmark(self, run: str, label: str) -> None:
        with self.database.writing() as cursor:
            markers.remove_markers(cursor, runs.require_run(cursor, run), label)

    def delete_run(self, run: str) -> None:
        with self.database.writing() as cursor:
            runs.delete_run(cursor, found := runs.require_run(cursor, run))
        derived.remove_expired(self.folder, self.runs())
        self.peers.forget()
        if self.shared_archive() is None:  # else a peer may be reading its files, and a sweep comes later
            moves.sweep(self.database, LATEST, f"run_id = {found.run_id}")
