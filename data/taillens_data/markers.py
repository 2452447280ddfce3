"""Deploy markers: labelled times in a run, for comparing before and after."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from taillens_data.database import Cursor
from taillens_data.errors import InputError
from taillens_data.runs import Run, check_name, list_runs, live_run, require_run

ACCEPTED = "accepted"  # a marker with this label says that the engines' speed since then is the usual one


@dataclass(frozen=True)
class Marker:
    run: str
    label: str  # may repeat, as when a release is rolled back and deployed again
    time_ns: int


def list_markers(cursor: Cursor, run: Run) -> list[Marker]:
    query = "SELECT DISTINCT label, time_ns FROM markers WHERE run_id = ? ORDER BY time_ns, label"
    return [Marker(run.name, *row) for row in cursor.execute(query, [run.run_id]).fetchall()]


def add_marker(cursor: Cursor, name: str | None, label: str, time_ns: int | None) -> Marker:
    check_name(label, "label a marker")
    run = live_run(list_runs(cursor)) if name is None else require_run(cursor, name)
    marker = Marker(run.name, label, time.time_ns() if time_ns is None else time_ns)
    cursor.execute(
        "INSERT INTO markers VALUES (?, ?, ?, NULL)", [run.run_id, marker.time_ns, label]
    ).fetchall()
    return marker


def remove_markers(cursor: Cursor, run: Run, label: str) -> None:
    marker_labelled(list_markers(cursor, run), label)
    cursor.execute("DELETE FROM markers WHERE run_id = ? AND label = ?", [run.run_id, label]).fetchall()


def marker_labelled(markers: Sequence[Marker], label: str) -> Marker:
    """The latest marker with that label."""
    for marker in reversed(markers):
        if marker.label == label:
            return marker
    latest = ", ".join(marker.label for marker in markers[-12:])
    there = f"the latest are {latest}" if markers else "add one with `taillens runs mark`"
    raise InputError(f"The run has no marker labelled {label!r}; {there}.")
