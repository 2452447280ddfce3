"""A part of a run, copied into a pinned one: a baseline whose rows do not change or expire."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from taillens_data.database import Database
from taillens_data.errors import InputError
from taillens_data.query import MINUTE_NS, Table
from taillens_data.runs import (
    Run,
    RunKind,
    create_run,
    delete_run,
    require_run,
    require_unused,
    update_run,
)
from taillens_data.store.reads import fetch, notes_of, window_queries
from taillens_data.store.writes import add_rows
from taillens_data.tables import Rows
from taillens_data.window import Window

_SLICE_ROWS = 100_000


def pin_copy(database: Database, run: str, window: Window, name: str) -> Run:
    """Commits slice by slice, so that a long copy does not block ingest. The last commit pins it."""
    with database.writing() as cursor:
        require_unused(cursor, name)
        found = require_run(cursor, run)
        copy = create_run(cursor, name, RunKind.IMPORT)
    try:
        for rows in _slices(database, found, window):
            with database.writing() as cursor:
                add_rows(cursor, require_run(cursor, name), rows)
        with database.writing() as cursor:
            held = require_run(cursor, name)
            if not (held.requests if found.requests else held.samples):  # or the run has metrics alone
                what = "requests" if found.requests else "samples"
                raise InputError(f"Run {run!r} has no {what} in that window; widen it.")
            update_run(cursor, copy, revised=True, stated=found.stated, pinned=True)
            return require_run(cursor, name)
    except BaseException:
        with database.writing() as cursor:
            delete_run(cursor, copy)
        raise


def _slices(database: Database, run: Run, window: Window) -> Iterator[Rows]:
    """The window's requests without those around it, and the steps and samples of their time."""
    with database.reading() as cursor:
        notes, queries = notes_of(cursor, run, window), window_queries(cursor, run, window)
    yield replace(notes, conditions=run.conditions)
    for query in (each.within(window) if each.table is Table.REQUESTS else each for each in queries):
        with database.reading() as cursor:
            counts = fetch(cursor, replace(query, counted=True, untimed=False)).table().sort_by("minute")
        full = np.flatnonzero(np.diff(np.cumsum(counts["rows"].to_numpy()) // _SLICE_ROWS)) + 1
        cuts = np.unique(counts["minute"].to_numpy()[full] * MINUTE_NS).tolist()
        for since_ns, until_ns in pairwise([None, *cuts, None]):
            with database.reading() as cursor:
                fetched = fetch(cursor, query.within(Window(since_ns, until_ns)))
            yield Rows(**{query.table.value: fetched.table()})
