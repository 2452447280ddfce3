"""Runs a user's SELECT on the views of docs/sql.md, in a database of this process alone."""

import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from taillens.api.diagnosing import Source, as_trace, options_for, request_tables
from taillens.query.loading import Trace
from taillens.render.request_files import WRITERS, frame_of
from taillens_data.database import Cursor, scratch_database
from taillens_data.errors import InputError
from taillens_data.tables import Signal
from taillens_data.window import Window
from taillens_diagnosis.core.options import AnalysisOptions

if TYPE_CHECKING:
    import pandas as pd

_BATCH_ROWS = 50_000
_FIRST_WORD_OF_SELECT = re.compile(r"select|from|with|pivot|\(", re.IGNORECASE)
_READ_ONLY = "The query must be one SELECT, on the views requests, steps and samples; nothing can be written."
# DuckDB gives these for sums, for literals and for differences of times. pandas and JSON have no such types.
_PLAIN_TYPES = {"hugeint": "BIGINT", "decimal": "DOUBLE", "interval": "VARCHAR"}

Views = Mapping[str, Callable[[], Iterator[pa.Table]]]


def sql(
    query: str,
    source: Source = (),
    *,
    metric: str | None = None,
    warmup: str | None = None,
    long_prompt: int | None = None,
    long_output: int | None = None,
    length_class: str | None = None,
) -> "pd.DataFrame":
    """The result of a SELECT on the views `requests` (with the ledger), `steps` and `samples`."""
    check_query(query)
    trace = as_trace(source)
    options = options_for(
        trace,
        metric=metric,
        warmup=warmup,
        long_prompt=long_prompt,
        long_output=long_output,
        length_class=length_class,
    )
    return frame_of(pa.concat_tables(result_tables(query, trace, options)))


def check_query(query: str) -> None:
    """Needs no trace, so that a typing error is told before a long read."""
    try:
        with scratch_database() as database:
            kinds = [each.type.name for each in database.extract_statements(query)]
    except duckdb.Error as error:
        raise _failure(error) from error
    # DuckDB calls any statement with a PIVOT in it MULTI, even one that creates a table.
    is_pivot = kinds == ["MULTI"] and _FIRST_WORD_OF_SELECT.match(query, duckdb.tokenize(query)[0][0])
    if kinds != ["SELECT"] and not is_pivot:
        raise InputError(_READ_ONLY)


def result_tables(query: str, trace: Trace, options: AnalysisOptions) -> Iterator[pa.Table]:
    """The result of a checked query, in batches. The first is there even if it has no row."""
    views: Views = {
        "requests": lambda: map(_with_plain_columns, request_tables(trace, options)),
        "steps": lambda: (_within(each, "start_ns", options.window) for each in trace.dataset.whole_steps()),
        "samples": lambda: (
            _within(trace.dataset.samples([signal]), "time_ns", options.window) for signal in Signal
        ),
    }
    with tempfile.TemporaryDirectory(prefix="taillens-sql-") as folder, scratch_database() as database:
        database.execute("SET TimeZone = 'UTC'")
        database.execute("SET temp_directory = ?", [folder])  # also the one folder that stays accessible
        database.execute("SET enable_external_access = false")
        try:
            result = _bind(database, query, views, Path(folder))
            batches = _with_plain_types(result).to_arrow_reader(_BATCH_ROWS)
            yield pa.Table.from_batches([first] if (first := next(batches, None)) else [], batches.schema)
            yield from (pa.Table.from_batches([batch]) for batch in batches)
        except (duckdb.Error, OSError) as error:  # Arrow raises OSError for a failure in a later batch
            raise _failure(error) from error


def _bind(database: Cursor, query: str, views: Views, folder: Path) -> duckdb.DuckDBPyRelation:
    """Fills only the views that the query reads, since a diagnosis takes long.

    Each starts as a view of a missing table, so DuckDB's error names the one to fill next.
    """
    unfilled = {f"unfilled_{name}": name for name in views}
    for table, name in unfilled.items():
        database.execute(
            f"CREATE TABLE {table} (x INT); CREATE VIEW {name} AS FROM {table}; DROP TABLE {table}"
        )
    while True:
        try:
            return database.sql(query)
        except duckdb.CatalogException as error:
            missing = next((table for table in unfilled if table in str(error)), None)
            if missing is None:
                raise
        # A file can be larger than memory, and a query can scan it more than once.
        name = unfilled.pop(missing)
        with (path := folder / f"{name}.parquet").open("wb") as file:
            WRITERS["parquet"](file, views[name]())
        database.read_parquet(str(path)).create_view(name)


def _with_plain_columns(requests: pa.Table) -> pa.Table:
    for record in ("phases_ms", "causes_ms"):
        for part, column in zip(requests[record].type, requests[record].flatten(), strict=True):
            requests = requests.append_column(f"{part.name}_ms", column)
    return requests


def _within(table: pa.Table, clock: str, window: Window) -> pa.Table:
    if window.since_ns is not None:
        table = table.filter(pc.field(clock) >= window.since_ns)
    if window.until_ns is not None:
        table = table.filter(pc.field(clock) < window.until_ns)
    if window.replica is not None:
        table = table.filter(pc.field("replica") == window.replica)
    return table


def _with_plain_types(result: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    result = result.select("*")  # numbers the columns whose name repeats
    columns = []
    for name, kind in zip(result.columns, result.types, strict=True):
        quoted = '"' + name.replace('"', '""') + '"'
        columns.append(
            f"{quoted}::{_PLAIN_TYPES[kind.id]} AS {quoted}" if kind.id in _PLAIN_TYPES else quoted
        )
    return result.select(", ".join(columns))


def _failure(error: Exception) -> InputError:
    if isinstance(error, duckdb.PermissionException):
        return InputError(_READ_ONLY)
    reason = str(error).partition("\n\nLINE ")[0]  # the rest repeats the query
    return InputError(f"The query failed: {' '.join(reason.split())}")
