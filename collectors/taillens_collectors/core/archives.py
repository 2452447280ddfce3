"""ZIP and tar archives of a run's folder. They are unpacked in memory, never onto the disk."""

import io
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath

from taillens_collectors.core.compression import DAMAGE_ERRORS
from taillens_collectors.core.source import Source, UnusableError
from taillens_data.errors import InputError

MAX_MEMBERS = 10_000
ZIP_MAGIC = b"PK\x03\x04"
_FIRST_NAME_AT = 30
_PIECE = 2**18
_WORKBOOK_PARTS = (b"[Content_Types]", b"_rels/", b"docProps/", b"xl/", b"customXml/")


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that an operating system adds, and does not show."""
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def is_tar(source: Source) -> bool:
    return source.head[257:262] == b"ustar"


def is_workbook(source: Source) -> bool:
    if not source.head.startswith(ZIP_MAGIC) or not source.head.startswith(_WORKBOOK_PARTS, _FIRST_NAME_AT):
        return False
    with _opened_zip(source) as archive:
        return "xl/workbook.xml" in archive.namelist()


def is_archive(source: Source) -> bool:
    return is_tar(source) or (source.head.startswith(ZIP_MAGIC) and not is_workbook(source))


def check_workbook(source: Source) -> None:
    """openpyxl reads its shared strings and styles whole, so their size must be known first."""
    with _opened_zip(source) as archive:
        for member in archive.infolist():
            for piece in _pieces(archive, member):
                source.budget.spend("XML tags", piece.count(b"<"))


def _check_size(source: Source, size: int, members: int) -> None:
    source.budget.check_whole(size)
    if members > MAX_MEMBERS:
        raise InputError(f"{source.name} holds over {MAX_MEMBERS:,} files; pack only those of one run.")


def unpack(source: Source) -> dict[tuple[str, ...], bytes]:
    """The files, by the parts of their paths."""
    with _reporting_damage(source):
        return {
            path.parts: data
            for name, data in (_tar_members if is_tar(source) else _zip_members)(source)
            if (path := PurePosixPath(name.replace("\\", "/").lstrip("/"))).parts
            and not any(map(is_hidden, path.parts))
        }


@contextmanager
def _reporting_damage(source: Source) -> Iterator[None]:
    """zipfile reports a password with a RuntimeError."""
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, *DAMAGE_ERRORS, OSError, RuntimeError, ValueError) as error:
        reason = "it needs a password" if "password" in str(error) else "it is cut off or damaged"
        raise UnusableError(f"{source.name} cannot be unpacked: {reason}; pack or copy it again.") from None


def _opened_zip(source: Source) -> zipfile.ZipFile:
    with _reporting_damage(source):
        archive = zipfile.ZipFile(io.BytesIO(source.content))
    # zipfile reads no more of a member than its stated size.
    _check_size(source, sum(each.file_size for each in archive.filelist), len(archive.filelist))
    # It cannot limit what the other methods unpack at once.
    if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in archive.filelist):
        raise UnusableError(f"{source.name} is not packed with Deflate; unpack it and give the folder.")
    return archive


def _zip_members(source: Source) -> Iterator[tuple[str, bytes]]:
    with _opened_zip(source) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, source.whole(map(source.budget.spend_on, _pieces(archive, member)))


def _pieces(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    with archive.open(member) as stream:
        yield from iter(partial(stream.read, _PIECE), b"")


def _tar_members(source: Source) -> Iterator[tuple[str, bytes]]:
    holes = 0
    with tarfile.open(fileobj=io.BytesIO(source.whole()), mode="r:") as archive:
        for number, member in enumerate(archive, 1):
            holes += member.size if member.issparse() else 0  # which the stream does not hold
            _check_size(source, holes, number)
            if member.isfile() and (stream := archive.extractfile(member)):
                yield member.name, stream.read()
