"""Rows as bytes, between a command and the server that holds the store. Not a storage format."""

import msgspec
import pyarrow as pa

from taillens_data.errors import InputError
from taillens_data.query import Fetched, Query, Table
from taillens_data.tables import Rows

_Envelope = tuple[list[memoryview], int, tuple[str, ...], dict[str, str]]  # the fields of `Rows`


def encode_rows(rows: Rows) -> bytes:
    tables = [_encode_table(getattr(rows, table)) for table in Table]
    return msgspec.msgpack.encode([tables, rows.skipped, rows.warnings, dict(rows.conditions)])


def decode_rows(data: bytes, validate: bool = True) -> Rows:
    try:
        tables, skipped, warnings, conditions = msgspec.msgpack.decode(data, type=_Envelope)
        requests, steps, samples = (
            _decode_table(each, table.schema, validate) for each, table in zip(tables, Table, strict=True)
        )
        return Rows(requests, steps, samples, skipped, warnings, conditions)
    except (msgspec.DecodeError, pa.ArrowException, ValueError, OSError) as error:
        raise InputError(
            f"The rows could not be read ({error}); run the same taillens version as the server."
        ) from error


def encode_fetched(fetched: Fetched) -> bytes:
    stored = _encode_table(fetched.stored)
    return msgspec.msgpack.encode([fetched.query, stored, fetched.own_files, fetched.peer_files])


def decode_fetched(data: bytes) -> Fetched:
    query, stored, own, peers = msgspec.msgpack.decode(
        data, type=tuple[Query, bytes, tuple[str, ...], tuple[str, ...]]
    )
    return Fetched(query, pa.ipc.open_stream(stored).read_all(), own, peers)


def _encode_table(table: pa.Table) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue())


def _decode_table(data: memoryview, schema: pa.Schema, validate: bool) -> pa.Table:
    # Copied, because Arrow wants its buffers aligned and a slice of the envelope is not.
    table = pa.ipc.open_stream(bytes(data)).read_all()
    table.validate(full=validate)
    return table if table.schema == schema else table.cast(schema)
