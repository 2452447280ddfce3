"""What a page adds to a message: its own control for each flag, and its zone. No server's folder is shown.

A flag, a time in UTC and a path each have a fixed form. The words around them are never read.
"""

import re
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
_CONTROLS = {
    "since": "“Since”",
    "until": "“Until”",
    "warmup": "“Since” in the time range",
    "metric": "the toolbar's metric",
    "model": "the toolbar's model",
    "replica": "the toolbar's replica",
    "run": "the toolbar's run",
    "where": "the sidebar's filter",
    "group-by": "“Group by”",
    "slo": "“SLO” in the sidebar",
    "current": "“Replicas in this run” on Capacity, and the engine's real settings on What if",
    "base-condition": "`taillens runs set` on the base",
    "candidate-condition": "`taillens runs set` on the candidate",
} | {flag: f"“{label}” on the Data page" for flag, label in ON_IMPORT.items()}
_FLAG = re.compile(r"--([\w-]+)")
# A file's absolute path. A model's name may look like one, and is always in quotes.
_FOLDERS = re.compile(r"^/[^:]*/(?=[^/:]+: )|(?<!\S)/(?:[^\s/]+/)+(?=[^\s/]+\.[a-z]{2,})")
_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
_IN_UTC = re.compile(rf"({_TIME})(?: to ({_TIME}|\d\d:\d\d:\d\d))? UTC(?![+-])")


def for_page(message: str, zone: Zone, store_folder: Path | None = None) -> str:
    if store_folder is not None:
        own = rf"{re.escape(str(store_folder))}(?![\w/-])"
        message = re.sub(own, "the store's folder", re.sub(f"^{own}", "The store's folder", message))
    message = _IN_UTC.sub(lambda found: _in_zone(found, zone), _FOLDERS.sub("", message))
    # A command in backticks is meant for a terminal.
    flags = dict.fromkeys(_FLAG.findall(" ".join(message.split("`")[::2])))
    controls = "; ".join(f"--{flag} is {_CONTROLS[flag]}" for flag in flags if flag in _CONTROLS)
    return f"{message} (Here, {controls}.)" if controls else message


def _in_zone(found: re.Match[str], zone: Zone) -> str:
    start, end = found.groups()
    try:
        start_ns = parse_time_ns(start) or 0
        end_ns = parse_time_ns(start[: -len(end)] + end) if end else None
    except InputError:  # a name from a trace that only looks like a time
        return found[0]
    return f"{zone.exact(start_ns)[:19]} {zone.label}" if end_ns is None else zone.range(start_ns, end_ns)
