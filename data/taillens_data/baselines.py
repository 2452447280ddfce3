"""Pinned runs: baselines that retention leaves alone."""

from dataclasses import replace

import pyarrow.compute as pc

from taillens_data.database import Cursor
from taillens_data.errors import InputError
from taillens_data.reads import read_window
from taillens_data.runs import Run, RunKind, create_run, require_run, require_unused, state_conditions
from taillens_data.window import Window
from taillens_data.writes import add_rows


def pin(cursor: Cursor, run: Run, pinned: bool) -> None:
    if pinned and run.kind is RunKind.LIVE:
        raise InputError(
            f"Run {run.name!r} is live and would grow without end; pin a stretch of it: "
            f"taillens runs pin {run.name} --since 1h --as NAME"
        )
    cursor.execute("UPDATE runs SET pinned = ? WHERE run_id = ?", [pinned, run.run_id]).fetchall()


def pin_copy(cursor: Cursor, run: Run, window: Window, name: str) -> Run:
    require_unused(cursor, name)
    rows = read_window(cursor, run, window)
    requests = rows.requests
    if window.since_ns is not None:
        requests = requests.filter(pc.field("arrival_ns") >= window.since_ns)
    if window.until_ns is not None:
        requests = requests.filter(pc.field("arrival_ns") < window.until_ns)
    if not requests.num_rows:
        raise InputError(f"Run {run.name!r} has no requests in that stretch; widen it.")
    copy = create_run(cursor, name, RunKind.IMPORT)
    add_rows(cursor, copy, replace(rows, requests=requests, conditions=run.conditions))
    state_conditions(cursor, copy, run.stated)
    pin(cursor, copy, True)
    return require_run(cursor, name)
