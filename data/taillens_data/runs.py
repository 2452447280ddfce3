"""Runs: a live source or an import. Rows are unique within a run, and a question reads one run."""

import itertools
import json
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import Any

from taillens_data.clocks import FIRST_DATE_NS, is_date, last_date_ns
from taillens_data.database import Cursor
from taillens_data.errors import InputError, listed
from taillens_data.schema import RUN_TABLES

MAX_NAME_LENGTH = 100
LIVE_NAME = "live"  # where a server puts live data, unless it is told otherwise


class RunKind(StrEnum):
    LIVE = "live"
    IMPORT = "import"


@dataclass(frozen=True)
class Run:
    run_id: int  # never used twice
    name: str
    kind: RunKind
    pinned: bool
    created_ns: int
    updated_ns: int  # grows with each write, and is the `stored_ns` of that write's rows
    revision: int  # grows with each write that changes what a read returns: a key for caches
    requests: int
    steps: int
    samples: int
    first_ns: int | None  # first and last arrival; if any is a date, of those that are
    last_ns: int | None
    longest_ns: int  # the longest E2E, which bounds how far back a window's neighbours can have arrived
    conditions: Mapping[str, str]  # as the source recorded them
    stated: Mapping[str, str]  # conditions that a user set
    archived_ns: int | None  # no row of the archive ends later; None if there is none

    @property
    def next_stamp_ns(self) -> int:
        return max(time.time_ns(), self.updated_ns + 1)

    @property
    def known_conditions(self) -> dict[str, str]:
        return {**self.conditions, **self.stated}


@dataclass(frozen=True)
class Traffic:
    """One model on one replica."""

    replica: str
    model: str | None
    requests: int
    last_ns: int | None


_COLUMNS = [field.name for field in fields(Run)]


def list_runs(cursor: Cursor) -> list[Run]:
    """The most recently written first."""
    return _select(cursor, "ORDER BY updated_ns DESC, run_id DESC")


def find_run(cursor: Cursor, name: str) -> Run | None:
    return next(iter(_select(cursor, "WHERE name = ?", name)), None)


def require_run(cursor: Cursor, name: str) -> Run:
    return find_run(cursor, name) or run_named(list_runs(cursor), name)


def run_named(runs: list[Run], name: str) -> Run:
    for run in runs:
        if run.name == name:
            return run
    stored = listed([run.name for run in runs], 12)
    raise InputError(f"The store has no run named {name!r}; it holds {stored or 'no runs'}.")


def live_run(runs: list[Run]) -> Run:
    """The live run written last, given the runs in the order of `list_runs`."""
    for run in runs:
        if run.kind is RunKind.LIVE:
            return run
    raise InputError("The store has no live run; name a run with --run.")


def create_run(cursor: Cursor, name: str, kind: RunKind) -> Run:
    check_name(name)
    now = time.time_ns()
    cursor.execute(
        """INSERT INTO runs (run_id, name, kind, created_ns, updated_ns, pinned, revision,
                             requests, steps, samples, longest_ns, conditions)
           VALUES (nextval('run_ids'), ?, ?, ?, ?, false, 0, 0, 0, 0, 0, '{}')""",
        [name, kind.value, now, now],
    ).fetchall()
    return require_run(cursor, name)


def update_run(cursor: Cursor, run: Run, *, revised: bool = False, **values: object) -> None:
    """Sets columns. `revised` says that reads of the run now give something else."""
    columns = "".join(f", {name} = ?" for name in values)
    cursor.execute(
        f"UPDATE runs SET revision = revision + {int(revised)}{columns} WHERE run_id = {run.run_id}",
        [json.dumps(value) if isinstance(value, dict) else value for value in values.values()],
    ).fetchall()


def require_unpinned(run: Run, change: str) -> None:
    """Whatever adds or removes rows asks here, in its own transaction, so that no caller can forget to."""
    if run.pinned:
        raise InputError(f"Run {run.name!r} is pinned as a baseline, so it cannot {change}; unpin it first.")


def delete_run(cursor: Cursor, run: Run) -> None:
    require_unpinned(run, "be deleted")
    for table in RUN_TABLES:
        cursor.execute(f"DELETE FROM {table} WHERE run_id = ?", [run.run_id]).fetchall()
    query = "UPDATE files SET retired_ns = coalesce(retired_ns, ?) WHERE run_id = ?"
    cursor.execute(query, [time.time_ns(), run.run_id]).fetchall()


def require_unused(cursor: Cursor, name: str) -> None:
    if find_run(cursor, name):
        raise InputError(f"A run named {name!r} exists already; choose another name.")


def state_conditions(cursor: Cursor, run: Run, changes: Mapping[str, str | None]) -> None:
    """None removes a stated value, so that the recorded one applies again."""
    for key, value in changes.items():
        check_name(key, "name a condition")
        if value is not None:
            check_name(value, f"be the value of {key}")
    stated = {key: value for key, value in {**run.stated, **changes}.items() if value is not None}
    update_run(cursor, run, revised=True, stated=stated)


def check_name(name: str, purpose: str = "name a run") -> None:
    if not name or name != name.strip() or not name.isprintable() or len(name) > MAX_NAME_LENGTH:
        raise InputError(
            f"{name[:MAX_NAME_LENGTH]!r} cannot {purpose}; use 1 to {MAX_NAME_LENGTH} printable "
            "characters with no space at either end."
        )


def usable_name(suggestion: str) -> str:
    """A file's name, made fit to name a run, with room left for a number."""
    return "".join(filter(str.isprintable, suggestion))[: MAX_NAME_LENGTH - 10].strip() or "import"


def free_name(wanted: str, taken: Collection[str]) -> str:
    numbered = (f"{wanted}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)


def _select(cursor: Cursor, clause: str, *values: str) -> list[Run]:
    found = cursor.execute(f"SELECT {', '.join(_COLUMNS)} FROM runs {clause}", values).fetchall()
    return [_with_dates(cursor, _run(dict(zip(_COLUMNS, row, strict=True)))) for row in found]


def _with_dates(cursor: Cursor, run: Run) -> Run:
    """One request from a faulty clock must not move the run's time range, on which default windows rest."""
    if run.first_ns is None or run.last_ns is None or run.last_ns < FIRST_DATE_NS:
        return run
    if is_date(run.first_ns) and is_date(run.last_ns):
        return run
    [(first_ns, last_ns)] = cursor.execute(
        """SELECT min(time_ns), max(time_ns) FROM (
               SELECT arrival_ns AS time_ns FROM requests WHERE run_id = $run
               UNION ALL SELECT unnest([first_ns, last_ns]) FROM files
               WHERE run_id = $run AND holds = 'requests' AND retired_ns IS NULL)
           WHERE time_ns BETWEEN $first AND $last""",
        {"run": run.run_id, "first": FIRST_DATE_NS, "last": last_date_ns()},
    ).fetchall()
    return run if first_ns is None else replace(run, first_ns=first_ns, last_ns=last_ns)


def _run(record: dict[str, Any]) -> Run:
    record.update({name: json.loads(record[name]) for name in ("conditions", "stated")})
    record["kind"] = RunKind(record["kind"])
    return Run(**record)
