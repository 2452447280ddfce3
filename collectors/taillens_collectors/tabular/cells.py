"""A table's cells as durations, times and counts. An ambiguous cell raises `AmbiguityError`.

Arrow reads plain digits. Any other spelling is first rewritten as those, once for each distinct text.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from taillens_collectors.core.options import NS_PER_UNIT, SPREADSHEET_DAYS, AmbiguityError
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import LAST_NS, MAX_COUNT, count, number
from taillens_collectors.tabular import numbers
from taillens_collectors.tabular.columns import Column, ask_unit
from taillens_collectors.tabular.dates import TIME_ALONE, DateReader
from taillens_collectors.tabular.table import TextTable, by_spelling, known, matching, only
from taillens_data.clocks import DAY_NS
from taillens_data.joins.arrays import Floats, Mask, floats, mask

_EPOCH_SECONDS = (1e9, 4e9)  # 2001 to 2096: no two units overlap
_SPREADSHEET_EPOCH_MS = -25_569 * 86_400_000  # 1899-12-30
_LIKELY_DAYS = (42_005, 51_136)  # 2015 to 2040
_SURELY_DAYS_APART = 1e-4  # 9 s between requests; as seconds, over 10,000 requests a second
_SURELY_SECONDS_APART = 0.01  # as days, a quarter of an hour between requests
_HAS_MARK = "^[^:]*[.,][^:]*$"  # and is no time of day
_SPELLED = pa.struct([("digits", pa.string()), ("unit_ns", pa.int64())])


class _Numbers(NamedTuple):
    digits: pa.Array  # as Python writes a number; null for a cell that is none
    amounts: Floats  # NaN for those
    unit_ns: NDArray[np.int64]  # the cell's own, or 0


class Cells:
    """Parses one file's cells. The decimal mark and date order found in one chunk apply to later ones."""

    def __init__(self, sink: Sink, usual_mark: str | None) -> None:
        self._sink = sink
        self._usual_mark = usual_mark
        self._marks: dict[str, str] = {}
        self._dates: dict[str, DateReader] = {}
        self._last_time: dict[str, int] = {}

    def learn_marks(self, table: TextTable, names: Sequence[str]) -> None:
        """Finds each column's decimal mark. An ambiguous column takes the one that the others agree on."""
        if self._sink.options.decimal:
            self._marks |= dict.fromkeys(names, self._sink.options.decimal)
        new = [name for name in names if name not in self._marks and _with(table, name, "[.,]").any()]
        shown = {name: _shown_mark(table, name) for name in names} if new else {}
        marks = set(filter(None, shown.values()))
        for name in new:
            # With no other evidence, "1.234" is a decimal if the point is usual; "1,234" is asked about.
            usual = self._usual_mark if marks or not _with(table, name, ",").any() else None
            mark = shown[name] or (min(marks) if len(marks) == 1 else usual)
            for row in () if mark else np.flatnonzero(_with(table, name, _HAS_MARK)):
                parts = numbers.split(cell := table.columns[name][row].as_py())
                if parts and numbers.EITHER_WAY.fullmatch(parts[0]):
                    example = f"{cell} ({table.place(row)}) in column {name!r}"
                    question = f"{self._sink.name}: which is the decimal mark, given {example}?"
                    raise AmbiguityError(question, "decimal", (".", ","))
            self._marks[name] = mark or "."

    def warn_of_unread(self, table: TextTable, column: Column, values: pa.Array, what: str) -> None:
        if values.null_count and (unread := ~known(values) & known(table.given(column.name))).any():
            self._sink.note(
                f"{unread.sum():,} of the cells in column {column.name!r} could not be read as {what} "
                f"(first at {table.place(unread.argmax())}), and count as unknown."
            )

    def durations(self, table: TextTable, column: Column) -> pa.Array:
        """In nanoseconds, as floats."""
        found = self._numbers(table, column.name)
        with np.errstate(over="ignore"):
            return pa.array(found.amounts * self._units(table, column, found), from_pandas=True)

    def counts(self, table: TextTable, column: Column) -> pa.Array:
        cells = table.given(column.name)
        plain = mask(pc.ascii_is_decimal(cells)) | table.is_number(column.name)
        amounts = floats(only(cells, plain))
        valid = (amounts >= 0) & (amounts < np.inf)
        counts = pa.array(
            np.rint(np.where(valid, amounts, 0).clip(max=MAX_COUNT)).astype(np.int32), mask=~valid
        )
        return pc.coalesce(counts, by_spelling(only(cells, ~plain), _whole, pa.int32()))

    def times(self, table: TextTable, column: Column) -> pa.Array:
        cells = table.given(column.name)
        if column.name not in self._dates or not self._dates[column.name].knows_order:
            self._dates[column.name] = DateReader.of_column(cells, column.name, self._sink)
        dates, found = self._dates[column.name], self._numbers(table, column.name)
        if self._counts_days(found, column):
            return dates.read_column(_spreadsheet_dates(found.amounts))
        times = dates.read_column(only(cells, np.isnan(found.amounts)))
        if found.digits.null_count < len(cells):
            times = pc.coalesce(self._instants(table, column, found), times)
        if TIME_ALONE.fullmatch(cells[len(cells) // 2].as_py() or ""):
            return self._across_midnight(times, column.name)
        return times

    def _numbers(self, table: TextTable, name: str) -> _Numbers:
        cells, mark = table.given(name), self._marks.get(name, ".")
        plain = matching(cells, rf"^\d+(?:[{mark}]\d+)?$") | table.is_number(name)
        digits = only(cells, plain)
        if mark == ",":
            digits = pc.replace_substring(digits, ",", ".")
        unit_ns = np.zeros(len(cells), np.int64)
        if (others := ~plain & known(cells)).any():
            others &= ~mask(pc.match_substring(cells, ":"))  # a time of day
            spelled = by_spelling(only(cells, others), lambda cell: _rewritten(cell, mark), _SPELLED)
            rewritten, units = spelled.flatten()
            digits, unit_ns = pc.coalesce(digits, rewritten), units.fill_null(0).to_numpy()
        return _Numbers(digits, floats(digits), unit_ns)

    def _units(self, table: TextTable, column: Column, found: _Numbers) -> NDArray[np.int64]:
        """Each cell's own unit, else its column's. Only 0 needs none."""
        unit = column.unit or self._sink.options.units.get("*")
        if unit not in NS_PER_UNIT and (lacking := (np.abs(found.amounts) > 0) & (found.unit_ns == 0)).any():
            raise ask_unit(column, table.columns[column.name][lacking.argmax()].as_py(), self._sink.name)
        return np.where(found.unit_ns > 0, found.unit_ns, NS_PER_UNIT.get(unit or "", 0))

    def _instants(self, table: TextTable, column: Column, found: _Numbers) -> pa.Array:
        """Whole numbers keep every digit."""
        amounts, unit_ns = found.amounts, found.unit_ns
        with np.errstate(over="ignore"):
            for factor in NS_PER_UNIT.values() if column.unit is None else ():
                seconds = amounts * factor / 1e9
                unit_ns = np.where(
                    (seconds >= _EPOCH_SECONDS[0]) & (seconds < _EPOCH_SECONDS[1]), factor, unit_ns
                )
            unit_ns = self._units(table, column, found._replace(unit_ns=unit_ns))
            valid = (amounts >= 0) & (amounts * unit_ns < LAST_NS)
        whole, fraction = np.divmod(np.where(valid, amounts, 0), 1)
        exact = only(found.digits, valid & mask(pc.ascii_is_decimal(found.digits))).cast(pa.int64())
        counted = pc.coalesce(exact, pa.array(whole.astype(np.int64))).to_numpy()
        return pa.array(counted * unit_ns + np.rint(fraction * unit_ns).astype(np.int64), mask=~valid)

    def _counts_days(self, found: _Numbers, column: Column) -> bool:
        """A spreadsheet's dates look like the seconds of a clock that started half a day ago."""
        if column.unit is not None:
            return column.unit == SPREADSHEET_DAYS
        amounts, usual = found.amounts, self._sink.options.units.get("*")
        is_day = (amounts >= _LIKELY_DAYS[0]) & (amounts < _LIKELY_DAYS[1]) & (found.unit_ns == 0)
        if not is_day.any() or 2 * is_day.sum() < len(amounts):
            return False
        gaps = np.diff(np.unique(amounts[is_day]))
        apart = float(np.median(gaps)) if gaps.size else np.inf
        if usual == "s" and apart > _SURELY_SECONDS_APART:
            return False
        if usual == "s" or not gaps.size or apart > _SURELY_DAYS_APART:
            example = found.digits[int(is_day.argmax())].as_py()
            raise ask_unit(
                column, example, self._sink.name, " A spreadsheet's dates count days.", [SPREADSHEET_DAYS]
            )
        self._sink.note(
            f"column {column.name!r} was read as a spreadsheet's dates; "
            f"if it counts seconds, give --unit '{column.name}=s'."
        )
        return True

    def _across_midnight(self, times: pa.Array, name: str) -> pa.Array:
        """Puts each time of day on the day that brings it nearest to the one before."""
        self._sink.note(f"column {name!r} has no dates, so its times cannot be matched with other files'.")
        if not (given := times.drop_null().to_numpy()).size:
            return times
        steps = np.diff(given, prepend=self._last_time.get(name, given[0]))
        moved = given + np.cumsum(np.rint(-steps / DAY_NS).astype(np.int64)) * DAY_NS
        self._last_time[name] = int(moved[-1])
        return pc.replace_with_mask(times, times.is_valid(), pa.array(moved))


def _spreadsheet_dates(days: Floats) -> pa.Array:
    """The dates as text, so that they are read in the user's time zone."""
    valid = (days >= 0) & (days < 2 * _LIKELY_DAYS[1])
    times_ms = np.rint(np.where(valid, days, 0) * 86_400_000).astype(np.int64) + _SPREADSHEET_EPOCH_MS
    return pa.array(times_ms, pa.timestamp("ms"), mask=~valid).cast(pa.string())


def _with(table: TextTable, name: str, pattern: str) -> Mask:
    """The cells of text that have it."""
    return matching(table.columns[name], pattern) & ~table.is_number(name)


def _shown_mark(table: TextTable, name: str) -> str | None:
    """The decimal mark of the column's first cell that can be read in only one way."""
    marked = _with(table, name, _HAS_MARK) & ~_with(table, name, f"^{numbers.EITHER_WAY.pattern}$")
    cells = table.columns[name].filter(marked)
    return next(filter(None, (numbers.shown_mark(cell.as_py()) for cell in cells)), None)


def _rewritten(cell: str, mark: str) -> tuple[str, int] | None:
    """The plain digits, and the unit in nanoseconds or 0."""
    parts = numbers.split(cell)
    digits = parts and numbers.plain(parts[0], mark)
    if not parts or not digits or (amount := number(digits)) is None:
        return None
    return digits if digits.isdigit() else repr(amount), NS_PER_UNIT.get(parts[1] or "", 0)


def _whole(cell: str) -> int | None:
    """In a count, a mark before three digits can only group thousands."""
    if cell.isdigit():
        return count(cell)
    parts = numbers.split(cell)
    if parts is None or parts[1]:
        return None
    mark = numbers.shown_mark(cell) or ("," if "." in parts[0] else ".")
    return count(numbers.plain(parts[0], mark))
