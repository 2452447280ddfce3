"""Rows that summarise the others, such as a total, an average or a P99. They are found by their values."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from tempfile import SpooledTemporaryFile

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from taillens_collectors.core.options import COUNT_FIELDS, DURATION_FIELDS, TIME_FIELDS
from taillens_collectors.core.sink import Sink
from taillens_collectors.tabular import numbers
from taillens_collectors.tabular.columns import Column
from taillens_collectors.tabular.table import TextTable, known, only
from taillens_data.joins.arrays import Floats, Mask, floats

Values = Mapping[str, pa.Array]  # the parsed cells of each field
Positions = NDArray[np.intp]

_HELD_BYTES = 2**21
_MAX_FOOTER_ROWS = 20
_COMPARED_ROWS = 500  # enough to show what a column's cells usually look like
_MIN_ROWS_PER_FORM = 3  # in a column with more forms than that, a new one means nothing
_PERCENTILES = (0, 25, 50, 75, 90, 95, 99, 99.9, 100)
_METHODS = ("linear", "weibull", "inverted_cdf", "higher")  # a spreadsheet's two, and nearest ranks
_DIGITS = re.compile(r"\d+")


def _pattern(cell: str | None) -> str | None:
    return cell and _DIGITS.sub("0", cell)


def _length(cell: str | None) -> int | None:
    return None if cell is None else len(cell)


_FORMS: tuple[Callable[[str | None], Hashable], ...] = (_pattern, _length)


class _Earlier:
    """A field's durations in the chunks so far. They are seldom needed, so many wait on disk."""

    def __init__(self) -> None:
        self.total = 0.0
        self.file = SpooledTemporaryFile(_HELD_BYTES)  # noqa: SIM115 (`SummaryRows` closes it)

    def add(self, durations: Floats) -> None:
        self.total += float(np.nansum(durations))
        self.file.write(durations.tobytes())

    def read(self) -> Floats:
        self.file.seek(0)
        return np.frombuffer(self.file.read())


