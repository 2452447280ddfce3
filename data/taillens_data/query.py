"""One read of one table, which runs the same way on the DuckDB file and on the archive's Parquet files."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from taillens_data.database import Cursor, first_line, scratch_database
from taillens_data.errors import ArchiveError
from taillens_data.tables import REQUESTS, SAMPLES, STEPS, Part, first_rows
from taillens_data.window import Window

EARLIEST, LATEST = -(2**63) + 1, 2**63 - 1
FINISH = f"arrival_ns + least(coalesce(e2e_ns, 0), {LATEST} - greatest(arrival_ns, 0))"  # cannot overflow
MINUTE_NS = 60 * 10**9
_MOST_BY_ID_PART = 100
IS_REQUEST = f"part IS DISTINCT FROM '{Part.GATEWAY}'"  # a gateway's rows are not counted as requests


class Table(StrEnum):
    REQUESTS = "requests"
    STEPS = "steps"
    SAMPLES = "samples"

    @property
    def clock(self) -> str:
        return {"requests": "arrival_ns", "steps": "start_ns", "samples": "time_ns"}[self]

    @property
    def schema(self) -> pa.Schema:
        return {"requests": REQUESTS, "steps": STEPS, "samples": SAMPLES}[self]

    @property
    def key(self) -> tuple[str, ...]:
        """Rows that agree in these are one row, sent twice. They have the same time too."""
        return {
            "requests": ("trace_id", "span_id"),
            "steps": ("replica", "step_id"),
            "samples": ("replica", "name", "series", "time_ns", "bound", "value"),
        }[self]


@dataclass(frozen=True)
class Query:
    table: Table
    run_id: int
    as_of_ns: int  # a `Run.updated_ns`: what was stored later is left out
    since_ns: int = EARLIEST  # of the table's clock; both ends are included
    until_ns: int = LATEST
    untimed: bool = True  # rows without a time as well
    finish_ns: int = EARLIEST  # requests that had not ended before then
    replicas: tuple[str, ...] | None = None
    signals: tuple[str, ...] | None = None
    request: str | None = None  # a request id or a trace id
    projected: bool = False  # of steps, only the narrow columns
    counted: bool = False  # in place of the rows, how many each `minute` and `replica` have
    id_part: str | None = None  # of a request id or a trace id, in any case; gives only the first few found

    def within(self, times: Window) -> "Query":
        """Rows without a time count as the earliest."""
        since, until = times.since_ns, times.until_ns
        return replace(
            self,
            since_ns=self.since_ns if since is None else max(self.since_ns, since),
            until_ns=self.until_ns if until is None else min(self.until_ns, until - 1),
            untimed=self.untimed and since is None,
        )

    def conditions(self) -> list[str]:
        """To be read one after another: an OR would keep DuckDB from skipping row groups by their time."""
        timed = f"{self.table.clock} BETWEEN {self.since_ns} AND {self.until_ns}"
        if self.finish_ns > self.since_ns:
            timed += f" AND (arrival_ns >= {self.finish_ns} OR {FINISH} >= {self.finish_ns})"
        rest = "" if self.signals is None else f" AND name IN ({texts(self.signals)})"
        if self.replicas is not None:
            rest += f" AND replica IN ({texts(self.replicas)})"
        if self.request is not None:
            text = texts([self.request])
            rest += f" AND {hash32(text)} IN (id_mark, trace_mark)"
            rest += f" AND {text} IN (request_id, trace_id)"
        if self.id_part is not None:
            part = f"lower({texts([self.id_part])})"
            rest += f" AND (contains(lower(request_id), {part}) OR contains(lower(trace_id), {part}))"
            rest += f" LIMIT {_MOST_BY_ID_PART}"
        return [when + rest for when in (timed, f"{self.table.clock} IS NULL")[: 1 + self.untimed]]


@dataclass(frozen=True)
class Fetched:
    """The rows from the DuckDB file, and the Parquet files with the rest, which any worker can read."""

    query: Query  # for the files
    stored: pa.Table
    own_files: tuple[str, ...] = ()
    peer_files: tuple[str, ...] = ()  # their `stored_ns` is from another clock, so `as_of_ns` is not applied

    def table(self) -> pa.Table:
        parts = []
        for paths, which in (
            (self.own_files, f"stored_ns <= {self.query.as_of_ns}"),
            (self.peer_files, "true"),
        ):
            if paths:
                with _scratch().cursor() as cursor:
                    try:
                        parts.append(select(cursor, self.query, f"{parquet(paths)} WHERE {which}"))
                    except duckdb.Error as error:
                        raise unreadable(paths, error) from error
        rows = pa.concat_tables([*parts, self.stored])
        return _distinct(rows, self.query) if self.peer_files and not self.query.counted else rows


def _distinct(rows: pa.Table, query: Query) -> pa.Table:
    """A sender that retries may reach a second collector, and each then stores the row."""
    times = rows[query.table.clock].fill_null(0).to_numpy()
    in_order = np.sort(times)
    suspects = np.flatnonzero(np.isin(times, in_order[1:][in_order[1:] == in_order[:-1]]))
    kept = np.ones(len(rows), np.bool_)
    kept[np.delete(suspects, first_rows(rows.select(query.table.key).take(suspects)))] = False
    return rows if kept.all() else rows.filter(kept)


def select(cursor: Cursor, query: Query, rows: str) -> pa.Table:
    """`rows` is SQL's FROM and a WHERE."""
    each = [f"{rows} AND {condition}" for condition in query.conditions()]
    if query.counted:
        clock, end = query.table.clock, FINISH if query.table is Table.REQUESTS else "NULL"
        columns = f"""({clock} // {MINUTE_NS}) - ({clock} % {MINUTE_NS} < 0)::BIGINT AS minute, replica,
            count(*) AS rows, sum({clock} % 1000003)::BIGINT AS checksum, max({end})::BIGINT AS end_ns"""
        each = [f"{some} GROUP BY ALL" for some in each]
    else:
        columns = _PROJECTED_STEPS if query.projected else ", ".join(query.table.schema.names)
    table = cursor.sql(
        " UNION ALL ".join(f"(SELECT {columns} FROM {some})" for some in each)
    ).to_arrow_table()
    return table if query.projected or query.counted else table.cast(query.table.schema)


