"""Production arrivals and lengths: Azure's LLM inference traces (CSV) and Mooncake's (JSON lines)."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

from taillens_collectors.core.options import DEFAULTS
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import Source
from taillens_collectors.tabular.header import split_line
from taillens_data.errors import InputError
from taillens_probe.lab.load import Planned

MOONCAKE_BLOCK = 512
MAX_LENGTH = 10_000_000
MAX_TITLE_LINES = 20
AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
FORMATS = (
    "give an Azure trace (CSV with TIMESTAMP, ContextTokens and GeneratedTokens) "
    "or a Mooncake one (JSON lines with timestamp, input_length and output_length)"
)

# Arrival in seconds, prompt and output lengths, and the ids of the prompt's blocks.
Row: TypeAlias = tuple[float, int, int, list[int]]


def read_workload(path: Path, duration_s: float) -> list[Planned]:
    """The first `duration_s` seconds of the file, and at least one request more if it goes on."""
    planned: list[Planned] = []
    in_order = True
    try:
        for request in _requests(path):
            in_order = in_order and (not planned or request.at_s >= planned[-1].at_s)
            planned.append(request)
            if in_order and request.at_s - planned[0].at_s >= duration_s:
                break  # a week's trace is a gigabyte
    except (OSError, csv.Error) as error:
        raise InputError(f"{path} cannot be read ({error}): {FORMATS}.") from None
    if not planned:
        raise InputError(f"{path} holds no requests: {FORMATS}.")
    planned.sort(key=lambda request: request.at_s)
    return [replace(request, at_s=request.at_s - planned[0].at_s) for request in planned]


def _requests(path: Path) -> Iterator[Planned]:
    lines = _lines(path)
    for number, line in islice(lines, MAX_TITLE_LINES):
        if line.startswith("{"):
            parse: Callable[[str], Row] = _mooncake_row
            lines = chain([(number, line)], lines)
            break
        if azure_row := _azure_parser(line):
            parse = azure_row
            break
    else:
        return
    for index, (number, line) in enumerate(lines):
        try:
            at_s, prompt, output, blocks = parse(line)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}; mend or delete that line.") from None
        shared = tuple((f"block-{block}", MOONCAKE_BLOCK) for block in blocks)
        yield Planned(f"request-{index}", at_s, prompt, output, "workload", shared=shared)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    sink = Sink(str(path), DEFAULTS)
    with path.open("rb") as stream:
        for number, line in enumerate(Source(stream, sink).lines(), 1):
            if line.strip(",; \t\n") and not line.startswith(("#", "//", "```")):
                yield number, line.strip(" \n")
    if any("cut off" in note for note in sink.notes()):
        raise InputError(f"{path} cannot be read, since it is cut off or damaged: copy it again.")


def _mooncake_row(line: str) -> Row:
    try:
        row = dict(json.loads(line))
    except (ValueError, TypeError, RecursionError):
        raise ValueError("it is not a whole JSON object") from None
    return (
        _field(row, "timestamp", _finite, "a number of milliseconds") / 1000,
        _field(row, "input_length", _length, "a number of tokens"),
        _field(row, "output_length", _length, "a number of tokens"),
        _field(row, "hash_ids", lambda ids: [int(block) for block in ids or ()], "a list of whole numbers"),
    )


def _azure_parser(header: str) -> Callable[[str], Row] | None:
    """None unless `header` names Azure's columns."""
    delimiter = max(",;\t|", key=header.count)

    spelt = {name.lower(): name for name in AZURE_COLUMNS}
    names = [spelt.get(re.sub(r"[\W_]", "", cell.lower()), "") for cell in split_line(header, delimiter)]

    def parse(line: str) -> Row:
        values = split_line(line, delimiter)
        if any(values[len(names) :]):
            raise ValueError(f"it has {len(values)} cells and the header has {len(names)}")
        row = dict(zip(names, values, strict=False))
        return (
            _field(row, "TIMESTAMP", _seconds, "a time such as 2024-03-01 18:15:46.68"),
            _field(row, "ContextTokens", _length, "a number of tokens in plain digits"),
            _field(row, "GeneratedTokens", _length, "a number of tokens in plain digits"),
            [],
        )

    return parse if set(AZURE_COLUMNS) <= set(names) else None


def _field(row: Mapping[str, Any], name: str, convert: Callable[[Any], Any], wanted: str) -> Any:
    try:
        return convert(row.get(name))
    except (ValueError, TypeError, OverflowError):
        found = repr(row[name])[:40] if name in row else "missing"
        raise ValueError(f"{name} is {found}, but must be {wanted}") from None


def _seconds(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(value)
    return number


def _length(value: Any) -> int:
    length = _finite(value)
    # 12.000 could be twelve, or twelve thousand.
    if not (length.is_integer() and 0 <= length <= MAX_LENGTH) or re.search(r"\.\d{3}$", str(value)):
        raise ValueError(value)
    return int(length)
