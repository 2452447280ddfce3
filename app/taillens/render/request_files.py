"""Writes the ledger's tables, one after another, as one file."""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from taillens.base.escaping import to_csv
from taillens.base.frames import to_frame

if TYPE_CHECKING:
    import pandas as pd

_BATCH = 10_000


def flat_frame(table: pa.Table) -> "pd.DataFrame":
    """A column for each phase and cause, such as `causes_ms.stall`."""
    frame = to_frame(table.flatten())
    for name in ("delayed_by", "delayed"):
        frame[name] = frame[name].map(list)
    return frame


def _csv(sink: BinaryIO, tables: Iterator[pa.Table]) -> None:
    for number, table in enumerate(tables):
        frame = flat_frame(table)
        for name in ("delayed_by", "delayed", "attributes"):
            frame[name] = frame[name].map(
                lambda value: json.dumps(value, ensure_ascii=False) if value else ""
            )
        text = to_csv(frame)
        sink.write((text.partition("\n")[2] if number else text).encode())


def _jsonl(sink: BinaryIO, tables: Iterator[pa.Table]) -> None:
    for table in tables:
        for batch in table.to_batches(_BATCH):
            rows = batch.to_pylist(maps_as_pydicts="lossy")
            sink.write("".join(json.dumps(row) + "\n" for row in rows).encode())


def _parquet(sink: BinaryIO, tables: Iterator[pa.Table]) -> None:
    first = next(tables)
    with pq.ParquetWriter(sink, first.schema, compression="zstd") as writer:
        for table in chain([first], tables):
            writer.write_table(table)


WRITERS: Mapping[str, Callable[[BinaryIO, Iterator[pa.Table]], None]] = {
    "csv": _csv,
    "jsonl": _jsonl,
    "parquet": _parquet,
}