class SummaryRows:
    """Finds the summary rows in the chunks of one table, which must come in order."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._earlier = defaultdict[str, _Earlier](_Earlier)

    def close(self) -> None:
        for each in self._earlier.values():
            each.file.close()

    def find(self, table: TextTable, columns: Mapping[str, Column], values: Values) -> Mask:
        is_first, chunk = not self._earlier, _Chunk(table, columns, values, self._earlier)
        found = np.zeros(len(table), np.bool_)
        found[list(chunk.totals())] = True
        footer, doubtful = chunk.footer(np.flatnonzero(~found))
        found[list(footer)] = True
        if is_first:
            found[list(chunk.header(np.flatnonzero(~found)))] = True
        if found.any():
            self._sink.skip("row that summarises the others", table.place(found.argmax()), int(found.sum()))
        if doubtful:
            self._sink.note(
                f"{table.place(min(doubtful))} is unlike the rows above it, but was counted as a request; "
                "if it is a summary, remove it."
            )
        for field, durations in chunk.durations.items():
            self._earlier[field].add(durations[~found])
        return found


class _Chunk:
    def __init__(
        self, table: TextTable, columns: Mapping[str, Column], values: Values, earlier: Mapping[str, _Earlier]
    ) -> None:
        self.durations = {f: floats(values[f]) for f in DURATION_FIELDS if f in values}
        self._table, self._columns, self._earlier = table, columns, earlier
        stamps = [known(values[field]) for field in TIME_FIELDS if field in values]
        self._timed: Mask | None = np.logical_or.reduce(stamps) if stamps else None
        measures = (*DURATION_FIELDS, *TIME_FIELDS, *COUNT_FIELDS)
        measured = {column.name for field, column in columns.items() if field in measures}
        self._labels = [table.given(name) for name in table.columns if name not in measured]
        first = next(iter(table.columns))
        for field in (*DURATION_FIELDS, *COUNT_FIELDS):
            if field in columns and columns[field].name == first:  # a row's title may stand there
                self._labels.append(only(table.given(first), ~known(values[field])))

    def totals(self) -> Iterator[int]:
        """Rows without a time that hold the sum of all rows before them, or of those since the last sum."""
        if not self.durations or (self._timed is not None and self._timed.all()):
            return
        field, durations = next(iter(self.durations.items()))
        before, group, size = self._earlier[field].total, 0.0, 0
        for row, value in enumerate(durations.tolist()):
            if value >= 0.99 * min(group, before + group) and any(  # few rows are that long
                abs(value - each) <= 0.01 * each and self._is_sum(field, row, each)
                for each in [group] * (size > 1) + [before + group] * (before > 0)
            ):
                yield row
                before, group, size = before + group, 0.0, 0
            elif not math.isnan(value):
                group, size = group + value, size + 1

    def _is_sum(self, field: str, row: int, total: float) -> bool:
        durations = self.durations[field]
        if abs(durations[row] - total) > self._rounding(field, row) * math.sqrt(row):
            return False
        if self._timed is not None:
            return not self._timed[row]
        if self._labels:  # a sum's label is unlike the last request's in every way
            pairs = ((cells[row].as_py(), cells[row - 1].as_py()) for cells in self._labels)
            return any(all(form(own) != form(last) for form in _FORMS) for own, last in pairs)
        return row == len(durations) - 1 and row > 2 and len(set(durations[:row])) > 1

    def footer(self, rows: Positions) -> tuple[set[int], set[int]]:
        """The last rows that are summaries, and those that only look unlike the rest."""
        signs, no_time = self._signs(rows[-_COMPARED_ROWS:].tolist())
        if not signs:
            return set(), set()
        if self._hold_statistics(list(signs), rows[: -len(signs)]):
            return set(signs), set()
        found = {
            row
            for row, (unlike, alike) in signs.items()
            if unlike > alike and (row in no_time or (unlike > 1 and self._timed is None))
        }
        doubtful = {row for row, (_, alike) in signs.items() if row in no_time or not alike}
        return found, doubtful - found

    def header(self, rows: Positions) -> set[int]:
        """Summaries that stand above the requests."""
        signs, _ = self._signs(rows[:_COMPARED_ROWS][::-1].tolist())
        return set(signs) if signs and self._hold_statistics(list(signs), rows[len(signs) :]) else set()

    def _signs(self, rows: list[int]) -> tuple[dict[int, tuple[int, int]], set[int]]:
        """For the last rows, in how many columns each is unlike and like the rest; and which lack a time."""
        starts: list[tuple[int, list[bool]]] = []  # where a column changes, and which of its cells are filled
        for cells in self._labels:
            compared = cells.take(pa.array(rows, pa.int64())).to_pylist()
            changes = (_change([form(cell) for cell in compared]) for form in _FORMS)
            if (start := next((each for each in changes if each is not None), None)) is not None:
                titles = [cell for cell in compared[start:] if cell is not None]
                repeats = len(set(titles)) < len(titles)  # as another tenant's rows do
                starts.append((len(rows) if repeats else start, [cell is not None for cell in compared]))
        no_time = set[int]()
        if self._timed is not None:
            timed = self._timed[rows].tolist()
            last = max((place for place, has in enumerate(timed) if has), default=0)
            if len(rows) - last <= _MAX_FOOTER_ROWS + 1 and sum(timed) > max(1, 0.9 * last):
                starts.append((last + 1, timed))
                no_time = set(rows[last + 1 :])
        return {
            rows[place]: (
                sum(start <= place for start, _ in starts),
                sum(start > place and filled[place] for start, filled in starts),
            )
            for place in range(min((start for start, _ in starts), default=len(rows)), len(rows))
        }, no_time

    def _hold_statistics(self, candidates: list[int], others: Positions) -> bool:
        """Whether, in at least half of the candidates, every duration is a statistic of the other rows."""
        matches = defaultdict[int, list[bool]](list)
        for field, durations in self.durations.items():
            rest = np.concatenate([self._earlier[field].read(), durations[others]])
            rest = rest[np.isfinite(rest)]
            if rest.size < 2:
                continue
            statistics = np.array([rest.sum(), rest.mean(), rest.std(), rest.std(ddof=1)])
            for method in _METHODS:
                statistics = np.append(statistics, np.percentile(rest, _PERCENTILES, method=method))  # type: ignore[call-overload]
            if np.ptp(rest) == 0:  # then any further request would match
                statistics = statistics[:1]
            for row in candidates:
                if np.isfinite(durations[row]):
                    matches[row].append(
                        np.abs(statistics - durations[row]).min() <= self._rounding(field, row)
                    )
        return 2 * sum(map(all, matches.values())) >= max(len(matches), 1)

    def _rounding(self, field: str, row: int) -> float:
        """What the last digit of a cell is worth, in nanoseconds."""
        parts = numbers.split(self._table.columns[self._columns[field].name][row].as_py() or "")
        digits = "".join(_DIGITS.findall(parts[0].partition("e")[0])).lstrip("0")[:9] if parts else ""
        return abs(float(self.durations[field][row])) / int(digits) if digits else 0.0


def _change(forms: list[Hashable]) -> int | None:
    """The row from which on every form is new. It is the length if there is none, and None if all vary."""
    first_seen: dict[Hashable, int] = {}
    for place, form in enumerate(forms):
        first_seen.setdefault(form, place)
    firsts = list(first_seen.values())
    for start in range(max(2, len(forms) - _MAX_FOOTER_ROWS), len(forms) + 1):
        regular = bisect_left(firsts, start) <= max(1, start // _MIN_ROWS_PER_FORM)
        if regular and all(first_seen[form] >= start for form in forms[start:]):
            return start
    return None
