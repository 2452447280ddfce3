"""Results that can be computed again, as files in a folder beside the store. Any may be deleted at any time.

They are not in DuckDB, so keeping one never holds up a commit, and a command that only reads can keep them.
"""

import os
import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taillens_data import permissions
from taillens_data.database import FILE_NAME
from taillens_data.runs import Run

FOLDER = "derived"
MAX_BYTES = 2 * 2**30
MIN_FREE_BYTES = 2**30  # of the disk, which the store's own rows need more

# A file starts with a table that has, for each of its sections, the length and the CRC-32.
_SECTIONS, _ENTRY = 3, np.dtype("<u8")
_TABLE_BYTES = _SECTIONS * 2 * _ENTRY.itemsize


@dataclass(frozen=True)
class Derived:
    """Those of one run. A name starts with the earliest arrival that its file speaks of, and then `_`."""

    home: Path  # the store's folder
    run: Run

    @property
    def folder(self) -> Path:
        return self.home / FOLDER / f"{self.run.run_id}-{self.run.created_ns}"

    def names(self) -> list[str]:
        try:
            return os.listdir(self.folder)  # noqa: PTH208 (there can be thousands)
        except OSError:
            return []

    def read(self, name: str, section: int) -> bytes | None:
        """None if it is gone or damaged."""
        try:
            with (self.folder / name).open("rb") as file:
                lengths, sums = np.frombuffer(file.read(_TABLE_BYTES), _ENTRY).reshape(2, _SECTIONS).tolist()
                if _TABLE_BYTES + sum(lengths) != os.fstat(file.fileno()).st_size:
                    return None
                file.seek(_TABLE_BYTES + sum(lengths[:section]))
                data = file.read(lengths[section])
        except (OSError, ValueError):
            return None
        return data if zlib.crc32(data) == sums[section] else None

    def write(self, name: str, *sections: bytes) -> None:
        """If it cannot be written, the result is only computed again next time."""
        parts = [*sections, *[b""] * (_SECTIONS - len(sections))]
        table = np.array([list(map(len, parts)), list(map(zlib.crc32, parts))], _ENTRY)
        with suppress(OSError):
            # A shared archive opens as a store too, but only collectors write there.
            if (self.home / FILE_NAME).exists() and shutil.disk_usage(self.home).free > MIN_FREE_BYTES:
                permissions.make_folder(self.folder)
                permissions.replace_file(self.folder / name, table.tobytes(), *parts)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()

    def remove_all(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def remove_expired(home: Path, runs: Sequence[Run]) -> None:
    """The files of deleted runs, and those that speak of a request that has expired."""
    known = [Derived(home, run) for run in runs]
    for folder in set((home / FOLDER).glob("*")) - {each.folder for each in known}:
        shutil.rmtree(folder, ignore_errors=True)
    for each in known:
        first_ns = (each.run.first_ns or 0) if each.run.requests else np.inf
        for name in each.names():
            if (since := name.partition("_")[0]).isdecimal() and int(since) < first_ns:
                each.remove(name)


def trim(home: Path, max_bytes: int | None = None) -> None:
    """The files that were written first go, until the rest fit the limit and leave the disk its room."""
    files = []
    for path in (home / FOLDER).glob("*/*"):
        with suppress(OSError):
            files.append(((found := path.stat()).st_mtime_ns, found.st_size, path))
    size = sum(each for _, each, _ in files)
    limit = min(MAX_BYTES, max_bytes or MAX_BYTES, size + shutil.disk_usage(home).free - MIN_FREE_BYTES)
    for _, each, path in sorted(files):
        if size > limit:
            size -= each
            with suppress(OSError):
                path.unlink()
