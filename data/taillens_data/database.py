"""The DuckDB file: opening it, snapshots for readers, and one write transaction at a time."""

import functools
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import duckdb

from taillens_data import permissions, schema
from taillens_data.errors import InputError, StoreBusyError, StoreWriteError

FILE_NAME = "taillens.duckdb"
LOG_NAME = f"{FILE_NAME}.wal"

Cursor = duckdb.DuckDBPyConnection

# About one row group of requests. Each checkpoint starts a group, and later ones rewrite the small groups.
_CHECKPOINT_BYTES = 32 * 2**20
# DuckDB would otherwise download extensions on demand.
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "512MiB",  # it would cache the file in up to 80% of the machine's memory
    "checkpoint_threshold": f"{_CHECKPOINT_BYTES}B",
    "write_buffer_row_group_count": 1,  # so that a large import goes to disk as it comes
}
_READER_SETTINGS = _SETTINGS | {"memory_limit": "128MiB"}
_EMPTY_CACHE = "16MiB"  # DuckDB frees cached blocks only when it is over its limit
_DISK_FAILURES = (
    duckdb.IOException,
    duckdb.FatalException,
    duckdb.TransactionException,
    duckdb.OutOfMemoryException,
    duckdb.ConnectionException,
)
# What DuckDB raises on reading bytes that it did not write.
_READ_FAILURES = (
    duckdb.IOException,
    duckdb.SerializationException,
    duckdb.InternalException,
    duckdb.FatalException,
)
_RESTORE = "restore it from a backup or choose another --data-dir."
_LOG_BYTES = 2 * _CHECKPOINT_BYTES  # the room that the write-ahead log needs


