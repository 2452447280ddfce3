"""Rows that wait in a temporary file until all of an import has been read."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir

import pyarrow as pa

from taillens_data.errors import InputError, StoreWriteError
from taillens_data.tables import Rows

Piece = Callable[[], Rows]  # reads some rows, as often as it is called

_IN_MEMORY_BYTES = 8 * 2**20
_ABANDONED_S = 600


class Spool:
    """The file has no name, so nothing is left of it however the process ends."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = None if folder is None else str(folder)
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=self._folder)  # noqa: SIM115 (see `close`)

    def hold(self, rows: Rows) -> Piece:
        """Only the requests, steps and samples are kept."""
        try:
            start = self._file.seek(0, os.SEEK_END)
            for table in (rows.requests, rows.steps, rows.samples):
                with pa.ipc.new_stream(self._file, table.schema) as writer:
                    writer.write_table(table)
            self._file.flush()
        except OSError as error:
            where = self._folder or f"{gettempdir()} (TMPDIR)"
            raise StoreWriteError(f"{where} cannot hold the import ({error.strerror}); make room.") from error

        def read() -> Rows:
            self._file.seek(start)
            return Rows(*(pa.ipc.open_stream(self._file).read_all() for _ in range(3)))

        return read

    def close(self) -> None:
        self._file.close()


class Uploads:
    """The imports that commands are sending to a server, a batch at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._open: dict[str, tuple[Spool, list[Piece], float]] = {}

    def add(self, upload: str, number: int, rows: Rows) -> None:
        spool, pieces = self.take(upload) if number else (Spool(self._folder), [])
        try:
            pieces.append(spool.hold(rows))
        except BaseException:
            spool.close()
            raise
        with self._lock:
            self._open[upload] = spool, pieces, time.monotonic()

    def take(self, upload: str) -> tuple[Spool, list[Piece]]:
        with self._lock:
            if upload not in self._open:
                raise InputError(
                    "The server restarted during the import, and stored none of it; import again."
                )
            return self._open.pop(upload)[:2]

    def expire(self, idle_s: float = _ABANDONED_S) -> None:
        """Forgets those whose command has sent nothing for so long."""
        with self._lock:
            for upload, (spool, _, added) in list(self._open.items()):
                if time.monotonic() - added >= idle_s:
                    spool.close()
                    del self._open[upload]
