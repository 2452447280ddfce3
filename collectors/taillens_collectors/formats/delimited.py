"""The rows of CSV or TSV text, under a header that may come after a title."""

import csv
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_collectors.core.options import DEFAULTS, ReadOptions
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import CUT_OFF, Source, UnusableError
from taillens_collectors.tabular.columns import fields_among
from taillens_collectors.tabular.requests import add_requests
from taillens_collectors.tabular.table import Table, mask, matching
from taillens_data.errors import InputError

TITLE_LINES = 30
_MAX_NUL_SHARE = 0.002  # half of what random bytes have
_BLOCK_CHARACTERS = 2**20
_DELIMITERS = ",;\t|"
_NUMBER_OR_TIME = re.compile(r'"?[-+]?\d[\d\s.,:/+TZ-]*[a-z]{0,2}"?')

csv.field_size_limit(2**30)  # a cell may hold a long prompt


def split_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def find_header(lines: list[str], options: ReadOptions) -> tuple[tuple[int, int], int, str] | None:
    """The score, position and delimiter of the line that names the most fields, or else has most names."""
    lines = [line[:20_000] for line in lines]
    best, found = (0, 1), None
    for position, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            names = [name for name in split_line(line.lstrip("# "), delimiter) if name]
            if any(name[0].isdigit() for name in names) and len(fields_among(names, options)) < 2:
                continue
            score = (len(fields_among(names, options)), len(names))
            below = [split_line(later, delimiter) for later in lines[position + 1 : position + 4]]
            if score > best and (score[0] or any(len(cells) >= len(names) for cells in below)):
                best, found = score, (score, position, delimiter)
    return found


def matches(source: Source) -> bool:
    text = source.text_head.rstrip("\0")
    is_binary = text.count("\0") > max(1, _MAX_NUL_SHARE * len(text)) or "\0" in text.partition("\n")[0]
    return not is_binary and (any(char.isdigit() for char in text) or _is_only_a_header(text))


def _is_only_a_header(text: str) -> bool:
    return len(text.strip().splitlines()) == 1 and find_header([text.strip()], DEFAULTS) is not None


def read(source: Source, sink: Sink) -> None:
    read_lines(source.blocks(), sink)


def read_lines(texts: Iterable[str], sink: Sink) -> None:
    """Each text is one or more whole lines."""
    lines = _Lines(texts)
    opening = lines.block[:TITLE_LINES].to_pylist()
    header = find_header(opening, sink.options)
    if header is None:
        raise UnusableError(
            f"{sink.name} is in no known format; if it is a table of requests, add a row of column names."
        )
    _, position, delimiter = header
    names, lines.position = split_line(opening[position].lstrip("# "), delimiter), position + 1
    for name in names:
        if names.count(name) > 1 and fields_among([name], sink.options):
            raise InputError(f"{sink.name} has two columns named {name!r}; rename or remove one.")
    tables = (_table(*records, names, sink) for records in _Records(lines, names, delimiter, sink))
    # Where the comma is the decimal mark, spreadsheets separate with semicolons and may group with points.
    add_requests(tables, None if delimiter == ";" else ".", sink)


def _needed(names: list[str]) -> int:
    return max(index for index, name in enumerate(names, 1) if name)


