"""Takes a log's lines apart: the wrapper, the time, the replica and rank, and the engine's message."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec

from taillens_collectors.core.sink import Sink
from taillens_collectors.tabular.dates import parse_time

_COLOUR = re.compile(r"(?:\x1b|#033)\[[\d;]*[A-Za-z]")  # rsyslog spells the escape out
_LONGEST_PREFIX = 400  # characters; a wrapper with a long pod name, and the engine's own prefix, take 250
_JSON_TEXT = ("log", "message", "MESSAGE")  # Docker's json-file, Python's JSON loggers, and journald
_JSON_TIME = ("time", "timestamp", "asctime")
_ORIGIN = re.compile(
    r"\[pod/(?P<kubectl>[\w.-]+)/"
    r"|(?P<compose>[A-Za-z][\w.-]*) +\| "
    r"|(?P<stern>[a-z][a-z\d.-]*) [a-z][a-z\d-]* (?=[(\[\d]|[A-Z]{4})"
    r"|(?:\w{3} [ \d]\d |\d{4}-\S{6})[\d:.+Z-]+ (?P<journald>[\w.-]+ [\w.@-]+)\[\d+\]: "
    r"|.*?\(ServeReplica\S* pid=(?P<ray>\d+)"
)
_RANK = re.compile(r"(?:[ _]DP|EngineCore_|Engine )(\d{1,4})\b|_DP(\d{1,4})_")
_DATED = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_YEARLESS = re.compile(rf"\b(\d\d|{'|'.join(_MONTHS)})[- ]+(\d\d?) (\d\d:\d\d:\d\d(?:\.\d+)?)")
_ELAPSED = re.compile(r"(\d{1,9})\.(\d\d)\.(\d{3})\.(\d{3}) [A-Z] ")  # llama.cpp's, in minutes since it began
_TIME_OF_DAY = re.compile(r"\d\d:(\d\d):(\d\d)")
_ZONE_STEP_S = 900  # every time zone's offset is a multiple of this
_STAMP_ERROR_S = 5  # a wrapper that stamps each line as it is written agrees with the engine this closely
_LEAP_YEARS = 4  # a 29 February lies within this many years of any date


class Line(NamedTuple):
    number: int
    time_ns: int | None
    origin: str  # the pod, container or unit, if the wrapper names one
    rank: int  # data-parallel
    prefix: str  # all that comes before the message
    message: str


def unwrapped(text: str) -> str:
    """A line as it was printed: out of its JSON record, without colours or a web page's hard spaces."""
    return _COLOUR.sub("", _from_json(text) if text.startswith("{") else text).replace("\xa0", " ")


def split(text: str, openings: re.Pattern[str]) -> tuple[str, str] | None:
    """The prefix and the message. Words after a quotation mark are somebody's prompt, not the engine's."""
    found = openings.search(text := unwrapped(text), 0, _LONGEST_PREFIX)
    if not found or "'" in (prefix := text[: found.start()]) or '"' in prefix:
        return None
    return prefix, text[found.start() :]


def _from_json(text: str) -> str:
    try:
        record = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return ""
    stamp, message = (
        next((record[key] for key in keys if isinstance(record.get(key), str)), "")
        for keys in (_JSON_TIME, _JSON_TEXT)
    )
    return f"{stamp} {message.rstrip()}\n"


def lines(texts: Iterable[str], openings: re.Pattern[str], clock: "Clock") -> Iterator[Line]:
    """The lines whose message starts with one of these openings."""
    for number, text in enumerate(texts, 1):
        if parts := split(text, openings):
            prefix, message = parts
            named, rank = _ORIGIN.match(prefix), _RANK.search(prefix)
            origin = named[named.lastindex or 0].replace(" ", "/") if named else ""
            yield Line(
                number,
                clock.read(prefix, origin),
                origin,
                int(rank[1] or rank[2]) if rank else 0,
                prefix,
                message,
            )


class Clock:
    """Reads the times of one file, in their order."""

    def __init__(self, head: str, sink: Sink) -> None:
        self._head, self._sink, self._zone = head, sink, sink.options.zone()
        self._year = self._month = 0
        self._wrapper_is_late: bool | None = None
        self._starts: dict[str, tuple[int, int]] = {}  # by origin: when it began, and its last elapsed time

    def read(self, prefix: str, origin: str) -> int | None:
        """A wrapper's date comes first in the line, and is preferred: it has a year, and often a zone."""
        time_ns, prefix = None, self._without_late_stamp(prefix)
        if dated := _DATED.search(prefix):
            time_ns = self._parsed(dated[0])
        elif yearless := _YEARLESS.search(prefix):
            month = int(yearless[1]) if yearless[1].isdigit() else _MONTHS.index(yearless[1]) + 1
            day = int(yearless[2])
            time_ns = self._parsed(f"{self._year_of(month, day)}-{month:02}-{day:02} {yearless[3]}")
        if not (elapsed := _ELAPSED.search(prefix)):
            return time_ns
        # This clock is finer than a wrapper's, which is needed only for the start.
        elapsed_ns = ((int(elapsed[1]) * 60 + int(elapsed[2])) * 10**6 + int(elapsed[3] + elapsed[4])) * 1000
        start_ns, last_ns = self._starts.get(origin, (0, 0))
        if origin not in self._starts or elapsed_ns < last_ns / 2:  # it was started again
            start_ns = start_ns + last_ns if time_ns is None else time_ns - elapsed_ns
        self._starts[origin] = start_ns, elapsed_ns
        return start_ns + elapsed_ns

    def _without_late_stamp(self, prefix: str) -> str:
        """A CI job that prints a log at its end stamps all the lines then. The first line shows it."""
        if len(stamps := list(_TIME_OF_DAY.finditer(prefix))) < 2:
            return prefix
        if self._wrapper_is_late is None:
            wrapper, own = (60 * int(each[1]) + int(each[2]) for each in (stamps[0], stamps[-1]))
            self._wrapper_is_late = (
                _STAMP_ERROR_S < (wrapper - own) % _ZONE_STEP_S < _ZONE_STEP_S - _STAMP_ERROR_S
            )
        return prefix[stamps[0].end() :] if self._wrapper_is_late else prefix

    def _parsed(self, stamp: str) -> int | None:
        time_ns, is_local = parse_time(stamp, self._zone) or (None, False)
        self._sink.local_times |= is_local
        return time_ns

    def _year_of(self, month: int, day: int) -> int:
        if not 1 <= month <= 12:
            return 0
        if not self._year:
            self._year = self._first_year(month, day)
        elif {month, self._month} & {1, 12} and abs(month - self._month) > 6:  # New Year, in either direction
            self._year += 1 if month < self._month else -1
        self._month = month
        return self._year

    def _first_year(self, month: int, day: int) -> int:
        """The year of another line of that day, or else the latest year in which that day has come."""
        if other := re.search(rf"\b(20\d\d)[-/]{month:02}[-/]{day:02}[ T]\d\d:", self._head):
            return int(other[1])
        latest = datetime.now(UTC) + timedelta(hours=14)  # in the zone that is furthest ahead
        for year in range(latest.year, latest.year - _LEAP_YEARS - 1, -1):
            with suppress(ValueError):
                if datetime(year, month, day, tzinfo=UTC) <= latest:
                    self._sink.note(f"its times have no year, and were taken to begin in {year}.")
                    return year
        return 0
