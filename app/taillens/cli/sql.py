"""`taillens sql`."""

from enum import StrEnum
from typing import Annotated

import typer

from taillens.cli.options import AnalysisFlags, FileOptions, Paths, SourceOptions
from taillens.cli.requests import Out, load_for_output, write_tables


class Format(StrEnum):
    TEXT = "text"
    CSV = "csv"
    JSONL = "jsonl"
    PARQUET = "parquet"


def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT, in DuckDB's SQL.")],
    paths: Paths = None,
    *,
    source: SourceOptions,
    analysis_options: AnalysisFlags,
    files: FileOptions,
    form: Annotated[Format, typer.Option("--format", help="Of the result.")] = Format.TEXT,
    out: Out = None,
) -> None:
    """Query the views requests (with the ledger), steps and samples. DESCRIBE requests lists its columns.

    Example: taillens sql "SELECT replica, sum(stall_ms) FROM requests GROUP BY ALL" --since 1h
    """
    from taillens.api.diagnosing import options_for
    from taillens.api.sql import check_query, result_tables

    check_query(query)
    trace = load_for_output(paths, source, files, form, out)
    write_tables(result_tables(query, trace, options_for(trace, **vars(analysis_options))), form, out)
