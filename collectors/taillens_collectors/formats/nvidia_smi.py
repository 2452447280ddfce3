"""The log of `nvidia-smi --query-gpu=... --format=csv`."""

import csv
import re

from taillens_collectors.records import Sample
from taillens_collectors.signals import MIB
from taillens_collectors.sink import Sink
from taillens_collectors.source import CUT_OFF, Source, UnusableError
from taillens_collectors.tabular.dates import DateReader
from taillens_collectors.values import number, text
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


def read(source: Source, sink: Sink) -> None:
    names: list[str] = []
    delimiter = ","
    rows: list[tuple[int, dict[str, str]]] = []
    for place, line in enumerate(source.lines(), 1):
        if header := _is_header(line):
            delimiter = max(",;\t|", key=line.count)
        try:
            cells = [
                cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
        except csv.Error:
            cells = ["damaged"]
        if header:
            names = [_name(cell) for cell in cells]
        elif names and any(cells):
            row = dict(zip(names, cells, strict=False))
            last = names[-1]
            unfinished = (
                not line.endswith("\n") and rows and len(row.get(last, "")) < len(rows[-1][1].get(last, ""))
            )
            if len(cells) >= len([name for name in names if name]) and not (
                unfinished and last in _COLUMNS and row[last].isdigit()
            ):
                rows.append((place, {name: row[name] for name in row if name in _KEPT}))
            elif not line.endswith("\n"):
                sink.note(CUT_OFF.format(place=f"line {place}"))
            else:
                sink.note("lines that are not readings were left out.")
    if "timestamp" not in names:
        lacking = "timestamp column" if names else "header"
        raise UnusableError(
            f"{source.name}: this nvidia-smi log has no {lacking}; record it with `{_COMMAND}`."
        )
    _write(rows, sink)


_DEVICE_COLUMNS = ("index", "uuid", "pci.bus_id")
_KEPT = {"timestamp", "name", *_DEVICE_COLUMNS, *_COLUMNS}


def _write(rows: list[tuple[int, dict[str, str]]], sink: Sink) -> None:
    dates = DateReader([row.get("timestamp", "") for _, row in rows], "timestamp", sink)
    for _, row in rows:
        time_ns = dates.read(row.get("timestamp", ""))
        if time_ns is None:
            sink.note("lines that are not readings were left out.")
            continue
        device = next((text(row[name]) for name in _DEVICE_COLUMNS if row.get(name)), "0")
        if hardware := text(row.get("name")):
            sink.conditions["hardware"] = hardware
        for column, (signal, factor) in _COLUMNS.items():
            if (amount := _amount(row.get(column, ""))) is not None and amount * factor < 2**60:
                sink.add_sample(Sample(None, signal, f"gpu={device}", time_ns, None, amount * factor))
