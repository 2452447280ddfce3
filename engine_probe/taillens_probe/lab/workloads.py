"""Production arrivals and lengths: Azure's LLM inference traces (CSV) and Mooncake's (JSON lines)."""

import codecs
import csv
import gzip
import io
import json
import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

from taillens_probe.engine.settings import SetupError
from taillens_probe.lab.load import Planned

MOONCAKE_BLOCK = 512
FORMATS = (
    "give an Azure trace (CSV with TIMESTAMP, ContextTokens and GeneratedTokens) "
    "or a Mooncake one (JSON lines with timestamp, input_length and output_length)"
)


def read_workload(path: Path, duration_s: float, length_scale: float = 1.0) -> list[Planned]:
    """The first `duration_s` seconds of the file, with each length multiplied by `length_scale`."""
    planned: list[Planned] = []
    try:
        for request in _requests(path, length_scale):
            if planned and request.at_s - planned[0].at_s >= duration_s:
                break
            planned.append(request)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise SetupError(f"{path} cannot be read ({error}): {FORMATS}.") from None
    if not planned:
        raise SetupError(f"{path} holds no requests: {FORMATS}.")
    planned.sort(key=lambda request: request.at_s)
    return [replace(request, at_s=request.at_s - planned[0].at_s) for request in planned]


def _requests(path: Path, scale: float) -> Iterator[Planned]:
    lines = _lines(path)
    if (first := next(lines, None)) is None:
        return
    mooncake = first[1].startswith("{")
    delimiter = max(",;\t", key=first[1].count)
    for index, (number, line) in enumerate(chain([first], lines) if mooncake else lines):
        try:
            if mooncake:
                row = json.loads(line)
                at_s, prompt, output = row["timestamp"] / 1000, row["input_length"], row["output_length"]
                hashes = row.get("hash_ids", [])
            else:
                (row,) = csv.DictReader([first[1], line], delimiter=delimiter, skipinitialspace=True)
                at_s, prompt, output = (
                    _seconds(row["TIMESTAMP"]),
                    row["ContextTokens"],
                    row["GeneratedTokens"],
                )
                hashes = []
            if not math.isfinite(at_s):
                raise ValueError(at_s)
            shared = tuple((f"block-{name}", _scaled(MOONCAKE_BLOCK, scale)) for name in hashes)
            lengths = _scaled(int(prompt), scale), _scaled(int(output), scale)
        except (ValueError, KeyError, TypeError, OverflowError, csv.Error):
            raise SetupError(f"{path}, line {number}, is not a request: {FORMATS}.") from None
        yield Planned(f"request-{index}", at_s, *lengths, route="workload", shared=shared)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        for number, line in enumerate(io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig"), 1):
            if line.strip(",; \t\r\n"):
                yield number, line.strip()


def _seconds(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _scaled(length: int, scale: float) -> int:
    if length < 0:
        raise ValueError(length)
    return max(1, round(length * scale))
