"""The log of `nvidia-smi --query-gpu=... --format=csv`."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from taillens_collectors.core.records import Sample
from taillens_collectors.core.signals import MIB
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import CUT_OFF, Source, UnusableError
from taillens_collectors.core.values import number, text
from taillens_collectors.tabular.dates import DateReader
from taillens_collectors.tabular.header import split_line
from taillens_data.tables import Signal

_COMMAND = "nvidia-smi --query-gpu=timestamp,index,name,memory.used,memory.total,utilization.gpu --format=csv"
_COLUMNS = {
    "memory.used": (Signal.GPU_MEMORY_USED, MIB),
    "memory.total": (Signal.GPU_MEMORY_CAPACITY, MIB),
    "utilization.gpu": (Signal.GPU_UTILIZATION, 0.01),
    "clocks_throttle_reasons.active": (Signal.GPU_THROTTLE_REASONS, 1),
    "clocks_event_reasons.active": (Signal.GPU_THROTTLE_REASONS, 1),
}
_HEADER = re.compile(r"(?<![\w.])(?:memory[._ ](?:used|total)|utilization[._ ]gpu)\b", re.IGNORECASE)
_HEADERLESS = re.compile(r"\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d+, .*\d (?:MiB|%)")
_NOT_READINGS = "lines that are not readings were left out."
_AMOUNT = re.compile(r"(\d+(?:[.,\s'’]\d+)*)\s*(?:MiB|%)?")


def matches(source: Source) -> bool:
    lines = source.text_head.splitlines()[:20]
    return any(_is_header(line) or _HEADERLESS.match(line) for line in lines)


def _is_header(line: str) -> bool:
    named = _HEADER.search(line)
    return named is not None and ("." in named[0] or "[" in line) and not re.search(r"[{=]", line)


def _name(cell: str) -> str:
    name = cell.partition("[")[0].strip().lower()
    return name if "." in name else re.sub("[_ ]", ".", name)


def _amount(cell: str) -> float | None:
    if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", cell):
        return int(cell, 16)
    match = _AMOUNT.fullmatch(cell)
    # These columns hold whole numbers, so a mark before three digits can only group thousands.
    return number(re.sub(r"\D(?=\d{3}(?!\d))", "", match[1]).replace(",", ".")) if match else None


def _rows(source: Source, sink: Sink) -> Iterator[dict[str, str]]:
    """A log that was appended to repeats its header, perhaps with other columns."""
    names: list[str] = []
    delimiter = ","
    for place, line in enumerate(source.lines(), 1):
        if _is_header(line):
            delimiter = max(",;\t|", key=line.count)
            names = [_name(cell) for cell in split_line(line.rstrip(f" \n{delimiter}"), delimiter)]
        elif "timestamp" in names and any(cells := split_line(line, delimiter)):
            short = len(cells) < len(names)
            if not line.endswith("\n") and (short or (names[-1] in _COLUMNS and cells[-1].isdigit())):
                sink.note(CUT_OFF.format(place=f"line {place}"))
            elif short or any(cells[len(names) :]):
                sink.note(_NOT_READINGS)
            else:
                yield dict(zip(names, cells, strict=False))
    if "timestamp" not in names:
        lacking = "timestamp column" if names else "header"
        raise UnusableError(
            f"{source.name}: this nvidia-smi log has no {lacking}; record it with `{_COMMAND}`."
        )


def read(source: Source, sink: Sink) -> None:
    rows = _rows(source, sink)
    opening = list(islice(rows, 50_000))
    dates = DateReader((row["timestamp"] for row in opening), "timestamp", sink)
    for row in chain(opening, rows):
        time_ns = dates.read(row["timestamp"])
        if time_ns is None:
            sink.note(_NOT_READINGS)
            continue
        device = next((text(row[name]) for name in ("index", "uuid", "pci.bus_id") if row.get(name)), "0")
        if hardware := text(row.get("name")):
            sink.conditions["hardware"] = hardware
        for column, (signal, factor) in _COLUMNS.items():
            if (amount := _amount(row.get(column, ""))) is not None and amount * factor < 2**60:
                sink.add_sample(Sample(None, signal, f"gpu={device}", time_ns, None, amount * factor))