class Database:
    def __init__(
        self,
        folder: Path,
        *,
        read_only: bool = False,
        in_memory: bool = False,
        migrations: Sequence[str] = schema.MIGRATIONS,
    ) -> None:
        self.path = folder / FILE_NAME
        self._migrations = migrations
        self._write_lock = threading.Lock()
        self._long_write_lock = threading.Lock()
        self._reopen_lock = threading.Lock()
        self._broken = False
        self.closed = False
        if in_memory:
            self._connection = scratch_database()
            schema.migrate(self._connection, self.path, migrations, version("taillens"))
        else:
            self._connection = self._open_for_reading() if read_only else self._open_for_writing()

    def close(self) -> None:
        with self._write_lock:
            self.closed = True
            self._connection.close()

    def checkpoint(self) -> None:
        """Frees the blocks of deleted rows for new ones. Does nothing while a reader still sees them."""
        with (
            self._write_lock,
            self._write_errors(),
            self.cursor() as cursor,
            suppress(duckdb.TransactionException),
        ):
            cursor.execute("CHECKPOINT").fetchall()

    def drop_cache(self) -> None:
        """Frees the cached blocks. Not beside other threads' queries, which could run out of memory."""
        with self.cursor() as cursor:
            for limit in (_EMPTY_CACHE, _SETTINGS["memory_limit"]):
                with suppress(duckdb.OutOfMemoryException):  # more is in use, and the limit stays as it was
                    cursor.execute(f"SET memory_limit = '{limit}'").fetchall()

    def used_bytes(self) -> int:
        """The file seldom shrinks, so this counts its blocks that are in use."""
        with self.reading() as cursor:
            [(used,)] = cursor.sql(
                "SELECT used_blocks * block_size FROM pragma_database_size() "
                "WHERE database_name = current_database()"
            ).fetchall()
        return int(used)

    def has_room(self, reserve_bytes: int) -> bool:
        """Whether that much is free. Freed blocks within the file count, as long as the log can grow."""
        free = shutil.disk_usage(self.path.parent).free
        if free >= reserve_bytes or free < _LOG_BYTES:
            return free >= reserve_bytes
        return free + self.path.stat().st_size - self.used_bytes() >= reserve_bytes

    @contextmanager
    def reading(self) -> Iterator[Cursor]:
        """A cursor whose queries all see the same commit."""
        with self._read_errors(), self.cursor() as cursor:
            cursor.begin()
            yield cursor

    @contextmanager
    def writing(self) -> Iterator[Cursor]:
        """A cursor whose work is on disk when the block ends, or is undone whole."""
        with self._write_lock, self._write_errors(), self.cursor() as cursor:
            cursor.begin()
            yield cursor
            cursor.commit()

    @contextmanager
    def long_writing(self) -> Iterator[tuple[Cursor, Callable[[], object]]]:
        """As `writing`, but other writers go on until the function is called, which must be before the end.

        Until then, add only rows that no other writer could add too.
        """
        with self._long_write_lock, ExitStack() as held:
            lock_writers = functools.cache(lambda: held.enter_context(self._write_lock))
            with self._write_errors(), self.cursor() as cursor:
                cursor.begin()
                yield cursor, lock_writers
                cursor.commit()

    def cursor(self) -> Cursor:
        """Outside any transaction."""
        with self._reopen_lock:
            if self._broken:  # a failed checkpoint invalidates DuckDB until it is reopened
                with suppress(duckdb.Error):
                    self._connection.close()
                self._connection = duckdb.connect(self.path, config=_SETTINGS)
                self._broken = False
            return self._connection.cursor()

    @contextmanager
    def _read_errors(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            if not (isinstance(error, _READ_FAILURES) or is_damage(error)):
                raise
            raise InputError(f"{self.path} cannot be read ({first_line(error)}); {_RESTORE}") from error

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            if not (isinstance(error, _DISK_FAILURES) or is_damage(error)):
                raise
            self._broken = self._broken or not self._is_usable()
            advice = _RESTORE if is_damage(error) else "check the free disk space and memory."
            raise StoreWriteError(
                f"{self.path} could not be written ({first_line(error)}); {advice}"
            ) from error
        finally:
            self._keep_private()

    def _keep_private(self) -> None:
        """DuckDB makes the log anew after each checkpoint."""
        for path in (self.path, self.path.with_name(LOG_NAME)):
            permissions.keep_private(path)

    def _is_usable(self) -> bool:
        try:
            with self._connection.cursor() as cursor:
                cursor.execute("SELECT count(*) FROM schema_version").fetchall()
        except duckdb.Error:
            return False
        return True

    def _open_for_reading(self) -> Cursor:
        with ExitStack() as stack, self._read_errors():
            connection = stack.enter_context(self._connect(read_only=True))
            stored = schema.stored_version(connection, self.path, len(self._migrations))
            if schema.ONLY_FOR_WRITERS.issuperset(self._migrations[stored:]):
                stack.pop_all()
                return connection
        return self._open_for_writing()

    def _open_for_writing(self) -> Cursor:
        try:
            permissions.make_folder(self.path.parent)
        except OSError as error:
            raise InputError(
                f"{self.path.parent} cannot hold the store ({error.strerror}); choose another --data-dir."
            ) from error
        with ExitStack() as stack, self._read_errors():
            connection = stack.enter_context(self._connect(read_only=False))
            schema.migrate(connection, self.path, self._migrations, version("taillens"))
            stack.pop_all()
        self._keep_private()
        return connection

    def _connect(self, *, read_only: bool) -> Cursor:
        try:
            settings = _READER_SETTINGS if read_only else _SETTINGS
            return duckdb.connect(self.path, read_only=read_only, config=settings)
        except duckdb.Error as error:
            if isinstance(error, duckdb.ConnectionException) or _is_lock_conflict(error):
                raise StoreBusyError(
                    f"{self.path} is held by another process; stop that one or choose another --data-dir."
                ) from error
            raise InputError(f"{self.path} cannot be opened ({first_line(error)}); {_RESTORE}") from error


def scratch_database() -> Cursor:
    return duckdb.connect(
        config=_SETTINGS | {"memory_limit": "2GiB", "enable_external_file_cache": False, "temp_directory": ""}
    )


def _is_lock_conflict(error: duckdb.Error) -> bool:
    return any(sign in str(error) for sign in ("set lock on file", "used by another process"))


def is_damage(error: Exception) -> bool:
    return any(sign in str(error).lower() for sign in ("corrupt", "could not read enough bytes"))


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
