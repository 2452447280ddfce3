"""The rows of CSV or TSV text. Arrow reads the blocks of regular lines, and the csv module the others.

Both would take every row between two stray quotes for one cell, so a quoted cell ends at the next whole row.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from taillens_collectors.core.options import DEFAULTS
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import CUT_OFF, Source, UnusableError
from taillens_collectors.tabular.columns import fields_among
from taillens_collectors.tabular.header import SAMPLE_ROWS, Header, find_header, is_number, split_line
from taillens_collectors.tabular.requests import add_requests
from taillens_collectors.tabular.table import MAX_COLUMNS, TextTable
from taillens_data.errors import InputError
from taillens_data.joins.arrays import mask

_MAX_NUL_SHARE = 0.002  # half of what random bytes have
_BLOCK_CHARACTERS = 2**20
_BLOCK_CELLS = 2**20
_MAX_ROW = 2**24  # characters: a prompt of four million tokens


csv.field_size_limit(2**30)  # `_MAX_ROW` is the limit


def matches(source: Source) -> bool:
    text = source.text_head.rstrip("\0")
    is_binary = text.count("\0") > max(1, _MAX_NUL_SHARE * len(text)) or "\0" in text.partition("\n")[0]
    return not is_binary and (any(char.isdigit() for char in text) or _is_only_a_header(text))


def _is_only_a_header(text: str) -> bool:
    return len(text.strip().splitlines()) == 1 and find_header([text.strip()], DEFAULTS) is not None


def opens_as_table(source: Source) -> bool:
    """Whether the first line names columns of requests. Then any log text further down is in a prompt."""
    first = source.text_head.lstrip().partition("\n")[0]
    return len(fields_among(re.split(r"[,;\t]", first.replace('"', "")), source.options)) > 1


def read(source: Source, sink: Sink) -> None:
    read_lines(source.blocks(), sink)


def read_lines(texts: Iterable[str], sink: Sink) -> None:
    """Each text is one or more whole lines."""
    blocks = _blocks(texts, sink)
    opening = io.StringIO(next(blocks, "")).readlines()
    header = find_header(opening, sink.options)
    if header is None:
        raise UnusableError(
            f"{sink.name} is in no known format; if it is a table of requests, add a row of column names."
        )
    if any(header.names[MAX_COLUMNS:]):
        raise UnusableError(f"{sink.name} has over {MAX_COLUMNS:,} columns; give a row per request.")
    for name in header.names:
        if header.names.count(name) > 1 and fields_among([name], sink.options):
            raise InputError(f"{sink.name} has two columns named {name!r}; rename or remove one.")
    if header.rows_above:
        sink.note(f"the header is on line {header.lines}, and the numbers above it were not read.")
    tables = _Body(header, sink).tables(chain(["".join(opening[header.lines :])], blocks))
    # Where the comma is the decimal mark, spreadsheets separate with semicolons and may group with points.
    add_requests(tables, None if header.delimiter == ";" else ".", sink)


def _blocks(texts: Iterable[str], sink: Sink) -> Iterator[str]:
    """Joins short texts. The first block has enough lines to find the header in, if they are not huge."""
    held, size, lines = list[str](), 0, 0
    for text in texts:
        _check_row(len(text), sink)
        held.append(text)
        size, lines = size + len(text), lines + (text.count("\n") if lines < SAMPLE_ROWS else 0)
        if size >= (_BLOCK_CHARACTERS if lines >= SAMPLE_ROWS else _MAX_ROW):
            yield "".join(held)
            held, size = [], 0
    yield "".join(held)


def _check_row(size: int, sink: Sink) -> None:
    if size > _MAX_ROW:
        raise InputError(
            f"{sink.name} has a row of over {_MAX_ROW:,} characters; check its line ends and its quotes."
        )


class _Body:
    """The rows under the header, but for empty ones, comments and repeated headers."""

    def __init__(self, header: Header, sink: Sink) -> None:
        self._names, self._delimiter, self._sink = header.names, header.delimiter, sink
        self._needed = max(number for number, name in enumerate(header.names, 1) if name)
        self._line = header.lines + 1  # the number of the first line that is in no row yet
        self._stray: list[int] = []  # the lines with a quote that is never closed

    def tables(self, blocks: Iterator[str]) -> Iterator[TextTable]:
        for block in filter(None, blocks):
            if columns := self._regular(block):
                places = np.arange(len(columns[0])) + self._line
                self._line += len(places)
                yield self._table(columns, pa.array(places))
            else:
                yield from self._tables_of(self._records(deque(io.StringIO(block)), blocks))
        if stray := self._stray:
            more = f", and so were {len(stray) - 1:,} more" if len(stray) > 1 else ""
            self._sink.note(f"the quote opened on line {stray[0]} is never closed, and was ignored{more}.")

    def _regular(self, block: str) -> list[pa.Array] | None:
        """The columns, if each line is one row that is as wide as the header."""
        data = block.encode(errors="replace")
        if b'"' in data and (b' "' in data or data.count(b'"') % 2):  # Arrow skips no space before a quote
            return None
        keys = [str(number) for number in range(len(self._names))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=keys, block_size=len(data) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        lines = data.count(b"\n") + (not data.endswith(b"\n"))
        return [column.combine_chunks() for column in table.columns] if len(table) == lines else None

    def _records(self, waiting: deque[str], blocks: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and cells. A row with an open quote goes on into the next blocks."""
        taken: list[str] = []

        def lines() -> Iterator[str]:
            """The reader asks for more only inside a quote. If that never closes, `taken` ends empty."""
            size = 0
            while waiting and not (taken and self._is_like(waiting[0], taken[0])):
                taken.append(line := waiting.popleft())
                _check_row(size := size + len(line), self._sink)
                yield line
                waiting.extend(() if waiting else io.StringIO(next(blocks, "")))
            taken.append("")

        while waiting:
            cells = next(csv.reader(lines(), delimiter=self._delimiter, skipinitialspace=True))
            if not taken[-1]:
                taken.pop()
                if not waiting and (not taken[0].endswith("\n") or "".join(taken[1:]).strip()):
                    self._sink.note(CUT_OFF.format(place=f"line {self._line}"))
                    return
                cells = self._without_stray_quote(taken)
            if self._is_whole(cells, has_line_end=taken[-1].endswith("\n")):
                yield self._line, cells
            self._line += len(taken)
            taken.clear()

    def _is_whole(self, cells: list[str], *, has_line_end: bool) -> bool:
        """Whether a record is a row that can be read. It tells of those that are damaged."""
        if len(cells) > len(self._names) and any(map(str.strip, cells[len(self._names) :])):
            problem = "row with more cells than the header; quote cells that hold the separator"
            self._sink.reject(problem, f"line {self._line}")
            return False
        if len(cells) >= self._needed:
            return True
        if not "".join(cells).strip() or cells[0].lstrip().startswith("#"):
            return False
        if not has_line_end:
            self._sink.note(CUT_OFF.format(place=f"line {self._line}"))
        return has_line_end

    def _without_stray_quote(self, lines: list[str]) -> list[str]:
        self._stray.append(self._line)
        if lost := sum(bool(line.strip()) for line in lines[1:]):
            self._sink.reject("line after a quote that is never closed", f"line {self._line + 1}", lost)
        return self._split_open(lines[0])

    def _split_open(self, line: str) -> list[str]:
        *closed, rest = split_line(line, self._delimiter) or [""]
        return [*closed, *rest.split(self._delimiter)]

    def _is_like(self, line: str, reference: str) -> bool:
        """Whether a line is a whole row, with numbers in half of the columns where the reference has them."""
        if line.count(self._delimiter) + 1 < self._needed:
            return False
        cells = split_line(line, self._delimiter)
        cells = cells if len(cells) >= self._needed else self._split_open(line)
        own, wanted = (
            _numeric(cells[: len(self._names)]),
            _numeric(self._split_open(reference)[: len(self._names)]),
        )
        return len(cells) >= self._needed and bool(own) and 2 * len(own & wanted) >= len(wanted)

    def _tables_of(self, records: Iterator[tuple[int, list[str]]]) -> Iterator[TextTable]:
        """The cells that a short row lacks are null."""
        width = len(self._names)
        while batch := list(islice(records, _BLOCK_CELLS // width)):
            columns = [
                pa.array(cells, pa.string()) for cells in zip_longest(*(row[:width] for _, row in batch))
            ]
            columns += [pa.nulls(len(batch), pa.string())] * (width - len(columns))
            yield self._table(columns, pa.array([number for number, _ in batch]))

    def _table(self, columns: Sequence[pa.Array], places: pa.Array) -> TextTable:
        columns = [pc.utf8_trim_whitespace(cells) for cells in columns]
        filled, is_header = np.zeros(len(places), np.bool_), np.ones(len(places), np.bool_)
        for name, cells in zip(self._names, columns, strict=True):
            if not filled.all():
                filled |= mask(pc.not_equal(cells, ""))
            if is_header.any():
                is_header &= mask(pc.equal(cells, name))
        table = TextTable(dict(zip(self._names, columns, strict=True)), places, "line ")
        return table if (kept := filled & ~is_header).all() else table.rows(kept)


def _numeric(cells: list[str]) -> set[int]:
    return {column for column, cell in enumerate(cells) if is_number(cell.strip('" '))}
