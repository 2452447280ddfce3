"""Stored files can be read by their owner and, in a fleet's archive, by their group, whatever the umask.

A folder that exists already is left as it is, since it may hold other things.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

FILE_MODE, FOLDER_MODE = 0o600, 0o700


def make_folder(path: Path, *, group: bool = False) -> list[Path]:
    """Makes the folder and its missing parents, and returns those that it made."""
    missing = [folder for folder in (*reversed(path.parents), path) if not folder.is_dir()]
    for folder in missing:
        folder.mkdir(FOLDER_MODE, exist_ok=True)
        if group:
            share_with_group(folder)
    return missing


def create_file(path: Path, *, group: bool = False) -> BinaryIO:
    file = open(path, "wb", opener=lambda name, flags: os.open(name, flags, FILE_MODE))  # noqa: SIM115
    if group:
        share_with_group(path)
    return file


@contextmanager
def replacing(path: Path, *, group: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """A reader sees the old file or the new one, whole. With `durable`, also after a power loss."""
    new_folders = make_folder(path.parent, group=group)
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}.new")
    try:
        with create_file(draft, group=group) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    for entry in (path, *new_folders) if durable else ():
        with suppress(OSError), ExitStack() as stack:  # not every system can sync a folder
            stack.callback(os.close, folder := os.open(entry.parent, os.O_RDONLY))
            os.fsync(folder)


def replace_file(path: Path, *parts: bytes, group: bool = False, durable: bool = False) -> None:
    with replacing(path, group=group, durable=durable) as file:
        file.writelines(parts)


def share_with_group(path: Path) -> None:
    """Gives the group the owner's rights, unless someone has already chosen rights for it."""
    with suppress(OSError):  # another user's, or a filesystem without modes
        if not (mode := stat.S_IMODE(path.stat().st_mode)) & stat.S_IRWXG:
            path.chmod(mode | (mode & stat.S_IRWXU) >> 3)


def keep_private(path: Path) -> None:
    """For a file that DuckDB made. One that is open to the group alone stays so."""
    with suppress(OSError):  # as above, or it does not exist
        if path.stat().st_mode & stat.S_IRWXO:
            path.chmod(FILE_MODE)
