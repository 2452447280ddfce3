"""Puts files, and a window of Prometheus's scrapes, in the store."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime
from itertools import chain
from pathlib import Path

from taillens.base.config import data_folder
from taillens.query.access import open_store
from taillens.query.loading import PathLike, make_window
from taillens.query.prometheus import Headers, merged, prometheus_source
from taillens_collectors.core.options import DEFAULTS, ReadOptions
from taillens_collectors.files import Progress, Reading, read_paths
from taillens_data.errors import InputError
from taillens_data.joins import assemble
from taillens_data.runs import check_name
from taillens_data.store import Store, StoreAccess
from taillens_data.store.imports import Imported
from taillens_data.store.spool import Spool
from taillens_data.tables import Rows


def import_files(
    *paths: PathLike,
    run: str | None = None,
    data_dir: PathLike | None = None,
    prometheus: str | None = None,
    selector: str | None = None,
    prometheus_headers: Headers = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    options: ReadOptions = DEFAULTS,
    progress: Progress | None = None,
) -> Imported:
    """Stores files, folders and Prometheus's scrapes as one run. Importing them again changes nothing."""
    if run is not None:
        check_name(run)
    source = prometheus_source(prometheus, selector, prometheus_headers)
    window = make_window(since, until, None, None)
    if source is None and (since or until):
        raise InputError("Files are imported whole; --since and --until are for --prometheus.")
    suggestion = suggest_name([Path(path).resolve() for path in paths]) if paths else "prometheus"
    # The store is opened only once everything has been read, so a bad file leaves nothing in it.
    with closing(Spool()) as spool:
        reading = Reading((), Rows(), ())
        if paths or source is None:
            reading = read_paths(paths, options, progress, spool.hold)
        if source is not None:
            reading = Reading.of(merged(reading.rows, source.read(window, assemble(reading.rows), progress)))
        with open_store(data_folder(data_dir), write=True) as store:
            return _store(store, reading, run, suggestion)


def _store(store: StoreAccess, reading: Reading, run: str | None, suggestion: str) -> Imported:
    if isinstance(store, Store):
        return store.import_batches(lambda: _uncached(reading, store), reading.remarks, run, suggestion)
    upload = uuid.uuid4().hex
    for number, rows in enumerate(chain([Rows()], reading.batches())):
        store.upload_rows(upload, number, rows)
    return store.import_upload(upload, reading.remarks, run, suggestion)


def _uncached(reading: Reading, store: Store) -> Iterator[Rows]:
    """DuckDB caches every block that it writes, so memory would grow with the file."""
    for number, rows in enumerate(reading.batches()):
        if number:
            store.database.drop_cache()
        yield rows


def suggest_name(paths: Sequence[Path]) -> str:
    """A name for the run: the folder that several files share, else the first path's own."""
    first = paths[0]
    if len(paths) > 1 and first.parent.name and all(path.parent == first.parent for path in paths):
        return first.parent.name
    if first.is_absolute() and first.is_dir():
        return first.name
    return Path(first.stem).stem if first.suffix in (".gz", ".zst") else first.stem
