"""A backup is a store of its own: a copy of the file as of one commit, with the archive's files beside it."""

import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import duckdb

from taillens_data import permissions
from taillens_data.archive import catalog, manifests, moves
from taillens_data.database import FILE_NAME, LOG_NAME, Database, first_line, is_damage
from taillens_data.errors import InputError, StoreWriteError
from taillens_data.query import texts

ARCHIVE = "archive"

COPIES, _DRAFT = "copies", "unfinished"
_ABANDONED_S = 86400


def copy_database(database: Database) -> str:
    """Writes go on meanwhile. The copy lies below the store's folder: a server writes nowhere else."""
    name = f"{COPIES}/{secrets.token_hex(8)}"
    folder, alias = database.path.parent / name, f"copy_{name[-16:]}"
    try:
        permissions.make_folder(folder)
        with database.cursor() as cursor:
            [(own,)] = cursor.sql("SELECT current_database()").fetchall()
            cursor.execute(f"ATTACH {texts([str(folder / FILE_NAME)])} AS {alias} (READ_WRITE)").fetchall()
            try:
                cursor.begin()
                cursor.execute(f'COPY FROM DATABASE "{own}" TO {alias}').fetchall()
                cursor.commit()
            except duckdb.Error:
                cursor.rollback()
                raise
            finally:
                cursor.execute(f"DETACH {alias}").fetchall()
    except (duckdb.Error, OSError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        advice = "it is damaged" if is_damage(error) else "make room there for a second copy of it"
        raise StoreWriteError(
            f"The store could not be copied within {database.path.parent} ({first_line(error)}); {advice}."
        ) from error
    return name


def export(home: Path, target: Path, copy: Callable[[], str]) -> None:
    """`copy` is `copy_database`, run by whoever holds the store."""
    _require_empty(target, "give a new or empty folder for the backup")
    remove_abandoned(home)
    folder = home / copy()
    try:
        _transfer(folder / FILE_NAME, home, target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def restore(backup: Path, home: Path) -> None:
    if not (backup / FILE_NAME).is_file():
        raise InputError(f"{backup} is not a whole backup; give a folder that `taillens export` wrote.")
    _require_empty(home, "restore into a new or empty --data-dir")
    _transfer(backup / FILE_NAME, backup, home)


def remove_abandoned(home: Path) -> None:
    """Deletes the copies that an interrupted export left behind."""
    for folder in (home / COPIES).glob("*"):
        if folder.stat().st_mtime < time.time() - _ABANDONED_S:
            shutil.rmtree(folder, ignore_errors=True)


def _require_empty(folder: Path, advice: str) -> None:
    if _is_unfinished(folder):
        _remove_unfinished(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty; {advice}.")


def _is_unfinished(folder: Path) -> bool:
    """It holds what a killed export or restore leaves, and nothing else."""
    if not (folder / _DRAFT).is_dir():
        return False
    names, drafts = ([each.name for each in place.iterdir()] for place in (folder, folder / _DRAFT))
    expected = {_DRAFT, ARCHIVE, LOG_NAME} if FILE_NAME in drafts else {_DRAFT}
    return set(names) <= expected and all(name.lstrip(".").startswith(FILE_NAME) for name in drafts)


def _remove_unfinished(folder: Path) -> None:
    """The draft goes last, since it is what marks the rest as ours."""
    if not (folder / FILE_NAME).exists():
        shutil.rmtree(folder / ARCHIVE, ignore_errors=True)
        with suppress(OSError):
            (folder / LOG_NAME).unlink()
    shutil.rmtree(folder / _DRAFT, ignore_errors=True)


def _transfer(file: Path, home: Path, target: Path) -> None:
    """The DuckDB file is moved in last, so a folder without it is an unfinished copy."""
    draft = target / _DRAFT
    try:
        for each in (file, file.with_name(LOG_NAME)):
            if each.exists():
                moves.copy_file(each, draft / each.name)
        with closing(Database(draft)) as database, database.writing() as cursor:
            manifests.drop_peers(cursor)
            cursor.execute("DELETE FROM files WHERE retired_ns IS NOT NULL").fetchall()
            for entry in catalog.entries(cursor, "true"):
                if entry.location(home).stat().st_size != entry.file.bytes:
                    raise InputError(f"{entry.location(home)} is damaged; restore it from another backup.")
                moves.copy_file(entry.location(home), target / ARCHIVE / entry.file.path)
                permissions.make_folder(target / ARCHIVE / manifests.FOLDER)
            cursor.execute("UPDATE files SET root = ?", [ARCHIVE]).fetchall()
        for each in sorted(draft.iterdir(), reverse=True):  # its log first, if it has one
            each.replace(target / each.name)
    except OSError as error:
        raise InputError(
            f"The store could not be copied to {target} ({first_line(error)}); mend that and try again."
        ) from error
    finally:
        _remove_unfinished(target)
