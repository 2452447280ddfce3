"""Columns of dates and of times of day, found by their cells, whatever they are called."""

import re
from collections.abc import Mapping
from dataclasses import replace

import pyarrow.compute as pc

from taillens_collectors.core.options import DURATION_FIELDS, TIME_FIELDS, AmbiguityError
from taillens_collectors.core.sink import Sink
from taillens_collectors.tabular.columns import Column, field_of
from taillens_collectors.tabular.dates import TIME_ALONE, DateReader
from taillens_collectors.tabular.table import TextTable

_DAY = r"(?:\d{1,4}([-/.])\d\d?\1\d{1,4}\.?|\d\d?[-. ]+[^\W\d]{3,9}[-. ]+\d{2,4}|[^\W\d]{3,9} \d\d?,? \d{4})"
_DATE = re.compile(_DAY)
_DATE_AND_TIME = re.compile(rf"{_DAY},?[ T]+\d\d?:\d\d:\d\d.*")
_EXAMPLES = 50


def _holds(table: TextTable, name: str, pattern: re.Pattern[str]) -> bool:
    given = table.given(name)[:_EXAMPLES].drop_null().to_pylist()
    return 2 * sum(bool(pattern.fullmatch(cell)) for cell in given) > len(given)


def with_dates_joined(table: TextTable, sink: Sink) -> TextTable:
    """Gives each column of times of day the date from the nearest column of dates, which then goes."""
    names = list(table.columns)
    dates = [name for name in names if _holds(table, name, _DATE)]
    if not dates:
        return table
    columns, mapped = dict(table.columns), {name.casefold() for name in sink.options.columns.values()}
    for place, name in enumerate(names):
        if _holds(table, name, TIME_ALONE) and field_of(name, sink.options) not in DURATION_FIELDS:
            date = min(dates, key=lambda date: (abs(names.index(date) - place), names.index(date)))
            columns[name] = pc.binary_join_element_wise(table.given(date), table.given(name), " ")
            if date.casefold() in mapped:
                columns[date] = columns[name]
            else:
                columns.pop(date, None)
    return replace(table, columns=columns)


def unnamed_arrival(table: TextTable, columns: Mapping[str, Column], sink: Sink) -> dict[str, Column]:
    """The only column of dates with times, if no name says which column holds a time."""
    if not columns.keys().isdisjoint(TIME_FIELDS):
        return {}
    taken = {column.name for column in columns.values()}
    found = [name for name in table.columns if _holds(table, name, _DATE_AND_TIME)]
    found = [name for name in found if name not in taken]
    if len(found) != 1:
        if found:
            listed = ", ".join(map(repr, found[:8]))
            sink.note(f"the times in {listed} were not read; name one with --column arrival=COLUMN.")
        return {}
    (name,) = found
    try:
        DateReader.of_column(table.columns[name], name, sink)
    except AmbiguityError:
        sink.note(
            f"the times in {name!r} were not read, since day or month may come first; give --date-order."
        )
        return {}
    sink.note(f"column {name!r} was read as the arrival; if it is the end, give --column 'finish={name}'.")
    return {"arrival": Column(name, None)}