def select_in_memory(rows: pa.Table, query: Query) -> pa.Table:
    with _scratch().cursor() as cursor:
        cursor.register("given", rows)
        hashed = f"(SELECT *, {ID_HASHES} FROM given)" if query.request is not None else "given"
        return select(cursor, query, f"{hashed} WHERE true")


def clamp(time_ns: int) -> int:
    return max(EARLIEST, min(LATEST, int(time_ns)))


def hash32(text: str) -> str:
    """SQL for a 32-bit hash of a text. MD5, because every version of DuckDB gives the same one."""
    return f"(md5_number({text}) >> 96)::UINTEGER"


def parquet(paths: Iterable[str]) -> str:
    literal = ("".join(f"[{letter}]" if letter in "[*?" else letter for letter in path) for path in paths)
    return f"read_parquet([{texts(literal)}], hive_partitioning = false)"


def texts(values: Iterable[str]) -> str:
    """Quotes and escapes the values as SQL literals, separated by commas."""
    quoted = ("'" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "'" for value in values)
    return ", ".join(quoted) or "NULL"


def unreadable(paths: Sequence[str], error: Exception) -> ArchiveError:
    if missing := [path for path in paths if not Path(path).exists()]:
        return ArchiveError(f"The archive's file {missing[0]} is missing; mount the archive, or restore it.")
    return ArchiveError(f"The archive cannot be read ({first_line(error)}); restore it from a backup.")


# Text is slow to scan, so a stored request is found by these.
ID_HASHES = f"{hash32('request_id')} AS id_mark, {hash32('trace_id')} AS trace_mark"
_PROJECTED_STEPS = (
    "replica, step_id, start_ns, end_ns, gpu_ns, len(request_ids) AS members, waiting, kv_usage"
)


_scratch = functools.cache(scratch_database)
