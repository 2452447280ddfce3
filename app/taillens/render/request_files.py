"""Writes the tables of the ledger or of a query, one after another, as one file."""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from taillens.base.escaping import for_terminal, to_csv
from taillens.base.frames import to_frame
from taillens.base.json_text import json_line

_BATCH = 10_000


def flat_frame(table: pa.Table) -> pd.DataFrame:
    """A column for each phase and cause, such as `causes_ms.stall`."""
    return frame_of(table.flatten())


def frame_of(table: pa.Table) -> pd.DataFrame:
    """Lists, maps and records are Python's own lists and dicts."""
    frame = to_frame(table)
    for column in table.schema:
        if pa.types.is_nested(column.type):
            frame[column.name] = table[column.name].to_pylist(maps_as_pydicts="lossy")
    return frame


def _text(sink: BinaryIO, tables: Iterator[pa.Table]) -> None:
    """Aligned columns. A later table widens one if it must, so that nothing is cut or held back."""
    widths: dict[str, int] = {}
    for table in tables:
        columns = []
        for name, column in zip(table.column_names, table.columns, strict=True):
            header = [] if name in widths else [name]
            cells = [_cell(value) for value in header + column.to_pylist(maps_as_pydicts="lossy")]
            widths[name] = max([widths.get(name, 0), *map(len, cells)])
            is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
            align = str.rjust if is_number else str.ljust
            columns.append([align(cell, widths[name]) for cell in cells])
        sink.write("".join("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True)).encode())


def _cell(value: object) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) >= 0.1 or value == 0 else f"{value:.3g}"
    return for_terminal(_json(value) if isinstance(value, list | dict) else str(value))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if value else ""


def _csv(sink: BinaryIO, tables: Iterator[pa.Table]) -> None:
    for number, table in enumerate(tables):
        frame = frame_of(flat := table.flatten())
        for column in flat.schema:
            if pa.types.is_nested(column.type):
                frame[column.name] = frame[column.name].map(_json)
        text = to_csv(frame)
        sink.write((text.partition("\n")[2] if number else text).encode())


def _jsonl(sink: BinaryIO, tables: Iterator[pa.Table]) -> None:
    for table in tables:
        for batch in table.to_batches(_BATCH):
            rows = batch.to_pylist(maps_as_pydicts="lossy")
            sink.write("".join(map(json_line, rows)).encode())


def _parquet(sink: BinaryIO, tables: Iterator[pa.Table]) -> None:
    first = next(tables)
    with pq.ParquetWriter(sink, first.schema, compression="zstd") as writer:
        for table in chain([first], tables):
            writer.write_table(table)


WRITERS: Mapping[str, Callable[[BinaryIO, Iterator[pa.Table]], None]] = {
    "text": _text,
    "csv": _csv,
    "jsonl": _jsonl,
    "parquet": _parquet,
}
