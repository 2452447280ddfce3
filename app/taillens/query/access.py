"""Opens the store, whether or not a server holds its file."""

from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, cast

from taillens_data.archive.manifests import is_archive
from taillens_data.database import FILE_NAME
from taillens_data.errors import InputError, StoreBusyError
from taillens_data.store import Store, StoreAccess

if TYPE_CHECKING:
    from tenacity import Retrying


def open_store(folder: Path, *, write: bool = False) -> AbstractContextManager[StoreAccess]:
    if not write:
        require_store(folder)
    return closing(while_busy(10)(open_now, folder, write=write))


def reopened(store: StoreAccess) -> AbstractContextManager[StoreAccess]:
    """For whoever keeps a store to read from it later, when its owner may have closed it."""
    return open_store(store.folder) if store.closed else nullcontext(store)


def open_now(folder: Path, *, write: bool) -> StoreAccess:
    from taillens.query.rpc import Address, Client  # httpx is slow to import, and files need none

    try:
        store = Store(folder, read_only=not write)
    except StoreBusyError:
        # Only now: an address outlives a killed server, but the file's lock does not.
        if address := Address.find(folder):
            return cast(StoreAccess, Client(StoreAccess, address, folder))
        if write:
            raise
        return Store(folder)  # which works if it is this very process that has it open for writing
    Address.forget(folder)
    if (shared := store.shared_archive()) is None:
        return store
    # A collector that is stopped has not followed its fleet.
    if not write:
        store.close()
        return open_now(folder, write=True)
    try:
        store.peers.sync(shared)
    except BaseException:
        store.close()
        raise
    return store


def require_store(folder: Path) -> Path:
    try:
        if not is_archive(folder):
            (folder / FILE_NAME).stat()
    except PermissionError as error:
        raise InputError(f"{folder} belongs to another user; run this command as that user.") from error
    except OSError as error:
        raise InputError(
            f"{folder} holds no store; give a PATH, run `taillens import`, or choose another --data-dir."
        ) from error
    return folder


def while_busy(timeout_s: float) -> "Retrying":
    """Another command holds the file only for a moment, and a starting server soon leaves its address."""
    from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

    busy = retry_if_exception_type(StoreBusyError)
    return Retrying(retry=busy, stop=stop_after_delay(timeout_s), wait=wait_fixed(0.2), reraise=True)
