"""Finds the header among a table's first lines: the row that the data lines up under."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from taillens_collectors.core.options import ReadOptions
from taillens_collectors.tabular import numbers
from taillens_collectors.tabular.columns import UNITS, fields_among
from taillens_collectors.tabular.table import MAX_COLUMNS

SAMPLE_ROWS = 100
_TITLE_ROWS = 50
_DELIMITERS = "\t;|,"  # of two that fit equally, the comma may be a decimal mark
_DATE_OR_TIME = re.compile(r"\d:\d\d|\d[-/.]\d\d?[-/.]\d")
_LONGEST_NUMBER = 64


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    lines: int  # from the start of the file to the header's end
    rows: int  # of data below it, among those that were looked at
    rows_above: int  # that hold several numbers, and so may be data too


class _Row(NamedTuple):
    cells: list[str]
    last_line: int
    numbers: frozenset[int]  # the columns that hold a number or a time
    words: frozenset[int]  # those that hold anything else


def split_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def is_number(cell: str) -> bool:
    """A date or a time counts as a number too."""
    return len(cell) <= _LONGEST_NUMBER and bool(numbers.split(cell) or _DATE_OR_TIME.search(cell))


def find_header(lines: Sequence[str], options: ReadOptions) -> Header | None:
    """Known names only break a tie, since a title may hold one and a header none."""
    candidates = (each for delimiter in _DELIMITERS for each in _candidates(lines, delimiter, options))
    return max(candidates, key=lambda candidate: candidate[0], default=((), None))[1]


def _candidates(
    lines: Sequence[str], delimiter: str, options: ReadOptions
) -> Iterator[tuple[tuple[int, ...], Header]]:
    """Each row that could be the header, with its score."""
    rows = list(islice(_rows(lines, delimiter), SAMPLE_ROWS))
    headings = {place for place in range(len(rows)) if _is_heading(rows, place)}
    wanted = {name.strip().casefold() for name in options.columns.values()}
    for place, row in enumerate(rows[:_TITLE_ROWS]):
        if not row.words:
            continue
        names = [row.cells[0].lstrip("# "), *row.cells[1:]]
        fields = fields_among([names[column] for column in row.words], options)
        stated = len(wanted.intersection(name.casefold() for name in names))
        is_sure = stated > 0 or len(fields) > 1
        data = _data_under(rows, place, headings, is_sure=is_sure)
        measured = {
            column for column in row.words if 2 * sum(column in each.numbers for each in data) > len(data)
        }
        by_names = len(fields) > bool(row.numbers)
        if by_names or (len(row.words) > 1 and len(measured) > len(row.numbers)):
            covered = sum(len(row.words & (each.numbers | each.words)) for each in data)
            above = sum(len(each.numbers) > 1 for each in rows[:place])
            yield (
                (stated, covered, is_sure, place in headings, len(fields), len(row.words)),
                Header(names, delimiter, row.last_line, len(data), above),
            )


def _rows(lines: Sequence[str], delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for record in reader:
        cells = [cell.strip() for cell in record[: MAX_COLUMNS + 1]]
        # A cell that holds another delimiter was probably split at the wrong one.
        filled = {
            column for column, cell in enumerate(cells) if cell and not _holds_delimiter(cell, delimiter)
        }
        numeric = frozenset(column for column in filled if is_number(cells[column]))
        yield _Row(cells, reader.line_num, numeric, frozenset(filled - numeric))


def _holds_delimiter(cell: str, delimiter: str) -> bool:
    return delimiter == "," and ("\t" in cell or ";" in cell)


def _is_heading(rows: Sequence[_Row], place: int) -> bool:
    """Whether a row is all names: several words, none of them a unit or a value of its column."""
    row = rows[place]
    names = {(column, row.cells[column]) for column in row.words}
    if row.numbers or len({name for _, name in names if name.strip("()[]").lower() not in UNITS}) < 2:
        return False
    return not any(names.intersection(enumerate(each.cells)) for each in rows[place:] if each.numbers)


def _data_under(rows: Sequence[_Row], place: int, headings: set[int], *, is_sure: bool) -> list[_Row]:
    """The rows with numbers, up to another heading. Under a sure header, one needs an empty row before it."""
    data = []
    for later in range(place + 1, len(rows)):
        is_apart = not is_sure or not any(rows[later - 1].cells)
        if later in headings and is_apart and rows[later].cells != rows[place].cells:
            break
        if rows[later].numbers:
            data.append(rows[later])
    return data
