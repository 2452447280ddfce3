"""Messages are written and stored for a terminal. A page names its own controls, in its own zone."""

import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from taillens.base.times import parse_time_ns
from taillens.base.zones import Zone
from taillens_data.errors import InputError

ON_IMPORT = {
    "column": "Column mapping",
    "unit": "Unit of durations",
    "time-zone": "Zone of the file",
    "replica-from": "Replica attribute",
    "date-order": "Date order",
    "decimal": "Decimal mark",
    "encoding": "Encoding",
    "success": "Success statuses",
    "sheet": "Sheet",
    "label": "Text to keep",
}
_VALUE = r"'[^']*=[^']*'|\w+=\w+|[+-]\d[\d:]*\d|[A-Z]{4,}|dmy|mdy"
_PLACEHOLDER = re.compile(r"(?:.*=)?[A-Z]{4,}")
_CONTROLS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"--since(?: and --until|, --until)?|--until|--warmup": "the time range",
    r"--metric (\w+)": lambda found: f"the toolbar's {found[1].upper()}",
    r"--(model|replica|run)": r"the toolbar's \1",
    r"--where": "the sidebar's filter",
    r"--group-by": "“Group by”",
    r"--slo": "An SLO in the sidebar",
    r"--base-condition and --candidate-condition state": "`taillens runs set` states",
    rf"--({'|'.join(ON_IMPORT)})(?:[= ]({_VALUE}))?": lambda found: _on_import(*found.groups()),
}
# A whole command is meant for a terminal, so its flags stay.
_COMMAND = re.compile(r"(`[^`]*`|(?<=: )taillens .*)")
# A file's absolute path. A model's name may look like one, and is always in quotes.
_FOLDERS = re.compile(r"^/[^:]*/(?=[^/:]+: )|(?<!\S)/(?:[^\s/]+/)+(?=[^\s/]+\.[a-z]{2,})")
_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
_IN_UTC = re.compile(rf"({_TIME})(?: to ({_TIME}|\d\d:\d\d:\d\d))? UTC(?![+-])")
_CLOCK, _DAY = r"\d\d:\d\d:\d\d", r"\d\d? [A-Z][a-z]+"
_IN_WORDS = re.compile(rf"(?:from ({_CLOCK})(?: on ({_DAY}))? to|at) ({_CLOCK}) UTC on ({_DAY})")


def for_page(message: str, zone: Zone, store_folder: Path | None = None) -> str:
    if store_folder is not None:
        own = rf"{re.escape(str(store_folder))}(?![\w/-])"
        message = re.sub(own, "the store's folder", re.sub(f"^{own}", "The store's folder", message))
    message = _IN_UTC.sub(lambda found: _in_zone(found, zone), _FOLDERS.sub("", message))
    message = _IN_WORDS.sub(lambda found: _words_in_zone(found, zone), message)
    parts = _COMMAND.split(message)
    parts[::2] = map(_with_controls, parts[::2])
    return "".join(parts)


def _with_controls(text: str) -> str:
    for flags, control in _CONTROLS.items():
        text = re.sub(rf"(?:{flags})(?![\w-])", control, text)
    return text


def _on_import(flag: str, value: str | None) -> str:
    control, value = f"“{ON_IMPORT[flag]}” on the Data page", (value or "").strip("'")
    return f"{value} under {control}" if value and not _PLACEHOLDER.fullmatch(value) else control


def _words_in_zone(found: re.Match[str], zone: Zone) -> str:
    """A finding's times have no year. Where a leap year would change the day, they stay in UTC."""
    first_clock, first_day, clock, day = found.groups()

    def in_year(year: int) -> str:
        start, end = (
            datetime.strptime(f"{time} {date} {year} Z", "%H:%M:%S %d %B %Y %z") + zone.offset
            for time, date in ((first_clock or clock, first_day or day), (clock, day))
        )
        start_day = f" on {start.day} {start:%B}" * (start.date() != end.date())
        lead = f"from {start:%H:%M:%S}{start_day} to" if first_clock else "at"
        return f"{lead} {end:%H:%M:%S} {zone.label} on {end.day} {end:%B}"

    try:
        return in_year(2000) if in_year(2000) == in_year(2001) else found[0]
    except ValueError:
        return found[0]


def _in_zone(found: re.Match[str], zone: Zone) -> str:
    start, end = found.groups()
    try:
        start_ns = parse_time_ns(start) or 0
        end_ns = parse_time_ns(start[: -len(end)] + end) if end else None
    except InputError:  # a name from a trace that only looks like a time
        return found[0]
    return f"{zone.exact(start_ns)[:19]} {zone.label}" if end_ns is None else zone.range(start_ns, end_ns)
