"""`taillens export`, `restore` and `scrub`: the commands on a store as a whole."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taillens.base.config import data_folder
from taillens.base.escaping import for_terminal
from taillens.cli.options import LABEL_HELP, DataDir
from taillens_data.errors import InputError, StoreBusyError

if TYPE_CHECKING:
    from taillens_data.store.scrub import Removed


def export(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    data_dir: DataDir = None,
) -> None:
    """Back up the store and its archive, even while the server runs.

    Example: taillens export /backups/taillens-monday
    """
    from taillens.query.access import open_store, require_store
    from taillens_data.store import backup

    home = require_store(data_folder(data_dir))

    def copy() -> str:
        with open_store(home, write=True) as store:
            return store.copy_database()

    backup.export(home, folder, copy)
    print(for_terminal(f"Exported {_contents(folder)} to {folder}."))


def restore(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="What `taillens export` wrote.")],
    data_dir: DataDir = None,
) -> None:
    """Make a new store from a backup.

    Example: taillens restore /backups/taillens-monday --data-dir /var/lib/taillens
    """
    from taillens_data.store import backup

    home = data_folder(data_dir)
    backup.restore(folder, home)
    print(for_terminal(f"Restored {_contents(home)} to {home}."))


def _contents(folder: Path) -> str:
    from taillens_data.store import Store
    from taillens_diagnosis.core.words import count

    with Store(folder, read_only=True) as store:
        runs = store.runs()
    return f"{count(len(runs), 'run')} with {count(sum(run.requests for run in runs), 'request')}"


def scrub(
    data_dir: DataDir = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY", help=LABEL_HELP)] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
) -> None:
    """Remove the free text, addresses and credentials that an earlier release stored. Stop the server first.

    Example: taillens scrub --data-dir /var/lib/taillens --dry-run
    """
    from taillens.query.access import require_store
    from taillens_collectors.live import filtered_pending
    from taillens_data.database import FILE_NAME
    from taillens_data.store import Store
    from taillens_data.store.scrub import Scrub

    home = require_store(data_folder(data_dir))
    if (file := home / FILE_NAME).exists() and file.stat().st_uid != os.geteuid():
        raise InputError(
            f"{file} is another user's, who could not open its new files; run this as that user."
        )
    try:
        store = Store(home)
    except StoreBusyError:
        raise InputError(f"{file} is in use; stop the server, scrub, and start it again.") from None
    with store:
        shared = store.shared_archive()
        removed = Scrub(store.database, label or (), dry_run=dry_run).run(filtered_pending)
    if found := list(_account(removed)):
        print(f"{'Would remove' if dry_run else 'Removed'} free text, addresses or credentials from:")
        print("\n".join(for_terminal(f"  {line}") for line in found))
    else:
        print(for_terminal(f"Found nothing private in {home}."))
    if shared:
        print("The other collectors of its archive have files of their own: scrub each one's store too.")


def _account(removed: "Removed") -> Iterator[str]:
    from taillens_diagnosis.core.words import count

    for run, keys in removed.keys.items():
        if (rows := removed.rows.get(run, 0)) or keys:
            dropped = f"; values dropped under {', '.join(map(repr, sorted(keys)))}" if keys else ""
            yield f"the run {run!r}: {count(rows, 'row')}{dropped}"
    for number, what in (
        (removed.archive_files, "archive file"),
        (removed.pending_spans, "waiting span"),
        (removed.messages, "stored message"),
    ):
        if number:
            yield count(number, what)
