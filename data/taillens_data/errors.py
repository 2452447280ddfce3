"""The failures that a user is told about in one sentence, and the lists of names in such sentences."""

from collections.abc import Iterable, Sequence


class TaillensError(Exception):
    """A failure whose message names the cause and the fix."""


class InputError(TaillensError):
    """A file, an option or a setting cannot be used."""


class NoDataError(TaillensError):
    """The input is valid, but holds nothing that the answer could rest on."""


class StoreBusyError(TaillensError):
    """Another process holds the store's file."""


class StoreWriteError(TaillensError):
    """Nothing was committed, for a reason that may pass, such as a full disk."""


class ArchiveError(TaillensError):
    """The archive's files cannot be read or written, as when its disk is not mounted."""


def listed(names: Sequence[str], most: int = 8, separator: str = ", ") -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + more


def quoted(names: Iterable[str], most: int = 8) -> str:
    return listed([repr(name) for name in names], most)
