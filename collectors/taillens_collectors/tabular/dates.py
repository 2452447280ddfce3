"""Dates as people and programs spell them, to the nanosecond, and the columns that hold them."""

import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta, tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from taillens_collectors.core.options import DURATION_FIELDS, TIME_FIELDS, AmbiguityError
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import LAST_NS
from taillens_collectors.tabular.columns import Column, field_of
from taillens_collectors.tabular.table import TextTable, by_spelling, known, matching, only
from taillens_data.errors import quoted
from taillens_data.joins.arrays import mask

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FRACTION = re.compile(r"(?<=:\d\d)[.,](\d+)")
_YEAR_FIRST = re.compile(r"(\d{4})[/.](\d\d)[/.](\d\d)")
_COMPACT = re.compile(r"^(\d{8})[-_ ](\d{6})")
_YEAR_LAST = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d\d)(?!\d)")
_TIME_OF_DAY = re.compile(r"\d:\d\d|\dT\d{4}|\d{8}[-_ ]\d{6}")
TIME_ALONE = re.compile(
    r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[AP]M)? ?(?:Z|UTC|[+-]\d\d:?\d\d)?", re.IGNORECASE
)
_NAMED_OFFSET = re.compile(r"(?:GMT|UTC)(?=[+-]\d)")  # which dateutil would read with POSIX's reversed sign
_ISO = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,9})?"
_ZONE_HOURS = {"CET": 1, "CEST": 2, "EST": -5, "EDT": -4, "PST": -8, "PDT": -7, "JST": 9}
_DAY = r"(?:\d{1,4}([-/.])\d\d?\1\d{1,4}\.?|\d\d?[-. ]+[^\W\d]{3,9}[-. ]+\d{2,4}|[^\W\d]{3,9} \d\d?,? \d{4})"
_DATE = re.compile(_DAY)
_DATE_AND_TIME = re.compile(rf"{_DAY},?[ T]+\d\d?:\d\d:\d\d.*")
_EXAMPLES = 50


def parse_time(spelled: str, zone: tzinfo) -> tuple[int, bool] | None:
    """Nanoseconds since the epoch, and whether `zone` was needed. Takes no day-or-month-first digits."""
    if len(spelled) > 64 or not _TIME_OF_DAY.search(spelled):
        return None
    fraction = _FRACTION.search(spelled)
    whole = spelled[: fraction.start()] + spelled[fraction.end() :] if fraction else spelled
    if whole[4:5] != "-":
        whole = _COMPACT.sub(r"\1T\2", _YEAR_FIRST.sub(r"\1-\2-\3", whole, 1))
    try:
        try:
            moment = datetime.fromisoformat(whole.upper())
        except ValueError:
            moment = _parse_freely(whole)
        local = moment.tzinfo is None
        elapsed = (moment.replace(tzinfo=zone) if local else moment) - _EPOCH
    except (ValueError, ArithmeticError, parser.UnknownTimezoneWarning):
        return None
    time_ns = elapsed // timedelta(microseconds=1) * 1000 + (
        int(fraction[1][:9].ljust(9, "0")) if fraction else 0
    )
    return (time_ns, local) if 0 <= time_ns < LAST_NS else None


def _parse_freely(spelled: str) -> datetime:
    with warnings.catch_warnings():
        warnings.simplefilter("error", parser.UnknownTimezoneWarning)
        return parser.parse(
            _NAMED_OFFSET.sub("", spelled),
            default=datetime(1970, 1, 2),  # noqa: DTZ001 (a time of day alone still has its spacing)
            tzinfos={name: hours * 3600 for name, hours in _ZONE_HOURS.items()},
        )


class DateReader:
    """Reads one column, whose cells together may show whether the day or the month comes first."""

    def __init__(self, cells: Iterable[str], column: str, sink: Sink, order: str | None = None) -> None:
        self._sink = sink
        self._zone = sink.options.zone()
        self._order = order or sink.options.date_order or _order_of(cells, column, sink)
        self.knows_order = self._order is not None

    @classmethod
    def of_column(cls, cells: pa.Array, column: str, sink: Sink) -> "DateReader":
        year_last = cells.filter(matching(cells, r"^\d\d?[/.-]\d\d?[/.-]"))
        return cls((cell.as_py() for cell in year_last), column, sink)

    def read_column(self, cells: pa.Array) -> pa.Array:
        """Arrow reads ISO 8601, unless one of those dates does not exist. `read` is given the rest."""
        times = pa.nulls(len(cells), pa.int64())
        for ending, zone in ((r"(?:Z|[+-]\d\d(?::?\d\d)?)$", "UTC"), ("$", None)):
            if cells.null_count < len(cells) and (iso := matching(cells, _ISO + ending)).any():
                with suppress(pa.ArrowInvalid):
                    read = only(cells, iso).cast(pa.timestamp("ns", zone)).cast(pa.int64())
                    times = pc.coalesce(times, read if zone else self._in_zone(read))
                    cells = only(cells, ~iso)
        times = only(times, mask(pc.and_(pc.greater_equal(times, 0), pc.less(times, LAST_NS))))
        return pc.coalesce(times, by_spelling(cells, self.read, pa.int64()))

    def _in_zone(self, wall_ns: pa.Array) -> pa.Array:
        """Clocks are changed on a whole minute."""
        self._sink.local_times = True
        minutes, places = np.unique(wall_ns.fill_null(0).to_numpy() // (60 * 10**9), return_inverse=True)
        walls = (
            (_EPOCH + timedelta(minutes=minute)).replace(tzinfo=self._zone) for minute in minutes.tolist()
        )
        offsets_s = np.array([(wall.utcoffset() or timedelta()).total_seconds() for wall in walls], np.int64)
        return pc.subtract(wall_ns, pa.array(offsets_s[places] * 10**9, mask=~known(wall_ns)))

    def read(self, cell: str) -> int | None:
        if match := _YEAR_LAST.match(cell):
            day, month = (match[1], match[3]) if self._order == "dmy" else (match[3], match[1])
            year = match[4] if len(match[4]) == 4 else f"20{match[4]}"
            if int(month) > 12 or (self._order is None and int(day) != int(month)):
                return None
            cell = f"{year}-{month:0>2}-{day:0>2}{cell[match.end() :]}"
        parsed = parse_time(cell, self._zone)
        if parsed is None:
            return None
        self._sink.local_times |= parsed[1]
        return parsed[0]


def _order_of(cells: Iterable[str], column: str, sink: Sink) -> str | None:
    ambiguous = None
    for cell in cells:
        if match := _YEAR_LAST.match(cell):
            one, two = int(match[1]), int(match[3])
            if (one > 12) != (two > 12):
                return "dmy" if one > 12 else "mdy"
            if one != two and one <= 12:
                ambiguous = ambiguous or match[0]
    if ambiguous and "." in ambiguous:  # where dates are written with points, the day comes first
        sink.note(
            f"{ambiguous} in column {column!r} was read day first; if that is wrong, give --date-order."
        )
        return "dmy"
    if ambiguous:
        question = f"{sink.name}: does {ambiguous} in column {column!r} start with the day or with the month?"
        raise AmbiguityError(question, "date_order", ("dmy", "mdy"))
    return None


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
            sink.note(f"the times in {quoted(found)} were not read; name one with --column arrival=COLUMN.")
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
