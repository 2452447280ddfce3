"""`taillens requests` and `taillens sql`, which write rows."""

import sys
from collections.abc import Iterator
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taillens.base.arguments import DiagnoseFlags
from taillens.cli.options import FileOptions, Paths, SourceOptions
from taillens.cli.output import opened, print_warnings
from taillens_data.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

    from taillens.query.loading import Trace

Out = Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")]


class LedgerFormat(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    PARQUET = "parquet"
    PERFETTO = "perfetto"


class ResultFormat(StrEnum):
    TEXT = "text"
    CSV = "csv"
    JSONL = "jsonl"
    PARQUET = "parquet"


def requests(
    paths: Paths = None,
    *,
    source: SourceOptions,
    analysis_options: DiagnoseFlags,
    files: FileOptions,
    form: Annotated[
        LedgerFormat, typer.Option("--format", help="perfetto is a timeline.")
    ] = LedgerFormat.CSV,
    out: Out = None,
) -> None:
    """Write the ledger: a row for each request, with its causes and who delayed it.

    Example: taillens requests spans.jsonl.gz --format jsonl
    """
    from taillens.api import diagnosing

    trace = _load(paths, source, files, form, out)
    asked = diagnosing.options_for(trace, **analysis_options.arguments())
    if form is LedgerFormat.PERFETTO:
        from taillens.render.perfetto import perfetto_trace

        selection = trace.dataset.select(asked)
        ledger = trace.dataset.ledger(selection, asked)
        text = perfetto_trace(len(selection.traffic), trace.dataset.replica_ledgers(ledger))
        with opened(out) as sink:
            sink.write(text.encode())
    else:
        _write(diagnosing.request_tables(trace, asked), form, out)


def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT, in DuckDB's SQL.")],
    paths: Paths = None,
    *,
    source: SourceOptions,
    analysis_options: DiagnoseFlags,
    files: FileOptions,
    form: Annotated[ResultFormat, typer.Option("--format", help="Of the result.")] = ResultFormat.TEXT,
    out: Out = None,
) -> None:
    """Query the views requests (with the ledger), steps and samples. DESCRIBE requests lists its columns.

    Example: taillens sql "SELECT replica, sum(stall_ms) FROM requests GROUP BY ALL" --since 1h
    """
    from taillens.api.diagnosing import options_for
    from taillens.api.sql import check_query, result_tables

    check_query(query)
    trace = _load(paths, source, files, form, out)
    _write(result_tables(query, trace, options_for(trace, **analysis_options.arguments())), form, out)


def _load(
    paths: list[str] | None, source: SourceOptions, files: FileOptions, form: str, out: Path | None
) -> "Trace":
    if form == LedgerFormat.PARQUET and out is None and sys.stdout.isatty():
        raise InputError("Parquet is not for a terminal; name a file with --out.")
    trace = source.load(paths, files)
    if trace.origin.paths:  # a stored run's were told when it was imported
        print_warnings(trace.rows.warnings)
    return trace


def _write(tables: "Iterator[pa.Table]", form: str, out: Path | None) -> None:
    from taillens.render.request_files import WRITERS

    first = next(tables)  # so that a bad option leaves an existing file as it was
    with opened(out) as sink:
        WRITERS[form](sink, chain([first], tables))