class _Lines:
    """The text, one block of lines at a time, and the position of the next line to read."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = iter(texts)
        self.block, self.has_quotes = pa.array([], pa.string()), False
        self.first, self.position = 1, 0  # the number of the block's first line
        self.remain()

    def remain(self) -> bool:
        """Whether any line is left. It moves to the next block if this one has been read."""
        if self.position < len(self.block):
            return True
        texts, size, lines = [], 0, 0
        while (size < _BLOCK_CHARACTERS or lines < TITLE_LINES) and (text := next(self._texts, None)):
            texts.append(text)
            size, lines = size + len(text), lines + (text.count("\n") if self.first == 1 else TITLE_LINES)
        if not (data := "".join(texts).encode(errors="replace")):
            return False
        starts = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n")) + 1
        offsets = np.concatenate([[0], starts, [len(data)]]).astype(np.int32)
        self.first, self.position, self.has_quotes = self.first + len(self.block), 0, b'"' in data
        self.block = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
        return True

    def __iter__(self) -> Iterator[str]:
        while self.remain():
            self.position += 1
            yield self.block[self.position - 1].as_py()


class _Records:
    """Yields, for each block, its records' line numbers and cells. A line's last cell keeps its newline.

    A quoted cell may run over several lines, but never into a line that is a row of its own.
    """

    def __init__(self, lines: _Lines, names: list[str], delimiter: str, sink: Sink) -> None:
        self._lines, self._delimiter, self._sink = lines, delimiter, sink
        self._needed = _needed(names)
        cell = f'(?: *"[^"{delimiter}]*"|[^"{delimiter}]*)'
        self._needs_no_quotes = f"^{cell}(?:[{delimiter}]{cell})*\n?$"
        self._stray: list[int] = []
        self._taken: list[str] = []
        self._unclosed = self._met_row = False

    def __iter__(self) -> Iterator[tuple[NDArray[np.intp], pa.Array]]:
        while self._lines.remain():
            yield self._block()
        if stray := self._stray:
            more = f", and so were {len(stray) - 1:,} more" if len(stray) > 1 else ""
            self._sink.note(f"the quote opened on line {stray[0]} is never closed, and was ignored{more}.")

    def _block(self) -> tuple[NDArray[np.intp], pa.Array]:
        """Arrow splits the lines whose quotes change nothing. The CSV reader is given the others."""
        lines = self._lines
        block, first, plain = lines.block, lines.first, np.arange(len(lines.block)) >= lines.position
        unquoted, quoted = block, {}
        if lines.has_quotes:
            unquoted = pc.replace_substring(block, '"', "")
            for index in np.flatnonzero(~matching(block, self._needs_no_quotes)).tolist():
                if plain[index]:
                    lines.position = index
                    if cells := self._quoted_record(first + index):
                        quoted[index] = cells
                    plain[index : lines.position if lines.block is block else None] = False
        if lines.block is block:
            lines.position = len(block)
        places, records = np.flatnonzero(plain), pc.split_pattern(unquoted.filter(plain), self._delimiter)
        if quoted:
            order = np.argsort(places := np.concatenate([places, list(quoted)]))
            records = pa.concat_arrays([records, pa.array(list(quoted.values()), records.type)])
            places, records = places[order], records.take(order)
        return places + first, records

    def _quoted_record(self, number: int) -> list[str] | None:
        self._taken, self._unclosed, self._met_row = [], False, False
        cells = next(csv.reader(self._continued(), delimiter=self._delimiter, skipinitialspace=True))
        line, *swallowed = self._taken
        if not self._unclosed:
            return [*cells[:-1], cells[-1].strip() + "\n" * self._taken[-1].endswith("\n")]
        if not self._met_row and (not line.endswith("\n") or "".join(swallowed).strip()):
            self._sink.note(CUT_OFF.format(place=f"line {number}"))
            return None
        self._stray.append(number)
        for place, text in enumerate(swallowed, number + 1):
            if text.strip():
                self._sink.reject("line after a quote that is never closed", f"line {place}")
        *cells, last = self._without_open_quote(line)
        return [*cells, f"{last}\n"]

    def _continued(self) -> Iterator[str]:
        """The CSV reader asks for more than the first line only while a quote is open."""
        lines = iter(self._lines)
        self._taken.append(first := next(lines))
        yield first
        numeric = _numeric(self._without_open_quote(first))
        for line in lines:
            cells = split_line(line, self._delimiter)
            if len(cells) < self._needed:
                cells = self._without_open_quote(line)
            if len(cells) >= self._needed and _is_like(_numeric(cells), numeric):
                self._lines.position -= 1
                self._met_row = True
                break
            self._taken.append(line)
            yield line
        self._unclosed = True

    def _without_open_quote(self, line: str) -> list[str]:
        *closed, rest = split_line(line, self._delimiter) or [""]
        return [*closed, *rest.split(self._delimiter)]


def _numeric(cells: list[str]) -> set[int]:
    return {index for index, cell in enumerate(cells) if _NUMBER_OR_TIME.fullmatch(cell.strip())}


def _is_like(numeric: set[int], reference: set[int]) -> bool:
    """Whether a line has numbers in at least half of the columns where the reference has them."""
    return bool(numeric) and 2 * len(numeric & reference) >= len(reference)


def _table(numbers: NDArray[np.intp], records: pa.Array, names: list[str], sink: Sink) -> Table:
    """Without empty rows, comments and repeated headers. The cells that a short row lacks are null."""
    raw, offsets = records.values, records.offsets.to_numpy()
    cells, starts, ends = pc.utf8_trim_whitespace(raw), offsets[:-1], offsets[1:]
    filled = np.concatenate([[0], (pc.binary_length(cells).to_numpy() > 0).cumsum(dtype=np.int32)])
    firsts, short = cells.take(starts), ends - starts < _needed(names)
    kept = (filled[ends] > filled[starts]) & ~(short & mask(pc.starts_with(firsts, "#")))
    headers = np.flatnonzero(mask(pc.equal(firsts, names[0])) & (ends - starts == len(names)))
    for column, name in enumerate(names):
        headers = headers[mask(pc.equal(cells.take(starts[headers] + column), name))]
    kept[headers] = False
    if kept.size and kept[-1] and short[-1] and not raw[-1].as_py().endswith("\n"):
        sink.note(CUT_OFF.format(place=f"line {numbers[-1]}"))
        kept[-1] = False
    if (long := kept & (filled[ends] > filled[np.minimum(starts + len(names), ends)])).any():
        problem = "row with more cells than the header; quote cells that hold the separator"
        sink.reject(problem, f"line {numbers[long.argmax()]}", int(long.sum()))
    kept &= ~long
    starts, ends = starts[kept], ends[kept]
    columns = {
        name: cells.take(pa.array(starts + column, mask=starts + column >= ends))
        for column, name in enumerate(names)
    }
    return Table(columns, pa.array(numbers[kept]), "line ")
