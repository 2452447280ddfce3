"""Any table of requests, in JSON records or Parquet."""

import io
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from taillens_collectors.core.sink import Sink
from taillens_collectors.core.source import Source
from taillens_collectors.core.values import MAX_TEXT
from taillens_collectors.formats.json_stream import Json, Record
from taillens_collectors.tabular.requests import add_requests
from taillens_collectors.tabular.table import MAX_COLUMNS, TextTable, matching
from taillens_data.errors import InputError

_MAX_DEPTH = 2
_BATCH_ROWS = 8192
_BATCH_BYTES = 2**26
_DECODED_ROWS = 256  # few are decoded at once, since each may repeat one long text of a dictionary
_USUAL_PACKING = 20  # a column that is compressed more than this may hold one such text
_MAX_PARQUET_ROWS = 50_000_000  # more would not fit in memory, and Parquet says so before any is read
_MAX_CELL = 4 * MAX_TEXT  # no longer text is kept, and a batch of whole prompts could overflow a column


def _flat(record: Json, prefix: str = "") -> Json:
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_DEPTH and "error" not in key:
            flat.update(_flat(value, f"{prefix}{key}."))
        elif isinstance(value, dict | list):
            flat[prefix + key] = (bool(value) or None) if "error" in key else None
        elif not isinstance(value, bytes):
            flat[prefix + key] = value.strip() if isinstance(value, str) else value
    return flat


def _unwrapped(records: Iterable[Record]) -> Iterator[Record]:
    """Opens a document such as {"requests": [...]}."""
    for place, record in records:
        inner = next(
            (record[key] for key in ("requests", "records", "rows", "results", "data") if key in record), None
        )
        if isinstance(inner, list) and inner and all(isinstance(item, dict) for item in inner):
            yield from ((f"record {number}", item) for number, item in enumerate(inner, 1))
        else:
            yield place, record


def _from_records(records: Iterator[Record], sink: Sink) -> Iterator[TextTable]:
    names: dict[str, None] = {}
    while batch := [(place, _flat(record)) for place, record in islice(records, _BATCH_ROWS)]:
        for _, record in batch:
            names.update(dict.fromkeys(record))
        if len(names) > MAX_COLUMNS:
            sink.note(f"only the first {MAX_COLUMNS:,} of its keys were read.")
            names = dict.fromkeys(islice(names, MAX_COLUMNS))
        cells = {name: [row.get(name) for _, row in batch] for name in names}
        numbers = {
            name: np.array([type(cell) in (int, float) for cell in each]) for name, each in cells.items()
        }
        texts = {
            name: _texts([None if cell is None else str(cell) for cell in each])
            for name, each in cells.items()
        }
        yield TextTable(texts, _texts([place for place, _ in batch]), numbers=numbers)


def _texts(cells: list[str | None]) -> pa.Array:
    """JSON can hold half of a surrogate pair, which is not text."""
    return pa.array([cell and cell[:_MAX_CELL].encode(errors="replace") for cell in cells], pa.string())


def read_records(records: Iterable[Record], sink: Sink) -> None:
    add_requests(_from_records(_unwrapped(records), sink), ".", sink)


def is_parquet(source: Source) -> bool:
    return source.head.startswith(b"PAR1")


def parquet_columns(data: bytes) -> list[str]:
    try:
        return list(pq.read_schema(io.BytesIO(data)).empty_table().flatten().column_names)
    except (pa.ArrowException, OSError, ValueError):
        return []


def _flat_columns(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Flattens a Parquet column as `_flat` flattens a JSON record."""
    kind = column.type
    if pa.types.is_dictionary(kind):  # each text is cut to length before it is repeated
        for _, cells in _flat_columns(name, column.dictionary):
            yield name, (_as_text(cells) if "string" in str(cells.type) else cells).take(column.indices)
    elif pa.types.is_struct(kind) and name.count(".") < _MAX_DEPTH and "error" not in name:
        for field, inner in zip(kind, column.flatten(), strict=True):
            yield from _flat_columns(f"{name}.{field.name}", inner)
    elif pa.types.is_nested(kind):
        cells = column.to_pylist() if "error" in name else [None] * len(column)
        yield name, pa.array([bool(cell) or None for cell in cells], pa.bool_())
    elif "binary" not in str(kind) and not isinstance(kind, pa.BaseExtensionType):
        yield name, column.cast(pa.float64()) if pa.types.is_decimal(kind) else column


def _as_text(column: pa.Array) -> pa.Array:
    """As Python writes each value. Times and durations keep their unit, and so their nanoseconds."""
    if pa.types.is_duration(column.type):
        return pc.binary_join_element_wise(column.cast(pa.int64()).cast(pa.string()), column.type.unit, " ")
    if pa.types.is_boolean(column.type):
        return pc.if_else(column, "True", "False")
    if pa.types.is_floating(column.type):
        text = column.cast(pa.float64()).cast(pa.string())
        return pc.if_else(matching(text, r"^-?\d+$"), pc.binary_join_element_wise(text, "0", "."), text)
    text = column.cast(pa.large_string())
    text.validate(full=True)  # a damaged file's may not be UTF-8
    return pc.utf8_slice_codeunits(pc.utf8_trim_whitespace(text), 0, _MAX_CELL).cast(pa.string())


def _parquet_batches(data: bytes, sink: Sink) -> Iterator[pa.RecordBatch]:
    """The file's footer says how much it holds, before any of it is unpacked."""
    footer = pq.read_metadata(pa.BufferReader(data))
    if footer.num_rows > _MAX_PARQUET_ROWS or footer.num_columns > MAX_COLUMNS:
        raise InputError(
            f"{sink.name} has {footer.num_rows:,} rows and {footer.num_columns:,} columns, where at most "
            f"{_MAX_PARQUET_ROWS:,} and {MAX_COLUMNS:,} are read; export a shorter time, or fewer columns."
        )
    sink.budget.check("rows", footer.num_rows)
    longest = 1
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            sink.budget.spend("bytes", chunk.total_uncompressed_size)
            sink.budget.spend("values", chunk.num_values)
            longest = max(
                longest, chunk.total_uncompressed_size - _USUAL_PACKING * chunk.total_compressed_size
            )
    held, rows, size = list[pa.RecordBatch](), 0, 0
    for batch in pq.ParquetFile(pa.BufferReader(data)).iter_batches(
        min(_BATCH_BYTES // longest + 1, _DECODED_ROWS)
    ):
        held.append(batch)
        rows, size = rows + len(batch), size + batch.get_total_buffer_size()
        if rows >= _BATCH_ROWS or size >= _BATCH_BYTES:
            sink.budget.spend("bytes", size)
            yield pa.concat_batches(held)
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_batches(held)


def _parquet_tables(data: bytes, sink: Sink) -> Iterator[TextTable]:
    rows = 0
    try:
        for batch in _parquet_batches(data, sink):
            named = zip(batch.schema.names, batch.columns, strict=True)
            columns = dict(flat for name, column in named for flat in _flat_columns(name, column))
            numbers = {
                name: np.ones(len(batch), np.bool_)
                for name, column in columns.items()
                if pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
            }
            texts = {name: _as_text(column) for name, column in columns.items()}
            yield TextTable(texts, pa.array(np.arange(len(batch)) + rows + 1), "row ", numbers)
            rows += len(batch)
    except (InputError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError):
        raise InputError(
            f"{sink.name}: this Parquet file is cut off or damaged; write or copy it again."
        ) from None


def read_parquet(source: Source, sink: Sink) -> None:
    add_requests(_parquet_tables(source.content, sink), ".", sink)
