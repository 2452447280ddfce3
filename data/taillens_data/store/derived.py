"""The ledger's partitions, as folders beside the store. Any may be deleted: it is then made again.

They are not in DuckDB, so keeping one never holds up a commit, and a command that only reads can keep them.
"""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from taillens_data import permissions
from taillens_data.database import FILE_NAME
from taillens_data.errors import TaillensError
from taillens_data.runs import Run

FOLDER = "derived"
MAX_BYTES = 4 * 2**30  # this holds the ledger of ten million requests
MIN_FREE_BYTES = 2**30  # this much of the disk is left for the store's own rows

_REPLACED_S = 120  # after this long, no page is still reading a partition that has a newer version
_IN_USE_S = 900  # this is longer than the largest diagnosis takes


class Name(NamedTuple):
    first_ns: int  # the earliest arrival that it can answer for
    until_ns: int
    kind: str  # a partition replaces those of its kind that it overlaps
    version: str

    def __str__(self) -> str:
        return "_".join(map(str, self))

    @classmethod
    def of(cls, path: Path) -> "Name | None":
        with suppress(ValueError):
            first_ns, until_ns, kind, version = path.name.split("_")
            return cls(int(first_ns), int(until_ns), kind, version)
        return None


def folder_of(home: Path, run: Run) -> Path | None:
    """A shared archive opens as a store too, but only collectors write there."""
    return home / FOLDER / f"{run.run_id}-{run.created_ns}" if (home / FILE_NAME).exists() else None


def use(folder: Path, name: Name) -> Path:
    with suppress(OSError):
        os.utime(folder / str(name))
    return folder / str(name)


def add(folder: Path | None, scratch: Path, name: Name, write: Callable[[Path], None]) -> Path:
    """Has `write` fill a partition's folder: in the run's `folder` if it can, and else in `scratch`."""
    with suppress(OSError):
        if folder and shutil.disk_usage(folder.parents[1]).free > MIN_FREE_BYTES:
            path = _add(folder, name, write)
            _remove_replaced(folder, name)
            trim(folder.parents[1])
            return path
    try:
        return _add(scratch, name, write)
    except OSError as error:
        raise TaillensError(
            f"The ledger could not be written to {scratch} ({error.strerror}); make room, or set TMPDIR."
        ) from error


def remove_expired(home: Path, runs: Sequence[Run]) -> None:
    """Removes the partitions of deleted runs, and those that hold a request that has expired."""
    known = {folder_of(home, run): run for run in runs}
    for folder in (home / FOLDER).glob("*"):
        if not ((run := known.get(folder)) and run.requests):
            _remove(folder)
            continue
        for path in folder.glob("*"):
            name = Name.of(path)
            if name.first_ns < (run.first_ns or 0) if name else not _used_within(path, _IN_USE_S):
                _remove(path)


def trim(home: Path, max_bytes: int | None = None) -> None:
    """Removes the least recently used partitions, until the rest fit the limit and the free disk space."""
    found = []
    for path in (home / FOLDER).glob("*/*"):
        with suppress(OSError):
            found.append(
                (path.stat().st_mtime, sum(each.stat().st_size for each in (path, *path.glob("*"))), path)
            )
    size = sum(each for _, each, _ in found)
    room = size + shutil.disk_usage(home).free - MIN_FREE_BYTES
    for _, each, path in sorted(found):
        if size > room or (
            size > min(MAX_BYTES, max_bytes or MAX_BYTES) and not _used_within(path, _IN_USE_S)
        ):
            size -= each
            _remove(path)


def _add(folder: Path, name: Name, write: Callable[[Path], None]) -> Path:
    """A reader sees all of a partition or none of it."""
    path, draft = folder / str(name), folder / f"{os.urandom(8).hex()}.draft"
    permissions.make_folder(draft)
    try:
        write(draft)
        with suppress(OSError):  # another thread or process was quicker
            draft.rename(path)
    finally:
        _remove(draft)
    return path


def _remove_replaced(folder: Path, new: Name) -> None:
    for path in folder.glob("*"):
        old = Name.of(path)
        overlaps = (
            old and old.kind == new.kind and old.first_ns < new.until_ns and new.first_ns < old.until_ns
        )
        if overlaps and not _used_within(path, _REPLACED_S):
            _remove(path)


def _used_within(path: Path, seconds: float) -> bool:
    with suppress(OSError):
        return path.stat().st_mtime > time.time() - seconds
    return False


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
