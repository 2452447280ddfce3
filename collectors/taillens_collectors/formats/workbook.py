"""A table of requests in an Excel workbook (xlsx). A sheet is read as the CSV that it would be saved as."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from taillens_collectors.core import archives
from taillens_collectors.core.options import AmbiguityError
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import Source, UnusableError
from taillens_collectors.formats import delimited
from taillens_collectors.tabular.columns import fields_among
from taillens_collectors.tabular.header import SAMPLE_ROWS, Header, find_header
from taillens_collectors.tabular.table import MAX_COLUMNS
from taillens_data.errors import InputError, quoted

_LATENCIES = {"e2e", "ttft", "finish"}


def read(source: Source, sink: Sink) -> None:
    import openpyxl  # slow to import

    with _reporting_damage(sink), warnings.catch_warnings(action="ignore"):  # of styles that it does not know
        archives.check_workbook(source)
        book = openpyxl.load_workbook(io.BytesIO(source.content), read_only=True, data_only=True)
    headers = {
        sheet.title: header
        for sheet in book.worksheets
        if (header := find_header(list(islice(_lines(sheet, sink), SAMPLE_ROWS)), sink.options))
    }
    if not headers:
        raise UnusableError(f"{sink.name}: no sheet holds a table with a row of column names; add one.")
    if sink.options.sheet is not None:
        chosen = _named(sink.options.sheet, headers, sink)
    elif sink.names_only:  # the sheet may be chosen later
        sink.column_names = [name for header in headers.values() for name in header.names]
        return
    else:
        visible = {title: each for title, each in headers.items() if book[title].sheet_state == "visible"}
        chosen = _evident(visible or headers, sink)
        if others := [title for title in headers if title != chosen]:
            sink.note(f"sheet {chosen!r} was read, and not {quoted(others)}; give --sheet for another.")
    delimited.read_lines(_lines(book[chosen], sink), sink)


def _named(wanted: str, headers: Mapping[str, Header], sink: Sink) -> str:
    for title in headers:
        if title.strip().casefold() == wanted.strip().casefold():
            return title
    raise InputError(
        f"{sink.name} has no table on a sheet named {wanted!r}; choose from {quoted(headers, 20)}."
    )


def _evident(headers: Mapping[str, Header], sink: Sink) -> str:
    """The only table, or one with latencies that is over twice as long as any other. A summary is short."""
    longest, *others = titles = sorted(headers, key=lambda title: -headers[title].rows)
    has_latency = _LATENCIES & fields_among(headers[longest].names, sink.options)
    if others and not (has_latency and headers[longest].rows > 2 * headers[others[0]].rows):
        raise AmbiguityError(f"{sink.name}: which sheet holds a row for each request?", "sheet", titles)
    return longest


@contextmanager
def _reporting_damage(sink: Sink) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception:  # openpyxl lets through whatever its ZIP and XML parsers raise
        raise UnusableError(
            f"{sink.name}: this workbook is cut off or damaged; save or copy it again."
        ) from None


def _lines(sheet: Any, sink: Sink) -> Iterator[str]:
    sheet.reset_dimensions()  # some programs state a wrong size
    with _reporting_damage(sink):
        for row in sheet.iter_rows():
            texts = [_text(cell) for cell in row[: MAX_COLUMNS + 1]]
            sink.budget.spend("cells", len(row) or 1)  # openpyxl fills in the empty cells and rows
            sink.budget.spend("bytes", sum(map(len, texts)))  # many cells may share one long text
            yield _line([text.replace("\n", " ").replace("\r", " ") for text in texts])


def _line(texts: list[str]) -> str:
    if not any(texts[1:]):  # a title, or a CSV file that was opened with the wrong separator
        return "".join(texts) + "\n"
    return "\t".join('"' + text.replace('"', '""') + '"' for text in texts) + "\n"


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f} s"
    if isinstance(value, datetime) and value.time() == datetime.min.time():
        return str(value if "h" in cell.number_format.lower() else value.date())
    return "" if value is None else str(value)
